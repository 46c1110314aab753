#include "mesh/emit/compute_sources.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace smalti::mesh {
namespace {

std::string spelt(const Instruction& entry,
                  const std::function<std::string(const std::string&)>& operand) {
  std::string text = entry.spelling;
  size_t at = 0;
  for (const smalti::Operand& each : entry.operands) {
    const std::string value = operand(each.name);
    text.replace(at = text.find('$', at), each.name.size() + 1, value);
    at += value.size();
  }
  return text;
}

void print(const std::vector<LaneInstruction>& code, KernelText& text) {
  for (const LaneInstruction& each : code) {
    text.line("{};", spelt(*each.entry, [&](const std::string& name) {
                if (name == "i") return text.index(each.immediate);
                return std::to_string(name == "a"   ? each.a
                                      : name == "b" ? each.b
                                      : name == "c" ? each.c
                                                    : each.d);
              }));
  }
}

}  // namespace

std::string CallPrinter::routine_call(const LaneRoutine& routine) {
  KernelText own(text_.program, text_.buffers);
  std::vector<std::string> parameters;
  std::vector<std::string> arguments;
  for (size_t i = 0; i < routine.arguments.size(); ++i) {
    const Expr& argument = routine.arguments[i];
    parameters.push_back("[[maybe_unused]] uint32_t " + own.names.of(routine.parameters[i]));
    arguments.push_back(argument.type().is_float()
                            ? text_.names.of(argument)
                            : fmt::format("float_bits({})", text_.simple(argument)));
  }
  own.line("using namespace smalti;");
  own.line("advance_by<{}>();", routine.step);
  mesh::print(routine.preamble, own);
  own.out += "#pragma GCC unroll 0\n";
  own.loop(routine.trip, routine.trips, [&] { mesh::print(routine.body, own); });
  const std::string definition = fmt::format("({}) {{\n#ifdef TRISC_PACK\n{}#endif\n}}\n\n",
                                             fmt::join(parameters, ", "), own.out);
  const auto [found, is_new] = routines_.try_emplace(definition, routines_.size());
  if (is_new) definitions_ += fmt::format("SMALTI_ROUTINE routine{}{}", found->second, definition);
  return fmt::format("[&] {{ routine{}({}); }}", found->second, fmt::join(arguments, ", "));
}

std::string CallPrinter::operand(const UnitCall& call, const std::string& name) {
  if (name == "routine") return routine_call(*call.routine);
  const Buffer& tile = name == "a" || name == "i" ? call.a : call.b;
  if (name == "a" || name == "b") return std::to_string(text_.buffers.place(tile).buffer);
  const Expr& value = call.operands.at(name);
  return text_.simple(name == "i" || name == "j" ? text_.buffers.place(tile).first + value : value);
}

void CallPrinter::print(const UnitCalls& calls) {
  for (const UnitCall& call : calls) {
    if (call.entry != nullptr) {
      text_.line("{};",
                 spelt(*call.entry, [&](const std::string& name) { return operand(call, name); }));
    } else if (call.variable.defined()) {
      text_.loop(call.variable, call.value, [&] { print(call.body); });
    } else {
      text_.nested(fmt::format("if ({})", text_.index(call.value)), [&] { print(call.body); });
    }
  }
}

}  // namespace smalti::mesh
