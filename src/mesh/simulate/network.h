// The simulator's links and DRAM channels. Each serves one packet at a time, in the order of their
// arrival; a packet's head goes on to the next link as soon as it has crossed this one.
//
// Writes to DRAM share one virtual channel of each link, and a packet holds it until its tail has
// passed. A router buffers only part of a packet, so one that waits blocks the links behind it.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <queue>

#include "arch/mesh.h"

namespace smalti::mesh {

class Network {
 public:
  using Action = std::function<void()>;

  explicit Network(const Mesh& mesh);

  double now() const { return now_; }
  /// Runs `action` at that time. Events of the same time happen in the order they were made.
  void at(double time, Action action);
  /// Until nothing is left to happen.
  void run();

  /// A message is done once each of its packets has reached every receiver, and that is known at
  /// the core that started it. It must get at least one packet.
  int begin_message(Action done);
  void read_page(int message, double time, int network, int channel, Place core, int64_t bytes);
  void write_page(int message, double time, int network, Place core, int channel, int64_t bytes);
  void send_packet(int message, double time, int network, Place from, const std::vector<Place>& to,
                   int64_t bytes);
  /// How long a packet with no data takes. It has a virtual channel of its own, and never queues.
  double delay(int network, Place from, Place to) const;

  /// What has crossed each link, and then each DRAM channel.
  const std::vector<int64_t>& bytes() const { return bytes_; }

 private:
  /// A link or channel on a packet's way, which branches for a multicast.
  struct Hop {
    int server = 0;
    std::vector<Hop*> next;
    int lane = -1;     ///< The virtual channel that a write must hold.
    double reply = 0;  ///< At an end: the time for the acknowledgement.
  };
  struct Path {
    Hop* first = nullptr;
    int ends = 1;
  };
  struct Event {
    double time = 0;
    uint64_t number = 0;
    const Hop* hop = nullptr;  ///< Null for an action.
    int index = 0;             ///< Of the message or the action.
    int bytes = 0;
    int worm = -1;  ///< For a packet that holds lanes.

    bool operator<(const Event& other) const {
      return time != other.time ? time > other.time : number > other.number;
    }
  };
  struct Message {
    Action done;
    int64_t arrivals = 0;  ///< Still to come.
    double time = 0;
  };

  struct Lane {
    bool held = false;
    std::deque<Event> waiting;
  };
  /// A lane that a packet holds, the bytes that have yet to cross it, and the soonest they can.
  struct Hold {
    int lane = 0;
    int64_t behind = 0;
    double until = 0;
  };

  Hop* step(Hop* from, int server);
  Hop* walk(Hop* from, int network, Place start, Place end);
  void launch(int message, double time, const Path& path, int64_t bytes, int worm = -1);
  void assign_lanes(Hop* first, int network, Place start, Place end);
  bool take_lane(const Event& event);
  void pull_tail(const Event& event, double start, double end);
  void free_lane(int index);
  void cross(const Event& event);

  const Mesh& mesh_;
  double now_ = 0;
  uint64_t made_ = 0;
  std::priority_queue<Event> events_;
  std::vector<Action> actions_;
  std::vector<int> free_actions_;
  std::vector<Message> messages_;
  std::vector<int> free_messages_;
  std::deque<Hop> hops_;
  std::map<std::array<int, 7>, Path> paths_;
  std::vector<std::vector<Hold>> worms_;
  std::vector<int> free_worms_;
  std::map<int, Lane> lanes_;
  std::vector<double> free_at_;
  std::vector<int64_t> bytes_;
};

}  // namespace smalti::mesh
