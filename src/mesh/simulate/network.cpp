#include "mesh/simulate/network.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace smalti::mesh {
namespace {

enum PathKind : uint8_t { kRead, kWrite, kSend };

template <typename T>
int place_in(std::vector<T>& pool, std::vector<int>& free, T value) {
  if (free.empty()) {
    pool.push_back(std::move(value));
    return static_cast<int>(pool.size()) - 1;
  }
  const int index = free.back();
  free.pop_back();
  pool[index] = std::move(value);
  return index;
}

}  // namespace

Network::Network(const Mesh& mesh)
    : mesh_(mesh), free_at_(mesh.link_count() + mesh.channel_count()), bytes_(free_at_.size()) {}

void Network::at(double time, Action action) {
  events_.push({time, made_++, nullptr, place_in(actions_, free_actions_, std::move(action))});
}

void Network::run() {
  while (!events_.empty()) {
    const Event event = events_.top();
    events_.pop();
    now_ = event.time;
    if (event.hop != nullptr) {
      cross(event);
      continue;
    }
    const Action action = std::move(actions_[event.index]);
    free_actions_.push_back(event.index);
    action();
  }
}

int Network::begin_message(Action done) {
  return place_in(messages_, free_messages_, {std::move(done)});
}

double Network::delay(int network, Place from, Place to) const {
  const auto [first, second] = mesh_.route(network, from, to);
  return (first.hops + second.hops + 1) * mesh_.hop_cycles;
}

Network::Hop* Network::step(Hop* from, int server) {
  if (from != nullptr) {
    const auto found = std::ranges::find(from->next, server, &Hop::server);
    if (found != from->next.end()) return *found;
  }
  Hop* made = &hops_.emplace_back(Hop{server});
  if (from != nullptr) from->next.push_back(made);
  return made;
}

Network::Hop* Network::walk(Hop* from, int network, Place start, Place end) {
  for (const Leg& leg : mesh_.route(network, start, end)) {
    Place place = leg.from;
    for (int hop = 0; hop < leg.hops; ++hop) {
      from = step(from, mesh_.link(network, place, leg.direction));
      place = mesh_.neighbour(place, leg.direction);
    }
  }
  return step(from, mesh_.link(network, end, Port::Eject));
}

void Network::read_page(int message, double time, int network, int channel, Place core,
                        int64_t bytes) {
  const Place dram = mesh_.channels[channel];
  Path& path = paths_[{kRead, network, core.x, core.y, channel}];
  if (path.first == nullptr) {
    path.first = step(nullptr, mesh_.link_count() + channel);
    walk(step(path.first, mesh_.link(network, dram, Port::Inject)), network, dram, core);
  }
  launch(message, time + delay(network, core, dram), path, bytes);
}

void Network::write_page(int message, double time, int network, Place core, int channel,
                         int64_t bytes) {
  const Place dram = mesh_.channels[channel];
  Path& path = paths_[{kWrite, network, core.x, core.y, channel}];
  if (path.first == nullptr) {
    path.first = step(nullptr, mesh_.link(network, core, Port::Inject));
    Hop* last = step(walk(path.first, network, core, dram), mesh_.link_count() + channel);
    last->reply = delay(network, dram, core);
    assign_lanes(path.first, network, core, dram);
  }
  launch(message, time, path, bytes,
         mesh_.buffer_bytes > 0 ? place_in(worms_, free_worms_, {}) : -1);
}

/// A packet that goes around the edge of a torus changes lane, or a full ring would never move.
void Network::assign_lanes(Hop* first, int network, Place start, Place end) {
  Hop* hop = first;
  const auto assign = [&](bool around) {
    hop->lane = 2 * hop->server + (around ? 1 : 0);
    hop = hop->next.front();
  };
  assign(false);
  for (const Leg& leg : mesh_.route(network, start, end)) {
    Place place = leg.from;
    bool around = false;
    for (int count = 0; count < leg.hops; ++count) {
      const Place next = mesh_.neighbour(place, leg.direction);
      around = around || std::abs(next.x - place.x) + std::abs(next.y - place.y) > 1;
      assign(around);
      place = next;
    }
  }
  assign(false);
}

void Network::send_packet(int message, double time, int network, Place from,
                          const std::vector<Place>& to, int64_t bytes) {
  Path& path = paths_[{kSend + network, from.x, from.y, to.front().x, to.front().y, to.back().x,
                       to.back().y}];
  if (path.first == nullptr) {
    path = {step(nullptr, mesh_.link(network, from, Port::Inject)), static_cast<int>(to.size())};
    for (const Place& end : to)
      walk(path.first, network, from, end)->reply = delay(network, end, from);
  }
  launch(message, time, path, bytes);
}

void Network::launch(int message, double time, const Path& path, int64_t bytes, int worm) {
  messages_[message].arrivals += path.ends;
  events_.push({time, made_++, path.first, message, static_cast<int>(bytes), worm});
}

bool Network::take_lane(const Event& event) {
  if (event.worm < 0 || event.hop->lane < 0) return true;
  Lane& lane = lanes_[event.hop->lane];
  if (lane.held) lane.waiting.push_back(event);
  return !std::exchange(lane.held, true);
}

void Network::pull_tail(const Event& event, double start, double end) {
  std::vector<Hold>& held = worms_[event.worm];
  const bool arrived = event.hop->lane < 0;
  if (!arrived) held.push_back({event.hop->lane, event.bytes});
  for (Hold& hold : held) {
    hold.until = std::max(hold.until, start + (end - start) * real(hold.behind) / event.bytes);
    hold.behind = arrived ? 0 : hold.behind - mesh_.buffer_bytes;
    if (hold.behind <= 0) at(hold.until, [this, lane = hold.lane] { free_lane(lane); });
  }
  std::erase_if(held, [](const Hold& hold) { return hold.behind <= 0; });
  if (arrived) free_worms_.push_back(event.worm);
}

void Network::free_lane(int index) {
  Lane& lane = lanes_[index];
  lane.held = false;
  if (lane.waiting.empty()) return;
  const Event next = lane.waiting.front();
  lane.waiting.pop_front();
  cross(next);
}

void Network::cross(const Event& event) {
  if (!take_lane(event)) return;
  const Hop& hop = *event.hop;
  const bool is_link = hop.server < mesh_.link_count();
  const double start = std::max(now_, free_at_[hop.server]);
  const double end =
      start + (is_link ? event.bytes / mesh_.link_bytes + 1 : event.bytes / mesh_.channel_bytes);
  free_at_[hop.server] = end;
  bytes_[hop.server] += event.bytes;
  if (event.worm >= 0) pull_tail(event, start, end);
  const double onward = is_link ? start + mesh_.hop_cycles : end + mesh_.channel_cycles;
  for (const Hop* next : hop.next)
    events_.push({onward, made_++, next, event.index, event.bytes, event.worm});
  if (!hop.next.empty()) return;
  Message& message = messages_[event.index];
  message.time = std::max(message.time, std::max(onward, end) + hop.reply);
  if (--message.arrivals > 0) return;
  at(message.time, std::move(message.done));
  free_messages_.push_back(event.index);
}

}  // namespace smalti::mesh
