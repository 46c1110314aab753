#include "cuda/print/instruction_source.h"

#include <fmt/format.h>

#include <cctype>
#include <map>

#include "arch/instruction.h"
#include "arith/analyzer.h"
#include "cuda/print/parked_sums.h"

namespace smalti::cuda {
namespace {

char constraint_for(DataType type) {
  if (type == kFloat32) return 'f';
  if (type == kFloat64) return 'd';
  if (type.bits == 64) return 'l';
  return type.bits == 16 ? 'h' : 'r';
}

/// The registers of an operand, each as an asm operand. Narrow elements are packed into words.
std::vector<std::string> register_list(const Instruction& entry, const Operand& operand,
                                       const Expr& first, ExprSource& source) {
  const DataType held = first->buffer->type;
  const int total = operand.count * operand.type.bits;
  const bool is_tf32 = entry.approximate && !operand.written;
  const DataType word = operand.type.bits >= 32 && !is_tf32
                            ? operand.type
                            : DataType::unsigned_integer(std::min(total, 32));
  const std::string access = operand.written ? (operand.read ? "+" : "=") : "";
  std::vector<std::string> list;
  for (int i = 0; i < total / word.bits; ++i) {
    std::string value =
        source.element(address(first->buffer, {first.arg(0) + i * word.bits / held.bits}));
    // A wider element has several words.
    if (held.bits > word.bits) {
      value = fmt::format("(({}*)&{})[{}]", c_type(word), value, i % (held.bits / word.bits));
    } else if (word != held) {
      value = fmt::format("*({}*)&{}", c_type(word), value);
    }
    list.push_back(fmt::format("\"{}{}\"({})", access, constraint_for(word), value));
  }
  return list;
}

/// An address as an index into a tensor's vectors. NVRTC forgets the alignment of some others, and
/// then stores the vector's words one by one.
std::string vector_address(const Expr& element, int bytes, ExprSource& source) {
  const Expr index = Analyzer().simplify(element.arg(0) / (bytes / element->buffer->type.bytes()));
  return fmt::format("&((uint{}*){})[{}]", bytes / 4,
                     source.names().of(storage_of(element->buffer)), source.text(index));
}

std::string fill_in(const std::string& spelling, const std::map<std::string, std::string>& values) {
  std::string text;
  for (size_t i = 0; i < spelling.size();) {
    if (spelling[i] != '$') {
      text += spelling[i++];
      continue;
    }
    const size_t start = ++i;
    while (i < spelling.size() && (std::isalnum(spelling[i]) != 0 || spelling[i] == '_')) ++i;
    text += values.at(spelling.substr(start, i - start));
  }
  return text;
}

}  // namespace

std::string instruction_source(const Issue& issue, ExprSource& source, const BufferSet& parked) {
  const Instruction& entry = *issue.instruction;
  std::map<std::string, std::string> values;
  std::vector<std::string> outputs;
  std::vector<std::string> inputs;
  bool only_registers = true;
  // asm numbers its outputs before its inputs.
  for (const bool writing : {true, false}) {
    for (size_t i = 0; i < entry.operands.size(); ++i) {
      const Operand& operand = entry.operands[i];
      const Expr& value = issue.operands[i];
      const bool in_registers = operand.kind == OperandKind::Registers;
      if ((in_registers && operand.written) != writing) continue;
      only_registers = only_registers && (in_registers || operand.kind == OperandKind::Value);
      std::string& text = values[operand.name];
      if (!entry.is_ptx) {
        text = value.op() == Op::Address ? "&" + source.element(value) : source.text(value);
        if (entry.meaning == Meaning::Move && i == 0 && entry.bytes > 4 &&
            value->buffer->scope == Scope::Global)
          text = vector_address(value, entry.bytes, source);
      } else if (operand.kind == OperandKind::Immediate && value.as_int()) {
        text = std::to_string(*value.as_int());
      } else if (in_registers && parked.contains(value->buffer)) {
        for (int each = 0; each < operand.count; ++each) {
          text += (each == 0 ? "" : ", ") +
                  parked_register(value->buffer, value.arg(0).as_int().value() + each, source);
        }
      } else {
        const char constraint =
            operand.kind == OperandKind::Immediate ? 'n' : constraint_for(value.type());
        for (const std::string& each :
             in_registers
                 ? register_list(entry, operand, value, source)
                 : std::vector{fmt::format("\"{}\"({})", constraint, source.text(value))}) {
          text += fmt::format("{}%{}", text.empty() ? "" : ", ", outputs.size() + inputs.size());
          (writing ? outputs : inputs).push_back(each);
        }
      }
    }
  }
  const std::string text = fill_in(entry.spelling, values);
  if (!entry.is_ptx) return text;
  const bool is_pure = entry.meaning == Meaning::ConvertPair || entry.meaning == Meaning::Compute;
  const bool clobbers =
      !only_registers || outputs.empty() || entry.meaning == Meaning::AsyncMultiplyAccumulate;
  const char* gap = outputs.size() + inputs.size() > 6 ? "\n        " : " ";
  return fmt::format("asm{}(\"{}\"{}: {}{}: {}{});", is_pure ? "" : " volatile", text, gap,
                     fmt::join(outputs, ", "), gap, fmt::join(inputs, ", "),
                     clobbers ? " : \"memory\"" : "");
}

}  // namespace smalti::cuda
