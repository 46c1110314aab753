// Compiled kernels on the CUDA driver: loading them on a device, and launching them.
//
// Exported libraries hold this file too, so it uses nothing of Smalti but the driver and the
// errors.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/cuda_driver.h"
#include "runtime/tensor_map_value.h"

namespace smalti {

/// TMA cannot describe an empty tensor, so its map points at a variable that the code defines:
/// loads at the first half, which stays zero, and stores at the second.
inline constexpr const char* kStandInName = "smalti_stand_in";
inline constexpr int kStandInBytes = 256;

/// The parts of a tensor map that are the same in every call.
struct MapFormat {
  std::string tensor;
  int element_type = 0;  ///< A CUtensorMapDataType.
  int element_bytes = 0;
  std::vector<uint32_t> box;
  int swizzle_bytes = 0;
  bool is_stored = false;
};

struct CudaKernel {
  std::string name;
  uint32_t threads = 0;
  uint32_t shared_bytes = 0;
  uint32_t cluster = 1;
  bool starts_early = false;  ///< By programmatic dependent launch.
  std::vector<MapFormat> maps;
  bool is_cooperative = false;
};

struct CudaCode {
  std::string name;
  std::string architecture;
  std::string cubin;
  std::string ptx;  ///< For later devices; empty where it cannot run on them.
  std::vector<CudaKernel> kernels;
};

class CudaModule {
 public:
  /// The code on one device.
  struct Loaded {
    CudaDriver::Handle context = nullptr;
    CudaDriver::Handle module = nullptr;
    int processors = 0;
    void* stand_in = nullptr;
    std::vector<CudaDriver::Handle> kernels;
  };
  /// Gives the machine code for another architecture.
  using Recompile = std::function<std::string(const std::string&)>;

  explicit CudaModule(CudaCode code, Recompile recompile = {})
      : code_(std::move(code)), recompile_(std::move(recompile)) {}
  CudaModule(const CudaModule&) = delete;
  CudaModule& operator=(const CudaModule&) = delete;
  /// Leaves the code for a later module's first launch to unload, when no graph is being captured.
  /// Code that a graph has captured is never unloaded, since the graph may outlive the kernel.
  ~CudaModule();

  const CudaCode& code() const { return code_; }
  /// Loads the code at the first call for a device.
  const Loaded& on(int device) const;

  // These need the device's context to be current.

  static void encode(const Loaded& loaded, const MapFormat& format, TensorMapValue value,
                     CudaDriver::EncodedMap& encoded);
  void launch(const Loaded& loaded, size_t index, const std::array<uint32_t, 3>& grid,
              const void** arguments, void* stream) const;

 private:
  static constexpr int kMaxDevices = 64;

  Loaded load(int device) const;
  CudaDriver::Handle load_code(const std::string& present) const;

  CudaCode code_;
  Recompile recompile_;
  mutable std::atomic<bool> has_launched_{false};
  mutable std::atomic<bool> is_in_graph_{false};
  mutable std::mutex mutex_;
  mutable std::array<std::unique_ptr<Loaded>, kMaxDevices> loaded_;
  mutable std::array<std::atomic<const Loaded*>, kMaxDevices> ready_{};
};

}  // namespace smalti
