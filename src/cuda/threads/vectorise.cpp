#include "cuda/threads/vectorise.h"

#include <algorithm>
#include <utility>

#include "arith/wrapping.h"
#include "cuda/threads/early_loads.h"
#include "cuda/threads/run_moves.h"
#include "cuda/threads/widen_loops.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/simplify.h"

namespace smalti::cuda {
namespace {

bool is_memory(const Expr& node) {
  return node->buffer &&
         (node->buffer->scope == Scope::Global || node->buffer->scope == Scope::Shared);
}

class Vectoriser {
 public:
  Vectoriser(Lowering& state, Run run, Analyzer& analyzer)
      : state_(state), run_(std::move(run)), analyzer_(analyzer) {}

  Block emit() {
    const Analyzer::Scope scope(analyzer_);
    analyzer_.bind_range(run_.lane, run_.lanes);
    written_ = effects_of(run_.body).writes;
    expose_accesses();
    if (auto block = by_cases()) return *block;
    inner_ = variables_defined_in(run_.body);
    name_loaded_indices();
    if (run_.is_async && state_.machine.offers(Meaning::AsyncCopy)) {
      if (const auto copies = copy_async()) {
        append(before_, *copies);
        return before_;
      }
    }
    run_.body = widen_inner_loops(state_, run_.body, analyzer_);
    Block body;
    const bool is_straight = run_.lanes > 1 && !leaves_early(run_.body);
    for (size_t i = 0; i < run_.body.size(); ++i) {
      Stmt stmt = run_.body[i];
      if (is_straight)
        stmt = map_exprs(stmt, [&](const Expr& expr) { return hoist_loads(expr, true); });
      stored_.merge(effects_of(run_.body[i]).writes);
      if (!is_straight || !(copy_words(stmt, i) || sink_store(stmt, i, body))) body.push_back(stmt);
    }
    before_.emplace_back(
        run_.location,
        For{run_.lane, run_.lanes, {Stmt(run_.location, If{run_.mask, body})}, LoopKind::Unrolled});
    append(before_, after_);
    return before_;
  }

 private:
  RunOf of(const Expr& element) const { return {state_, run_, analyzer_, element}; }

  bool reads_any(const Expr& expr, const BufferSet& buffers) const {
    return expr->reads_memory && contains(expr, [&](const Expr& node) {
             if (node.op() != Op::Load) return false;
             const Buffer& storage = storage_of(node->buffer);
             return buffers.contains(storage) || state_.function.may_alias.contains(storage);
           });
  }

  /// Inlines the indices that the body loads, and moves a condition around all of it into the mask.
  void expose_accesses() {
    for (bool changed = true; changed;) {
      run_.body = simplify(run_.body, analyzer_);
      const auto* let = run_.body.empty() ? nullptr : run_.body[0].as<Let>();
      const auto* branch = run_.body.size() == 1 ? run_.body[0].as<If>() : nullptr;
      // A guard names all of its access's indices, some of them twice.
      if (let != nullptr && !let->value.type().is_float() &&
          let->value->size < (let->value.type().is_bool() ? 512 : 64) &&
          !reads_any(let->value, written_)) {
        run_.body =
            substitute({run_.body.begin() + 1, run_.body.end()}, {{let->variable, let->value}});
      } else if (branch != nullptr && branch->else_body.empty() &&
                 !reads_any(branch->condition, written_)) {
        run_.mask = run_.mask && branch->condition;
        run_.body = Block(branch->then_body);
      } else {
        changed = false;
      }
    }
    run_.mask = analyzer_.simplify(run_.mask);
  }

  /// Loads once, before the run, each index from a tensor that all lanes share.
  void name_loaded_indices() {
    ExprMap<Expr> names;
    const auto name = [&](const Expr& node) {
      if (node.op() != Op::Load || node->buffer->scope != Scope::Global ||
          !node.type().is_integer() || uses(node, run_.lane) || uses_any(node, inner_) ||
          !has_exact_index(node, analyzer_) ||
          contains(node,
                   [](const Expr& e) { return e->buffer && e->buffer->scope != Scope::Global; }) ||
          written_tensors(state_.function, state_.kernel).contains(storage_of(node->buffer))) {
        return node;
      }
      Expr& known = names[node];
      if (!known.defined())
        before_.emplace_back(run_.location, Let{known = variable("index", node.type()), node});
      return known;
    };
    const auto name_indices = [&](const Expr& node) {
      if (!is_memory(node)) return node;
      std::vector<Expr> indices = node->args;
      for (Expr& index : indices) index = index->reads_memory ? rewrite(index, name) : index;
      return with_args(node, indices);
    };
    run_.body = rewrite_exprs(run_.body, name_indices);
    if (names.empty()) return;
    const auto known = [&](const Expr& node) {
      return names.contains(node) ? names.at(node) : node;
    };
    run_.body = rewrite_exprs(run_.body, known);
    run_.mask = rewrite(run_.mask, known);
  }

  /// A branch around the whole body, which all lanes take alike, goes around the run instead.
  std::optional<Block> by_cases() const {
    const auto* branch = run_.body.size() == 1 ? run_.body[0].as<If>() : nullptr;
    if (branch == nullptr || run_.lanes == 1 || uses(branch->condition, run_.lane) ||
        reads_any(branch->condition, written_) || uses(run_.mask, run_.lane) ||
        !effects_of(run_.body).touches(Scope::Global)) {
      return std::nullopt;
    }
    const Stmt cases = map_bodies_in_context(run_.body[0], analyzer_, [&](const Block& body) {
      Run side = run_;
      side.body = body;
      side.mask = bool_constant(true);
      side.together = nullptr;
      return duplicate(vectorise(state_, side, analyzer_));
    });
    return Block{cases.with(If{run_.mask, {cases}})};
  }

  bool is_movable(const Expr& element) const {
    return is_memory(element) && (run_.widens_tensors || element->buffer->scope == Scope::Shared) &&
           uses(element, run_.lane) && !uses_any(element, inner_) &&
           !state_.function.may_alias.contains(storage_of(element->buffer)) &&
           std::ranges::none_of(element->args,
                                [&](const Expr& index) { return reads_any(index, written_); });
  }

  Buffer hold(const Buffer& like, const char* suffix = "_held") const {
    return state_.kernel.allocate(like->name + suffix, like->type, Scope::Local, {run_.lanes},
                                  run_.location);
  }

  std::optional<Block> copy_async() const {
    Block all;
    for (const Stmt& stmt : run_.body) {
      const auto* store = stmt.as<Store>();
      const auto source = store != nullptr ? as_masked_load(store->value) : std::nullopt;
      const auto copies =
          source ? copy_run_async(of(source->element), store->target, source->condition)
                 : std::nullopt;
      if (!copies) return std::nullopt;
      append(all, *copies);
    }
    return all;
  }

  /// `certain` says that the expression is evaluated whenever its statement runs.
  Expr hoist_loads(const Expr& expr, bool certain) {
    if (!expr->reads_memory) return expr;
    if (const auto found = hoisted_.find(expr);
        found != hoisted_.end() && !reads_any(expr, stored_)) {
      return load(found->second, {run_.lane});
    }
    // A tensor may be read anywhere, but a tile only where the program does.
    if (expr.op() == Op::Load && is_movable(expr) && !reads_any(expr, stored_) &&
        (certain || expr->buffer->scope == Scope::Global)) {
      const Buffer held = certain ? hold(expr->buffer) : hold(expr->buffer, kEarlyLoadSuffix);
      if (const auto moves = move_run(of(expr), held, false)) {
        append(before_, *moves);
        hoisted_[expr] = held;
        return load(held, {run_.lane});
      }
    }
    const bool may_skip = is_lazy(expr.op());
    std::vector<Expr> args;
    args.reserve(expr->args.size());
    for (const Expr& arg : expr->args)
      args.push_back(hoist_loads(arg, certain && (!may_skip || args.empty())));
    return with_args(expr, std::move(args));
  }

  bool is_hoisted(const Expr& value) const {
    return value.op() == Op::Load && std::ranges::any_of(hoisted_, [&](const auto& entry) {
             return entry.second == value->buffer;
           });
  }

  /// Narrow elements that go unchanged to neighbouring registers go there as whole words.
  bool copy_words(const Stmt& stmt, size_t position) {
    const auto* store = stmt.as<Store>();
    if (store == nullptr || !is_hoisted(store->value) || is_memory(store->target) ||
        store->value.type().bits >= 32 || store->value.type().is_bool() ||
        store->value->buffer->name.ends_with(kEarlyLoadSuffix) || uses(run_.mask, run_.lane) ||
        store->target->reads_memory || uses_any(store->target, inner_)) {
      return false;
    }
    // The words arrive before the other statements run, so those may read only their own lane's.
    const Buffer& array = store->target->buffer;
    Block others = run_.body;
    others.erase(others.begin() + static_cast<ptrdiff_t>(position));
    bool is_apart = !effects_of(others).writes.contains(storage_of(array)) &&
                    !effects_of({others.begin(), others.begin() + static_cast<ptrdiff_t>(position)})
                         .touches(array);
    visit_exprs(others, [&](const Expr& node) {
      is_apart = is_apart && (!node->buffer || storage_of(node->buffer) != storage_of(array) ||
                              same(node, load(store->target)));
    });
    if (!is_apart || array->base || width_of(of(store->target)) * array->type.bits < 32)
      return false;
    append(before_, *move_run(of(store->target), store->value->buffer, true));
    return true;
  }

  /// Whether no lane's turn at the statement touches any lane's `element`.
  bool spares(const Stmt& stmt, const Expr& element) const {
    const Effects effects = effects_of(stmt);
    if (!effects.touches(element->buffer)) return true;
    const auto* store = stmt.as<Store>();
    if (store == nullptr || store->target->buffer != element->buffer ||
        effects.reads.contains(storage_of(element->buffer)) || !is_movable(store->target)) {
      return false;
    }
    const Expr other = variable("other_lane");
    const Analyzer::Scope scope(analyzer_);
    analyzer_.bind_range(other, run_.lanes);
    const Expr theirs = substitute(store->target, {{run_.lane, other}});
    for (size_t axis = 0; axis < element->args.size(); ++axis) {
      const Expr& a = element.arg(axis);
      const Expr& b = theirs.arg(axis);
      if (a.type() == b.type() && (analyzer_.prove(a < b) || analyzer_.prove(b < a))) return true;
    }
    return false;
  }

  bool sink_store(const Stmt& stmt, size_t position, Block& body) {
    if (const auto* branch = stmt.as<If>())
      return sink_guarded_store(stmt, *branch, position, body);
    const auto* store = stmt.as<Store>();
    const auto* atomic = stmt.as<Atomic>();
    const bool adds = atomic != nullptr && atomic->op == AtomicOp::Add &&
                      !atomic->variable.defined() && atomic->order == MemoryOrder::Relaxed;
    if (store == nullptr && !adds) return false;
    const Expr& target = adds ? atomic->target : store->target;
    const Expr& value = adds ? atomic->value : store->value;
    const Block later(run_.body.begin() + static_cast<ptrdiff_t>(position) + 1, run_.body.end());
    if (!is_movable(target) ||
        !std::ranges::all_of(later, [&](const Stmt& each) { return spares(each, target); })) {
      return false;
    }
    const bool is_held = is_hoisted(value);
    const Buffer held = is_held ? value->buffer : hold(target->buffer);
    const auto moves = adds ? add_run(of(target), held) : move_run(of(target), held, true);
    if (!moves) return false;
    if (!is_held) body.push_back(stmt.with(Store{address(held, {run_.lane}), value}));
    append(after_, *moves);
    return true;
  }

  /// A store under a condition that all lanes share.
  bool sink_guarded_store(const Stmt& stmt, const If& branch, size_t position, Block& body) {
    const Expr& condition = branch.condition;
    if (branch.then_body.size() != 1 || !branch.else_body.empty() || condition->reads_memory ||
        uses(condition, run_.lane) || uses_any(condition, inner_)) {
      return false;
    }
    const Variance* const together = std::exchange(run_.together, nullptr);
    Block earlier = std::exchange(after_, {});
    Block held;
    const bool sinks = sink_store(branch.then_body[0], position, held);
    if (sinks) {
      const Effects effects = effects_of(held);
      const bool is_safe = !effects.touches(Scope::Shared) && !effects.touches(Scope::Global);
      append(body, is_safe ? held : Block{stmt.with(If{condition, held})});
      earlier.push_back(stmt.with(If{condition, after_}));
    }
    after_ = earlier;
    run_.together = together;
    return sinks;
  }

  Lowering& state_;
  Run run_;
  Analyzer& analyzer_;
  BufferSet written_;
  BufferSet stored_;  ///< What the statements so far write.
  ExprSet inner_;
  ExprMap<Buffer> hoisted_;
  Block before_;
  Block after_;
};

}  // namespace

std::optional<MaskedLoad> as_masked_load(const Expr& value) {
  const bool is_masked =
      value.op() == Op::Select && value.arg(2).op() == Op::Constant && value.arg(2)->bits == 0;
  const Expr& element = is_masked ? value.arg(1) : value;
  if (element.op() != Op::Load || element->buffer->scope != Scope::Global) return std::nullopt;
  return MaskedLoad{element, is_masked ? value.arg(0) : bool_constant(true)};
}

bool has_exact_index(const Expr& element, const Analyzer& analyzer) {
  return std::ranges::all_of(element->args, [&](const Expr& index) {
    return fits(Linear::of(index), index.type(), analyzer);
  });
}

int64_t useful_lanes(const Block& body, int64_t count) {
  // Two even without memory, so that conversions can be paired.
  int64_t most = 2;
  visit_exprs(body, [&](const Expr& node) {
    if (is_memory(node)) most = std::max<int64_t>(most, 128 / node->buffer->type.bits);
  });
  return std::min(most, count & -count);
}

Stmt in_runs(Lowering& state, const Stmt& at, int64_t count, int64_t lanes, bool must_unroll,
             Analyzer& analyzer, const std::function<void(const Expr&, Run&)>& fill) {
  constexpr int64_t kMostUnrolledRuns = 16;
  Run run{variable("lane"), lanes, bool_constant(true), {}, at.location()};
  const int64_t runs = count / run.lanes;
  const Expr turn = variable("run");
  fill(turn * run.lanes + run.lane, run);
  const Analyzer::Scope scope(analyzer);
  analyzer.bind_range(turn, runs);
  const LoopKind kind =
      must_unroll || runs <= kMostUnrolledRuns ? LoopKind::Unrolled : LoopKind::Serial;
  return at.with(For{turn, runs, vectorise(state, run, analyzer), kind});
}

Block vectorise(Lowering& state, Run run, Analyzer& analyzer) {
  return Vectoriser(state, std::move(run), analyzer).emit();
}

}  // namespace smalti::cuda
