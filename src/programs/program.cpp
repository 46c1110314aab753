#include "programs/program.h"

namespace smalti::programs {
namespace {

Buffer with_strides(const std::string& name, const Extents& shape, DataType type,
                    int64_t multiple) {
  Extents strides;
  for (size_t axis = 0; axis + 1 < shape.size(); ++axis)
    strides.emplace_back(T::dynamic(name + "_stride" + std::to_string(axis), T::int64) * multiple);
  strides.emplace_back(1);
  return T::StridedTensor(name, shape, strides, type);
}

}  // namespace

std::array<Value, 2> divide(const Value& number, const Value& divisor) {
  if (divisor.as_int() == 1) return {number, 0};
  const Value whole = T::cast(number, T::uint32);
  const Value by = T::cast(T::max(divisor, 1), T::uint32);
  const Value quotient = T::let("quotient", whole / by);
  const auto signed_again = [](const Value& value) { return T::cast(value & INT32_MAX, T::int32); };
  return {T::let("quotient", signed_again(quotient)),
          T::let("remainder", signed_again(whole - quotient * by))};
}

DataType sum_type(DataType type) {
  if (!type.is_float()) return T::int32;
  return type == T::float64 ? T::float64 : T::float32;
}

Value multiply_add(const Value& a, const Value& b, const Value& total) {
  const DataType sum = total.dtype();
  return sum == T::float32 ? T::fma(T::cast(a, sum), T::cast(b, sum), total)
                           : total + T::cast(a, sum) * T::cast(b, sum);
}

Buffer strided_tensor(const std::string& name, const Extents& shape, DataType type) {
  return with_strides(name, shape, type, 1);
}

Buffer aligned_tensor(const std::string& name, const Extents& shape, DataType type) {
  return with_strides(name, shape, type, 16 / type.bytes());
}

}  // namespace smalti::programs
