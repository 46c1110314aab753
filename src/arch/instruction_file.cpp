// Reads the instructions that a machine file adds to the table. docs/tessellation.md lists the
// keys.
#include "arch/cpu_instructions.h"
#include "arch/machine_fields.h"

namespace smalti {
namespace {

class Reader {
 public:
  Reader(const FieldReader& fields, const Machine& machine) : fields_(fields), machine_(machine) {}

  Handle<Instruction> read(const toml::table& keys) const {
    fields_.allow_only(keys, {"name", "sum", "a", "b", "shape", "unit", "latency", "interval",
                              "approximate", "spelling"});
    const auto type = [&](std::string_view key, const FieldReader::Names& choices) {
      return DataType::parse(fields_.choice(fields_.field(keys, key), "type", choices))
          .value_or(kInt32);
    };
    ProductTypes types{type("sum", {"float32", "float64", "int32", "int64"})};
    const std::string sum = types.d.name();
    FieldReader::Names factors{sum};
    if (types.d == kFloat32) factors.insert(factors.end(), {"float16", "bfloat16"});
    if (types.d == kInt32) factors.insert(factors.end(), {"int16", "int8", "uint8"});
    types.a = type("a", factors);
    types.b = type("b", factors);
    if (types.a.bits != types.b.bits)
      fields_.fail(keys.get("b")->source(), "a and b must be equally wide");

    Instruction entry = vector_product("portable", bytes(fields_.field(keys, "shape"), types), "",
                                       types, spelling(fields_.field(keys, "spelling")));
    entry.name = name(fields_.field(keys, "name"));
    FieldReader::Names units;
    for (const Unit& unit : machine_.units) units.push_back(unit.name);
    if (std::ranges::count(units, "fma") == 0) units.emplace_back("fma");
    entry.unit = fields_.choice(fields_.field(keys, "unit"), "unit", units);
    entry.latency = cycles(fields_.field(keys, "latency"));
    entry.interval = cycles(fields_.field(keys, "interval"));
    if (const toml::node* approximate = keys.get("approximate")) {
      if (!approximate->is_boolean()) fields_.fail(approximate->source(), "expected true or false");
      entry.approximate = approximate->as_boolean()->get();
    }
    return {std::make_shared<const Instruction>(entry), entry.name};
  }

 private:
  std::string name(const toml::node& node) const {
    std::string text = fields_.text(node);
    const auto is_named = [&](const Handle<Instruction>& entry) { return entry->name == text; };
    if (text.empty() || std::ranges::any_of(machine_.added, is_named) ||
        std::ranges::any_of(instruction_table(), is_named))
      fields_.fail(node.source(), "each instruction needs a name of its own");
    return text;
  }

  /// Of a vector.
  int bytes(const toml::node& node, const ProductTypes& types) const {
    Shape shape;
    if (const toml::array* sides = node.as_array()) {
      for (const toml::node& side : *sides) shape.push_back(fields_.count(side));
    }
    const int widest = machine_.has("avx512") ? 64 : machine_.has("avx2") ? 32 : 16;
    std::vector<std::string> choices;
    for (int size = 16; size <= widest; size *= 2) {
      const Shape fitting{1, size / types.d.bytes(), types.d.bits / types.a.bits};
      if (shape == fitting) return size;
      choices.push_back(fmt::format("[{}]", fmt::join(fitting, ", ")));
    }
    fields_.fail(
        node.source(), "expected the m, n and k of one vector of sums",
        fmt::format("With these types and features, choose from: {}.", fmt::join(choices, ", ")));
  }

  std::string spelling(const toml::node& node) const {
    std::string text = fields_.text(node);
    if (!std::ranges::all_of(std::array{"$d", "$a", "$b"}, [&](const char* operand) {
          return text.find(operand) != std::string::npos;
        })) {
      fields_.fail(node.source(), "the spelling must use $d, $a and $b",
                   "It is a C++ statement that adds the product of vectors $a and $b to $d.");
    }
    return text;
  }

  double cycles(const toml::node& node) const {
    const double value = node.is_number() ? node.value_or(0.0) : 0;
    if (!(value > 0 && value <= 1e4))
      fields_.fail(node.source(), "expected a positive number of cycles");
    return value;
  }

  const FieldReader& fields_;
  const Machine& machine_;
};

}  // namespace

void read_instructions(const FieldReader& reader, const toml::node& list, Machine& machine) {
  if (machine.kind != MachineKind::Cpu) {
    reader.fail(
        list.source(), "only a CPU's file can add instructions",
        "A GPU's instruction also needs register layouts, which are in Smalti's own table.");
  }
  if (!list.is_array())
    reader.fail(list.source(), "expected a list of tables", "Start each with [[instruction]].");
  for (const toml::node& each : *list.as_array())
    machine.added.push_back(Reader(reader, machine).read(reader.table(each)));
}

}  // namespace smalti
