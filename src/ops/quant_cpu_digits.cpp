// The low-bit product on a CPU, for weights whose levels are small integers. They are multiplied as
// bytes.
//
// Each piece of a row of x becomes integers and a step. Three signed bytes, as digits, hold an
// integer of 23 bits, which loses about what float32 sums would; one byte is what int8
// activations ask for. Zero points and minimums are applied once for each piece, to the sum of its
// x.
#include "ops/quant_cpu_weight.h"

namespace smalti::ops {
namespace {

constexpr int64_t kRun = kCpuUnitColumns;
constexpr int64_t kRunsAtOnce = 8;
constexpr int64_t kRunsInBlock = 64;

class Template {
 public:
  Template(const QuantKind& kind, int64_t lanes, int64_t tokens)
      : kind_(kind),
        lanes_(lanes),
        tokens_(tokens),
        digits_(digits_of(kind)),
        pieces_(pieces_of(kind)),
        p_(b_, kind),
        w_(b_, kind, p_, lanes) {}

  Function build() {
    const Expr runs = w_.spans * (w_.span / kRun);
    bytes_ = b_.tensor("Digits", kInt8, {runs, p_.m, digits_ * kRun});
    steps_ = b_.tensor("Steps", kFloat32, {runs, p_.m, pieces_ * 2});
    prepare_x(runs);
    w_.launch(tokens_, cpu_channels(tokens_, lanes_),
              [&](const Buffer& sums, const Expr& first, const Expr& count,
                  const QuantProduct::Rows& rows) {
                words_ = b_.view(bytes_, kUInt32, {runs, p_.m, digits_ * kRun / 4});
                tokens_ == 1 ? multiply_one(sums, first, count, rows.first)
                             : multiply_many(sums, first, count, rows);
              });
    return b_.finish();
  }

 private:
  using Place = CpuWeight::Place;

  /// What a piece's sum of x is multiplied by beforehand.
  double known_offset() const {
    return kind_.has_zeros || kind_.has_minimums ? -1 : -static_cast<double>(kind_.byte_middle());
  }

  void prepare_x(const Expr& runs) {
    const int64_t length = kRun / pieces_;
    const int64_t bias = digits_ == 1 ? 0 : 0x808080;  // Makes each digit unsigned.
    b_.launch({ceil_div(runs, kRunsInBlock), p_.m}, 1, [&](const Indices& block) {
      const Indices row{block[1]};
      const Expr start = block[0] * kRunsInBlock;
      RoundedPieces x(b_, kRunsAtOnce * pieces_, length, digits_ == 1 ? 127 : 0x3fffff);
      const bool is_rounded = kind_.operand == kInt8;
      const Buffer whole = b_.fragment("whole", kInt32, x.values->shape);
      const Buffer totals = b_.fragment("totals", kInt32, {kRunsAtOnce * pieces_});
      b_.loop(ceil_div(minimum(runs - start, kRunsInBlock), kRunsAtOnce), [&](const Expr& turn) {
        const Expr first = start + turn * kRunsAtOnce;
        if (!is_rounded) x.read(p_, row[0], first * kRun);
        b_.parallel(whole->shape, [&](const Indices& i) {
          b_.store(whole, i,
                   is_rounded ? load(p_.x, {row[0], first * kRun + i[0] * length + i[1]})
                              : x.rounded(i));
        });
        b_.reduce(Op::Add, whole, totals);
        b_.loop(minimum(runs - first, kRunsAtOnce), [&](const Expr& run) {
          for (int64_t piece = 0; piece < pieces_; ++piece) {
            const Expr own = run * pieces_ + piece;
            b_.parallel({length}, [&](const Indices& i) {
              const Expr number = b_.let("number", (load(whole, {own, i[0]}) + bias) ^ bias);
              for (int64_t digit = 0; digit < digits_; ++digit) {
                b_.store(bytes_, {first + run, row[0], digit * kRun + piece * length + i[0]},
                         number >> 8 * digit);
              }
            });
            const Expr step = b_.let("step", is_rounded ? load(p_.x_scales, row) : x.step(own));
            b_.store(steps_, {first + run, row[0], 2 * piece}, step);
            b_.store(steps_, {first + run, row[0], 2 * piece + 1},
                     step * cast(kFloat32, load(totals, {own})) *
                         float_constant(kFloat32, known_offset()));
          }
        });
      });
    });
  }

  /// What registers hold of a piece of a run of weights.
  struct Piece {
    int64_t number = 0;
    Indices codes;
    Expr scale, offset;
  };

  std::vector<Piece> pieces_at(Place& place) {
    const int64_t words = kRun / pieces_ / 4;
    std::vector<Piece> pieces;
    for (int64_t number = 0; number < pieces_; ++number) {
      const int64_t column = number * kRun / pieces_;
      Piece& piece = pieces.emplace_back(Piece{number});
      piece.scale = b_.let("scale", w_.scale(place, column));
      if (kind_.has_zeros) piece.offset = b_.let("zero", w_.zero(place, column));
      if (kind_.has_minimums) piece.offset = b_.let("minimum", w_.minimum_of(place, column));
    }
    for (int64_t i = 0; i < pieces_ * words; ++i)
      pieces[i / words].codes.push_back(w_.four_codes(place, i));
    return pieces;
  }

  /// Its number in the whole row.
  Expr run_of(const Place& place) const { return place.span * (w_.span / kRun) + place.run; }

  /// The back end makes one instruction of each word's four products.
  Expr dot(const Piece& piece, const Expr& run, const Expr& token, int64_t digit) {
    Expr sum = 0;
    int64_t at = (digit * kRun + piece.number * kRun / pieces_) / 4;
    for (const Expr& codes : piece.codes) {
      const Expr bytes = load(words_, {run, token, at++});
      for (int64_t shift = 0; shift < 32; shift += 8) {
        const Expr code = codes >> shift & int_constant(kUInt32, kind_.byte_mask());
        sum = sum + cast(kInt32, code) * cast(kInt32, cast(kInt8, bytes >> shift));
      }
    }
    return b_.let("dot", cast(kFloat32, sum));
  }

  Expr add_run(Expr sum, const std::vector<Piece>& pieces, const Expr& run, const Expr& token) {
    for (const Piece& piece : pieces) {
      Expr total = dot(piece, run, token, digits_ - 1);
      for (int64_t digit = digits_ - 2; digit >= 0; --digit)
        total =
            apply(Op::Fma, {total, float_constant(kFloat32, 256), dot(piece, run, token, digit)});
      const Expr step = load(steps_, {run, token, 2 * piece.number});
      const Expr less = load(steps_, {run, token, 2 * piece.number + 1});
      if (kind_.has_minimums) {
        sum = sum + apply(Op::Fma, {total * step, piece.scale, piece.offset * less});
      } else {
        total = apply(Op::Fma, {total, step, kind_.has_zeros ? piece.offset * less : less});
        sum = apply(Op::Fma, {total, piece.scale, sum});
      }
    }
    return sum;
  }

  void multiply_one(const Buffer& sums, const Expr& first, const Expr& count, const Expr& token) {
    w_.stream(first, count, token, [&](Place& place, const Expr& channel) {
      const Expr sum = load(sums, {0, channel});
      b_.store(sum, add_run(sum, pieces_at(place), run_of(place), token));
    });
  }

  /// A span of x stays in the first cache while the block's units pass.
  void multiply_many(const Buffer& sums, const Expr& first, const Expr& count,
                     const QuantProduct::Rows& rows) {
    const Expr token = b_.let("token", rows.first);
    const Expr tokens = minimum(minimum(rows.end, p_.m) - token, tokens_);
    b_.loop(w_.spans, [&](const Expr& span) {
      b_.loop(count, [&](const Expr& unit) {
        w_.within(first + unit, token, [&] {
          b_.loop(w_.span / kRun, [&](const Expr& run) {
            w_.for_each_lane({.unit = first + unit, .span = span, .run = run}, [&](Place& place) {
              const std::vector<Piece> pieces = pieces_at(place);
              b_.loop(tokens, [&](const Expr& i) {
                const Expr sum = load(sums, {i, unit * lanes_ + place.lane});
                b_.store(sum, add_run(sum, pieces, run_of(place), token + i));
              });
            });
          });
        });
      });
    });
  }

  const QuantKind& kind_;
  int64_t lanes_;
  int64_t tokens_;
  int64_t digits_;
  int64_t pieces_;
  Builder b_{"quant_matmul"};
  QuantProduct p_;
  CpuWeight w_;
  Buffer bytes_, words_, steps_;
};

}  // namespace

Function cpu_digit_matmul(const QuantKind& kind, int64_t lanes, int64_t tokens) {
  return Template(kind, lanes, tokens).build();
}

}  // namespace smalti::ops
