// Programs pass an accumulator through a shared tile to make its stores wide. `stage_stores` does
// that better, a warp at a time and without a barrier, so this pass takes the detour out.
//
//   copy(c, tile); copy(tile, C[...])   ->   parallel: C[...] = c[...], cast as before
#include "cuda/passes.h"
#include "ir/walk.h"
#include "passes/liveness.h"
#include "passes/tile_loops.h"

namespace smalti::cuda {
namespace {

bool is_detour(const Lowering& state, const Stmt& first, const Stmt& second) {
  const auto* in = first.as<Copy>();
  const auto* out = second.as<Copy>();
  return in != nullptr && out != nullptr && in->source.scope() == Scope::Fragment &&
         state.has_layout(in->source.buffer()) && !in->combine &&
         in->destination.scope() == Scope::Shared && out->destination.scope() == Scope::Global &&
         same(in->destination.origin, out->source.origin) &&
         in->destination.extents == out->source.extents &&
         !is_live_after(state.kernel.body, second, out->source.buffer());
}

Block forward(const Lowering& state, const Block& block) {
  Block result;
  for (size_t i = 0; i < block.size(); ++i) {
    if (i + 1 == block.size() || !is_detour(state, block[i], block[i + 1])) {
      result.push_back(
          map_bodies(block[i], [&](const Block& body) { return forward(state, body); }));
      continue;
    }
    const Region& fragment = block[i].as<Copy>()->source;
    Copy direct = *block[++i].as<Copy>();
    const DataType between = direct.source.type();
    direct.source = fragment;
    append(result, rewrite_exprs({as_parallel_loop(block[i].with(direct))}, [&](const Expr& node) {
             if (node.op() != Op::Load || between == direct.destination.type()) return node;
             return cast(node.type(), cast(between, node));
           }));
  }
  return result;
}

}  // namespace

void forward_stores(Lowering& state) {
  // Roles that the program schedules itself read tiles in an order that liveness cannot see.
  const auto is_range = [](const Stmt& stmt) { return stmt.kind() == StmtKind::Threads; };
  if (!contains(state.kernel.body, is_range)) state.kernel.body = forward(state, state.kernel.body);
}

}  // namespace smalti::cuda
