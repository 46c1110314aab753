// Recognises a running softmax: a loop that carries each row's greatest score so far, and sums of
// exp2(rate × (score - peak)) times anything, which it rescales whenever that peak grows.
//
//   old = peak; peak = max(peak, scores)
//   total = total × exp2(rate × (old - peak)) + Σ exp2(rate × (scores - peak))
//
// Such a sum is exp2(-rate × peak) times one that does not depend on the peak. So cores can each
// make a part of it under a peak of their own, and rescale the parts as they merge them.
#pragma once

#include <optional>

#include "ir/function.h"

namespace smalti::mesh {

struct RunningSoftmax {
  Buffer peak;
  double rate = 1;
  BufferSet sums;
};

/// `carried` are the tiles that go from one trip of the loop to the next. Those that are not part
/// of the result do not depend on the peak.
std::optional<RunningSoftmax> find_running_softmax(const Block& body, const BufferSet& carried);

}  // namespace smalti::mesh
