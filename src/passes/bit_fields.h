// Elements of one width that lie, low bits first, in units of another.
#pragma once

#include <cmath>
#include <functional>

#include "ir/expr.h"

namespace smalti {

/// Where an element starts.
struct BitPlace {
  Expr unit;
  Expr shift;

  BitPlace(const Expr& element, int element_bits, int unit_bits);
};

/// The bits of a value, as the unsigned integer of its width.
inline Expr code_of(const Expr& value) {
  return reinterpret(DataType::unsigned_integer(value.type().bits), value);
}

/// How many times too small a float is, if its sign and magnitude only move to `wide`'s places.
inline double bias_between(DataType small, DataType wide) {
  return std::ldexp(1, (1 << (wide.exponent_bits - 1)) - (1 << (small.exponent_bits - 1)));
}

/// Element number `element` of `type`. `unit` gives a unit by its number, and is evaluated only for
/// those that hold a part of the element.
Expr extract_element(DataType type, const Expr& element, int unit_bits,
                     const std::function<Expr(const Expr&)>& unit);

}  // namespace smalti
