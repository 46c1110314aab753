#include "ops/product_tiles.h"

#include <algorithm>

#include "ops/programs.h"

namespace smalti::ops {

using carver::Config;

bool has_room(const Config& c, int weights, bool shortens) {
  const int64_t columns = weights * c.n + (shortens ? piece_width(c.n, true) : 0);
  return c.m * columns <= int64_t{c.threads > 256 ? 96 : 192} * c.threads;
}

int stages_in(int64_t room, const Config& c, DataType type, int weights) {
  constexpr int64_t kStagingBytes = 18 << 10;
  const int64_t stage = (c.m + weights * c.n) * c.k * type.bytes();
  return static_cast<int>(std::min<int64_t>((room - kStagingBytes) / stage, 8));
}

int parts_for(int64_t blocks, int64_t cores, int64_t k) {
  constexpr int64_t kShortestPart = 512;
  constexpr int64_t kMostParts = 33;
  return static_cast<int>(
      std::clamp<int64_t>(std::min(cores / blocks, k / kShortestPart), 1, kMostParts));
}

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
      config.stages = stages_in(room, config, type, weights);
      if (config.stages >= 2 && (list.empty() || list.back() != config)) list.push_back(config);
    }
  }
  return list;
}

std::vector<Config> common_products(const Machine& machine, const GpuMatmulKind& kind) {
  return common_products(machine, kind.type, kGpuLineBytes / kind.type.bytes(), kind.weights(),
                         kind.shortens_sums);
}

std::vector<Config> shortlist(const Machine& machine, const GpuMatmulKind& kind,
                              const GpuProblem& problem) {
  std::vector<Config> list = common_products(machine, kind);
  for (Config c : std::vector(list)) {
    c.split =
        parts_for(ceil_div(problem.m, c.m) * ceil_div(problem.n, c.n), machine.cores, problem.k);
    if (c.split > 1) list.push_back(c);
  }
  return list;
}

}  // namespace smalti::ops
