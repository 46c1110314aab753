// The language. Each function means what docs/language.md says of its namesake in Python.
//
//   namespace T = smalti::language;
//   const auto doubler = T::prim_func("doubler", [] {
//     const auto n = T::dynamic("n");
//     const auto x = T::Tensor("x", {n}, T::float32);
//     for (auto block : T::Kernel(T::ceildiv(n, 256)))
//       for (auto i : T::Parallel(256)) x(block * 256 + i) *= 2;
//   });
//
// The C++ runs once, and records the program. So a `for` over one of these blocks has one turn.
#pragma once

#include <array>
#include <concepts>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "smalti/tensor.h"

#pragma GCC visibility push(default)
namespace smalti::v1::language {

using namespace types;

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

// ---- Scalars.

/// A scalar of the kernel. One that reads memory must be used before the next store or loop, or
/// else be kept by `let`. It cannot be assigned to: `alloc_var` makes a variable.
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

  DataType dtype() const;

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

  Value value;
  detail::Line line;
};

namespace detail {
Value apply(const char* op, const std::vector<Operand>& operands);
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
inline Value if_then_else(const Operand& condition, const Operand& a, const Operand& b) {
  return detail::apply("select", {condition, a, b});
}
Value ceildiv(const Operand& a, const Operand& b);
Value cast(const Operand& x, DataType type);
Value reinterpret(const Operand& x, DataType type);
/// The value as it is now, as `name = x` is in Python.
Value let(const Operand& x);
Value get_thread_binding(detail::Line line = detail::Line::here());

// ---- Buffers.

/// An element of a buffer: a value, a place to store to, or the origin of a tile operation.
class Element : public Value {
 public:
  Element(const Element&) = default;
  void operator=(const Operand& value) const;
  void operator=(const Element& value) const;
  void operator+=(const Operand& value) const { *this = Operand(*this + value, value.line); }
  void operator-=(const Operand& value) const { *this = Operand(*this - value, value.line); }
  void operator*=(const Operand& value) const { *this = Operand(*this * value, value.line); }
  void operator/=(const Operand& value) const { *this = Operand(*this / value, value.line); }

 private:
  friend detail::Access;
  explicit Element(const Value& load) : Value(load) {}
};

class Buffer {
 public:
  template <typename... Rest>
  Element operator()(const Operand& first, const Rest&... rest) const {
    return at({first, Operand(rest, first.line)...});
  }
  Element at(const std::vector<Operand>& indices, detail::Line line = detail::Line::here()) const;

 private:
  friend detail::Access;
  explicit Buffer(std::shared_ptr<const detail::BufferState> state) : state_(std::move(state)) {}

  std::shared_ptr<const detail::BufferState> state_;
};

/// A variable of each thread. Reading it gives what it holds then.
class Variable {
 public:
  explicit Variable(const Buffer& cell) : cell_(cell) {}
  Variable(const Variable&) = delete;

  operator Value() const { return cell_(0); }  // NOLINT(google-explicit-constructor)
  void operator=(const Operand& value) const { cell_(0) = value; }
  void operator=(const Variable& value) const { cell_(0) = value; }
  void operator+=(const Operand& value) const { cell_(0) += value; }
  void operator-=(const Operand& value) const { cell_(0) -= value; }
  void operator*=(const Operand& value) const { cell_(0) *= value; }
  void operator/=(const Operand& value) const { cell_(0) /= value; }

 private:
  Buffer cell_;
};

/// An operand of a tile operation: a whole buffer; an element, from which the other operand's
/// extents are taken; or a box.
struct Region {
  // NOLINTBEGIN(google-explicit-constructor)
  Region(const Buffer& whole, detail::Line line = detail::Line::here())
      : whole{whole}, line(line) {}
  Region(const Element& origin, detail::Line line = detail::Line::here())
      : origin{origin}, line(line) {}
  // NOLINTEND(google-explicit-constructor)
  Region(const Element& origin, std::vector<Operand> extents,
         detail::Line line = detail::Line::here())
      : origin{origin}, extents(std::move(extents)), line(line) {}

 private:
  friend detail::Access;
  std::optional<Buffer> whole;
  std::optional<Element> origin;
  std::vector<Operand> extents;
  detail::Line line;
};

using Extents = std::vector<Operand>;

// Each of these declares the function's next parameter. `empty` is one that a call returns.
Buffer Tensor(const std::string& name, const Extents& shape, DataType type,
              detail::Line line = detail::Line::here());
Buffer StridedTensor(const std::string& name, const Extents& shape, const Extents& strides,
                     DataType type, detail::Line line = detail::Line::here());
Buffer empty(const std::string& name, const Extents& shape, DataType type,
             detail::Line line = detail::Line::here());
Value Scalar(const std::string& name, DataType type, detail::Line line = detail::Line::here());
/// A size that is read from the tensors on each call.
Value dynamic(const std::string& name, DataType type = int32);

Buffer alloc_shared(const Extents& shape, DataType type, detail::Line line = detail::Line::here());
Buffer alloc_fragment(const Extents& shape, DataType type,
                      detail::Line line = detail::Line::here());
Buffer alloc_local(const Extents& shape, DataType type, detail::Line line = detail::Line::here());
Buffer alloc_global(const Extents& shape, DataType type, detail::Line line = detail::Line::here());
Variable alloc_var(DataType type, const Operand& initial = 0);

// ---- Blocks.

namespace detail {

std::vector<Value> begin_kernel(const Extents& grid, int threads);
std::vector<Value> begin_parallel(const Extents& extents);
Value begin_loop(const Operand& start, const Operand& stop, bool unrolled, int stages);
int open_blocks();
void end_block(int depth);

/// A range of one turn, which ends the block that has just begun. It is its own iterator.
template <typename Indices>
class [[nodiscard]] Block {
 public:
  explicit Block(const Indices& indices) : indices_(indices) {}

  Block begin() const { return *this; }
  std::default_sentinel_t end() const { return {}; }
  Indices operator*() const { return indices_; }
  void operator++() { end_block(std::exchange(depth_, 0)); }
  bool operator!=(std::default_sentinel_t /*end*/) const { return depth_ > 0; }

 private:
  Indices indices_;
  int depth_ = open_blocks();
};

/// Its turn gives a Value, or an array of them.
template <size_t... Axes>
auto block_of(const std::vector<Value>& indices, std::index_sequence<Axes...> /*axes*/) {
  if constexpr (sizeof...(Axes) == 1) {
    return Block(indices[0]);
  } else {
    return Block(std::array{indices[Axes]...});
  }
}

}  // namespace detail

struct KernelOptions {
  int threads = 128;
};

inline auto Kernel(const Operand& x, KernelOptions options = {}) {
  return detail::block_of(detail::begin_kernel({x}, options.threads),
                          std::make_index_sequence<1>());
}
inline auto Kernel(const Operand& x, const Operand& y, KernelOptions options = {}) {
  return detail::block_of(detail::begin_kernel({x, y}, options.threads),
                          std::make_index_sequence<2>());
}
inline auto Kernel(const Operand& x, const Operand& y, const Operand& z,
                   KernelOptions options = {}) {
  return detail::block_of(detail::begin_kernel({x, y, z}, options.threads),
                          std::make_index_sequence<3>());
}

template <typename... Rest>
auto Parallel(const Operand& first, const Rest&... rest) {
  return detail::block_of(detail::begin_parallel({first, Operand(rest, first.line)...}),
                          std::make_index_sequence<1 + sizeof...(Rest)>());
}

struct PipelineOptions {
  int num_stages = 0;
};

inline auto Pipelined(const Operand& extent, PipelineOptions options = {}) {
  return detail::Block(detail::begin_loop(0, extent, false, options.num_stages));
}
inline auto serial(const Operand& start, const Operand& stop) {
  return detail::Block(detail::begin_loop(start, stop, false, 0));
}
inline auto serial(const Operand& extent) { return serial(0, extent); }
inline auto unroll(const Operand& extent) {
  return detail::Block(detail::begin_loop(0, extent, true, 0));
}

void If(const Operand& condition, const std::function<void()>& then,
        const std::function<void()>& otherwise = {});

// ---- Tile operations.

enum class GemmWarpPolicy : uint8_t { Square, FullRow, FullCol };

struct GemmOptions {
  bool transpose_A = false;
  bool transpose_B = false;
  GemmWarpPolicy policy = GemmWarpPolicy::Square;
  bool clear_accum = false;
};

struct ReduceOptions {
  int dim = -1;
  bool clear = true;
};

void copy(const Region& source, const Region& destination);
void fill(const Region& destination, const Operand& value);
inline void clear(const Region& destination) { fill(destination, 0); }
void gemm(const Region& a, const Region& b, const Region& c, GemmOptions options = {});
void reduce_sum(const Region& source, const Region& destination, ReduceOptions options = {});
void reduce_max(const Region& source, const Region& destination, ReduceOptions options = {});
void reduce_min(const Region& source, const Region& destination, ReduceOptions options = {});
void cumsum(const Region& source, const Region& destination, int dim = 0);
void atomic_add(const Element& destination, const Operand& value);
void use_swizzle(int panel_size, detail::Line line = detail::Line::here());

// ---- Functions.

class PrimFunc {
 public:
  /// Its IR.
  std::string script() const;

 private:
  friend detail::Access;
  explicit PrimFunc(std::shared_ptr<const detail::FunctionState> state)
      : state_(std::move(state)) {}

  std::shared_ptr<const detail::FunctionState> state_;
};

/// Runs `body`, and records what it does with the functions above.
PrimFunc prim_func(const std::string& name, const std::function<void()>& body,
                   detail::Line line = detail::Line::here());

}  // namespace smalti::v1::language
#pragma GCC visibility pop
