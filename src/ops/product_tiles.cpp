#include "ops/product_tiles.h"

#include <algorithm>

#include "ops/programs.h"

namespace smalti::ops {
namespace {

using carver::Config;

/// Its sums fit its threads' registers.
bool has_room(const Config& c, int weights, bool shortens) {
  const int64_t columns = weights * c.n + (shortens ? piece_width(c.n, true) : 0);
  return c.m * columns <= int64_t{c.threads > 256 ? 96 : 192} * c.threads;
}

Config with_stages(Config c, DataType type, int weights, int64_t room) {
  constexpr int64_t kStagingBytes = 18 << 10;
  const int64_t stage = (c.m + weights * c.n) * c.k * type.bytes();
  c.stages = static_cast<int>(std::min<int64_t>((room - kStagingBytes) / stage, 8));
  return c;
}

/// Sides in steps of 16, so that some size nearly fills the last wave. Here k counts lines: small
/// tiles take longer steps. Rows that are no multiple of 64 go in as wgmma's columns.
std::vector<Config> warpgroup_products() {
  return {{128, 256, 1, 256}, {256, 128, 1, 256}, {256, 160, 1, 256}, {192, 224, 1, 256},
          {192, 192, 1, 384}, {192, 160, 1, 384}, {128, 224, 1, 256}, {128, 208, 1, 256},
          {128, 192, 1, 256}, {128, 128, 1, 256}, {128, 64, 1, 256},  {64, 256, 1, 128},
          {64, 192, 1, 128},  {64, 128, 1, 128},  {64, 96, 1, 128},   {64, 64, 1, 128},
          {64, 32, 2, 128},   {64, 16, 2, 128},   {64, 8, 2, 128},    {160, 256, 1, 256},
          {112, 256, 1, 256}, {208, 128, 1, 256}, {160, 128, 1, 256}, {112, 128, 1, 256},
          {48, 64, 2, 128},   {32, 128, 2, 128},  {32, 64, 2, 128},   {16, 64, 2, 128},
          {8, 64, 2, 128}};
}

/// A rough time, in cycles of Hopper: enough to tell which tiles the model need not look at.
double rough_time(const Config& c, const Machine& machine, const GpuMatmulKind& kind, int64_t m,
                  int64_t n, int64_t k) {
  constexpr double kSumsInCycle = 32;  // Each of a line's worth of terms.
  constexpr double kCyclesForLine = 1.3;
  constexpr double kCyclesForLinePastEnd = 11;
  constexpr double kSplitCycles = 4000;
  constexpr double kMergedInCycle = 400;
  const int64_t weights = kind.weights();
  const int64_t past_end = std::max<int64_t>(c.m - m, 0) + weights * std::max<int64_t>(c.n - n, 0);
  const double step =
      std::max(real(c.m * c.n * weights) / kSumsInCycle,
               kCyclesForLine * real(c.m + weights * c.n) + kCyclesForLinePastEnd * real(past_end));
  const int64_t lines =
      ceil_div(ceil_div(k, c.k), c.split) * c.k * kind.type.bytes() / kGpuLineBytes;
  const int64_t waves = ceil_div(ceil_div(m, c.m) * ceil_div(n, c.n) * c.split, machine.cores);
  return real(waves) * (real(lines) * step + real(c.m * c.n) / 16) +
         (c.split > 1 ? kSplitCycles + real(c.split) * real(m) * real(n) / kMergedInCycle : 0);
}

/// Among how many blocks to share each sum, where the result's tiles leave most cores idle.
int parts_for(const Config& c, const Machine& machine, int64_t m, int64_t n, int64_t k) {
  constexpr int64_t kShortestPart = 512;
  constexpr int64_t kMostParts = 33;
  const int64_t blocks = ceil_div(m, c.m) * ceil_div(n, c.n);
  return static_cast<int>(std::min({machine.cores / blocks, k / kShortestPart, kMostParts}));
}

}  // namespace

std::vector<Config> common_products(const Machine& machine, DataType type, int64_t depth,
                                    int weights, bool shortens) {
  std::vector<Config> blocks{{128, 256, 0, 256}, {256, 128, 0, 256}, {128, 192, 0, 256},
                             {256, 160, 0, 256}, {128, 128, 0, 256}, {256, 64, 0, 256},
                             {128, 64, 0, 128},  {128, 128, 0, 128}, {64, 128, 0, 128},
                             {64, 64, 0, 128},   {64, 32, 0, 128}};
  if (type.bits > 16) blocks = {{64, 256 / type.bytes(), 0, 128}, {32, 32, 0, 128}};
  std::vector<Config> list;
  for (Config config : blocks) {
    if (!has_room(config, weights, shortens)) continue;
    config.k = type.bits > 16 ? 16 : depth;
    for (const int64_t room :
         {machine.shared_bytes_per_block, machine.shared_bytes_per_block / 2}) {
      config = with_stages(config, type, weights, room);
      if (config.stages >= 2 && (list.empty() || list.back() != config)) list.push_back(config);
    }
  }
  return list;
}

std::vector<Config> common_products(const Machine& machine, const GpuMatmulKind& kind) {
  return common_products(machine, kind.type, kGpuLineBytes / kind.type.bytes(), kind.weights(),
                         kind.shortens_sums);
}

int paired_axis(const Config& c, const GpuMatmulKind& kind, int64_t m, int64_t n) {
  const bool rows_pair = ceil_div(m, c.m) % 2 == 0;
  const bool columns_pair = ceil_div(n, c.n) % 2 == 0;
  if (c.split > 1 || (!rows_pair && !columns_pair)) return -1;
  return rows_pair && (!columns_pair || kind.weights() * c.n >= c.m) ? 1 : 0;
}

std::vector<Config> shortlist(const Machine& machine, const GpuMatmulKind& kind, int64_t m,
                              int64_t n, int64_t k, bool straddles) {
  constexpr size_t kRanked = 12;
  const int weights = kind.weights();
  const int64_t line = kGpuLineBytes / kind.type.bytes();
  std::vector<Config> list = common_products(machine, kind);
  const bool has_wgmma = machine.has("sm_90a") && kind.type.bits <= 16;
  if (has_wgmma) {
    list.clear();
    for (Config c : warpgroup_products()) {
      c.k *= line;
      c = with_stages(c, kind.type, weights, machine.shared_bytes_per_block);
      // Where m or n is the contiguous axis, narrow boxes starve all but the largest tiles.
      const auto is_fed = [&](int64_t side) {
        return side == 32 || side % (c.threads > 128 && !straddles ? 32 : 64) == 0;
      };
      const bool is_wide = (!kind.transpose_a || is_fed(c.m)) && (kind.transpose_b || is_fed(c.n));
      // A turned tile's rows are stored in short pieces, which takes TMA, and time to spare in L2.
      if (c.m > 64 && c.m % 64 != 0 && (kind.column_multiple == 1 || straddles)) continue;
      if (is_wide && c.stages >= 3 && has_room(c, weights, kind.shortens_sums)) list.push_back(c);
    }
  }
  for (Config c : std::vector(list)) {
    c.split = parts_for(c, machine, m, n, k);
    if (c.split > 1) list.push_back(c);
  }
  if (has_wgmma) {
    const auto time = [&](const Config& c) {
      // Without pairs, L2 bounds a product whose rows straddle its lines.
      const bool is_starved = straddles && c.m < m && c.n < n && paired_axis(c, kind, m, n) < 0;
      return rough_time(c, machine, kind, m, n, k) * (is_starved ? 1.3 : 1);
    };
    std::ranges::stable_sort(list, {}, time);
    list.resize(std::min(list.size(), kRanked));
    const double limit = 1.25 * time(list.at(0));
    if (straddles) std::erase_if(list, [&](const Config& c) { return time(c) > limit; });
  }
  return list;
}

}  // namespace smalti::ops
