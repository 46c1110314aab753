// Ranking a short list of an operator's tiles, once for each class of sizes.
#pragma once

#include <algorithm>
#include <bit>
#include <functional>
#include <mutex>

#include "carver/hints.h"

namespace smalti::carver {

inline int64_t power_above(int64_t value) {
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(value));
}

/// Rounds up to one of four sizes in each octave.
inline int64_t size_class(int64_t size) {
  return round_up(std::clamp<int64_t>(size, 1, 1 << 24),
                  std::max<int64_t>(power_above(size) / 8, 1));
}

/// An operator's program, with a list of candidates and the sizes to rank them at.
class Listed : public Schedule {
 public:
  using Make = std::function<Function(const Config&)>;

  Listed(std::vector<Config> list, cost::Sizes sizes, Make make)
      : list_(std::move(list)), sizes_(std::move(sizes)), make_(std::move(make)) {}

  std::vector<Config> candidates(const cost::Model&) const override { return list_; }
  Function program(const Config& config) const override { return make_(config); }
  cost::Sizes sizes() const override { return sizes_; }

 private:
  std::vector<Config> list_;
  cost::Sizes sizes_;
  Make make_;
};

/// The model cannot tell tiles apart that it prices within a twentieth of the best. This orders
/// those, which lead `ranked`, by falling `merit`.
template <typename Tile, typename Seconds, typename Merit>
void break_near_ties(std::vector<Tile>& ranked, Seconds seconds, Merit merit) {
  const auto is_close = [&](const Tile& each) {
    return seconds(each) <= 1.05 * seconds(ranked[0]);
  };
  std::ranges::stable_sort(ranked.begin(), std::ranges::find_if_not(ranked, is_close),
                           std::greater(), merit);
}

/// Among near ties the largest tile leads: it asks least of memory.
inline std::vector<Hint> largest_first(std::vector<Hint> hints) {
  break_near_ties(
      hints, [](const Hint& each) { return each.estimate.seconds; },
      [](const Hint& each) { return each.config.m * each.config.n; });
  return hints;
}

/// Another kernel is compiled only where it is predicted to beat the `usual` one by a tenth.
inline Config best_of(const std::vector<Hint>& hints, const std::optional<Config>& usual = {}) {
  constexpr double kWorthwhile = 1.1;
  if (hints.empty()) throw CompileError({}, "none of the operator's tiles fits this machine");
  for (const Hint& hint : hints) {
    if (hint.config == usual && hint.estimate.seconds <= kWorthwhile * hints[0].estimate.seconds)
      return hint.config;
  }
  return hints[0].config;
}

/// Choices that have been made, by a key. Several threads may call at once.
template <typename Choice>
class Choices {
 public:
  /// Chooses without the lock, which holds up no other call.
  template <typename Choose>
  Choice look_up(const Shape& key, const Choose& choose) {
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = known_.find(key); found != known_.end()) return found->second;
    }
    const Choice choice = choose();
    const std::lock_guard lock(mutex_);
    return known_.try_emplace(key, choice).first->second;
  }

 private:
  std::mutex mutex_;
  std::map<Shape, Choice> known_;
};

}  // namespace smalti::carver
