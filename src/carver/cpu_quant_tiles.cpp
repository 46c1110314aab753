#include "carver/cpu_quant_tiles.h"

#include <algorithm>
#include <bit>

#include "cpu/products/byte_dots.h"
#include "ir/scalar.h"
#include "runtime/thread_pool.h"

namespace smalti::carver {
namespace {

using programs::kFewTokens;
using programs::QuantKind;

/// Three digits are as much work as float32, whose microkernels do better with many rows.
bool takes_digits(const Machine& machine, const QuantKind& kind, int64_t m) {
  return kind.has_bytes() && cpu::has_byte_dots(machine) && (digits_of(kind) == 1 || m <= 24);
}

/// AMD's cores, which this feature marks, read one stream fastest, and keep enough prefetches in
/// flight for it. Intel's need several streams, so that the second cache's prefetcher helps.
bool prefetches_far(const Machine& machine) { return machine.has("fast_bf16_dot"); }

/// For a block. They shrink until each thread has as many, and a little more if that is more even.
int64_t even_units(int64_t all, int64_t most) {
  const int64_t threads = thread_count();
  const auto busiest = [&](int64_t units) { return ceil_div(all, units * threads) * units; };
  const int64_t first = ceil_div(all, round_up(ceil_div(all, most), threads));
  int64_t best = first;
  for (int64_t units = first - 1; units > 0 && 3 * units >= 2 * first; --units) {
    if (20 * busiest(units) < 19 * busiest(best)) best = units;
  }
  return best;
}

}  // namespace

bool takes_panels(const Machine& machine, const QuantKind& kind, int64_t m) {
  return !takes_digits(machine, kind, m) && (m > 2 * kFewTokens || kind.block > 0);
}

CpuQuantPanels cpu_quant_panels(const Machine& machine, const QuantKind& kind, int64_t m, int64_t n,
                                int64_t k, int64_t experts) {
  const bool is_narrow =
      kind.operand == v1::bfloat16 && !kind.rounds_blocks && is_native(machine, v1::bfloat16);
  // An expert with more rows than a block has would widen its weight again.
  const int64_t rows = std::min(m, 2 * ceil_div(m, experts));
  const CpuProblem problem{
      .kind = {.type = is_narrow ? v1::bfloat16 : v1::float32, .result = kind.result},
      .m = rows,
      .n = n,
      .k = k,
      .items = experts,
      .source = CpuSource::LowBitWeight,
      .step = kind.cpu_run()};
  // Each set of tiles costs a compile, so they are those of one size, or with narrow vectors of
  // two.
  CpuProblem typical = problem;
  typical.m = is_narrow || (!machine.has("avx512") && rows >= 64) ? 512 : 24;
  typical.n = 256;
  typical.k = 4096;
  const programs::CpuTiles tiles = packed_tiles(machine, typical, false);
  return {problem.kind.type, tiles, packed_blocks(machine, problem, tiles)};
}

programs::CpuQuantTiles cpu_quant_tiles(const Machine& machine, const QuantKind& kind, int64_t m,
                                        int64_t n, int64_t k, int64_t lanes) {
  const bool by_digits = takes_digits(machine, kind, m);
  const int64_t tokens = by_digits && m > 1
                             ? programs::kDigitTokens
                             : std::min<int64_t>(std::bit_ceil<uint64_t>(m), kFewTokens);
  // With one bit, arithmetic is the limit, and units that take turns share x.
  const bool is_lone = prefetches_far(machine) && kind.type.bits() > 1;
  const int64_t streams = is_lone ? 1 : tokens <= kFewTokens ? 6 : 64 / lanes;
  // Each stream starts cold, so a lone one goes on for long.
  const int64_t most =
      is_lone ? ceil_div(int64_t{1} << 20, lanes * std::max<int64_t>(k, 1)) : streams;
  return {by_digits, tokens, streams, is_lone ? 8192 : 512, even_units(ceil_div(n, lanes), most)};
}

}  // namespace smalti::carver
