#include "language/trace.h"

#include <algorithm>

#include "ir/printer.h"
#include "ir/walk.h"

namespace smalti::v1::language {
namespace {

thread_local detail::Trace* current_trace = nullptr;
/// Counts the stores, loops and barriers that the thread has recorded.
thread_local int64_t epoch = 0;

bool is_stale(const detail::ValueState& state) {
  if (!state.expr->reads_memory || state.epoch == epoch) return false;
  if (current_trace == nullptr || current_trace->fenced > state.epoch) return true;
  return contains(state.expr, [&](const Expr& node) {
    if (!node->buffer) return false;
    const auto found = current_trace->stored.find(storage_of(node->buffer)->id);
    return found != current_trace->stored.end() && found->second > state.epoch;
  });
}

}  // namespace

namespace detail {

Trace* open_trace() { return current_trace; }

SourceLocation located(Line line) {
  return std::make_shared<const SourceLine>(SourceLine{line.file, line.number});
}

Trace& trace_at(Line line) {
  if (current_trace == nullptr)
    throw CompileError(format_diagnostic(located(line), "this stands outside T::prim_func"));
  const SourceLocation& last = current_trace->builder.location();
  if (!current_trace->keeps_line && (last->line != line.number || last->file != line.file))
    current_trace->builder.at(located(line));
  return *current_trace;
}

void check_depth(int expected) {
  if (current_trace->depth == expected) return;
  throw CompileError(
      format_diagnostic(current_trace->builder.location(), "a block did not reach its end",
                        "Give each block to a `for`, and leave it by no `break` or `return`."));
}

void note_store(const smalti::Buffer& buffer) {
  current_trace->stored[storage_of(buffer)->id] = ++epoch;
}

void note_fence() { current_trace->fenced = ++epoch; }

Value wrap(Expr expr, Line line) { return Access::value({std::move(expr), false, epoch, line}); }

std::vector<Value> wrap_all(const Indices& exprs) {
  std::vector<Value> values;
  values.reserve(exprs.size());
  for (const Expr& expr : exprs) values.push_back(wrap(expr));
  return values;
}

Expr unwrap(const Value& value, bool wide) {
  const ValueState& state = Access::of(value);
  if (is_stale(state)) {
    throw smalti::CompileError(
        {},
        to_string(state.expr) +
            " was read before a store, loop or barrier that may have changed it",
        "Keep it with T::let, or read it again here.");
  }
  return state.is_literal && !wide ? smalti::cast(kFloat32, state.expr) : state.expr;
}

Indices unwrap_all(const Extents& operands) {
  Indices exprs;
  exprs.reserve(operands.size());
  for (const Operand& operand : operands) exprs.push_back(unwrap(operand.value));
  return exprs;
}

Expr place_of(const Element& element) {
  const Expr& load = Access::of(element).expr;
  return std::ranges::any_of(load->args, [](const Expr& index) { return index->reads_memory; })
             ? unwrap(element)
             : load;
}

}  // namespace detail

std::string PrimFunc::script() const { return to_string(state_->function); }

PrimFunc prim_func(const std::string& name, const std::function<void()>& body, detail::Line line) {
  detail::Trace made{Builder(name, detail::located(line))};
  const auto restore = [outer = current_trace](detail::Trace* /*made*/) { current_trace = outer; };
  const std::unique_ptr<detail::Trace, decltype(restore)> scope(current_trace = &made, restore);
  body();
  detail::check_depth(0);
  return in_public([&] { return detail::Access::function({made.builder.finish(), made.outputs}); });
}

}  // namespace smalti::v1::language

void smalti::record_into(Builder& builder, const std::function<void()>& part) {
  using v1::language::current_trace;
  const SourceLocation line = builder.location();
  const auto restore = [&builder, outer = current_trace](v1::language::detail::Trace* trace) {
    current_trace = outer;
    builder = std::move(trace->builder);
  };
  v1::language::detail::Trace lent{.builder = std::move(builder), .keeps_line = true};
  const std::unique_ptr<v1::language::detail::Trace, decltype(restore)> scope(current_trace = &lent,
                                                                              restore);
  try {
    part();
  } catch (const v1::Error& error) {
    throw CompileError(line, error.what());
  }
}
