// Attention: its arguments' checks, and the kernels that each call launches.
#include <algorithm>
#include <cmath>
#include <utility>

#include "carver/cpu_attention_tiles.h"
#include "ops/calls.h"
#include "programs/attention_gradients.h"

namespace smalti::ops {
namespace {

using programs::AttentionKind;
using programs::Mask;

constexpr int64_t kLargestGradientHead = 256;
constexpr int64_t kMostSequences = 1 << 20;

bool is_positive(double value) { return value > 0 && std::isnormal(static_cast<float>(value)); }

/// Every form of attention has its size last, and its heads on the axis that is given.
void check_heads(const Checks& checks, const TensorView& q, const TensorView& k,
                 const TensorView& v, int key_axis) {
  checks.require(q.type == k.type && q.type == v.type, "q, k and v must have one type");
  checks.require_float(q);
  checks.require(length_of(q) == length_of(k), "q and k must agree in size");
  checks.require(std::equal(k.shape.begin(), k.shape.begin() + 3, v.shape.begin()),
                 "k and v must agree in all but their size");
  checks.require(q.shape[1] == 0 || (k.shape[key_axis] > 0 && q.shape[1] % k.shape[key_axis] == 0),
                 "q's heads must be a multiple of k's");
  checks.require(length_of(q) > 0 || length_of(v) == 0, "the size of q and k must not be 0");
}

void check_dense(const Checks& checks, const TensorView& q, const TensorView& k,
                 const TensorView& v) {
  checks.require(q.rank == 4 && k.rank == 4 && v.rank == 4,
                 "each must be (batch, heads, length, size)");
  checks.require(q.shape[0] == k.shape[0], "q and k must agree in batch");
  check_heads(checks, q, k, v, 1);
}

void check_paged(const Checks& checks, const TensorView& q, const PagedCache& cache) {
  const auto& [k, v, table, starts, lengths] = cache;
  checks.require(q.rank == 3, "q must be (tokens, heads, size)");
  checks.require(k.rank == 4 && v.rank == 4 && k.shape[1] > 0,
                 "k_pages and v_pages must be (pages, keys in a page, heads, size)");
  check_heads(checks, q, k, v, 2);
  checks.require(table.type == kInt32 && starts.type == kInt32 && lengths.type == kInt32,
                 "page_table, query_starts and lengths must be int32");
  checks.require(table.rank == 2 && shape_of(lengths) == Shape{table.shape[0]} &&
                     shape_of(starts) == Shape{table.shape[0] + 1},
                 "page_table must have a row and lengths an element for each sequence, and "
                 "query_starts one more");
  checks.require(table.shape[1] * k.shape[1] + q.shape[0] < Mask::kLongestWindow &&
                     table.shape[0] < kMostSequences,
                 "the sequences must be fewer than 2^20, and shorter than 2^30");
}

/// Pages that lie wholly before a window may have any number.
void check_tables(const Checks& checks, int64_t tokens, const PagedCache& cache, int64_t left) {
  const int64_t page = cache.keys.shape[1];
  const int64_t sequences = cache.lengths.shape[0];
  const auto start = [&](int64_t sequence) { return index_at(cache.query_starts, sequence); };
  for (int64_t s = 0; s <= sequences; ++s) {
    checks.require(s == 0 ? start(s) == 0 : start(s) >= start(s - 1) && start(s) <= tokens,
                   "query_starts must rise from 0 to at most the number of tokens");
  }
  for (int64_t s = 0; s < sequences; ++s) {
    const int64_t length = index_at(cache.lengths, s);
    if (length < 0 || length > cache.page_table.shape[1] * page)
      checks.require(false,
                     fmt::format("sequence {}'s length of {} does not fit page_table", s, length));
    const int64_t count = start(s + 1) - start(s);
    const int64_t oldest = left < 0 ? 0 : std::max<int64_t>(length - count - left, 0);
    for (int64_t i = oldest / page; count > 0 && i * page < length; ++i) {
      const int64_t number = index_at(cache.page_table, s, i);
      if (number < 0 || number >= cache.keys.shape[0])
        checks.require(false,
                       fmt::format("page_table[{}, {}] is {}, which is no page", s, i, number));
    }
  }
}

/// The options, as a program takes them.
struct Variant {
  AttentionKind kind;
  std::vector<Scalar> scalars;
  int64_t most_seen = 0;  ///< The keys of one query.

  Variant(const Checks& checks, const TensorView& q, const TensorView& v,
          const AttentionOptions& options, int64_t queries, int64_t keys) {
    auto [left, right] = options.window;
    checks.require(std::min(left, right) >= -1, "each side of the window must be -1 or more");
    checks.require(!options.scale || is_positive(*options.scale),
                   "scale must be above 0, and finite");
    checks.require(options.softcap == 0 || is_positive(options.softcap),
                   "softcap must be finite, and not below 0");
    kind = {.type = outer_type(q.type),
            .key_size = length_of(q),
            .value_size = length_of(v),
            .causal = options.causal || right == 0,
            .scale = options.scale.value_or(0),
            .softcap = options.softcap};
    if (const TensorView* sinks = options.sinks) {
      checks.require(shape_of(*sinks) == Shape{q.shape[1]},
                     "sinks must have one for each of q's heads");
      checks.require_float(*sinks);
      kind.sinks = outer_type(sinks->type);
    }
    kind.is_windowed = left >= 0 || (right > 0 && !kind.causal);
    most_seen = keys;
    if (!kind.is_windowed) return;
    checks.require(queries + keys < Mask::kLongestWindow, "a window needs lengths below 2^29");
    left = left < 0 ? keys : std::min(left, keys);
    right = kind.causal ? 0 : right < 0 ? queries : std::min(right, queries);
    most_seen = std::min(left + 1 + right, keys);
    scalars.push_back(Scalar::from_int(kInt32, left));
    if (!kind.causal) scalars.push_back(Scalar::from_int(kInt32, right));
  }

  void set_results(int64_t parts, bool wants_log_sums) {
    kind.is_split = parts > 1;
    kind.gives_log_sums = kind.is_split || wants_log_sums;
    if (kind.is_split) kind.result_type = programs::sum_type(kind.type);
  }

  Shape key_with(const Shape& tiles) const {
    Shape key = code_of(kind);
    key.insert(key.end(), tiles.begin(), tiles.end());
    return key;
  }
};

/// Lone queries that share keys, as the rows of one head, so that the keys are read once.
TensorView with_heads_as_rows(TensorView q, int64_t key_heads) {
  q.shape[2] = q.shape[1] / key_heads;
  q.strides[2] = q.strides[1];
  q.shape[1] = key_heads;
  q.strides[1] *= q.shape[2];
  return q;
}

/// With the kind, tells a CPU's program from every other.
int64_t code_of_tiles(const programs::CpuAttentionTiles& tiles) {
  return tiles.panel << 4 | code_of(tiles.has_one_tile) << 3 | code_of(tiles.takes_dots) << 2 |
         code_of(tiles.copies_keys) << 1 | code_of(tiles.copies_values);
}

}  // namespace

struct Operators::AttentionLaunch {
  const CompiledFunction* kernel = nullptr;  ///< Null if the result is empty.
  std::vector<TensorView> inputs;
  std::vector<Scalar> scalars;
  Shape rows;  ///< The shape of the log-sums. The result has one more axis, of `size`.
  int64_t size = 0;
  /// The rows as the kernel takes them: these axes, then that of any parts, then the others.
  Shape outer, inner;
  int64_t parts = 1;
  bool is_paged = false;
  bool starts_early = false;
};

TensorView Operators::attend(const Context& context, AttentionLaunch call, TensorView* log_sums) {
  const DataType type = call.inputs[0].type;
  const auto with_size = [&](Shape shape) {
    shape.push_back(call.size);
    return shape;
  };
  Shape stored = call.outer;
  if (call.parts > 1) stored.push_back(call.parts);
  stored.insert(stored.end(), call.inner.begin(), call.inner.end());
  const Shape by_parts{product(call.outer), call.parts, product(call.inner)};
  const bool has_logs = call.parts > 1 || log_sums != nullptr;
  const auto allocate = [&](const Shape& rows, DataType result) {
    const TensorView logs = has_logs ? context.allocate(rows, sum_type(type)) : TensorView{};
    return std::pair(context.allocate(with_size(rows), result), logs);
  };
  auto [out, logs] =
      call.parts > 1 ? allocate(by_parts, sum_type(type)) : allocate(call.rows, type);
  call.inputs.push_back(reshaped(out, with_size(stored)));
  if (has_logs)
    call.inputs.push_back(
        reshaped(logs, with_rank(stored, call.is_paged ? 1 : static_cast<int>(stored.size()))));
  if (call.kernel != nullptr) launch(context, *call.kernel, call.inputs, call.scalars);
  if (call.parts > 1) {
    const auto [merged, merged_logs] = allocate(call.rows, type);
    const Shape flat{by_parts[0], by_parts[2]};
    const int64_t most = call.parts <= 4 ? 4 : call.parts <= 16 ? 16 : programs::kMostParts;
    launch(context,
           kernel({"merge_attention", {code_of(type), most, code_of(call.starts_early)}},
                  [&] {
                    return programs::merge_attention(outer_type(type), most, call.starts_early);
                  }),
           {out, logs, reshaped(merged, with_size(flat)), reshaped(merged_logs, flat)});
    out = merged;
    logs = merged_logs;
  }
  if (log_sums != nullptr) *log_sums = logs;
  return out;
}

TensorView Operators::attention(const Context& context, const TensorView& q, const TensorView& k,
                                const TensorView& v, const AttentionOptions& options,
                                TensorView* log_sums) {
  const Checks checks("attention", target_.device(),
                      {{"q", &q}, {"k", &k}, {"v", &v}, {"sinks", options.sinks}});
  check_dense(checks, q, k, v);
  checks.require(log_sums == nullptr || v.shape[3] > 0, "lse needs values of a size above 0");
  Variant variant(checks, q, v, options, q.shape[2], k.shape[2]);
  AttentionKind& kind = variant.kind;
  AttentionLaunch call{.inputs = {q},
                       .scalars = variant.scalars,
                       .rows = {q.shape[0], q.shape[1], q.shape[2]},
                       .size = v.shape[3]};
  if (product(call.rows) * call.size == 0) return attend(context, call, log_sums);

  const bool is_lone = q.shape[2] == 1;
  kind.causal = kind.causal && (!is_lone || kind.is_windowed);
  kind.queries_are_heads = is_lone && (kind.is_windowed || kind.sinks);
  const TensorView queries = operand(context, is_lone ? with_heads_as_rows(q, k.shape[1]) : q, 4);
  call.inputs = {queries, operand(context, k, 4), operand(context, v, 4)};
  if (kind.sinks) call.inputs.push_back(usable(context, *options.sinks, 1));
  call.outer = {queries.shape[0], queries.shape[1]};
  call.inner = {queries.shape[2]};
  const int64_t heads = product(call.outer);
  const int64_t length = queries.shape[2];
  if (has_gpu_programs()) {
    call.parts = tiles_.attention_parts(heads, length, variant.most_seen);
    variant.set_results(call.parts, log_sums != nullptr);
    const carver::Config tiles =
        tiles_.attention(kind, heads * call.parts, length, ceil_div(variant.most_seen, call.parts));
    call.kernel =
        &kernel({"attention", variant.key_with({tiles.m, tiles.n, tiles.threads, tiles.stages})},
                [&] { return carver::AttentionSchedule(kind, {}, true).program(tiles); });
  } else {
    const carver::CpuAttention on_cpu =
        carver::cpu_attention_tiles(machine_, kind, {1, heads, length, variant.most_seen});
    variant.set_results(call.parts = on_cpu.parts, log_sums != nullptr);
    call.scalars.push_back(Scalar::from_int(kInt32, on_cpu.height));
    call.kernel = &kernel({"attention", variant.key_with({code_of_tiles(on_cpu.tiles)})},
                          [&] { return programs::cpu_attention(kind, on_cpu.tiles); });
  }
  return attend(context, std::move(call), log_sums);
}

TensorView Operators::paged_attention(const Context& context, const TensorView& q,
                                      const PagedCache& cache, const AttentionOptions& options,
                                      TensorView* log_sums) {
  const Checks checks("paged_attention", target_.device(),
                      {{"q", &q},
                       {"k_pages", &cache.keys},
                       {"v_pages", &cache.values},
                       {"page_table", &cache.page_table},
                       {"query_starts", &cache.query_starts},
                       {"lengths", &cache.lengths},
                       {"sinks", options.sinks}});
  check_paged(checks, q, cache);
  checks.require(log_sums == nullptr || cache.values.shape[3] > 0,
                 "lse needs values of a size above 0");
  programs::Paging paging{cache.keys.shape[1]};
  Variant variant(checks, q, cache.values, options, q.shape[0],
                  cache.page_table.shape[1] * paging.page);
  if (inspects(context, cache.page_table))
    check_tables(checks, q.shape[0], cache, options.window[0]);
  const AttentionKind& kind = variant.kind;
  AttentionLaunch call{.inputs = {q},
                       .scalars = variant.scalars,
                       .rows = {q.shape[0], q.shape[1]},
                       .size = kind.value_size,
                       .inner = {q.shape[0], q.shape[1]},
                       .is_paged = true};
  if (product(call.rows) * call.size == 0) return attend(context, call, log_sums);

  call.inputs = {operand(context, q, 3),
                 operand(context, cache.keys, 4),
                 operand(context, cache.values, 4),
                 indices(context, cache.page_table),
                 indices(context, cache.query_starts),
                 indices(context, cache.lengths)};
  if (kind.sinks) call.inputs.push_back(usable(context, *options.sinks, 1));
  const carver::PagedSizes sizes{std::max<int64_t>(cache.lengths.shape[0], 1), q.shape[0],
                                 q.shape[1], cache.keys.shape[2], variant.most_seen};
  if (has_gpu_programs()) {
    const carver::PagedTiles chosen = tiles_.paged_attention(kind, sizes);
    const programs::AttentionTiles& t = chosen.tiles;
    variant.set_results(call.parts = chosen.parts, log_sums != nullptr);
    paging.group = chosen.group;
    call.starts_early = t.warps_share_keys;
    paging.has_constant_tables = options.has_constant_tables && call.starts_early;
    const Shape key =
        variant.key_with({paging.page, paging.group, t.queries, t.keys, t.threads, t.stages,
                          code_of(t.warps_share_keys), code_of(paging.has_constant_tables)});
    call.kernel = &kernel({"paged_attention", key},
                          [&] { return programs::paged_attention(kind, paging, t); });
  } else {
    const carver::CpuAttention on_cpu = carver::cpu_paged_tiles(machine_, kind, sizes);
    variant.set_results(call.parts = on_cpu.parts, log_sums != nullptr);
    paging.group = on_cpu.group;
    call.scalars.push_back(Scalar::from_int(kInt32, on_cpu.height));
    const Shape key = variant.key_with({paging.page, paging.group, code_of_tiles(on_cpu.tiles)});
    call.kernel = &kernel({"paged_attention", key},
                          [&] { return programs::cpu_attention(kind, on_cpu.tiles, paging); });
  }
  return attend(context, std::move(call), log_sums);
}

std::vector<TensorView> Operators::attention_backward(const Context& context, const TensorView& q,
                                                      const TensorView& k, const TensorView& v,
                                                      const AttentionResults& results,
                                                      const AttentionOptions& options) {
  const auto& [out, log_sums, gradient, log_slopes] = results;
  const Checks checks("attention_backward", target_.device(),
                      {{"q", &q},
                       {"k", &k},
                       {"v", &v},
                       {"out", &out},
                       {"lse", &log_sums},
                       {"grad_out", &gradient},
                       {"grad_lse", log_slopes},
                       {"sinks", options.sinks}});
  check_dense(checks, q, k, v);
  const DataType sum = sum_type(q.type);
  const Shape shape{q.shape[0], q.shape[1], q.shape[2], v.shape[3]};
  checks.require(shape_of(out) == shape && shape_of(gradient) == shape && out.type == q.type &&
                     gradient.type == q.type,
                 "out and grad_out must have the shape and type of attention's result");
  checks.require(
      log_sums.type == sum && shape_of(log_sums) == Shape(shape.begin(), shape.end() - 1),
      "lse must be as attention(..., return_lse=True) gives it");
  const bool of_log_sums = log_slopes != nullptr;
  checks.require(
      !of_log_sums || (log_slopes->type == sum && shape_of(*log_slopes) == shape_of(log_sums)),
      "grad_lse must have the shape and type of lse");
  checks.require(std::min(q.shape[3], v.shape[3]) > 0 &&
                     std::max(q.shape[3], v.shape[3]) <= kLargestGradientHead,
                 "head sizes must be from 1 to 256");

  Variant variant(checks, q, v, options, q.shape[2], k.shape[2]);
  // The log-sums hold all that the other gradients need of the sinks.
  const auto sink_type = std::exchange(variant.kind.sinks, std::nullopt);
  const AttentionKind& kind = variant.kind;
  const TensorView slopes = aligned(context, gradient, 4);
  const TensorView statistics = context.allocate(
      {q.shape[0], q.shape[1], 2, round_up(q.shape[2], programs::kGradientRowMultiple)}, sum);
  const TensorView query_sums = context.allocate(shape_of(q), sum);
  std::vector tensors{aligned(context, out, 4), slopes, usable(context, log_sums, 3)};
  if (of_log_sums) tensors.push_back(usable(context, *log_slopes, 3));
  tensors.insert(tensors.end(), {statistics, query_sums});
  const Shape form{code_of(q.type), kind.key_size, kind.value_size, code_of(of_log_sums)};
  launch(context,
         kernel({"prepare_gradients", form},
                [&] {
                  return programs::prepare_attention_gradients(kind, of_log_sums,
                                                               has_gpu_programs());
                }),
         tensors);

  tensors = {aligned(context, q, 4),
             aligned(context, k, 4),
             aligned(context, v, 4),
             slopes,
             statistics,
             query_sums};
  const TensorView sinks = sink_type ? usable(context, *options.sinks, 1) : TensorView{};
  std::vector<TensorView> found;
  for (const TensorView* each : {&q, &k, &v, options.sinks}) {
    if (each != nullptr) found.push_back(context.allocate(shape_of(*each), each->type));
  }
  tensors.insert(tensors.end(), {found[1], found[2]});
  const carver::Config tiles = tiles_.attention_gradients(kind);
  const Key key{"attention_gradients",
                variant.key_with({tiles.m, tiles.n, tiles.threads, tiles.stages})};
  launch(context, kernel(key, [&] { return programs::attention_gradients(kind, tiles_of(tiles)); }),
         tensors, variant.scalars);
  const int64_t count = product(shape_of(q));
  launch(context,
         kernel({"narrow", {form[0]}},
                [&] { return programs::narrow_sums(kind.type, has_gpu_programs()); }),
         {reshaped(query_sums, {count}), reshaped(found[0], {count})},
         {Scalar::from_double(sum, kind.scoring().scale)});
  if (sink_type) {
    launch(
        context,
        kernel({"sink_gradients", {form[0], code_of(*sink_type)}},
               [&] { return programs::sink_gradients(kind.type, *sink_type, has_gpu_programs()); }),
        {statistics, sinks, found[3]});
  }
  return found;
}

}  // namespace smalti::ops
