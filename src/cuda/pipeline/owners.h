// Proofs that an element's index tells which thread touches it. Two accesses that tell it in the
// same way meet only inside one thread, and need no barrier between them.
#pragma once

#include <optional>
#include <vector>

#include "arith/analyzer.h"

namespace smalti::cuda {

/// One prime digit of a number is `(index[axis] - origin) // stride % extent`.
struct IndexDigit {
  size_t axis = 0;
  int64_t stride = 1;
  int64_t extent = 1;
  Expr origin;

  bool operator==(const IndexDigit& other) const {
    return axis == other.axis && stride == other.stride && extent == other.extent &&
           same(origin, other.origin);
  }
};

/// How to read `number`, a variable below `count`, back from the element's index, whatever values
/// the other variables take. Only the `fixed` ones may be part of an origin.
std::optional<std::vector<IndexDigit>> digits_in_index(const Expr& element, const Expr& number,
                                                       int64_t count, const ExprSet& fixed,
                                                       Analyzer& analyzer);

}  // namespace smalti::cuda
