// Attention: its arguments' checks, and the kernels that each call launches.
#include <algorithm>

#include "ops/calls.h"
#include "ops/cpu_attention.h"
#include "ops/programs.h"

namespace smalti::ops {
namespace {

constexpr int64_t kLargestGradientHead = 256;

void check_heads(const Checks& checks, const TensorView& q, const TensorView& k,
                 const TensorView& v) {
  checks.require(q.type == k.type && q.type == v.type, "q, k and v must have one type");
  checks.require_float(q);
  checks.require(q.rank == 4 && k.rank == 4 && v.rank == 4,
                 "each must be (batch, heads, length, size)");
  checks.require(q.shape[0] == k.shape[0] && q.shape[3] == k.shape[3],
                 "q and k must agree in batch and size");
  checks.require(std::equal(k.shape.begin(), k.shape.begin() + 3, v.shape.begin()),
                 "k and v must agree in batch, heads and length");
  checks.require(q.shape[1] == 0 || (k.shape[1] > 0 && q.shape[1] % k.shape[1] == 0),
                 "q's heads must be a multiple of k's");
  checks.require(q.shape[3] > 0 || v.shape[3] == 0, "the size of q and k must not be 0");
}

/// Lone queries that share keys, as the rows of one head, so that the keys are read once.
TensorView with_heads_as_rows(TensorView q, int64_t key_heads) {
  q.shape[2] = q.shape[1] / key_heads;
  q.strides[2] = q.strides[1];
  q.shape[1] = key_heads;
  q.strides[1] *= q.shape[2];
  return q;
}

/// Among how many blocks to share a head's keys, so that most cores have one.
int64_t parts_for(int64_t blocks, int64_t keys, int cores) {
  constexpr int64_t kFewestKeys = 256;
  return std::clamp<int64_t>(std::min(cores / blocks, keys / kFewestKeys), 1, kMostParts);
}

/// (partial results, their log-sums, result, log-sums), all with heads and batch as one axis.
Function merge_parts(DataType type) {
  constexpr int64_t kWidth = 64;
  const DataType sum = sum_type(type);
  Builder b("merge_attention");
  const Expr heads = variable("heads");
  const Expr parts = variable("parts");
  const Expr queries = variable("queries");
  const Expr size = variable("size");
  const Buffer partial = b.tensor("Partial", sum, {heads, parts, queries, size});
  const Buffer partial_logs = b.tensor("PartialLogs", sum, {heads, parts, queries});
  const Buffer result = b.tensor("Out", type, {heads, queries, size});
  const Buffer logs = b.tensor("Logs", sum, {heads, queries});
  const Expr nothing = constant(lowest_value(sum));
  b.launch({heads * queries, ceil_div(size, kWidth)}, 128, [&](const Indices& block) {
    const Expr head = block[0] / queries;
    const Expr query = block[0] % queries;
    const Buffer terms = b.fragment("terms", sum, {kMostParts, kWidth});
    const Buffer weights = b.fragment("weights", sum, {kMostParts});
    const Buffer peak = b.fragment("peak", sum, {1});
    const Buffer total = b.fragment("total", sum, {1});
    const Buffer merged = b.fragment("merged", sum, {kWidth});
    b.safe_value(partial_logs, nothing);
    b.parallel(terms->shape, [&](const Indices& i) {
      b.store(terms, i, load(partial, {head, i[0], query, block[1] * kWidth + i[1]}));
    });
    b.parallel({kMostParts}, [&](const Indices& i) {
      b.store(weights, i, load(partial_logs, {head, i[0], query}));
    });
    b.reduce(Op::Max, weights, peak);
    b.parallel({kMostParts}, [&](const Indices& i) {
      const Expr log = load(weights, i);
      b.store(weights, i, select(eq(log, nothing), 0, apply(Op::Exp, {log - load(peak, {0})})));
    });
    b.reduce(Op::Add, weights, total);
    b.parallel(terms->shape, [&](const Indices& i) {
      b.store(terms, i, load(terms, i) * load(weights, {i[0]}));
    });
    b.reduce(Op::Add, terms, merged, {.axis = 0});
    b.parallel({kWidth}, [&](const Indices& i) {
      const Expr all = load(total, {0});
      b.store(result, {head, query, block[1] * kWidth + i[0]},
              select(eq(all, 0), 0, load(merged, i) / all));
      b.when(eq(block[1], 0) && eq(i[0], 0), [&] {
        b.store(logs, {head, query}, load(peak, {0}) + apply(Op::Log, {all}));
      });
    });
  });
  return b.finish();
}

}  // namespace

TensorView Operators::attention(const Context& context, const TensorView& q, const TensorView& k,
                                const TensorView& v, bool causal, TensorView* log_sums) {
  const Checks checks("attention", target_.device(), {{"q", &q}, {"k", &k}, {"v", &v}});
  check_heads(checks, q, k, v);
  checks.require(log_sums == nullptr || v.shape[3] > 0, "lse needs values of a size above 0");
  const DataType sum = sum_type(q.type);
  const Shape rows{q.shape[0], q.shape[1], q.shape[2]};
  const Shape shape{q.shape[0], q.shape[1], q.shape[2], v.shape[3]};
  if (product(shape) == 0) {
    if (log_sums != nullptr) *log_sums = context.allocate(rows, sum);
    return context.allocate(shape, q.type);
  }

  const bool is_lone = q.shape[2] == 1;
  const auto operand = [&](const TensorView& tensor) {
    return has_gpu_programs() ? aligned(context, tensor, 4) : usable(context, tensor, 4);
  };
  const TensorView queries = operand(is_lone ? with_heads_as_rows(q, k.shape[1]) : q);
  std::vector tensors{queries, operand(k), operand(v)};
  const int64_t heads = queries.shape[0] * queries.shape[1];
  const int64_t length = queries.shape[2];
  AttentionKind kind{q.type, q.shape[3], v.shape[3], causal && !is_lone};
  std::optional<CpuAttention> on_cpu;
  if (!has_gpu_programs())
    on_cpu.emplace(machine_, kind, carver::AttentionSizes{1, heads, length, k.shape[2]});
  const int64_t parts =
      on_cpu ? on_cpu->parts()
             : parts_for(heads * ceil_div(length, int64_t{64}), k.shape[2], machine_.cores);
  kind.is_split = parts > 1;
  kind.gives_log_sums = kind.is_split || log_sums != nullptr;
  if (kind.is_split) kind.result_type = sum;
  const carver::Config tiles =
      on_cpu ? carver::Config{}
             : tiles_.attention(kind, heads * parts, length, ceil_div(k.shape[2], parts));
  Key key{"attention",
          {code_of(q.type), kind.key_size, kind.value_size, code_of(kind.causal),
           code_of(kind.is_split), code_of(kind.gives_log_sums), tiles.m, tiles.n, tiles.threads,
           tiles.stages}};
  if (on_cpu) key.second.push_back(on_cpu->code());
  const CompiledFunction& compiled =
      kernel(key, [&] { return on_cpu ? on_cpu->program(kind) : ops::attention(kind, tiles); });
  std::vector<Scalar> height;
  if (on_cpu) height = {Scalar::from_int(kInt32, on_cpu->height())};

  if (!kind.is_split) {
    if (log_sums != nullptr) *log_sums = context.allocate(rows, sum);
    const TensorView result = context.allocate(shape, q.type);
    tensors.push_back(reshaped(result, {q.shape[0], queries.shape[1], length, v.shape[3]}));
    if (log_sums != nullptr)
      tensors.push_back(reshaped(*log_sums, {q.shape[0], queries.shape[1], length}));
    launch(context, compiled, tensors, height);
    return result;
  }
  const TensorView partial = context.allocate({heads, parts, length, v.shape[3]}, sum);
  const TensorView partial_logs = context.allocate({heads, parts, length}, sum);
  tensors.push_back(reshaped(partial, {q.shape[0], queries.shape[1], parts, length, v.shape[3]}));
  tensors.push_back(reshaped(partial_logs, {q.shape[0], queries.shape[1], parts, length}));
  launch(context, compiled, tensors, height);
  const TensorView logs = context.allocate(rows, sum);
  const TensorView result = context.allocate(shape, q.type);
  launch(context,
         kernel({"merge_attention", {code_of(q.type)}}, [&] { return merge_parts(q.type); }),
         {partial, partial_logs, reshaped(result, {heads, length, v.shape[3]}),
          reshaped(logs, {heads, length})});
  if (log_sums != nullptr) *log_sums = logs;
  return result;
}

std::array<TensorView, 3> Operators::attention_backward(const Context& context, const TensorView& q,
                                                        const TensorView& k, const TensorView& v,
                                                        const TensorView& out,
                                                        const TensorView& log_sums,
                                                        const TensorView& gradient, bool causal) {
  const Checks checks("attention_backward", target_.device(),
                      {{"q", &q},
                       {"k", &k},
                       {"v", &v},
                       {"out", &out},
                       {"lse", &log_sums},
                       {"grad_out", &gradient}});
  check_heads(checks, q, k, v);
  const DataType sum = sum_type(q.type);
  const Shape shape{q.shape[0], q.shape[1], q.shape[2], v.shape[3]};
  checks.require(shape_of(out) == shape && shape_of(gradient) == shape && out.type == q.type &&
                     gradient.type == q.type,
                 "out and grad_out must have the shape and type of attention's result");
  checks.require(
      log_sums.type == sum && shape_of(log_sums) == Shape(shape.begin(), shape.end() - 1),
      "lse must be as attention(..., return_lse=True) gives it");
  checks.require(std::min(q.shape[3], v.shape[3]) > 0 &&
                     std::max(q.shape[3], v.shape[3]) <= kLargestGradientHead,
                 "head sizes must be from 1 to 256");

  const AttentionKind kind{q.type, q.shape[3], v.shape[3], causal};
  const TensorView slopes = aligned(context, gradient, 4);
  const TensorView statistics = context.allocate(
      {q.shape[0], q.shape[1], 2, round_up(q.shape[2], kGradientRowMultiple)}, sum);
  const TensorView query_sums = context.allocate(shape_of(q), sum);
  const Shape form{code_of(q.type), kind.key_size, kind.value_size};
  launch(context,
         kernel({"prepare_gradients", form},
                [&] { return prepare_attention_gradients(kind, has_gpu_programs()); }),
         {aligned(context, out, 4), slopes, usable(context, log_sums, 3), statistics, query_sums});

  std::vector tensors{aligned(context, q, 4),
                      aligned(context, k, 4),
                      aligned(context, v, 4),
                      slopes,
                      statistics,
                      query_sums};
  const TensorView dq = context.allocate(shape_of(q), q.type);
  const TensorView dk = tensors.emplace_back(context.allocate(shape_of(k), q.type));
  const TensorView dv = tensors.emplace_back(context.allocate(shape_of(v), q.type));
  const carver::Config tiles = tiles_.attention_gradients(kind);
  const Key key{
      "attention_gradients",
      {form[0], form[1], form[2], code_of(causal), tiles.m, tiles.n, tiles.threads, tiles.stages}};
  launch(context, kernel(key, [&] { return attention_gradients(kind, tiles); }), tensors);
  const int64_t count = product(shape_of(q));
  launch(context,
         kernel({"narrow", {form[0]}}, [&] { return narrow_sums(q.type, has_gpu_programs()); }),
         {reshaped(query_sums, {count}), reshaped(dq, {count})});
  return {dq, dk, dv};
}

}  // namespace smalti::ops
