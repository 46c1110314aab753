#pragma once

#include "ir/function.h"

namespace smalti::cpu {

/// What T.Pipelined means on a CPU: while a trip's microkernels run, they prefetch what the next
/// trip will read from tensors, in its copies or in nests of loops, and what this one will write.
/// Where blocks keep tiles, the next block's first trip follows the last. A loop that has none
/// prefetches the short runs of memory that it and its plain inner loops stream, as many trips
/// ahead as it has stages. Needs `call_microkernels`, then `simplify`. Changes no result.
///
///   for k: copy(A[k], a); gemm(a)   ->   for k: look_ahead(A[k + 1]); copy(A[k], a); gemm(a)
Function prefetch_pipelines(const Function& function);

}  // namespace smalti::cpu
