// The gradients of attention. A block keeps a tile of keys and values with their gradients, goes
// through the queries that see them, and adds its share of those queries' gradients to a tensor.
// It works on the transposed scores, so that both products over the queries read them in place.
#include <cmath>
#include <numbers>

#include "ops/programs.h"

namespace smalti::ops {
namespace {

struct Sizes {
  Expr batch = variable("batch");
  Expr heads = variable("heads");
  Expr queries = variable("queries");
  Expr padded_queries = variable("row_groups") * kGradientRowMultiple;
};

/// A head's size in a tile.
int64_t padded(int64_t size, bool on_gpu) { return round_up(size, on_gpu && size > 32 ? 64 : 32); }

}  // namespace

Function prepare_attention_gradients(const AttentionKind& kind, bool on_gpu) {
  constexpr int64_t kRows = 32;
  const DataType sum = sum_type(kind.type);
  Builder b("prepare_attention_gradients");
  const Sizes s;
  const Indices shape{s.batch, s.heads, s.queries, kind.value_size};
  const Buffer out = aligned_tensor(b, "Out", kind.type, shape);
  const Buffer slopes = aligned_tensor(b, "dOut", kind.type, shape);
  const Buffer logs = strided_tensor(b, "Logs", sum, {s.batch, s.heads, s.queries});
  const Buffer statistics = b.tensor("Statistics", sum, {s.batch, s.heads, 2, s.padded_queries});
  const Buffer dq = b.tensor("dQ", sum, {s.batch, s.heads, s.queries, kind.key_size});
  const Expr down = s.padded_queries / kRows;
  const Expr nothing = constant(lowest_value(sum));
  b.launch({s.batch * s.heads * down}, on_gpu ? 256 : 1, [&](const Indices& block) {
    const Expr item = block[0] / down / s.heads;
    const Expr head = block[0] / down % s.heads;
    const Expr row = block[0] % down * kRows;
    const Buffer terms = b.fragment("terms", sum, {kRows, padded(kind.value_size, on_gpu)});
    const Buffer means = b.fragment("means", sum, {kRows});
    b.safe_value(logs, nothing);
    b.parallel(terms->shape, [&](const Indices& i) {
      const Indices at{item, head, row + i[0], i[1]};
      b.store(terms, i, cast(sum, load(out, at)) * cast(sum, load(slopes, at)));
    });
    b.reduce(Op::Add, terms, means);
    b.parallel({kRows}, [&](const Indices& i) {
      // A query that sees no key, or that only pads, gets weights of zero.
      const Expr log = b.let("log", load(logs, {item, head, row + i[0]}));
      b.store(statistics, {item, head, 0, row + i[0]},
              select(eq(log, nothing), -nothing, log * float_constant(sum, std::numbers::log2e)));
      b.store(statistics, {item, head, 1, row + i[0]}, load(means, i));
    });
    b.parallel({kRows, kind.key_size}, [&](const Indices& i) {
      b.store(dq, {item, head, row + i[0], i[1]}, 0);
    });
  });
  return b.finish();
}

Function attention_gradients(const AttentionKind& kind, const carver::Config& tiles) {
  const DataType type = kind.type;
  const DataType sum = sum_type(type);
  const int64_t depth = padded(kind.key_size, tiles.threads > 1);
  const int64_t width = padded(kind.value_size, tiles.threads > 1);
  Builder b("attention_gradients");
  const Sizes s;
  const Expr key_heads = variable("key_heads");
  const Expr keys = variable("keys");
  const Indices query_shape{s.batch, s.heads, s.queries, kind.key_size};
  const Indices key_shape{s.batch, key_heads, keys, kind.key_size};
  const Indices value_shape{s.batch, key_heads, keys, kind.value_size};
  const Buffer all_q = aligned_tensor(b, "Q", type, query_shape);
  const Buffer all_k = aligned_tensor(b, "K", type, key_shape);
  const Buffer all_v = aligned_tensor(b, "V", type, value_shape);
  const Buffer all_slopes =
      aligned_tensor(b, "dOut", type, {s.batch, s.heads, s.queries, kind.value_size});
  const Buffer all_statistics =
      b.tensor("Statistics", sum, {s.batch, s.heads, 2, s.padded_queries});
  const Buffer all_dq = b.tensor("dQ", sum, query_shape);
  const Buffer all_dk = b.tensor("dK", type, key_shape);
  const Buffer all_dv = b.tensor("dV", type, value_shape);
  const double root = 1 / std::sqrt(static_cast<double>(kind.key_size));
  // With them, the product for the values starts early, and runs beside the work on the scores.
  const bool has_spare_registers =
      tiles.m * (depth + width + tiles.n * 5 / 2) <= 208 * tiles.threads;
  const Expr key_blocks = ceil_div(keys, tiles.m);

  b.launch({key_blocks, key_heads * s.batch}, tiles.threads, [&](const Indices& block) {
    const Buffer k = b.shared("k", type, {tiles.m, depth});
    const Buffer v = b.shared("v", type, {tiles.m, width});
    const Buffer q = b.shared("q", type, {tiles.n, depth});
    const Buffer slopes = b.shared("slopes", type, {tiles.n, width});
    const Buffer statistics = b.shared("statistics", sum, {2, tiles.n});
    const Buffer passed = b.shared("passed", type, {tiles.m, tiles.n});
    const Buffer scores = b.fragment("scores", sum, {tiles.m, tiles.n});
    const Buffer d_scores = b.fragment("d_scores", sum, {tiles.m, tiles.n});
    const Buffer dq = b.fragment("dq", sum, {tiles.n, depth});
    const Buffer dk = b.fragment("dk", sum, {tiles.m, depth});
    const Buffer dv = b.fragment("dv", sum, {tiles.m, width});
    const auto update = [&](const Buffer& tile,
                            const std::function<Expr(const Expr&, const Indices&)>& value) {
      b.parallel(tile->shape, [&](const Indices& i) { b.store(tile, i, value(load(tile, i), i)); });
    };
    const auto narrowed = [&](const Buffer& tile) {
      if (type == sum) return tile;
      Buffer narrow = b.fragment("narrow_" + tile->name, type, tile->shape);
      b.copy(tile, narrow);
      return narrow;
    };

    const Expr first = block[0] * tiles.m;
    const Expr key_head = block[1] % key_heads;
    const Expr item = block[1] / key_heads;
    const Expr group = s.heads / key_heads;
    const Expr lead = keys - s.queries;  // Query i sees the keys up to i + lead.
    const Expr skipped = kind.causal ? maximum(first - lead, 0) / tiles.n : 0;
    const Expr steps = maximum(ceil_div(s.queries, tiles.n) - skipped, 0);
    const GemmOptions by_rows{.policy = WarpPolicy::FullRow};
    const GemmOptions against_rows{
        .transpose_b = true, .clear = bool_constant(true), .policy = WarpPolicy::FullRow};

    b.copy(load(all_k, {item, key_head, first, 0}), k);
    b.copy(load(all_v, {item, key_head, first, 0}), v);
    b.fill(dk, 0);
    b.fill(dv, 0);
    b.loop(group, [&](const Expr& member) {
      const Expr head = key_head * group + member;
      b.pipelined(steps, tiles.stages, [&](const Expr& step) {
        const Expr row = (skipped + step) * tiles.n;
        b.copy(load(all_q, {item, head, row, 0}), q);
        b.copy(load(all_statistics, {item, head, 0, row}), statistics);
        b.copy(load(all_slopes, {item, head, row, 0}), slopes);
        b.gemm(k, q, scores, against_rows);
        b.gemm(v, slopes, d_scores, against_rows);
        update(scores, [&](const Expr& score, const Indices& i) {
          return select(kind.causal ? first + i[0] <= row + i[1] + lead : first + i[0] < keys,
                        score, constant(lowest_value(sum)));
        });
        update(scores, [&](const Expr& score, const Indices& i) {
          return apply(Op::Exp2, {score * float_constant(sum, root * std::numbers::log2e) -
                                  load(statistics, {0, i[1]})});
        });
        if (has_spare_registers) b.gemm(narrowed(scores), slopes, dv, by_rows);
        update(d_scores, [&](const Expr& slope, const Indices& i) {
          return load(scores, i) * (slope - load(statistics, {1, i[1]}));
        });
        const Buffer d_weights = narrowed(d_scores);
        b.copy(d_weights, passed);
        if (!has_spare_registers) b.gemm(narrowed(scores), slopes, dv, by_rows);
        b.gemm(passed, k, dq, {.transpose_a = true, .clear = bool_constant(true)});
        b.gemm(d_weights, q, dk, by_rows);
        b.parallel(dq->shape, [&](const Indices& i) {
          b.atomic(AtomicOp::Add, load(all_dq, {item, head, row + i[0], i[1]}),
                   load(dq, i) * float_constant(sum, root));
        });
      });
    });
    update(dk,
           [&](const Expr& slope, const Indices&) { return slope * float_constant(sum, root); });
    b.copy(dv, load(all_dv, {item, key_head, first, 0}));
    b.copy(dk, load(all_dk, {item, key_head, first, 0}));
  });
  return b.finish();
}

Function narrow_sums(DataType type, bool on_gpu) {
  const int64_t run = on_gpu ? 2048 : 16384;
  Builder b("narrow_sums");
  const Expr count = variable("count", kInt64);
  const Buffer sums = b.tensor("Sums", sum_type(type), {count});
  const Buffer result = b.tensor("Result", type, {count});
  b.launch({ceil_div(count, run)}, on_gpu ? 256 : 1, [&](const Indices& block) {
    b.parallel({run}, [&](const Indices& i) {
      const Expr at = cast(kInt64, block[0]) * run + i[0];
      b.store(result, {at}, load(sums, {at}));
    });
  });
  return b.finish();
}

}  // namespace smalti::ops
