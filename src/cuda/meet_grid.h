// Keeps a kernel whole across T.sync_grid, where each of its blocks has a multiprocessor of its
// own. Its tiles then stay where they are. The launch is cooperative, so the driver starts all
// blocks together and gives them a counter to meet at.
#pragma once

#include <optional>

#include "ir/function.h"

namespace smalti::cuda {

/// Nothing if the function has no grid barrier, or a kernel with one cannot stay whole. Each
/// barrier must be reached by all blocks.
std::optional<Function> meet_grid(Function function, int processors);

}  // namespace smalti::cuda
