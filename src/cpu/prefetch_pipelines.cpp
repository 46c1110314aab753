#include "cpu/prefetch_pipelines.h"

#include <fmt/format.h>

#include "cpu/microkernel.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/guard_accesses.h"

namespace smalti::cpu {
namespace {

constexpr std::string_view kPrefetch = "sm::prefetch";

/// The Address of the state through which the block's microkernels prefetch, if it has any.
Expr lookahead_state(const Block& block) {
  Expr state;
  visit(block, [&](const Stmt& stmt) {
    const auto* call = stmt.as<Extern>();
    if (call != nullptr && !call->arguments.empty() && !call->function.starts_with("sm::"))
      state = call->arguments.front();
  });
  return state;
}

/// The first element, pitch, columns and rows of the next trip's box, if it is rows of a tensor.
std::vector<Expr> next_box(const Access& access, const For& loop, const ExprSet& inner) {
  const Buffer& tensor = access.buffer;
  const int last = tensor->rank() - 1;
  const std::vector<Expr> strides = strides_of(tensor);
  if (tensor->scope != Scope::Global || !access.reads || access.precision == Precision::Unknown ||
      last < 0 || !strides[last].is_int(1)) {
    return {};
  }
  const Expr here = address(tensor, access.base);
  if (!uses(here, loop.variable) || uses_any(here, inner) || here->reads_memory) return {};
  const Expr next = substitute(here, {{loop.variable, loop.variable + 1}});
  const auto inside = [&](int axis) {
    return minimum(access.extents[axis], tensor->shape[axis] - next.arg(axis));
  };
  std::vector<Expr> box{next, 0, inside(last), 1};
  for (int axis = 0; axis < last; ++axis) {
    if (access.extents[axis].is_int(1)) continue;
    if (!box[3].is_int(1)) return {};
    box[1] = strides[axis];
    box[3] = inside(axis);
  }
  return uses_any(box[2] + box[3], inner) ? std::vector<Expr>() : box;
}

/// The elements of a box that is one short run of a dense tensor, or 0.
int64_t run_length(const Access& access) {
  constexpr int64_t kLongestBytes = 4096;
  const Buffer& tensor = access.buffer;
  if (tensor->scope != Scope::Global || access.precision == Precision::Unknown) return 0;
  int64_t length = 1;
  bool is_whole = true;
  for (int axis = tensor->rank() - 1; axis >= 0; --axis) {
    const int64_t extent = access.extents[axis].as_int().value_or(0);
    length *= is_whole || extent == 1 ? extent : 0;
    is_whole = is_whole && tensor->strides.empty() && tensor->shape[axis].is_int(extent);
  }
  return length * tensor->type.bytes() <= kLongestBytes ? length : 0;
}

/// Prefetches for what the lanes of a loop's Parallel statements read.
Block stream_requests(const Stmt& stmt, Analyzer& analyzer) {
  const For& loop = *stmt.as<For>();
  const ExprSet inner = variables_defined_in(loop.body);
  Block requests;
  for (const Stmt& each : loop.body) {
    const auto* parallel = each.as<Parallel>();
    if (parallel == nullptr) continue;
    BufferSet streamed;
    visit_exprs(parallel->body, [&](const Expr& node) {
      if (node.op() == Op::Load && uses(node, parallel->variables.back()))
        streamed.insert(node->buffer);
    });
    // Boxes a constant apart become one.
    struct Run {
      Expr first;
      int64_t length = 0;
    };
    BufferMap<Run> runs;
    for (const Access& access : accesses_of(each, analyzer)) {
      if (!streamed.contains(access.buffer) || run_length(access) == 0) continue;
      const Expr first = address(access.buffer, access.base);
      if (!uses(first, loop.variable) || uses_any(first, inner) || first->reads_memory) continue;
      Run& run = runs.try_emplace(access.buffer, Run{first}).first->second;
      const auto gap =
          analyzer.simplify(element_offset(first) - element_offset(run.first)).as_int();
      if (gap && *gap <= run.length) run.length = std::max(run.length, *gap + run_length(access));
    }
    for (const auto& [tensor, run] : runs) {
      const Expr ahead = substitute(run.first, {{loop.variable, loop.variable + loop.stages}});
      requests.push_back(each.with(Extern{fmt::format("{}<{}>", kPrefetch, run.length), {ahead}}));
    }
  }
  return requests;
}

}  // namespace

Function prefetch_pipelines(const Function& function) {
  Function result = function;
  for (Kernel& kernel : result.kernels) {
    Analyzer analyzer(function, kernel);
    int boxes = 0;  // Inner loops come first, and so get the numbers that are served first.
    kernel.body = rewrite_in_context(kernel.body, analyzer, [&](const Stmt& stmt, Block& out) {
      const auto* loop = stmt.as<For>();
      if (loop == nullptr || loop->stages == 0 || loop->extent->reads_memory)
        return out.push_back(stmt);
      const Expr state = lookahead_state(loop->body);
      const Analyzer::Scope scope(analyzer);
      analyzer.enter(stmt);
      if (!state.defined()) {
        For streaming = *loop;
        streaming.body = stream_requests(stmt, analyzer);
        append(streaming.body, loop->body);
        return out.push_back(stmt.with(streaming));
      }
      const ExprSet inner = variables_defined_in(loop->body);
      Block requests;
      for (const Stmt& each : loop->body) {
        if (each.kind() != StmtKind::Parallel) continue;
        for (const Access& access : accesses_of(each, analyzer)) {
          std::vector<Expr> arguments = next_box(access, *loop, inner);
          if (arguments.empty()) continue;
          arguments.insert(arguments.begin(), state);
          requests.push_back(each.with(
              Extern{fmt::format("sm::look_ahead<{}>", boxes++ % kLookaheadBoxes), arguments}));
        }
      }
      For prefetching = *loop;
      prefetching.body.insert(prefetching.body.begin(),
                              stmt.with(If{loop->variable + 1 < loop->extent, requests}));
      out.push_back(stmt.with(prefetching));
    });
  }
  return result;
}

}  // namespace smalti::cpu
