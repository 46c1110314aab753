// Walks a kernel once, following a few sample executions side by side: each has its own block and
// its own trip of every loop, and a weight that says how many executions it stands for.
#include "cost/workload.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "arith/analyzer.h"
#include "cost/probe.h"
#include "ir/walk.h"
#include "passes/access.h"

namespace smalti::cost {
namespace {

constexpr int kSamples = 16;
constexpr int64_t kUnknownSize = 4096;
constexpr double kWhileTrips = 8;

using Weights = std::array<double, kSamples>;
using Values = std::array<int64_t, kSamples>;

double mean(const Weights& weights) {
  return std::accumulate(weights.begin(), weights.end(), 0.0) / kSamples;
}
double bytes_of(DataType type) { return type.bits / 8.0; }

/// A place in [0, extent). Samples come in mirrored pairs, so that a linear function's mean is
/// exact.
int64_t sample_place(int sample, size_t depth, int64_t extent) {
  const auto pair = static_cast<size_t>(sample / 2);
  const size_t stratum = (pair * (2 * depth + 1) + depth) % (kSamples / 2);
  const double jitter = std::fmod(0.5 + 0.618034 * static_cast<double>(pair), 1.0);
  const auto place =
      static_cast<int64_t>((static_cast<double>(stratum) + jitter) / kSamples * real(extent));
  return sample % 2 == 0 ? place : std::max<int64_t>(extent - 1 - place, 0);
}

bool is_shared_work(const Stmt& stmt) {
  return is_collective(stmt) || stmt.kind() == StmtKind::Barrier;
}

/// The element that a statement moves into a shared tile unchanged, perhaps under a mask.
bool is_gather(const Block& body) {
  const Store* store = body.empty() ? nullptr : body.back().as<Store>();
  if (store == nullptr || store->target->buffer->scope != Scope::Shared) return false;
  Expr value = store->value;
  while (value.op() == Op::Select && value.arg(2).op() == Op::Constant) value = value.arg(1);
  return value.op() == Op::Load && value->buffer->scope == Scope::Global &&
         std::all_of(body.begin(), body.end() - 1,
                     [](const Stmt& stmt) { return stmt.kind() == StmtKind::Let; });
}

class Counter {
 public:
  Counter(const Function& function, const Kernel& kernel, const Freedom& freedom,
          const Sizes& sizes)
      : kernel_(kernel), sizes_(sizes), work_{.pins = kernel.plan, .freedom = freedom} {
    for (const Expr& scalar : function.scalars()) {
      const auto given = sizes.find(scalar->name);
      if (given != sizes.end()) probe_[scalar] = given->second;
    }
    for (const Buffer& tensor : function.tensors()) {
      for (const Expr& size : tensor->shape) {
        if (size.op() != Op::Variable || sizes.contains(size->name)) continue;
        probe_[size] = kUnknownSize;
        work_.is_guess = true;
      }
    }
    probe_[kernel.thread] = 0;
  }

  std::optional<KernelWork> run() {
    if (amount(kernel_.condition) == 0) return std::nullopt;
    work_.threads = kernel_.threads;
    work_.order = kernel_.order;
    for (int axis = 0; axis < 3; ++axis) {
      work_.grid[axis] = amount(kernel_.grid[axis]);
      work_.grid_divisor[axis] = Analyzer().divisor(kernel_.grid[axis]);
      if (work_.grid[axis] == 0) return std::nullopt;
      Values extents;
      extents.fill(work_.grid[axis]);
      push_sampled(kernel_.block[axis], extents);
    }
    work_.sections.emplace_back();
    Weights once;
    once.fill(1);
    trips_ = once;
    walk(kernel_.body, once, 0);
    work_.longest = *std::max_element(trips_.begin(), trips_.end()) / mean(trips_);
    for (auto& [buffer, tile] : tiles_) work_.tiles.push_back(tile);
    return std::move(work_);
  }

 private:
  struct Sampled {
    Expr variable;
    Values values;
  };
  /// A loop inside a sweep.
  struct Axis {
    Expr variable;
    int64_t extent = 1;
    bool is_rolled = false;
  };
  /// The sweep that is being counted.
  struct Nest {
    std::vector<Axis> axes;
    size_t row_axis = 0;
    double repeats = 1;  ///< Of the present statement, for each point.
    Sweep sweep;
    Buffer gathered;
    std::vector<Expr> seen;
    Section* section = nullptr;
  };

  int64_t amount(const Expr& expr) {
    const int before = probe_.guesses();
    const int64_t value = probe_.value(probe_.expand(expr));
    work_.is_guess = work_.is_guess || probe_.guesses() > before;
    return std::max<int64_t>(value, 0);
  }

  void go_to(int sample) {
    for (const Sampled& each : sampled_) probe_[each.variable] = each.values[sample];
  }
  void go_to_start() {
    for (const Sampled& each : sampled_) probe_[each.variable] = 0;
  }

  Values amounts(const Expr& expr) {
    Values values;
    values.fill(std::max<int64_t>(expr.as_int().value_or(0), 0));
    for (int sample = 0; sample < kSamples && !expr.as_int(); ++sample) {
      go_to(sample);
      values[sample] = amount(expr);
    }
    return values;
  }

  void push_sampled(const Expr& variable, Values extents) {
    for (int sample = 0; sample < kSamples; ++sample)
      extents[sample] = sample_place(sample, sampled_.size(), extents[sample]);
    sampled_.push_back({variable, extents});
  }

  // ---- Statements of the whole block.

  void walk(const Block& block, const Weights& weights, size_t section) {
    for (const Stmt& stmt : block) {
      ++position_;
      if (const auto* let = stmt.as<Let>()) probe_.define(let->variable, let->value);
      if (stmt.kind() == StmtKind::Barrier) {
        work_.sections[section].barriers += mean(weights);
      } else if (is_collective(stmt)) {
        collective(stmt, mean(weights), work_.sections[section]);
      } else if (contains({stmt}, is_shared_work)) {
        control(stmt, weights, section);
      } else if (stmt.kind() != StmtKind::Let || stmt.as<Let>()->value.type().is_float()) {
        Nest nest =
            open_sweep({{kernel_.thread, kernel_.threads}}, mean(weights), work_.sections[section]);
        nest.sweep.per_thread = true;
        count_statement(stmt, nest);
        close_sweep(nest);
      }
    }
  }

  void control(const Stmt& stmt, const Weights& weights, size_t section) {
    if (const auto* branch = stmt.as<If>()) {
      // A condition that cannot be told is taken to hold.
      const bool on_threads = uses(probe_.expand(branch->condition), kernel_.thread);
      work_.names_threads = work_.names_threads || on_threads;
      const int before = probe_.guesses();
      const Values holds = amounts(branch->condition);
      const bool is_known = probe_.guesses() == before && !on_threads;
      Weights taken = weights;
      Weights other = weights;
      for (int s = 0; s < kSamples && !on_threads; ++s)
        (!is_known || holds[s] != 0 ? other : taken)[s] = 0;
      walk(branch->then_body, taken, section);
      walk(branch->else_body, other, section);
    } else if (const auto* threads = stmt.as<Threads>()) {
      work_.names_threads = work_.schedules_itself = true;
      walk(threads->body, weights, section);
    } else {
      serial_loop(stmt, weights, section);
    }
  }

  void serial_loop(const Stmt& stmt, const Weights& weights, size_t section) {
    const auto* loop = stmt.as<For>();
    const Values extents = loop != nullptr ? amounts(loop->extent) : Values{};
    Weights inner;
    for (int s = 0; s < kSamples; ++s) {
      inner[s] = weights[s] * (loop != nullptr ? real(extents[s]) : kWhileTrips);
      trips_[s] += inner[s];
    }
    work_.is_guess = work_.is_guess || loop == nullptr;
    if (loop == nullptr || loop->kind != LoopKind::Unrolled) {
      section = work_.sections.size();
      work_.sections.push_back({mean(weights), mean(inner), loop != nullptr ? loop->stages : 0});
      if (stmt.identity() == work_.freedom.sum_loop) work_.sum_section = section;
    }
    if (loop != nullptr) push_sampled(loop->variable, extents);
    const int start = position_;
    for_each_body(stmt, [&](const Block& body) { walk(body, inner, section); });
    if (loop != nullptr) sampled_.pop_back();
    if (loop == nullptr || loop->kind != LoopKind::Unrolled)
      std::tie(work_.sections[section].first, work_.sections[section].last) =
          std::pair(start, position_);
    for (auto& [buffer, tile] : tiles_) {
      if (tile.first <= start && tile.last > start) tile.last = position_ + 1;
    }
    ++position_;
  }

  void touch(const Buffer& view) {
    const Buffer& buffer = storage_of(view);
    if (buffer->scope == Scope::Global) return;
    const auto [entry, is_new] = tiles_.try_emplace(buffer);
    if (is_new) {
      entry->second = {buffer, real(product(static_shape(buffer))) * bytes_of(buffer->type),
                       position_};
    }
    entry->second.last = position_;
    entry->second.is_detour = false;
  }

  void collective(const Stmt& stmt, double count, Section& section) {
    if (const auto* loop = stmt.as<Parallel>()) return parallel(*loop, count, section);
    const Effects effects = effects_of(stmt);
    for (const BufferSet* buffers : {&effects.reads, &effects.writes}) {
      for (const Buffer& buffer : *buffers) touch(buffer);
    }
    if (const auto* gemm = stmt.as<Gemm>()) {
      section.products.push_back({*gemm, count, products_++});
      sums_.insert(gemm->c.buffer());
    } else if (const auto* copy = stmt.as<Copy>()) {
      count_copy(*copy, count, section);
    } else if (const auto* fill = stmt.as<Fill>()) {
      Sweep sweep = box_sweep(fill->destination, count);
      count_box(fill->destination, true, sweep, section);
      section.sweeps.push_back(sweep);
    } else {
      const auto* reduce = stmt.as<Reduce>();
      const Region& source = reduce != nullptr ? reduce->source : stmt.as<Scan>()->source;
      const int axis = reduce != nullptr ? reduce->axis : stmt.as<Scan>()->axis;
      section.folds.push_back(
          {real(product(source.extents) / source.extents[axis]), real(source.extents[axis]), count,
           axis == source.buffer()->rank() - 1, sums_.contains(source.buffer())});
    }
  }

  // ---- Boxes.

  static Sweep box_sweep(const Region& region, double count) {
    const Shape extents = region.long_extents();
    return {.points = real(product(extents)),
            .row = extents.empty() ? 1 : real(extents.back()),
            .count = count};
  }

  void count_copy(const Copy& copy, double count, Section& section) {
    const Scope from = copy.source.scope();
    const Scope to = copy.destination.scope();
    Sweep sweep = box_sweep(copy.destination, count);
    sweep.conversions = copy.source.type() != copy.destination.type() ? 1 : 0;
    sweep.only_loads = from == Scope::Global && to == Scope::Shared && sweep.conversions == 0;
    sweep.only_stores = to == Scope::Global && from != Scope::Global;
    count_box(copy.source, false, sweep, section);
    if (sweep.only_loads) {
      section.transfers.back().route =
          copy.path == CopyPath::NoTensorMap ? Route::Gather : Route::Box;
      section.transfers.back().tile = storage_of(copy.destination.buffer());
    }
    count_box(copy.destination, true, sweep, section);
    if (copy.combine && to == Scope::Global) section.transfers.back().atomic = true;
    section.sweeps.push_back(sweep);
    if (from == Scope::Shared && to == Scope::Global && emptied_into_ == copy.source.buffer()) {
      Tile& tile = tiles_.at(storage_of(emptied_into_));
      tile.is_detour = tile.first == position_ - 1;
    }
    emptied_into_ = from == Scope::Fragment ? copy.destination.buffer() : nullptr;
  }

  static void count_tile_access(const Buffer& buffer, double share, Sweep& sweep) {
    sweep.accesses += share;
    if (buffer->scope == Scope::Shared) sweep.shared_bytes += share * bytes_of(buffer->type);
    if (buffer->scope == Scope::Fragment) sweep.fragment_bytes += share * bytes_of(buffer->type);
  }

  void count_box(const Region& region, bool writes, Sweep& sweep, Section& section) {
    count_tile_access(region.buffer(), 1, sweep);
    if (writes && region.scope() == Scope::Fragment) sweep.fragment = region.buffer();
    if (region.extents.back() == 1 && sweep.points > 1 && !region.buffer()->shape.back().is_int(1))
      sweep.scattered += 1;
    if (region.scope() != Scope::Global) return;
    Transfer transfer = start_transfer(probe_.expand(region.origin), sweep.count, writes);
    transfer.points = sweep.points;
    transfer.bytes = transfer.run_bytes = bytes_of(region.type());
    bool is_contiguous = true;
    double inside = 1;
    for (int axis = region.buffer()->rank() - 1; axis >= 0; --axis) {
      const int64_t size = std::max<int64_t>(amount(region.buffer()->shape[axis]), 1);
      const int64_t pieces = ceil_div(size, region.extents[axis]);
      transfer.bytes *= real(size) / real(pieces);
      if (is_contiguous) transfer.run_bytes *= real(std::min(size, region.extents[axis]));
      is_contiguous = is_contiguous && pieces == 1;
      if (size % region.extents[axis] != 0) inside *= 1 - 1 / real(pieces);
    }
    transfer.edge_share = 1 - inside;
    count_overhang(region, transfer);
    section.transfers.push_back(transfer);
  }

  void count_overhang(const Region& region, Transfer& transfer) {
    const Expr origin = probe_.expand(region.origin);
    const Shape extents = region.long_extents();
    transfer.rows = extents.size() > 1 ? extents[0] : 1;
    for (int axis = 0; axis < region.buffer()->rank(); ++axis) {
      const double size = real(amount(region.buffer()->shape[axis]));
      const double extent = real(region.extents[axis]);
      transfer.short_share = std::max(transfer.short_share, 1 - size / extent);
      for (int along = 0; along < 2 && size > extent; ++along) {
        const Expr& block = kernel_.block[along];
        if (!uses(origin.arg(axis), block)) continue;
        probe_[block] = work_.grid[along] - 1;
        const double past = real(probe_.value(origin.arg(axis))) + extent - size;
        probe_[block] = 0;
        transfer.overhang[along] = std::clamp(past / extent, transfer.overhang[along], 1.0);
      }
    }
  }

  /// A dynamic stride that was not given is taken to be that of a dense tensor.
  int64_t pitch_of(const Buffer& tensor) {
    const bool is_given =
        !tensor->strides.empty() && !contains(tensor->strides.rbegin()[1], [&](const Expr& node) {
          return node.op() == Op::Variable && !sizes_.contains(node->name);
        });
    return amount(is_given ? tensor->strides.rbegin()[1] : tensor->shape.back());
  }

  /// What does not depend on the shape of the access. It leaves every variable at 0.
  Transfer start_transfer(const Expr& element, double count, bool writes) {
    const Buffer& tensor = element->buffer;
    Transfer transfer{.tensor = storage_of(tensor), .count = count, .writes = writes};
    transfer.tensor_bytes = bytes_of(tensor->type);
    for (const Expr& size : tensor->shape) transfer.tensor_bytes *= real(amount(size));
    if (tensor->rank() > 1) transfer.pitch_bytes = pitch_of(tensor) * tensor->type.bits / 8;
    go_to_start();
    const int64_t start = probe_.offset(element);
    const auto stays = [&](const Expr& variable, int64_t place) {
      probe_[variable] = place;
      const bool is_same = probe_.offset(element) == start;
      probe_[variable] = 0;
      return is_same;
    };
    for (int axis = 0; axis < 3; ++axis) {
      const Expr& block = kernel_.block[axis];
      int64_t& sharers = transfer.sharers[axis];
      if (!uses(element, block)) sharers = work_.grid[axis];
      while (sharers < work_.grid[axis] && stays(block, sharers))
        sharers = std::min(2 * sharers, work_.grid[axis]);
    }
    if (sampled_.size() > 3) {
      const Sampled& loop = sampled_.back();
      const int64_t trips = *std::max_element(loop.values.begin(), loop.values.end()) + 1;
      int64_t repeats = 1;
      while (repeats < trips && stays(loop.variable, repeats)) repeats *= 2;
      transfer.fresh_share = 1 / real(std::min(repeats, trips));
    }
    return transfer;
  }

  // ---- Sweeps.

  Nest open_sweep(std::vector<Axis> axes, double count, Section& section) {
    Nest nest{.axes = std::move(axes), .sweep = {.points = 1, .count = count}, .section = &section};
    for (size_t i = 0; i < nest.axes.size(); ++i) {
      probe_[nest.axes[i].variable] = 0;
      nest.sweep.points *= real(nest.axes[i].extent);
      if (nest.axes[i].extent > 1) nest.row_axis = i;
    }
    nest.sweep.row = real(nest.axes[nest.row_axis].extent);
    return nest;
  }

  static void close_sweep(Nest& nest) {
    Sweep& sweep = nest.sweep;
    if (!sweep.fragment || sweep.fragment->type.bits > 16) sweep.widenings = 0;
    if (sweep.widenings > 0) sweep.packed = sweep.arithmetic + sweep.conversions - sweep.widenings;
    if (sweep.points > 0) nest.section->sweeps.push_back(sweep);
  }

  int64_t mean_extent(const Expr& extent) {
    const Values values = amounts(extent);
    return ceil_div(std::accumulate(values.begin(), values.end(), int64_t{0}), int64_t{kSamples});
  }

  void parallel(const Parallel& loop, double count, Section& section) {
    std::vector<Axis> axes;
    for (size_t i = 0; i < loop.variables.size(); ++i)
      axes.push_back({loop.variables[i], mean_extent(loop.extents[i])});
    Nest nest = open_sweep(std::move(axes), count, section);
    nest.sweep.only_loads = is_gather(loop.body);
    if (nest.sweep.only_loads)
      nest.gathered = storage_of(loop.body.back().as<Store>()->target->buffer);
    for (const Stmt& stmt : loop.body) count_statement(stmt, nest);
    close_sweep(nest);
  }

  void count_statement(const Stmt& stmt, Nest& nest) {
    if (const auto* loop = stmt.as<For>()) {
      const int64_t extent = mean_extent(loop->extent);
      const double before = nest.repeats;
      probe_[loop->variable] = 0;
      nest.axes.push_back({loop->variable, extent, loop->kind == LoopKind::Serial && extent > 16});
      nest.repeats *= real(extent);
      for (const Stmt& inner : loop->body) count_statement(inner, nest);
      nest.repeats = before;
      nest.axes.pop_back();
      return;
    }
    const StmtKind kind = stmt.kind();
    if (const auto* let = stmt.as<Let>()) probe_.define(let->variable, let->value);
    if (kind == StmtKind::Issue || kind == StmtKind::Extern)
      work_.names_threads = work_.schedules_itself = true;
    if (kind == StmtKind::WarpExchange) nest.sweep.functions += nest.repeats;
    for_each_expr(stmt,
                  [&](const Expr& expr) { count_expr(expr, kind == StmtKind::Atomic, nest); });
    for_each_body(stmt, [&](const Block& body) {
      for (const Stmt& inner : body) count_statement(inner, nest);
    });
  }

  /// Of `float(int(code) - zero)`, the code. Its widening subtracts a bias, and the zero with it.
  static Expr offset_code(const Expr& expr) {
    if (expr.op() != Op::Cast || !expr.type().is_float() || expr.arg(0).op() != Op::Sub) return {};
    const Expr& wide = expr.arg(0).arg(0);
    const bool is_code = wide.op() == Op::Cast && wide.type().is_integer() &&
                         wide.arg(0).type().bits <= 8 && wide.arg(0)->reads_memory;
    return is_code ? wide.arg(0) : Expr();
  }

  /// Whether it adds a multiple to a product's sums: one instruction, with its multiplication.
  static bool scales_into_sum(const Expr& expr, const Section& section) {
    const auto is_sum = [](const Expr& term) {
      return term.op() == Op::Load && term->buffer->scope == Scope::Fragment;
    };
    return !section.products.empty() && expr.op() == Op::Add && expr.type() == kFloat32 &&
           is_sum(expr.arg(0)) && expr.arg(1).op() == Op::Mul;
  }

  /// Whether it reads a register that a long run of elements share, as a block's scale is.
  static bool serves_run(const Expr& expr) {
    return expr.op() == Op::Load && expr->buffer->scope == Scope::Fragment &&
           expr->args.size() == 1 && expr.arg(0).op() == Op::Div &&
           expr.arg(0).arg(1).as_int().value_or(0) >= 32;
  }

  /// Returns whether the value changes along the row. What does not is worked out once for many.
  bool count_expr(const Expr& expr, bool is_atomic, Nest& nest) {
    const Op op = expr.op();
    if (op == Op::Constant) return false;
    if (op == Op::Variable) {
      work_.names_threads = work_.names_threads || expr.get() == kernel_.thread.get();
      const auto is_axis = [&](const Axis& axis) { return axis.variable->bits == expr->bits; };
      const auto row = nest.axes.begin() + static_cast<ptrdiff_t>(nest.row_axis);
      if (std::any_of(row, nest.axes.end(), is_axis)) return true;
      return expr.type().is_float() || uses(probe_.expand(expr), row->variable);
    }
    if (const Expr code = offset_code(expr); code.defined())
      return count_expr(cast(expr.type(), code), false, nest);
    if (serves_run(expr)) return count_expr(load(expr->buffer, {0}), false, nest);
    bool varies = nest.sweep.per_thread;
    for (const Expr& argument : expr->args) varies = count_expr(argument, false, nest) || varies;
    const double share = nest.repeats * (varies ? 1 : 1 / std::min(nest.sweep.row, 16.0));
    Sweep& sweep = nest.sweep;
    const bool is_data = expr->reads_memory || expr.arg(0).type().is_float();
    if (op == Op::Load || op == Op::Address) {
      count_access(expr, share, is_atomic, nest);
    } else if (op == Op::Cast) {
      sweep.conversions += is_data ? share : 0;
      sweep.widenings += is_data && expr.arg(0).type().bits <= 8 ? share : 0;
    } else if (op == Op::Div || op == Op::Mod || op == Op::TruncDiv || op == Op::TruncMod) {
      const bool is_shift = is_power_of_two(expr.arg(1).as_int().value_or(0));
      (is_shift ? sweep.masks : is_data ? sweep.functions : sweep.divisions) += share;
    } else if (is_float_function(op) && op < Op::Floor) {
      sweep.functions += share;
    } else if (is_data) {
      const bool is_free = op == Op::Reinterpret || scales_into_sum(expr, *nest.section);
      sweep.arithmetic += is_free ? 0 : share;
    } else if (gives_bool(op)) {
      sweep.masks += share;
    }
    return varies;
  }

  void count_access(const Expr& access, double share, bool is_atomic, Nest& nest) {
    const Buffer& buffer = access->buffer;
    touch(buffer);
    if (buffer->scope == Scope::Local) return;
    const auto is_known = [&](const Expr& old) { return same(old, access); };
    if (std::any_of(nest.seen.begin(), nest.seen.end(), is_known)) return;
    nest.seen.push_back(access);
    count_tile_access(buffer, share, nest.sweep);
    if (access.op() == Op::Address && buffer->scope == Scope::Fragment)
      nest.sweep.fragment = buffer;
    const Expr element = probe_.expand(access);
    const Axis& row = nest.axes[nest.row_axis];
    const bool is_tensor = buffer->scope == Scope::Global;
    if (!is_tensor && same(element->args.back(), row.variable)) return;

    go_to_start();
    const int64_t start = probe_.offset(element);
    const auto distance = [&](const Axis& axis, int64_t place) {
      probe_[axis.variable] = place;
      const int64_t moved = std::abs(probe_.offset(element) - start);
      probe_[axis.variable] = 0;
      return moved;
    };
    if (row.extent > 1 && !nest.sweep.per_thread && distance(row, 1) != 1 &&
        distance(row, row.extent - 1) != 0) {
      nest.sweep.scattered += share;
    }
    if (!is_tensor) return;

    // Each axis takes `places` distinct values, of which `even` are `stride` apart.
    struct Motion {
      int64_t stride, places, even;
    };
    std::vector<Motion> motions;
    double waits = 1;
    for (const Axis& axis : nest.axes) {
      int64_t step = uses(element, axis.variable) ? 1 : axis.extent;
      while (step < axis.extent && distance(axis, step) == 0) step *= 2;
      if (step >= axis.extent) continue;
      Motion motion{distance(axis, step), ceil_div(axis.extent, step), ceil_div(axis.extent, step)};
      while (motion.even > 2 &&
             distance(axis, (motion.even - 1) * step) != (motion.even - 1) * motion.stride) {
        motion.even = ceil_div(motion.even, int64_t{2});
      }
      motions.push_back(motion);
      if (axis.is_rolled) waits *= real(motion.places);
    }
    std::sort(motions.begin(), motions.end(),
              [](const Motion& a, const Motion& b) { return a.stride < b.stride; });
    Transfer transfer = start_transfer(element, nest.sweep.count, access.op() == Op::Address);
    double run = 1;
    double elements = 1;
    for (const Motion& motion : motions) {
      elements *= real(motion.places);
      if (real(motion.stride) <= run) run += real(motion.stride * (motion.even - 1));
    }
    transfer.bytes = std::min(elements * bytes_of(buffer->type), transfer.tensor_bytes);
    transfer.run_bytes = std::min(run * bytes_of(buffer->type), transfer.bytes);
    transfer.points = nest.sweep.points * share;
    transfer.atomic = is_atomic;
    transfer.tile = nest.gathered;
    transfer.route = nest.gathered ? Route::Gather : Route::Direct;
    const int64_t width = std::max<int64_t>(amount(buffer->shape.back()), 1);
    if (const int64_t piece = std::llround(run); piece < width && width % piece != 0)
      transfer.edge_share = 1 / real(ceil_div(width, piece));
    if (!transfer.writes) nest.sweep.serial_loads = std::max(nest.sweep.serial_loads, waits - 1);
    if (transfer.bytes > 0) nest.section->transfers.push_back(transfer);
  }

  const Kernel& kernel_;
  const Sizes& sizes_;
  Probe probe_;
  KernelWork work_;
  std::vector<Sampled> sampled_;  ///< The block's indices, then the open loops'.
  Weights trips_{};
  BufferMap<Tile> tiles_;
  BufferSet sums_;
  Buffer emptied_into_;  ///< By the last copy, from a fragment.
  int position_ = 0;
  size_t products_ = 0;
};

}  // namespace

int64_t value_at(const Expr& expr, const Sizes& sizes) {
  const Expr value = rewrite(expr, [&](const Expr& node) {
    return node.op() == Op::Variable ? int_constant(node.type(), sizes.at(node->name)) : node;
  });
  return value.as_int().value();
}

std::optional<KernelWork> work_of(const Function& function, const Kernel& kernel,
                                  const Freedom& freedom, const Sizes& sizes) {
  return Counter(function, kernel, freedom, sizes).run();
}

Workload workload_of(const Function& function, const Sizes& sizes) {
  Workload workload;
  for (const Kernel& kernel : function.kernels) {
    std::optional<KernelWork> work = work_of(function, kernel, freedom_of(function, kernel), sizes);
    if (!work) continue;
    workload.is_guess = workload.is_guess || work->is_guess;
    workload.kernels.push_back(std::move(*work));
  }
  return workload;
}

}  // namespace smalti::cost
