// Named barriers, the barriers of a warp and of a cluster, mbarriers, and setmaxnreg.
#include <fmt/format.h>

#include <algorithm>

#include "emulate/cluster.h"

namespace smalti::emulate {
namespace {

constexpr int kMbarrierBytes = 8;
/// An mbarrier counts arrivals and bytes in 20 bits each.
constexpr int64_t kMbarrierLimit = (1 << 20) - 1;

void open(Rendezvous& barrier) {
  const auto clock = std::make_shared<const Clock>(std::move(barrier.clock));
  for (Warp* warp : barrier.waiters) {
    warp->order.adopt(warp->active, clock);
    warp->released = true;
  }
  barrier = {};
}

}  // namespace

bool Cluster::leave_barrier() {
  if (!warp_->released) return false;
  warp_->arrived = warp_->released = false;
  return true;
}

bool Cluster::named_barrier(bool waits) {
  Warp& warp = *warp_;
  if (warp.arrived) return leave_barrier();
  require_whole_warp();
  const int64_t id = uniform_operand(0);
  const int64_t threads = uniform_operand(1);
  if (id < 0 || id >= std::ssize(block().barriers) || threads <= 0 || threads % kWarp != 0) {
    fault(fmt::format("there is no barrier {} for {} threads", id, threads),
          "Barriers are numbered from 0 to 15, and count whole warps.");
  }
  Rendezvous& barrier = block().barriers[id];
  if (barrier.arrived > 0 && barrier.expected != threads) {
    fault(fmt::format("{} take barrier {} to be for {} threads, while it is in use for {}",
                      who(warp.active), id, threads, barrier.expected));
  }
  barrier.expected = static_cast<int>(threads);
  barrier.arrived += kWarp;
  warp.order.release(warp.active, barrier.clock);
  warp.arrived = waits;
  if (waits) barrier.waiters.push_back(&warp);
  if (barrier.arrived == barrier.expected) open(barrier);
  return !waits || leave_barrier();
}

bool Cluster::cluster_barrier() {
  Warp& warp = *warp_;
  const std::string& name = step().instruction->name;
  const bool arrives = name != "cluster.wait";
  if (!warp.arrived) {
    require_whole_warp();
    if (arrives == warp.owes_cluster_wait) {
      fault(fmt::format(fmt::runtime(arrives ? "{} arrive at the cluster's barrier twice in a row"
                                             : "{} wait for the cluster, and have not arrived"),
                        who(warp.active)),
            "Follow each T.cluster_arrive with one T.cluster_wait.");
    }
    if (arrives) {
      if (name != "cluster.meet" && name != "cluster.arrive_relaxed")
        warp.order.release(warp.active, cluster_barrier_.clock);
      warp.owes_cluster_wait = true;
      cluster_barrier_.waiters.push_back(&warp);
      open_cluster_barrier();
    }
    if (name.starts_with("cluster.arrive")) return true;
  }
  warp.arrived = !warp.cluster_opening;
  if (warp.arrived) return false;
  const SharedClock opening = std::exchange(warp.cluster_opening, nullptr);
  // A warp that waits apart from its arrival may know more than it released there.
  arrives ? warp.order.adopt(warp.active, opening) : warp.order.acquire(warp.active, *opening);
  warp.owes_cluster_wait = false;
  return true;
}

void Cluster::open_cluster_barrier() {
  const auto is_missing = [&](const Warp& warp) {
    return warp.step < program_.steps.size() && (!warp.owes_cluster_wait || warp.cluster_opening);
  };
  if (std::ranges::any_of(warps_, is_missing)) return;
  const auto clock = std::make_shared<const Clock>(std::move(cluster_barrier_.clock));
  for (Warp* warp : cluster_barrier_.waiters) warp->cluster_opening = clock;
  cluster_barrier_ = {};
}

void Cluster::warp_barrier() {
  require_whole_warp();
  auto clock = std::make_shared<Clock>();
  warp_->order.release(warp_->active, *clock);
  warp_->order.adopt(warp_->active, std::move(clock));
}

void Cluster::init_mbarriers() {
  const Place place = place_operand(0);
  const Lanes& arrivals = defined_operand(1, "an mbarrier's count");
  check_bounds(place, warp_->active, kMbarrierBytes, kMbarrierBytes);
  for (const int lane : EachLane(warp_->active)) {
    const int64_t count = arrivals.as_int(lane);
    if (count < 1 || count > kMbarrierLimit) {
      fault(fmt::format("an mbarrier cannot count {} arrivals", count));
    }
    touch(place.storage, place.offsets[lane], kMbarrierBytes, lane, Use::Write);
    block().mbarriers[place.storage->offset + place.offsets[lane]] = {
        .counter = std::exchange(mbarrier_counters_, mbarrier_counters_ + 2),
        .arrivals = static_cast<int>(count),
        .pending = static_cast<int>(count),
        .initialiser = warp_->order.first() + lane,
        .init_step = static_cast<int>(warp_->step)};
  }
}

void Cluster::fence_mbarriers() {
  warp_->order.release(warp_->active, cluster_barrier_.clock);
  for (auto& [offset, barrier] : block().mbarriers) {
    const int lane = barrier.initialiser - warp_->order.first();
    if (lane >= 0 && lane < kWarp && (warp_->active & lane_bit(lane)) != 0) barrier.fenced = true;
  }
}

/// Any use of an mbarrier counts as a read of what its initialisation wrote.
Mbarrier& Cluster::mbarrier(const Place& place, int lane, int block) {
  check_bounds(place, lane_bit(lane), kMbarrierBytes, kMbarrierBytes);
  touch(place.storage, place.offsets[lane], kMbarrierBytes, lane, Use::Read, {.block = block});
  BlockState& owner = blocks_[block];
  const int64_t offset = place.storage->offset + place.offsets[lane];
  const auto found = owner.mbarriers.find(offset);
  const int writer =
      owner.cells[offset / Cell::kBytes].writer(static_cast<int>(offset % Cell::kBytes));
  if (found == owner.mbarriers.end() || found->second.init_step != writer) {
    fault(fmt::format("{} is used as an mbarrier by {}, and was overwritten at {}",
                      describe(place.storage, place.offsets[lane]), who(lane_bit(lane)),
                      where(writer)));
  }
  return found->second;
}

int Cluster::remote_block(int64_t block, int lane) const {
  if (block >= 0 && block < std::ssize(blocks_)) return static_cast<int>(block);
  fault(fmt::format("out of bounds: {} names block {} of a cluster of {}", who(lane_bit(lane)),
                    block, blocks_.size()));
}

void Cluster::arrive(Meaning meaning) {
  Warp& warp = *warp_;
  const Place place = place_operand(0);
  const Lanes* second =
      meaning == Meaning::MbarrierArrive ? nullptr : &defined_operand(1, "an mbarrier");
  for (const int lane : EachLane(warp.active)) {
    const bool remote = meaning == Meaning::MbarrierArriveRemote;
    const int rank = remote ? remote_block(second->as_int(lane), lane) : warp.block;
    Mbarrier& barrier = mbarrier(place, lane, rank);
    const auto name = [&] { return describe(place.storage, place.offsets[lane]); };
    if (barrier.pending == 0) settle(barrier);
    if (barrier.pending == 0) {
      fault(
          fmt::format("{} arrives at the mbarrier {} after all {} arrivals of its phase, which "
                      "still waits for {} bytes",
                      who(lane_bit(lane)), name(), barrier.arrivals, barrier.expected_bytes));
    }
    if (second != nullptr && !remote) {
      barrier.expected_bytes += second->as_int(lane);
      if (second->as_int(lane) < 0 || barrier.expected_bytes > kMbarrierLimit) {
        fault(
            fmt::format("the mbarrier {} cannot expect {} bytes", name(), barrier.expected_bytes));
      }
    }
    if (meaning == Meaning::MbarrierExpect) continue;
    if (rank != warp.block) {
      blocks_[rank].obligations[{warp.order.first() + lane, Track::Thread}] = {
          Track::Thread, warp.order.now(), static_cast<int>(warp.step)};
    }
    warp.order.release(lane_bit(lane), barrier.arriving);
    if (--barrier.pending == 0 && barrier.expected_bytes == 0) settle(barrier);
  }
  ++changes_;
}

/// Completes the phase if all its arrivals have been made and all its bytes are on their way.
void Cluster::settle(Mbarrier& barrier) {
  int64_t bytes = 0;
  for (const Mbarrier::Transfer& transfer : barrier.in_flight) bytes += transfer.bytes;
  if (barrier.pending > 0 || bytes < barrier.expected_bytes) return;
  if (bytes > barrier.expected_bytes) {
    fault(
        fmt::format("race: a phase of an mbarrier expects {} bytes, and can end before the {} "
                    "bytes that TMA loads at {} have landed",
                    barrier.expected_bytes, bytes, where(barrier.in_flight.back().step)));
  }
  barrier.arriving.raise(Track::Barrier, barrier.counter, barrier.loads);
  barrier.arriving.raise(Track::Barrier, barrier.counter + 1, barrier.phases.size() + 1);
  barrier.phases.push_back(barrier.arriving);
  barrier.in_flight.clear();
  barrier.expected_bytes = 0;
  barrier.pending = barrier.arrivals;
}

bool Cluster::wait_for_mbarrier() {
  Warp& warp = *warp_;
  const Place place = place_operand(0);
  const Lanes& parities = defined_operand(1, "an mbarrier's parity");
  std::map<const Clock*, Mask> acquired;
  for (const int lane : EachLane(warp.active)) {
    Mbarrier& barrier = mbarrier(place, lane, warp.block);
    const auto parity = static_cast<size_t>(parities[lane]);
    if (parity > 1) {
      fault(fmt::format("{} waits for parity {}, which is neither 0 nor 1", who(lane_bit(lane)),
                        parities.as_int(lane)));
    }
    if (barrier.phases.size() % 2 == parity) settle(barrier);
    if (barrier.phases.size() % 2 == parity) return false;
    // The wait promises no more than the first phase at which the thread could have passed it.
    const Clock& clock = warp.order.clock(lane);
    size_t phases = clock.at(Track::Barrier, barrier.counter + 1);
    while (phases + 1 < barrier.phases.size() && barrier.loads == 0 &&
           clock.covers(barrier.phases[phases], warp.order.first() + lane)) {
      ++phases;
    }
    if (phases % 2 == parity) ++phases;
    if (phases > 0) acquired[&barrier.phases[phases - 1]] |= lane_bit(lane);
  }
  for (const auto& [clock, lanes] : acquired) warp.order.acquire(lanes, *clock);
  return true;
}

bool Cluster::set_register_limit(bool grows) {
  require_whole_warp();
  const auto wanted = static_cast<int>(uniform_operand(0));
  const int more = wanted - warp_->register_limit;
  // Where the threads are so few that each may have all, the assembler gives them only what is
  // asked.
  const bool is_unlimited = grows && warp_->register_limit == 256;
  if (wanted < 24 || wanted > 256 || wanted % 8 != 0 ||
      (grows ? more < 0 && !is_unlimited : more > 0)) {
    fault(fmt::format("{} cannot {} from {} registers to {}", who(warp_->active),
                      grows ? "grow" : "shrink", warp_->register_limit, wanted));
  }
  if (more > block().spare_registers) return false;
  block().spare_registers -= more;
  warp_->register_limit = wanted;
  return true;
}

std::string Cluster::describe_wait() {
  const Instruction* instruction = step().instruction;
  switch (instruction != nullptr ? instruction->meaning : Meaning::Move) {
    case Meaning::BarrierSync: {
      const Rendezvous& barrier = block().barriers.at(uniform_operand(0));
      return fmt::format("barrier {} has {} of {} threads", uniform_operand(0), barrier.arrived,
                         barrier.expected);
    }
    case Meaning::ClusterSync:
      return "waiting for the cluster";
    case Meaning::RegistersGrow:
      return "waiting for registers that no other warp gives up";
    case Meaning::MbarrierWait: {
      const int lane = first_lane(warp_->active);
      const Place place = place_operand(0);
      const Mbarrier& barrier = mbarrier(place, lane, warp_->block);
      int64_t missing = barrier.expected_bytes;
      for (const Mbarrier::Transfer& transfer : barrier.in_flight) missing -= transfer.bytes;
      return fmt::format("waiting for parity {} of {}; its phase {} lacks {} arrivals and {} bytes",
                         operand(1)[lane], describe(place.storage, place.offsets[lane]),
                         barrier.phases.size(), barrier.pending, missing);
    }
    default:
      return "in a loop that changes nothing and never ends";
  }
}

}  // namespace smalti::emulate
