#include "programs/cpu_products.h"

#include "programs/expert_rows.h"

namespace smalti::programs {
namespace {

/// The tensors that the packed and the thin product start with.
struct Factors {
  ProductItems items;
  bool has_batches;
  bool transposes_result;
  Value m;
  Value n = T::dynamic("n");
  Value k = T::dynamic("k");
  Value parts = has_batches ? 1 : T::dynamic("parts");
  Buffer all_a, all_b, counts, c;

  Factors(const CpuProductKind& kind, bool transposes_result, bool has_one_row = false)
      : items(kind.form),
        has_batches(kind.form.batching == Batching::Batches),
        transposes_result(transposes_result),
        m(has_one_row ? 1 : T::dynamic("m")),
        all_a(strided_tensor("A", items.a_shape(oriented(m, k, kind.transpose_a)), kind.type)),
        all_b(strided_tensor("B", items.b_shape(oriented(k, n, kind.transpose_b)), kind.type)) {
    items.declare_scales();
    if (kind.form.batching == Batching::Experts)
      counts = T::Tensor("Counts", {items.experts()}, T::int32);
    const Extents matrix = oriented(m, n, transposes_result);
    c = T::Tensor("C", has_batches ? items.c_shape(matrix) : joined({parts}, matrix), kind.result);
  }

  /// The extents of a grid. A layer is a part of k, or a product of the batch.
  Value row_tiles(const Value& height) const {
    return counts ? most_row_tiles(m, items.experts(), height) : ceil_div(m, height);
  }
  Value layers() const { return has_batches ? items.count() : parts; }

  /// `body` gets the block's first row, its number of rows, and its part.
  void enter(const Value& tile, const Value& height, const Value& layer,
             const std::function<void(const Value&, const Value&, const Value&)>& body) {
    if (!counts) {
      items.enter(layer);
      return body(tile * height, T::min(height, m - tile * height), has_batches ? 0 : layer);
    }
    const RowTile own = scan_for_tile(counts, m, tile, height);
    items.enter(own.expert);
    T::If(!own.is_idle, [&] { body(own.first, T::min(height, own.end - own.first), layer); });
  }

  T::Element a(const Extents& index) const { return all_a.at(items.in_a(index)); }
  T::Element b(const Extents& index) const { return all_b.at(items.in_b(index)); }
  T::Element result(const Value& part, const Value& i, const Value& j) const {
    const Extents index = oriented(i, j, transposes_result);
    return c.at(has_batches ? items.in_c(index) : joined({part}, index));
  }
};

/// A matrix in the last two axes of a tensor.
T::Region matrix_at(const T::Element& origin, const Buffer& buffer, const Extents& sides) {
  return {origin, joined(std::vector<Value>(buffer.shape().size() - 2, 1), sides)};
}

class PackedProduct {
 public:
  PackedProduct(const CpuProductKind& kind, const CpuTiles& tiles)
      : kind_(kind), t_(tiles), p_(kind, tiles.transposes_result) {}

  void record() {
    const BlockSizes sizes;
    for (auto at : T::Kernel(p_.row_tiles(sizes.height), ceil_div(p_.n, sizes.width), p_.layers(),
                             {.threads = 1})) {
      p_.enter(at[0], sizes.height, at[2],
               [&](const Value& row, const Value& rows, const Value& part) {
                 multiply_block(t_, sizes, operands(part), {row, rows, at[1] * sizes.width, part});
               });
    }
  }

 private:
  BlockOperands operands(const Value& part) const {
    return {
        .type = kind_.operand(),
        .n = p_.n,
        .k = p_.k,
        .parts = p_.parts,
        .transpose_a = kind_.transpose_a,
        .transpose_b = kind_.transpose_b,
        .copy_a = std::bind_front(&PackedProduct::copy_a, this),
        .pack_b = std::bind_front(&PackedProduct::pack_b, this),
        .store = [&](const Value& i, const Value& j,
                     const Value& sum) { p_.result(part, i, j) = sum; },
        .a =
            [&](const Value& i, const Value& k, const Extents& sides) {
              return matrix_at(p_.a(oriented(i, k, kind_.transpose_a)), p_.all_a, sides);
            },
        .b =
            [&](const Value& k, const Value& j, const Extents& sides) {
              return matrix_at(p_.b({k, j}), p_.all_b, sides);
            },
        .c = [&](const Value& i, const Value& j,
                 const Extents& sides) { return matrix_at(p_.result(part, i, j), p_.c, sides); }};
  }

  /// In the order in which b lies.
  void pack_b(const Panels& panels, const Terms& terms) const {
    const auto source = [&](const Value& k, const Value& panel, const Value& j) {
      return p_.b(
          oriented(terms.first + k, panels.column + panel * t_.panel + j, kind_.transpose_b));
    };
    if (kind_.form.b_scale) {
      const Buffer scales = T::alloc_fragment("column_scales", {t_.panel}, T::float32);
      for (auto panel : T::serial(panels.count)) {
        each_scale_block(terms, [&](const Value& number, const Value& from, const Value& count) {
          for (auto j : T::Parallel(t_.panel))
            scales(j) = p_.items.b_scale(panels.column + panel * t_.panel + j, number);
          for (auto at : T::Parallel(oriented(count, t_.panel, kind_.transpose_b))) {
            const Value k = from + at[kind_.transpose_b ? 1 : 0];
            const Value& j = at[kind_.transpose_b ? 0 : 1];
            panels.at(panel, k, j) = T::cast(source(k, panel, j), T::float32) * scales(j);
          }
        });
      }
    } else if (kind_.transpose_b) {
      for (auto [panel, j, k] : T::Parallel(panels.count, t_.panel, terms.count))
        panels.at(panel, k, j) = source(k, panel, j);
    } else {
      for (auto [k, panel, j] : T::Parallel(terms.count, panels.count, t_.panel))
        panels.at(panel, k, j) = source(k, panel, j);
    }
  }

  /// `body` gets each block of k that the terms meet, then where among them it
  /// starts, and how many it has.
  static void each_scale_block(
      const Terms& terms,
      const std::function<void(const Value&, const Value&, const Value&)>& body) {
    const auto& [first, count] = terms;
    for (auto number : T::serial(first / kScaleBlock, ceil_div(first + count, kScaleBlock))) {
      const Value from = T::let("from", T::max(number * kScaleBlock - first, 0));
      body(number, from, T::min((number + 1) * kScaleBlock - first, count) - from);
    }
  }

  void copy_a(const Buffer& strip, const Value& top, const Value& rows, const Terms& terms) const {
    T::copy(p_.a(oriented(top, terms.first, kind_.transpose_a)),
            {strip(0, 0),
             oriented(ceil_div(rows, t_.sliver) * t_.sliver, terms.count, kind_.transpose_a)});
    if (!kind_.form.a_scale) return;
    each_scale_block(terms, [&](const Value& number, const Value& from, const Value& count) {
      for (auto i : T::serial(rows)) {
        const Value scale = T::let("scale", p_.items.a_scale(top + i, number));
        for (auto k : T::Parallel(count))
          strip.at(oriented(i, from + k, kind_.transpose_a)) *= scale;
      }
    });
  }

  const CpuProductKind& kind_;
  const CpuTiles& t_;
  Factors p_;
};

/// A block of the thin product.
struct ThinBlock {
  Value row, m;  ///< Its first row, and its number of them.
  Value first, columns;
  Value part;
};

/// b is (n, k): each of a few of its rows meets a row of a, lane by lane.
void add_dots(const Factors& p, const Buffer& sums, const ThinBlock& block, int64_t lanes) {
  const int64_t streams = 8;  // As many as prefetchers follow.
  const int64_t run = std::max<int64_t>(lanes, 64 / p.all_b.dtype().bytes());
  std::vector<Buffer> partials(streams);
  for (Buffer& partial : partials) partial = T::alloc_fragment("partial", {lanes}, sums.dtype());
  // Each stream is a row of its own, or else they take turns along one.
  const auto add = [&](const Value& top, const Value& i, bool is_one_row) {
    const int64_t stride = is_one_row ? streams * run : run;
    for (const Buffer& partial : partials) T::clear(partial);
    for (auto step : T::serial(ceil_div(p.k, stride))) {
      for (auto lane : T::Parallel(lanes)) {
        for (int64_t part = 0; part < run; part += lanes) {
          Value factor = 0;
          for (int stream = 0; stream < streams; ++stream) {
            const Value k = step * stride + (is_one_row ? stream * run : 0) + part + lane;
            if (is_one_row || stream == 0) factor.rebind(T::let("factor", p.a({block.row + i, k})));
            const Value row = block.first + top + (is_one_row ? 0 : stream);
            partials[stream](lane) = multiply_add(factor, p.b({row, k}), partials[stream](lane));
          }
        }
      }
    }
    for (int stream = 1; is_one_row && stream < streams; ++stream) {
      for (auto lane : T::Parallel(lanes)) partials[0](lane) += partials[stream](lane);
    }
    for (int stream = 0; stream < (is_one_row ? 1 : streams); ++stream)
      T::reduce_sum(partials[stream], {sums((top + stream) * block.m + i), {1}});
  };
  for (auto group : T::serial(block.columns / streams)) {
    for (auto i : T::serial(block.m)) add(group * streams, i, false);
  }
  for (auto row : T::serial(block.columns % streams)) {
    for (auto i : T::serial(block.m)) add(block.columns / streams * streams + row, i, true);
  }
}

/// b is (k, n): two vectors from each of a few of its rows stay in registers, and meet all of a.
void add_rows(const Factors& p, const Buffer& sums, const ThinBlock& block, int64_t lanes) {
  const Value& columns = block.columns;
  const Value& part = block.part;
  const bool has_one_row = p.m.as_int() == 1;
  const int64_t rows = lanes >= 16 || has_one_row ? 8 : 6;
  const int64_t run = 2 * lanes;
  const int runs_ahead = has_one_row ? 0 : 4;  // The hardware keeps up with one row.
  const DataType sum = sums.dtype();
  const Buffer factors = T::alloc_fragment("a", {kThinRows, rows}, sum);
  for (auto i : T::Parallel(ceil_div(columns, run) * run * block.m)) sums(i) = 0;
  const Value groups = ceil_div(p.k, rows);
  const Value share = ceil_div(groups, p.parts);
  for (auto turn : T::serial(T::min(share, groups - part * share))) {
    const Value top = (T::max(part * share, 0) + turn) * rows;
    for (auto [i, k] : T::Parallel(block.m, rows)) factors(i, k) = p.a({block.row + i, top + k});
    for (auto step : T::Pipelined(ceil_div(columns, run), {.num_stages = runs_ahead})) {
      for (auto lane : T::Parallel(lanes)) {
        std::vector<Value> values;
        for (int row = 0; row < rows; ++row) {
          for (const int64_t half : {int64_t{0}, lanes}) {
            values.push_back(T::let(
                "b", T::cast(p.b({top + row, block.first + step * run + half + lane}), sum)));
          }
        }
        const auto add_to_row = [&](const Value& i) {
          const Value place = (step * block.m + i) * run + lane;
          std::array<Value, 2> totals{sums(place), sums(place + lanes)};
          for (int at = 0; at < 2 * rows; ++at) {
            Value& total = totals[at % 2];
            total.rebind(T::let("total", multiply_add(factors(i, at / 2), values[at], total)));
          }
          sums(place) = totals[0];
          sums(place + lanes) = totals[1];
        };
        if (has_one_row) {
          add_to_row(0);
        } else {
          for (auto i : T::serial(block.m)) add_to_row(i);
        }
      }
    }
  }
}

}  // namespace

PrimFunc packed_product(const CpuProductKind& kind, const CpuTiles& tiles) {
  return T::prim_func("matmul", [&] { PackedProduct(kind, tiles).record(); });
}

// With so few rows, each element of b is used too seldom to be worth packing: it is read in place,
// in the order in which it lies.
PrimFunc thin_product(const CpuProductKind& kind, const ThinTiles& tiles) {
  return T::prim_func("thin_matmul", [&] {
    Factors p(kind, tiles.transposes_result, tiles.has_one_row);
    const Value width = T::max(T::Scalar("width", T::int32), 1);
    const auto multiply = [&](const ThinBlock& block) {
      const Buffer sums = T::alloc_fragment("c", {kThinSums}, sum_type(kind.type));
      (kind.transpose_b ? add_dots : add_rows)(p, sums, block, tiles.lanes);
      // The sums of a run of columns lie together, row after row.
      const int64_t run = kind.transpose_b ? 1 : 2 * tiles.lanes;
      for (auto [i, j] : T::Parallel(block.m, block.columns)) {
        p.result(block.part, block.row + i, block.first + j) =
            sums((j / run * block.m + i) * run + modulo(j, run));
      }
    };
    for (auto at : T::Kernel(ceil_div(p.n, width), p.layers(),
                             p.counts ? p.row_tiles(kThinRows) : 1, {.threads = 1})) {
      const Value first = at[0] * width;
      p.enter(p.counts ? at[2] : 0, kThinRows, at[1],
              [&](const Value& row, const Value& rows, const Value& part) {
                multiply({row, p.counts ? rows : p.m, first, T::min(width, p.n - first), part});
              });
    }
  });
}

PrimFunc shallow_product(const CpuProductKind& kind, int64_t k, std::optional<int64_t> columns) {
  using Line = std::vector<Value>;
  const DataType sum = sum_type(kind.type);
  return T::prim_func("shallow_matmul", [&] {
    const Value m = T::dynamic("m");
    const Value n = columns ? *columns : T::dynamic("n");
    const Buffer a = strided_tensor("A", {m, k}, kind.type);
    const Buffer b = strided_tensor("B", {k, n}, kind.type);
    const Buffer c = T::Tensor("C", {m, n}, kind.result);
    const Value height = T::max(T::Scalar("height", T::int32), 1);
    const auto line = [&](const std::function<Value(int64_t)>& element) {
      Line values;
      for (int64_t i = 0; i < k; ++i) values.push_back(T::let("factor", T::cast(element(i), sum)));
      return values;
    };
    const auto column_at = [&](const Value& j) { return line([&](int64_t i) { return b(i, j); }); };

    for (auto block : T::Kernel(ceil_div(m, height), {.threads = 1})) {
      std::vector<Line> held;
      for (int64_t j = 0; j < columns.value_or(0); ++j) held.push_back(column_at(j));
      for (auto step : T::serial(T::min(height, m - block * height))) {
        const Value top = block * height + step;
        const Line row = line([&](int64_t i) { return a(top, i); });
        const auto write = [&](const Value& j, const Line& column) {
          Value total = T::cast(0, sum);
          for (int64_t i = 0; i < k; ++i) total.rebind(multiply_add(row[i], column[i], total));
          c(top, j) = total;
        };
        for (int64_t j = 0; j < std::ssize(held); ++j) write(j, held[j]);
        if (!columns) {
          for (auto j : T::Parallel(n)) write(j, column_at(j));
        }
      }
    }
  });
}

}  // namespace smalti::programs
