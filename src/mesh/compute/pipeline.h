// Runs the operations around a long vector routine row by row, so that the matrix unit works while
// the routine does. Step s has the operation before it on row s, the routine on row s - 1, and
// those after it on row s - 2. Each of the others follows one of the routine's rounds, and has the
// second set of registers for as long as that round takes.
#pragma once

#include "mesh/compute/rounds.h"

namespace smalti::mesh {

struct Pipeline {
  std::vector<Covered> before;
  std::vector<Covered> members;
  std::vector<Covered> after;
  SourceLocation location;  ///< Of the routine.
  UnitCalls calls;
  double cycles = 0;
};

/// Around the longest routine of `ops`, if the model finds that faster than one after another.
std::optional<Pipeline> find_pipeline(const std::vector<Covered>& ops,
                                      const SquareLowering& kernel);

}  // namespace smalti::mesh
