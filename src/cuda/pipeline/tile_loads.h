// Statements that only load a shared tile, and so may run early and complete later.
#pragma once

#include "cuda/kernel_state.h"

namespace smalti::cuda {

/// Whether a value is an element of a tensor, or a choice among such elements and constants.
bool only_loads(const Expr& value);
/// The shared tile into which a statement only moves elements of tensors, or null. The statement is
/// a Copy, a Parallel loop, or a branch with such a load on each side.
Buffer loaded_tile(const Stmt& stmt);
/// The same loads by cp.async. A commit and a wait must follow.
Block as_async(const Block& loads);

}  // namespace smalti::cuda
