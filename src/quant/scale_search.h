// The search for the scale at which a group's squared error is least.
//
// Each round tries a few scales: first a wide ladder, then the neighbours of its best rung. A
// trial's error is a sum of integers from one table, so it is the same in any order and on any
// device. smalti/quant/_on_device.py works it out with PyTorch.
#pragma once

#include <array>

#include "quant/weight.h"

namespace smalti::quant {

class ScaleSearch {
 public:
  static constexpr int kTrials = 8;
  /// Values of the scale type, of which the first is the best so far. A 0 is not tried.
  using Trials = std::array<float, kTrials>;
  using Errors = std::array<int64_t, kTrials>;

  /// The weight has its factor already. `limit` is as for `quantize`.
  ScaleSearch(const Weight& weight, double limit);

  int rounds() const { return has_powers_of_two_ ? 1 : 2; }
  /// `extreme` is the group's value that is furthest from zero.
  Trials trials(int round, float best, float extreme) const;
  /// Adds the errors of some of a group's values, whose zero point has the level `zero`.
  void add_errors(std::span<const float> values, double zero, const Trials& trials,
                  Errors& errors) const;
  /// The first of those whose error times its square is least, or `best` if none was tried.
  static float winner(const Trials& trials, const Errors& errors, float best);

  /// A value's error is entry `origin + zero × resolution + trunc(value × multiplier)`, where the
  /// multiplier is `resolution / (scale × factor)`, and it and the product are float32.
  const std::vector<int32_t>& table() const { return table_; }
  int64_t origin() const { return origin_; }
  double resolution() const { return resolution_; }

 private:
  float multiplier_of(float scale) const;
  /// The nearest value of the scale type, or 0 if that cannot be tried.
  float admitted(double scale, float extreme) const;

  DataType scale_type_;
  bool has_powers_of_two_;
  double largest_scale_;
  double factor_;
  double limit_;
  double reach_ = 0;       ///< The greatest size of a level, less any zero point.
  double longer_end_ = 0;  ///< The last level of the side that reaches further, if one does.
  double resolution_ = 0;  ///< The table's entries for a level of 1: a power of two.
  int64_t origin_ = 0;
  std::vector<int32_t> table_;
  std::array<std::array<double, kTrials>, 2> ratios_{};  ///< Of each round's trials.
};

}  // namespace smalti::quant
