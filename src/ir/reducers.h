// Reducers: fragments into which many iterations of a parallel loop may merge values.
#pragma once

#include "ir/function.h"

namespace smalti {

/// Rewrites a Parallel loop so that no two iterations write one element of a reducer. Each
/// iteration gets a partial result of its own, and a reduction follows the loop. Where the element
/// is no plain choice of the loop's variables, the iterations meet in shared memory instead.
///
///   parallel i, j: r[i] += x   ->   fill(p, 0); parallel i, j: p[i, j] += x; reduce(p, r)
Block separate_contributions(const Stmt& parallel, const BufferMap<Combiner>& reducers,
                             Kernel& kernel);

}  // namespace smalti
