#include "mesh/plan/dataflow.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "ir/printer.h"
#include "ir/walk.h"
#include "mesh/compute/chains.h"
#include "mesh/compute/covers.h"
#include "mesh/plan/index_values.h"
#include "passes/access.h"
#include "passes/liveness.h"
#include "passes/tile_loops.h"

namespace smalti::mesh {
namespace {

bool is_message(const Stmt& stmt, const char* function) {
  return stmt.as<Extern>() != nullptr && stmt.as<Extern>()->function == function;
}
bool arrives(const Stmt& stmt) { return as_load(stmt) != nullptr || is_message(stmt, kReceive); }
bool leaves(const Stmt& stmt) { return as_store(stmt) != nullptr || is_message(stmt, kSend); }

/// The extent or condition of a loop or branch that every part of a core can follow.
Expr plain_head(const Stmt& stmt, const StagedKernel& staged) {
  Expr head;
  if (const auto* loop = stmt.as<For>(); loop && !leaves_early(loop->body)) head = loop->extent;
  if (const auto* branch = stmt.as<If>(); branch && !leaves_early({stmt})) head = branch->condition;
  if (!head.defined() || head->reads_memory || uses(head, staged.kernel.thread)) return {};
  bool defines = false;
  for_each_body(stmt, [&](const Block& body) {
    for (const Stmt& inner : body) defines = defines || defined_variable(inner).defined();
  });
  return defines ? Expr() : head;
}

AxisSet axes_of(const Expr& expr, const std::vector<Axis>& axes) {
  AxisSet set = 0;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (uses(expr, axes[axis].variable)) set |= 1U << axis;
  }
  return set;
}

std::vector<size_t> members(AxisSet set) {
  std::vector<size_t> axes;
  for (size_t axis = 0; set >> axis != 0; ++axis) {
    if (has_axis(set, axis)) axes.push_back(axis);
  }
  return axes;
}

AxisSet control_axes(const Block& block, const StagedKernel& staged) {
  AxisSet set = 0;
  for (const Stmt& stmt : block) {
    const Expr head = plain_head(stmt, staged);
    if (!head.defined()) continue;
    set |= axes_of(head, staged.axes);
    for_each_body(stmt, [&](const Block& body) { set |= control_axes(body, staged); });
  }
  return set;
}

/// Leaves at most one axis on which control depends, and no two that the same loads depend on.
void fuse_alike_axes(StagedKernel& staged) {
  fuse_axes(staged, members(control_axes(staged.kernel.body, staged)));
  for (size_t first = 0; first < staged.axes.size(); ++first) {
    std::vector<AxisSet> sets{control_axes(staged.kernel.body, staged)};
    visit(staged.kernel.body, [&](const Stmt& stmt) {
      if (as_load(stmt)) sets.push_back(axes_of(as_load(stmt)->source.origin, staged.axes));
    });
    std::vector<size_t> alike;
    for (size_t other = first; other < staged.axes.size(); ++other) {
      const auto agree = [&](AxisSet set) { return has_axis(set, first) == has_axis(set, other); };
      if (std::ranges::all_of(sets, agree)) alike.push_back(other);
    }
    fuse_axes(staged, alike);
  }
}

/// The tiles that come from DRAM, or those that go there.
BufferMap<Format> moved_tiles(const Block& body, const Setting& setting, bool stored) {
  BufferMap<Format> tiles;
  visit(body, [&](const Stmt& stmt) {
    const Copy* copy = stored ? as_store(stmt) : as_load(stmt);
    if (copy == nullptr) return;
    tiles[(stored ? copy->source : copy->destination).buffer()] =
        setting.formats.at((stored ? copy->destination : copy->source).buffer());
  });
  return tiles;
}

class Analysis {
 public:
  Analysis(Dataflow& flow, const StagedKernel& staged)
      : flow_(flow),
        setting_(*flow.setting),
        staged_(staged),
        squares_(setting_, staged.kernel, moved_tiles(staged.kernel.body, setting_, false),
                 moved_tiles(staged.kernel.body, setting_, true)) {
    for (const Axis& axis : flow.axes) analyzer_.bind_range(axis.variable, axis.extent);
    visit(staged.kernel.body, [&](const Stmt& stmt) {
      if (is_message(stmt, kSend)) squares_.sent.insert(stmt.as<Extern>()->arguments[0]->buffer);
    });
  }

  void run() {
    flow_.body = nodes(staged_.kernel.body, {}, false);
    schedule_tasks();
    flow_.counts.assign(next_id_, std::vector<double>(uneven_extent()));
    for (int64_t place = 0; place < uneven_extent(); ++place) {
      IndexValues values(setting_.tables);
      if (flow_.uneven >= 0) values.set(flow_.axes[flow_.uneven].variable, place);
      count(flow_.body, values, 1, place);
    }
    for (const Transfer& transfer : flow_.transfers) {
      flow_.tiles.erase(transfer.tile);
      if (transfer.mask) flow_.tiles.erase(transfer.mask);
    }
    for (auto& [tile, facts] : flow_.tiles) {
      facts.carried = std::ranges::any_of(
          runs_, [&tile = tile](const Block& run) { return reads_old_contents(run, tile); });
    }
    flow_.notes = squares_.notes;
    flow_.obstacle = squares_.first_obstacle;
  }

 private:
  /// What the enclosing loops and branches mean for a transfer.
  struct Context {
    AxisSet axes = 0;
    int64_t trips = 1;
    Expr trip = 0;
    bool loop_stores = false;
  };

  int64_t uneven_extent() const { return flow_.uneven < 0 ? 1 : flow_.axes[flow_.uneven].extent; }
  Node node(Node::Kind kind) { return {.kind = kind, .id = next_id_++}; }

  /// Control that depends on a scalar parameter cannot be counted, and stays inside a task.
  Expr head_of(const Stmt& stmt) const {
    const Expr head = plain_head(stmt, staged_);
    const std::vector<Expr> scalars = setting_.function.scalars();
    return head.defined() && !uses_any(head, {scalars.begin(), scalars.end()}) ? head : Expr();
  }

  std::vector<Node> nodes(const Block& block, const Context& context, bool in_run) {
    std::vector<Node> result;
    Block run;
    Node loads = node(Node::Kind::Loads);
    const auto flush = [&] {
      if (!loads.transfers.empty()) {
        result.push_back(std::exchange(loads, node(Node::Kind::Loads)));
      }
      if (run.empty()) return;
      result.push_back(node(Node::Kind::Run));
      result.back().body = nodes(run, context, true);
      runs_.push_back(std::exchange(run, {}));
    };
    for (const Stmt& stmt : block) {
      if (arrives(stmt)) {
        // A load moves up to the start of its run, unless it has to follow what that stores.
        if (waits_for_stores(stmt, context, run)) flush();
        loads.transfers.push_back(transfer(stmt, context, loads.id));
      } else if (!in_run && !contains(Block{stmt}, arrives)) {
        run.push_back(stmt);
      } else if (const Expr head = head_of(stmt); head.defined()) {
        flush();
        control(stmt, head, context, in_run, result);
      } else if (is_message(stmt, kRowLimit)) {
        row_limits_ = stmt.as<Extern>()->arguments;
      } else if (leaves(stmt)) {
        attach_store(stmt, context, result);
      } else {
        // Statements share a task up to the next store, so that their values can stay in registers.
        if (result.empty() || result.back().kind != Node::Kind::Task ||
            !result.back().transfers.empty())
          result.push_back(node(Node::Kind::Task));
        result.back().statement.push_back(stmt);
      }
    }
    flush();
    for (Node& task : result) {
      if (task.kind == Node::Kind::Task) lower(task);
    }
    return result;
  }

  bool waits_for_stores(const Stmt& stmt, const Context& context, const Block& run) const {
    const Copy* copy = as_load(stmt);
    if (copy == nullptr || !staged_.written.contains(storage_of(copy->source.buffer())))
      return false;
    return stored_ || context.loop_stores || contains(run, leaves);
  }

  void control(const Stmt& stmt, const Expr& head, Context context, bool in_run,
               std::vector<Node>& out) {
    const auto* loop = stmt.as<For>();
    Node made = node(loop != nullptr ? Node::Kind::Loop : Node::Kind::Branch);
    made.head = head;
    made.can_level = loop != nullptr && !in_run && flow_.split < 0 && is_monotonic(head) &&
                     !contains(loop->body, leaves);
    const AxisSet axes = made.can_level ? 0 : axes_of(head, flow_.axes);
    context.axes |= axes;
    if (!in_run) flow_.unbundled |= axes;
    const int64_t trips = loop != nullptr ? head.as_int().value_or(0) : 0;
    context.trips *= trips;
    const Analyzer::Scope scope(analyzer_);
    if (loop != nullptr) {
      made.variable = loop->variable;
      context.trip = context.trip * trips + loop->variable;
      context.loop_stores = context.loop_stores || contains(loop->body, leaves);
      analyzer_.enter(stmt);
      made.body = nodes(loop->body, context, in_run);
      return out.push_back(std::move(made));
    }
    made.body = nodes(stmt.as<If>()->then_body, context, in_run);
    out.push_back(std::move(made));
    if (stmt.as<If>()->else_body.empty()) return;
    Node other = node(Node::Kind::Branch);
    other.head = !head;
    other.body = nodes(stmt.as<If>()->else_body, context, in_run);
    out.push_back(std::move(other));
  }

  bool is_monotonic(const Expr& extent) const {
    if (flow_.uneven < 0 || extent.as_int()) return false;
    const Axis& axis = flow_.axes[flow_.uneven];
    const auto is_other = [&](const Expr& node) {
      return node.op() == Op::Variable && !same(node, axis.variable);
    };
    // A table's symbol is one of those.
    if (contains(extent, is_other)) return false;
    Shape table;
    IndexValues values(setting_.tables);
    for (int64_t place = 0; place < axis.extent; ++place) {
      values.set(axis.variable, place);
      table.push_back(values(extent));
    }
    return std::ranges::is_sorted(table) || std::ranges::is_sorted(table, std::greater());
  }

  /// A store belongs to the tasks that fill its tile and its mask, which become one.
  void attach_store(const Stmt& stmt, const Context& context, std::vector<Node>& tasks) {
    const int index = transfer(stmt, context, 0);
    Transfer& store = flow_.transfers[index];
    while (!effects_of(tasks.back().statement).writes.contains(store.tile)) {
      const Node last = std::move(tasks.back());
      tasks.pop_back();
      append(tasks.back().statement, last.statement);
      std::ranges::copy(last.transfers, std::back_inserter(tasks.back().transfers));
    }
    tasks.back().transfers.push_back(index);
    for (const int each : tasks.back().transfers) flow_.transfers[each].node = tasks.back().id;
    stored_ = true;
  }

  int transfer(const Stmt& stmt, const Context& context, int node) {
    const AxisSet all = (1U << flow_.axes.size()) - 1;
    Transfer made{.location = stmt.location(), .is_store = leaves(stmt), .axes = all, .node = node};
    if (const auto* message = stmt.as<Extern>()) {
      made.tile = message->arguments[0]->buffer;
      made.peer = message->arguments[1];
      made.tile_bytes = made.page_bytes = note_tile(made.tile);
      made.pages = 1;
    } else {
      const Copy& copy = *stmt.as<Copy>();
      made.tile = (made.is_store ? copy.source : copy.destination).buffer();
      made.region = made.is_store ? copy.destination : copy.source;
      made.combine = copy.combine;
      if (made.is_store && !row_limits_.empty()) {
        made.rows = row_limits_[0];
        if (row_limits_.size() > 1) made.later_rows = {row_limits_[1], row_limits_[2]};
        row_limits_.clear();
      }
      made.tile_bytes = note_tile(made.tile);
      if (staged_.masks.contains(made.tile)) {
        made.tile_bytes += note_tile(made.mask = staged_.masks.at(made.tile));
      }
      made.after_stores = !made.is_store && waits_for_stores(stmt, context, {});
      if (!staged_.written.contains(storage_of(made.region.buffer()))) {
        made.axes = axes_of(made.region.origin, flow_.axes) | context.axes;
        made.trips = context.trips;
        made.trip = context.trip;
      }
      count_pages(made);
    }
    flow_.transfers.push_back(std::move(made));
    return static_cast<int>(flow_.transfers.size()) - 1;
  }

  void count_pages(Transfer& transfer) {
    const Region& region = transfer.region;
    const Tiling& pages = setting_.pages.at(region.buffer());
    const Tiling squares(region.extents, region.long_axes(),
                         setting_.flat ? Form::Flat : Form::Row);
    const Format format = setting_.formats.at(region.buffer());
    const int row_axis = pages.form == Form::Matrix && format.block_bits == 0 ? pages.axes[0] : -1;
    bool aligned = squares.axes == pages.axes && (row_axis >= 0 || !transfer.rows.defined());
    transfer.by_rows = aligned && transfer.rows.defined();
    transfer.pages = 1;
    transfer.page_bytes = pages.page_bytes(format);
    for (size_t axis = 0; axis < region.extents.size(); ++axis) {
      const int64_t side = pages.sides[axis];
      const int64_t extent = region.extents[axis];
      const int64_t step = std::gcd(analyzer_.divisor(region.origin.arg(axis)), side);
      const bool shifted = aligned && step != side && static_cast<int>(axis) == row_axis;
      transfer.by_rows = transfer.by_rows || shifted;
      aligned = aligned && (step == side || shifted) && extent % side == 0;
      transfer.pages *= ceil_div(extent + (side - step) / 2, side);
      const Interval reach = analyzer_.bounds(region.origin.arg(axis));
      if (!reach.is_finite() || reach.low < 0) continue;
      const int64_t first = reach.low / side;
      const auto spanned = static_cast<double>(ceil_div(reach.high + extent, side) - first);
      transfer.inside *=
          std::clamp(static_cast<double>(pages.squares_on(axis) - first) / spanned, 0., 1.);
    }
    transfer.by_rows = transfer.by_rows && aligned;
    if (transfer.by_rows && !transfer.is_store) {
      Shape covering = region.long_extents();
      covering[covering.size() - 2] += kSide;
      transfer.spare =
          make_tile("spare", region.type(), Scope::Shared, covering, transfer.location);
      squares_.formats[transfer.spare] = format;
      note_tile(transfer.spare);
      used_.insert(transfer.spare);
    }
    const auto refuse = [&](const std::string& cause, const std::string& way_out) {
      squares_.obstacle(transfer.location, fmt::format(fmt::runtime(cause), region.buffer()->name),
                        way_out);
    };
    if (transfer.combine)
      refuse("it merges into {} atomically", "Let the planner split the reduction.");
    if (transfer.mask)
      refuse("it writes only some elements of a tile of {}", "Store whole tiles with T.copy.");
    if (!aligned) {
      refuse("this tile of {} is not made of whole pages",
             "A tensor lies in pages of 32×32 elements, or of 32, or 1024, for vectors. Take its "
             "tiles on the same axes everywhere. Only the rows of a matrix may start inside a "
             "page, if it is not "
             "held as block floats.");
    }
    if (!format.is_native()) {
      refuse("{} holds " + region.type().name(),
             "The emitted kernels take tensors of float16, bfloat16, float32 and integers.");
    }
    if (!transfer.is_store && staged_.kernel.safe_values.contains(region.buffer())) {
      refuse("{} has a safe value", "Loads outside a tensor give zero. Mask the tile afterwards.");
    }
    for (const auto& [other, unused] : setting_.pages) {
      if (other != region.buffer() && storage_of(other) == storage_of(region.buffer())) {
        refuse("{} is accessed in two shapes", "Give it one shape.");
      }
    }
  }

  int64_t note_tile(const Buffer& tile) {
    const Tiling& tiling = flow_.tilings.emplace(tile, squares_.tiling(tile)).first->second;
    const int64_t copies = tile->scope == Scope::Local ? staged_.kernel.threads : 1;
    const int64_t elements = std::max(tiling.count * kSquare, product(tiling.shape) * copies);
    const Format format = flow_.formats[tile] = squares_.format(tile);
    return flow_.tiles[tile].bytes = ceil_div(elements, kSquare) * format.square_bytes();
  }

  void lower(const Node& task) {
    std::vector<SquareOp>& ops = ops_[task.id];
    for (const Stmt& stmt : task.statement) {
      const Stmt whole = task.transfers.empty() ? stmt : zero_past_edges(stmt, task);
      std::ranges::move(squares_.lower(whole, analyzer_), std::back_inserter(ops));
    }
    fuse_chains(ops, squares_, [&](const Buffer& tile) {
      return is_live_after(staged_.kernel.body, task.statement.back(), tile);
    });
  }

  void schedule_tasks() {
    std::vector<const SquareOp*> all;
    for (const auto& [task, ops] : ops_) {
      for (const SquareOp& op : ops) all.push_back(&op);
    }
    narrow_intermediates(all, squares_);
    schedule_tasks(flow_.body);
    flow_.prologue.schedule = schedule_prologue(used_, squares_);
    for (const Buffer& tile : used_) note_tile(tile);
    for (auto& [tile, facts] : flow_.tiles) facts.bytes = used_.contains(tile) ? facts.bytes : 0;
  }

  void schedule_tasks(std::vector<Node>& body) {
    for (Node& task : body) {
      schedule_tasks(task.body);
      if (task.kind != Node::Kind::Task) continue;
      const std::vector<Covered> ops = cover(ops_.at(task.id), squares_);
      task.schedule = schedule(ops, squares_, !task.transfers.empty());
      for_each_call(task.schedule.calls, [&](const UnitCall& call) {
        if (call.a) used_.insert(call.a);
        if (call.b) used_.insert(call.b);
      });
      const bool opaque =
          std::ranges::any_of(ops, [](const Covered& each) { return each.op.opaque_steps > 0; });
      visit_exprs(task.statement, [&](const Expr& expr) {
        if (!expr->buffer) return;
        note_tile(storage_of(expr->buffer));
        if (opaque) used_.insert(storage_of(expr->buffer));
      });
    }
  }

  /// A page is stored whole. If a later load will take its padding for the zeros outside the
  /// tensor, zeros must be stored there.
  Stmt zero_past_edges(const Stmt& stmt, const Node& task) {
    for (const int index : task.transfers) {
      const Transfer& store = flow_.transfers[index];
      if (store.peer.defined() || !effects_of(stmt).writes.contains(store.tile)) continue;
      const Tiling& pages = setting_.pages.at(store.region.buffer());
      const bool padded = std::ranges::any_of(
          pages.axes, [&](int axis) { return pages.shape[axis] % pages.sides[axis] != 0; });
      const bool loaded = std::ranges::any_of(setting_.function.kernels, [&](const Kernel& kernel) {
        return effects_of(kernel.body).reads.contains(storage_of(store.region.buffer()));
      });
      if (!padded || !loaded) continue;
      if (stmt.kind() != StmtKind::Copy && stmt.kind() != StmtKind::Parallel &&
          stmt.kind() != StmtKind::Fill) {
        squares_.obstacle(stmt.location(), "it writes a tensor directly", "Use T.copy for that.");
        continue;
      }
      const Stmt loop = stmt.kind() == StmtKind::Parallel ? stmt : as_parallel_loop(stmt);
      const Block masked = rewrite(Block{loop}, [&](const Stmt& inner, Block& out) {
        const auto* element = inner.as<Store>();
        if (element == nullptr || element->target->buffer != store.tile)
          return out.push_back(inner);
        Expr inside = bool_constant(true);
        for (const int axis : pages.axes) {
          inside = inside &&
                   store.region.origin.arg(axis) + element->target.arg(axis) < pages.shape[axis];
        }
        out.push_back(inner.with(
            Store{element->target, select(inside, element->value, cast(store.tile->type, 0))}));
      });
      Node rest = task;
      std::erase(rest.transfers, index);
      return zero_past_edges(masked.front(), rest);
    }
    return stmt;
  }

  static bool depends_on(const std::vector<Node>& body, const Expr& counter) {
    return std::ranges::any_of(body, [&](const Node& node) {
      return (node.head.defined() && uses(node.head, counter)) || depends_on(node.body, counter);
    });
  }

  void count(const std::vector<Node>& body, IndexValues& values, double times, int64_t place) {
    for (const Node& node : body) {
      flow_.counts[node.id][place] += times;
      const int64_t repeats = node.head.defined() ? std::max<int64_t>(values(node.head), 0) : 1;
      if (node.kind != Node::Kind::Loop || !depends_on(node.body, node.variable)) {
        if (repeats > 0) count(node.body, values, times * static_cast<double>(repeats), place);
        continue;
      }
      for (int64_t trip = 0; trip < repeats; ++trip) {
        values.set(node.variable, trip);
        count(node.body, values, times, place);
      }
    }
  }

  Dataflow& flow_;
  const Setting& setting_;
  const StagedKernel& staged_;
  SquareLowering squares_;
  Analyzer analyzer_;
  std::vector<Block> runs_;
  std::map<int, std::vector<SquareOp>> ops_;  ///< By task.
  BufferSet used_;                            ///< The tiles that need memory.
  std::vector<Expr> row_limits_;              ///< Of the next store.
  int next_id_ = 0;
  bool stored_ = false;
};

}  // namespace

void for_each_node(const std::vector<Node>& nodes,
                   const std::function<void(const Node&)>& visitor) {
  for (const Node& node : nodes) {
    visitor(node);
    for_each_node(node.body, visitor);
  }
}

Dataflow analyse(std::shared_ptr<const Setting> setting, StagedKernel staged, bool one_axis) {
  const bool split =
      contains(staged.kernel.body, [](const Stmt& stmt) { return is_message(stmt, kSend); });
  if (one_axis) fuse_axes(staged, members((1U << staged.axes.size()) - 1));
  fuse_alike_axes(staged);
  const std::vector<size_t> uneven = members(control_axes(staged.kernel.body, staged));
  skip_idle_masks(staged, uneven, *setting);
  Dataflow flow{std::move(setting), staged.kernel, staged.axes};
  if (!uneven.empty()) flow.uneven = static_cast<int>(uneven.front());
  if (split) flow.split = flow.uneven;
  Analysis(flow, staged).run();
  if (split) flow.unbundled = ~AxisSet{0};
  return flow;
}

}  // namespace smalti::mesh
