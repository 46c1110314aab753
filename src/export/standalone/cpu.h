// Runs an exported function on the CPU.
#pragma once

#include <sched.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <array>
#include <cstdlib>
#include <memory>

#include "export/standalone/program.h"
#include "runtime/thread_pool.h"

int smalti::default_thread_count() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

namespace smalti::standalone {

struct CpuKernel {
  void (*grid)(const uint64_t*, int64_t*);
  Run* run;
};

struct CpuCode {
  std::vector<std::string> features;  ///< Of the machine that it was compiled for.
  std::vector<CpuKernel> kernels;
  int64_t scratch_bytes;
  std::vector<const char*> assertions;
};

#if defined(__x86_64__)

inline bool has_feature(const std::string& feature) {
  constexpr int kEax = 0, kEbx = 1, kEcx = 2, kEdx = 3;
  const auto shows = [](unsigned leaf, unsigned subleaf, int word, unsigned bits) {
    std::array<unsigned, 4> words{};
    __get_cpuid_count(leaf, subleaf, &words[kEax], &words[kEbx], &words[kEcx], &words[kEdx]);
    return (words[word] & bits) == bits;
  };
  const auto has_tiles = [&](int bit) {
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    return shows(7, 0, kEdx, 1U << bit) &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  };
  if (feature == "avx2")
    return __builtin_cpu_supports("avx2") && shows(1, 0, kEcx, bit_FMA | bit_F16C);
  if (feature == "avx512") {
    return __builtin_cpu_supports("avx512f") &&
           shows(7, 0, kEbx, bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
  }
  if (feature == "avx_vnni") return shows(7, 1, kEax, 1U << 4);
  if (feature == "avx512_vnni") return shows(7, 0, kEcx, 1U << 11);
  if (feature == "avx512_bf16" || feature == "fast_bf16_dot") return shows(7, 1, kEax, 1U << 5);
  if (feature == "amx_bf16") return has_tiles(22);
  if (feature == "amx_int8") return has_tiles(25);
  return feature == "portable";
}

#elif defined(__aarch64__)

inline bool has_feature(const std::string& feature) {
  if (feature == "neon_dot") return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  return feature == "portable" || feature == "neon";
}

#else

inline bool has_feature(const std::string& feature) { return feature == "portable"; }

#endif

inline void run(const Program& program, const CpuCode& code, Call call) {
  static const std::string missing = [&] {
    for (const std::string& feature : code.features) {
      if (!has_feature(feature)) return feature;
    }
    return std::string();
  }();
  if (!missing.empty())
    throw Error("the kernel was compiled for a CPU with " + missing + ", which this one lacks");

  const Values values(program, call);
  std::vector<std::shared_ptr<void>> workspaces;
  for (size_t slot = 0; slot < program.tensors.size(); ++slot) {
    if (program.tensors[slot].is_given || !program.tensors[slot].is_dense) continue;
    call.tensors[slot] = std::aligned_alloc(64, (values.bytes(slot) / 64 + 1) * 64);
    if (call.tensors[slot] == nullptr) throw Error("there is no memory for a workspace");
    workspaces.emplace_back(call.tensors[slot], &std::free);
  }
  for (const CpuKernel& kernel : code.kernels) {
    std::array<int64_t, 3> grid{};
    kernel.grid(call.scalars.data(), grid.data());
    int64_t blocks = 1;
    for (const int64_t extent : grid) {
      if (__builtin_mul_overflow(blocks, extent, &blocks)) throw Error("the grid is too large");
    }
    parallel_for(blocks, [&](int64_t block, int64_t end) {
      const int failed = kernel.run(call.tensors.data(), call.scalars.data(),
                                    scratch_memory(code.scratch_bytes), &block, end);
      if (failed != 0) throw Error(code.assertions[failed - 1]);
    });
  }
}

}  // namespace smalti::standalone
