// Wide accesses and TMA need rows that start on 16 bytes, which a dynamic size or stride may not
// give. This pass splits such a kernel in two, with opposite conditions: one that may assume
// aligned rows, and one for everything else. Both are compiled at once, so no size recompiles.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "cuda/passes.h"
#include "ir/printer.h"
#include "ir/walk.h"

namespace smalti::cuda {
namespace {

/// The tensors that the kernel reads or writes along their last axis.
BufferSet streamed_tensors(const Kernel& kernel) {
  BufferSet tensors;
  const auto add = [&](const Buffer& buffer) {
    if (buffer->scope == Scope::Global) tensors.insert(buffer);
  };
  const auto add_rows = [&](const Block& body, const ExprSet& counters) {
    visit_exprs(body, [&](const Expr& node) {
      if (node->buffer && !node->args.empty() && uses_any(node->args.back(), counters)) {
        add(node->buffer);
      }
    });
  };
  visit(kernel.body, [&](const Stmt& stmt) {
    if (const auto* copy = stmt.as<Copy>()) {
      for (const Region* region : {&copy->source, &copy->destination}) {
        if (!region->extents.empty() && region->extents.back() > 1) add(region->buffer());
      }
    } else if (const auto* parallel = stmt.as<Parallel>()) {
      add_rows(parallel->body, {parallel->variables.begin(), parallel->variables.end()});
    } else if (const auto* loop = stmt.as<For>(); loop && loop->kind == LoopKind::Vectorized) {
      add_rows(loop->body, {loop->variable});
    }
  });
  return tensors;
}

Expr aligned_rows(const Kernel& kernel) {
  ExprSet conditions;
  for (const Buffer& tensor : streamed_tensors(kernel)) {
    const auto require_multiple = [&](const Expr& pitch) {
      if (pitch.op() != Op::Variable) return;
      conditions.insert(eq(pitch % (kVectorBytes * 8 / std::gcd<int>(tensor->type.bits, 64)), 0));
    };
    if (tensor->strides.empty()) {
      if (tensor->rank() > 1) require_multiple(tensor->shape.back());
      continue;
    }
    const Expr& last = tensor->strides.back();
    if (last.op() != Op::Variable && !last.is_int(1)) continue;
    conditions.insert(eq(last, 1));
    for (int axis = 0; axis + 1 < tensor->rank(); ++axis) require_multiple(tensor->strides[axis]);
  }
  Expr all = bool_constant(true);
  for (const Expr& condition : conditions) all = all && condition;
  return all;
}

/// What each call is checked to have of the form `size % n == 0`.
Expr required_multiples(const Function& function) {
  Expr all = bool_constant(true);
  const std::function<void(const Expr&)> add = [&](const Expr& test) {
    if (test.op() == Op::And) std::ranges::for_each(test->args, add);
    if (test.op() == Op::Eq && test.arg(1).is_int(0) && test.arg(0).op() == Op::Mod &&
        test.arg(0).arg(0).op() == Op::Variable && test.arg(0).arg(1).as_int() > 0) {
      all = all && test;
    }
  };
  for (const Assert& requirement : function.requirements) add(requirement.condition);
  return all;
}

}  // namespace

Function specialise_alignment(const Function& function) {
  Function result = function;
  result.kernels.clear();
  for (Kernel kernel : function.kernels) {
    kernel.condition = kernel.condition && required_multiples(function);
    const Expr aligned = Analyzer(function, kernel).prove(aligned_rows(kernel))
                             ? bool_constant(true)
                             : aligned_rows(kernel);
    result.kernels.push_back(kernel);
    Analyzer analyzer;
    analyzer.assume(aligned);
    if (aligned.is_int(1) || analyzer.simplify(kernel.condition).is_int(0)) continue;
    result.kernels.back().condition = kernel.condition && aligned;
    Kernel& general = result.kernels.emplace_back(kernel);
    general.name += "_unaligned";
    general.condition = kernel.condition && !aligned;
    result.notes.push_back(
        {kernel.location,
         fmt::format("unless {}, a call runs a second version with narrower accesses",
                     to_string(aligned))});
  }
  return result;
}

}  // namespace smalti::cuda
