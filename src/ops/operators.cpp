#include "ops/operators.h"

#include <algorithm>

#include "ops/calls.h"
#include "ops/programs.h"

namespace smalti::ops {
namespace {

constexpr int kGatherRank = 4;
constexpr int64_t kGpuAlignment = 16;

}  // namespace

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

void Operators::copy(const Context& context, const TensorView& source,
                     const TensorView& destination) {
  const int64_t bytes = source.type.bytes();
  if (source.rank > kGatherRank) {
    TensorView from = source;
    TensorView to = destination;
    for (TensorView* part : {&from, &to}) {
      std::shift_left(part->shape.begin(), part->shape.begin() + part->rank, 1);
      std::shift_left(part->strides.begin(), part->strides.begin() + part->rank--, 1);
    }
    for (int64_t i = 0; i < source.shape[0]; ++i) {
      from.data = static_cast<char*>(source.data) + i * source.strides[0] * bytes;
      to.data = static_cast<char*>(destination.data) + i * destination.strides[0] * bytes;
      copy(context, from, to);
    }
    return;
  }
  // Each side is given as a flat tensor that starts on an aligned address at or before it.
  std::vector<Scalar> scalars;
  const auto flattened = [&](const TensorView& tensor) {
    int64_t before = 0;
    int64_t after = 1;
    for (int axis = 0; axis < tensor.rank; ++axis) {
      (tensor.strides[axis] < 0 ? before : after) +=
          std::abs(tensor.strides[axis]) * (tensor.shape[axis] - 1);
    }
    before += static_cast<int64_t>((reinterpret_cast<uintptr_t>(tensor.data) - before * bytes) %
                                   kGpuAlignment) /
              bytes;
    scalars.push_back(Scalar::from_int(kInt64, before));
    TensorView flat = reshaped(tensor, {before + after});
    flat.data = static_cast<char*>(tensor.data) - before * bytes;
    return flat;
  };
  const TensorView from = flattened(source);
  const TensorView to = flattened(destination);
  const TensorView box = with_rank(source, kGatherRank).value_or(source);
  for (int axis = 0; axis < kGatherRank; ++axis) {
    scalars.push_back(Scalar::from_int(kInt64, box.shape[axis]));
    scalars.push_back(Scalar::from_int(kInt64, box.strides[axis]));
  }
  launch(context, kernel({"gather", {code_of(source.type)}}, [&] { return gather(source.type); }),
         {from, to}, scalars);
}

TensorView Operators::usable(const Context& context, const TensorView& tensor, int rank) {
  const Shape shape = with_rank(shape_of(tensor), rank);
  if (tensor.is_empty()) return reshaped(tensor, shape);
  if (const std::optional<TensorView> view = with_rank(tensor, rank)) {
    // TMA takes no stride of zero.
    const int64_t least = has_gpu_programs() ? 1 : 0;
    const bool is_aligned =
        !has_gpu_programs() || reinterpret_cast<uintptr_t>(view->data) % kGpuAlignment == 0;
    const bool ascends =
        *std::min_element(view->strides.begin(), view->strides.begin() + rank) >= least;
    if (is_aligned && ascends && view->strides[rank - 1] == 1) return *view;
  }
  const TensorView dense = context.allocate(shape_of(tensor), tensor.type);
  copy(context, tensor, dense);
  return reshaped(dense, shape);
}

TensorView Operators::matmul(const Context& context, const TensorView& a, const TensorView& b) {
  const Checks checks("matmul", target_.device(), {{"a", &a}, {"b", &b}});
  checks.require(a.type == b.type, "a and b must have one type");
  checks.require(a.type == kInt8 || (a.type.is_float() && a.type.bits >= 16),
                 "the type must be int8, float16, bfloat16, float32 or float64");
  checks.require(b.rank == 2 && length_of(a) == b.shape[0],
                 "a must be (..., k) and b must be (k, n)");

  if (!has_gpu_programs()) return cpu_matmul(context, a, b);

  const MatmulKind kind{a.type, is_transposed(a), is_transposed(b)};
  const TensorView left = usable(context, kind.transpose_a ? transposed(a) : a, 2);
  const TensorView right = usable(context, kind.transpose_b ? transposed(b) : b, 2);
  const TensorView result = context.allocate(product_shape(a, b), kind.result_type());
  if (result.is_empty()) return result;
  const TensorView c = reshaped(result, with_rank(shape_of(result), 2));
  const MatmulTiles tiles = tiles_.matmul(kind, c.shape[0], c.shape[1], b.shape[0]);
  const CompiledFunction& compiled =
      kernel({"matmul",
              {code_of(a.type), code_of(kind.transpose_a), code_of(kind.transpose_b), tiles.m,
               tiles.n, tiles.stages}},
             [&] { return gpu_matmul(kind, tiles); });
  launch(context, compiled, {left, right, c});
  return result;
}

TensorView Operators::attention(const Context& context, const TensorView& q, const TensorView& k,
                                const TensorView& v, bool causal) {
  const Checks checks("attention", target_.device(), {{"q", &q}, {"k", &k}, {"v", &v}});
  checks.require(q.type == k.type && q.type == v.type, "q, k and v must have one type");
  checks.require_float(q);
  checks.require(q.rank == 4 && k.rank == 4 && v.rank == 4,
                 "each must be (batch, heads, length, size)");
  checks.require(q.shape[0] == k.shape[0] && q.shape[3] == k.shape[3],
                 "q and k must agree in batch and size");
  checks.require(std::equal(k.shape.begin(), k.shape.begin() + 3, v.shape.begin()),
                 "k and v must agree in batch, heads and length");
  checks.require(q.shape[1] == 0 || (k.shape[1] > 0 && q.shape[1] % k.shape[1] == 0),
                 "q's heads must be a multiple of k's");
  checks.require(q.shape[3] > 0 || v.shape[3] == 0, "the size of q and k must not be 0");

  const TensorView queries = usable(context, q, 4);
  const TensorView keys = usable(context, k, 4);
  const TensorView values = usable(context, v, 4);
  const TensorView result =
      context.allocate({q.shape[0], q.shape[1], q.shape[2], v.shape[3]}, q.type);
  if (result.is_empty()) return result;
  const AttentionKind kind{q.type, q.shape[3], v.shape[3], causal};
  const carver::Config tiles =
      tiles_.attention(kind, q.shape[0] * q.shape[1], q.shape[2], k.shape[2]);
  const Key key{"attention",
                {code_of(q.type), kind.key_size, kind.value_size, code_of(causal), tiles.m, tiles.n,
                 tiles.threads, tiles.stages}};
  launch(context, kernel(key, [&] { return ops::attention(kind, tiles); }),
         {queries, keys, values, result});
  return result;
}

TensorView Operators::softmax(const Context& context, const TensorView& x) {
  Checks("softmax", target_.device(), {{"x", &x}}).require_float(x);
  const TensorView rows = usable(context, x, 2);
  const TensorView result = context.allocate(shape_of(x), x.type);
  if (result.is_empty()) return result;
  const RowTiles tiles = tiles_.rows(x.type, length_of(x));
  const CompiledFunction& compiled =
      kernel({"softmax", {code_of(x.type), tiles.columns, code_of(tiles.holds_row)}}, [&] {
        return has_gpu_programs() || tiles.holds_row ? softmax_by_tiles(x.type, tiles)
                                                     : softmax_by_rows(x.type, tiles);
      });
  launch(context, compiled, {rows, reshaped(result, shape_of(rows))});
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
                {code_of(x.type), code_of(weight.type), tiles.columns, code_of(tiles.holds_row)}};
  const CompiledFunction& compiled = kernel(key, [&] {
    return has_gpu_programs() || tiles.holds_row ? rms_norm_by_tiles(x.type, weight.type, tiles)
                                                 : rms_norm_by_rows(x.type, weight.type, tiles);
  });
  launch(context, compiled, {rows, scales, reshaped(result, shape_of(rows))},
         {Scalar::from_double(sum_type(x.type), epsilon)});
  return result;
}

}  // namespace smalti::ops
