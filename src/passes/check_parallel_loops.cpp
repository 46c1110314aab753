// Looks for two iterations of a Parallel loop that conflict. Where it cannot prove that there are
// none, it runs a sample of the loop's points with every other value left as a symbol, and compares
// the elements that they touch. So each refusal comes with its two iterations.
#include "passes/check_parallel_loops.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "ir/printer.h"
#include "ir/reducers.h"
#include "ir/walk.h"
#include "passes/reach.h"

namespace smalti {
namespace {

/// The buffers at which two iterations of the loop may meet.
BufferSet doubtful_buffers(const Stmt& stmt, Analyzer& analyzer) {
  const Parallel& loop = *stmt.as<Parallel>();
  const BufferSet written = effects_of(stmt).writes;
  const std::vector<Reach> reaches = reaches_of({stmt}, analyzer, [&](const Buffer& buffer) {
    return buffer->scope != Scope::Local && written.contains(buffer);
  });
  std::vector<Expr> owners;
  for (size_t axis = 0; axis < loop.variables.size(); ++axis) {
    if (!loop.extents[axis].is_int(1)) owners.push_back(loop.variables[axis]);
  }
  const ExprSet moving = variables_defined_in({stmt});
  BufferSet doubtful;
  for (const Reach& write : reaches) {
    for (const Reach& other : reaches) {
      if (write.mention.writes && write.buffer() == other.buffer() &&
          !(write.mention.atomic && other.mention.atomic) && !doubtful.contains(write.buffer()) &&
          !meet_only_within(write, other, owners, moving)) {
        doubtful.insert(write.buffer());
      }
    }
  }
  return doubtful;
}

/// About `count` of the values below `extent`: those near either end, and the powers of two.
std::vector<int64_t> sample_of(const Expr& extent, int64_t count) {
  const int64_t size = extent.as_int().value_or(2);
  std::set<int64_t> values;
  for (int64_t i = 0; i < std::min(size, count / 2); ++i) values.insert({i, size - 1 - i});
  for (int64_t i = 1; count > 2 && i < size; i *= 2) values.insert(i);
  return {values.begin(), values.end()};
}

class Sampler {
 public:
  Sampler(const Stmt& stmt, BufferSet doubtful, Analyzer& analyzer)
      : loop_(*stmt.as<Parallel>()),
        doubtful_(std::move(doubtful)),
        written_(effects_of(stmt).writes),
        inner_(variables_defined_in({stmt})),
        analyzer_(analyzer) {}

  void run() {
    constexpr double kPoints = 128;
    const double each_axis = std::pow(kPoints, 1 / real(std::ssize(loop_.extents)));
    visit_points(std::max<int64_t>(2, static_cast<int64_t>(each_axis)));
  }

 private:
  struct Touch {
    Shape point;
    SourceLocation location;
    Expr value;  ///< What is stored; null for a read or an atomic.
    bool is_atomic = false;
    Expr condition;
  };

  void visit_points(int64_t count) {
    constexpr int kMostPoints = 512;
    const size_t axis = point_.size();
    if (axis == loop_.extents.size()) {
      ++points_;
      stored_.clear();
      run(loop_.body, bool_constant(true));
      return;
    }
    for (const int64_t value : sample_of(loop_.extents[axis], count)) {
      if (points_ >= kMostPoints) return;
      point_.push_back(value);
      values_[loop_.variables[axis]] = int_constant(loop_.variables[axis].type(), value);
      visit_points(count);
      point_.pop_back();
    }
  }

  Expr here(const Expr& expr) const { return analyzer_.simplify(substitute(expr, values_)); }

  /// Whether the expression means the same whichever iteration evaluates it.
  bool is_settled(const Expr& expr) const {
    return !contains(expr, [&](const Expr& node) {
      return node.op() == Op::Load ? written_.contains(storage_of(node->buffer))
                                   : node.op() == Op::Variable && inner_.contains(node);
    });
  }

  /// Whether a test only keeps an index below or above some size, as a guard at an edge does.
  bool is_edge_test(const Expr& test) const {
    if (test.op() == Op::And) return is_edge_test(test.arg(0)) && is_edge_test(test.arg(1));
    return (test.op() == Op::Lt || test.op() == Op::Le) && test.arg(0).type().is_index() &&
           !test->reads_memory && is_settled(test) &&
           !contains(test, [](const Expr& node) { return node.op() == Op::Mod; });
  }

  /// False once it is unknown whether the statements that follow run.
  bool run(const Block& block, const Expr& condition) {
    constexpr uint32_t kLongestValue = 256;
    for (const Stmt& stmt : block) {
      if (stmt.kind() == StmtKind::Break || stmt.kind() == StmtKind::Continue) return false;
      for_each_expr(stmt, [&](const Expr& expr) { note_reads(stmt, expr, condition); });
      if (const auto* let = stmt.as<Let>()) {
        const Expr value = here(let->value);
        values_[let->variable] = value->size <= kLongestValue ? value : let->variable;
      } else if (const auto* store = stmt.as<Store>()) {
        note(store->target, {point_, stmt.location(), here(store->value), false, condition});
      } else if (const auto* atomic = stmt.as<Atomic>()) {
        note(atomic->target, {point_, stmt.location(), {}, true, condition});
      } else if (const auto* branch = stmt.as<If>()) {
        if (!run(stmt, *branch, condition)) return false;
      } else if (const auto* loop = stmt.as<For>()) {
        values_[loop->variable] = int_constant(loop->variable.type(), 0);
        const Expr runs = here(loop->extent > 0);
        if (runs.is_int(1) || is_edge_test(runs)) run(loop->body, condition && runs);
      }
    }
    return true;
  }

  bool run(const Stmt& stmt, const If& branch, const Expr& condition) {
    const Expr test = here(branch.condition);
    if (const auto known = test.as_int())
      return run(*known != 0 ? branch.then_body : branch.else_body, condition);
    if (!uses_any(branch.condition, inner_) && is_settled(test)) {
      run(branch.then_body, condition && test);
      run(branch.else_body, condition && !test);
    } else if (is_edge_test(test)) {
      run(branch.then_body, condition && test);
    }
    return !leaves_early({stmt});
  }

  void note_reads(const Stmt& stmt, const Expr& expr, const Expr& condition) {
    if (!expr->reads_memory) return;
    if (is_lazy(expr.op())) {
      note_reads(stmt, expr.arg(0), condition);
      const auto known = here(expr.arg(0)).as_int();
      if (known && expr.op() == Op::Select) note_reads(stmt, expr.arg(2 - *known), condition);
      return;
    }
    for (const Expr& arg : expr->args) note_reads(stmt, arg, condition);
    if (expr.op() == Op::Load) note(expr, {point_, stmt.location(), {}, false, condition});
  }

  void note(const Expr& element, const Touch& touch) {
    if (!doubtful_.contains(element->buffer)) return;
    const Expr place = here(address(element->buffer, element->args));
    if (!is_settled(place) || is_outside(place)) return;
    const bool is_read = !touch.value.defined() && !touch.is_atomic;
    // Whoever else stored there stored the same value, or is refused for that.
    if (is_read && stored_.contains(place)) return;
    if (touch.value.defined()) stored_.insert(place);
    constexpr size_t kMostKept = 8;
    std::vector<Touch>& earlier = touches_[place];
    for (const Touch& other : earlier) {
      if (other.point != point_ && conflict(other, touch)) refuse(place, other, touch);
    }
    if (earlier.size() < kMostKept || !is_read) earlier.push_back(touch);
  }

  bool is_outside(const Expr& place) const {
    for (int axis = 0; axis < place->buffer->rank(); ++axis) {
      const Expr& index = place.arg(axis);
      if (analyzer_.prove(index < 0 || index >= place->buffer->shape[axis])) return true;
    }
    return false;
  }

  bool conflict(const Touch& a, const Touch& b) const {
    if (a.value.defined() && b.value.defined()) {
      if (same(a.value, b.value) || !is_settled(a.value) || !is_settled(b.value)) return false;
    } else if (!a.value.defined() && !b.value.defined() && a.is_atomic == b.is_atomic) {
      return false;
    }
    const Analyzer::Scope scope(analyzer_);
    analyzer_.assume(a.condition);
    const auto denies = [&](const Expr& node) {
      return node.op() == Op::Not &&
             (is_part(node.arg(0), a.condition) != is_part(node.arg(0), b.condition));
    };
    return !analyzer_.prove(!b.condition) && !contains(a.condition && b.condition, denies);
  }

  /// Whether `part` is one of the tests that `all` joins with `and`.
  static bool is_part(const Expr& part, const Expr& all) {
    return same(part, all) ||
           (all.op() == Op::And && (is_part(part, all.arg(0)) || is_part(part, all.arg(1))));
  }

  [[noreturn]] static void refuse(const Expr& place, const Touch& a, const Touch& b) {
    const auto describe = [](const Touch& touch) {
      const char* verb = touch.is_atomic ? "atomically updates" : "reads";
      return fmt::format("({}) {}", fmt::join(touch.point, ", "),
                         touch.value.defined() ? "writes" : verb);
    };
    throw CompileError(
        b.location,
        fmt::format("iterations of a T.Parallel loop conflict at {}: {} it and {} it",
                    to_string(load(place)), describe(a), describe(b)),
        "They run in any order. Use a serial loop, a reduction or an atomic, or "
        "write to another buffer.");
  }

  const Parallel& loop_;
  BufferSet doubtful_;
  BufferSet written_;
  ExprSet inner_;
  Analyzer& analyzer_;
  Shape point_;
  int points_ = 0;
  ExprMap<Expr> values_;
  ExprSet stored_;  ///< The places that this iteration has written.
  ExprMap<std::vector<Touch>> touches_;
};

}  // namespace

void check_iterations(const Stmt& stmt, Analyzer& analyzer,
                      const std::function<bool(const Buffer&)>& is_chosen) {
  BufferSet doubtful = doubtful_buffers(stmt, analyzer);
  std::erase_if(doubtful, std::not_fn(is_chosen));
  if (!doubtful.empty()) Sampler(stmt, std::move(doubtful), analyzer).run();
}

Function check_parallel_loops(const Function& function) {
  for (const Kernel& kernel : function.kernels) {
    Analyzer analyzer(function, kernel);
    rewrite_in_context(kernel.body, analyzer, [&](const Stmt& stmt, Block& out) {
      out.push_back(stmt);
      if (stmt.kind() != StmtKind::Parallel) return;
      const BufferMap<Combiner> merged = merged_fragments(*stmt.as<Parallel>(), kernel);
      check_iterations(stmt, analyzer, [&](const Buffer& each) { return !merged.contains(each); });
    });
  }
  return function;
}

}  // namespace smalti
