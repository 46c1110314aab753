#include "mesh/plan/model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace smalti::mesh {

/// One prediction.
class Forecast {
 public:
  Forecast(const Model& model, const Placement& placement)
      : model_(model), flow_(model.flow_), mesh_(flow_.setting->mesh()), placement_(placement) {
    levelled_.resize(flow_.counts.size());
    for_each_node(flow_.body, [&](const Node& loop) {
      if (!loop.can_level) return;
      const std::array<bool, 2> sides = placement.levelled(flow_, loop);
      for_each_node(loop.body, [&](const Node& node) { levelled_[node.id] = sides; });
    });
  }

  Prediction run() {
    // The waves of an axis are of three kinds: the first, the last, and those between.
    std::vector<Wave> waves{
        {1, std::vector(flow_.counts.size(), 1.), std::vector<Share>(flow_.transfers.size())}};
    for (size_t axis = 0; axis < flow_.axes.size(); ++axis) {
      const int64_t count = placement_.waves[axis];
      const int64_t core = busiest_core(axis);
      std::vector<Wave> kinds{along(axis, core, 0, 1)};
      if (count > 2) kinds.push_back(along(axis, core, 1, count - 1));
      if (count > 1) kinds.push_back(along(axis, core, count - 1, count));
      std::vector<Wave> crossed;
      for (const Wave& wave : waves) {
        for (const Wave& kind : kinds) crossed.push_back(cross(wave, kind));
      }
      waves = std::move(crossed);
    }
    if (flow_.uneven < 0) {
      for (Wave& wave : waves) wave = cross(wave, per_block());
    }
    Prediction prediction;
    std::vector<Times> times;
    for (const Wave& wave : waves) {
      times.push_back(time(wave));
      prediction.cycles += wave.repeats * times.back().steady();
      prediction.compute_cycles += wave.repeats * times.back().compute;
      for (size_t index = 0; index < flow_.transfers.size(); ++index) {
        const Transfer& transfer = flow_.transfers[index];
        if (transfer.peer.defined()) continue;
        prediction.dram_bytes += wave.repeats * wave.shares[index].tiles *
                                 real(transfer.pages * transfer.page_bytes) * transfer.inside;
      }
    }
    // Whichever stage is the slowest, it neither starts nor ends the kernel.
    const Times& first = times.front();
    const Times& last = times.back();
    const double lead = first.fill - (first.steady() - first.phases);
    prediction.cycles += std::max({std::max(lead, 0.) + last.drain - (last.steady() - last.phases),
                                   last.tail + last.drain - (last.steady() - last.reader),
                                   first.fill + first.head - (first.steady() - first.writer), 0.});
    return prediction;
  }

 private:
  /// A transfer in one wave.
  struct Share {
    double times = 1;  ///< That the busiest core makes it.
    double parts = 1;  ///< The tiles that it then moves to or from DRAM.
    double tiles = 1;  ///< That all the cores move, in the whole wave.
  };

  /// Waves that are alike.
  struct Wave {
    double repeats = 1;
    std::vector<double> runs;  ///< Of each task, on the busiest core.
    std::vector<Share> shares;
  };

  /// In cycles, for a wave or a part of one.
  struct Times {
    double compute = 0;
    double reader = 0;
    double writer = 0;
    double links = 0;
    double phases = 0;  ///< The compute kernel's time, with its waits for the other two.
    double fill = 0;    ///< Until it can start, if nothing is loaded yet.
    double head = 0;    ///< From then to its first store.
    double tail = 0;    ///< From the last load to its end.
    double drain = 0;   ///< From then until all is stored.

    // Of a part only: how often it loads and stores, and how many of those stores fit their
    // buffers.
    double rounds = 0;
    double stores = 0;
    double buffered = 0;

    double steady() const { return std::max({phases, reader, writer, links}); }
  };

  /// A pattern, and the cycles for which each of its senders would keep a link, or a channel, busy.
  struct Flow {
    const LinkLoad* load = nullptr;
    double link = 0;
    double channel = 0;
  };
  using Traffic = std::vector<Flow>;

  static Wave cross(Wave wave, const Wave& other) {
    wave.repeats *= other.repeats;
    for (size_t node = 0; node < wave.runs.size(); ++node) wave.runs[node] *= other.runs[node];
    for (size_t index = 0; index < wave.shares.size(); ++index) {
      wave.shares[index].times *= other.shares[index].times;
      wave.shares[index].parts *= other.shares[index].parts;
      wave.shares[index].tiles *= other.shares[index].tiles;
    }
    return wave;
  }

  Wave per_block() const {
    Wave wave{1, model_.mean_counts_};
    for (const Transfer& transfer : flow_.transfers) {
      wave.shares.push_back({wave.runs[transfer.node], 1, wave.runs[transfer.node]});
    }
    return wave;
  }

  int64_t block(size_t axis, int64_t wave, int64_t core, int64_t member = 0) const {
    return (wave * placement_.cores[axis] + core) * placement_.bundle[axis] + member;
  }
  int64_t members(size_t axis, int64_t wave, int64_t core) const {
    return std::clamp<int64_t>(flow_.axes[axis].extent - block(axis, wave, core), 0,
                               placement_.bundle[axis]);
  }

  int64_t busiest_core(size_t axis) const {
    if (static_cast<int>(axis) != flow_.uneven) return 0;
    std::vector<double> work(placement_.cores[axis]);
    for (int64_t place = 0; place < flow_.axes[axis].extent; ++place) {
      work[place / placement_.bundle[axis] % placement_.cores[axis]] +=
          model_.cycles_by_place_[place];
    }
    return std::ranges::max_element(work) - work.begin();
  }

  /// How often a core runs a Loads node: as often as the longest of the blocks that it keeps step
  /// with.
  double load_count(int node, int64_t wave, int64_t core) const {
    const auto axis = static_cast<size_t>(flow_.uneven);
    const int64_t columns = placement_.spans[axis][0];
    const std::array<bool, 2> levelled = levelled_[node];
    const auto count = [&](int64_t column, int64_t row, int64_t member) {
      const int64_t place = block(
          axis, wave,
          (levelled[1] ? row : core / columns) * columns + (levelled[0] ? column : core % columns),
          member);
      return flow_.count(node, std::min(place, flow_.axes[axis].extent - 1));
    };
    return std::max(count(0, 0, 0),
                    count(columns - 1, placement_.spans[axis][1] - 1, placement_.bundle[axis] - 1));
  }

  /// What one axis contributes to the waves from `first` up to `end`, on average.
  Wave along(size_t axis, int64_t busiest, int64_t first, int64_t end) const {
    const bool uneven = static_cast<int>(axis) == flow_.uneven;
    Wave result{real(end - first), std::vector(flow_.counts.size(), 0.),
                std::vector<Share>(flow_.transfers.size(), {0, 0, 0})};
    if (!uneven) end = first + 1;
    const double weight = 1 / real(end - first);
    const int64_t columns = placement_.spans[axis][0];
    for (int64_t wave = first; wave < end; ++wave) {
      const auto runs = [&](int node, int64_t core) {
        double total = 0;
        for (int64_t member = 0; member < members(axis, wave, core); ++member) {
          total += uneven ? flow_.count(node, block(axis, wave, core, member)) : 1;
        }
        return total;
      };
      for (size_t node = 0; node < result.runs.size(); ++node)
        result.runs[node] += weight * runs(static_cast<int>(node), busiest);
      for (size_t index = 0; index < flow_.transfers.size(); ++index) {
        const Transfer& transfer = flow_.transfers[index];
        const Route& route = placement_.routes[index];
        Share& share = result.shares[index];
        if (has_axis(route.kept_over, axis) && wave > 0) continue;
        const auto times = [&](int64_t core) {
          if (transfer.is_store) return runs(transfer.node, core);
          return members(axis, wave, core) == 0 ? 0
                 : uneven                       ? load_count(transfer.node, wave, core)
                                                : 1;
        };
        const auto parts = [&](int64_t core) {
          return !transfer.is_store && has_axis(transfer.axes, axis)
                     ? real(members(axis, wave, core))
                     : 1;
        };
        share.times += weight * times(busiest);
        share.parts += weight * parts(busiest);
        for (int64_t core = 0; core < placement_.cores[axis]; ++core) {
          if (has_axis(route.shared[0], axis) && core % columns > 0) continue;
          if (has_axis(route.shared[1], axis) && core / columns > 0) continue;
          share.tiles += weight * times(core) * parts(core);
        }
      }
    }
    return result;
  }

  // ---- Links.

  /// The cycles for which the traffic keeps the busiest link or channel busy.
  double bottleneck(const Traffic& traffic) const {
    if (traffic.empty()) return 0;
    busy_.assign(traffic.front().load->senders.size(), 0);
    const auto links = static_cast<size_t>(mesh_.link_count());
    for (const auto& [load, link, channel] : traffic) {
      const auto on_link = static_cast<float>(link);
      const auto on_channel = static_cast<float>(channel);
      for (size_t i = 0; i < links; ++i) busy_[i] += load->senders[i] * on_link;
      for (size_t i = links; i < busy_.size(); ++i) busy_[i] += load->senders[i] * on_channel;
    }
    return *std::ranges::max_element(busy_);
  }

  double link_cycles(double bytes, double packet) const {
    return bytes / mesh_.link_bytes + bytes / packet;
  }

  /// The pages that an average sender moves in the wave.
  double pages(const Wave& wave, int index) const {
    const Transfer& transfer = flow_.transfers[index];
    const double senders =
        real(placement_.used[0]) * placement_.used[1] / placement_.routes[index].group_size();
    return wave.shares[index].tiles / senders * real(transfer.pages) * transfer.inside;
  }

  void add_dram(Traffic& traffic, const Wave& wave, int index, double scale = 1) const {
    const Transfer& transfer = flow_.transfers[index];
    if (transfer.peer.defined() || wave.shares[index].tiles == 0) return;
    const double bytes = pages(wave, index) * real(transfer.page_bytes) * scale;
    traffic.push_back({&model_.links_.dram(placement_, placement_.routes[index], transfer.is_store),
                       link_cycles(bytes, real(transfer.page_bytes)), bytes / mesh_.channel_bytes});
  }

  void add_multicast(Traffic& traffic, int index, double times) const {
    const Route& route = placement_.routes[index];
    if (route.group_size() == 1 || times == 0) return;
    const double bytes = times * real(route.parts * flow_.transfers[index].tile_bytes);
    traffic.push_back({&model_.links_.multicast(placement_, route),
                       link_cycles(bytes, real(mesh_.packet_bytes))});
  }

  /// The cycles in which a core issues and moves the pages of one transfer, with the mesh to
  /// itself.
  double alone(const Wave& wave, int index) const {
    const Transfer& transfer = flow_.transfers[index];
    const double count = wave.shares[index].parts * real(transfer.pages);
    const double page = real(transfer.page_bytes);
    const double whole = count * std::max({mesh_.core.issue_cycles, link_cycles(page, page),
                                           page / mesh_.channel_bytes / mesh_.channel_count()});
    if (!transfer.by_rows) return whole;
    const double squares = wave.shares[index].parts * real(flow_.tilings.at(transfer.tile).count);
    const double runs = squares * kRunsOfRows * mesh_.core.issue_cycles;
    return transfer.is_store ? runs : whole + runs + wave.shares[index].parts * latency(index);
  }

  double latency(int index) const {
    const Transfer& transfer = flow_.transfers[index];
    return model_.links_.dram(placement_, placement_.routes[index], transfer.is_store).round_trip +
           mesh_.channel_cycles + real(transfer.page_bytes) / mesh_.channel_bytes +
           mesh_.core.issue_cycles;
  }

  /// A partial result's way to its peer, with the signals before and after.
  double hand_over(int index) const {
    const double around = real(mesh_.width + mesh_.height) * mesh_.hop_cycles;
    return link_cycles(real(flow_.transfers[index].tile_bytes), real(mesh_.packet_bytes)) + around +
           2 * mesh_.core.issue_cycles;
  }

  struct Round {
    double count = 0;
    double first = 0;  ///< Cycles, while all cores start together.
    double later = 0;
  };

  /// One execution of a Loads node by the reader: DRAM, and then the multicasts.
  Round load_round(const Wave& wave, const Node& node) const {
    Round round;
    for (const int index : node.transfers)
      round.count = std::max(round.count, wave.shares[index].times);
    if (round.count == 0) return round;
    Traffic reads;
    Traffic casts;
    std::vector<const Route*> routes;
    double own = 0;
    double sent = 0;
    double read_wait = 0;
    double cast_wait = 0;
    std::array<int, 2> coupled{1, 1};
    for (const int index : node.transfers) {
      const Route& route = placement_.routes[index];
      if (wave.shares[index].times == 0) continue;
      if (flow_.transfers[index].peer.defined()) {
        cast_wait += hand_over(index);
        continue;
      }
      add_dram(reads, wave, index, 1 / round.count);
      routes.resize(reads.size(), &route);
      add_multicast(casts, index, 1);
      read_wait = std::max(read_wait, latency(index));
      if (route.group_size() == 1) {
        own += alone(wave, index);
        continue;
      }
      sent = placement_.spread_senders ? std::max(sent, alone(wave, index))
                                       : sent + alone(wave, index);
      // The acknowledgement of the data, the announcement, and the next signal.
      cast_wait =
          std::max(cast_wait, 2 * casts.back().load->round_trip + 3 * mesh_.core.issue_cycles);
      for (size_t side = 0; side < 2; ++side)
        coupled[side] = std::max(coupled[side], route.group[side]);
    }
    const double crowded = bottleneck(reads);
    // The senders of one group may crowd a link by themselves.
    Placement group = placement_;
    group.used = coupled;
    for (size_t i = 0; i < reads.size(); ++i)
      reads[i].load = &model_.links_.dram(group, *routes[i], false);
    const double apart = std::max(own + sent, bottleneck(reads));
    const double casting = bottleneck(casts) + cast_wait;
    round.first = read_wait + std::max(own + sent, crowded) + casting;
    // Groups that share no multicast drift apart, and then read while others multicast. Mean value
    // analysis of that closed queue gives the time of a round.
    const double groups = real(placement_.used[0]) * placement_.used[1] / coupled[0] / coupled[1];
    const double service = crowded / groups;
    const double away = read_wait + casting + std::max(apart - service, 0.);
    const double queueing = service * (groups - 1);
    const double free = away + service;
    const double sum = free + queueing;
    round.later = (sum + std::sqrt(sum * sum - 4 * queueing * away)) / 2;
    return round;
  }

  // ---- The pipeline.

  /// Adds up a node at the top of the kernel, and all that it holds.
  Times totals(const Wave& wave, const Node& top, Traffic& traffic) const {
    Times times;
    Traffic own;
    const auto add = [&](const Node& node) {
      times.compute += wave.runs[node.id] * model_.task_cycles_[node.id];
      for (const int index : node.transfers) {
        add_dram(own, wave, index);
        add_multicast(own, index, wave.shares[index].times);
      }
      if (node.kind == Node::Kind::Loads) {
        const Round round = load_round(wave, node);
        times.reader += round.count * round.later;
        if (times.fill == 0) times.fill = round.first;
        times.rounds = std::max(times.rounds, round.count);
        return;
      }
      for (const int index : node.transfers) {
        if (flow_.transfers[index].peer.defined()) continue;
        Traffic stores;
        add_dram(stores, wave, index);
        times.writer += std::max(wave.shares[index].times * (alone(wave, index) + latency(index)),
                                 bottleneck(stores) + latency(index));
        times.stores += wave.shares[index].times;
        times.buffered +=
            std::min(real(placement_.routes[index].entries), wave.shares[index].times);
      }
    };
    add(top);
    for_each_node(top.body, add);
    times.links = bottleneck(own);
    traffic.insert(traffic.end(), own.begin(), own.end());
    return times;
  }

  Times time(const Wave& wave) const {
    Times whole;
    Traffic traffic;
    bool started = false;
    bool stored = false;
    for (const Node& top : flow_.body) {
      const Times part = totals(wave, top, traffic);
      const double rounds = part.rounds;
      const double stores = part.stores;

      double phase = part.compute;
      if (rounds > 0) {
        const bool merges = is_merge(top);
        const double loading = std::max(part.reader, part.writer > 0 ? 0 : part.links);
        if (placement_.depth == 1 || merges) {
          phase += loading - (started || merges ? 0 : part.fill);
        } else if (top.kind != Node::Kind::Loads) {
          // The reader runs ahead by as many rounds as it has buffers, once it has had the time.
          const double ahead = placement_.wave_count > 1 || started ? placement_.depth : 1;
          phase = std::max(phase, loading * (1 - ahead / rounds) + part.compute / rounds);
        }
        if (!started) whole.fill += part.fill;
        started = started || top.kind != Node::Kind::Loads;
        whole.tail = top.kind == Node::Kind::Loads ? 0
                     : merges                      ? whole.tail + phase
                                                   : part.compute / rounds;
      } else {
        whole.tail += part.compute;
      }
      whole.drain = std::max(whole.drain - part.compute, 0.);
      if (stores > 0) {
        // The compute kernel goes on once the stores that are left fit their buffers.
        const double until_written =
            std::max(part.compute / stores + part.writer, part.compute + part.writer / stores);
        const double stalled =
            std::max(phase, until_written - part.writer * part.buffered / stores);
        whole.drain += std::max(until_written - stalled, part.writer / stores);
        whole.tail += stalled - phase;
        phase = stalled;
        if (!stored) whole.head = whole.phases + part.compute / stores;
        stored = true;
      }
      whole.compute += part.compute;
      whole.reader += part.reader;
      whole.writer += part.writer;
      whole.phases += phase;
    }
    whole.links = bottleneck(traffic);
    return whole;
  }

  /// Whether the node receives partial results, which exist only once the core is waiting for them.
  bool is_merge(const Node& top) const {
    bool found = false;
    for_each_node(top.body, [&](const Node& node) {
      found = found ||
              (node.kind == Node::Kind::Loads && flow_.transfers[node.transfers[0]].peer.defined());
    });
    return found;
  }

  const Model& model_;
  const Dataflow& flow_;
  const Mesh& mesh_;
  const Placement& placement_;
  std::vector<std::array<bool, 2>> levelled_;  ///< By node.
  mutable std::vector<float> busy_;
};

Model::Model(const Dataflow& flow, LinkLoads& links)
    : flow_(flow),
      links_(links),
      task_cycles_(flow.counts.size()),
      cycles_by_place_(flow.uneven < 0 ? 1 : flow.axes[flow.uneven].extent) {
  for_each_node(flow.body,
                [&](const Node& node) { task_cycles_[node.id] += node.schedule.cycles; });
  for (size_t node = 0; node < flow.counts.size(); ++node) {
    const std::vector<double>& counts = flow.counts[node];
    mean_counts_.push_back(std::accumulate(counts.begin(), counts.end(), 0.) /
                           real(std::ssize(counts)));
    block_cycles_ += mean_counts_.back() * task_cycles_[node];
    for (size_t place = 0; place < counts.size(); ++place)
      cycles_by_place_[place] += counts[place] * task_cycles_[node];
  }
}

Prediction Model::predict(const Placement& placement) const {
  return Forecast(*this, placement).run();
}

double Model::estimate(const Placement& placement) const {
  const Mesh& mesh = flow_.setting->mesh();
  double compute = block_cycles_;
  for (size_t axis = 0; axis < flow_.axes.size(); ++axis) {
    const int64_t stride = placement.cores[axis] * placement.bundle[axis];
    const int64_t extent = flow_.axes[axis].extent;
    compute *= real(extent / stride * placement.bundle[axis] +
                    std::min(extent % stride, placement.bundle[axis]));
    if (static_cast<int>(axis) != flow_.uneven || block_cycles_ == 0) continue;
    // The busiest core is ahead of the average by half of the change across a wave.
    const double change =
        std::abs(cycles_by_place_.front() - cycles_by_place_.back()) / block_cycles_;
    compute *=
        1 + change / 2 * real(std::min(stride, extent) - placement.bundle[axis]) / real(extent);
  }
  const double dram_rate = mesh.channel_bytes * mesh.channel_count();
  const double wait = mesh.channel_cycles + real(mesh.width + mesh.height) * mesh.hop_cycles;
  const double cores = real(placement.used[0]) * placement.used[1];
  double dram = 0;
  double port = 0;
  double ends = 0;
  for (size_t index = 0; index < flow_.transfers.size(); ++index) {
    const Transfer& transfer = flow_.transfers[index];
    const Route& route = placement.routes[index];
    double times = mean_counts_[transfer.node];
    double tiles = times;
    for (size_t axis = 0; axis < flow_.axes.size(); ++axis) {
      const double waves = has_axis(route.kept_over, axis) ? 1 : real(placement.waves[axis]);
      const auto span = [&](size_t side) {
        return has_axis(route.shared[side], axis) ? 1 : placement.spans[axis][side];
      };
      times *= waves;
      tiles *=
          has_axis(transfer.axes, axis) ? real(flow_.axes[axis].extent) : waves * span(0) * span(1);
    }
    const double tile = real(transfer.pages * transfer.page_bytes);
    const double bytes = tile * real(transfer.is_store ? placement.bundle_size : route.parts);
    const double passes = route.group_size() > 1 ? 2 : 1;
    const double own = passes * (bytes / mesh.link_bytes + wait);
    const double crowded =
        transfer.peer.defined() ? 0 : bytes * cores / route.group_size() / dram_rate;
    if (!transfer.peer.defined()) dram += tiles * tile / dram_rate;
    if (!transfer.is_store) port += times * (passes * bytes / mesh.link_bytes + wait / 2);
    ends += std::max(own, crowded);
  }
  const double traffic = std::max(dram, port);
  // Links fill up before the channels do, so less traffic is better even where compute hides it.
  return ends + (placement.depth == 1
                     ? compute + traffic
                     : std::max(compute, traffic) + std::min(compute, traffic) / 8);
}

}  // namespace smalti::mesh
