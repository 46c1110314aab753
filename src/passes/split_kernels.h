#pragma once

#include "ir/function.h"

namespace smalti {

/// Ends a kernel at each barrier of the whole grid, and goes on in a new one. So a grid of any size
/// can wait for itself, on every target. Values that can be computed again are; the other tiles and
/// variables that are needed across the barrier pass through workspaces. A short loop around a
/// barrier is unrolled, and any other goes into the function's schedule. Needs the canonical form.
///
///   kernel: i = bx * 4; A[i] = 1; sync_grid; B[i] = A[0]
///     ->   kernel: i = bx * 4; A[i] = 1     kernel: i = bx * 4; B[i] = A[0]
Function split_kernels(const Function& function);

}  // namespace smalti
