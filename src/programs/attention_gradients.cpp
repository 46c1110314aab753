#include "programs/attention_gradients.h"

#include <numbers>

namespace smalti::programs {
namespace {

struct QuerySizes {
  Value batch = T::dynamic("batch");
  Value heads = T::dynamic("heads");
  Value queries = T::dynamic("queries");
  Value padded_queries = T::dynamic("row_groups") * kGradientRowMultiple;
};

/// A head's size in a tile.
int64_t padded(int64_t size, bool on_gpu) { return round_up(size, on_gpu && size > 32 ? 64 : 32); }

/// The tile as an operand of a product of that type.
Buffer narrowed(const Buffer& tile, DataType type) {
  if (tile.dtype() == type) return tile;
  Buffer narrow = T::alloc_fragment("narrow_" + tile.name(), tile.shape(), type);
  T::copy(tile, narrow);
  return narrow;
}

}  // namespace

PrimFunc prepare_attention_gradients(const AttentionKind& kind, bool of_log_sums, bool on_gpu) {
  constexpr int64_t kRows = 32;
  const DataType sum = sum_type(kind.type);
  const int64_t width = padded(kind.value_size, on_gpu);
  return T::prim_func("prepare_attention_gradients", [&] {
    const QuerySizes s;
    const Extents shape{s.batch, s.heads, s.queries, kind.value_size};
    const Buffer out = aligned_tensor("Out", shape, kind.type);
    const Buffer slopes = aligned_tensor("dOut", shape, kind.type);
    const Buffer logs = strided_tensor("Logs", {s.batch, s.heads, s.queries}, sum);
    const Buffer log_slopes = of_log_sums ? strided_tensor("dLogs", logs.shape(), sum) : Buffer();
    const Buffer statistics = T::Tensor("Statistics", {s.batch, s.heads, 2, s.padded_queries}, sum);
    const Buffer dq = T::Tensor("dQ", {s.batch, s.heads, s.queries, kind.key_size}, sum);
    const Value down = s.padded_queries / kRows;
    const Value nothing = -T::infinity(sum);
    for (auto block : T::Kernel(s.batch * s.heads * down, {.threads = on_gpu ? 256 : 1})) {
      const Value item = block / down / s.heads;
      const Value head = block / down % s.heads;
      const Value row = block % down * kRows;
      const Buffer terms = T::alloc_fragment("terms", {kRows, width}, sum);
      const Buffer means = T::alloc_fragment("means", {kRows}, sum);
      T::annotate_safe_value(logs, nothing);
      for (auto [i, j] : T::Parallel(kRows, width)) {
        const Extents at{item, head, row + i, j};
        terms(i, j) = T::cast(out.at(at), sum) * T::cast(slopes.at(at), sum);
      }
      T::reduce_sum(terms, means);
      for (auto i : T::Parallel(kRows)) {
        // A query that sees no key, or that only pads, gets weights of zero.
        const Value log = T::let("log", logs(item, head, row + i));
        statistics(item, head, 0, row + i) =
            T::if_then_else(log == nothing, -nothing, log * std::numbers::log2e);
        statistics(item, head, 1, row + i) =
            log_slopes ? means(i) - log_slopes(item, head, row + i) : Value(means(i));
      }
      for (auto [i, j] : T::Parallel(kRows, kind.key_size)) dq(item, head, row + i, j) = 0;
    }
  });
}

PrimFunc sink_gradients(DataType type, DataType sink_type, bool on_gpu) {
  constexpr int64_t kRun = 2048;
  const DataType sum = sum_type(type);
  return T::prim_func("sink_gradients", [&] {
    const QuerySizes s;
    const Buffer statistics = T::Tensor("Statistics", {s.batch, s.heads, 2, s.padded_queries}, sum);
    const Buffer sinks = T::Tensor("Sinks", {s.heads}, sink_type);
    const Buffer slopes = T::Tensor("dSinks", {s.heads}, sink_type);
    for (auto head : T::Kernel(s.heads, {.threads = on_gpu ? 512 : 1})) {
      const Buffer terms = T::alloc_fragment("terms", {kRun}, sum);
      const Buffer total = T::alloc_fragment("total", {1}, sum);
      const Value sink = T::let("sink", T::cast(sinks(head), sum) * std::numbers::log2e);
      T::annotate_safe_value(statistics, T::infinity(sum));
      T::clear(terms);
      for (auto item : T::serial(s.batch)) {
        for (auto run : T::serial(ceil_div(s.padded_queries, kRun))) {
          for (auto i : T::Parallel(kRun)) {
            const Value log = T::let("log", statistics(item, head, 0, run * kRun + i));
            const Value mean = statistics(item, head, 1, run * kRun + i);
            terms(i) -= T::if_then_else(log == T::infinity(sum), 0, T::exp2(sink - log) * mean);
          }
        }
      }
      T::reduce_sum(terms, total);
      for ([[maybe_unused]] auto once : T::Parallel(1)) slopes(head) = total(0);
    }
  });
}

PrimFunc attention_gradients(const AttentionKind& kind, const Tiles& tiles) {
  const DataType type = kind.type;
  const DataType sum = sum_type(type);
  const int64_t depth = padded(kind.key_size, tiles.threads > 1);
  const int64_t width = padded(kind.value_size, tiles.threads > 1);
  const Scoring scoring = kind.scoring();
  // With them, the product for the values starts early, and runs beside the work on the scores.
  const bool has_spare_registers = tiles.m * (depth + width + tiles.n * 5 / 2) <=
                                   (scoring.is_capped() ? 200 : 208) * tiles.threads;
  const T::GemmOptions by_rows{.policy = T::GemmWarpPolicy::FullRow};
  const T::GemmOptions against_rows{
      .transpose_B = true, .policy = T::GemmWarpPolicy::FullRow, .clear_accum = true};

  return T::prim_func("attention_gradients", [&] {
    const QuerySizes s;
    const Value key_heads = T::dynamic("key_heads");
    const Value keys = T::dynamic("keys");
    const Extents query_shape{s.batch, s.heads, s.queries, kind.key_size};
    const Extents key_shape{s.batch, key_heads, keys, kind.key_size};
    const Extents value_shape{s.batch, key_heads, keys, kind.value_size};
    const Buffer all_q = aligned_tensor("Q", query_shape, type);
    const Buffer all_k = aligned_tensor("K", key_shape, type);
    const Buffer all_v = aligned_tensor("V", value_shape, type);
    const Buffer all_slopes =
        aligned_tensor("dOut", {s.batch, s.heads, s.queries, kind.value_size}, type);
    const Buffer all_statistics =
        T::Tensor("Statistics", {s.batch, s.heads, 2, s.padded_queries}, sum);
    const Buffer all_dq = T::Tensor("dQ", query_shape, sum);
    const Buffer all_dk = T::Tensor("dK", key_shape, type);
    const Buffer all_dv = T::Tensor("dV", value_shape, type);
    const Mask mask(kind.causal, kind.is_windowed);

    for (auto [bx, by] :
         T::Kernel(ceil_div(keys, tiles.m), key_heads * s.batch, {.threads = tiles.threads})) {
      const Buffer k = T::alloc_shared("k", {tiles.m, depth}, type);
      const Buffer v = T::alloc_shared("v", {tiles.m, width}, type);
      const Buffer q = T::alloc_shared("q", {tiles.n, depth}, type);
      const Buffer slopes = T::alloc_shared("slopes", {tiles.n, width}, type);
      const Buffer statistics = T::alloc_shared("statistics", {2, tiles.n}, sum);
      const Buffer passed = T::alloc_shared("passed", {tiles.m, tiles.n}, type);
      const Buffer scores = T::alloc_fragment("scores", {tiles.m, tiles.n}, sum);
      const Buffer d_scores = T::alloc_fragment("d_scores", {tiles.m, tiles.n}, sum);
      const Buffer dq = T::alloc_fragment("dq", {tiles.n, depth}, sum);
      const Buffer dk = T::alloc_fragment("dk", {tiles.m, depth}, sum);
      const Buffer dv = T::alloc_fragment("dv", {tiles.m, width}, sum);

      const Value first = bx * tiles.m;
      const Value key_head = by % key_heads;
      const Value item = by / key_heads;
      const Value group = s.heads / key_heads;
      const Value lead = keys - s.queries;  // Query i stands at key i + lead.
      const Value skipped = mask.right() ? T::max(first - lead - *mask.right(), 0) / tiles.n : 0;
      const Value end =
          mask.left() ? T::min(first + tiles.m - lead + *mask.left(), s.queries) : s.queries;
      const Value steps = T::max(ceil_div(end, tiles.n) - skipped, 0);

      T::copy(all_k(item, key_head, first, 0), k);
      T::copy(all_v(item, key_head, first, 0), v);
      T::clear(dk);
      T::clear(dv);
      for (auto member : T::serial(group)) {
        const Value head = key_head * group + member;
        for (auto step : T::Pipelined(steps, {.num_stages = tiles.stages})) {
          const Value row = (skipped + step) * tiles.n;
          T::copy(all_q(item, head, row, 0), q);
          T::copy(all_statistics(item, head, 0, row), statistics);
          T::copy(all_slopes(item, head, row, 0), slopes);
          T::gemm(k, q, scores, against_rows);
          T::gemm(v, slopes, d_scores, against_rows);
          if (scoring.is_capped()) {
            // The slope of the tanh is applied now, so that no registers need keep it.
            for (auto [i, j] : T::Parallel(tiles.m, tiles.n)) {
              const Value capped = T::let("capped", scoring.capped(scores(i, j)));
              scores(i, j) = capped;
              d_scores(i, j) = (d_scores(i, j) - statistics(1, j)) * (1 - capped * capped);
            }
          }
          for (auto [i, j] : T::Parallel(tiles.m, tiles.n)) {
            const Value is_seen = mask.sees(row + j + lead, first + i, keys);
            scores(i, j) = T::if_then_else(is_seen, scores(i, j), -T::infinity(sum));
          }
          for (auto [i, j] : T::Parallel(tiles.m, tiles.n))
            scores(i, j) = T::exp2(scores(i, j) * scoring.to_bits() - statistics(0, j));
          if (has_spare_registers) T::gemm(narrowed(scores, type), slopes, dv, by_rows);
          for (auto [i, j] : T::Parallel(tiles.m, tiles.n)) {
            const Value slope = d_scores(i, j);
            d_scores(i, j) =
                scores(i, j) * (scoring.is_capped() ? slope : slope - statistics(1, j));
          }
          const Buffer d_weights = narrowed(d_scores, type);
          T::copy(d_weights, passed);
          if (!has_spare_registers) T::gemm(narrowed(scores, type), slopes, dv, by_rows);
          T::gemm(passed, k, dq, {.transpose_A = true, .clear_accum = true});
          T::gemm(d_weights, q, dk, by_rows);
          for (auto [i, j] : T::Parallel(tiles.n, depth))
            T::atomic_add(all_dq(item, head, row + i, j), dq(i, j));
        }
      }
      for (auto [i, j] : T::Parallel(tiles.m, depth)) dk(i, j) *= scoring.scale;
      T::copy(dv, all_dv(item, key_head, first, 0));
      T::copy(dk, all_dk(item, key_head, first, 0));
    }
  });
}

PrimFunc narrow_sums(DataType type, bool on_gpu) {
  const int64_t run = on_gpu ? 2048 : 16384;
  return T::prim_func("narrow_sums", [&] {
    const Value count = T::dynamic("count", T::int64);
    const Buffer sums = T::Tensor("Sums", {count}, sum_type(type));
    const Buffer result = T::Tensor("Result", {count}, type);
    const Value scale = T::Scalar("scale", sum_type(type));
    for (auto block : T::Kernel(ceil_div(count, run), {.threads = on_gpu ? 256 : 1})) {
      const Value first = T::cast(block, T::int64) * run;
      for (auto i : T::Parallel(run)) result(first + i) = sums(first + i) * scale;
    }
  });
}

}  // namespace smalti::programs
