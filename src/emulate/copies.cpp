// The instructions that move data: vectors, ldmatrix and stmatrix, cp.async and TMA.
#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "emulate/cluster.h"
#include "interpret/semantics.h"

namespace smalti::emulate {
namespace {

constexpr int kPiece = 16;
constexpr int kRows = 8;

/// Up to 16 bytes for each lane.
using Vectors = std::array<std::byte, size_t{kWarp} * kPiece>;

void add_elements(DataType type, std::byte* target, const std::byte* values, int64_t bytes) {
  for (int64_t byte = 0; byte < bytes; byte += type.bytes()) {
    interpret::write_element(
        target + byte, interpret::combine(Op::Add, interpret::read_element(type, target + byte),
                                          interpret::read_element(type, values + byte)));
  }
}

Place shifted(Place place, int64_t bytes) {
  for (int64_t& offset : place.offsets) offset += bytes;
  return place;
}

}  // namespace

void Cluster::move() {
  const int bytes = step().instruction->bytes;
  Mask mask = warp_->active;
  if (step().operands.size() > 2) mask &= defined_operand(2, "a condition").nonzero();
  if (mask == 0) return;
  const Place destination = place_operand(0);
  const Place source = place_operand(1);
  is_loading_early_ = destination.storage->loads_early;
  const std::array<std::byte*, kWarp> sources = read(source, mask, bytes);
  is_loading_early_ = false;
  Vectors values;
  for (const int lane : EachLane(mask)) std::memcpy(&values[lane * kPiece], sources[lane], bytes);
  if (undefined_lanes(source, mask, bytes) == 0) {
    write(destination, mask, bytes, values.data(), kPiece, 0);
    if (destination.storage->loads_early) note_early_load(destination, &source, mask, bytes);
    return;
  }
  std::array<Mask, kPiece> undefined{};
  Mask any = 0;
  for (int byte = 0; byte < bytes; ++byte) {
    any |= undefined[byte] = undefined_lanes(shifted(source, byte), mask, 1);
  }
  write(destination, mask, bytes, values.data(), kPiece, any);
  if (destination.storage->scope == Scope::Global) return;
  for (int byte = 0; byte < bytes; ++byte) {
    set_defined(shifted(destination, byte), mask, 1, undefined[byte]);
  }
}

void Cluster::convert_pair() {
  const DataType type = step().instruction->operands[0].type;
  const Mask mask = warp_->active;
  const Place destination = place_operand(0);
  check_bounds(destination, mask, int64_t{2} * type.bytes(), 2 * type.bytes());
  const std::array halves{&operand(1), &operand(2)};
  for (int half = 0; half < 2; ++half) {
    Vectors values;
    for (const int lane : EachLane(mask)) {
      interpret::write_element(&values[lane * kPiece],
                               interpret::convert(type, {kFloat32, (*halves[half])[lane]}));
    }
    write(shifted(destination, int64_t{half} * type.bytes()), mask, type.bytes(), values.data(),
          kPiece, halves[half]->undefined);
  }
}

void Cluster::compute_word() {
  const Place destination = place_operand(0);
  const Lanes& a = operand(1);
  const Lanes& b = operand(2);
  const Lanes& c = operand(3);
  std::array<uint32_t, kWarp> words{};
  for (const int lane : EachLane(warp_->active)) {
    words[lane] = step().instruction->formula(a[lane], b[lane], c[lane]);
  }
  write(destination, warp_->active, 4, reinterpret_cast<const std::byte*>(words.data()), 4,
        a.undefined | b.undefined | c.undefined);
}

void Cluster::elect() {
  require_whole_warp();
  const Place chosen = place_operand(0);
  check_bounds(chosen, warp_->active, 4, 4);
  Vectors values{};
  interpret::write_element(values.data(), Scalar::from_int(kUInt32, 1));
  write(chosen, warp_->active, 4, values.data(), kPiece, 0);
}

void Cluster::vector_add() {
  const int bytes = step().instruction->bytes;
  const DataType type = step().instruction->operands[0].type;
  const Mask mask = warp_->active;
  const Place destination = place_operand(0);
  const Place source = place_operand(1);
  check_bounds(destination, mask, bytes, bytes);
  check_bounds(source, mask, bytes, 4);
  use_registers(source, mask, bytes, Use::Read);
  require_defined(undefined_lanes(source, mask, bytes), "an atomic");
  count_traffic(destination, mask, bytes, Use::Atomic);
  for (const int lane : EachLane(mask)) {
    add_elements(type,
                 touch(destination.storage, destination.offsets[lane], bytes, lane, Use::Atomic),
                 warp_->registers_of(lane) + source.storage->offset + source.offsets[lane], bytes);
  }
  ++changes_;
}

void Cluster::move_matrices(bool loads) {
  require_whole_warp();
  if (warp_->live != kAllLanes) fault(step().instruction->name + " needs a warp of 32 threads");
  const int bytes = step().instruction->bytes;
  const int matrices = bytes / 4;
  const Mask givers = kAllLanes >> (kWarp - kRows * matrices);
  const Place first = place_operand(0);
  const Place second = place_operand(1);
  const Place& registers = loads ? first : second;
  const Place& rows = loads ? second : first;
  check_bounds(registers, kAllLanes, bytes, 4);
  use_registers(registers, kAllLanes, bytes, loads ? Use::Write : Use::Read);
  check_bounds(rows, givers, kPiece, kPiece);
  const Use use = loads ? Use::Read : Use::Write;
  count_traffic(rows, givers, kPiece, use);
  const bool is_defined = loads ? undefined_lanes(rows, givers, kPiece) == 0
                                : undefined_lanes(registers, kAllLanes, bytes) == 0;
  set_defined(loads ? registers : rows, loads ? kAllLanes : givers, loads ? bytes : kPiece, 0);
  // An element is accessed by the lane that holds it, not by the one that names its row.
  const bool transposed = step().instruction->transposed;
  const int run = transposed ? 2 : 4;
  for (int lane = 0; lane < kWarp; ++lane) {
    std::byte* held =
        warp_->registers_of(lane) + registers.storage->offset + registers.offsets[lane];
    for (int byte = 0; byte < bytes; byte += run, held += run) {
      int row = lane / 4;
      int column = lane % 4 * 2 + byte / 2 % 2;
      if (transposed) std::swap(row, column);
      const int64_t offset = rows.offsets[byte / 4 * kRows + row] + 2 * column;
      std::byte* cell = touch(rows.storage, offset, run, lane, use, {}, loads ? nullptr : held);
      std::memcpy(loads ? held : cell, loads ? cell : held, run);
      for (int i = 0; i < run && !is_defined; ++i) {
        std::array ends{rows, shifted(registers, byte + i)};
        ends[0].offsets[lane] = offset + i;
        const Mask own = lane_bit(lane);
        set_defined(ends[loads ? 1 : 0], own, 1, undefined_lanes(ends[loads ? 0 : 1], own, 1));
      }
    }
  }
  ++changes_;
}

void Cluster::move_remote() {
  const int bytes = step().instruction->bytes;
  const Mask mask = warp_->active;
  const Place destination = place_operand(0);
  const Place source = place_operand(1);
  const Lanes& blocks = defined_operand(2, "a block of the cluster");
  const std::array<std::byte*, kWarp> values = read(source, mask, bytes);
  require_defined(undefined_lanes(source, mask, bytes), "what is sent to another block");
  check_bounds(destination, mask, bytes, bytes);
  count_traffic(destination, mask, bytes, Use::Write);
  for (const int lane : EachLane(mask)) {
    const int rank = remote_block(blocks.as_int(lane), lane);
    const int64_t offset = destination.offsets[lane];
    std::memcpy(
        touch(destination.storage, offset, bytes, lane, Use::Write, {.block = rank}, values[lane]),
        values[lane], bytes);
    if (std::vector<bool>& undefined = blocks_[rank].undefined; !undefined.empty())
      std::fill_n(undefined.begin() + destination.storage->offset + offset, bytes, false);
    if (rank == warp_->block) continue;
    blocks_[rank].obligations[{warp_->order.first() + lane, Track::Thread}] = {
        Track::Thread, warp_->order.now(), static_cast<int>(warp_->step)};
  }
  ++changes_;
}

void Cluster::async_copy() {
  const int bytes = step().instruction->bytes;
  const Mask mask = warp_->active;
  const Place destination = place_operand(0);
  Place source = place_operand(1);
  source.uniform = false;
  const Lanes& valid = defined_operand(2, "a copy's size");
  check_bounds(destination, mask, bytes, bytes);
  count_traffic(destination, mask, bytes, Use::Write);
  count_traffic(source, mask & valid.nonzero(), bytes, Use::Read);
  for (const int lane : EachLane(mask)) {
    const int64_t count = valid.as_int(lane);
    if (count < 0 || count > bytes) {
      fault(fmt::format("{} reads {} bytes in a copy of {}", who(lane_bit(lane)), count, bytes));
    }
    std::array<std::byte, kPiece> value{};
    if (count > 0) {
      check_bounds(source, lane_bit(lane), count, bytes);
      std::memcpy(
          value.data(),
          touch(source.storage, source.offsets[lane], count, lane, Use::Read, {Track::Copy}),
          count);
    }
    std::memcpy(touch(destination.storage, destination.offsets[lane], bytes, lane, Use::Write,
                      {Track::Copy}, value.data()),
                value.data(), bytes);
  }
  ++changes_;
}

/// In shared memory the box is dense, innermost axis first. A swizzle of 32, 64 or 128 bytes then
/// XORs one, two or three bits of each address, from bit 4 up, with those from bit 7 up.
template <typename Action>
int64_t Cluster::for_each_piece(const Place& tile, size_t map, size_t first_coordinate, int lane,
                                const Action& action) {
  const TensorMap& shape = program_.kernel.launch.tensor_maps[map];
  const TensorMapValue& tensor = maps_[map];
  const size_t rank = shape.box.size();
  const int element = shape.tensor->type.bytes();
  const int64_t row_bytes = shape.box[0] * element;
  const int64_t total = product(shape.box) * element;
  if (step().operands.size() - first_coordinate != rank) {
    fault(fmt::format("{} is given a tensor map of {} axes", step().instruction->name, rank));
  }
  if (shape.swizzle_bytes != 0 && shape.swizzle_bytes != row_bytes) {
    fault("the emulator does not model a TMA box that is narrower than its swizzle");
  }
  Shape origin;
  for (size_t axis = 0; axis < rank; ++axis) {
    origin.push_back(defined_operand(first_coordinate + axis, "a coordinate").as_int(lane));
  }
  if (origin[0] * element % kPiece != 0) {
    fault(
        fmt::format("misaligned access: {} starts a TMA box at column {} of {}, which is not a "
                    "multiple of 16 bytes",
                    who(lane_bit(lane)), origin[0], shape.tensor->name));
  }
  if (first_coordinate == 2 && std::ranges::min(origin) < 0) {
    fault(fmt::format("out of bounds: {} starts a TMA store before the start of {}",
                      who(lane_bit(lane)), shape.tensor->name));
  }
  check_bounds(tile, lane_bit(lane), total, 128);
  const auto start = static_cast<int64_t>(address_of(*tile.storage, tile.offsets[lane]));
  const int64_t swizzle = std::max(shape.swizzle_bytes / kPiece - 1, 0);
  const Tensor& bounds = tensors_[map_tensors_[map]->number];
  for (int64_t piece = 0; piece < total; piece += kPiece) {
    int64_t offset = origin[0] * element + piece % row_bytes;
    const auto width = static_cast<int64_t>(tensor.sizes[0]) * element;
    int64_t inside = offset < 0 ? 0 : std::clamp<int64_t>(width - offset, 0, kPiece);
    int64_t row = piece / row_bytes;
    for (size_t axis = 1; axis < rank; ++axis) {
      const int64_t index = origin[axis] + row % shape.box[axis];
      row /= shape.box[axis];
      if (index < 0 || index >= static_cast<int64_t>(tensor.sizes[axis])) inside = 0;
      if (inside > 0) offset += index * static_cast<int64_t>(tensor.stride_bytes[axis - 1]);
    }
    if (inside > 0 && offset + inside > bounds.end) {
      fault(fmt::format("out of bounds: the tensor map reaches past the end of {}",
                        shape.tensor->name));
    }
    const int64_t address = (start + piece) ^ ((((start + piece) >> 7) & swizzle) << 4);
    action(tile.offsets[lane] + address - start, offset, inside);
  }
  ++changes_;
  return total;
}

void Cluster::tensor_load(bool multicast) {
  const Place tile = place_operand(0);
  const auto map = static_cast<size_t>(step().operands[1]->storage->offset);
  const Place signal = place_operand(2);
  for (const int lane : EachLane(warp_->active)) {
    const auto blocks = static_cast<Mask>(multicast ? defined_operand(3, "a multicast")[lane]
                                                    : lane_bit(warp_->block));
    for (const int rank : EachLane(blocks)) {
      Mbarrier& barrier = mbarrier(signal, lane, remote_block(rank, lane));
      if (!barrier.fenced) {
        fault(
            fmt::format("missing fence: TMA signals {}, and no fence followed its initialisation "
                        "at {}",
                        describe(signal.storage, signal.offsets[lane]), where(barrier.init_step)));
      }
      ++barrier.loads;
      const Route route{Track::Barrier, &barrier, rank};
      const auto load = [&](int64_t in_tile, int64_t in_tensor, int64_t inside) {
        std::byte* target = touch(tile.storage, in_tile, kPiece, lane, Use::Write, route);
        std::memset(target, 0, kPiece);
        if (inside == 0) return;
        std::memcpy(target, touch(map_tensors_[map], in_tensor, inside, lane, Use::Read, route),
                    inside);
        if (rank == first_lane(blocks)) counts().global_bytes_read += inside;
      };
      const int64_t bytes = for_each_piece(tile, map, multicast ? 4 : 3, lane, load);
      counts().shared_bytes_written += bytes;
      barrier.in_flight.push_back({bytes, static_cast<int>(warp_->step)});
    }
  }
}

void Cluster::tensor_store(bool adds) {
  const Place tile = place_operand(0);
  const auto map = static_cast<size_t>(step().operands[1]->storage->offset);
  const DataType type = program_.kernel.launch.tensor_maps[map].tensor->type;
  if (adds && type.bits < 32 && type != kFloat16 && type != kBFloat16) {
    fault(fmt::format("TMA cannot add {} elements", type.name()));
  }
  for (const int lane : EachLane(warp_->active)) {
    for_each_piece(tile, map, 2, lane, [&](int64_t in_tile, int64_t in_tensor, int64_t inside) {
      if (inside == 0) return;
      if (inside < kPiece) {
        fault(
            fmt::format("out of bounds: a row of {} ends inside 16 bytes, all of which TMA stores",
                        map_tensors_[map]->buffer->name));
      }
      const std::byte* source =
          touch(tile.storage, in_tile, inside, lane, Use::Read, {Track::StoreRead});
      std::byte* target = touch(map_tensors_[map], in_tensor, inside, lane,
                                adds ? Use::Atomic : Use::Write, {Track::StoreWrite}, source);
      if (adds) {
        add_elements(type, target, source, inside);
      } else {
        std::memcpy(target, source, inside);
      }
      counts().shared_bytes_read += inside;
      counts().global_bytes_written += inside;
    });
    block().obligations[{warp_->order.first() + lane, Track::StoreRead}] = {
        Track::StoreRead, warp_->order.now(), static_cast<int>(warp_->step)};
  }
}

void Cluster::commit(std::array<std::deque<Time>, kWarp>& groups) {
  const Time time = warp_->order.tick();
  for (const int lane : EachLane(warp_->active)) groups[lane].push_back(time);
}

void Cluster::wait_for_groups(std::array<std::deque<Time>, kWarp>& groups, Track track) {
  const auto allowed = static_cast<size_t>(uniform_operand(0));
  for (const int lane : EachLane(warp_->active)) {
    std::deque<Time>& pending = groups[lane];
    if (pending.size() <= allowed) continue;
    const auto end = pending.end() - static_cast<ptrdiff_t>(allowed);
    warp_->order.complete(track, lane, end[-1]);
    if (track == Track::StoreWrite) warp_->order.complete(Track::StoreRead, lane, end[-1]);
    if (track != Track::StoreRead) pending.erase(pending.begin(), end);
  }
}

}  // namespace smalti::emulate
