// Follows what tiles hold before they are written. Each tile has a box outside which nothing can
// be defined yet; a statement that surely reads outside it gives an undefined value in turn, and so
// does not grow the box of what it writes. Such a value is refused once it reaches a tensor or a
// branch. Reading one and dropping it is harmless, and is allowed. Where neither is proved, a tile
// that is only ever merged into gets the start that its author left out.
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "ir/printer.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/canonical.h"
#include "passes/guard_accesses.h"

namespace smalti {
namespace {

using Box = std::vector<Interval>;

bool holds(const Box& outer, const Box& inner) {
  return std::ranges::equal(inner, outer,
                            [](Interval a, Interval b) { return a.within(b.low, b.high); });
}

bool meet(const Box& a, const Box& b) {
  return std::ranges::equal(
      a, b, [](Interval x, Interval y) { return x.low <= y.high && y.low <= x.high; });
}

Box whole_box(const Buffer& tile) {
  Box box;
  for (const int64_t size : static_shape(tile)) box.push_back({0, size - 1});
  return box;
}

/// The first read of an undefined value.
struct Origin {
  Buffer tile;
  SourceLocation location;
  bool is_partial = false;
};
using MaybeOrigin = std::optional<Origin>;

class Tracker {
 public:
  Tracker(const Function& function, const Kernel& kernel) : analyzer_(function, kernel) {}

  void check(const Block& body) {
    // Threads that signal each other may run in another order than the program's.
    const auto signals = [](const Stmt& stmt) {
      const auto* atomic = stmt.as<Atomic>();
      const auto waits = [](const Stmt& inner) { return inner.kind() == StmtKind::Barrier; };
      return stmt.kind() == StmtKind::Issue || stmt.kind() == StmtKind::Extern ||
             (stmt.kind() == StmtKind::Threads && contains({stmt}, waits)) ||
             (atomic != nullptr && atomic->op == AtomicOp::Load);
    };
    for (const Buffer& tile : contains(body, signals) ? effects_of(body).writes : BufferSet()) {
      if (tile->scope == Scope::Shared) define(tile, whole_box(tile));
    }
    run(body, true);
    if (!fault_) return;
    const Origin& origin = fault_->origin;
    throw CompileError(origin.location,
                       fmt::format("{}{} is read before it is written, and what it holds {} at {}",
                                   origin.is_partial ? "part of " : "", origin.tile->name,
                                   fault_->effect, to_string(fault_->location)),
                       "A tile starts undefined: fill it first, as with T.clear, or give T.gemm "
                       "clear_accum=True.");
  }

  /// After `check`: fills the tiles that only have things merged into them.
  Block starts(std::vector<Note>& notes) const {
    Block fills;
    for (const auto& [tile, combiner, location] : merges_) {
      if (defined_.contains(tile)) continue;
      const Expr start = combiner.identity(tile->type);
      fills.emplace_back(location, Fill{Region::whole(tile), start});
      notes.push_back({location,
                       fmt::format("{} is never filled, so the kernel starts it at {}", tile->name,
                                   to_string(start)),
                       true});
    }
    return fills;
  }

 private:
  struct FirstMerge {
    Buffer tile;
    Combiner combiner;
    SourceLocation location;
  };

  struct Fault {
    Origin origin;
    std::string effect;
    SourceLocation location;
    bool is_sure = false;  ///< It happens in the first iteration of the innermost loop.
  };

  /// `is_sure` is whether the block runs in the first iteration of the innermost loop around it.
  void run(const Block& block, bool is_sure) {
    const Analyzer::Scope scope(analyzer_);
    for (const Stmt& stmt : block) {
      run(stmt, is_sure);
      if (stmt.kind() == StmtKind::Let) analyzer_.enter(stmt);
      is_sure = is_sure && !leaves_early({stmt});
    }
  }

  void run(const Stmt& stmt, bool is_sure) {
    location_ = stmt.location();
    const StmtKind kind = stmt.kind();
    const MaybeOrigin origin = undefined_input(stmt);
    if (kind < StmtKind::If || kind > StmtKind::Parallel) return write(stmt, origin, is_sure);
    if (origin && kind != StmtKind::If) note(*origin, "decides a loop", is_sure);
    if (origin && kind == StmtKind::If) note(*origin, "decides a branch", is_sure);
    const bool repeats = kind == StmtKind::For || kind == StmtKind::While;
    map_bodies_in_context(stmt, analyzer_, [&](const Block& body) {
      if (repeats) {
        repeat(body, is_sure);
      } else {
        run(body, is_sure && kind != StmtKind::If);
      }
      return Block{};
    });
  }

  /// What is read under a condition may rely on any earlier iteration.
  void repeat(const Block& body, bool is_sure) {
    const std::optional<Fault> outer = std::exchange(fault_, std::nullopt);
    std::optional<Fault> first;
    for (bool is_first = true;; is_first = false) {
      const int before = changes_;
      fault_.reset();
      run(body, is_first);
      if (fault_ && fault_->is_sure) first = fault_;
      if (changes_ == before) break;
    }
    if (first) fault_ = first;
    if (fault_) fault_->is_sure = fault_->is_sure && is_sure;
    if (outer && (outer->is_sure || !fault_ || !fault_->is_sure)) fault_ = outer;
  }

  void note(const Origin& origin, std::string effect, bool is_sure) {
    if (!fault_ || (is_sure && !fault_->is_sure))
      fault_ = {origin, std::move(effect), location_, is_sure};
  }

  /// The elements that a mention may touch; all of them for a view.
  Box box_of(const Expr& element, const Shape* extents) const {
    const Buffer& tile = storage_of(element->buffer);
    Box box = whole_box(tile);
    for (size_t axis = 0; axis < box.size() && tile == element->buffer; ++axis) {
      const Interval index = analyzer_.bounds(element.arg(axis));
      const int64_t extent = extents != nullptr ? (*extents)[axis] : 1;
      box[axis] = {std::max(box[axis].low, index.low),
                   std::min(box[axis].high, index.high + extent - 1)};
    }
    return box;
  }

  MaybeOrigin undefined(const Expr& element, const Shape* extents) const {
    const Buffer& tile = storage_of(element->buffer);
    if (tile->scope == Scope::Global || !tile->arrivals.empty()) return std::nullopt;
    const auto found = defined_.find(tile);
    if (found != defined_.end() && meet(found->second, box_of(element, extents)))
      return std::nullopt;
    const auto tainted = tainted_.find(tile);
    return tainted != tainted_.end() ? tainted->second
                                     : Origin{tile, location_, found != defined_.end()};
  }

  MaybeOrigin undefined(const Expr& expr) const {
    if (expr.op() == Op::Variable) {
      const auto found = variables_.find(expr);
      return found == variables_.end() ? std::nullopt : found->second;
    }
    // A word may be put together from masks and shifts of its old bits.
    if (expr.op() == Op::BitAnd || expr.op() == Op::ShiftLeft || expr.op() == Op::ShiftRight)
      return std::nullopt;
    const bool may_skip = is_lazy(expr.op());
    for (size_t i = 0; i < (may_skip ? 1 : expr->args.size()); ++i) {
      if (MaybeOrigin origin = undefined(expr.arg(i))) return origin;
    }
    if (expr.op() == Op::Select && undefined(expr.arg(2))) return undefined(expr.arg(1));
    return expr.op() == Op::Load ? undefined(expr, nullptr) : std::nullopt;
  }

  MaybeOrigin undefined_input(const Stmt& stmt) const {
    const StmtKind kind = stmt.kind();
    if (kind == StmtKind::Extern || kind == StmtKind::Issue) return std::nullopt;
    MaybeOrigin origin;
    for_each_expr(stmt, [&](const Expr& expr) { origin = origin ? origin : undefined(expr); });
    const auto* gemm = stmt.as<Gemm>();
    const auto* atomic = stmt.as<Atomic>();
    for_each_mention(stmt, [&](const Mention& mention) {
      const bool may_overwrite =
          mention.writes && ((gemm != nullptr && !gemm->clear.is_int(0)) ||
                             (atomic != nullptr && atomic->op == AtomicOp::Exchange));
      if (!origin && mention.reads && mention.element.op() == Op::Address && !mention.anywhere &&
          !may_overwrite) {
        origin = undefined(mention.element, mention.extents);
      }
    });
    return origin;
  }

  /// A copy to a tensor that surely takes some elements from outside the defined box.
  MaybeOrigin partly_undefined(const Stmt& stmt) const {
    const auto* copy = stmt.as<Copy>();
    if (copy == nullptr) return std::nullopt;
    const Region& source = copy->source;
    const Region& target = copy->destination;
    const auto found = defined_.find(source.buffer());
    const auto is_constant = [](const Expr& index) { return index.as_int().has_value(); };
    if (found == defined_.end() || !std::ranges::all_of(source.origin->args, is_constant) ||
        holds(found->second, box_of(source.origin, &source.extents))) {
      return std::nullopt;
    }
    std::vector<Expr> last;
    for (const int64_t extent : target.extents) last.emplace_back(extent - 1);
    const Expr inside =
        in_bounds(target.origin, analyzer_) && in_bounds(target.at(last), analyzer_);
    return inside.is_int(1) ? MaybeOrigin({source.buffer(), location_, true}) : std::nullopt;
  }

  /// How the statement merges something into what its destination held, if that is all it does.
  static std::optional<Combiner> merge_of(const Stmt& stmt, const Mention& mention) {
    if (const auto* store = stmt.as<Store>()) {
      const Op op = store->value.op();
      if ((op == Op::Add || op == Op::Mul || op == Op::Max || op == Op::Min) &&
          std::ranges::any_of(store->value->args,
                              [&](const Expr& arg) { return same(arg, load(store->target)); })) {
        return Combiner{op};
      }
    }
    if (const auto* gemm = stmt.as<Gemm>(); gemm != nullptr && gemm->clear.is_int(0))
      return Combiner{};
    if (const auto* reduce = stmt.as<Reduce>(); reduce != nullptr && mention.reads)
      return reduce->combiner;
    return std::nullopt;
  }

  void write(const Stmt& stmt, const MaybeOrigin& origin, bool is_sure) {
    if (const Expr result = defined_variable(stmt); result.defined()) variables_[result] = origin;
    for_each_mention(stmt, [&](const Mention& mention) {
      if (!mention.writes) return;
      const Buffer& buffer = storage_of(mention.element->buffer);
      const std::optional<Combiner> merge = merge_of(stmt, mention);
      if (merge && buffer->scope != Scope::Global &&
          mention.element->buffer->type == buffer->type &&
          std::ranges::find(merges_, buffer, &FirstMerge::tile) == merges_.end()) {
        merges_.push_back({buffer, *merge, location_});
      }
      if (buffer->scope == Scope::Global) {
        if (const MaybeOrigin found = origin ? origin : partly_undefined(stmt))
          note(*found, "reaches " + buffer->name, is_sure);
      } else if (origin && !mention.anywhere) {
        tainted_.try_emplace(buffer, *origin);
      } else if (!merge) {
        define(buffer,
               mention.anywhere ? whole_box(buffer) : box_of(mention.element, mention.extents));
      }
    });
  }

  void define(const Buffer& tile, const Box& box) {
    const auto [found, is_new] = defined_.try_emplace(tile, box);
    if (!is_new && holds(found->second, box)) return;
    ++changes_;
    for (size_t axis = 0; axis < box.size(); ++axis) {
      Interval& range = found->second[axis];
      range = {std::min(range.low, box[axis].low), std::max(range.high, box[axis].high)};
    }
  }

  Analyzer analyzer_;
  SourceLocation location_;
  BufferMap<Box> defined_;
  BufferMap<Origin> tainted_;  ///< Where a tile first got an undefined value from.
  ExprMap<MaybeOrigin> variables_;
  std::vector<FirstMerge> merges_;
  int changes_ = 0;  ///< How often a box has grown.
  std::optional<Fault> fault_;
};

}  // namespace

Function check_initialisation(const Function& function) {
  Function result = function;
  for (Kernel& kernel : result.kernels) {
    Tracker tracker(function, kernel);
    tracker.check(kernel.body);
    const Block fills = tracker.starts(result.notes);
    kernel.body.insert(kernel.body.begin(), fills.begin(), fills.end());
  }
  if (result.notes.size() == function.notes.size()) return result;
  return expand_private_operations(result);
}

}  // namespace smalti
