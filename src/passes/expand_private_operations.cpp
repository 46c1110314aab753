#include <fmt/format.h>

#include <algorithm>

#include "ir/walk.h"
#include "passes/access.h"
#include "passes/canonical.h"
#include "passes/liveness.h"
#include "passes/tile_loops.h"

namespace smalti {
namespace {

Stmt thread_loops(const Stmt& parallel) {
  constexpr int64_t kLongestUnrolled = 256;
  int64_t points = 1;
  for (const Expr& extent : parallel.as<Parallel>()->extents) {
    points *= std::min(extent.as_int().value_or(kLongestUnrolled + 1), kLongestUnrolled + 1);
    points = std::min(points, kLongestUnrolled + 1);
  }
  return as_serial_loops(parallel,
                         points <= kLongestUnrolled ? LoopKind::Vectorized : LoopKind::Serial);
}

class Expander {
 public:
  Expander(const Function& function, Kernel& kernel)
      : function_(function), kernel_(kernel), root_(kernel.body), analyzer_(function, kernel) {
    // Each Parallel loop has its own temporaries, so what follows one is judged without the rest.
    outside_ = effects_of(rewrite(root_, [](const Stmt& stmt, Block& out) {
      if (stmt.kind() != StmtKind::Parallel) out.push_back(stmt);
    }));
  }

  Block expand(const Block& block, bool in_parallel) {
    Block out;
    for (const Stmt& stmt : block) {
      const bool is_private = in_parallel || !is_collective(stmt);
      if (stmt.kind() == StmtKind::Copy || stmt.kind() == StmtKind::Fill) {
        for (const Stmt& part : without_overlap(stmt, is_private)) {
          out.push_back(is_private ? thread_loops(as_parallel_loop(part)) : part);
        }
      } else if (stmt.kind() == StmtKind::Parallel) {
        const bool serial = in_parallel || computes_for_later(stmt);
        const Stmt loop = map_bodies(stmt, [&](const Block& body) { return expand(body, true); });
        out.push_back(serial ? thread_loops(loop) : loop);
      } else if (stmt.kind() >= StmtKind::Gemm) {
        check_operands(stmt, in_parallel);
        out.push_back(stmt);
      } else {
        out.push_back(map_bodies(stmt, [&](const Block& b) { return expand(b, in_parallel); }));
      }
    }
    return out;
  }

 private:
  static void check_operands(const Stmt& stmt, bool in_parallel) {
    if (in_parallel) {
      throw CompileError(stmt.location(),
                         "this operation needs the whole block, and stands inside T.Parallel",
                         "Move it out of the loop, or make the loop T.serial.");
    }
    for_each_expr(stmt, [&](const Expr& expr) {
      if (expr.op() != Op::Address || expr->buffer->scope != Scope::Local) return;
      throw CompileError(
          stmt.location(),
          fmt::format("this operation acts on a tile of the block, and {} is private to a thread",
                      expr->buffer->name),
          "Allocate it with T.alloc_fragment.");
    });
  }

  Block without_overlap(const Stmt& stmt, bool is_private) {
    const auto* copy = stmt.as<Copy>();
    if (copy == nullptr) return {stmt};
    const Buffer& source = storage_of(copy->source.buffer());
    const Buffer& destination = storage_of(copy->destination.buffer());
    const bool aliased =
        function_.may_alias.contains(source) && function_.may_alias.contains(destination);
    if (source != destination && !aliased) return {stmt};
    const std::vector<Access> accesses = accesses_of(stmt, analyzer_);
    if (!aliased && !may_overlap(accesses[accesses.size() - 2], accesses.back(), analyzer_)) {
      return {stmt};
    }
    Shape shape = copy->source.long_extents();
    if (shape.empty()) shape = {1};
    const Region held = Region::whole(kernel_.allocate(source->name + "_held", copy->source.type(),
                                                       is_private ? Scope::Local : Scope::Fragment,
                                                       shape, stmt.location()));
    return {stmt.with(Copy{copy->source, held}),
            stmt.with(Copy{held, copy->destination, copy->combine})};
  }

  /// Whether the loop's Local values matter beyond one iteration.
  bool computes_for_later(const Stmt& stmt) const {
    const BufferSet written = effects_of(stmt).writes;
    const auto is_local = [](const Buffer& buffer) { return buffer->scope == Scope::Local; };
    if (std::all_of(written.begin(), written.end(), is_local)) {
      return !written.empty() &&
             !contains({stmt}, [](const Stmt& inner) { return inner.kind() == StmtKind::Print; });
    }
    for (const Buffer& local : written) {
      if (!is_local(local)) continue;
      const bool carried =
          outside_.writes.contains(local) && reads_old_contents(stmt.as<Parallel>()->body, local);
      if (!carried && !(outside_.reads.contains(local) && is_live_after(root_, stmt, local))) {
        continue;
      }
      throw CompileError(
          stmt.location(),
          fmt::format("{} is private to a thread, so its value beyond one iteration of this "
                      "T.Parallel loop would depend on which thread ran which",
                      local->name),
          "Set it at the top of the loop's body and use it only there, or use a fragment and a "
          "reduction.");
    }
    return false;
  }

  const Function& function_;
  Kernel& kernel_;
  Block root_;
  Analyzer analyzer_;
  Effects outside_;
};

}  // namespace

Function expand_private_operations(const Function& function) {
  Function result = function;
  for (Kernel& kernel : result.kernels) {
    const Block body = kernel.body;
    kernel.body = Expander(function, kernel).expand(body, false);
  }
  return result;
}

}  // namespace smalti
