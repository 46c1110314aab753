// Gives some of a thread's exponentials to a polynomial on the FMA units, where the
// special-function unit would otherwise be the busiest. Needs per-thread code with its loops' kinds
// chosen, and `fast_math`. The choice is a constant once the loops are unrolled.
//
//   unrolled i: y[i] = exp2(x[i])   ->   unrolled i: y[i] = i % 4 == 3 ? polynomial(x[i]) :
//   exp2(x[i])
#include <algorithm>
#include <numbers>

#include "cuda/passes.h"
#include "ir/walk.h"
#include "tessellate/thread_covers.h"

namespace smalti::cuda {
namespace {

using tessellate::kPeriod;

bool is_exponential(const Expr& node) {
  return (node.op() == Op::Exp2 || node.op() == Op::Exp) && node.type() == kFloat32;
}

/// What a warp does in a block of code.
class Work {
 public:
  Work(const Block& block, const Machine& machine) : machine_(machine) { count(block, 1, 1); }

  tessellate::Loads other;
  double exponentials = 0;  ///< In unrolled loops of at least a period.
  SourceLocation busiest;
  BufferSet results;  ///< Where the exponentials go.
  BufferSet rounded;  ///< Registers that are cast to a narrow float.

 private:
  void count(const Block& block, double times, int64_t unrolled) {
    constexpr int64_t kUsualTrips = 16;
    for (const Stmt& stmt : block) {
      if (const auto* loop = stmt.as<For>()) {
        const int64_t trips = loop->extent.as_int().value_or(kUsualTrips);
        count(loop->body, times * static_cast<double>(trips),
              loop->kind == LoopKind::Unrolled ? unrolled * trips : unrolled);
      } else if (const auto* branch = stmt.as<If>()) {
        count(branch->then_body, branch->else_body.empty() ? times : times / 2, unrolled);
        count(branch->else_body, times / 2, unrolled);
      } else {
        for_each_body(stmt, [&](const Block& body) { count(body, times * kUsualTrips, unrolled); });
        if (const auto* issue = stmt.as<Issue>()) count(*issue, times);
        for_each_expr(stmt, [&](const Expr& expr) {
          visit(expr, [&](const Expr& node) { count(stmt, node, times, unrolled); });
        });
      }
    }
  }

  void count(const Issue& issue, double times) {
    const Instruction& entry = *issue.instruction;
    if (entry.meaning == Meaning::PinRegister) return;
    if (entry.unit == "tensor") return other.add(machine_, entry, times);
    other.add(machine_, "issue", 2 * times);
    for (const Expr& operand : issue.operands) {
      if (entry.meaning == Meaning::ConvertPair) note_rounding(operand);
      if (operand.op() == Op::Address && operand->buffer->scope == Scope::Global)
        move(entry.bytes, times);
    }
  }

  void count(const Stmt& stmt, const Expr& node, double times, int64_t unrolled) {
    constexpr double kSpecialInterval = 8;
    const Op op = node.op();
    if (op == Op::Load && node->buffer->scope == Scope::Global) move(node.type().bytes(), times);
    if (op == Op::Cast && node.type().is_narrow_float()) note_rounding(node);
    if (is_exponential(node) && unrolled >= kPeriod) {
      exponentials += times;
      if (times > most_) busiest = stmt.location();
      most_ = std::max(most_, times);
      const auto* store = stmt.as<Store>();
      results.insert(store != nullptr ? storage_of(store->target->buffer) : nowhere_);
    } else if (node.type().is_float() && op > Op::Reinterpret) {
      const bool is_special = op == Op::Div || (is_float_function(op) && op != Op::Fma);
      if (is_special) other.add(machine_, "special", times * kSpecialInterval);
      // A product is fused with the sum that it feeds, and a sign is a modifier.
      const bool is_free = op == Op::Neg || op == Op::Abs ||
                           ((op == Op::Add || op == Op::Sub) &&
                            (node.arg(0).op() == Op::Mul || node.arg(1).op() == Op::Mul));
      if (!is_free)
        other.add(machine_, "issue",
                  times * (is_special || op == Op::Min || op == Op::Max ? 2 : 1));
    }
  }

  void move(int bytes, double times) {
    const double rate = machine_.memory("dram").bytes_per_second;
    if (rate > 0)
      other.add(machine_, "dram",
                times * machine_.warp_size * bytes * machine_.cores * machine_.hertz / rate);
  }

  void note_rounding(const Expr& value) {
    const Expr& source = value.op() == Op::Cast ? value.arg(0) : value;
    if (source.op() == Op::Load) rounded.insert(storage_of(source->buffer));
  }

  const Machine& machine_;
  double most_ = 0;
  Buffer nowhere_ = make_tile("nowhere", kFloat32, Scope::Local, {1});
};

class Mixer {
 public:
  explicit Mixer(const tessellate::Piece& helper) : helper_(helper) {}

  /// `number` counts the trips of the unrolled loops around the block, `unrolled` in all.
  Block mix(const Block& block, const Expr& number, int64_t unrolled) {
    Block out;
    for (const Stmt& stmt : block) {
      const auto* loop = stmt.as<For>();
      const int64_t trips = loop != nullptr && loop->kind == LoopKind::Unrolled
                                ? loop->extent.as_int().value_or(1)
                                : 1;
      const Expr inner = trips > 1 ? number * trips + loop->variable : number;
      Stmt next =
          map_bodies(stmt, [&](const Block& body) { return mix(body, inner, unrolled * trips); });
      if (unrolled >= kPeriod && stmt.kind() != StmtKind::While)
        next =
            map_exprs(next, [&](const Expr& expr) { return mix(expr, number, false, stmt, out); });
      out.push_back(next);
    }
    return out;
  }

 private:
  /// The polynomial's steps go before the statement, so not where a guard protects their loads.
  Expr mix(const Expr& expr, const Expr& number, bool is_guarded, const Stmt& at, Block& out) {
    if (!contains(expr, is_exponential)) return expr;
    const bool may_skip = is_lazy(expr.op());
    std::vector<Expr> args = expr->args;
    for (size_t i = 0; i < args.size(); ++i)
      args[i] = mix(args[i], number, is_guarded || (may_skip && i > 0), at, out);
    const auto reads_memory = [](const Expr& node) {
      return node->buffer && node->buffer->scope != Scope::Local;
    };
    if (!is_exponential(expr) || (is_guarded && contains(args[0], reads_memory)))
      return with_args(expr, args);

    const auto let = [&](const Expr& value) {
      Expr name = variable("step", value.type());
      out.push_back(at.with(Let{name, value}));
      return name;
    };
    const Expr power = let(
        expr.op() == Op::Exp ? args[0] * float_constant(kFloat32, std::numbers::log2e) : args[0]);
    ExprMap<Expr> steps;
    const Expr polynomial =
        rewrite(helper_.match.instruction->expansion(power), [&](const Expr& node) {
          if (node->args.empty() || node.type() != kFloat32) return node;
          Expr& name = steps[node];
          if (!name.defined()) name = let(node);
          return name;
        });
    // The helper's turns are spread evenly, so that both units stay busy.
    const int64_t share = helper_.extents[0];
    return select(number * share % kPeriod >= kPeriod - share, polynomial,
                  apply(Op::Exp2, {power}));
  }

  const tessellate::Piece& helper_;
};

Block cover(const Block& block, Lowering& state) {
  const Work work(block, state.machine);
  if (work.exponentials == 0) return block;
  const bool is_rounded = std::ranges::all_of(
      work.results, [&](const Buffer& each) { return work.rounded.contains(each); });
  std::vector<tessellate::Cover> candidates = tessellate::function_covers(
      Op::Exp2, work.exponentials, work.other, is_rounded, state.machine);
  if (candidates.empty()) return block;
  const Handle<tessellate::Cover> chosen = tessellate::choose(std::move(candidates), state.options);
  state.notes.push_back(tessellate::explanation(work.busiest, "exponentials run as", chosen));
  const std::vector<tessellate::Piece>& pieces = chosen->patches[0].pieces;
  return pieces.size() == 1 ? block : Mixer(pieces[1]).mix(block, 0, 1);
}

}  // namespace

void cover_functions(Lowering& state) {
  if (!state.options.fast_math) return;
  Block& body = state.kernel.body;
  if (!state.has_producer) {
    body = cover(body, state);
    return;
  }
  for (Stmt& stmt : body)
    stmt = map_bodies(stmt, [&](const Block& role) { return cover(role, state); });
}

}  // namespace smalti::cuda
