// Chooses the cheap form of per-thread code. Narrow floats are computed in float32 and converted
// two at a time, and integers get the forms of define_integers.h.
#include <algorithm>
#include <cmath>

#include "cuda/passes.h"
#include "cuda/print/native_halves.h"
#include "cuda/threads/define_integers.h"
#include "ir/walk.h"
#include "passes/promote_narrow_types.h"
#include "passes/simplify.h"

namespace smalti::cuda {
namespace {

/// A loop that only converts float32 values into neighbouring registers, as one over pairs.
std::optional<For> paired(const Lowering& state, const For& loop, const Analyzer& analyzer) {
  const auto* store = loop.body.size() == 1 ? loop.body[0].as<Store>() : nullptr;
  if (store == nullptr || loop.kind != LoopKind::Unrolled ||
      loop.extent.as_int().value_or(1) % 2 != 0)
    return std::nullopt;
  const Buffer& registers = store->target->buffer;
  const Expr& index = store->target.arg(0);
  const auto reads_target = [&](const Expr& node) {
    return node->buffer && storage_of(node->buffer) == storage_of(registers);
  };
  if (registers->scope != Scope::Local || store->value.op() != Op::Cast ||
      store->value.arg(0).type() != kFloat32 || slope(index, loop.variable) != 1 ||
      analyzer.divisor(substitute(index, {{loop.variable, 0}})) % 2 != 0 ||
      contains(store->value, reads_target) || is_native_in(registers->type, store->value.arg(0))) {
    return std::nullopt;
  }
  for (const Handle<Instruction>& entry : state.machine.instructions(Meaning::ConvertPair)) {
    if (entry->operands[0].type != registers->type) continue;
    const auto at = [&](const Expr& expr, int lane) {
      return substitute(expr, {{loop.variable, loop.variable * 2 + lane}});
    };
    const Issue pair{
        entry, {at(store->target, 0), at(store->value.arg(0), 0), at(store->value.arg(0), 1)}};
    return For{loop.variable, loop.extent / 2, {loop.body[0].with(pair)}, LoopKind::Unrolled};
  }
  return std::nullopt;
}

/// A choice between float32 values that are rounded to 16 bits, with the rounding after it, where
/// two neighbours can share it.
Expr rounded_once(const Expr& choice) {
  const auto is_rounded = [](const Expr& side) {
    return side.op() == Op::Cast && side.arg(0).type() == kFloat32;
  };
  const auto is_plain = [](const Expr& side) {
    return side.op() == Op::Constant && !std::isnan(side->value().as_double());
  };
  const auto wide = [&](const Expr& side) {
    return is_rounded(side) ? side.arg(0) : cast(kFloat32, side);
  };
  const Expr &chosen = choice.arg(1), &other = choice.arg(2);
  const bool can_move = is_rounded(chosen) ? is_rounded(other) || is_plain(other)
                                           : is_plain(chosen) && is_rounded(other);
  if (!can_move || (choice.type() != kFloat16 && choice.type() != kBFloat16)) return choice;
  return cast(choice.type(), select(choice.arg(0), wide(chosen), wide(other)));
}

/// Computes narrow floats in float32, and rounds only what may need it.
Expr promoted(const Expr& expr) {
  return rewrite(promote_narrow_types(expr), [](const Expr& node) {
    if (node.op() == Op::Select) return rounded_once(node);
    if (node.op() != Op::Cast || node.type() != kFloat32 || node.arg(0).op() != Op::Cast)
      return node;
    const DataType narrow = node.arg(0).type();
    const Expr& value = node.arg(0).arg(0);
    const bool is_half = narrow == kFloat16 || narrow == kBFloat16;
    return is_half && value.type() == kFloat32 && is_exact_in(narrow, value) ? value : node;
  });
}

/// A small integer goes into the mantissa of a float, which is twice as fast as the conversion.
Expr without_slow_conversions(const Expr& expr, const Analyzer& analyzer) {
  constexpr int kLargest = 1 << 16;
  constexpr int kBitsOfOrigin = 0x4b400000;
  constexpr double kOrigin = 3 << 22;
  return rewrite(expr, [&](const Expr& node) {
    if (node.op() != Op::Cast || node.type() != kFloat32 || !node.arg(0).type().is_integer() ||
        !analyzer.bounds(node.arg(0)).within(-kLargest, kLargest)) {
      return node;
    }
    const Expr bits = cast(kInt32, node.arg(0)) + kBitsOfOrigin;
    return reinterpret(kFloat32, bits) - float_constant(kFloat32, kOrigin);
  });
}

/// No block runs if a factor of the grid is zero.
void assume_positive(const Expr& extent, Analyzer& analyzer) {
  if (extent.op() == Op::Mul) {
    for (const Expr& factor : extent->args) assume_positive(factor, analyzer);
  } else if (!extent.as_int() && analyzer.bounds(extent).low == 0) {
    analyzer.assume(analyzer.simplify(extent) > 0);
  }
}

}  // namespace

void select_scalar_forms(Lowering& state) {
  Kernel& kernel = state.kernel;
  Analyzer analyzer(state.function, kernel);
  analyzer.bind_range(state.warp, ceil_div(kernel.threads, state.machine.warp_size));
  const Block simplified = simplify(kernel.body, analyzer);
  for (const Expr& extent : kernel.grid) assume_positive(extent, analyzer);
  kernel.body = rewrite_in_context(simplified, analyzer, [&](const Stmt& stmt, Block& out) {
    out.push_back(define_integers(map_exprs(stmt,
                                            [&](const Expr& expr) {
                                              return without_slow_conversions(promoted(expr),
                                                                              analyzer);
                                            }),
                                  analyzer));
    if (const auto* loop = out.back().as<For>())
      out.back() = stmt.with(paired(state, *loop, analyzer).value_or(*loop));
  });
}

}  // namespace smalti::cuda
