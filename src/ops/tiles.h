// The operators' tile sizes. Carver ranks a short list for most, since every choice costs a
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

struct GpuProblem {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t a_alignment = 128;  ///< The bytes, up to a cache line's, on which all its rows start.
  int64_t b_alignment = 128;
};

/// The problem that stands for all those that get the same tiles.
GpuProblem class_of(const GpuProblem& problem);

struct MatmulTiles {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int threads = 1;
  int stages = 1;
  int parts = 1;  ///< The blocks that share the terms of one result.
  /// The blocks along x and y that share their loads. The grid is rounded up to whole clusters.
  std::array<int, 2> cluster{1, 1};

  bool is_split() const { return parts > 1; }
  int cluster_size() const { return cluster[0] * cluster[1]; }
};

using carver::AttentionKind;

struct RowTiles {
  int64_t rows = 1;
  int64_t columns = 0;
  int threads = 1;
  bool holds_row = false;  ///< No row is longer than `parts` × `columns`.
  int parts = 1;           ///< The blocks that share a row. They form a cluster.
  bool is_staged = false;  ///< The row waits in shared memory, where it is not widened.
  /// Each row's tiles start a little early, on 16 bytes. It needs a dense tensor, and is staged.
  bool is_shifted = false;

  /// Tells it from every other.
  int64_t code() const {
    return rows << 44 | columns << 24 | parts << 12 | (is_staged ? 1 : 0) << 16 |
           (is_shifted ? 1 : 0) << 17 | threads << 1 | (holds_row ? 1 : 0);
  }
};

/// Ranks once for each class of sizes, and remembers. Several threads may call at once.
class TileChooser {
 public:
  explicit TileChooser(const Machine& machine);

  MatmulTiles matmul(const GpuMatmulKind& kind, const GpuProblem& problem);
  /// `heads` counts those of the whole batch.
  carver::Config attention(const AttentionKind& kind, int64_t heads, int64_t queries, int64_t keys);
  carver::Config attention_gradients(const AttentionKind& kind);
  /// `shape` is the result's.
  carver::Config convolution(const ConvolutionKind& kind, const Shape& shape);
  /// `may_shift` says that the tensor is dense, and large enough for `is_shifted` to pay.
  RowTiles rows(DataType type, int64_t length, bool may_shift = false);

  /// From now on this thread gets `config` for every problem, or again the chosen tiles. For
  /// measuring other tiles than those that would be chosen. `cluster` is a product's.
  static void impose(const std::optional<carver::Config>& config, std::array<int, 2> cluster);

 private:
  carver::Config best_product(const GpuMatmulKind& kind, const GpuProblem& problem) const;
  carver::Config remembered(const Shape& key, const std::function<carver::Config()>& choose);

  cost::Model model_;
  std::mutex mutex_;
  std::map<Shape, carver::Config> chosen_;
  std::map<Shape, MatmulTiles> products_;
};

}  // namespace smalti::ops
