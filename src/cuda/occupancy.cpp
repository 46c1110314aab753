#include "cuda/occupancy.h"

#include <algorithm>

#include "ir/walk.h"
#include "plan/rules.h"

namespace smalti::cuda {

namespace {

int64_t blocks_without_memory(const Lowering& state) {
  const Machine& machine = state.machine;
  const int64_t by_threads = cost::blocks_by_threads(machine, state.kernel.threads);
  return std::min(by_threads, plan::blocks_per_core(state.kernel, machine).value_or(by_threads));
}

}  // namespace

int most_resident_blocks(const Lowering& state) {
  const int64_t by_memory = cost::blocks_by_memory(state.machine, state.kernel.launch.shared_bytes);
  return static_cast<int>(std::max<int64_t>(1, std::min(by_memory, blocks_without_memory(state))));
}

int register_limit(const Lowering& state) {
  const int64_t threads = round_up(state.kernel.threads, state.machine.warp_size);
  const int64_t share =
      cost::register_file(state.machine) / (threads * most_resident_blocks(state));
  return static_cast<int>(std::min<int64_t>(share, cost::kMostRegisters));
}

int blocks_to_declare(const Lowering& state) {
  constexpr int kUsualRegisters = 64;
  const int limit = register_limit(state);
  const int blocks = most_resident_blocks(state);
  if (limit == cost::kMostRegisters || blocks == 1) return 1;
  int64_t needed = state.footprint.fragment_registers + kWorkingRegisters;
  for (const Kernel& written : state.function.kernels) {
    for (const Buffer& array : written.buffers) {
      if (written.origin == state.kernel.origin && array->scope == Scope::Local)
        needed += ceil_div(product(static_shape(array)) * array->type.bits, int64_t{32});
    }
  }
  const bool is_known = !contains(state.kernel.body, [](const Stmt& stmt) {
    return stmt.kind() == StmtKind::Extern || as_issue(stmt, Meaning::RegistersGrow) != nullptr;
  });
  const bool is_large = limit * blocks <= 2 * kUsualRegisters;
  // Where shared memory is what keeps blocks away, the assembler judges best without a limit,
  // unless blocks are so large that a few more registers would leave one alone, with no other to
  // work while it waits. Those of a cluster wait longest. A kernel that holds little must not spend
  // all on loading ahead.
  if (blocks < blocks_without_memory(state)) {
    if (is_large || (is_known && state.kernel.launch.cluster > 1)) return 0;
    const bool holds_little = is_known && needed <= kUsualRegisters / 2 + kWorkingRegisters / 2;
    return holds_little ? std::clamp(limit * blocks / (kUsualRegisters + 16), 1, blocks) : 1;
  }
  if (!is_known) return 1;
  if (limit >= std::max<int64_t>(kUsualRegisters, needed)) return blocks;
  // Left alone, the assembler would keep none for loads beside large fragments. Told of one block,
  // it spends so many that a large block stays alone.
  return needed > kUsualRegisters + (is_large ? kWorkingRegisters / 2 : 0) ? 1 : 0;
}

bool is_underfilled(const Lowering& state) {
  return 2 * most_resident_blocks(state) * state.kernel.threads <= state.machine.threads_per_core;
}

}  // namespace smalti::cuda
