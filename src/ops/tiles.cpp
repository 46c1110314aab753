#include "ops/tiles.h"

#include <algorithm>
#include <bit>

#include "ops/programs.h"

namespace smalti::ops {
namespace {

/// What a GPU block needs beside its tiles: barriers, alignment, and room to stage results.
constexpr int64_t kSharedReserve = 2 << 10;

int64_t power_below(int64_t value) { return static_cast<int64_t>(std::bit_floor<uint64_t>(value)); }
int64_t power_above(int64_t value) { return static_cast<int64_t>(std::bit_ceil<uint64_t>(value)); }

bool uses_amx(const Machine& machine, DataType type) {
  return (type == kBFloat16 && machine.has("amx_bf16")) ||
         (type == kInt8 && machine.has("amx_int8"));
}

/// Of an operand once it is packed for a CPU.
int64_t packed_bytes(const Machine& machine, DataType type) {
  return uses_amx(machine, type) ? type.bytes() : sum_type(type).bytes();
}

MatmulTiles gpu_matmul_tiles(const Machine& machine, DataType type) {
  if (type.bits > 16)
    return {.m = 64, .n = 256 / type.bytes(), .k = 16, .threads = 128, .stages = 2};
  const bool warpgroups = machine.has("sm_90a");
  MatmulTiles tiles{.m = 128, .n = warpgroups ? 256 : 128, .k = 128 / type.bytes(), .threads = 256};
  const int64_t stage = (tiles.m + tiles.n) * tiles.k * type.bytes();
  tiles.stages = static_cast<int>(std::clamp<int64_t>(
      (machine.shared_bytes_per_block - kSharedReserve) / stage, 1, warpgroups ? 4 : 3));
  return tiles;
}

AttentionTiles cpu_attention_tiles(const Machine& machine, const AttentionKind& kind, int64_t heads,
                                   int64_t queries, int64_t keys) {
  const bool amx = uses_amx(machine, kind.type);
  AttentionTiles tiles{.queries = 256,
                       .keys = 128,
                       .depth = std::min<int64_t>(round_up(kind.key_size, amx ? 32 : 2), 512),
                       .width = std::min<int64_t>(round_up(kind.value_size, 16), 512)};
  // Fewer queries where many of a block's rows would be empty, or cores idle.
  const auto is_wasteful = [&] { return 4 * round_up(queries, tiles.queries) > 5 * queries; };
  const auto is_scarce = [&] { return heads * ceil_div(queries, tiles.queries) < machine.cores; };
  while (tiles.queries > 16 && (is_wasteful() || is_scarce())) tiles.queries /= 4;
  if (!amx && queries <= 8) tiles.queries = 4;
  // More keys spread the work that is done once for each row. The scores take a quarter of the
  // second cache, less where the operands are wide or a diagonal cuts through them.
  const int64_t most =
      power_below(machine.memory("l2").bytes / (amx && !kind.causal ? 4 : 8) / (4 * tiles.queries));
  if (tiles.queries == 256 && keys >= 1024) tiles.keys = std::clamp<int64_t>(most, 128, 512);
  return tiles;
}

}  // namespace

MatmulTiles matmul_tiles(const Machine& machine, DataType type) {
  if (machine.kind == MachineKind::Gpu) return gpu_matmul_tiles(machine, type);
  // A strip of a stays in the first cache, and the block of b takes half of the second.
  const bool amx = uses_amx(machine, type);
  const int64_t bytes = packed_bytes(machine, type);
  MatmulTiles tiles{.k = 1024 / bytes,
                    .strip = amx ? 32 : 12,
                    .panel = machine.has("avx512") ? 32 : 16,
                    .sliver = amx ? 16 : 4,
                    .step = amx ? 64 : 32};
  tiles.n = std::clamp<int64_t>(power_below(machine.memory("l2").bytes / 2 / (tiles.k * bytes)),
                                256, 1024);
  tiles.m = round_up(1024, tiles.strip);
  return tiles;
}

std::pair<int64_t, int64_t> matmul_block(const MatmulTiles& tiles, int64_t m, int64_t n,
                                         int threads) {
  constexpr double kPackingCost = 16;           // Of an element, in multiply-adds.
  constexpr int64_t kSmallestShared = 64 * 64;  // Less is done before a second thread wakes.
  std::pair<int64_t, int64_t> best{tiles.m, tiles.n};
  double least = 0;
  const int64_t fewest_waves = ceil_div(ceil_div(m, tiles.m) * ceil_div(n, tiles.n), threads);
  for (int64_t down = 0; down < threads; ++down) {
    const int64_t rows = round_up(ceil_div(m, ceil_div(m, tiles.m) + down), tiles.strip);
    for (int64_t across = 0; across < threads; ++across) {
      const int64_t columns = round_up(ceil_div(n, ceil_div(n, tiles.n) + across), tiles.panel);
      const int64_t waves = ceil_div(ceil_div(m, rows) * ceil_div(n, columns), threads);
      if (waves > fewest_waves + 1) break;
      const double cost =
          static_cast<double>(waves) * (static_cast<double>(rows * columns) +
                                        kPackingCost * static_cast<double>(rows + columns));
      if (least == 0 || cost < least) {
        least = cost;
        best = {rows, columns};
      }
      if (columns == tiles.panel) break;
    }
    if (rows == tiles.strip || m * n <= kSmallestShared) break;
  }
  return best;
}

int64_t thin_matmul_block(int64_t n, int64_t k, int threads) {
  constexpr int64_t kSmallestShare = 1 << 16;  // In elements of b.
  const int64_t blocks = std::clamp<int64_t>(n * k / kSmallestShare, 1, threads);
  return round_up(ceil_div(n, round_up(ceil_div(n, kThinColumns), blocks)), 16);
}

AttentionTiles attention_tiles(const Machine& machine, const AttentionKind& kind, int64_t heads,
                               int64_t queries, int64_t keys) {
  const DataType type = kind.type;
  if (machine.kind == MachineKind::Cpu)
    return cpu_attention_tiles(machine, kind, heads, queries, keys);
  const auto padded = [](int64_t size) { return size > 256 ? 128 : round_up(size, 64); };
  AttentionTiles tiles{.queries = 128,
                       .keys = 128,
                       .depth = padded(kind.key_size),
                       .width = padded(kind.value_size),
                       .threads = 256,
                       .stages = 2};
  if (!machine.has("sm_90a") || tiles.width > 128) tiles.keys = 64;
  if (type.bits > 16)
    tiles = {32,  32, std::min<int64_t>(tiles.depth, 128), std::min<int64_t>(tiles.width, 128),
             128, 1};
  const auto fits = [&] {
    const int64_t elements =
        tiles.queries * tiles.depth + tiles.stages * tiles.keys * (tiles.depth + tiles.width);
    return elements * type.bytes() + kSharedReserve <= machine.shared_bytes_per_block;
  };
  if (!fits() && tiles.keys > 64) tiles.keys = 64;
  if (!fits()) tiles.stages = 1;
  if (!fits()) tiles.keys /= 2;
  if (!fits()) tiles.depth = 64;
  return tiles;
}

RowTiles row_tiles(const Machine& machine, int64_t length) {
  if (machine.kind == MachineKind::Cpu) {
    return length > 64 ? RowTiles{.columns = 128} : RowTiles{64, length > 16 ? 64 : 16, 1, true};
  }
  // A thread holds 32 values of a tile, or 64 of the widest.
  constexpr int64_t kTile = 4096;
  if (length > 4 * kTile) return {1, 2 * kTile, 512, false};
  const int64_t columns = std::max<int64_t>(power_above(length), 64);
  return {std::max<int64_t>(kTile / columns, 1), columns, columns > kTile ? 256 : 128, true};
}

}  // namespace smalti::ops
