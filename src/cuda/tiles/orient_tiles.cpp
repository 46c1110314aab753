// A program may transpose a tile as it loads it, which takes narrow stores that meet in one bank.
// Products read 16-bit tiles either way round at the same speed, so this pass stores such a tile as
// its tensor has it.
//
//   parallel p, n: b[n, p] = B[p, n]; gemm(a, b)   ->   parallel p, n: b[p, n] = B[p, n]; gemm(a,
//   bᵀ)
#include <fmt/format.h>

#include <algorithm>

#include "cuda/passes.h"
#include "cuda/tiles/shared_tiles.h"
#include "ir/walk.h"
#include "passes/access.h"

namespace smalti::cuda {
namespace {

/// Whether the loop only stores the tile, with its columns from the rows of tensors.
bool stores_transposed(const Stmt& stmt, const Buffer& tile) {
  const Parallel& loop = *stmt.as<Parallel>();
  const auto* store = loop.body.empty() ? nullptr : loop.body.back().as<Store>();
  if (store == nullptr || store->target->buffer != tile || effects_of(stmt).reads.contains(tile))
    return false;
  const Expr& row = store->target.arg(0);
  const Expr& column = store->target.arg(1);
  if (row.op() != Op::Variable || column.op() != Op::Variable) return false;
  int transposed = 0;
  int others = 0;
  visit_exprs(loop.body, [&](const Expr& node) {
    if (node.op() != Op::Load || node->args.empty() || node->buffer->scope == Scope::Local) return;
    const bool is_tensor = node->buffer->scope == Scope::Global;
    const bool crosses =
        is_tensor && slope(node->args.back(), row) == 1 && !uses(node->args.back(), column);
    transposed += crosses && uses(node, column) ? 1 : 0;
    others += !crosses && uses(node, row) && uses(node, column) ? 1 : 0;
  });
  return transposed > 0 && others == 0;
}

bool gains(const Block& block, const Buffer& tile) {
  return std::ranges::all_of(block, [&](const Stmt& stmt) {
    if (!effects_of(stmt).touches(tile)) return true;
    if (stmt.kind() == StmtKind::Parallel) return stores_transposed(stmt, tile);
    if (const auto* gemm = stmt.as<Gemm>()) {
      const auto is_plain = [&](const Region& region) {
        return storage_of(region.buffer()) != tile ||
               (region.buffer() == tile && region.is_whole());
      };
      return is_plain(gemm->a) && is_plain(gemm->b) && storage_of(gemm->c.buffer()) != tile &&
             (!gemm->is_sparse() || storage_of(gemm->metadata.buffer()) != tile);
    }
    bool all = !own_effects(stmt).touches(tile);
    for_each_body(stmt, [&](const Block& body) { all = all && gains(body, tile); });
    return all;
  });
}

void transpose(Kernel& kernel, const Buffer& tile) {
  const Shape shape = static_shape(tile);
  const Buffer turned =
      kernel.allocate(tile->name, tile->type, Scope::Shared, {shape[1], shape[0]}, tile->location);
  std::erase(kernel.buffers, tile);
  kernel.body = rewrite(kernel.body, [&](const Stmt& stmt, Block& out) {
    out.push_back(stmt);
    if (const auto* store = stmt.as<Store>(); store != nullptr && store->target->buffer == tile) {
      const Expr target = address(turned, {store->target.arg(1), store->target.arg(0)});
      out.back() = stmt.with(Store{target, store->value});
    }
    if (stmt.kind() != StmtKind::Gemm) return;
    Gemm gemm = *stmt.as<Gemm>();
    for (const auto& [region, flag] :
         {std::pair{&gemm.a, &gemm.transpose_a}, {&gemm.b, &gemm.transpose_b}}) {
      if (region->buffer() != tile) continue;
      *region = Region::whole(turned);
      *flag = !*flag;
    }
    out.back() = stmt.with(gemm);
  });
}

}  // namespace

void orient_tiles(Lowering& state) {
  const BufferSet written = effects_of(state.kernel.body).writes;
  for (const Buffer& tile : written) {
    if (tile->scope != Scope::Shared || tile->rank() != 2 || tile->type.bits != 16 ||
        state.has_layout(tile) || static_shape(tile)[0] % 16 != 0 ||
        static_shape(tile)[1] % 16 != 0 || !gains(state.kernel.body, tile) ||
        exposed_tiles(state.kernel).contains(tile)) {
      continue;
    }
    transpose(state.kernel, tile);
    state.note(tile->location,
               fmt::format("{} is stored transposed, as its tensor has it", tile->name));
  }
}

}  // namespace smalti::cuda
