#include "passes/pack_buffers.h"

#include <fmt/format.h>

#include <algorithm>

#include "arith/analyzer.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/bit_fields.h"
#include "passes/guard_accesses.h"
#include "passes/tile_loops.h"

namespace smalti {
namespace {

/// Whether each row starts on a byte. A call is refused where a dynamic length breaks that.
bool has_rows(const Buffer& buffer) {
  return buffer->rank() == 1 ||
         (buffer->rank() > 1 &&
          buffer->shape.back().as_int().value_or(0) % buffer->type.per_whole_bytes() == 0);
}

std::vector<Expr> shape_in_bytes(const Buffer& buffer) {
  const DataType type = buffer->type;
  std::vector<Expr> shape = buffer->shape;
  if (!has_rows(buffer)) {
    Expr count = int_constant(kInt64, 1);
    for (const Expr& extent : shape) count = count * extent;
    shape = {count};
  }
  const BitPlace end(shape.back(), type.bits, 8);
  const int group = type.per_whole_bytes();
  shape.back() = shape.size() > 1 ? shape.back() / group * (group * type.bits / 8)
                                  : end.unit + cast(kInt32, end.shift > 0);
  return shape;
}

/// The builder and each call see to it that the rows are dense, and start on bytes.
std::vector<Expr> strides_in_bytes(const Buffer& buffer) {
  const int group = buffer->type.per_whole_bytes();
  std::vector<Expr> strides = buffer->strides;
  for (size_t axis = 0; axis + 1 < strides.size(); ++axis)
    strides[axis] = strides[axis] / group * (group * buffer->type.bits / 8);
  return strides;
}

Buffer as_bytes(const Buffer& buffer, Scope scope, std::vector<Expr> shape) {
  return make_buffer({.name = buffer->name,
                      .type = kUInt8,
                      .scope = scope,
                      .shape = std::move(shape),
                      .strides = strides_in_bytes(buffer),
                      .location = buffer->location});
}

class Packer {
 public:
  Packer(Function& function, Kernel& kernel, BufferMap<Buffer> tensors, bool has_registers)
      : function_(function),
        kernel_(kernel),
        analyzer_(function, kernel),
        replacements_(std::move(tensors)) {
    find_exposed();
    for (Buffer& tile : kernel.buffers) tile = replace_tile(tile, has_registers);
  }

  void run() {
    const Block body = rewrite_block(kernel_.body, false);
    kernel_.body.clear();
    // A store of some bits reads the others.
    for (const Buffer& tile : updated_) {
      if (tile->scope == Scope::Global) continue;
      const Stmt clear(tile->location, Fill{Region::whole(tile), int_constant(tile->type, 0)});
      kernel_.body.push_back(tile->scope == Scope::Shared
                                 ? clear
                                 : as_serial_loops(as_parallel_loop(clear), LoopKind::Unrolled));
    }
    append(kernel_.body, body);
  }

 private:
  // ---- Buffers.

  /// Finds the registers whose packing the program can see.
  void find_exposed() {
    visit(kernel_.body, [&](const Stmt& stmt) {
      const bool takes_pointers = stmt.kind() == StmtKind::Extern || stmt.kind() == StmtKind::Issue;
      for_each_expr(stmt, [&](const Expr& expr) {
        visit(expr, [&](const Expr& node) {
          if (!node->buffer) return;
          const DataType own = node->buffer->type;
          const DataType stored = storage_of(node->buffer)->type;
          if ((own.is_packed() || stored.is_packed()) &&
              (own.bits != stored.bits || (takes_pointers && node.op() == Op::Address))) {
            exposed_.insert(storage_of(node->buffer));
          }
        });
      });
    });
  }

  bool is_dense(const Buffer& buffer) const {
    return buffer->type.is_packed() &&
           (buffer->scope <= Scope::Shared || exposed_.contains(storage_of(buffer)));
  }

  Buffer replace_tile(const Buffer& tile, bool has_registers) {
    const bool demotes = tile->scope == Scope::Fragment && exposed_.contains(tile);
    if (!demotes && !tile->type.is_packed()) return tile;
    const Scope scope = demotes ? Scope::Shared : tile->scope;
    const Buffer made =
        tile->type.is_packed()
            ? as_bytes(tile, scope, is_dense(tile) ? shape_in_bytes(tile) : tile->shape)
            : make_tile(tile->name, tile->type, scope, static_shape(tile), tile->location);
    if (auto layout = kernel_.layouts.extract(tile); layout && scope == Scope::Fragment) {
      kernel_.layouts[made] = layout.mapped();
    }
    if (demotes && has_registers) {
      function_.notes.push_back({tile->location,
                                 tile->name + " is kept in shared memory, since it is viewed as "
                                              "another width: a view with a layout would not be",
                                 true});
    }
    return replacements_[tile] = made;
  }

  Buffer replacement(const Buffer& buffer) {
    if (const auto found = replacements_.find(buffer); found != replacements_.end()) {
      return found->second;
    }
    if (!buffer->base || (!buffer->type.is_packed() && !replacements_.contains(buffer->base))) {
      return buffer;
    }
    const Buffer view =
        make_view(replacement(buffer->base), buffer->type.is_packed() ? kUInt8 : buffer->type,
                  is_dense(buffer) ? shape_in_bytes(buffer) : buffer->shape);
    if (kernel_.safe_values.contains(buffer) && !buffer->type.is_packed()) {
      kernel_.safe_values[view] = kernel_.safe_value(buffer);
    }
    return replacements_[buffer] = view;
  }

  // ---- Elements.

  /// An element's number, in its row or else in its buffer.
  static Expr position(const Expr& element) {
    return has_rows(element->buffer) ? element->args.back() : element_offset(element);
  }

  /// The Address of a byte, counted as `position` counts.
  Expr byte_at(const Expr& element, const Expr& byte) {
    std::vector<Expr> index = has_rows(element->buffer) ? element->args : std::vector<Expr>(1);
    index.back() = byte;
    return address(replacement(element->buffer), std::move(index));
  }

  Expr is_inside(const Expr& element) const {
    return element->buffer->scope == Scope::Global ? in_bounds(element, analyzer_)
                                                   : bool_constant(true);
  }

  /// Rewrites an expression. `before` gets the atomic loads of what neighbours may be changing.
  Expr lowered(const Expr& expr, const Stmt& stmt, Block& before) {
    return rewrite(expr, [&](const Expr& node) {
      if (!node->buffer) return node;
      const DataType type = node->buffer->type;
      if (!is_dense(node->buffer)) {
        const Buffer buffer = replacement(node->buffer);
        if (buffer == node->buffer) return node;
        const Expr moved = with_buffer(node, buffer, node->args);
        if (node.op() == Op::Address || !type.is_packed()) return moved;
        return reinterpret(type, cast(DataType::unsigned_integer(type.bits), moved));
      }
      if (node.op() == Op::Address)
        return byte_at(node, BitPlace(position(node), type.bits, 8).unit);
      const bool is_contended = contended_.contains(storage_of(node->buffer));
      const Expr value = extract_element(type, position(node), 8, [&](const Expr& byte) {
        return is_contended ? load_atomically(byte_at(node, byte), stmt, before)
                            : load(byte_at(node, byte));
      });
      return select(is_inside(node), value, kernel_.safe_value(node->buffer));
    });
  }

  /// It runs even where the program would not have read, so it stays inside a tile.
  static Expr load_atomically(const Expr& byte, const Stmt& stmt, Block& before) {
    std::vector<Expr> index = byte->args;
    for (size_t axis = 0; axis < index.size() && byte->buffer->scope != Scope::Global; ++axis) {
      index[axis] = minimum(maximum(index[axis], 0), byte->buffer->shape[axis] - 1);
    }
    Expr value = variable("bits", kUInt8);
    before.push_back(stmt.with(Atomic{AtomicOp::Load, with_args(byte, index), {}, value}));
    return value;
  }

  static Expr bind(const char* name, const Expr& value, const Stmt& stmt, Block& out) {
    Expr bound = variable(name, value.type());
    out.push_back(stmt.with(Let{bound, value}));
    return bound;
  }

  void add_store(const Stmt& stmt, const Store& store, Block& out) {
    const Buffer& buffer = store.target->buffer;
    const Expr code = cast(kUInt32, code_of(lowered(store.value, stmt, out)));
    if (!is_dense(buffer)) {
      return out.push_back(stmt.with(Store{lowered(store.target, stmt, out), cast(kUInt8, code)}));
    }
    std::vector<Expr> index = store.target->args;
    for (Expr& each : index) {
      each = lowered(each, stmt, out);
      if (each->reads_memory) each = bind("index", each, stmt, out);
    }
    const Expr element = address(buffer, index);
    const int bits = buffer->type.bits;
    const BitPlace place(position(element), bits, 8);
    const Expr ones = bind("ones", code << place.shift, stmt, out);
    const Expr zeros = (int_constant(kUInt32, (1 << bits) - 1) << place.shift) ^ ones;
    updated_.insert(storage_of(replacement(buffer)));
    // Clearing and setting are apart, so threads may store one value in any order.
    Block body;
    for (int byte = 0; byte < (8 % bits == 0 ? 1 : 2); ++byte) {
      const Expr target = byte_at(element, place.unit + byte);
      const Expr kept = cast(kUInt8, apply(Op::BitNot, {zeros >> 8 * byte}));
      const Expr set = cast(kUInt8, ones >> 8 * byte);
      const Block update = buffer->scope == Scope::Local
                               ? Block{stmt.with(Store{target, (load(target) & kept) | set})}
                               : Block{stmt.with(Atomic{AtomicOp::And, target, kept}),
                                       stmt.with(Atomic{AtomicOp::Or, target, set})};
      append(body, byte == 0 ? update : Block{stmt.with(If{place.shift > 8 - bits, update})});
    }
    out.push_back(stmt.with(If{is_inside(element), body}));
    const Note note{stmt.location(), fmt::format("{} is stored an element at a time, by atomics: "
                                                 "the stores do not make up whole bytes",
                                                 buffer->name)};
    const auto repeats = [&](const Note& old) { return old.text == note.text; };
    if (buffer->scope != Scope::Local && std::ranges::none_of(function_.notes, repeats)) {
      function_.notes.push_back(note);
    }
  }

  // ---- Whole bytes.

  bool starts_byte(const Buffer& buffer, const Expr& index) const {
    return has_rows(buffer) && analyzer_.divisor(index) % buffer->type.per_whole_bytes() == 0;
  }

  std::optional<Region> in_bytes(const Region& region) {
    const Buffer& buffer = region.buffer();
    const int group = buffer->type.per_whole_bytes();
    if (!is_dense(buffer) || buffer->rank() == 0 || region.extents.back() % group != 0 ||
        !starts_byte(buffer, region.origin->args.back()) || kernel_.safe_value(buffer)->bits != 0 ||
        (buffer->rank() == 1 && !starts_byte(buffer, buffer->shape[0]))) {
      return std::nullopt;
    }
    Region bytes = region;
    bytes.extents.back() = region.extents.back() * buffer->type.bits / 8;
    return bytes;
  }

  /// The loop with a group of elements in each iteration, if its one packed store allows.
  std::optional<Parallel> by_groups(const Parallel& loop) {
    const auto is_packed_store = [&](const Stmt& stmt) {
      return stmt.kind() == StmtKind::Store && is_dense(stmt.as<Store>()->target->buffer);
    };
    const auto found = std::ranges::find_if(loop.body, is_packed_store);
    if (found == loop.body.end() || leaves_early(loop.body)) return std::nullopt;
    const Expr& target = found->as<Store>()->target;
    const Buffer& buffer = target->buffer;
    const int group = buffer->type.per_whole_bytes();
    if (buffer->rank() == 0 || target->reads_memory ||
        uses_any(target, variables_defined_in(loop.body)) ||
        effects_of(Block(found + 1, loop.body.end())).touches(buffer)) {
      return std::nullopt;
    }
    for (size_t axis = 0; axis < loop.variables.size(); ++axis) {
      const Expr& counter = loop.variables[axis];
      const auto moves = [&](const Expr& index) { return uses(index, counter); };
      if (std::ranges::count_if(target->args, moves) != 1 ||
          slope(target->args.back(), counter) != 1 ||
          analyzer_.divisor(loop.extents[axis]) % group != 0 ||
          !starts_byte(buffer, substitute(target->args.back(), {{counter, 0}}))) {
        continue;
      }
      Parallel grouped{loop.variables, loop.extents};
      grouped.extents[axis] = loop.extents[axis] / group;
      grouped.body = store_group(loop.body, found - loop.body.begin(), counter);
      return grouped;
    }
    return std::nullopt;
  }

  /// `body` for a group's values of `counter`, with the store at `which` made to whole bytes.
  Block store_group(const Block& body, ptrdiff_t which, const Expr& counter) {
    const Stmt& stmt = body[which];
    const DataType type = stmt.as<Store>()->value.type();
    const int group = type.per_whole_bytes();
    Block out;
    std::vector<Expr> codes;
    for (int member = 0; member < group; ++member) {
      Block copy = duplicate(substitute(body, {{counter, counter * group + member}}));
      const Store store = *copy[which].as<Store>();
      const Expr code = select(is_inside(store.target), cast(kUInt8, code_of(store.value)),
                               int_constant(kUInt8, 0));
      copy[which] = stmt.with(Let{codes.emplace_back(variable("code", kUInt8)), code});
      append(out, copy);
    }
    const Expr first = substitute(stmt.as<Store>()->target, {{counter, counter * group}});
    const int bytes = group * type.bits / 8;
    for (int byte = 0; byte < bytes; ++byte) {
      const Expr value = extract_element(kUInt8, byte, type.bits, [&](const Expr& member) {
        return cast(DataType::unsigned_integer(type.bits), codes[*member.as_int()]);
      });
      out.push_back(
          stmt.with(Store{byte_at(first, position(first) / group * bytes + byte), value}));
    }
    return out;
  }

  // ---- Statements.

  /// A copy or fill of a packed type: a copy of bytes where it can be, else a loop.
  void add_tile_operation(const Stmt& stmt, Block& out) {
    const auto* copy = stmt.as<Copy>();
    if (copy != nullptr && copy->source.type() == copy->destination.type() && !copy->combine) {
      const std::optional<Region> source = in_bytes(copy->source);
      const std::optional<Region> destination = in_bytes(copy->destination);
      if (source && destination) {
        Copy bytes = *copy;
        bytes.source = *source;
        bytes.destination = *destination;
        return add_plain(stmt.with(bytes), false, out);
      }
    }
    if (copy != nullptr && (copy->barrier.defined() || copy->path == CopyPath::Async)) {
      throw CompileError(stmt.location(), "an asynchronous copy must move whole bytes of one type",
                         "Start and end its rows on bytes, or use T.copy.");
    }
    add(as_parallel_loop(stmt), false, out);
  }

  void add_plain(const Stmt& stmt, bool in_step, Block& out) {
    const Stmt inside = map_bodies_in_context(
        stmt, analyzer_, [&](const Block& body) { return rewrite_block(body, !in_step); });
    const size_t before = out.size();
    const Stmt result = map_exprs(inside, [&](const Expr& e) { return lowered(e, stmt, out); });
    if (stmt.kind() == StmtKind::While && out.size() != before) {
      throw CompileError(stmt.location(), "this condition reads packed elements that change",
                         "Read them into a variable in the loop's body.");
    }
    out.push_back(result);
  }

  void add(const Stmt& stmt, bool is_loose, Block& out) {
    const auto* store = stmt.as<Store>();
    const auto* atomic = stmt.as<Atomic>();
    const auto* loop = stmt.as<Parallel>();
    bool has_packed_region = false;
    for_each_expr(stmt, [&](const Expr& expr) {
      has_packed_region |= expr.op() == Op::Address && expr->buffer->type.is_packed();
    });
    if (has_packed_region && atomic != nullptr) {
      throw CompileError(
          stmt.location(),
          fmt::format("an atomic needs whole bytes, and {} holds {}", atomic->target->buffer->name,
                      atomic->target->buffer->type.name()),
          "Use a type of at least 8 bits.");
    }
    if (has_packed_region && store != nullptr) return add_store(stmt, *store, out);
    if (has_packed_region && stmt.kind() > StmtKind::Parallel) return add_tile_operation(stmt, out);
    if (const auto grouped = loop != nullptr ? by_groups(*loop) : std::nullopt) {
      return add(stmt.with(*grouped), is_loose, out);
    }
    // No barrier comes between the accesses of a loop's iterations, or of a branch's threads.
    const bool in_step = !is_loose && loop == nullptr && contains({stmt}, is_collective);
    if (!is_loose && !in_step) {
      visit({stmt}, [&](const Stmt& inner) {
        const auto* each = inner.as<Store>();
        const Buffer buffer = each != nullptr ? each->target->buffer : nullptr;
        if (buffer && is_dense(buffer) && buffer->scope != Scope::Local)
          contended_.insert(storage_of(buffer));
      });
    }
    add_plain(stmt, in_step, out);
    if (!is_loose) contended_.clear();
  }

  Block rewrite_block(const Block& block, bool is_loose) {
    const Analyzer::Scope scope(analyzer_);
    Block out;
    for (const Stmt& stmt : block) {
      add(stmt, is_loose, out);
      if (stmt.kind() == StmtKind::Let) analyzer_.enter(stmt);
    }
    return out;
  }

  Function& function_;
  Kernel& kernel_;
  Analyzer analyzer_;
  BufferMap<Buffer> replacements_;
  BufferSet exposed_;
  BufferSet contended_;  ///< What other threads may be storing to, in the same bytes.
  BufferSet updated_;    ///< The new buffers that are stored to in parts of bytes.
};

bool has_packed_buffer(const Kernel& kernel) {
  const auto is_packed = [](const Buffer& buffer) { return buffer && buffer->type.is_packed(); };
  bool found = std::ranges::any_of(kernel.buffers, is_packed);
  visit_exprs(kernel.body, [&](const Expr& node) {
    found = found || is_packed(node->buffer) || (node->buffer && is_packed(node->buffer->base));
  });
  return found;
}

}  // namespace

Function pack_buffers(const Function& function, bool has_registers) {
  Function result = function;
  BufferMap<Buffer> tensors;
  const auto replace = [&](Buffer& tensor) {
    if (!tensor || !tensor->type.is_packed()) return;
    const Buffer bytes = tensors[tensor] = as_bytes(tensor, Scope::Global, shape_in_bytes(tensor));
    if (result.may_alias.erase(tensor) != 0) result.may_alias.insert(bytes);
    for (Kernel& kernel : result.kernels) {
      if (kernel.constants.erase(tensor) != 0) kernel.constants.insert(bytes);
    }
    tensor = bytes;
  };
  for (Parameter& parameter : result.parameters) replace(parameter.tensor);
  for (Buffer& workspace : result.workspaces) {
    if (workspace->type.is_packed() && !workspace->strides.empty()) {
      throw CompileError(workspace->location,
                         fmt::format("{} is found by an address, and elements of {} have none",
                                     workspace->name, workspace->type.name()),
                         "Pass it as a T.Tensor.");
    }
    replace(workspace);
  }
  for (Kernel& kernel : result.kernels) {
    if (has_packed_buffer(kernel)) Packer(result, kernel, tensors, has_registers).run();
  }
  return result;
}

}  // namespace smalti
