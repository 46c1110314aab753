// Chooses each group's scale and zero point from its least and greatest values, searches for a
// better scale, and rounds.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "ir/error.h"
#include "quant/scale_search.h"
#include "quant/weight.h"
#include "runtime/thread_pool.h"

namespace smalti::quant {
namespace {

/// Always holds zero.
struct Extremes {
  float low = 0;
  float high = 0;

  void add(std::span<const float> values) {
    for (const float value : values) {
      low = std::min(low, value);
      high = std::max(high, value);
    }
  }
  float furthest() const { return high >= -low ? high : low; }
};

/// The two largest of four values, as ascending positions.
std::array<uint8_t, 2> largest_two(const float* four) {
  std::array<uint8_t, 4> places{0, 1, 2, 3};
  std::ranges::sort(places, {}, [&](uint8_t i) { return std::pair(-std::fabs(four[i]), i); });
  return {std::min(places[0], places[1]), std::max(places[0], places[1])};
}

class Quantiser {
 public:
  Quantiser(std::span<const float> values, Weight& weight, double limit)
      : values_(values),
        weight_(weight),
        limit_(limit),
        format_(weight.format),
        levels_(format_.levels()),
        rounder_(format_),
        is_integer_(format_.type.is_integer() && format_.table.empty()),
        squares_(weight.all_rows()),
        errors_(weight.all_rows()),
        largest_(weight.all_rows()) {}

  Loss run(bool searches) {
    const std::vector<Extremes> ranges = for_each_scale(find_extremes());
    choose_scales(ranges);
    if (searches) {
      const ScaleSearch search(weight_, limit_);
      format_.group == kPerTensor ? search_tensors(search, ranges) : search_groups(search, ranges);
    }
    parallel_for(weight_.all_rows(), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) round_row(row);
    });
    const double total = std::accumulate(squares_.begin(), squares_.end(), 0.0);
    const double error = std::accumulate(errors_.begin(), errors_.end(), 0.0);
    return {total > 0 ? std::sqrt(error / total) : 0, std::ranges::max(largest_)};
  }

  void run_for_scales(std::span<const float> extremes) {
    std::vector<Extremes> found(extremes.size() / 2);
    for (size_t i = 0; i < found.size(); ++i) found[i].add(extremes.subspan(2 * i, 2));
    choose_scales(for_each_scale(std::move(found)));
  }

 private:
  /// A row as it is stored: in order and, if sparse, without what is dropped.
  struct Row {
    std::vector<float> values;
    std::vector<uint8_t> positions;
    std::vector<float> dropped;
  };

  Row stored_row(int64_t row) const {
    const std::span source = values_.subspan(row * weight_.columns, weight_.columns);
    std::vector<float> all(source.begin(), source.end());
    for (size_t i = 0; i < weight_.order.size(); ++i) all[i] = source[weight_.order[i]];
    if (!format_.is_sparse) return {std::move(all)};
    all.resize(2 * weight_.codes.columns);
    Row kept;
    for (size_t i = 0; i < all.size(); i += 4) {
      for (const uint8_t place : largest_two(&all[i])) {
        kept.positions.push_back(place);
        kept.values.push_back(std::exchange(all[i + place], 0.0F));
      }
    }
    kept.dropped = std::move(all);
    return kept;
  }

  std::span<const float> group_of(const Row& row, int64_t group) const {
    const int64_t whole = weight_.group_length();
    const int64_t length = format_.is_sparse ? round_up(whole, 4) / 2 : whole;
    const std::span rest = std::span(row.values).subspan(group * length);
    return rest.first(std::min<size_t>(length, rest.size()));
  }

  std::vector<Extremes> find_extremes() const {
    const int64_t groups = weight_.groups();
    std::vector<Extremes> found(weight_.all_rows() * groups);
    parallel_for(weight_.all_rows(), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const std::span source = values_.subspan(row * weight_.columns, weight_.columns);
        const auto bad = std::ranges::find_if(source, [](float x) { return !std::isfinite(x); });
        if (bad != source.end()) {
          throw ArgumentError(fmt::format("the weight holds {} in row {}, column {}",
                                          std::isnan(*bad) ? "NaN" : "infinity", row,
                                          bad - source.begin()));
        }
        const Row stored = stored_row(row);
        for (int64_t i = 0; i < groups; ++i) found[row * groups + i].add(group_of(stored, i));
      }
    });
    return found;
  }

  std::vector<Extremes> for_each_scale(std::vector<Extremes> found) const {
    if (format_.group != kPerTensor) return found;
    std::vector<Extremes> merged(weight_.experts);
    for (int64_t row = 0; row < weight_.all_rows(); ++row) {
      merged[weight_.scale_row(row)].add(std::array{found[row].low, found[row].high});
    }
    return merged;
  }

  /// The least scale at which nothing saturates, where the levels have both signs.
  double ideal_scale(Extremes range) const {
    if (format_.has_zeros)
      return (double{range.high} - range.low) / (rounder_.highest() - rounder_.lowest());
    const double reach = std::max(rounder_.highest(), -rounder_.lowest());
    const bool is_lopsided = rounder_.highest() <= 0 || rounder_.lowest() >= 0;
    return std::max(range.high, -range.low) /
           (is_lopsided ? reach : std::min(rounder_.highest(), -rounder_.lowest()));
  }

  float stored_scale(Extremes range) const {
    const DataType type = format_.scale_type;
    const double ideal = ideal_scale(range) / weight_.factor;
    if (type == kFloat8E8M0 && format_.type.is_float()) {
      // The OCP's rule for microscaling: the largest value gets the type's top exponent.
      const float size = std::max({range.high, -range.low, 0x1p-127F});
      return std::ldexp(1.0F, std::max(std::ilogb(size) - std::ilogb(rounder_.highest()), -127));
    }
    Scalar scale = Scalar::from_double(type, ideal);
    // NVFP4 rounds its scales to nearest, and lets the largest value saturate.
    if (type != kFloat8E4M3 && scale.as_double() < ideal) ++scale.bits;
    // Where a larger scale would take the extreme value out of its type, that saturates instead.
    const double extreme = std::max(range.high, -range.low);
    if (type != kFloat8E8M0 && scale.bits > 0 && extreme * scale.as_double() > limit_ * ideal)
      --scale.bits;
    if (!std::isfinite(scale.as_double()))
      throw ArgumentError("a scale is too large for " + type.name());
    return static_cast<float>(scale.as_double());
  }

  void choose_scales(const std::vector<Extremes>& ranges) {
    if (format_.scale_type == kFloat8E4M3) {
      double widest = 0;
      for (const Extremes range : ranges) widest = std::max(widest, ideal_scale(range));
      const auto factor = static_cast<float>(widest / highest_value(kFloat8E4M3).as_double());
      weight_.factor = factor > 0 ? factor : 1;
    }
    parallel_for(weight_.scale_rows(), [&](int64_t begin, int64_t end) {
      std::vector<uint8_t> zeros(weight_.zeros.columns);
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t group = 0; group < weight_.groups(); ++group) {
          const int64_t at = row * weight_.groups() + group;
          const double scale =
              double{weight_.scales[at] = stored_scale(ranges[at])} * weight_.factor;
          if (format_.has_zeros)
            zeros[group] = rounder_(rounder_.lowest() - (scale > 0 ? ranges[at].low / scale : 0));
        }
        weight_.zeros.write_row(row, zeros);
      }
    });
  }

  /// The level of each group's zero point.
  std::vector<double> zeros_of(int64_t row) const {
    std::vector<uint8_t> codes(weight_.zeros.columns);
    weight_.zeros.read_row(weight_.scale_row(row), codes);
    std::vector<double> zeros(weight_.groups());
    std::ranges::transform(codes, zeros.begin(), [&](uint8_t code) { return levels_[code]; });
    return zeros;
  }

  void search_groups(const ScaleSearch& search, const std::vector<Extremes>& ranges) {
    const int64_t groups = weight_.groups();
    parallel_for(weight_.all_rows(), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const Row stored = stored_row(row);
        const std::vector<double> zeros = zeros_of(row);
        for (int64_t group = 0; group < groups; ++group) {
          float& scale = weight_.scales[row * groups + group];
          for (int round = 0; round < search.rounds(); ++round) {
            const auto trials =
                search.trials(round, scale, ranges[row * groups + group].furthest());
            ScaleSearch::Errors errors{};
            search.add_errors(group_of(stored, group), zeros[group], trials, errors);
            scale = ScaleSearch::winner(trials, errors, scale);
          }
        }
      }
    });
  }

  void search_tensors(const ScaleSearch& search, const std::vector<Extremes>& ranges) {
    for (int64_t expert = 0; expert < weight_.experts; ++expert) {
      const int64_t first = expert * weight_.rows;
      const double zero = zeros_of(first)[0];
      float& scale = weight_.scales[expert];
      for (int round = 0; round < search.rounds(); ++round) {
        const auto trials = search.trials(round, scale, ranges[expert].furthest());
        std::vector<ScaleSearch::Errors> by_row(weight_.rows);
        parallel_for(weight_.rows, [&](int64_t begin, int64_t end) {
          for (int64_t row = begin; row < end; ++row)
            search.add_errors(stored_row(first + row).values, zero, trials, by_row[row]);
        });
        ScaleSearch::Errors errors{};
        for (const auto& own : by_row)
          std::ranges::transform(errors, own, errors.begin(), std::plus());
        scale = ScaleSearch::winner(trials, errors, scale);
      }
    }
  }

  /// The code that is nearest to `steps`, among those whose values do not overflow.
  uint8_t code_within(double steps, double zero, double scale) const {
    const auto distance = [&](float level) {
      const bool is_finite = std::fabs((level - zero) * scale) <= limit_;
      return std::pair(!is_finite, is_finite ? std::fabs(level - zero - steps) : 0);
    };
    return static_cast<uint8_t>(std::ranges::min_element(levels_, {}, distance) - levels_.begin());
  }

  void round_row(int64_t row) {
    const Row stored = stored_row(row);
    const std::vector<double> zeros = zeros_of(row);
    std::vector<uint8_t> codes(stored.values.size());
    double squares = 0;
    double errors = 0;
    double largest = 0;
    const auto count = [&](double value, double error) {
      squares += value * value;
      errors += error * error;
      largest = std::max(largest, std::fabs(error));
    };
    const double lowest = rounder_.lowest();
    const double highest = rounder_.highest();
    const int first_code = rounder_(lowest);
    const int mask = (1 << format_.type.bits) - 1;
    uint8_t* next = codes.data();
    for (int64_t group = 0; group < weight_.groups(); ++group) {
      const double scale =
          double{weight_.scales[weight_.scale_row(row) * weight_.groups() + group]} *
          weight_.factor;
      const double zero = zeros[group];
      for (const float value : group_of(stored, group)) {
        const double steps = scale != 0 ? value / scale : 0;
        // Adding and taking away 1.5 × 2^52 rounds to nearest even, without a call.
        const double whole = std::clamp(steps, -512.0, 512.0) + 0x1.8p52 - 0x1.8p52;
        const auto above = static_cast<int>(std::clamp(whole + zero, lowest, highest) - lowest);
        uint8_t code = is_integer_ ? (first_code + above) & mask : rounder_(steps);
        if (std::fabs((levels_[code] - zero) * scale) > limit_)
          code = code_within(steps, zero, scale);
        *next++ = code;
        count(value, static_cast<float>((levels_[code] - zero) * scale) - double{value});
      }
    }
    for (const float value : stored.dropped) count(value, value);
    weight_.codes.write_row(row, codes);
    weight_.positions.write_row(row, stored.positions);
    squares_[row] = squares;
    errors_[row] = errors;
    largest_[row] = largest;
  }

  std::span<const float> values_;
  Weight& weight_;
  double limit_;
  const Format& format_;
  std::vector<float> levels_;
  Rounder rounder_;
  bool is_integer_;
  std::vector<double> squares_;  ///< By row, as are the next two.
  std::vector<double> errors_;
  std::vector<double> largest_;
};

}  // namespace

Rounder::Rounder(const Format& format) {
  const std::vector<float> levels = format.levels();
  for (size_t code = 0; code < levels.size(); ++code) {
    if (std::isfinite(levels[code])) codes_.push_back(code);
  }
  std::ranges::stable_sort(codes_, {}, [&](uint8_t code) {
    return std::pair(levels[code], !std::signbit(levels[code]));
  });
  for (const uint8_t code : codes_) {
    if (!levels_.empty()) borders_.push_back((levels_.back() + levels[code]) / 2);
    levels_.push_back(levels[code]);
  }
}

uint8_t Rounder::operator()(double value) const {
  // A search without branches, since none could be predicted.
  size_t below = 0;
  for (size_t step = std::bit_floor(borders_.size()); step > 0; step /= 2) {
    below += borders_[std::min(below + step, borders_.size()) - 1] < value ? step : 0;
  }
  below = std::min(below, borders_.size());
  if (below == borders_.size() || borders_[below] != value) return codes_[below];
  const bool goes_up = levels_[below] == value ? !std::signbit(value) : codes_[below] % 2 != 0;
  return codes_[below + (goes_up ? 1 : 0)];
}

Loss quantize(std::span<const float> values, Weight& weight, double limit, bool searches) {
  weight.check_order();
  return Quantiser(values, weight, limit).run(searches);
}

void choose_scales(std::span<const float> extremes, Weight& weight, double limit) {
  Quantiser({}, weight, limit).run_for_scales(extremes);
}

}  // namespace smalti::quant
