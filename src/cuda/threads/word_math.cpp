#include "cuda/threads/word_math.h"

#include <algorithm>
#include <bit>
#include <span>

#include "passes/bit_fields.h"

namespace smalti::cuda {
namespace {

/// Where a bit of a value comes from. It is zero if there is no source.
struct Bit {
  Expr source;
  int place = 0;

  bool is(const Bit& other, int further = 0) const {
    return source.defined() && other.source.defined() && same(source, other.source) &&
           place == other.place + further;
  }
};

/// A value, extended to a word as its type extends.
using Bits = std::array<Bit, kWord>;

Bits extended(Bits bits, DataType type) {
  std::fill(bits.begin() + type.bits, bits.end(), type.is_signed() ? bits[type.bits - 1] : Bit{});
  return bits;
}

Bits whole(const Expr& source, int start, DataType type) {
  Bits bits;
  for (int i = 0; i < kWord; ++i) bits[i] = {source, start + i};
  return extended(bits, type);
}

Bits opaque(const Expr& value) { return whole(cast(kUInt32, code_of(value)), 0, value.type()); }

Bits shifted_right(const Bits& bits, int64_t count, const Bit& fill) {
  Bits result;
  for (int64_t i = 0; i < kWord; ++i) {
    result[i] = i + count < 0 ? Bit{} : (i + count < kWord ? bits[i + count] : fill);
  }
  return result;
}

Bits masked(Bits bits, int64_t mask) {
  for (int i = 0; i < kWord; ++i) bits[i] = (mask >> i & 1) != 0 ? bits[i] : Bit{};
  return bits;
}

Bits trace(const Expr& value);

std::optional<Bits> trace_by_constant(Op op, const Expr& value, int64_t constant) {
  if ((op == Op::Div || op == Op::Mod) && is_power_of_two(constant)) {
    return op == Op::Div
               ? trace_by_constant(Op::ShiftRight, value, std::countr_zero<uint64_t>(constant))
               : trace_by_constant(Op::BitAnd, value, constant - 1);
  }
  if (op == Op::BitAnd) return masked(trace(value), constant);
  if (op == Op::ShiftLeft) return shifted_right(trace(value), -(constant & 31), {});
  if (op != Op::ShiftRight) return std::nullopt;
  const Bits bits = trace(value);
  return shifted_right(bits, constant & 31, value.type().is_signed() ? bits.back() : Bit{});
}

std::optional<Bits> trace_operation(const Expr& value) {
  const DataType from = value.arg(0).type();
  if (from.bits > kWord || from.is_bool()) return std::nullopt;
  if (value.op() == Op::Reinterpret) return trace(value.arg(0));
  if (!from.is_integer() || !value.type().is_integer()) return std::nullopt;
  if (value.op() == Op::Cast) return trace(value.arg(0));
  if (value->args.size() != 2) return std::nullopt;
  if (const auto constant = value.arg(1).as_int())
    return trace_by_constant(value.op(), value.arg(0), *constant);
  if (value.op() != Op::BitOr) return std::nullopt;
  Bits bits = trace(value.arg(0));
  const Bits more = trace(value.arg(1));
  for (int i = 0; i < kWord; ++i) {
    if (bits[i].source.defined() && more[i].source.defined()) return std::nullopt;
    if (more[i].source.defined()) bits[i] = more[i];
  }
  return bits;
}

/// For a value of at most 32 bits.
Bits trace(const Expr& value) {
  if (value.op() >= Op::Cast) {
    const std::optional<Bits> bits = trace_operation(value);
    return bits ? extended(*bits, value.type()) : opaque(value);
  }
  if (value.op() != Op::Load || value->buffer->scope != Scope::Local) return opaque(value);
  const Buffer& array = storage_of(value->buffer);
  const auto index = value.arg(0).as_int();
  if (!index || static_shape(array)[0] * array->type.bits % kWord != 0) return opaque(value);
  return whole(address(array, {0}), static_cast<int>(*index) * value.type().bits, value.type());
}

}  // namespace

Buffer WordMath::words_of(const Buffer& array) {
  Buffer& words = words_[array];
  if (!words)
    words = make_view(array, kUInt32, {static_shape(array)[0] * array->type.bits / kWord});
  return words;
}

WordMath::Field WordMath::field_of(const Expr& value) {
  const Bits bits = trace(value);
  int count = 0;
  while (count < kWord && bits[count].is(bits[0], count)) ++count;
  const auto above = std::span(bits).subspan(count);
  const bool is_signed =
      count > 0 && value.type().is_signed() &&
      std::ranges::all_of(above, [&](const Bit& b) { return b.is(bits[count - 1]); });
  if (count > 0 &&
      (is_signed || std::ranges::none_of(above, [](const Bit& b) { return b.source.defined(); }))) {
    return {bits[0].source, bits[0].place, count, is_signed};
  }
  return {opaque(value)[0].source, 0, value.type().bits, value.type().is_signed()};
}

WordMath::Field WordMath::all_bits(const Expr& value) {
  const Field field = field_of(value);
  const int bits = value.type().bits;
  return field.bits == bits ? field : Field{opaque(value)[0].source, 0, bits};
}

Expr WordMath::compute(const std::string& instruction, std::vector<Expr> operands) {
  auto& known = results_[instruction];
  for (const auto& [given, result] : known) {
    if (std::ranges::equal(given, operands, same)) return result;
  }
  const Expr result = address(state_.kernel.allocate("pair", kUInt32, Scope::Local, {1}), {0});
  known.emplace_back(operands, load(result));
  operands.insert(operands.begin(), result);
  out_.push_back(issue(location_, instruction, std::move(operands)));
  return load(result);
}

WordMath::Window WordMath::word_with(const Field& field) {
  if (field.source.op() != Op::Address) return {field.source, field.start};
  const Buffer words = words_of(field.source->buffer);
  const Window first{load(words, {field.start / kWord}), field.start % kWord};
  if (first.place + field.bits <= kWord) return first;
  const Expr next = load(words, {field.start / kWord + 1});
  return {compute("pick_bytes", {first.word, next, word_constant(0x5432)}), first.place - kHalf};
}

}  // namespace smalti::cuda
