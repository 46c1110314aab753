// What every attention program does to a score: its scale and cap, its mask, and its share of a
// softmax that has a sink.
#pragma once

#include "programs/program.h"

namespace smalti::programs {

/// How scores come about: softcap × tanh(scale × q·k / softcap), or without a cap scale × q·k.
struct Scoring {
  DataType type = T::float16;
  int64_t key_size = 0;
  double scale = 1;  ///< Above 0.
  double softcap = 0;

  bool is_capped() const { return softcap > 0; }
  /// The tanh of a product q·k, of which `softcap` times is the score.
  Value capped(const Value& product) const;
  /// From a product, or with a cap from its tanh, to the argument of exp2.
  double to_bits() const;
};

/// Which keys a query sees. Its position is the key that it stands at, so the last query's is the
/// last key. With a window, the keys and the queries together number fewer than kLongestWindow.
class Mask {
 public:
  static constexpr int64_t kLongestWindow = 1 << 30;

  /// A window declares the parameters `left` and, unless it is causal, `right`: how many keys a
  /// query sees on each side of its own.
  Mask(bool causal, bool is_windowed);

  const std::optional<Value>& left() const { return left_; }
  /// 0 for a causal mask.
  const std::optional<Value>& right() const { return right_; }

  Value first_seen(const Value& position) const;
  /// One past the last, among `keys`.
  Value end_seen(const Value& position, const Value& keys) const;
  Value sees(const Value& position, const Value& key, const Value& keys) const;

 private:
  bool causal_;
  std::optional<Value> left_, right_;
};

/// The end of a query's softmax, given its greatest score in bits and its sum of weights under
/// that.
class SoftmaxEnd {
 public:
  /// A sink is one more score, which has no value.
  SoftmaxEnd(const Value& peak, const Value& total, const std::optional<Value>& sink);

  /// The logarithm of the sum of exponentials: -∞ if there is none.
  Value log_sum() const;
  /// For the weighted sum of the values.
  Value factor() const;

 private:
  Value peak_, total_;
  std::optional<Value> shrink_;  ///< Of the keys' weights, where a sink is the peak.
};

}  // namespace smalti::programs
