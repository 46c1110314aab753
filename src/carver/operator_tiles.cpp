#include "carver/operator_tiles.h"

#include <algorithm>
#include <utility>

#include "programs/attention_gradients.h"
#include "runtime/thread_pool.h"

namespace smalti::carver {
namespace {

using programs::kShifts;
using programs::RowTiles;

thread_local std::optional<Config> imposed_tiles;

int64_t number_of(DataType type) { return std::bit_cast<uint32_t>(type); }

/// Which of the template's candidates the operator has. The list is narrowest where the model was
/// not fitted: on scalar units.
bool is_listed(const Config& c, const AttentionKind& kind, const cost::Model& model) {
  // With narrow heads the softmax outlasts the products, and a third warpgroup fills the gaps.
  const bool is_triple = c.m == 192 && c.n == 128 && std::max(kind.key_size, kind.value_size) <= 64;
  if ((!is_power_of_two(c.m) && !is_triple) || !is_power_of_two(c.n)) return false;
  if (kind.type.bits() > 16 || !model.has_matrix_unit(inner_type(kind.type), kFloat32))
    return c.m <= 32 && c.n <= 32 && c.stages == 1;
  // Dynamic sizes take registers too, so tiles that nearly fill them are left out.
  const int64_t registers =
      c.m * (c.n * 3 / 2 + std::min<int64_t>(kind.value_size, 256)) / c.threads;
  return c.m <= 192 && c.stages <= 2 && c.threads >= 128 && (registers <= 192 || c.n == 32);
}

constexpr int64_t kLongRow = 16384;

/// The most 16-bit elements of a row that one block keeps in shared memory.
int64_t staged_columns(const Machine& machine) {
  return machine.shared_bytes_per_block > 4 * kLongRow ? 2 * kLongRow : 3 * kLongRow / 2;
}

/// A long row is read once if the blocks of a cluster can hold it between them. So that several
/// blocks fit on a multiprocessor, 16-bit elements wait in shared memory instead of being widened.
RowTiles long_rows(const Machine& machine, DataType type, int64_t length) {
  const int64_t most_parts = machine.offers(Meaning::ClusterSync) ? 8 : 1;
  const int64_t most_columns = type.bits > 32    ? kLongRow
                               : type.bits == 16 ? staged_columns(machine)
                                                 : 2 * kLongRow;
  if (length > most_parts * most_columns) return {1, most_columns, 1024};
  // Parts are halved where they take twice the registers, or twice the instructions.
  const bool is_staged = type.bits == 16;
  const bool is_aligned = length * type.bytes() % 16 == 0;
  const bool is_halved = is_staged ? !is_aligned : length > most_columns;
  const int64_t parts = std::min(ceil_div(length, most_columns / (is_halved ? 2 : 1)), most_parts);
  const int64_t columns = round_up(ceil_div(length, parts), 4096);
  const int threads = is_staged && columns <= kLongRow ? 256 : 512;
  return {1, columns, threads, true, static_cast<int>(parts), is_staged};
}

/// For rows of 16-bit elements that do not start on 16 bytes, if the blocks of a cluster hold one.
std::optional<RowTiles> shifted_rows(const Machine& machine, DataType type, int64_t length) {
  constexpr int64_t kShortest = 1536;
  constexpr int64_t kEachThread = 80;
  const int64_t window = length + kShifts - 1;
  const int64_t most_parts = machine.offers(Meaning::ClusterSync) ? 8 : 1;
  if (type.bits != 16 || length % kShifts == 0 || length < kShortest ||
      window > most_parts * staged_columns(machine))
    return std::nullopt;
  int64_t parts = 1;
  int threads = window <= 4096 ? 128 : window <= kLongRow ? 256 : 512;
  if (window > 2 * kLongRow) {
    // Every thread pays for the exchange between parts, so there each takes more elements.
    threads = 128;
    while (threads < 512 && window > most_parts * threads * (kEachThread + kShifts)) threads *= 2;
    parts = std::min(ceil_div(window, threads * kEachThread), most_parts);
  }
  const int64_t share = ceil_div(window, parts);
  return RowTiles{
      1, round_up(share, kShifts * threads), threads, true, static_cast<int>(parts), true, true};
}

Machine with_pool(Machine machine) {
  if (machine.kind == MachineKind::Cpu) machine.cores = thread_count();
  return machine;
}

thread_local std::array<int, 2> imposed_cluster;

}  // namespace

OperatorTiles::OperatorTiles(const Machine& machine, bool fast_math)
    : model_(with_pool(machine), {.fast_math = fast_math && machine.kind == MachineKind::Gpu,
                                  .approximate_functions = true}) {}

void OperatorTiles::impose(const std::optional<Config>& config, std::array<int, 2> cluster) {
  imposed_cluster = cluster;
  imposed_tiles = config;
}

const std::optional<Config>& OperatorTiles::imposed() { return imposed_tiles; }

Config OperatorTiles::remembered(const Shape& key, const std::function<Config()>& choose) {
  return imposed_tiles ? *imposed_tiles : chosen_.look_up(key, choose);
}

ProductTiles OperatorTiles::product(const ProductKind& kind, const ProductSizes& sizes) {
  if (imposed()) return with_tiling(kind, *imposed(), imposed_cluster, model_.machine());
  const ProductSizes like = class_of(sizes);
  const Shape form{code_of(kind), code_of(kind.epilogue)};
  const Shape key{form[0], form[1],          like.m,           like.n,
                  like.k,  like.a_alignment, like.b_alignment, like.items};
  return products_.look_up(key, [&] {
    const auto chooser = choosers_.look_up(
        form, [&] { return std::make_shared<const ProductChooser>(kind, model_); });
    return chooser->best(like, model_);
  });
}

programs::QuantTiles OperatorTiles::quant_product(programs::QuantKind kind,
                                                  const QuantSizes& sizes) {
  kind.has_experts = false;  // Their rows are not known, so they are ranked as one tall weight.
  const int64_t dense = round_up(sizes.m, sizes.m > 64 ? 32 : sizes.m > 8 ? 16 : 8);
  const int64_t m = sizes.m > 512 || sizes.experts > 1 ? size_class(sizes.m) : dense;
  const QuantSizes like{m, sizes.n, sizes.k, sizes.experts};
  const Shape form = code_of(kind);
  Shape key = form;
  key.insert(key.end(), {like.m, like.n, like.k, like.experts});
  return quant_products_.look_up(key, [&] {
    const auto chooser =
        quant_choosers_.look_up(form, [&] { return std::make_shared<QuantChooser>(kind); });
    return chooser->ranked(like, model_)[0].first;
  });
}

Config OperatorTiles::convolution(const ConvolutionKind& kind, const Shape& shape) {
  const Machine& machine = model_.machine();
  const int64_t depth = std::clamp<int64_t>(power_above(kind.channels), 16, 64);
  Shape key = code_of(kind);
  key.insert(key.begin(), {kConvolution, size_class(shape[0]), size_class(shape[1]),
                           size_class(shape[2]), shape[3]});
  return remembered(key, [&] {
    const auto extent = [&](int axis) {
      return (key[2 + axis] - 1) * kind.window.stride[axis] - kind.slack(axis);
    };
    const cost::Sizes sizes{{"batch", key[1]},
                            {"height", std::max<int64_t>(extent(0), 1)},
                            {"width", std::max<int64_t>(extent(1), 1)},
                            {"pixels", key[2] * key[3]},
                            {"filters", shape[3] / kind.column_multiple}};
    const auto make = [&](const Config& c) {
      return function_of([&] { return programs::convolution(kind, tiles_of(c)); });
    };
    const std::vector<Config> list = common_products(machine, inner_type(kind.type), depth);
    return best_of(largest_first(rank(Listed(list, sizes, make), model_)), list.at(0));
  });
}

Config OperatorTiles::attention_gradients(AttentionKind kind) {
  kind.is_windowed = false;
  kind.softcap = 0;
  Shape key = form_of(kind);
  key.insert(key.begin(), kGradients);
  return remembered(key, [&] {
    std::vector<Config> list{{128, 128, 0, 1, 0}};
    if (model_.machine().kind == MachineKind::Gpu) {
      list = {{32, 32, 0, 128, 1}, {16, 16, 0, 128, 1}, {8, 8, 0, 128, 1}, {4, 4, 0, 128, 1}};
      if (kind.type.bits() == 16 && model_.has_matrix_unit(inner_type(kind.type), kFloat32)) {
        list = {{128, 128, 0, 256, 2}, {128, 64, 0, 256, 2}, {64, 64, 0, 256, 2},
                {64, 64, 0, 256, 1},   {32, 32, 0, 128, 1},  {16, 16, 0, 128, 1}};
      }
    }
    const cost::Sizes sizes{
        {"batch", 4},      {"heads", 16},  {"key_heads", 16},
        {"queries", 4096}, {"keys", 4096}, {"row_groups", 4096 / programs::kGradientRowMultiple}};
    const auto make = [&](const Config& c) {
      return function_of([&] { return programs::attention_gradients(kind, tiles_of(c)); });
    };
    return best_of(largest_first(rank(Listed(list, sizes, make), model_)));
  });
}

Config OperatorTiles::attention(AttentionKind kind, int64_t heads, int64_t queries, int64_t keys) {
  // A window is ranked as so many keys with no mask.
  const bool has_window = std::exchange(kind.is_windowed, false);
  if (has_window) kind.causal = false;
  kind.sinks.reset();
  kind.softcap = 0;  // The model was not fitted to a cap's work.
  const auto ranked = [&](const AttentionSizes& sizes) {
    const AttentionSchedule schedule(kind, sizes, true);
    std::vector<Config> list = schedule.candidates(model_);
    std::erase_if(list, [&](const Config& c) {
      // The taller a tile is, the more keys outside its rows' windows it takes.
      return !is_listed(c, kind, model_) || (has_window && c.m > 128);
    });
    return rank(schedule, list, model_);
  };
  Shape form = form_of(kind);
  form.insert(form.begin(), {kAttention, has_window ? 1 : 0});
  const AttentionSizes sizes{1, size_class(heads), size_class(queries),
                             power_above(size_class(std::max<int64_t>(keys, 128)))};
  Shape key = form;
  key.insert(key.end(), {sizes.heads, sizes.queries, sizes.keys});
  return remembered(key, [&] {
    const Config usual = remembered(form, [&] { return best_of(ranked({1, 64, 4096, 4096})); });
    return best_of(ranked(sizes), usual);
  });
}

int64_t OperatorTiles::attention_parts(int64_t heads, int64_t queries, int64_t keys) const {
  return parts_for(model_.machine().cores, heads * ceil_div(queries, int64_t{64}), keys);
}

int64_t PagedSizes::group_within(int64_t rows) const {
  int64_t group = std::min(heads / key_heads, rows);
  while (heads / key_heads % group != 0) --group;
  return group;
}

PagedTiles OperatorTiles::paged_attention(const AttentionKind& kind, const PagedSizes& sizes) {
  constexpr int64_t kFewRows = 16;
  const Machine& machine = model_.machine();
  // Among many sequences that decode, one long prompt may be most of the work.
  const int64_t spare_rows = (sizes.tokens - sizes.sequences) * (sizes.heads / sizes.key_heads);
  const int64_t rows = std::max(sizes.typical_rows(), spare_rows / kFewRows);
  const int64_t depth = round_up(kind.key_size, 64);
  const int64_t width = round_up(kind.value_size, 64);
  programs::AttentionTiles tiles{kFewRows, 64, depth, width, 128, 2, true};
  const int64_t bytes = (tiles.stages * tiles.keys + 2 * kFewRows) * (depth + width) * 2 + 4096;
  if (imposed() || rows > kFewRows || kind.type.bits() > 16 || std::max(depth, width) > 256 ||
      bytes > machine.shared_bytes_per_block ||
      !model_.has_matrix_unit(inner_type(kind.type), kFloat32)) {
    // Lengths are not known, so there are only two classes.
    tiles =
        AttentionSchedule(kind, {}, true).tiles(attention(kind, 256, rows > 64 ? 4096 : 64, 4096));
  }
  // The dense program may fit only because its keys and values take turns in one place.
  const auto at_once = [&] {
    return tiles.queries * tiles.depth + tiles.keys * (tiles.depth + tiles.width);
  };
  while (tiles.keys > kFewRows && at_once() * kind.type.bytes() >= machine.shared_bytes_per_block)
    tiles.keys /= 2;
  const int64_t group = sizes.group_within(tiles.queries);
  const int64_t blocks = sizes.heads / group *
                         std::max(ceil_div(sizes.tokens, tiles.queries / group), sizes.sequences);
  if (!tiles.warps_share_keys) return {tiles, group, parts_for(machine.cores, blocks, sizes.keys)};
  // Decoding waits for memory, so a block gains from having a single tile of keys.
  // Where each core has one already, a second gains less from few keys than their merging takes.
  const bool is_filled = 8 * blocks >= 7 * machine.cores && sizes.keys <= 32 * tiles.keys;
  const int64_t resident = !is_filled && 2 * bytes <= machine.memory("shared").bytes ? 2 : 1;
  const int64_t parts = parts_for(resident * machine.cores, blocks, sizes.keys, tiles.keys);
  // A block with one tile leaves room for the kernels before and after it.
  if (parts * tiles.keys >= sizes.keys) tiles.stages = 1;
  return {tiles, group, parts};
}

RowTiles OperatorTiles::rows(DataType type, int64_t length, bool may_shift) {
  const Machine& machine = model_.machine();
  const bool on_gpu = machine.kind == MachineKind::Gpu;
  if (!on_gpu && length > 64) return {1, 64};
  if (on_gpu && !imposed_tiles && may_shift) {
    if (const auto tiles = shifted_rows(machine, type, length)) return *tiles;
  }
  if (on_gpu && !imposed_tiles && length > kLongRow) return long_rows(machine, type, length);
  int64_t held = on_gpu ? std::max<int64_t>(power_above(length), 64) : length > 16 ? 64 : 16;
  if (held >= 1024 && length <= held / 4 * 3) held = held / 4 * 3;
  const auto tiles = [&](const Config& c) {
    return RowTiles{c.m,     c.n,          c.threads,   c.n * c.split >= length,
                    c.split, c.stages > 0, c.stages > 1};
  };
  return tiles(remembered({kRows, number_of(type), held}, [&] {
    std::vector<Config> list;
    if (on_gpu) {
      for (const int threads : {128, 256, 512}) {
        for (const int64_t each : {16, 24, 32, 48, 64}) {
          if (threads * each % held == 0 && threads * each <= kLongRow)
            list.push_back({threads * each / held, held, 1, threads});
        }
      }
    } else {
      for (const int64_t side : {32, 64, 128}) list.push_back({side, held});
    }
    const cost::Sizes sizes{{"rows", (int64_t{1} << (on_gpu ? 26 : 21)) / held}, {"length", held}};
    const auto make = [&](const Config& c) {
      return function_of([&] { return programs::softmax_by_tiles(outer_type(type), tiles(c)); });
    };
    return best_of(rank(Listed(list, sizes, make), model_));
  }));
}

}  // namespace smalti::carver
