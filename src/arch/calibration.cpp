#include "arch/calibration.h"

#include <algorithm>
#include <array>
#include <chrono>

namespace smalti {

#if defined(__x86_64__)

namespace {

/// A loop around `body`, as a function. It leaves the vector registers clean.
#define SMALTI_LOOP(trips, body)                                                                  \
  +[] {                                                                                           \
    __asm__ volatile("vzeroall; mov $" #trips ", %%ecx; 1: " body "; dec %%ecx; jnz 1b; vzeroall" \
                     :                                                                            \
                     :                                                                            \
                     : "ecx", "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6",       \
                       "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14",       \
                       "xmm15");                                                                  \
  }
#define SMALTI_TWELVE(body) ".irp i,0,1,2,3,4,5,6,7,8,9,10,11; " body "; .endr"
#define SMALTI_FMA(file, sum) "vfmadd231ps %%" file "14, %%" file "15, %%" file sum
#define SMALTI_ADD(file) "vaddps %%" file "14, %%" file "15, %%" file "12"
/// Twelve multiply-adds on three sums, which wait for each other; on twelve; and with six adds.
#define SMALTI_VECTOR_LOOPS(file)                                                           \
  std::array {                                                                              \
    SMALTI_LOOP(400, ".irp i,0,1,2,0,1,2,0,1,2,0,1,2; " SMALTI_FMA(file, "\\i") "; .endr"), \
        SMALTI_LOOP(400, SMALTI_TWELVE(SMALTI_FMA(file, "\\i"))),                           \
        SMALTI_LOOP(400, SMALTI_TWELVE(SMALTI_FMA(                                          \
                             file, "\\i") "; .if \\i & 1; " SMALTI_ADD(file) "; .endif"))   \
  }
#define SMALTI_TILE_PRODUCT "tdpbssd %%tmm2, %%tmm1, %%tmm0"

/// Each loop's best time. They take turns, and the best of many sees past whoever shares the core.
template <size_t Count>
std::array<double, Count> best_times(const std::array<void (*)(), Count>& loops, int rounds) {
  std::array<double, Count> best{};
  best.fill(1);
  for (int round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < Count; ++i) {
      const auto start = std::chrono::steady_clock::now();
      loops[i]();
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      best[i] = std::min(best[i], time.count());
    }
  }
  return best;
}

bool tiles_overlap_vectors() {
  struct Shapes {
    std::array<uint8_t, 16> palette{1};
    std::array<uint16_t, 16> row_bytes{64, 64, 64};
    std::array<uint8_t, 16> rows{16, 16, 16};
  };
  const Shapes shapes;
  __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
  // The multiply-adds alone would take 6 cycles of the product's 16.
  const auto [alone, together] = best_times(
      std::array{
          SMALTI_LOOP(200, SMALTI_TILE_PRODUCT),
          SMALTI_LOOP(200, SMALTI_TILE_PRODUCT "; " SMALTI_TWELVE(SMALTI_FMA("zmm", "\\i")))},
      30);
  __asm__ volatile("tilerelease");
  return together < 1.25 * alone;
}

}  // namespace

std::vector<Unit> measure_units(const Machine& host) {
  if (!host.has("avx2")) return {{"fma", 2}};
  const auto [waiting, independent, with_adds] =
      best_times(host.has("avx512") ? SMALTI_VECTOR_LOOPS("zmm") : SMALTI_VECTOR_LOOPS("ymm"), 150);
  // With a latency of 4, three sums take 16 cycles. One pipe takes 12, and two take 6.
  const int pipes = waiting > 1.7 * independent ? 2 : 1;
  std::vector<Unit> units{{"fma", pipes}};
  // The adds cost nothing on pipes of their own, and otherwise half as much again.
  if (with_adds < 1.3 * independent) units.push_back({"add", pipes});
  if (host.has("amx_int8")) units.push_back({"amx", 1, tiles_overlap_vectors() ? "" : "fma"});
  return units;
}

#else

std::vector<Unit> measure_units(const Machine& /*host*/) { return {{"fma", 2}}; }

#endif

}  // namespace smalti
