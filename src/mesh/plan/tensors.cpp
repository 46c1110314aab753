#include "mesh/plan/tensors.h"

#include <fmt/format.h>

#include <algorithm>

#include "ir/printer.h"
#include "ir/walk.h"

namespace smalti::mesh {
namespace {

void choose_formats(Setting& setting, const BufferSet& written, bool has_halves,
                    std::map<std::string, int> wanted) {
  for (const auto& [tensor, pages] : setting.pages) {
    const DataType type = tensor->type;
    const bool can_share = pages.form == Form::Matrix && !written.contains(storage_of(tensor));
    Format& format = setting.formats[tensor] = Format::of(type);
    if (const auto asked = wanted.extract(tensor->name)) {
      if (!can_share || !type.is_float() || has_halves) {
        throw CompileError(tensor->location, tensor->name + " cannot be held as block floats",
                           "They are for matrices of floats that no kernel writes, in a function "
                           "that has no float16.");
      }
      format = Format::block_float(asked.mapped());
    } else if (can_share && type.is_integer() && type.bits <= 8) {
      // Block floats have the exponents of bfloat16, which a kernel cannot have beside float16.
      format = has_halves ? Format{kFloat16} : Format::block_float(type.bits <= 4 ? 4 : 8);
    }
  }
  if (wanted.empty()) return;
  throw CompileError(
      setting.function.location,
      fmt::format("{} loads no tensor called '{}'", setting.function.name, wanted.begin()->first));
}

}  // namespace

Shape shape_of(const Buffer& tensor, const Setting& setting) {
  Shape shape;
  for (const Expr& size : tensor->shape) {
    const Expr value = substitute(size, setting.values);
    if (!value.as_int()) {
      throw CompileError(tensor->location,
                         fmt::format("a mesh's plan needs the shape of {}, and {} has no value",
                                     tensor->name, to_string(value)),
                         "Give each of its variables one, in sizes={...}.");
    }
    shape.push_back(*value.as_int());
  }
  return shape;
}

void give_examples(Setting& setting, const std::map<std::string, std::vector<int32_t>>& examples) {
  for (const auto& [name, words] : examples) {
    const auto table = std::ranges::find(setting.tables, name,
                                         [](const Table& each) { return each.tensor->name; });
    if (table == setting.tables.end()) {
      throw CompileError(
          setting.function.location,
          fmt::format("{} reads no table called '{}'", setting.function.name, name),
          "A table is a tensor of integers from which a whole block reads an index.");
    }
    if (words.size() != table->example.size()) {
      throw CompileError(table->tensor->location,
                         fmt::format("{} has {} elements, and its example has {}", name,
                                     table->example.size(), words.size()));
    }
    table->example = words;
    table->guessed = false;
  }
}

void lay_out_tensors(Setting& setting, const std::vector<StagedKernel>& kernels,
                     const std::map<std::string, int>& block_floats) {
  BufferMap<std::vector<int>> axes;
  BufferSet written;
  bool matrices = false;
  bool long_vectors = false;
  bool has_halves = false;
  for (const StagedKernel& staged : kernels) {
    written.insert(staged.written.begin(), staged.written.end());
    visit_exprs(staged.kernel.body, [&](const Expr& expr) {
      if (!expr->buffer || expr->buffer->scope == Scope::Global) return;
      const Shape extents = Region::whole(expr->buffer).long_extents();
      matrices = matrices || extents.size() > 1;
      long_vectors = long_vectors || product(extents) >= kSquare;
      has_halves = has_halves || expr->buffer->type == kFloat16;
    });
    visit(staged.kernel.body, [&](const Stmt& stmt) {
      if (as_load(stmt) == nullptr && as_store(stmt) == nullptr) return;
      const Region& region = as_load(stmt) ? as_load(stmt)->source : as_store(stmt)->destination;
      std::vector<int>& widest = axes[region.buffer()];
      if (region.long_axes().size() > widest.size()) widest = region.long_axes();
    });
  }
  setting.flat = long_vectors && !matrices;
  for (const auto& [tensor, long_axes] : axes) {
    setting.pages.emplace(
        tensor, Tiling(shape_of(tensor, setting), long_axes, setting.flat ? Form::Flat : Form::Row,
                       setting.mesh().channel_count()));
  }
  choose_formats(setting, written, has_halves, block_floats);
}

}  // namespace smalti::mesh
