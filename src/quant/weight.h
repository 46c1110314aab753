// A quantised weight, in a packing that belongs to no target. docs/quant.md describes it.
#pragma once

#include <span>
#include <vector>

#include "ir/scalar.h"

namespace smalti::quant {

/// Rows of codes, each dense and starting on a byte.
struct Plane {
  int bits = 8;
  int64_t columns = 0;
  std::vector<uint8_t> bytes;

  Plane() = default;
  Plane(int bits, int64_t rows, int64_t columns);

  int64_t pitch() const { return ceil_div(columns * bits, int64_t{8}); }
  /// One code in each byte of `codes`, which has a row's length.
  void read_row(int64_t row, std::span<uint8_t> codes) const;
  void write_row(int64_t row, std::span<const uint8_t> codes);
};

/// Groups that are larger than any number of columns.
inline constexpr int64_t kPerChannel = -1;
inline constexpr int64_t kPerTensor = -2;

struct Format {
  DataType type;
  int64_t group = 128;
  DataType scale_type = kBFloat16;
  bool has_zeros = false;
  bool is_sparse = false;    ///< Two of every four columns are kept.
  std::vector<float> table;  ///< If not empty, the value of each code.
  /// If not 0, as in GGUF's K-quants, a group's scale and minimum are integers of 8 bits, which
  /// multiply those of a block of this many columns. Such weights are read, and never made, here.
  int64_t block = 0;
  bool has_minimums = false;

  /// Throws an ArgumentError if the fields do not fit together.
  void check() const;
  /// The value of each code.
  std::vector<float> levels() const;
};

/// An element is ((level - zero) × scale - minimum) × factor, with those of its group.
struct Weight {
  Format format;
  int64_t experts = 1;
  int64_t rows = 0;  ///< Of each expert.
  int64_t columns = 0;
  Plane codes;
  Plane positions;            ///< Of a sparse weight: each code's place among its four columns.
  Plane zeros;                ///< Codes, one for each group.
  std::vector<float> scales;  ///< Values of the scale type, one for each group.
  std::vector<float> minimums;
  std::vector<float> block_scales, block_minimums;
  float factor = 1;
  /// If not empty, stored column j is column order[j] of the weight.
  std::vector<int32_t> order;

  /// With room for its contents.
  Weight(Format format, int64_t experts, int64_t rows, int64_t columns);

  int64_t all_rows() const { return experts * rows; }
  int64_t group_length() const {
    return format.group > 0 ? format.group : std::max<int64_t>(columns, 1);
  }
  int64_t groups() const { return ceil_div(columns, group_length()); }
  /// The row of `scales` and `zeros` that a row of the weight uses.
  int64_t scale_row(int64_t row) const { return format.group == kPerTensor ? row / rows : row; }
  int64_t scale_rows() const { return format.group == kPerTensor ? experts : all_rows(); }
  /// With its block's.
  float scale_of(int64_t row, int64_t group) const;
  float minimum_of(int64_t row, int64_t group) const;

  void check_order() const;
  /// Throws an ArgumentError for contents that stand for no finite weight.
  void check() const;
  void dequantize(std::span<float> values) const;
};

/// How far a quantised weight is from its source.
struct Loss {
  double relative = 0;  ///< The norm of the difference over that of the source.
  double largest = 0;
};

/// Fills `weight`, whose `order` is already set. A value that is not finite is an ArgumentError.
/// No code stands for more than `limit`, the largest finite value of the source's type. Unless
/// it `searches`, each scale is the least at which its group fits.
Loss quantize(std::span<const float> values, Weight& weight, double limit, bool searches);
/// The first step of that alone, for a caller that searches and rounds where the values are.
/// `extremes` has the least and the greatest stored value of each group of each row.
void choose_scales(std::span<const float> extremes, Weight& weight, double limit);

/// The code whose level is nearest: on a tie the even code, and outside the range the last.
class Rounder {
 public:
  explicit Rounder(const Format& format);

  uint8_t operator()(double value) const;
  double lowest() const { return levels_.front(); }
  double highest() const { return levels_.back(); }

 private:
  std::vector<double> levels_;  ///< Ascending.
  std::vector<double> borders_;
  std::vector<uint8_t> codes_;
};

}  // namespace smalti::quant
