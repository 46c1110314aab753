#include "ir/type.h"

#include <fmt/format.h>

#include <array>
#include <utility>

namespace smalti {
namespace {

/// The first name of a type is the one that is printed.
constexpr std::array<std::pair<std::string_view, DataType>, 16> kNames{{
    {"bool", kBool},
    {"int8", kInt8},
    {"int16", kInt16},
    {"int32", kInt32},
    {"int64", kInt64},
    {"uint8", kUInt8},
    {"uint16", kUInt16},
    {"uint32", kUInt32},
    {"uint64", kUInt64},
    {"float8_e4m3fn", kFloat8E4M3},
    {"float8_e4m3", kFloat8E4M3},
    {"float8_e5m2", kFloat8E5M2},
    {"float16", kFloat16},
    {"bfloat16", kBFloat16},
    {"float32", kFloat32},
    {"float64", kFloat64},
}};

}  // namespace

std::optional<DataType> DataType::parse(std::string_view name) {
  for (const auto& [known, type] : kNames) {
    if (known == name) return type;
  }
  return std::nullopt;
}

std::string DataType::name() const {
  for (const auto& [known, type] : kNames) {
    if (type == *this) return std::string(known);
  }
  if (is_float()) return fmt::format("float{}_e{}m{}", bits, exponent_bits, mantissa_bits());
  return fmt::format("{}int{}", is_signed() ? "" : "u", bits);
}

DataType common_type(DataType a, DataType b) {
  if (a.is_bool()) return b;
  if (b.is_bool()) return a;
  if (a.is_float() != b.is_float()) return a.is_float() ? a : b;
  if (a.bits != b.bits) return a.bits > b.bits ? a : b;
  if (a.is_float()) return a.exponent_bits <= b.exponent_bits ? a : b;
  return a.is_unsigned() ? a : b;
}

}  // namespace smalti
