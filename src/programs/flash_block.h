// Flash attention: two products and the online softmax between them, fused in one loop. Every
// attention program but that of cpu_attention.h is this block, given the places of its operands.
#pragma once

#include "programs/scoring.h"

namespace smalti::programs {

struct AttentionTiles {
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t depth = 0;  ///< So much of a head of keys is multiplied at a time.
  int64_t width = 0;  ///< A head of values that is wider is shared among blocks.
  int threads = 1;
  int stages = 0;
  /// The warps share out the keys and not the queries, which are too few for that when decoding.
  bool warps_share_keys = false;
};

/// A block's operands. It takes a tile of keys and values in each of its steps.
struct FlashOperands {
  Value steps;
  /// Each fills a shared tile. `column` counts along the head.
  std::function<void(const Value& column, const Buffer& tile)> load_queries;
  std::function<void(const Value& step, const Value& column, const Buffer& tile)> load_keys;
  std::function<void(const Value& step, const Buffer& tile)> load_values;
  /// The mask: whether the block's query `i` sees the step's key `j`.
  std::function<Value(const Value& step, const Value& i, const Value& j)> sees;
};

class FlashBlock {
 public:
  /// Allocates the tiles, in the open kernel.
  FlashBlock(const Scoring& scoring, const AttentionTiles& tiles);

  /// Goes through the keys.
  void attend(const FlashOperands& operands) const;
  /// After that, how a query's softmax ends.
  SoftmaxEnd end(const Value& i, const std::optional<Value>& sink) const;
  /// Last of all, gives the results as a fragment of (queries, width). A query that saw no key has
  /// zeros.
  Buffer normalised(const std::function<std::optional<Value>(const Value& i)>& sink) const;

 private:
  void score(const FlashOperands& operands, const Value& step) const;
  void weigh() const;
  T::GemmWarpPolicy policy() const;

  Scoring scoring_;
  AttentionTiles t_;
  DataType sum_;
  bool holds_head_;
  Value to_bits_;  ///< From what `scores_` holds to the argument of exp2.
  Value nothing_;
  Buffer q_, k_, v_, scores_, weights_, out_, peak_, shift_, rescale_, total_;
};

}  // namespace smalti::programs
