// While a kernel waits for the stream's previous one, memory is idle. So its producer first asks L2
// for the tiles that it will load next. L2 is coherent, so this is right whatever that kernel
// writes.
#pragma once

#include "cuda/kernel_state.h"

namespace smalti::cuda {

/// Prefetches for the TMA loads in the first steps of `work`'s first loop, where no other block
/// loads the same tiles and the addresses need only constant tensors and what `done` has worked
/// out. `places` are the block's indices in a grid of `extents`.
Block prefetch_first_steps(const Lowering& state, const Block& done, const Block& work,
                           const std::array<Expr, 3>& places, const std::array<Expr, 3>& extents);

}  // namespace smalti::cuda
