// The tile programs of a CPU's matrix product.
#pragma once

#include "ops/programs.h"

namespace smalti::ops {

inline bool uses_amx(const Machine& machine, DataType type) {
  return (type == kBFloat16 && machine.has("amx_bf16")) ||
         (type == kInt8 && machine.has("amx_int8"));
}

/// Of a vector of sums, or of a row of a tile.
inline int64_t lanes_of(const Machine& machine, DataType type) {
  if (uses_amx(machine, type)) return 16;
  return (machine.has("avx512") ? 64 : machine.has("avx2") ? 32 : 16) / sum_type(type).bytes();
}

/// total + a × b, in the type of `total`.
Expr multiply_add(const Expr& a, const Expr& b, const Expr& total);

/// A block is covered with products of strip × panel. At the tensor's ends they have `sliver` rows,
/// or fewer vectors.
struct CpuTiles {
  int64_t strip = 0;
  int64_t sliver = 0;
  int64_t panel = 0;
  int64_t lanes = 0;
  int64_t step = 0;    ///< A product goes along k by this much at a time,
  int64_t depth = 0;   ///< and at most this far.
  int64_t packed = 0;  ///< The rows of panels that a block holds at once; 0 reads b in place.
  int64_t sums = 0;    ///< The pieces of c that it holds, each strip × panel; 0 sums in place.
  bool copies_a = false;
  bool has_ragged_step = false;  ///< The last step along k may leave a, which is read in place.
  bool looks_ahead = false;      ///< The next strip of a is prefetched, and each piece of c.
  bool writes_strips = false;    ///< Sums go to c a strip at a time, and not piece by piece.
  bool turns_result = false;     ///< c is (parts, n, m).
  bool may_pair = false;         ///< Paired products need a constant depth.

  Shape code() const;
};

/// (a, b, c, a block's rows, its columns, and how many steps of k it takes in a round). c is
/// (parts, m, n), and each part sums its own share of k. A block of one round holds the sums of one
/// strip, and any other holds all of its own.
inline constexpr int64_t kShallowest = 8;  ///< A panel counts as at least so many packed rows.
Function packed_product(const MatmulKind& kind, const CpuTiles& tiles);

struct ThinTiles {
  int64_t lanes = 0;
  bool has_one_row = false;
  bool turns_result = false;
};

/// (a, b, c, a block's columns), for an `a` of at most kThinRows that is not transposed. c is as
/// above, with one part if b is transposed.
inline constexpr int64_t kThinRows = 32;
inline constexpr int64_t kThinSums = 65536;  ///< The most in one block.
Function thin_product(const MatmulKind& kind, const ThinTiles& tiles);

/// (a, b, c, a block's rows), for a `k` so short that a row of a stays in registers. With a fixed
/// number of `columns`, so does b. Neither is transposed.
Function shallow_product(const MatmulKind& kind, int64_t k, std::optional<int64_t> columns);

}  // namespace smalti::ops
