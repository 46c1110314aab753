// The gradients of attention. A block keeps a tile of keys and values with their gradients, goes
// through the queries that see them, and adds its share of those queries' gradients to a tensor.
// It works on the transposed scores, so that both products over the queries read them in place.
#pragma once

#include "programs/attention.h"

namespace smalti::programs {

/// Statistics are (batch, heads, 2, queries rounded up to this): for each query, the log-sum of its
/// scores in bits, and the mean of its weights' gradients less that of the log-sum.
inline constexpr int64_t kGradientRowMultiple = 128;

/// (out, d out, log-sums, [d log-sums], statistics, sums of dq): writes the statistics, and clears
/// the sums.
PrimFunc prepare_attention_gradients(const AttentionKind& kind, bool of_log_sums, bool on_gpu);
/// (statistics, sinks, d sinks)
PrimFunc sink_gradients(DataType type, DataType sink_type, bool on_gpu);
/// (q, k, v, d out, statistics, sums of dq, dk, dv, [left], [right]). A tile has `m` keys and `n`
/// queries.
PrimFunc attention_gradients(const AttentionKind& kind, const Tiles& tiles);
/// (sums, result), both flat.
PrimFunc narrow_sums(DataType type, bool on_gpu);

}  // namespace smalti::programs
