// The low-bit product on a CPU, for weights whose levels are small integers. They are multiplied as
// bytes.
//
// Each piece of a row of x becomes integers and a step. Three signed bytes, as digits, hold an
// integer of 23 bits, which loses about what float32 sums would; one byte is what int8
// activations ask for. Zero points and minimums are applied once for each piece, to the sum of its
// x.
#include "programs/quant_cpu_weight.h"

namespace smalti::programs {
namespace {

constexpr int64_t kRun = kCpuUnitColumns;
constexpr int64_t kRunsAtOnce = 8;
constexpr int64_t kRunsInBlock = 64;

class DigitProduct {
 public:
  DigitProduct(const QuantKind& kind, int64_t lanes, const CpuQuantTiles& tiles)
      : kind_(kind),
        t_(tiles),
        digits_(digits_of(kind)),
        pieces_(pieces_of(kind)),
        p_(kind),
        w_(kind, p_, lanes) {}

  void record() {
    const Value runs = w_.spans * (w_.span / kRun);
    bytes_ = T::Tensor("Digits", {runs, p_.m, digits_ * kRun}, T::int8);
    steps_ = T::Tensor("Steps", {runs, p_.m, pieces_ * 2}, T::float32);
    prepare_x(runs);
    w_.launch(t_, [&](const Buffer& sums, const Value& first, const Value& count,
                      const QuantProduct::Rows& rows) {
      words_ = T::view(bytes_, {runs, p_.m, digits_ * kRun / 4}, T::uint32);
      multiply(sums, first, count, rows);
    });
  }

 private:
  using Place = CpuWeight::Place;

  /// What a piece's sum of x is multiplied by beforehand.
  double known_offset() const {
    return kind_.has_zeros || kind_.has_minimums ? -1 : -static_cast<double>(kind_.byte_middle());
  }

  void prepare_x(const Value& runs) {
    const int64_t length = kRun / pieces_;
    const int64_t count = kRunsAtOnce * pieces_;
    const int64_t bias = digits_ == 1 ? 0 : 0x808080;  // Makes each digit unsigned.
    const bool is_rounded = kind_.operand == T::int8;
    for (auto [bx, row] : T::Kernel(ceil_div(runs, kRunsInBlock), p_.m, {.threads = 1})) {
      const Value start = bx * kRunsInBlock;
      RoundedPieces x(count, length, digits_ == 1 ? 127 : 0x3fffff);
      const Buffer whole = T::alloc_fragment("whole", {count, length}, T::int32);
      const Buffer totals = T::alloc_fragment("totals", {count}, T::int32);
      for (auto turn : T::serial(ceil_div(T::min(runs - start, kRunsInBlock), kRunsAtOnce))) {
        const Value first = start + turn * kRunsAtOnce;
        if (!is_rounded) x.read(p_, row, first * kRun);
        for (auto [piece, i] : T::Parallel(count, length)) {
          whole(piece, i) =
              is_rounded ? p_.x(row, first * kRun + piece * length + i) : x.rounded(piece, i);
        }
        T::reduce_sum(whole, totals);
        for (auto run : T::serial(T::min(runs - first, kRunsAtOnce))) {
          for (int64_t piece = 0; piece < pieces_; ++piece) {
            const Value own = run * pieces_ + piece;
            for (auto i : T::Parallel(length)) {
              const Value number = T::let("number", (whole(own, i) + bias) ^ bias);
              for (int64_t digit = 0; digit < digits_; ++digit)
                bytes_(first + run, row, digit * kRun + piece * length + i) = number >> 8 * digit;
            }
            const Value step = T::let("step", is_rounded ? p_.x_scales(row) : x.step(own));
            steps_(first + run, row, 2 * piece) = step;
            steps_(first + run, row, 2 * piece + 1) =
                step * T::cast(totals(own), T::float32) * known_offset();
          }
        }
      }
    }
  }

  /// What registers hold of a piece of a run of weights.
  struct Piece {
    int64_t number = 0;
    Value scale;
    Value offset = 0;
    std::vector<Value> codes;
  };

  std::vector<Piece> pieces_at(Place& place) {
    const int64_t words = kRun / pieces_ / 4;
    std::vector<Piece> pieces;
    for (int64_t number = 0; number < pieces_; ++number) {
      const int64_t column = number * kRun / pieces_;
      Piece& piece = pieces.emplace_back(Piece{number, T::let("scale", w_.scale(place, column))});
      if (kind_.has_zeros) piece.offset.rebind(T::let("zero", w_.zero(place, column)));
      if (kind_.has_minimums) piece.offset.rebind(T::let("minimum", w_.minimum_of(place, column)));
    }
    for (int64_t i = 0; i < pieces_ * words; ++i)
      pieces[i / words].codes.push_back(w_.four_codes(place, i));
    return pieces;
  }

  /// Its number in the whole row.
  Value run_of(const Place& place) const { return place.span * (w_.span / kRun) + place.run; }

  /// The back end makes one instruction of each word's four products.
  Value dot(const Piece& piece, const Value& run, const Value& token, int64_t digit) const {
    const Value mask = T::cast(kind_.byte_mask(), T::uint32);
    Value sum = 0;
    int64_t at = (digit * kRun + piece.number * kRun / pieces_) / 4;
    for (const Value& codes : piece.codes) {
      const Value bytes = words_(run, token, at++);
      for (int64_t shift = 0; shift < 32; shift += 8) {
        sum.rebind(sum + T::cast(codes >> shift & mask, T::int32) *
                             T::cast(T::cast(bytes >> shift, T::int8), T::int32));
      }
    }
    return T::let("dot", T::cast(sum, T::float32));
  }

  void add_run(const T::Element& into, const std::vector<Piece>& pieces, const Value& run,
               const Value& token) const {
    Value sum = into;
    for (const Piece& piece : pieces) {
      Value total = dot(piece, run, token, digits_ - 1);
      for (int64_t digit = digits_ - 2; digit >= 0; --digit)
        total.rebind(T::fma(total, 256.0, dot(piece, run, token, digit)));
      const Value step = steps_(run, token, 2 * piece.number);
      const Value less = steps_(run, token, 2 * piece.number + 1);
      if (kind_.has_minimums) {
        sum.rebind(sum + T::fma(total * step, piece.scale, piece.offset * less));
      } else {
        total.rebind(T::fma(total, step, kind_.has_zeros ? piece.offset * less : less));
        sum.rebind(T::fma(total, piece.scale, sum));
      }
    }
    into = sum;
  }

  void multiply(const Buffer& sums, const Value& first, const Value& count,
                const QuantProduct::Rows& rows) {
    const Value token = T::let("token", rows.first);
    const Value tokens = T::min(T::min(rows.end, p_.m) - token, t_.tokens);
    w_.stream(t_, first, count, token, [&](Place& place, const Value& channel) {
      const std::vector<Piece> pieces = pieces_at(place);
      if (t_.tokens == 1) return add_run(sums(0, channel), pieces, run_of(place), token);
      for (auto i : T::serial(tokens)) add_run(sums(i, channel), pieces, run_of(place), token + i);
    });
  }

  const QuantKind& kind_;
  CpuQuantTiles t_;
  int64_t digits_;
  int64_t pieces_;
  QuantProduct p_;
  CpuWeight w_;
  Buffer bytes_, words_, steps_;
};

}  // namespace

PrimFunc cpu_digit_matmul(const QuantKind& kind, int64_t lanes, const CpuQuantTiles& tiles) {
  return T::prim_func("quant_matmul", [&] { DigitProduct(kind, lanes, tiles).record(); });
}

}  // namespace smalti::programs
