#include "export/python/calls.h"

#include <fmt/format.h>

#include "arch/instruction.h"
#include "export/python/text.h"
#include "ir/builder.h"
#include "ir/walk.h"

namespace smalti::python_source {
namespace {

std::string when(bool is_needed, const std::string& argument) { return is_needed ? argument : ""; }

template <typename Enum>
std::string pick(Enum value, std::initializer_list<const char*> names) {
  return names.begin()[static_cast<size_t>(value)];
}

std::string atomic_function(AtomicOp op) {
  return "T.atomic_" + pick(op, {"add", "min", "max", "and", "or", "xor", "exchange", "load"});
}

std::string combiner_name(Op op) {
  if (op == Op::Add || op == Op::Mul) return op == Op::Add ? "sum" : "prod";
  return std::string(op_name(op));
}

class Calls {
 public:
  explicit Calls(const Expressions& print) : print_(print) {}

  std::string of(const Atomic& s) const {
    const bool is_store = s.op == AtomicOp::Exchange && !s.variable.defined();
    const bool is_load = s.op == AtomicOp::Load;
    const MemoryOrder usual = is_store || is_load ? MemoryOrder::Sequential : MemoryOrder::Relaxed;
    const std::string order =
        pick(s.order, {"relaxed", "acquire", "release", "acq_rel", "seq_cst"});
    return call(is_store ? "T.atomic_store" : atomic_function(s.op),
                {print_.element(s.target), is_load ? "" : print_.converted(s.value),
                 when(s.order != usual, "memory_order=" + string_literal(order)),
                 when(s.variable.defined() && !is_load, "return_prev=True")});
  }

  std::string of(const WarpExchange& s) const {
    const std::string mask = s.members.defined() ? "mask=" + print_.converted(s.members) : "";
    if (s.mode == Exchange::Ballot) return call("T.ballot_sync", {print_.converted(s.value), mask});
    return call("T.shfl_" + pick(s.mode, {"sync", "xor", "up", "down"}),
                {print_.value(s.value), print_.index(s.lane),
                 when(s.width != 32, fmt::format("width={}", s.width)), mask});
  }

  std::string of(const Print& s) const {
    std::vector<std::string> values;
    for (const Expr& value : s.values) values.push_back(print_.value(value));
    const std::string shown = values.size() == 1 ? values[0] : when(!values.empty(), tuple(values));
    return call("T.print", {shown, when(!s.text.empty(), "msg=" + string_literal(s.text))});
  }

  [[noreturn]] static void refuse(const std::string& what, const SourceLocation& location) {
    throw CompileError(location, "to_python cannot print " + what,
                       "Descriptors and cluster barriers are only in the kernel's own source.");
  }

  std::string of(const Extern& s) const {
    for (const Expr& argument : s.arguments) {
      if (argument->buffer && argument->buffer->scope == Scope::Parameter)
        refuse("a descriptor", {});
    }
    if (s.function == kGridBarrier) return "T.sync_grid()";
    std::vector<std::string> arguments{
        s.variable.defined() ? type_source(s.variable.type()) : string_literal("void"),
        string_literal(s.function)};
    for (const Expr& argument : s.arguments) arguments.push_back(print_.value(argument));
    return call("T.call_extern", arguments);
  }

  std::string of(const Issue& s, const SourceLocation& location) const {
    static const std::map<std::string, std::string> kFunctions{
        {"bar.arrive", "named_barrier_arrive"},
        {"bar.sync", "sync_threads"},
        {"cluster.arrive", "cluster_arrive"},
        {"cluster.arrive_relaxed", "cluster_arrive_relaxed"},
        {"cluster.sync", "cluster_sync"},
        {"cluster.wait", "cluster_wait"},
        {"cp.async.commit", "ptx_commit_group"},
        {"cp.async.wait", "ptx_wait_group"},
        {"fence.proxy", "fence_proxy_async"},
        {"mbarrier.arrive", "mbarrier_arrive"},
        {"mbarrier.arrive_expect", "mbarrier_arrive_expect_tx"},
        {"mbarrier.expect", "mbarrier_expect_tx"},
        {"mbarrier.release_remote", "mbarrier_arrive"},
        {"mbarrier.wait", "mbarrier_wait_parity"},
        {"prefetch.L1", "prefetch_l1"},
        {"prefetch.L2", "prefetch_l2"},
        {"registers.grow", "inc_max_nreg"},
        {"registers.shrink", "dec_max_nreg"},
        {"tma.commit", "tma_store_arrive"},
        {"tma.wait_read", "tma_store_wait"},
        {"wgmma.commit", "warpgroup_commit_batch"},
        {"wgmma.fence", "warpgroup_arrive"},
        {"wgmma.wait", "wait_wgmma"}};
    const Instruction& entry = *s.instruction;
    if (entry.meaning == Meaning::AsyncCopy) return async_copy(s);
    if (entry.meaning == Meaning::MultiplyAccumulate) return matrix_product(s);
    if (entry.meaning == Meaning::LoadMatrix) {
      return call("T.ptx_ldmatrix",
                  {entry.transposed ? "True" : "False", fmt::to_string(entry.operands[0].count),
                   print_.element(s.operands[1]), print_.element(s.operands[0])});
    }
    if (entry.meaning == Meaning::TensorWait)
      return call("T.tma_store_wait", {print_.converted(s.operands[0]), "read=False"});
    if (const std::string start = "prefetch.L2::"; entry.name.starts_with(start)) {
      return call("T.prefetch_l2",
                  {print_.element(s.operands[0]), string_literal(entry.name.substr(start.size()))});
    }
    const auto found = kFunctions.find(entry.name);
    if (found == kFunctions.end()) refuse(entry.name, location);
    std::vector<std::string> operands;
    for (const Expr& operand : s.operands) {
      operands.push_back(operand.op() == Op::Address ? print_.element(operand)
                                                     : print_.converted(operand));
    }
    return call("T." + found->second, operands);
  }

  std::string of(const Copy& s) const {
    if (s.combine) {
      return call(atomic_function(*s.combine),
                  {print_.region(s.destination), print_.region(s.source)});
    }
    return call(pick(s.path, {"T.copy", "T.copy", "T.async_copy", "T.tma_copy"}),
                {print_.region_beside(s.source, s.destination),
                 print_.region_beside(s.destination, s.source),
                 when(s.path == CopyPath::NoTensorMap, "disable_tma=True"),
                 when(s.eviction == Eviction::First, "eviction_policy=\"evict_first\""),
                 when(s.eviction == Eviction::Last, "eviction_policy=\"evict_last\""),
                 s.barrier.defined() ? "barrier=" + print_.element(s.barrier) : ""});
  }

  std::string of(const Fill& s) const {
    const std::string region = print_.region(s.destination);
    return same(s.value, cast(s.value.type(), 0))
               ? call("T.clear", {region})
               : call("T.fill", {region, print_.converted(s.value)});
  }

  std::string of(const Gemm& s) const {
    const std::string policy = pick(s.policy, {"Square", "FullRow", "FullCol"});
    return call(
        s.is_sparse()  ? "T.gemm_sp"
        : s.self_timed ? "T.wgmma_gemm"
                       : "T.gemm",
        {print_.region(s.a), s.is_sparse() ? print_.region(s.metadata) : "", print_.region(s.b),
         print_.region(s.c), when(s.transpose_a, "transpose_A=True"),
         when(s.transpose_metadata, "transpose_E=True"), when(s.transpose_b, "transpose_B=True"),
         when(s.policy != WarpPolicy::Square, "policy=T.GemmWarpPolicy." + policy),
         when(!s.clear.is_int(0), "clear_accum=" + print_.converted(s.clear))});
  }

  std::string of(const Reduce& s) const {
    const Op op = s.combiner.op;
    const std::string kind = when(s.absolute, "abs") + combiner_name(op);
    const bool is_extreme = op == Op::Min || op == Op::Max;
    const bool has_function =
        op != Op::Mul && (is_extreme || !s.combiner.propagate_nan) && (kind != "abssum" || s.clear);
    return call(
        has_function ? "T.reduce_" + kind : "T.reduce",
        {print_.region(s.source), print_.region(s.destination),
         when(!has_function, string_literal(kind)), axis(s.source, s.axis),
         when(!s.clear, "clear=False"), when(s.combiner.propagate_nan, "nan_propagate=True")});
  }

  std::string of(const Scan& s) const {
    const std::string kind = combiner_name(s.combiner.op);
    const bool has_function = kind == "sum" || kind == "max";
    return call(has_function ? "T.cum" + kind : "T.scan",
                {print_.region(s.source), print_.region(s.destination),
                 when(!has_function, string_literal(kind)), axis(s.source, s.axis),
                 when(s.reverse, "reverse=True")});
  }

 private:
  std::string axis(const Region& source, int axis) const {
    return fmt::format("dim={}", axis - print_.addressed.count(source.buffer()));
  }

  /// The bytes that count are `(n if predicate and is_inside else 0) * element_bytes`.
  std::string async_copy(const Issue& s) const {
    const Expr& source = s.operands[1];
    Expr bytes = s.operands[2];
    while (bytes.op() == Op::Cast || bytes.op() == Op::Mul) bytes = bytes.arg(0);
    Expr predicate = bytes.op() == Op::Select ? bytes.arg(0) : bool_constant(!bytes.is_int(0));
    for (size_t axis = source->args.size(); axis-- > 0;) {
      const Expr is_inside =
          source.arg(axis) >= 0 && source.arg(axis) < source->buffer->shape[axis];
      if (same(predicate, is_inside)) predicate = bool_constant(true);
      if (predicate.op() == Op::And && same(predicate.arg(1), is_inside))
        predicate = predicate.arg(0);
    }
    return call("T.ptx_cp_async",
                {print_.element(s.operands[0]), print_.element(source),
                 fmt::to_string(s.instruction->bytes / source->buffer->type.bytes()),
                 when(!predicate.is_int(1), print_.converted(predicate))});
  }

  std::string matrix_product(const Issue& s) const {
    const Instruction& entry = *s.instruction;
    const Shape& space = entry.space;
    std::vector<std::string> arguments{
        type_source(entry.operands[0].type),
        string_literal(fmt::format("m{}n{}k{}", space[0], space[1], space[2])),
        string_literal("row"), string_literal("col")};
    for (const int operand : {1, 2, 0})
      arguments.push_back(type_source(entry.operands[operand].type));
    for (const int operand : {1, 2, 0})
      arguments.insert(arguments.end(), {print_.element(s.operands[operand]), "0"});
    return call("T.ptx_mma", arguments);
  }

  const Expressions& print_;
};

}  // namespace

std::string statement_source(const Stmt& stmt, const Expressions& print) {
  const Calls calls(print);
  if (const auto* s = stmt.as<Let>()) return print.value(s->value);
  if (const auto* s = stmt.as<Store>()) return print.assignment(s->target, s->value);
  if (const auto* s = stmt.as<Barrier>())
    return s->warp_only ? "T.sync_warp()" : "T.sync_threads()";
  if (const auto* s = stmt.as<Assert>())
    return call("T.device_assert", {print.converted(s->condition), string_literal(s->message)});
  if (const auto* s = stmt.as<Atomic>()) return calls.of(*s);
  if (const auto* s = stmt.as<WarpExchange>()) return calls.of(*s);
  if (const auto* s = stmt.as<Print>()) return calls.of(*s);
  if (const auto* s = stmt.as<Extern>()) return calls.of(*s);
  if (const auto* s = stmt.as<Issue>()) return calls.of(*s, stmt.location());
  if (const auto* s = stmt.as<Copy>()) return calls.of(*s);
  if (const auto* s = stmt.as<Fill>()) return calls.of(*s);
  if (const auto* s = stmt.as<Gemm>()) return calls.of(*s);
  if (const auto* s = stmt.as<Reduce>()) return calls.of(*s);
  if (const auto* s = stmt.as<Scan>()) return calls.of(*s);
  return stmt.kind() == StmtKind::Break ? "break" : "continue";
}

}  // namespace smalti::python_source
