#include <fmt/format.h>

#include <algorithm>

#include "ir/walk.h"
#include "passes/access.h"
#include "passes/canonical.h"
#include "passes/variance.h"

namespace smalti {
namespace {

/// The fragments that threads write differently, each with a place where they do.
void find_private(const Block& block, const Variance& variance, bool divergent,
                  BufferMap<SourceLocation>& found) {
  for (const Stmt& stmt : block) {
    if (stmt.kind() == StmtKind::Parallel) continue;
    bool varying = divergent || stmt.kind() == StmtKind::Extern || stmt.kind() == StmtKind::Issue;
    for_each_expr(stmt, [&](const Expr& expr) { varying = varying || variance.varies(expr); });
    bool has_body = false;
    for_each_body(stmt, [&](const Block& body) {
      has_body = true;
      find_private(body, variance, divergent || variance.diverges(stmt), found);
    });
    if (has_body || stmt.kind() >= StmtKind::Gemm) continue;
    const Effects effects = effects_of(stmt);
    for (const Buffer& read : effects.reads) varying = varying || variance.varies(read);
    for (const Buffer& written : effects.writes) {
      if (varying && written->scope == Scope::Fragment) found.try_emplace(written, stmt.location());
    }
  }
}

/// Whether the statement treats the fragment as one tile, and so cannot take one for each thread.
bool takes_as_tile(const Stmt& stmt, const Buffer& fragment, const Variance& variance) {
  if (!is_collective(stmt)) return false;
  const Effects effects = effects_of(stmt);
  if (!effects.touches(fragment)) return false;
  if (stmt.kind() >= StmtKind::Gemm) return true;
  if (const auto* copy = stmt.as<Copy>(); copy != nullptr) {
    if (variance.varies(copy->destination.origin)) return false;
  }
  return std::any_of(effects.writes.begin(), effects.writes.end(), [](const Buffer& written) {
    return written->scope == Scope::Global || written->scope == Scope::Shared;
  });
}

void privatise(Kernel& kernel, const Buffer& fragment, const SourceLocation& cause,
               const Variance& variance) {
  visit(kernel.body, [&](const Stmt& stmt) {
    if (!takes_as_tile(stmt, fragment, variance)) return;
    throw CompileError(
        stmt.location(),
        fmt::format(
            "{} is used as one tile here, but at {} each thread gives it a value of its own",
            fragment->name, to_string(cause)),
        "Write it inside a T.Parallel loop, or allocate it with T.alloc_shared.");
  });
  BufferNode node = *fragment;
  node.scope = Scope::Local;
  BufferMap<Buffer> locals{{fragment, make_buffer(node)}};
  const Buffer local = locals[fragment];
  kernel.body = rewrite_exprs(kernel.body, [&](const Expr& expr) {
    if (!expr->buffer || storage_of(expr->buffer) != fragment) return expr;
    Buffer& replacement = locals[expr->buffer];
    if (!replacement) replacement = make_view(local, expr->buffer->type, expr->buffer->shape);
    return with_buffer(expr, replacement, expr->args);
  });
  std::replace(kernel.buffers.begin(), kernel.buffers.end(), fragment, local);
  kernel.layouts.erase(fragment);
}

}  // namespace

Function privatise_fragments(const Function& function) {
  Function result = function;
  for (Kernel& kernel : result.kernels) {
    for (bool changed = true; changed;) {
      const Variance variance(kernel);
      BufferMap<SourceLocation> found;
      find_private(kernel.body, variance, false, found);
      for (const auto& [fragment, cause] : found) privatise(kernel, fragment, cause, variance);
      changed = !found.empty();
    }
  }
  return result;
}

}  // namespace smalti
