#include "runtime/gpu_launch.h"

#include <fmt/format.h>

#include <algorithm>

#include "ir/printer.h"
#include "ir/walk.h"

namespace smalti {
namespace {

void check_alignment(const Buffer& tensor, const void* data, int bytes) {
  if (reinterpret_cast<uintptr_t>(data) % bytes == 0) return;
  throw ArgumentError(
      fmt::format("{} must start at a multiple of {} bytes for this kernel, and starts at {}. Pass "
                  "a fresh copy of it.",
                  tensor->name, bytes, data));
}

/// What cuTensorMapEncodeTiled demands of the parts that are fixed at compile time.
void check_box(const TensorMap& map, const SourceLocation& location) {
  const size_t rank = map.box.size();
  const int64_t row_bytes = rank == 0 ? 0 : map.box[0] * map.tensor->type.bytes();
  const int swizzle = map.swizzle_bytes;
  const bool valid =
      rank >= 1 && rank <= TensorMapValue::kMaxRank && map.sizes.size() == rank &&
      map.stride_bytes.size() == rank - 1 && row_bytes % 16 == 0 &&
      std::ranges::all_of(map.box, [](int64_t extent) { return extent >= 1 && extent <= 256; }) &&
      (swizzle == 0 ||
       ((swizzle == 32 || swizzle == 64 || swizzle == 128) && row_bytes <= swizzle));
  if (valid) return;
  internal_error(fmt::format("TMA cannot move a {} box of {} with a swizzle of {} bytes",
                             shape_text(map.box), map.tensor->name, swizzle),
                 location);
}

}  // namespace

GpuLaunch::GpuLaunch(const Function& function, const Kernel& kernel)
    : kernel_(kernel), tensors_(function.tensors()), scalars_(function.scalars()) {
  for (const TensorMap& map : kernel.launch.tensor_maps) check_box(map, kernel.location);
  std::vector<Expr> evaluated{kernel.condition, kernel.grid[0], kernel.grid[1], kernel.grid[2]};
  for (const TensorMap& map : kernel.launch.tensor_maps) {
    evaluated.insert(evaluated.end(), map.sizes.begin(), map.sizes.end());
    evaluated.insert(evaluated.end(), map.stride_bytes.begin(), map.stride_bytes.end());
  }
  depends_on_addresses_ = std::ranges::any_of(evaluated,
                                              [](const Expr& each) {
                                                return contains(each, [](const Expr& node) {
                                                  return node.op() == Op::Address;
                                                });
                                              }) ||
                          std::ranges::any_of(kernel.launch.alignments,
                                              [](const auto& each) { return each.second > 16; });
}

size_t GpuLaunch::tensor_index(const Buffer& tensor) const {
  const auto found = std::ranges::find(tensors_, storage_of(tensor));
  if (found == tensors_.end()) internal_error(tensor->name + " is not an argument");
  return found - tensors_.begin();
}

std::optional<size_t> GpuLaunch::scalar_index(const Expr& variable) const {
  for (size_t i = 0; i < scalars_.size(); ++i) {
    if (scalars_[i]->bits == variable->bits) return i;
  }
  if (!same(variable, kernel_.launch.processors)) {
    internal_error(variable->name + " is not an argument", kernel_.location);
  }
  return std::nullopt;
}

Scalar GpuLaunch::value(const Expr& expr, const Call& call, int processors) const {
  if (expr.op() == Op::Constant) return expr->value();
  if (expr.op() == Op::Variable) {
    const auto index = scalar_index(expr);
    return index ? call.scalars[*index] : Scalar::from_int(expr.type(), processors);
  }
  if (expr.op() == Op::Address && expr->buffer->scope == Scope::Global) {
    const auto first = reinterpret_cast<uintptr_t>(call.tensors[tensor_index(expr->buffer)]);
    int64_t offset = 0;
    const std::vector<Expr> strides = strides_of(expr->buffer);
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      offset += value(expr.arg(axis) * strides[axis], call, processors).as_int();
    }
    return {kUInt64, first + offset * expr->buffer->type.bytes()};
  }
  if (expr->buffer) internal_error("a launch depends on memory", kernel_.location);
  std::array<Scalar, 3> arguments;
  for (size_t i = 0; i < expr->args.size(); ++i)
    arguments[i] = value(expr.arg(i), call, processors);
  return evaluate(expr.op(), expr.type(), std::span(arguments.data(), expr->args.size()));
}

std::optional<GpuLaunch::Grid> GpuLaunch::grid(const Call& call, int processors) const {
  if (value(kernel_.condition, call, processors).bits == 0) return std::nullopt;
  std::array<int64_t, 3> extents{};
  for (int axis = 0; axis < 3; ++axis) {
    extents[axis] = value(kernel_.grid[axis], call, processors).as_int();
    if (extents[axis] <= 0) return std::nullopt;
  }
  Grid grid{};
  for (int axis = 0; axis < 3; ++axis) {
    if (extents[axis] > kGridLimits[axis]) {
      throw ArgumentError(format_diagnostic(
          kernel_.location,
          fmt::format("these arguments need {} blocks along {}, and CUDA allows {}", extents[axis],
                      "xyz"[axis], kGridLimits[axis]),
          "Put the longest axis first in T.Kernel, or give each block more work."));
    }
    grid[axis] = static_cast<uint32_t>(extents[axis]);
  }
  if (grid[0] % kernel_.launch.cluster != 0) {
    internal_error(fmt::format("{} blocks do not make whole clusters", grid[0]), kernel_.location);
  }
  for (const auto& [tensor, bytes] : kernel_.launch.alignments) {
    check_alignment(tensor, call.tensors[tensor_index(tensor)], bytes);
  }
  return grid;
}

TensorMapValue GpuLaunch::tensor_map(size_t index, const Call& call) const {
  const TensorMap& map = kernel_.launch.tensor_maps[index];
  const auto refuse = [&](const std::string& why) {
    throw ArgumentError(fmt::format(
        "{} is copied by TMA, which {}. Pass disable_tma=True to T.copy for such tensors.",
        map.tensor->name, why));
  };
  TensorMapValue result{.data = call.tensors[tensor_index(map.tensor)]};
  for (size_t axis = 0; axis < map.sizes.size(); ++axis) {
    const int64_t size = value(map.sizes[axis], call).as_int();
    if (size <= 0) return {};
    if (size > int64_t{1} << 32) refuse(fmt::format("takes sizes up to 2^32, and one is {}", size));
    result.sizes[axis] = size;
    if (axis == 0) continue;
    // The stride of an axis of size 1 is never used, and frameworks report any number for it.
    const int64_t stride = size == 1 ? 16 : value(map.stride_bytes[axis - 1], call).as_int();
    if (stride < 0 || stride % 16 != 0 || stride >= int64_t{1} << 40) {
      refuse(fmt::format("needs strides that are multiples of 16 bytes, and one is {}", stride));
    }
    result.stride_bytes[axis - 1] = stride;
  }
  check_alignment(map.tensor, result.data, 16);
  return result;
}

}  // namespace smalti
