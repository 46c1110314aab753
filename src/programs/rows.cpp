#include "programs/rows.h"

#include <limits>

namespace smalti::programs {
namespace {

/// An element of a tile of x.
struct Point {
  Value i, j;         ///< In the tile.
  Value row, column;  ///< In the tensor.
  Value value;
};

/// Two numbers for each row of a tile.
struct Figures {
  Buffer first, second;
};

Value merged(Merge merge, const Value& a, const Value& b) {
  return merge == Merge::Max ? T::max(a, b) : a + b;
}

/// A program over the rows of x.
struct Rows {
  RowTiles tiles;
  DataType sum;
  Value count = T::dynamic("rows");
  Value length = T::dynamic("length");
  Buffer x;
  Buffer shares;  ///< Where the parts of a row tell each other their figures.
  Buffer kept;    ///< The tile, if it holds the rows.
  Value row = 0;  ///< The first of the tile.
  Value part = 0;
  Value shift = 0;  ///< How many elements before its row the first part starts.
  bool goes_back = false;

  Rows(DataType type, const RowTiles& chosen)
      : tiles(chosen),
        sum(sum_type(type)),
        x(tiles.is_shifted ? T::Tensor("X", {count, length}, type)
                           : strided_tensor("X", {count, length}, type)) {
    if (is_shared()) shares = T::Tensor("Shares", {count, tiles.parts, kSharedFigures}, sum);
  }

  bool is_shared() const { return tiles.parts > 1; }
  bool is_in_registers() const { return tiles.holds_row && !tiles.is_staged; }
  Buffer tile(const char* name) const {
    return T::alloc_fragment(name, {tiles.rows, tiles.columns}, sum);
  }
  Buffer per_row(const char* name) const { return T::alloc_fragment(name, {tiles.rows}, sum); }
  /// Where a row's elements start and end in that part's tile.
  Value start_in(const Value& which) const { return T::if_then_else(which == 0, shift, 0); }
  Value end_in(const Value& which) const {
    return T::min(T::max(length + shift - which * tiles.columns, 0), tiles.columns);
  }
  /// How many of them it has.
  Value length_of(const Value& which) const {
    return is_shared() ? end_in(which) - start_in(which) : length;
  }

  /// A block has one tile of rows, in which `filler` stands for what is past their ends.
  void launch_tiles(const Value& filler, const std::function<void()>& body) {
    T::If(tiles.is_shifted ? length % kShifts != 0 : true, [&] {
      for (auto block : T::ClusterKernel(ceil_div(count, tiles.rows) * tiles.parts,
                                         {.cluster_dims = tiles.parts, .threads = tiles.threads})) {
        T::annotate_safe_value(x, filler);
        row.rebind(block / tiles.parts * tiles.rows);
        part.rebind(modulo(block, tiles.parts));
        if (tiles.is_shifted)
          shift.rebind(T::cast(T::cast(row, T::int64) * length % kShifts, T::int32));
        if (tiles.holds_row) keep_rows();
        body();
      }
    });
  }

  void keep_rows() {
    kept = tiles.is_staged ? T::alloc_shared("kept", {tiles.rows, tiles.columns}, x.dtype())
                           : tile("kept");
    // The ends of a shifted row branch off, and a store after each would await its load.
    const Buffer first =
        tiles.is_shifted ? T::alloc_fragment("first", kept.shape(), x.dtype()) : kept;
    T::copy(x(row, part * tiles.columns - shift), first);
    if (tiles.is_shifted) T::copy(first, kept);
  }

  /// Fills the places of a shifted tile that lie outside its row. That spares a sweep its mask,
  /// whose answers registers would hold.
  void pad_with(const Value& filler) const {
    const Value start = T::let("start", start_in(part));
    const Value inside = T::let("inside", T::max(end_in(part) - start, 0));
    for (auto step : T::serial(ceil_div(tiles.columns - inside, tiles.threads))) {
      for (auto j : T::Parallel(tiles.threads)) {
        const Value outside = step * tiles.threads + j;
        const Value place = T::let("place", outside + T::if_then_else(outside < start, 0, inside));
        T::If(place < tiles.columns, [&] { kept(0, place) = filler; });
      }
    }
  }

  /// Moves a tile along the rows. On a GPU, each sweep starts where the last one ended, which L2
  /// is likeliest to hold still.
  void sweep(const std::function<void(const Point&)>& body) {
    const auto visit = [&](const Value& step) {
      for (auto [i, j] : T::Parallel(tiles.rows, tiles.columns)) {
        const Value column = step * tiles.columns + j - shift;
        body({i, j, row + i, column, T::cast(kept ? kept(i, j) : x(row + i, column), sum)});
      }
    };
    if (tiles.holds_row) return visit(part);
    const Value steps = ceil_div(length, tiles.columns);
    for (auto step : T::serial(steps)) visit(goes_back ? steps - 1 - step : step);
    goes_back = !goes_back && tiles.threads > 1;
  }

  /// For each row, merges `term` of every element that the block has.
  Buffer fold(const char* name, Merge merge, const std::function<Value(const Point&)>& term) {
    const Buffer partial = tile("partial");
    Buffer result = per_row(name);
    if (!tiles.holds_row) T::fill(partial, identity_of(merge, sum));
    sweep([&](const Point& at) {
      const Value next = term(at);
      partial(at.i, at.j) = tiles.holds_row ? next : merged(merge, next, partial(at.i, at.j));
    });
    reduce_rows(merge, partial, result);
    return result;
  }

  /// Shows the other parts two figures of each row, and waits for theirs.
  void share(const Figures& figures) const {
    for (auto i : T::Parallel(tiles.rows)) {
      shares(row + i, part, 0) = figures.first(i);
      shares(row + i, part, 1) = figures.second(i);
    }
    T::cluster_sync();
  }

  /// Merges `term` of each part's number and its two figures for row `i`.
  Value over_parts(const Value& i, Merge merge,
                   const std::function<Value(int, const Value&, const Value&)>& term) const {
    const auto of_part = [&](int which) {
      return term(which, shares(row + i, which, 0), shares(row + i, which, 1));
    };
    Value all = of_part(0);
    for (int which = 1; which < tiles.parts; ++which)
      all.rebind(merged(merge, all, of_part(which)));
    return T::let("merged", all);
  }
};

/// What to subtract from scores. Where all so far are masked, their peak would make them NaN.
Value shift_for(const Value& peak) {
  return T::if_then_else(peak == -T::infinity(peak.dtype()), 0, peak);
}

Value weight_of(const Rows& p, const Buffer& peak, const Point& at) {
  const Value top = peak(at.i);
  return T::exp(at.value - (p.is_shared() ? shift_for(top) : top));
}

/// Online softmax, for rows that no tile holds: each one's peak and its sum of exponentials, in one
/// sweep.
Figures running_sums(Rows& p) {
  const Buffer held = p.tile("held");
  const Buffer peak = p.per_row("peak");
  const Buffer shift = p.per_row("shift");
  const Buffer total = p.per_row("total");
  T::fill(peak, -T::infinity(p.sum));
  T::clear(total);
  for (auto step : T::serial(ceil_div(p.length, p.tiles.columns))) {
    T::copy(p.x(p.row, step * p.tiles.columns), held);
    T::copy(peak, shift);
    T::reduce_max(held, peak, {.clear = false});
    for (auto i : T::Parallel(p.tiles.rows)) {
      const Value next = T::let("next", shift_for(peak(i)));
      total(i) *= T::exp(shift(i) - next);
      shift(i) = next;
    }
    for (auto [i, j] : T::Parallel(p.tiles.rows, p.tiles.columns))
      held(i, j) = T::exp(held(i, j) - shift(i));
    T::reduce_sum(held, total, {.clear = false});
  }
  p.goes_back = true;
  return {peak, total};
}

/// The same for the block's part of the rows. In registers, the exponentials take its place.
Figures kept_sums(Rows& p) {
  const Buffer peak = p.fold("peak", Merge::Max, &Point::value);
  const Buffer total = p.fold("total", Merge::Sum, [&](const Point& at) {
    Value weight = T::let("weight", weight_of(p, peak, at));
    if (p.is_in_registers()) p.kept(at.i, at.j) = weight;
    return weight;
  });
  return {peak, total};
}

/// Of the block's part of each row.
Buffer row_means(Rows& p) {
  // Counting from a row's first element keeps the mean of a constant row exact.
  const Buffer firsts = p.per_row("first");
  for (auto i : T::Parallel(p.tiles.rows)) firsts(i) = p.x(p.row + i, 0);
  if (p.tiles.is_shifted) p.pad_with(T::let("first", firsts(0)));
  Buffer means = p.fold("mean", Merge::Sum, [&](const Point& at) {
    const Value value = T::let("value", at.value - firsts(at.i));
    return p.tiles.is_shifted ? value : T::if_then_else(at.column < p.length, value, 0);
  });
  for (auto i : T::Parallel(p.tiles.rows))
    means(i) = firsts(i) + means(i) / T::max(p.length_of(p.part), 1);
  return means;
}

/// The sum of the squares of all the parts of row `i`. `means`, if any, gets the whole row's.
Value shared_squares(const Rows& p, const Buffer& means, const Value& i) {
  if (means) {
    const Value base = T::let("base", p.shares(p.row + i, 0, 0));
    const auto weighted = [&](int which, const Value& mean, const Value&) {
      return (mean - base) * p.length_of(which);
    };
    means(i) = base + p.over_parts(i, Merge::Sum, weighted) / p.length;
  }
  // A part's squares are about its own mean.
  return p.over_parts(i, Merge::Sum, [&](int which, const Value& mean, const Value& about_it) {
    if (!means) return about_it;
    const Value gap = T::let("gap", mean - means(i));
    return about_it + gap * (gap * p.length_of(which));
  });
}

/// Each row's mean, if it `centres`, and the factor that gives the rest a mean square of 1.
Figures moments(Rows& p, bool centres, const Value& epsilon) {
  const Buffer means = centres ? row_means(p) : Buffer();
  // Given room, the assembler loads all weights ahead, and one block is left to wait alone.
  constexpr int64_t kQuarterOfRegisters = 16384;
  if (centres && p.is_in_registers() && p.sum == T::float32 && p.tiles.threads <= 256 &&
      p.tiles.rows * p.tiles.columns <= kQuarterOfRegisters &&
      p.tiles.columns > kQuarterOfRegisters / 2)
    T::annotate_min_blocks_per_sm(2);
  const bool is_padded = centres && p.tiles.is_shifted;
  if (is_padded) p.pad_with(std::numeric_limits<float>::quiet_NaN());
  const Buffer factors = p.fold("factor", Merge::Sum, [&](const Point& at) {
    const Value value = T::let("value", centres ? at.value - means(at.i) : at.value);
    if (is_padded) return T::max(value * value, 0);  // The row's own NaNs are in its mean.
    const Value counted = centres ? T::if_then_else(at.column < p.length, value, 0) : value;
    return counted * counted;
  });
  if (p.is_shared()) p.share({centres ? means : factors, factors});
  for (auto i : T::Parallel(p.tiles.rows)) {
    const Value squares = p.is_shared() ? shared_squares(p, means, i) : factors(i);
    factors(i) = T::rsqrt(squares / p.length + epsilon);
  }
  return {means, factors};
}

/// What a part's exponentials are multiplied by, given every part's peak and sum.
Value shared_factor(const Rows& p, const Buffer& peak, const Value& i) {
  const Value top =
      p.over_parts(i, Merge::Max, [](int, const Value& each, const Value&) { return each; });
  const Value whole = p.over_parts(
      i, Merge::Sum,
      [&](int, const Value& each, const Value& under_it) { return under_it * T::exp(each - top); });
  return T::exp(peak(i) - top) / whole;
}

}  // namespace

PrimFunc softmax_by_tiles(DataType type, const RowTiles& tiles) {
  return T::prim_func("softmax", [&] {
    Rows p(type, tiles);
    const Buffer y = T::Tensor("Y", {p.count, p.length}, type);
    p.launch_tiles(-T::infinity(type), [&] {
      const Figures sums = tiles.holds_row ? kept_sums(p) : running_sums(p);
      const Buffer& peak = sums.first;
      const Buffer& total = sums.second;
      const Buffer factors = p.per_row("factor");
      if (p.is_shared()) p.share(sums);
      for (auto i : T::Parallel(tiles.rows))
        factors(i) = p.is_shared() ? shared_factor(p, peak, i) : 1 / total(i);
      p.sweep([&](const Point& at) {
        const Value weight = p.is_in_registers() ? at.value : weight_of(p, peak, at);
        y(at.row, at.column) = weight * factors(at.i);
      });
    });
  });
}

PrimFunc norm_by_tiles(DataType type, DataType weight_type, bool centres, const RowTiles& tiles) {
  return T::prim_func(centres ? "layer_norm" : "rms_norm", [&] {
    Rows p(type, tiles);
    const Extents shape =
        tiles.is_shifted ? Extents{kShifts, tiles.parts * tiles.columns} : Extents{p.length};
    const Buffer weight = T::Tensor("W", shape, weight_type);
    const Buffer bias = centres ? T::Tensor("B", shape, weight_type) : Buffer();
    const Buffer y = T::Tensor("Y", {p.count, p.length}, type);
    const Value epsilon = T::Scalar("epsilon", p.sum);
    p.launch_tiles(0, [&] {
      const Figures found = moments(p, centres, epsilon);
      const Buffer& means = found.first;
      const Buffer& factors = found.second;
      p.sweep([&](const Point& at) {
        const auto of = [&](const Buffer& row) {
          return T::cast(tiles.is_shifted ? row(p.shift, at.column + p.shift) : row(at.column),
                         p.sum);
        };
        const Value centred = centres ? at.value - means(at.i) : at.value;
        const Value scaled = centred * factors(at.i) * of(weight);
        y(at.row, at.column) = centres ? scaled + of(bias) : scaled;
      });
    });
  });
}

PrimFunc shift_weights(DataType type, int count) {
  constexpr int kRun = 1024;
  return T::prim_func("shift_weights", [&] {
    const Value length = T::dynamic("length");
    const Value runs = T::dynamic("runs");
    std::vector<std::pair<Buffer, Buffer>> pairs;
    pairs.reserve(count);
    for (int each = 0; each < count; ++each) {
      const Buffer row = T::Tensor(each == 0 ? "W" : "B", {length}, type);
      pairs.emplace_back(row, T::Tensor(row.name() + "Shifted", {kShifts, runs * kRun}, type));
    }
    for (auto [run, shift] : T::Kernel(runs, kShifts, {.threads = 256})) {
      for (const auto& [row, shifted] : pairs) {
        for (auto i : T::Parallel(kRun))
          shifted(shift, run * kRun + i) = row(run * kRun + i - shift);
      }
    }
  });
}

PrimFunc rms_norm_by_rows(DataType type, DataType weight_type, const RowTiles& tiles) {
  constexpr int kBlockElements = 8192;  // Enough to be worth handing to a thread.
  return T::prim_func("rms_norm", [&] {
    Rows p(type, tiles);
    const Buffer weight = T::Tensor("W", {p.length}, weight_type);
    const Buffer y = T::Tensor("Y", {p.count, p.length}, type);
    const Value epsilon = T::Scalar("epsilon", p.sum);
    const Value share = ceil_div(kBlockElements, T::max(p.length, 1));
    for (auto block : T::Kernel(ceil_div(p.count, share), {.threads = 1})) {
      const Value first = T::let("first", T::max(block * share, 0));
      for (auto row : T::serial(first, first + T::min(share, p.count - first))) {
        p.row.rebind(row);
        const Buffer factors = moments(p, false, epsilon).second;
        const Value factor = T::let("factor", factors(0));
        for (auto j : T::Parallel(p.length))
          y(p.row, j) = T::cast(p.x(p.row, j), p.sum) * factor * T::cast(weight(j), p.sum);
      }
    }
  });
}

}  // namespace smalti::programs
