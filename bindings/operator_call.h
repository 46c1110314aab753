// One call of an operator from Python: its tensors, and what must stay alive until it returns.
#pragma once

#include <bit>

#include "ops/calls.h"
#include "tensors.h"

namespace smalti::python {

class OperatorCall {
 public:
  /// Set while tiles are imposed, which no key shows.
  static inline thread_local bool never_repeats = false;

  /// `name` must be a literal: its address stands for the operator.
  explicit OperatorCall(const char* name) : name_(name) {}

  const TensorView& read(const char* argument, nb::handle tensor) {
    TensorView& view = inputs_.at(count_++);
    try {
      owners_[count_ - 1] = read_tensor(tensor, view);
    } catch (const ArgumentError& error) {
      throw ArgumentError(std::string(name_) + ": argument " + argument + " " + error.what());
    }
    tensors_[count_ - 1] = tensor;
    return view;
  }

  /// Null for None. Which arguments were given is a part of a call's key.
  const TensorView* read_optional(const char* argument, nb::handle tensor) {
    given_ = given_ << 1 | (tensor.is_none() ? 0 : 1);
    return tensor.is_none() ? nullptr : &read(argument, tensor);
  }

  /// A scale may have no axes.
  const TensorView* read_scale(const char* argument, nb::handle tensor) {
    const TensorView* view = read_optional(argument, tensor);
    if (view != nullptr && view->rank == 0) inputs_[count_ - 1] = ops::reshaped(*view, {1});
    return view;
  }

  ops::ProductOptions product_options(nb::handle bias,
                                      const std::optional<std::string>& activation) {
    ops::ProductOptions options;
    options.bias = read_optional("bias", bias);
    if (activation) options.activation = ops::activation_named(*activation);
    return options;
  }

  /// Gives the operator's last tensor, in the framework of the first argument.
  template <typename Operator>
  nb::object run(const Operator& call, ops::Recording* recording = nullptr) {
    const auto allocate_and_record = [&](const Shape& shape, DataType type) {
      const nb::gil_scoped_acquire acquire;
      const TensorView view = allocate(shape, type);
      if (recording != nullptr) recording->add_allocation(view);
      return view;
    };
    join_queue();
    const ops::Context context{allocate_and_record, stream(), recording};
    {
      const nb::gil_scoped_release release;
      call(context);
    }
    if (queue_) queue_->finish();
    return held_.back();
  }

  /// The same, for an operator that depends on nothing but the tensors read and `options`.
  template <typename Operator>
  nb::object run_or_repeat(ops::Operators& operators, std::initializer_list<int64_t> options,
                           const Operator& call) {
    if (never_repeats) return run(call);
    const std::span inputs(inputs_.data(), count_);
    // The GIL guards it, and nothing below lets go of that before the key is used or copied.
    static Shape& key = *new Shape;
    key.clear();
    key.push_back(std::bit_cast<int64_t>(name_));
    key.push_back(given_);
    key.insert(key.end(), options);
    ops::Recording::describe(inputs, key);
    if (const auto recorded = operators.recordings().find(key)) return repeat(*recorded);
    Shape own_key = key;
    ops::Recording recording(inputs);
    nb::object result = run(call, &recording);
    operators.recordings().keep(std::move(own_key), std::move(recording));
    return result;
  }

  /// The result that was allocated `earlier` tensors before the last.
  nb::object result(size_t earlier) const { return held_[held_.size() - 1 - earlier]; }

 private:
  static constexpr size_t kMostInputs = 8;

  bool is_on_gpu() const { return inputs_[0].device.kind == DeviceKind::Cuda; }
  void* stream() const { return queue_ ? queue_->stream() : nullptr; }

  void join_queue() {
    if (!is_on_gpu()) return;
    queue_.emplace(tensors_[0], inputs_[0].device);
    // The operator refuses a tensor that is elsewhere.
    for (size_t i = 1; i < count_; ++i) {
      if (inputs_[i].device == inputs_[0].device) queue_->add(tensors_[i]);
    }
  }

  TensorView allocate(const Shape& shape, DataType type) {
    TensorView view;
    held_.push_back(allocate_tensor(tensors_[0], shape, type, inputs_[0].device, view));
    if (queue_) queue_->add(held_.back());
    return view;
  }

  nb::object repeat(const ops::Recording& recording) {
    join_queue();
    std::array<void*, 2 * kMostInputs> few{};
    std::vector<void*> many;
    const size_t total = count_ + recording.allocations().size();
    if (total > few.size()) many.resize(total);
    const std::span addresses(many.empty() ? few.data() : many.data(), total);
    held_.reserve(total - count_);
    size_t next = 0;
    for (; next < count_; ++next) addresses[next] = inputs_[next].data;
    for (const auto& [shape, type] : recording.allocations())
      addresses[next++] = allocate(shape, type).data;
    // A launch on a GPU is over sooner than the lock could be handed on.
    if (queue_) {
      recording.repeat(addresses, queue_->stream());
      queue_->finish();
    } else {
      const nb::gil_scoped_release release;
      recording.repeat(addresses, nullptr);
    }
    return held_.back();
  }

  const char* name_;
  std::array<TensorView, kMostInputs> inputs_;
  size_t count_ = 0;
  int64_t given_ = 0;
  std::array<nb::handle, kMostInputs> tensors_;
  std::optional<Queue> queue_;
  std::array<nb::object, kMostInputs> owners_;
  std::vector<nb::object> held_;  ///< The allocations.
};

}  // namespace smalti::python
