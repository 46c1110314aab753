#include "carver/resident_tiles.h"

#include <algorithm>

namespace smalti::carver {
namespace {

using programs::kResidentRows;
using programs::QuantKind;
using programs::QuantTiles;

constexpr int64_t kMostWarps = 16;
constexpr int64_t kMostStages = 16;

/// Of a multiprocessor, for the weights of one turn that are in shared memory already.
int64_t cycles_of(const QuantTiles& t, int64_t columns) {
  constexpr int64_t kSchedulers = 4;
  constexpr int64_t kPart = 200;  // What a warp takes of its scheduler, for a part and for a step.
  constexpr int64_t kStep = 60;
  constexpr int64_t kBox = 60;  // For TMA to start one.
  const int64_t turns = std::max<int64_t>(ceil_div(t.units * t.slices, kSchedulers), 2);
  const int64_t step = std::max(turns * (t.parts * kPart + kStep), 2 * t.units * kBox);
  return ceil_div(columns, t.step_columns()) * step;
}

/// The ring takes just over half of a multiprocessor's memory. With less, two blocks could meet
/// there while others stand idle; more would leave small kernels no room.
int64_t stages_for(const Machine& machine, const QuantKind& kind, const QuantTiles& t,
                   const ResidentSizes& sizes) {
  constexpr int64_t kOtherBytes = 16 << 10;
  const int64_t steps = ceil_div(sizes.columns, t.step_columns());
  const int64_t x = steps * kResidentRows * t.step_columns() / t.slices * kind.operand.bytes();
  const auto stage = static_cast<int64_t>(
      kind.gpu_bytes_per_weight() * real(t.units * programs::kGpuUnitRows * t.step_columns()));
  const int64_t most =
      std::min((machine.shared_bytes_per_block - x - kOtherBytes) / stage, kMostStages);
  const int64_t half = (machine.shared_bytes_per_block / 2 - x) / stage;
  return most < 2 ? 0 : std::min(std::max<int64_t>(half + 1, 4), most);
}

}  // namespace

std::optional<QuantTiles> resident_tiles(const Machine& machine, const QuantKind& kind,
                                         const ResidentSizes& sizes) {
  std::optional<QuantTiles> best;
  for (int64_t slices = 1; slices * sizes.tokens <= kResidentRows; slices *= 2) {
    if (slices > 1 && slices * sizes.units > kMostWarps) break;
    for (int64_t parts = 1; parts <= 2; ++parts) {
      QuantTiles t{sizes.units, slices, parts, 2, sizes.tokens};
      t.scales_sums = kind.group >= programs::kLeastSumGroup && !kind.has_minimums;
      t.stages = stages_for(machine, kind, t, sizes);
      if (t.stages > 0 && (!best || cycles_of(t, sizes.columns) < cycles_of(*best, sizes.columns)))
        best = t;
    }
  }
  return best;
}

}  // namespace smalti::carver
