// A block's part of the low-bit product on a GPU, for every type. Its operands are swapped: the
// weight is the first of the matrix instructions, which may come from registers, and x the second,
// which may have as few as 8 rows. So a block computes a tile of yᵀ: it loads plain halfwords,
// views them as codes in the instruction's layout, and casts those.
//
// With few rows of x, a narrow weight would leave most of the GPU idle. So several warps take the
// same rows over different slices of the columns. The slices of x stand side by side as further
// rows, and of the product only the blocks in which the slices match are kept.
#pragma once

#include "programs/quant_product.h"

namespace smalti::programs {

/// A repacked weight's tensors, in the order of the parameters.
struct GpuWeight {
  Buffer codes, positions, scales, factors, table;

  /// Declares those that the kind has, for so many units down and across, and groups in a row.
  GpuWeight(const QuantKind& kind, const Value& units, const Value& across, const Value& groups);

  std::vector<Buffer> all() const;
};

/// Where a block finds what it multiplies.
struct QuantOperands {
  /// The block's units come in runs of one length, which start at these.
  std::vector<Value> runs;
  Value first_step = 0;
  Value steps = 0;
  /// Loads a step's tile of x, unless that is in shared memory already.
  std::function<void(const Value& step)> load_x;
  /// The first row of that tile, at a column of the slices.
  std::function<T::Element(const Value& step, int64_t column)> x;
  /// No other block reads these weights, so they need not stay in the cache.
  bool is_sole_reader = false;
  /// The rows' factors come with every step. A thread's own load would hold up a short loop.
  bool streams_factors = false;
};

class QuantBlock {
 public:
  /// Allocates the tiles, in the open kernel, for operands with so many `runs`.
  QuantBlock(const QuantKind& kind, const QuantTiles& tiles, const GpuWeight& weight, int64_t runs);

  void multiply(const QuantOperands& operands) const;
  /// After that, transposes the sums into a shared tile of (slice and token, channel). Each is
  /// first passed through `finish`, with its token.
  Buffer staged(DataType type,
                const std::function<Value(const Value& sum, const Value& token)>& finish) const;
  /// The sum of that tile's slices.
  Value total(const Buffer& staged, const Value& token, const Value& channel) const;

 private:
  using Scalings = std::vector<std::function<void()>>;

  /// Codes or positions, on their way from memory to registers.
  struct Stream {
    Unit unit;
    Buffer tensor, tile;
  };

  /// What registers hold of a part of a step.
  struct Part {
    int64_t number = 0;
    Buffer codes;
    Buffer metadata;  ///< Of a sparse weight, as T.gemm_sp takes it.
    Buffer groups;    ///< (row, group, field)
  };

  // A row of the block's first operand is (unit, slice, row in the unit).
  Value unit_of(const Value& row) const { return row / kGpuUnitRows / t_.slices; }
  Value slice_of(const Value& row) const { return modulo(row / kGpuUnitRows, t_.slices); }
  Value channel_of(const Value& row) const {
    return unit_of(row) * kGpuUnitRows + row % kGpuUnitRows;
  }

  void load_factors(const std::vector<Value>& runs) const;
  void load_weights(const QuantOperands& operands, const Value& step) const;
  Buffer fetch_codes(int64_t part) const;
  Buffer fetch_metadata(int64_t part) const;
  Part fetch(int64_t number) const;
  Value scale_of(const Part& part, const Value& row, const Value& group) const;
  Value weight_at(const Part& part, const Value& i, const Value& j) const;
  Buffer widen(const Part& part) const;
  void accumulate(const Part& part, const std::function<T::Element(int64_t)>& x,
                  Scalings& scalings) const;

  QuantKind kind_;
  QuantTiles t_;
  GpuWeight weight_;
  int64_t warps_;
  int64_t rows_;     ///< Of the first operand.
  int64_t columns_;  ///< Of a part.
  int64_t fields_;
  int64_t part_groups_;
  bool scales_sums_;
  double divisor_;  ///< Of the weights as they are multiplied.
  std::vector<Stream> streams_;
  Buffer scale_tile_, levels_, factors_, sums_;
};

}  // namespace smalti::programs
