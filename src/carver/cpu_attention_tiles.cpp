#include "carver/cpu_attention_tiles.h"

#include <algorithm>
#include <cmath>

#include "carver/attention.h"
#include "carver/cpu_vectors.h"
#include "ir/scalar.h"
#include "runtime/thread_pool.h"

namespace smalti::carver {

/// The most queries that take dot products with the keys.
constexpr int64_t kMostDots = 4;

CpuAttention cpu_attention_tiles(const Machine& machine, const programs::AttentionKind& kind,
                                 const programs::AttentionSizes& sizes) {
  constexpr int64_t kMostQueries = 1024;      // In a block.
  constexpr int64_t kQueryBytes = 512 << 10;  // With their sums, in a block.
  CpuAttention chosen;
  programs::CpuAttentionTiles& t = chosen.tiles;
  const v1::DataType sum = programs::sum_type(kind.type);
  const bool amx = uses_amx(machine, kind.type);
  t.operand = amx || (kind.type == v1::bfloat16 && machine.has("fast_bf16_dot")) ? kind.type : sum;
  const bool is_wide = std::max(kind.key_size, kind.value_size) > 512;
  t.lanes = lanes_of(machine, kind.type);
  t.panel = sizes.queries > t.lanes ? 2 * t.lanes : t.lanes;
  const bool copying_pays = sizes.queries > 4 * t.panel || is_wide;
  // With 32 registers, four vectors take fewer loads for each product than two.
  const bool wastes_little =
      sizes.queries > 12 * t.panel || ceil_div(sizes.queries, t.panel) % 2 == 0;
  if (machine.has("avx512") && !amx && !is_wide && copying_pays && wastes_little) t.panel *= 2;
  t.strip = amx ? 32 : 12;
  t.keys = amx ? 128 : 192;
  t.step = amx ? 32 : sum.bits() / t.operand.bits();
  t.depth = round_up(kind.key_size, t.step);
  t.width = round_up(kind.value_size, amx ? 16 : 1);
  t.copies_keys = t.operand != kind.type || t.depth != kind.key_size || (copying_pays && !amx);
  t.copies_values = kind.type != sum || copying_pays;

  const int64_t query_bytes = t.depth * t.operand.bytes() + t.width * sum.bytes();
  t.panels = std::max<int64_t>(std::min(kQueryBytes / query_bytes, kMostQueries) / t.panel, 1);

  t.takes_dots = sizes.queries <= kMostDots && !is_wide;
  if (t.takes_dots) {
    t.panel = sizes.queries > 2 ? 4 : sizes.queries;
    t.panels = 1;
    t.keys = 256;
  }

  t.has_one_tile = !t.takes_dots && !kind.is_windowed && sizes.keys <= t.keys;

  // Tall blocks read the keys less often, and short ones end together. The square root of a
  // thread's queries lies between, and causal blocks, which differ in length, take half of that.
  const int64_t threads = thread_count();
  const int64_t heads = sizes.batch * sizes.heads;
  const int64_t needed = ceil_div(sizes.queries, t.panel);
  const double root = std::sqrt(real(heads * needed * t.panel) / real(threads));
  const int64_t between = static_cast<int64_t>(root * (kind.causal ? 4 : 8)) / t.panel;
  const int64_t most = std::min(t.panels, needed);
  const int64_t tallest = threads == 1 ? most : std::clamp<int64_t>(between, 1, most);
  // Down to half as tall, the blocks that leave the busiest thread the fewest queries.
  const auto busiest = [&](int64_t panels) {
    return panels * ceil_div(heads * ceil_div(needed, panels), threads);
  };
  int64_t best = tallest;
  for (int64_t panels = tallest - 1; 2 * panels >= tallest; --panels) {
    if (busiest(panels) < busiest(best)) best = panels;
  }
  chosen.height = best * t.panel;
  const int64_t blocks = heads * ceil_div(sizes.queries, chosen.height);
  chosen.parts = parts_for(threads, blocks, sizes.keys);
  return chosen;
}

CpuAttention cpu_paged_tiles(const Machine& machine, const programs::AttentionKind& kind,
                             const PagedSizes& sizes) {
  // Each class of sizes costs a compile, so there are three: dots, one vector, and wide panels.
  constexpr int64_t kManyRows = 1024;
  const bool is_decoding = sizes.tokens <= sizes.sequences;
  const int64_t rows = std::max(sizes.typical_rows(), is_decoding ? 1 : kMostDots + 1);
  const int64_t heads = sizes.sequences * sizes.key_heads;
  CpuAttention chosen = cpu_attention_tiles(machine, kind, {1, heads, rows, sizes.keys});
  programs::CpuAttentionTiles& t = chosen.tiles;
  if (t.panel > t.lanes && !t.takes_dots) {
    t = cpu_attention_tiles(machine, kind, {1, heads, kManyRows, sizes.keys}).tiles;
    chosen.height = std::min(round_up(chosen.height, t.panel), t.panels * t.panel);
  }
  if (t.takes_dots) chosen.height = t.panel = rows;
  t.has_one_tile = false;
  t.copies_keys = t.copies_values = !t.takes_dots;
  chosen.group = sizes.group_within(t.panel);
  return chosen;
}

}  // namespace smalti::carver
