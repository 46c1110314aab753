#include "cpu/loops/long_loops.h"

#include <algorithm>

#include "arith/analyzer.h"
#include "arith/linear.h"
#include "ir/walk.h"

namespace smalti::cpu {
namespace {

constexpr int64_t kMostUncountedWork = kWorkBetweenPolls;
/// The work of a trip is an upper bound, and often a loose one: it must not poll at every trip.
constexpr int64_t kMostCharged = kWorkBetweenPolls / 16;
constexpr int64_t kLightTrip = 1 << 10;
constexpr int64_t kUsualLoopWork = 1 << 14;
constexpr int64_t kMicrokernelWork = 1 << 16;

bool steps_through_memory(const For& loop) {
  const auto steps = [&](const Expr& index) {
    return slope(index, loop.variable).value_or(0) != 0;
  };
  bool found = false;
  visit_exprs(loop.body, [&](const Expr& node) {
    found = found || (node->buffer != nullptr && std::ranges::any_of(node->args, steps));
  });
  return found;
}

int64_t work_of(const Block& block, Analyzer& analyzer, LongLoops& found) {
  int64_t total = 0;
  for (const Stmt& stmt : block) {
    for_each_expr(stmt, [&](const Expr& expr) { total += expr->size; });
    const auto* call = stmt.as<Extern>();
    if (call != nullptr && !call->function.starts_with("sm::")) total += kMicrokernelWork;
    if (stmt.kind() == StmtKind::Let) analyzer.enter(stmt);
    const auto* loop = stmt.as<For>();
    int64_t trips = stmt.kind() == StmtKind::While ? Interval::kInfinity : 1;
    if (loop != nullptr && loop->kind != LoopKind::Vectorized)
      trips = std::max<int64_t>(analyzer.bounds(loop->extent).high, 1);
    int64_t heaviest = 0;  // Of a branch's ways.
    for_each_body(stmt, [&](const Block& body) {
      const Analyzer::Scope scope(analyzer);
      analyzer.enter(stmt);
      const int64_t trip = work_of(body, analyzer, found) + 1;
      if (trips > 1 && trips > kMostUncountedWork / trip) {
        const bool is_light = loop != nullptr && trip < kLightTrip && !leaves_early(body);
        found.loops[stmt.identity()] = {std::min(trip, kMostCharged), is_light,
                                        is_light && steps_through_memory(*loop)};
        heaviest = kUsualLoopWork;
      } else {
        heaviest = std::max(heaviest, trips * trip);
      }
    });
    total += heaviest;
  }
  return total;
}

}  // namespace

LongLoops find_long_loops(const Function& function, const Kernel& kernel) {
  Analyzer analyzer(function, kernel);
  LongLoops found;
  found.block = std::min(work_of(kernel.body, analyzer, found) + 1, kMostCharged);
  return found;
}

}  // namespace smalti::cpu
