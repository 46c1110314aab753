#include "quant/scale_search.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace smalti::quant {
namespace {

/// No trial takes a value further than this many times the reach of the levels.
constexpr double kFurthestTrial = 4;

/// The share of a group's extreme value below which saturating never pays. The best last level
/// for normal values is at about 0.6 + 0.45 × bits deviations, and the greatest of n is at √(2 ln
/// n).
double least_ratio(const Weight& weight) {
  const int64_t count = weight.group_length() * (weight.all_rows() / weight.scale_rows());
  const double greatest = std::sqrt(2 * std::log(real(std::max<int64_t>(count, 16))));
  return std::clamp(0.75 * (0.6 + 0.45 * weight.format.type.bits) / greatest, 0.26, 0.9);
}

/// To nearest, with no limit on the size.
double rounded_to(DataType type, double value) {
  constexpr int kMantissa = 52;
  const int64_t least_exponent = 1023 + 2 - (1 << (type.exponent_bits - 1));
  const int64_t exponent =
      std::max(std::bit_cast<int64_t>(std::fabs(value)) >> kMantissa, least_exponent);
  const auto shift =
      std::bit_cast<double>((exponent + kMantissa - type.mantissa_bits()) << kMantissa);
  return std::copysign(std::fabs(value) + shift - shift, value);
}

}  // namespace

ScaleSearch::ScaleSearch(const Weight& weight, double limit)
    : scale_type_(weight.format.scale_type),
      has_powers_of_two_(scale_type_ == kFloat8E8M0),
      largest_scale_(highest_value(scale_type_).as_double()),
      factor_(weight.factor),
      limit_(limit) {
  const Format& format = weight.format;
  const Rounder rounder(format);
  const double lowest = rounder.lowest();
  const double highest = rounder.highest();
  reach_ = format.has_zeros ? highest - lowest : std::max(highest, -lowest);
  if (!format.has_zeros && highest != -lowest) longer_end_ = highest > -lowest ? highest : lowest;

  resolution_ =
      std::ldexp(1, std::ilogb(std::ldexp(1, std::min(format.type.bits + 6, 13)) / reach_));
  origin_ = static_cast<int64_t>((kFurthestTrial + 1) * reach_ * resolution_) + 2;
  const std::vector<float> levels = format.levels();
  for (int64_t entry = -origin_; entry <= origin_; ++entry) {
    const double level = levels[rounder(real(entry) / resolution_)];
    // Truncation moves a value by up to one entry, and one that is exact must have no error.
    const double distance = std::max(std::fabs(real(entry) - level * resolution_) - 1, 0.0);
    table_.push_back(static_cast<int32_t>(std::min(distance * distance, 0x1p31 - 1)));
  }

  // A float's last levels are far apart, so it may do better to leave them out.
  const double top = format.type.is_float() ? 1.5 : 1;
  const double rung = std::pow(least_ratio(weight) / top, 1.0 / (kTrials - 2));
  const bool starts_at_best = top == 1 && longer_end_ == 0;
  constexpr std::array kNeighbours{0, -1, 1, -2, 2, -3, 3, 0};
  for (int i = 1; i < kTrials; ++i) {
    ratios_[0][i] = top * std::pow(rung, starts_at_best ? i - 0.5 : i - 1);
    ratios_[1][i] = kNeighbours[i] == 0 ? 0 : std::pow(rung, kNeighbours[i] / 4.0);
  }
  if (has_powers_of_two_) ratios_[0] = {0, format.type.is_float() ? 2 : 0.25, 0.5};
}

float ScaleSearch::multiplier_of(float scale) const {
  return static_cast<float>(resolution_ / (scale * factor_));
}

float ScaleSearch::admitted(double scale, float extreme) const {
  const double stored = has_powers_of_two_ ? scale : rounded_to(scale_type_, scale);
  const double size = std::fabs(stored);
  if (size == 0 || size > largest_scale_ || (has_powers_of_two_ && size < 0x1p-127)) return 0;
  const double step = size * factor_;
  const bool fits = std::fabs(extreme) <= kFurthestTrial * reach_ * step &&
                    resolution_ < 0x1p126 * step && resolution_ > 0x1p-126 * step;
  return fits ? static_cast<float>(stored) : 0;
}

ScaleSearch::Trials ScaleSearch::trials(int round, float best, float extreme) const {
  Trials found{admitted(best, extreme)};
  // Near the limit, the nearest level may be one that overflows.
  if (found[0] == 0 || extreme == 0 || 2 * std::fabs(double{extreme}) > limit_) return {};
  // A negative scale takes a positive extreme to the -8 of int4, so that no level is wasted.
  const bool takes_end = round == 0 && longer_end_ != 0 && !has_powers_of_two_;
  const double start = takes_end ? extreme / (longer_end_ * factor_) : best;
  for (int i = 1; i < kTrials; ++i) {
    const float scale = admitted(start * ratios_[round][i], extreme);
    if (std::ranges::count(found, scale) == 0) found[i] = scale;
  }
  return found;
}

void ScaleSearch::add_errors(std::span<const float> values, double zero, const Trials& trials,
                             Errors& errors) const {
  const int32_t* middle = table_.data() + origin_ + static_cast<int64_t>(zero * resolution_);
  constexpr size_t kRun = 16;  // Of a fixed length, so that the compiler uses vectors.
  for (int i = 0; i < kTrials; ++i) {
    if (trials[i] == 0) continue;
    const float multiplier = multiplier_of(trials[i]);
    int64_t sum = 0;
    size_t done = 0;
    for (; done + kRun <= values.size(); done += kRun) {
      std::array<int32_t, kRun> entries;  // NOLINT(cppcoreguidelines-pro-type-member-init)
      for (size_t j = 0; j < kRun; ++j)
        entries[j] = static_cast<int32_t>(values[done + j] * multiplier);
#pragma GCC unroll 16
      for (const int32_t entry : entries) sum += middle[entry];
    }
    for (const float value : values.subspan(done))
      sum += middle[static_cast<int32_t>(value * multiplier)];
    errors[i] += sum;
  }
}

float ScaleSearch::winner(const Trials& trials, const Errors& errors, float best) {
  double least = std::numeric_limits<double>::infinity();
  for (int i = 0; i < kTrials; ++i) {
    const double error = real(errors[i]) * (double{trials[i]} * trials[i]);
    if (trials[i] == 0 || error >= least) continue;
    least = error;
    best = trials[i];
  }
  return best;
}

}  // namespace smalti::quant
