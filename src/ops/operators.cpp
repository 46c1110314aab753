#include "ops/operators.h"

#include "ops/calls.h"
#include "ops/programs.h"
#include "runtime/thread_pool.h"

namespace smalti::ops {

Operators::Operators(Target target, bool fast_math, bool mix)
    : target_(std::move(target)),
      options_{.fast_math = fast_math, .approximate_functions = true, .mix = mix},
      machine_(target_.backend == Backend::Reference ? host_machine() : target_.machine),
      tiles_(machine_) {}

size_t Operators::kernel_count() const {
  const std::lock_guard lock(mutex_);
  return kernels_.size();
}

std::vector<std::string> Operators::sources() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> texts;
  for (const auto& [key, compiled] : kernels_) texts.push_back(compiled.executable->source());
  return texts;
}

const CompiledFunction& Operators::kernel(const Key& key, const std::function<Function()>& make) {
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = kernels_.find(key); found != kernels_.end()) return found->second;
  }
  // Without the lock, so that a compile holds up no other call.
  CompiledFunction compiled = compile(make(), target_, options_);
  const std::lock_guard lock(mutex_);
  return kernels_.try_emplace(key, std::move(compiled)).first->second;
}

namespace {

/// On a CPU: enough to be worth handing to a thread, in a few blocks for each.
Scalar rows_of_block(const TensorView& rows) {
  constexpr int64_t kLeastElements = 8192;
  const int64_t even =
      std::min<int64_t>(ceil_div(rows.shape[0], int64_t{4} * thread_count()), 1024);
  return Scalar::from_int(kInt32, std::max(even, ceil_div(kLeastElements, rows.shape[1])));
}

}  // namespace

TensorView Operators::softmax(const Context& context, const TensorView& x) {
  Checks("softmax", target_.device(), {{"x", &x}}).require_float(x);
  const TensorView rows = usable(context, x, 2);
  const TensorView result = context.allocate(shape_of(x), x.type);
  if (result.is_empty()) return result;
  const RowTiles tiles = tiles_.rows(x.type, length_of(x));
  const CompiledFunction& compiled = kernel(
      {"softmax",
       {code_of(x.type), tiles.rows, tiles.columns, tiles.threads, code_of(tiles.holds_row)}},
      [&] {
        return has_gpu_programs() || tiles.holds_row ? softmax_by_tiles(x.type, tiles)
                                                     : softmax_by_rows(x.type);
      });
  std::vector<Scalar> share;
  if (!has_gpu_programs() && !tiles.holds_row) share = {rows_of_block(rows)};
  launch(context, compiled, {rows, reshaped(result, shape_of(rows))}, share);
  return result;
}

TensorView Operators::rms_norm(const Context& context, const TensorView& x,
                               const TensorView& weight, double epsilon) {
  const Checks checks("rms_norm", target_.device(), {{"x", &x}, {"weight", &weight}});
  checks.require_float(x);
  checks.require_float(weight);
  checks.require(weight.rank == 1 && length_of(weight) == length_of(x),
                 "weight must have one axis, as long as x's last");
  checks.require(epsilon >= 0, "eps must not be negative");
  const TensorView rows = usable(context, x, 2);
  const TensorView scales = usable(context, weight, 1);
  const TensorView result = context.allocate(shape_of(x), x.type);
  if (result.is_empty()) return result;
  const RowTiles tiles = tiles_.rows(x.type, length_of(x));
  const Key key{"rms_norm",
                {code_of(x.type), code_of(weight.type), tiles.rows, tiles.columns, tiles.threads,
                 code_of(tiles.holds_row)}};
  const CompiledFunction& compiled = kernel(key, [&] {
    return has_gpu_programs() || tiles.holds_row ? rms_norm_by_tiles(x.type, weight.type, tiles)
                                                 : rms_norm_by_rows(x.type, weight.type, tiles);
  });
  launch(context, compiled, {rows, scales, reshaped(result, shape_of(rows))},
         {Scalar::from_double(sum_type(x.type), epsilon)});
  return result;
}

TensorView Operators::layer_norm(const Context& context, const TensorView& x,
                                 const TensorView& weight, const TensorView& bias, double epsilon) {
  const Checks checks("layer_norm", target_.device(),
                      {{"x", &x}, {"weight", &weight}, {"bias", &bias}});
  checks.require_float(x);
  checks.require_float(weight);
  checks.require(weight.rank == 1 && length_of(weight) == length_of(x),
                 "weight must have one axis, as long as x's last");
  checks.require(bias.type == weight.type && shape_of(bias) == shape_of(weight),
                 "bias must have the type and shape of weight");
  checks.require(epsilon >= 0, "eps must not be negative");
  const std::array inputs{usable(context, x, 2), usable(context, weight, 1),
                          usable(context, bias, 1)};
  const TensorView result = context.allocate(shape_of(x), x.type);
  if (result.is_empty()) return result;
  RowTiles tiles = tiles_.rows(x.type, length_of(x));
  // Three sweeps of a long row need more loads under way.
  if (has_gpu_programs() && !tiles.holds_row) tiles.threads = 1024;
  const Key key{"layer_norm",
                {code_of(x.type), code_of(weight.type), tiles.rows, tiles.columns, tiles.threads,
                 code_of(tiles.holds_row)}};
  const bool by_rows = !has_gpu_programs() && !tiles.holds_row;
  const CompiledFunction& compiled = kernel(key, [&] {
    return by_rows ? layer_norm_by_rows(x.type, weight.type)
                   : layer_norm_by_tiles(x.type, weight.type, tiles);
  });
  std::vector scalars{Scalar::from_double(sum_type(x.type), epsilon)};
  if (by_rows) scalars.push_back(rows_of_block(inputs[0]));
  launch(context, compiled,
         {inputs[0], inputs[1], inputs[2], reshaped(result, shape_of(inputs[0]))}, scalars);
  return result;
}

}  // namespace smalti::ops
