#include "cuda/threads/packed_half_math.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "passes/bit_fields.h"

namespace smalti::cuda {
namespace {

Expr in_both_halves(uint32_t bits) { return word_constant(bits * 0x10001); }
bool is_finite_float(DataType type) { return type.is_float() && type.specials == Specials::None; }

/// Two small floats that are widened, and multiplied by one constant.
struct Scaled {
  Expr low, high;
  double factor = 1;
};

std::optional<Scaled> as_scaled(const Expr& low, const Expr& high) {
  for (const Expr& each : {low, high}) {
    if (each.op() != Op::Mul || each.arg(0).op() != Op::Cast || each.arg(1).op() != Op::Constant)
      return std::nullopt;
  }
  const Scaled found{low.arg(0).arg(0), high.arg(0).arg(0), low.arg(1)->value().as_double()};
  const DataType small = found.low.type();
  if (!same(low.arg(1), high.arg(1)) || small != found.high.type() || !is_finite_float(small) ||
      small.exponent_bits >= low.type().exponent_bits) {
    return std::nullopt;
  }
  const double whole = found.factor * bias_between(small, low.type());
  if (Scalar::from_double(low.type(), whole).as_double() != whole) return std::nullopt;
  return found;
}

}  // namespace

Expr HalfPairs::both(double value) const {
  return in_both_halves(static_cast<uint32_t>(Scalar::from_double(type_, value).bits));
}

Expr HalfPairs::multiply_add(const Expr& a, const Expr& b, const Expr& c) {
  return compute("fma." + type_.name() + "x2", {a, b, c});
}

HalfPairs::Window HalfPairs::window(const Field& low, const Field& high) {
  Window a = word_with(low);
  Window b = word_with(high);
  if (same(a.word, b.word) && b.place == a.place + kHalf) return a;
  // Bytes can be picked; what is left of a distance takes a shift.
  const auto lower = [](Window& field, int count) {
    field = {field.word >> count, field.place - count};
  };
  if (a.place % 8 + low.bits > kHalf) lower(a, a.place % 8);
  if (b.place % 8 > a.place % 8) lower(b, b.place % 8 - a.place % 8);
  if (a.place % 8 > b.place % 8) lower(a, a.place % 8 - b.place % 8);
  const int place = a.place % (a.place % kHalf + low.bits <= kHalf ? kHalf : 8);
  const auto bytes = [&](const Window& field, uint32_t first) {
    const int start = (field.place - place) / 8;
    return (first + std::max(start, 0)) | (first + std::min(start + 1, 3)) << 4;
  };
  return {compute("pick_bytes", {a.word, b.word, word_constant(bytes(a, 0) | bytes(b, 4) << 8)}),
          place};
}

Expr HalfPairs::widen_floats(const Expr& low, const Expr& high, double factor) {
  const DataType small = low.type();
  const auto [word, place] = window(all_bits(low), all_bits(high));
  const int lowest = type_.mantissa_bits() - small.mantissa_bits();
  const int highest = kHalf - small.bits;
  const uint32_t sizes = ((1U << (small.bits - 1)) - 1) << lowest;
  Expr biased;
  if (highest - lowest >= small.bits) {
    // One multiplication puts a copy of the code in each of the two places.
    const int kept = place % (lowest + 1);
    const Expr code = word >> (place - kept) & in_both_halves(((1U << small.bits) - 1) << kept);
    const uint32_t copies = (1U << (lowest - kept)) + (1U << (highest - kept));
    biased = code * word_constant(copies) & in_both_halves(0x8000 | sizes);
  } else {
    const Expr size = shifted_left(word, lowest - place) & in_both_halves(sizes);
    biased =
        compute("and_xor", {shifted_left(word, highest - place), in_both_halves(0x8000), size});
  }
  factor *= bias_between(small, type_);
  return factor == 1 ? biased : multiply_add(biased, both(factor), both(-0.0));
}

Expr HalfPairs::halve_floats(const Expr& low, const Expr& high) {
  const DataType small = low.type();
  const auto [word, place] = window(all_bits(low), all_bits(high));
  const int lowest = type_.mantissa_bits() - small.mantissa_bits();
  const Expr size =
      shifted_left(word, lowest - place) & in_both_halves(((1U << (small.bits - 1)) - 1) << lowest);
  const Expr halved = multiply_add(size, both(0.5), both(-0.0));
  return compute("and_xor", {shifted_left(word, kHalf - small.bits - place), in_both_halves(0x8000),
                             halved << (kFloat16.mantissa_bits() - type_.mantissa_bits())});
}

Expr HalfPairs::from_other_half(const Expr& low, const Expr& high) {
  const DataType wanted = std::exchange(type_, low.type());
  const std::optional<Scaled> scaled = as_scaled(low, high);
  const bool is_halving = wanted == kFloat16 && scaled && scaled->factor == 0.5 &&
                          scaled->low.type().exponent_bits == wanted.exponent_bits;
  const Expr word = is_halving ? halve_floats(scaled->low, scaled->high) : pair(low, high);
  type_ = wanted;
  if (is_halving) return word;
  const auto half = [&](int shift) {
    return cast(kFloat32, reinterpret(low.type(), cast(kUInt16, word >> shift)));
  };
  return compute("convert_pair." + type_.name(), {half(0), half(kHalf)});
}

Expr HalfPairs::widen_integers(const Field& low, const Field& high, const Expr& less_low,
                               const Expr& less_high) {
  const int mantissa = type_.mantissa_bits();
  const Window found = window(low, high);
  // Fields that lie close together share one shift.
  const int place = found.place % std::max(mantissa - low.bits + 1, 1);
  const Expr word = found.word >> (found.place - place);
  const uint32_t top = 1U << (low.bits - 1);
  const double base = std::ldexp(1, mantissa - place);
  const Expr less = less_low.defined() ? widen(less_low, less_high) : Expr();
  const Expr minus = both(-1);
  if (low.bits > mantissa) {
    // The top bit has no room. It goes to the exponent of what is subtracted.
    const auto with_base = [&](uint32_t mask, uint32_t toggled) {
      return compute("and_xor", {word, in_both_halves(mask), both(base) ^ in_both_halves(toggled)});
    };
    const Expr rest = with_base(top - 1, 0);
    Expr value = multiply_add(with_base(top, low.is_signed ? 0 : top), minus, rest);
    if (!low.is_signed) value = multiply_add(value, both(1), both(top));
    return less.defined() ? multiply_add(less, minus, value) : value;
  }
  const uint32_t offset = low.is_signed ? top : 0;
  const Expr raised = compute("and_xor", {word, in_both_halves((2 * top - 1) << place),
                                          both(base) ^ in_both_halves(offset << place)});
  const Expr correction = both(-base - offset);
  if (!less.defined()) return multiply_add(raised, both(1), correction);
  const int widest = std::max(field_of(less_low).bits, field_of(less_high).bits);
  if (base + offset + (1 << widest) > 2 << mantissa) {
    return multiply_add(less, minus, multiply_add(raised, both(1), correction));
  }
  return multiply_add(raised, both(1), multiply_add(less, minus, correction));
}

Expr HalfPairs::widen(const Expr& low, const Expr& high) {
  const DataType from = low.type();
  if (from != high.type() || from.bits > kWord) return {};
  if (is_finite_float(from) && from.exponent_bits < type_.exponent_bits)
    return widen_floats(low, high, 1);
  const auto are_fields = [](const Expr& a, const Expr& b) {
    if (!is_small_integer(a) || !is_small_integer(b)) return false;
    const Field first = field_of(a);
    const Field second = field_of(b);
    return first.bits <= 8 && first.bits == second.bits && first.is_signed == second.is_signed;
  };
  if (are_fields(low, high)) return widen_integers(field_of(low), field_of(high), {}, {});
  if (low.op() == Op::Sub && high.op() == Op::Sub && from.is_signed() && from.bits >= kHalf &&
      are_fields(low.arg(0), high.arg(0)) && are_fields(low.arg(1), high.arg(1))) {
    return widen_integers(field_of(low.arg(0)), field_of(high.arg(0)), low.arg(1), high.arg(1));
  }
  if (!state_.machine.offers("convert_pair." + type_.name())) return {};
  if (from == kBFloat16 || from == kFloat16) return from_other_half(low, high);
  return compute("convert_pair." + type_.name(), {low, high});
}

Expr HalfPairs::pair(const Expr& low, const Expr& high) {
  const Op op = low.op() == high.op() ? low.op() : Op::Variable;
  if (op == Op::Constant) return word_constant(low->bits | high->bits << kHalf);
  if (op == Op::Cast) {
    if (Expr wide = widen(low.arg(0), high.arg(0)); wide.defined()) return wide;
  }
  if (const std::optional<Scaled> scaled = as_scaled(low, high))
    return widen_floats(scaled->low, scaled->high, scaled->factor);
  if (op != Op::Add && op != Op::Sub && op != Op::Mul)
    return window(all_bits(low), all_bits(high)).word;
  const Expr a = pair(low.arg(0), high.arg(0));
  const Expr b = pair(low.arg(1), high.arg(1));
  if (op == Op::Mul) return multiply_add(a, b, both(-0.0));
  return multiply_add(b, both(op == Op::Add ? 1 : -1), a);
}

}  // namespace smalti::cuda
