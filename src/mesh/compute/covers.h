// Chooses the units for an operation. The vector unit can do all but products, and exactly. With
// fast_math the matrix unit competes for sums, differences and products of two tiles and for
// reductions, and so does a shorter power of two where the results are rounded to 16 bits. It
// competes for broadcasts wherever they change no result.
#pragma once

#include "mesh/compute/rounds.h"

namespace smalti::mesh {

/// `ops` are a task's, in their order. One that the units cannot do comes back opaque, and is noted
/// as an obstacle.
std::vector<Covered> cover(std::vector<SquareOp> ops, SquareLowering& kernel);

}  // namespace smalti::mesh
