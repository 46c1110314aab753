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

bool is_made(const CpuProblem& p) { return p.source != CpuSource::Matrices; }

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
      p.n * p.k * operand_bytes(machine, p.kind.type) > machine.memory("l2").bytes) {
    return kTallStrip;
  }
  return p.is_swapped ? for_transposing : kShortStrip;
}

/// A copy costs time that no product overlaps. It pays where many panels read it, and the rows of
/// the tensor itself would share the first cache badly.
bool copies_a(const Machine& machine, const CpuProblem& p, const CpuTiles& tiles) {
  if (!is_native(machine, p.kind.type) || p.kind.form.is_scaled() || is_made(p)) return true;
  // In place, what is ragged is copied anew for each panel.
  if (p.m % tiles.sliver != 0 && p.m < 16 * tiles.strip && p.n > tiles.panel) return true;
  if (p.k % tiles.step != 0 && (p.n >= 8 * tiles.lanes || p.k < 4 * tiles.step)) return true;
  const bool amx = uses_amx(machine, p.kind.type);
  if (p.kind.transpose_a)
    return tiles.step > 1 || tiles.strip > kShortStrip || (p.a_pitch > 256 && p.n > tiles.panel);
  if (p.n < 8 * tiles.lanes) return false;
  const bool has_wide_blocks = p.n >= 2048 && p.m * p.n / thread_count() >= 1 << 20;
  if (amx) return !p.a_is_aligned || (has_wide_blocks && p.a_pitch >= 2048);
  // A tile keeps what its rows must take off the sums, for paired products or offset bytes.
  if (tiles.may_pair || (p.kind.type == v1::int8 && p.n >= 16 * tiles.lanes)) return true;
  return p.a_pitch >= (machine.has("avx512") ? 2048 : 1024);
}

/// b needs no packing if its rows are panels already, or if it is near and is used seldom.
bool packs_b(const Machine& machine, const CpuProblem& p, const CpuTiles& tiles) {
  const v1::DataType type = p.kind.type;
  if (type != sum_type(type) || p.kind.transpose_b || tiles.strip > kShortStrip || tiles.may_pair ||
      p.kind.form.is_scaled() || is_made(p))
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
  const int64_t bytes = p.n * p.k * operand_bytes(machine, p.kind.type);
  const int64_t room = machine.memory("l2").bytes;
  const bool is_widest = bytes <= room || p.n <= 16 * tiles.lanes;
  if (machine.has("avx512") && !uses_amx(machine, p.kind.type) && !p.is_swapped && p.m > 16 &&
      ceil_div(p.n, tiles.lanes) == 3) {
    tiles.panel = 3 * tiles.lanes;
    tiles.strip = 8;
    return;
  }
  // A few rows may read b in place, unless it is far.
  const int64_t few_rows = is_widest || bytes <= 2 * room ? 96 : 32;
  if (!machine.has("avx512") || uses_amx(machine, p.kind.type) || p.m <= few_rows ||
      p.n < (is_made(p) ? 4 : 8) * tiles.lanes || p.k < 64)
    return;
  if (tiles.may_pair) {
    // Two vectors of three are paired, which keeps the adders as busy as the multipliers. Seven
    // rows then fill the registers.
    if (std::ranges::count(machine.units, "add", &Unit::name) == 0 || p.is_swapped || p.k < 256)
      return;
    tiles.panel = 3 * tiles.lanes;
    tiles.sliver = tiles.strip = 7;
    return;
  }
  // Threads that stand side by side get whole panels, and the last one what is left.
  const int64_t share = ceil_div(p.n, static_cast<int64_t>(std::sqrt(thread_count())));
  if (!is_widest && 20 * round_up(share, 3 * tiles.lanes) > 21 * round_up(share, tiles.panel) &&
      share < p.n)
    return;
  tiles.panel = (is_widest ? 4 : 3) * tiles.lanes;
  if (!is_widest && !p.is_swapped) tiles.strip = 8;
}

/// Makes a strip a whole part of a line of pixels, if there is one that fills the registers. It is
/// then read in place.
bool fit_to_lines(const Machine& machine, const CpuProblem& p, CpuTiles& tiles) {
  constexpr int64_t kTallest = 32;
  constexpr int64_t kShortestStep = 48;  // Each is a call, which loads and stores its sums.
  if (p.line == 0 || tiles.step < kShortestStep || uses_amx(machine, p.kind.type) ||
      !is_native(machine, p.kind.type))
    return false;
  const int64_t most_sums = machine.has("avx512") ? 24 : 12;
  int64_t best = most_sums / 2;
  for (int64_t vectors = most_sums / 6; vectors >= 2; vectors /= 2) {
    if (vectors > 2 && p.n <= 2 * tiles.lanes) continue;
    for (int64_t strip = 1; strip <= kTallest; ++strip) {
      const int64_t sums = strip / ceil_div(strip, most_sums / vectors) * vectors;
      if (p.line % strip != 0 || sums <= best) continue;
      best = sums;
      tiles.sliver = tiles.strip = strip;
      tiles.panel = vectors * tiles.lanes;
    }
  }
  return best > most_sums / 2;
}

/// What an instruction, or any that may stand for it, takes along k.
int64_t least_step(const Machine& machine, v1::DataType type) {
  if (uses_amx(machine, type)) return 64 / type.bytes();
  return type == sum_type(type) ? 1 : 4;
}

/// Those that share one product. Each should get a few blocks, unless the products divide evenly.
int64_t threads_for(const CpuProblem& problem) {
  const int64_t threads = thread_count();
  if (problem.items == 1 || problem.items % threads == 0) return ceil_div(threads, problem.items);
  return ceil_div(4 * threads, problem.items);
}

/// The multiply-adds of one issue on each of a core's units.
int64_t breadth_of(const Machine& machine, const CpuProblem& p, const CpuTiles& tiles) {
  const v1::DataType type = p.kind.type;
  if (uses_amx(machine, type)) return 800 / type.bytes();
  return 2 * tiles.lanes * sum_type(type).bytes() / operand_bytes(machine, type);
}

/// How the threads share a product: so many stand along m, along n and along k.
struct Grid {
  int64_t down = 1;
  int64_t across = 1;
  int64_t parts = 1;
};

/// Of the ways to share a product among the threads, and to fit the shares to the second cache, the
/// choice is the one whose busiest thread moves the fewest bytes.
class Blocking {
 public:
  Blocking(const Machine& machine, const CpuProblem& problem, const CpuTiles& tiles)
      : p_(problem),
        t_(tiles),
        k_(std::max<int64_t>(problem.k, 1)),
        bytes_(problem.kind.type.bytes()),
        second_cache_(machine.memory("l2").bytes),
        breadth_(breadth_of(machine, problem, tiles)),
        on_tiles_(uses_amx(machine, problem.kind.type)),
        threads_(is_small() ? 1 : threads_for(problem)) {}

  CpuBlocks best() const {
    constexpr int64_t kShortestPart = 256;
    constexpr int64_t kNarrow = 96;
    const int64_t most_parts =
        p_.kind.form.is_plain() && !is_made(p_) ? std::min(threads_, k_ / kShortestPart) : 1;
    const int64_t usual = 1024 / bytes_;  // The depth of a round.
    CpuBlocks chosen;
    double least = 0;
    for (int64_t parts = 1; parts == 1 || parts <= most_parts; parts *= 2) {
      const int64_t each = threads_ / parts;
      for (int64_t across = 1; across <= each; ++across) {
        if (each / (each / across) != across) continue;  // More would fit beside them.
        for (const int64_t depth : {k_, 2 * usual, usual, usual / 2, usual / 4}) {
          const CpuBlocks blocks = fitted({each / across, across, parts}, depth);
          const double moved = traffic(blocks);
          if (least == 0 || moved < least) std::tie(least, chosen) = std::pair(moved, blocks);
          // Where threads are many, one round is taken unless it is narrow: it comes in pieces.
          if (is_crowded() && has_one_round(blocks) && blocks.columns >= kNarrow) break;
        }
      }
    }
    chosen.rows = piece_of(chosen);
    return chosen;
  }

 private:
  static constexpr double kFarRun = 2048;

  /// Too small to wake another thread for.
  bool is_small() const {
    constexpr int64_t kLeastIssues = 2000;
    constexpr int64_t kBytesForIssue = 16;
    const double elements = real(p_.m) * real(k_ + p_.n) + real(p_.n * k_);
    return real(p_.m * p_.n) * real(k_) / real(breadth_) + elements * bytes_ / kBytesForIssue <
           kLeastIssues;
  }

  /// Among many threads some are slow, and the others wait for their last blocks.
  bool is_crowded() const { return threads_ >= 4; }
  int64_t length(int64_t parts) const { return ceil_div(k_, parts * t_.step) * t_.step; }
  bool has_one_round(const CpuBlocks& blocks) const {
    return blocks.steps * t_.step >= length(blocks.parts);
  }

  /// The widest blocks that a thread's share divides into evenly, with panels of at least that
  /// depth in the cache.
  CpuBlocks fitted(Grid grid, int64_t depth) const {
    constexpr int64_t kFewRows = 128;
    const int64_t terms = length(grid.parts);
    const int64_t rows = ceil_div(p_.m, grid.down);
    const int64_t share = ceil_div(p_.n, grid.across * t_.panel);
    // Few rows spend their time waiting for b. Its next round then gets room to arrive early.
    const bool streams_b = t_.packed > 0 && p_.source != CpuSource::LowBitWeight &&
                           rows <= kFewRows &&
                           (rows + share * t_.panel) * terms * bytes_ > second_cache_ / 2;
    const int64_t in_place = std::max(second_cache_ / 4 / (t_.panel * bytes_), t_.depth);
    const int64_t room = (t_.packed > 0 ? t_.packed : in_place) / (streams_b ? 2 : 1);
    // Rounds start on cache lines. Paired products need whole copies of a.
    const int64_t least = t_.may_pair ? t_.depth : round_up(16, t_.step);
    const int64_t held_at_least = std::min(round_up(depth, least), terms);
    int64_t widest = std::max<int64_t>(room / std::max(held_at_least, programs::kShallowest), 1);
    if (t_.sums > 0) widest = std::min(widest, t_.sums);
    const int64_t panels = ceil_div(share, ceil_div(share, widest));

    // Other rounds too hold whole copies of a if they can.
    int64_t most = room / panels;
    if (streams_b) most = std::min(most, std::max<int64_t>(terms / 8, 256 / bytes_));
    const int64_t unit = t_.copies_a && most >= t_.depth ? t_.depth : least;
    const int64_t rounds = terms <= most ? 1 : ceil_div(terms, std::max(most / unit * unit, unit));
    const int64_t held = rounds == 1 ? terms : round_up(ceil_div(terms, rounds), unit);
    if (rounds > 1 && is_crowded() && panels == share && rows > kFewRows) grid.down *= 2;
    if (rounds > 1 && t_.sums > 0)
      grid.down = round_up(ceil_div(p_.m, t_.sums / panels * t_.strip), grid.down);
    return {round_up(ceil_div(p_.m, grid.down), t_.sliver), panels * t_.panel, held / t_.step,
            grid.parts};
  }

  /// The bytes that prefetchers fetch in vain at the end of a run, in a factor with that other
  /// side.
  double run_in(int64_t side) const {
    return side * k_ * bytes_ > 8 * second_cache_ ? kFarRun : 128;
  }

  /// In bytes, for the thread with the most blocks.
  double traffic(const CpuBlocks& blocks) const {
    constexpr double kLeastMerge = 65536;
    const double rows = real(blocks.rows);
    const double columns = real(std::min(blocks.columns, round_up(p_.n, t_.lanes)));
    const double terms = real(length(blocks.parts));
    const int64_t held = blocks.steps * t_.step;
    const double rounds = std::ceil(terms / real(held));
    const double runs_along_k = held < k_ ? rounds : 0;
    const bool cuts_rows = blocks.columns < p_.n;
    const double sums = rows * columns * sum_type(p_.kind.type).bytes();
    double moved = rows * (terms * bytes_ + runs_along_k * run_in(p_.m)) + (rounds - 1) * sums;
    if (t_.packed == 0) {
      moved += columns * terms * bytes_ / 2;  // It is near.
    } else {
      // The first round counts twice, since nothing has asked for it.
      const double runs = p_.kind.transpose_b ? columns * runs_along_k : (cuts_rows ? terms : 0);
      moved += columns * (terms + real(held)) * bytes_ + runs * run_in(p_.n);
    }
    // Threads that write short parts of one row take its lines from each other.
    const int64_t shortest = on_tiles_ && t_.sums == 0 ? 2048 : 1024;
    const bool is_shared = threads_ > 1 && blocks.columns * p_.kind.result.bytes() < shortest;
    if (cuts_rows && (is_shared || k_ <= 128)) moved += kFarRun * rows;
    // A part's sums go to memory and back, and then to another thread.
    if (blocks.parts > 1) moved += kLeastMerge + 6 * sums;
    const int64_t count = ceil_div(p_.m, blocks.rows) * ceil_div(p_.n, blocks.columns);
    const double last = is_crowded() ? real(piece_of(blocks)) / rows / 2 : 0;
    return (real(ceil_div(count * blocks.parts, threads_)) + last) * moved;
  }

  /// Blocks of one round keep their panels, so each can be cut into pieces of a few strips for
  /// little, and the faster threads take more. Paired products would sum their terms again.
  int64_t piece_of(const CpuBlocks& blocks) const {
    // Panels that pass through another tile are not kept.
    if (p_.source == CpuSource::LowBitWeight || p_.kind.form.b_scale) return blocks.rows;
    if (threads_ == 1 || t_.may_pair || !has_one_round(blocks)) return blocks.rows;
    if (t_.packed == 0)
      return blocks.rows < 8 * t_.strip ? blocks.rows : round_up(blocks.rows / 4, t_.sliver);
    const int64_t least_issues = std::max<int64_t>(64000 / threads_, 4000);
    const int64_t strip = t_.strip * blocks.columns * length(blocks.parts);
    const int64_t rows = ceil_div(least_issues * breadth_, strip) * t_.strip;
    const bool is_even = blocks.rows % rows == 0 || blocks.rows >= (is_crowded() ? 3 : 6) * rows;
    return is_even ? rows : blocks.rows;
  }

  const CpuProblem& p_;
  const CpuTiles& t_;
  int64_t k_;
  int bytes_;  ///< Of an element.
  int64_t second_cache_;
  int64_t breadth_;
  bool on_tiles_;
  int64_t threads_;
};

}  // namespace

int64_t step_along_run(const Machine& machine, v1::DataType type, int64_t length) {
  constexpr int64_t kLongest = 384;
  const int64_t least = least_step(machine, type);
  if (length <= kLongest) return round_up(length, least);
  const int64_t unit = std::max<int64_t>(least, 16);
  for (int64_t step = kLongest; step >= kLongest / 6; step -= unit) {
    if (length % step == 0) return step;
  }
  return round_up(ceil_div(length, ceil_div(length, kLongest)), unit);
}

CpuTiles packed_tiles(const Machine& machine, const CpuProblem& problem, bool fast_math) {
  constexpr int64_t kSmallCache = 512 << 10;
  constexpr int64_t kSummedRows = 1024;
  const v1::DataType type = problem.kind.type;
  const bool amx = uses_amx(machine, type);
  const int64_t bytes = operand_bytes(machine, type);
  const int64_t lanes = lanes_of(machine, type);
  CpuTiles tiles{.strip = strip_for(machine, problem),
                 .sliver = amx ? 16 : 4,
                 .panel = problem.n > lanes ? 2 * lanes : lanes,
                 .lanes = lanes,
                 .step = problem.step > 0 ? problem.step : least_step(machine, type),
                 .transposes_result = problem.is_swapped,
                 .may_pair = fast_math && bytes == 4 && type.is_float()};
  widen_panel(machine, problem, tiles);
  tiles.copies_a = !fit_to_lines(machine, problem, tiles) && copies_a(machine, problem, tiles);
  tiles.may_pair = tiles.may_pair && tiles.copies_a;
  tiles.has_ragged_step = !tiles.copies_a && problem.k % tiles.step != 0;
  // Gathering a strip starts slowly, so it takes all that the first cache has room for.
  const int64_t gathered =
      problem.source == CpuSource::Images ? machine.memory("l1").bytes / 20 : 1024;
  tiles.depth =
      std::max<int64_t>((tiles.copies_a ? gathered : 4096) / bytes / tiles.step, 1) * tiles.step;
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
  if (is_made(problem) || prefers_tile || stalls || spares_b || problem.is_swapped ||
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

Shape code_of(const CpuTiles& t) {
  int64_t flags = 0;
  for (const bool flag :
       {t.copies_a, t.has_ragged_step, t.prefetches, t.writes_strips, t.transposes_result})
    flags = flags << 1 | (flag ? 1 : 0);
  return {t.strip, t.sliver, t.panel, t.step, t.depth, t.packed, t.sums, flags};
}

CpuBlocks packed_blocks(const Machine& machine, const CpuProblem& problem, const CpuTiles& tiles) {
  return Blocking(machine, problem, tiles).best();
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
