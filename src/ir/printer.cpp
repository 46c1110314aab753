#include "ir/printer.h"

#include <fmt/format.h>

#include <cmath>

#include "ir/names.h"
#include "ir/walk.h"

namespace smalti {
namespace {

std::string_view infix(Op op, DataType type) {
  switch (op) {
    case Op::Add:
      return "+";
    case Op::Sub:
      return "-";
    case Op::Mul:
      return "*";
    case Op::Div:
      return type.is_float() ? "/" : "//";
    case Op::Mod:
      return "%";
    case Op::BitAnd:
      return "&";
    case Op::BitOr:
      return "|";
    case Op::BitXor:
      return "^";
    case Op::ShiftLeft:
      return "<<";
    case Op::ShiftRight:
      return ">>";
    case Op::Eq:
      return "==";
    case Op::Ne:
      return "!=";
    case Op::Lt:
      return "<";
    case Op::Le:
      return "<=";
    case Op::And:
      return "and";
    case Op::Or:
      return "or";
    default:
      return "";
  }
}

template <typename Enum>
std::string_view pick(Enum value, std::initializer_list<std::string_view> names) {
  return names.begin()[static_cast<size_t>(value)];
}

std::string_view atomic_name(AtomicOp op) {
  return pick(op, {"add", "min", "max", "and", "or", "xor", "exchange", "load"});
}

std::string flag(bool set, std::string_view name) { return set ? fmt::format(", {}", name) : ""; }

class Printer {
 public:
  std::string take() { return std::move(text_); }

  std::string expr(const Expr& e) {
    if (!e.defined()) return "none";
    switch (e.op()) {
      case Op::Constant:
        return e.type() == kInt32 || e.type().is_bool()
                   ? to_string(e->value())
                   : fmt::format("{}({})", e.type().name(), to_string(e->value()));
      case Op::Variable:
        return names_.of(e);
      case Op::Load:
        return element(e);
      case Op::Address:
        return "&" + element(e);
      case Op::Cast:
        return fmt::format("{}({})", e.type().name(), expr(e.arg(0)));
      case Op::Reinterpret:
        return fmt::format("reinterpret({}, {})", e.type().name(), expr(e.arg(0)));
      default:
        break;
    }
    const std::string_view symbol = infix(e.op(), e.type());
    if (symbol.empty()) return fmt::format("{}({})", op_name(e.op()), list(e->args));
    const std::string left = operand(e.arg(0), e.op() == Op::Add || e.op() == Op::Sub);
    return fmt::format("{} {} {}", left, symbol, operand(e.arg(1), false));
  }

  void block(const Block& body) {
    for (const Stmt& stmt : body) statement(stmt);
  }

  void function(const Function& f) {
    std::vector<std::string> parameters;
    parameters.reserve(f.parameters.size());
    for (const Parameter& p : f.parameters) {
      parameters.push_back(p.tensor ? declare(p.tensor) : declare(p.scalar));
    }
    line(fmt::format("function {}({}):", to_string_literal(f.name), fmt::join(parameters, ", ")));
    ++depth_;
    for (const Expr& size : f.sizes) line("size " + declare(size));
    for (const Buffer& buffer : f.workspaces) line("workspace " + declare(buffer));
    for (const Buffer& buffer : f.may_alias) line("may_alias " + names_.of(buffer));
    for (const Kernel& each : f.kernels) kernel(each);
    if (f.schedule.empty()) return;
    line("schedule:");
    ++depth_;
    block(f.schedule);
  }

 private:
  void line(const std::string& content) {
    text_.append(2 * static_cast<size_t>(depth_), ' ').append(content).push_back('\n');
  }

  void nest(const std::string& header, const Block& body) {
    line(header + ":");
    ++depth_;
    block(body);
    --depth_;
  }

  std::string operand(const Expr& e, bool in_sum) {
    const bool bare = infix(e.op(), e.type()).empty() || (in_sum && e.op() <= Op::Mod);
    return bare ? expr(e) : "(" + expr(e) + ")";
  }

  template <typename Exprs>
  std::string list(const Exprs& exprs) {
    std::string result;
    for (const Expr& e : exprs) result += (result.empty() ? "" : ", ") + expr(e);
    return result;
  }

  std::string element(const Expr& e) {
    const std::string name = names_.of(e->buffer);
    return fmt::format("{}[{}]", name, list(e->args));
  }

  std::string region(const Region& r) {
    return fmt::format("{}:{}", element(r.origin), fmt::join(r.extents, "x"));
  }

  std::string regions(const Region& a, const Region& b) {
    const std::string first = region(a);
    return first + ", " + region(b);
  }

  std::string declare(const Expr& v) { return names_.of(v) + ": " + v.type().name(); }

  std::string declare(const Buffer& b) {
    std::string result =
        fmt::format("{}: {} {}", names_.of(b), scope_name(b->scope), b->type.name());
    result += "[" + list(b->shape) + "]";
    if (!b->strides.empty()) result += " strides [" + list(b->strides) + "]";
    if (b->base) result += " of " + names_.of(b->base);
    if (!b->arrivals.empty()) result += fmt::format(" arrivals {}", fmt::join(b->arrivals, ","));
    return result;
  }

  std::string result_of(const Expr& v) { return v.defined() ? declare(v) + " = " : ""; }

  void kernel(const Kernel& k) {
    std::string header = fmt::format("kernel {} ({})", to_string_literal(k.name), list(k.block));
    header += fmt::format(" in ({}), ", list(k.grid));
    header += fmt::format("{} in {}", expr(k.thread), k.threads);
    if (!k.condition.is_int(1)) header += " if " + expr(k.condition);
    line(header + ":");
    ++depth_;
    if (k.order.panel != 0) {
      const bool columns = k.order.kind == BlockOrder::Kind::Columns;
      line(fmt::format("panels {}{}", k.order.panel, flag(columns, "columns")));
    }
    if (k.plan != Plan{}) line("plan " + to_string(k.plan));
    if (!k.imported_source.empty()) line("import " + to_string_literal(k.imported_source));
    for (const Buffer& buffer : k.buffers) line(declare(buffer));
    BufferSet views;
    visit_exprs(k.body, [&](const Expr& e) {
      if (e->buffer && e->buffer->base && views.insert(e->buffer).second) line(declare(e->buffer));
    });
    for (const auto& [buffer, layout] : k.layouts) {
      line(fmt::format("layout {} = {}", names_.of(buffer), layout.text));
    }
    for (const auto& [buffer, value] : k.safe_values) {
      const std::string name = names_.of(buffer);
      line(fmt::format("safe_value {} = {}", name, expr(value)));
    }
    for (const Buffer& tensor : k.constants) line("constant " + names_.of(tensor));
    if (k.releases_late) line("releases_late");
    launch(k.launch);
    block(k.body);
    --depth_;
  }

  void launch(const Launch& l) {
    for (const auto& [buffer, offset] : l.shared_offsets) {
      line(fmt::format("place {} at {}", names_.of(buffer), offset));
    }
    for (const TensorMap& map : l.tensor_maps) {
      std::string text = "tensor_map " + names_.of(map.handle);
      text += " of " + names_.of(map.tensor);
      text += " sizes [" + list(map.sizes);
      text += "] stride_bytes [" + list(map.stride_bytes);
      line(fmt::format("{}] box [{}] swizzle {}", text, fmt::join(map.box, ", "),
                       map.swizzle_bytes));
    }
    if (l.shared_bytes != 0 || l.cluster != 1 || l.resident_blocks != 0) {
      line(fmt::format("launch shared_bytes {}, cluster {}, resident_blocks {}", l.shared_bytes,
                       l.cluster, l.resident_blocks));
    }
  }

  void statement(const Stmt& stmt) {
    if (const auto* branch = stmt.as<If>()) {
      nest("if " + expr(branch->condition), branch->then_body);
      if (!branch->else_body.empty()) nest("else", branch->else_body);
    } else if (const auto* loop = stmt.as<For>()) {
      const std::string counter = declare(loop->variable);
      nest(fmt::format("for {} in {}({}{})", counter,
                       pick(loop->kind, {"serial", "unrolled", "vectorized", "rolled"}),
                       expr(loop->extent),
                       flag(loop->stages > 0, fmt::format("stages={}", loop->stages))),
           loop->body);
    } else if (const auto* repeat = stmt.as<While>()) {
      nest("while " + expr(repeat->condition), repeat->body);
    } else if (const auto* threads = stmt.as<Threads>()) {
      const auto [first, count] = threads->range;
      nest(fmt::format("threads {}..{}", first, first + count), threads->body);
    } else if (const auto* parallel = stmt.as<Parallel>()) {
      const std::string counters = list(parallel->variables);
      nest(fmt::format("for {} in parallel({}{})", counters, list(parallel->extents),
                       flag(static_cast<bool>(parallel->layout), parallel->layout.text) +
                           flag(parallel->is_async, "async")),
           parallel->body);
    } else {
      const std::string result = result_of(defined_variable(stmt));
      line(result + (stmt.kind() > StmtKind::Parallel ? tile_operation(stmt) : simple(stmt)));
    }
  }

  std::string simple(const Stmt& stmt) {
    if (const auto* s = stmt.as<Let>()) return expr(s->value);
    if (const auto* s = stmt.as<Store>()) {
      const std::string target = element(s->target);
      return target + " = " + expr(s->value);
    }
    if (const auto* s = stmt.as<Atomic>()) {
      return fmt::format("atomic_{}({}, {})", atomic_name(s->op),
                         list(std::array{s->target, s->value}),
                         pick(s->order, {"relaxed", "acquire", "release", "acq_rel", "seq_cst"}));
    }
    if (const auto* s = stmt.as<WarpExchange>()) {
      return fmt::format("warp_{}({}, width={})",
                         pick(s->mode, {"index", "xor", "up", "down", "ballot"}),
                         list(std::array{s->value, s->lane, s->members}), s->width);
    }
    if (const auto* s = stmt.as<Barrier>()) return s->warp_only ? "sync_warp" : "sync_threads";
    if (const auto* s = stmt.as<Print>()) {
      return fmt::format("print({}, {})", to_string_literal(s->text), list(s->values));
    }
    if (const auto* s = stmt.as<Assert>()) {
      return fmt::format("assert {}, {}", expr(s->condition), to_string_literal(s->message));
    }
    if (const auto* s = stmt.as<Extern>()) {
      return fmt::format("extern {}({})", to_string_literal(s->function), list(s->arguments));
    }
    if (const auto* s = stmt.as<Issue>()) {
      return fmt::format("issue {}({})", s->instruction.text, list(s->operands));
    }
    return stmt.kind() == StmtKind::Break ? "break" : "continue";
  }

  static std::string combiner(const Combiner& c) {
    return std::string(op_name(c.op)) + flag(c.propagate_nan, "propagate_nan");
  }

  std::string tile_operation(const Stmt& stmt) {
    if (const auto* s = stmt.as<Copy>()) {
      std::string text = "copy(" + regions(s->source, s->destination);
      if (s->combine) text += fmt::format(", atomic_{}", atomic_name(*s->combine));
      text += pick(s->path, {"", ", no_tensor_map", ", async", ", tensor_map"});
      if (s->barrier.defined()) text += ", barrier=" + expr(s->barrier);
      if (s->staging.defined()) text += ", staging=" + expr(s->staging);
      return text + flag(s->shared_axis >= 0, "multicast") + ")";
    }
    if (const auto* s = stmt.as<Fill>()) {
      const std::string destination = region(s->destination);
      return fmt::format("fill({}, {})", destination, expr(s->value));
    }
    if (const auto* s = stmt.as<Gemm>()) {
      std::string text = "gemm(" + regions(s->a, s->b);
      text += ", " + region(s->c);
      text += flag(s->transpose_a, "transpose_a") + flag(s->transpose_b, "transpose_b");
      if (s->is_sparse()) text += ", metadata=" + region(s->metadata);
      text += flag(s->transpose_metadata, "transpose_metadata");
      if (!s->clear.is_int(0)) text += ", clear=" + expr(s->clear);
      text += pick(s->policy, {"", ", full_row", ", full_col"});
      text += flag(static_cast<bool>(s->instruction), s->instruction.text);
      return text + flag(s->self_timed, "self_timed") + ")";
    }
    if (const auto* s = stmt.as<Reduce>()) {
      return fmt::format("reduce({}, axis={}, {}{}{})", regions(s->source, s->destination), s->axis,
                         combiner(s->combiner), flag(s->absolute, "absolute"),
                         flag(!s->clear, "merge"));
    }
    const Scan& s = *stmt.as<Scan>();
    return fmt::format("scan({}, axis={}, {}{})", regions(s.source, s.destination), s.axis,
                       combiner(s.combiner), flag(s.reverse, "reverse"));
  }

  NameTable names_;
  std::string text_;
  int depth_ = 0;
};

}  // namespace

std::string to_string(const Scalar& value) {
  if (value.type.is_bool()) return value.bits != 0 ? "true" : "false";
  if (value.type.is_signed()) return fmt::to_string(value.as_int());
  if (value.type.is_unsigned()) return fmt::to_string(value.bits);
  const double number = value.as_double();
  if (std::isnan(number)) return fmt::format("nan:{:#x}", value.bits);
  return value.type == kFloat64 ? fmt::to_string(number)
                                : fmt::to_string(static_cast<float>(number));
}

std::string to_string(const Expr& expr) { return Printer().expr(expr); }

std::string to_string(const Block& block) {
  Printer printer;
  printer.block(block);
  return printer.take();
}

std::string to_string(const Function& function) {
  Printer printer;
  printer.function(function);
  return printer.take();
}

std::string shape_text(const Shape& shape) { return fmt::format("{}", fmt::join(shape, "×")); }

}  // namespace smalti
