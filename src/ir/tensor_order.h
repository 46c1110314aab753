// A tensor whose elements are stored in an order of the program's choosing.
#pragma once

#include "ir/stmt.h"

namespace smalti {

/// The element at `variables` is stored at `place` in `stored`, a view of the tensor.
struct TensorOrder {
  Buffer tensor;
  Buffer stored;
  std::vector<Expr> variables;
  std::vector<Expr> place;
};

/// Points every access to the tensor at where the element is stored. An index outside the tensor
/// stays outside. A copy stays one if the order only moves whole axes and keeps the copy's own in
/// order; any other becomes a parallel loop.
///
///   with (l, h) -> (h, l):   copy(Q[l, h]:64x1, q)   ->   copy(stored[h, l]:1x64, q)
Block apply_order(const Block& block, const TensorOrder& order);

}  // namespace smalti
