// Scalars, and arithmetic on them.
#pragma once

#include <array>
#include <concepts>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "smalti/tensor.h"

#pragma GCC visibility push(default)
namespace smalti::v1::language {

using namespace types;
using v1::DataType;
using v1::Shape;

namespace detail {

struct Access;
struct BufferState;
struct FunctionState;
struct ValueState;

/// As a default argument, the caller's line.
struct Line {
  static Line here(const char* file = __builtin_FILE(), int number = __builtin_LINE()) {
    return {file, number};
  }
  const char* file;
  int number;
};

}  // namespace detail

/// A scalar of the kernel. One that reads a buffer must be used before the next store to it, loop
/// or barrier, or else be kept by `let`. It cannot be assigned to: `alloc_var` makes a variable.
class Value {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  Value(bool truth);
  Value(double number);
  template <std::integral Integer>
  Value(Integer number)
      : Value(integer(static_cast<uint64_t>(number), std::is_signed_v<Integer>)) {}
  // NOLINTEND(google-explicit-constructor)
  Value(const void*) = delete;
  Value(const Value&) = default;
  Value& operator=(const Value&) = delete;

  /// Makes this C++ object stand for another value, as in a sum that a plain C++ loop writes out.
  /// Nothing is recorded, so it carries nothing from one iteration of a kernel's loop to the next.
  void rebind(const Value& other) { state_ = other.state_; }

  DataType dtype() const;
  /// The number, if this is a constant; for `as_int`, one that is no float.
  std::optional<int64_t> as_int() const;
  std::optional<double> as_float() const;

 private:
  friend detail::Access;
  explicit Value(std::shared_ptr<const detail::ValueState> state) : state_(std::move(state)) {}
  static Value integer(uint64_t bits, bool is_signed);

  std::shared_ptr<const detail::ValueState> state_;
};

/// An argument: a Value, a Variable or a number, with the line that gives it.
struct Operand {
  template <std::convertible_to<Value> Scalar>
  // NOLINTNEXTLINE(google-explicit-constructor)
  Operand(const Scalar& scalar, detail::Line line = detail::Line::here())
      : value(scalar), line(line) {}
  Operand(const Operand&) = default;
  Operand& operator=(const Operand& other) {
    value.rebind(other.value);
    line = other.line;
    return *this;
  }

  Value value;
  detail::Line line;
};

/// A shape or an index: a list in braces, or a vector or array of values or numbers.
struct Extents : std::vector<Operand> {
  Extents() = default;
  Extents(std::initializer_list<Operand> list) : vector(list) {}
  // NOLINTBEGIN(google-explicit-constructor)
  Extents(const std::vector<Operand>& list) : vector(list) {}
  template <std::convertible_to<Value> Scalar>
  Extents(const std::vector<Scalar>& list, detail::Line line = detail::Line::here()) {
    reserve(list.size());
    for (const Scalar& each : list) emplace_back(each, line);
  }
  template <std::convertible_to<Value> Scalar, size_t Size>
  Extents(const std::array<Scalar, Size>& list, detail::Line line = detail::Line::here()) {
    reserve(Size);
    for (const Scalar& each : list) emplace_back(each, line);
  }
  // NOLINTEND(google-explicit-constructor)
};

namespace detail {
Value apply(const char* op, std::initializer_list<Operand> operands);
}

// Integers divide as by Python's // and %.
inline Value operator+(const Operand& a, const Operand& b) { return detail::apply("add", {a, b}); }
inline Value operator-(const Operand& a, const Operand& b) { return detail::apply("sub", {a, b}); }
inline Value operator*(const Operand& a, const Operand& b) { return detail::apply("mul", {a, b}); }
inline Value operator/(const Operand& a, const Operand& b) { return detail::apply("div", {a, b}); }
inline Value operator%(const Operand& a, const Operand& b) { return detail::apply("mod", {a, b}); }
inline Value operator&(const Operand& a, const Operand& b) {
  return detail::apply("bitand", {a, b});
}
inline Value operator|(const Operand& a, const Operand& b) {
  return detail::apply("bitor", {a, b});
}
inline Value operator^(const Operand& a, const Operand& b) {
  return detail::apply("bitxor", {a, b});
}
inline Value operator<<(const Operand& a, const Operand& b) { return detail::apply("shl", {a, b}); }
inline Value operator>>(const Operand& a, const Operand& b) { return detail::apply("shr", {a, b}); }
inline Value operator==(const Operand& a, const Operand& b) { return detail::apply("eq", {a, b}); }
inline Value operator!=(const Operand& a, const Operand& b) { return detail::apply("ne", {a, b}); }
inline Value operator<(const Operand& a, const Operand& b) { return detail::apply("lt", {a, b}); }
inline Value operator<=(const Operand& a, const Operand& b) { return detail::apply("le", {a, b}); }
inline Value operator>(const Operand& a, const Operand& b) { return b < a; }
inline Value operator>=(const Operand& a, const Operand& b) { return b <= a; }
inline Value operator&&(const Operand& a, const Operand& b) { return detail::apply("and", {a, b}); }
inline Value operator||(const Operand& a, const Operand& b) { return detail::apply("or", {a, b}); }
inline Value operator-(const Operand& x) { return detail::apply("neg", {x}); }
inline Value operator!(const Operand& x) { return detail::apply("not", {x}); }
inline Value operator~(const Operand& x) { return detail::apply("bitnot", {x}); }

inline Value min(const Operand& a, const Operand& b) { return detail::apply("min", {a, b}); }
inline Value max(const Operand& a, const Operand& b) { return detail::apply("max", {a, b}); }
inline Value pow(const Operand& a, const Operand& b) { return detail::apply("pow", {a, b}); }
inline Value abs(const Operand& x) { return detail::apply("abs", {x}); }
inline Value exp(const Operand& x) { return detail::apply("exp", {x}); }
inline Value exp2(const Operand& x) { return detail::apply("exp2", {x}); }
inline Value expm1(const Operand& x) { return detail::apply("expm1", {x}); }
inline Value log(const Operand& x) { return detail::apply("log", {x}); }
inline Value log2(const Operand& x) { return detail::apply("log2", {x}); }
inline Value sqrt(const Operand& x) { return detail::apply("sqrt", {x}); }
inline Value rsqrt(const Operand& x) { return detail::apply("rsqrt", {x}); }
inline Value sin(const Operand& x) { return detail::apply("sin", {x}); }
inline Value cos(const Operand& x) { return detail::apply("cos", {x}); }
inline Value tanh(const Operand& x) { return detail::apply("tanh", {x}); }
inline Value erf(const Operand& x) { return detail::apply("erf", {x}); }
inline Value floor(const Operand& x) { return detail::apply("floor", {x}); }
inline Value ceil(const Operand& x) { return detail::apply("ceil", {x}); }
inline Value nearbyint(const Operand& x) { return detail::apply("rint", {x}); }
inline Value isnan(const Operand& x) { return detail::apply("isnan", {x}); }
inline Value fma(const Operand& a, const Operand& b, const Operand& c) {
  return detail::apply("fma", {a, b, c});
}
inline Value if_then_else(const Operand& condition, const Operand& a, const Operand& b) {
  return detail::apply("select", {condition, a, b});
}
Value ceildiv(const Operand& a, const Operand& b);
Value cast(const Operand& x, DataType type);
Value reinterpret(const Operand& x, DataType type);
Value infinity(DataType type, detail::Line line = detail::Line::here());
/// The greatest and the least finite value.
Value max_value(DataType type);
Value min_value(DataType type);

/// The value as it is now, as `name = x` is in Python.
Value let(const std::string& name, const Operand& x);
inline Value let(const Operand& x) { return let("value", x); }

}  // namespace smalti::v1::language
#pragma GCC visibility pop
