// Turns what is still collective into the code of one thread: a Parallel loop becomes a loop over
// the thread's slots in its layout, with wide accesses; a Copy becomes cp.async or TMA
// instructions; and a Barrier becomes the instruction for its range of threads. Where threads run
// copies of an iteration, only the first writes to memory.
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "cuda/passes.h"
#include "cuda/pipeline/tensor_copy.h"
#include "cuda/pipeline/tile_loads.h"
#include "cuda/threads/vectorise.h"
#include "cuda/threads/widen_loops.h"
#include "cuda/tiles/placement.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/tile_loops.h"

namespace smalti::cuda {
namespace {

bool has_outside_effect(const Stmt& stmt) {
  const auto* store = stmt.as<Store>();
  if (store == nullptr) return stmt.kind() == StmtKind::Atomic || stmt.kind() == StmtKind::Print;
  return store->target->buffer->scope == Scope::Global ||
         store->target->buffer->scope == Scope::Shared;
}

bool has_fragment(const BufferSet& buffers) {
  return std::ranges::any_of(buffers,
                             [](const Buffer& buffer) { return buffer->scope == Scope::Fragment; });
}

class Distributor {
 public:
  explicit Distributor(Lowering& state) : state_(state), variance_(state.kernel) {}

  void add(const Stmt& stmt, const Site& site, Block& out) {
    if (const auto* parallel = stmt.as<Parallel>()) {
      const Stmt slots = distribute(stmt, *parallel->layout, site, parallel->is_async);
      const Expr has_work = any_slot_passes(*parallel);
      out.push_back(has_work.defined() ? stmt.with(If{has_work, {slots}}) : slots);
    } else if (const auto* copy = stmt.as<Copy>(); copy != nullptr && copy->barrier.defined()) {
      add_tensor_load(stmt, site, out);
    } else if (copy != nullptr) {
      const Stmt points = as_async({as_parallel_loop(stmt)})[0];
      const LoopPlacement placement(*points.as<Parallel>(), state_.kernel, site.range.count,
                                    site.analyzer);
      out.push_back(distribute(points, placement.coalesced(), site, true));
    } else if (stmt.kind() == StmtKind::Barrier) {
      add_barrier(stmt, site, out);
    } else {
      out.push_back(widen_loop(state_, stmt, site.analyzer));
    }
  }

 private:
  /// Where a long loop is all under a test of one of a thread's few registers: whether any passes.
  Expr any_slot_passes(const Parallel& loop) const {
    constexpr int64_t kFewSlots = 4;
    const auto* branch = loop.body.size() == 1 ? loop.body[0].as<If>() : nullptr;
    if (branch == nullptr || !branch->else_body.empty() || !gives_bool(branch->condition.op()) ||
        branch->condition->args.size() != 2 || branch->condition.arg(1).op() != Op::Constant)
      return {};
    const Expr& tested = branch->condition.arg(0);
    if (tested.op() != Op::Load || tested->buffer->scope != Scope::Fragment ||
        effects_of(loop.body).writes.contains(storage_of(tested->buffer)))
      return {};
    const Layout& held = state_.layout(tested->buffer);
    if (held.slot_count() > kFewSlots || loop.layout->slot_count() < 16 * held.slot_count() ||
        held.is_ragged())
      return {};
    Expr passes = bool_constant(false);
    for (int slot = 0; slot < held.slot_count(); ++slot) {
      const Expr own = load(tested->buffer, held.index(Expr(0), Expr(slot)));
      passes = passes || with_args(branch->condition, {own, branch->condition.arg(1)});
    }
    return passes;
  }

  Stmt distribute(const Stmt& stmt, const Layout& layout, const Site& site, bool is_async) const {
    const Parallel& loop = *stmt.as<Parallel>();
    const Effects effects = effects_of(stmt);
    const bool writes_fragment = has_fragment(effects.writes);
    const bool on_registers = writes_fragment || has_fragment(effects.reads);
    return in_runs(
        state_, stmt, layout.slot_count(), useful_lanes(loop.body, layout.slot_count()),
        on_registers, site.analyzer, [&](const Expr& slot, Run& run) {
          const std::vector<Expr> point = layout.index(site.thread, slot);
          const std::vector<Expr> first_point = layout.index(0, slot);
          ExprMap<Expr> own;
          ExprMap<Expr> first;
          for (int axis = 0; axis < layout.rank(); ++axis) {
            own[loop.variables[axis]] = point[axis];
            first[loop.variables[axis]] = first_point[axis];
            run.mask = run.mask && point[axis] < layout.shape()[axis];
          }
          run.body = substitute(rewrite_exprs(loop.body,
                                              [&](const Expr& node) {
                                                return node->buffer && node->buffer->scope ==
                                                                           Scope::Fragment
                                                           ? substitute(node, first)
                                                           : node;
                                              }),
                                own);
          const Expr is_first = layout.is_first_replica(site.thread);
          if (!writes_fragment) {
            run.mask = run.mask && is_first;
          } else if (!is_first.is_int(1)) {
            run.body = rewrite(run.body, [&](const Stmt& each, Block& out) {
              out.push_back(has_outside_effect(each) ? each.with(If{is_first, {each}}) : each);
            });
          }
          run.together = site.has_whole(state_.machine.warp_size) ? &variance_ : nullptr;
          run.is_async = is_async;
        });
  }

  /// A bit for each block of the cluster that differs from this one on that axis alone.
  Expr neighbours_along(int axis) const {
    int bits = 0;
    for (int i = 0; i < state_.cluster[axis]; ++i) bits |= 1 << (i * state_.cluster_stride(axis));
    Expr first = 0;
    for (int other = 0; other < 3; ++other) {
      if (other == axis || state_.cluster[other] == 1) continue;
      first =
          first + state_.kernel.block[other] % state_.cluster[other] * state_.cluster_stride(other);
    }
    return apply(Op::ShiftLeft, {bits, first});
  }

  void add_tensor_load(const Stmt& stmt, const Site& site, Block& out) {
    const Copy& copy = *stmt.as<Copy>();
    const SourceLocation& at = stmt.location();
    std::string obstacle = "it does not go from a tensor to a shared tile";
    std::optional<TensorCopy> plan;
    if (copy.source.scope() == Scope::Global && copy.destination.scope() == Scope::Shared) {
      plan =
          plan_tensor_copy(state_, copy.source, copy.destination, site.analyzer, &obstacle, true);
    }
    if (!plan) {
      throw CompileError(at, "this copy cannot use TMA: " + obstacle,
                         "Use T.copy, which takes any path.");
    }
    Block body;
    if (!state_.has_producer) {
      const int64_t bytes = product(copy.source.extents) * copy.source.type().bytes();
      body.push_back(issue(at, "mbarrier.expect", {copy.barrier, bytes}));
    }
    std::vector operands{copy.barrier};
    const bool is_shared = copy.shared_axis >= 0;
    if (is_shared) operands.push_back(neighbours_along(copy.shared_axis));
    const char* alone = state_.machine.offers("tma.load.1d") ? "load" : "block_load";
    constexpr std::array kHints{"", ".evict_first", ".evict_last"};
    const std::string family =
        std::string(is_shared ? "multicast" : alone) + kHints[static_cast<size_t>(copy.eviction)];
    append(body, issue_tensor_copy(state_, *plan, family, operands, at));
    out.push_back(stmt.with(If{eq(site.thread, 0), body}));
  }

  void add_barrier(const Stmt& stmt, const Site& site, Block& out) {
    const SourceLocation& at = stmt.location();
    const auto [first, count] = site.range;
    if (count == 1) return;
    if (stmt.as<Barrier>()->warp_only ||
        (count == state_.machine.warp_size && site.has_whole(state_.machine.warp_size))) {
      out.push_back(issue(at, "warp.sync"));
    } else if (count == state_.kernel.threads) {
      out.push_back(issue(at, "bar.sync", {0, round_up(count, state_.machine.warp_size)}));
    } else if (site.has_whole(state_.machine.warp_size)) {
      int& id = barrier_ids_[{first, count}];
      if (id == 0) id = state_.take_named_barrier(at);
      out.push_back(issue(at, "bar.sync", {id, count}));
    } else {
      throw CompileError(at,
                         fmt::format("threads {} to {} must wait for each other here, and a GPU's "
                                     "barriers take whole warps",
                                     first, first + count - 1),
                         "Choose a range of threads that starts and ends at multiples of 32.");
    }
  }

  Lowering& state_;
  Variance variance_;
  std::map<std::pair<int, int>, int> barrier_ids_;
};

}  // namespace

void distribute_loops(Lowering& state) {
  copy_nests_asynchronously(state);
  Distributor distributor(state);
  state.rewrite(
      [&](const Stmt& stmt, const Site& site, Block& out) { distributor.add(stmt, site, out); });
}

}  // namespace smalti::cuda
