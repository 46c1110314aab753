#pragma once

#include "arith/analyzer.h"

namespace smalti {

/// Simplifies every expression with what is known where it stands. Inlines short index expressions
/// that read no memory, so that later passes see through them, and removes decided branches, empty
/// and single-trip loops, stores of an element to itself, and unused variables.
///
///   for i in 4: x = bx * 4 + i; if x // 4 == bx: A[x] = 0   ->   for i in 4: A[bx * 4 + i] = 0
Function simplify(const Function& function);
Block simplify(const Block& block, Analyzer& analyzer);

}  // namespace smalti
