#include "runtime/cuda_module.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "ir/error.h"

namespace smalti {
namespace {

/// 90 for "sm_90a".
int capability_of(const std::string& architecture) { return std::stoi(architecture.substr(3)); }

/// Before CUDA 12.3, a graph cannot hold a programmatic dependent launch.
bool captures_dependent_launches() { return cuda_driver_version() >= 12030; }

/// The code of kernels that are gone. Unloading waits for the device, so it is done in batches.
class Retired {
 public:
  /// Never destroyed, since kernels may end after it would.
  static Retired& get() {
    static auto* const instance = new Retired;
    return *instance;
  }

  void add(const CudaModule::Loaded& loaded) {
    const std::scoped_lock lock(mutex_);
    modules_.emplace_back(loaded.context, loaded.module);
  }

  void unload_if_many() {
    constexpr size_t kBatch = 64;
    const std::scoped_lock lock(mutex_);
    if (modules_.size() < kBatch) return;
    const CudaDriver& driver = CudaDriver::get();
    for (const auto& [context, module] : std::exchange(modules_, {})) {
      const CudaContextScope scope(context);
      driver.check(driver.unload_module(module), "unloading a kernel");
    }
  }

 private:
  std::mutex mutex_;
  std::vector<std::pair<CudaDriver::Handle, CudaDriver::Handle>> modules_;
};

}  // namespace

CudaModule::~CudaModule() {
  for (const std::unique_ptr<Loaded>& loaded : loaded_) {
    if (loaded && !is_in_graph_) Retired::get().add(*loaded);
  }
}

const CudaModule::Loaded& CudaModule::on(int device) const {
  if (device < 0 || device >= kMaxDevices) {
    throw ArgumentError("there is no CUDA device " + std::to_string(device));
  }
  if (const Loaded* ready = ready_[device].load(std::memory_order_acquire)) return *ready;
  const std::scoped_lock lock(mutex_);
  if (!loaded_[device]) loaded_[device] = std::make_unique<Loaded>(load(device));
  ready_[device].store(loaded_[device].get(), std::memory_order_release);
  return *loaded_[device];
}

void CudaModule::encode(const Loaded& loaded, const MapFormat& format, TensorMapValue value,
                        CudaDriver::EncodedMap& encoded) {
  if (value.data == nullptr) {
    value.data = static_cast<char*>(loaded.stand_in) + (format.is_stored ? kStandInBytes / 2 : 0);
    value.sizes.fill(1);
    value.sizes[0] = 16 / format.element_bytes;
    value.stride_bytes.fill(16);
  }
  constexpr int kNone = 0;
  constexpr int kPromoteTo128Bytes = 2;
  constexpr std::array<uint32_t, TensorMapValue::kMaxRank> kSteps{1, 1, 1, 1, 1};
  const auto swizzle = static_cast<int>(std::bit_width(format.swizzle_bytes / 32U));
  const CudaDriver& driver = CudaDriver::get();
  const CudaDriver::Result result =
      driver.encode_tensor_map(&encoded, format.element_type, format.box.size(), value.data,
                               value.sizes.data(), value.stride_bytes.data(), format.box.data(),
                               kSteps.data(), kNone, swizzle, kPromoteTo128Bytes, kNone);
  if (result != 0) driver.check(result, "describing " + format.tensor + " to TMA");
}

void CudaModule::launch(const Loaded& loaded, size_t index, const std::array<uint32_t, 3>& grid,
                        const void** arguments, void* stream) const {
  const CudaKernel& kernel = code_.kernels[index];
  std::array<CudaDriver::LaunchAttribute, 3> attributes;
  uint32_t count = 0;
  constexpr int kCooperative = 2;
  if (kernel.is_cooperative) attributes[count++] = {kCooperative, {1}};
  if (kernel.starts_early && captures_dependent_launches())
    attributes[count++] = {CudaDriver::kProgrammaticSerialisation, {1}};
  if (kernel.cluster > 1)
    attributes[count++] = {CudaDriver::kClusterDimension, {kernel.cluster, 1, 1}};
  const CudaDriver::LaunchConfig config{.grid = grid,
                                        .block = {kernel.threads, 1, 1},
                                        .shared_bytes = kernel.shared_bytes,
                                        .stream = stream,
                                        .attributes = attributes.data(),
                                        .attribute_count = count};
  const CudaDriver& driver = CudaDriver::get();
  // The default stream cannot be captured.
  int capture = 0;
  if (stream != nullptr && !is_in_graph_) driver.is_capturing(stream, &capture);
  if (capture != 0) is_in_graph_ = true;
  if (!has_launched_ && !has_launched_.exchange(true) && !is_in_graph_)
    Retired::get().unload_if_many();
  const CudaDriver::Result result =
      driver.launch(&config, loaded.kernels[index], const_cast<void**>(arguments), nullptr);
  if (result != 0) driver.check(result, "launching " + kernel.name);
}

CudaModule::Loaded CudaModule::load(int device) const {
  const CudaDriver& driver = CudaDriver::get();
  Loaded loaded{.context = driver.primary_context(device),
                .processors = driver.attribute(device, CudaDriver::kMultiprocessorCount)};
  const CudaContextScope scope(loaded.context);
  loaded.module = load_code(cuda_device_architecture(device));
  for (const CudaKernel& kernel : code_.kernels) {
    if (!kernel.maps.empty()) {
      driver.check(driver.get_global(&loaded.stand_in, nullptr, loaded.module, kStandInName),
                   "loading " + code_.name);
    }
    CudaDriver::Handle& handle = loaded.kernels.emplace_back();
    driver.check(driver.get_function(&handle, loaded.module, kernel.name.c_str()),
                 "finding " + kernel.name);
    driver.check(driver.set_function_attribute(handle, CudaDriver::kMaxDynamicSharedBytes,
                                               static_cast<int>(kernel.shared_bytes)),
                 "giving " + kernel.name + " its " + std::to_string(kernel.shared_bytes) +
                     " bytes of shared memory");
    constexpr uint32_t kLargestPortableCluster = 8;
    constexpr int kAllowLargerClusters = 14;
    if (kernel.cluster > kLargestPortableCluster) {
      driver.check(driver.set_function_attribute(handle, kAllowLargerClusters, 1),
                   "giving " + kernel.name + " clusters of more than 8 blocks");
    }
  }
  return loaded;
}

CudaDriver::Handle CudaModule::load_code(const std::string& present) const {
  const int wanted = capability_of(code_.architecture);
  const int capability = capability_of(present);
  if (capability < wanted || (capability > wanted && code_.ptx.empty())) {
    throw ArgumentError(code_.name + " was compiled for " + code_.architecture +
                        ", and the tensors are on an " + present +
                        " device. Compile it with target=\"cuda\" to match the device.");
  }
  const CudaDriver& driver = CudaDriver::get();
  CudaDriver::Handle module = nullptr;
  const auto load_image = [&](const std::string& image) {
    // The first call may come while a graph is being captured.
    int mode = CudaDriver::kCaptureModeRelaxed;
    driver.exchange_capture_mode(&mode);
    const CudaDriver::Result result = driver.load_module(&module, image.c_str());
    driver.exchange_capture_mode(&mode);
    return result;
  };
  CudaDriver::Result result = load_image(capability / 10 == wanted / 10 ? code_.cubin : code_.ptx);
  // A driver reads no PTX from a later NVRTC, but does take its machine code.
  if (result == CudaDriver::kUnsupportedPtxVersion && recompile_)
    result = load_image(recompile_(present));
  driver.check(result, "loading " + code_.name);
  return module;
}

}  // namespace smalti
