// A CPU's time for a kernel. One core runs a whole block: its microkernels, its vector loops and
// its traffic, which comes from whichever cache the tiles and tensors fit.
#include <algorithm>

#include "cost/coefficients.h"
#include "cost/model.h"

namespace smalti::cost {
namespace {

constexpr double kLine = 64;
constexpr double kPage = 4096;
constexpr double kProductLatency = 4;

class CpuKernel {
 public:
  CpuKernel(const KernelWork& work, const Model& model)
      : work_(work),
        model_(model),
        machine_(model.machine()),
        c_(model.coefficients().cpu),
        lanes_(machine_.has("avx512") ? 16
               : machine_.has("avx2") ? 8
                                      : 4),
        cores_(std::min(work.blocks(), real(machine_.cores))) {}

  Estimate run() {
    BufferMap<double> tensors;
    for (const Tile& tile : work_.tiles) tile_bytes_ += tile.bytes;
    for (const Section& section : work_.sections) {
      for (const Transfer& transfer : section.transfers) {
        tensors[transfer.tensor] = transfer.tensor_bytes;
        const double bytes = transfer.bytes * transfer.count * transfer.fresh_share;
        block_bytes_ += std::min(bytes, transfer.tensor_bytes);
      }
    }
    for (const auto& [tensor, bytes] : tensors) tensor_bytes_ += bytes;
    double block = c_.block_start_cycles;
    for (const Section& section : work_.sections) block += time_of(section);

    const double blocks = work_.blocks();
    double turns = std::ceil(blocks / cores_);
    turns -= c_.wave_blur_share * (turns - blocks / cores_);
    if (work_.longest > 1.01)
      turns = std::max(work_.longest, blocks / cores_ + (cores_ > 1 ? work_.longest / 2 - 0.5 : 0));
    if (cores_ > 1) turns += c_.straggler_blocks;
    const double seconds = 1 / model_.hertz();
    for (double& limit : result_.limits) limit *= turns * seconds;
    result_[Limit::Launch] = c_.launch_cycles * seconds * (cores_ > 1 ? 1 : 0.1);
    double time = turns * block * seconds;
    if (const double rate = machine_.memory("dram").bytes_per_second; rate > 0) {
      result_[Limit::Dram] = std::max(result_[Limit::Dram], result_.dram_bytes / rate);
      time = std::max(time, result_[Limit::Dram]);
    }
    result_.seconds = time + result_[Limit::Launch];
    result_.blocks = static_cast<int64_t>(blocks);
    result_.waves = blocks / machine_.cores;
    result_.tile_bytes = static_cast<int64_t>(tile_bytes_);
    return result_;
  }

 private:
  double misses_l1(double bytes) const {
    return miss_share(bytes, c_.l1_share * real(machine_.memory("l1").bytes), c_.miss_power);
  }
  double misses_l2(double bytes) const {
    return miss_share(bytes, c_.l2_share * real(machine_.memory("l2").bytes), c_.miss_power);
  }

  /// The time to bring in `bytes` of tiles that were last used `distance` bytes ago.
  double reload(double bytes, double distance, double rate) {
    const double near = bytes * misses_l1(distance);
    const double far = bytes * misses_l2(distance) / c_.spill_bytes_per_cycle;
    result_.near_bytes += work_.blocks() * near;
    result_[Limit::Near] += near / rate;
    result_[Limit::L2] += far;
    return near / rate + far;
  }

  const Multiplier* multiplier_for(const Gemm& gemm) const {
    const bool is_wide = std::max(gemm.c.type().bits, gemm.a.type().bits) > 32;
    const DataType sum =
        gemm.c.type().is_float() ? (is_wide ? kFloat64 : kFloat32) : (is_wide ? kInt64 : kInt32);
    const auto holds = [&](DataType wide, DataType type) {
      return wide == type || wide == sum ||
             (wide.is_signed() && !type.is_float() && type.bits < wide.bits);
    };
    const Multiplier* best = nullptr;
    for (const Multiplier& each : model_.multipliers()) {
      const auto [m, n, k] = each.space;
      // Vectors take bytes of b of either signedness.
      const bool flips = m == 1 && sum == kInt32 && each.b.bits == 8 && gemm.b.type().bits == 8;
      if (each.sum == sum && holds(each.a, gemm.a.type()) &&
          (flips || holds(each.b, gemm.b.type())) &&
          (m == 1 ? gemm.k() % k == 0 : 2 * gemm.m() >= m) &&
          (best == nullptr || each.per_cycle > best->per_cycle)) {
        best = &each;
      }
    }
    return best;
  }

  /// The most rows and vectors of sums that a microkernel keeps in registers.
  std::pair<double, double> register_block(const Multiplier& unit, double vectors) const {
    if (unit.space[0] > 1) return {32, std::min(2.0, vectors)};
    const double registers = machine_.has("avx512") || machine_.has("neon") ? 32 : 16;
    double across = std::min(registers / 8, vectors);
    if (across > 3 && std::fmod(vectors, across) != 0 && std::fmod(vectors, across - 1) == 0)
      --across;
    return {std::min(std::floor((registers - across - 2) / across), 12.0), across};
  }

  double multiply(const Product& product, double working_set) {
    const Gemm& gemm = product.gemm;
    const Multiplier* unit = multiplier_for(gemm);
    if (unit == nullptr) return product.count * real(gemm.m() * gemm.n() * gemm.k());
    const bool on_tiles = unit->space[0] > 1;
    result_.uses_matrix_units = result_.uses_matrix_units || on_tiles;
    const double vectors = real(ceil_div(gemm.n(), unit->space[1]));
    const auto [most_rows, most_across] = register_block(*unit, vectors);
    const double strips = std::ceil(real(gemm.m()) / most_rows);
    const double panels = std::ceil(vectors / most_across);
    const double down = real(ceil_div(gemm.m(), unit->space[0])) / strips;
    const double across = vectors / panels;
    const double interval =
        real(unit->space[0] * unit->space[1] * unit->space[2]) / unit->per_cycle;
    const double issue =
        down * across * interval * (on_tiles ? c_.tile_product_cost : c_.vector_product_cost);
    const double loads = (down + across) * (on_tiles ? 16 : 1) * c_.product_load_cycles;
    const double step = std::max(blend(issue, loads, 4), kProductLatency);
    const double calls = product.count * strips * panels;
    const double steps = calls * real(ceil_div(gemm.k(), unit->space[2])) * step;
    const double ends =
        calls * (on_tiles ? c_.tile_call_cycles + down * across * c_.tile_sum_access_cycles
                          : c_.call_cycles + down * across * c_.sum_access_cycles);
    result_[Limit::Matrix] += steps + ends;

    // Each strip of a meets all of b, and each sum is read and written once.
    const double a_bytes = real(gemm.m() * gemm.k()) * unit->a.bytes();
    const double b_bytes = real(gemm.k() * gemm.n()) * unit->b.bytes();
    const double c_bytes = real(gemm.m() * gemm.n()) * unit->sum.bytes();
    const double rate = on_tiles ? c_.tile_l2_bytes_per_cycle : c_.l2_bytes_per_cycle;
    const double strip = (a_bytes + c_bytes) / strips;
    const double whole_b = real(smalti::product(static_shape(gemm.b.buffer()))) * unit->b.bytes();
    const double stream =
        (gemm.b.is_whole() ? 0 : reload(product.count * b_bytes, whole_b, rate)) +
        reload(product.count * strips * b_bytes, b_bytes + strip, rate) +
        reload(product.count * panels * a_bytes, a_bytes / strips + b_bytes / panels, rate);
    const double sums = reload(product.count * (a_bytes + c_bytes), working_set, rate);
    // What is loaded into b is packed on the way, and turned if k is its last axis.
    const double packing = product.count * b_bytes / kLine *
                           (gemm.transpose_b     ? c_.transpose_cycles
                            : unit->space[2] > 1 ? c_.pack_cycles
                                                 : 0);
    result_[Limit::Arithmetic] += packing;
    return blend(steps, stream, c_.stream_power) + ends + c_.far_sums_share * sums + packing;
  }

  double time_of(const Sweep& sweep, double edge_share, double working_set) {
    const double lanes = sweep.per_thread ? 1 : lanes_;
    const double rows = sweep.count * sweep.points / sweep.row;
    const double vectors = rows * std::ceil(sweep.row / lanes);
    const double each =
        c_.arithmetic_cycles * sweep.arithmetic + c_.conversion_cycles * sweep.conversions +
        c_.function_cycles * sweep.functions + c_.division_cycles * sweep.divisions +
        c_.mask_cycles * sweep.masks + c_.access_cycles * sweep.accesses +
        c_.scatter_cycles * sweep.scattered * lanes + c_.edge_cycles * edge_share;
    const double per_row =
        c_.row_cycles + c_.row_division_cycles * sweep.divisions * std::min(sweep.row, 16.0);
    const double time = vectors * each + rows * per_row + sweep.count * c_.sweep_cycles;
    result_[Limit::Arithmetic] += time;
    const double bytes = sweep.count * sweep.points * (sweep.shared_bytes + sweep.fragment_bytes);
    return blend(time, reload(bytes, working_set, c_.sweep_l2_bytes_per_cycle), c_.stream_power);
  }

  double time_of(const Transfer& transfer, bool is_prefetched) {
    const double run = std::max(transfer.run_bytes, 1.0);
    const double count = transfer.count * transfer.fresh_share;
    const double runs = count * transfer.bytes / run;
    const double bytes =
        runs * std::max(run, std::min(kLine, 4 * run)) * (transfer.writes ? c_.store_slowdown : 1);
    // A core keeps what its last block read, and a small tensor from one call to the next.
    const double asked = transfer.bytes * count * work_.blocks() / cores_;
    const double again = std::max(0.0, 1 - transfer.tensor_bytes / std::max(asked, 1.0));
    const double turns = std::max(work_.blocks() / cores_, 1.0);
    const double kept_small = again * (1 - misses_l2(2 * transfer.tensor_bytes + tile_bytes_));
    const double kept_last =
        transfer.sharers[0] > machine_.cores && turns > 1
            ? (1 - c_.reused_left_share) * (1 - misses_l2(block_bytes_ + tile_bytes_))
            : 0;
    const double far =
        (1 - std::max(kept_small, kept_last)) * misses_l2(tensor_bytes_ / cores_ + block_bytes_);
    const double from_dram = far * miss_share(tensor_bytes_, real(machine_.memory("l3").bytes), 3);

    const double followed = 1 - miss_share(transfer.bytes / run, c_.streams, 2);
    const double starts =
        runs * std::ceil(run / kPage) * (1 - followed * (1 - c_.followed_left_share));
    const bool aliases = transfer.pitch_bytes % 2048 == 0 && run < real(transfer.pitch_bytes);
    const double waits =
        starts * (c_.run_cycles + far * c_.far_run_cycles + (aliases ? c_.aliased_run_cycles : 0)) +
        (transfer.writes ? runs * c_.stored_run_cycles : 0);
    const double near = bytes / c_.l2_bytes_per_cycle;
    const double together = std::min(transfer.bytes / run, 1 + c_.stream_window_bytes / run);
    const double slowed = bytes * (1 + c_.lone_stream_cost / std::max(together, 1.0));
    const double l3 = slowed * (far - from_dram) / c_.l3_bytes_per_cycle;
    const double dram = slowed * from_dram / c_.dram_bytes_per_cycle;
    const double left = is_prefetched && !transfer.writes ? c_.prefetched_left_share : 1;
    result_[Limit::Near] += near;
    result_[Limit::L2] += left * l3;
    result_[Limit::Dram] += left * dram;
    result_[Limit::Latency] += left * waits;
    result_.block_bytes += work_.blocks() * transfer.bytes * transfer.count;
    result_.dram_bytes += work_.blocks() * bytes * from_dram;
    return near + left * (l3 + dram + waits);
  }

  double time_of(const Section& section) {
    double working_set = tile_bytes_;
    double edge_share = 0;
    double memory = 0;
    for (const Transfer& transfer : section.transfers) {
      working_set += transfer.bytes;
      edge_share = std::max(edge_share, transfer.edge_share);
      memory += time_of(transfer, section.stages > 0 && !section.products.empty());
    }
    double loops = 0;
    for (const Sweep& sweep : section.sweeps) loops += time_of(sweep, edge_share, working_set);
    for (const Fold& fold : section.folds) {
      const double time = fold.count * (fold.lines * fold.length / lanes_ * c_.fold_cycles +
                                        (fold.along_rows ? fold.lines * c_.fold_line_cycles : 0));
      result_[Limit::Arithmetic] += time;
      loops += time;
    }
    double products = 0;
    for (const Product& product : section.products) products += multiply(product, working_set);
    return products + blend(loops, memory, c_.memory_power);
  }

  const KernelWork& work_;
  const Model& model_;
  const Machine& machine_;
  const CpuCoefficients& c_;
  double lanes_;  ///< Of float32.
  double cores_;  ///< That have a block.
  double tile_bytes_ = 0;
  double block_bytes_ = 0;  ///< Of tensors, that one block touches.
  double tensor_bytes_ = 0;
  Estimate result_;
};

}  // namespace

Estimate predict_on_cpu(const KernelWork& work, const Model& model) {
  return CpuKernel(work, model).run();
}

}  // namespace smalti::cost
