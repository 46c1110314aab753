// Attention on a CPU.
//
// Scores are held transposed, with a query in each lane. So keys and values are the products' row
// operands, which need no packing, and the softmax needs no sums across lanes. Too few queries to
// fill a vector take dot products with the keys as those stream past.
#pragma once

#include "programs/paged_attention.h"

namespace smalti::programs {

struct CpuAttentionTiles {
  bool takes_dots = false;
  /// Of keys, with no window. Each panel of queries is then read, and written, behind the products.
  bool has_one_tile = false;
  DataType operand = T::float32;
  int64_t lanes = 0;
  int64_t panel = 0;   ///< Queries in one product.
  int64_t panels = 0;  ///< The most in a block.
  int64_t keys = 0;    ///< In a tile.
  int64_t strip = 0;   ///< Keys in one product of scores.
  int64_t step = 0;    ///< The least depth of a product.
  int64_t depth = 0;   ///< The size of a key, padded.
  int64_t width = 0;   ///< The size of a value, padded.
  bool copies_keys = false;
  bool copies_values = false;
};

/// (q, k, v, [sinks], out, [log-sums], [left], [right], a block's number of queries). With
/// `paging`, the tensors are PagedTensors, and tiles that take no dots copy the keys and values.
PrimFunc cpu_attention(const AttentionKind& kind, const CpuAttentionTiles& tiles,
                       const std::optional<Paging>& paging = {});

}  // namespace smalti::programs
