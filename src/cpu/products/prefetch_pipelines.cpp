#include "cpu/products/prefetch_pipelines.h"

#include <fmt/format.h>

#include <algorithm>

#include "cpu/products/call_microkernels.h"
#include "cpu/products/microkernel.h"
#include "cpu/products/nested_reads.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/guard_accesses.h"

namespace smalti::cpu {
namespace {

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

/// The accesses of a Parallel loop. The analysis bounds an extent that is dynamic, and here it is
/// wanted exactly.
std::vector<Access> boxes_of(const Stmt& stmt, Analyzer& analyzer) {
  const Parallel& loop = *stmt.as<Parallel>();
  if (std::ranges::all_of(loop.extents,
                          [](const Expr& extent) { return extent.as_int().has_value(); }))
    return accesses_of(stmt, analyzer);
  std::vector<Access> boxes;
  visit_exprs(loop.body, [&](const Expr& node) {
    if (!node->buffer) return;
    Access& box = boxes.emplace_back(Access{node->buffer, node.op() == Op::Load});
    for (const Expr& argument : node->args) {
      Linear base = Linear::of(argument);
      Expr extent = 1;
      for (size_t axis = 0; axis < loop.variables.size(); ++axis) {
        const int64_t step = std::max<int64_t>(base.coefficient(loop.variables[axis]), 0);
        base = base - Linear::term(loop.variables[axis], step);
        if (step > 0) extent = extent + (loop.extents[axis] - 1) * step;
      }
      box.base.push_back(base.to_expr(argument.type()));
      box.extents.push_back(extent);
    }
  });
  return boxes;
}

/// A trip of a loop, as the values that variables have in it, and whether it comes next.
struct Trip {
  ExprMap<Expr> values;
  Expr is_next;
};

/// The first element, pitch, columns and rows that a box has in that trip, if it is rows of a
/// tensor.
std::vector<Expr> box_to_fetch(const Access& access, const For& loop, const Trip& trip,
                               const ExprSet& inner) {
  const Buffer& tensor = access.buffer;
  const int last = tensor->rank() - 1;
  const std::vector<Expr> strides = strides_of(tensor);
  if (tensor->scope != Scope::Global || access.precision == Precision::Unknown || last < 0 ||
      !strides[last].is_int(1)) {
    return {};
  }
  const Expr here = address(tensor, access.base);
  if (!uses(here, loop.variable) || uses_any(here, inner) || here->reads_memory) return {};
  const auto later = [&](const Expr& expr) { return substitute(expr, trip.values); };
  const Expr next = later(here);
  const auto inside = [&](int axis) {
    return minimum(later(access.extents[axis]), tensor->shape[axis] - next.arg(axis));
  };
  std::vector<Expr> box{next, 0, inside(last), 1};
  for (int axis = 0; axis < last; ++axis) {
    if (access.extents[axis].is_int(1)) continue;
    if (!box[3].is_int(1)) return {};
    box[1] = strides[axis];
    box[3] = inside(axis);
  }
  const Expr sizes = box[2] + box[3];
  return uses_any(sizes, inner) || sizes->reads_memory ? std::vector<Expr>() : box;
}

/// The elements of a box that is one short run of a tensor, or 0.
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

/// The body of `own`, which is the pipelined `loop` or a plain one in it, after prefetches for what
/// the lanes of its Parallel statements read and write.
Block with_stream_requests(const For& own, const For& loop, Analyzer& analyzer) {
  constexpr size_t kMostRuns = 16;
  const ExprSet inner = variables_defined_in(own.body);
  Block requests;
  Block body = own.body;
  for (Stmt& each : body) {
    if (const auto* nested = each.as<For>(); nested != nullptr && nested->stages == 0) {
      const Analyzer::Scope scope(analyzer);
      analyzer.enter(each);
      For prefetching = *nested;
      prefetching.body = with_stream_requests(*nested, loop, analyzer);
      each = each.with(prefetching);
    }
    const auto* parallel = each.as<Parallel>();
    if (parallel == nullptr) continue;
    BufferSet streamed;
    visit_exprs(parallel->body, [&](const Expr& node) {
      if (node->buffer && uses(node, parallel->variables.back())) streamed.insert(node->buffer);
    });
    // Boxes a constant apart become one.
    struct Run {
      Expr first;
      int64_t length = 0;
    };
    std::vector<Run> runs;
    for (const Access& access : accesses_of(each, analyzer)) {
      if (!streamed.contains(access.buffer) || run_length(access) == 0) continue;
      const Expr first = address(access.buffer, access.base);
      const bool moves = uses(first, loop.variable) && uses(first, own.variable);
      if (!moves || uses_any(first, inner) || first->reads_memory) continue;
      bool is_new = true;
      for (Run& run : runs) {
        if (run.first->buffer != access.buffer) continue;
        const auto gap =
            analyzer.simplify(element_offset(first) - element_offset(run.first)).as_int();
        is_new = is_new && !gap;
        if (gap && *gap <= run.length) run.length = std::max(run.length, *gap + run_length(access));
      }
      if (is_new && runs.size() < kMostRuns) runs.push_back({first, run_length(access)});
    }
    for (const Run& run : runs) {
      const Expr ahead = substitute(run.first, {{loop.variable, loop.variable + loop.stages}});
      requests.push_back(each.with(Extern{fmt::format("sm::prefetch<{}>", run.length), {ahead}}));
    }
  }
  append(requests, body);
  return requests;
}

/// The boxes of tensors that the block's microkernels read in place. Of those that start at one
/// address, only the first counts.
std::vector<Access> boxes_in_place(const Block& block) {
  std::vector<Access> boxes;
  ExprSet seen;
  visit(block, [&](const Stmt& stmt) {
    const auto* call = stmt.as<Extern>();
    if (call == nullptr || call->function != kReadsInPlace) return;
    const Expr& first = call->arguments[0];
    if (!seen.insert(first).second) return;
    Access& box =
        boxes.emplace_back(Access{.buffer = first->buffer, .reads = true, .base = first->args});
    box.extents.assign(box.base.size() - 2, 1);
    box.extents.insert(box.extents.end(), {call->arguments[1], call->arguments[2]});
  });
  return boxes;
}

/// Where blocks keep tiles, a thread mostly goes on to the next along x. This knows each loop's
/// first trip there.
class NextBlock {
 public:
  explicit NextBlock(const Kernel& kernel) : place_(kernel.block[0]) {
    if (!kernel.launch.continues.defined()) return;
    find(kernel.body, {{{place_, place_ + 1}}, place_ + 1 < kernel.grid[0]});
  }

  /// Null if it is unknown, or the box is the same there.
  const Trip* trip_for(const For& loop, const Access& access) const {
    return uses(address(access.buffer, access.base), place_) ? trip_for(loop) : nullptr;
  }

  const Trip* trip_for(const For& loop) const {
    const auto found = trips_.find(loop.variable);
    return found != trips_.end() ? &found->second : nullptr;
  }

 private:
  void find(const Block& block, Trip trip) {
    for (const Stmt& stmt : block) {
      if (const auto* let = stmt.as<Let>()) {
        // Nothing may be read for a block that has not begun.
        if (let->value->reads_memory) return;
        trip.values[let->variable] = substitute(let->value, trip.values);
      }
      const auto* loop = stmt.as<For>();
      if (loop == nullptr || loop->extent->reads_memory) continue;
      Trip inside = trip;
      inside.values[loop->variable] = int_constant(loop->variable.type(), 0);
      inside.is_next = trip.is_next && loop->variable + 1 >= loop->extent &&
                       substitute(loop->extent, trip.values) > 0;
      trips_[loop->variable] = inside;
      find(loop->body, inside);
    }
  }

  Expr place_;
  ExprMap<Trip> trips_;
};

/// Asks the loop's microkernels to fetch what they and its Parallel statements read in the next
/// trip, and what those after them write in this one. `boxes` counts the requests so far.
Block box_requests(For loop, const Kernel& kernel, const NextBlock& next_block, Analyzer& analyzer,
                   int& boxes) {
  const Expr state = lookahead_state(loop.body);
  ExprMap<Expr> values;
  for (const Stmt& each : loop.body) {
    const auto* let = each.as<Let>();
    if (let != nullptr && let->value.type().is_index() && !let->value->reads_memory)
      values[let->variable] = substitute(let->value, values);
  }
  loop.body = substitute(loop.body, values);
  const ExprSet inner = variables_defined_in(loop.body);
  const Trip next{{{loop.variable, loop.variable + 1}}, loop.variable + 1 < loop.extent};
  Block requests;
  const auto request = [&](const Stmt& at, const Access& access, const Expr& is_written) {
    const Trip present{{}, is_written};
    const std::string function = fmt::format("sm::look_ahead<{}>", boxes % kLookaheadBoxes);
    const size_t before = requests.size();
    for (const Trip* trip : {access.reads ? &next : &present,
                             access.reads ? next_block.trip_for(loop, access) : nullptr}) {
      if (trip == nullptr) continue;
      std::vector<Expr> arguments = box_to_fetch(access, loop, *trip, inner);
      if (arguments.empty()) continue;
      arguments.insert(arguments.begin(), state);
      requests.push_back(at.with(If{trip->is_next, {at.with(Extern{function, arguments})}}));
    }
    boxes += requests.size() > before ? 1 : 0;
  };
  const auto request_nest = [&](const Stmt& nest) {
    const ExprSet own = variables_defined_in({nest});
    const Block asking = nested_reads(nest, analyzer, [&](const ReadBox& box) -> Block {
      if (!uses(box.first, loop.variable) && !uses_any(box.first, own)) return {};
      return {nest.with(Extern{fmt::format("sm::look_ahead<{}>", boxes++ % kLookaheadBoxes),
                               {state, box.first, box.pitch, box.columns, box.rows}})};
    });
    const ExprSet again = variables_defined_in(asking);
    bool is_free = !asking.empty();
    bool follows_blocks = false;
    visit_exprs(asking, [&](const Expr& node) {
      is_free =
          is_free && (node.op() != Op::Variable || !inner.contains(node) || again.contains(node));
      follows_blocks = follows_blocks || same(node, kernel.block[0]);
    });
    for (const Trip* trip : {&next, follows_blocks ? next_block.trip_for(loop) : nullptr}) {
      if (is_free && trip != nullptr)
        requests.push_back(
            nest.with(If{trip->is_next, duplicate(substitute(asking, trip->values))}));
    }
  };
  const Expr& continues = kernel.launch.continues;
  bool has_multiplied = false;
  for (const Stmt& each : loop.body) {
    const auto* branch = each.as<If>();
    const bool is_guarded = branch != nullptr && branch->then_body.size() == 1 &&
                            !branch->condition->reads_memory && !uses_any(branch->condition, inner);
    // A tile that may be kept is loaded in each trip, if there is a next one.
    const bool is_read = !is_guarded || (continues.defined() && uses(branch->condition, continues));
    const Stmt& mover = is_guarded ? branch->then_body[0] : each;
    has_multiplied = has_multiplied || lookahead_state({each}).defined();
    for (const Access& access : boxes_in_place({each})) request(each, access, {});
    if (each.kind() == StmtKind::For && !lookahead_state({each}).defined()) request_nest(each);
    if (mover.kind() != StmtKind::Parallel) continue;
    for (const Access& access : boxes_of(mover, analyzer)) {
      if (access.reads ? is_read : has_multiplied)
        request(each, access, is_guarded ? branch->condition : bool_constant(true));
    }
  }
  return requests;
}

}  // namespace

Function prefetch_pipelines(const Function& function) {
  Function result = function;
  for (Kernel& kernel : result.kernels) {
    Analyzer analyzer(function, kernel);
    const NextBlock next_block(kernel);
    int boxes = 0;  // Inner loops come first, and so get the numbers that are served first.
    kernel.body = rewrite_in_context(kernel.body, analyzer, [&](const Stmt& stmt, Block& out) {
      const auto* loop = stmt.as<For>();
      if (loop == nullptr || loop->stages == 0 || loop->extent->reads_memory)
        return out.push_back(stmt);
      const Analyzer::Scope scope(analyzer);
      analyzer.enter(stmt);
      For prefetching = *loop;
      if (lookahead_state(loop->body).defined()) {
        prefetching.body = box_requests(*loop, kernel, next_block, analyzer, boxes);
        append(prefetching.body, loop->body);
      } else {
        prefetching.body = with_stream_requests(*loop, *loop, analyzer);
      }
      out.push_back(stmt.with(prefetching));
    });
  }
  return result;
}

}  // namespace smalti::cpu
