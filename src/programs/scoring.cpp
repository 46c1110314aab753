#include "programs/scoring.h"

#include <numbers>

namespace smalti::programs {

Value Scoring::capped(const Value& product) const {
  // This form takes five instructions. Its error is absolute, and so grows with the cap.
  constexpr double kLargestQuickCap = 256;
  if (type.bits() > 16 || softcap > kLargestQuickCap) {
    // T::tanh would be the GPU's own, which has 11 bits.
    constexpr double kSaturated = 40;
    const Value x = product * (2 * scale / softcap);
    const Value rise = T::expm1(T::if_then_else(x > kSaturated, kSaturated, x));
    return rise / (rise + 2);
  }
  const Value growth = T::exp2(product * (2 * std::numbers::log2e * scale / softcap));
  return T::fma(1 / (1 + growth), -2.0, 1.0);
}

double Scoring::to_bits() const { return std::numbers::log2e * (is_capped() ? softcap : scale); }

Mask::Mask(bool causal, bool is_windowed) : causal_(causal) {
  const auto side = [](const char* name) {
    return T::min(T::max(T::Scalar(name, T::int32), 0), kLongestWindow);
  };
  if (is_windowed) left_.emplace(side("left"));
  if (causal || is_windowed) right_.emplace(causal ? 0 : side("right"));
}

Value Mask::first_seen(const Value& position) const {
  return left_ ? T::max(position - *left_, 0) : 0;
}

Value Mask::end_seen(const Value& position, const Value& keys) const {
  return right_ ? T::max(T::min(position + 1 + *right_, keys), 0) : keys;
}

Value Mask::sees(const Value& position, const Value& key, const Value& keys) const {
  const Value is_early = causal_  ? key <= position
                         : right_ ? key <= position + *right_ && key < keys
                                  : key < keys;
  return left_ ? is_early && key >= position - *left_ : is_early;
}

SoftmaxEnd::SoftmaxEnd(const Value& peak, const Value& total, const std::optional<Value>& sink)
    : peak_(peak), total_(total) {
  if (!sink) return;
  const Value own = T::let("sink", T::cast(*sink, total.dtype()) * std::numbers::log2e);
  const Value highest = T::max(peak, own);
  peak_.rebind(T::let("peak", T::if_then_else(highest == -T::infinity(total.dtype()), 0, highest)));
  shrink_.emplace(T::let("shrink", T::exp2(peak - peak_)));
  total_.rebind(T::let("total", total * *shrink_ + T::exp2(own - peak_)));
}

Value SoftmaxEnd::log_sum() const { return (peak_ + T::log2(total_)) * std::numbers::ln2; }

Value SoftmaxEnd::factor() const {
  return T::if_then_else(total_ == 0, 0, shrink_.value_or(1) / total_);
}

}  // namespace smalti::programs
