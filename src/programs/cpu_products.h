// The matrix product on a CPU: packed for the general case, and two for degenerate shapes.
#pragma once

#include "programs/cpu_block.h"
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

/// (a, b, [a's scales], [b's scales], [rows for each expert], c, the BlockSizes). c is (parts, m,
/// n), and each part sums its own share of k; or it has the two axes of batches in place of the
/// first. Scales need copies of both factors, and experts need sums that are not in place.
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
