// The low-bit product on a CPU, for every type and a few rows of x. Each weight is used as it is
// widened to float32.
#include "programs/quant_cpu_weight.h"

namespace smalti::programs {
namespace {

constexpr int64_t kChains = 8;  ///< Sums that do not wait for each other.

/// By its exponent as float32 stores it.
Value power_of_two(const Value& exponent) {
  return T::reinterpret(exponent << kMantissaBits, T::float32);
}

class WideningProduct {
 public:
  WideningProduct(const QuantKind& kind, int64_t lanes, const CpuQuantTiles& tiles)
      : kind_(kind), t_(tiles), p_(kind), w_(kind, p_, lanes) {}

  void record() {
    x_ = T::Tensor("Ready", {p_.m, w_.spans, w_.span}, T::float32);
    if (cpu_raises_x(kind_, t_.tokens)) steps_ = T::Tensor("Steps", {p_.m, w_.spans}, T::float32);
    prepare_x();
    w_.launch(t_, [&](const Buffer& sums, const Value& first, const Value& count,
                      const QuantProduct::Rows& rows) {
      sums_ = sums;
      multiply(first, count, rows.first);
    });
  }

 private:
  using Place = CpuWeight::Place;

  void prepare_x() {
    const int64_t length = kCpuUnitColumns / pieces_of(kind_);
    for (auto row : T::Kernel(p_.m, {.threads = 1})) {
      RoundedPieces x(w_.span / length, length, 127);
      for (auto span : T::serial(w_.spans)) {
        x.read(p_, row, span * w_.span);
        const Value exponent =
            steps_ ? T::let("exponent", T::min(T::max(x.exponent(), 1), 253)) : 0;
        if (steps_) steps_(row, span) = power_of_two(exponent);
        for (auto [piece, i] : T::Parallel(w_.span / length, length)) {
          const Value value = kind_.rounds_blocks
                                  ? T::cast(x.rounded(piece, i), T::float32) * x.step(piece)
                                  : x.values(piece, i);
          x_(row, span, piece * length + i) =
              steps_ ? w_.raised(value * power_of_two(254 - exponent)) : value;
        }
      }
    }
  }

  /// As far as it is in the run.
  void add_group(Place& place, int64_t first, const Value& token, const Value& channel) {
    // One row's sums leave room for the next run's to start.
    const int64_t chains = kChains / std::max<int64_t>(t_.tokens, 2);
    const auto row = [&](int64_t i) { return T::min(token + i, p_.m - 1); };
    std::vector<std::vector<Value>> partial(t_.tokens);
    int64_t column = first;
    for (const Value& level : w_.levels(place, first)) {
      const Value weight = T::let("weight", level);
      for (int64_t i = 0; i < t_.tokens; ++i) {
        const Value x = x_(row(i), place.span, place.run * w_.run + column);
        if (column < first + chains) {
          partial[i].push_back(T::let("sum", weight * x));
        } else {
          Value& sum = partial[i][column % chains];
          sum.rebind(T::let("sum", T::fma(weight, x, sum)));
        }
      }
      ++column;
    }
    for (int64_t i = 0; i < t_.tokens; ++i) {
      std::vector<Value>& sums = partial[i];
      for (size_t half = sums.size() / 2; half > 0; half /= 2) {
        for (size_t j = 0; j < half; ++j) sums[j].rebind(sums[j] + sums[j + half]);
      }
      const Value scale = w_.scale(place, first);
      sums_(i, channel) =
          steps_ ? T::fma(sums[0] * scale, steps_(row(i), place.span), sums_(i, channel))
                 : T::fma(sums[0], scale, sums_(i, channel));
    }
  }

  void multiply(const Value& first, const Value& count, const Value& token) {
    w_.stream(t_, first, count, token, [&](Place& place, const Value& channel) {
      for (int64_t column = 0; column < w_.run; column += kind_.group)
        add_group(place, column, token, channel);
    });
  }

  const QuantKind& kind_;
  CpuQuantTiles t_;
  QuantProduct p_;
  CpuWeight w_;
  Buffer x_, steps_, sums_;
};

}  // namespace

PrimFunc cpu_quant_matmul(const QuantKind& kind, int64_t lanes, const CpuQuantTiles& tiles) {
  return T::prim_func("quant_matmul", [&] { WideningProduct(kind, lanes, tiles).record(); });
}

}  // namespace smalti::programs
