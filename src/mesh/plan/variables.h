// Gives each value of an integer variable a name of its own, so that an index which a kernel keeps
// in one can be followed. A branch or a short loop that only sets variables becomes an expression.
//
//   e[0] = 0                                  ->   let e = Starts[1] <= m ? 1 : 0
//   for i < 2: if Starts[i] <= m: e[0] = i         copy(W[e, 0, 0], w)
//   copy(W[e[0], 0, 0], w)
//
// A variable stays in memory if any other branch or loop decides what a later statement reads.
#pragma once

#include "ir/stmt.h"

namespace smalti::mesh {

Block promote_variables(const Block& body);

}  // namespace smalti::mesh
