// The operators' tile sizes, derived from the machine's description. Each choice is one of a few,
// and each is compiled once.
#pragma once

#include "arch/machine.h"

namespace smalti::ops {

/// On a CPU, a product with no more rows or columns than this is not worth packing for.
inline constexpr int64_t kThinRows = 4;
inline constexpr int64_t kThinColumns = 4096;  ///< The most in one of its blocks.

struct MatmulTiles {
  int64_t m = 0;  ///< On a CPU, m and n are the most that a call may choose for a block.
  int64_t n = 0;
  int64_t k = 0;
  int threads = 1;
  int stages = 1;
  // A CPU's block is covered with products of strip × panel × k. At the tensor's ends they have
  // `sliver` rows, or `step` of k.
  int64_t strip = 0;
  int64_t panel = 0;
  int64_t sliver = 0;
  int64_t step = 0;
};

struct AttentionKind {
  DataType type;
  int64_t key_size = 0;
  int64_t value_size = 0;
  bool causal = false;
};

struct AttentionTiles {
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t depth = 0;  ///< Of queries and keys. A larger head is taken in several steps.
  int64_t width = 0;  ///< Of values. A larger head is shared among blocks.
  int threads = 1;
  int stages = 1;
};

struct RowTiles {
  int64_t rows = 1;
  int64_t columns = 0;
  int threads = 1;
  bool holds_row = false;  ///< No row is longer than `columns`.
};

MatmulTiles matmul_tiles(const Machine& machine, DataType type);
/// The rows and columns of a CPU's blocks that keep `threads` busy and repack least.
std::pair<int64_t, int64_t> matmul_block(const MatmulTiles& tiles, int64_t m, int64_t n,
                                         int threads);
/// The columns of a thin product's blocks.
int64_t thin_matmul_block(int64_t n, int64_t k, int threads);
/// `heads` counts those of the whole batch.
AttentionTiles attention_tiles(const Machine& machine, const AttentionKind& kind, int64_t heads,
                               int64_t queries, int64_t keys);
RowTiles row_tiles(const Machine& machine, int64_t length);

}  // namespace smalti::ops
