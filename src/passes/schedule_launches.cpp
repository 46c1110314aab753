#include "passes/schedule_launches.h"

#include <algorithm>
#include <utility>

#include "ir/returns.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/kept_values.h"
#include "passes/liveness.h"

namespace smalti {
namespace {

/// One at `otherwise` if there is none.
Stmt last_barrier(const Block& block, const SourceLocation& otherwise = {}) {
  Block found{Stmt(otherwise, Barrier{})};
  visit(block, [&](const Stmt& stmt) {
    if (is_grid_barrier(stmt)) found.push_back(stmt);
  });
  return found.back();
}

class Scheduler {
 public:
  Scheduler(Function& function, const Kernel& kernel, Expr phase)
      : function_(function),
        kernel_(kernel),
        phase_(std::move(phase)),
        barrier_(last_barrier(kernel.body, kernel.location)),
        keeper_(function, kernel, barrier_) {
    for (const Expr& scalar : function.scalars()) on_host_[scalar] = scalar;
  }

  void run() {
    append(function_.schedule, cut(kernel_.body));
    for (size_t part = 0; part < parts_.size(); ++part) {
      visit_exprs(parts_[part].body, [&](const Expr& node) { provide(node, part); });
    }
    for (const Buffer& tile : kernel_.buffers) keep(tile);
    for (size_t index = 0; index < parts_.size(); ++index) {
      const Part& part = parts_[index];
      const Expr own = eq(phase_, static_cast<int>(function_.kernels.size()));
      Kernel& next = function_.kernels.emplace_back(kernel_);
      if (index > 0) next.name += "_part" + std::to_string(index + 1);
      next.condition = own && next.condition;
      // These barriers are the program's own, and stay where it asks for no automatic ones.
      next.body = duplicate(part.restores);
      if (!part.restores.empty()) next.body.push_back(barrier_.with(Barrier{}));
      append(next.body, part.definitions);
      append(next.body, part.body);
      if (!part.saves.empty()) next.body.push_back(barrier_.with(Barrier{}));
      append(next.body, duplicate(part.saves));
    }
  }

 private:
  /// Statements that run in one launch, between what they need and what they leave.
  struct Part {
    Block body;
    Block restores;
    Block definitions;
    Block saves;
    ExprSet defined;
  };
  /// The statement that defines a variable again, and the part that first did.
  struct Definition {
    Stmt stmt;
    size_t part = 0;
    bool is_repeatable = false;
  };

  /// Gives the schedule for a block.
  Block cut(const Block& block) {
    Block schedule;
    Part part;
    const auto end_part = [&] {
      const auto is_idle = [&](const Stmt& stmt) {
        return stmt.kind() == StmtKind::Let && keeper_.can_repeat(stmt);
      };
      if (!std::ranges::all_of(part.body, is_idle)) {
        const auto place = static_cast<int>(function_.kernels.size() + parts_.size());
        schedule.push_back(barrier_.with(Let{phase_, place}));
        parts_.push_back(part);
      }
      part = {};
    };
    for (const Stmt& stmt : block) {
      if (contains({stmt}, is_grid_barrier)) {
        end_part();
        if (!is_grid_barrier(stmt)) schedule.push_back(on_host(stmt));
        continue;
      }
      part.body.push_back(stmt);
      const Expr variable = defined_variable(stmt);
      if (!variable.defined()) continue;
      part.defined.insert(variable);
      definitions_.emplace(variable, Definition{stmt, parts_.size(), keeper_.can_repeat(stmt)});
      if (const auto* let = stmt.as<Let>(); let != nullptr && is_known_to_host(let->value))
        on_host_[variable] = substitute(let->value, on_host_);
    }
    end_part();
    return schedule;
  }

  bool is_known_to_host(const Expr& expr) const {
    return !contains(expr, [&](const Expr& node) {
      return node->buffer || (node.op() == Op::Variable && !on_host_.contains(node));
    });
  }

  Stmt on_host(const Stmt& stmt) {
    const auto refuse = [&](const std::string& where) {
      throw CompileError(last_barrier({stmt}).location(), "T.sync_grid stands " + where,
                         "Each one ends a launch, so the host runs the loops and conditions around "
                         "it. Give them only sizes, scalar parameters and such loops' counters.");
    };
    if (const auto* loop = stmt.as<For>()) {
      if (!is_known_to_host(loop->extent)) refuse("in a loop whose length only the kernel knows");
      if (leaves_early(loop->body) || contains(loop->body, is_thread_return))
        refuse("in a loop with a `break`, a `continue` or a T.thread_return");
      function_.sizes.push_back(loop->variable);
      on_host_[loop->variable] = loop->variable;
      return stmt.with(For{loop->variable, substitute(loop->extent, on_host_), cut(loop->body)});
    }
    const auto* branch = stmt.as<If>();
    if (branch == nullptr || !is_known_to_host(branch->condition))
      refuse("under a condition that only the kernel knows");
    return stmt.with(If{substitute(branch->condition, on_host_), cut(branch->then_body),
                        cut(branch->else_body)});
  }

  /// Defines a variable of another part in this one.
  void provide(const Expr& node, size_t part) {
    const auto found = node.op() == Op::Variable ? definitions_.find(node) : definitions_.end();
    if (found == definitions_.end() || !parts_[part].defined.insert(node).second) return;
    Definition& definition = found->second;
    if (!std::exchange(definition.is_repeatable, true)) {
      const auto [save, restore] = keeper_.keep(node);
      parts_[definition.part].saves.push_back(save);
      definition.stmt = restore;
    }
    visit_exprs({definition.stmt}, [&](const Expr& input) { provide(input, part); });
    parts_[part].definitions.push_back(definition.stmt);
  }

  /// If any part reads what the tile held, every part that writes it saves it.
  void keep(const Buffer& tile) {
    const auto is_carried = [&](const Part& part) { return reads_old_contents(part.body, tile); };
    if (std::ranges::none_of(parts_, is_carried)) return;
    const auto [save, restore] = keeper_.keep(tile);
    for (Part& part : parts_) {
      Block uses = part.body;
      if (effects_of(part.body).writes.contains(tile)) {
        part.saves.push_back(save);
        uses.push_back(save);
      }
      if (reads_old_contents(uses, tile)) part.restores.push_back(restore);
    }
  }

  Function& function_;
  const Kernel& kernel_;
  Expr phase_;
  Stmt barrier_;
  Keeper keeper_;
  std::vector<Part> parts_;
  ExprMap<Definition> definitions_;
  ExprMap<Expr> on_host_;  ///< Variables, in terms of the function's scalars and host counters.
};

}  // namespace

void schedule_launches(Function& function, const Kernel& kernel, const Expr& phase) {
  Scheduler(function, kernel, phase).run();
}

}  // namespace smalti
