// Gives cp.async the loads of shared tiles that no pipeline took, and waits for each where its tile
// is first used. All their bytes are then in flight at once, and take no registers.
//
//   copy(K, k); copy(V, v); gemm(q, k); ...; gemm(p, v)
//     ->   async K; async V; wait(1); gemm(q, k); ...; wait(0); gemm(p, v)
#include <algorithm>
#include <deque>

#include "cuda/passes.h"
#include "cuda/pipeline/tile_loads.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/liveness.h"

namespace smalti::cuda {
namespace {

bool waits_for_loads(const Stmt& stmt) { return as_issue(stmt, Meaning::AsyncWait) != nullptr; }

/// Whether the program may count on its earlier loads to be complete at this statement.
bool orders_threads(const Stmt& stmt) {
  const StmtKind kind = stmt.kind();
  if (kind == StmtKind::Issue) return as_issue(stmt, Meaning::AsyncCommit) == nullptr;
  return kind == StmtKind::Barrier || kind == StmtKind::Atomic || kind == StmtKind::Extern;
}

class Overlapper {
 public:
  explicit Overlapper(const Lowering& state)
      : state_(state), written_(written_tensors(state.function, state.kernel)) {}

  Block overlap(const Block& block) const {
    Block out;
    std::deque<Effects> groups;  // In flight, the oldest first.
    const auto wait_for = [&](ptrdiff_t count, const Stmt& at) {
      if (count == 0) return;
      // A tensor that the kernel also writes must have been read by all threads.
      const bool gathers =
          std::any_of(groups.begin(), groups.begin() + count, [&](const Effects& group) {
            return Effects{{}, written_}.conflicts_with({group.reads});
          });
      groups.erase(groups.begin(), groups.begin() + count);
      out.push_back(issue(at.location(), "cp.async.wait", {static_cast<int>(groups.size())}));
      if (gathers) out.push_back(at.with(Barrier{}));
    };
    for (const Stmt& stmt : block) {
      const Effects effects = groups.empty() ? Effects{} : effects_of(stmt);
      const bool needs_all =
          !groups.empty() && (contains({stmt}, orders_threads) || leaves_early({stmt}));
      wait_for(groups.rend() - std::find_if(groups.rbegin(), groups.rend(),
                                            [&](const Effects& group) {
                                              return needs_all || effects.conflicts_with(group);
                                            }),
               stmt);
      if (is_taken(stmt)) {
        append(out, as_async({stmt}));
        out.push_back(issue(stmt.location(), "cp.async.commit"));
        groups.push_back(effects_of(stmt));
      } else if (stmt.kind() == StmtKind::Parallel || contains({stmt}, waits_for_loads)) {
        out.push_back(stmt);  // A wait in there would also drain its pipeline.
      } else {
        out.push_back(map_bodies(stmt, [&](const Block& body) { return overlap(body); }));
      }
    }
    if (!block.empty()) wait_for(std::ssize(groups), block.back());
    return out;
  }

 private:
  bool is_taken(const Stmt& stmt) const {
    const Buffer tile = loaded_tile(stmt);
    const auto converts = [](const Stmt& each) {
      const auto* copy = each.as<Copy>();
      return copy != nullptr && copy->source.type() != copy->destination.type();
    };
    const auto is_aliased = [&](const Buffer& source) {
      return written_.contains(source) && state_.function.may_alias.contains(source);
    };
    // A thread does as well with one plain load. A tile that nobody reads has no memory of its own.
    return tile && !contains({stmt}, converts) &&
           product(static_shape(tile)) * tile->type.bytes() >=
               int64_t{kVectorBytes} * state_.kernel.threads &&
           std::ranges::none_of(effects_of(stmt).reads, is_aliased) &&
           is_live_after(state_.kernel.body, stmt, tile);
  }

  const Lowering& state_;
  BufferSet written_;
};

}  // namespace

void overlap_loads(Lowering& state) {
  const auto is_range = [](const Stmt& stmt) { return stmt.kind() == StmtKind::Threads; };
  if (state.machine.offers(Meaning::AsyncCopy) && !contains(state.kernel.body, is_range))
    state.kernel.body = Overlapper(state).overlap(state.kernel.body);
}

}  // namespace smalti::cuda
