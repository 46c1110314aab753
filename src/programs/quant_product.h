// The low-bit product y = x × wᵀ as tile programs, and the order in which they want w's bits.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

#include "programs/expert_rows.h"

namespace smalti::programs {

namespace layout = v1::layout;

inline constexpr int64_t kCpuUnitColumns = 32;

inline constexpr int kBrainMantissaBits = 7;
/// The shortest groups whose sums a GPU may scale in place of their weights.
inline constexpr int64_t kLeastSumGroup = 128;

/// How many times too small a float is, if its sign and magnitude only move to `wide`'s places.
inline double bias_between(DataType small, DataType wide) {
  return std::ldexp(1, (1 << (wide.exponent_bits() - 1)) - (1 << (small.exponent_bits() - 1)));
}

/// Everything about a repacked weight and its activations that a program depends on.
struct QuantKind {
  DataType type = T::float16;    ///< Of the codes.
  DataType result = T::float16;  ///< Also that of x as the caller has it.
  DataType operand =
      T::float16;  ///< Of x as it is multiplied: `result`, or int8 or float8 with a scale a row.
  DataType scale = T::float16;  ///< Of the groups' scales and, on a GPU, of the table.
  int64_t group = 0;            ///< A power of two.
  int64_t block = 0;  ///< On a CPU, the columns whose groups' integer scales share a `scale`.
  bool rounds_blocks =
      false;  ///< On a CPU, x is rounded to int8 with a scale for each few columns.
  bool has_zeros = false;
  bool has_minimums = false;
  bool has_table = false;
  /// If not 0, a CPU's table is 16 bytes: levels that are integers up to this size, plus this.
  int64_t table_reach = 0;
  /// On a GPU, the scales are powers of two in bfloat16, of which only the exponents are kept.
  bool has_exponent_scales = false;
  bool is_sparse = false;
  bool has_experts = false;
  int64_t row_multiple = 1;  ///< Divides the weight's rows.

  bool rounds_x() const { return operand != result; }
  /// Whether a CPU can take the levels as unsigned bytes.
  bool has_bytes() const {
    return type.is_integer() && (!has_table || table_reach > 0) && !is_sparse;
  }
  /// Covers each such byte.
  int64_t byte_mask() const {
    return (1 << (table_reach > 0 ? std::bit_width<uint64_t>(2 * table_reach) : type.bits())) - 1;
  }
  /// The byte that stands for 0, unless there are zero points.
  int64_t byte_middle() const {
    if (has_minimums) return 0;
    return table_reach > 0 ? table_reach : 1 << (type.bits() - 1);
  }
  /// The fields of a row's group, and their type: its scale, then any zero point or minimum.
  int64_t gpu_fields() const { return has_zeros || has_minimums ? 2 : 1; }
  DataType gpu_field() const { return has_exponent_scales ? T::uint8 : T::uint16; }
  /// With its share of the group's fields.
  double gpu_bytes_per_weight() const {
    const double bits = is_sparse ? (type.bits() + 2) / 2.0 : type.bits();
    return bits / 8 +
           static_cast<double>(gpu_fields() * gpu_field().bytes()) / static_cast<double>(group);
  }
  bool has_finite_floats() const {
    return type.is_float() && type != T::float8_e4m3fn && type != T::float8_e5m2;
  }
  /// What a GPU's scales are stored times. Small floats then keep their own bias in bfloat16, which
  /// saves a multiplication. Groups this short always scale the weights, and not their sums.
  double gpu_scale_boost() const {
    const bool is_boosted = operand == T::bfloat16 && has_finite_floats() && group < kLeastSumGroup;
    return is_boosted ? bias_between(type, T::bfloat16) : 1;
  }
  /// The columns of a unit: whole groups, blocks and words.
  int64_t cpu_span() const { return std::max({group, block, kCpuUnitColumns}); }
  /// The fewest columns that are whole words.
  int64_t cpu_run() const { return std::min(cpu_span(), kCpuUnitColumns * (is_sparse ? 2 : 1)); }
};

/// Weights are repacked in units, in which each thread or lane has its codes end to end.
struct Unit {
  layout::Layout layout;  ///< Of (rows, columns); for a sparse weight, of what it keeps.
  int bits = 0;           ///< Of a code.
  int piece = 16;         ///< The threads take turns to hold this many bits of memory.

  int64_t holders() const;  ///< The threads, not counting replicas.
  int64_t pieces() const { return ceil_div(layout.slots() * bits, int64_t{piece}); }
};

inline constexpr int64_t kGpuUnitRows = 16;
inline constexpr int64_t kGpuUnitColumns = 64;
inline constexpr int64_t kLargestGpuGroup = 256;
inline constexpr int64_t kLargestCpuGroup = 128;

/// The float of 16 bits to whose places a CPU moves a small float's sign and magnitude.
DataType cpu_half_type(DataType type);
/// The unsigned integer of 1 to 8 bits.
inline DataType unsigned_type(int bits) {
  constexpr std::array kNames{"uint1", "uint2", "uint3", "uint4",
                              "uint5", "uint6", "uint7", "uint8"};
  return {kNames.at(bits - 1)};
}

/// For codes of that many bits, or on a CPU for positions too.
Unit gpu_unit(const QuantKind& kind, int bits);
Unit gpu_positions_unit();
Unit cpu_unit(const QuantKind& kind, int bits, int64_t lanes);

/// A GPU's block has a warp for each of `units` × `slices`. At each step, a warp multiplies one
/// unit's rows by `tokens` rows of x, in `parts` of `depth` units of columns. The slices take
/// different columns.
struct QuantTiles {
  int64_t units = 4;
  int64_t slices = 1;
  int64_t parts = 1;
  int64_t depth = 1;
  int64_t tokens = 16;
  int64_t stages = 4;
  int64_t splits = 1;  ///< Blocks that share the columns. A second kernel adds up their sums.
  /// Scales each group's sums instead of its weights, which is cheaper where the sums are fewer.
  bool scales_sums = false;
  bool reads_table =
      false;  ///< The experts are too many for each block to go through their counts.

  int64_t step_columns() const { return slices * parts * depth * kGpuUnitColumns; }
  /// Of the second operand: the rows of x, for each slice.
  int64_t operand_rows() const { return round_up(slices * tokens, 8); }
  int threads() const { return static_cast<int>(units * slices * 32); }
};

/// (x, [x's scales], [rows for each expert], [their RowTable], y, codes, [positions], scales and
/// zeros, factors, [table], [the splits' sums], [with experts, the number of blocks])
PrimFunc gpu_quant_matmul(const QuantKind& kind, const QuantTiles& tiles);

/// For a CPU's products that widen no panels.
struct CpuQuantTiles {
  bool multiplies_digits = false;
  int64_t tokens = 1;       ///< The rows of x in a block.
  int64_t streams = 1;      ///< The weight's units that a block reads at once.
  int64_t bytes_ahead = 0;  ///< How far each of them is prefetched.
  int64_t units = 1;  ///< In a block. Each call gives this, so the code does not depend on it.
};

/// A CPU's products take (x, [x's scales], [rows for each expert], y, the tensors of a CpuWeight,
/// room for x, the units in a block).
///
/// This one widens the weights to float32, for up to kFewTokens of `tokens`. The room is (m, spans,
/// span) of float32, and
/// [(m, spans) of float32].
PrimFunc cpu_quant_matmul(const QuantKind& kind, int64_t lanes, const CpuQuantTiles& tiles);
inline constexpr int64_t kFewTokens = 4;
inline constexpr int64_t kDigitTokens = 64;
/// Whether the weights keep their own bias in bfloat16, and x makes up for that. So that it has the
/// room to, each span of x is first divided by a power of two.
inline bool cpu_raises_x(const QuantKind& kind, int64_t tokens) {
  return tokens <= kFewTokens && kind.type.is_float() && cpu_half_type(kind.type) == T::bfloat16;
}

/// This one multiplies levels that are bytes. The room is two tensors: (runs, m, digits × 32) of
/// int8, and (runs, m, pieces × 2) of float32.
PrimFunc cpu_digit_matmul(const QuantKind& kind, int64_t lanes, const CpuQuantTiles& tiles);
/// The bytes that stand for one element of x.
inline int64_t digits_of(const QuantKind& kind) {
  return kind.rounds_blocks || kind.operand == T::int8 ? 1 : 3;
}
/// The parts of a run of kCpuUnitColumns of x that have a scale of their own.
inline int64_t pieces_of(const QuantKind& kind) { return ceil_div(kCpuUnitColumns, kind.group); }

/// (x, [order], what is multiplied, [its scales]): puts x's columns in the weight's order, and
/// rounds each row to `operand` against its own largest value.
PrimFunc prepare_activations(const QuantKind& kind, bool has_order);

/// The rows of x are a multiple of this many elements apart.
inline int64_t x_pitch_multiple(const QuantKind& kind) { return kind.rounds_x() ? 16 : 8; }

/// The parameters that both products begin with.
struct QuantProduct {
  Value m = T::dynamic("m");
  Value n;
  Value k = T::dynamic("k");
  Value experts = 1;
  Buffer x, x_scales, counts, y;

  std::optional<RowTable> table;

  /// With `reads_table`, the experts' RowTable follows their counts.
  explicit QuantProduct(const QuantKind& kind, bool reads_table = false);

  using Rows = RowTile;
  /// At least the number of tiles of rows; and with experts, in a kernel, that number itself.
  Value row_blocks(int64_t tokens) const;
  Value used_row_blocks(int64_t tokens) const;
  Rows rows_of(const Value& block, int64_t tokens) const;
};

}  // namespace smalti::programs
