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

int64_t float_tokens(const QuantKind& kind, int64_t m) {
  if (m <= 2 * kFewTokens && kind.block == 0)
    return std::min<int64_t>(std::bit_ceil<uint64_t>(m), kFewTokens);
  return m <= 48 ? 24 : 144;
}

}  // namespace

CpuQuantTiles cpu_quant_tiles(const Machine& machine, const QuantKind& kind, int64_t m, int64_t n,
                              int64_t lanes) {
  // Three digits are as much work as float32, whose microkernels do better with many rows.
  const bool by_digits =
      kind.has_bytes() && cpu::has_byte_dots(machine) && (digits_of(kind) == 1 || m <= 24);
  const int64_t tokens = !by_digits ? float_tokens(kind, m) : m == 1 ? 1 : programs::kDigitTokens;
  // With few rows of x, blocks shrink until each thread has as many. A tile of widened weights
  // costs the same however little of it is used.
  const int64_t all = ceil_div(n, lanes);
  const int64_t most = programs::cpu_channels(tokens, lanes) / lanes;
  const int64_t blocks = round_up(ceil_div(all, most), int64_t{thread_count()});
  return {by_digits, tokens, tokens <= kFewTokens ? ceil_div(all, blocks) : most};
}

}  // namespace smalti::carver
