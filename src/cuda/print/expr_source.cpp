#include "cuda/print/expr_source.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "arith/linear.h"
#include "cuda/kernel_state.h"
#include "cuda/print/native_halves.h"
#include "ir/walk.h"

namespace smalti::cuda {
namespace {

// How tightly an expression's text binds.
constexpr int kLoose = 0;
constexpr int kSum = 1;
constexpr int kProduct = 2;
constexpr int kTight = 3;

int level_of(const Expr& expr) {
  if (expr.op() <= Op::Load) return kTight;
  if (expr.op() == Op::Cast || is_float_function(expr.op())) return kTight;
  if (expr.type().bits < 32) return kLoose;
  if (expr.op() == Op::Add || expr.op() == Op::Sub) return kSum;
  return expr.op() == Op::Mul ? kProduct : kLoose;
}

const char* symbol_of(Op op) {
  switch (op) {
    case Op::Add:
      return "+";
    case Op::Sub:
      return "-";
    case Op::Mul:
      return "*";
    case Op::Div:
    case Op::TruncDiv:
      return "/";
    case Op::Mod:
    case Op::TruncMod:
      return "%";
    case Op::BitAnd:
      return "&";
    case Op::BitOr:
      return "|";
    case Op::BitXor:
      return "^";
    case Op::ShiftLeft:
      return "<<";
    case Op::ShiftRight:
      return ">>";
    case Op::Eq:
      return "==";
    case Op::Ne:
      return "!=";
    case Op::Lt:
      return "<";
    case Op::Le:
      return "<=";
    case Op::And:
      return "&&";
    case Op::Or:
      return "||";
    default:
      internal_error(std::string(op_name(op)) + " has no CUDA spelling");
  }
}

std::string literal(const Scalar& value) {
  const DataType type = value.type;
  if (type.is_bool()) return value.bits != 0 ? "true" : "false";
  if (type == kFloat32 || type == kFloat64) {
    const double number = value.as_double();
    if (!std::isfinite(number)) {
      return fmt::format(fmt::runtime(type == kFloat32 ? "__uint_as_float({:#x}u)"
                                                       : "__longlong_as_double({:#x}ull)"),
                         value.bits);
    }
    std::string text =
        type == kFloat32 ? fmt::to_string(static_cast<float>(number)) : fmt::to_string(number);
    if (text.find_first_of(".e") == std::string::npos) text += ".0";
    if (type == kFloat32) text += "f";
    return std::signbit(number) ? "(" + text + ")" : text;
  }
  if (type == kUInt32) return fmt::format("{}u", value.bits);
  const int64_t number = value.as_int();
  if (type.is_index() && number != lowest_value(type).as_int()) {
    return fmt::format(fmt::runtime(number < 0 ? "({}{})" : "{}{}"), number,
                       type == kInt64 ? "ll" : "");
  }
  return fmt::format("({}){:#x}ull", c_type(type), value.bits);
}

}  // namespace

ExprSource::ExprSource(const Kernel& kernel, const BufferSet& constants, bool approximate,
                       std::set<std::string>& called)
    : kernel_(kernel), constants_(constants), approximate_(approximate), called_(called) {
  for (const Buffer& each : kernel.buffers) {
    if (each->scope == Scope::Local && each->type.is_bool() && static_shape(each)[0] == 1)
      flags_.insert(each);
  }
  visit_exprs(kernel.body, [&](const Expr& node) {
    if (node->buffer && node->buffer->base) flags_.erase(storage_of(node->buffer));
  });
  visit(kernel.body, [&](const Stmt& stmt) {
    if (stmt.kind() != StmtKind::Store) {
      for_each_expr(stmt, [&](const Expr& expr) {
        if (expr.op() == Op::Address) flags_.erase(storage_of(expr->buffer));
      });
    }
    const auto* loop = stmt.as<For>();
    if (loop != nullptr && loop->kind == LoopKind::Unrolled && loop->extent.as_int())
      unrolled_[loop->variable] = *loop->extent.as_int();
    const Issue* move = as_issue(stmt, Meaning::Move);
    if (move == nullptr || move->instruction->bytes < 4)
      move = as_issue(stmt, Meaning::ConvertPair);
    if (move == nullptr || move->instruction->operands[0].type == kFloat8E4M3) return;
    const Buffer& array = move->operands[0]->buffer;
    if (array->scope == Scope::Local && !array->base &&
        static_shape(array)[0] * array->type.bytes() % 4 == 0)
      loaded_wide_.insert(array);
  });
}

std::string c_type(DataType type) {
  if (type.is_bool()) return "bool";
  if (type == kFloat32) return "float";
  if (type == kFloat64) return "double";
  if (type == kUInt32) return "unsigned";
  const std::string sign = type.is_signed() ? "" : "unsigned ";
  if (type.bits <= 8) return type.is_signed() ? "signed char" : "unsigned char";
  if (type.bits == 16) return sign + "short";
  return sign + (type.bits == 32 ? "int" : "long long");
}

std::string ExprSource::element_type(const Buffer& buffer) const {
  return flags_.contains(buffer) ? "int" : c_type(buffer->type);
}

std::string ExprSource::call(const std::string& function, const std::string& arguments) {
  called_.insert(function);
  return fmt::format("{}({})", function, arguments);
}

std::string ExprSource::operand(const Expr& expr, int level) {
  return level_of(expr) >= level ? text(expr) : "(" + text(expr) + ")";
}

std::string ExprSource::arguments(const Expr& expr) {
  std::string list;
  for (const Expr& arg : expr->args) list += (list.empty() ? "" : ", ") + text(arg);
  return list;
}

std::string ExprSource::element(const Expr& expr) {
  const Buffer& storage = storage_of(expr->buffer);
  std::string array = names_.of(storage);
  if (expr->buffer->type != storage->type)
    array = fmt::format("(({}*){})", c_type(expr->buffer->type), array);
  return fmt::format("{}[{}]", array, text(expr.arg(0)));
}

std::string ExprSource::address(const Expr& expr) {
  const Buffer& storage = storage_of(expr->buffer);
  if (storage->scope == Scope::Parameter) return "(unsigned long long)&" + names_.of(storage);
  if (storage->scope != Scope::Shared) return "(unsigned long long)&" + element(expr);
  const Expr offset =
      expr.arg(0) * expr->buffer->type.bytes() + kernel_.launch.shared_offsets.at(storage);
  return "shared_base + " + operand(cast(kInt32, offset), kProduct);
}

namespace {

/// Of `uint32(uint64(a) * uint64(b) >> 32)`. Written so, ptxas adds a carry that is always zero.
std::optional<std::pair<Expr, Expr>> factors_of_high_word(const Expr& expr) {
  const Expr& shifted = expr.arg(0);
  if (expr.type() != kUInt32 || shifted.type() != kUInt64 || shifted.op() != Op::ShiftRight ||
      !shifted.arg(1).is_int(32) || shifted.arg(0).op() != Op::Mul)
    return std::nullopt;
  const auto is_word = [](const Expr& wide) {
    return wide.op() == Op::Constant ? wide->bits >> 32 == 0
                                     : wide.op() == Op::Cast && wide.arg(0).type() == kUInt32;
  };
  const auto word = [](const Expr& wide) {
    return wide.op() == Op::Cast ? wide.arg(0) : cast(kUInt32, wide);
  };
  const Expr& product = shifted.arg(0);
  if (!std::ranges::all_of(product->args, is_word)) return std::nullopt;
  return std::pair(word(product.arg(0)), word(product.arg(1)));
}

}  // namespace

std::string ExprSource::in_halves(DataType type, const Expr& value) {
  if (value.op() == Op::Cast) return text(value.arg(0));
  if (value.op() == Op::Constant) return text(cast(type, value));
  const std::string first = in_halves(type, value.arg(0));
  constexpr std::array kOps{Op::Add, Op::Sub, Op::Mul, Op::Min, Op::Max, Op::Abs, Op::Neg};
  const char symbol = "+-*<>|~"[std::ranges::find(kOps, value.op()) - kOps.begin()];
  const std::string second = value->args.size() > 1 ? in_halves(type, value.arg(1)) : "0";
  return call(type == kFloat16 ? "half_math" : "brain_math",
              fmt::format("{}, '{}', {}", first, symbol, second));
}

std::string ExprSource::conversion(const Expr& expr) {
  const DataType to = expr.type();
  const DataType from = expr.arg(0).type();
  const auto emulated = [&](const char* function, DataType type) {
    called_.insert(function);
    const uint64_t top = highest_value(type).bits - (type.specials == Specials::Ieee ? 1 : 0);
    return fmt::format("{}<{}, {}, {}>({})", function, type.exponent_bits, type.mantissa_bits(),
                       top, text(expr.arg(0)));
  };
  if (from.is_float() && from.is_emulated()) return emulated("from_small_float", from);
  if (to.is_float() && to.is_emulated()) return emulated("to_small_float", to);
  // A half that is first taken out of its word costs a second instruction.
  const Expr& narrow = expr.arg(0);
  if ((from == kBFloat16 || from == kFloat8E4M3) && narrow.op() == Op::Load &&
      loaded_wide_.contains(narrow->buffer)) {
    return call(from == kBFloat16 ? "widen_paired" : "widen_float8",
                names_.of(narrow->buffer) + ", " + text(narrow.arg(0)));
  }
  if (is_native_in(to, expr.arg(0))) return in_halves(to, expr.arg(0));
  if ((from == kBFloat16 || from == kFloat16) && narrow.op() == Op::Cast &&
      !is_native_in(from, narrow.arg(0)))
    return call("round_to_" + from.name(), text(narrow.arg(0)));
  if (from.is_narrow_float()) return call("from_" + from.name(), text(expr.arg(0)));
  if (to.is_narrow_float()) return call("to_" + to.name(), text(expr.arg(0)));
  if (const auto factors = factors_of_high_word(expr))
    return fmt::format("__umulhi({}, {})", text(factors->first), text(factors->second));
  if (!from.is_float() || !to.is_integer())
    return fmt::format("({}){}", c_type(to), operand(expr.arg(0), kTight));
  const std::string value = text(expr.arg(0));
  if (to.bits < 32) {
    return fmt::format("({})min(max(__{}2int_rz({}), {}), {})", c_type(to), c_type(from), value,
                       lowest_value(to).as_int(), highest_value(to).as_int());
  }
  return fmt::format("__{}2{}{}_rz({})", c_type(from), to.is_signed() ? "" : "u",
                     to.bits == 32 ? "int" : "ll", value);
}

std::string ExprSource::reinterpretation(const Expr& expr) {
  const DataType to = expr.type();
  const DataType from = expr.arg(0).type();
  std::string value = operand(expr.arg(0), kTight);
  if (from == kFloat32) value = "__float_as_uint(" + value + ")";
  if (from == kFloat64) value = "__double_as_longlong(" + value + ")";
  if (to == kFloat32) return "__uint_as_float(" + value + ")";
  if (to == kFloat64) return "__longlong_as_double(" + value + ")";
  return fmt::format("({}){}", c_type(to), value);
}

std::string ExprSource::infix(const Expr& expr) {
  const Op op = expr.op();
  const bool is_sum = op == Op::Add || op == Op::Sub;
  const int level = is_sum || gives_bool(op) ? kSum : kProduct;
  const std::string left = operand(expr.arg(0), level);
  return fmt::format("{} {} {}", left, symbol_of(op),
                     operand(expr.arg(1), gives_bool(op) ? level : level + 1));
}

std::string ExprSource::float_operation(const Expr& expr) {
  const bool is_single = expr.arg(0).type() == kFloat32;
  const auto library = [&](std::string_view name) {
    return fmt::format("{}{}({})", name, is_single ? "f" : "", arguments(expr));
  };
  if (approximate_ && is_single) {
    switch (expr.op()) {
      case Op::Div:
        return call("fast_divide", arguments(expr));
      case Op::Exp:
      case Op::Exp2:
      case Op::Sqrt:
      case Op::Tanh:
        return call(fmt::format("fast_{}", op_name(expr.op())), arguments(expr));
      case Op::Exp10:
      case Op::Log:
      case Op::Log2:
      case Op::Log10:
      case Op::Sin:
      case Op::Cos:
        return "__" + library(op_name(expr.op()));
      default:
        break;
    }
  }
  switch (expr.op()) {
    case Op::Mod:
      return call("float_mod", arguments(expr));
    case Op::TruncMod:
      return library("fmod");
    case Op::Min:
      return library("fmin");
    case Op::Max:
      return library("fmax");
    case Op::Abs:
      return library("fabs");
    case Op::Neg:
      return "-" + operand(expr.arg(0), kTight);
    case Op::IsNan:
    case Op::IsInf:
      return fmt::format("(bool){}({})", op_name(expr.op()), arguments(expr));
    default:
      return is_float_function(expr.op()) ? library(op_name(expr.op())) : infix(expr);
  }
}

std::string ExprSource::integer_operation(const Expr& expr) {
  const Op op = expr.op();
  const Expr& a = expr.arg(0);
  const DataType type = a.type();
  const char* wide = type.bits == 64 ? "ll" : "";
  switch (op) {
    case Op::Div:
    case Op::Mod: {
      if (!type.is_signed()) return infix(expr);
      const int64_t step = expr.arg(1).as_int().value_or(0);
      if (const Expr& b = expr.arg(1);
          type == kInt64 && b.op() == Op::Cast && b.arg(0).type() == kInt32)
        return call("divide_by_word",
                    fmt::format("{}, {}, {}", text(a), text(b.arg(0)), op == Op::Div));
      if (!is_power_of_two(step)) {
        return call(
            op == Op::Div ? "floor_div" : "floor_mod",
            fmt::format("({0})({1}), ({0})({2})", c_type(type), text(a), text(expr.arg(1))));
      }
      if (op == Op::Mod) return fmt::format("{} & {}", operand(a, kTight), step - 1);
      return fmt::format("{} >> {}", operand(a, kTight),
                         std::countr_zero(static_cast<uint64_t>(step)));
    }
    case Op::ShiftLeft:
    case Op::ShiftRight: {
      const std::string left = operand(a, kTight);
      const Expr count = cast(kInt32, expr.arg(1)) & (type.bits == 64 ? 63 : 31);
      return fmt::format("{} {} {}", left, symbol_of(op), operand(count, kTight));
    }
    case Op::Pow:
      return call("integer_power",
                  fmt::format("({0})({1}), ({0})({2})", c_type(type), text(a), text(expr.arg(1))));
    case Op::Min:
    case Op::Max:
      return fmt::format("{}({})", op_name(op), arguments(expr));
    case Op::Abs:
      return type.is_signed() ? fmt::format("{}abs({})", wide, text(a)) : text(a);
    case Op::Neg:
      return "-" + operand(a, kTight);
    case Op::BitNot:
      return "~" + operand(a, kTight);
    case Op::Not:
      return "!" + operand(a, kTight);
    case Op::Popcount:
    case Op::LeadingZeros: {
      const std::string bits = text(cast(DataType::unsigned_integer(type.bits), a));
      if (op == Op::Popcount) return fmt::format("({})__popc{}({})", c_type(type), wide, bits);
      return fmt::format("({})(__clz{}({}) - {})", c_type(type), wide, bits,
                         std::max(0, 32 - type.bits));
    }
    default:
      return infix(expr);
  }
}

bool ExprSource::is_better_eager(const Expr& choice) const {
  constexpr int kMostOperations = 6;
  bool converts = false;
  int operations = 0;
  const std::function<bool(const Expr&)> is_harmless = [&](const Expr& node) {
    if (node->buffer)
      return node.op() == Op::Load && !node.arg(0)->reads_memory &&
             node->buffer->scope == Scope::Local &&
             (loaded_wide_.contains(node->buffer) || node.arg(0).is_int(0));
    const Op op = node.op();
    converts =
        converts ||
        (op == Op::Cast && (node.type().is_narrow_float() || node.arg(0).type().is_narrow_float()));
    operations += op > Op::Reinterpret ? 1 : 0;
    return (op < Op::Div || op > Op::TruncMod) && !is_float_function(op) &&
           std::ranges::all_of(node->args, is_harmless);
  };
  return choice.type() == kFloat32 && is_harmless(choice.arg(1)) && is_harmless(choice.arg(2)) &&
         converts && operations <= kMostOperations;
}

std::string ExprSource::whole_value(const Expr& expr) {
  if (expr.op() != Op::Select) return text(expr);
  const Expr& otherwise = expr.arg(2);
  Expr wanted = bool_constant(true);
  Expr value = expr;
  for (; value.op() == Op::Select && same(value.arg(2), otherwise); value = Expr(value.arg(1)))
    wanted = wanted && value.arg(0);
  // The address is worked out whatever the condition.
  const auto may_fault = [](const Expr& node) {
    return node->buffer && (node->buffer->scope != Scope::Local || node.arg(0)->reads_memory);
  };
  if (otherwise.op() != Op::Constant || value.op() != Op::Load || value.type().is_bool() ||
      !constants_.contains(storage_of(value->buffer)) || contains(value.arg(0), may_fault)) {
    return text(expr);
  }
  called_.insert("load_if");
  // Until the wait for it, the previous kernel may write the tensor.
  return fmt::format("load_if<{}>({}, {}, {})", !kernel_.launch.starts_early,
                     without_branches(wanted), stepped_address(value), text(otherwise));
}

std::string ExprSource::without_branches(const Expr& condition) {
  const auto needs_guard = [](const Expr& node) {
    return node->buffer && (node->buffer->scope != Scope::Local || !node.arg(0).is_int(0));
  };
  const auto divides = [](const Expr& node) {
    return node.op() >= Op::Div && node.op() <= Op::TruncMod && !node.arg(1).as_int();
  };
  if (condition.op() != Op::And || contains(condition.arg(1), needs_guard) ||
      contains(condition.arg(1), divides))
    return operand(condition, kTight);
  return without_branches(condition.arg(0)) + " & " + without_branches(condition.arg(1));
}

std::string ExprSource::stepped_address(const Expr& load) {
  constexpr int64_t kLongestStep = 1 << 20;
  const Expr& index = load.arg(0);
  if (!index.type().is_index()) return "&" + element(load);
  const Linear whole = Linear::of(index);
  Linear steps(whole.constant());
  int64_t reach = std::abs(whole.constant());
  for (const auto& [atom, stride] : whole.terms()) {
    const auto counter = unrolled_.find(atom);
    if (counter == unrolled_.end() || std::abs(stride) > kLongestStep) continue;
    steps = steps + Linear::term(atom, stride);
    reach += std::abs(stride) * counter->second;
  }
  if (steps.is_constant() || reach > kLongestStep) return "&" + element(load);
  const Expr start = smalti::address(load->buffer, {(whole - steps).to_expr(index.type())});
  return fmt::format("&{} + {}", element(start), operand(steps.to_expr(), kProduct));
}

std::string ExprSource::text(const Expr& expr) {
  switch (expr.op()) {
    case Op::Constant:
      return literal(expr->value());
    case Op::Variable:
      return names_.of(expr);
    case Op::Load:
      // One access by elements would split the array's words, into a register for each element.
      if (expr.type().bits < 32 && !expr.type().is_bool() && loaded_wide_.contains(expr->buffer))
        return call("part_of_word", names_.of(expr->buffer) + ", " + text(expr.arg(0)));
      return (flags_.contains(expr->buffer) ? "(bool)" : "") + element(expr);
    case Op::Address:
      return address(expr);
    case Op::Cast:
      return conversion(expr);
    case Op::Reinterpret:
      return reinterpretation(expr);
    case Op::Select: {
      if (is_better_eager(expr)) return call("choose", arguments(expr));
      const std::string condition = operand(expr.arg(0), kTight);
      const std::string chosen = operand(expr.arg(1), kSum);
      return fmt::format("{} ? {} : {}", condition, chosen, operand(expr.arg(2), kSum));
    }
    default:
      break;
  }
  if (expr.arg(0).type().is_float()) return float_operation(expr);
  // C++ computes narrow integers in int, and the language wraps them.
  const bool wraps = expr.type().is_integer() && expr.type().bits < 32;
  return wraps ? fmt::format("({})({})", c_type(expr.type()), integer_operation(expr))
               : integer_operation(expr);
}

}  // namespace smalti::cuda
