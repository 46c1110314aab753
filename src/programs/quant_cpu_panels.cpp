#include "programs/quant_cpu_panels.h"

#include "programs/quant_cpu_weight.h"

namespace smalti::programs {
namespace {

class PanelProduct {
 public:
  PanelProduct(const QuantKind& kind, int64_t lanes, DataType operand, const CpuTiles& tiles)
      : kind_(kind), lanes_(lanes), operand_(operand), t_(tiles), p_(kind), w_(kind, p_, lanes) {}

  void record() {
    const BlockSizes sizes;
    const Value tiles =
        p_.counts ? most_row_tiles(p_.m, p_.experts, sizes.height) : ceil_div(p_.m, sizes.height);
    for (auto at : T::Kernel(tiles, ceil_div(p_.n, sizes.width), {.threads = 1})) {
      const RowTile own = p_.counts ? scan_for_tile(p_.counts, p_.m, at[0], sizes.height)
                                    : RowTile{at[0] * sizes.height, p_.m, 0, false};
      const BlockOperands operands{
          .type = operand_,
          .n = p_.n,
          .k = p_.k,
          .copy_a = std::bind_front(&PanelProduct::copy_x, this),
          .pack_b = std::bind_front(&PanelProduct::widen, this, own.expert),
          .store = [&](const Value& i, const Value& j, const Value& sum) { p_.y(i, j) = sum; }};
      const BlockPlace place{own.first, T::min(sizes.height, own.end - own.first),
                             at[1] * sizes.width};
      w_.load_table();
      T::If(
          !own.is_idle, [&] { multiply_block(t_, sizes, operands, place); },
          [&] {
            for (auto [i, j] : T::Parallel(place.rows, sizes.width))
              p_.y(place.row + i, place.column + j) = 0;
          });
    }
  }

 private:
  void copy_x(const Buffer& strip, const Value& top, const Value& rows, const Terms& terms) const {
    if (kind_.rounds_blocks) {
      const int64_t length = kCpuUnitColumns / pieces_of(kind_);
      RoundedPieces x(t_.depth / length, length, 127);
      for (auto row : T::serial(rows)) {
        x.read(p_, top + row, terms.first);
        for (auto [piece, i] : T::Parallel(t_.depth / length, length))
          strip(row, piece * length + i) = T::cast(x.rounded(piece, i), T::float32) * x.step(piece);
      }
      return;
    }
    for (auto [i, k] : T::Parallel(rows, terms.count)) {
      const Value x = p_.x(top + i, terms.first + k);
      strip(i, k) = p_.x_scales ? T::cast(x, T::float32) * p_.x_scales(top + i) : x;
    }
  }

  /// `write` gets each column of the run, and its weight.
  void widen_run(CpuWeight::Place& place, const std::function<void(int64_t, const Value&)>& write) {
    const Value factor = T::let("factor", w_.factor(place));
    for (int64_t column = 0; column < w_.run;) {
      const Value scale = T::let("scale", w_.scale(place, column) * factor);
      const Value less =
          kind_.has_minimums ? T::let("less", -w_.minimum_of(place, column) * factor) : 0;
      for (const Value& level : w_.levels(place, column))
        write(column++, kind_.has_minimums ? T::fma(level, scale, less) : w_.raised(level) * scale);
    }
  }

  void widen(const Value& expert, const Panels& panels, const Terms& terms) {
    const int64_t in_panel = t_.panel / lanes_;
    const int64_t in_span = w_.span / w_.run;
    const Value all = ceil_div(p_.n, lanes_);
    const Value first = T::let("first", T::max(expert * all + panels.column / lanes_, 0));
    const Value units =
        T::min(T::min(panels.count * in_panel, all - panels.column / lanes_), w_.units() - first);
    const Value first_run = T::let("first_run", T::max(terms.first / w_.run, 0));
    const Value runs = T::min(terms.count / w_.run, w_.spans * in_span - first_run);
    // Narrow panels have neighbours along k together, so a run goes there by way of a tile.
    const Buffer wide =
        operand_ == T::float32 ? Buffer() : T::alloc_fragment("wide", {w_.run, lanes_}, T::float32);
    for (auto unit : T::serial(units)) {
      for (auto run : T::serial(runs)) {
        const auto packed = [&](const Value& k, const Value& lane) {
          return panels.at(unit / in_panel, run * w_.run + k,
                           modulo(unit, in_panel) * lanes_ + lane);
        };
        const Value number = first_run + run;
        w_.for_each_lane({first + unit, number / in_span, modulo(number, in_span)},
                         [&](CpuWeight::Place& place) {
                           widen_run(place, [&](int64_t k, const Value& weight) {
                             (wide ? wide(k, place.lane) : packed(k, place.lane)) = weight;
                           });
                         });
        if (wide) {
          for (auto [k, lane] : T::Parallel(w_.run, lanes_)) packed(k, lane) = wide(k, lane);
        }
      }
    }
  }

  const QuantKind& kind_;
  int64_t lanes_;
  DataType operand_;
  const CpuTiles& t_;
  QuantProduct p_;
  CpuWeight w_;
};

}  // namespace

PrimFunc cpu_panel_matmul(const QuantKind& kind, int64_t lanes, DataType operand,
                          const CpuTiles& tiles) {
  return T::prim_func("quant_matmul", [&] { PanelProduct(kind, lanes, operand, tiles).record(); });
}

}  // namespace smalti::programs
