// Runs lowered kernels on an NVIDIA GPU.
#pragma once

#include <memory>
#include <string>

#include "runtime/cuda_module.h"
#include "runtime/executable.h"
#include "runtime/nvrtc.h"

namespace smalti {

/// A kernel that calls this function is launched cooperatively.
inline constexpr const char* kMeetGrid = "smalti_meet_grid";

/// Compiles `source`, which defines each kernel of `lowered` under its name, for an architecture
/// such as "sm_90a". That needs no GPU.
CudaBinary compile_kernels(const Function& lowered, std::string source,
                           const std::string& architecture);
CudaCode cuda_code(const Function& lowered, const CudaBinary& binary,
                   const std::string& architecture);

/// Compiles the source, whose code is loaded on a device at its first call there.
/// Calls launch on the caller's stream without waiting, and can be captured in a CUDA graph.
std::unique_ptr<Executable> load_cuda(const Function& lowered, const std::string& source,
                                      const std::string& architecture);

}  // namespace smalti
