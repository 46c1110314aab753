// How full a kernel keeps a multiprocessor, and so how many registers its threads may spend on
// having more loads in flight.
#pragma once

#include "cuda/kernel_state.h"

namespace smalti::cuda {

/// The most blocks that will share a multiprocessor, however few registers they take. Shared memory
/// counts once it is placed.
int most_resident_blocks(const Lowering& state);
/// The registers that a thread may have without lowering that.
int register_limit(const Lowering& state);
/// The blocks for __launch_bounds__, or 0 to leave the choice to the assembler. Untold, it saves
/// registers for blocks that will never come, and keeps few loads in flight.
int blocks_to_declare(const Lowering& state);
/// Whether a multiprocessor gets at most half the threads that it could hold.
bool is_underfilled(const Lowering& state);

}  // namespace smalti::cuda
