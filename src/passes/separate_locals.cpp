#include <algorithm>
#include <vector>

#include "ir/walk.h"
#include "passes/access.h"
#include "passes/canonical.h"
#include "passes/liveness.h"
#include "passes/variance.h"

namespace smalti {
namespace {

bool needs_all_threads(const Stmt& stmt) {
  const auto* barrier = stmt.as<Barrier>();
  return is_collective(stmt) || (barrier != nullptr && !barrier->warp_only);
}

Buffer another(Kernel& kernel, const Buffer& local) {
  return kernel.allocate(local->name, local->type, Scope::Local, static_shape(local),
                         local->location);
}

/// Gives each range of threads its own, if the ranges that use it have no thread in common.
void separate_roles(Kernel& kernel, const Buffer& local) {
  std::vector<ThreadRange> ranges;
  for (const Stmt& stmt : kernel.body) {
    if (!effects_of(stmt).touches(local)) continue;
    const auto* threads = stmt.as<Threads>();
    const auto meets = [&](const ThreadRange& other) {
      const auto [first, count] = threads->range;
      return first < other.first + other.count && other.first < first + count;
    };
    if (threads == nullptr || std::ranges::any_of(ranges, meets)) return;
    ranges.push_back(threads->range);
  }
  for (Stmt& stmt : kernel.body) {
    if (ranges.size() > 1 && effects_of(stmt).touches(local))
      stmt = replace_buffer({stmt}, local, another(kernel, local))[0];
  }
}

/// Gives its own to each run of statements from one that overwrites it up to the next.
Block separate_uses(Kernel& kernel, const Buffer& local, Block block) {
  auto start = block.end();
  for (auto stmt = block.begin(); stmt != block.end(); ++stmt) {
    const auto leaves_threads_out = [](const Stmt& each) {
      return each.kind() == StmtKind::Threads || each.kind() == StmtKind::Parallel;
    };
    if (!overwrites(*stmt, local) || contains({*stmt}, leaves_threads_out)) continue;
    if (start != block.end() && !leaves_early({start, stmt}))
      std::ranges::copy(replace_buffer({start, stmt}, local, another(kernel, local)), start);
    start = stmt;
  }
  for (Stmt& stmt : block) {
    if (stmt.kind() == StmtKind::Parallel) continue;
    stmt = map_bodies(stmt, [&](const Block& body) { return separate_uses(kernel, local, body); });
  }
  return block;
}

}  // namespace

Function separate_locals(const Function& function) {
  Function result = function;
  for (Kernel& kernel : result.kernels) {
    const Variance variance(kernel);
    const auto parts_threads = [&](const Stmt& stmt) {
      return variance.diverges(stmt) && contains({stmt}, needs_all_threads);
    };
    if (!contains(kernel.body, parts_threads)) continue;
    BufferSet viewed;
    visit_exprs(kernel.body, [&](const Expr& node) {
      if (node->buffer && node->buffer->base) viewed.insert(storage_of(node->buffer));
    });
    for (const Buffer& local : std::vector(kernel.buffers)) {
      if (local->scope != Scope::Local || !variance.varies(local) || viewed.contains(local))
        continue;
      separate_roles(kernel, local);
      kernel.body = separate_uses(kernel, local, kernel.body);
    }
  }
  return result;
}

}  // namespace smalti
