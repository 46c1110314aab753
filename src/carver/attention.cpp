#include "carver/attention.h"

#include <algorithm>

namespace smalti::carver {
namespace {

/// How much of a head a GPU's tile takes.
int64_t gpu_side(int64_t size, v1::DataType type) {
  return std::min<int64_t>(size > 256 ? 128 : round_up(size, 64), type.bits() > 16 ? 128 : 256);
}

}  // namespace

int64_t AttentionSchedule::width(bool on_gpu) const {
  return on_gpu ? gpu_side(kind_.value_size, kind_.type)
                : std::min<int64_t>(round_up(kind_.value_size, 16), 512);
}

std::vector<Config> AttentionSchedule::candidates(const cost::Model& model) const {
  return model.machine().kind == MachineKind::Gpu ? for_gpu(model) : for_cpu(model.machine());
}

std::vector<Config> AttentionSchedule::for_gpu(const cost::Model& model) const {
  const Machine& machine = model.machine();
  const bool on_units = model.has_matrix_unit(inner_type(kind_.type), kFloat32);
  const std::vector<std::pair<int64_t, int>> blocks =
      on_units ? std::vector<std::pair<int64_t, int>>{{32, 64},   {64, 128},  {128, 128},
                                                      {128, 256}, {192, 384}, {256, 256}}
               : std::vector<std::pair<int64_t, int>>{{16, 128}, {32, 128}, {64, 128}, {64, 256}};
  const Shape lengths =
      on_units ? Shape{32, 48, 64, 80, 96, 112, 128, 160, 192, 256} : Shape{16, 32, 64};
  const int64_t bytes = kind_.type.bytes();
  int64_t depth = gpu_side(kind_.key_size, kind_.type);
  if (32 * (2 * depth + width(true)) * bytes + 1024 > machine.shared_bytes_per_block) depth = 64;
  std::vector<Config> found;
  for (const auto& [queries, threads] : blocks) {
    if (queries > 64 && queries >= 2 * sizes_.queries) continue;
    for (const int64_t keys : sides_for(sizes_.keys, lengths)) {
      // The scores, their weights and the result share a thread's registers.
      const int64_t registers =
          queries * (keys * 3 / 2 + width(true)) * std::max<int64_t>(bytes / 4, 1) / threads;
      if (registers > (threads > 256 ? 160 : 240) || threads % machine.warp_size != 0) continue;
      for (int stages = 1; stages <= (depth < kind_.key_size ? 1 : threads < 128 ? 2 : 3); ++stages)
        found.push_back({queries, keys, depth, threads, stages});
    }
  }
  return found;
}

std::vector<Config> AttentionSchedule::for_cpu(const Machine& machine) const {
  const bool on_tiles = kind_.type == v1::bfloat16 && machine.has("amx_bf16");
  const int64_t depth = std::min<int64_t>(round_up(kind_.key_size, on_tiles ? 32 : 2), 512);
  Shape heights{16, 32, 48, 64, 96, 128, 256, 512};
  if (!on_tiles && sizes_.queries <= 8) heights.insert(heights.begin(), 4);
  std::vector<Config> found;
  for (const int64_t queries : sides_for(sizes_.queries, heights)) {
    for (const int64_t keys : sides_for(sizes_.keys, {32, 64, 96, 128, 192, 256, 512})) {
      for (const int stages : {2, 0}) found.push_back({queries, keys, depth, 1, stages});
    }
  }
  return found;
}

cost::Sizes AttentionSchedule::sizes() const {
  return {{"batch", sizes_.batch},     {"heads", sizes_.heads}, {"key_heads", sizes_.heads},
          {"queries", sizes_.queries}, {"keys", sizes_.keys},   {"parts", 1}};
}

Tiling AttentionSchedule::tiling(const Config& config, const cost::Model& model) const {
  const Machine& machine = model.machine();
  Tiling tiling{.block = {config.m, config.n},
                .thread = {config.threads, 1},
                .rstep = {config.k},
                .reduce_thread = {1}};
  if (machine.kind == MachineKind::Gpu)
    tiling.warp = warp_tile(config.m, config.n, config.threads, machine, true);
  return tiling;
}

programs::AttentionTiles AttentionSchedule::tiles(const Config& config) const {
  return {config.m, config.n, config.k, width(config.threads > 1), config.threads, config.stages};
}

Function AttentionSchedule::program(const Config& config) const {
  if (config.split != 1) throw std::invalid_argument("attention cannot be split");
  return function_of([&] {
    return programs::attention(kind_, tiles(config),
                               is_dynamic_ ? std::nullopt : std::optional(sizes_));
  });
}

}  // namespace smalti::carver
