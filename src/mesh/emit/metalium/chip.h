// Opening a chip, moving bytes, and running a program: all that the host must do differently for
// the present TT-Metalium and for release 0.59.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <tt-metalium/allocator.hpp>
#include <tt-metalium/device.hpp>
#include <tt-metalium/host_api.hpp>
#include <vector>

// Release 0.59 has this header.
#if !__has_include(<tt-metalium/command_queue_interface.hpp>)

#include <tt-metalium/distributed.hpp>

namespace smalti {

namespace metal = tt::tt_metal;

/// A mesh of one chip, which is driven through its command queue: by fast dispatch, unless
/// TT_METAL_SLOW_DISPATCH_MODE is set.
class Chip {
 public:
  using Memory = std::shared_ptr<metal::distributed::MeshBuffer>;

  Chip() : device_(metal::distributed::MeshDevice::create_unit_mesh(0)) {}
  ~Chip() { device_->close(); }

  metal::distributed::MeshDevice& device() const { return *device_; }

  Memory upload(const std::vector<uint8_t>& bytes, size_t page_bytes,
                metal::BufferType type) const {
    Memory memory = metal::distributed::MeshBuffer::create(
        metal::distributed::ReplicatedBufferConfig{.size = bytes.size()},
        metal::distributed::DeviceLocalBufferConfig{.page_size = page_bytes, .buffer_type = type},
        device_.get());
    metal::distributed::EnqueueWriteMeshBuffer(device_->mesh_command_queue(), memory, bytes, true);
    return memory;
  }

  void download(Memory memory, std::vector<uint8_t>& bytes) const {
    metal::distributed::EnqueueReadMeshBuffer(device_->mesh_command_queue(), bytes, memory, true);
  }

  void run(metal::Program program) const {
    metal::distributed::MeshWorkload workload;
    workload.add_program(metal::distributed::MeshCoordinateRange(device_->shape()),
                         std::move(program));
    metal::distributed::EnqueueMeshWorkload(device_->mesh_command_queue(), workload, true);
  }

 private:
  std::shared_ptr<metal::distributed::MeshDevice> device_;
};

}  // namespace smalti

#else

#if __has_include(<tt-metalium/mesh_trace_id.hpp>)
#include <tt-metalium/tt_metal.hpp>
#else
// Some packages lack a header that tt_metal.hpp includes.
namespace tt::tt_metal::detail {
void WriteToBuffer(Buffer& buffer, tt::stl::Span<const uint8_t> host_buffer);
void ReadFromBuffer(Buffer& buffer, uint8_t* host_buffer, bool shard_order = false);
void LaunchProgram(IDevice* device, Program& program, bool wait_until_cores_done = true,
                   bool force_slow_dispatch = false);
}  // namespace tt::tt_metal::detail
#endif

namespace smalti {

namespace metal = tt::tt_metal;

/// By slow dispatch.
class Chip {
 public:
  using Memory = std::shared_ptr<metal::Buffer>;

  Chip() {
    setenv("TT_METAL_SLOW_DISPATCH_MODE", "1", 1);
    device_ = metal::CreateDevice(0);
  }
  ~Chip() { metal::CloseDevice(device_); }

  metal::IDevice& device() const { return *device_; }

  Memory upload(const std::vector<uint8_t>& bytes, size_t page_bytes,
                metal::BufferType type) const {
    Memory memory = metal::CreateBuffer(
        metal::InterleavedBufferConfig{device_, bytes.size(), page_bytes, type});
    metal::detail::WriteToBuffer(*memory, tt::stl::Span<const uint8_t>(bytes.data(), bytes.size()));
    return memory;
  }

  void download(const Memory& memory, std::vector<uint8_t>& bytes) const {
    metal::detail::ReadFromBuffer(*memory, bytes.data());
  }

  void run(metal::Program program) const { metal::detail::LaunchProgram(device_, program); }

 private:
  metal::IDevice* device_ = nullptr;
};

}  // namespace smalti

#endif
