// Orders what threads do inside a branch or loop that only some of them take. No barrier can stand
// there, so where one thread may touch what another wrote, the branch is cut, and `insert_barriers`
// finds the pieces side by side:
//
//   if t < 40: v = s[39 - t]; s[t] = v   ->   if t < 40: v_held = s[39 - t]
//                                             if t < 40: s[t] = v_held
//
// A loop whose length varies by thread runs for the longest of them. In a kernel whose ranges of
// threads wait for each other, a cut would deadlock, so each range gets barriers of its own.
#include <algorithm>
#include <utility>

#include "cuda/passes.h"
#include "ir/walk.h"
#include "passes/reach.h"
#include "passes/thread_ranges.h"
#include "passes/variance.h"

namespace smalti::cuda {
namespace {

/// Puts statements under the conditions on which they run.
using Guard = std::function<Block(const Block&)>;

bool waits_for_others(const Stmt& stmt) {
  return as_issue(stmt, Meaning::MbarrierWait) != nullptr ||
         as_issue(stmt, Meaning::BarrierSync) != nullptr ||
         as_issue(stmt, Meaning::BarrierArrive) != nullptr;
}

bool is_block_barrier(const Stmt& stmt) {
  return stmt.kind() == StmtKind::Barrier && !stmt.as<Barrier>()->warp_only;
}

/// Finds accesses of different threads that must keep their order.
class Hazards {
 public:
  Hazards(const Lowering& state, const Variance& variance)
      : state_(state),
        variance_(variance),
        written_(written_tensors(state.function, state.kernel)) {}

  /// Between any two statements of the block, at any depth, or two iterations of its loops.
  bool within(const Block& block, Analyzer& analyzer) const {
    const Interval threads = analyzer.bounds(state_.kernel.thread);
    const BufferSet written = effects_of(block).writes;
    const auto is_common = [&](const Buffer& buffer) {
      return (buffer->scope == Scope::Shared && buffer->arrivals.empty() &&
              written.contains(buffer)) ||
             written_.contains(buffer);
    };
    if (threads.low == threads.high || std::ranges::none_of(written, is_common)) return false;
    const std::vector<Reach> reaches = reaches_of(without_idle_threads(block), analyzer, is_common);
    ExprSet moving = variance_.variables();
    visit(block, [&](const Stmt& stmt) {
      if (stmt.kind() == StmtKind::For || stmt.kind() == StmtKind::While)
        moving.merge(variables_defined_in({stmt}));
    });
    for (size_t i = 0; i < reaches.size(); ++i) {
      for (size_t j = i; j < reaches.size(); ++j) {
        if (conflict(reaches[i], reaches[j], i == j, moving)) return true;
      }
    }
    return false;
  }

 private:
  /// What one thread does alone is in order, whatever its indices.
  Block without_idle_threads(const Block& block) const {
    const auto* branch = block.size() == 1 ? block[0].as<If>() : nullptr;
    if (branch == nullptr || !branch->else_body.empty()) return block;
    const auto chosen =
        chosen_threads(branch->condition, state_.kernel.thread, {0, state_.kernel.threads});
    return chosen && chosen->count == 1 ? Block{} : block;
  }

  bool conflict(const Reach& a, const Reach& b, bool is_self, const ExprSet& moving) const {
    const Mention& x = a.mention;
    const Mention& y = b.mention;
    // What an instruction or an external function does through a pointer, its caller orders.
    if ((!x.writes && !y.writes) || (x.atomic && y.atomic && x.operation == y.operation) ||
        x.anywhere || y.anywhere) {
      return false;
    }
    // One store has no order among its threads, nor has a scatter among its iterations.
    const bool repeats = !a.counters.empty() || a.is_in_while;
    if (is_self && (!repeats || is_collective(a.stmt) || scatters(a))) return false;
    if (is_self && !a.is_in_while && meet_only_within(a, a, a.counters, moving)) return false;
    if (a.buffer() != b.buffer()) {
      const BufferSet& aliased = state_.function.may_alias;
      return storage_of(a.buffer()) == storage_of(b.buffer()) ||
             (aliased.contains(storage_of(a.buffer())) && aliased.contains(storage_of(b.buffer())));
    }
    return !meet_only_within(a, b, {state_.kernel.thread}, moving);
  }

  bool scatters(const Reach& reach) const {
    return reach.reads_its_index() || std::ranges::any_of(reach.ranges, [&](const auto& entry) {
             const auto is_it = [&](const Expr& counter) { return same(counter, entry.first); };
             return variance_.varies(entry.first) && !is_it(state_.kernel.thread) &&
                    std::ranges::none_of(reach.counters, is_it);
           });
  }

  const Lowering& state_;
  const Variance& variance_;
  BufferSet written_;
};

class BranchCutter {
 public:
  explicit BranchCutter(Lowering& state)
      : state_(state),
        variance_(state.kernel),
        hazards_(state, variance_),
        analyzer_(state.function, state.kernel),
        has_roles_(contains(state.kernel.body, waits_for_others)) {}

  /// A block that all of `range` runs.
  Block run(const Block& block, ThreadRange range) {
    const Analyzer::Scope scope(analyzer_);
    Block out;
    for (const Stmt& stmt : block) {
      const auto* threads = stmt.as<Threads>();
      if (threads != nullptr && !is_whole_warps(threads->range) && threads->range.count > 1) {
        const bool is_cut = contains(threads->body, is_block_barrier) || has_hazard(stmt);
        is_cut && !contains({stmt}, waits_for_others) ? cut(stmt, std::identity(), out)
                                                      : out.push_back(stmt);
      } else if (stmt.kind() != StmtKind::Parallel && !variance_.diverges(stmt)) {
        out.push_back(map_bodies_in_context(stmt, analyzer_, [&](const Block& body) {
          return run(body, threads != nullptr ? threads->range : range);
        }));
      } else if (stmt.kind() == StmtKind::Parallel || !has_hazard(stmt)) {
        out.push_back(stmt);
      } else if (!has_roles_ || !add_roles(stmt, range, out)) {
        refuse_waits(stmt);
        cut(stmt, std::identity(), out);
      }
      if (stmt.kind() == StmtKind::Let) analyzer_.enter(stmt);
    }
    return out;
  }

 private:
  bool is_whole_warps(ThreadRange range) const {
    return range.first % state_.machine.warp_size == 0 &&
           range.count % state_.machine.warp_size == 0;
  }

  bool has_hazard(const Stmt& stmt) { return hazards_.within({stmt}, analyzer_); }

  /// Makes a Threads statement of each side of a branch, if each is of whole warps.
  bool add_roles(const Stmt& stmt, ThreadRange range, Block& out) {
    const auto* branch = stmt.as<If>();
    if (branch == nullptr) return false;
    Block roles;
    for (const auto& [test, body] : {std::pair(branch->condition, &branch->then_body),
                                     std::pair(!branch->condition, &branch->else_body)}) {
      const Stmt side = stmt.with(If{test, *body});
      const auto chosen = chosen_threads(test, state_.kernel.thread, range);
      if (!chosen) return false;
      if (body->empty() || chosen->count == 0) continue;
      if (!has_hazard(side)) {
        roles.push_back(side);
      } else if (is_whole_warps(*chosen)) {
        append(roles, run({stmt.with(Threads{*chosen, *body})}, range));
      } else {
        return false;
      }
    }
    append(out, roles);
    return true;
  }

  static void refuse_waits(const Stmt& stmt) {
    if (!contains({stmt}, waits_for_others)) return;
    throw CompileError(stmt.location(),
                       "threads that take different ways here may touch each other's elements, and "
                       "wait at a barrier, so nothing can order them",
                       "Choose whole warps by the thread index, as in `if thread < 64`.");
  }

  Expr new_cell(const std::string& name, DataType type, const Stmt& at) {
    return address(state_.kernel.allocate(name, type, Scope::Local, {1}, at.location()), {0});
  }

  /// Whether every thread can evaluate it at any time, and get what the guarded ones would.
  static bool is_pure(const Expr& expr) { return !expr->reads_memory; }

  /// A value that stays as `expr` is now, in the guarded threads.
  Expr keep(const Expr& expr, const Stmt& at, const Guard& guard, Block& out) {
    if (is_pure(expr)) return expr;
    const Expr cell = new_cell("kept", expr.type(), at);
    append(out, guard({at.with(Store{cell, expr})}));
    return load(cell);
  }

  void cut(const Block& given, const Guard& guard, Block& out) {
    const Analyzer::Scope scope(analyzer_);
    Block group;
    ExprMap<Expr> held;
    Block originals;  // Of the group, for the analysis.
    const auto flush = [&] {
      if (!group.empty()) append(out, guard(std::exchange(group, {})));
      originals.clear();
    };
    for (const Stmt& original : given) {
      const Stmt stmt = substitute({original}, held)[0];
      const auto* let = stmt.as<Let>();
      if (let != nullptr && is_pure(let->value)) {
        analyzer_.enter(out.emplace_back(stmt));
        continue;
      }
      if (contains({stmt}, is_block_barrier) || is_torn(guard({stmt}), stmt)) {
        flush();
        cut(stmt, guard, out);
        continue;
      }
      originals.push_back(stmt);
      if (originals.size() > 1 && hazards_.within(guard(originals), analyzer_)) {
        flush();
        originals = {stmt};
      }
      group.push_back(stmt);
      if (const Expr result = defined_variable(stmt); result.defined()) {
        const Expr cell = new_cell(result->name, result.type(), stmt);
        group.push_back(stmt.with(Store{cell, result}));
        held[result] = load(cell);
      }
    }
    flush();
  }

  /// Whether one statement has a hazard inside it.
  bool is_torn(const Block& guarded, const Stmt& stmt) {
    const bool can_cut = stmt.kind() == StmtKind::Store ||
                         (stmt.kind() >= StmtKind::If && stmt.kind() <= StmtKind::Threads);
    return can_cut && hazards_.within(guarded, analyzer_);
  }

  static Guard narrowed(const Guard& guard, const Stmt& at, const Expr& condition) {
    return [=](const Block& body) { return guard({at.with(If{condition, body})}); };
  }

  void cut(const Stmt& stmt, const Guard& guard, Block& out) {
    if (const auto* branch = stmt.as<If>()) {
      const Expr taken = keep(branch->condition, stmt, guard, out);
      cut(branch->then_body, narrowed(guard, stmt, taken), out);
      cut(branch->else_body, narrowed(guard, stmt, !taken), out);
    } else if (const auto* threads = stmt.as<Threads>()) {
      const auto chosen = [&](const Block& body) {
        return guard({stmt.with(Threads{threads->range, body})});
      };
      cut(threads->body, chosen, out);
    } else if (const auto* store = stmt.as<Store>()) {
      // Every thread reads before any writes.
      const Expr value = keep(store->value, stmt, guard, out);
      std::vector<Expr> index = store->target->args;
      for (Expr& each : index) each = keep(each, stmt, guard, out);
      append(out, guard({stmt.with(Store{with_args(store->target, index), value})}));
    } else if (const auto* loop = stmt.as<For>(); loop != nullptr && !leaves_early(loop->body)) {
      cut_counted(stmt, *loop, guard, out);
    } else if (stmt.kind() == StmtKind::Barrier) {
      out.push_back(stmt);
    } else {
      cut_open_ended(stmt, guard, out);
    }
  }

  /// The greatest `value` among the guarded threads, and at least zero, in every thread.
  Expr greatest(const Expr& value, const Stmt& at, const Guard& guard, Block& out) {
    const Expr cell = address(
        state_.kernel.allocate("longest", value.type(), Scope::Shared, {1}, at.location()), {0});
    Expr result = variable("longest", value.type());
    out.push_back(at.with(Fill{Region::whole(cell->buffer), int_constant(value.type(), 0)}));
    append(out, guard({at.with(Atomic{AtomicOp::Max, cell, value})}));
    out.push_back(at.with(Let{result, load(cell)}));
    return result;
  }

  void cut_counted(const Stmt& stmt, const For& loop, const Guard& guard, Block& out) {
    constexpr int64_t kShortLoop = 16;
    const Expr own = keep(loop.extent, stmt, guard, out);
    For common = loop;
    Guard inner = guard;
    if (!is_pure(own) || variance_.varies(own)) {
      const int64_t most = analyzer_.bounds(own).high;
      common.extent =
          most <= kShortLoop ? int_constant(own.type(), most) : greatest(own, stmt, guard, out);
      inner = narrowed(guard, stmt, loop.variable < own);
    }
    const Analyzer::Scope scope(analyzer_);
    analyzer_.bind_range(loop.variable, common.extent);
    common.body.clear();
    cut(loop.body, inner, common.body);
    if (common.kind == LoopKind::Vectorized) common.kind = LoopKind::Unrolled;
    out.push_back(stmt.with(std::move(common)));
  }

  /// With each jump as a store to a thread's flags: whether it is still in the loop and the trip.
  static Block without_jumps(const Block& block, const Expr& looping, const Expr& in_trip) {
    Block out;
    for (auto stmt = block.begin(); stmt != block.end(); ++stmt) {
      if (!leaves_early({*stmt})) {
        out.push_back(*stmt);
        continue;
      }
      if (stmt->kind() == StmtKind::Break)
        out.push_back(stmt->with(Store{looping, bool_constant(false)}));
      if (stmt->kind() == StmtKind::Break || stmt->kind() == StmtKind::Continue) {
        out.push_back(stmt->with(Store{in_trip, bool_constant(false)}));
        break;
      }
      out.push_back(map_bodies(
          *stmt, [&](const Block& body) { return without_jumps(body, looping, in_trip); }));
      out.push_back(
          stmt->with(If{load(in_trip), without_jumps({stmt + 1, block.end()}, looping, in_trip)}));
      break;
    }
    return out;
  }

  /// A While loop, or one that threads leave early: it goes on while any thread is in it.
  void cut_open_ended(const Stmt& stmt, const Guard& guard, Block& out) {
    const Expr looping = new_cell("looping", kBool, stmt);
    const Expr in_trip = new_cell("in_trip", kBool, stmt);
    const auto* counted = stmt.as<For>();
    Block trip;
    Expr goes_on;
    if (counted == nullptr) {
      goes_on = stmt.as<While>()->condition;
    } else {
      goes_on = counted->variable < keep(counted->extent, stmt, guard, out);
      const Expr counter = new_cell("counter", counted->variable.type(), stmt);
      out.push_back(stmt.with(Store{counter, int_constant(counted->variable.type(), 0)}));
      trip = {stmt.with(Let{counted->variable, load(counter)}),
              stmt.with(Store{counter, counted->variable + 1})};
    }
    append(out, guard({stmt.with(Store{looping, bool_constant(true)})}));
    append(trip, guard({stmt.with(Store{looping, load(looping) && goes_on}),
                        stmt.with(Store{in_trip, load(looping)})}));
    const Guard inner = narrowed(guard, stmt, load(looping));
    const Expr any = greatest(1, stmt, inner, trip);
    trip.push_back(stmt.with(If{eq(any, 0), {stmt.with(Break{})}}));
    const Block& body = counted != nullptr ? counted->body : stmt.as<While>()->body;
    cut(without_jumps(body, looping, in_trip), inner, trip);
    out.push_back(stmt.with(While{bool_constant(true), std::move(trip)}));
  }

  Lowering& state_;
  Variance variance_;
  Hazards hazards_;
  Analyzer analyzer_;
  bool has_roles_;
};

}  // namespace

void order_branches(Lowering& state) {
  if (!state.options.automatic_barriers) return;
  const Block body = state.kernel.body;
  state.kernel.body = BranchCutter(state).run(body, {0, state.kernel.threads});
}

}  // namespace smalti::cuda
