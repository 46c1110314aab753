#include "programs/product.h"

#include <numeric>
#include <utility>

#include "programs/expert_rows.h"

namespace smalti::programs {
namespace {

class Product {
 public:
  Product(const ProductKind& kind, const Tiles& tiles,
          const std::optional<std::array<int64_t, 3>>& sizes)
      : kind_(kind),
        form_(kind.form),
        t_(tiles),
        width_(piece_width(tiles.n, kind.promotes)),
        sum_(form_.is_scaled_by_depth() ? T::float32 : sum_type(kind.type)),
        m_(sizes ? Value((*sizes)[0]) : T::dynamic("m")),
        n_(sizes ? Value((*sizes)[1]) : T::dynamic("n") * kind.column_multiple),
        k_(sizes ? Value((*sizes)[2]) : T::dynamic("k")),
        items_(form_) {
    const auto factor = [&](const char* name, const Extents& shape) {
      return sizes ? T::Tensor(name, shape, kind.type) : aligned_tensor(name, shape, kind.type);
    };
    a_ = factor("A", items_.a_shape(oriented(m_, k_, kind.transpose_a)));
    const Extents b_shape = items_.b_shape(oriented(k_, n_, kind.transpose_b));
    weights_ = {factor("B", b_shape)};
    if (kind.epilogue.gated) weights_.push_back(factor("Up", b_shape));
    items_.declare_scales();
    if (form_.batching == Batching::Experts) table_.emplace();
    result_ = T::Tensor("C", items_.c_shape({m_, n_}), kind.epilogue.result);
  }

  void record() {
    FusedEpilogue epilogue(kind_.epilogue, form_.is_scaled() ? T::float32 : sum_, n_);
    const Value across = ceil_div(n_, t_.n);
    if (table_) return record_experts(*table_, across, epilogue);
    for (auto block :
         T::Kernel(across, ceil_div(m_, t_.m), items_.count(), {.threads = t_.threads})) {
      items_.enter(block[2]);
      multiply({block[1] * t_.m, m_, 0, false}, block[0] * t_.n, epilogue);
    }
  }

 private:
  /// Only the GPU knows how many tiles there are, so one wave of blocks loops over them. They go in
  /// panels of rows, which share the weights that the L2 cache holds.
  void record_experts(const RowTable& table, const Value& across, FusedEpilogue& epilogue) {
    constexpr int64_t kPanelRows = 1024;
    const int64_t panel = ceil_div(kPanelRows, t_.m);
    const Value blocks = T::max(T::Scalar("blocks", T::int32), 1);
    for (auto block : T::Kernel(blocks, {.threads = t_.threads})) {
      const Value down = T::let("down", T::max(table.count(), 0));
      for (auto turn : T::serial(ceil_div(down * across - block, blocks))) {
        const auto [number, within] = divide(turn * blocks + block, panel * across);
        const Value top = T::let("top", number * panel);
        const auto [side, row] = divide(within, T::min(down - top, panel));
        const RowTile rows = table[top + row];
        items_.enter(rows.expert);
        multiply(rows, side * t_.n, epilogue);
      }
    }
  }

  void multiply(const RowTile& rows, const Value& column, FusedEpilogue& epilogue) {
    epilogue.fetch(column, t_.n);
    sums_.resize(weights_.size());
    for (std::vector<Buffer>& pieces : sums_) {
      for (int64_t first = 0; first < t_.n; first += width_)
        T::clear(pieces.emplace_back(T::alloc_fragment("c", {t_.m, width_}, sum_)));
    }
    // A large tile would lose by waiting for its scales, so it fetches them ahead. A small one
    // waits for its weights anyway, and with nothing carried through the loop its sum can be split.
    const bool fetches_ahead = t_.m > 64;
    const Scales last = scale_tiles(false);
    const Scales next = scale_tiles(true);
    if (fetches_ahead) {
      fetch(last, rows.first, column, 0);
      fetch(next, rows.first, column, 0);
    }
    const Value steps = T::if_then_else(rows.is_idle, 0, ceil_div(k_, t_.k));
    for (auto step : T::Pipelined(steps, {.num_stages = t_.stages})) {
      const Scales own = fetches_ahead ? copied(next, false) : next;
      if (!fetches_ahead) fetch(own, rows.first, column, step);
      // Working out where the scales lie takes as long as a product.
      add_step(rows.first, column, step, own, [&](bool is_first, bool is_last) {
        if (fetches_ahead && is_first) fetch({next.rows, {}}, rows.first, column, step + 1);
        if (fetches_ahead && is_last)
          fetch({{}, next.columns, next.span}, rows.first, column, step + 1);
      });
    }
    if (!fetches_ahead) fetch(last, rows.first, column, 0);
    // Each thread has fetched a few of the columns' scales, and needs many.
    const Scales spread = copied(last, true);
    const auto store_tile = [&](bool is_ragged) {
      store(rows, column, spread, epilogue, is_ragged);
    };
    if (!table_) return store_tile(false);
    T::If(
        rows.first + t_.m <= rows.end && !rows.is_idle, [&] { store_tile(false); },
        [&] { store_tile(true); });
  }

  /// Tiles for the scales that go by depth, or for the others.
  struct Scales {
    Buffer rows;
    std::vector<Buffer> columns;  ///< For each piece. An element serves `span` columns.
    int64_t span = 1;

    Value at(const Value& i, size_t piece, const Value& j) const {
      const Value of_row = rows ? Value(rows(i)) : 1;
      return columns.empty() ? of_row : of_row * columns[piece](j / span);
    }
    bool is_empty() const { return !rows && columns.empty(); }
  };

  Scales scale_tiles(bool by_depth) const {
    Scales scales;
    if (form_.a_scale && form_.a_scale->by_depth == by_depth)
      scales.rows = T::alloc_fragment("row_scales", {t_.m}, T::float32);
    if (!form_.b_scale || form_.b_scale->by_depth != by_depth) return scales;
    scales.span = by_depth ? std::gcd(width_, form_.b_scale->span) : 1;
    for (int64_t first = 0; first < t_.n; first += width_)
      scales.columns.push_back(
          T::alloc_fragment("column_scales", {width_ / scales.span}, T::float32));
    return scales;
  }

  static Scales copied(Scales scales, bool shares_columns) {
    const auto replace = [](Buffer& tile, bool is_shared) {
      const Buffer copy = is_shared ? T::alloc_shared(tile.name(), tile.shape(), T::float32)
                                    : T::alloc_fragment(tile.name(), tile.shape(), T::float32);
      T::copy(std::exchange(tile, copy), copy);
    };
    if (scales.rows) replace(scales.rows, false);
    for (Buffer& piece : scales.columns) replace(piece, shares_columns);
    return scales;
  }

  void fetch(const Scales& scales, const Value& row, const Value& column, const Value& step) const {
    if (scales.rows) {
      for (auto i : T::Parallel(t_.m)) scales.rows(i) = items_.a_scale(row + i, step);
    }
    int64_t first = 0;
    for (const Buffer& piece : scales.columns) {
      for (auto j : T::Parallel(piece.shape()[0]))
        piece(j) = items_.b_scale(column + first + j * scales.span, step);
      first += width_;
    }
  }

  /// `meanwhile` runs while each product does, and is told if that is the first, and the last.
  void add_step(const Value& row, const Value& column, const Value& step, const Scales& scales,
                const std::function<void(bool, bool)>& meanwhile) const {
    const bool a_is_k_first = kind_.transpose_a;
    const bool b_is_k_last = kind_.transpose_b;
    const Buffer left = T::alloc_shared("a", oriented(t_.m, t_.k, a_is_k_first), kind_.type);
    T::copy(a_.at(items_.in_a(oriented(row, step * t_.k, a_is_k_first))), left);
    std::vector<Buffer> right;
    for (const Buffer& weight : weights_) {
      right.push_back(T::alloc_shared("b", oriented(t_.k, t_.n, b_is_k_last), kind_.type));
      T::copy(weight.at(items_.in_b(oriented(step * t_.k, column, b_is_k_last))), right.back());
    }
    std::optional<Buffer> partial;
    if (kind_.promotes)
      partial = T::alloc_fragment("partial", {t_.m, width_}, sum_type(kind_.type));
    for (size_t each = 0; each < weights_.size(); ++each) {
      for (int64_t first = 0; first < t_.n; first += width_) {
        const Buffer& piece = sums_[each][first / width_];
        T::gemm(
            left,
            {right[each].at(oriented(0, first, b_is_k_last)), oriented(t_.k, width_, b_is_k_last)},
            partial.value_or(piece),
            {.transpose_A = a_is_k_first,
             .transpose_B = b_is_k_last,
             .clear_accum = kind_.promotes});
        meanwhile(each == 0 && first == 0, each + 1 == weights_.size() && first + width_ >= t_.n);
        if (!partial) continue;
        for (auto [i, j] : T::Parallel(t_.m, width_)) {
          const Value term = (*partial)(i, j);
          piece(i, j) +=
              scales.is_empty() ? term : T::cast(term, sum_) * scales.at(i, first / width_, j);
        }
      }
    }
  }

  /// A tile `is_ragged` if it reaches into the next expert's rows, or has no expert.
  void store(const RowTile& rows, const Value& column, const Scales& scales,
             const FusedEpilogue& epilogue, bool is_ragged) const {
    for (int64_t first = 0; first < t_.n; first += width_) {
      const Buffer& gate = sums_.front()[first / width_];
      const Buffer& up = sums_.back()[first / width_];
      for (auto at : T::Parallel(t_.m, width_)) {
        const Value row = rows.first + at[0];
        const Value sum = scales.is_empty() ? Value(gate.at(at))
                                            : T::cast(gate.at(at), T::float32) *
                                                  scales.at(at[0], first / width_, at[1]);
        const Value value = epilogue(sum, first + at[1], up.at(at));
        const T::Element place = result_.at(items_.in_c({row, column + first + at[1]}));
        if (is_ragged) {
          T::If(row < rows.end, [&] { place = T::if_then_else(rows.is_idle, 0, value); });
        } else {
          place = value;
        }
      }
    }
  }

  const ProductKind& kind_;
  const ProductForm& form_;
  const Tiles& t_;
  int64_t width_;
  DataType sum_;
  Value m_, n_, k_;
  ProductItems items_;
  std::optional<RowTable> table_;
  Buffer a_, result_;
  std::vector<Buffer> weights_;
  std::vector<std::vector<Buffer>>
      sums_;  ///< For each weight, of each piece of the tile's columns.
};

}  // namespace

PrimFunc product(const ProductKind& kind, const Tiles& tiles,
                 const std::optional<std::array<int64_t, 3>>& sizes) {
  return T::prim_func("matmul", [&] { Product(kind, tiles, sizes).record(); });
}

}  // namespace smalti::programs
