#include "smalti/tensor.h"

#include <cstdlib>
#include <cstring>

#include "api/boundary.h"
#include "runtime/cuda_driver.h"

namespace smalti::v1 {
namespace {

thread_local void* thread_stream = nullptr;

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    if (shape[axis] < 0 || __builtin_mul_overflow(stride, shape[axis], &stride) ||
        stride > kMaxTensorElements)
      throw ArgumentError("a tensor's size is negative or too large");
  }
  return strides;
}

size_t bytes_of(const Tensor& tensor) { return tensor.size() * inner_type(tensor.dtype()).bytes(); }

}  // namespace

void set_stream(void* stream) { thread_stream = stream; }

void* current_stream() { return thread_stream; }

Tensor Tensor::view(void* data, Shape shape, DataType type, Device device, Shape strides) {
  if (inner_type(type).is_packed())
    throw ArgumentError(std::string("a tensor of ") + type.name + " is packed into one of uint8");
  if (shape.size() > kMaxRank) throw ArgumentError("a tensor has too many axes");
  if (!strides.empty() && strides.size() != shape.size())
    throw ArgumentError("a tensor needs a stride for each axis, or none");
  const Shape dense = row_major_strides(shape);
  Tensor made;
  made.data_ = std::shared_ptr<void>(std::shared_ptr<void>(), data);
  made.shape_ = std::move(shape);
  made.strides_ = strides.empty() ? dense : std::move(strides);
  made.type_ = outer_type(inner_type(type));
  made.device_ = {device.is_gpu, device.is_gpu ? device.ordinal : 0};
  return made;
}

Tensor Tensor::empty(Shape shape, DataType type, Device device) {
  constexpr size_t kLine = 64;
  Tensor made = view(nullptr, std::move(shape), type, device);
  const size_t bytes = bytes_of(made);
  if (device.is_gpu) {
    made.data_ =
        in_public([&] { return CudaDriver::get().allocate(device.ordinal, bytes, thread_stream); });
  } else {
    made.data_ = {std::aligned_alloc(kLine, (bytes / kLine + 1) * kLine), &std::free};
    if (!made.data_) throw Error("there is no memory for " + std::to_string(bytes) + " bytes");
  }
  return made;
}

int64_t Tensor::size() const { return product(shape_); }

Tensor Tensor::to(Device device) const {
  Tensor copy = empty(shape_, type_, device);
  if (size() == 0) return copy;
  for (size_t axis = 0; axis < shape_.size(); ++axis) {
    if (shape_[axis] > 1 && strides_[axis] != copy.strides_[axis])
      throw ArgumentError("only a dense tensor can be copied");
  }
  if (data() == nullptr) throw ArgumentError("the tensor has no memory");
  if (!device.is_gpu && !device_.is_gpu) {
    std::memcpy(copy.data(), data(), bytes_of(copy));
    return copy;
  }
  in_public([&] {
    const CudaDriver& driver = CudaDriver::get();
    const CudaContextScope scope(
        driver.primary_context((device_.is_gpu ? device_ : device).ordinal));
    if (device.is_gpu && device_.is_gpu && device != device_)
      throw ArgumentError("a tensor goes from one GPU to another by way of the CPU");
    driver.check(driver.copy_async(copy.data(), data(), bytes_of(copy), thread_stream),
                 "copying a tensor");
    driver.check(driver.synchronise_stream(thread_stream), "waiting for the GPU");
  });
  return copy;
}

}  // namespace smalti::v1
