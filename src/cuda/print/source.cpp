#include "cuda/print/source.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <utility>

#include "cuda/print/expr_source.h"
#include "cuda/print/instruction_source.h"
#include "cuda/print/parked_sums.h"
#include "cuda/print/prelude.h"
#include "cuda/print/unset_registers.h"
#include "ir/line_map.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/promote_narrow_types.h"

namespace smalti::cuda {
namespace {

/// The type by which CUDA's headers know a value.
std::string header_type(DataType type) {
  if (type == kFloat16) return "half";
  if (type == kBFloat16) return "__nv_bfloat16";
  if (type == kFloat8E4M3) return "__nv_fp8_e4m3";
  return type == kFloat8E5M2 ? "__nv_fp8_e5m2" : c_type(type);
}

/// Of a 16-bit float, in the names of CUDA's functions.
const char* header_name(DataType type) { return type == kFloat16 ? "half" : "bfloat16"; }

Expr merged(AtomicOp op, const Expr& before, const Expr& value) {
  constexpr std::array kOps{Op::Add, Op::Min, Op::Max, Op::BitAnd, Op::BitOr, Op::BitXor};
  if (op == AtomicOp::Exchange) return value;
  return promote_narrow_types(
      cast(value.type(), apply(kOps[static_cast<size_t>(op)], {before, value})));
}

/// A file's name in PTX cannot hold a quote, even escaped. It becomes the four letters `\042`.
SourceLocation as_ptx_takes_it(const SourceLocation& location) {
  if (!location || location->file.find('"') == std::string::npos) return location;
  SourceLine line{.line = location->line};
  for (const char letter : location->file)
    line.file += letter == '"' ? "\\042" : std::string(1, letter);
  return std::make_shared<const SourceLine>(std::move(line));
}

BufferSet unwritten_tensors(const Function& function, const Kernel& kernel) {
  const BufferSet written = written_tensors(function, kernel);
  BufferSet constants;
  for (const Buffer& tensor : kernel.launch.tensors) {
    if (!written.contains(tensor)) constants.insert(tensor);
  }
  return constants;
}

class KernelPrinter {
 public:
  KernelPrinter(const Function& function, const Kernel& kernel, const Machine& machine,
                const CompileOptions& options, std::set<std::string>& called)
      : kernel_(kernel),
        machine_(machine),
        location_(options.line_info ? kernel.location : nullptr),
        constants_(unwritten_tensors(function, kernel)),
        source_(kernel, constants_, options.approximate_functions || options.fast_math, called) {}

  std::string print() {
    const Launch& launch = kernel_.launch;
    const std::string resident =
        launch.resident_blocks > 0 ? fmt::format(", {}", launch.resident_blocks) : "";
    line(fmt::format("extern \"C\" __global__ void __launch_bounds__({}{}) {}(\n    {}) {{",
                     kernel_.threads, resident, kernel_.name, fmt::join(parameters(), ",\n    ")));
    ++depth_;
    declarations();
    const std::string head = std::exchange(text_, "");
    block(kernel_.body);
    const std::string body = std::exchange(text_, head);
    for (const Buffer& sums : ever_parked_) line(declare_parking(sums, source_));
    text_ += body;
    --depth_;
    line("}");
    return text_;
  }

 private:
  void line(const std::string& content) {
    text_ += map_lines(std::string(2 * depth_, ' ') + content + '\n', as_ptx_takes_it(location_));
  }

  const std::string& name(const Expr& variable) { return source_.names().of(variable); }
  const std::string& name(const Buffer& buffer) { return source_.names().of(buffer); }
  std::string declare(const Expr& variable) {
    return fmt::format("const {} {}", c_type(variable.type()), name(variable));
  }

  std::vector<std::string> parameters() {
    std::vector<std::string> list;
    for (const Buffer& tensor : kernel_.launch.tensors) {
      // With __restrict__ on what is written, the compiler could move accesses across barriers; and
      // on anything, across the wait for the previous kernel (programmatic dependent launch).
      const bool may_change = !constants_.contains(tensor) || kernel_.launch.starts_early;
      list.push_back(fmt::format(fmt::runtime(may_change ? "{}* {}" : "const {}* __restrict__ {}"),
                                 c_type(tensor->type), name(tensor)));
    }
    for (const TensorMap& map : kernel_.launch.tensor_maps) {
      list.push_back("const __grid_constant__ TensorMap " + name(map.handle));
    }
    for (const Expr& scalar : kernel_.launch.scalars) list.push_back(declare(scalar));
    return list;
  }

  void declarations() {
    ExprSet used;
    visit_exprs(kernel_.body, [&](const Expr& node) {
      if (node.op() == Op::Variable) used.insert(node);
    });
    line(declare(kernel_.thread) + " = threadIdx.x;");
    line(fmt::format("__builtin_assume(threadIdx.x < {});", kernel_.threads));
    for (int axis = 0; axis < 3; ++axis) {
      if (used.contains(kernel_.block[axis]))
        line(fmt::format("{} = blockIdx.{};", declare(kernel_.block[axis]), "xyz"[axis]));
    }
    if (kernel_.launch.shared_bytes > 0) {
      line("extern __shared__ __align__(1024) unsigned char shared[];");
      line("const unsigned shared_base = (unsigned)__cvta_generic_to_shared(shared);");
    }
    const BufferSet unset = unset_registers(kernel_.body);
    for (const Buffer& buffer : kernel_.buffers) {
      const std::string type = source_.element_type(buffer);
      if (buffer->scope == Scope::Shared) {
        line(fmt::format("{0}* const {1} = ({0}*)(shared + {2});", type, name(buffer),
                         kernel_.launch.shared_offsets.at(buffer)));
      } else {
        const int64_t size = static_shape(buffer)[0];
        line(fmt::format("{}{} {}[{}]{};", size > 1 ? "alignas(16) " : "", type, name(buffer), size,
                         unset.contains(buffer) ? " = {}" : ""));
      }
    }
  }

  void nest(const std::string& header, const Block& body, const char* close = "}") {
    line(header + " {");
    ++depth_;
    block(body);
    --depth_;
    if (close != nullptr) line(close);
  }

  void block(const Block& body) {
    const SourceLocation outer = location_;
    std::map<size_t, Buffer> ends;
    for (size_t i = 0; i < body.size(); ++i) {
      const Stmt& stmt = body[i];
      if (outer) location_ = stmt.location() ? stmt.location() : outer;
      for (const auto& [sums, until] : parked_sums(body, i)) {
        if (parked_.contains(sums)) continue;
        park(sums, false);
        ends[until] = sums;
      }
      const Buffer pinned = pinned_array(stmt);
      if (ends.contains(i)) {
        park(pinned, true);
      } else if (!pinned || !parked_.contains(pinned)) {
        statement(stmt);
      }
    }
    location_ = outer;
  }

  void park(const Buffer& sums, bool back) {
    for (const std::string& moves : parking_moves(sums, back, source_)) line(moves);
    ever_parked_.insert(sums);
    if (back) {
      parked_.erase(sums);
    } else {
      parked_.insert(sums);
    }
  }

  /// Parked registers have no index but in their names.
  bool indexes_parked_sums(const For& loop) const {
    return contains(loop.body, [&](const Stmt& stmt) {
      const Expr first = accumulator_of(stmt);
      return first.defined() && parked_.contains(first->buffer) && uses(first, loop.variable);
    });
  }

  void statement(const Stmt& stmt) {
    if (const auto* let = stmt.as<Let>()) {
      line(fmt::format("{} = {};", declare(let->variable), source_.whole_value(let->value)));
    } else if (const auto* store = stmt.as<Store>()) {
      const std::string target = source_.element(store->target);
      line(fmt::format("{} = {};", target, source_.whole_value(store->value)));
    } else if (const auto* op = stmt.as<Issue>()) {
      line(instruction_source(*op, source_, parked_));
    } else if (const auto* branch = stmt.as<If>()) {
      const bool has_else = !branch->else_body.empty();
      nest("if (" + source_.text(branch->condition) + ")", branch->then_body,
           has_else ? nullptr : "}");
      if (has_else) nest("} else", branch->else_body);
    } else if (const auto* loop = stmt.as<For>()) {
      counted_loop(*loop);
    } else if (const auto* repeat = stmt.as<While>()) {
      nest("while (" + source_.text(repeat->condition) + ")", repeat->body);
    } else if (stmt.kind() == StmtKind::Break || stmt.kind() == StmtKind::Continue) {
      line(stmt.kind() == StmtKind::Break ? "break;" : "continue;");
    } else if (const auto* atomic = stmt.as<Atomic>()) {
      atomic_access(*atomic);
    } else if (const auto* exchange = stmt.as<WarpExchange>()) {
      warp_exchange(*exchange);
    } else if (const auto* print = stmt.as<Print>()) {
      print_line(print->text, print->values);
    } else if (const auto* check = stmt.as<Assert>()) {
      assertion(*check);
    } else if (const auto* call = stmt.as<Extern>()) {
      external_call(*call);
    } else {
      internal_error("a statement was not lowered", stmt.location());
    }
  }

  void counted_loop(const For& loop) {
    if (indexes_parked_sums(loop)) {
      for (int64_t turn = 0; turn < loop.extent.as_int().value(); ++turn)
        block(duplicate(substitute(loop.body, {{loop.variable, turn}})));
      return;
    }
    if (loop.kind == LoopKind::Rolled) line("#pragma unroll 1");
    if (loop.kind != LoopKind::Rolled && loop.kind != LoopKind::Serial && loop.extent.as_int())
      line("#pragma unroll");
    const std::string counter = name(loop.variable);
    std::string end = source_.text(loop.extent);
    std::string start = counter + " = 0";
    if (loop.extent.op() > Op::Variable) {
      const std::string bound = source_.names().fresh("end");
      start += fmt::format(", {} = {}", bound, std::exchange(end, bound));
    }
    nest(fmt::format("for ({} {}; {} < {}; ++{})", c_type(loop.variable.type()), start, counter,
                     end, counter),
         loop.body);
  }

  /// CUDA's own function for the operation, applied; empty if it has none for the type.
  std::string native_atomic(AtomicOp op, DataType type, const std::string& cell,
                            const std::string& value) {
    constexpr std::array kNames{"Add", "Min", "Max", "And", "Or", "Xor", "Exch"};
    if (op == AtomicOp::Add && type.is_float() && type.bits == 16 &&
        machine_.offers("vector_add." + type.name() + "x2")) {
      return source_.call("atomic_add_" + type.name(), cell + ", " + value);
    }
    if (type.bits < 32 || (type.is_float() && op != AtomicOp::Add)) return "";
    const bool is_ordered = op == AtomicOp::Min || op == AtomicOp::Max;
    return fmt::format("atomic{0}(({1}*){2}, ({1})({3}))", kNames[static_cast<size_t>(op)],
                       c_type(type == kInt64 && !is_ordered ? kUInt64 : type), cell, value);
  }

  void atomic_access(const Atomic& atomic) {
    const DataType type = atomic.target->buffer->type;
    const std::string cell = "&" + source_.element(atomic.target);
    std::string access;
    if (atomic.op == AtomicOp::Load) {
      access = fmt::format("*(volatile {}*){}", c_type(type), cell);
    } else {
      access = native_atomic(atomic.op, type, cell, source_.text(atomic.value));
    }
    if (access.empty()) {
      const Expr before = variable("before", type);
      const Expr value = variable("value", type);
      line(fmt::format("{} = {};", declare(value), source_.text(atomic.value)));
      source_.call("atomic_update", "");
      access = fmt::format("atomic_update<{}>({}, [=]({}) -> {} {{ return {}; }})",
                           c_type(type.bits == 64 ? kUInt64 : kUInt32), cell, declare(before),
                           c_type(type), source_.text(merged(atomic.op, before, value)));
    }
    const MemoryOrder order = atomic.order;
    if (order != MemoryOrder::Relaxed && order != MemoryOrder::Acquire) line("__threadfence();");
    line((atomic.variable.defined() ? declare(atomic.variable) + " = " : "") + access + ";");
    if (order != MemoryOrder::Relaxed && order != MemoryOrder::Release) line("__threadfence();");
  }

  void warp_exchange(const WarpExchange& exchange) {
    constexpr std::array kNames{"__shfl_sync", "__shfl_xor_sync", "__shfl_up_sync",
                                "__shfl_down_sync", "__ballot_sync"};
    const std::string members =
        exchange.members.defined() ? source_.text(exchange.members) : "0xffffffff";
    std::string arguments = members + ", " + source_.text(exchange.value);
    if (exchange.mode != Exchange::Ballot)
      arguments += fmt::format(", {}, {}", source_.text(exchange.lane), exchange.width);
    line(fmt::format("{} = {}({});", declare(exchange.variable),
                     kNames[static_cast<size_t>(exchange.mode)], arguments));
  }

  /// A call anywhere in a kernel makes the assembler wait after each wgmma, so those say nothing.
  void assertion(const Assert& check) {
    const bool is_silent = contains(kernel_.body, [](const Stmt& stmt) {
      const auto* op = stmt.as<Issue>();
      return op != nullptr && op->instruction->meaning == Meaning::AsyncMultiplyAccumulate;
    });
    const std::string failure = format_diagnostic({}, "assertion failed: " + check.message);
    line(fmt::format(
        "if (!({})) {{ {}__trap(); }}", source_.text(check.condition),
        is_silent ? "" : fmt::format("printf(\"%s\\n\", {}); ", to_string_literal(failure))));
  }

  void print_line(const std::string& text, const std::vector<Expr>& values) {
    std::string format = "%s";
    std::string arguments = to_string_literal(text);
    for (const Expr& value : values) {
      const DataType type = value.type();
      if (type.is_bool()) {
        format += " %s";
        arguments += fmt::format(", ({}) ? \"true\" : \"false\"", source_.text(value));
        continue;
      }
      format += type.is_float() ? " %g" : (type.is_signed() ? " %lld" : " %llu");
      const DataType widest = type.is_float() ? kFloat64 : (type.is_signed() ? kInt64 : kUInt64);
      arguments += ", " + source_.text(promote_narrow_types(cast(widest, value)));
    }
    line(fmt::format("printf(\"{}\\n\", {});", format, arguments));
  }

  void external_call(const Extern& call) {
    std::vector<std::string> arguments;
    for (const Expr& argument : call.arguments) {
      if (argument.op() == Op::Address && argument->buffer->scope == Scope::Parameter) {
        arguments.push_back("(const CUtensorMap&)" + name(argument->buffer));
      } else if (argument.op() == Op::Address) {
        arguments.push_back(fmt::format("({}*)&{}", header_type(argument->buffer->type),
                                        source_.element(argument)));
      } else if (argument.type() == kFloat16 || argument.type() == kBFloat16) {
        arguments.push_back(fmt::format("__ushort_as_{}({})", header_name(argument.type()),
                                        source_.text(argument)));
      } else if (argument.type().is_narrow_float()) {
        arguments.push_back(fmt::format("({})({})", header_type(argument.type()),
                                        source_.text(cast(kFloat32, argument))));
      } else {
        arguments.push_back(source_.text(argument));
      }
    }
    std::string text = fmt::format("{}({})", call.function, fmt::join(arguments, ", "));
    if (call.variable.defined()) {
      const DataType type = call.variable.type();
      if (type == kFloat16 || type == kBFloat16)
        text = fmt::format("__{}_as_ushort(({}){})", header_name(type), header_type(type), text);
      else if (type.is_narrow_float())
        text = source_.call("to_" + type.name(), "(float)" + text);
      text = declare(call.variable) + " = " + text;
    }
    line(text + ";");
  }

  const Kernel& kernel_;
  const Machine& machine_;
  SourceLocation location_;  ///< Of what is being printed; null unless lines are mapped.
  BufferSet constants_;
  ExprSource source_;
  BufferSet parked_;
  BufferSet ever_parked_;
  std::string text_;
  int depth_ = 0;
};

}  // namespace

std::string print_source(const Function& lowered, const Machine& machine,
                         const CompileOptions& options) {
  std::set<std::string> called;
  std::string imports;
  std::string kernels;
  bool has_maps = false;
  bool calls_out = false;
  for (const Kernel& kernel : lowered.kernels) {
    if (imports.find(kernel.imported_source) == std::string::npos)
      imports += kernel.imported_source + "\n";
    calls_out = calls_out || contains(kernel.body, [](const Stmt& stmt) {
                  return stmt.kind() == StmtKind::Extern;
                });
    has_maps = has_maps || !kernel.launch.tensor_maps.empty();
    kernels += (kernels.empty() ? "" : "\n") +
               KernelPrinter(lowered, kernel, machine, options, called).print();
  }
  std::string source = fmt::format("// Generated by Smalti for {}.\n\n", machine.architecture);
  if (calls_out || !imports.empty()) source += std::string(external_prelude()) + imports + "\n";
  if (has_maps) source += "struct alignas(64) TensorMap { unsigned char bytes[128]; };\n\n";
  return source + prelude_for(called, machine) + kernels;
}

}  // namespace smalti::cuda
