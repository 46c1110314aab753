// The tile sizes of flash attention.
#pragma once

#include <algorithm>

#include "carver/hints.h"
#include "language/boundary.h"
#include "programs/attention.h"

namespace smalti::carver {

using programs::AttentionKind;
using programs::AttentionSizes;

/// Among how many blocks a head's keys are shared, so that `blocks` of them come to fill `places`.
inline int64_t parts_for(int64_t places, int64_t blocks, int64_t keys, int64_t fewest_keys = 256) {
  return std::clamp<int64_t>(std::min(places / blocks, keys / fewest_keys), 1,
                             programs::kMostParts);
}

/// (Q, K, V, Out). A configuration has `m` queries and `n` keys in a tile. It takes `k` of a head's
/// size at a time, and a wider head of values is shared among blocks.
class AttentionSchedule : public Schedule {
 public:
  /// With `is_dynamic`, the sizes serve only to rank: the program takes any, and any leading
  /// strides (on a GPU, of whole 16 bytes), and K and V may have fewer heads.
  AttentionSchedule(AttentionKind kind, const AttentionSizes& sizes, bool is_dynamic = false)
      : kind_(kind), sizes_(sizes), is_dynamic_(is_dynamic) {}

  std::vector<Config> candidates(const cost::Model& model) const override;
  Function program(const Config& config) const override;
  cost::Sizes sizes() const override;
  Tiling tiling(const Config& config, const cost::Model& model) const override;
  programs::AttentionTiles tiles(const Config& config) const;

 private:
  std::vector<Config> for_gpu(const cost::Model& model) const;
  std::vector<Config> for_cpu(const Machine& machine) const;
  /// How much of a head of values one block takes.
  int64_t width(bool on_gpu) const;

  AttentionKind kind_;
  AttentionSizes sizes_;
  bool is_dynamic_;
};

}  // namespace smalti::carver
