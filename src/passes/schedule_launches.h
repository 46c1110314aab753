// Moves the loops and conditions around a kernel's grid barriers to the host.
#pragma once

#include "ir/function.h"

namespace smalti {

/// Adds the kernel's parts to the function, and to its schedule the loops that launch them. A part
/// runs when the variable `phase` is its place among the function's kernels.
///
///   a; for i in n: { b; sync_grid; c }   ->   launch a; for i in n: { launch b; launch c }
///
/// A loop's length, or a condition, that the host cannot work out is a CompileError.
void schedule_launches(Function& function, const Kernel& kernel, const Expr& phase);

}  // namespace smalti
