#include "plan/fill.h"

#include <algorithm>
#include <cmath>

#include "ir/walk.h"
#include "plan/rules.h"

namespace smalti::plan {
namespace {

/// Past this, a block starts and reduces more slowly than its threads gain.
constexpr int kMostThreads = 512;

double count_of(const Expr& extent) {
  constexpr int64_t kUsualCount = 16;
  return static_cast<double>(extent.as_int().value_or(kUsualCount));
}

double points_of(const Stmt& stmt) {
  if (const auto* copy = stmt.as<Copy>()) return static_cast<double>(product(copy->source.extents));
  if (const auto* fill = stmt.as<Fill>())
    return static_cast<double>(product(fill->destination.extents));
  if (const auto* reduce = stmt.as<Reduce>())
    return static_cast<double>(product(reduce->source.extents));
  if (const auto* scan = stmt.as<Scan>()) return static_cast<double>(product(scan->source.extents));
  double points = 1;
  if (const auto* loop = stmt.as<Parallel>()) {
    for (const Expr& extent : loop->extents) points *= count_of(extent);
  }
  return points;
}

/// About the operations that the busiest thread runs.
double steps_of(const Block& block, int threads) {
  double steps = 0;
  for (const Stmt& stmt : block) {
    double own = stmt.kind() == StmtKind::Parallel ? 0 : 1;
    for_each_expr(stmt, [&](const Expr& expr) {
      visit(expr, [&](const Expr& node) {
        if (node.op() > Op::Address && node.type().is_float())
          own += is_float_function(node.op()) ? kFunctionWeight : 1;
      });
    });
    const auto* loop = stmt.as<For>();
    for_each_body(stmt, [&](const Block& body) {
      own += steps_of(body, threads) * (loop != nullptr ? count_of(loop->extent) : 1);
    });
    steps += own * std::ceil(points_of(stmt) / threads);
  }
  return steps;
}

}  // namespace

int threads_to_fill(const Kernel& kernel, const Machine& machine) {
  const std::optional<int64_t> blocks = blocks_per_core(kernel, machine);
  double points = 0;
  bool multiplies = false;
  bool is_one_step = true;
  visit(kernel.body, [&](const Stmt& stmt) {
    multiplies = multiplies || stmt.kind() == StmtKind::Gemm;
    is_one_step = is_one_step && stmt.kind() < StmtKind::Gemm && stmt.kind() != StmtKind::For;
    points = std::max(points, points_of(stmt));
  });
  if (!blocks || multiplies || kernel.launch.resident_blocks > 0 || !ignores_thread_count(kernel))
    return kernel.threads;
  const int fewest_points = is_one_step ? 4 : 8;
  int threads = kernel.threads;
  while (2 * threads <= kMostThreads && *blocks * 2 * threads <= machine.threads_per_core / 2 &&
         points >= 2.0 * threads * fewest_points &&
         steps_of(kernel.body, 2 * threads) < 0.75 * steps_of(kernel.body, threads)) {
    threads *= 2;
  }
  return threads;
}

}  // namespace smalti::plan
