// The operators' tile sizes. Most come from ranking a short list, since each choice costs a
// compile.
#pragma once

#include "carver/attention.h"
#include "carver/product_tiles.h"
#include "carver/quant_tiles.h"
#include "carver/shortlist.h"
#include "programs/paged_attention.h"
#include "programs/rows.h"

namespace smalti::carver {

inline programs::Tiles tiles_of(const Config& c) { return {c.m, c.n, c.k, c.threads, c.stages}; }

struct PagedSizes {
  int64_t sequences = 0;
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t keys = 0;  ///< The most that a query may see.

  /// The most heads, up to `rows`, that share keys and fill tiles evenly.
  int64_t group_within(int64_t rows) const;
  /// How many rows a sequence has for a head of keys, as far as that is known.
  int64_t typical_rows() const { return ceil_div(tokens, sequences) * (heads / key_heads); }
};

struct PagedTiles {
  programs::AttentionTiles tiles;
  int64_t group = 1;
  int64_t parts = 1;
};

/// Ranks once for each class of sizes, and remembers. Several threads may call at once.
class OperatorTiles {
 public:
  explicit OperatorTiles(const Machine& machine, bool fast_math = false);

  ProductTiles product(const ProductKind& kind, const ProductSizes& sizes);
  /// On a GPU.
  programs::QuantTiles quant_product(programs::QuantKind kind, const QuantSizes& sizes);
  /// `shape` is the result's.
  Config convolution(const ConvolutionKind& kind, const Shape& shape);
  /// `heads` counts those of the whole batch, and `keys` those that a query may see.
  Config attention(AttentionKind kind, int64_t heads, int64_t queries, int64_t keys);
  /// Among how many blocks a GPU shares a head's keys, so that most cores have one.
  int64_t attention_parts(int64_t heads, int64_t queries, int64_t keys) const;
  /// On a GPU.
  PagedTiles paged_attention(const AttentionKind& kind, const PagedSizes& sizes);
  Config attention_gradients(AttentionKind kind);
  /// `may_shift` says that the tensor is dense, and large enough for `is_shifted` to pay.
  programs::RowTiles rows(DataType type, int64_t length, bool may_shift = false);

  /// From now on this thread gets `config` for every problem, or again the chosen tiles. For
  /// measuring other tiles than those that would be chosen. `cluster` is a product's.
  static void impose(const std::optional<Config>& config, std::array<int, 2> cluster = {1, 1});

 private:
  /// The first number of a key.
  enum Operator : uint8_t { kAttention, kGradients, kConvolution, kRows };

  static const std::optional<Config>& imposed();
  Config remembered(const Shape& key, const std::function<Config()>& choose);

  cost::Model model_;
  Choices<Config> chosen_;
  Choices<std::shared_ptr<const ProductChooser>> choosers_;
  Choices<ProductTiles> products_;
  Choices<std::shared_ptr<QuantChooser>> quant_choosers_;
  Choices<programs::QuantTiles> quant_products_;
};

}  // namespace smalti::carver
