// Visiting and rewriting expressions and statements.
#pragma once

#include <functional>

#include "ir/stmt.h"

namespace smalti {

using ExprVisitor = std::function<void(const Expr&)>;
using ExprRewriter = std::function<Expr(const Expr&)>;
using StmtVisitor = std::function<void(const Stmt&)>;
/// Appends what replaces a statement to the block.
using StmtRewriter = std::function<void(const Stmt&, Block&)>;

/// Visits every node, parents first.
void visit(const Expr& expr, const ExprVisitor& visitor);
bool contains(const Expr& expr, const std::function<bool(const Expr&)>& test);
bool uses(const Expr& expr, const Expr& variable);
bool uses_any(const Expr& expr, const ExprSet& variables);
/// Rebuilds the tree from the leaves up, passing each rebuilt node through `rewriter`.
Expr rewrite(const Expr& expr, const ExprRewriter& rewriter);
/// Replaces variables.
Expr substitute(const Expr& expr, const ExprMap<Expr>& values);

/// The expressions that a statement itself holds: not those in its bodies, nor the variables that
/// it defines.
void for_each_expr(const Stmt& stmt, const ExprVisitor& visitor);
/// A region whose origin gains leading axes gets extent 1 on them.
Stmt map_exprs(const Stmt& stmt, const ExprRewriter& rewriter);
void for_each_body(const Stmt& stmt, const std::function<void(const Block&)>& visitor);
Stmt map_bodies(const Stmt& stmt, const std::function<Block(const Block&)>& rewriter);

/// Visits every statement at any depth, parents first.
void visit(const Block& block, const StmtVisitor& visitor);
bool contains(const Block& block, const std::function<bool(const Stmt&)>& test);
/// Visits every expression node of every statement.
void visit_exprs(const Block& block, const ExprVisitor& visitor);
/// Rewrites every statement at any depth, bodies first.
Block rewrite(const Block& block, const StmtRewriter& rewriter);
/// Rewrites every expression node of every statement.
Block rewrite_exprs(const Block& block, const ExprRewriter& rewriter);
Block substitute(const Block& block, const ExprMap<Expr>& values);
/// Points each Load and Address of `from` at `to`, with `leading` before its indices.
Block replace_buffer(const Block& block, const Buffer& from, const Buffer& to,
                     const std::vector<Expr>& leading = {});
/// A copy that defines variables of its own, so that it can stand beside the original.
Block duplicate(const Block& block);
/// Whether a Break or Continue in the block acts on a loop around it.
bool leaves_early(const Block& block);

}  // namespace smalti
