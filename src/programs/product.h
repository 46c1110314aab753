// The matrix product on a GPU. Splitting its sum, clusters, moving its last tiles back and swapping
// its operands are all left to its plan.
#pragma once

#include "programs/epilogue.h"
#include "programs/product_form.h"

namespace smalti::programs {

struct ProductKind {
  DataType type = T::float16;
  bool transpose_a = false;  ///< The tensor is (k, m).
  bool transpose_b = false;  ///< The tensor is (n, k).
  Epilogue epilogue;
  int64_t column_multiple = 1;  ///< Divides n.
  /// Adds each step's sums into a second accumulator (fp8 promotion), for tensor cores that sum
  /// with too few bits. Scales that go by depth need it, and steps of kScaleBlock.
  bool promotes = false;
  ProductForm form;

  int weights() const { return epilogue.gated ? 2 : 1; }
};

/// The columns that are multiplied at once. Promotion needs registers beside the whole sums.
constexpr int64_t piece_width(int64_t columns, bool promotes) {
  return promotes && columns > 192 ? columns / 2 : columns;
}

/// (a, b, [up], [a's scales], [b's scales], [the experts' RowTable], c, [bias], [scale], [the
/// blocks that share the experts' tiles]). With `sizes` of m, n and k, the tensors are dense.
PrimFunc product(const ProductKind& kind, const Tiles& tiles,
                 const std::optional<std::array<int64_t, 3>>& sizes = {});

}  // namespace smalti::programs
