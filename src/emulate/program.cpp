#include "emulate/program.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>
#include <unordered_map>
#include <utility>

#include "cuda/threads/early_loads.h"
#include "ir/walk.h"

namespace smalti::emulate {
namespace {

/// The axis of the iteration space that a row of an operand's map picks.
size_t space_axis(const Shape& row) { return std::ranges::find(row, 1) - row.begin(); }

MatrixPlaces places_of(const Instruction& instruction) {
  constexpr size_t kM = 0;
  constexpr size_t kN = 1;
  constexpr size_t kK = 2;
  constexpr std::array<std::array<size_t, 2>, 3> kAxes{{{kM, kN}, {kM, kK}, {kK, kN}}};
  MatrixPlaces places(instruction.operands.size());
  for (size_t i = 0; i < places.size(); ++i) {
    const Operand& operand = instruction.operands[i];
    if (!operand.layout) continue;
    places[i].slots = static_cast<int>(operand.layout->slot_count());
    for (int64_t thread = 0; thread < operand.layout->thread_count(); ++thread) {
      for (int slot = 0; slot < places[i].slots; ++slot) {
        const Shape index = operand.layout->index(thread, slot);
        std::array<int64_t, 3> point{};
        for (size_t axis = 0; axis < index.size(); ++axis) {
          point[space_axis(operand.map[axis])] = index[axis];
        }
        const auto [row, column] = kAxes[i < kAxes.size() ? i : 1];  // Metadata goes as a does.
        places[i].elements.push_back(
            static_cast<int>(point[row] * operand.layout->shape()[1] + point[column]));
      }
    }
  }
  return places;
}

class Translator {
 public:
  Translator(Program& program, const Function& function, const Machine& machine)
      : program_(program), kernel_(program.kernel), machine_(machine) {
    for (const Expr& variable : {kernel_.thread, kernel_.block[0], kernel_.block[1],
                                 kernel_.block[2], kernel_.launch.processors}) {
      define(variable);
    }
    for (const Expr& scalar : function.scalars()) define(scalar);
    for (const Buffer& tensor : function.tensors()) add_storage(tensor, 0, 0);
    const std::vector<TensorMap>& maps = kernel_.launch.tensor_maps;
    for (size_t i = 0; i < maps.size(); ++i) {
      add_storage(maps[i].handle, static_cast<int64_t>(i), 0);
    }
    for (const Buffer& tile : kernel_.buffers) add_tile(tile);
  }

  void run() {
    translate(kernel_.body);
    for (const auto& [tensor, uses] : tensor_uses_) {
      storages_.at(tensor)->watched = uses.written && uses.count > 1;
      storages_.at(tensor)->written = uses.written;
      storages_.at(tensor)->updated = uses.updated;
    }
  }

 private:
  struct Uses {
    int count = 0;
    bool written = false;
    bool updated = false;
  };
  struct Variable {
    int slot = 0;
    const Storage* tile = nullptr;  ///< As Node::storage.
  };

  void add_storage(const Buffer& buffer, int64_t offset, int64_t bytes) {
    const auto number = static_cast<int>(program_.storages.size());
    program_.storages.push_back({buffer, buffer->scope, number, offset, bytes});
    storages_[buffer] = &program_.storages.back();
  }

  void add_tile(const Buffer& tile) {
    const int64_t bytes = product(static_shape(tile)) * tile->type.bytes();
    if (tile->scope == Scope::Local) {
      add_storage(tile, program_.register_bytes, bytes);
      program_.storages.back().loads_early = tile->name.ends_with(cuda::kEarlyLoadSuffix);
      program_.register_bytes += round_up(bytes, 16);
      return;
    }
    const auto offset = kernel_.launch.shared_offsets.find(tile);
    if (offset == kernel_.launch.shared_offsets.end()) return;
    if (offset->second + bytes > kernel_.launch.shared_bytes) {
      internal_error(tile->name + " ends past the kernel's shared memory", tile->location);
    }
    add_storage(tile, offset->second, bytes);
  }

  int define(const Expr& variable, const Storage* tile = nullptr) {
    const int slot = next_slot_++;
    program_.variables = std::max(program_.variables, next_slot_);
    if (variable.defined()) {
      variables_[variable->bits] = {slot, tile};
      defined_.push_back(variable->bits);
    }
    return slot;
  }

  const Node* node(const Expr& expr) {
    if (!expr.defined()) return nullptr;
    if (const auto found = nodes_.find(expr.get()); found != nodes_.end()) return found->second;
    Node made{expr.op(), expr.type(), expr->reads_memory, static_cast<int>(expr->args.size()),
              expr->bits};
    if (expr.op() == Op::Variable) {
      const auto found = variables_.find(expr->bits);
      if (found == variables_.end()) internal_error(expr->name + " has no value", location_);
      made.bits = found->second.slot;
      made.storage = found->second.tile;
    }
    if (expr->buffer && made.arity != 1) {
      internal_error(expr->buffer->name + " is not flat in lowered code", location_);
    }
    for (int i = 0; i < made.arity; ++i) {
      made.args[i] = node(expr.arg(i));
      if (made.storage == nullptr) made.storage = tile_of(made.args[i]);
    }
    if (expr->buffer) {
      const auto found = storages_.find(storage_of(expr->buffer));
      if (found == storages_.end()) internal_error(expr->buffer->name + " has no place", location_);
      made.storage = found->second;
      made.element = expr->buffer->type;
      if (expr.op() == Op::Load) note_use(made, false);
    }
    return nodes_[expr.get()] = &program_.nodes.emplace_back(made);
  }

  static const Storage* tile_of(const Node* node) {
    const bool from_address = node->storage != nullptr && node->op != Op::Load;
    return from_address && node->storage->scope == Scope::Shared ? node->storage : nullptr;
  }

  void note_use(const Node& element, bool writes, bool atomically = false) {
    const Storage& storage = *element.storage;
    if (storage.scope != Scope::Global && storage.scope != Scope::Parameter) return;
    Uses& uses = tensor_uses_[storage.scope == Scope::Global
                                  ? storage.buffer
                                  : storage_of(kernel_.launch.tensor_maps[storage.offset].tensor)];
    ++uses.count;
    uses.written = uses.written || writes;
    uses.updated = uses.updated || (writes && atomically);
  }

  int next_step() const { return static_cast<int>(program_.steps.size()); }

  Step& add(StepKind kind, const Stmt& stmt, const std::vector<Expr>& operands = {}) {
    location_ = stmt.location();
    nodes_.clear();
    Step step{.kind = kind, .stmt = &stmt, .frame = depth_};
    int deepest = 0;
    for (const Expr& operand : operands) {
      step.operands.push_back(node(operand));
      if (operand.defined()) deepest = std::max(deepest, static_cast<int>(operand->depth));
    }
    program_.temporaries =
        std::max(program_.temporaries, static_cast<int>(operands.size()) + 3 * deepest + 3);
    return program_.steps.emplace_back(std::move(step));
  }

  /// Where the grid is not the hardware's, `schedule_blocks` defines the program's three block
  /// indices in a row, at the kernel's own line. Gives whether these statements do.
  bool add_place(std::span<const Stmt> lets) {
    constexpr std::array kNames{"bx", "by", "bz"};
    for (size_t axis = 0; axis < kNames.size(); ++axis) {
      const auto* let = lets[axis].as<Let>();
      if (let == nullptr || let->variable->name != kNames[axis] ||
          lets[axis].location() != kernel_.location) {
        return false;
      }
    }
    std::vector<Expr> indices;
    for (int rank = 0; rank < kernel_.launch.cluster; ++rank) {
      for (const Stmt& let : lets) {
        indices.push_back(substitute(let.as<Let>()->value, {{kernel_.block[0], rank}}));
      }
    }
    add(StepKind::Place, lets.back(), indices);
    program_.has_places = true;
    return true;
  }

  void translate(const Block& block) {
    const int slots = next_slot_;
    const size_t defined = defined_.size();
    std::vector<int> last_steps;
    for (size_t i = 0; i < block.size(); ++i) {
      translate(block[i]);
      last_steps.push_back(next_step() - 1);
      if (i >= 2 && add_place(std::span(block).subspan(i - 2, 3)))
        last_steps.push_back(next_step() - 1);
    }
    for (const int step : last_steps) program_.steps[step].closer = next_step();
    for (; defined_.size() > defined; defined_.pop_back()) variables_.erase(defined_.back());
    next_slot_ = slots;
  }

  void translate_body(const Block& body) {
    program_.frames = std::max(program_.frames, ++depth_);
    translate(body);
    --depth_;
  }

  void translate_loop(const Stmt& stmt, const Expr& variable, const Expr& limit,
                      const Block& body) {
    const bool counts = variable.defined();
    add(StepKind::Enter, stmt, {counts ? limit : Expr()});
    const int test = next_step();
    add(StepKind::Test, stmt, {counts ? Expr() : limit}).variable = counts ? define(variable) : -1;
    const int outer = std::exchange(loop_frame_, depth_);
    translate_body(body);
    loop_frame_ = outer;
    add(StepKind::Repeat, stmt).target = test;
    program_.steps[test].target = next_step();
  }

  void translate_issue(const Stmt& stmt, const Issue& issue) {
    const Instruction& instruction = *issue.instruction;
    if (!machine_.has(instruction.feature)) {
      throw CompileError(stmt.location(),
                         fmt::format("{} has no {} instruction", machine_.name, instruction.name),
                         fmt::format("It needs the feature \"{}\".", instruction.feature));
    }
    if (issue.operands.size() != instruction.operands.size()) {
      internal_error("the wrong number of operands for " + instruction.name, stmt.location());
    }
    Step& step = add(StepKind::Statement, stmt, issue.operands);
    step.instruction = &instruction;
    if (!instruction.space.empty()) {
      auto [places, is_new] = program_.matrix_places.try_emplace(&instruction);
      if (is_new) places->second = places_of(instruction);
      step.places = &places->second;
    }
    const Meaning meaning = instruction.meaning;
    for (size_t i = 0; i < step.operands.size(); ++i) {
      const Operand& operand = instruction.operands[i];
      if (operand.kind == OperandKind::Value || operand.kind == OperandKind::Immediate) continue;
      if (step.operands[i]->op != Op::Address || !fits(operand.kind, *step.operands[i]->storage)) {
        internal_error(fmt::format("{} has the wrong kind of {}", instruction.name, operand.name),
                       stmt.location());
      }
      if (meaning == Meaning::Prefetch) continue;
      note_use(*step.operands[i],
               operand.written || meaning == Meaning::TensorStore || meaning == Meaning::TensorAdd,
               meaning == Meaning::TensorAdd || meaning == Meaning::VectorAdd);
    }
  }

  static bool fits(OperandKind kind, const Storage& storage) {
    if (kind == OperandKind::Registers) return storage.scope == Scope::Local;
    if (kind == OperandKind::Shared) return storage.scope == Scope::Shared;
    return kind == OperandKind::Memory || storage.scope == Scope::Global ||
           storage.scope == Scope::Parameter;
  }

  void translate(const Stmt& stmt) {
    constexpr StepKind kPlain = StepKind::Statement;
    if (const auto* let = stmt.as<Let>()) {
      Step& step = add(kPlain, stmt, {let->value});
      step.variable = define(let->variable, tile_of(step.operands[0]));
    } else if (const auto* store = stmt.as<Store>()) {
      note_use(*add(kPlain, stmt, {store->target, store->value}).operands[0], true);
    } else if (const auto* atomic = stmt.as<Atomic>()) {
      Step& step = add(kPlain, stmt, {atomic->target, atomic->value});
      note_use(*step.operands[0], atomic->op != AtomicOp::Load, true);
      const bool is_ordered = atomic->order != MemoryOrder::Relaxed;
      program_.has_ordered_atomics |= is_ordered;
      program_.has_signals |= is_ordered && is_signal(step);
      Storage& storage = program_.storages[step.operands[0]->storage->number];
      storage.shares_bytes |= atomic->op == AtomicOp::And && storage.buffer->type == kUInt8;
      storage.carries_signals |= is_ordered || atomic->variable.defined();
      step.variable = define(atomic->variable);
    } else if (const auto* exchange = stmt.as<WarpExchange>()) {
      Step& step = add(kPlain, stmt, {exchange->value, exchange->lane, exchange->members});
      step.variable = define(exchange->variable, tile_of(step.operands[0]));
    } else if (const auto* print = stmt.as<Print>()) {
      add(kPlain, stmt, print->values);
    } else if (const auto* assertion = stmt.as<Assert>()) {
      add(kPlain, stmt, {assertion->condition});
    } else if (const auto* issue = stmt.as<Issue>()) {
      translate_issue(stmt, *issue);
    } else if (const auto* branch = stmt.as<If>()) {
      const int first = next_step();
      add(StepKind::If, stmt, {branch->condition});
      translate_body(branch->then_body);
      const int middle = program_.steps[first].target = next_step();
      add(StepKind::Else, stmt);
      translate_body(branch->else_body);
      program_.steps[middle].target = next_step();
      add(StepKind::EndIf, stmt);
    } else if (const auto* counted = stmt.as<For>()) {
      translate_loop(stmt, counted->variable, counted->extent, counted->body);
    } else if (const auto* loop = stmt.as<While>()) {
      translate_loop(stmt, {}, loop->condition, loop->body);
    } else if (stmt.kind() == StmtKind::Break || stmt.kind() == StmtKind::Continue) {
      if (loop_frame_ < 0) internal_error("a jump outside any loop", stmt.location());
      add(kPlain, stmt).frame = loop_frame_;
    } else if (const auto* call = stmt.as<Extern>()) {
      throw CompileError(
          stmt.location(),
          fmt::format("the emulator cannot run the external function {}", call->function),
          "Write it as a T.macro, or run the kernel on a GPU.");
    } else {
      internal_error("a tile operation is left in lowered code", stmt.location());
    }
  }

  Program& program_;
  const Kernel& kernel_;
  const Machine& machine_;
  BufferMap<Storage*> storages_;
  BufferMap<Uses> tensor_uses_;
  std::unordered_map<uint64_t, Variable> variables_;
  std::vector<uint64_t> defined_;                           ///< The variables in scope, in order.
  std::unordered_map<const ExprNode*, const Node*> nodes_;  ///< Of the present step.
  SourceLocation location_;
  int next_slot_ = 0;
  int depth_ = 0;
  int loop_frame_ = -1;
};

}  // namespace

bool is_signal(const Step& step) {
  const auto* atomic = step.stmt->as<Atomic>();
  return atomic != nullptr && atomic->target->buffer->scope == Scope::Global &&
         (atomic->order != MemoryOrder::Relaxed ||
          (atomic->variable.defined() && !step.operands[0]->storage->shares_bytes));
}

Program::Program(const Function& function, const Kernel& kernel, const Machine& machine)
    : kernel(kernel) {
  Translator(*this, function, machine).run();
}

}  // namespace smalti::emulate
