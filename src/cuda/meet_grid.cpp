#include "cuda/meet_grid.h"

#include "ir/returns.h"
#include "ir/walk.h"
#include "passes/kept_values.h"
#include "runtime/cuda_executable.h"

namespace smalti::cuda {
namespace {

/// The blocks' additions sum to 2³¹, so the counter's top bit flips when the last has come.
constexpr const char* kSource = R"(
#ifndef SMALTI_MEET_GRID
#define SMALTI_MEET_GRID
__device__ inline void smalti_meet_grid() {
  unsigned high, low, before, now;
  asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
  const unsigned long long counter = ((unsigned long long)high << 32 | low) + 4;
  const bool is_first = (blockIdx.x | blockIdx.y | blockIdx.z) == 0;
  const unsigned share = is_first ? 0x80000001u - gridDim.x * gridDim.y * gridDim.z : 1u;
  asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(share) : "memory");
  do {
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
  } while ((int)(before ^ now) >= 0);
}
#endif
)";

bool can_stay_whole(const Kernel& kernel, int processors) {
  double blocks = 1;
  for (const Expr& extent : kernel.grid) blocks *= real(extent.as_int().value_or(processors + 1));
  // The block's barrier would miss threads that have left, and copies that are under way.
  const auto is_in_the_way = [](const Stmt& stmt) {
    const auto* copy = stmt.as<Copy>();
    return is_thread_return(stmt) || stmt.kind() == StmtKind::Issue ||
           (copy != nullptr && copy->barrier.defined());
  };
  return blocks <= processors && kernel.launch.cluster == 1 && kernel.plan == Plan{} &&
         !contains(kernel.body, is_in_the_way);
}

}  // namespace

std::optional<Function> meet_grid(Function function, int processors) {
  bool meets = false;
  for (Kernel& kernel : function.kernels) {
    if (!contains(kernel.body, is_grid_barrier)) continue;
    if (!can_stay_whole(kernel, processors)) return std::nullopt;
    meets = true;
    kernel.imported_source += kSource;
    kernel.body = rewrite(kernel.body, [&](const Stmt& stmt, Block& out) {
      if (!is_grid_barrier(stmt)) return out.push_back(stmt);
      const If first{eq(kernel.thread, 0), {stmt.with(Extern{kMeetGrid})}};
      append(out, {stmt.with(Barrier{}), stmt.with(first), stmt.with(Barrier{})});
      function.notes.push_back({stmt.location(), "the blocks wait here, in a cooperative launch"});
    });
  }
  return meets ? std::optional(function) : std::nullopt;
}

}  // namespace smalti::cuda
