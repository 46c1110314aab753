#include "cuda/pipeline/owners.h"

#include <algorithm>

#include "ir/walk.h"
#include "layout/layout.h"

namespace smalti::cuda {
namespace {

/// Each other term must be a multiple of the digit's period, or be fixed, or stay below its stride.
std::optional<IndexDigit> find_digit(const Linear& index, const Term& digit, const ExprSet& fixed,
                                     const Analyzer& analyzer) {
  constexpr int64_t kLargest = 1 << 24;
  const int64_t stride = index.coefficient(digit.atom);
  if (stride <= 0 || stride > kLargest) return std::nullopt;
  const int64_t period = stride * digit.coefficient;
  Linear origin;
  Linear below(index.constant());
  for (const auto& [atom, coefficient] : index.terms()) {
    if (same(atom, digit.atom) ||
        coefficient % period * (analyzer.divisor(atom) % period) % period == 0) {
      continue;
    }
    const bool changes = atom->reads_memory || contains(atom, [&](const Expr& node) {
                           return node.op() == Op::Variable && !fixed.contains(node);
                         });
    Linear& part = changes ? below : origin;
    part = part + Linear::term(atom, coefficient);
  }
  const Interval reach = analyzer.bounds(below);
  const int64_t carry = floor_div(reach.low, stride);
  if (!reach.is_finite() || floor_div(reach.high, stride) != carry) return std::nullopt;
  origin = origin + Linear(floor_mod(carry, digit.coefficient) * stride);
  return IndexDigit{0, stride, digit.coefficient, origin.to_expr(kInt64)};
}

}  // namespace

std::optional<std::vector<IndexDigit>> digits_in_index(const Expr& element, const Expr& number,
                                                       int64_t count, const ExprSet& fixed,
                                                       Analyzer& analyzer) {
  const Analyzer::Scope scope(analyzer);
  std::vector<Term> digits;  // With their extents.
  Expr spelt = 0;
  int64_t place = 1;
  for (const Digit& prime : split_into_primes({{count}})) {
    digits.push_back({variable("digit"), prime.extent});
    analyzer.bind_range(digits.back().atom, prime.extent);
    spelt = spelt + digits.back().atom * place;
    place *= prime.extent;
  }
  std::vector<Linear> indices;
  for (const Expr& index : element->args)
    indices.push_back(Linear::of(analyzer.simplify(substitute(index, {{number, spelt}}))));
  std::vector<IndexDigit> found;
  for (const Term& digit : digits) {
    std::optional<IndexDigit> read;
    for (size_t axis = 0; axis < indices.size() && !read; ++axis) {
      read = find_digit(indices[axis], digit, fixed, analyzer);
      if (read) read->axis = axis;
    }
    if (!read) return std::nullopt;
    found.push_back(*read);
  }
  return found;
}

}  // namespace smalti::cuda
