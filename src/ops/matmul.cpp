// Matrix products: their arguments' checks, and the kernels that each call launches.
#include <algorithm>
#include <numeric>

#include "ops/factors.h"

namespace smalti::ops {
namespace {

constexpr bool is_float8(DataType type) { return type == kFloat8E4M3 || type == kFloat8E5M2; }

void check_factors(const Checks& checks, const TensorView& a, const TensorView& b) {
  checks.require(a.type == b.type, "the factors must have one type");
  checks.require(a.type == kInt8 || is_float8(a.type) || (a.type.is_float() && a.type.bits >= 16),
                 "the type must be int8, float8_e4m3fn, float8_e5m2, float16, bfloat16, float32 or "
                 "float64");
}

}  // namespace

Activation activation_named(std::string_view name) {
  if (name == "relu") return Activation::Relu;
  if (name == "gelu") return Activation::Gelu;
  if (name == "gelu_tanh") return Activation::GeluTanh;
  if (name == "silu") return Activation::Silu;
  throw ArgumentError(
      fmt::format("there is no activation '{}': use relu, gelu, gelu_tanh or silu", name));
}

Epilogue epilogue_of(const Checks& checks, const TensorView& input, int64_t columns,
                     const ProductOptions& options) {
  const DataType usual = is_float8(input.type)   ? kBFloat16
                         : input.type.is_float() ? input.type
                                                 : kInt32;
  const DataType result = options.result.value_or(usual);
  Epilogue epilogue{.result = outer_type(result),
                    .scaled = options.scale.has_value(),
                    .activation = options.activation};
  if (const TensorView* bias = options.bias) {
    checks.require(bias->device == input.device, "bias must be on the same device");
    checks.require(bias->rank == 1 && bias->shape[0] == columns,
                   "bias must have one axis, as long as the result's last");
    checks.require(bias->type.is_float() && bias->type.bits >= 16,
                   "bias must be float16, bfloat16, float32 or float64");
    checks.require(
        bias->is_empty() || reinterpret_cast<uintptr_t>(bias->data) % bias->type.bytes() == 0,
        "bias must be aligned to the size of its elements");
    epilogue.bias = outer_type(bias->type);
  }
  const bool is_exact = input.type == kInt8 && result == kInt32;
  checks.require(is_exact || (result.is_float() && result.bits >= 16),
                 "out_dtype must be float16, bfloat16, float32 or float64, or int32 for int8");
  checks.require(!is_exact || (epilogue.only_casts() && options.a_scale == nullptr &&
                               options.b_scale == nullptr),
                 "a scale, bias or activation on int8 needs a float out_dtype");
  return epilogue;
}

TensorView Operators::matmul(const Context& context, const TensorView& a, const TensorView& b,
                             const ProductOptions& options) {
  const Checks checks(
      "matmul", target_.device(),
      {{"a", &a}, {"b", &b}, {"a_scale", options.a_scale}, {"b_scale", options.b_scale}});
  check_factors(checks, a, b);
  checks.require(b.rank >= 2 && length_of(a) == b.shape[b.rank - 2] && (b.rank == 2 || a.rank >= 2),
                 "for batches, a must be (..., m, k) and b (..., k, n); else a must be (..., k) "
                 "and b must be (k, n)");
  const Epilogue epilogue = epilogue_of(checks, a, length_of(b), options);
  return multiply(context, factors_of(context, checks, a, b, nullptr, options), epilogue, options);
}

TensorView Operators::grouped_matmul(const Context& context, const TensorView& x,
                                     const TensorView& w, const TensorView& counts,
                                     const ProductOptions& options) {
  constexpr int64_t kMostExperts = 4095;
  const Checks checks("grouped_matmul", target_.device(),
                      {{"x", &x},
                       {"w", &w},
                       {"counts", &counts},
                       {"a_scale", options.a_scale},
                       {"b_scale", options.b_scale}});
  check_factors(checks, x, w);
  checks.require(
      w.rank == 3 && length_of(x) == w.shape[1] && w.shape[0] > 0 && w.shape[0] <= kMostExperts,
      "x must be (..., k) and w must be (experts, k, n), with 1 to 4095 experts");
  check_counts(context, checks, counts, w.shape[0], with_rank(shape_of(x), 2)[0]);
  const Epilogue epilogue = epilogue_of(checks, x, length_of(w), options);
  return multiply(context, factors_of(context, checks, x, w, &counts, options), epilogue, options);
}

TensorView Operators::gated_matmul(const Context& context, const TensorView& x,
                                   const TensorView& gate, const TensorView& up,
                                   Activation activation) {
  const Checks checks("gated_matmul", target_.device(), {{"x", &x}, {"gate", &gate}, {"up", &up}});
  checks.require_float(x);
  checks.require(x.type == gate.type && x.type == up.type, "x, gate and up must have one type");
  checks.require(gate.rank == 2 && length_of(x) == gate.shape[0] && shape_of(gate) == shape_of(up),
                 "x must be (..., k), and gate and up must both be (k, n)");
  Factors factors = factors_of(context, checks, x, gate, nullptr, {});
  factors.weights.push_back(up);
  return multiply(context, factors,
                  {.result = outer_type(x.type), .activation = activation, .gated = true}, {});
}

TensorView Operators::multiply(const Context& context, const Factors& f, const Epilogue& epilogue,
                               const ProductOptions& options) {
  if (product(f.shape) == 0) return context.allocate(f.shape, inner_type(epilogue.result));
  if (has_gpu_programs()) return gpu_multiply(context, f, epilogue, options);
  const auto with = [&](const TensorView& weight, DataType result) {
    return f.form.is_plain() ? cpu_matmul(context, f.a, weight, result)
                             : cpu_products(context, f, result);
  };
  if (epilogue.only_casts()) return with(f.weights[0], inner_type(epilogue.result));
  const DataType sum = f.form.is_scaled() ? kFloat32 : sum_type(f.a.type);
  std::vector<TensorView> sums;
  for (const TensorView& weight : f.weights)
    sums.push_back(reshaped(with(weight, sum), with_rank(with_rank(f.shape, 2), 3)));
  return finish(context, sums, f.shape, epilogue, options);
}

TensorView Operators::gpu_multiply(const Context& context, const Factors& f,
                                   const Epilogue& epilogue, const ProductOptions& options) {
  // Tensor cores turn only 16-bit elements as they read them. TMA's boxes start on 16 bytes, which
  // an expert's rows in a transposed tensor would not.
  const bool is_bytes = f.a.type.bits == 8;
  // Of tf32 operands, one can be turned on its way through registers.
  const int b_rank = f.weights[0].rank;
  const bool transpose_b = is_bytes || is_transposed(f.weights[0], b_rank);
  const bool copies_a = is_bytes || f.counts != nullptr ||
                        (f.a.type == kFloat32 && options_.fast_math && !transpose_b &&
                         machine_.offers(Meaning::AsyncMultiplyAccumulate));
  const programs::ProductKind kind{
      .type = outer_type(f.a.type),
      .transpose_a = !copies_a && is_transposed(f.a, f.a_rank()),
      .transpose_b = transpose_b,
      .epilogue = epilogue,
      .column_multiple = column_multiple(f.n(), inner_type(epilogue.result)),
      .promotes =
          f.form.is_scaled_by_depth() || (is_float8(f.a.type) && !options.fast_sums &&
                                          machine_.offers(Meaning::AsyncMultiplyAccumulate)),
      .form = f.form};
  std::vector<TensorView> tensors;
  tensors.reserve(7);
  tensors.push_back(aligned(context, kind.transpose_a ? transposed(f.a) : f.a, f.a_rank()));
  for (const TensorView& weight : f.weights)
    tensors.push_back(aligned(context, kind.transpose_b ? transposed(weight) : weight, b_rank));
  const auto alignment = [](const TensorView& x) {
    constexpr int64_t kLineBytes = 128;
    const int rows = x.rank - 2;
    return std::gcd(x.shape[rows] > 1 ? x.strides[rows] * x.type.bytes() : 0, kLineBytes);
  };
  const carver::ProductSizes sizes{f.item_rows(),
                                   f.n(),
                                   f.k(),
                                   alignment(tensors[0]),
                                   std::min(alignment(tensors[1]), alignment(tensors.back())),
                                   f.items()};
  const carver::ProductTiles tiles = tiles_.product(kind, sizes);
  const Key key{"matmul", {code_of(kind), code_of(epilogue), tiles.code()}};
  const CompiledFunction& compiled = kernel(key, [&] { return product_program(kind, tiles); });
  tensors.insert(tensors.end(), f.scales.begin(), f.scales.end());
  std::vector<Scalar> blocks;
  if (f.counts != nullptr) {
    const carver::Config& c = tiles.config;
    const TensorView& table = tensors.emplace_back(row_table(context, *f.counts, f.m(), c.m));
    const int64_t most = (table.shape[0] - 1) * ceil_div(f.n(), c.n);
    blocks = {Scalar::from_int(kInt32, std::min(carver::wave_of(c, f.a.type, machine_), most))};
  }
  std::vector<TensorView> workspaces;
  for (const auto& [extents, type] : workspaces_of(compiled.signature, kind, sizes))
    workspaces.push_back(context.allocate(extents, type));
  return launch_with_epilogue(context, compiled, std::move(tensors), f.shape, f.as_stored, epilogue,
                              options, workspaces, blocks);
}

TensorView Operators::finish(const Context& context, const std::vector<TensorView>& sums,
                             const Shape& shape, const Epilogue& epilogue,
                             const ProductOptions& options) {
  const DataType sum = sums[0].type;
  const CompiledFunction& compiled =
      kernel({"finish_sums", {code_of(sum), code_of(epilogue)}},
             [&] { return programs::finish_sums(outer_type(sum), epilogue); });
  return launch_with_epilogue(context, compiled, sums, shape, with_rank(shape, 2), epilogue,
                              options);
}

TensorView Operators::launch_with_epilogue(const Context& context, const CompiledFunction& compiled,
                                           std::vector<TensorView> tensors, const Shape& shape,
                                           const Shape& as_stored, const Epilogue& epilogue,
                                           const ProductOptions& options,
                                           const std::vector<TensorView>& workspaces,
                                           const std::vector<Scalar>& last_scalars) {
  const TensorView bias = epilogue.bias ? usable(context, *options.bias, 1) : TensorView{};
  const TensorView result = context.allocate(shape, inner_type(epilogue.result));
  tensors.push_back(reshaped(result, as_stored));
  if (epilogue.bias) tensors.push_back(bias);
  tensors.insert(tensors.end(), workspaces.begin(), workspaces.end());
  std::vector<Scalar> scalars;
  if (epilogue.scaled) {
    const DataType type = compiled.signature.inputs().rbegin()[std::ssize(last_scalars)].type;
    scalars.push_back(Scalar::from_double(type, *options.scale));
  }
  scalars.insert(scalars.end(), last_scalars.begin(), last_scalars.end());
  launch(context, compiled, tensors, scalars);
  return result;
}

}  // namespace smalti::ops
