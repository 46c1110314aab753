#include "mesh/plan/staging.h"

#include <fmt/format.h>

#include <algorithm>

#include "arith/wrapping.h"
#include "ir/printer.h"
#include "ir/walk.h"
#include "mesh/compute/wrapped_sums.h"
#include "mesh/plan/variables.h"
#include "passes/access.h"
#include "passes/liveness.h"
#include "passes/simplify.h"

namespace smalti::mesh {
namespace {

bool is_tensor_element(const Expr& expr) {
  return expr->buffer != nullptr && expr->buffer->scope == Scope::Global;
}

bool touches_tensors(const Stmt& stmt) {
  bool found = false;
  visit_exprs({stmt}, [&](const Expr& expr) { found = found || is_tensor_element(expr); });
  return found;
}

/// The box that a statement writes without an atomic, if it writes one.
std::optional<Region> written_region(const Stmt& stmt) {
  if (const auto* store = stmt.as<Store>()) {
    return Region{store->target, Shape(store->target->args.size(), 1)};
  }
  if (const auto* copy = stmt.as<Copy>()) return copy->destination;
  if (const auto* fill = stmt.as<Fill>()) return fill->destination;
  if (const auto* gemm = stmt.as<Gemm>()) return gemm->c;
  if (const auto* reduce = stmt.as<Reduce>()) return reduce->destination;
  if (const auto* scan = stmt.as<Scan>()) return scan->destination;
  return std::nullopt;
}

/// What is not negative just where a comparison of indices holds.
std::optional<Linear> slack_of(const Expr& test) {
  if ((test.op() != Op::Lt && test.op() != Op::Le) || !test.arg(0).type().is_index()) return {};
  return Linear::of(test.arg(1)) - Linear::of(test.arg(0)) - Linear(test.op() == Op::Lt ? 1 : 0);
}

void refuse_foreign_code(const Stmt& stmt) {
  if (stmt.kind() != StmtKind::Extern && stmt.kind() != StmtKind::Issue) return;
  throw CompileError(stmt.location(), "a mesh cannot run external code or a GPU's instruction",
                     "Write it with tile operations, or compile for the target that has it.");
}

/// The arguments of kRowLimit for those of `height` rows in which `slack` is not negative. None
/// unless it falls by one with each row.
std::vector<Expr> rows_within(const Linear& slack, const Expr& row, int64_t height,
                              const Setting& setting) {
  const auto by_row = [&](const Expr& expr) { return uses(expr, row); };
  const auto end_of = [&](const Linear& exact) {
    return clamped(exact + Linear::term(row) + Linear(1), 0, height);
  };
  for (const auto& [atom, coefficient] : slack.terms()) {
    const std::optional<WrappedSum> sum = split_wrapped(atom, by_row, setting);
    if (!sum) continue;
    const int64_t slope = sum->step.coefficient(row);
    if (slope * coefficient != -1 || sum->step.terms().size() != 1 || slack.coefficient(row) != 0)
      return {};
    // As the sum wraps, the slack grows by a period. `first` is the sum in the first row.
    const Linear half(kHalfPeriod);
    const Linear first =
        Linear::of((sum->start + half).to_expr(kInt64) % int_constant(kInt64, kPeriod)) - half;
    const Linear before = slack + (first + sum->step - Linear::term(atom)) * coefficient;
    return {end_of(before), clamped(slope > 0 ? half - first : first + half + Linear(1), 0, height),
            end_of(before + Linear(kPeriod))};
  }
  if (slack.coefficient(row) != -1) return {};
  if (follows_data(slack.to_expr(), setting)) return {end_of(slack)};
  return {cast(kInt32, minimum((slack + Linear::term(row) + Linear(1)).to_expr(), height))};
}

/// Takes a condition on the row off a loop that only stores a tile, and gives the rows that it
/// leaves, as above. A mask would have to be applied element by element.
///
///   parallel i, j: if i < n: C[r + i, j] = c[i, j]
std::vector<Expr> take_row_limit(Stmt& stmt, const Expr& thread, const Setting& setting) {
  const auto* loop = stmt.as<Parallel>();
  const If* branch = loop != nullptr && loop->body.size() == 1 ? loop->body[0].as<If>() : nullptr;
  if (branch == nullptr || loop->variables.size() != 2 || !branch->else_body.empty() ||
      branch->then_body.size() != 1 || branch->condition->reads_memory) {
    return {};
  }
  const auto* store = branch->then_body[0].as<Store>();
  const std::optional<Linear> slack = slack_of(branch->condition);
  const Expr& row = loop->variables[0];
  if (store == nullptr || !slack || !is_tensor_element(store->target) || !loop->extents[0].as_int())
    return {};
  std::vector<Expr> limits = rows_within(*slack, row, *loop->extents[0].as_int(), setting);
  const std::vector<Expr>& at = store->target->args;
  const Linear start = Linear::of(at.size() < 2 ? 0 : at[at.size() - 2]) - Linear::term(row);
  const ExprSet own{row, loop->variables[1], thread};
  const auto by_row = [&](const Expr& index) { return uses(index, row); };
  const auto varies = [&](const Expr& limit) { return uses_any(limit, own); };
  if (std::ranges::any_of(limits, varies) || uses_any(start.to_expr(), own) ||
      std::ranges::count_if(at, by_row) != 1 ||
      effects_of(stmt).reads.contains(storage_of(store->target->buffer))) {
    return {};
  }
  Parallel whole = *loop;
  whole.body = branch->then_body;
  stmt = stmt.with(std::move(whole));
  return limits;
}

class Stager {
 public:
  Stager(const Setting& setting, StagedKernel& staged, Analyzer& analyzer)
      : setting_(setting), staged_(staged), kernel_(staged.kernel), analyzer_(analyzer) {
    for (const Expr& scalar : setting.function.scalars()) scalars_.insert(scalar);
  }

  Block stage(Block block) {
    Block result;
    for (size_t i = 0; i < block.size(); ++i) {
      const Stmt stmt = block[i];
      if (const Expr defined = defined_variable(stmt); defined.defined()) {
        // What follows may run after other blocks' statements, so the value needs a place.
        const Buffer cell =
            kernel_.allocate(defined->name, defined.type(), Scope::Local, {1}, stmt.location());
        const auto* let = stmt.as<Let>();
        const Stmt keep =
            stmt.with(Store{address(cell, {0}), let != nullptr ? let->value : defined});
        stage_leaf(let != nullptr ? keep : stmt.with(If{bool_constant(true), {stmt, keep}}),
                   result);
        block = substitute(block, {{defined, load(cell, {0})}});
      } else if (is_plain_control(stmt)) {
        result.push_back(
            map_bodies_in_context(stmt, analyzer_, [&](const Block& body) { return stage(body); }));
      } else if (!stage_rows(stmt, result)) {
        stage_leaf(stmt, result);
      }
    }
    return result;
  }

 private:
  /// The accesses of a statement that share a tile.
  struct Group {
    Buffer tensor;
    Expr element;  ///< Undefined where the tensor is written: all its accesses are one group then.
    Buffer alias;
  };

  bool is_plain_control(const Stmt& stmt) const {
    const auto* loop = stmt.as<For>();
    const auto* branch = stmt.as<If>();
    if (loop == nullptr && branch == nullptr) return false;
    const Expr& head = loop != nullptr ? loop->extent : branch->condition;
    if (head->reads_memory || uses(head, kernel_.thread)) return false;
    if (loop != nullptr ? leaves_early(loop->body) : leaves_early({stmt})) return false;
    if (touches_tensors(stmt)) refuse_unknown_scalars(head, stmt.location());
    return !uses_any(head, scalars_);
  }

  void refuse_unknown_scalars(const Expr& expr, const SourceLocation& location) const {
    visit(expr, [&](const Expr& node) {
      if (node.op() != Op::Variable || !scalars_.contains(node)) return;
      throw CompileError(
          location, fmt::format("a mesh's plan depends on {}, which has no value", node->name),
          node.type().is_float() ? "Make it a constant of the kernel."
                                 : fmt::format("Give it one: sizes={{\"{}\": ...}}.", node->name));
    });
  }

  /// False unless the statement stores the first rows of a tile, and all of each.
  bool stage_rows(Stmt stmt, Block& out) {
    const std::vector<Expr> limits = take_row_limit(stmt, kernel_.thread, setting_);
    const auto is_open = [&](const Expr& limit) { return uses_any(limit, scalars_); };
    if (limits.empty() || std::ranges::any_of(limits, is_open)) return false;
    Block staged;
    stage_leaf(stmt, staged);
    const Copy& store = *as_store(staged.back());
    const auto& extents = stmt.as<Parallel>()->extents;
    const Shape& box = store.destination.extents;
    if (staged_.masks.contains(store.source.buffer()) || !extents[0].is_int(box[box.size() - 2]) ||
        !extents[1].is_int(box.back())) {
      return false;
    }
    staged.insert(staged.end() - 1, stmt.with(Extern{kRowLimit, limits}));
    append(out, staged);
    return true;
  }

  void stage_leaf(const Stmt& stmt, Block& out) {
    if (!touches_tensors(stmt)) return out.push_back(stmt);
    refuse_indirect_accesses(stmt);
    const BufferSet writes = effects_of(stmt).writes;
    std::vector<Group> groups;
    Block body = rewrite_exprs({stmt}, [&](const Expr& expr) {
      if (!is_tensor_element(expr)) return expr;
      const bool written = writes.contains(storage_of(expr->buffer));
      auto group = std::ranges::find_if(groups, [&](const Group& each) {
        if (written) return storage_of(each.tensor) == storage_of(expr->buffer);
        return each.element.defined() && same(each.element, expr);
      });
      if (group == groups.end()) {
        BufferNode alias = *expr->buffer;
        alias.base = nullptr;
        group = groups.insert(group, {expr->buffer, written ? Expr() : expr, make_buffer(alias)});
      }
      if (group->tensor != expr->buffer) refuse_scattered(group->tensor, stmt.location());
      return with_buffer(expr, group->alias, expr->args);
    });
    const std::vector<Access> accesses = accesses_of(body.front(), analyzer_, {kernel_.thread});
    Block after;
    for (const Group& group : groups) {
      std::vector<Access> own;
      std::ranges::copy_if(accesses, std::back_inserter(own),
                           [&](const Access& access) { return access.buffer == group.alias; });
      stage_group(group, own, body, out, after);
    }
    append(out, body);
    append(out, after);
  }

  static void refuse_indirect_accesses(const Stmt& root) {
    ExprSet loaded;
    const auto is_loaded = [&](const Expr& expr) {
      return expr->reads_memory || uses_any(expr, loaded);
    };
    visit(Block{root}, [&](const Stmt& stmt) {
      for_each_expr(stmt, [&](const Expr& whole) {
        visit(whole, [&](const Expr& expr) {
          if (!is_tensor_element(expr) || std::ranges::none_of(expr->args, is_loaded)) return;
          throw CompileError(
              stmt.location(),
              fmt::format("this access to {} cannot be made affine: its index is read from memory",
                          expr->buffer->name),
              "A mesh moves whole tiles. It can follow an index that is the same for the whole "
              "block, from a tensor of at most 16384 integers that no kernel writes. A variable "
              "may hold it, if the branches and short loops that choose it do nothing else.");
        });
      });
      const auto* let = stmt.as<Let>();
      const Expr defined = defined_variable(stmt);
      if (defined.defined() && (let == nullptr || is_loaded(let->value))) loaded.insert(defined);
    });
  }

  [[noreturn]] static void refuse_scattered(const Buffer& tensor, const SourceLocation& location) {
    throw CompileError(
        location,
        fmt::format("the elements of {} that this touches cannot be put in one affine box",
                    tensor->name),
        "Move tiles of a fixed size with T.copy, in loops whose bounds no kernel computes.");
  }

  /// The least box that holds them all.
  Region hull(const Buffer& tensor, const std::vector<Access>& accesses) const {
    std::vector<Expr> origin;
    Shape extents;
    for (int axis = 0; axis < tensor->rank(); ++axis) {
      const Linear first = Linear::of(accesses.front().base[axis]);
      int64_t low = 0;
      int64_t end = 1;
      for (const Access& access : accesses) {
        const Linear offset = Linear::of(access.base[axis]) - first;
        if (access.precision == Precision::Unknown || !offset.is_constant()) {
          refuse_scattered(tensor, access.location);
        }
        low = std::min(low, offset.constant());
        end = std::max(end, offset.constant() + *access.extents[axis].as_int());
      }
      origin.push_back((first + Linear(low)).to_expr(accesses.front().base[axis].type()));
      refuse_unknown_scalars(origin.back(), accesses.front().location);
      extents.push_back(end - low);
    }
    return {address(tensor, origin), extents};
  }

  /// The one way in which the body merges into the tensor.
  static AtomicOp merge_of(const Group& group, const Block& body,
                           const std::vector<Access>& accesses) {
    std::set<AtomicOp> ops;
    bool plain = std::ranges::all_of(accesses, &Access::atomic);
    visit(body, [&](const Stmt& stmt) {
      if (const auto* atomic = stmt.as<Atomic>(); atomic && atomic->target->buffer == group.alias) {
        ops.insert(atomic->op);
        plain = plain && !atomic->variable.defined();
      }
      const auto* copy = stmt.as<Copy>();
      if (copy && copy->combine && copy->destination.buffer() == group.alias) {
        ops.insert(*copy->combine);
      }
    });
    if (plain && ops.size() == 1 && *ops.begin() < AtomicOp::Exchange) return *ops.begin();
    throw CompileError(accesses.front().location,
                       fmt::format("a mesh can merge a tile into {}, but cannot read it atomically",
                                   group.tensor->name),
                       "Use one kind of atomic, and do not ask for the previous value.");
  }

  void stage_group(const Group& group, const std::vector<Access>& accesses, Block& body,
                   Block& before, Block& after) {
    const Region box = hull(group.tensor, accesses);
    const SourceLocation& at = accesses.front().location;
    const DataType type = group.tensor->type;
    const auto tile = [&](DataType of) {
      return kernel_.allocate(group.tensor->name, of, Scope::Shared, box.extents, at);
    };
    const auto copy = [&](const Buffer& from, const Buffer& to) {
      return Stmt(at, Copy{Region::whole(from), Region::whole(to)});
    };
    const bool atomic = std::ranges::any_of(accesses, &Access::atomic);
    const bool reads = !atomic && std::ranges::any_of(accesses, &Access::reads);
    const bool writes = std::ranges::any_of(accesses, &Access::writes);
    const bool covers = std::ranges::any_of(accesses, [&](const Access& access) {
      return access.writes && access.precision == Precision::Exact && access.predicate.is_int(1) &&
             std::ranges::equal(access.extents, box.extents, &Expr::is_int);
    });
    const Buffer work = tile(type);
    std::optional<AtomicOp> merge;
    if (atomic) {
      constexpr std::array kOps{Op::Add, Op::Min, Op::Max, Op::BitAnd, Op::BitOr, Op::BitXor};
      merge = merge_of(group, body, accesses);
      const Combiner combiner{kOps[static_cast<size_t>(*merge)]};
      before.emplace_back(at, Fill{Region::whole(work), combiner.identity(type)});
    }
    if (reads) {
      const Buffer loaded = writes ? tile(type) : work;
      before.emplace_back(at, Copy{box, Region::whole(loaded)});
      if (writes) before.push_back(copy(loaded, work));
    }
    body = rewrite_exprs(body, [&](const Expr& expr) {
      if (expr->buffer != group.alias) return expr;
      std::vector<Expr> indices;
      for (size_t axis = 0; axis < expr->args.size(); ++axis) {
        const Linear index = Linear::of(analyzer_.simplify(expr.arg(axis)));
        indices.push_back((index - Linear::of(box.origin.arg(axis))).to_expr());
      }
      return with_buffer(expr, work, indices);
    });
    if (!writes) return;
    const Buffer stored = covers && accesses.size() == 1 && !atomic ? work : tile(type);
    Block finish;
    if (stored != work) finish.push_back(copy(work, stored));
    if (!covers && !atomic) {
      const Buffer marks = tile(kBool);
      before.emplace_back(at, Fill{Region::whole(marks), bool_constant(false)});
      body = mark_writes(body, work, marks);
      finish.push_back(copy(marks, staged_.masks[stored] = tile(kBool)));
    }
    append(after, finish);
    after.emplace_back(at, Copy{Region::whole(stored), box, merge});
  }

  static Block mark_writes(const Block& body, const Buffer& tile, const Buffer& marks) {
    return rewrite(body, [&](const Stmt& stmt, Block& out) {
      const std::optional<Region> region = written_region(stmt);
      if (region && region->buffer() == tile) {
        const Expr origin = address(marks, region->origin->args);
        out.push_back(stmt.kind() == StmtKind::Store
                          ? stmt.with(Store{origin, bool_constant(true)})
                          : stmt.with(Fill{{origin, region->extents}, bool_constant(true)}));
      }
      out.push_back(stmt);
    });
  }

  const Setting& setting_;
  StagedKernel& staged_;
  Kernel& kernel_;
  Analyzer& analyzer_;
  ExprSet scalars_;
};

/// Lets a matrix be used where it was loaded, if the program only reads its copy of it.
Block forward_loads(const Block& block, const Block& root, Kernel& kernel,
                    const BufferSet& viewed) {
  Block result;
  for (const Stmt& stmt : block) {
    result.push_back(map_bodies(
        stmt, [&](const Block& body) { return forward_loads(body, root, kernel, viewed); }));
  }
  std::vector<size_t> dropped;
  for (size_t i = 1; i < block.size(); ++i) {
    const Copy* loading = as_load(block[i - 1]);
    const auto* copy = block[i].as<Copy>();
    if (loading == nullptr || copy == nullptr || copy->combine) continue;
    const Buffer& tile = copy->destination.buffer();
    if (copy->source.buffer() != loading->destination.buffer() || !copy->source.is_whole() ||
        !copy->destination.is_whole() || tile->type != copy->source.type() ||
        tile->scope == Scope::Global || viewed.contains(storage_of(tile)) ||
        copy->source.long_axes().size() < 2) {
      continue;
    }
    size_t end = i + 1;
    while (end < block.size() && !effects_of(block[end]).writes.contains(tile)) ++end;
    if (is_live_after(root, block[end - 1], tile)) continue;
    const Buffer own =
        kernel.allocate(tile->name, tile->type, Scope::Shared, static_shape(tile), tile->location);
    result[i - 1] = block[i - 1].with(Copy{loading->source, Region::whole(own)});
    for (size_t j = i + 1; j < end; ++j) result[j] = replace_buffer({result[j]}, tile, own).front();
    dropped.push_back(i);
  }
  for (; !dropped.empty(); dropped.pop_back()) {
    result.erase(result.begin() + static_cast<std::ptrdiff_t>(dropped.back()));
  }
  return result;
}

Analyzer analyzer_of(const StagedKernel& staged) {
  Analyzer analyzer;
  analyzer.bind_range(staged.kernel.thread, staged.kernel.threads);
  for (const Axis& axis : staged.axes) analyzer.bind_range(axis.variable, axis.extent);
  return analyzer;
}

}  // namespace

const Copy* as_load(const Stmt& stmt) {
  const auto* copy = stmt.as<Copy>();
  return copy != nullptr && copy->source.scope() == Scope::Global ? copy : nullptr;
}

const Copy* as_store(const Stmt& stmt) {
  const auto* copy = stmt.as<Copy>();
  return copy != nullptr && copy->destination.scope() == Scope::Global ? copy : nullptr;
}

void simplify_body(StagedKernel& staged) {
  Analyzer analyzer = analyzer_of(staged);
  staged.kernel.body = simplify(staged.kernel.body, analyzer);
}

void skip_idle_masks(StagedKernel& staged, const std::vector<size_t>& axes,
                     const Setting& setting) {
  ExprSet others{staged.kernel.thread};
  for (size_t axis = 0; axis < staged.axes.size(); ++axis) {
    if (std::ranges::count(axes, axis) == 0) others.insert(staged.axes[axis].variable);
  }
  staged.kernel.body = rewrite(staged.kernel.body, [&](const Stmt& stmt, Block& out) {
    out.push_back(stmt);
    const auto* loop = stmt.as<Parallel>();
    const Store* store =
        loop != nullptr && loop->body.size() == 1 ? loop->body[0].as<Store>() : nullptr;
    if (store == nullptr || store->value.op() != Op::Select || store->value.arg(0)->reads_memory)
      return;
    const bool kept_if_true = same(store->value.arg(1), load(store->target));
    const Expr& test = store->value.arg(0);
    const auto slacks = slacks_for(test, kept_if_true);
    if (!slacks || (!kept_if_true && !same(store->value.arg(2), load(store->target)))) return;
    const DataType type = follows_data(test, setting) ? kInt64 : test.arg(0).type();
    Expr hides = bool_constant(false);
    for (Linear least : *slacks) {
      for (size_t i = 0; i < loop->variables.size(); ++i) {
        if (!loop->extents[i].as_int()) return;
        const int64_t slope = least.coefficient(loop->variables[i]);
        least = least - Linear::term(loop->variables[i], slope) +
                Linear(std::min<int64_t>(slope, 0) * (*loop->extents[i].as_int() - 1));
      }
      hides = hides || least.to_expr(type) < 0;
    }
    if (hides.as_int() || uses_any(hides, others) ||
        uses_any(hides, {loop->variables.begin(), loop->variables.end()})) {
      return;
    }
    out.back() = stmt.with(If{hides, {stmt}});
  });
}

std::optional<StagedKernel> stage_kernel(Setting& setting, const Kernel& kernel) {
  const Function& function = setting.function;
  const ExprMap<Expr>& values = setting.values;
  visit(kernel.body, refuse_foreign_code);
  const auto fixed = [&](const Expr& expr) {
    const Expr value = substitute(expr, values);
    if (value.as_int()) return *value.as_int();
    throw CompileError(
        kernel.location,
        fmt::format("a mesh's plan needs the grid, and {} has no value", to_string(value)),
        "Give each of its variables one, in sizes={...}.");
  };
  if (fixed(kernel.condition) == 0) return std::nullopt;
  StagedKernel staged{.kernel = kernel, .written = written_tensors(function, kernel)};
  ExprMap<Expr> known = values;
  for (size_t axis = 0; axis < 3; ++axis) {
    const int64_t extent = fixed(kernel.grid[axis]);
    if (extent < 1) return std::nullopt;
    if (extent > 1) staged.axes.push_back({kernel.block[axis], extent});
    if (extent == 1) known[kernel.block[axis]] = int_constant(kernel.block[axis].type(), 0);
  }
  Block& body = staged.kernel.body;
  body = promote_variables(substitute(body, known));
  body = inline_indices(body, setting, staged.kernel);
  unfold_axes(staged);

  Analyzer analyzer = analyzer_of(staged);
  body = Stager(setting, staged, analyzer).stage(body);
  BufferSet viewed;
  visit_exprs(body, [&](const Expr& expr) {
    if (expr->buffer != nullptr && expr->buffer->base) viewed.insert(expr->buffer->base);
  });
  body = forward_loads(body, body, staged.kernel, viewed);
  return staged;
}

}  // namespace smalti::mesh
