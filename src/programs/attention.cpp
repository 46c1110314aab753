#include "programs/attention.h"

#include <cmath>

namespace smalti::programs {
namespace {

/// The parameters, and their sizes.
struct AttentionTensors {
  Value batch, heads, key_heads, queries, keys;
  Value parts = 1;
  Buffer q, k, v, sinks, out, logs;

  AttentionTensors(const AttentionKind& kind, const std::optional<AttentionSizes>& fixed,
                   bool on_gpu)
      : batch(fixed ? fixed->batch : T::dynamic("batch")),
        heads(fixed ? fixed->heads : T::dynamic("heads")),
        key_heads(fixed ? fixed->heads : T::dynamic("key_heads")),
        queries(fixed ? fixed->queries : T::dynamic("queries")),
        keys(fixed ? fixed->keys : T::dynamic("keys")) {
    const auto input = [&](const char* name, const Extents& shape) {
      if (fixed) return T::Tensor(name, shape, kind.type);
      return (on_gpu ? aligned_tensor : strided_tensor)(name, shape, kind.type);
    };
    q = input("Q", {batch, heads, queries, kind.key_size});
    k = input("K", {batch, key_heads, keys, kind.key_size});
    v = input("V", {batch, key_heads, keys, kind.value_size});
    if (kind.sinks) sinks = T::Tensor("Sinks", {T::dynamic("sinks")}, *kind.sinks);
    if (kind.is_split) parts.rebind(T::dynamic("parts"));
    out = T::Tensor("Out", kind.in_result({batch, heads, parts, queries, kind.value_size}),
                    kind.result_type.value_or(kind.type));
    if (kind.gives_log_sums)
      logs = T::Tensor("Logs", kind.in_result({batch, heads, parts, queries}), sum_type(kind.type));
  }
};

}  // namespace

Scoring AttentionKind::scoring() const {
  return {type, key_size, scale > 0 ? scale : 1 / std::sqrt(static_cast<double>(key_size)),
          softcap};
}

std::optional<Value> sink_of(const Buffer& sinks, const Value& head, const Value& part) {
  if (!sinks) return std::nullopt;
  return T::if_then_else(part == 0, sinks(head), -T::infinity(sinks.dtype()));
}

PrimFunc attention(const AttentionKind& kind, const AttentionTiles& tiles,
                   const std::optional<AttentionSizes>& fixed) {
  const int64_t value_blocks = ceil_div(kind.value_size, tiles.width);
  return T::prim_func("attention", [&] {
    const AttentionTensors all(kind, fixed, tiles.threads > 1);
    const Mask mask(kind.causal, kind.is_windowed);
    const Value row_blocks = ceil_div(all.queries, tiles.queries);

    for (auto [bx, by] : T::Kernel(row_blocks, value_blocks * all.parts * all.heads * all.batch,
                                   {.threads = tiles.threads})) {
      const FlashBlock flash(kind.scoring(), tiles);
      const Value row = (row_blocks - 1 - bx) * tiles.queries;  // Longest first.
      const Value column = modulo(by, value_blocks) * tiles.width;
      const Value part = modulo(by / value_blocks, all.parts);
      const Value head = modulo(by / value_blocks / all.parts, all.heads);
      const Value item = by / value_blocks / all.parts / all.heads;
      const Value key_head = head / (all.heads / all.key_heads);
      const auto position = [&](const Value& i) {
        return kind.position(row + i, all.queries, all.keys);
      };
      const auto sink = [&](const Value& i) {
        return sink_of(all.sinks, kind.sink_head(head, row + i, all.queries), part);
      };
      const Value skipped = mask.first_seen(position(0)) / tiles.keys;
      const Value seen = mask.end_seen(position(tiles.queries - 1), all.keys);
      // A part's share that lies past the last key is masked.
      const Value steps = ceil_div(ceil_div(seen, tiles.keys) - skipped, all.parts);
      const auto first = [&](const Value& step) {
        return (skipped + part * steps + step) * tiles.keys;
      };

      flash.attend(
          {.steps = steps,
           .load_queries = [&](const Value& from,
                               const Buffer& tile) { T::copy(all.q(item, head, row, from), tile); },
           .load_keys =
               [&](const Value& step, const Value& from, const Buffer& tile) {
                 T::copy(all.k(item, key_head, first(step), from), tile);
               },
           .load_values =
               [&](const Value& step, const Buffer& tile) {
                 T::copy(all.v(item, key_head, first(step), column), tile);
               },
           .sees =
               [&](const Value& step, const Value& i, const Value& j) {
                 return mask.sees(position(i), first(step) + j, all.keys);
               }});

      if (all.logs) {
        for (auto i : T::Parallel(tiles.queries)) {
          T::If(column == 0, [&] {
            all.logs.at(kind.in_result({item, head, part, row + i})) =
                flash.end(i, sink(i)).log_sum();
          });
        }
      }
      T::copy(flash.normalised(sink), all.out.at(kind.in_result({item, head, part, row, column})));
    }
  });
}

PrimFunc merge_attention(DataType type, bool starts_early) {
  constexpr int64_t kWidth = 64;
  const DataType sum = sum_type(type);
  return T::prim_func("merge_attention", [&] {
    const Value heads = T::dynamic("heads");
    const Value parts = T::dynamic("parts");
    const Value queries = T::dynamic("queries");
    const Value size = T::dynamic("size");
    const Buffer partial = T::Tensor("Partial", {heads, parts, queries, size}, sum);
    const Buffer partial_logs = T::Tensor("PartialLogs", {heads, parts, queries}, sum);
    const Buffer result = T::Tensor("Out", {heads, queries, size}, type);
    const Buffer logs = T::Tensor("Logs", {heads, queries}, sum);
    const Value nothing = -T::infinity(sum);
    for (auto [bx, by] : T::Kernel(heads * queries, ceil_div(size, kWidth))) {
      if (starts_early) T::annotate_plan({.early_launch = true});
      const Value head = bx / queries;
      const Value query = bx % queries;
      const Buffer terms = T::alloc_fragment("terms", {kMostParts, kWidth}, sum);
      const Buffer weights = T::alloc_fragment("weights", {kMostParts}, sum);
      const Buffer peak = T::alloc_fragment("peak", {1}, sum);
      const Buffer total = T::alloc_fragment("total", {1}, sum);
      const Buffer merged = T::alloc_fragment("merged", {kWidth}, sum);
      T::annotate_safe_value(partial_logs, nothing);
      for (auto [i, j] : T::Parallel(kMostParts, kWidth))
        terms(i, j) = partial(head, i, query, by * kWidth + j);
      for (auto i : T::Parallel(kMostParts)) weights(i) = partial_logs(head, i, query);
      T::reduce_max(weights, peak);
      for (auto i : T::Parallel(kMostParts))
        weights(i) = T::if_then_else(weights(i) == nothing, 0, T::exp(weights(i) - peak(0)));
      T::reduce_sum(weights, total);
      for (auto [i, j] : T::Parallel(kMostParts, kWidth)) terms(i, j) *= weights(i);
      T::reduce_sum(terms, merged, {.dim = 0});
      for (auto j : T::Parallel(kWidth)) {
        result(head, query, by * kWidth + j) =
            T::if_then_else(total(0) == 0, 0, merged(j) / total(0));
        T::If(by == 0 && j == 0, [&] { logs(head, query) = peak(0) + T::log(total(0)); });
      }
    }
  });
}

}  // namespace smalti::programs
