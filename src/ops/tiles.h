// The operators' tile sizes. Carver ranks a short list for each, since every choice costs a
// compile.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "carver/attention.h"

namespace smalti::ops {

struct MatmulKind {
  DataType type;
  bool transpose_a = false;  ///< The tensor is (k, m).
  bool transpose_b = false;  ///< The tensor is (n, k).

  DataType result_type() const { return type.is_float() ? type : kInt32; }
};

struct MatmulTiles {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int threads = 1;
  int stages = 1;
};

using carver::AttentionKind;

struct RowTiles {
  int64_t rows = 1;
  int64_t columns = 0;
  int threads = 1;
  bool holds_row = false;  ///< No row is longer than `columns`.
};

/// Ranks once for each class of sizes, and remembers. Several threads may call at once.
class TileChooser {
 public:
  explicit TileChooser(const Machine& machine);

  MatmulTiles matmul(const MatmulKind& kind, int64_t m, int64_t n, int64_t k);
  /// `heads` counts those of the whole batch.
  carver::Config attention(const AttentionKind& kind, int64_t heads, int64_t queries, int64_t keys);
  RowTiles rows(DataType type, int64_t length);

 private:
  carver::Config remembered(const Shape& key, const std::function<carver::Config()>& choose);

  cost::Model model_;
  std::mutex mutex_;
  std::map<Shape, carver::Config> chosen_;
};

}  // namespace smalti::ops
