#include "carver/cpu_blocks.h"

#include <algorithm>
#include <cmath>

#include "ir/scalar.h"
#include "runtime/thread_pool.h"

namespace smalti::carver {
namespace {

using programs::CpuTiles;
using programs::sum_type;

constexpr int64_t kTallStrip = 60;
constexpr int64_t kShortStrip = 12;

/// With wide vectors or tiles, a strip of a stays in the first cache while b streams from the
/// second. With narrow ones, a b that outgrows the second cache stays panel by panel, and meets a
/// tall strip.
int64_t strip_for(const Machine& machine, const CpuProblem& p) {
  if (uses_amx(machine, p.kind.type)) return 32;
  const int64_t for_transposing = 48;  // Whole blocks of any width of vector.
  if (machine.has("avx512")) {
    if (p.is_swapped) return for_transposing;
    // A sliver has too few sums to keep the units busy.
    return p.m <= 16 && round_up(p.m, int64_t{4}) != kShortStrip ? 8 : kShortStrip;
  }
  // More rows than the first cache has ways may push each other out of it.
  if (p.n <= lanes_of(machine, p.kind.type)) return 8;
  if (p.m >= kTallStrip && std::min(p.n, p.k) > 64 &&
      p.n * p.k * sum_type(p.kind.type).bytes() > machine.memory("l2").bytes) {
    return kTallStrip;
  }
  return p.is_swapped ? for_transposing : kShortStrip;
}

/// A copy costs time that no product overlaps. It pays where many panels read it, and the rows of
/// the tensor itself would share the first cache badly.
bool copies_a(const Machine& machine, const CpuProblem& p, const CpuTiles& tiles) {
  if (!is_native(machine, p.kind.type) || p.kind.form.is_scaled()) return true;
  // In place, what is ragged is copied anew for each panel.
  if (p.m % tiles.sliver != 0 && p.m < 16 * tiles.strip && p.n > tiles.panel) return true;
  if (p.k % tiles.step != 0 && (p.n >= 8 * tiles.lanes || p.k < 4 * tiles.step)) return true;
  const bool amx = uses_amx(machine, p.kind.type);
  if (p.kind.transpose_a)
    return amx || tiles.strip > kShortStrip || (p.a_pitch > 256 && p.n > tiles.panel);
  if (p.n < 8 * tiles.lanes) return false;
  const bool has_wide_blocks = p.n >= 2048 && p.m * p.n / thread_count() >= 1 << 20;
  if (amx) return !p.a_is_aligned || (has_wide_blocks && p.a_pitch >= 2048);
  return tiles.may_pair || p.a_pitch >= (machine.has("avx512") ? 2048 : 1024);
}

/// b needs no packing if its rows are panels already, or if it is near and is used seldom.
bool packs_b(const Machine& machine, const CpuProblem& p, const CpuTiles& tiles) {
  const v1::DataType type = p.kind.type;
  if (type != sum_type(type) || p.kind.transpose_b || tiles.strip > kShortStrip || tiles.may_pair ||
      p.kind.form.is_scaled())
    return true;
  const bool is_ragged = p.n % tiles.lanes != 0;
  const int64_t room = machine.memory("l2").bytes;
  // Rows that straddle cache lines, or share their sets, are slower to read in place.
  const bool is_awkward = !p.b_is_aligned || p.b_pitch % 8192 == 0;
  const int64_t seldom = is_awkward ? 32 : p.b_pitch * p.k <= room ? 96 : 48;
  if (p.m <= seldom && p.b_pitch * p.k <= 2 * room && (!is_ragged || p.n >= 8 * tiles.lanes))
    return false;
  if (is_ragged || p.b_pitch > 512) return true;
  return p.b_pitch > tiles.panel * type.bytes() && p.m > 3 * tiles.strip &&
         p.b_pitch * p.k > machine.memory("l1").bytes;
}

/// With 32 registers, a panel of three or four vectors takes fewer loads for each product than one
/// of two, and the loads bind on some cores. Four take b faster than the third cache gives it.
void widen_panel(const Machine& machine, const CpuProblem& p, CpuTiles& tiles) {
  const int64_t bytes = p.n * p.k * sum_type(p.kind.type).bytes();
  const int64_t room = machine.memory("l2").bytes;
  const bool is_widest = bytes <= room || p.n <= 16 * tiles.lanes;
  // A few rows may read b in place, unless it is far.
  const int64_t few_rows = is_widest || bytes <= 2 * room ? 96 : 32;
  if (!machine.has("avx512") || uses_amx(machine, p.kind.type) || tiles.may_pair ||
      p.m <= few_rows || p.n < 8 * tiles.lanes || p.k < 64)
    return;
  tiles.panel = (is_widest ? 4 : 3) * tiles.lanes;
  if (!is_widest && !p.is_swapped) tiles.strip = 8;
}

/// Those that share one product. Each should get a few blocks, unless the products divide evenly.
int64_t threads_for(const CpuProblem& problem) {
  const int64_t threads = thread_count();
  if (problem.items == 1 || problem.items % threads == 0) return ceil_div(threads, problem.items);
  return ceil_div(4 * threads, problem.items);
}

class BlockPlanner {
 public:
  BlockPlanner(const Machine& machine, const CpuProblem& problem, const CpuTiles& tiles)
      : kind_(problem.kind),
        tiles_(tiles),
        m_(problem.m),
        n_(problem.n),
        k_(std::max<int64_t>(problem.k, 1)),
        threads_(threads_for(problem)),
        most_parts_(kind_.form.is_plain() ? threads_ : 1),
        bytes_(kind_.type.bytes()),
        sum_bytes_(sum_type(kind_.type).bytes()),
        result_bytes_(kind_.result.bytes()),
        second_cache_(real(machine.memory("l2").bytes)),
        on_tiles_(uses_amx(machine, kind_.type)),
        per_cycle_(on_tiles_ ? 800.0 / kind_.type.bytes() : real(2 * tiles.lanes)),
        per_visit_(on_tiles_ ? 0.2 : 2 / real(tiles.lanes)) {}

  CpuBlocks best() {
    constexpr int64_t kShortestPart = 256;
    const int64_t shallowest =
        std::clamp(length(1), programs::kShallowest, std::max<int64_t>(64, 2 * tiles_.step));
    int64_t widest = ceil_div(n_, tiles_.panel);
    if (tiles_.packed > 0) widest = std::min(widest, tiles_.packed / shallowest);
    if (tiles_.sums > 0) widest = std::min(widest, tiles_.sums);
    for (int64_t parts = 1; parts <= most_parts_ && (parts == 1 || parts * kShortestPart <= k_);
         parts *= 2) {
      for (int64_t fewest = ceil_div(n_, widest * tiles_.panel);; fewest *= 2) {
        try_columns(fewest, parts);
        if (fewest % threads_ != 0) try_columns(round_up(fewest, threads_), parts);
        if (fewest * tiles_.panel >= n_) break;
      }
    }
    if (least_rounds_ == 1) best_.rows = piece_of(best_);
    return best_;
  }

 private:
  void try_columns(int64_t across, int64_t parts) {
    const int64_t panels = ceil_div(n_, across * tiles_.panel);
    const int64_t beside = ceil_div(n_, panels * tiles_.panel) * parts;
    const int64_t needed = length(parts);
    const int64_t in_place = static_cast<int64_t>(second_cache_) / 4 / (tiles_.panel * bytes_);
    const int64_t deepest =
        (tiles_.packed > 0 ? tiles_.packed : std::max(in_place, tiles_.depth)) / panels;
    for (const int64_t fraction : {1, 2, 4, 16}) {
      // Rounds start on cache lines, and hold whole copies of a if they can.
      const int64_t most = deepest / fraction;
      const int64_t unit = tiles_.copies_a && most >= tiles_.depth
                               ? tiles_.depth
                               : std::max<int64_t>(tiles_.step, 16);
      if (needed > most && most < unit) break;
      const int64_t rounds = needed <= most ? 1 : ceil_div(needed, most / unit * unit);
      const int64_t held = rounds == 1 ? needed : round_up(ceil_div(needed, rounds), unit);
      const int64_t fewest =
          rounds == 1 || tiles_.sums == 0 ? 1 : ceil_div(m_, tiles_.sums / panels * tiles_.strip);
      const int64_t waves = ceil_div(fewest * beside, threads_);
      for (const int64_t more : {0, 1, 2, 3}) {
        const int64_t down = std::max(fewest, (waves + more) * threads_ / beside);
        const CpuBlocks blocks{round_up(ceil_div(m_, down), tiles_.sliver), panels * tiles_.panel,
                               held / tiles_.step, parts};
        const double time = cycles(blocks, rounds);
        if (least_ == 0 || time < least_)
          std::tie(least_, best_, least_rounds_) = std::tuple(time, blocks, rounds);
      }
    }
  }

  /// Blocks of one round keep their panels, so each can be cut into pieces of a few strips for
  /// little, and the faster threads take more. Paired products would sum their terms again.
  int64_t piece_of(const CpuBlocks& blocks) const {
    const double least_cycles = std::max(64000 / real(threads_), 4000.0);
    if (threads_ == 1 || tiles_.may_pair || tiles_.packed == 0) return blocks.rows;
    const double strip = real(tiles_.strip * blocks.columns * length(blocks.parts)) / per_cycle_;
    const int64_t rows = static_cast<int64_t>(std::ceil(least_cycles / strip)) * tiles_.strip;
    const bool is_even = blocks.rows % rows == 0 || blocks.rows >= 6 * rows;
    return is_even ? rows : blocks.rows;
  }

  int64_t length(int64_t parts) const { return ceil_div(k_, parts * tiles_.step) * tiles_.step; }

  double cycles(const CpuBlocks& blocks, int64_t rounds) const {
    // Cycles for a byte, and the bytes that the start of a run of memory is worth.
    constexpr double kPrefetched = 0.07;
    constexpr double kAwaited = 0.15;
    constexpr double kRunStart = 256;
    constexpr double kFarRunStart = 1536;
    constexpr double kWaking = 4000;
    constexpr double kStripe = 250;
    const double rows = real(std::min(blocks.rows, m_));
    const double columns = real(blocks.columns);
    const double depth = real(length(blocks.parts));
    const double bytes = bytes_;
    const double round = depth / real(rounds);
    const int64_t count = ceil_div(m_, blocks.rows) * ceil_div(n_, blocks.columns) * blocks.parts;
    const double waves = real(ceil_div(count, threads_));

    // Whole rows of a tensor follow each other, and make one run.
    const auto slowdown = [&](double side, int64_t whole_side, bool runs_along_k) {
      const bool is_whole = runs_along_k ? round >= real(k_) : side >= real(whole_side);
      const bool is_far = real(whole_side * k_) * bytes > 8 * second_cache_;
      return 1 + (is_far ? kFarRunStart : kRunStart) / ((is_whole       ? side * round
                                                         : runs_along_k ? round
                                                                        : side) *
                                                        bytes);
    };
    const double own_rows = std::min(waves * rows, real(m_));
    const bool is_near =
        (own_rows + std::min(waves * columns, real(n_))) * depth * bytes <= second_cache_ / 2;
    const double fresh = tiles_.copies_a ? 1 : 0.15 + own_rows / (waves * rows);
    const double a_byte =
        kPrefetched * (is_near ? fresh / 2 : slowdown(rows, m_, !kind_.transpose_a));
    const double filling = columns * round * bytes / second_cache_;
    double b_byte = is_near ? 2 * kPrefetched * (1 + filling)
                            : (kPrefetched + kAwaited / real(rounds)) *
                                  slowdown(columns, n_, kind_.transpose_b);
    if (tiles_.packed == 0) b_byte = kPrefetched / 2;
    if (filling > 0.5) b_byte += kPrefetched / 2;
    // The next round's rows of b are fetched beside this one's panels, and the sums.
    const double sum_bytes = rows * columns * sum_bytes_;
    if (rounds > 1 && tiles_.packed > 0 && !is_near)
      b_byte += kAwaited * std::clamp(2 * filling + sum_bytes / second_cache_ - 0.65, 0.0, 1.0);
    const double factors = (rows * a_byte + columns * b_byte) * depth * bytes;

    const double spills =
        real(rounds - 1) * sum_bytes * kPrefetched * std::min(sum_bytes / (1 << 20), 1.0);
    const double visits = real(rounds * ceil_div(blocks.steps * tiles_.step, tiles_.depth));
    const double products = rows * columns * (depth / per_cycle_ + visits * per_visit_);
    const double merging = blocks.parts > 1 ? kWaking + 4 * kAwaited * sum_bytes : 0;
    // Where threads write short parts of one row, their prefetchers take lines from each other.
    // That stalls a tile's store for longest.
    const int64_t shortest = on_tiles_ && tiles_.sums == 0 ? 2048 : 1024;
    const bool is_shared = threads_ > 1 && blocks.columns * result_bytes_ < shortest;
    // Short sums do not hide the wait for the start of each part either.
    const double striping = blocks.columns < n_ && (is_shared || k_ <= 128) ? rows * kStripe : 0;
    // Among many threads some are slow, and the others wait for their last blocks.
    // Threads that share a core's tile unit differ most.
    const double piece = rounds == 1 ? real(piece_of(blocks)) / real(blocks.rows) : 1;
    const double straggling =
        piece * std::min(real(threads_ - 1) / 10, 1.0) * (on_tiles_ ? 1 : 0.3);
    return (waves + straggling) * (products + factors + spills + merging + striping) +
           (count > 1 ? kWaking : 0);
  }

  const programs::CpuProductKind& kind_;
  const CpuTiles& tiles_;
  int64_t m_, n_, k_, threads_, most_parts_;
  int bytes_, sum_bytes_, result_bytes_;  ///< Of an element.
  double second_cache_;
  bool on_tiles_;
  double per_cycle_;  ///< Multiply-adds.
  double per_visit_;  ///< Cycles to take a sum into a register, and to put it back.
  CpuBlocks best_;
  double least_ = 0;
  int64_t least_rounds_ = 0;
};

}  // namespace

CpuTiles packed_tiles(const Machine& machine, const CpuProblem& problem, bool fast_math) {
  constexpr int64_t kSmallCache = 512 << 10;
  constexpr int64_t kSummedRows = 1024;
  const v1::DataType type = problem.kind.type;
  const bool amx = uses_amx(machine, type);
  const int64_t bytes = (amx ? type : sum_type(type)).bytes();
  const int64_t lanes = lanes_of(machine, type);
  CpuTiles tiles{.strip = strip_for(machine, problem),
                 .sliver = amx ? 16 : 4,
                 .panel = problem.n > lanes ? 2 * lanes : lanes,
                 .lanes = lanes,
                 .step = amx                      ? 64 / bytes
                         : type == sum_type(type) ? 1
                                                  : 4,
                 .transposes_result = problem.is_swapped,
                 .may_pair = fast_math && !amx && sum_type(type) == v1::float32};
  widen_panel(machine, problem, tiles);
  tiles.copies_a = copies_a(machine, problem, tiles);
  tiles.may_pair = tiles.may_pair && tiles.copies_a;
  tiles.has_ragged_step = !tiles.copies_a && problem.k % tiles.step != 0;
  tiles.depth = (tiles.copies_a ? 1024 : 4096) / bytes;
  int64_t room = machine.memory("l2").bytes;
  // The hardware follows rows that are read once, and those of a small tensor are at hand.
  tiles.prefetches =
      tiles.copies_a || (problem.n > tiles.panel && 2 * problem.m * problem.k * bytes > room);
  // Storing a tile stalls the unit until its lines have come, which a vector's store does not.
  const bool stalls = amx && problem.m * problem.n * sum_type(type).bytes() > room;
  // A product of a step or two has no time in which to prefetch.
  tiles.prefetches = (tiles.prefetches || stalls) && !(amx && problem.k <= 2 * tiles.step);

  // A tall strip reads b seldom enough for it to be in the third cache.
  if (tiles.strip == kTallStrip && room <= kSmallCache)
    room = std::clamp(machine.memory("l3").bytes / thread_count(), room, 8 * room);
  // Half of the room, or the little more that lets panels of three vectors be a power of two deep.
  const int64_t sixteenths = tiles.panel == 3 * lanes ? 9 : 8;
  if (packs_b(machine, problem, tiles))
    tiles.packed = std::max(room * sixteenths / 16 / (tiles.panel * bytes), tiles.depth);
  // Sums that are visited often are better dense, unless a strip has few enough rows to share the
  // first cache. A ragged edge of few columns is most of them.
  const bool prefers_tile =
      problem.n >= 8 * tiles.lanes
          ? problem.k * bytes > 4096 && (tiles.strip > 8 || tiles.panel < 3 * lanes)
          : problem.n % lanes != 0;
  // A product that leaves one tensor takes none in place.
  const bool spares_b = tiles.packed == 0 && problem.m % tiles.sliver != 0 && tiles.copies_a;
  if (prefers_tile || stalls || spares_b || problem.is_swapped ||
      problem.kind.form.batching == programs::Batching::Experts ||
      problem.kind.result != sum_type(type))
    tiles.sums =
        std::max<int64_t>(room / 2048 / tiles.panel, 1) * ceil_div(kSummedRows, tiles.strip);
  // Where little is summed, writing the result is most of the work. Its pieces should not then
  // share cache lines.
  tiles.writes_strips = tiles.sums > 0 && !problem.is_swapped && problem.k * bytes <= 256 &&
                        problem.n * problem.kind.result.bytes() % 64 != 0;
  return tiles;
}

CpuBlocks packed_blocks(const Machine& machine, const CpuProblem& problem, const CpuTiles& tiles) {
  return BlockPlanner(machine, problem, tiles).best();
}

bool is_thin(const Machine& machine, const programs::CpuProductKind& kind, int64_t m, int64_t n,
             int64_t k) {
  const v1::DataType type = kind.type;
  if (kind.transpose_b) return m <= (is_native(machine, type) && n >= 16 ? 1 : 4);
  if (uses_amx(machine, type)) return m <= 4;
  if (n <= 128) return m == 1;
  const int64_t bytes = n * k * type.bytes();
  const int64_t room = machine.memory("l2").bytes;
  if (bytes <= room) return m <= (type == sum_type(type) && machine.has("avx512") ? 6 : 8);
  if (!type.is_float() || kind.transpose_a || k < 128) return m <= 8;
  return m <= (bytes <= 2 * room ? 20 : programs::kThinRows);
}

// Where b is (k, n), threads share out k before its rows get too short for the prefetchers.
CpuBlocks thin_blocks(const CpuProblem& problem) {
  constexpr int64_t kSmallestShare = 1 << 16;  // In elements of b.
  constexpr int64_t kShortestRun = 4096;       // In bytes.
  constexpr int64_t kMultiple = 32;
  const int64_t n = problem.n;
  const int64_t shares = n * problem.k / kSmallestShare;
  int64_t count = std::clamp<int64_t>(shares, 1, threads_for(problem));
  // Among many threads some are slow. Smaller blocks even that out, unless they add many sums.
  if (count > 2 && (problem.kind.transpose_b || problem.m == 1))
    count *= std::clamp<int64_t>(shares / count / 4, 1, 4);
  int64_t across = count;
  const bool has_parts = !problem.kind.transpose_b && problem.kind.form.is_plain();
  while (has_parts && across > 1 &&
         (count % across != 0 || n * problem.kind.type.bytes() < across * kShortestRun))
    --across;
  const int64_t widest = programs::kThinSums / problem.m / kMultiple * kMultiple;
  return {.columns = round_up(ceil_div(n, round_up(ceil_div(n, widest), across)), kMultiple),
          .parts = count / across};
}

}  // namespace smalti::carver
