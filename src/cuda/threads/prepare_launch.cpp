// Starts the kernel by initialising its mbarriers, and lists what the launch must pass and check.
#include <fmt/format.h>

#include <algorithm>

#include "cuda/passes.h"
#include "ir/walk.h"

namespace smalti::cuda {
namespace {

Block prologue(const Lowering& state) {
  const Kernel& kernel = state.kernel;
  const SourceLocation& at = kernel.location;
  Block start;
  for (const Buffer& buffer : kernel.buffers) {
    for (size_t i = 0; i < buffer->arrivals.size(); ++i) {
      start.push_back(issue(at, "mbarrier.init",
                            {address(buffer, {static_cast<int>(i)}), buffer->arrivals[i]}));
    }
  }
  if (start.empty()) return {};
  start.push_back(issue(at, "mbarrier.init_fence"));
  Block block;
  for (const TensorMap& map : kernel.launch.tensor_maps) {
    block.push_back(issue(at, "tma.prefetch_map", {address(map.handle, {0})}));
  }
  append(block, start);
  return {Stmt(at, If{eq(kernel.thread, 0), block}),
          kernel.launch.cluster > 1
              ? issue(at, "cluster.meet")
              : issue(at, "bar.sync", {0, round_up(kernel.threads, state.machine.warp_size)})};
}

void check_instruction(const Lowering& state, const Stmt& stmt) {
  const Instruction& entry = *stmt.as<Issue>()->instruction;
  if (state.machine.has(entry.feature)) return;
  throw CompileError(stmt.location(),
                     fmt::format("{} needs the feature \"{}\", which the target, {}, lacks",
                                 entry.name, entry.feature, state.machine.architecture),
                     "Use T.copy, T.gemm and T.Pipelined, which choose instructions that it has.");
}

}  // namespace

void prepare_launch(Lowering& state) {
  Kernel& kernel = state.kernel;
  Launch& launch = kernel.launch;
  if (launch.cluster > 1 && !state.machine.has(instruction_named("cluster.sync")->feature)) {
    throw CompileError(kernel.location, state.machine.architecture + " has no clusters",
                       "Use T.Kernel, and T.sync_grid where blocks must wait for each other.");
  }
  visit(kernel.body, [&](const Stmt& stmt) {
    const auto* op = stmt.as<Issue>();
    if (op == nullptr) return;
    check_instruction(state, stmt);
    for (const Expr& operand : op->operands) {
      if (operand.op() != Op::Address || operand->buffer->scope != Scope::Global) continue;
      int& alignment = launch.alignments[storage_of(operand->buffer)];
      alignment = std::max({alignment, op->instruction->bytes, 1});
    }
  });
  // The next kernel sets itself up as soon as there is room for it, and waits for this one's end.
  Block body;
  if (launch.starts_early && !kernel.releases_late)
    body.push_back(issue(kernel.location, "launch.release"));
  append(body, prologue(state));
  append(body, kernel.body);
  kernel.body = body;

  BufferSet tensors;
  ExprSet variables;
  visit_exprs(kernel.body, [&](const Expr& node) {
    if (node->buffer) tensors.insert(storage_of(node->buffer));
    if (node.op() == Op::Variable) variables.insert(node);
  });
  launch.tensors = state.function.tensors();
  std::erase_if(launch.tensors, [&](const Buffer& tensor) { return !tensors.contains(tensor); });
  launch.scalars = state.function.scalars();
  if (launch.processors.defined()) launch.scalars.push_back(launch.processors);
  std::erase_if(launch.scalars, [&](const Expr& scalar) { return !variables.contains(scalar); });
}

}  // namespace smalti::cuda
