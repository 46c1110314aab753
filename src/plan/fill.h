// Larger blocks for a grid that is too small to fill a GPU.
#pragma once

#include "arch/machine.h"
#include "ir/function.h"

namespace smalti::plan {

/// The kernel's own threads, or more where its blocks are too few to hide the wait for memory, its
/// loops have work for more, and it cannot tell.
int threads_to_fill(const Kernel& kernel, const Machine& machine);

}  // namespace smalti::plan
