// The operators' tile sizes. Carver ranks a short list for each, since every choice costs a
// compile.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "carver/attention.h"
#include "ops/convolution.h"

namespace smalti::ops {

struct MatmulKind {
  DataType type;
  bool transpose_a = false;  ///< The tensor is (k, m).
  bool transpose_b = false;  ///< The tensor is (n, k).
  std::optional<DataType> result;

  DataType result_type() const { return result.value_or(type.is_float() ? type : kInt32); }
};

struct GpuMatmulKind : MatmulKind {
  Epilogue epilogue;
  int64_t column_multiple = 1;  ///< Divides n.
  bool shortens_sums = false;   ///< Makes up for tensor cores that sum with too few bits.

  int weights() const { return epilogue.gated ? 2 : 1; }
  /// With the epilogue's, tells it from every other.
  int64_t code() const;
};

struct MatmulTiles {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int threads = 1;
  int stages = 1;
  int parts = 1;         ///< The blocks that share the terms of one result.
  int paired_axis = -1;  ///< Of the grid: it is rounded up to even, so that blocks can pair up.

  bool is_split() const { return parts > 1; }
};

using carver::AttentionKind;

struct RowTiles {
  int64_t rows = 1;
  int64_t columns = 0;
  int threads = 1;
  bool holds_row = false;  ///< No row is longer than `parts` × `columns`.
  int parts = 1;           ///< The blocks that share a row. They form a cluster.
  bool is_staged = false;  ///< The row waits in shared memory, where it is not widened.

  /// Tells it from every other.
  int64_t code() const {
    return rows << 44 | columns << 24 | parts << 12 | (is_staged ? 1 : 0) << 16 | threads << 1 |
           (holds_row ? 1 : 0);
  }
};

/// Ranks once for each class of sizes, and remembers. Several threads may call at once.
class TileChooser {
 public:
  explicit TileChooser(const Machine& machine);

  /// `straddles` says that an operand's rows do not all start on a cache line.
  MatmulTiles matmul(const GpuMatmulKind& kind, int64_t m, int64_t n, int64_t k,
                     bool straddles = false);
  /// `heads` counts those of the whole batch.
  carver::Config attention(const AttentionKind& kind, int64_t heads, int64_t queries, int64_t keys);
  carver::Config attention_gradients(const AttentionKind& kind);
  /// `shape` is the result's.
  carver::Config convolution(const ConvolutionKind& kind, const Shape& shape);
  RowTiles rows(DataType type, int64_t length);

  /// From now on this thread gets `config` for every problem, or again the chosen tiles. For
  /// measuring other tiles than those that would be chosen.
  static void impose(const std::optional<carver::Config>& config, bool pairs = true);

 private:
  carver::Config best_product(const GpuMatmulKind& kind, int64_t m, int64_t n, int64_t k,
                              bool straddles) const;
  carver::Config remembered(const Shape& key, const std::function<carver::Config()>& choose);

  cost::Model model_;
  std::mutex mutex_;
  std::map<Shape, carver::Config> chosen_;
};

}  // namespace smalti::ops
