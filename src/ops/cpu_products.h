// The tile programs of a CPU's matrix product.
#pragma once

#include "ops/programs.h"

namespace smalti::ops {

/// A block is covered with products of strip × panel × depth. At the tensor's ends they have
/// `sliver` rows, or `step` of k.
struct CpuTiles {
  int64_t strip = 0;
  int64_t panel = 0;
  int64_t depth = 0;
  int64_t sliver = 0;
  int64_t step = 0;
  int64_t packed = 0;  ///< The pieces of b, each panel × depth, that a block holds at once.
  int64_t sums = 0;    ///< The pieces of c, each strip × panel.
};

/// (a, b, c, a block's rows, its columns, and how many depths of b it packs in a round). c is
/// (parts, m, n), and each part sums its own share of k. A block of one round holds the sums of one
/// strip, and any other holds all of its own.
Function packed_product(const MatmulKind& kind, const CpuTiles& tiles);

/// (a, b, c, a block's columns), for an `a` of at most kThinRows that is not transposed. c is as
/// above, with one part if b is transposed.
inline constexpr int64_t kThinRows = 32;
inline constexpr int64_t kThinSums = 65536;  ///< The most in one block.
Function thin_product(const MatmulKind& kind, int64_t lanes, bool has_one_row);

}  // namespace smalti::ops
