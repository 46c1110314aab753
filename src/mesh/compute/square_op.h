// What a core's units do for statements: operations on squares. Each fills registers from tiles,
// computes values of them on the vector unit, and packs those into tiles.
//
//   feeds: x0 = q × kᵀ, x1 = bias   ->   outputs: scores = x0 + x1, weights = exp(x0 + x1)
#pragma once

#include "ir/error.h"
#include "mesh/compute/tiling.h"

namespace smalti::mesh {

/// The squares that the units hold at once. While they fill one such set, the last is packed.
inline constexpr int kRegisters = 4;

/// For the square at (r, c) of an operation, step k takes number
/// `first + r * down + c * across + k * deeper` of the tile.
struct Operand {
  Buffer tile;
  Expr first = 0;
  int64_t down = 0;
  int64_t across = 0;
  int64_t deeper = 0;

  Expr at(const Expr& row, const Expr& column, const Expr& step = 0) const {
    return first + row * down + column * across + step * deeper;
  }
};

/// What the vector unit does to a register as a whole, before values are computed from it.
enum class Gather : uint8_t {
  FirstRow,     ///< Repeats it in every row.
  FirstColumn,  ///< Repeats it in every column.
  Diagonal,     ///< Makes all else zero.
  Across,       ///< Merges each row, into all its columns.
  Down,         ///< Merges each column, into all its rows.
};

/// How a register is filled.
struct Feed {
  enum class Kind : uint8_t {
    Copy,
    Transpose,
    Add,
    Subtract,
    Multiply,
    Product,
    RowMaximum,     ///< Into the first column. `b` holds ones.
    ColumnMaximum,  ///< Into the first row.
    Fold,           ///< Merges the squares of `a`. A cover makes one of the others of it.
  };

  Kind kind = Kind::Copy;
  Expr element;  ///< The variable that stands for it in values.
  Operand a;
  Operand b;
  int64_t depth = 1;  ///< The steps that go into each square.
  bool transpose_b = false;
  Op merge = Op::Add;
  std::vector<Gather> gathers;
  /// Of a pair: the unit reads only the first row, column or element of `b`, and repeats it.
  Form broadcast = Form::Matrix;

  bool is_pair() const {
    return kind == Kind::Add || kind == Kind::Subtract || kind == Kind::Multiply;
  }
  bool is_plain() const { return kind == Kind::Copy && gathers.empty(); }
  bool reads(const Buffer& tile) const { return a.tile == tile || b.tile == tile; }
};

struct Output {
  Operand place;
  /// In terms of the feeds' elements, and of `row` and `column`. A register holds every type as a
  /// float32, and a condition as 1 or 0.
  Expr value;
  Expr adds = bool_constant(false);  ///< Whether the packer adds it to what is there.
};

struct SquareOp {
  SourceLocation location;
  Form form = Form::Matrix;
  int64_t rows = 1;  ///< In squares.
  int64_t columns = 1;
  std::vector<Feed> feeds;
  std::vector<Output> outputs;
  Expr row = variable("row");  ///< Of an element.
  Expr column = variable("column");
  /// The units have no such operation. This estimates the cycles of a vector unit with 32 lanes.
  int64_t opaque_steps = 0;

  bool reads(const Buffer& tile) const;
  bool writes(const Buffer& tile) const;
  /// Whether the order of the two matters.
  bool conflicts_with(const SquareOp& other) const;
  /// Whether two operands name the same square, wherever the operation is.
  bool coincide(const Operand& a, const Operand& b) const;
  void drop_unused_feeds();
};

/// A value without the conversions between floats around it, which a register does not make.
Expr bare(Expr value);

}  // namespace smalti::mesh
