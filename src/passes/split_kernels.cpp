#include "passes/split_kernels.h"

#include <algorithm>

#include "arith/analyzer.h"
#include "ir/returns.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/kept_values.h"
#include "passes/liveness.h"
#include "passes/schedule_launches.h"

namespace smalti {
namespace {

/// Each is a kernel to compile. With more, the host runs the loops.
constexpr int64_t kMostBarriers = 16;

/// Unrolls the loops around grid barriers, and decides the conditions around them.
class Unroller {
 public:
  Unroller(const Function& function, const Kernel& kernel) : analyzer_(function, kernel) {}

  /// False if a barrier has to stay in a loop or under a condition.
  bool add(const Block& block) {
    return std::ranges::all_of(block, [&](const Stmt& stmt) {
      if (stmt.kind() == StmtKind::Let) analyzer_.enter(stmt);
      if (is_grid_barrier(stmt) || !contains({stmt}, is_grid_barrier)) {
        body_.push_back(stmt);
        return true;
      }
      if (const auto* loop = stmt.as<For>()) return unroll(*loop);
      const auto* branch = stmt.as<If>();
      if (branch == nullptr) return false;
      const Expr taken = analyzer_.simplify(branch->condition);
      return taken.op() == Op::Constant &&
             add(taken.is_int(0) ? branch->else_body : branch->then_body);
    });
  }

  const Block& body() const { return body_; }

 private:
  bool unroll(const For& loop) {
    const std::optional<int64_t> turns = analyzer_.simplify(loop.extent).as_int();
    if (!turns || *turns > kMostBarriers || leaves_early(loop.body) ||
        contains(loop.body, is_thread_return)) {
      return false;
    }
    for (int64_t turn = 0; turn < *turns; ++turn) {
      const Expr counter = int_constant(loop.variable.type(), turn);
      if (!add(duplicate(substitute(loop.body, {{loop.variable, counter}}))) ||
          std::ranges::count_if(body_, is_grid_barrier) > kMostBarriers) {
        return false;
      }
    }
    return true;
  }

  Analyzer analyzer_;
  Block body_;
};

bool is_shared(const Buffer& tile) { return tile->scope == Scope::Shared; }

/// Gives the statements after one barrier what they need from before it.
class Bridge {
 public:
  Bridge(Function& function, const Kernel& kernel, const Stmt& barrier)
      : barrier_(barrier), keeper_(function, kernel, barrier) {}

  /// Puts a prologue in front of `after`, and returns the epilogue for the part that it follows.
  Block cross(const Block& before, Block& after) {
    for (auto stmt = before.rbegin(); stmt != before.rend(); ++stmt) {
      const Expr variable = defined_variable(*stmt);
      bool is_used = false;
      visit_exprs(after,
                  [&](const Expr& node) { is_used = is_used || node.get() == variable.get(); });
      BufferSet tiles = effects_of(*stmt).writes;
      std::erase_if(tiles, [&](const Buffer& tile) {
        return tile->scope == Scope::Global || carried_.contains(tile) ||
               !reads_old_contents(after, tile);
      });
      Block prologue;
      if (keeper_.can_repeat(*stmt)) {
        if (is_used || !tiles.empty()) prologue.push_back(*stmt);
      } else {
        if (is_used) prologue.push_back(carry(keeper_.keep(variable)));
        for (const Buffer& tile : tiles) prologue.push_back(carry(keeper_.keep(tile)));
        carried_.insert(tiles.begin(), tiles.end());
      }
      if (std::ranges::any_of(tiles, is_shared)) prologue.push_back(barrier_.with(Barrier{}));
      after.insert(after.begin(), prologue.begin(), prologue.end());
    }
    // These barriers are the program's own, and stay where it asks for no automatic ones.
    if (std::ranges::any_of(carried_, is_shared))
      epilogue_.insert(epilogue_.begin(), barrier_.with(Barrier{}));
    return epilogue_;
  }

 private:
  /// Adds to the epilogue what saves it, and returns what restores it.
  Stmt carry(const Keeper::Kept& kept) {
    epilogue_.push_back(kept.save);
    return kept.restore;
  }

  const Stmt& barrier_;
  Keeper keeper_;
  BufferSet carried_;
  Block epilogue_;
};

/// Adds the parts of a kernel whose barriers all stand directly in `rest`.
void add_parts(Function& function, const Kernel& kernel, Block rest) {
  // From the last part to the first, since saving a tile is one more use of it.
  std::vector<Block> parts;
  Block epilogue;
  while (true) {
    const auto barrier = std::find_if(rest.rbegin(), rest.rend(), is_grid_barrier);
    Block& part = parts.emplace_back(barrier.base(), rest.end());
    append(part, epilogue);
    if (barrier == rest.rend()) break;
    const Block before(rest.begin(), barrier.base() - 1);
    epilogue = Bridge(function, kernel, *barrier).cross(before, part);
    rest = before;
  }
  for (size_t part = 1; part <= parts.size(); ++part) {
    Kernel& next = function.kernels.emplace_back(kernel);
    if (part > 1) next.name += "_part" + std::to_string(part);
    next.body = parts[parts.size() - part];
  }
}

}  // namespace

Function split_kernels(const Function& function) {
  Function result = function;
  result.kernels.clear();
  std::vector<Block> unrolled;
  for (const Kernel& kernel : function.kernels) {
    Unroller unroller(function, kernel);
    if (unroller.add(kernel.body)) unrolled.push_back(unroller.body());
  }
  if (unrolled.size() == function.kernels.size()) {
    for (size_t i = 0; i < unrolled.size(); ++i)
      add_parts(result, function.kernels[i], unrolled[i]);
    return result;
  }
  const Expr phase = result.sizes.emplace_back(variable("phase"));
  for (const Kernel& kernel : function.kernels) schedule_launches(result, kernel, phase);
  return result;
}

}  // namespace smalti
