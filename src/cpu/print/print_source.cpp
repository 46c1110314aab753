#include "cpu/print/print_source.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "cpu/loops/long_loops.h"
#include "cpu/print/print_expression.h"
#include "ir/line_map.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/promote_narrow_types.h"

namespace smalti::cpu {
namespace {

constexpr int64_t kStackBytes = 32 << 10;
constexpr int64_t kMostScratchBytes = int64_t{1} << 30;
constexpr int64_t kMostUnrolled = 16;

std::vector<std::string> compiler_flags(const Target& target) {
  const Machine& machine = target.machine;
  std::vector<std::string> flags{
      "-std=c++17",
      "-O2",
      "-w",
      "-fwrapv",
      "-fno-strict-aliasing",
      "-fno-math-errno",
      "-fno-trapping-math",
      "-fno-exceptions",
      target.options.fast_math ? "-ffp-contract=fast" : "-ffp-contract=off"};
  if (machine.has("avx2") || machine.has("avx512"))
    flags.insert(flags.end(), {"-mavx2", "-mfma", "-mf16c", "-mtune=skylake"});
  if (machine.has("avx512"))
    flags.insert(flags.end(), {"-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"});
  if (machine.has("neon_dot")) flags.emplace_back("-march=armv8.2-a+dotprod");
  if (target.options.line_info) flags.insert(flags.end(), {"-g", "-gdwarf-4"});
  return flags;
}

std::string prelude(const Target& target) {
  const std::vector<std::pair<std::string_view, std::string_view>> files{
#include "embedded/cpu_prelude.inc"
  };
  std::string text = fmt::format(
      "#define SM_VECTOR_BYTES {}\n#define SM_APPROXIMATE {:d}\n#define SM_ROUNDS_TO_BF16 {:d}\n"
      "#define SM_AVX512_VNNI {:d}\n#define SM_AVX_VNNI {:d}\n\n",
      target.vector_bytes(), target.options.approximate_functions,
      target.machine.has("avx512_bf16"), target.machine.has("avx512_vnni"),
      target.machine.has("avx_vnni"));
  for (const auto& [name, contents] : files) text += fmt::format("{}\n", contents);
  if (target.options.line_info) {
    // So that what is inlined counts at the line that calls it: gcc skips line 0.
    text = "#ifdef __clang__\n#define always_inline always_inline, nodebug\n#endif\n" +
           map_lines(text, std::make_shared<SourceLine>(SourceLine{"prelude"}));
  }
  return text +
         "extern \"C\" int fflush(void*);\n"
         "extern \"C\" { __attribute__((weak)) bool (*smalti_stops)(); }\n\n";
}

/// The tiles that no register could hold: those whose address is passed on, or that have an index
/// which is known only at run time.
BufferSet addressed_tiles(const Block& body) {
  ExprSet unrolled;
  BufferSet addressed;
  visit(body, [&](const Stmt& stmt) {
    const auto* loop = stmt.as<For>();
    if (loop != nullptr && (loop->kind == LoopKind::Vectorized || loop->kind == LoopKind::Unrolled))
      unrolled.insert(loop->variable);
    for_each_expr(stmt, [&](const Expr& expr) {
      visit(expr, [&](const Expr& node) {
        if (!node->buffer) return;
        const bool is_unknown = contains(node.arg(0), [&](const Expr& part) {
          return part->buffer || (part.op() == Op::Variable && !unrolled.contains(part));
        });
        if (is_unknown || stmt.kind() == StmtKind::Extern)
          addressed.insert(storage_of(node->buffer));
      });
    });
  });
  return addressed;
}

class KernelPrinter {
 public:
  KernelPrinter(const Function& function, const Kernel& kernel, const Target& target,
                Source& source)
      : function_(function),
        kernel_(kernel),
        source_(source),
        long_loops_(find_long_loops(function, kernel)) {
    text_.has_dots = has_byte_dots(target.machine);
    if (target.options.line_info) location_ = kernel.location;
  }

  /// The blocks run in a function called `symbol`, which is what a profiler shows.
  void print(size_t number, const std::string& symbol) {
    Block callers;
    for (const Kernel& kernel : function_.kernels) append(callers, kernel.body);
    source_.text += map_callees(kernel_.imported_source, location_ ? callers : Block{});
    open(fmt::format("extern \"C\" void smalti_grid_{}(const u64* scalars, i64* grid)", number));
    declare_scalars();
    for (size_t axis = 0; axis < kernel_.grid.size(); ++axis) {
      const Expr extent = select(kernel_.condition, maximum(kernel_.grid[axis], 0), 0);
      line(fmt::format("grid[{}] = {};", axis, text_.value(promote_narrow_types(extent))));
    }
    const Expr& continues = kernel_.launch.continues;
    line(fmt::format("grid[3] = {};", continues.defined() ? "grid[0]" : "0"));
    close();
    line("");
    constexpr const char* kParameters =
        "void* const* tensors, const u64* scalars, char* scratch, i64* block, i64 end, bool "
        "resumes";
    open(fmt::format("extern \"C\" __attribute__((noinline, visibility(\"hidden\"))) int {}({})",
                     symbol, kParameters));
    declare_scalars();
    declare_buffers();
    line(fmt::format("i64 grid[4];\n  smalti_grid_{}(scalars, grid);", number));
    if (!long_loops_.loops.empty()) line(fmt::format("i64 fuel = {};", kWorkBetweenPolls));
    source_.has_long_loops = source_.has_long_loops || !long_loops_.loops.empty();
    source_.blocks_between_polls.push_back(
        std::max<int64_t>(kWorkBetweenPolls / long_loops_.block, 1));
    open("for (i64 flat = *block; flat < end; ++flat)");
    constexpr std::array kPlaces{"flat % grid[0]", "flat / grid[0] % grid[1]",
                                 "flat / grid[0] / grid[1]"};
    for (size_t axis = 0; axis < kPlaces.size(); ++axis) {
      text_.counters.insert(kernel_.block[axis]);
      line(fmt::format("const i64 {} = {};", text_.names.of(kernel_.block[axis]), kPlaces[axis]));
    }
    if (continues.defined()) {
      line(fmt::format("const bool {} = flat == *block ? resumes : flat % grid[0] != 0;",
                       text_.names.of(continues)));
    }
    print(kernel_.body);
    close();
    line("return 0;");
    close();
    line("");
    open(fmt::format("extern \"C\" int smalti_run_{}({})", number, kParameters));
    line(fmt::format("return {}(tensors, scalars, scratch, block, end, resumes);", symbol));
    close();
    line("");
  }

 private:
  void line(const std::string& text) {
    source_.text +=
        map_lines(fmt::format("{:{}}{}\n", "", text.empty() ? 0 : 2 * depth_, text), location_);
  }
  void open(const std::string& head) {
    line(head + " {");
    ++depth_;
  }
  void close() {
    --depth_;
    line("}");
  }
  void nest(const std::string& head, const Block& body) {
    open(head);
    print(body);
    close();
  }

  void spend_fuel(const std::string& work) {
    open(fmt::format("if (__builtin_expect((fuel -= {}) < 0, 0))", work));
    line("if (smalti_stops && smalti_stops()) return -1;");
    line(fmt::format("fuel = {};", kWorkBetweenPolls));
    close();
  }

  /// All zeros if the loop is sure to be short.
  LongLoop as_long(const Stmt& loop) const {
    const auto found = long_loops_.loops.find(loop.identity());
    return found == long_loops_.loops.end() ? LongLoop{} : found->second;
  }

  void nest_loop(const std::string& head, const Block& body, int64_t trip) {
    open(head);
    if (trip > 0) spend_fuel(std::to_string(trip));
    print(body);
    close();
  }

  void declare_scalars() {
    const std::vector<Expr> scalars = function_.scalars();
    for (size_t i = 0; i < scalars.size(); ++i) {
      const DataType type = scalars[i].type();
      const std::string bits = type.is_bool() ? fmt::format("scalars[{}] != 0", i)
                                              : fmt::format("sm::as<{}>(u{}(scalars[{}]))",
                                                            type_name(type), type.bits, i);
      line(fmt::format("const auto {} = {};", text_.names.of(scalars[i]), bits));
    }
  }

  void declare_buffers() {
    const Effects effects = effects_of(kernel_.body);
    const auto declare = [&](const Buffer& buffer, const std::string& place) {
      line(fmt::format("{0}* const {1} = ({0}*)({2});", type_name(buffer->type),
                       text_.names.of(buffer), place));
    };
    const std::vector<Buffer> tensors = function_.tensors();
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (effects.touches(tensors[i])) declare(tensors[i], fmt::format("tensors[{}]", i));
    }
    const BufferSet addressed = addressed_tiles(kernel_.body);
    int64_t stack = 0;
    int64_t scratch = Target::kLineBytes;
    for (const Buffer& tile : kernel_.buffers) {
      if (!effects.touches(tile)) continue;
      const int64_t size = product(static_shape(tile));
      const int64_t bytes = round_up(size * tile->type.bytes(), Target::kLineBytes);
      if ((tile->scope != Scope::Shared || !addressed.contains(tile)) &&
          bytes <= Target::kLargestArrayBytes && stack + bytes <= kStackBytes) {
        line(fmt::format("alignas(64) {} {}[{}];", type_name(tile->type), text_.names.of(tile),
                         size));
        stack += bytes;
        continue;
      }
      declare(tile, fmt::format("scratch + {}", scratch));
      text_.padded.insert(tile);
      scratch += bytes + Target::kLineBytes;
      if (scratch <= kMostScratchBytes) continue;
      throw CompileError(tile->location ? tile->location : kernel_.location,
                         "the kernel's tiles take more than 1 GiB on each core",
                         "Use smaller tiles.");
    }
    source_.scratch_bytes = std::max(source_.scratch_bytes, scratch);
  }

  void print(const Block& block) {
    const SourceLocation outer = location_;
    for (const Stmt& stmt : block) {
      if (outer) location_ = stmt.location() ? stmt.location() : outer;
      try {
        print(stmt);
      } catch (const CompileError& error) {
        if (error.location()) throw;
        throw CompileError(stmt.location(), error.cause(), error.way_out());
      }
    }
    location_ = outer;
  }

  void print(const Stmt& stmt) {
    if (const auto* let = stmt.as<Let>()) {
      line(fmt::format("const auto {} = {};", text_.names.of(let->variable),
                       text_.value(let->value)));
    } else if (const auto* store = stmt.as<Store>()) {
      line(text_.store(*store));
    } else if (const auto* branch = stmt.as<If>()) {
      print(*branch);
    } else if (const auto* loop = stmt.as<For>()) {
      print(*loop, as_long(stmt));
    } else if (const auto* repeat = stmt.as<While>()) {
      nest_loop(fmt::format("while ({})", text_.value(repeat->condition)), repeat->body,
                as_long(stmt).trip);
    } else if (const auto* atomic = stmt.as<Atomic>()) {
      print(*atomic);
    } else if (const auto* message = stmt.as<Print>()) {
      print(*message);
    } else if (const auto* call = stmt.as<Extern>()) {
      std::vector<std::string> arguments;
      for (const Expr& argument : call->arguments) arguments.push_back(text_.value(argument));
      line(fmt::format("{}({});", call->function, fmt::join(arguments, ", ")));
    } else if (const auto* check = stmt.as<Assert>()) {
      source_.assertions.push_back(stmt);
      std::string fails = text_.value(!check->condition);
      if (text_.varies(check->condition)) {
        fails =
            fmt::format("sm::any({}{})", text_.active.empty() ? "" : text_.active + " & ", fails);
      }
      line(fmt::format("if ({}) return *block = flat, {};", fails, source_.assertions.size()));
    } else if (leaves_early({stmt})) {
      line(stmt.kind() == StmtKind::Break ? "break;" : "continue;");
    } else {
      internal_error("a statement was not lowered for the CPU");
    }
  }

  void print(const If& branch) {
    const std::string condition = text_.value(branch.condition);
    if (!text_.varies(branch.condition)) {
      if (branch.then_body.empty())
        return nest(fmt::format("if (!{})", condition), branch.else_body);
      nest(fmt::format("if ({})", condition), branch.then_body);
      if (!branch.else_body.empty()) nest("else", branch.else_body);
      return;
    }
    const std::string outer = text_.active;
    const std::string taken = text_.names.fresh("taken");
    line(fmt::format("const auto {} = {};", taken, condition));
    for (const auto& [lanes, body] :
         {std::pair(taken, &branch.then_body), std::pair("~" + taken, &branch.else_body)}) {
      if (body->empty()) continue;
      text_.active = outer.empty() ? lanes : fmt::format("({} & {})", outer, lanes);
      nest(fmt::format("if (sm::any({}))", text_.active), *body);
    }
    text_.active = outer;
  }

  void print(const For& loop, const LongLoop& work) {
    if (loop.kind == LoopKind::Vectorized) {
      text_.begin_vector(loop);
      print(loop.body);
      text_.end_vector();
      return;
    }
    const std::string& name = text_.names.of(loop.variable);
    const std::string extent = text_.value(loop.extent);
    const std::optional<int64_t> size = loop.extent.as_int();
    text_.counters.insert(loop.variable);
    if (work.is_one_pass) {
      line(fmt::format("fuel -= sm::max(i64({}), i64(0)) * {};", extent, work.trip));
    } else if (work.trip > 0 && !leaves_early(loop.body)) {
      return print_in_strips(loop, name, extent, work);
    }
    if (loop.kind == LoopKind::Rolled) line("#pragma GCC unroll 1");
    if (loop.kind == LoopKind::Unrolled && size && *size <= kMostUnrolled) line("SM_UNROLL");
    const std::string end = size ? extent : text_.names.fresh("end");
    nest_loop(fmt::format("for (i64 {0} = 0{1}; {0} < {2}; ++{0})", name,
                          size ? "" : fmt::format(", {} = {}", end, extent), end),
              loop.body, work.is_one_pass ? 0 : work.trip);
  }

  /// Keeps the asking out of a hot loop, where a call would cost it its registers, and out of a
  /// light one the counting too.
  void print_in_strips(const For& loop, const std::string& name, const std::string& extent,
                       const LongLoop& work) {
    const std::string end = text_.names.fresh("end");
    line(fmt::format("const i64 {} = {};", end, extent));
    open(fmt::format("for (i64 {0} = 0; {0} < {1};)", name, end));
    std::string head;
    if (work.is_light) {
      const std::string stop = text_.names.fresh("stop");
      line(fmt::format("const i64 {0} = {1} - {2} > {3} ? {2} + {3} : {1};", stop, end, name,
                       kWorkBetweenPolls / work.trip));
      spend_fuel(fmt::format("({} - {}) * {}", stop, name, work.trip));
      head = fmt::format("for (; {0} < {1}; ++{0})", name, stop);
    } else {
      spend_fuel("1");
      head =
          fmt::format("for (; {0} < {1} && fuel >= 0; ++{0}, fuel -= {2})", name, end, work.trip);
    }
    if (loop.kind == LoopKind::Rolled) line("#pragma GCC unroll 1");
    nest(head, loop.body);
    close();
  }

  void print(const Atomic& atomic) {
    constexpr std::array kOperators{Op::Add, Op::Min, Op::Max, Op::BitAnd, Op::BitOr, Op::BitXor};
    constexpr std::array kOrders{"RELAXED", "ACQUIRE", "RELEASE", "ACQ_REL", "SEQ_CST"};
    const DataType type = atomic.target->buffer->type;
    const std::string place = text_.pointer(atomic.target);
    const Expr old = variable("old", type);
    std::string call;
    if (atomic.op == AtomicOp::Load) {
      call = fmt::format("sm::load_atomically({})", place);
    } else {
      const Expr operand = variable("operand", type);
      line(fmt::format("const auto {} = {};", text_.names.of(operand), text_.value(atomic.value)));
      const Expr next =
          atomic.op == AtomicOp::Exchange
              ? operand
              : cast(type, apply(kOperators[static_cast<size_t>(atomic.op)], {old, operand}));
      const bool is_shared = atomic.target->buffer->scope == Scope::Global;
      call = fmt::format(
          "sm::{}({}, [&]({} {}) {{ return {}; }}{})", is_shared ? "update_atomically" : "update",
          place, type.is_bool() ? "bool" : type_name(type), text_.names.of(old),
          text_.value(promote_narrow_types(next)),
          is_shared ? fmt::format(", __ATOMIC_{}", kOrders[static_cast<size_t>(atomic.order)])
                    : "");
    }
    if (!atomic.variable.defined()) return line(call + ";");
    line(fmt::format("const {} {} = {};", type.is_bool() ? "bool" : "auto",
                     text_.names.of(atomic.variable), call));
  }

  void print(const Print& message) {
    std::string format = "%s";
    std::string arguments = to_string_literal(message.text);
    for (const Expr& value : message.values) {
      const DataType type = value.type();
      format += type.is_float() ? " %g" : (type.is_signed() ? " %lld" : " %llu");
      const std::string_view widened =
          type.is_float() ? "" : (type.is_signed() ? "(long long)" : "(unsigned long long)");
      arguments += fmt::format(
          ", {}{}", widened,
          text_.value(type.is_float() ? promote_narrow_types(cast(kFloat64, value)) : value));
    }
    line(fmt::format("__builtin_printf(\"{}\\n\", {});", format, arguments));
    line("fflush(nullptr);");
  }

  const Function& function_;
  const Kernel& kernel_;
  Source& source_;
  LongLoops long_loops_;
  SourceLocation location_;  ///< Of what is being printed; null unless lines are mapped.
  ExpressionPrinter text_;
  int depth_ = 0;
};

}  // namespace

Source print_source(const Function& function, const Target& target) {
  Source source{.flags = compiler_flags(target)};
  NameTable symbols("_kernel");
  for (size_t number = 0; number < function.kernels.size(); ++number) {
    const Kernel& kernel = function.kernels[number];
    KernelPrinter(function, kernel, target, source).print(number, symbols.fresh(kernel.name));
  }
  source.text =
      fmt::format("// {}, for {}. Needs {} bytes of scratch memory.\n// Compile with: {}\n{}{}",
                  to_identifier(function.name), target.machine.architecture, source.scratch_bytes,
                  fmt::join(source.flags, " "), prelude(target), source.text);
  return source;
}

}  // namespace smalti::cpu
