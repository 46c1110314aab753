// The native compiler does not merge loads that have a guard or stand in a branch. This pass does,
// for tensors that the kernel only reads. It needs per-thread code whose accesses are not yet
// guarded, since those may be made anywhere.
//
// What many steps of unrolled loops load is loaded once, before them:
//   unrolled s in 64: c[s] *= S[row(s), k]   ->   unrolled r in 2: held[r] = S[row, k]; ...
#include <algorithm>

#include "cuda/passes.h"
#include "cuda/threads/changes.h"
#include "cuda/threads/vectorise.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/guard_accesses.h"

namespace smalti::cuda {
namespace {

/// Shares the loads of one nest of unrolled loops.
class Sharer {
 public:
  Sharer(Lowering& state, const Stmt& nest, const BufferSet& written, Analyzer& analyzer,
         int64_t room, Block& before)
      : state_(state),
        at_(nest.location()),
        changes_(nest, written),
        analyzer_(analyzer),
        room_(room),
        before_(before) {}

  Block share(const Block& block, bool is_certain) {
    Block out;
    for (const Stmt& original : block) {
      const Stmt stmt = map_exprs(
          original, [&](const Expr& expr) { return share(substitute(expr, values_), is_certain); });
      const auto* let = stmt.as<Let>();
      const auto* loop = stmt.as<For>();
      if (let != nullptr && let->value.type().is_integer() && let->value->size < 64 &&
          contains(let->value, [&](const Expr& node) { return is_held(node); }) &&
          changes_.spare(let->value, counters_)) {
        values_[let->variable] = let->value;
      }
      const bool counts = loop != nullptr && is_unrolled(*loop);
      if (counts) counters_[loop->variable] = *loop->extent.as_int();
      const Analyzer::Scope scope(analyzer_);
      if (counts) analyzer_.enter(stmt);
      out.push_back(
          map_bodies(stmt, [&](const Block& body) { return share(body, is_certain && counts); }));
      if (counts) counters_.erase(loop->variable);
    }
    return out;
  }

  static bool is_unrolled(const For& loop) {
    return loop.kind == LoopKind::Unrolled && loop.extent.as_int().value_or(0) > 0 &&
           loop.variable.type() == kInt32;
  }

 private:
  bool is_held(const Expr& node) const {
    return node->buffer && changes_.held.contains(node->buffer);
  }

  Expr share(const Expr& expr, bool is_certain) {
    if (!expr->reads_memory) return expr;
    std::vector<Expr> args;
    args.reserve(expr->args.size());
    for (const Expr& arg : expr->args)
      args.push_back(share(arg, is_certain && (args.empty() || !is_lazy(expr.op()))));
    Expr node = with_args(expr, std::move(args));
    if (!changes_.allow(node, counters_) || (is_certain && in_bounds(node, analyzer_).is_int(1)))
      return node;
    const auto [known, is_new] = shared_.try_emplace(node, node);
    if (is_new) known->second = hold(node);
    return known->second;
  }

  /// Finds the digits of the counters on which the element depends.
  Expr hold(const Expr& element) {
    struct Part {
      Expr name;
      Expr value;
      int64_t extent;
    };
    const Analyzer::Scope scope(analyzer_);
    std::vector<Part> digits;
    ExprMap<Expr> spelt;
    int64_t steps = 1;
    for (const auto& [counter, extent] : counters_) {
      spelt[counter] = 0;
      int64_t place = 1;
      for (const Digit& prime : split_into_primes({{extent}})) {
        digits.push_back({variable("digit"), counter / place % prime.extent, prime.extent});
        analyzer_.bind_range(digits.back().name, prime.extent);
        spelt[counter] = spelt[counter] + digits.back().name * place;
        place *= prime.extent;
      }
      steps *= extent;
    }
    const Expr reduced = analyzer_.simplify(substitute(element, spelt));
    const Expr slot = variable("slot");
    ExprMap<Expr> by_slot;
    Expr place = 0;
    int64_t count = 1;
    for (const Part& digit : digits) {
      if (!uses(reduced, digit.name)) continue;
      by_slot[digit.name] = slot / count % digit.extent;
      place = place + digit.value * count;
      count *= digit.extent;
    }
    if (count == steps || count > room_ || !has_exact_index(reduced, analyzer_)) return element;
    room_ -= count;
    const Buffer held = state_.kernel.allocate(element->buffer->name + "_once", element.type(),
                                               Scope::Local, {count}, at_);
    changes_.held.insert(held);
    const Stmt fetch(at_, Store{address(held, {slot}), substitute(reduced, by_slot)});
    before_.emplace_back(at_, For{slot, count, {fetch}, LoopKind::Unrolled});
    return load(held, {place});
  }

  Lowering& state_;
  SourceLocation at_;
  Changes changes_;
  Analyzer& analyzer_;
  int64_t room_;  ///< The values that registers can still take.
  Block& before_;
  ExprMap<int64_t> counters_;  ///< Of the unrolled loops around the place, with their extents.
  ExprMap<Expr> values_;
  ExprMap<Expr> shared_;
};

bool is_straight(const Stmt& stmt) {
  return !contains({stmt}, [](const Stmt& each) {
    const auto* loop = each.as<For>();
    const auto* op = each.as<Issue>();
    return (loop != nullptr && !Sharer::is_unrolled(*loop)) || each.kind() == StmtKind::While ||
           each.kind() == StmtKind::Threads ||
           (op != nullptr && op->instruction->meaning != Meaning::Move);
  });
}

Block share_in_nests(Lowering& state, const Block& block, const BufferSet& written,
                     Analyzer& analyzer, int64_t room) {
  const Analyzer::Scope scope(analyzer);
  Block out;
  for (const Stmt& stmt : block) {
    if (stmt.kind() == StmtKind::For && is_straight(stmt)) {
      const Block nest = Sharer(state, stmt, written, analyzer, room, out).share({stmt}, true);
      append(out, nest);
      continue;
    }
    out.push_back(map_bodies_in_context(stmt, analyzer, [&](const Block& body) {
      return share_in_nests(state, body, written, analyzer, room);
    }));
    if (stmt.kind() == StmtKind::Let) analyzer.enter(stmt);
  }
  return out;
}

}  // namespace

void share_loads(Lowering& state) {
  const BufferSet written = written_tensors(state.function, state.kernel);
  Analyzer analyzer(state.function, state.kernel);
  const int64_t room = state.footprint.fragment_registers > 128 ? 8 : 40;
  const Block body = state.kernel.body;
  state.kernel.body = share_in_nests(state, body, written, analyzer, room);
}

}  // namespace smalti::cuda
