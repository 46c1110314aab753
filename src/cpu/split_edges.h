#pragma once

#include "ir/function.h"

namespace smalti::cpu {

/// Guards every access to a tensor, and gives each Parallel loop that needs guards a second version
/// without them, for the tiles that lie wholly inside. Needs `expand_tile_operations`.
///
///   parallel i: a[i] = A[x + i]   ->   if x + 64 <= n: parallel i: a[i] = A[x + i]
///                                      else: parallel i: a[i] = select(x + i < n, A[x + i], 0)
Function split_edges(const Function& function);

}  // namespace smalti::cpu
