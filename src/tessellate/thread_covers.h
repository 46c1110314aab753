// Covers of the work of a GPU's threads. Cycles are those of a multiprocessor.
#pragma once

#include "tessellate/cover.h"

namespace smalti::tessellate {

/// For a function that a warp computes `count` times, among `other` work: the homogeneous cover,
/// then those that give some of every `kPeriod` elements to a second entry. With `is_rounded`, the
/// results are cast to a narrow float, and so the second entry may be a coarse one.
inline constexpr int64_t kPeriod = 8;
std::vector<Cover> function_covers(Op function, double count, const Loads& other, bool is_rounded,
                                   const Machine& machine);

/// For a product: the homogeneous cover, then those that give the last steps of k to the CUDA cores
/// and the rest to the tensor cores. Empty if no tensor-core entry takes the types.
std::vector<Cover> depth_covers(const Task& task, const Machine& machine, bool fast_math);

}  // namespace smalti::tessellate
