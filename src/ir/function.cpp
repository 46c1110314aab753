#include "ir/function.h"

#include <algorithm>

namespace smalti {

bool TensorMap::operator==(const TensorMap& other) const {
  return tensor == other.tensor && box == other.box && swizzle_bytes == other.swizzle_bytes &&
         std::ranges::equal(sizes, other.sizes, same) &&
         std::ranges::equal(stride_bytes, other.stride_bytes, same);
}

Expr Kernel::safe_value(const Buffer& tensor) const {
  const auto found = safe_values.find(tensor);
  return found == safe_values.end() ? int_constant(tensor->type, 0)
                                    : cast(tensor->type, found->second);
}

Buffer Kernel::allocate(std::string name, DataType type, Scope scope, const Shape& shape,
                        SourceLocation where) {
  return buffers.emplace_back(make_tile(std::move(name), type, scope, shape, std::move(where)));
}

std::vector<Buffer> Function::tensors() const {
  std::vector<Buffer> result;
  for (const Parameter& parameter : parameters) {
    if (parameter.tensor) result.push_back(parameter.tensor);
  }
  result.insert(result.end(), workspaces.begin(), workspaces.end());
  return result;
}

std::vector<Expr> Function::scalars() const {
  std::vector<Expr> result;
  for (const Parameter& parameter : parameters) {
    if (parameter.scalar.defined()) result.push_back(parameter.scalar);
  }
  result.insert(result.end(), sizes.begin(), sizes.end());
  return result;
}

}  // namespace smalti
