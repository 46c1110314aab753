// Programs pass rows through a shared tile on their way to or from a fragment. Where every loop
// goes along the rows, a thread would only read back what it wrote, so such a tile becomes a
// fragment. That saves its barriers, and the memory that kept other blocks off the multiprocessor.
//
//   copy(X[...], tile); copy(tile, x)   ->   the same, with `tile` in registers
#include <fmt/format.h>

#include <algorithm>

#include "cuda/occupancy.h"
#include "cuda/passes.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/liveness.h"
#include "passes/tile_loops.h"

namespace smalti::cuda {
namespace {

std::vector<Expr> long_indices(const std::vector<Expr>& indices, const std::vector<Expr>& extents) {
  std::vector<Expr> kept;
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    if (!extents[axis].is_int(1)) kept.push_back(indices[axis]);
  }
  return kept;
}

class Survey {
 public:
  explicit Survey(const Lowering& state)
      : kernel_(state.kernel), most_held_(is_underfilled(state) ? 128 : kVectorBytes) {
    walk(kernel_.body, false);
  }

  /// Whether one layout, with a thread's runs along the rows, suits every loop.
  bool goes_along_rows = true;
  BufferSet must_stay;

 private:
  void walk(const Block& block, bool is_pipelined) {
    for (size_t i = 0; i < block.size(); ++i) {
      const Stmt& stmt = block[i];
      const bool is_tile = stmt.kind() == StmtKind::Copy || stmt.kind() == StmtKind::Fill;
      const auto* copy = stmt.as<Copy>();
      const Effects effects = effects_of(map_bodies(stmt, [&](const Block& body) {
        return stmt.kind() == StmtKind::Parallel ? body : Block{};
      }));
      if ((is_tile && (copy == nullptr || copy->path <= CopyPath::NoTensorMap)) ||
          stmt.kind() == StmtKind::Parallel) {
        look_at(*(is_tile ? as_parallel_loop(stmt) : stmt).as<Parallel>());
        for (const Buffer& tile : effects.writes) {
          if (tile->scope == Scope::Shared && (is_pipelined || is_held_long(tile, block, i)))
            must_stay.insert(tile);
        }
        continue;
      }
      must_stay.insert(effects.reads.begin(), effects.reads.end());
      must_stay.insert(effects.writes.begin(), effects.writes.end());
      goes_along_rows =
          goes_along_rows && stmt.kind() != StmtKind::Gemm && stmt.kind() != StmtKind::Threads;
      const auto* loop = stmt.as<For>();
      for_each_body(stmt, [&](const Block& body) {
        walk(body, is_pipelined || (loop != nullptr && loop->stages >= 2));
      });
    }
  }

  bool is_held_long(const Buffer& tile, const Block& block, size_t position) const {
    if (product(static_shape(tile)) * tile->type.bytes() <= most_held_ * kernel_.threads)
      return false;
    return position + 1 == block.size() || is_live_after(kernel_.body, block[position + 1], tile);
  }

  void look_at(const Parallel& loop) {
    const std::vector<Expr> counters = long_indices(loop.variables, loop.extents);
    const std::vector<Expr> extents = long_indices(loop.extents, loop.extents);
    ExprSet others = variables_defined_in(loop.body);
    others.insert(kernel_.thread);
    goes_along_rows = goes_along_rows && !loop.layout;
    visit(loop.body, [&](const Stmt& stmt) {
      const StmtKind kind = stmt.kind();
      if (kind != StmtKind::Atomic && kind != StmtKind::Extern && kind != StmtKind::Issue) return;
      for_each_expr(stmt, [&](const Expr& operand) {
        if (operand.op() == Op::Address) must_stay.insert(storage_of(operand->buffer));
      });
    });
    visit_exprs(loop.body, [&](const Expr& node) {
      if (!node->buffer || node->buffer->scope == Scope::Local) return;
      const std::vector<Expr>& shape = node->buffer->shape;
      const std::vector<Expr> indices = long_indices(node->args, shape);
      const bool is_whole = !node->buffer->base && std::ranges::equal(indices, counters, same) &&
                            std::ranges::equal(long_indices(shape, shape), extents, same);
      if (!is_whole) must_stay.insert(storage_of(node->buffer));
      if (is_whole || indices.empty() || counters.empty()) return;
      const bool crosses = counters.size() > 1 &&
                           std::any_of(indices.begin(), indices.end() - 1, [&](const Expr& each) {
                             return uses(each, counters.back());
                           });
      const bool is_partial =
          node->buffer->scope == Scope::Fragment &&
          (uses_any(node, others) || product(static_shape(node->buffer)) > points_of(loop));
      goes_along_rows = goes_along_rows && !crosses && !is_partial;
    });
  }

  static int64_t points_of(const Parallel& loop) {
    int64_t points = 1;
    for (const Expr& extent : loop.extents) points *= *extent.as_int();
    return points;
  }

  const Kernel& kernel_;
  /// The bytes that a thread may hold of a tile which lives past the next statement.
  int64_t most_held_;
};

}  // namespace

void keep_in_registers(Lowering& state) {
  Kernel& kernel = state.kernel;
  const auto is_shared = [](const Buffer& tile) { return tile->scope == Scope::Shared; };
  if (std::ranges::none_of(kernel.buffers, is_shared) ||
      std::ranges::any_of(kernel.layouts,
                          [&](const auto& entry) { return !is_shared(entry.first); })) {
    return;
  }
  const Survey survey(state);
  if (!survey.goes_along_rows) return;
  const BufferSet written = effects_of(kernel.body).writes;
  for (const Buffer& tile : written) {
    if (!is_shared(tile) || survey.must_stay.contains(tile)) continue;
    kernel.body = replace_buffer(kernel.body, tile,
                                 kernel.allocate(tile->name, tile->type, Scope::Fragment,
                                                 static_shape(tile), tile->location));
    std::erase(kernel.buffers, tile);
    kernel.layouts.erase(tile);
    state.note(tile->location,
               fmt::format("{} is kept in registers, since each thread reads only what it wrote",
                           tile->name));
  }
}

}  // namespace smalti::cuda
