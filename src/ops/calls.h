// What each operator does with a call's tensors: views them, checks them, and launches a kernel.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "ops/operators.h"

namespace smalti::ops {

inline DataType sum_type(DataType type) { return inner_type(programs::sum_type(outer_type(type))); }

inline Shape shape_of(const TensorView& tensor) {
  return {tensor.shape.begin(), tensor.shape.begin() + tensor.rank};
}
inline int64_t length_of(const TensorView& tensor) { return tensor.shape[tensor.rank - 1]; }

/// The same memory as a dense tensor of `shape`.
inline TensorView reshaped(TensorView tensor, const Shape& shape) {
  tensor.rank = static_cast<int>(shape.size());
  int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = stride;
    stride *= shape[axis];
  }
  return tensor;
}

/// `shape` with its leading axes merged, or with axes of 1 before it, to have `rank` axes.
inline Shape with_rank(Shape shape, int rank) {
  while (std::ssize(shape) < rank) shape.insert(shape.begin(), 1);
  for (; std::ssize(shape) > rank; shape.erase(shape.begin())) shape[1] *= shape[0];
  return shape;
}

/// The same for a view, if its strides allow. An axis of 1 gets the stride of a dense tensor.
inline std::optional<TensorView> with_rank(const TensorView& tensor, int rank) {
  TensorView result = reshaped(tensor, with_rank(shape_of(tensor), rank));
  int64_t merged = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 1) continue;
    const int place = std::max(axis + rank - tensor.rank, 0);
    if (place > 0 || merged == 1) result.strides[place] = tensor.strides[axis];
    if (place > 0) continue;
    if (tensor.strides[axis] != result.strides[0] * merged) return std::nullopt;
    merged *= tensor.shape[axis];
  }
  return result;
}

/// Whether it has `rank` axes, and the matrices in the last two lie column by column.
inline bool is_transposed(const TensorView& tensor, int rank = 2) {
  return tensor.rank == rank && tensor.strides[rank - 2] == 1 && tensor.strides[rank - 1] != 1 &&
         tensor.shape[rank - 2] > 1;
}

/// Of its last two axes.
inline TensorView transposed(TensorView tensor) {
  std::swap(tensor.shape[tensor.rank - 2], tensor.shape[tensor.rank - 1]);
  std::swap(tensor.strides[tensor.rank - 2], tensor.strides[tensor.rank - 1]);
  return tensor;
}

inline Shape product_shape(const TensorView& a, const TensorView& b) {
  Shape shape = shape_of(a);
  shape.back() = b.shape[1];
  return shape;
}

/// An element of a tensor of int32 on the CPU, which has one axis or two.
inline int64_t index_at(const TensorView& tensor, int64_t row, int64_t column = 0) {
  const int64_t offset = row * tensor.strides[0] + (column > 0 ? column * tensor.strides[1] : 0);
  return static_cast<const int32_t*>(tensor.data)[offset];
}

class Checks {
 public:
  /// An argument that was not given is null.
  Checks(const char* name, DeviceKind device,
         std::initializer_list<std::pair<const char*, const TensorView*>> arguments)
      : name_(name), arguments_(arguments) {
    std::erase_if(arguments_, [](const auto& argument) { return argument.second == nullptr; });
    for (const auto& [argument, tensor] : arguments_) {
      require(tensor->device.kind == device, device == DeviceKind::Cpu
                                                 ? "this target takes tensors on the CPU"
                                                 : "this target takes tensors on a GPU");
      require(tensor->device == arguments_[0].second->device, "the tensors must be on one device");
      require(tensor->rank > 0, "a tensor must have at least one axis");
      require(reinterpret_cast<uintptr_t>(tensor->data) % tensor->type.bytes() == 0 ||
                  tensor->is_empty(),
              "a tensor must be aligned to the size of its elements");
    }
  }

  void require(bool holds, std::string_view rule) const {
    if (holds) return;
    std::vector<std::string> given;
    for (const auto& [argument, tensor] : arguments_) {
      given.push_back(fmt::format("{} is {} ({}) on {}", argument, tensor->type.name(),
                                  fmt::join(shape_of(*tensor), ", "), tensor->device.name()));
    }
    throw ArgumentError(fmt::format("{}: {}; {}", name_, rule, fmt::join(given, ", ")));
  }

  void require_float(const TensorView& tensor) const {
    require(tensor.type.is_float() && tensor.type.bits >= 16,
            "the type must be float16, bfloat16, float32 or float64");
  }

 private:
  const char* name_;
  std::vector<std::pair<const char*, const TensorView*>> arguments_;
};

/// Checks the options of a product of `input` that has `columns`.
Epilogue epilogue_of(const Checks& checks, const TensorView& input, int64_t columns,
                     const ProductOptions& options);

/// 16 bytes' worth of elements if that divides `columns`, so that rows can be stored wide; else 1.
inline int64_t column_multiple(int64_t columns, DataType type) {
  const int64_t piece = kGpuAlignment / type.bytes();
  return columns % piece == 0 ? piece : 1;
}

inline std::vector<Scalar> as_scalars(const Shape& numbers) {
  std::vector<Scalar> scalars;
  for (const int64_t number : numbers) scalars.push_back(Scalar::from_int(kInt32, number));
  return scalars;
}

/// `tensors` end with the kernel's workspaces.
inline void launch(const Context& context, const CompiledFunction& kernel,
                   const std::vector<TensorView>& tensors,
                   const std::vector<Scalar>& scalars = {}) {
  Arguments arguments(kernel.signature);
  int slot = 0;
  for (const TensorView& tensor : tensors) arguments.tensor(slot++) = tensor;
  slot = 0;
  for (const Scalar& scalar : scalars) arguments.set_scalar(slot++, scalar);
  arguments.check();
  for (const int workspace : kernel.signature.allocated())
    arguments.call().tensors[workspace] = tensors.at(workspace).data;
  arguments.call().stream = context.stream;
  const Executable& executable = kernel.executable_for(arguments);
  if (context.recording != nullptr) context.recording->add_launch(executable, arguments.call());
  executable.run(arguments.call());
}

}  // namespace smalti::ops
