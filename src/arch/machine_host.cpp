// Describes the CPU that this process runs on, from what it and the operating system report.
#include <sched.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <thread>

#include "arch/calibration.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace smalti {
namespace {

#if defined(__x86_64__)

struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  explicit Leaf(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

bool has_bits(uint64_t word, std::initializer_list<int> bits) {
  return std::all_of(bits.begin(), bits.end(), [&](int bit) { return ((word >> bit) & 1) != 0; });
}

/// The register files that the operating system saves.
uint64_t saved_state() {
  if (!has_bits(Leaf(1).ecx, {27})) return 0;
  uint32_t low = 0;
  uint32_t high = 0;
  __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

/// Linux kills a process that touches the AMX tiles without having asked.
bool request_tiles() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

std::string brand() {
  std::array<char, 49> text{};
  for (size_t part = 0; part < 3; ++part) {
    const Leaf leaf(0x80000002U + part);
    std::memcpy(&text[16 * part], &leaf, 16);
  }
  const std::string name = text.data();
  return name.substr(0, name.find_last_not_of(' ') + 1);
}

void describe_processor(Machine& machine) {
  machine.architecture = "x86_64";
  if (!brand().empty()) machine.name = brand();
  const Leaf basic(1);
  const Leaf extended(7);
  const Leaf newer(7, 1);
  const uint64_t state = saved_state();
  const auto add = [&](const char* feature, bool present) {
    if (present) machine.features.emplace_back(feature);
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

void describe_processor(Machine& machine) {
  machine.architecture = "aarch64";
  machine.features.emplace_back("neon");
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) machine.features.emplace_back("neon_dot");
}

#else

void describe_processor(Machine& machine) { machine.architecture = "generic"; }

#endif

/// The size of the data cache at `level`, or `usual` where the system does not tell.
int64_t cache_bytes(int level, int64_t usual) {
  for (int index = 0;; ++index) {
    const std::string folder = "/sys/devices/system/cpu/cpu0/cache/index" + std::to_string(index);
    int found = 0;
    std::string type;
    int64_t kibibytes = 0;
    if (!(std::ifstream(folder + "/level") >> found)) return usual;
    std::ifstream(folder + "/type") >> type;
    std::ifstream(folder + "/size") >> kibibytes;
    if (found == level && type != "Instruction" && kibibytes > 0) return kibibytes << 10;
  }
}

/// The processors that the process may use: its affinity mask, less any container quota.
int usable_cores() {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : static_cast<int>(std::thread::hardware_concurrency());
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    cores = std::min(cores, ceil_div(quota, period));
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

Machine describe_host() {
  Machine machine{.name = "this CPU", .kind = MachineKind::Cpu, .cores = usable_cores()};
  int64_t kilohertz = 0;  // The model assumes a clock where the system tells none.
  std::ifstream("/sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq") >> kilohertz;
  machine.hertz = 1e3 * static_cast<double>(kilohertz);
  machine.features = {"portable"};
  describe_processor(machine);
  std::sort(machine.features.begin(), machine.features.end());
  machine.memories = {{"l1", cache_bytes(1, 32 << 10), 0, true},
                      {"l2", cache_bytes(2, 512 << 10), 0, true},
                      {"l3", cache_bytes(3, 8 << 20)},
                      {"dram", sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)}};
  machine.units = measure_units(machine);
  return machine;
}

}  // namespace

const Machine& host_machine() {
  static const Machine machine = describe_host();
  return machine;
}

}  // namespace smalti
