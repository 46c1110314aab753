// Attention over dense tensors, for the operator and for Carver's template.
#pragma once

#include "programs/flash_block.h"

namespace smalti::programs {

struct AttentionKind {
  DataType type = T::float16;
  int64_t key_size = 0;
  int64_t value_size = 0;
  bool causal = false;                  ///< The last query sees every key.
  std::optional<DataType> result_type;  ///< If it is not `type`.
  /// A last tensor gets the logarithm of each query's sum of exponentials (the log-sum-exp).
  bool gives_log_sums = false;
  /// The results have an axis of parts before the queries. Each part takes a share of the keys, as
  /// in flash decoding.
  bool is_split = false;
  double scale = 0;  ///< Of the scores, unless it is 0 for 1 / √key_size.
  double softcap = 0;
  bool is_windowed = false;
  std::optional<DataType> sinks;  ///< The type of a tensor that has one for each head.
  /// The queries of a head are really heads of one query, which stands at the last key.
  bool queries_are_heads = false;

  Scoring scoring() const;
  /// Of a query of a dense tensor, among the keys.
  Value position(const Value& query, const Value& queries, const Value& keys) const {
    return queries_are_heads ? keys - 1 : query + (keys - queries);
  }
  /// The one whose sink a query of a dense tensor has.
  Value sink_head(const Value& head, const Value& query, const Value& queries) const {
    return queries_are_heads ? head * queries + query : head;
  }
  /// The shape or index of a result, from one that has the axis of parts.
  Extents in_result(Extents all) const {
    if (!is_split) all.erase(all.begin() + 2);
    return all;
  }
};

struct AttentionSizes {
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t queries = 1;
  int64_t keys = 1;
};

/// A head's sink, if there are any. Only the first of the parts that share the keys counts it.
std::optional<Value> sink_of(const Buffer& sinks, const Value& head, const Value& part);

/// (q, k, v, [sinks], out, [log-sums], [left], [right]), each (batch, heads, length, size). With
/// `fixed` sizes they are dense. Else k and v may have fewer heads, and on a GPU the strides are
/// whole 16 bytes.
PrimFunc attention(const AttentionKind& kind, const AttentionTiles& tiles,
                   const std::optional<AttentionSizes>& fixed = {});

/// That may share the keys of one head.
inline constexpr int64_t kMostParts = 64;
/// (partial results, their log-sums, result, log-sums), all with heads and batch as one axis.
/// There are up to `most_parts` parts. It may start early if the kernel before it does.
PrimFunc merge_attention(DataType type, int64_t most_parts, bool starts_early);

}  // namespace smalti::programs
