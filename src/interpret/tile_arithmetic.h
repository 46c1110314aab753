// What Gemm, Reduce and Scan compute, on tiles that are lists of values in row-major order. Floats
// are accumulated in float64 and rounded once.
#pragma once

#include <vector>

#include "ir/stmt.h"

namespace smalti::interpret {

using Tile = std::vector<Scalar>;

/// Adds a × b to `c`.
void multiply_accumulate(const Gemm& gemm, const Tile& a, const Tile& b, Tile& c);
/// Merges the source into `destination`.
void reduce(const Reduce& reduction, const Tile& source, Tile& destination);
Tile scan(const Scan& scan, const Tile& source);

}  // namespace smalti::interpret
