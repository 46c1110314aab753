// A GPU's time for a kernel under a plan. A block alone takes the time of its chain of dependent
// steps, and blocks together that of the resource they use most.
#include <algorithm>
#include <bit>
#include <numeric>

#include "cost/coefficients.h"
#include "cost/gpu_products.h"

namespace smalti::cost {
namespace {

constexpr int kSchedulers = 4;
constexpr int kMostBlocks = 32;
constexpr double kLine = 128;
constexpr double kSharedWidth = 128;
constexpr double kSector = 32;

/// The cycles for which a block keeps each resource busy. L2 and DRAM count as if all of the
/// machine's were this multiprocessor's share.
struct Demand {
  double matrix = 0;
  double issue = 0;
  double shared = 0;
  double fetch = 0;     ///< The path from L2 to this multiprocessor.
  double requests = 0;  ///< The engine of TMA.
  double l2 = 0;
  double dram = 0;

  void operator+=(const Demand& other) {
    matrix += other.matrix;
    issue += other.issue;
    shared += other.shared;
    fetch += other.fetch;
    requests += other.requests;
    l2 += other.l2;
    dram += other.dram;
  }
};

/// A section's demand, and the time of its steps when nothing else competes.
struct Phase {
  Demand demand;
  double chain = 0;
  double waiting = 0;  ///< For the other blocks of a cluster.
};

class GpuKernel {
 public:
  GpuKernel(const PlannedWork& work, const Plan& plan, const Footprint& footprint,
            const Model& model)
      : work_(work),
        plan_(plan),
        footprint_(footprint),
        model_(model),
        machine_(model.machine()),
        c_(model.coefficients().gpu),
        products_(work, plan, model) {}

  Estimate run() {
    count_registers();
    count_dram();
    phases_.reserve(work_.sections.size());
    for (size_t i = 0; i < work_.sections.size(); ++i) phases_.push_back(phase_of(i));
    add_up();
    add_other_kernels();
    return result_;
  }

 private:
  // ---- What a block takes.

  bool by_producer(const Transfer& transfer) const {
    return has_producer_ && transfer.route == Route::Box && transfer.pitch_bytes % 16 == 0;
  }

  /// How many blocks of a cluster get the tile from one load.
  int receivers(const Transfer& transfer) const {
    for (int axis = 1; axis >= 0 && by_producer(transfer); --axis) {
      if (cluster_[axis] > 1 && transfer.sharers[axis] == work_.grid[axis] &&
          transfer.rows % (8 * cluster_[axis]) == 0)
        return cluster_[axis];
    }
    return 1;
  }

  /// What a thread can have, once a producer has given up its own.
  double register_limit(int resident) const {
    if (has_producer_) return consumer_registers(machine_, threads_, resident);
    return std::min(register_file(machine_) / resident / threads_ / 8 * 8, kMostRegisters);
  }

  void count_registers() {
    const double fragments = real(footprint_.fragment_registers);
    double in_flight = 0;
    double addresses = 0;
    for (const Section& section : work_.sections) {
      double bytes = 0;
      for (const Transfer& transfer : section.transfers) {
        bytes += transfer.route == Route::Direct && !transfer.writes ? transfer.bytes : 0;
        if (transfer.route == Route::Gather)
          addresses += c_.gather_registers * transfer.bytes / 16 / threads_;
      }
      in_flight = std::max(in_flight, std::min(bytes / 4 / threads_, 64.0));
    }
    const double most = register_limit(1);
    const double registers =
        std::min(fragments + c_.working_registers + c_.load_registers * in_flight, most);
    // Without a producer, the native compiler's use of registers decides.
    Footprint compiled = footprint_;
    if (!has_producer_)
      compiled.fragment_registers = std::llround(std::ceil(registers / 8) * 8) - kWorkingRegisters;
    resident_ = std::min(resident_blocks(machine_, threads_, has_producer_, compiled), kMostBlocks);

    // A loop that overlaps its last product with its next trip has all its fragments live at once.
    double all = 0;
    for (const Tile& tile : work_.tiles)
      all += overlaps_ && tile.buffer->scope == Scope::Fragment ? products_.registers_for(tile) : 0;
    const double excess = std::max(all, fragments) + addresses + c_.spill_margin_registers -
                          (has_producer_ ? register_limit(resident_) : most);
    spilled_ = excess > 64 ? excess : 2 * std::log1p(std::exp(excess / 2));
    // Where the fragments alone do not fit, products wait for each of their sums to be moved.
    constexpr double kSpilledSum = 16;
    spilled_ += kSpilledSum * std::max(fragments + 8 - most, 0.0);

    result_.tile_bytes = footprint_.shared_bytes;
    result_.registers = static_cast<int>(registers);
    result_.threads = threads_ + (has_producer_ ? kWarpgroup : 0);
    result_.blocks_per_core = resident_;
  }

  // ---- Memory.

  /// How many blocks of one wave go to each place of a transfer.
  double sharers_in_wave(const Transfer& transfer) const {
    double left = std::min(work_.blocks(), real(machine_.cores) * resident_);
    const int across = plan_.order->kind == BlockOrder::Kind::Columns ? 1 : 0;
    std::array<double, 3> wave{};
    wave[1 - across] =
        std::min({real(std::max(plan_.order->panel, 1)), real(work_.grid[1 - across]), left});
    wave[across] = std::min(real(work_.grid[across]), left / wave[1 - across]);
    wave[1 - across] = std::min(real(work_.grid[1 - across]), left / wave[across]);
    wave[2] = left / wave[0] / wave[1];
    double sharers = 1;
    for (int axis = 0; axis < 3; ++axis)
      sharers *= std::min(wave[axis], real(transfer.sharers[axis]));
    return std::max(sharers, 1.0);
  }

  /// For each tensor, the share of what blocks ask for that DRAM must supply.
  void count_dram() {
    struct Total {
      double asked = 0;
      double by_waves = 0;  ///< What is distinct in each wave.
      double size = 0;
      bool is_cached = false;
    };
    BufferMap<Total> totals;
    for (const Section& section : work_.sections) {
      for (const Transfer& transfer : section.transfers) {
        const double bytes = transfer.bytes * transfer.count * work_.blocks();
        Total& total = totals[transfer.tensor];
        total.asked += bytes;
        total.by_waves += bytes * transfer.fresh_share / sharers_in_wave(transfer);
        total.size = transfer.tensor_bytes;
        total.is_cached = transfer.is_cached || model_.has_warm_cache();
      }
    }
    const double capacity = c_.l2_share * real(machine_.memory("l2").bytes);
    double all = 0;
    for (const auto& [tensor, total] : totals) all += std::min(total.size, total.by_waves);
    const double evicted = miss_share(all * c_.kept_cost, real(machine_.memory("l2").bytes), 4);
    for (const auto& [tensor, total] : totals) {
      const double once = std::min(total.size, total.by_waves);
      const double bytes = once * (total.is_cached ? evicted : 1) +
                           (total.by_waves - once) * miss_share(total.size, capacity, 3);
      from_dram_[tensor] = total.asked > 0 ? bytes / total.asked : 0;
      result_.dram_bytes += bytes;
      result_.block_bytes += total.asked;
    }
  }

  double dram_rate() const {
    const double stated = machine_.memory("dram").bytes_per_second;
    return (stated > 0 ? c_.dram_share * stated / model_.hertz() / machine_.cores : 8);
  }

  double l2_rate() const {
    const double stated = machine_.memory("l2").bytes_per_second;
    return stated > 0 ? stated / model_.hertz() / machine_.cores
                      : std::max(c_.l2_bytes_per_cycle, 1.2 * dram_rate());
  }

  /// TMA moves a run in the widest pieces that divide it, and threads move it a line at a time.
  double requests_for(const Transfer& transfer, double run) const {
    const bool by_tma = has_producer_ && (by_producer(transfer) || transfer.writes);
    const int64_t piece = by_tma ? std::gcd(std::llround(run), 128LL) : 128;
    return std::ceil(run / real(piece < 32 ? 128 : piece));
  }

  /// L2 is slower with rows that straddle its lines or sectors, and with those that few blocks
  /// read. Blocks that share a load ask once.
  double l2_slowdown(const Transfer& transfer) const {
    const double sharing = receivers(transfer);
    const double readers = real(transfer.sharers[0] * transfer.sharers[1]) / sharing;
    const double rows = transfer.pitch_bytes % 128 == 0  ? 1
                        : transfer.pitch_bytes % 32 == 0 ? c_.across_lines_slowdown
                                                         : c_.across_sectors_slowdown;
    return (rows + c_.rare_row_cost * std::min(c_.few_readers / readers, 1.0)) *
           (sharing > 1 ? std::pow(sharing, -c_.multicast_share) : 1);
  }

  /// A block with a ragged tile holds up its wave, and a persistent one has other turns too.
  double request_cycles(const Transfer& transfer) const {
    double outside = transfer.short_share;
    for (int axis = 0; axis < 2; ++axis) {
      const double turns = std::ceil(work_.blocks() / cores_ / resident_);
      outside += transfer.overhang[axis] / std::min(real(work_.grid[axis]), turns);
    }
    const double whole = transfer.points * transfer.tensor->type.bytes();
    // Only a tile of matrices is swizzled, and so cut into narrow boxes.
    const Shape tile = static_shape(transfer.tile);
    const bool is_swizzled = tile.size() > 1 && tile.rbegin()[1] % 8 == 0;
    return c_.box_cycles * (is_swizzled ? requests_for(transfer, whole / real(transfer.rows)) : 1) +
           c_.outside_line_cycles * std::min(outside, 1.0) * whole / kLine / receivers(transfer);
  }

  Demand demand_of(const Transfer& transfer) const {
    const double run = std::max(transfer.run_bytes, 1.0);
    const double runs = transfer.count * transfer.bytes / run;
    const double sectors = std::ceil(run / kSector) * kSector;
    double bytes = runs * (sectors + c_.request_bytes * requests_for(transfer, run));
    if (transfer.writes) bytes *= c_.store_slowdown * (transfer.atomic ? 2 : 1);
    Demand demand{.fetch = bytes / c_.core_bytes_per_cycle};
    // L1 keeps a small tensor that threads load for themselves.
    const bool stays_near =
        transfer.route == Route::Direct && !transfer.writes && transfer.tensor_bytes <= 64 << 10;
    if (stays_near) {
      const double visits = std::ceil(work_.blocks() / machine_.cores);
      demand.shared = bytes / kSharedWidth;
      demand.fetch /= visits;
      bytes /= visits;
    } else if (transfer.route == Route::Direct) {
      demand.fetch *= transfer.fresh_share;
      bytes *= transfer.fresh_share;
    }
    if (transfer.route != Route::Direct) bytes *= l2_slowdown(transfer);
    if (transfer.writes && transfer.pitch_bytes % 128 != 0) bytes *= c_.straddling_store_slowdown;
    if (by_producer(transfer)) demand.requests = transfer.count * request_cycles(transfer);
    demand.l2 = bytes / l2_rate();
    demand.dram = from_dram_.at(transfer.tensor) * runs * (run + c_.dram_run_bytes) / dram_rate();
    if (transfer.route != Route::Direct)
      demand.shared = c_.shared_fill_cycles * transfer.count * transfer.bytes / kSharedWidth;
    if (!by_producer(transfer)) {
      const double element = transfer.tensor->type.bytes();
      const double alignment = real(std::gcd(transfer.pitch_bytes, int64_t{16}));
      const double width = std::max(std::min(run, alignment), element);
      const double per_thread = transfer.points * element / threads_;
      const double accesses = transfer.count * std::max(per_thread / width, 1.0) * warps();
      if (transfer.route == Route::Direct)
        demand.issue = accesses * c_.access_slots / kSchedulers;
      else if (alignment < 16 && !transfer.writes)
        demand.issue = accesses * (1 - transfer.short_share) * c_.unaligned_load_cycles;
      else
        demand.issue = accesses * c_.gather_slots / kSchedulers;
    }
    return demand;
  }

  // ---- Computing.

  double warps() const { return real(ceil_div(threads_, machine_.warp_size)); }

  /// A core's float32 multiply-adds a cycle.
  double lanes() const {
    const auto peak = machine_.peaks.find("vector");
    if (peak == machine_.peaks.end()) return 128;
    return std::min(128.0, peak->second / 2 / machine_.cores / model_.hertz());
  }

  /// Adds the demand of splitting float32 factors into parts, and of adding up each step's sums.
  /// Returns its time, which no product of the block hides. The warps hold `rows` of a in all.
  double split_factors(const Product& product, double rows, Demand& demand) const {
    constexpr double kSlots = 12;
    const Gemm& gemm = product.gemm;
    const double steps = product.count * real(gemm.k() / depth_of_parts(gemm));
    const double values = product.count * real(gemm.k()) * (rows + real(gemm.n()));
    const double issue = (kSlots * values + steps * real(gemm.m() * gemm.n())) / lanes();
    demand.issue += issue;
    demand.shared += values * 8 / kSharedWidth;
    return issue * std::max(1.0, 2 * kSchedulers / warps()) + steps * 4 * c_.barrier_cycles;
  }

  /// Adds a product's demand. Returns its time in the block's chain.
  double multiply(const Product& product, Demand& demand) {
    const Gemm& gemm = product.gemm;
    const Multiplier* unit = products_.multiplier_for(product);
    const bool by_parts = unit != nullptr && products_.goes_by_parts(product);
    const double depth = real(gemm.k()) * product.count * (by_parts ? kProductsOfParts : 1);
    const double element = (by_parts ? unit->a : gemm.a.type()).bytes();
    if (unit == nullptr) {
      const double each = real(gemm.m() * gemm.n()) / threads_;
      const double loads = 2 * std::sqrt(each) * element / 16;
      const double issue = depth * (each * (element > 4 ? 2 : 1) + loads) * threads_ / lanes();
      demand.issue += issue;
      demand.shared += depth * loads * warps() * 2;
      return issue * std::max(1.0, 2 * kSchedulers / warps());
    }
    result_.uses_matrix_units = true;
    const double groups = products_.groups(*unit);
    const auto [rows, columns] = products_.share_of(gemm, *unit);
    const bool is_second_best =
        !unit->is_async && machine_.offers(Meaning::AsyncMultiplyAccumulate);
    const double kept = gemm.is_sparse() && element <= 2 ? 0.5 : 1;
    const double matrix =
        groups * rows * columns * depth * kept / unit->per_cycle /
        (is_second_best && element <= 4 ? c_.warp_matrix_share : c_.async_matrix_share);
    const double from_a = gemm.a.scope() == Scope::Shared && !by_parts ? rows * kept : 0;
    const double from_b =
        gemm.b.scope() == Scope::Shared ? columns * (unit->is_async ? rows / 64 : 1) : 0;
    const double row_bytes = real(gemm.b.extents.back()) * element;
    // ldmatrix turns only 16-bit elements. Bytes that must be turned are loaded one at a time.
    constexpr double kByteLoads = 8;
    const auto turned = [&](bool is_turned) { return is_turned && element == 1 ? kByteLoads : 1; };
    const double shared = groups *
                          (from_a * turned(gemm.transpose_a) + from_b * turned(!gemm.transpose_b)) *
                          depth * element / kSharedWidth * c_.shared_read_cycles *
                          (1 + (std::fmod(row_bytes, 128) != 0 ? c_.narrow_rows_share : 0));
    demand.matrix += matrix;
    demand.shared += shared;
    const double before = by_parts ? split_factors(product, groups * rows, demand) : 0;
    if (!unit->is_async) {
      demand.issue += shared / 8 + matrix / 16;
      return before + matrix * std::max(1.0, kSchedulers / warps()) + shared / groups +
             product.count * c_.warp_product_cycles;
    }
    // Each instruction with an operand in registers holds up its warps, however few its columns.
    const double instructions = depth / real(unit->space[2]) * rows / real(unit->space[0]);
    if (from_a == 0)
      demand.issue += std::max(instructions * groups * c_.register_product_slots - matrix / 2, 0.0);
    return before + matrix * (groups == 1 ? c_.lone_group_slowdown : 1) +
           product.count *
               (c_.async_product_cycles + (from_a == 0 ? c_.register_operand_cycles : 0));
  }

  Demand demand_of(const Sweep& sweep) const {
    const double copies = sweep.fragment ? products_.copies_of(sweep.fragment) : 1;
    const double points =
        sweep.count * std::ceil(copies * sweep.points / threads_) * warps() * machine_.warp_size;
    const double function = c_.function_slots * (model_.options().approximate_functions ? 1 : 1.5);
    const double indexing = c_.division_slots * sweep.divisions + c_.mask_slots * sweep.masks;
    if (sweep.only_loads) return {.issue = points * indexing / 8 / lanes()};
    const double plain =
        sweep.widenings > 0
            ? c_.widening_slots * sweep.widenings + c_.packed_slots * sweep.packed
            : c_.arithmetic_slots * sweep.arithmetic + c_.conversion_slots * sweep.conversions;
    const double operations = plain + function * sweep.functions + indexing +
                              c_.scatter_slots * sweep.scattered + sweep.shared_bytes / 8;
    return {.issue = points * operations / lanes(),
            .shared = points * sweep.shared_bytes * c_.shared_read_cycles / kSharedWidth};
  }

  /// Adds a reduction's demand. Returns the time that it waits for other threads.
  double fold(const Fold& fold, Demand& demand) const {
    const double each = std::ceil(fold.lines * fold.length / threads_);
    double across = std::clamp(fold.length / 8, 1.0, 32.0);  // The lanes that hold one line.
    if (fold.of_product) across = 4;
    if (!fold.along_rows) across = std::clamp(256 / fold.lines, 1.0, std::min(fold.length, 32.0));
    const double lines = std::ceil(fold.lines * across / threads_);
    const bool spans_warps = fold.along_rows ? fold.lines * across < threads_ && fold.length > 256
                                             : fold.length > across && fold.lines < 8.0 * threads_;
    const double shuffles = lines * std::log2(across);
    demand.issue += fold.count * (each + 2 * shuffles) * warps() / kSchedulers;
    if (spans_warps) demand.shared += fold.count * lines * warps() * warps() / 2;
    return fold.count *
           (c_.shuffle_cycles * std::log2(across) + (spans_warps ? c_.fold_barrier_cycles : 0));
  }

  /// The time that a block's own work takes in a section, with its tiles at hand.
  double compute(size_t index, Demand& demand) {
    const Section& section = work_.sections[index];
    double waits = section.trips * c_.trip_cycles + section.barriers * c_.barrier_cycles;
    for (const Sweep& sweep : section.sweeps) {
      demand += demand_of(sweep);
      waits += sweep.count * sweep.serial_loads / 4 * c_.latency_cycles;
      if (sweep.shared_bytes > 0 && !sweep.only_loads) waits += sweep.count * c_.barrier_cycles;
    }
    for (const Fold& each : section.folds) waits += fold(each, demand);
    const double spills = index > 0 ? section.trips * spilled_ * warps() * c_.spill_cycles : 0;
    demand.shared += spills;
    demand.issue += spills / 2;
    waits += spills;
    const auto widens = [](const Sweep& sweep) { return sweep.widenings > 0; };
    const double from_registers =
        real(std::ranges::count_if(section.products, [&](const auto& each) {
          const Multiplier* unit = products_.multiplier_for(each);
          return unit != nullptr && unit->is_async && each.gemm.a.scope() != Scope::Shared;
        }));
    if (from_registers > 0 && std::ranges::any_of(section.sweeps, widens))
      demand.issue += section.trips * warps() / kSchedulers * c_.register_trip_slots;
    double scalar = demand.issue * std::max(1.0, c_.dependent_issue_warps * kSchedulers / warps());
    double products = 0;
    for (const Product& product : section.products) products += multiply(product, demand);
    double left = threads_ > kWarpgroup ? c_.paired_left_share : 1;
    // Narrow products leave registers for the next one's operand, which is made while they run.
    if (threads_ <= kWarpgroup && from_registers > 1 && section.products[0].gemm.n() <= 32)
      left = std::pow(c_.own_left_share, 1 - 1 / from_registers);
    if (threads_ > 2 * kWarpgroup) left *= c_.crowded_left_share;
    if (overlaps_) left *= c_.rotated_left_share;
    scalar += waits;
    return std::max(products, scalar) + left * std::min(products, scalar);
  }

  double latency_of(const Transfer& transfer) const {
    return c_.latency_cycles +
           c_.dram_latency_cycles * std::min(1.0, 4 * from_dram_.at(transfer.tensor)) +
           (receivers(transfer) > 1 ? c_.cluster_latency_cycles : 0);
  }

  /// How often threads wait for what they load themselves. The native compiler unrolls a loop that
  /// has no barrier, until each thread has so many bytes in flight.
  double round_trips(const Transfer& transfer, const Section& section) const {
    const double count = transfer.count * transfer.fresh_share;
    if (!section.products.empty()) return count * c_.direct_latency_share;
    const double each = transfer.bytes / threads_;
    const double in_flight = blend(c_.flight_bytes, c_.flight_share * each, 4);
    return std::max(section.entries, count * each / in_flight);
  }

  /// A product's results leave by way of shared memory, where there is room.
  double store_cycles(const Transfer& transfer, const Demand& demand) const {
    const double latency = transfer.count * c_.store_latency_cycles;
    if (work_.sections.size() == 1 || (!multiplies_ && !has_producer_))
      return demand.fetch + latency;
    const double room =
        std::min(real(machine_.shared_bytes_per_block),
                 real(machine_.memory("shared").bytes) / resident_ - kReservedSharedBytes) -
        real(result_.tile_bytes);
    const bool has_room = !is_persistent_ || room >= warps() * 16 * 64;
    const double waiting = is_persistent_ ? std::max(transfer.bytes - room, 0.0) : transfer.bytes;
    const double staged = demand.fetch + c_.stored_byte_cycles * transfer.count * waiting;
    const bool is_staged = has_room && transfer.pitch_bytes % 16 == 0;
    return latency + staged * (is_staged ? 1 : 1 + c_.unstaged_store_cost) *
                         (work_.is_swapped ? c_.swapped_store_slowdown : 1);
  }

  /// What the blocks of a cluster wait for each other in each trip.
  double cluster_trip_cycles() const {
    const std::array cycles{0.0, c_.pair_trip_cycles, c_.four_trip_cycles, c_.eight_trip_cycles};
    return cycles.at(std::min(std::countr_zero(static_cast<unsigned>(cluster_size_)), 3));
  }

  Phase phase_of(size_t index) {
    const Section& section = work_.sections[index];
    Phase phase;
    // By whether the loads run ahead: the time in which their bytes arrive, and their latency.
    std::array<double, 2> arrival{};
    std::array<double, 2> latency{};
    double stores = 0;
    bool has_gather = false;
    for (const Transfer& transfer : section.transfers) {
      const Demand demand = demand_of(transfer);
      phase.demand += demand;
      if (transfer.writes) {
        stores += store_cycles(transfer, demand);
        continue;
      }
      const bool is_ahead =
          is_staged(transfer, section) || (by_producer(transfer) && (index > 0 || is_persistent_));
      has_gather = has_gather || (is_ahead && !by_producer(transfer));
      const double waits =
          transfer.route == Route::Direct ? round_trips(transfer, section) : transfer.count;
      arrival[is_ahead] += demand.fetch;
      latency[is_ahead] = std::max(latency[is_ahead], waits * latency_of(transfer));
    }
    double work = compute(index, phase.demand);
    if (has_gather || (!has_producer_ && index > 0 && !section.products.empty()))
      work += section.trips * c_.gather_barrier_cycles;
    phase.chain = work + stores + arrival[0] + latency[0];
    if (index == 0 || latency[1] == 0) return phase;
    // A stage is loaded, used and handed back in turn, so the stages bound the trips in flight. A
    // lone product hands one back a trip late; of several, each holds its own for part of a trip.
    const auto products = static_cast<double>(std::max<size_t>(section.products.size(), 1));
    const int stages = std::max(section.stages, 1);
    const bool is_late = has_gather || (products == 1 && stages > 1);
    const double held = is_late         ? (has_gather ? c_.held_gather_trips : c_.held_late_trips)
                        : products == 1 ? 1
                                        : c_.held_shared_trips;
    const double cycle = latency[1] * (has_gather ? c_.gather_latency_share : 1) +
                         arrival[1] / products + held * phase.chain;
    phase.chain = blend(phase.chain, cycle / (stages - (is_late ? 1 : 0)), c_.chain_power);
    phase.waiting = section.trips * cluster_trip_cycles();
    const double filling =
        section.entries * (latency[1] + arrival[1]) / std::max(section.trips, 1.0);
    (is_persistent_ && !has_gather ? once_ : phase.chain) += filling;
    return phase;
  }

  // ---- Waves.

  /// The time for which one block keeps the busiest resource, when `busy` of the cores ask.
  double pressure(const Demand& demand, double busy) const {
    double sum = 0;
    for (const double each :
         {demand.matrix, demand.issue, demand.shared, demand.fetch, demand.requests,
          std::pow(busy, c_.busy_share) * demand.l2, busy * demand.dram}) {
      sum += each > 0 ? std::pow(each, c_.resource_power) : 0;
    }
    return std::pow(sum, 1 / c_.resource_power);
  }

  /// The time of a wave of `blocks`, of which a core has `together`.
  double wave(double blocks, double together) const {
    const double busy = blocks / together / machine_.cores;
    double alone =
        is_persistent_ ? 0 : c_.block_start_cycles + (has_producer_ ? c_.producer_start_cycles : 0);
    if (work_.sent_bytes > 0)
      alone += c_.cluster_merge_cycles + work_.sent_bytes / c_.remote_bytes_per_cycle;
    Demand total;
    for (const Phase& phase : phases_) {
      Demand rest = phase.demand;
      rest.matrix = rest.issue = 0;
      // A persistent block's stores drain while it loads its next tiles.
      if (is_persistent_) rest.dram = 0;
      alone += blend(phase.chain, pressure(rest, busy), c_.resource_power) + phase.waiting;
      total += phase.demand;
    }
    if (is_persistent_) alone = blend(alone, busy * total.dram, c_.dram_power);
    if (together <= 1) return alone;
    const double each = std::max(pressure(total, busy), c_.block_turnover_cycles);
    const double power = c_.sharing_power;
    return blend(alone, each * std::pow(std::pow(together, power) - 1, 1 / power), power);
  }

  /// A long product runs at the power limit. There every byte from L2 lowers the clock, and waiting
  /// raises it. Returns the share of time that this adds.
  double heat(double cycles) const {
    Demand total;
    double waiting = 0;
    for (const Phase& phase : phases_) {
      total += phase.demand;
      waiting += phase.waiting / resident_;
    }
    const double turns = work_.blocks() / machine_.cores / cycles;
    return miss_share(cycles, c_.heating_cycles, 2) * (turns * total.matrix) * turns *
           (c_.traffic_heat_cost * total.l2 - waiting);
  }

  void add_up() {
    const double blocks = work_.blocks();
    const double width = cores_ * resident_;
    const double whole = std::floor(blocks / width);
    const double rest = blocks - whole * width;
    const auto spread = [&](double some) { return wave(some, std::ceil(some / cores_)); };
    const double full = spread(std::min(width, blocks));
    double last = whole > 0 && rest > 0 ? spread(rest) : 0;
    // Persistent blocks take their last turns where they are, which may be side by side.
    if (whole > 0 && rest > 1 && is_persistent_)
      last += c_.crowded_share * (wave(rest, resident_) - last);
    double cycles = std::max(whole, 1.0) * full + last;
    if (whole > 0 && !is_persistent_)
      cycles += c_.wave_blur_share * (blocks / width * full - cycles);
    if (work_.longest > 1.01) {
      const double longest = work_.longest * full;
      cycles =
          whole == 0 ? longest : std::max(longest, (blocks / width + c_.uneven_tail_waves) * full);
    }
    cycles *= 1 + heat(cycles);
    const double meeting = cluster_size_ > 2 ? c_.cluster_start_cycles : c_.pair_start_cycles;
    const double start = c_.launch_cycles + (*plan_.early_launch ? 0 : c_.late_launch_cycles) +
                         (cluster_size_ > 1 ? meeting : 0) +
                         c_.full_launch_cycles * std::min(blocks / machine_.cores, 1.0) +
                         (is_persistent_ ? c_.producer_start_cycles + once_ : 0);
    const double seconds = 1 / model_.hertz();
    result_.seconds = (cycles + start) * seconds;
    result_.blocks = static_cast<int64_t>(blocks);
    result_.waves = blocks / width;

    const double turns = std::ceil(blocks / machine_.cores) * seconds;
    const double share = blocks / machine_.cores * seconds;
    for (const auto& [demand, chain, waiting] : phases_) {
      result_[Limit::Matrix] += turns * demand.matrix;
      result_[Limit::Arithmetic] += turns * demand.issue;
      result_[Limit::Near] += turns * demand.shared;
      result_[Limit::L2] +=
          std::max(share * demand.l2, turns * std::max(demand.fetch, demand.requests));
      result_[Limit::Dram] += share * demand.dram;
      result_[Limit::Latency] += std::ceil(result_.waves) * seconds *
                                 std::max(chain - std::max(demand.matrix, demand.issue), 0.0);
      result_.near_bytes += blocks * demand.shared * kSharedWidth;
    }
    result_[Limit::Launch] = start * seconds;
  }

  /// Those that realign rows before it, and merge a split sum after it.
  void add_other_kernels() {
    const double rate = dram_rate() * machine_.cores * c_.realign_share;
    const double copying = 2 * work_.realigned_bytes / rate;
    double merging = work_.merged_bytes / c_.merge_bytes_per_cycle;
    if (!work_.freedom.spreads_merge) {
      const double blocks = std::min(work_.blocks() / *plan_.split, cores_);
      merging = std::max(merging, 4 * work_.merged_bytes / blocks / c_.core_bytes_per_cycle);
    }
    double starts =
        copying > 0 ? real(std::ssize(work_.freedom.unaligned)) * c_.second_launch_cycles : 0;
    if (merging > 0)
      starts += c_.second_launch_cycles + (cluster_size_ > 1 ? c_.split_cluster_cycles : 0);
    const double seconds = 1 / model_.hertz();
    result_.seconds += (copying + merging + starts) * seconds;
    result_.dram_bytes += 2 * work_.realigned_bytes + work_.result_bytes;
    result_.block_bytes += 2 * work_.realigned_bytes + work_.merged_bytes + work_.result_bytes;
    result_[Limit::Dram] += copying * seconds;
    result_[Limit::L2] += merging * seconds;
    result_[Limit::Launch] += starts * seconds;
  }

  const PlannedWork& work_;
  const Plan& plan_;
  const Footprint& footprint_;
  const Model& model_;
  const Machine& machine_;
  const GpuCoefficients& c_;
  GpuProducts products_;
  int threads_ = *plan_.threads;  ///< Without the producer's.
  bool has_producer_ = *plan_.producer;
  bool is_persistent_ = *plan_.persistent;
  bool overlaps_ = *plan_.overlap;
  bool multiplies_ = std::ranges::any_of(
      work_.sections, [](const Section& section) { return !section.products.empty(); });
  std::array<int, 2> cluster_ = *plan_.cluster;
  int cluster_size_ = cluster_[0] * cluster_[1];
  double cores_ = std::max(
      cores_for_clusters(machine_.cores, work_.sent_bytes > 0 ? *plan_.split : cluster_size_), 1);
  double spilled_ = 0;
  int resident_ = 1;
  BufferMap<double> from_dram_;
  std::vector<Phase> phases_;
  double once_ = 0;  ///< The cycles that only the first of a persistent block's turns takes.
  Estimate result_;
};

}  // namespace

Estimate predict_on_gpu(const PlannedWork& work, const Plan& plan, const Footprint& footprint,
                        const Model& model) {
  return GpuKernel(work, plan, footprint, model).run();
}

}  // namespace smalti::cost
