#include "carver/attention.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "carver/computation.h"

namespace smalti::carver {
namespace {

/// How much of a head a GPU's tile takes.
int64_t gpu_side(int64_t size, DataType type) {
  return std::min<int64_t>(size > 256 ? 128 : round_up(size, 64), type.bits > 16 ? 128 : 256);
}

Buffer with_strides(Builder& builder, const std::string& name, DataType type, const Indices& shape,
                    int64_t multiple) {
  Indices strides(shape.size(), 1);
  for (size_t axis = 0; axis + 1 < shape.size(); ++axis) {
    const Expr stride = variable(name + "_stride" + std::to_string(axis), kInt64);
    strides[axis] = multiple == 1 ? stride : stride * multiple;
  }
  return builder.tensor(name, type, shape, strides);
}

}  // namespace

Buffer strided_tensor(Builder& builder, const std::string& name, DataType type,
                      const Indices& shape) {
  return with_strides(builder, name, type, shape, 1);
}

Buffer aligned_tensor(Builder& builder, const std::string& name, DataType type,
                      const Indices& shape) {
  return with_strides(builder, name, type, shape, 16 / type.bytes());
}

int64_t AttentionSchedule::width(bool on_gpu) const {
  return on_gpu ? gpu_side(kind_.value_size, kind_.type)
                : std::min<int64_t>(round_up(kind_.value_size, 16), 512);
}

std::vector<Config> AttentionSchedule::candidates(const cost::Model& model) const {
  return model.machine().kind == MachineKind::Gpu ? for_gpu(model) : for_cpu(model.machine());
}

std::vector<Config> AttentionSchedule::for_gpu(const cost::Model& model) const {
  const Machine& machine = model.machine();
  const bool on_units = model.has_matrix_unit(kind_.type, kFloat32);
  const std::vector<std::pair<int64_t, int>> blocks =
      on_units ? std::vector<std::pair<int64_t, int>>{{32, 64},   {64, 128},  {128, 128},
                                                      {128, 256}, {192, 384}, {256, 256}}
               : std::vector<std::pair<int64_t, int>>{{16, 128}, {32, 128}, {64, 128}, {64, 256}};
  const Shape lengths =
      on_units ? Shape{32, 48, 64, 80, 96, 112, 128, 160, 192, 256} : Shape{16, 32, 64};
  const int64_t bytes = kind_.type.bytes();
  int64_t depth = gpu_side(kind_.key_size, kind_.type);
  if (32 * (2 * depth + width(true)) * bytes + 1024 > machine.shared_bytes_per_block) depth = 64;
  std::vector<Config> found;
  for (const auto& [queries, threads] : blocks) {
    if (queries > 64 && queries >= 2 * sizes_.queries) continue;
    for (const int64_t keys : sides_for(sizes_.keys, lengths)) {
      // The scores, their weights and the result share a thread's registers.
      const int64_t registers =
          queries * (keys * 3 / 2 + width(true)) * std::max<int64_t>(bytes / 4, 1) / threads;
      if (registers > (threads > 256 ? 160 : 240) || threads % machine.warp_size != 0) continue;
      for (int stages = 1; stages <= (depth < kind_.key_size ? 1 : threads < 128 ? 2 : 3); ++stages)
        found.push_back({queries, keys, depth, threads, stages});
    }
  }
  return found;
}

std::vector<Config> AttentionSchedule::for_cpu(const Machine& machine) const {
  const bool on_tiles = kind_.type == kBFloat16 && machine.has("amx_bf16");
  const int64_t depth = std::min<int64_t>(round_up(kind_.key_size, on_tiles ? 32 : 2), 512);
  Shape heights{16, 32, 48, 64, 96, 128, 256, 512};
  if (!on_tiles && sizes_.queries <= 8) heights.insert(heights.begin(), 4);
  std::vector<Config> found;
  for (const int64_t queries : sides_for(sizes_.queries, heights)) {
    for (const int64_t keys : sides_for(sizes_.keys, {32, 64, 96, 128, 192, 256, 512})) {
      for (const int stages : {2, 0}) found.push_back({queries, keys, depth, 1, stages});
    }
  }
  return found;
}

cost::Sizes AttentionSchedule::sizes() const {
  return {{"batch", sizes_.batch},     {"heads", sizes_.heads}, {"key_heads", sizes_.heads},
          {"queries", sizes_.queries}, {"keys", sizes_.keys},   {"parts", 1}};
}

Tiling AttentionSchedule::tiling(const Config& config, const cost::Model& model) const {
  const Machine& machine = model.machine();
  Tiling tiling{.block = {config.m, config.n},
                .thread = {config.threads, 1},
                .rstep = {config.k},
                .reduce_thread = {1}};
  if (machine.kind == MachineKind::Gpu)
    tiling.warp = warp_tile(config.m, config.n, config.threads, machine, true);
  return tiling;
}

Function AttentionSchedule::program(const Config& config) const {
  if (config.split != 1) throw std::invalid_argument("attention cannot be split");
  const AttentionKind& kind = kind_;
  const struct {
    int64_t queries, keys, depth, width;
  } tiles{config.m, config.n, config.k, width(config.threads > 1)};
  Builder b("attention");
  const DataType type = kind.type;
  const auto size = [&](const char* name, int64_t value) {
    return is_dynamic_ ? variable(name) : Expr(value);
  };
  const Expr batch = size("batch", sizes_.batch);
  const Expr heads = size("heads", sizes_.heads);
  const Expr key_heads = size("key_heads", sizes_.heads);
  const Expr queries = size("queries", sizes_.queries);
  const Expr keys = size("keys", sizes_.keys);
  const auto input = [&](const char* name, const Indices& shape) {
    if (!is_dynamic_) return b.tensor(name, type, shape);
    return (config.threads > 1 ? aligned_tensor : strided_tensor)(b, name, type, shape);
  };
  const Buffer all_q = input("Q", {batch, heads, queries, kind.key_size});
  const Buffer all_k = input("K", {batch, key_heads, keys, kind.key_size});
  const Buffer all_v = input("V", {batch, key_heads, keys, kind.value_size});
  const Expr parts = kind.is_split ? variable("parts") : 1;
  // The indices of a result, which has an axis of parts only if there are several.
  const auto in_result = [&](Indices all) {
    if (!kind.is_split) all.erase(all.begin() + 2);
    return all;
  };
  const Buffer result = b.tensor("Out", kind.result_type.value_or(type),
                                 in_result({batch, heads, parts, queries, kind.value_size}));
  const DataType sum = merge_type(type);
  const Buffer logs = kind.gives_log_sums
                          ? b.tensor("Logs", sum, in_result({batch, heads, parts, queries}))
                          : nullptr;

  const Expr scale =
      float_constant(sum, std::numbers::log2e / std::sqrt(static_cast<double>(kind.key_size)));
  const Expr nothing = constant(lowest_value(sum));
  const auto exp2 = [](const Expr& x) { return apply(Op::Exp2, {x}); };
  const Expr row_blocks = ceil_div(queries, tiles.queries);
  const int64_t value_blocks = ceil_div(kind.value_size, tiles.width);

  b.launch(
      {row_blocks, value_blocks * parts * heads * batch}, config.threads,
      [&](const Indices& block) {
        const Buffer q = b.shared("q", type, {tiles.queries, tiles.depth});
        const Buffer k = b.shared("k", type, {tiles.keys, tiles.depth});
        const Buffer v = b.shared("v", type, {tiles.keys, tiles.width});
        const Buffer scores = b.fragment("scores", sum, {tiles.queries, tiles.keys});
        const Buffer weights =
            type == sum ? scores : b.fragment("weights", type, {tiles.queries, tiles.keys});
        const Buffer out = b.fragment("out", sum, {tiles.queries, tiles.width});
        const Buffer peak = b.fragment("peak", sum, {tiles.queries});
        const Buffer shift = b.fragment("shift", sum, {tiles.queries});
        const Buffer rescale = b.fragment("rescale", sum, {tiles.queries});
        const Buffer total = b.fragment("total", sum, {tiles.queries});
        const auto each_row = [&](const std::function<void(const Indices&)>& body) {
          b.parallel({tiles.queries}, body);
        };
        const auto update = [&](const Buffer& tile,
                                const std::function<Expr(const Expr&, const Indices&)>& value) {
          b.parallel(tile->shape,
                     [&](const Indices& i) { b.store(tile, i, value(load(tile, i), i)); });
        };

        const Expr row = (row_blocks - 1 - block[0]) * tiles.queries;  // Longest first.
        const Expr& rest = block[1];
        const Expr column = rest % value_blocks * tiles.width;
        const Expr head = rest / value_blocks / parts % heads;
        const Expr item = rest / value_blocks / parts / heads;
        const Expr part = rest / value_blocks % parts;
        const Expr key_head = head / (heads / key_heads);
        const Expr lead = keys - queries;  // Query i sees the keys up to i + lead.
        const Expr seen =
            kind.causal ? maximum(minimum(row + tiles.queries + lead, keys), 0) : keys;
        Expr steps = ceil_div(seen, tiles.keys);
        Expr skipped = 0;
        if (kind.is_split) {
          // A share that lies past the last key is masked.
          steps = ceil_div(steps, parts);
          skipped = part * steps;
        }
        const bool holds_head = kind.key_size <= tiles.depth;

        if (holds_head) b.copy(load(all_q, {item, head, row, 0}), q);
        b.fill(out, 0);
        b.fill(total, 0);
        b.fill(peak, nothing);
        b.pipelined(steps, holds_head ? config.stages : 0, [&](const Expr& step) {
          const Expr first = (skipped + step) * tiles.keys;
          const auto score = [&](const Expr& piece) {
            if (!holds_head) b.copy(load(all_q, {item, head, row, piece * tiles.depth}), q);
            b.copy(load(all_k, {item, key_head, first, piece * tiles.depth}), k);
            b.gemm(q, k, scores,
                   {.transpose_b = true, .clear = eq(piece, 0), .policy = WarpPolicy::FullRow});
          };
          if (holds_head) {
            score(0);
          } else {
            b.loop(ceil_div(kind.key_size, tiles.depth), score);
          }
          update(scores, [&](const Expr& value, const Indices& i) {
            return select(kind.causal ? first + i[1] <= row + i[0] + lead : first + i[1] < keys,
                          value, nothing);
          });

          b.copy(peak, rescale);
          b.reduce(Op::Max, scores, peak, {.clear = false});
          each_row([&](const Indices& i) {
            // A row that has seen no key yet has no peak to subtract.
            const Expr subtracted =
                b.let("subtracted", select(eq(load(peak, i), nothing), 0, load(peak, i) * scale));
            b.store(shift, i, subtracted);
            b.store(rescale, i, exp2(load(rescale, i) * scale - subtracted));
            b.store(total, i, load(total, i) * load(rescale, i));
          });
          update(scores, [&](const Expr& value, const Indices& i) {
            return exp2(value * scale - load(shift, {i[0]}));
          });
          b.reduce(Op::Add, scores, total, {.clear = false});
          if (weights != scores) b.copy(scores, weights);
          update(out, [&](const Expr& value, const Indices& i) {
            return value * load(rescale, {i[0]});
          });
          b.copy(load(all_v, {item, key_head, first, column}), v);
          b.gemm(weights, v, out, {.policy = WarpPolicy::FullRow});
        });
        if (logs) {
          each_row([&](const Indices& i) {
            b.when(eq(column, 0), [&] {
              b.store(logs, in_result({item, head, part, row + i[0]}),
                      (load(peak, i) * scale + apply(Op::Log2, {load(total, i)})) *
                          float_constant(sum, std::numbers::ln2));
            });
          });
        }
        each_row([&](const Indices& i) {
          b.store(total, i, select(eq(load(total, i), 0), 0, 1 / load(total, i)));
        });
        update(out,
               [&](const Expr& value, const Indices& i) { return value * load(total, {i[0]}); });
        b.copy(out, load(result, in_result({item, head, part, row, column})));
      });
  return b.finish();
}

}  // namespace smalti::carver
