// What the processor says of itself.
//
// Exported libraries hold this file too, so it uses nothing of Smalti.
#pragma once

#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace smalti {

struct Processor {
  std::string name = "this CPU";
  std::string architecture;
  std::vector<std::string> features{"portable"};
};

namespace probing {

#if defined(__x86_64__)

struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  explicit Leaf(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

inline bool has_bits(uint64_t word, std::initializer_list<int> bits) {
  return std::all_of(bits.begin(), bits.end(), [&](int bit) { return ((word >> bit) & 1) != 0; });
}

/// The register files that the operating system saves.
inline uint64_t saved_state() {
  if (!has_bits(Leaf(1).ecx, {27})) return 0;
  uint32_t low = 0;
  uint32_t high = 0;
  __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

/// Linux kills a process that touches the AMX tiles without having asked.
inline bool request_tiles() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

inline std::string brand() {
  std::array<char, 49> text{};
  for (size_t part = 0; part < 3; ++part) {
    const Leaf leaf(0x80000002U + part);
    std::memcpy(&text[16 * part], &leaf, 16);
  }
  const std::string name = text.data();
  return name.substr(0, name.find_last_not_of(' ') + 1);
}

inline void describe(Processor& processor) {
  processor.architecture = "x86_64";
  if (!brand().empty()) processor.name = brand();
  const Leaf basic(1);
  const Leaf extended(7);
  const Leaf newer(7, 1);
  const uint64_t state = saved_state();
  const auto add = [&](const char* feature, bool present) {
    if (present) processor.features.emplace_back(feature);
    return present;
  };
  // "avx2" stands for AVX2 with FMA and F16C, and "avx512" for its F, DQ, BW and VL parts.
  if (!add("avx2", has_bits(state, {1, 2}) && has_bits(basic.ecx, {12, 28, 29}) &&
                       has_bits(extended.ebx, {5}))) {
    return;
  }
  add("avx_vnni", has_bits(newer.eax, {4}));
  if (!add("avx512", has_bits(state, {5, 6, 7}) && has_bits(extended.ebx, {16, 17, 30, 31}))) {
    return;
  }
  add("avx512_vnni", has_bits(extended.ecx, {11}));
  const bool bfloat16 = add("avx512_bf16", has_bits(newer.eax, {5}));
  add("fast_bf16_dot", bfloat16 && Leaf(0).ebx == signature_AMD_ebx);
  const bool tiles = has_bits(state, {17, 18}) && has_bits(extended.edx, {24}) && request_tiles();
  add("amx_bf16", tiles && has_bits(extended.edx, {22}));
  add("amx_int8", tiles && has_bits(extended.edx, {25}));
}

#elif defined(__aarch64__)

inline void describe(Processor& processor) {
  processor.architecture = "aarch64";
  processor.features.emplace_back("neon");
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) processor.features.emplace_back("neon_dot");
}

#else

inline void describe(Processor& processor) { processor.architecture = "generic"; }

#endif

}  // namespace probing

inline Processor this_processor() {
  Processor processor;
  probing::describe(processor);
  return processor;
}

/// Whether code for `feature` runs where there are `features`, be it more slowly.
inline bool can_run(const std::vector<std::string>& features, const std::string& feature) {
  const std::string needed = feature == "fast_bf16_dot" ? "avx512_bf16" : feature;
  return std::find(features.begin(), features.end(), needed) != features.end();
}

}  // namespace smalti
