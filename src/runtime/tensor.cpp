#include "runtime/tensor.h"

#include <algorithm>
#include <functional>
#include <map>
#include <vector>

#include "ir/scalar.h"

namespace smalti {
namespace {

/// Any multiple of `bytes` from 0 to `count` times.
struct Step {
  int64_t bytes = 0;
  int64_t count = 0;
};

int64_t first_byte(const TensorView& tensor) { return reinterpret_cast<intptr_t>(tensor.data); }

/// From the first byte to the first of the last element.
int64_t reach(const TensorView& tensor) {
  int64_t elements = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    elements += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  return elements * tensor.type.bytes();
}

/// Whether some sum of the steps, which come largest first, lies in [low, high]. True once `budget`
/// is spent.
bool can_reach(std::span<const Step> steps, int64_t low, int64_t high, int& budget) {
  if (steps.empty()) return low <= 0 && high >= 0;
  int64_t rest = 0;
  for (const Step& step : steps.subspan(1)) rest += step.bytes * step.count;
  const Step& step = steps.front();
  const int64_t last = std::min(step.count, floor_div(high, step.bytes));
  for (int64_t n = std::max<int64_t>(0, ceil_div(low - rest, step.bytes)); n <= last; ++n) {
    const int64_t taken = n * step.bytes;
    if (--budget < 0 || can_reach(steps.subspan(1), low - taken, high - taken, budget)) return true;
  }
  return false;
}

}  // namespace

std::string Device::name() const {
  return kind == DeviceKind::Cpu ? "cpu" : "cuda:" + std::to_string(ordinal);
}

bool TensorView::is_empty() const {
  return std::find(shape.begin(), shape.begin() + rank, 0) != shape.begin() + rank;
}

bool is_same_view(const TensorView& a, const TensorView& b) {
  if (a.data != b.data || a.type != b.type || a.rank != b.rank) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis]) return false;
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

bool overlap(const TensorView& a, const TensorView& b) {
  // With b's indices counted from its end, a shared byte is a sum of steps of both tensors that
  // lands within an element of this distance.
  const int64_t distance = first_byte(b) + reach(b) - first_byte(a);
  const int64_t low = distance - (a.type.bytes() - 1);
  const int64_t high = distance + (b.type.bytes() - 1);
  if (high < 0 || low > reach(a) + reach(b) || a.is_empty() || b.is_empty()) return false;
  std::map<int64_t, int64_t, std::greater<>> counts;
  for (const TensorView* tensor : {&a, &b}) {
    for (int axis = 0; axis < tensor->rank; ++axis) {
      if (tensor->shape[axis] == 1 || tensor->strides[axis] == 0) continue;
      counts[tensor->strides[axis] * tensor->type.bytes()] += tensor->shape[axis] - 1;
    }
  }
  std::vector<Step> steps;
  steps.reserve(counts.size());
  for (const auto& [bytes, count] : counts) steps.push_back({bytes, count});
  int budget = 100'000;
  return can_reach(steps, low, high, budget);
}

bool overlaps_itself(const TensorView& tensor) {
  if (tensor.is_empty()) return false;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    int64_t below = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      if (other != axis && tensor.strides[other] <= tensor.strides[axis]) {
        below += (tensor.shape[other] - 1) * tensor.strides[other];
      }
    }
    if (below >= tensor.strides[axis]) return true;
  }
  return false;
}

}  // namespace smalti
