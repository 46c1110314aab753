#include "ops/tiles.h"

#include <algorithm>
#include <bit>

#include "ops/programs.h"
#include "runtime/thread_pool.h"

namespace smalti::ops {
namespace {

using carver::Config;

/// Another kernel is compiled only where it is predicted to beat the usual one by this factor.
constexpr double kWorthwhile = 1.1;
constexpr double kWorthwhileProduct = 1.03;  ///< The model is closest on plain products.

/// In blocks times terms: about half a millisecond of the largest tiles.
constexpr int64_t kLongProduct = 6 << 20;

enum Operator : uint8_t { kMatmul, kAttention, kGradients, kConvolution, kRows };

int64_t power_above(int64_t value) { return static_cast<int64_t>(std::bit_ceil<uint64_t>(value)); }

thread_local std::optional<Config> imposed;
thread_local bool may_pair = true;

/// Rounds up to one of four sizes in each octave.
int64_t size_class(int64_t size) {
  return round_up(std::clamp<int64_t>(size, 1, 1 << 24),
                  std::max<int64_t>(power_above(size) / 8, 1));
}

/// An operator's program, with a list of candidates and the sizes to rank them at.
class Listed : public carver::Schedule {
 public:
  using Make = std::function<Function(const Config&)>;

  Listed(std::vector<Config> list, cost::Sizes sizes, Make make)
      : list_(std::move(list)), sizes_(std::move(sizes)), make_(std::move(make)) {}

  std::vector<Config> candidates(const cost::Model&) const override { return list_; }
  Function program(const Config& config) const override { return make_(config); }
  cost::Sizes sizes() const override { return sizes_; }

 private:
  std::vector<Config> list_;
  cost::Sizes sizes_;
  Make make_;
};

Config best_of(const std::vector<carver::Hint>& hints, const std::optional<Config>& usual = {},
               double worthwhile = kWorthwhile) {
  if (hints.empty()) throw CompileError({}, "none of the operator's tiles fits this machine");
  for (const carver::Hint& hint : hints) {
    if (hint.config == usual && hint.estimate.seconds <= worthwhile * hints[0].estimate.seconds)
      return hint.config;
  }
  return hints[0].config;
}

/// The tiles of a product on a GPU, for a block that multiplies its rows with so many `weights`.
/// Each has the stages that fit alone, and beside a second block.
std::vector<Config> product_list(const Machine& machine, DataType type, int64_t depth,
                                 int weights = 1, bool shortens = false) {
  constexpr int64_t kMostSums = 192;  // In one thread.
  constexpr int64_t kStagingBytes = 18 << 10;
  std::vector<Config> blocks{{128, 256, 0, 256}, {256, 128, 0, 256}, {128, 192, 0, 256},
                             {256, 160, 0, 256}, {128, 128, 0, 256}, {256, 64, 0, 256},
                             {128, 64, 0, 128},  {128, 128, 0, 128}, {64, 128, 0, 128},
                             {64, 64, 0, 128},   {64, 32, 0, 128}};
  if (type.bits > 16) blocks = {{64, 256 / type.bytes(), 0, 128}, {32, 32, 0, 128}};
  std::vector<Config> list;
  for (Config config : blocks) {
    const int64_t columns = weights * config.n + (!shortens        ? 0
                                                  : config.n > 192 ? config.n / 2
                                                                   : config.n);
    if (config.m * columns > kMostSums * config.threads) continue;
    config.k = type.bits > 16 ? 16 : depth;
    const int64_t stage = (config.m + weights * config.n) * config.k * type.bytes();
    for (const int64_t room :
         {machine.shared_bytes_per_block, machine.shared_bytes_per_block / 2}) {
      config.stages = static_cast<int>(std::min<int64_t>((room - kStagingBytes) / stage, 8));
      if (config.stages >= 2 && (list.empty() || list.back() != config)) list.push_back(config);
    }
  }
  return list;
}

std::vector<Config> cpu_convolution_list(int64_t channels, int64_t filters) {
  const int64_t depth = std::min<int64_t>(round_up(channels, 4), 128);
  std::vector<Config> list;
  for (const int64_t pixels : {192, 48, 384}) {
    for (const int64_t columns : {256, 64})
      list.push_back({pixels, std::min(round_up(filters, 32), columns), depth, 1, 0});
  }
  return list;
}

/// Among how many blocks to share each sum, where the result's tiles leave most cores idle.
int parts_for(const Config& config, const Machine& machine, int64_t m, int64_t n, int64_t k) {
  constexpr int64_t kShortestPart = 2048;  // Less does not pay for a second kernel.
  const int64_t blocks = ceil_div(m, config.m) * ceil_div(n, config.n);
  return static_cast<int>(
      std::max<int64_t>(std::min(machine.cores / blocks, k / kShortestPart), 1));
}

/// Which of the template's candidates the operator has. The list is narrowest where the model was
/// not fitted: on scalar units.
bool is_listed(const Config& c, const AttentionKind& kind) {
  if (!is_power_of_two(c.m) || !is_power_of_two(c.n)) return false;
  if (kind.type.bits > 16) return c.m <= 32 && c.n <= 32 && c.stages == 1;
  // Dynamic sizes take registers too, so tiles that nearly fill them are left out.
  const int64_t registers =
      c.m * (c.n * 3 / 2 + std::min<int64_t>(kind.value_size, 256)) / c.threads;
  return c.m <= 128 && c.stages <= 2 && c.threads >= 128 && (registers <= 192 || c.n == 32);
}

Machine with_pool(Machine machine) {
  if (machine.kind == MachineKind::Cpu) machine.cores = thread_count();
  return machine;
}

}  // namespace

TileChooser::TileChooser(const Machine& machine)
    : model_(with_pool(machine), {.approximate_functions = true}) {}

Config TileChooser::remembered(const Shape& key, const std::function<Config()>& choose) {
  if (imposed) return *imposed;
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = chosen_.find(key); found != chosen_.end()) return found->second;
  }
  const Config config = choose();
  const std::lock_guard lock(mutex_);
  return chosen_.try_emplace(key, config).first->second;
}

void TileChooser::impose(const std::optional<Config>& config, bool pairs) {
  imposed = config;
  may_pair = pairs;
}

int64_t GpuMatmulKind::code() const {
  return code_of(type) << 16 | column_multiple << 3 | code_of(shortens_sums) << 2 |
         code_of(transpose_a) << 1 | code_of(transpose_b);
}

MatmulTiles TileChooser::matmul(const GpuMatmulKind& kind, int64_t m, int64_t n, int64_t k) {
  const Machine& machine = model_.machine();
  const int weights = kind.epilogue.gated ? 2 : 1;
  const auto best_for = [&](int64_t rows, int64_t columns, int64_t depth) {
    const cost::Sizes sizes{
        {"m", rows}, {"n", ceil_div(columns, kind.column_multiple)}, {"k", depth}};
    const auto make = [&](const Config& c) {
      return gpu_matmul(kind, {c.m, c.n, c.k, c.threads, c.stages});
    };
    const std::vector<Config> list =
        product_list(machine, kind.type, 128 / kind.type.bytes(), weights, kind.shortens_sums);
    return best_of(rank(Listed(list, sizes, make), model_), list.at(0), kWorthwhileProduct);
  };
  const Shape key{kMatmul,       kind.code(),   kind.epilogue.code(),
                  size_class(m), size_class(n), power_above(size_class(k))};
  const Config c = remembered(key, [&] { return best_for(key[3], key[4], key[5]); });
  MatmulTiles tiles{c.m,       c.n,      c.k,
                    c.threads, c.stages, imposed ? c.split : parts_for(c, machine, m, n, k)};
  const int64_t pitches = (kind.transpose_a ? m : k) | (kind.transpose_b ? k : n);
  const int64_t blocks = ceil_div(m, c.m) * ceil_div(n, c.n);
  // Pairs save L2's time where rows straddle its lines, and power where the product is long.
  const bool pairs_pay =
      pitches * kind.type.bytes() % 128 != 0 ? blocks >= machine.cores : blocks * k >= kLongProduct;
  if (may_pair && machine.has("sm_90a") && c.threads >= 256 && pairs_pay) {
    const bool rows_pair = ceil_div(m, c.m) % 2 == 0;
    const bool columns_pair = ceil_div(n, c.n) % 2 == 0;
    if (rows_pair || columns_pair)
      tiles.paired_axis = rows_pair && (!columns_pair || weights * c.n >= c.m) ? 1 : 0;
  }
  return tiles;
}

Config TileChooser::convolution(const ConvolutionKind& kind, const Shape& shape) {
  const Machine& machine = model_.machine();
  const int64_t depth = std::clamp<int64_t>(power_above(kind.channels), 16, 64);
  Shape key = kind.code();
  key.insert(key.begin(), {kConvolution, size_class(shape[0]), size_class(shape[1]),
                           size_class(shape[2]), shape[3]});
  return remembered(key, [&] {
    const auto extent = [&](int axis) {
      return (key[2 + axis] - 1) * kind.window.stride[axis] - 2 * kind.window.padding[axis] +
             (kind.taps[axis] - 1) * kind.window.dilation[axis] + 1;
    };
    const cost::Sizes sizes{{"batch", key[1]},
                            {"height", std::max<int64_t>(extent(0), 1)},
                            {"width", std::max<int64_t>(extent(1), 1)},
                            {"pixels", key[2] * key[3]},
                            {"filters", shape[3] / kind.column_multiple}};
    const auto make = [&](const Config& c) { return ops::convolution(kind, c); };
    const std::vector<Config> list = machine.kind == MachineKind::Cpu
                                         ? cpu_convolution_list(kind.channels, shape[3])
                                         : product_list(machine, kind.type, depth);
    return best_of(rank(Listed(list, sizes, make), model_), list.at(0));
  });
}

Config TileChooser::attention_gradients(const AttentionKind& kind) {
  const Shape key{kGradients, code_of(kind.type), kind.key_size, kind.value_size,
                  code_of(kind.causal)};
  return remembered(key, [&] {
    std::vector<Config> list{{128, 128, 0, 1, 0}};
    if (model_.machine().kind == MachineKind::Gpu) {
      list = {{32, 32, 0, 128, 1}, {16, 16, 0, 128, 1}, {8, 8, 0, 128, 1}};
      if (kind.type.bits == 16) {
        list = {{128, 128, 0, 256, 2},
                {128, 64, 0, 256, 2},
                {64, 64, 0, 256, 2},
                {64, 64, 0, 256, 1},
                {32, 32, 0, 128, 1}};
      }
    }
    const cost::Sizes sizes{{"batch", 4},      {"heads", 16},
                            {"key_heads", 16}, {"queries", 4096},
                            {"keys", 4096},    {"row_groups", 4096 / kGradientRowMultiple}};
    const auto make = [&](const Config& c) { return ops::attention_gradients(kind, c); };
    return best_of(rank(Listed(list, sizes, make), model_));
  });
}

Config TileChooser::attention(const AttentionKind& kind, int64_t heads, int64_t queries,
                              int64_t keys) {
  const auto ranked = [&](const carver::AttentionSizes& sizes) {
    const carver::AttentionSchedule schedule(kind, sizes, true);
    std::vector<Config> list = schedule.candidates(model_);
    std::erase_if(list, [&](const Config& c) { return !is_listed(c, kind); });
    return rank(schedule, list, model_);
  };
  const Shape form{kAttention,      code_of(kind.type),   kind.key_size,
                   kind.value_size, code_of(kind.causal), code_of(kind.is_split)};
  const carver::AttentionSizes sizes{1, size_class(heads), size_class(queries),
                                     power_above(size_class(std::max<int64_t>(keys, 128)))};
  Shape key = form;
  key.insert(key.end(), {sizes.heads, sizes.queries, sizes.keys});
  return remembered(key, [&] {
    const Config usual = remembered(form, [&] { return best_of(ranked({1, 64, 4096, 4096})); });
    return best_of(ranked(sizes), usual);
  });
}

RowTiles TileChooser::rows(DataType type, int64_t length) {
  const int64_t longest = type.bits > 32 ? 16384 : 32768;  // That a GPU's block holds.
  const bool on_gpu = model_.machine().kind == MachineKind::Gpu;
  const bool holds_row = length <= (on_gpu ? longest : 64);
  if (!on_gpu && !holds_row) return {1, 64};
  const int64_t held = on_gpu ? std::max<int64_t>(power_above(length), 64) : length > 16 ? 64 : 16;
  const auto tiles = [&](const Config& c) {
    return RowTiles{c.m, c.n, c.threads, on_gpu ? c.n >= length : holds_row};
  };
  return tiles(remembered({kRows, code_of(type), holds_row ? held : 0}, [&] {
    std::vector<Config> list;
    if (on_gpu) {
      // A row that is read twice stays in L2 only if few blocks run at once.
      for (const int threads : holds_row ? std::vector{128, 256, 512} : std::vector{512}) {
        for (const int64_t each : {16, 32, 64}) {
          const int64_t columns = holds_row ? held : longest;
          if (threads * each >= columns && threads * each <= std::max<int64_t>(columns, 16384))
            list.push_back({threads * each / columns, columns, 1, threads});
        }
      }
    } else {
      for (const int64_t side : {32, 64, 128}) list.push_back({side, held});
    }
    const int64_t typical = holds_row ? held : 4 * longest;
    const cost::Sizes sizes{{"rows", (int64_t{1} << (on_gpu ? 26 : 21)) / typical},
                            {"length", typical}};
    const auto make = [&](const Config& c) { return softmax_by_tiles(type, tiles(c)); };
    return best_of(rank(Listed(list, sizes, make), model_));
  }));
}

}  // namespace smalti::ops
