// Softmax and the norms: each reduces a row, then scales it.
#include "ops/programs.h"

namespace smalti::ops {
namespace {

using Point = std::function<void(const Indices& in_tile, const Indices& in_tensor)>;

Expr exponential(const Expr& x) { return apply(Op::Exp, {x}); }

/// A program over the rows of x.
struct Rows {
  Builder b;
  RowTiles tiles;
  DataType sum;
  Expr count = variable("rows");
  Expr length = variable("length");
  Buffer x;
  Expr row;  ///< The first of the tile.
  bool goes_back = false;

  Rows(const char* name, DataType type, const RowTiles& chosen)
      : b(name),
        tiles(chosen),
        sum(sum_type(type)),
        x(strided_tensor(b, "X", type, {count, length})) {}

  Buffer tile(const char* name) { return b.fragment(name, sum, {tiles.rows, tiles.columns}); }
  Buffer per_row(const char* name) { return b.fragment(name, sum, {tiles.rows}); }
  Expr value(const Indices& at) const { return cast(sum, load(x, at)); }

  /// A block has one tile of rows.
  void launch_tiles(const Builder::Body& body) {
    b.launch({ceil_div(count, tiles.rows)}, tiles.threads, [&](const Indices& block) {
      row = block[0] * tiles.rows;
      body();
    });
  }

  /// A block has enough rows to be worth handing to a thread.
  void launch_rows(const Builder::Body& body) {
    constexpr int kBlockElements = 8192;
    const Expr share = ceil_div(kBlockElements, maximum(length, 1));
    b.launch({ceil_div(count, share)}, 1, [&](const Indices& block) {
      b.loop(minimum(share, count - block[0] * share), [&](const Expr& step) {
        row = block[0] * share + step;
        body();
      });
    });
  }

  /// Moves a tile along the rows. On a GPU, each sweep starts where the last one ended, which L2
  /// is likeliest to hold still.
  void sweep(const Point& body) {
    const auto visit = [&](const Expr& step) {
      b.parallel({tiles.rows, tiles.columns}, [&](const Indices& i) {
        body(i, {row + i[0], step * tiles.columns + i[1]});
      });
    };
    if (tiles.holds_row) return visit(0);
    const Expr steps = ceil_div(length, tiles.columns);
    b.loop(steps, [&](const Expr& step) { visit(goes_back ? steps - 1 - step : step); });
    goes_back = !goes_back && tiles.threads > 1;
  }

  /// For each row, merges `term` of every element.
  Buffer fold(const char* name, Op op,
              const std::function<Expr(const Indices&, const Indices&)>& term) {
    const Buffer partial = tile("partial");
    const Buffer result = per_row(name);
    if (!tiles.holds_row) b.fill(partial, Combiner{op}.identity(sum));
    sweep([&](const Indices& i, const Indices& at) {
      const Expr next = term(i, at);
      b.store(partial, i, tiles.holds_row ? next : apply(op, {next, load(partial, i)}));
    });
    b.reduce(op, partial, result);
    return result;
  }

  void invert(const Buffer& totals) {
    b.parallel({tiles.rows}, [&](const Indices& i) { b.store(totals, i, 1 / load(totals, i)); });
  }
};

/// For rows that no tile holds, in one sweep: each one's peak, and its sum of exponentials.
std::pair<Buffer, Buffer> running_sums(Rows& p) {
  Builder& b = p.b;
  const Buffer held = p.tile("held");
  const Buffer peak = p.per_row("peak");
  const Buffer shift = p.per_row("shift");
  const Buffer total = p.per_row("total");
  const Expr nothing = constant(lowest_value(p.sum));
  b.fill(peak, nothing);
  b.fill(total, 0);
  b.loop(ceil_div(p.length, p.tiles.columns), [&](const Expr& step) {
    b.copy(load(p.x, {p.row, step * p.tiles.columns}), held);
    b.copy(peak, shift);
    b.reduce(Op::Max, held, peak, {.clear = false});
    b.parallel({p.tiles.rows}, [&](const Indices& i) {
      const Expr next = b.let("next", select(eq(load(peak, i), nothing), 0, load(peak, i)));
      b.store(total, i, load(total, i) * exponential(load(shift, i) - next));
      b.store(shift, i, next);
    });
    b.parallel(held->shape, [&](const Indices& i) {
      b.store(held, i, exponential(load(held, i) - load(shift, {i[0]})));
    });
    b.reduce(Op::Add, held, total, {.clear = false});
  });
  p.goes_back = true;
  return {peak, total};
}

/// The factor that gives each row a mean square of 1.
Buffer rms_factors(Rows& p, const Expr& epsilon,
                   const std::function<Expr(const Indices&, const Indices&)>& element) {
  const Buffer factors = p.fold("factor", Op::Add, [&](const Indices& i, const Indices& at) {
    const Expr value = p.b.let("value", element(i, at));
    return value * value;
  });
  p.b.parallel({p.tiles.rows}, [&](const Indices& i) {
    p.b.store(factors, i, apply(Op::Rsqrt, {load(factors, i) / p.length + epsilon}));
  });
  return factors;
}

}  // namespace

Function softmax_by_tiles(DataType type, const RowTiles& tiles) {
  Rows p("softmax", type, tiles);
  Builder& b = p.b;
  const Buffer y = b.tensor("Y", type, {p.count, p.length});
  p.launch_tiles([&] {
    b.safe_value(p.x, constant(lowest_value(type)));
    Buffer kept, peak, total;
    const auto weight = [&](const Expr& value, const Indices& i) {
      return exponential(value - load(peak, {i[0]}));
    };
    if (tiles.holds_row) {
      // A row that fits is read once, and its exponentials are kept.
      kept = p.tile("kept");
      const auto keep = [&](const Indices& i, const Expr& value) {
        b.store(kept, i, value);
        return load(kept, i);
      };
      peak = p.fold("peak", Op::Max,
                    [&](const Indices& i, const Indices& at) { return keep(i, p.value(at)); });
      total = p.fold("total", Op::Add, [&](const Indices& i, const Indices&) {
        return keep(i, weight(load(kept, i), i));
      });
    } else {
      std::tie(peak, total) = running_sums(p);
    }
    p.invert(total);
    p.sweep([&](const Indices& i, const Indices& at) {
      b.store(y, at, (kept ? load(kept, i) : weight(p.value(at), i)) * load(total, {i[0]}));
    });
  });
  return b.finish();
}

Function rms_norm_by_tiles(DataType type, DataType weight_type, const RowTiles& tiles) {
  Rows p("rms_norm", type, tiles);
  Builder& b = p.b;
  const Buffer weight = b.tensor("W", weight_type, {p.length});
  const Buffer y = b.tensor("Y", type, {p.count, p.length});
  const Expr epsilon = b.scalar("epsilon", p.sum);
  p.launch_tiles([&] {
    const Buffer kept = tiles.holds_row ? p.tile("kept") : nullptr;
    if (kept) b.copy(load(p.x, {p.row, 0}), kept);
    const auto element = [&](const Indices& i, const Indices& at) {
      return kept ? load(kept, i) : p.value(at);
    };
    const Buffer factors = rms_factors(p, epsilon, element);
    p.sweep([&](const Indices& i, const Indices& at) {
      b.store(y, at, element(i, at) * load(factors, {i[0]}) * cast(p.sum, load(weight, {at[1]})));
    });
  });
  return b.finish();
}

Function rms_norm_by_rows(DataType type, DataType weight_type, const RowTiles& tiles) {
  Rows p("rms_norm", type, tiles);
  Builder& b = p.b;
  const Buffer weight = b.tensor("W", weight_type, {p.length});
  const Buffer y = b.tensor("Y", type, {p.count, p.length});
  const Expr epsilon = b.scalar("epsilon", p.sum);
  p.launch_rows([&] {
    const Buffer factors =
        rms_factors(p, epsilon, [&](const Indices&, const Indices& at) { return p.value(at); });
    const Expr factor = b.let("factor", load(factors, {0}));
    b.parallel({p.length}, [&](const Indices& j) {
      b.store(y, {p.row, j[0]}, p.value({p.row, j[0]}) * factor * cast(p.sum, load(weight, j)));
    });
  });
  return b.finish();
}

Function layer_norm_by_tiles(DataType type, DataType weight_type, const RowTiles& tiles) {
  Rows p("layer_norm", type, tiles);
  Builder& b = p.b;
  const Buffer weight = b.tensor("W", weight_type, {p.length});
  const Buffer bias = b.tensor("B", weight_type, {p.length});
  const Buffer y = b.tensor("Y", type, {p.count, p.length});
  const Expr epsilon = b.scalar("epsilon", p.sum);
  p.launch_tiles([&] {
    const Buffer kept = tiles.holds_row ? p.tile("kept") : nullptr;
    if (kept) b.copy(load(p.x, {p.row, 0}), kept);
    const auto element = [&](const Indices& i, const Indices& at) {
      return kept ? load(kept, i) : p.value(at);
    };
    const Buffer means = p.fold("mean", Op::Add, element);
    b.parallel({tiles.rows},
               [&](const Indices& i) { b.store(means, i, load(means, i) / p.length); });
    const auto centred = [&](const Indices& i, const Indices& at) {
      return element(i, at) - load(means, {i[0]});
    };
    const Buffer factors = rms_factors(p, epsilon, [&](const Indices& i, const Indices& at) {
      return select(at[1] < p.length, centred(i, at), 0);
    });
    p.sweep([&](const Indices& i, const Indices& at) {
      b.store(y, at,
              centred(i, at) * load(factors, {i[0]}) * cast(p.sum, load(weight, {at[1]})) +
                  cast(p.sum, load(bias, {at[1]})));
    });
  });
  return b.finish();
}

}  // namespace smalti::ops
