#include "runtime/cuda_executable.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <mutex>

#include "arch/instruction.h"
#include "ir/walk.h"
#include "runtime/cuda_driver.h"
#include "runtime/gpu_launch.h"
#include "runtime/nvrtc.h"
#include "runtime/ptxas_log.h"

namespace smalti {
namespace {

using DriverHandle = CudaDriver::Handle;

constexpr int kMaxDevices = 64;

/// TMA cannot describe an empty tensor, so its map points here: loads at the first half, which
/// stays zero, and stores at the second.
constexpr const char* kStandInName = "smalti_stand_in";
constexpr int kStandInBytes = 256;

bool has_maps(const Function& function) {
  return std::ranges::any_of(
      function.kernels, [](const Kernel& kernel) { return !kernel.launch.tensor_maps.empty(); });
}

TensorMapValue stand_in_for(const TensorMap& map, const Kernel& kernel, void* stand_in) {
  const bool stores = contains(kernel.body, [&](const Stmt& stmt) {
    const auto* issue = stmt.as<Issue>();
    if (issue == nullptr) return false;
    const Meaning meaning = issue->instruction->meaning;
    return (meaning == Meaning::TensorStore || meaning == Meaning::TensorAdd) &&
           storage_of(issue->operands[1]->buffer) == map.handle;
  });
  TensorMapValue value{static_cast<std::byte*>(stand_in) + (stores ? kStandInBytes / 2 : 0)};
  value.sizes.fill(1);
  value.sizes[0] = 16 / map.tensor->type.bytes();
  value.stride_bytes.fill(16);
  return value;
}

/// 90 for "sm_90a".
int capability_of(const std::string& architecture) { return std::stoi(architecture.substr(3)); }

/// The CUtensorMapDataType that moves and adds elements of `type`.
int map_element_type(DataType type) {
  if (type == kInt32) return 3;
  if (type == kInt64) return 4;  // As unsigned: TMA adds no signed 64-bit integers.
  if (type == kFloat16) return 6;
  if (type == kFloat32) return 7;
  if (type == kFloat64) return 8;
  if (type == kBFloat16) return 9;
  return type.bytes() == 8 ? 4 : std::countr_zero(static_cast<unsigned>(type.bytes()));
}

void encode(const CudaDriver& driver, const TensorMap& map, const TensorMapValue& value,
            CudaDriver::EncodedMap& encoded) {
  constexpr int kNone = 0;
  constexpr int kPromoteTo128Bytes = 2;
  constexpr std::array<uint32_t, TensorMapValue::kMaxRank> kSteps{1, 1, 1, 1, 1};
  std::array<uint32_t, TensorMapValue::kMaxRank> box{};
  std::ranges::copy(map.box, box.begin());
  const int swizzle = std::bit_width(static_cast<unsigned>(map.swizzle_bytes) / 32);
  const CudaDriver::Result result = driver.encode_tensor_map(
      &encoded, map_element_type(map.tensor->type), map.box.size(), value.data, value.sizes.data(),
      value.stride_bytes.data(), box.data(), kSteps.data(), kNone, swizzle, kPromoteTo128Bytes,
      kNone);
  if (result != 0) driver.check(result, "describing " + map.tensor->name + " to TMA");
}

/// The code on one device. It is never unloaded, since a captured graph may outlive the kernel.
struct Module {
  DriverHandle context = nullptr;
  int processors = 0;
  void* stand_in = nullptr;
  std::vector<DriverHandle> kernels;
};

class CudaExecutable final : public Executable {
 public:
  CudaExecutable(Function lowered, std::string source, std::string architecture)
      : function_(std::move(lowered)),
        source_(std::move(source)),
        architecture_(std::move(architecture)),
        binary_(compile(architecture_)) {
    for (const Kernel& kernel : function_.kernels) launches_.emplace_back(function_, kernel);
  }

  void run(const Call& call) const override {
    const Module& module = module_on(call.device);
    const CudaContextScope scope(module.context);
    for (size_t i = 0; i < launches_.size(); ++i) {
      if (const auto grid = launches_[i].grid(call, module.processors)) {
        launch(i, *grid, module, call);
      }
    }
  }

  std::string source() const override { return source_; }

  std::vector<Note> notes() const override {
    std::vector<Note> notes = function_.notes;
    for (Note& note : notes_from_ptxas(function_, binary_.log)) notes.push_back(std::move(note));
    return notes;
  }

 private:
  CudaBinary compile(const std::string& architecture) const {
    const bool imports = std::ranges::any_of(function_.kernels, [](const Kernel& kernel) {
      return !kernel.imported_source.empty() || contains(kernel.body, [](const Stmt& stmt) {
        return stmt.kind() == StmtKind::Extern;
      });
    });
    std::string source = source_;
    if (has_maps(function_)) {
      source += fmt::format("\nextern \"C\" {{ __device__ __align__(128) char {}[{}] = {{}}; }}\n",
                            kStandInName, kStandInBytes);
    }
    try {
      return compile_cuda(source, architecture, imports);
    } catch (const CompileError& error) {
      if (!imports) internal_error(error.cause(), function_.location);
      throw CompileError(function_.location, error.cause(),
                         "Check the imported source, and the arguments of each T.call_extern.");
    }
  }

  /// Before CUDA 12.3, a graph cannot hold such a launch.
  static bool captures_early_starts(const CudaDriver& driver) {
    static const bool can = [&] {
      int version = 0;
      return driver.get_version(&version) == 0 && version >= 12030;
    }();
    return can;
  }

  void launch(size_t index, const GpuLaunch::Grid& grid, const Module& module,
              const Call& call) const {
    const CudaDriver& driver = CudaDriver::get();
    const Kernel& kernel = function_.kernels[index];
    const GpuLaunch& plan = launches_[index];
    // The driver copies the arguments during the launch, so the next one may reuse these.
    thread_local std::vector<const void*> arguments;
    thread_local std::vector<CudaDriver::EncodedMap> maps;
    arguments.clear();
    maps.resize(kernel.launch.tensor_maps.size());
    for (const Buffer& tensor : kernel.launch.tensors) {
      arguments.push_back(static_cast<const void*>(&call.tensors[plan.tensor_index(tensor)]));
    }
    for (size_t i = 0; i < maps.size(); ++i) {
      const TensorMap& map = kernel.launch.tensor_maps[i];
      TensorMapValue value = plan.tensor_map(i, call);
      if (value.data == nullptr) value = stand_in_for(map, kernel, module.stand_in);
      encode(driver, map, value, maps[i]);
      arguments.push_back(&maps[i]);
    }
    // A scalar of any width is the low bytes of its 64 bits.
    static_assert(std::endian::native == std::endian::little);
    const auto processors = static_cast<uint64_t>(module.processors);
    for (const Expr& scalar : kernel.launch.scalars) {
      const auto place = plan.scalar_index(scalar);
      arguments.push_back(place ? &call.scalars[*place].bits : &processors);
    }
    std::array<CudaDriver::LaunchAttribute, 2> attributes;
    uint32_t count = 0;
    if (kernel.launch.starts_early && captures_early_starts(driver))
      attributes[count++] = {CudaDriver::kProgrammaticSerialisation, {1}};
    if (const auto cluster = static_cast<uint32_t>(kernel.launch.cluster); cluster > 1)
      attributes[count++] = {CudaDriver::kClusterDimension, {cluster, 1, 1}};
    const CudaDriver::LaunchConfig config{
        .grid = grid,
        .block = {static_cast<uint32_t>(kernel.threads), 1, 1},
        .shared_bytes = static_cast<uint32_t>(kernel.launch.shared_bytes),
        .stream = call.stream,
        .attributes = attributes.data(),
        .attribute_count = count};
    const CudaDriver::Result result = driver.launch(&config, module.kernels[index],
                                                    const_cast<void**>(arguments.data()), nullptr);
    if (result != 0) driver.check(result, "launching " + kernel.name);
  }

  const Module& module_on(int device) const {
    if (device < 0 || device >= kMaxDevices) {
      throw ArgumentError(fmt::format("there is no CUDA device {}", device));
    }
    if (const Module* ready = ready_[device].load(std::memory_order_acquire)) return *ready;
    const std::scoped_lock lock(mutex_);
    if (!modules_[device]) modules_[device] = std::make_unique<Module>(load(device));
    ready_[device].store(modules_[device].get(), std::memory_order_release);
    return *modules_[device];
  }

  Module load(int device) const {
    const CudaDriver& driver = CudaDriver::get();
    Module module{.processors = driver.attribute(device, CudaDriver::kMultiprocessorCount)};
    driver.check(driver.retain_primary_context(&module.context, driver.device(device)),
                 "opening the CUDA context");
    const CudaContextScope scope(module.context);
    const DriverHandle code = load_code(driver, cuda_device_architecture(device));
    if (has_maps(function_)) {
      driver.check(driver.get_global(&module.stand_in, nullptr, code, kStandInName),
                   "loading " + function_.name);
    }
    for (const Kernel& kernel : function_.kernels) {
      DriverHandle& handle = module.kernels.emplace_back();
      driver.check(driver.get_function(&handle, code, kernel.name.c_str()),
                   "finding " + kernel.name);
      driver.check(driver.set_function_attribute(handle, CudaDriver::kMaxDynamicSharedBytes,
                                                 static_cast<int>(kernel.launch.shared_bytes)),
                   fmt::format("giving {} its {} bytes of shared memory", kernel.name,
                               kernel.launch.shared_bytes));
    }
    return module;
  }

  DriverHandle load_code(const CudaDriver& driver, const std::string& present) const {
    const int wanted = capability_of(architecture_);
    const int capability = capability_of(present);
    if (capability < wanted || (capability > wanted && architecture_.ends_with('a'))) {
      throw ArgumentError(fmt::format(
          "{} was compiled for {}, and the tensors are on an {} device. Compile it with "
          "target=\"cuda\" to match the device.",
          function_.name, architecture_, present));
    }
    DriverHandle code = nullptr;
    const auto load_image = [&](const std::string& image) {
      // The first call may come while a graph is being captured.
      int mode = CudaDriver::kCaptureModeRelaxed;
      driver.exchange_capture_mode(&mode);
      const CudaDriver::Result result = driver.load_module(&code, image.c_str());
      driver.exchange_capture_mode(&mode);
      return result;
    };
    CudaDriver::Result result =
        load_image(capability / 10 == wanted / 10 ? binary_.cubin : binary_.ptx);
    // A driver reads no PTX from a later NVRTC, but does take its machine code.
    if (result == CudaDriver::kUnsupportedPtxVersion) result = load_image(compile(present).cubin);
    driver.check(result, "loading " + function_.name);
    return code;
  }

  Function function_;
  std::string source_;
  std::string architecture_;
  CudaBinary binary_;
  std::vector<GpuLaunch> launches_;
  mutable std::mutex mutex_;
  mutable std::array<std::unique_ptr<Module>, kMaxDevices> modules_;
  mutable std::array<std::atomic<const Module*>, kMaxDevices> ready_{};
};

}  // namespace

std::unique_ptr<Executable> load_cuda(const Function& lowered, const std::string& source,
                                      const std::string& architecture) {
  return std::make_unique<CudaExecutable>(lowered, source, architecture);
}

}  // namespace smalti
