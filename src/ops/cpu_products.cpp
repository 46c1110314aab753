#include "ops/cpu_products.h"

namespace smalti::ops {
namespace {

constexpr int kRunsAhead = 4;

/// The parameters that both programs start with.
struct Factors {
  Builder b;
  Expr m;
  Expr n = variable("n");
  Expr k = variable("k");
  Buffer left, right;

  Factors(const char* name, const MatmulKind& kind, bool has_one_row = false)
      : b(name),
        m(has_one_row ? 1 : variable("m")),
        left(strided_tensor(b, "A", kind.type, oriented(m, k, kind.transpose_a))),
        right(strided_tensor(b, "B", kind.type, oriented(k, n, kind.transpose_b))) {}
};

Expr multiply_add(const Expr& a, const Expr& b, const Expr& total) {
  const DataType sum = total.type();
  return sum == kFloat32 ? apply(Op::Fma, {cast(sum, a), cast(sum, b), total})
                         : total + cast(sum, a) * cast(sum, b);
}

/// b is (n, k): each of a few of its rows meets a row of a, lane by lane.
void add_dots(Factors& p, const Buffer& sums, const Expr& first, const Expr& columns,
              int64_t lanes) {
  const int64_t rows = 8;  // As many streams as prefetchers follow.
  const int64_t run = std::max<int64_t>(lanes, 64 / p.right->type.bytes());
  Builder& b = p.b;
  std::vector<Buffer> partials;
  partials.reserve(rows);
  for (int row = 0; row < rows; ++row)
    partials.push_back(b.fragment("partial", sums->type, {lanes}));
  b.loop(ceil_div(columns, rows), [&](const Expr& group) {
    b.loop(p.m, [&](const Expr& i) {
      for (const Buffer& partial : partials) b.fill(partial, 0);
      b.pipelined(ceil_div(p.k, run), kRunsAhead, [&](const Expr& step) {
        b.parallel({lanes}, [&](const Indices& lane) {
          for (int64_t part = 0; part < run; part += lanes) {
            const Expr k = step * run + part + lane[0];
            const Expr factor = b.let("factor", load(p.left, {i, k}));
            for (int row = 0; row < rows; ++row) {
              b.store(partials[row], lane,
                      multiply_add(factor, load(p.right, {first + group * rows + row, k}),
                                   load(partials[row], lane)));
            }
          }
        });
      });
      for (int row = 0; row < rows; ++row)
        b.reduce(Op::Add, partials[row], Slice(sums, {(group * rows + row) * p.m + i}, {1}));
    });
  });
}

/// b is (k, n): two vectors from each of a few of its rows stay in registers, and meet all of a.
void add_rows(Factors& p, const Buffer& sums, const Expr& first, const Expr& columns, int64_t lanes,
              const Expr& part, const Expr& parts) {
  const int64_t rows = lanes >= 16 || p.m.is_int(1) ? 8 : 6;
  Builder& b = p.b;
  const DataType sum = sums->type;
  const Buffer factors = b.fragment("a", sum, {kThinRows, rows});
  const int64_t run = 2 * lanes;
  b.parallel({ceil_div(columns, run) * run * p.m},
             [&](const Indices& at) { b.store(sums, at, 0); });
  const Expr groups = ceil_div(p.k, rows);
  const Expr share = ceil_div(groups, parts);
  b.loop(minimum(share, groups - part * share), [&](const Expr& turn) {
    const Expr group = maximum(part * share, 0) + turn;
    b.parallel({p.m, rows}, [&](const Indices& at) {
      b.store(factors, at, load(p.left, {at[0], group * rows + at[1]}));
    });
    b.pipelined(ceil_div(columns, run), kRunsAhead, [&](const Expr& step) {
      b.parallel({lanes}, [&](const Indices& lane) {
        Indices values;
        for (int row = 0; row < rows; ++row) {
          for (const int64_t half : {int64_t{0}, lanes})
            values.push_back(b.let(
                "b", cast(sum, load(p.right,
                                    {group * rows + row, first + step * run + half + lane[0]}))));
        }
        const auto add_to_row = [&](const Expr& i) {
          const Expr place = (step * p.m + i) * run + lane[0];
          Indices totals{load(sums, {place}), load(sums, {place + lanes})};
          for (int row = 0; row < 2 * rows; ++row)
            totals[row % 2] = b.let(
                "total", multiply_add(load(factors, {i, row / 2}), values[row], totals[row % 2]));
          b.store(sums, {place}, totals[0]);
          b.store(sums, {place + lanes}, totals[1]);
        };
        p.m.is_int(1) ? add_to_row(0) : b.loop(p.m, add_to_row);
      });
    });
  });
}

}  // namespace

// A block's size is chosen for each call, and only the strips and panels that hold something are
// computed. So one kernel suits every size and number of threads.
Function packed_product(const MatmulKind& kind, const CpuTiles& tiles) {
  constexpr int64_t kSpareRows = 4;  // They keep the panels' starts out of one cache set.
  Factors p("matmul", kind);
  Builder& b = p.b;
  const Expr parts = variable("parts");
  const Buffer result = b.tensor("C", kind.result_type(), {parts, p.m, p.n});
  const Expr height = maximum(b.scalar("height", kInt32), 1);
  const Expr width = maximum(b.scalar("width", kInt32), 1);
  const Expr held = maximum(b.scalar("depths", kInt32), 1);
  // Covers what is `needed` of a length with one whole piece, or with fewer small ones.
  const auto cover = [&](const Expr& needed, int64_t whole, int64_t small,
                         const std::function<void(const Expr&, int64_t)>& piece) {
    b.when(
        needed > whole - small, [&] { piece(0, whole); },
        [&] { b.loop(ceil_div(needed, small), [&](const Expr& i) { piece(i * small, small); }); });
  };
  b.launch({ceil_div(p.n, width), ceil_div(p.m, height), parts}, 1, [&](const Indices& block) {
    const Buffer left =
        b.shared("a", kind.type, oriented(tiles.strip, tiles.depth, kind.transpose_a));
    const Buffer right = b.shared(
        "b", kind.type,
        oriented(tiles.packed * (tiles.depth + kSpareRows), tiles.panel, kind.transpose_b));
    const Buffer sums =
        b.fragment("c", sum_type(kind.type), {tiles.sums, tiles.strip, tiles.panel});
    const Expr row = block[1] * height;
    const Expr column = block[0] * width;
    const Expr own_rows = minimum(height, p.m - row);
    const Expr strips = ceil_div(own_rows, tiles.strip);
    const Expr panels = ceil_div(minimum(width, p.n - column), tiles.panel);
    const Expr share = ceil_div(p.k, parts * tiles.step) * tiles.step;
    const Expr first = block[2] * share;
    // An empty sum is still written.
    const Expr length = ceil_div(maximum(minimum(share, p.k - first), 1), tiles.step) * tiles.step;
    const Expr rounds = ceil_div(length, held * tiles.depth);
    const auto in_panel = [&](const Expr& panel, const Expr& k, const Expr& j) {
      return oriented(panel * held * tiles.depth + panel * kSpareRows + k, j, kind.transpose_b);
    };

    b.pipelined(rounds, 2, [&](const Expr& round) {
      const Expr start = round * held * tiles.depth;
      const Expr packed = minimum(held * tiles.depth, length - start) / tiles.step * tiles.step;
      const Expr depths = ceil_div(packed, tiles.depth);
      b.parallel(kind.transpose_b ? Indices{panels, tiles.panel, packed}
                                  : Indices{packed, panels, tiles.panel},
                 [&](const Indices& i) {
                   const Indices at = kind.transpose_b ? Indices{i[2], i[0], i[1]} : i;
                   b.store(right, in_panel(at[1], at[0], at[2]),
                           load(p.right,
                                oriented(first + start + at[0],
                                         column + at[1] * tiles.panel + at[2], kind.transpose_b)));
                 });
      b.pipelined(strips * depths, 2, [&](const Expr& trip) {
        const Expr strip = trip / depths;
        const Expr top = row + strip * tiles.strip;
        const Expr valid = minimum(tiles.strip, own_rows - strip * tiles.strip);
        const Expr rows = ceil_div(valid, tiles.sliver) * tiles.sliver;
        const Expr done = trip % depths * tiles.depth;
        const Expr depth = minimum(tiles.depth, packed - done) / tiles.step * tiles.step;
        const Expr place = select(rounds > 1, strip * panels, 0);
        b.copy(load(p.left, oriented(top, first + start + done, kind.transpose_a)),
               Slice(left, {0, 0}, oriented(rows, depth, kind.transpose_a)));
        b.loop(panels, [&](const Expr& panel) {
          cover(rows, tiles.strip, tiles.sliver, [&](const Expr& i, int64_t m) {
            cover(depth, tiles.depth, tiles.step, [&](const Expr& from, int64_t k) {
              b.gemm({left, oriented(i, from, kind.transpose_a), oriented(m, k, kind.transpose_a)},
                     {right, in_panel(panel, done + from, 0),
                      oriented(k, tiles.panel, kind.transpose_b)},
                     {sums, {place + panel, i, 0}, {1, m, tiles.panel}},
                     {kind.transpose_a, kind.transpose_b, eq(start + done + from, 0)});
            });
          });
        });
        b.when(start + done + tiles.depth >= length, [&] {
          b.parallel({valid, panels, tiles.panel}, [&](const Indices& i) {
            b.store(result, {block[2], top + i[0], column + i[1] * tiles.panel + i[2]},
                    load(sums, {place + i[1], i[0], i[2]}));
          });
        });
      });
    });
  });
  return b.finish();
}

// With so few rows, each element of b is used too seldom to be worth packing: it is read in place,
// in the order in which it lies.
Function thin_product(const MatmulKind& kind, int64_t lanes, bool has_one_row) {
  Factors p("thin_matmul", kind, has_one_row);
  Builder& b = p.b;
  const Expr parts = variable("parts");
  const Buffer result = b.tensor("C", kind.result_type(), {parts, p.m, p.n},
                                 {variable("C_stride0", kInt64), variable("C_stride1", kInt64),
                                  variable("C_stride2", kInt64)});
  const Expr width = maximum(b.scalar("width", kInt32), 1);
  b.launch({ceil_div(p.n, width), parts}, 1, [&](const Indices& block) {
    const Buffer sums = b.fragment("c", sum_type(kind.type), {kThinSums});
    const Expr first = block[0] * width;
    const Expr columns = minimum(width, p.n - first);
    kind.transpose_b ? add_dots(p, sums, first, columns, lanes)
                     : add_rows(p, sums, first, columns, lanes, block[1], parts);
    // The sums of a run of columns lie together, row after row.
    const int64_t run = kind.transpose_b ? 1 : 2 * lanes;
    b.parallel({p.m, columns}, [&](const Indices& at) {
      b.store(result, {block[1], at[0], first + at[1]},
              load(sums, {(at[1] / run * p.m + at[0]) * run + at[1] % run}));
    });
  });
  return b.finish();
}

}  // namespace smalti::ops
