// Wide memory accesses for a short run of a thread's independent iterations.
#pragma once

#include "cuda/kernel_state.h"
#include "passes/variance.h"

namespace smalti::cuda {

/// `for lane in 0..lanes: if mask: body`, whose iterations do not depend on each other.
struct Run {
  Expr lane;
  int64_t lanes = 1;  ///< A power of two.
  Expr mask;
  Block body;
  SourceLocation location;
  /// Set if whole warps run it together, so that ldmatrix and stmatrix may be used.
  const Variance* together = nullptr;
  bool is_async = false;  ///< The body is a copy to shared memory that may complete later.
  /// False where the program has not said that its tensors may be accessed widely, and so need not
  /// have aligned them.
  bool widens_tensors = true;
};

/// A value that cp.async can deliver: an element of a tensor where `condition` holds, else zero.
struct MaskedLoad {
  Expr element;
  Expr condition;
};
std::optional<MaskedLoad> as_masked_load(const Expr& value);

/// Whether no index of the element can overflow here. A condition of the program's may be all that
/// keeps it from that, and then the load must stay under it.
bool has_exact_index(const Expr& element, const Analyzer& analyzer);

/// The most lanes, up to a divisor of `count`, that the body's memory accesses can gain from.
int64_t useful_lanes(const Block& body, int64_t count);

/// A loop over `count` slots, `lanes` at a time; `fill` states the mask and the body of the
/// run's lane, given its slot.
Stmt in_runs(Lowering& state, const Stmt& at, int64_t count, int64_t lanes, bool must_unroll,
             Analyzer& analyzer, const std::function<void(const Expr&, Run&)>& fill);

/// Takes the loads that are contiguous over lanes out to before the loop, and such stores to after
/// it.
///
///   for e in 8: B[i + e] = f(A[i + e])   ->   move(a, A[i]); for e in 8: b[e] = f(a[e]);
///   move(B[i], b)
Block vectorise(Lowering& state, Run run, Analyzer& analyzer);

}  // namespace smalti::cuda
