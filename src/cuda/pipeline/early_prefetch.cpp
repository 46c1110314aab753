#include "cuda/pipeline/early_prefetch.h"

#include <fmt/format.h>

#include <algorithm>

#include "ir/walk.h"
#include "passes/access.h"

namespace smalti::cuda {
namespace {

/// For each multiprocessor: what memory delivers while a small kernel runs.
constexpr int64_t kEarlyBytes = 48 << 10;
/// The operands of a TMA load are the destination, the map, the barrier and the coordinates.
constexpr int kMap = 1;
constexpr int kCoordinates = 3;

class Prefetcher {
 public:
  Prefetcher(const Lowering& state, const std::array<Expr, 3>& places,
             const std::array<Expr, 3>& extents)
      : state_(state), extents_(extents) {
    for (int axis = 0; axis < 3; ++axis) along_[axis].insert(places[axis]);
  }

  /// Takes note of statements that have run.
  void follow(const Block& done) {
    ready_ = effects_of(done).writes;
    for (const Stmt& stmt : done) {
      if (const auto* let = stmt.as<Let>()) define(let->variable, let->value);
    }
  }

  /// The prefetches of the block's loops, with the statements that they need.
  Block slice(const Block& block, bool is_in_loop) {
    Block out;
    for (const Stmt& stmt : block) {
      if (is_done_ || leaves_early({stmt})) break;
      if (const auto* let = stmt.as<Let>()) {
        if (define(let->variable, let->value)) out.push_back(stmt);
      } else if (const auto* branch = stmt.as<If>(); branch && is_known(branch->condition)) {
        out.push_back(map_bodies(stmt, [&](const Block& body) { return slice(body, is_in_loop); }));
      } else if (const auto* loop = stmt.as<For>(); loop && is_known(loop->extent)) {
        append(out, first_steps(stmt, is_in_loop));
      } else if (const Issue* load = as_issue(stmt, Meaning::TensorLoad); load && is_in_loop) {
        append(out, prefetch(*load, stmt.location()));
      }
    }
    const auto prefetches = [](const Stmt& stmt) { return stmt.kind() == StmtKind::Issue; };
    return contains(out, prefetches) ? out : Block{};
  }

 private:
  bool is_known(const Expr& expr) const {
    return !uses_any(expr, unknown_) && !contains(expr, [&](const Expr& node) {
      return node->buffer && !ready_.contains(node->buffer) &&
             !state_.kernel.constants.contains(storage_of(node->buffer));
    });
  }

  bool define(const Expr& variable, const Expr& value) {
    if (!is_known(value)) unknown_.insert(variable);
    for (ExprSet& varying : along_) {
      if (uses_any(value, varying) || value->reads_memory) varying.insert(variable);
    }
    return !unknown_.contains(variable);
  }

  /// Of all the TMA loads; more than is prefetched, if a loop's length is not fixed.
  int64_t bytes_of(const Block& block) const {
    int64_t bytes = 0;
    for (const Stmt& stmt : block) {
      if (const Issue* load = as_issue(stmt, Meaning::TensorLoad)) {
        const TensorMap& map = *std::ranges::find(state_.kernel.launch.tensor_maps,
                                                  load->operands[kMap]->buffer, &TensorMap::handle);
        bytes += product(map.box) * map.tensor->type.bits / 8;
      }
      const auto* loop = stmt.as<For>();
      const int64_t times = loop ? loop->extent.as_int().value_or(kEarlyBytes) : 1;
      for_each_body(stmt, [&](const Block& body) { bytes += times * bytes_of(body); });
    }
    return std::min(bytes, 2 * kEarlyBytes);
  }

  Block first_steps(const Stmt& stmt, bool is_in_loop) {
    For loop = *stmt.as<For>();
    const int64_t step = bytes_of(loop.body);
    if (step == 0 || (loop.kind == LoopKind::Unrolled && !is_in_loop)) return {};
    loop.body = slice(loop.body, true);
    if (loop.kind != LoopKind::Unrolled) {
      const int64_t room = kEarlyBytes / std::max(state_.resident_blocks, 1);
      loop.extent = minimum(loop.extent, static_cast<int>(std::max<int64_t>(room / step, 1)));
      loop.kind = LoopKind::Rolled;
      is_done_ = true;
    }
    return loop.body.empty() ? Block{} : Block{stmt.with(loop)};
  }

  Block prefetch(const Issue& load, const SourceLocation& at) const {
    std::vector<Expr> operands(load.operands.begin() + kCoordinates, load.operands.end());
    if (!std::ranges::all_of(operands, [&](const Expr& each) { return is_known(each); })) return {};
    Expr is_own = bool_constant(true);
    for (int axis = 0; axis < 3; ++axis) {
      const auto varies = [&](const Expr& each) { return uses_any(each, along_[axis]); };
      if (std::ranges::any_of(operands, varies)) continue;
      if (extents_[axis].as_int().value_or(1) > 1) return {};
      is_own = is_own && eq(extents_[axis], 1);
    }
    const std::string name = fmt::format("tma.prefetch.{}d", operands.size());
    operands.insert(operands.begin(), load.operands[kMap]);
    return {Stmt(at, If{is_own, {issue(at, name, operands)}})};
  }

  const Lowering& state_;
  const std::array<Expr, 3>& extents_;
  std::array<ExprSet, 3> along_;  ///< The variables that change along each axis of the grid.
  ExprSet unknown_;               ///< Those that depend on memory.
  BufferSet ready_;               ///< Variables that statements before the wait have set.
  bool is_done_ = false;
};

}  // namespace

Block prefetch_first_steps(const Lowering& state, const Block& done, const Block& work,
                           const std::array<Expr, 3>& places, const std::array<Expr, 3>& extents) {
  Prefetcher prefetcher(state, places, extents);
  prefetcher.follow(done);
  return duplicate(prefetcher.slice(work, false));
}

}  // namespace smalti::cuda
