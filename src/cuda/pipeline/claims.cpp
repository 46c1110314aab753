#include "cuda/pipeline/claims.h"

#include "cuda/tiles/placement.h"
#include "ir/walk.h"
#include "passes/access.h"

namespace smalti::cuda {
namespace {

/// Whether the loop's own threads make its accesses to that buffer, as its layout says.
bool keeps_layout(const Parallel& loop, const Buffer& buffer) {
  if (loop.is_async || !loop.layout) return false;
  if (buffer->scope != Scope::Global || loop.variables.size() != 2) return true;
  // `stage_stores` gives the stores of such a layout to other lanes.
  return !loop.layout->divide(*instruction_named("mma.m16n8k16.f32.f16.f16")->operands[0].layout);
}

}  // namespace

Claims::Claims(const Lowering& state, const Variance& variance)
    : state_(state), analyzer_(with_loop_bounds(state)) {
  const std::vector<Expr> scalars = state.function.scalars();
  fixed_.insert(scalars.begin(), scalars.end());
  fixed_.insert(state.kernel.block.begin(), state.kernel.block.end());
  fix_variables(state.kernel.body, variance);
}

void Claims::fix_variables(const Block& block, const Variance& variance) {
  for (const Stmt& stmt : block) {
    const auto* let = stmt.as<Let>();
    if (let != nullptr && !variance.varies(let->variable)) fixed_.insert(let->variable);
    if (stmt.kind() == StmtKind::If && !variance.diverges(stmt))
      for_each_body(stmt, [&](const Block& body) { fix_variables(body, variance); });
  }
}

std::vector<std::shared_ptr<Claim>> Claims::of(const Stmt& stmt, ThreadRange range) const {
  std::vector<std::shared_ptr<Claim>> claims;
  gather(stmt, {.range = range}, claims);
  return claims;
}

void Claims::gather(const Stmt& stmt, const Claim& around,
                    std::vector<std::shared_ptr<Claim>>& claims) const {
  for_each_mention(stmt, [&](const Mention& mention) {
    const Buffer& buffer = mention.element->buffer;
    const bool is_known = buffer->scope <= Scope::Shared && stmt.kind() <= StmtKind::Atomic &&
                          (!around.loop || keeps_layout(*around.loop->as<Parallel>(), buffer));
    const bool is_header = stmt.kind() == StmtKind::If && !around.loop;
    claims.push_back(is_known || is_header ? std::make_shared<Claim>(
                                                 Claim{mention.element, around.range, around.loop})
                                           : nullptr);
  });
  Claim inside = around;
  if (const auto* threads = stmt.as<Threads>()) inside.range = threads->range;
  if (stmt.kind() == StmtKind::Parallel) inside.loop = stmt;
  for_each_body(stmt, [&](const Block& body) {
    for (const Stmt& each : body) gather(each, inside, claims);
  });
}

void Claims::solve(Claim& claim) {
  if (std::exchange(claim.is_solved, true)) return;
  const Analyzer::Scope scope(analyzer_);
  const Expr thread = variable("thread");
  ExprMap<Expr> values{{state_.kernel.thread, thread + claim.range.first}};
  if (claim.loop) {
    const Parallel& loop = *claim.loop->as<Parallel>();
    const Expr slot = variable("slot");
    analyzer_.bind_range(slot, loop.layout->slot_count());
    const std::vector<Expr> point = loop.layout->index(thread, slot);
    for (size_t axis = 0; axis < point.size(); ++axis) values[loop.variables[axis]] = point[axis];
  }
  claim.owner = digits_in_index(substitute(claim.element, values), thread, claim.range.count,
                                fixed_, analyzer_);
}

bool Claims::are_private(Claim& a, Claim& b) {
  if (a.element->buffer != b.element->buffer || a.range != b.range) return false;
  solve(a);
  if (!a.owner) return false;
  solve(b);
  return a.owner == b.owner;
}

}  // namespace smalti::cuda
