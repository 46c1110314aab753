#include "passes/access.h"

#include <algorithm>

#include "arch/instruction.h"
#include "ir/walk.h"

namespace smalti {
namespace {

void add_effects(const Stmt& stmt, Effects& effects) {
  for_each_mention(stmt, [&](const Mention& mention) {
    if (mention.reads) effects.reads.insert(storage_of(mention.element->buffer));
    if (mention.writes) effects.writes.insert(storage_of(mention.element->buffer));
  });
  for_each_body(stmt, [&](const Block& body) {
    for (const Stmt& inner : body) add_effects(inner, effects);
  });
}

class AccessFinder {
 public:
  AccessFinder(const Stmt& root, Analyzer& analyzer, const ExprSet& spanned)
      : analyzer_(analyzer), spanned_(spanned), inner_(variables_defined_in({root})) {}

  void find(const Stmt& stmt, const Expr& predicate, bool certain) {
    for_each_mention(stmt, [&](const Mention& mention) {
      accesses_.push_back(box(mention, predicate, certain));
      accesses_.back().location = stmt.location();
    });
    const auto* branch = stmt.as<If>();
    const bool outer_branch = branch != nullptr && !moves(branch->condition);
    const bool runs_whole = outer_branch || counts_in_full(stmt);
    bool first = true;
    map_bodies_in_context(stmt, analyzer_, [&](const Block& body) {
      Expr inside = predicate;
      if (outer_branch) inside = inside && (first ? branch->condition : !branch->condition);
      first = false;
      for (const Stmt& each : body) {
        find(each, inside, certain && runs_whole && !leaves_early(body));
        if (each.kind() == StmtKind::Let) analyzer_.enter(each);
      }
      return Block{};
    });
  }

  std::vector<Access> take() { return std::move(accesses_); }

 private:
  bool moves(const Expr& expr) const {
    return expr->reads_memory || uses_any(expr, inner_) || uses_any(expr, spanned_);
  }

  /// Whether the statement is a loop whose variables take each of a fixed, non-empty range.
  bool counts_in_full(const Stmt& stmt) {
    const auto note = [&](const Expr& counter, const Expr& extent) {
      if (extent.as_int().value_or(0) < 1) return false;
      counters_.insert(counter);
      return true;
    };
    if (const auto* loop = stmt.as<For>()) return note(loop->variable, loop->extent);
    const auto* parallel = stmt.as<Parallel>();
    if (parallel == nullptr) return stmt.kind() == StmtKind::Threads;
    for (size_t axis = 0; axis < parallel->extents.size(); ++axis) {
      if (!note(parallel->variables[axis], parallel->extents[axis])) return false;
    }
    return true;
  }

  /// Whether a run of `width` elements, shifted by the terms, leaves no gap.
  bool is_dense(const Linear& moving, int64_t width, ExprSet& used) const {
    std::vector<Term> terms = moving.terms();
    std::sort(terms.begin(), terms.end(), [](const Term& a, const Term& b) {
      return std::abs(a.coefficient) < std::abs(b.coefficient);
    });
    for (const auto& [atom, coefficient] : terms) {
      if (!counters_.contains(atom) || !used.insert(atom).second) return false;
      if (std::abs(coefficient) > width) return false;
      width += std::abs(coefficient) * analyzer_.bounds(atom).high;
    }
    return true;
  }

  Access box(const Mention& mention, const Expr& predicate, bool certain) const {
    const Buffer& buffer = mention.element->buffer;
    Access access{buffer, mention.reads, mention.writes, mention.atomic};
    access.operation = mention.operation;
    access.predicate = predicate;
    access.precision = certain ? Precision::Exact : Precision::Conservative;
    ExprSet used;
    for (int axis = 0; axis < buffer->rank(); ++axis) {
      const Linear index = Linear::of(analyzer_.simplify(mention.element.arg(axis)));
      Linear moving;
      for (const Term& term : index.terms()) {
        if (moves(term.atom)) moving = moving + Linear::term(term.atom, term.coefficient);
      }
      const Interval reach = analyzer_.bounds(moving);
      if (mention.anywhere || !reach.within(-(1 << 30), 1 << 30)) {
        access.base.emplace_back(0);
        access.extents.push_back(buffer->shape[axis]);
        access.precision = Precision::Unknown;
        continue;
      }
      const int64_t width = mention.extents != nullptr ? (*mention.extents)[axis] : 1;
      access.base.push_back((index - moving + Linear(reach.low)).to_expr());
      access.extents.emplace_back(reach.high - reach.low + width);
      if (access.precision == Precision::Exact && !is_dense(moving, width, used)) {
        access.precision = Precision::Conservative;
      }
    }
    return access;
  }

  Analyzer& analyzer_;
  const ExprSet& spanned_;
  ExprSet inner_;
  ExprSet counters_;
  std::vector<Access> accesses_;
};

/// How far box `b` starts past the end of box `a`, on one axis.
Linear gap(const Access& a, const Access& b, size_t axis) {
  return Linear::of(b.base[axis]) - Linear::of(a.base[axis]) - Linear::of(a.extents[axis]);
}

}  // namespace

void for_each_mention(const Stmt& stmt, const std::function<void(const Mention&)>& on) {
  for_each_expr(stmt, [&](const Expr& expr) {
    if (!expr->reads_memory) return;
    visit(expr, [&](const Expr& node) {
      if (node.op() == Op::Load) on({.element = node, .reads = true});
    });
  });
  const auto tile = [&](const Region& region, bool reads, bool writes,
                        std::optional<AtomicOp> atomic = {}) {
    on({region.origin, &region.extents, reads, writes, atomic.has_value(), false,
        atomic.value_or(AtomicOp::Add)});
  };
  const auto pointer = [&](const Expr& expr, bool reads, bool writes) {
    if (!expr.defined() || expr.op() != Op::Address) return;
    on({expr, nullptr, reads, writes, !expr->buffer->arrivals.empty(), true});
  };
  if (const auto* store = stmt.as<Store>()) {
    on({.element = store->target, .writes = true});
  } else if (const auto* atomic = stmt.as<Atomic>()) {
    on({.element = atomic->target,
        .reads = true,
        .writes = true,
        .atomic = true,
        .operation = atomic->op});
  } else if (const auto* call = stmt.as<Extern>()) {
    uint64_t read_only = call->read_only;
    for (const Expr& argument : call->arguments) {
      pointer(argument, true, (read_only & 1) == 0);
      read_only >>= 1;
    }
  } else if (const auto* issue = stmt.as<Issue>()) {
    for (size_t i = 0; i < issue->operands.size(); ++i) {
      const Operand& operand = issue->instruction->operands[i];
      pointer(issue->operands[i], operand.read, operand.written);
    }
  } else if (const auto* copy = stmt.as<Copy>()) {
    tile(copy->source, true, false);
    tile(copy->destination, copy->combine.has_value(), true, copy->combine);
    pointer(copy->barrier, true, true);
    pointer(copy->staging, true, true);
  } else if (const auto* fill = stmt.as<Fill>()) {
    tile(fill->destination, false, true);
  } else if (const auto* gemm = stmt.as<Gemm>()) {
    tile(gemm->a, true, false);
    if (gemm->is_sparse()) tile(gemm->metadata, true, false);
    tile(gemm->b, true, false);
    tile(gemm->c, !gemm->clear.is_int(1), true);
  } else if (const auto* reduce = stmt.as<Reduce>()) {
    tile(reduce->source, true, false);
    tile(reduce->destination, !reduce->clear, true);
  } else if (const auto* scan = stmt.as<Scan>()) {
    tile(scan->source, true, false);
    tile(scan->destination, false, true);
  }
}

bool Effects::touches(const Buffer& buffer) const {
  return reads.contains(storage_of(buffer)) || writes.contains(storage_of(buffer));
}

bool Effects::touches(Scope scope) const {
  const auto is_there = [&](const Buffer& buffer) { return buffer->scope == scope; };
  return std::ranges::any_of(reads, is_there) || std::ranges::any_of(writes, is_there);
}

bool Effects::conflicts_with(const Effects& other) const {
  const auto disturbs = [](const Effects& writer, const Effects& victim) {
    return std::any_of(writer.writes.begin(), writer.writes.end(),
                       [&](const Buffer& buffer) { return victim.touches(buffer); });
  };
  return disturbs(*this, other) || disturbs(other, *this);
}

Effects effects_of(const Stmt& stmt) {
  Effects effects;
  add_effects(stmt, effects);
  return effects;
}

Effects own_effects(const Stmt& stmt) {
  return effects_of(map_bodies(stmt, [](const Block&) { return Block{}; }));
}

Effects effects_of(const Block& block) {
  Effects effects;
  for (const Stmt& stmt : block) add_effects(stmt, effects);
  return effects;
}

BufferSet written_tensors(const Function& function, const Kernel& kernel) {
  BufferSet written = effects_of(kernel.body).writes;
  std::erase_if(written, [](const Buffer& buffer) { return buffer->scope != Scope::Global; });
  if (std::any_of(written.begin(), written.end(),
                  [&](const Buffer& tensor) { return function.may_alias.contains(tensor); })) {
    written.insert(function.may_alias.begin(), function.may_alias.end());
  }
  return written;
}

bool Access::covers_buffer() const {
  if (precision != Precision::Exact || !predicate.is_int(1)) return false;
  for (size_t axis = 0; axis < base.size(); ++axis) {
    if (!base[axis].is_int(0) || !same(extents[axis], buffer->shape[axis])) return false;
  }
  if (!buffer->base) return true;
  const auto bits = [](const Buffer& tile) {
    return product(static_shape(tile)) * tile->type.bits;
  };
  return buffer->scope != Scope::Global && bits(buffer) == bits(buffer->base);
}

std::vector<Access> accesses_of(const Stmt& stmt, Analyzer& analyzer, const ExprSet& spanned) {
  AccessFinder finder(stmt, analyzer, spanned);
  finder.find(stmt, bool_constant(true), true);
  return finder.take();
}

bool may_overlap(const Access& a, const Access& b, const Analyzer& analyzer) {
  if (a.buffer != b.buffer) return storage_of(a.buffer) == storage_of(b.buffer);
  for (size_t axis = 0; axis < a.base.size(); ++axis) {
    if (analyzer.is_non_negative(gap(a, b, axis)) || analyzer.is_non_negative(gap(b, a, axis))) {
      return false;
    }
  }
  return true;
}

bool iterations_are_disjoint(const Access& a, const Access& b, const Expr& counter,
                             const ExprSet& inner, const Analyzer& analyzer) {
  if (a.buffer != b.buffer) return storage_of(a.buffer) != storage_of(b.buffer);
  for (size_t axis = 0; axis < a.base.size(); ++axis) {
    if (uses_any(a.base[axis], inner) || uses_any(b.base[axis], inner)) continue;
    const auto step = slope(a.base[axis], counter);
    if (!step || step != slope(b.base[axis], counter)) continue;
    // Either the boxes never meet, or one step carries each past the other.
    const Linear stride(std::abs(*step));
    const bool after = analyzer.is_non_negative(gap(a, b, axis) + stride);
    const bool before = analyzer.is_non_negative(gap(b, a, axis) + stride);
    if (*step == 0 ? after || before : after && before) return true;
  }
  return false;
}

ExprSet variables_defined_in(const Block& block) {
  ExprSet variables;
  visit(block, [&](const Stmt& stmt) {
    if (const Expr defined = defined_variable(stmt); defined.defined()) variables.insert(defined);
    if (const auto* loop = stmt.as<For>()) variables.insert(loop->variable);
    if (const auto* parallel = stmt.as<Parallel>()) {
      variables.insert(parallel->variables.begin(), parallel->variables.end());
    }
  });
  return variables;
}

}  // namespace smalti
