#include "mesh/compute/square_op.h"

#include <algorithm>

#include "ir/walk.h"

namespace smalti::mesh {

bool SquareOp::reads(const Buffer& tile) const {
  return std::ranges::any_of(feeds, [&](const Feed& feed) { return feed.reads(tile); }) ||
         std::ranges::any_of(outputs, [&](const Output& output) {
           return output.place.tile == tile && !output.adds.is_int(0);
         });
}

bool SquareOp::writes(const Buffer& tile) const {
  return std::ranges::any_of(outputs,
                             [&](const Output& output) { return output.place.tile == tile; });
}

bool SquareOp::conflicts_with(const SquareOp& other) const {
  const auto disturbs = [](const SquareOp& writer, const SquareOp& user) {
    return std::ranges::any_of(writer.outputs, [&](const Output& output) {
      return user.reads(output.place.tile) || user.writes(output.place.tile);
    });
  };
  return opaque_steps > 0 || other.opaque_steps > 0 || disturbs(*this, other) ||
         disturbs(other, *this);
}

bool SquareOp::coincide(const Operand& a, const Operand& b) const {
  return a.tile == b.tile && same(a.first, b.first) && (rows == 1 || a.down == b.down) &&
         (columns == 1 || a.across == b.across);
}

void SquareOp::drop_unused_feeds() {
  std::erase_if(feeds, [&](const Feed& feed) {
    return std::ranges::none_of(
        outputs, [&](const Output& output) { return uses(output.value, feed.element); });
  });
}

Expr bare(Expr value) {
  while (value.op() == Op::Cast && value.type().is_float() && value.arg(0).type().is_float())
    value = value.arg(0);
  return value;
}

}  // namespace smalti::mesh
