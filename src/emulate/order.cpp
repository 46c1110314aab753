#include "emulate/order.h"

#include <algorithm>

namespace smalti::emulate {

void Clock::raise(Track track, int agent, Time time) {
  if (time == 0) return;
  std::vector<Time>& times = tracks_[static_cast<size_t>(track)];
  if (times.size() <= static_cast<size_t>(agent)) times.resize(agent + 1);
  times[agent] = std::max(times[agent], time);
}

void Clock::join(Track track, const std::vector<Time>& other) {
  std::vector<Time>& times = tracks_[static_cast<size_t>(track)];
  if (times.size() < other.size()) times.resize(other.size());
  for (size_t i = 0; i < other.size(); ++i) times[i] = std::max(times[i], other[i]);
}

void Clock::join(const Clock& other) {
  for (size_t track = 0; track < tracks_.size(); ++track) {
    join(static_cast<Track>(track), other.tracks_[track]);
  }
}

void Clock::fence() {
  join(Track::FencedThread, tracks_[static_cast<size_t>(Track::Thread)]);
  join(Track::FencedCopy, tracks_[static_cast<size_t>(Track::Copy)]);
}

bool Clock::covers(const Clock& other, int except) const {
  const std::vector<Time>& times = other.tracks_[static_cast<size_t>(Track::Thread)];
  for (int agent = 0; agent < static_cast<int>(times.size()); ++agent) {
    if (agent != except && at(Track::Thread, agent) < times[agent]) return false;
  }
  return true;
}

WarpOrder::WarpOrder(int first) : first_(first) { seen_.fill(std::make_shared<const Clock>()); }

Mask WarpOrder::sharing(Mask lanes, int lane) const {
  Mask group = 0;
  for (const int other : EachLane(lanes)) {
    if (seen_[other] == seen_[lane]) group |= lane_bit(other);
  }
  return group;
}

template <typename Change>
void WarpOrder::update(Mask lanes, const Change& change) {
  while (lanes != 0) {
    const Mask group = sharing(lanes, first_lane(lanes));
    auto clock = std::make_shared<Clock>(*seen_[first_lane(lanes)]);
    change(*clock);
    adopt(group, std::move(clock));
    lanes &= ~group;
  }
}

void WarpOrder::complete(Track track, int lane, Time time) {
  Time& own = own_[static_cast<size_t>(track)][lane];
  own = std::max(own, time);
}

void WarpOrder::release(Mask lanes, Clock& clock) {
  for (Mask rest = lanes; rest != 0; rest &= ~sharing(rest, first_lane(rest))) {
    clock.join(*seen_[first_lane(rest)]);
  }
  const Time time = tick();
  for (const int lane : EachLane(lanes)) {
    complete(Track::Thread, lane, time);
    for (size_t track = 0; track < kOwnTracks; ++track) {
      clock.raise(static_cast<Track>(track), first_ + lane, own_[track][lane]);
    }
  }
  clock.raise(Track::Matrix, first_, completed(Track::Matrix, 0));
}

void WarpOrder::acquire(Mask lanes, const Clock& clock) {
  update(lanes, [&](Clock& seen) { seen.join(clock); });
}

void WarpOrder::adopt(Mask lanes, const SharedClock& clock) {
  for (const int lane : EachLane(lanes)) seen_[lane] = clock;
}

void WarpOrder::fence(Mask lanes) {
  update(lanes, [](Clock& seen) { seen.fence(); });
  const Time time = tick();
  for (const int lane : EachLane(lanes)) {
    complete(Track::FencedThread, lane, time);
    complete(Track::FencedCopy, lane, completed(Track::Copy, lane));
  }
}

}  // namespace smalti::emulate
