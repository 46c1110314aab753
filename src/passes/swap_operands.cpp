#include "passes/swap_operands.h"

#include <algorithm>

#include "ir/walk.h"
#include "passes/access.h"
#include "passes/liveness.h"
#include "passes/tile_loops.h"

namespace smalti {
namespace {

/// The fragments that have the shape of the first product's sums.
BufferSet sums_of(const Kernel& kernel) {
  Shape shape;
  visit(kernel.body, [&](const Stmt& stmt) {
    const auto* gemm = stmt.as<Gemm>();
    if (gemm != nullptr && shape.empty()) shape = {gemm->m(), gemm->n()};
  });
  BufferSet sums;
  for (const Buffer& tile : kernel.buffers) {
    if (tile->scope == Scope::Fragment && static_shape(tile) == shape) sums.insert(tile);
  }
  return sums;
}

}  // namespace

bool can_swap_operands(const Kernel& kernel) {
  const BufferSet sums = sums_of(kernel);
  const auto is_in_the_way = [&](const Stmt& stmt) {
    if (const auto* gemm = stmt.as<Gemm>()) {
      return gemm->a.scope() != Scope::Shared || gemm->b.scope() != Scope::Shared ||
             !sums.contains(gemm->c.buffer()) || !gemm->c.is_whole() || gemm->self_timed ||
             gemm->is_sparse();
    }
    const auto* loop = stmt.as<Parallel>();
    const StmtKind kind = stmt.kind();
    return kind == StmtKind::Reduce || kind == StmtKind::Scan || kind == StmtKind::Threads ||
           kind == StmtKind::Extern || kind == StmtKind::Issue || (loop != nullptr && loop->layout);
  };
  bool is_free = std::ranges::none_of(
      kernel.layouts, [](const auto& entry) { return entry.first->scope == Scope::Fragment; });
  visit_exprs(kernel.body, [&](const Expr& node) {
    is_free = is_free && !(node->buffer && node->buffer->base && sums.contains(node->buffer->base));
  });
  return is_free && !sums.empty() && !contains(kernel.body, is_in_the_way);
}

void swap_operands(Kernel& kernel) {
  BufferMap<Buffer> transposes;
  for (const Buffer& tile : sums_of(kernel)) {
    const Shape shape = static_shape(tile);
    transposes[tile] =
        kernel.allocate(tile->name, tile->type, tile->scope, {shape[1], shape[0]}, tile->location);
  }
  const auto is_sum = [&](const Expr& node) {
    return node->buffer && transposes.contains(node->buffer);
  };
  const auto transposed = [&](const Stmt& stmt) {
    return map_exprs(stmt, [&](const Expr& expr) {
      return rewrite(expr, [&](const Expr& node) {
        return is_sum(node)
                   ? with_buffer(node, transposes.at(node->buffer), {node.arg(1), node.arg(0)})
                   : node;
      });
    });
  };
  // First the statements that name whole boxes, and the order of the loops.
  const Block body = rewrite(kernel.body, [&](const Stmt& stmt, Block& out) {
    const auto* fill = stmt.as<Fill>();
    if (const auto* gemm = stmt.as<Gemm>()) {
      out.push_back(stmt.with(Gemm{gemm->b, gemm->a, Region::whole(transposes.at(gemm->c.buffer())),
                                   !gemm->transpose_b, !gemm->transpose_a, gemm->clear}));
      return;
    }
    if (fill != nullptr && is_sum(fill->destination.origin) && fill->destination.is_whole()) {
      const Region whole = Region::whole(transposes.at(fill->destination.buffer()));
      return out.push_back(stmt.with(Fill{whole, fill->value}));
    }
    bool has_sums = false;
    if (is_collective(stmt) || fill != nullptr || stmt.kind() == StmtKind::Copy)
      visit_exprs({stmt}, [&](const Expr& node) { has_sums = has_sums || is_sum(node); });
    if (!has_sums) return out.push_back(stmt);
    const bool is_loop = stmt.kind() == StmtKind::Parallel;
    Parallel loop = *(is_loop ? stmt : as_parallel_loop(stmt)).as<Parallel>();
    bool goes_by_rows = false;
    visit_exprs(loop.body, [&](const Expr& node) {
      goes_by_rows = goes_by_rows || (is_sum(node) && same(node.arg(0), loop.variables[0]));
    });
    if (goes_by_rows && loop.variables.size() == 2) {
      std::ranges::reverse(loop.variables);
      std::ranges::reverse(loop.extents);
    }
    out.push_back(stmt.with(loop));
  });
  kernel.body =
      rewrite(body, [&](const Stmt& stmt, Block& out) { out.push_back(transposed(stmt)); });
  drop_unused_tiles(kernel);
}

}  // namespace smalti
