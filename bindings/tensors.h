// Reads NumPy arrays, PyTorch tensors and DLPack exporters in place, and allocates their like.
#pragma once

#include "bindings.h"
#include "ir/buffer.h"
#include "runtime/tensor.h"

namespace smalti::python {

/// Fills `view`, and returns what must stay alive while it is used. Throws an ArgumentError whose
/// text follows the argument's name.
nb::object read_tensor(nb::handle object, TensorView& view);
/// A dense tensor of the framework of `like`, which may be None.
nb::object allocate_tensor(nb::handle like, const Shape& shape, DataType type, Device device,
                           TensorView& view);
/// The CUDA stream on which the framework of `like` queues its work.
void* current_stream(nb::handle like, Device device);

}  // namespace smalti::python
