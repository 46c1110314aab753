// Gives a layout to each shared tile that has none. A tile that only collective statements touch is
// swizzled where its rows allow, so that it can be read by rows or by columns without bank
// conflicts. Every other tile is row-major, as is one that threads only walk down in step: a
// swizzle would cost them an address for each row.
#include "cuda/passes.h"
#include "cuda/tiles/shared_tiles.h"
#include "ir/walk.h"
#include "passes/access.h"

namespace smalti::cuda {
namespace {

/// The tiles of which each read takes a row that a serial loop counts, the same in all threads.
BufferSet walked_by_rows(const Block& body) {
  ExprSet counters;
  visit(body, [&](const Stmt& loop) {
    if (loop.kind() != StmtKind::Parallel) return;
    visit(loop.as<Parallel>()->body, [&](const Stmt& stmt) {
      if (stmt.kind() == StmtKind::For) counters.insert(stmt.as<For>()->variable);
    });
  });
  BufferSet walked;
  BufferSet others;
  visit_exprs(body, [&](const Expr& node) {
    if (node.op() != Op::Load || node->buffer->scope != Scope::Shared) return;
    const bool is_walked = node->args.size() >= 2 && counters.contains(node->args.rbegin()[1]);
    (is_walked ? walked : others).insert(node->buffer);
  });
  visit(body, [&](const Stmt& stmt) {
    if (stmt.kind() != StmtKind::Parallel && is_collective(stmt))
      others.merge(own_effects(stmt).reads);
  });
  for (const Buffer& tile : others) walked.erase(tile);
  return walked;
}

}  // namespace

void choose_shared_layouts(Lowering& state) {
  const BufferSet exposed = exposed_tiles(state.kernel);
  // A view's accesses are row-major, so a given layout could not hold for them.
  for (const Buffer& tile : exposed) state.kernel.layouts.erase(tile);
  const Effects by_threads =
      effects_of(rewrite(state.kernel.body, [](const Stmt& stmt, Block& out) {
        if (!is_collective(stmt)) out.push_back(stmt);
      }));
  const BufferSet walked = walked_by_rows(state.kernel.body);
  for (const Buffer& tile : state.kernel.buffers) {
    if (tile->scope != Scope::Shared || state.has_layout(tile)) continue;
    const Shape shape = static_shape(tile);
    const bool may_swizzle = shape.size() >= 2 && shape[shape.size() - 2] % 8 == 0 &&
                             !exposed.contains(tile) && !by_threads.touches(tile) &&
                             !walked.contains(tile);
    const int width = may_swizzle ? widest_swizzle(shape.back(), tile->type) : 0;
    state.kernel.layouts[tile] =
        (width != 0 ? swizzled_layout(shape, tile->type.bits, width) : Layout::local(shape))
            .handle();
  }
}

}  // namespace smalti::cuda
