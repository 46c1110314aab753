// A loop whose steps wait at barriers starts a step's loads only when the step before has ended,
// and unrolling cannot change that. This pass loads each step's elements into registers during the
// step before. It does so where the program asks for stages, and where a multiprocessor has too few
// threads to hide the wait.
//
//   for k: copy(X[k], x); reduce(x)
//     ->   copy(X[0], ahead); for k: copy(ahead, x); copy(X[k + 1], ahead); reduce(x)
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "cuda/occupancy.h"
#include "cuda/passes.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/tile_loops.h"

namespace smalti::cuda {
namespace {

/// Takes the loads out of a loop's own statements.
class Prefetcher {
 public:
  Prefetcher(Lowering& state, const For& loop, const BufferSet& written, int64_t room)
      : state_(state),
        written_(written),
        counter_(loop.variable),
        inner_(variables_defined_in(loop.body)),
        room_(room) {}

  /// The statement without the loads that it adds to `fetches`.
  Stmt take(const Stmt& stmt, Block& fetches) {
    const auto* let = stmt.as<Let>();
    if (let != nullptr && is_known_ahead(substitute(let->value, values_), {}))
      values_[let->variable] = substitute(let->value, values_);
    const auto* copy = stmt.as<Copy>();
    const bool is_plain = copy != nullptr && copy->path <= CopyPath::NoTensorMap;
    const Stmt points = is_plain ? as_parallel_loop(stmt) : stmt;
    const size_t before = fetches.size();
    const Stmt rest = points.kind() == StmtKind::Parallel ? take_loads(points, fetches) : stmt;
    return fetches.size() == before ? stmt : rest;
  }

 private:
  bool is_known_ahead(const Expr& expr, const std::vector<Expr>& own) const {
    return expr->size < 256 && !contains(expr, [&](const Expr& node) {
             if (node->buffer)
               return node->buffer->scope != Scope::Global ||
                      written_.contains(storage_of(node->buffer));
             return inner_.contains(node) &&
                    std::ranges::none_of(own, [&](const Expr& each) { return same(each, node); });
           });
  }

  /// Only a load of another element at each point and in each step is worth its registers.
  bool is_streamed(const Expr& element, const Parallel& points) const {
    for (size_t axis = 0; axis < points.variables.size(); ++axis) {
      if (!points.extents[axis].is_int(1) && !uses(element, points.variables[axis])) return false;
    }
    return uses(element, counter_) && is_known_ahead(element, points.variables);
  }

  Stmt take_loads(const Stmt& stmt, Block& fetches) {
    Parallel points = *stmt.as<Parallel>();
    if (points.is_async || leaves_early(points.body)) return stmt;
    Shape shape;
    for (const Expr& extent : points.extents) shape.push_back(*extent.as_int());
    ExprMap<Expr> held;
    const std::function<Expr(const Expr&)> take = [&](const Expr& node) {
      if (!node->reads_memory) return node;
      if (node.op() != Op::Load) {
        const bool may_skip = is_lazy(node.op());
        std::vector<Expr> args = node->args;
        std::transform(args.begin(), may_skip ? args.begin() + 1 : args.end(), args.begin(), take);
        return with_args(node, args);
      }
      const Expr element = substitute(node, values_);
      if (held.contains(element)) return held.at(element);
      const int64_t bytes = product(shape) * node.type().bytes();
      if (bytes > room_ || !is_streamed(element, points)) return node;
      room_ -= bytes;
      const Buffer ahead = state_.kernel.allocate(node->buffer->name + "_ahead", node.type(),
                                                  Scope::Fragment, shape, stmt.location());
      Parallel fetch = points;
      fetch.body = {stmt.with(Store{address(ahead, points.variables), element})};
      fetches.push_back(stmt.with(fetch));
      state_.note(stmt.location(),
                  fmt::format("{} is loaded ahead, into registers", node->buffer->name));
      return held[element] = load(ahead, points.variables);
    };
    Block body;
    for (const Stmt& each : points.body) body.push_back(map_exprs(each, take));
    points.body = body;
    return stmt.with(points);
  }

  Lowering& state_;
  const BufferSet& written_;
  Expr counter_;
  ExprSet inner_;
  int64_t room_;  ///< The bytes that the block's registers can still take.
  ExprMap<Expr> values_;
};

bool has_barriers(const Block& block) {
  return Effects{effects_of(block).writes}.touches(Scope::Shared) ||
         contains(block, [](const Stmt& stmt) {
           return stmt.kind() == StmtKind::Reduce || stmt.kind() == StmtKind::Barrier;
         });
}

void prefetch_steps(Prefetcher prefetcher, const Stmt& stmt, Block& out) {
  For loop = *stmt.as<For>();
  for (const Stmt& each : std::exchange(loop.body, {})) {
    Block fetches;
    loop.body.push_back(prefetcher.take(each, fetches));
    if (fetches.empty()) continue;
    const auto at = [&](const Expr& step) {
      return stmt.with(
          If{step < loop.extent, duplicate(substitute(fetches, {{loop.variable, step}}))});
    };
    out.push_back(at(int_constant(loop.variable.type(), 0)));
    loop.body.push_back(at(loop.variable + 1));
  }
  out.push_back(stmt.with(loop));
}

}  // namespace

void prefetch_loads(Lowering& state) {
  const auto has = [&](StmtKind kind) {
    return contains(state.kernel.body, [&](const Stmt& stmt) { return stmt.kind() == kind; });
  };
  // A program with roles of its own has planned its registers.
  if (has(StmtKind::Threads) && !state.has_producer) return;
  const bool multiplies = has(StmtKind::Gemm);
  const BufferSet written = written_tensors(state.function, state.kernel);
  const int64_t registers = std::min(32, register_limit(state) / 3);
  state.rewrite([&](const Stmt& stmt, const Site& site, Block& out) {
    const auto* loop = stmt.as<For>();
    const bool is_wanted =
        loop != nullptr &&
        (multiplies ? loop->stages >= 2
                    : (loop->stages >= 2 || is_underfilled(state)) && has_barriers(loop->body));
    if (!is_wanted || site.analyzer.bounds(loop->extent).high < 2 || leaves_early(loop->body))
      return out.push_back(stmt);
    // Beside a product's sums there is room for a row of scales, of which each thread holds
    // several.
    const int64_t room = (multiplies ? 1 : registers) * 4 * site.range.count;
    prefetch_steps({state, *loop, written, room}, stmt, out);
  });
}

}  // namespace smalti::cuda
