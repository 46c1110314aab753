#include "interpret/semantics.h"

#include <fmt/format.h>

#include <array>
#include <cstdio>

namespace smalti::interpret {

Scalar convert(DataType type, const Scalar& value) {
  return evaluate(Op::Cast, type, std::span(&value, 1));
}

Scalar combine(Op op, const Scalar& a, const Scalar& b) {
  return evaluate(op, a.type, std::array{a, b});
}

Scalar atomic_result(AtomicOp op, const Scalar& old, const Scalar& value) {
  switch (op) {
    case AtomicOp::Add:
      return combine(Op::Add, old, value);
    case AtomicOp::Min:
      return combine(Op::Min, old, value);
    case AtomicOp::Max:
      return combine(Op::Max, old, value);
    case AtomicOp::And:
      return combine(Op::BitAnd, old, value);
    case AtomicOp::Or:
      return combine(Op::BitOr, old, value);
    case AtomicOp::Xor:
      return combine(Op::BitXor, old, value);
    case AtomicOp::Exchange:
      return value;
    case AtomicOp::Load:
      break;
  }
  return old;
}

int exchange_source(Exchange mode, int lane, int64_t operand, int width) {
  const int first = lane & ~(width - 1);
  const int amount = static_cast<int>(operand & 31);
  switch (mode) {
    case Exchange::Index:
      return first + (amount & (width - 1));
    case Exchange::Xor:
      return (lane ^ amount) < first + width ? lane ^ amount : lane;
    case Exchange::Up:
      return lane - amount >= first ? lane - amount : lane;
    case Exchange::Down:
      return lane + amount < first + width ? lane + amount : lane;
    case Exchange::Ballot:
      break;
  }
  return lane;
}

void print_line(const std::string& text, std::span<const Scalar> values) {
  std::string line = text;
  for (const Scalar& value : values) {
    if (value.type.is_float()) {
      line += fmt::format(" {:g}", value.as_double());
    } else if (value.type.is_signed()) {
      line += fmt::format(" {}", value.as_int());
    } else {
      line += fmt::format(" {}", value.bits);
    }
  }
  line += '\n';
  std::fwrite(line.data(), 1, line.size(), stdout);
  std::fflush(stdout);
}

}  // namespace smalti::interpret
