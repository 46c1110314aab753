// How the operators take views of any strides.
#include <algorithm>
#include <utility>

#include "ops/calls.h"
#include "programs/copies.h"

namespace smalti::ops {
namespace {

using programs::kGatherRank;
using programs::Sweep;

TensorView without_first_axis(TensorView tensor) {
  std::shift_left(tensor.shape.begin(), tensor.shape.begin() + tensor.rank, 1);
  std::shift_left(tensor.strides.begin(), tensor.strides.begin() + tensor.rank--, 1);
  return tensor;
}

/// A flat tensor over all of a view, which starts on an aligned address; and where the view starts.
std::pair<TensorView, int64_t> flattened(const TensorView& tensor) {
  const int64_t bytes = tensor.type.bytes();
  int64_t before = 0;
  int64_t after = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    (tensor.strides[axis] < 0 ? before : after) +=
        std::abs(tensor.strides[axis]) * (tensor.shape[axis] - 1);
  }
  const uintptr_t lowest = reinterpret_cast<uintptr_t>(tensor.data) - before * bytes;
  before += static_cast<int64_t>(lowest % kGpuAlignment) / bytes;
  TensorView flat = reshaped(tensor, {before + after});
  flat.data = static_cast<char*>(tensor.data) - before * bytes;
  return {flat, before};
}

/// The same memory as rows of `pitch` elements, of which `shape` takes the first.
TensorView with_pitch(const TensorView& tensor, Shape shape, int64_t pitch) {
  const int64_t length = std::exchange(shape.back(), pitch);
  TensorView view = reshaped(tensor, shape);
  view.shape[view.rank - 1] = length;
  return view;
}

}  // namespace

void Operators::copy(const Context& context, const TensorView& source,
                     const TensorView& destination, int64_t pitch) {
  // Only bits move, so one kernel serves each width.
  const DataType word = DataType::unsigned_integer(source.type.bits);
  // Only for rows that are not aligned may that kernel's source start anywhere.
  if (auto rows = with_rank(source, 2); rows && has_gpu_programs() && rows->shape[0] >= 4 &&
                                        rows->shape[1] >= 256 && rows->strides[1] == 1 &&
                                        rows->strides[0] > 0 &&
                                        rows->strides[0] * word.bytes() % kGpuAlignment != 0) {
    TensorView to = with_pitch(destination, shape_of(*rows), pitch);
    rows->type = to.type = word;
    launch(
        context,
        kernel({"copy_rows", {word.bits}}, [&] { return programs::copy_rows(outer_type(word)); }),
        {*rows, to});
    return;
  }
  if (context.recording != nullptr) context.recording->abandon();
  if (source.rank > kGatherRank) {
    TensorView from = without_first_axis(source);
    TensorView to = without_first_axis(destination);
    for (int64_t i = 0; i < source.shape[0]; ++i) {
      from.data = static_cast<char*>(source.data) + i * source.strides[0] * source.type.bytes();
      to.data = static_cast<char*>(destination.data) + i * destination.strides[0] * to.type.bytes();
      copy(context, from, to, pitch);
    }
    return;
  }
  auto [from, from_start] = flattened(source);
  auto [to, to_start] = flattened(destination);
  from.type = to.type = word;
  std::vector scalars{Scalar::from_int(kInt64, from_start), Scalar::from_int(kInt64, to_start),
                      Scalar::from_int(kInt64, pitch)};
  const TensorView box = with_rank(source, kGatherRank).value_or(source);
  for (int axis = 0; axis < kGatherRank; ++axis) {
    if (box.shape[axis] >= kInt32SizeLimit) throw ArgumentError("an axis is too long");
    scalars.push_back(Scalar::from_int(kInt32, box.shape[axis]));
    scalars.push_back(Scalar::from_int(kInt64, box.strides[axis]));
  }
  Sweep sweep = box.shape[3] < 1024 ? Sweep::ShortRows : Sweep::LongRows;
  if (box.shape[2] >= 16 && box.strides[2] == 1) sweep = Sweep::Columns;
  const Key key{"gather", {word.bits, static_cast<int>(sweep)}};
  launch(context,
         kernel(key, [&] { return programs::gather(outer_type(word), sweep, has_gpu_programs()); }),
         {from, to}, scalars);
}

TensorView Operators::usable(const Context& context, const TensorView& tensor, int rank,
                             int64_t multiple) {
  const auto copied = [&] {
    Shape padded = shape_of(tensor);
    // Long rows are read fastest where they start on a cache line.
    const int64_t unit = multiple > 1 && padded.back() >= 64 * multiple ? 8 * multiple : multiple;
    const int64_t pitch = padded.back() = round_up(padded.back(), unit);
    TensorView memory = tensor;
    if (!tensor.is_empty()) {
      memory = context.allocate(padded, tensor.type);
      copy(context, tensor, memory, pitch);
    }
    return with_pitch(memory, with_rank(shape_of(tensor), rank), pitch);
  };
  std::optional<TensorView> view = with_rank(tensor, rank);
  if (tensor.is_empty() || !view || view->strides[rank - 1] != 1) return copied();
  if (has_gpu_programs() && reinterpret_cast<uintptr_t>(view->data) % kGpuAlignment != 0)
    return copied();
  for (int axis = 0; axis + 1 < rank; ++axis) {
    int64_t& stride = view->strides[axis];
    if (view->shape[axis] == 1) stride = round_up(stride, multiple);
    // TMA takes no stride of zero.
    if (stride < (has_gpu_programs() ? 1 : 0) || stride % multiple != 0) return copied();
  }
  return *view;
}

TensorView Operators::indices(const Context& context, const TensorView& tensor) {
  const TensorView view = with_rank(tensor, tensor.rank).value();
  const bool is_usable =
      !view.is_empty() && view.strides[view.rank - 1] == 1 && view.strides[0] >= 0;
  return is_usable ? view : usable(context, tensor, tensor.rank);
}

TensorView Operators::dense(const Context& context, const TensorView& tensor) {
  const TensorView view = usable(context, tensor, tensor.rank);
  const TensorView wanted = reshaped(view, shape_of(view));
  if (view.is_empty() || is_same_view(view, wanted)) return wanted;
  const TensorView result = context.allocate(shape_of(view), view.type);
  copy(context, view, result, length_of(view));
  return result;
}

TensorView Operators::aligned(const Context& context, const TensorView& tensor, int rank) {
  return usable(context, tensor, rank, kGpuAlignment / tensor.type.bytes());
}

}  // namespace smalti::ops
