// The matrix product on a CPU: packed for the general case, and two for degenerate shapes.
#pragma once

#include "programs/product_form.h"

namespace smalti::programs {

struct CpuProductKind {
  DataType type = T::float32;
  bool transpose_a = false;  ///< The tensor is (k, m).
  bool transpose_b = false;  ///< The tensor is (n, k).
  DataType result = T::float32;
  ProductForm form;

  /// Of the packed copies. Scales are applied as those are made.
  DataType operand() const { return form.is_scaled() ? T::float32 : type; }
};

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
  bool has_ragged_step = false;    ///< The last step along k may leave a, which is read in place.
  bool prefetches = false;         ///< The next strip of a, and each piece of c.
  bool writes_strips = false;      ///< Sums go to c a strip at a time, and not piece by piece.
  bool transposes_result = false;  ///< c is (parts, n, m), as the operands were swapped.
  bool may_pair = false;           ///< Paired products need a constant depth.
};

inline constexpr int64_t kShallowest = 8;  ///< A panel counts as at least so many packed rows.
/// (a, b, [a's scales], [b's scales], [rows for each expert], c, a block's rows, its columns, and
/// how many steps of k it takes in a round). c is (parts, m, n), and each part sums its own share
/// of k; or it has the two axes of batches in place of the first. Scales need copies of both
/// factors, and experts need sums that are not in place. A block of one round holds the sums of one
/// strip, and any other holds all of its own.
PrimFunc packed_product(const CpuProductKind& kind, const CpuTiles& tiles);

struct ThinTiles {
  int64_t lanes = 0;
  bool has_one_row = false;
  bool transposes_result = false;
};

inline constexpr int64_t kThinRows = 32;
inline constexpr int64_t kThinSums = 65536;  ///< The most in one block.
/// (a, b, [rows for each expert], c, a block's columns), for an `a` that is not transposed and,
/// unless there are experts, has at most kThinRows. c is as above, with one part if b is
/// transposed.
PrimFunc thin_product(const CpuProductKind& kind, const ThinTiles& tiles);

/// (a, b, c, a block's rows), for a `k` so short that a row of a stays in registers. With a fixed
/// number of `columns`, so does b. Neither is transposed.
PrimFunc shallow_product(const CpuProductKind& kind, int64_t k, std::optional<int64_t> columns);

}  // namespace smalti::programs
