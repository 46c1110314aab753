#include "ops/hopper_tiles.h"

#include <algorithm>
#include <cmath>

#include "cost/pairs.h"
#include "ops/product_tiles.h"
#include "ops/programs.h"

namespace smalti::ops {
namespace {

using carver::Config;
using Cluster = std::array<int, 2>;

constexpr std::array<Cluster, 8> kClusters{
    {{1, 1}, {1, 2}, {2, 1}, {2, 2}, {1, 4}, {4, 1}, {2, 4}, {4, 2}}};

int size_of(const Cluster& cluster) { return cluster[0] * cluster[1]; }

/// Sides in steps of 16, so that some size nearly fills the last wave. Here k counts lines: small
/// tiles take longer steps. Rows that are no multiple of 64 go in as wgmma's columns.
std::vector<Config> all_tiles() {
  std::vector<Config> list{{192, 192, 1, 256}, {192, 224, 1, 256}, {32, 128, 2, 128}};
  const auto add = [&](const Shape& rows, const Shape& columns, int64_t lines, int threads) {
    for (const int64_t m : rows) {
      for (const int64_t n : columns) list.push_back({m, n, lines, threads});
    }
  };
  add({256}, {64, 96, 128, 144, 160}, 1, 256);
  add({192}, {96, 128, 160, 192}, 1, 384);
  add({128}, {64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256}, 1, 256);
  add({64}, {64, 80, 96, 128, 160, 192, 256}, 1, 128);
  add({64}, {8, 16, 32, 48, 64}, 2, 128);
  add({80, 96, 112, 160}, {256}, 1, 256);
  add({112, 144, 160}, {192}, 1, 384);
  add({32, 48, 80, 96, 112, 144, 160, 176, 208, 224}, {128}, 1, 256);
  add({80, 96, 112}, {64}, 1, 128);
  add({8, 16, 32, 48}, {64}, 2, 128);
  return list;
}

bool splits_columns(int64_t rows, int threads) {
  return rows % 64 == 0 && rows / 64 % (threads / 128) != 0;
}

/// A maximum that is rounded off, since units that are nearly as busy delay each other.
double longest_of(std::initializer_list<double> times) {
  double cubes = 0;
  for (const double time : times) cubes += time * time * time;
  return std::cbrt(cubes);
}

/// Times are in cycles, and a line is 128 bytes of one row along k. The constants are a fit of
/// logarithms, by least squares, to some 30 tilings of each of 1500 random products, timed on an
/// H100 and an H200. Where the two differ, they are the H100's.
class Estimator {
 public:
  Estimator(const Machine& machine, const GpuMatmulKind& kind, const GpuProblem& problem)
      : machine_(machine), kind_(kind), p_(problem), weights_(kind.weights()) {}

  double cycles(const MatmulTiles& t) const {
    constexpr double kLaunch = 5060;
    constexpr double kSplitCluster = 1180;
    constexpr double kSecondLaunch = 1270;
    constexpr double kMergedInCycle = 375;
    constexpr double kReadAgain = 1.03;
    const Grid grid = grid_of(t);
    const double results =
        real(t.parts) * real(p_.m) * real(p_.n) * real(t.is_split() ? weights_ : 1);
    const double written = results * result_bytes(t);
    const double a = real(p_.m) * real(p_.k) * kind_.type.bytes();
    const double b = real(weights_ * p_.n) * real(p_.k) * kind_.type.bytes();
    // Both halves of L2 hold what both read.
    const double held = 0.52 * real(machine_.memory("l2").bytes);
    const double missed = 1 / (1 + std::pow(held / (a + b + written), 4));

    const int size = size_of(t.cluster);
    const Waits waits = waits_of(size);
    const double step = lines_of(t) * line_cycles(t, grid, missed) + waits.each_step;
    const double steps = real(ceil_div(ceil_div(p_.k, t.k), t.parts));
    const double read =
        a * (grid.across > 1 ? kReadAgain : 1) + b * (grid.down > 1 ? kReadAgain : 1);
    const double work = grid.waves * (steps * step + store_cycles(t)) + waits.at_start;
    return longest_of({work, missed * (read + written) / memory_rate()}) + kLaunch +
           (t.is_split() ? kSecondLaunch + results / kMergedInCycle + (size > 1 ? kSplitCluster : 0)
                         : 0);
  }

  int64_t cores_for(const MatmulTiles& t) const {
    return std::max(cost::cores_for_clusters(machine_.cores, size_of(t.cluster)), 1);
  }

  /// The blocks of one part of the sum.
  int64_t blocks(const MatmulTiles& t) const {
    return round_up(ceil_div(p_.n, t.n), int64_t{t.cluster[0]}) *
           round_up(ceil_div(p_.m, t.m), int64_t{t.cluster[1]});
  }

 private:
  struct Grid {
    double across = 0;  ///< Blocks that share a load count once.
    double down = 0;
    double waves = 0;
    double busy = 0;  ///< The share of the cores that a wave has.
  };

  /// The blocks of a cluster wait for each other.
  struct Waits {
    double at_start = 0;
    double each_step = 0;
  };

  static Waits waits_of(int blocks) {
    if (blocks == 1) return {0, 1.5};
    if (blocks == 2) return {410, 31};
    return {620, blocks == 4 ? 13.0 : 31.0};
  }
  static bool is_turned(const MatmulTiles& t) { return t.m % 64 != 0; }
  double lines_of(const MatmulTiles& t) const {
    return real(t.k * kind_.type.bytes()) / kGpuLineBytes;
  }
  int result_bytes(const MatmulTiles& t) const {
    return (t.is_split() ? sum_type(kind_.type) : kind_.epilogue.result).bytes();
  }

  /// In bytes a cycle. Where the machine's description is silent, it is an H100's.
  double memory_rate() const {
    const double stated = machine_.memory("dram").bytes_per_second;
    return 0.87 * (stated > 0 && machine_.hertz > 0 ? stated / machine_.hertz : 1900);
  }

  Grid grid_of(const MatmulTiles& t) const {
    const int64_t all = blocks(t) * t.parts;
    const double waves = real(ceil_div(all, cores_for(t)));
    return {real(ceil_div(p_.n, t.n * t.cluster[0])), real(ceil_div(p_.m, t.m * t.cluster[1])),
            waves, real(all) / waves / machine_.cores};
  }

  double line_cycles(const MatmulTiles& t, const Grid& grid, double missed) const {
    constexpr double kOperandRow = 0.54;
    constexpr double kArrivingRow = 1.03;
    constexpr double kRowPastEnd = 10.2;
    constexpr double kBox = 77;
    constexpr double kLatency = 215;
    constexpr double kMissLatency = 625;
    const double slabs = real(is_turned(t) ? t.n : t.m) / 64 * real(weights_);
    const double columns = real(is_turned(t) ? t.m : t.n);
    const double shortening = !kind_.shortens_sums ? 0 : t.threads > 128 ? 23 : 65;
    const double of_a = 1 / real(t.cluster[0]);
    const double of_b = real(weights_) / real(t.cluster[1]);
    const auto past_end = [](int64_t side, int64_t size) {
      return real(std::max<int64_t>(side - size, 0));
    };
    // Where m or n is the contiguous axis, a tile is several boxes.
    const auto boxes = [](bool lies_across, int64_t side) {
      return lies_across ? real(side) / (side % 64 == 0 ? 64 : 32) : 1;
    };
    const double requests =
        kRowPastEnd * (past_end(t.m, p_.m) * of_a + past_end(t.n, p_.n) * of_b) +
        kBox *
            (boxes(kind_.transpose_a, t.m) + real(weights_) * boxes(!kind_.transpose_b, t.n) - 1);
    // L2 is slower with rows that straddle its lines or sectors, and with those that few read.
    const auto row_in_l2 = [](int64_t alignment, double readers) {
      return (alignment >= kGpuLineBytes ? 1.09
              : alignment >= 32          ? 1.79
                                         : 3.37) +
             1.3 * std::min(6.1 / readers, 1.0);
    };
    const double l2 = real(t.m) * of_a * row_in_l2(p_.a_alignment, grid.across) +
                      real(t.n) * of_b * row_in_l2(p_.b_alignment, grid.down);
    return longest_of({2 * slabs * columns + shortening, kOperandRow * slabs * (64 + columns),
                       kArrivingRow * real(t.m + weights_ * t.n), requests,
                       l2 * std::pow(grid.busy, 0.7),
                       (kLatency + kMissLatency * missed) / ((t.stages - 1) * lines_of(t))});
  }

  /// A warp stores its rows in the widest pieces that divide them.
  double store_cycles(const MatmulTiles& t) const {
    constexpr double kTile = 370;
    constexpr double kByte = 0.034;
    const int64_t row = t.n / (splits_columns(t.m, t.threads) ? 2 : 1) * result_bytes(t);
    const double slowdown = is_turned(t) ? 1.63 : row % 128 == 0 ? 1 : row % 64 == 0 ? 1.3 : 1.86;
    return kTile +
           kByte * slowdown * real(t.m * t.n * result_bytes(t) * (t.is_split() ? weights_ : 1));
  }

  const Machine& machine_;
  const GpuMatmulKind& kind_;
  const GpuProblem& p_;
  int64_t weights_;
};

/// Whether the program can be built on this tile, and its loads and stores keep up.
bool suits(const Config& c, const GpuMatmulKind& kind) {
  // Where m or n is the contiguous axis, narrow boxes starve all but the largest tiles.
  const auto is_fed = [&](int64_t side) {
    return side == 32 || side % (c.threads > 128 ? 32 : 64) == 0;
  };
  // A turned tile's rows are stored in short pieces, which takes TMA.
  const bool can_turn = kind.type.bits == 16 && (c.m < 64 || kind.column_multiple > 1);
  // Where two warpgroups share three slabs of rows, each takes half of the columns.
  const int64_t columns = splits_columns(c.m, c.threads) ? c.n / 2 : c.n;
  return (!kind.transpose_a || is_fed(c.m)) && (kind.transpose_b || is_fed(columns)) &&
         (c.m % 64 == 0 || can_turn) && c.stages >= 3 &&
         has_room(c, kind.weights(), kind.shortens_sums);
}

/// Each block loads eight rows or a multiple of what it shares, and most have work of their own.
bool can_share(const Config& c, const Cluster& cluster, const GpuMatmulKind& kind,
               const GpuProblem& p) {
  const int64_t a_rows = kind.transpose_a ? c.k : c.m;
  const int64_t b_rows = kind.transpose_b ? c.n : c.k;
  return a_rows / 8 % cluster[0] == 0 && b_rows / 8 % cluster[1] == 0 &&
         p.n > cluster[0] / 2 * c.n && p.m > cluster[1] / 2 * c.m;
}

/// A stage is given up where that lets the whole result wait in shared memory for its stores.
int stages_for(const Config& c, const Machine& machine, const GpuMatmulKind& kind) {
  const int64_t room = machine.shared_bytes_per_block;
  const int most = stages_in(room, c, kind.type, kind.weights());
  const int64_t stage = (c.m + kind.weights() * c.n) * c.k * kind.type.bytes();
  const int64_t beside = (room - 1024 - c.m * c.n * kind.epilogue.result.bytes()) / stage;
  return beside == most - 1 && beside >= (kind.shortens_sums ? 3 : 4) ? most - 1 : most;
}

}  // namespace

MatmulTiles hopper_tiles(const Machine& machine, const GpuMatmulKind& kind,
                         const GpuProblem& problem) {
  // Another kernel than the usual one costs a compile, and a split is the least sure.
  constexpr double kUnusual = 1.02;
  constexpr double kUnsure = 1.03;
  // Of two tiles that are estimated alike, the wide one reads less shared memory.
  constexpr double kNarrow = 1.01;
  const Estimator estimator(machine, kind, problem);
  const Config usual = common_products(machine, kind).at(0);
  MatmulTiles best;
  double least = 0;
  for (Config c : all_tiles()) {
    c.k *= kGpuLineBytes / kind.type.bytes();
    c.stages = stages_for(c, machine, kind);
    if (!suits(c, kind)) continue;
    for (const Cluster& cluster : kClusters) {
      if (!can_share(c, cluster, kind, problem)) continue;
      MatmulTiles tiles{c.m, c.n, c.k, c.threads, c.stages, 1, cluster};
      for (const int parts :
           {1, parts_for(estimator.blocks(tiles), estimator.cores_for(tiles), problem.k)}) {
        tiles.parts = parts;
        const double time =
            estimator.cycles(tiles) * (c.m == usual.m && c.n == usual.n ? 1 : kUnusual) *
            (tiles.is_split() ? kUnsure : 1) * (c.n == 64 && c.m >= 128 ? kNarrow : 1);
        if (least == 0 || time < least) std::tie(least, best) = std::pair(time, tiles);
      }
    }
  }
  if (least == 0) throw CompileError({}, "none of the operator's tiles fits this machine");
  // A long product is bound by power, which the estimate leaves out and pairs save.
  const int64_t blocks = estimator.blocks(best);
  if (size_of(best.cluster) == 1 && cost::pairs_pay(true, best.threads, blocks, machine.cores)) {
    const bool rows_pair = ceil_div(problem.m, best.m) % 2 == 0;
    const bool columns_pair = ceil_div(problem.n, best.n) % 2 == 0;
    if (columns_pair) best.cluster = {2, 1};
    if (rows_pair && (!columns_pair || kind.weights() * best.n >= best.m)) best.cluster = {1, 2};
  }
  return best;
}

}  // namespace smalti::ops
