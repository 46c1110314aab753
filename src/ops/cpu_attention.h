// Attention on a CPU.
#pragma once

#include "ops/programs.h"

namespace smalti::ops {

/// That may share the keys of one head.
inline constexpr int64_t kMostParts = 64;

/// Scores are held transposed, with a query in each lane. So keys and values are the products' row
/// operands, which need no packing, and the softmax needs no sums across lanes. Too few queries to
/// fill a vector take dot products with the keys as those stream past.
class CpuAttention {
 public:
  CpuAttention(const Machine& machine, const AttentionKind& kind,
               const carver::AttentionSizes& sizes);

  /// How many blocks share the keys of one head.
  int64_t parts() const { return parts_; }
  /// A block's number of queries.
  int64_t height() const { return height_; }
  /// With the kind, tells the program from every other.
  int64_t code() const {
    return panel_ << 4 | code_of(has_one_tile_) << 3 | code_of(takes_dots_) << 2 |
           code_of(copies_keys_) << 1 | code_of(copies_values_);
  }
  /// (q, k, v, out, [log-sums], height). `kind` also says how the results are wanted.
  Function program(const AttentionKind& kind) const;

 private:
  struct Frame;
  class ByPanels;
  class ByDots;

  bool takes_dots_ = false;
  /// Of keys. Each panel of queries is then read, and written, behind the products.
  bool has_one_tile_ = false;
  DataType operand_;
  int64_t lanes_ = 0;
  int64_t panel_ = 0;   ///< Queries in one product.
  int64_t panels_ = 0;  ///< The most in a block.
  int64_t keys_ = 0;    ///< In a tile.
  int64_t strip_ = 0;   ///< Keys in one product of scores.
  int64_t step_ = 0;    ///< The least depth of a product.
  int64_t depth_ = 0;   ///< The size of a key, padded.
  int64_t width_ = 0;   ///< The size of a value, padded.
  bool copies_keys_ = false;
  bool copies_values_ = false;
  int64_t parts_ = 1;
  int64_t height_ = 0;
};

}  // namespace smalti::ops
