// The operators as tile programs. Sizes and leading strides are dynamic, the last axis of every
// tensor is contiguous, and the result is the last tensor.
#pragma once

#include "ir/builder.h"
#include "ops/tiles.h"

namespace smalti::ops {

/// The type in which values of `type` are summed.
constexpr DataType sum_type(DataType type) {
  if (!type.is_float()) return kInt32;
  return type == kFloat64 ? kFloat64 : kFloat32;
}

/// (a, b, c)
Function gpu_matmul(const MatmulKind& kind, const MatmulTiles& tiles);

/// (q, k, v, out)
inline Function attention(const AttentionKind& kind, const carver::Config& tiles) {
  return carver::AttentionSchedule(kind, {}, true).program(tiles);
}

/// (x, y). A CPU takes long rows one at a time.
Function softmax_by_tiles(DataType type, const RowTiles& tiles);
Function softmax_by_rows(DataType type, const RowTiles& tiles);

/// (x, weight, y, epsilon)
Function rms_norm_by_tiles(DataType type, DataType weight_type, const RowTiles& tiles);
Function rms_norm_by_rows(DataType type, DataType weight_type, const RowTiles& tiles);

/// (source, destination, where each starts, then the size and the source's stride on each of four
/// axes): makes a dense copy of a view. Both tensors are flat, so that strides may be negative.
Function gather(DataType type);

using carver::strided_tensor;

}  // namespace smalti::ops
