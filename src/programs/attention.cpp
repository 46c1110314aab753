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

PrimFunc merge_attention(DataType type, int64_t most_parts, bool starts_early) {
  constexpr int64_t kWidth = 128;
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
    for (auto [bx, by, bz] : T::Kernel(queries, heads, ceil_div(size, kWidth))) {
      const Value query = bx;
      const Value head = by;
      if (starts_early) T::annotate_plan({.early_launch = true});
      T::annotate_safe_value(partial_logs, nothing);
      std::vector<Buffer> terms;
      for (int64_t part = 0; part < most_parts; ++part) {
        terms.push_back(T::alloc_fragment("terms", {kWidth}, sum));
        for (auto j : T::Parallel(kWidth))
          terms[part](j) = partial(head, part, query, bz * kWidth + j);
      }
      // Each thread works the weights out for itself, which is sooner done than sharing them.
      std::vector<Value> weights;
      Value peak = nothing;
      for (int64_t part = 0; part < most_parts; ++part) {
        weights.push_back(T::let("log", partial_logs(head, part, query)));
        peak.rebind(T::let("peak", T::max(peak, weights.back())));
      }
      Value total = T::cast(0, sum);
      for (Value& weight : weights) {
        weight.rebind(
            T::let("weight", T::if_then_else(weight == nothing, 0, T::exp(weight - peak))));
        total.rebind(T::let("total", total + weight));
      }
      for (auto j : T::Parallel(kWidth)) {
        const Value column = bz * kWidth + j;
        Value merged = T::cast(0, sum);
        for (int64_t part = 0; part < most_parts; ++part)
          merged.rebind(T::let("merged", merged + terms[part](j) * weights[part]));
        result(head, query, column) = T::if_then_else(total == 0, 0, merged / total);
        T::If(column == 0, [&] { logs(head, query) = peak + T::log(total); });
      }
    }
  });
}

}  // namespace smalti::programs
