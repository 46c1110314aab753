// Calls the low-bit product.
#include <fmt/format.h>

#include "carver/cpu_quant_tiles.h"
#include "ops/calls.h"
#include "ops/operators.h"
#include "programs/quant_cpu_panels.h"

namespace smalti::ops {
namespace {

/// A block passes an expert in some 60 cycles, and a kernel that makes a table takes about 2000.
constexpr int64_t kMostScannedExperts = 32;

Shape key_of(const QuantKind& kind, const Shape& more) {
  Shape key = carver::code_of(kind);
  key.insert(key.end(), more.begin(), more.end());
  return key;
}

/// The tensors in which a CPU's product prepares m rows of x.
void add_room_for_x(const Context& context, const RepackedWeight& weight, int64_t m,
                    const programs::CpuQuantTiles& tiles, std::vector<TensorView>& tensors) {
  const QuantKind& kind = weight.kind;
  const int64_t spans = ceil_div(weight.columns, kind.cpu_span());
  if (tiles.multiplies_digits) {
    const int64_t runs = spans * kind.cpu_span() / programs::kCpuUnitColumns;
    tensors.push_back(
        context.allocate({runs, m, digits_of(kind) * programs::kCpuUnitColumns}, kInt8));
    tensors.push_back(context.allocate({runs, m, pieces_of(kind) * 2}, kFloat32));
    return;
  }
  tensors.push_back(context.allocate({m, spans, kind.cpu_span()}, kFloat32));
  if (cpu_raises_x(kind, tiles.tokens)) tensors.push_back(context.allocate({m, spans}, kFloat32));
}

}  // namespace

RepackedWeight Operators::repack(const quant::Weight& weight, const TensorView& x,
                                 std::optional<DataType> rounded, bool rounds_blocks,
                                 bool has_experts, const Upload& upload) const {
  const Checks checks("quant_matmul", target_.device(), {{"x", &x}});
  checks.require(
      x.type == kFloat16 || x.type == kBFloat16 || (x.type == kFloat32 && !has_gpu_programs()),
      has_gpu_programs() ? "on a GPU, x must be float16 or bfloat16"
                         : "x must be float16, bfloat16 or float32");
  checks.require(!rounded || rounded == kInt8 || rounded == kFloat8E4M3,
                 "activations must be int8 or float8_e4m3fn, or int8_blocks");
  checks.require(!rounds_blocks || !has_gpu_programs(), "int8_blocks activations need a CPU");
  checks.require(rounded != kFloat8E4M3 || !has_gpu_programs() ||
                     machine_.offers("convert_pair.float8_e4m3fn"),
                 "float8 activations need a GPU of sm_89 or later");
  return repack_weight(weight, machine_,
                       {.result = outer_type(x.type),
                        .operand = outer_type(rounded.value_or(x.type)),
                        .rounds_blocks = rounds_blocks,
                        .has_experts = has_experts},
                       upload);
}

std::vector<TensorView> Operators::prepared(const Context& context, const TensorView& x,
                                            const RepackedWeight& weight) {
  const QuantKind& kind = weight.kind;
  const int64_t pitch = round_up(weight.columns, x_pitch_multiple(kind));
  TensorView rows = usable(context, x, 2);
  if (rows.shape[0] == 1) rows.strides[0] = pitch;
  const bool is_aligned = rows.strides[0] % x_pitch_multiple(kind) == 0;
  if (!kind.rounds_x() && !weight.order && is_aligned) return {rows};
  std::vector<TensorView> made{context.allocate({rows.shape[0], pitch}, inner_type(kind.operand))};
  made[0].shape[1] = weight.columns;
  if (kind.rounds_x()) made.push_back(context.allocate({rows.shape[0]}, kFloat32));
  std::vector<TensorView> tensors{rows};
  if (weight.order) tensors.push_back(*weight.order);
  tensors.insert(tensors.end(), made.begin(), made.end());
  const bool has_order = weight.order.has_value();
  const Key key{"prepare", {code_of(kind.result), code_of(kind.operand), code_of(has_order)}};
  launch(context, kernel(key, [&] { return prepare_activations(kind, has_order); }), tensors);
  return made;
}

TensorView Operators::quant_matmul(const Context& context, const TensorView& x,
                                   const RepackedWeight& weight, const TensorView* counts,
                                   std::optional<QuantTiles> given) {
  const QuantKind& kind = weight.kind;
  const Checks checks("quant_matmul", target_.device(), {{"x", &x}});
  checks.require(x.type == inner_type(kind.result) && x.device == weight.tensors[0].device &&
                     kind.has_experts == (counts != nullptr),
                 "the weight was repacked for another call");
  if (length_of(x) != weight.columns)
    checks.require(false, fmt::format("x's last axis must be the weight's {}", weight.columns));
  if (counts != nullptr) {
    check_counts(context, Checks("quant_matmul", target_.device(), {{"x", &x}, {"counts", counts}}),
                 *counts, weight.experts, with_rank(shape_of(x), 2)[0]);
  }
  Shape shape = shape_of(x);
  shape.back() = weight.rows;
  if (x.is_empty()) return context.allocate(shape, x.type);

  std::vector<TensorView> tensors = prepared(context, x, weight);
  const int64_t m = tensors[0].shape[0];
  const int64_t each = ceil_div(m, weight.experts);
  if (counts != nullptr) tensors.push_back(indices(context, *counts));
  QuantTiles t;
  if (has_gpu_programs()) {
    t = given ? *given
              : tiles_.quant_product(kind, {m, weight.rows, weight.columns, weight.experts});
    t.reads_table = weight.experts > kMostScannedExperts;
    if (t.reads_table) tensors.push_back(row_table(context, tensors.back(), m, t.tokens));
  }
  const size_t y = tensors.size();
  tensors.emplace_back();
  tensors.insert(tensors.end(), weight.tensors.begin(), weight.tensors.end());
  const CompiledFunction* compiled = nullptr;
  std::vector<Scalar> scalars;
  if (has_gpu_programs()) {
    if (t.splits > 1) tensors.push_back(context.allocate({t.splits, m, weight.rows}, kFloat32));
    if (counts != nullptr) {
      const int64_t most = m * ceil_div(weight.rows, t.units * programs::kGpuUnitRows) * t.splits;
      scalars = as_scalars({std::min<int64_t>(machine_.cores, most)});
    }
    const Key key{"quant_matmul", key_of(kind, carver::code_of(t))};
    compiled = &kernel(key, [&] { return gpu_quant_matmul(kind, t); });
  } else if (carver::takes_panels(machine_, kind, each)) {
    const carver::CpuQuantPanels p =
        carver::cpu_quant_panels(machine_, kind, m, weight.rows, weight.columns, weight.experts);
    scalars = as_scalars({p.blocks.rows, p.blocks.columns, p.blocks.steps});
    compiled = &kernel({"quant_matmul", key_of(kind, carver::code_of(p.tiles))}, [&] {
      return programs::cpu_panel_matmul(kind, weight.lanes, p.operand, p.tiles);
    });
  } else {
    const programs::CpuQuantTiles on_cpu =
        carver::cpu_quant_tiles(machine_, kind, each, weight.rows, weight.columns, weight.lanes);
    scalars = {Scalar::from_int(kInt32, on_cpu.units)};
    add_room_for_x(context, weight, m, on_cpu, tensors);
    compiled = &kernel(
        {"quant_matmul", key_of(kind, {code_of(on_cpu.multiplies_digits), on_cpu.tokens})}, [&] {
          return on_cpu.multiplies_digits ? programs::cpu_digit_matmul(kind, weight.lanes, on_cpu)
                                          : programs::cpu_quant_matmul(kind, weight.lanes, on_cpu);
        });
  }
  const TensorView result = context.allocate(shape, x.type);
  tensors[y] = reshaped(result, {m, weight.rows});
  launch(context, *compiled, tensors, scalars);
  return result;
}

}  // namespace smalti::ops
