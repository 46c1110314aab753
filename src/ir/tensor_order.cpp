#include "ir/tensor_order.h"

#include <algorithm>

#include "ir/walk.h"

namespace smalti {
namespace {

/// Whether an index outside `axis` has a place outside the stored view: it has if some axis there
/// is the index itself, or the index divided by a constant.
bool stays_outside(const TensorOrder& order, size_t axis) {
  return std::any_of(order.place.begin(), order.place.end(), [&](const Expr& place) {
    const bool is_quotient = place.op() == Op::Div && place.arg(1).as_int().value_or(0) > 0;
    return same(is_quotient ? place.arg(0) : place, order.variables[axis]);
  });
}

Expr stored_element(const Expr& element, const TensorOrder& order) {
  ExprMap<Expr> indices;
  Expr inside = bool_constant(true);
  for (size_t axis = 0; axis < order.variables.size(); ++axis) {
    const Expr& index = indices[order.variables[axis]] = element.arg(axis);
    if (stays_outside(order, axis)) continue;
    inside = inside && index >= 0 && index < order.tensor->shape[axis];
  }
  std::vector<Expr> place;
  place.reserve(order.place.size());
  for (const Expr& each : order.place) place.push_back(substitute(each, indices));
  place.front() = select(inside, place.front(), order.stored->shape.front());
  return with_buffer(element, order.stored, std::move(place));
}

/// Gives the region the extents that it has in the stored view, if it is a box there.
bool move_extents(Region& region, const TensorOrder& order) {
  if (region.buffer() != order.tensor) return true;
  if (order.place.size() != order.variables.size()) return false;
  Shape extents;
  std::vector<int> long_axes;
  for (const Expr& place : order.place) {
    const auto is_place = [&](const Expr& variable) { return same(variable, place); };
    const auto found = std::find_if(order.variables.begin(), order.variables.end(), is_place);
    if (found == order.variables.end()) return false;
    const int axis = static_cast<int>(found - order.variables.begin());
    extents.push_back(region.extents[axis]);
    if (extents.back() != 1) long_axes.push_back(axis);
  }
  region.extents = extents;
  return std::is_sorted(long_axes.begin(), long_axes.end());
}

/// A loop over the region; `body` gets an offset for each of its long axes.
Stmt loop_over(const Stmt& stmt, const Region& region,
               const std::function<Stmt(const std::vector<Expr>&)>& body) {
  Parallel loop{.extents = to_exprs(region.long_extents())};
  if (loop.extents.empty()) loop.extents = {1};
  for (size_t axis = 0; axis < loop.extents.size(); ++axis) loop.variables.push_back(variable("i"));
  loop.body = {body(loop.variables)};
  return stmt.with(loop);
}

/// The statement in a form whose accesses can be moved one Address at a time.
Stmt movable(const Stmt& stmt, const TensorOrder& order) {
  bool is_operand = false;
  for_each_expr(stmt, [&](const Expr& expr) {
    is_operand = is_operand || (expr.op() == Op::Address && expr->buffer == order.tensor);
  });
  if (!is_operand || stmt.kind() == StmtKind::Store || stmt.kind() == StmtKind::Atomic) return stmt;
  if (const auto* fill = stmt.as<Fill>()) {
    return loop_over(stmt, fill->destination, [&](const std::vector<Expr>& offsets) {
      return stmt.with(Store{fill->destination.at_long(offsets), fill->value});
    });
  }
  const auto* copy = stmt.as<Copy>();
  if (copy != nullptr) {
    Copy moved = *copy;
    if (move_extents(moved.source, order) && move_extents(moved.destination, order)) {
      return stmt.with(moved);
    }
  }
  const auto is_in_tensor = [&](const Region& region) {
    return storage_of(region.buffer()) == storage_of(order.tensor);
  };
  if (copy == nullptr || copy->barrier.defined() ||
      (is_in_tensor(copy->source) && is_in_tensor(copy->destination))) {
    throw CompileError(stmt.location(),
                       "this operation needs " + order.tensor->name +
                           " in row-major order, and T.annotate_layout gives it another",
                       "Bring the data into a tile with T.copy first.");
  }
  return loop_over(stmt, copy->source, [&](const std::vector<Expr>& offsets) {
    const Expr target = copy->destination.at_long(offsets);
    const Expr value = cast(copy->destination.type(), load(copy->source.at_long(offsets)));
    return copy->combine ? stmt.with(Atomic{*copy->combine, target, value})
                         : stmt.with(Store{target, value});
  });
}

}  // namespace

Block apply_order(const Block& block, const TensorOrder& order) {
  const Block prepared =
      rewrite(block, [&](const Stmt& stmt, Block& out) { out.push_back(movable(stmt, order)); });
  return rewrite_exprs(prepared, [&](const Expr& node) {
    return node->buffer == order.tensor ? stored_element(node, order) : node;
  });
}

}  // namespace smalti
