#include "mesh/compute/tiling.h"

#include <algorithm>
#include <numeric>

namespace smalti::mesh {

Tiling::Tiling(Shape whole, const std::vector<int>& long_axes, Form vectors, int channels)
    : shape(std::move(whole)),
      axes(long_axes.end() - std::min<std::ptrdiff_t>(2, std::ssize(long_axes)), long_axes.end()),
      sides(shape.size(), 1),
      strides(shape.size()) {
  form = axes.empty() ? Form::Scalar : axes.size() == 1 ? vectors : Form::Matrix;
  for (const int axis : axes) sides[axis] = form == Form::Flat ? kSquare : kSide;
  for (size_t axis = shape.size(); axis-- > 0;) {
    while (squares_on(axis) > 1 && std::gcd(count, int64_t{channels}) != 1) ++count;
    strides[axis] = count;
    count *= std::max<int64_t>(squares_on(axis), 1);
  }
}

int64_t Tiling::page_bytes(Format format) const {
  if (form == Form::Matrix || form == Form::Flat) return format.square_bytes();
  return 2 * std::max<int64_t>(64, kSide / 2 * format.type.bytes());
}

Expr Tiling::square_of(const std::vector<Expr>& indices) const {
  Expr square = 0;
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    square = square + cast(kInt32, indices[axis]) / sides[axis] * strides[axis];
  }
  return square;
}

}  // namespace smalti::mesh
