// What the analyzer knows, and how it learns it.
#include "arith/analyzer.h"

#include <algorithm>
#include <numeric>

#include "ir/limits.h"
#include "ir/walk.h"

namespace smalti {
namespace {

/// Only the innermost facts are tried, which keeps proofs cheap in deeply nested code.
constexpr size_t kFactsTried = 24;

/// If `term` of `sum` is a quotient by a constant: a sum without it that is >= 0 just when `sum`
/// is.
std::optional<Linear> without_division(const Linear& sum, const Term& term) {
  const auto& [atom, sign] = term;
  const int64_t step = atom.op() == Op::Div ? atom.arg(1).as_int().value_or(0) : 0;
  if (step <= 0 || step > INT32_MAX || std::abs(sum.constant()) > INT32_MAX ||
      std::abs(sign) != 1 || !atom.type().is_index())
    return std::nullopt;
  const Linear rest = sum - Linear::term(atom, sign);
  return rest * step + Linear::of(atom.arg(0)) * sign + Linear(sign > 0 ? 0 : step - 1);
}

}  // namespace

Analyzer::Analyzer(const Function& function, const Kernel& kernel) : thread_(kernel.thread) {
  const auto bind_size = [&](const Expr& size) {
    if (size.op() != Op::Variable) return;
    bind_bounds(size, {0, size.type() == kInt32 ? kInt32SizeLimit : Interval::kInfinity});
  };
  for (const Buffer& tensor : function.tensors()) {
    for (const Expr& extent : tensor->shape) bind_size(extent);
  }
  if (kernel.launch.processors.defined()) bind_bounds(kernel.launch.processors, {1, 1 << 16});
  assume(kernel.condition);
  for (size_t axis = 0; axis < kernel.grid.size(); ++axis) {
    if (kernel.block[axis].defined()) bind_range(kernel.block[axis], kernel.grid[axis]);
  }
  if (thread_.defined()) bind_range(thread_, kernel.threads);
}

Analyzer::Scope::Scope(Analyzer& analyzer)
    : analyzer_(analyzer), changes_(analyzer.changes_.size()), facts_(analyzer.facts_.size()) {}

Analyzer::Scope::~Scope() {
  for (; analyzer_.changes_.size() > changes_; analyzer_.changes_.pop_back()) {
    const auto& [variable, before] = analyzer_.changes_.back();
    analyzer_.variables_.find(variable->bits)->second = before;
  }
  while (analyzer_.facts_.size() > facts_) analyzer_.facts_.pop_back();
}

Analyzer::Known Analyzer::known(const Expr& variable) const {
  const auto found = variables_.find(variable->bits);
  return found == variables_.end() ? Known{Interval::of(variable.type())} : found->second;
}

void Analyzer::learn(const Expr& variable, Known value) {
  changes_.emplace_back(variable, known(variable));
  variables_[variable->bits] = value;
}

void Analyzer::bind_range(const Expr& variable, const Expr& extent) {
  const Expr end = simplify(extent);
  const int64_t most = std::min(bounds(end).high, Interval::of(variable.type()).high);
  learn(variable, {{0, most == Interval::kInfinity ? most : std::max<int64_t>(most - 1, 0)}});
  if (!end.as_int() && !end->reads_memory) {
    assume_non_negative(Linear::of(end) - Linear::of(variable) - Linear(1));
  }
}

void Analyzer::bind_bounds(const Expr& variable, Interval bounds) { learn(variable, {bounds}); }

void Analyzer::bind_value(const Expr& variable, const Expr& value) {
  if (variable.type().is_float()) return;
  learn(variable, {bounds(value), divisor(value)});
}

void Analyzer::assume_non_negative(const Linear& sum) {
  if (sum.is_constant()) return;
  for (const auto& [atom, coefficient] : sum.terms()) {
    if (!atom.type().is_index()) return;
    const Linear rest = sum - Linear::term(atom, coefficient);
    if (atom.op() == (coefficient > 0 ? Op::Min : Op::Max) && sum.terms().size() <= 3) {
      for (const Expr& arg : atom->args) assume_non_negative(rest + Linear::of(arg) * coefficient);
      break;
    }
    if (const auto plain = without_division(sum, {atom, coefficient})) {
      assume_non_negative(*plain);
      break;
    }
  }
  const auto& [atom, coefficient] = sum.terms()[0];
  if (sum.terms().size() > 1 || atom.op() != Op::Variable) {
    facts_.push_back(sum);
    return;
  }
  Known value = known(atom);
  if (coefficient > 0) {
    value.bounds.low = std::max(value.bounds.low, ceil_div(-sum.constant(), coefficient));
  } else {
    value.bounds.high = std::min(value.bounds.high, floor_div(sum.constant(), -coefficient));
  }
  if (value.bounds.low <= value.bounds.high) learn(atom, value);
}

void Analyzer::assume(const Expr& condition) {
  const bool negated = condition.op() == Op::Not;
  const Expr& test = negated ? condition.arg(0) : condition;
  if (test.op() == (negated ? Op::Or : Op::And)) {
    for (const Expr& part : test->args) assume(negated ? !part : part);
    return;
  }
  if (test.op() < Op::Eq || test.op() > Op::Le || test->reads_memory) return;
  if (!test.arg(0).type().is_index()) return;
  const Linear gap = Linear::of(test.arg(1)) - Linear::of(test.arg(0));
  if (test.op() == Op::Lt || test.op() == Op::Le) {
    const Linear slack = gap - Linear(test.op() == Op::Lt ? 1 : 0);
    assume_non_negative(negated ? slack * -1 - Linear(1) : slack);
  } else if ((test.op() == Op::Eq) != negated) {
    const Expr& left = test.arg(0);
    if (left.op() == Op::Mod && left.arg(0).op() == Op::Variable && test.arg(1).is_int(0)) {
      const int64_t step = left.arg(1).as_int().value_or(1);
      Known value = known(left.arg(0));
      if (step > 0 && step < (1 << 20) && value.divisor < (1 << 20)) {
        value.divisor = std::lcm(value.divisor, step);
      }
      learn(left.arg(0), value);
      return;
    }
    assume_non_negative(gap);
    assume_non_negative(gap * -1);
  }
}

void Analyzer::enter(const Stmt& stmt) {
  if (const auto* let = stmt.as<Let>()) {
    bind_value(let->variable, let->value);
  } else if (const auto* loop = stmt.as<For>()) {
    bind_range(loop->variable, loop->extent);
  } else if (const auto* parallel = stmt.as<Parallel>()) {
    for (size_t axis = 0; axis < parallel->variables.size(); ++axis) {
      bind_range(parallel->variables[axis], parallel->extents[axis]);
    }
  } else if (const auto* threads = stmt.as<Threads>(); threads != nullptr && thread_.defined()) {
    bind_bounds(thread_, {threads->range.first, threads->range.first + threads->range.count - 1});
  }
}

bool Analyzer::is_non_negative(const Linear& sum) const {
  if (bounds(sum).low >= 0) return true;
  if (facts_.empty()) return false;
  if (sum.terms().size() == 1) {
    const auto plain = without_division(sum, sum.terms()[0]);
    if (plain && is_non_negative(*plain)) return true;
  }
  const auto tried = static_cast<ptrdiff_t>(std::min(facts_.size(), kFactsTried));
  return std::any_of(facts_.rbegin(), facts_.rbegin() + tried, [&](const Linear& fact) {
    // Scale the fact so that it cancels one of the sum's terms.
    return std::any_of(fact.terms().begin(), fact.terms().end(), [&](const Term& term) {
      const int64_t scale = sum.coefficient(term.atom) / term.coefficient;
      return scale > 0 && scale < (1 << 24) && bounds(sum - fact * scale).low >= 0;
    });
  });
}

Stmt map_bodies_in_context(const Stmt& stmt, Analyzer& analyzer,
                           const std::function<Block(const Block&)>& rewriter) {
  const auto* branch = stmt.as<If>();
  bool first = true;
  return map_bodies(stmt, [&](const Block& body) {
    const Analyzer::Scope scope(analyzer);
    if (branch != nullptr) analyzer.assume(first ? branch->condition : !branch->condition);
    analyzer.enter(stmt);
    first = false;
    return rewriter(body);
  });
}

Block rewrite_in_context(const Block& block, Analyzer& analyzer,
                         const std::function<void(const Stmt&, Block&)>& rewriter) {
  const Analyzer::Scope scope(analyzer);
  const auto descend = [&](const Block& body) {
    return rewrite_in_context(body, analyzer, rewriter);
  };
  Block result;
  for (const Stmt& stmt : block) {
    rewriter(map_bodies_in_context(stmt, analyzer, descend), result);
    if (stmt.kind() == StmtKind::Let) analyzer.enter(stmt);
  }
  return result;
}

}  // namespace smalti
