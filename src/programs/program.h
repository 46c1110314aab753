// What the tile programs have in common. They are written in the public language, and see nothing
// else of the compiler: a user could have written each.
//
// Unless a program says otherwise, its sizes and leading strides are dynamic, and the last axis of
// every tensor is contiguous. Its comment lists its parameters, with those that only some of its
// versions have in brackets.
#pragma once

#include "smalti/language.h"

namespace smalti::programs {

namespace T = v1::language;
using T::Buffer;
using T::DataType;
using T::Extents;
using T::PrimFunc;
using T::Shape;
using T::Value;

/// A block multiplies tiles of m × k by k × n.
struct Tiles {
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  int threads = 1;
  int stages = 0;
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
/// For a size or an index, which is far from overflowing. T::ceildiv would test for that.
inline Value ceil_div(const T::Operand& a, const T::Operand& b) { return (a + (b - 1)) / b; }
/// a % b, which is the constant 0 where a tile size makes b the constant 1.
inline Value modulo(const T::Operand& a, const T::Operand& b) {
  return b.value.as_int() == 1 ? T::cast(0, a.value.dtype()) : a % b;
}

/// The quotient and the remainder of a tile's number. They are worked out in 32 bits, even where
/// they become part of an address.
std::array<Value, 2> divide(const Value& number, const Value& divisor);

/// The index or shape of a matrix, as it is stored.
inline Extents oriented(const T::Operand& row, const T::Operand& column, bool transposed) {
  return transposed ? Extents{column, row} : Extents{row, column};
}

inline Extents joined(Extents first, const Extents& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// The type in which values of `type` are summed.
DataType sum_type(DataType type);
/// total + a × b, in the type of `total`.
Value multiply_add(const Value& a, const Value& b, const Value& total);

/// A tensor parameter whose last axis is contiguous, and whose other strides are the caller's.
Buffer strided_tensor(const std::string& name, const Extents& shape, DataType type);
/// The same, with rows that start on 16 bytes.
Buffer aligned_tensor(const std::string& name, const Extents& shape, DataType type);

}  // namespace smalti::programs
