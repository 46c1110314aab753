// Wide accesses for the loops that a program writes for one thread.
#pragma once

#include "cuda/kernel_state.h"

namespace smalti::cuda {

/// The loop in runs with wide accesses, if it is innermost and its steps do not meet in memory.
/// Those to tensors are widened only in a T.vectorized loop.
Stmt widen_loop(Lowering& state, const Stmt& stmt, Analyzer& analyzer);
/// `widen_loop` on each loop of the block.
Block widen_inner_loops(Lowering& state, const Block& block, Analyzer& analyzer);
/// Gives cp.async each nest of loops that only copies vectors from tensors to shared memory, and
/// waits after it. All of its loads are then in flight together.
void copy_nests_asynchronously(Lowering& state);

}  // namespace smalti::cuda
