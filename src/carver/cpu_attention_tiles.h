// How attention is cut up on a CPU: the tiles of its program, and the blocks of one call.
#pragma once

#include "arch/machine.h"
#include "carver/operator_tiles.h"
#include "programs/cpu_attention.h"

namespace smalti::carver {

struct CpuAttention {
  programs::CpuAttentionTiles tiles;
  int64_t parts = 1;   ///< The blocks that share the keys of one head.
  int64_t height = 0;  ///< A block's number of queries.
  int64_t group = 1;   ///< With a paged cache, the heads in a block.
};

/// With a window, `sizes` has the keys that a query may see.
CpuAttention cpu_attention_tiles(const Machine& machine, const programs::AttentionKind& kind,
                                 const programs::AttentionSizes& sizes);
CpuAttention cpu_paged_tiles(const Machine& machine, const programs::AttentionKind& kind,
                             const PagedSizes& sizes);

}  // namespace smalti::carver
