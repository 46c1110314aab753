// Puts the rounds of a task's operations in order.
//
// The vector unit has a thread of its own. So where the operations around a long vector routine
// work row by row, they form a pipeline, and the matrix unit works on other rows meanwhile:
//
//   vector unit:              exp(row 0)   exp(row 1)               exp(row 2)
//   matrix unit:  max(row 0)  max(row 1)   max(row 2), row 0 × V    row 1 × V    row 2 × V
#pragma once

#include "mesh/compute/rounds.h"

namespace smalti::mesh {

struct Schedule {
  UnitCalls calls;
  double cycles = 0;  ///< By the analytical model, from the sums of the rounds' costs.
};

/// `stores`: the writer waits for the results.
Schedule schedule(const std::vector<Covered>& ops, SquareLowering& kernel, bool stores);
/// Fills the constant squares that `calls` read, before all else.
Schedule schedule_prologue(const BufferSet& read, SquareLowering& kernel);

void for_each_call(const UnitCalls& calls, const std::function<void(const UnitCall&)>& visitor);

}  // namespace smalti::mesh
