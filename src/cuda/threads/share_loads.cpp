// The native compiler neither merges nor moves a load that has a guard or stands in a branch. This
// pass does both, for tensors that the kernel only reads. It needs per-thread code whose accesses
// are not yet guarded, since those may be made anywhere.
//
// What many steps of unrolled loops load is loaded once, before them:
//   unrolled s in 64: c[s] *= S[row(s), k]   ->   unrolled r in 2: held[r] = S[row, k]; ...
// A load in a short branch of a loop goes before the branch, so that several can be in flight:
//   if inside: sum += X[i]   ->   x = inside ? X[i] : 0; if inside: sum += x
#include <algorithm>

#include "cuda/passes.h"
#include "cuda/threads/vectorise.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/guard_accesses.h"

namespace smalti::cuda {
namespace {

/// What a statement changes, and so which loads can be made before it.
class Changes {
 public:
  Changes(const Stmt& stmt, const BufferSet& written_tensors)
      : tensors_(written_tensors),
        written_(effects_of(stmt).writes),
        defined_(variables_defined_in({stmt})) {}

  /// The `counters` may differ.
  bool spare(const Expr& expr, const ExprMap<int64_t>& counters = {}) const {
    return !contains(expr, [&](const Expr& node) {
      if (!node->buffer) return defined_.contains(node) && !counters.contains(node);
      const Buffer& storage = storage_of(node->buffer);
      // A tile may be read only where the program reads it.
      if (storage->scope == Scope::Global) return tensors_.contains(storage);
      return !held.contains(storage) &&
             (written_.contains(storage) || storage->scope != Scope::Local ||
              !std::ranges::all_of(node->args, [](const Expr& i) { return i.is_int(0); }));
    });
  }
  bool allow(const Expr& node, const ExprMap<int64_t>& counters = {}) const {
    return node.op() == Op::Load && node->buffer->scope == Scope::Global && spare(node, counters);
  }

  BufferSet held;  ///< Filled before the statement.

 private:
  const BufferSet& tensors_;
  BufferSet written_;
  ExprSet defined_;
};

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

/// Adds the branch to `out`, after the loads that it is sure to make on either side.
void lift_loads(const Stmt& stmt, const BufferSet& written, Block& out) {
  const Changes changes(stmt, written);
  const Expr& condition = stmt.as<If>()->condition;
  Expr taken = condition;
  ExprMap<Expr> lifted;
  const std::function<Expr(const Expr&)> lift = [&](const Expr& node) {
    if (!node->reads_memory) return node;
    const bool is_masked = node.op() == Op::Select && node.arg(2).op() == Op::Constant &&
                           changes.allow(node.arg(1)) && changes.spare(node.arg(0));
    if (is_masked || changes.allow(node)) {
      const Expr value = is_masked ? select(taken && node.arg(0), node.arg(1), node.arg(2))
                                   : select(taken, node, constant({node.type(), 0}));
      Expr& name = lifted[value];
      if (!name.defined())
        out.push_back(stmt.with(Let{name = variable("loaded", node.type()), value}));
      return name;
    }
    std::vector<Expr> args = node->args;
    std::transform(args.begin(), is_lazy(node.op()) ? args.begin() + 1 : args.end(), args.begin(),
                   lift);
    return with_args(node, args);
  };
  const Stmt rest = map_bodies(stmt, [&](const Block& side) {
    Block result;
    for (const Stmt& each : side) result.push_back(map_exprs(each, lift));
    taken = !condition;
    return result;
  });
  out.push_back(rest);
}

bool is_short_branch(const Stmt& stmt) {
  constexpr int kMostStatements = 12;
  const auto* branch = stmt.as<If>();
  if (branch == nullptr || contains(branch->condition, [](const Expr& node) {
        return node->buffer && node->buffer->scope <= Scope::Shared;
      })) {
    return false;
  }
  int count = 0;
  return !contains({stmt}, [&](const Stmt& each) {
    const auto* store = each.as<Store>();
    return ++count > kMostStatements ||
           (each.kind() > StmtKind::Store && each.kind() != StmtKind::If) ||
           (store != nullptr && store->target->buffer->scope <= Scope::Shared);
  });
}

Block lift_in_loops(const Block& block, const BufferSet& written, bool in_loop) {
  Block out;
  for (const Stmt& stmt : block) {
    const Stmt inside = map_bodies(stmt, [&](const Block& body) {
      return lift_in_loops(body, written, in_loop || stmt.kind() == StmtKind::For);
    });
    if (in_loop && is_short_branch(inside)) {
      lift_loads(inside, written, out);
    } else {
      out.push_back(inside);
    }
  }
  return out;
}

}  // namespace

void share_loads(Lowering& state) {
  const BufferSet written = written_tensors(state.function, state.kernel);
  Analyzer analyzer(state.function, state.kernel);
  const int64_t room = state.footprint.fragment_registers > 128 ? 8 : 40;
  const Block body = state.kernel.body;
  state.kernel.body =
      lift_in_loops(share_in_nests(state, body, written, analyzer, room), written, false);
}

}  // namespace smalti::cuda
