// The matrix product on a CPU: its programs, their tiles, and the choice among them.
#include <algorithm>

#include "ops/calls.h"
#include "ops/programs.h"
#include "runtime/thread_pool.h"

namespace smalti::ops {
namespace {

/// A product with no more rows or columns than this is not worth packing for.
constexpr int64_t kThinRows = 4;
constexpr int64_t kThinColumns = 4096;  ///< The most in one of its blocks.

/// A block is covered with products of strip × panel × k. At the tensor's ends they have `sliver`
/// rows, or `step` of k.
struct CpuTiles {
  int64_t m = 0;  ///< m and n are the most that a call may choose for a block.
  int64_t n = 0;
  int64_t k = 0;
  int64_t strip = 0;
  int64_t panel = 0;
  int64_t sliver = 0;
  int64_t step = 0;
};

CpuTiles tiles_for_machine(const Machine& machine, DataType type) {
  const bool amx =
      (type == kBFloat16 && machine.has("amx_bf16")) || (type == kInt8 && machine.has("amx_int8"));
  const int64_t strip = amx ? 32 : 12;
  return {round_up(1024, strip),
          std::clamp<int64_t>(machine.memory("l2").bytes >> 19, 1, 4) * 256,
          1024 / (amx ? type : sum_type(type)).bytes(),
          strip,
          machine.has("avx512") ? 32 : 16,
          amx ? 16 : 4,
          amx ? 64 : 32};
}

std::pair<int64_t, int64_t> matmul_block(const CpuTiles& tiles, int64_t m, int64_t n, int threads) {
  constexpr double kPackingCost = 16;           // Of an element, in multiply-adds.
  constexpr int64_t kSmallestShared = 64 * 64;  // Less is done before a second thread wakes.
  std::pair<int64_t, int64_t> best{tiles.m, tiles.n};
  double least = 0;
  const int64_t fewest_waves = ceil_div(ceil_div(m, tiles.m) * ceil_div(n, tiles.n), threads);
  for (int64_t down = 0; down < threads; ++down) {
    const int64_t rows = round_up(ceil_div(m, ceil_div(m, tiles.m) + down), tiles.strip);
    for (int64_t across = 0; across < threads; ++across) {
      const int64_t columns = round_up(ceil_div(n, ceil_div(n, tiles.n) + across), tiles.panel);
      const int64_t waves = ceil_div(ceil_div(m, rows) * ceil_div(n, columns), threads);
      if (waves > fewest_waves + 1) break;
      const double cost =
          static_cast<double>(waves) * (static_cast<double>(rows * columns) +
                                        kPackingCost * static_cast<double>(rows + columns));
      if (least == 0 || cost < least) {
        least = cost;
        best = {rows, columns};
      }
      if (columns == tiles.panel) break;
    }
    if (rows == tiles.strip || m * n <= kSmallestShared) break;
  }
  return best;
}

int64_t thin_matmul_block(int64_t n, int64_t k, int threads) {
  constexpr int64_t kSmallestShare = 1 << 16;  // In elements of b.
  const int64_t blocks = std::clamp<int64_t>(n * k / kSmallestShare, 1, threads);
  return round_up(ceil_div(n, round_up(ceil_div(n, kThinColumns), blocks)), 16);
}

Indices oriented(const Expr& row, const Expr& column, bool transposed) {
  return transposed ? Indices{column, row} : Indices{row, column};
}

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

// A block's size is chosen for each call, and only the strips and panels that hold something are
// computed. So one kernel suits every size and number of threads.
Function packed_product(const MatmulKind& kind, const CpuTiles& tiles) {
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
Function thin_product(const MatmulKind& kind) {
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

}  // namespace

TensorView Operators::cpu_matmul(const Context& context, const TensorView& a, const TensorView& b,
                                 DataType result_type) {
  if (b.shape[1] <= kThinRows) return thin_matmul(context, a, b, true, result_type);
  if (with_rank(shape_of(a), 2)[0] <= kThinRows)
    return thin_matmul(context, a, b, false, result_type);

  const MatmulKind kind{a.type, is_transposed(a), is_transposed(b), result_type};
  const TensorView left = usable(context, kind.transpose_a ? transposed(a) : a, 2);
  const TensorView right = usable(context, kind.transpose_b ? transposed(b) : b, 2);
  const TensorView result = context.allocate(product_shape(a, b), kind.result_type());
  if (result.is_empty()) return result;
  const TensorView c = reshaped(result, with_rank(shape_of(result), 2));
  const CpuTiles tiles = tiles_for_machine(machine_, a.type);
  const Key key{"matmul",
                {code_of(a.type), code_of(result_type), code_of(kind.transpose_a),
                 code_of(kind.transpose_b)}};
  const auto [rows, columns] = matmul_block(tiles, c.shape[0], c.shape[1], thread_count());
  launch(context, kernel(key, [&] { return packed_product(kind, tiles); }), {left, right, c},
         {Scalar::from_int(kInt32, rows), Scalar::from_int(kInt32, columns)});
  return result;
}

TensorView Operators::thin_matmul(const Context& context, const TensorView& a, const TensorView& b,
                                  bool swapped, DataType result_type) {
  const TensorView& large = swapped ? a : b;
  const TensorView thin = usable(context, swapped ? transposed(b) : a, 2);
  const TensorView stored = usable(context, is_transposed(large) ? transposed(large) : large, 2);
  const MatmulKind kind{
      .type = a.type, .transpose_b = is_transposed(large) != swapped, .result = result_type};
  const TensorView result = context.allocate(product_shape(a, b), kind.result_type());
  if (result.is_empty()) return result;
  TensorView c = reshaped(result, with_rank(shape_of(result), 2));
  if (swapped) c = transposed(c);
  const Key key{"thin_matmul", {code_of(a.type), code_of(result_type), code_of(kind.transpose_b)}};
  launch(context, kernel(key, [&] { return thin_product(kind); }), {thin, stored, c},
         {Scalar::from_int(kInt32, thin_matmul_block(c.shape[1], b.shape[0], thread_count()))});
  return result;
}

}  // namespace smalti::ops
