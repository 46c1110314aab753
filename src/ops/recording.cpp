#include "ops/recording.h"

#include <algorithm>

#include "ops/calls.h"

namespace smalti::ops {

void Recording::describe(std::span<const TensorView> inputs, Shape& key) {
  for (const TensorView& input : inputs) {
    const auto first_alias = std::ranges::find(inputs, input.data, &TensorView::data);
    const auto offset = reinterpret_cast<uintptr_t>(input.data) % kGpuAlignment;
    key.insert(key.end(), {code_of(input.type), input.rank, static_cast<int>(input.device.kind),
                           input.device.ordinal, first_alias - inputs.begin(),
                           input.data == nullptr ? -1 : static_cast<int64_t>(offset)});
    key.insert(key.end(), input.shape.begin(), input.shape.begin() + input.rank);
    key.insert(key.end(), input.strides.begin(), input.strides.begin() + input.rank);
  }
}

Recording::Recording(std::span<const TensorView> inputs) {
  for (const TensorView& input : inputs) {
    addresses_.push_back(input.data);
    // An address must tell which tensor it is in.
    const auto is_confusable = [&](const TensorView& other) {
      return other.data != input.data && overlap(other, input);
    };
    if (input.is_empty() || std::ranges::any_of(inputs, is_confusable)) abandon();
  }
}

void Recording::add_allocation(const TensorView& tensor) {
  if (tensor.is_empty()) abandon();
  addresses_.push_back(tensor.data);
  allocations_.emplace_back(shape_of(tensor), tensor.type);
}

void Recording::add_launch(const Executable& executable, const Call& call) {
  Launched& launch = launches_.emplace_back(Launched{&executable, call});
  for (void* tensor : call.tensors) {
    const auto found = std::ranges::find(addresses_, tensor);
    if (found == addresses_.end()) abandon();
    launch.sources.push_back(found - addresses_.begin());
  }
}

void Recording::repeat(std::span<void* const> addresses, void* stream) const {
  thread_local Call call;
  for (const Launched& launch : launches_) {
    call = launch.call;
    call.stream = stream;
    for (size_t i = 0; i < call.tensors.size(); ++i) call.tensors[i] = addresses[launch.sources[i]];
    launch.executable->run(call);
  }
}

std::shared_ptr<const Recording> Recordings::find(const Shape& key) const {
  const std::lock_guard lock(mutex_);
  const auto found = kept_.find(key);
  return found == kept_.end() ? nullptr : found->second;
}

void Recordings::keep(Shape key, Recording recording) {
  constexpr size_t kMostKept = 1024;
  if (!recording.is_whole()) return;
  const std::lock_guard lock(mutex_);
  if (kept_.size() >= kMostKept) kept_.clear();
  kept_.emplace(std::move(key), std::make_shared<const Recording>(std::move(recording)));
}

}  // namespace smalti::ops
