#include "ops/programs.h"

namespace smalti::ops {
namespace {

Indices oriented(const Expr& row, const Expr& column, bool transposed) {
  return transposed ? Indices{column, row} : Indices{row, column};
}

/// The parameters that both programs share.
struct Matmul {
  Builder builder{"matmul"};
  Expr m = variable("m");
  Expr n = variable("n");
  Expr k = variable("k");
  Buffer a, b, c;

  explicit Matmul(const MatmulKind& kind)
      : a(strided_tensor(builder, "A", kind.type, oriented(m, k, kind.transpose_a))),
        b(strided_tensor(builder, "B", kind.type, oriented(k, n, kind.transpose_b))),
        c(builder.tensor("C", kind.result_type(), {m, n})) {}
};

}  // namespace

Function gpu_matmul(const MatmulKind& kind, const MatmulTiles& tiles) {
  Matmul p(kind);
  Builder& b = p.builder;
  b.launch(
      {ceil_div(p.n, tiles.n), ceil_div(p.m, tiles.m)}, tiles.threads, [&](const Indices& block) {
        const Buffer left = b.shared("a", kind.type, oriented(tiles.m, tiles.k, kind.transpose_a));
        const Buffer right = b.shared("b", kind.type, oriented(tiles.k, tiles.n, kind.transpose_b));
        const Buffer sums = b.fragment("c", sum_type(kind.type), {tiles.m, tiles.n});
        const Expr row = block[1] * tiles.m;
        const Expr column = block[0] * tiles.n;
        b.kernel().order.panel = 8;
        b.fill(sums, 0);
        b.pipelined(ceil_div(p.k, tiles.k), tiles.stages, [&](const Expr& step) {
          b.copy(load(p.a, oriented(row, step * tiles.k, kind.transpose_a)), left);
          b.copy(load(p.b, oriented(step * tiles.k, column, kind.transpose_b)), right);
          b.gemm(left, right, sums, {kind.transpose_a, kind.transpose_b});
        });
        b.copy(sums, load(p.c, {row, column}));
      });
  return b.finish();
}

// A block's size is chosen for each call, and only the strips and panels that hold something are
// computed. So one kernel suits every size and number of threads.
Function cpu_matmul(const MatmulKind& kind, const MatmulTiles& tiles) {
  Matmul p(kind);
  Builder& b = p.builder;
  const Expr height = b.scalar("height", kInt32);
  const Expr width = b.scalar("width", kInt32);
  const auto in_panel = [&](const Expr& panel, const Expr& row, const Expr& column) {
    return kind.transpose_b ? Indices{panel, column, row} : Indices{panel, row, column};
  };
  // Covers what is `needed` of a length with one whole piece, or with fewer small ones.
  const auto cover = [&](const Expr& needed, int64_t whole, int64_t small,
                         const std::function<void(const Expr&, int64_t)>& piece) {
    b.when(
        needed > whole - small, [&] { piece(0, whole); },
        [&] { b.loop(ceil_div(needed, small), [&](const Expr& i) { piece(i * small, small); }); });
  };
  b.launch({ceil_div(p.n, width), ceil_div(p.m, height)}, 1, [&](const Indices& block) {
    const int64_t most_panels = tiles.n / tiles.panel;
    const Buffer left = b.shared("a", kind.type, oriented(tiles.strip, tiles.k, kind.transpose_a));
    const Buffer right = b.shared("b", kind.type, in_panel(most_panels, tiles.k, tiles.panel));
    const Buffer sums = b.fragment("c", sum_type(kind.type),
                                   {tiles.m / tiles.strip, most_panels, tiles.strip, tiles.panel});
    const Expr row = block[1] * height;
    const Expr column = block[0] * width;
    const Expr strips = ceil_div(minimum(height, p.m - row), tiles.strip);
    const Expr panels = ceil_div(minimum(width, p.n - column), tiles.panel);
    const Expr rounds = maximum(ceil_div(p.k, tiles.k), 1);  // An empty sum is still written.

    b.pipelined(rounds, 2, [&](const Expr& round) {
      const Expr start = round * tiles.k;
      const Expr depth =
          ceil_div(minimum(tiles.k, maximum(p.k - start, 1)), tiles.step) * tiles.step;
      b.parallel(kind.transpose_b ? Indices{panels, tiles.panel, depth}
                                  : Indices{depth, panels, tiles.panel},
                 [&](const Indices& i) {
                   const Indices at = kind.transpose_b ? Indices{i[2], i[0], i[1]} : i;
                   b.store(right, in_panel(at[1], at[0], at[2]),
                           load(p.b, oriented(start + at[0], column + at[1] * tiles.panel + at[2],
                                              kind.transpose_b)));
                 });
      b.pipelined(strips, 2, [&](const Expr& strip) {
        const Expr top = row + strip * tiles.strip;
        // Sums that are written out at once need no place of their own.
        const Expr place = select(rounds > 1, strip, 0);
        b.copy(load(p.a, oriented(top, start, kind.transpose_a)),
               Slice(left, {0, 0}, oriented(tiles.strip, depth, kind.transpose_a)));
        b.loop(panels, [&](const Expr& panel) {
          const Slice out(sums, {place, panel, 0, 0}, {1, 1, tiles.strip, tiles.panel});
          const auto multiply = [&](const Expr& first, int64_t rows, const Expr& from,
                                    int64_t length) {
            b.gemm({left, oriented(first, from, kind.transpose_a),
                    oriented(rows, length, kind.transpose_a)},
                   {right, in_panel(panel, from, 0), in_panel(1, length, tiles.panel)},
                   {sums, {place, panel, first, 0}, {1, 1, rows, tiles.panel}},
                   {kind.transpose_a, kind.transpose_b, eq(start + from, 0)});
          };
          cover(p.m - top, tiles.strip, tiles.sliver, [&](const Expr& first, int64_t rows) {
            cover(depth, tiles.k, tiles.step,
                  [&](const Expr& from, int64_t length) { multiply(first, rows, from, length); });
          });
          b.when(eq(round, rounds - 1), [&] {
            b.copy(out,
                   Slice(p.c, {top, column + panel * tiles.panel}, {tiles.strip, tiles.panel}));
          });
        });
      });
    });
  });
  return b.finish();
}

// With so few rows, each element of b is used too seldom to be worth packing: it is read in place,
// in the order in which it lies.
Function cpu_thin_matmul(const MatmulKind& kind) {
  constexpr int kRowsAtOnce = 8;  // Of b as it is stored: as many streams as prefetchers follow.
  constexpr int kRun = 32;
  Builder b("thin_matmul");
  const Expr m = variable("m");
  const Expr n = variable("n");
  const Expr k = variable("k");
  const auto any_strides = [](const std::string& name) {
    return Indices{variable(name + "_stride0", kInt64), variable(name + "_stride1", kInt64)};
  };
  const Buffer left = strided_tensor(b, "A", kind.type, {m, k});
  const Buffer right = strided_tensor(b, "B", kind.type, oriented(k, n, kind.transpose_b));
  const Buffer result = b.tensor("C", kind.result_type(), {m, n}, any_strides("C"));
  const Expr width = b.scalar("width", kInt32);
  const DataType sum = sum_type(kind.type);
  const auto add_product = [&](const Expr& total, const Expr& i, const Expr& j, const Expr& step) {
    return total + cast(sum, load(left, {i, step})) *
                       cast(sum, load(right, oriented(step, j, kind.transpose_b)));
  };
  b.launch({ceil_div(n, width)}, 1, [&](const Indices& block) {
    const Buffer sums = b.fragment("c", sum, {kThinRows, kThinColumns});
    const Expr first = block[0] * width;
    const Expr columns = minimum(width, n - first);
    if (kind.transpose_b) {
      const Buffer partial = b.fragment("partial", sum, {kRowsAtOnce, kRun});
      b.loop(ceil_div(columns, kRowsAtOnce), [&](const Expr& group) {
        b.loop(m, [&](const Expr& i) {
          b.fill(partial, 0);
          b.loop(ceil_div(k, kRun), [&](const Expr& run) {
            b.parallel(partial->shape, [&](const Indices& at) {
              b.store(partial, at,
                      add_product(load(partial, at), i, first + group * kRowsAtOnce + at[0],
                                  run * kRun + at[1]));
            });
          });
          b.reduce(Op::Add, partial, Slice(sums, {i, group * kRowsAtOnce}, {1, kRowsAtOnce}));
        });
      });
    } else {
      b.parallel({m, columns}, [&](const Indices& at) { b.store(sums, at, 0); });
      b.loop(ceil_div(k, kRowsAtOnce), [&](const Expr& group) {
        b.parallel({m, columns}, [&](const Indices& at) {
          Expr total = load(sums, at);
          for (int step = 0; step < kRowsAtOnce; ++step)
            total = add_product(total, at[0], first + at[1], group * kRowsAtOnce + step);
          b.store(sums, at, total);
        });
      });
    }
    b.parallel({m, columns}, [&](const Indices& at) {
      b.store(result, {at[0], first + at[1]}, load(sums, at));
    });
  });
  return b.finish();
}

}  // namespace smalti::ops
