// The low-bit product on a CPU, for every type: the weights are widened to float32.
#include "ops/quant_cpu_weight.h"

namespace smalti::ops {
namespace {

constexpr int64_t kChains = 8;  ///< Sums that do not wait for each other.

/// By its exponent as float32 stores it.
Expr power_of_two(const Expr& exponent) {
  return reinterpret(kFloat32, exponent << kFloat32.mantissa_bits());
}

class Template {
 public:
  Template(const QuantKind& kind, int64_t lanes, int64_t tokens)
      : kind_(kind), lanes_(lanes), tokens_(tokens), p_(b_, kind), w_(b_, kind, p_, lanes) {}

  Function build() {
    x_ = b_.tensor("Ready", kFloat32, {p_.m, w_.spans, w_.span});
    if (cpu_raises_x(kind_, tokens_)) steps_ = b_.tensor("Steps", kFloat32, {p_.m, w_.spans});
    prepare_x();
    w_.launch(tokens_, cpu_channels(tokens_, lanes_),
              [&](const Buffer& sums, const Expr& first, const Expr& count,
                  const QuantProduct::Rows& rows) {
                sums_ = sums;
                tokens_ <= kFewTokens ? multiply_few(first, count, rows.first)
                                      : multiply_many(first, count, rows.first);
              });
    return b_.finish();
  }

 private:
  using Place = CpuWeight::Place;

  Expr raised(const Expr& value) const {
    return w_.shortfall() == 1 ? value : value * float_constant(kFloat32, w_.shortfall());
  }

  void prepare_x() {
    b_.launch({p_.m}, 1, [&](const Indices& row) {
      const int64_t length = kCpuUnitColumns / pieces_of(kind_);
      RoundedPieces x(b_, w_.span / length, length, 127);
      b_.loop(w_.spans, [&](const Expr& span) {
        x.read(p_, row[0], span * w_.span);
        Expr exponent;
        if (steps_) {
          exponent = b_.let("exponent", minimum(maximum(x.exponent(), 1), 253));
          b_.store(steps_, {row[0], span}, power_of_two(exponent));
        }
        b_.parallel(x.values->shape, [&](const Indices& i) {
          Expr value =
              kind_.rounds_blocks ? cast(kFloat32, x.rounded(i)) * x.step(i[0]) : load(x.values, i);
          if (steps_) value = raised(value * power_of_two(254 - exponent));
          b_.store(x_, {row[0], span, i[0] * length + i[1]}, value);
        });
      });
    });
  }

  /// As far as it is in the run.
  void add_group(Place& place, int64_t first, const Expr& token, const Expr& channel) {
    // One row's sums leave room for the next run's to start.
    const int64_t chains = kChains / std::max<int64_t>(tokens_, 2);
    std::vector<Indices> partial(tokens_);
    int64_t column = first;
    for (const Expr& level : w_.levels(place, first)) {
      const Expr weight = b_.let("weight", level);
      for (int64_t i = 0; i < tokens_; ++i) {
        const Expr x =
            load(x_, {minimum(token + i, p_.m - 1), place.span, place.run * w_.run + column});
        if (column < first + chains) {
          partial[i].push_back(b_.let("sum", weight * x));
        } else {
          Expr& sum = partial[i][column % chains];
          sum = b_.let("sum", apply(Op::Fma, {weight, x, sum}));
        }
      }
      ++column;
    }
    for (int64_t i = 0; i < tokens_; ++i) {
      Indices& sums = partial[i];
      for (size_t half = sums.size() / 2; half > 0; half /= 2) {
        for (size_t j = 0; j < half; ++j) sums[j] = sums[j] + sums[j + half];
      }
      Expr factor = w_.scale(place, first);
      if (steps_) {
        sums[0] = sums[0] * factor;
        factor = load(steps_, {minimum(token + i, p_.m - 1), place.span});
      }
      b_.store(sums_, {i, channel}, apply(Op::Fma, {sums[0], factor, load(sums_, {i, channel})}));
    }
  }

  void multiply_few(const Expr& first, const Expr& count, const Expr& token) {
    w_.stream(first, count, token, [&](Place& place, const Expr& channel) {
      for (int64_t column = 0; column < w_.run; column += kind_.group)
        add_group(place, column, token, channel);
    });
  }

  void widen_run(Place& place, const Buffer& tile, const Expr& row, const Expr& channel) {
    for (int64_t column = 0; column < w_.run;) {
      const Expr scale = b_.let("scale", w_.scale(place, column));
      const Expr less = kind_.has_minimums ? b_.let("less", -w_.minimum_of(place, column)) : Expr();
      for (const Expr& level : w_.levels(place, column)) {
        b_.store(tile, {row + column++, channel},
                 kind_.has_minimums ? apply(Op::Fma, {level, scale, less}) : raised(level) * scale);
      }
    }
  }

  void multiply_many(const Expr& first, const Expr& count, const Expr& token) {
    const int64_t depth = std::max(kLargestCpuGroup, w_.span);
    const int64_t spans = depth / w_.span;
    const Buffer left = b_.shared("x", kFloat32, {tokens_, depth});
    const Buffer right = b_.shared("w", kFloat32, {depth, sums_->shape[1]});
    b_.fill(right, 0);
    b_.loop(ceil_div(w_.spans, spans), [&](const Expr& step) {
      b_.parallel({tokens_, spans, w_.span}, [&](const Indices& i) {
        b_.store(left, {i[0], i[1] * w_.span + i[2]},
                 load(x_, {token + i[0], step * spans + i[1], i[2]}));
      });
      b_.loop(count, [&](const Expr& unit) {
        w_.within(first + unit, token, [&] {
          // What an earlier step left beyond the last span is multiplied by zeros.
          const int64_t runs = w_.span / w_.run;
          b_.loop(minimum(spans, w_.spans - step * spans) * runs, [&](const Expr& run) {
            const Place whole{
                .unit = first + unit, .span = step * spans + run / runs, .run = run % runs};
            w_.for_each_lane(whole, [&](Place& place) {
              widen_run(place, right, run * w_.run, unit * lanes_ + place.lane);
            });
          });
        });
      });
      b_.gemm(left, right, sums_);
    });
  }

  const QuantKind& kind_;
  int64_t lanes_;
  int64_t tokens_;
  Builder b_{"quant_matmul"};
  QuantProduct p_;
  CpuWeight w_;
  Buffer x_, steps_, sums_;
};

}  // namespace

Function cpu_quant_matmul(const QuantKind& kind, int64_t lanes, int64_t tokens) {
  return Template(kind, lanes, tokens).build();
}

}  // namespace smalti::ops
