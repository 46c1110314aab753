// The low-bit product as a part of any kernel, for a few rows of x that a block keeps in shared
// memory. Its loop then loads nothing but the weight, which is constant, and so can start before
// the kernel that makes x has ended.
#pragma once

#include "programs/quant_block.h"

namespace smalti::programs {

/// The most rows of x, over all slices.
inline constexpr int64_t kResidentRows = 8;

class ResidentProduct {
 public:
  /// Declares the parameters of a weight of `units` by `columns`.
  ResidentProduct(const QuantKind& kind, const QuantTiles& tiles, int64_t units, int64_t columns);

  const GpuWeight& weight() const { return weight_; }

  /// In the open kernel, keeps a tensor or a tile of (tokens, columns).
  void hold(const Buffer& x);
  /// Multiplies that by each of the tiles' units. Gives a tile of (slice and token, channel).
  Buffer multiply(const std::vector<Value>& units) const;

 private:
  QuantKind kind_;
  QuantTiles t_;
  int64_t columns_;
  int64_t steps_;
  GpuWeight weight_;
  Buffer x_;  ///< (step and operand row, column of a slice)
};

}  // namespace smalti::programs
