#include "carver/product_tiles.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "carver/operator_tiles.h"
#include "cost/gpu_products.h"
#include "plan/pins.h"
#include "plan/planner.h"

namespace smalti::carver {
namespace {

using programs::Batching;
using programs::piece_width;

constexpr int64_t kLineBytes = 128;
constexpr int64_t kPieceBytes = 16;

/// Whether its sums fit its threads' registers.
bool has_room(const Config& c, int weights, bool promotes) {
  const int64_t columns = weights * c.n + (promotes ? piece_width(c.n, true) : 0);
  return c.m * columns <= int64_t{c.threads > 256 ? 96 : 192} * c.threads;
}

/// How many fit in `room` bytes, beside a little for the stores.
int stages_in(int64_t room, const Config& c, DataType type, int weights) {
  constexpr int64_t kStagingBytes = 18 << 10;
  const int64_t stage = (c.m + weights * c.n) * c.k * type.bytes();
  return static_cast<int>(std::min<int64_t>((room - kStagingBytes) / stage, 8));
}

/// Sides in steps of 16, so that some size nearly fills the last wave. Here k counts lines: small
/// tiles take longer steps. Rows that are no multiple of 64 need swapped operands.
std::vector<Config> warpgroup_sides() {
  std::vector<Config> list{{192, 192, 1, 256}, {192, 224, 1, 256}, {32, 128, 2, 128}};
  const auto add = [&](const Shape& rows, const Shape& columns, int64_t lines, int threads) {
    for (const int64_t m : rows) {
      for (const int64_t n : columns) list.push_back({m, n, lines, threads});
    }
  };
  add({256}, {64, 96, 128, 144, 160}, 1, 256);
  add({192}, {96, 128, 160, 176, 192}, 1, 384);
  add({128}, {64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256}, 1, 256);
  add({64}, {64, 80, 96, 128, 160, 192, 256}, 1, 128);
  add({64}, {8, 16, 32, 48, 64}, 2, 128);
  add({80, 96, 112, 144, 160}, {256}, 1, 256);
  add({112, 144, 160, 176}, {192}, 1, 384);
  add({32, 48, 80, 96, 112, 144, 160, 176, 208, 224}, {128}, 1, 256);
  add({80, 96, 112}, {64}, 1, 128);
  add({8, 16, 32, 48}, {64}, 2, 128);
  return list;
}

/// Whether the program can be built on this tile, and its loads and stores keep up.
bool suits(const Config& c, const ProductKind& kind) {
  // Where m or n is the contiguous axis, narrow boxes starve all but the largest tiles.
  const auto is_fed = [&](int64_t side) {
    return side == 32 || side % (c.threads > 128 ? 32 : 64) == 0;
  };
  // With swapped operands, rows are stored in short pieces, which takes TMA.
  const bool can_swap = inner_type(kind.type).bits == 16 && (c.m < 64 || kind.column_multiple > 1);
  // Where two warpgroups share three slabs of rows, each takes half of the columns.
  const bool splits_columns = c.m % 64 == 0 && c.m / 64 % (c.threads / 128) != 0;
  const int64_t columns = splits_columns ? c.n / 2 : c.n;
  const int64_t piece = piece_width(c.n, kind.promotes);
  return (piece == c.n || piece % 16 == 0) && (!kind.transpose_a || is_fed(c.m)) &&
         (kind.transpose_b || is_fed(columns)) && (c.m % 64 == 0 || can_swap) && c.stages >= 3 &&
         has_room(c, kind.weights(), kind.promotes);
}

/// Scales that go by depth take registers: one for each run of columns that is sure to lie in one
/// of their blocks.
bool suits_scales(const Config& c, const ProductKind& kind) {
  const auto& scaling = kind.form.b_scale;
  if (!scaling || !scaling->by_depth) return true;
  if (scaling->span == 1) return c.m * c.n <= 48 * c.threads;
  const int64_t piece = piece_width(c.n, true);
  return piece <= 3 * std::gcd(piece, programs::kScaleBlock);
}

/// A stage is given up where that lets the whole result wait in shared memory for its stores.
int stages_for(const Config& c, const Machine& machine, const ProductKind& kind) {
  const int64_t room = machine.shared_bytes_per_block;
  const int most = stages_in(room, c, inner_type(kind.type), kind.weights());
  const int64_t stage = (c.m + kind.weights() * c.n) * c.k * inner_type(kind.type).bytes();
  const int64_t beside =
      (room - 1024 - c.m * c.n * inner_type(kind.epilogue.result).bytes()) / stage;
  return beside == most - 1 && beside >= (kind.promotes ? 3 : 4) ? most - 1 : most;
}

/// For elements of 32 or 64 bits on the tensor cores. Nothing, if those would not take them.
std::vector<Config> wide_products(const ProductKind& kind, const cost::Model& model) {
  const DataType type = inner_type(kind.type);
  const Machine& machine = model.machine();
  const bool by_parts = type == kFloat32 && cost::splits_factors(machine, model.options());
  if (!by_parts && !model.has_matrix_unit(type, type)) return {};
  std::vector<Config> list;
  for (Config c : std::vector<Config>{{128, 128, 0, 256},
                                      {128, 256, 0, 256},
                                      {256, 128, 0, 256},
                                      {128, 192, 0, 256},
                                      {128, 64, 0, 256},
                                      {128, 64, 0, 128},
                                      {64, 128, 0, 128},
                                      {64, 64, 0, 128},
                                      {32, 64, 0, 128},
                                      {32, 32, 0, 128}}) {
    // A step's sums of parts take as many registers as the others, and so does a float64.
    if (!has_room(c, kind.weights() * (by_parts || type.bits > 32 ? 2 : 1), false)) continue;
    for (const int64_t depth : by_parts ? Shape{32, cost::kLongestPartsSum} : Shape{32}) {
      c.k = depth;
      const int64_t parts = by_parts ? 6 * c.n * c.k * kind.weights() : 0;
      c.stages =
          std::min(stages_in(machine.shared_bytes_per_block - parts, c, type, kind.weights()), 4);
      if (c.stages >= 2) list.push_back(c);
    }
  }
  return list;
}

/// What stays true of a choice for every size.
ProductTiles with_choice(const Config& config, const plan::Choice& choice) {
  const Plan& got = choice.outcome.plan;
  return {config,
          {.split = got.split,
           .cluster_merge = got.cluster_merge,
           .cover = got.cover,
           .cluster = got.cluster}};
}

}  // namespace

std::vector<Config> common_products(const Machine& machine, DataType type, int64_t depth,
                                    int weights, bool promotes) {
  std::vector<Config> blocks{{128, 256, 0, 256}, {256, 128, 0, 256}, {128, 192, 0, 256},
                             {256, 160, 0, 256}, {128, 128, 0, 256}, {256, 64, 0, 256},
                             {128, 64, 0, 128},  {128, 128, 0, 128}, {64, 128, 0, 128},
                             {64, 64, 0, 128},   {64, 32, 0, 128}};
  if (type.bits > 16) blocks = {{64, 256 / type.bytes(), 0, 128}, {32, 32, 0, 128}};
  std::vector<Config> list;
  for (Config config : blocks) {
    if (!has_room(config, weights, promotes)) continue;
    config.k = type.bits > 16 ? 16 : depth;
    for (const int64_t room :
         {machine.shared_bytes_per_block, machine.shared_bytes_per_block / 2}) {
      config.stages = stages_in(room, config, type, weights);
      if (config.stages >= 2 && (list.empty() || list.back() != config)) list.push_back(config);
    }
  }
  return list;
}

std::vector<Config> tiles_for(const ProductKind& kind, const cost::Model& model) {
  const Machine& machine = model.machine();
  if (std::vector<Config> wide = kind.type.bits() > 16 && !kind.form.is_scaled()
                                     ? wide_products(kind, model)
                                     : std::vector<Config>{};
      !wide.empty())
    return wide;
  const int64_t line = kLineBytes / inner_type(kind.type).bytes();
  std::vector<Config> list =
      common_products(machine, inner_type(kind.type), line, kind.weights(), kind.promotes);
  std::erase_if(list, [&](const Config& c) { return !suits_scales(c, kind); });
  if (!machine.offers(Meaning::AsyncMultiplyAccumulate) || inner_type(kind.type).bits > 16) {
    // Here the operands take registers too, and leave none for scales.
    if (kind.form.is_scaled_by_depth())
      std::erase_if(list, [](const Config& c) { return c.m * c.n > 64 * c.threads; });
    return list;
  }
  const Config usual = list.at(0);
  list.clear();
  for (Config c : warpgroup_sides()) {
    c.k = kind.form.is_scaled_by_depth() ? programs::kScaleBlock : c.k * line;
    c.stages = stages_for(c, machine, kind);
    if (suits(c, kind) && suits_scales(c, kind)) list.push_back(c);
  }
  std::stable_partition(list.begin(), list.end(),
                        [&](const Config& c) { return c.m == usual.m && c.n == usual.n; });
  return list;
}

int64_t wave_of(const Config& config, DataType type, const Machine& machine) {
  const bool leaves_half =
      config.stages <= stages_in(machine.shared_bytes_per_block / 2, config, type, 1);
  return int64_t{machine.cores} * (leaves_half && config.threads <= 128 ? 2 : 1);
}

ProductSizes class_of(const ProductSizes& problem) {
  // Every tile's sides are 8 or multiples of 16, so sizes in one class have the same blocks.
  const auto side_class = [](int64_t size) { return size <= 8 ? 8 : round_up(size, 16); };
  return {side_class(problem.m), side_class(problem.n), size_class(problem.k),
          problem.a_alignment,   problem.b_alignment,   size_class(problem.items)};
}

Function product_program(const ProductKind& kind, const ProductTiles& tiles) {
  Function program = function_of([&] { return programs::product(kind, tiles_of(tiles.config)); });
  program.kernels[0].plan = tiles.plan;
  return program;
}

int64_t ProductTiles::code() const {
  const auto [x, y] = plan.cluster.value_or(std::array{1, 1});
  int64_t code = code_of(cost::swaps_operands(plan)) << 1 | code_of(cost::merges_in_cluster(plan));
  for (const int64_t field : {config.m, config.n, config.k}) code = code << 11 | field;
  for (const int field : {config.threads / 32, config.stages, plan.split.value_or(1)})
    code = code << 6 | field;
  return (code << 4 | x) << 4 | y;
}

cost::Sizes sizes_of(const ProductKind& kind, const ProductSizes& problem) {
  // Strides count pieces of 16 bytes, and only their alignment matters.
  const int64_t a = problem.a_alignment / kPieceBytes;
  const int64_t b = problem.b_alignment / kPieceBytes;
  cost::Sizes sizes{{"m", problem.m}, {"n", problem.n / kind.column_multiple}, {"k", problem.k}};
  if (kind.form.batching == Batching::None) {
    sizes.insert({{"A_stride0", a}, {"B_stride0", b}, {"Up_stride0", b}});
  } else {
    sizes.insert({{"A_stride2", a}, {"B_stride2", b}});
    for (const std::string tensor : {"", "a_", "b_"})
      sizes.insert({{tensor + "outer", 1}, {tensor + "inner", problem.items}});
  }
  const auto add_scales = [&](const std::string& name, const auto& scaling, int64_t length) {
    if (!scaling) return;
    const int64_t depth = scaling->by_depth ? ceil_div(problem.k, programs::kScaleBlock) : 1;
    Shape shape{ceil_div(length, int64_t{scaling->span}), depth};
    if (kind.form.batching != Batching::None) shape.insert(shape.begin(), {1, problem.items});
    int64_t stride = 1;
    for (size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
      sizes[name + "_size" + std::to_string(axis)] = shape[axis];
      sizes[name + "_stride" + std::to_string(axis)] = stride;
    }
  };
  add_scales("A_scales", kind.form.a_scale, problem.m);
  add_scales("B_scales", kind.form.b_scale, problem.n);
  return sizes;
}

std::vector<std::pair<Shape, DataType>> workspaces_of(const Signature& signature,
                                                      const ProductKind& kind,
                                                      const ProductSizes& problem) {
  std::vector<std::pair<Shape, DataType>> workspaces;
  for (const int slot : signature.allocated()) {
    const cost::Sizes sizes = sizes_of(kind, problem);
    const Buffer& workspace = signature.tensor(slot);
    Shape& shape = workspaces.emplace_back(Shape{}, workspace->type).first;
    for (const Expr& size : workspace->shape) shape.push_back(cost::value_at(size, sizes));
  }
  return workspaces;
}

ProductTiles with_tiling(const ProductKind& kind, const Config& config, std::array<int, 2> cluster,
                         const Machine& machine) {
  ProductTiles tiles{config, {.split = config.split, .cluster_merge = false, .cluster = cluster}};
  if (config.m % 64 != 0 && config.n % 64 == 0 && inner_type(kind.type).bits == 16 &&
      plan::allows_swapping(machine, {}))
    tiles.plan.cover = {"swapped"};
  return tiles;
}

ProductChooser::ProductChooser(const ProductKind& kind, const cost::Model& model) : kind_(kind) {
  const Machine& machine = model.machine();
  // Experts' rows are not known, so they are ranked as a batch of equal products. Their blocks loop
  // over tiles, and so can share neither sums nor loads.
  const bool has_experts = kind.form.batching == Batching::Experts;
  if (has_experts) kind_.form.batching = Batching::Batches;
  for (const Config& config : tiles_for(kind, model)) {
    // Only the order of the operands follows from the tile alone. Dynamic sizes allow no tail.
    Plan pins{.tail = 0, .cover = with_tiling(kind, config, {}, machine).plan.cover};
    // An expert's last tile is ragged, and a swapped one then stores an element at a time.
    if (has_experts && !pins.cover.empty() && config.m > 64) continue;
    if (has_experts) std::tie(pins.split, pins.cluster) = std::pair(1, std::array{1, 1});
    Function program = product_program(kind_, {config, pins});
    cost::Freedom freedom = cost::freedom_of(program, program.kernels[0]);
    candidates_.push_back({config, std::move(program), std::move(freedom)});
  }
}

cost::KernelWork ProductChooser::work_of(const Candidate& candidate,
                                         const ProductSizes& problem) const {
  const Function& program = candidate.program;
  return cost::work_of(program, program.kernels[0], candidate.freedom, sizes_of(kind_, problem))
      .value();
}

std::vector<std::pair<ProductTiles, double>> ProductChooser::priced(
    const ProductSizes& problem, const cost::Model& model) const {
  std::vector<std::pair<ProductTiles, double>> all;
  for (const Candidate& candidate : candidates_) {
    const cost::KernelWork work = work_of(candidate, problem);
    for (const Plan& wish : plan::propose(work, model)) {
      const plan::Choice choice = plan::price(work, wish, model);
      if (choice.estimate.obstacle.empty())
        all.emplace_back(with_choice(candidate.config, choice), choice.estimate.seconds);
    }
  }
  return all;
}

ProductTiles ProductChooser::best(const ProductSizes& problem, const cost::Model& model) const {
  // Another kernel than the usual one costs a compile.
  constexpr double kUnusual = 1.02;
  ProductTiles best;
  double least = 0;
  // Float32's error comes from within a step where the sum is short, and from adding the steps
  // where it is long.
  const bool has_long_steps = kind_.type == v1::float32 && problem.k >= 1024 &&
                              std::ranges::any_of(candidates_, [](const Candidate& each) {
                                return each.config.k == cost::kLongestPartsSum;
                              });
  for (const Candidate& candidate : candidates_) {
    if (kind_.type == v1::float32 && !kind_.form.is_scaled() &&
        (candidate.config.k == cost::kLongestPartsSum) != has_long_steps)
      continue;
    const plan::Choice choice = plan::choose(work_of(candidate, problem), model);
    // Among near ties, the tile that needs fewer waves leads, and in several the smaller cluster.
    const double waves = std::ceil(choice.estimate.waves);
    const auto [x, y] = choice.outcome.plan.cluster.value_or(std::array{1, 1});
    const double tie = waves > 1 ? std::pow(waves * std::max(x * y / 2, 1), 0.01) : 1;
    const double time = choice.cost * tie * (&candidate == candidates_.data() ? 1 : kUnusual);
    if (!choice.estimate.obstacle.empty() || (least > 0 && time >= least)) continue;
    least = time;
    best = with_choice(candidate.config, choice);
  }
  if (least == 0) throw CompileError({}, "none of the operator's tiles fits this machine");
  return best;
}

}  // namespace smalti::carver
