#include "ir/op.h"

#include <array>

namespace smalti {
namespace {

struct OpInfo {
  std::string_view name;
  int arity;
};

constexpr std::array<OpInfo, static_cast<size_t>(Op::Fma) + 1> kOps{{
    {"constant", 0},    {"variable", 0}, {"load", 0},     {"address", 0},  {"cast", 1},
    {"reinterpret", 1}, {"select", 3},   {"add", 2},      {"sub", 2},      {"mul", 2},
    {"div", 2},         {"mod", 2},      {"truncdiv", 2}, {"truncmod", 2}, {"min", 2},
    {"max", 2},         {"neg", 1},      {"abs", 1},      {"bitand", 2},   {"bitor", 2},
    {"bitxor", 2},      {"bitnot", 1},   {"shl", 2},      {"shr", 2},      {"popcount", 1},
    {"clz", 1},         {"eq", 2},       {"ne", 2},       {"lt", 2},       {"le", 2},
    {"and", 2},         {"or", 2},       {"not", 1},      {"isnan", 1},    {"isinf", 1},
    {"exp", 1},         {"exp2", 1},     {"exp10", 1},    {"expm1", 1},    {"log", 1},
    {"log2", 1},        {"log10", 1},    {"log1p", 1},    {"sqrt", 1},     {"rsqrt", 1},
    {"sin", 1},         {"cos", 1},      {"tan", 1},      {"asin", 1},     {"acos", 1},
    {"atan", 1},        {"sinh", 1},     {"cosh", 1},     {"tanh", 1},     {"erf", 1},
    {"floor", 1},       {"ceil", 1},     {"trunc", 1},    {"round", 1},    {"rint", 1},
    {"pow", 2},         {"atan2", 2},    {"copysign", 2}, {"fma", 3},
}};
static_assert(kOps.back().name == "fma", "the table follows the order of Op");

}  // namespace

std::string_view op_name(Op op) { return kOps[static_cast<size_t>(op)].name; }

int op_arity(Op op) { return kOps[static_cast<size_t>(op)].arity; }

std::optional<Op> parse_op(std::string_view name) {
  for (size_t i = 0; i < kOps.size(); ++i) {
    if (kOps[i].name == name) return static_cast<Op>(i);
  }
  return std::nullopt;
}

}  // namespace smalti
