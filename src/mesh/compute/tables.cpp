#include "mesh/compute/tables.h"

#include "ir/walk.h"

namespace smalti::mesh {
namespace {

/// No analysis sees through a power of integers, and no program has a table's symbol as its base.
constexpr Op kLookup = Op::Pow;

}  // namespace

Expr Tables::lookup(const Table& table, const std::vector<Expr>& indices) {
  Expr index = 0;
  Expr inside = bool_constant(true);
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    index = index * table.shape[axis] + cast(kInt32, indices[axis]);
    inside = inside && indices[axis] >= 0 && indices[axis] < table.shape[axis];
  }
  return select(inside, apply(kLookup, {table.symbol, index}), 0);
}

int Tables::looked_up(const Expr& expr) const {
  for (size_t number = 0; expr.op() == kLookup && number < size(); ++number) {
    if (same(expr.arg(0), (*this)[number].symbol)) return static_cast<int>(number);
  }
  return -1;
}

bool Tables::used_by(const Expr& expr) const {
  return contains(expr, [&](const Expr& node) { return looked_up(node) >= 0; });
}

Expr Tables::as_loads(const Expr& expr) const {
  return rewrite(expr, [&](const Expr& node) {
    const int number = looked_up(node);
    return number < 0 ? node : load((*this)[number].words, {node.arg(1)});
  });
}

int64_t Tables::bytes() const {
  int64_t total = 0;
  for (const Table& table : *this) total += 4 * product(table.shape);
  return total;
}

}  // namespace smalti::mesh
