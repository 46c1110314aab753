// Has the matrix unit repeat vectors and scalars, which the vector unit otherwise does lane by
// lane.
//
//   t = spread(bias)                ->   y = add_broadcast_row(x, bias)
//   y = add(x, t)
//
// The unit keeps 10 bits of a mantissa. So a float32 is only broadcast there if it has come through
// the unit already, or if all that read it do so through the unit: a broadcast never changes a
// result.
#pragma once

#include "mesh/compute/lowering.h"

namespace smalti::mesh {

/// What is needed of an operation's result, the least first.
enum class Need : uint8_t {
  Nothing,
  FirstColumn,  ///< Rounded, too.
  Rounded,
  Exact,
};

/// Whether it only gives a vector or a scalar another form, for later operations of its task.
bool is_spread(const SquareOp& op, const SquareLowering& kernel);

/// Has the pairs of `reader` that broadcast a spread's row read its source instead. Gives what
/// `reader` still needs of it.
Need bypass_spread(const SquareOp& spread, SquareOp& reader, const SquareLowering& kernel);

/// `op` with all the broadcasts that the matrix unit can make, after any operations that it then
/// needs. Nothing if there are none.
std::vector<SquareOp> with_broadcasts(SquareOp op, Need need, SquareLowering& kernel);

}  // namespace smalti::mesh
