#include "ops/factors.h"

#include <algorithm>

#include "programs/expert_rows.h"

namespace smalti::ops {
namespace {

using programs::Batching;
using programs::kScaleBlock;

Shape leading_axes(const TensorView& tensor) {
  return {tensor.shape.begin(), tensor.shape.begin() + std::max(tensor.rank - 2, 0)};
}

/// The tensor's matrices, repeated by strides of 0 to have these leading axes, if they can be.
std::optional<TensorView> broadcast(const TensorView& tensor, const Shape& leading) {
  TensorView view = tensor;
  view.rank = static_cast<int>(leading.size()) + 2;
  if (tensor.rank > view.rank) return std::nullopt;
  for (int axis = 0; axis < view.rank; ++axis) {
    const int own = axis + tensor.rank - view.rank;
    const int64_t size = own < 0 ? 1 : tensor.shape[own];
    view.shape[axis] = axis < view.rank - 2 ? leading[axis] : size;
    if (size != 1 && size != view.shape[axis]) return std::nullopt;
    view.strides[axis] = size == 1 ? 0 : tensor.strides[own];
  }
  return view;
}

Shape batch_of(const Checks& checks, const TensorView& a, const TensorView& b) {
  const int rank = std::max(a.rank, b.rank) - 2;
  Shape batch = with_rank(leading_axes(a), rank);
  const Shape other = with_rank(leading_axes(b), rank);
  for (int axis = 0; axis < rank; ++axis) {
    checks.require(batch[axis] == other[axis] || batch[axis] == 1 || other[axis] == 1,
                   "the leading axes of a and b must be equal, or 1");
    if (batch[axis] == 1) batch[axis] = other[axis];
  }
  return batch;
}

}  // namespace

TensorView Operators::as_batches(const Context& context, const TensorView& tensor) {
  if (const auto view = with_rank(tensor, 4)) return *view;
  return reshaped(dense(context, tensor), with_rank(shape_of(tensor), 4));
}

Operators::Factors Operators::factors_of(const Context& context, const Checks& checks,
                                         const TensorView& a, const TensorView& b,
                                         const TensorView* counts, const ProductOptions& options) {
  Factors f{.a = a, .weights = {b}, .counts = counts, .shape = shape_of(a)};
  f.shape.back() = length_of(b);
  f.as_stored = with_rank(f.shape, 2);
  Shape a_axes = leading_axes(a);
  Shape b_axes = leading_axes(b);
  if (counts != nullptr) {
    f.form.batching = Batching::Experts;
  } else if (b.rank > 2) {
    f.form.batching = Batching::Batches;
    f.shape = a_axes = b_axes = batch_of(checks, a, b);
    f.shape.insert(f.shape.end(), {a.shape[a.rank - 2], length_of(b)});
    f.as_stored = with_rank(f.shape, 4);
    for (TensorView* factor : {&f.a, f.weights.data()}) {
      *factor = as_batches(context, broadcast(*factor, a_axes).value());
      // The programs repeat an axis of 1 themselves, since TMA takes no stride of 0.
      for (const int axis : {0, 1}) {
        if (factor->strides[axis] == 0)
          factor->shape[axis] = std::min<int64_t>(factor->shape[axis], 1);
      }
    }
  }
  if (options.a_scale != nullptr)
    f.form.a_scale = add_scales(context, checks, *options.a_scale, a_axes, false, f);
  if (options.b_scale != nullptr)
    f.form.b_scale = add_scales(context, checks, *options.b_scale, b_axes, true, f);
  return f;
}

programs::Scaling Operators::add_scales(const Context& context, const Checks& checks,
                                        const TensorView& given, const Shape& leading, bool of_b,
                                        Factors& f) {
  checks.require(f.a.type.bits == 8, "a_scale and b_scale go with int8 or float8");
  checks.require(given.type == kFloat32, "a_scale and b_scale must be float32");
  const char* rule = of_b ? "b_scale must be (1 or ceil(k / 128), 1, n or ceil(n / 128)), after "
                            "any of b's leading axes"
                          : "a_scale must be (1, m or ceil(m / 128), 1 or ceil(k / 128)), after "
                            "any of a's leading axes";
  // One axis of several scales could be meant along either side.
  checks.require(given.rank > 1 || given.shape[0] == 1, rule);
  const bool is_reversed = std::ranges::any_of(std::span(given.strides).first(given.rank),
                                               [](int64_t stride) { return stride < 0; });
  const auto whole = broadcast(is_reversed ? dense(context, given) : given, leading);
  checks.require(whole.has_value(), rule);
  TensorView scales = of_b ? transposed(whole.value()) : whole.value();
  const int side = scales.rank - 2;
  const int64_t length = of_b ? f.n() : f.shape.size() > 1 ? f.shape.rbegin()[1] : 1;
  const int64_t blocks = ceil_div(length, kScaleBlock);
  const int64_t count = scales.shape[side];
  checks.require((count == 1 || count == length || count == blocks) &&
                     (length_of(scales) == 1 || length_of(scales) == ceil_div(f.k(), kScaleBlock)),
                 rule);
  programs::Scaling scaling{count == length && (length > 1 || !of_b) ? 1 : kScaleBlock,
                            length_of(scales) > 1};
  if (f.form.batching == Batching::Batches) {
    scales.shape[side] = scaling.span == 1 ? length : blocks;
    scales = as_batches(context, scales);
  } else if (!of_b && scales.rank > 2) {
    // a's leading axes merge with its rows, and so blocks of rows would not stay whole.
    checks.require(count == 1 || count == length,
                   "blocks of rows in a_scale need an a of two axes");
    scaling.span = 1;
    scales.shape[side] = length;
    scales = with_rank(scales, 2) ? with_rank(scales, 2).value()
                                  : reshaped(dense(context, scales), {f.m(), length_of(scales)});
  } else {
    scales.shape[side] = scaling.span == 1 ? length : blocks;
  }
  f.scales.push_back(scales);
  return scaling;
}

void Operators::check_counts(const Context& context, const Checks& checks, const TensorView& counts,
                             int64_t experts, int64_t rows) const {
  if (counts.type != kInt32 || shape_of(counts) != Shape{experts})
    checks.require(false, fmt::format("counts must be an int32 for each of {} experts", experts));
  if (has_gpu_programs() || !inspects(context, counts)) return;
  int64_t total = 0;
  for (int64_t expert = 0; expert < experts && total >= 0; ++expert)
    total = index_at(counts, expert) < 0 ? -1 : total + index_at(counts, expert);
  if (total != rows)
    checks.require(false, fmt::format("counts must add up to {}, and none be negative", rows));
}

TensorView Operators::row_table(const Context& context, const TensorView& counts, int64_t rows,
                                int64_t height) {
  const int64_t experts = counts.shape[0];
  const int64_t tiles = std::min(ceil_div(rows, height) + experts, rows);
  const TensorView own = usable(context, counts, 1);
  const TensorView table = context.allocate({1 + tiles, programs::kRowTableFields}, kInt32);
  const int64_t most = std::max<int64_t>(carver::power_above(experts + 1), 32);
  launch(context, kernel({"tabulate_rows", {most}}, [&] { return programs::tabulate_rows(most); }),
         {own, table}, {Scalar::from_int(kInt32, rows), Scalar::from_int(kInt32, height)});
  return table;
}

}  // namespace smalti::ops
