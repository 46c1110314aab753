// The host API.
#pragma once

#include <memory>

#include "machine.h"

constexpr size_t NUM_CIRCULAR_BUFFERS = 32;
enum class UnpackToDestMode { Default, UnpackToDestFp32 };

struct CoreCoord {
  size_t x;
  size_t y;
};

struct CoreRange {
  CoreRange(CoreCoord start, CoreCoord end) : start(start), end(end) {}
  CoreCoord start;
  CoreCoord end;
};

namespace tt {
enum class DataFormat { Float32, Float16, Float16_b, Bfp8_b, Bfp4_b };
}  // namespace tt

namespace tt::tt_metal {

enum class BufferType { DRAM, L1 };
enum class DataMovementProcessor { RISCV_0, RISCV_1 };
enum class NOC { NOC_0, NOC_1 };
using KernelHandle = size_t;

/// MODEL_ARCH names the chip.
struct IDevice {
  ARCH arch() const { return ARCH::MODEL_ARCH; }
  CoreCoord compute_with_storage_grid_size() const { return arch() == ARCH::BLACKHOLE ? CoreCoord{13, 10} : CoreCoord{8, 8}; }
  CoreCoord worker_core_from_logical_core(CoreCoord core) const { return {core.x + model::kFirstCore, core.y + model::kFirstCore}; }
  CoreCoord virtual_noc0_coordinate(uint8_t, CoreCoord core) const { return core; }
  const IDevice* allocator() const { return this; }
  size_t get_num_banks(BufferType) const { return 1; }
};

struct CircularBufferConfig {
  CircularBufferConfig(uint32_t bytes, const std::map<uint8_t, DataFormat>& formats) : bytes(bytes), index(formats.begin()->first), format(formats.begin()->second) {}
  CircularBufferConfig& set_page_size(uint8_t, uint32_t size) { return page_bytes = size, *this; }

  uint32_t bytes;
  uint8_t index;
  DataFormat format;
  uint32_t page_bytes = 0;
};

struct DataMovementConfig {
  DataMovementProcessor processor;
  NOC noc;
};

struct ComputeConfig {
  MathFidelity math_fidelity;
  bool fp32_dest_acc_en;
  std::vector<UnpackToDestMode> unpack_to_dest_mode;
};

struct Program {
  std::map<uint32_t, model::Ring> rings;
  uint32_t end = model::kFirstBuffer;
  std::vector<void (*)()> kernels;
  std::vector<model::Thread> threads;
};

/// What the host has written to the top of every scratchpad.
inline std::vector<uint8_t> top;

inline Program CreateProgram() { return model::cores.clear(), Program(); }

inline void CreateCircularBuffer(Program& program, const CoreRange&, const CircularBufferConfig& config) {
  program.rings[config.index] = {program.end, config.bytes / config.page_bytes, config.page_bytes, config.format == DataFormat::Float16, config.format == DataFormat::Bfp8_b ? 8 : config.format == DataFormat::Bfp4_b ? 4 : 0};
  program.end += config.bytes;
}

template <typename Config>
KernelHandle CreateKernel(Program& program, const std::string& path, const CoreRange&, const Config& config) {
  if constexpr (std::is_same_v<Config, ComputeConfig>) {
    for (auto& [index, ring] : program.rings) ring.exact = config.unpack_to_dest_mode[index] != UnpackToDestMode::Default;
  }
  program.kernels.push_back(model::kernels.at(path.substr(path.rfind('/') + 1)));
  return program.kernels.size() - 1;
}

inline void SetRuntimeArgs(Program& program, KernelHandle kernel, CoreCoord core, const std::vector<uint32_t>& arguments) {
  program.threads.push_back({&model::cores[{core.x, core.y}], program.kernels[kernel], arguments});
}

namespace distributed {

struct MeshCommandQueue {};
struct MeshCoordinateRange {
  explicit MeshCoordinateRange(int) {}
};

/// Prints how often each call of the compute kernels was made as it closes.
struct MeshDevice : IDevice, MeshCommandQueue {
  static auto create_unit_mesh(int) { return std::make_shared<MeshDevice>(); }
  MeshCommandQueue& mesh_command_queue() { return *this; }
  int shape() const { return 1; }
  void close() const {
    for (const auto& [name, count] : model::calls) std::printf("%s %lld\n", name.c_str(), static_cast<long long>(count));
  }
};

struct ReplicatedBufferConfig {
  size_t size;
};
struct DeviceLocalBufferConfig {
  size_t page_size;
  BufferType buffer_type;
};

struct MeshBuffer {
  size_t size;
  size_t start;
  BufferType type;

  static auto create(ReplicatedBufferConfig whole, DeviceLocalBufferConfig local, MeshDevice*) {
    const bool in_dram = local.buffer_type == BufferType::DRAM;
    if (in_dram) model::dram.resize(model::dram.size() + whole.size, 0xff);
    return std::make_shared<MeshBuffer>(MeshBuffer{whole.size, (in_dram ? model::dram.size() : model::kScratchpad) - whole.size, local.buffer_type});
  }
  size_t address() const { return start; }
};

inline void EnqueueWriteMeshBuffer(MeshCommandQueue&, std::shared_ptr<MeshBuffer>& buffer, const std::vector<uint8_t>& bytes, bool) {
  if (buffer->type == BufferType::L1) return top.assign(bytes.begin(), bytes.end());
  std::memcpy(&model::dram[buffer->start], bytes.data(), bytes.size());
}

inline void EnqueueReadMeshBuffer(MeshCommandQueue&, std::vector<uint8_t>& bytes, std::shared_ptr<MeshBuffer>& buffer, bool) {
  std::memcpy(bytes.data(), &model::dram[buffer->start], buffer->size);
}

struct MeshWorkload {
  void add_program(const MeshCoordinateRange&, Program&& given) { program = std::move(given); }

  Program program;
};

inline void EnqueueMeshWorkload(MeshCommandQueue&, MeshWorkload& workload, bool) {
  Program& program = workload.program;
  model::require(program.end + top.size() <= model::kScratchpad, "the buffers do not fit");
  for (auto& [place, core] : model::cores) {
    core.rings = program.rings;
    std::fill_n(core.memory.begin(), model::kFirstBuffer, 0);
    std::copy_backward(top.begin(), top.end(), core.memory.end());
  }
  model::run(program.threads);
}

}  // namespace distributed
}  // namespace tt::tt_metal
