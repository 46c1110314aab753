#include <fmt/format.h>

#include "ir/walk.h"
#include "passes/canonical.h"
#include "passes/variance.h"

namespace smalti {
namespace {

constexpr int kLoadingThreads = 32;

/// `split` is the enclosing statement that parts the threads, if any. `is_loader` says that the
/// program has picked one warp or less, whose first thread starts TMA loads at its own indices.
void check(const Block& block, const Variance& variance, const Stmt* split, bool is_loader) {
  for (const Stmt& stmt : block) {
    if (const auto* copy = stmt.as<Copy>(); is_loader && copy != nullptr && copy->barrier.defined())
      continue;
    const auto* barrier = stmt.as<Barrier>();
    const bool needs_all = is_collective(stmt) || (barrier != nullptr && !barrier->warp_only);
    if (needs_all && split != nullptr) {
      throw CompileError(
          stmt.location(),
          fmt::format(
              "every thread must reach this statement, but threads take different ways at {}",
              to_string(split->location())),
          "Move it out, or choose the threads with a condition on the thread index alone, such as "
          "`tx < 128`.");
    }
    if (is_collective(stmt)) {
      for_each_expr(stmt, [&](const Expr& expr) {
        if (!variance.varies(expr)) return;
        throw CompileError(stmt.location(),
                           "the threads share this operation, but an index, extent or value in it "
                           "varies by thread",
                           "Write it as a T.serial loop, which each thread runs for itself.");
      });
    }
    const bool splits = stmt.kind() == StmtKind::Parallel || variance.diverges(stmt);
    const auto* threads = stmt.as<Threads>();
    const bool loads = threads != nullptr ? threads->range.count <= kLoadingThreads
                                          : is_loader && stmt.kind() != StmtKind::Parallel;
    for_each_body(stmt, [&](const Block& body) {
      check(body, variance, split == nullptr && splits ? &stmt : split, loads);
    });
  }
}

}  // namespace

Function check_collectives(const Function& function) {
  for (const Kernel& kernel : function.kernels)
    check(kernel.body, Variance(kernel), nullptr, false);
  return function;
}

}  // namespace smalti
