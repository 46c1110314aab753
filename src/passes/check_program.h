#pragma once

#include "ir/function.h"

namespace smalti {

/// Applies the rules of the language that need the ranges of indices.
///  - A scalar index that is provably negative counts from the end of its axis.
///  - An access that provably leaves a tile is a CompileError.
///
///   for i in 4: B[i] = A[-1 - i]   ->   for i in 4: B[i] = A[n - 1 - i]
Function check_program(const Function& function);

}  // namespace smalti
