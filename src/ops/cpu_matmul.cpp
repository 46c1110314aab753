// The matrix product on a CPU: the choice of a program, its tiles and its blocks.
#include <algorithm>

#include "ops/calls.h"
#include "ops/cpu_products.h"
#include "runtime/thread_pool.h"

namespace smalti::ops {
namespace {

/// With no more rows than this, b is packed in shallow and wide rounds, whose long runs load
/// faster.
constexpr int64_t kFewRows = 64;

bool uses_amx(const Machine& machine, DataType type) {
  return (type == kBFloat16 && machine.has("amx_bf16")) ||
         (type == kInt8 && machine.has("amx_int8"));
}

/// Of a vector of sums.
int64_t lanes_of(const Machine& machine, DataType type) {
  return (machine.has("avx512") ? 64 : machine.has("avx2") ? 32 : 16) / sum_type(type).bytes();
}

/// With wide vectors or tiles, a strip of a stays in the first cache while b streams from the
/// second. With narrow vectors a panel of b stays and meets a tall strip, so b is read seldom
/// enough to be in the third cache, where the second is small.
CpuTiles tiles_for_machine(const Machine& machine, DataType type, int64_t n, bool is_shallow) {
  constexpr int64_t kSmallCache = 512 << 10;
  constexpr int64_t kSummedRows = 1024;
  const bool amx = uses_amx(machine, type);
  const bool is_wide = amx || machine.has("avx512");
  const int64_t bytes = (amx ? type : sum_type(type)).bytes();
  CpuTiles tiles{.strip = amx       ? 32
                          : is_wide ? 12
                                    : 60,
                 .panel = is_wide && n > 16 ? 32 : 16,
                 .depth = (is_shallow ? 256 : 1024) / bytes,
                 .sliver = amx ? 16 : 4,
                 .step = amx ? 64 : 32};
  int64_t room = machine.memory("l2").bytes;
  if (!is_wide && !is_shallow && room <= kSmallCache)
    room = std::clamp(machine.memory("l3").bytes / thread_count(), room, 8 * room);
  tiles.packed = std::max<int64_t>(room / 2 / (tiles.depth * tiles.panel * bytes), 1);
  tiles.sums = tiles.packed * ceil_div(is_shallow ? kFewRows : kSummedRows, tiles.strip);
  return tiles;
}

struct Blocks {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depths = 0;
  int64_t parts = 1;
};

/// Finds the blocks that keep the threads busy and move least.
class BlockPlanner {
 public:
  BlockPlanner(const Machine& machine, const MatmulKind& kind, const CpuTiles& tiles,
               const Shape& sizes)
      : kind_(kind),
        tiles_(tiles),
        m_(sizes[0]),
        n_(sizes[1]),
        k_(std::max<int64_t>(sizes[2], 1)),
        threads_(thread_count()),
        second_cache_(real(machine.memory("l2").bytes)),
        per_cycle_(uses_amx(machine, kind.type) ? 700.0 / kind.type.bytes()
                                                : real(2 * lanes_of(machine, kind.type))) {}

  Blocks best() {
    for (int64_t parts = 1; parts <= threads_ && (parts == 1 || parts * tiles_.depth <= k_);
         parts *= 2) {
      for (int64_t panels = tiles_.packed; panels > 0; panels /= 2) {
        const int64_t fewest = ceil_div(n_, panels * tiles_.panel);
        for (const int64_t across : {fewest, round_up(fewest, threads_)})
          try_columns(round_up(ceil_div(n_, across), tiles_.panel), parts);
      }
    }
    return best_;
  }

 private:
  void try_columns(int64_t columns, int64_t parts) {
    const int64_t panels = columns / tiles_.panel;
    const int64_t needed = ceil_div(length(parts), tiles_.depth);
    for (const int64_t fraction : {1, 4, 16}) {
      const int64_t most = std::max<int64_t>(tiles_.packed / panels / fraction, 1);
      const int64_t rounds = ceil_div(needed, most);
      const int64_t fewest = rounds == 1 ? 1 : ceil_div(m_, tiles_.sums / panels * tiles_.strip);
      for (int64_t down = fewest; down < fewest + 2 * threads_ - 1; ++down) {
        const Blocks blocks{round_up(ceil_div(m_, down), tiles_.sliver), columns,
                            ceil_div(needed, rounds), parts};
        const double time = cycles(blocks, rounds);
        if (least_ == 0 || time < least_) std::tie(least_, best_) = std::pair(time, blocks);
      }
    }
  }

  int64_t length(int64_t parts) const { return ceil_div(k_, parts * tiles_.step) * tiles_.step; }

  double cycles(const Blocks& blocks, int64_t rounds) const {
    // Cycles for a byte, and the bytes that the start of a run of memory is worth.
    constexpr double kPrefetched = 0.07;
    constexpr double kAwaited = 0.15;
    constexpr double kRunStart = 512;
    constexpr double kWaking = 4000;
    const double rows = real(std::min(blocks.rows, m_));
    const double columns = real(blocks.columns);
    const double depth = real(length(blocks.parts));
    const double bytes = kind_.type.bytes();
    const double round = depth / real(rounds);
    const auto slowdown = [&](double run) { return 1 + kRunStart / (run * bytes); };
    const double a =
        rows * depth * bytes * kPrefetched * slowdown(kind_.transpose_a ? rows : round);
    const double b = columns * depth * bytes * (kPrefetched + kAwaited / real(rounds)) *
                     slowdown(kind_.transpose_b ? round : columns);
    const double evicted =
        2 * columns * round * bytes > second_cache_ ? 2 * columns * depth * bytes * kPrefetched : 0;
    const double sum_bytes = rows * columns * sum_type(kind_.type).bytes();
    const double spills =
        real(rounds - 1) * sum_bytes * kPrefetched * std::min(sum_bytes / (1 << 20), 1.0);
    const int64_t count = ceil_div(m_, blocks.rows) * ceil_div(n_, blocks.columns) * blocks.parts;
    const double merging = blocks.parts > 1 ? kWaking + 4 * kAwaited * sum_bytes : 0;
    const double block = rows * columns * depth / per_cycle_ + a + b + evicted + spills + merging;
    // Among many threads some are slow, and the others wait for their last blocks.
    const double straggling = std::min(real(threads_ - 1) / 32, 0.3);
    return (real(ceil_div(count, threads_)) + straggling) * block + (count > 1 ? kWaking : 0);
  }

  const MatmulKind& kind_;
  const CpuTiles& tiles_;
  int64_t m_, n_, k_, threads_;
  double second_cache_;
  double per_cycle_;  ///< Multiply-adds.
  Blocks best_;
  double least_ = 0;
};

/// Where b is (k, n), threads share out k before its rows get too short for the prefetchers.
Blocks thin_blocks(const Shape& sizes, const MatmulKind& kind) {
  constexpr int64_t kSmallestShare = 1 << 16;  // In elements of b.
  constexpr int64_t kShortestRun = 4096;       // In bytes.
  constexpr int64_t kMultiple = 32;
  const int64_t n = sizes[1];
  const int64_t count = std::clamp<int64_t>(n * sizes[2] / kSmallestShare, 1, thread_count());
  int64_t across = count;
  while (!kind.transpose_b && across > 1 &&
         (count % across != 0 || n * kind.type.bytes() < across * kShortestRun))
    --across;
  const int64_t widest = kThinSums / sizes[0] / kMultiple * kMultiple;
  return {.columns = round_up(ceil_div(n, round_up(ceil_div(n, widest), across)), kMultiple),
          .parts = count / across};
}

}  // namespace

TensorView Operators::cpu_matmul(const Context& context, const TensorView& a, const TensorView& b,
                                 DataType result_type) {
  const Shape shape = product_shape(a, b);
  const Shape sizes{with_rank(shape, 2)[0], b.shape[1], b.shape[0]};
  if (sizes[0] * sizes[1] == 0) return context.allocate(shape, result_type);
  // Reading in place pays for more rows where it needs no sums across lanes, and for still more
  // where the other factor comes from beyond the second cache.
  const bool is_far =
      std::max(sizes[0], sizes[1]) * sizes[2] * a.type.bytes() > 4 * machine_.memory("l2").bytes;
  const auto is_thin = [&](int64_t rows, bool along_k) {
    return rows <= (along_k || uses_amx(machine_, a.type) ? 4
                    : is_far && a.type.is_float()         ? kThinRows
                                                          : 8);
  };
  if (is_thin(sizes[1], !is_transposed(a)) && sizes[1] <= sizes[0])
    return thin_matmul(context, a, b, true, result_type);
  if (is_thin(sizes[0], is_transposed(b))) return thin_matmul(context, a, b, false, result_type);

  MatmulKind kind{a.type, is_transposed(a), is_transposed(b), result_type};
  const TensorView left = usable(context, kind.transpose_a ? transposed(a) : a, 2);
  const TensorView right = usable(context, kind.transpose_b ? transposed(b) : b, 2);
  const bool is_shallow = is_far && sizes[0] <= kFewRows && !kind.transpose_b;
  const CpuTiles tiles = tiles_for_machine(machine_, a.type, sizes[1], is_shallow);
  Key key{"matmul",
          {code_of(a.type), code_of(kind.transpose_a), code_of(kind.transpose_b), tiles.panel,
           tiles.depth, tiles.packed}};

  // Planning takes as long as a small product.
  thread_local std::map<Shape, Blocks> plans;
  constexpr size_t kMostPlans = 1024;
  if (plans.size() > kMostPlans) plans.clear();
  Shape problem = key.second;
  problem.insert(problem.end(), sizes.begin(), sizes.end());
  Blocks blocks = plans[problem];
  if (blocks.rows == 0) blocks = plans[problem] = BlockPlanner(machine_, kind, tiles, sizes).best();

  if (blocks.parts > 1) kind.result = sum_type(a.type);
  key.second.push_back(code_of(kind.result_type()));
  const Shape by_parts{blocks.parts, sizes[0], sizes[1]};
  const TensorView result =
      context.allocate(blocks.parts > 1 ? by_parts : shape, kind.result_type());
  launch(context, kernel(key, [&] { return packed_product(kind, tiles); }),
         {left, right, reshaped(result, by_parts)},
         {Scalar::from_int(kInt32, blocks.rows), Scalar::from_int(kInt32, blocks.columns),
          Scalar::from_int(kInt32, blocks.depths)});
  return blocks.parts > 1 ? finish(context, {result}, shape, {.result = result_type}, {}) : result;
}

TensorView Operators::thin_matmul(const Context& context, const TensorView& a, const TensorView& b,
                                  bool swapped, DataType result_type) {
  const TensorView& large = swapped ? a : b;
  const TensorView thin = usable(context, swapped ? transposed(b) : a, 2);
  const TensorView stored = usable(context, is_transposed(large) ? transposed(large) : large, 2);
  MatmulKind kind{
      .type = a.type, .transpose_b = is_transposed(large) != swapped, .result = result_type};
  const Shape shape = product_shape(a, b);
  const Shape flat = with_rank(shape, 2);
  const Shape sizes{flat[swapped ? 1 : 0], flat[swapped ? 0 : 1], b.shape[0]};
  const Blocks blocks = thin_blocks(sizes, kind);
  if (blocks.parts > 1) kind.result = sum_type(a.type);
  const Shape by_parts{blocks.parts, flat[0], flat[1]};
  const TensorView result =
      context.allocate(blocks.parts > 1 ? by_parts : shape, kind.result_type());
  TensorView c = reshaped(result, by_parts);
  if (swapped) {
    std::swap(c.shape[1], c.shape[2]);
    std::swap(c.strides[1], c.strides[2]);
  }
  const bool has_one_row = sizes[0] == 1;
  const Key key{"thin_matmul",
                {code_of(a.type), code_of(kind.result_type()), code_of(kind.transpose_b),
                 code_of(has_one_row)}};
  launch(context,
         kernel(key, [&] { return thin_product(kind, lanes_of(machine_, a.type), has_one_row); }),
         {thin, stored, c}, {Scalar::from_int(kInt32, blocks.columns)});
  return blocks.parts > 1 ? finish(context, {result}, shape, {.result = result_type}, {}) : result;
}

}  // namespace smalti::ops
