// How buffers are cut into the 32×32 squares that a core computes on, and tensors into the pages
// that DRAM holds.
#pragma once

#include "ir/buffer.h"

namespace smalti::mesh {

inline constexpr int64_t kSide = 32;
inline constexpr int64_t kSquare = kSide * kSide;

/// What a square holds. A vector is repeated to fill it, so that it lines up with a matrix.
enum class Form : uint8_t {
  Matrix,
  Flat,    ///< 1024 elements of a long vector, row after row.
  Row,     ///< 32 elements, in every row. A page holds them once.
  Column,  ///< 32 elements, in every column.
  Scalar,
};

/// How a square's elements lie in memory.
struct Format {
  DataType type = kFloat32;  ///< Of the elements, once they are unpacked.
  /// For a block float: the bits of an element, its sign among them. Sixteen share an exponent.
  int block_bits = 0;

  /// A tile of integers or conditions holds them as float32.
  static Format of(DataType element) { return {element.is_float() ? element : kFloat32}; }
  static Format block_float(int bits) { return {kBFloat16, bits}; }

  /// Whether the units have it. Others can only be simulated.
  bool is_native() const { return type == kFloat32 || type == kBFloat16 || type == kFloat16; }
  int64_t square_bytes() const {
    return block_bits != 0 ? kSquare * block_bits / 8 + kSquare / 16 : kSquare * type.bytes();
  }

  friend bool operator==(const Format&, const Format&) = default;
};

struct Tiling {
  Form form = Form::Scalar;
  Shape shape;
  std::vector<int> axes;  ///< Those that a square spans: none, one, or its rows' and its columns'.
  Shape sides;            ///< The extent of a square on each axis.
  Shape strides;          ///< In squares.
  int64_t count = 1;

  /// `vectors` is the form to take if there is one of `long_axes`. Strides are padded to have no
  /// factor in common with `channels`, so that a column of pages is spread over all of them.
  Tiling(Shape whole, const std::vector<int>& long_axes, Form vectors, int channels = 1);

  int64_t squares_on(size_t axis) const { return ceil_div(shape[axis], sides[axis]); }
  /// A vector's page has two halves, each aligned for DRAM.
  int64_t page_bytes(Format format) const;
  /// The square that holds an element.
  Expr square_of(const std::vector<Expr>& indices) const;
};

}  // namespace smalti::mesh
