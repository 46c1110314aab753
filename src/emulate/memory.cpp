// Checked accesses to global memory, shared memory and registers.
#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "emulate/cluster.h"
#include "passes/kept_values.h"

namespace smalti::emulate {
namespace {

/// The lanes that stand for all of `mask`, where every lane has the same offset.
Mask representatives(const Place& place, Mask mask) {
  return place.uniform ? lane_bit(first_lane(mask)) : mask;
}

/// Whether the bytes were different.
bool replace(std::byte* target, const std::byte* value, int bytes) {
  const auto of_size = [&](size_t size) {
    const bool differs = std::memcmp(target, value, size) != 0;
    std::memcpy(target, value, size);
    return differs;
  };
  // A constant size needs no call.
  return bytes == 4 ? of_size(4) : of_size(bytes);
}

/// "writes by TMA", or "wrote by TMA".
std::string action(const Record& record, bool past) {
  constexpr std::array kPresent{"reads it", "writes it", "updates it atomically"};
  constexpr std::array kPast{"read it", "wrote it", "updated it atomically"};
  const std::string verb = (past ? kPast : kPresent)[static_cast<size_t>(record.use)];
  if (record.track == Track::Thread) return verb;
  if (record.track == Track::Copy) return verb + " by cp.async";
  return verb + (record.track == Track::Matrix ? " by wgmma" : " by TMA");
}

}  // namespace

Place Cluster::locate(const Node& element, Mask mask, Lanes* scratch) {
  const Lanes& index = value(*element.args[0], mask, scratch);
  if (const Mask undefined = index.undefined & mask) {
    require_defined(undefined, "an index of " + element.storage->buffer->name);
  }
  Place place;
  place.storage = element.storage;
  place.uniform = index.uniform;
  // Far enough out to fail any bounds check, and not so far as to overflow.
  constexpr int64_t kFar = int64_t{1} << 56;
  const int bytes = element.element.bytes();
  if (index.uniform) {
    place.offsets.fill(std::clamp(index.as_int(0), -kFar, kFar) * bytes);
    return place;
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    place.offsets[lane] = std::clamp(index.as_int(lane), -kFar, kFar) * bytes;
  }
  return place;
}

Place Cluster::place_operand(size_t index) {
  return locate(*step().operands[index], warp_->active, &scratch_[index]);
}

uint64_t Cluster::address_of(const Storage& storage, int64_t offset) const {
  if (storage.scope == Scope::Global) {
    return reinterpret_cast<uintptr_t>(tensors_[storage.number].data) + offset;
  }
  if (storage.scope != Scope::Shared) return storage.offset + offset;
  return static_cast<uint32_t>(kSharedBase + storage.offset + offset);
}

std::string Cluster::describe(const Storage* storage, int64_t offset) const {
  if (storage == nullptr) return fmt::format("shared address {:#x}", kSharedBase + offset);
  const std::string element = fmt::format(
      "element {} of {}", floor_div(offset, storage->buffer->type.bytes()), storage->buffer->name);
  if (storage->scope == Scope::Local) return element;
  return fmt::format("{} ({} address {:#x})", element, scope_name(storage->scope),
                     address_of(*storage, offset));
}

void Cluster::check_bounds(const Place& place, Mask mask, int64_t bytes, int alignment) const {
  if (mask == 0) return;
  const Storage& storage = *place.storage;
  const bool is_tensor = storage.scope == Scope::Global;
  const int64_t begin = is_tensor ? tensors_[storage.number].begin : 0;
  const int64_t end = is_tensor ? tensors_[storage.number].end : storage.bytes;
  const uint64_t start = address_of(storage, 0);
  for (const int lane : EachLane(representatives(place, mask))) {
    const int64_t offset = place.offsets[lane];
    const Mask lanes = place.uniform ? mask : lane_bit(lane);
    if (offset < begin || offset + bytes > end) {
      fault(
          fmt::format("out of bounds: an access of {} bytes by {} is at {}, which has {} elements",
                      bytes, who(lanes), describe(&storage, offset),
                      (end - begin) / storage.buffer->type.bytes()),
          is_tensor ? "" : "Only tensors are guarded at their edges. Keep the index in the tile.");
    }
    if (((start + offset) & (alignment - 1)) != 0) {
      fault(fmt::format("misaligned access: {} is used by {}, and is not a multiple of {} bytes",
                        describe(&storage, offset), who(lanes), alignment));
    }
  }
}

void Cluster::count_traffic(const Place& place, Mask mask, int bytes, Use use) {
  Addresses addresses{};
  const auto start = static_cast<int64_t>(address_of(*place.storage, 0));
  // Tensors on a GPU start at a sector; those of the host need not.
  const bool is_shared = place.storage->scope == Scope::Shared;
  for (const int lane : EachLane(mask)) {
    addresses[lane] = place.offsets[lane] + (is_shared ? start : 0);
  }
  const int64_t total = int64_t{std::popcount(mask)} * bytes;
  Traffic& line = counts();
  if (is_shared) {
    (use == Use::Read ? line.shared_bytes_read : line.shared_bytes_written) += total;
    if (!place.uniform) line.bank_conflicts += bank_conflicts(addresses, mask, bytes);
  } else {
    (use == Use::Read ? line.global_bytes_read : line.global_bytes_written) += total;
    if (!place.uniform) line.uncoalesced_sectors += uncoalesced_sectors(addresses, mask, bytes);
  }
}

std::byte* Cluster::touch(const Storage* storage, int64_t offset, int64_t bytes, int lane, Use use,
                          const Route& route, const std::byte* value) {
  const bool is_shared = storage == nullptr || storage->scope == Scope::Shared;
  BlockState& owner = route.block < 0 ? block() : blocks_[route.block];
  const int64_t start = is_shared ? offset + (storage != nullptr ? storage->offset : 0)
                                  : static_cast<int64_t>(address_of(*storage, offset));
  std::byte* data =
      is_shared ? owner.shared.data() + start : tensors_[storage->number].data + offset;
  if (!is_shared) {
    const Tensor& tensor = tensors_[storage->number];
    if (!tensor.is_contended) return data;
    if (tensor.stored != nullptr && use != Use::Read) std::memset(tensor.stored + offset, 1, bytes);
  }
  const bool counted = route.barrier != nullptr;
  Record access{.use = use,
                .track = route.track,
                .first = static_cast<uint16_t>(warp_->order.first()),
                .counter = static_cast<uint16_t>(counted ? route.barrier->counter : 0),
                .lanes = lane_bit(lane),
                .time = counted ? route.barrier->loads : warp_->order.now(),
                .step = static_cast<int>(warp_->step),
                .storage = storage != nullptr ? storage->number : -1};
  for (int64_t done = 0; done < bytes;) {
    const auto first = static_cast<int>((start + done) % Cell::kBytes);
    const auto count = static_cast<int>(std::min<int64_t>(Cell::kBytes - first, bytes - done));
    access.bytes = static_cast<uint16_t>(((1U << count) - 1) << first);
    const bool unchanged = value != nullptr && std::memcmp(data + done, value + done, count) == 0;
    const int64_t index = (start + done) / Cell::kBytes;
    if (is_shared || storage->watched) {
      Cell& cell = is_shared ? owner.cells[index] : global_cells_[index];
      if (const auto hazard =
              cell.access(access, warp_->order, is_shared, unchanged ? 0xffff : 0)) {
        report(*hazard, access, storage, offset + done - first + hazard->byte);
      }
    }
    if (!is_shared && !is_loading_early_)
      check_other_blocks(*storage, offset + done, access, !unchanged);
    done += count;
  }
  // A thread's plain accesses carry undefined values along. No other access can.
  if (is_shared && !owner.undefined.empty() &&
      (route.track != Track::Thread || use == Use::Atomic)) {
    for (int64_t byte = start; byte < start + bytes; ++byte) {
      if (use != Use::Write && owner.undefined[byte]) {
        require_defined(lane_bit(lane), describe(storage, offset + byte - start));
      }
      owner.undefined[byte] = false;
    }
  }
  return data;
}

Mask Cluster::read_together(const Place& place, Mask mask, int bytes) {
  const Mask alike = warp_->order.sharing(mask, first_lane(mask));
  for (Mask rest = alike; rest != 0;) {
    const int64_t offset = place.offsets[first_lane(rest)];
    Mask group = 0;
    for (const int lane : EachLane(rest)) group |= Mask{place.offsets[lane] == offset} << lane;
    if (std::has_single_bit(group)) break;
    rest &= ~group;
    const int64_t start = place.storage->offset + offset;
    const Record access{.bytes = static_cast<uint16_t>(((1U << bytes) - 1) << start % Cell::kBytes),
                        .first = static_cast<uint16_t>(warp_->order.first()),
                        .lanes = group,
                        .time = warp_->order.now(),
                        .step = static_cast<int>(warp_->step),
                        .storage = place.storage->number};
    if (!block().cells[start / Cell::kBytes].access(access, warp_->order, true, 0)) mask &= ~group;
  }
  return mask;
}

void Cluster::report(const Hazard& hazard, const Record& access, const Storage* storage,
                     int64_t offset) const {
  const std::string place = describe(storage, offset);
  const Instruction* instruction = step().instruction;
  const std::string present =
      fmt::format("{} {}{}", who(access.lanes), action(access, false),
                  instruction != nullptr ? " (" + instruction->name + ")" : "");
  if (hazard.kind == Hazard::Kind::NeverWritten) {
    fault(fmt::format("{} was never written, and {}", place, present),
          "Tiles start undefined: fill all of the part that is read.");
  }
  const Record& earlier = hazard.earlier;
  std::string past = fmt::format("{} {} at {}", who(earlier.first, earlier.lanes),
                                 action(earlier, true), where(earlier.step));
  if (earlier.storage != access.storage && std::min(earlier.storage, access.storage) >= 0) {
    past += ", as part of " + program_.storages[earlier.storage].buffer->name;
  }
  if (hazard.kind == Hazard::Kind::MissingFence) {
    fault(fmt::format("missing proxy fence for {}: {}, and {}", place, present, past),
          "Only a proxy fence orders an ordinary access before TMA and wgmma.");
  }
  fault(fmt::format("race on {}: {}, and {}", place, present, past),
        earlier.track == Track::Thread
            ? "Nothing orders the two. Put a barrier between them."
            : "The earlier access is asynchronous. Wait for it, then order the threads.");
}

void Cluster::use_registers(const Place& place, Mask mask, int64_t bytes, Use use) {
  Warp& warp = *warp_;
  const Time completed = warp.order.completed(Track::Matrix, 0);
  for (const int lane : EachLane(representatives(place, mask))) {
    const int64_t start = place.storage->offset + place.offsets[lane];
    for (int64_t word = start / 4; word * 4 < start + bytes; ++word) {
      RegisterUse& known = warp.register_uses[word];
      if (known.matrix_written > completed || (use != Use::Read && known.matrix_read > completed)) {
        fault(
            fmt::format("race on {}: it is {} by {} while the wgmma at {} is in flight",
                        describe(place.storage, word * 4 - place.storage->offset),
                        use == Use::Read ? "read" : "written", who(mask), where(known.matrix_step)),
            "Commit the wgmma and wait for it first.");
      }
      (use == Use::Read ? known.read : known.written) = warp.order.now();
    }
  }
}

Mask Cluster::undefined_lanes(const Place& place, Mask mask, int64_t bytes) const {
  const bool in_registers = place.storage->scope == Scope::Local;
  const std::vector<bool>& shared = blocks_[warp_->block].undefined;
  if (!in_registers && (place.storage->scope != Scope::Shared || shared.empty())) return 0;
  Mask undefined = 0;
  for (const int lane : EachLane(representatives(place, mask))) {
    const int64_t start = place.storage->offset + place.offsets[lane];
    const Mask lanes = place.uniform ? mask : lane_bit(lane);
    for (int64_t byte = start; byte < start + bytes; ++byte) {
      undefined |= in_registers ? lanes & ~warp_->defined[byte] : shared[byte] ? lanes : 0;
    }
  }
  return undefined;
}

void Cluster::set_defined(const Place& place, Mask mask, int64_t bytes, Mask undefined) {
  const bool in_registers = place.storage->scope == Scope::Local;
  std::vector<bool>& shared = block().undefined;
  if (!in_registers && (undefined & mask) == 0 && shared.empty()) return;
  if (!in_registers) shared.resize(block().shared.size());
  for (const int lane : EachLane(representatives(place, mask))) {
    const int64_t start = place.storage->offset + place.offsets[lane];
    const Mask lanes = place.uniform ? mask : lane_bit(lane);
    for (int64_t byte = start; byte < start + bytes; ++byte) {
      if (in_registers) {
        warp_->defined[byte] = (warp_->defined[byte] & ~lanes) | (lanes & ~undefined);
      } else {
        shared[byte] = (lanes & undefined) != 0;
      }
    }
  }
}

std::array<std::byte*, kWarp> Cluster::read(const Place& place, Mask mask, int bytes) {
  check_bounds(place, mask, bytes, bytes);
  std::array<std::byte*, kWarp> sources;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  if (place.storage->scope == Scope::Local) {
    use_registers(place, mask, bytes, Use::Read);
    if (place.storage->loads_early) use_early_load(place, mask, bytes);
    for (const int lane : EachLane(mask)) {
      sources[lane] = warp_->registers_of(lane) + place.storage->offset + place.offsets[lane];
    }
    return sources;
  }
  count_traffic(place, mask, bytes, Use::Read);
  if (place.storage->scope == Scope::Shared && mask != 0) {
    std::byte* tile = block().shared.data() + place.storage->offset;
    for (const int lane : EachLane(mask)) sources[lane] = tile + place.offsets[lane];
    mask = read_together(place, mask, bytes);
  }
  for (const int lane : EachLane(mask)) {
    sources[lane] = touch(place.storage, place.offsets[lane], bytes, lane, Use::Read);
  }
  return sources;
}

void Cluster::write(const Place& place, Mask mask, int bytes, const std::byte* values,
                    size_t stride, Mask undefined) {
  check_bounds(place, mask, bytes, bytes);
  const Storage& storage = *place.storage;
  if (storage.scope == Scope::Local) {
    use_registers(place, mask, bytes, Use::Write);
    if (storage.loads_early) note_early_load(place, nullptr, mask, bytes);
  } else {
    count_traffic(place, mask, bytes, Use::Write);
  }
  if (storage.scope != Scope::Global) {
    set_defined(place, mask, bytes, undefined);
  } else if (const Mask lanes = undefined & mask;
             lanes != 0 && !storage.buffer->name.ends_with(kKeptSuffix)) {
    require_defined(lanes, describe(&storage, place.offsets[first_lane(lanes)]));
  }
  for (const int lane : EachLane(mask)) {
    const std::byte* value = values + lane * stride;
    std::byte* target =
        storage.scope == Scope::Local
            ? warp_->registers_of(lane) + storage.offset + place.offsets[lane]
            : touch(&storage, place.offsets[lane], bytes, lane, Use::Write, {}, value);
    changes_ += replace(target, value, bytes) ? 1 : 0;
  }
}

}  // namespace smalti::emulate
