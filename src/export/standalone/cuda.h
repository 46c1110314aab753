// Runs an exported function on an NVIDIA GPU.
#pragma once

#include "export/standalone/program.h"
#include "runtime/cuda_module.h"

namespace smalti::standalone {

/// A kernel's arguments, by their places in the call. The last scalar is the device's number of
/// multiprocessors.
struct CudaArguments {
  std::vector<int> tensors;
  std::vector<int> mapped_tensors;
  std::vector<int> scalars;
};

/// Reads a size and a stride in bytes for each axis.
inline TensorMapValue read_map(Values& values, size_t rank, void* data) {
  TensorMapValue map{data};
  for (size_t axis = 0; axis < rank; ++axis) {
    const int64_t size = values.next();
    if (size <= 0) map.data = nullptr;
    map.sizes[axis] = size;
    if (axis > 0) map.stride_bytes[axis - 1] = values.next();
  }
  return map;
}

inline void run(const Program& program, const CudaModule& module,
                const std::vector<CudaArguments>& launches, Call call, void* stream) {
  const CudaDriver& driver = CudaDriver::get();
  const int device = driver.current_device();
  const CudaModule::Loaded& loaded = module.on(device);
  const CudaContextScope scope(loaded.context);
  call.scalars.push_back(loaded.processors);

  Values values(program, call);
  std::vector<std::shared_ptr<void>> workspaces;
  for (size_t slot = 0; slot < program.tensors.size(); ++slot) {
    if (program.tensors[slot].is_given || !program.tensors[slot].is_dense) continue;
    workspaces.push_back(driver.allocate(device, values.bytes(slot), stream));
    call.tensors[slot] = workspaces.back().get();
  }
  for (size_t index = 0; index < launches.size(); ++index) {
    const std::vector<MapFormat>& formats = module.code().kernels[index].maps;
    const CudaArguments& places = launches[index];
    std::array<uint32_t, 3> grid{};
    for (uint32_t& extent : grid) extent = static_cast<uint32_t>(values.next());
    const bool runs = grid[0] > 0;

    std::vector<const void*> arguments;
    std::vector<CudaDriver::EncodedMap> maps(formats.size());
    for (const int slot : places.tensors) arguments.push_back(&call.tensors[slot]);
    for (size_t i = 0; i < maps.size(); ++i) {
      const TensorMapValue map =
          read_map(values, formats[i].box.size(), call.tensors[places.mapped_tensors[i]]);
      if (runs) CudaModule::encode(loaded, formats[i], map, maps[i]);
      arguments.push_back(&maps[i]);
    }
    for (const int slot : places.scalars) arguments.push_back(&call.scalars[slot]);
    if (runs) module.launch(loaded, index, grid, arguments.data(), stream);
  }
}

}  // namespace smalti::standalone
