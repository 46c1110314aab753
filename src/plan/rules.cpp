#include "plan/rules.h"

#include <algorithm>

#include "ir/walk.h"

namespace smalti::plan {

bool allows_producer(const Machine& machine, const CompileOptions& options) {
  return options.tensor_maps && options.warp_specialisation && machine.offers(Meaning::TensorLoad);
}

bool allows_clusters(const Machine& machine) {
  return machine.offers(Meaning::TensorLoadMulticast);
}

bool ignores_thread_count(const Kernel& kernel) {
  bool ignores = std::ranges::none_of(
      kernel.layouts, [](const auto& entry) { return entry.first->scope == Scope::Fragment; });
  visit_exprs(kernel.body,
              [&](const Expr& node) { ignores = ignores && !same(node, kernel.thread); });
  const Block outside = rewrite(kernel.body, [&](const Stmt& stmt, Block& out) {
    const auto* loop = stmt.as<Parallel>();
    if (loop == nullptr || loop->layout) out.push_back(stmt);
  });
  return ignores && !contains(outside, [](const Stmt& stmt) {
           const StmtKind kind = stmt.kind();
           const bool is_counted = kind >= StmtKind::Atomic && kind <= StmtKind::Issue &&
                                   kind != StmtKind::Barrier && kind != StmtKind::Assert;
           return is_counted || kind == StmtKind::Threads || kind == StmtKind::Parallel;
         });
}

std::optional<int64_t> blocks_per_core(const Kernel& kernel, const Machine& machine) {
  constexpr int64_t kMany = 1 << 20;
  int64_t blocks = 1;
  for (const Expr& extent : kernel.grid) {
    if (!extent.as_int()) return std::nullopt;
    blocks = std::min(blocks * std::clamp<int64_t>(*extent.as_int(), 1, kMany), kMany);
  }
  return ceil_div(blocks, int64_t{machine.cores});
}

bool wants_more_threads(int threads, const cost::Footprint& footprint) {
  return threads <= cost::kWarpgroup &&
         footprint.fragment_registers + cost::kWorkingRegisters > cost::kMostRegisters;
}

bool launches_early(const Plan& plan, const Machine& machine, int resident_blocks) {
  return plan.early_launch.value_or(plan.producer == true && resident_blocks == 1) &&
         machine.offers(Meaning::LaunchOrder);
}

}  // namespace smalti::plan
