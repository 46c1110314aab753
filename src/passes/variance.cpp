#include "passes/variance.h"

#include <algorithm>

#include "ir/walk.h"
#include "passes/access.h"

namespace smalti {

Variance::Variance(const Kernel& kernel, BufferSet opaque) : locals_(std::move(opaque)) {
  variables_.insert(kernel.thread);
  // The first scan finds who writes each Local, so at least one more must follow it.
  for (size_t found = 0; found != variables_.size() + locals_.size() + writers_.size();) {
    found = variables_.size() + locals_.size() + writers_.size();
    scan(kernel.body, false, {0, kernel.threads});
  }
}

bool Variance::varies(const Expr& expr) const {
  return contains(expr, [&](const Expr& node) {
    if (node.op() == Op::Variable) return variables_.contains(node);
    return node.op() == Op::Load && varies(node->buffer);
  });
}

bool Variance::leaves_divergently(const Block& block, bool divergent) const {
  return std::any_of(block.begin(), block.end(), [&](const Stmt& stmt) {
    if (stmt.kind() == StmtKind::Break || stmt.kind() == StmtKind::Continue) return divergent;
    if (const auto* threads = stmt.as<Threads>()) return leaves_early(threads->body);
    const auto* branch = stmt.as<If>();
    if (branch == nullptr) return false;
    const bool inside = divergent || varies(branch->condition);
    return leaves_divergently(branch->then_body, inside) ||
           leaves_divergently(branch->else_body, inside);
  });
}

bool Variance::diverges(const Stmt& stmt) const {
  if (const auto* branch = stmt.as<If>()) return varies(branch->condition);
  if (const auto* loop = stmt.as<For>()) {
    return varies(loop->extent) || leaves_divergently(loop->body, false);
  }
  const auto* repeat = stmt.as<While>();
  return repeat != nullptr &&
         (varies(repeat->condition) || leaves_divergently(repeat->body, false));
}

void Variance::scan_locals(const Stmt& stmt, bool varying, ThreadRange range) {
  const Effects effects = own_effects(stmt);
  for (const Buffer& buffer : effects.reads) {
    if (buffer->scope != Scope::Local) continue;
    varying = varying || varies(buffer);
    const auto writers = writers_.find(buffer);
    if (writers == writers_.end()) continue;
    // Readers differ if only some of them took part in a write.
    for (const ThreadRange& writer : writers->second) {
      const int common = std::min(range.first + range.count, writer.first + writer.count) -
                         std::max(range.first, writer.first);
      if (common > 0 && common < range.count) locals_.insert(buffer);
    }
  }
  for (const Buffer& buffer : effects.writes) {
    if (buffer->scope != Scope::Local) continue;
    if (varying) locals_.insert(buffer);
    std::vector<ThreadRange>& writers = writers_[buffer];
    if (std::find(writers.begin(), writers.end(), range) == writers.end()) writers.push_back(range);
  }
}

void Variance::scan(const Block& block, bool divergent, ThreadRange range) {
  for (const Stmt& stmt : block) {
    const StmtKind kind = stmt.kind();
    bool varying = kind == StmtKind::Atomic || kind == StmtKind::WarpExchange ||
                   kind == StmtKind::Extern || kind == StmtKind::Issue;
    for_each_expr(stmt, [&](const Expr& expr) { varying = varying || varies(expr); });
    const Expr defined = defined_variable(stmt);
    if (defined.defined() && varying) variables_.insert(defined);
    scan_locals(stmt, varying || divergent, range);

    const auto* parallel = stmt.as<Parallel>();
    const bool inside = divergent || parallel != nullptr || diverges(stmt);
    if (parallel != nullptr) {
      variables_.insert(parallel->variables.begin(), parallel->variables.end());
    }
    const auto* threads = stmt.as<Threads>();
    for_each_body(stmt, [&](const Block& body) {
      scan(body, inside, threads != nullptr ? threads->range : range);
    });
  }
}

}  // namespace smalti
