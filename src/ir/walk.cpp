#include "ir/walk.h"

#include <algorithm>

namespace smalti {
namespace {

/// Passes each use of an expression, each region and each body of a statement to `on`. This is the
/// one place that lists them.
template <typename T, typename On>
void fields(T& op, const On& on) {
  constexpr StmtKind kKind = T::kKind;
  if constexpr (kKind == StmtKind::Let) {
    on(op.value);
  } else if constexpr (kKind == StmtKind::Store || kKind == StmtKind::Atomic) {
    on(op.value, op.target);
  } else if constexpr (kKind == StmtKind::WarpExchange) {
    on(op.value, op.lane, op.members);
  } else if constexpr (kKind == StmtKind::Print) {
    on(op.values);
  } else if constexpr (kKind == StmtKind::Assert) {
    on(op.condition);
  } else if constexpr (kKind == StmtKind::Extern) {
    on(op.arguments);
  } else if constexpr (kKind == StmtKind::Issue) {
    on(op.operands);
  } else if constexpr (kKind == StmtKind::If) {
    on(op.condition, op.then_body, op.else_body);
  } else if constexpr (kKind == StmtKind::For) {
    on(op.extent, op.body);
  } else if constexpr (kKind == StmtKind::While) {
    on(op.condition, op.body);
  } else if constexpr (kKind == StmtKind::Threads) {
    on(op.body);
  } else if constexpr (kKind == StmtKind::Parallel) {
    on(op.extents, op.body);
  } else if constexpr (kKind == StmtKind::Copy) {
    on(op.source, op.destination, op.barrier, op.staging);
  } else if constexpr (kKind == StmtKind::Fill) {
    on(op.value, op.destination);
  } else if constexpr (kKind == StmtKind::Gemm) {
    on(op.a, op.b, op.c, op.clear, op.metadata);
  } else {
    on(op.source, op.destination);
  }
}

/// Calls `action` with the statement as its own type, if it has any fields.
template <typename Action>
void dispatch(const Stmt& stmt, const Action& action) {
  const auto attempt = [&]<typename... T>() {
    (void)((stmt.kind() == T::kKind && (action(*stmt.as<T>()), true)) || ...);
  };
  attempt.template operator()<Let, Store, Atomic, WarpExchange, Print, Assert, Extern, Issue, If,
                              For, While, Threads, Parallel, Copy, Fill, Gemm, Reduce, Scan>();
}

struct Reader {
  const ExprVisitor* on_expr = nullptr;
  const std::function<void(const Block&)>* on_body = nullptr;

  void one(const Expr& expr) const {
    if (on_expr != nullptr && expr.defined()) (*on_expr)(expr);
  }
  void one(const std::vector<Expr>& exprs) const {
    for (const Expr& expr : exprs) one(expr);
  }
  void one(const Region& region) const { one(region.origin); }
  void one(const Block& body) const {
    if (on_body != nullptr) (*on_body)(body);
  }
  template <typename... Field>
  void operator()(const Field&... field) const {
    (one(field), ...);
  }
};

struct Writer {
  const ExprRewriter* on_expr = nullptr;
  const std::function<Block(const Block&)>* on_body = nullptr;

  void one(Expr& expr) const {
    if (on_expr != nullptr && expr.defined()) expr = (*on_expr)(expr);
  }
  void one(std::vector<Expr>& exprs) const {
    for (Expr& expr : exprs) one(expr);
  }
  void one(Region& region) const {
    if (!region.origin.defined()) return;
    one(region.origin);
    const size_t gained = region.origin->args.size() - region.extents.size();
    region.extents.insert(region.extents.begin(), gained, 1);
  }
  void one(Block& body) const {
    if (on_body != nullptr) body = (*on_body)(body);
  }
  template <typename... Field>
  void operator()(Field&... field) const {
    (one(field), ...);
  }
};

void read(const Stmt& stmt, const Reader& reader) {
  dispatch(stmt, [&](const auto& op) { fields(op, reader); });
}

Stmt write(const Stmt& stmt, const Writer& writer) {
  Stmt result = stmt;
  dispatch(stmt, [&](auto op) {
    fields(op, writer);
    result = stmt.with(std::move(op));
  });
  return result;
}

bool has_body(const Stmt& stmt) {
  const StmtKind kind = stmt.kind();
  return kind == StmtKind::If || kind == StmtKind::For || kind == StmtKind::While ||
         kind == StmtKind::Threads || kind == StmtKind::Parallel;
}

}  // namespace

void visit(const Expr& expr, const ExprVisitor& visitor) {
  visitor(expr);
  for (const Expr& arg : expr->args) visit(arg, visitor);
}

bool contains(const Expr& expr, const std::function<bool(const Expr&)>& test) {
  return test(expr) || std::any_of(expr->args.begin(), expr->args.end(),
                                   [&](const Expr& arg) { return contains(arg, test); });
}

bool uses(const Expr& expr, const Expr& variable) {
  return contains(expr, [&](const Expr& node) { return node.get() == variable.get(); });
}

bool uses_any(const Expr& expr, const ExprSet& variables) {
  return contains(expr, [&](const Expr& node) {
    return node.op() == Op::Variable && variables.contains(node);
  });
}

Expr rewrite(const Expr& expr, const ExprRewriter& rewriter) {
  if (expr->args.empty()) return rewriter(expr);
  std::vector<Expr> args;
  args.reserve(expr->args.size());
  for (const Expr& arg : expr->args) args.push_back(rewrite(arg, rewriter));
  return rewriter(with_args(expr, std::move(args)));
}

Expr substitute(const Expr& expr, const ExprMap<Expr>& values) {
  if (expr.op() == Op::Variable) {
    const auto found = values.find(expr);
    return found == values.end() ? expr : cast(expr.type(), found->second);
  }
  if (expr->args.empty()) return expr;
  std::vector<Expr> args;
  args.reserve(expr->args.size());
  for (const Expr& arg : expr->args) args.push_back(substitute(arg, values));
  return with_args(expr, std::move(args));
}

void for_each_expr(const Stmt& stmt, const ExprVisitor& visitor) {
  read(stmt, {.on_expr = &visitor});
}

Stmt map_exprs(const Stmt& stmt, const ExprRewriter& rewriter) {
  return write(stmt, {.on_expr = &rewriter});
}

void for_each_body(const Stmt& stmt, const std::function<void(const Block&)>& visitor) {
  if (has_body(stmt)) read(stmt, {.on_body = &visitor});
}

Stmt map_bodies(const Stmt& stmt, const std::function<Block(const Block&)>& rewriter) {
  return has_body(stmt) ? write(stmt, {.on_body = &rewriter}) : stmt;
}

void visit(const Block& block, const StmtVisitor& visitor) {
  for (const Stmt& stmt : block) {
    visitor(stmt);
    for_each_body(stmt, [&](const Block& body) { visit(body, visitor); });
  }
}

bool contains(const Block& block, const std::function<bool(const Stmt&)>& test) {
  return std::any_of(block.begin(), block.end(), [&](const Stmt& stmt) {
    bool found = test(stmt);
    for_each_body(stmt, [&](const Block& body) { found = found || contains(body, test); });
    return found;
  });
}

void visit_exprs(const Block& block, const ExprVisitor& visitor) {
  visit(block, [&](const Stmt& stmt) {
    for_each_expr(stmt, [&](const Expr& expr) { visit(expr, visitor); });
  });
}

Block rewrite(const Block& block, const StmtRewriter& rewriter) {
  Block result;
  for (const Stmt& stmt : block) {
    rewriter(map_bodies(stmt, [&](const Block& body) { return rewrite(body, rewriter); }), result);
  }
  return result;
}

Block rewrite_exprs(const Block& block, const ExprRewriter& rewriter) {
  return rewrite(block, [&](const Stmt& stmt, Block& out) {
    out.push_back(map_exprs(stmt, [&](const Expr& expr) { return rewrite(expr, rewriter); }));
  });
}

Block substitute(const Block& block, const ExprMap<Expr>& values) {
  return rewrite(block, [&](const Stmt& stmt, Block& out) {
    out.push_back(map_exprs(stmt, [&](const Expr& expr) { return substitute(expr, values); }));
  });
}

Block replace_buffer(const Block& block, const Buffer& from, const Buffer& to,
                     const std::vector<Expr>& leading) {
  return rewrite_exprs(block, [&](const Expr& node) {
    if (node->buffer != from) return node;
    std::vector<Expr> indices = leading;
    indices.insert(indices.end(), node->args.begin(), node->args.end());
    return with_buffer(node, to, std::move(indices));
  });
}

Block duplicate(const Block& block) {
  ExprMap<Expr> fresh;
  const auto renew = [&](Expr& old) {
    if (!old.defined()) return;
    old = fresh.try_emplace(old, variable(old->name, old.type())).first->second;
  };
  const Block renamed = rewrite(block, [&](const Stmt& stmt, Block& out) {
    Stmt result = stmt;
    dispatch(stmt, [&](auto op) {
      if constexpr (requires { op.variable; }) renew(op.variable);
      if constexpr (requires { op.variables; }) {
        for (Expr& each : op.variables) renew(each);
      }
      result = stmt.with(std::move(op));
    });
    out.push_back(result);
  });
  return substitute(renamed, fresh);
}

bool leaves_early(const Block& block) {
  return std::any_of(block.begin(), block.end(), [](const Stmt& stmt) {
    bool found = stmt.kind() == StmtKind::Break || stmt.kind() == StmtKind::Continue;
    if (stmt.kind() == StmtKind::If || stmt.kind() == StmtKind::Threads) {
      for_each_body(stmt, [&](const Block& body) { found = found || leaves_early(body); });
    }
    return found;
  });
}

}  // namespace smalti
