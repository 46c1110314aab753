// The vector unit computes integers as floats. This proves that they come out exact.
#pragma once

#include <string>

#include "arith/analyzer.h"
#include "mesh/compute/square_op.h"

namespace smalti::mesh {

/// The integers that a tile holds are no larger than this, so that a float32 holds their sums and
/// differences exactly.
inline constexpr int64_t kLargestInteger = 1 << 23;

/// Whether the vector unit computes `expr`, rather than a processor: it has floats in it, or
/// differs from element to element.
bool is_lanewise(const Expr& expr, const SquareOp& op);

/// For a comparison of integers, the right side less the left: the terms that are alike for all
/// elements, and the others.
std::pair<Linear, Linear> difference(const Expr& comparison, const SquareOp& op);

/// Which of the operation's integers may be wrong, or "".
std::string inexact_integer(const SquareOp& op, Analyzer analyzer);

}  // namespace smalti::mesh
