// Decides how far each of a thread's loops is unrolled. Needs flat buffers.
//  - A short loop that indexes registers is unrolled, so that they stay registers.
//  - A loop around matrix instructions or asynchronous copies is not.
//  - A loop that is small even when written out is unrolled, since its indices become constants.
//  - Where registers are to spare, a loop that loads from tensors is unrolled in part, so that the
//    loads of several steps are in flight together.
#include <algorithm>
#include <bit>

#include "cuda/occupancy.h"
#include "cuda/passes.h"
#include "ir/walk.h"
#include "passes/access.h"

namespace smalti::cuda {
namespace {

/// About the instructions of code that is worth writing out. The native compiler's time follows it.
constexpr int64_t kMostWeight = 1200;

/// What one step of a loop does, with the unrolled loops inside it written out.
struct Step {
  int64_t weight = 0;
  int64_t loaded_registers = 0;  ///< From tensors that the loop only reads, anew in each step.
  bool waits_for_loads = false;  ///< Of any kind that unrolling lets overlap.
  bool indexes_registers = false;
  bool divides_by_variable = false;
  bool has_barrier = false;
  bool is_heavy = false;
  bool has_inner_loop = false;
  bool calls_out = false;  ///< Only the native compiler knows what imported code weighs.
};

class StepCounter {
 public:
  explicit StepCounter(const For& loop)
      : counter_(loop.variable),
        written_(effects_of(loop.body).writes),
        changing_(variables_defined_in(loop.body)) {
    visit(loop.body, [&](const Stmt& stmt) {
      if (const auto* inner = stmt.as<For>()) changing_.erase(inner->variable);
    });
    changing_.insert(counter_);
    count(loop.body, 1);
  }

  Step step;

 private:
  void count(const Block& block, int64_t times) {
    for (const Stmt& stmt : block) {
      const auto* loop = stmt.as<For>();
      const bool is_unrolled = loop != nullptr && loop->kind == LoopKind::Unrolled;
      const int64_t trips = is_unrolled ? loop->extent.as_int().value_or(1) : 1;
      step.has_inner_loop |= (loop != nullptr && !is_unrolled) || stmt.kind() == StmtKind::While;
      step.weight += stmt.kind() == StmtKind::For ? 0 : times;
      if (const auto* op = stmt.as<Issue>()) count(*op, times);
      step.is_heavy |= stmt.kind() == StmtKind::Print;
      step.calls_out |= stmt.kind() == StmtKind::Extern;
      for_each_expr(stmt, [&](const Expr& expr) {
        visit(expr, [&](const Expr& node) { count(node, times); });
      });
      for_each_body(stmt,
                    [&](const Block& body) { count(body, std::min(times * trips, kMostWeight)); });
    }
  }

  bool is_tile(const Expr& element) const {
    return element->buffer->scope == Scope::Shared && uses(element, counter_);
  }

  bool is_streamed(const Expr& element) const {
    return element->buffer->scope == Scope::Global &&
           !written_.contains(storage_of(element->buffer)) && uses_any(element, changing_);
  }

  void count(const Issue& op, int64_t times) {
    const Meaning meaning = op.instruction->meaning;
    const bool is_barrier = meaning == Meaning::BarrierSync || meaning == Meaning::WarpSync;
    step.has_barrier |= is_barrier;
    step.is_heavy |= !is_barrier && meaning != Meaning::Move && meaning != Meaning::ConvertPair &&
                     meaning != Meaning::AsyncCopy;
    step.waits_for_loads |=
        meaning == Meaning::AsyncCopy || (meaning == Meaning::Move && is_tile(op.operands[1]));
    if (meaning == Meaning::Move && is_streamed(op.operands[1]))
      step.loaded_registers += times * ceil_div(op.instruction->bytes, 4);
  }

  void count(const Expr& node, int64_t times) {
    const Op op = node.op();
    const bool divides = op >= Op::Div && op <= Op::TruncMod && !node.arg(1).as_int();
    if (op == Op::Load && is_streamed(node)) step.loaded_registers += times;
    step.waits_for_loads |= op == Op::Load && is_tile(node);
    step.indexes_registers |=
        node->buffer && node->buffer->scope == Scope::Local && uses(node, counter_);
    step.divides_by_variable |= divides && uses_any(node.arg(1), changing_);
    if (divides || is_float_function(op)) step.weight += times * kFunctionWeight;
    if (op > Op::Address && node.type().is_float()) step.weight += times;
  }

  Expr counter_;
  BufferSet written_;
  ExprSet changing_;
};

/// `factor` steps at a time, and then the rest.
void unroll_by(const Stmt& stmt, int64_t factor, Block& out) {
  const For& loop = *stmt.as<For>();
  const DataType type = loop.variable.type();
  Expr steps = maximum(loop.extent, int_constant(type, 0));
  if (!steps.as_int()) {
    out.push_back(stmt.with(Let{variable("steps", steps.type()), steps}));
    steps = out.back().as<Let>()->variable;
  }
  const auto from = [&](const Expr& step) {
    return duplicate(substitute(loop.body, {{loop.variable, step}}));
  };
  const Expr round = variable("round", type);
  const Expr step = variable(loop.variable->name, type);
  const Expr last = variable(loop.variable->name, type);
  const For steady{step, int_constant(type, factor), from(round * factor + step),
                   LoopKind::Unrolled};
  out.push_back(stmt.with(For{round, steps / factor, {stmt.with(steady)}, LoopKind::Rolled}));
  if ((steps % factor).is_int(0)) return;
  out.push_back(stmt.with(For{last, steps % factor, from(steps / factor * factor + last),
                              steps.as_int() ? LoopKind::Unrolled : LoopKind::Serial}));
}

}  // namespace

void unroll_loops(Lowering& state) {
  constexpr int64_t kLongestUnrolled = 256;
  constexpr int64_t kMostInFlight = 64;
  constexpr int64_t kUsualTrips = 8;  // Of a loop whose length is not known.
  const int64_t free =
      register_limit(state) - state.footprint.fragment_registers - 2 * kWorkingRegisters;
  const int64_t spare = std::min(kMostInFlight, free + kWorkingRegisters);
  Analyzer analyzer(state.function, state.kernel);
  const Block body = state.kernel.body;
  state.kernel.body = rewrite_in_context(body, analyzer, [&](const Stmt& stmt, Block& out) {
    const auto* loop = stmt.as<For>();
    if (loop == nullptr || loop->kind != LoopKind::Serial) return out.push_back(stmt);
    const auto as = [&](LoopKind kind) {
      out.push_back(stmt.with(For{loop->variable, loop->extent, loop->body, kind, loop->stages}));
    };
    const Step step = StepCounter(*loop).step;
    const int64_t trips = loop->extent.as_int().value_or(kMostWeight + 1);
    if (step.indexes_registers && trips <= kLongestUnrolled) return as(LoopKind::Unrolled);
    if (step.is_heavy) return as(LoopKind::Rolled);
    if (step.calls_out) return out.push_back(stmt);
    const bool is_plain = !step.has_inner_loop && !leaves_early(loop->body);
    const bool gains = step.divides_by_variable ||
                       (!step.has_barrier && (step.loaded_registers > 0 ||
                                              (step.waits_for_loads && is_underfilled(state))));
    if (is_plain && gains &&
        trips * step.weight <= kMostWeight * (step.divides_by_variable ? 2 : 1) &&
        trips * step.loaded_registers <= std::max(kMostInFlight, free)) {
      return as(LoopKind::Unrolled);
    }
    if (step.has_barrier) return as(LoopKind::Rolled);
    if (!is_plain || step.loaded_registers == 0) return out.push_back(stmt);
    const int64_t factor = std::min({std::max<int64_t>(spare / step.loaded_registers, loop->stages),
                                     kMostWeight / step.weight, analyzer.bounds(loop->extent).high,
                                     loop->extent.as_int().value_or(kUsualTrips)});
    // The native compiler unrolls a light loop four times by itself.
    if (factor < 2 || (factor < 8 && step.weight < 32)) return out.push_back(stmt);
    unroll_by(stmt, static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(factor))), out);
  });
}

}  // namespace smalti::cuda
