#include "ir/buffer.h"

#include <array>
#include <atomic>

namespace smalti {

int64_t product(const Shape& shape) {
  int64_t result = 1;
  for (const int64_t extent : shape) result *= extent;
  return result;
}

std::string_view scope_name(Scope scope) {
  constexpr std::array<std::string_view, 5> kNames{"global", "shared", "fragment", "local",
                                                   "parameter"};
  return kNames[static_cast<size_t>(scope)];
}

Buffer make_buffer(BufferNode node) {
  static std::atomic<uint64_t> serial{0};
  node.id = ++serial;
  return std::make_shared<const BufferNode>(std::move(node));
}

Buffer make_tile(std::string name, DataType type, Scope scope, const Shape& shape,
                 SourceLocation location) {
  return make_buffer({.name = std::move(name),
                      .type = type,
                      .scope = scope,
                      .shape = to_exprs(shape),
                      .location = std::move(location)});
}

Buffer make_view(const Buffer& buffer, DataType type, std::vector<Expr> shape) {
  return make_buffer({.name = buffer->name,
                      .type = type,
                      .scope = buffer->scope,
                      .shape = std::move(shape),
                      .base = storage_of(buffer),
                      .location = buffer->location});
}

Shape static_shape(const Buffer& buffer) {
  Shape shape;
  for (const Expr& extent : buffer->shape) {
    const auto value = extent.as_int();
    if (!value) internal_error(buffer->name + " has a dynamic size", buffer->location);
    shape.push_back(*value);
  }
  return shape;
}

std::vector<Expr> strides_of(const Buffer& buffer) {
  std::vector<Expr> strides(buffer->shape.size());
  Expr dense = int_constant(kInt64, 1);
  for (int axis = buffer->rank() - 1; axis >= 0; --axis) {
    strides[axis] = buffer->strides.empty() ? dense : cast(kInt64, buffer->strides[axis]);
    dense = dense * buffer->shape[axis];
  }
  return strides;
}

Region Region::whole(const Buffer& buffer) {
  return {address(buffer, std::vector<Expr>(buffer->shape.size(), 0)), static_shape(buffer)};
}

bool Region::is_whole() const {
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    if (!origin.arg(axis).is_int(0) || !buffer()->shape[axis].is_int(extents[axis])) return false;
  }
  return true;
}

std::vector<int> Region::long_axes() const {
  std::vector<int> axes;
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    if (extents[axis] != 1) axes.push_back(static_cast<int>(axis));
  }
  return axes;
}

Shape Region::long_extents() const {
  Shape result;
  for (const int axis : long_axes()) result.push_back(extents[axis]);
  return result;
}

Expr Region::at(const std::vector<Expr>& offsets) const {
  std::vector<Expr> indices = origin->args;
  for (size_t axis = 0; axis < indices.size(); ++axis)
    indices[axis] = indices[axis] + offsets[axis];
  return address(buffer(), std::move(indices));
}

Expr Region::at(const Expr& row, const Expr& column, bool transposed) const {
  std::vector<Expr> offsets(extents.size() - 2, 0);
  offsets.push_back(transposed ? column : row);
  offsets.push_back(transposed ? row : column);
  return at(offsets);
}

Expr Region::at_long(const std::vector<Expr>& offsets) const {
  std::vector<Expr> all(extents.size(), 0);
  const std::vector<int> axes = long_axes();
  for (size_t i = 0; i < axes.size(); ++i) all[axes[i]] = offsets[i];
  return at(all);
}

Region Region::slice(int axis, const Expr& offset, int64_t extent) const {
  std::vector<Expr> offsets(extents.size(), 0);
  offsets[axis] = offset;
  Region part{at(offsets), extents};
  part.extents[axis] = extent;
  return part;
}

}  // namespace smalti
