#include "programs/cpu_block.h"

namespace smalti::programs {
namespace {

class BlockProduct {
 public:
  BlockProduct(const CpuTiles& tiles, const BlockSizes& sizes, const BlockOperands& operands,
               const BlockPlace& place)
      : t_(tiles), sizes_(sizes), p_(operands), place_(place) {}

  void record() {
    allocate();
    const Value strips = T::let("strips", ceil_div(place_.rows, t_.strip));
    for (auto round : T::Pipelined(rounds_, {.num_stages = 2})) {
      const Value start = round * held_;
      const Value packed = T::min(held_, length_ - start) / t_.step * t_.step;
      const Value depths = ceil_div(packed, t_.depth);
      if (b_)
        p_.pack_b({place_.column, panels_, std::bind_front(&BlockProduct::in_panel, this)},
                  {first_ + start, packed});
      for (auto trip : T::Pipelined(strips * depths, prefetching()))
        multiply_strip(start, packed, depths, trip);
    }
  }

 private:
  static constexpr int64_t kSpareRows = 4;  // They keep the panels' starts out of one cache set.

  /// A strip of a, over at most `depth` terms.
  struct Strip {
    Value top, rows;
    Value start;  ///< Of the round, among the block's terms.
    Value done;   ///< Of the round's terms.
    Value from;   ///< The first term, in the tensors.
    Value steps, whole_steps;
  };

  /// Where a panel's sums with a strip are.
  struct Piece {
    Value panel, side, place;
  };

  T::PipelineOptions prefetching() const { return {.num_stages = t_.prefetches ? 2 : 0}; }

  void allocate() {
    if (t_.copies_a)
      a_ = T::alloc_shared("a", oriented(t_.strip, t_.depth + p_.spare_terms, p_.transpose_a),
                           p_.type);
    if (t_.packed > 0) {
      const int64_t rows = t_.packed + t_.packed / kShallowest * kSpareRows;
      b_ = T::alloc_shared("b", oriented(rows, t_.panel, p_.transpose_b), p_.type);
    }
    if (t_.sums > 0)
      sums_ = T::alloc_fragment("c", {t_.sums, t_.strip, t_.panel}, sum_type(p_.type));
  }

  /// The constant factor comes last, where the compiler sees that it keeps groups of k together.
  T::Element in_panel(const Value& panel, const Value& k, const Value& j) const {
    return b_.at(
        oriented(panel * sizes_.steps * t_.step + panel * kSpareRows + k, j, p_.transpose_b));
  }

  void multiply_strip(const Value& start, const Value& packed, const Value& depths,
                      const Value& trip) const {
    const Value number = T::let("strip", T::max(trip / depths, 0));
    const Value top = place_.row + number * t_.strip;
    const Value rows = T::min(t_.strip, place_.rows - number * t_.strip);
    const Value done = T::let("done", T::max(trip % depths, 0)) * t_.depth;
    const Value from = first_ + start + done;
    const Value steps = T::let("steps", T::min(t_.depth / t_.step, (packed - done) / t_.step));
    const Value whole_steps =
        t_.has_ragged_step
            ? T::let("whole_steps", T::min(steps, T::max((p_.k - from) / t_.step, 0)))
            : steps;
    const Strip strip{top, rows, start, done, from, steps, whole_steps};
    if (a_) p_.copy_a(a_, top, rows, {from, steps * t_.step});
    const Value first_place =
        T::let("first_place", T::if_then_else(rounds_ > 1, number * panels_, 0));
    const Value is_summed = start + done + steps * t_.step >= length_;
    for (auto panel : T::Pipelined(panels_, prefetching())) {
      const Value side = place_.column + panel * t_.panel;
      const Value is_kept = rounds_ > 1 || depths > 1 || t_.writes_strips;
      const Value place = T::let("place", T::if_then_else(is_kept, first_place + panel, 0));
      along_columns(strip, {panel, side, place}, t_.panel);
      if (sums_ && !t_.writes_strips) {
        T::If(is_summed, [&] {
          for (auto [i, j] : T::Parallel(rows, t_.panel))
            p_.store(top + i, side + j, sums_(place, i, j));
        });
      }
    }
    if (!t_.writes_strips) return;
    T::If(is_summed, [&] {
      for (auto [i, j] : T::Parallel(rows, columns_)) {
        p_.store(top + i, place_.column + j, sums_(first_place + j / t_.panel, i, j % t_.panel));
      }
    });
  }

  /// With as few vectors, up to `n` columns, as reach the block's last.
  void along_columns(const Strip& strip, const Piece& piece, int64_t n) const {
    if (n == t_.lanes) return along_rows(strip, piece, n);
    T::If(
        columns_ - piece.panel * t_.panel > n - t_.lanes, [&] { along_rows(strip, piece, n); },
        [&] { along_columns(strip, piece, n - t_.lanes); });
  }

  /// A whole strip at once, and a last one in slivers.
  void along_rows(const Strip& strip, const Piece& piece, int64_t n) const {
    const auto multiply = [&](const Value& i, int64_t m, const Value& k, int64_t size) {
      const Extents a_sides = oriented(m, size, p_.transpose_a);
      const Extents b_sides = oriented(size, n, p_.transpose_b);
      T::gemm(a_ ? T::Region{a_.at(oriented(i, k, p_.transpose_a)), a_sides}
                 : p_.a(strip.top + i, strip.from + k, a_sides),
              b_ ? T::Region{in_panel(piece.panel, strip.done + k, 0), b_sides}
                 : p_.b(strip.from + k, piece.side, b_sides),
              sums_ ? T::Region{sums_(piece.place, i, 0), {1, m, n}}
                    : p_.c(strip.top + i, piece.side, {m, n}),
              {.transpose_A = p_.transpose_a,
               .transpose_B = p_.transpose_b,
               .clear_accum = p_.has_terms ? false : strip.start + strip.done == 0 && k == 0});
    };
    const auto along_k = [&](const Value& i, int64_t m) {
      if (p_.has_terms) {
        T::If(strip.start + strip.done == 0, [&] {
          T::clear({sums_(piece.place, i, 0), {1, m, n}});
        });
      }
      for (auto step : T::serial(strip.whole_steps)) {
        const Value k = step * t_.step;
        T::If(p_.has_terms ? p_.has_terms(strip.top + i, strip.from + k) : true,
              [&] { multiply(i, m, k, t_.step); });
      }
      if (!t_.has_ragged_step) return;
      T::If(strip.whole_steps < strip.steps,
            [&] { multiply(i, m, strip.whole_steps * t_.step, t_.step); });
    };
    const auto whole_strip = [&] {
      if (!t_.may_pair || n < 2 * t_.lanes) return along_k(0, t_.strip);
      T::If(
          strip.steps * t_.step == t_.depth, [&] { multiply(0, t_.strip, 0, t_.depth); },
          [&] { along_k(0, t_.strip); });
    };
    if (t_.sliver == t_.strip) return whole_strip();
    T::If(strip.rows > t_.strip - t_.sliver, whole_strip, [&] {
      for (auto i : T::serial(ceil_div(strip.rows, t_.sliver))) along_k(i * t_.sliver, t_.sliver);
    });
  }

  const CpuTiles& t_;
  const BlockSizes& sizes_;
  const BlockOperands& p_;
  const BlockPlace& place_;
  Value columns_ = T::min(sizes_.width, p_.n - place_.column);
  Value panels_ = ceil_div(columns_, t_.panel);
  Value share_ = T::let("share", T::max(ceil_div(p_.k, p_.parts* t_.step), 0)) * t_.step;
  Value first_ = place_.part * share_;
  /// Of the block's terms. An empty sum is still written.
  Value length_ = ceil_div(T::max(T::min(share_, p_.k - first_), 1), t_.step) * t_.step;
  Value held_ = sizes_.steps * t_.step;
  Value rounds_ = ceil_div(length_, held_);
  Buffer a_, b_, sums_;  ///< Each is null if the tensor serves in its place.
};

}  // namespace

void multiply_block(const CpuTiles& tiles, const BlockSizes& sizes, const BlockOperands& operands,
                    const BlockPlace& place) {
  BlockProduct(tiles, sizes, operands, place).record();
}

}  // namespace smalti::programs
