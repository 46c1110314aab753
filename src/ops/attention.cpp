#include <cmath>
#include <numbers>

#include "ops/programs.h"

namespace smalti::ops {

Function attention(const AttentionKind& kind, const AttentionTiles& tiles) {
  Builder b("attention");
  const DataType type = kind.type;
  const Expr batch = variable("batch");
  const Expr heads = variable("heads");
  const Expr key_heads = variable("key_heads");
  const Expr queries = variable("queries");
  const Expr keys = variable("keys");
  const Buffer all_q = strided_tensor(b, "Q", type, {batch, heads, queries, kind.key_size});
  const Buffer all_k = strided_tensor(b, "K", type, {batch, key_heads, keys, kind.key_size});
  const Buffer all_v = strided_tensor(b, "V", type, {batch, key_heads, keys, kind.value_size});
  const Buffer result = b.tensor("Out", type, {batch, heads, queries, kind.value_size});

  const DataType sum = sum_type(type);
  const Expr scale =
      float_constant(sum, std::numbers::log2e / std::sqrt(static_cast<double>(kind.key_size)));
  const Expr nothing = constant(lowest_value(sum));
  const auto exp2 = [](const Expr& x) { return apply(Op::Exp2, {x}); };
  const Expr row_blocks = ceil_div(queries, tiles.queries);
  const int64_t value_blocks = ceil_div(kind.value_size, tiles.width);

  // One axis, since a GPU limits the others to 65535.
  b.launch({row_blocks * value_blocks * heads * batch}, tiles.threads, [&](const Indices& block) {
    const Buffer q = b.shared("q", type, {tiles.queries, tiles.depth});
    const Buffer k = b.shared("k", type, {tiles.keys, tiles.depth});
    const Buffer v = b.shared("v", type, {tiles.keys, tiles.width});
    const Buffer scores = b.fragment("scores", sum, {tiles.queries, tiles.keys});
    const Buffer weights =
        type == sum ? scores : b.fragment("weights", type, {tiles.queries, tiles.keys});
    const Buffer out = b.fragment("out", sum, {tiles.queries, tiles.width});
    const Buffer peak = b.fragment("peak", sum, {tiles.queries});
    const Buffer shift = b.fragment("shift", sum, {tiles.queries});
    const Buffer rescale = b.fragment("rescale", sum, {tiles.queries});
    const Buffer total = b.fragment("total", sum, {tiles.queries});
    const auto each_row = [&](const std::function<void(const Indices&)>& body) {
      b.parallel({tiles.queries}, body);
    };
    const auto update = [&](const Buffer& tile,
                            const std::function<Expr(const Expr&, const Indices&)>& value) {
      b.parallel(tile->shape, [&](const Indices& i) { b.store(tile, i, value(load(tile, i), i)); });
    };

    const Expr row = (row_blocks - 1 - block[0] % row_blocks) * tiles.queries;  // Longest first.
    const Expr rest = block[0] / row_blocks;
    const Expr column = rest % value_blocks * tiles.width;
    const Expr head = rest / value_blocks % heads;
    const Expr item = rest / value_blocks / heads;
    const Expr key_head = head / (heads / key_heads);
    const Expr lead = keys - queries;  // Query i sees the keys up to i + lead.
    const Expr seen = kind.causal ? maximum(minimum(row + tiles.queries + lead, keys), 0) : keys;
    const bool holds_head = kind.key_size <= tiles.depth;

    if (holds_head) b.copy(load(all_q, {item, head, row, 0}), q);
    b.fill(out, 0);
    b.fill(total, 0);
    b.fill(peak, nothing);
    b.pipelined(ceil_div(seen, tiles.keys), holds_head ? tiles.stages : 0, [&](const Expr& step) {
      const Expr first = step * tiles.keys;
      const auto score = [&](const Expr& part) {
        if (!holds_head) b.copy(load(all_q, {item, head, row, part * tiles.depth}), q);
        b.copy(load(all_k, {item, key_head, first, part * tiles.depth}), k);
        b.gemm(q, k, scores,
               {.transpose_b = true, .clear = eq(part, 0), .policy = WarpPolicy::FullRow});
      };
      if (holds_head) {
        score(0);
      } else {
        b.loop(ceil_div(kind.key_size, tiles.depth), score);
      }
      update(scores, [&](const Expr& value, const Indices& i) {
        return select(kind.causal ? first + i[1] <= row + i[0] + lead : first + i[1] < keys, value,
                      nothing);
      });

      b.copy(peak, rescale);
      b.reduce(Op::Max, scores, peak, {.clear = false});
      each_row([&](const Indices& i) {
        // A row that has seen no key yet has no peak to subtract.
        const Expr subtracted =
            b.let("subtracted", select(eq(load(peak, i), nothing), 0, load(peak, i) * scale));
        b.store(shift, i, subtracted);
        b.store(rescale, i, exp2(load(rescale, i) * scale - subtracted));
        b.store(total, i, load(total, i) * load(rescale, i));
      });
      update(scores, [&](const Expr& value, const Indices& i) {
        return exp2(value * scale - load(shift, {i[0]}));
      });
      b.reduce(Op::Add, scores, total, {.clear = false});
      if (weights != scores) b.copy(scores, weights);
      update(out,
             [&](const Expr& value, const Indices& i) { return value * load(rescale, {i[0]}); });
      b.copy(load(all_v, {item, key_head, first, column}), v);
      b.gemm(weights, v, out, {.policy = WarpPolicy::FullRow});
    });
    each_row([&](const Indices& i) {
      b.store(total, i, select(eq(load(total, i), 0), 0, 1 / load(total, i)));
    });
    update(out, [&](const Expr& value, const Indices& i) { return value * load(total, {i[0]}); });
    b.copy(out, load(result, {item, head, row, column}));
  });
  return b.finish();
}

}  // namespace smalti::ops
