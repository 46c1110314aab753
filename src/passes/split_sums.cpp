#include "passes/split_sums.h"

#include <algorithm>
#include <utility>

#include "arch/instruction.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/liveness.h"
#include "passes/tile_loops.h"

namespace smalti {
namespace {

int mentions_of(const Block& block, const Buffer& tile) {
  int count = 0;
  visit_exprs(block, [&](const Expr& node) {
    count += node->buffer && storage_of(node->buffer) == tile ? 1 : 0;
  });
  return count;
}

bool has_term(const Expr& sum, const Expr& term) {
  if (sum.op() == Op::Sub) return has_term(sum.arg(0), term);
  if (sum.op() == Op::Add) return has_term(sum.arg(0), term) || has_term(sum.arg(1), term);
  return same(sum, term);
}

/// Whether all that `body` does with the tile is to add to it.
bool only_adds_to(const Block& body, const Buffer& tile) {
  int additions = 0;
  visit(body, [&](const Stmt& stmt) {
    if (const auto* gemm = stmt.as<Gemm>()) {
      additions += gemm->c.buffer() == tile && gemm->clear.is_int(0) ? 1 : 0;
    } else if (const auto* reduce = stmt.as<Reduce>()) {
      const bool adds = reduce->combiner.op == Op::Add && !reduce->clear;
      additions += adds && reduce->destination.buffer() == tile ? 1 : 0;
    } else if (const auto* store = stmt.as<Store>(); store && store->target->buffer == tile) {
      additions += has_term(store->value, load(store->target)) ? 2 : 0;
    }
  });
  return additions == mentions_of(body, tile);
}

/// Empty if the loop can be split. `tiles` gets those that it adds to.
std::string obstacle_to(const Kernel& kernel, const Stmt& stmt, std::vector<Buffer>& tiles) {
  const For& loop = *stmt.as<For>();
  if (leaves_early(loop.body)) return "the loop may end early";
  for (const Buffer& written : effects_of(stmt).writes) {
    if (written->scope == Scope::Global) return "the loop writes the tensor " + written->name;
    const bool is_carried = reads_old_contents(loop.body, written);
    if (!is_carried && !is_live_after(kernel.body, stmt, written)) continue;
    if (written->scope != Scope::Fragment || !only_adds_to(loop.body, written))
      return "the loop does more to " + written->name + " than add to a fragment";
    if (written->type.bits < 32) return written->name + " has fewer than 32 bits";
    tiles.push_back(written);
  }
  return tiles.empty() ? "the loop adds to no tile" : "";
}

/// The body of the `if` that ends a block, where a kernel skips its work.
const Block* guarded_rest(const Block& block) {
  const If* branch = block.empty() ? nullptr : block.back().as<If>();
  return branch != nullptr && branch->else_body.empty() ? &branch->then_body : nullptr;
}

/// What stands before the loop must be fit to run once in each part, and again in the merge.
std::optional<Sum> find_in(const Kernel& kernel, const Block& block, std::string& obstacle) {
  std::optional<Sum> found;
  for (const Stmt& stmt : block) {
    if (stmt.kind() == StmtKind::For && contains({stmt}, is_collective)) {
      Sum sum{stmt};
      obstacle = obstacle_to(kernel, stmt, sum.tiles);
      if (obstacle.empty()) found = sum;
    } else if (const Block* rest = guarded_rest(block); rest && &stmt == &block.back() && !found) {
      return find_in(kernel, *rest, obstacle);
    }
    const auto is_tensor = [](const Buffer& each) { return each->scope == Scope::Global; };
    if (std::ranges::any_of(effects_of(stmt).writes, is_tensor)) break;
  }
  return found;
}

/// Those of the statements in `before` that `rest` needs, and then `rest`.
Block with_needed(const Block& before, Block rest) {
  for (auto stmt = before.rbegin(); stmt != before.rend(); ++stmt) {
    const Expr variable = defined_variable(*stmt);
    bool is_needed = stmt->kind() == StmtKind::Barrier || stmt->kind() == StmtKind::Assert ||
                     std::ranges::any_of(effects_of(*stmt).writes, [&](const Buffer& tile) {
                       return reads_old_contents(rest, tile);
                     });
    if (variable.defined())
      visit_exprs(rest, [&](const Expr& node) { is_needed = is_needed || same(node, variable); });
    if (is_needed) rest.insert(rest.begin(), *stmt);
  }
  return rest;
}

/// `instead` gives what replaces the loop and the statements after it, which it is handed.
Block replaced(const Block& block, const Stmt& loop,
               const std::function<Block(const Block&)>& instead) {
  const auto place = std::ranges::find(block, loop.identity(), &Stmt::identity);
  if (place == block.end()) {
    const If guard{block.back().as<If>()->condition, replaced(*guarded_rest(block), loop, instead)};
    return with_needed({block.begin(), block.end() - 1}, {block.back().with(guard)});
  }
  return with_needed({block.begin(), place}, instead({place + 1, block.end()}));
}

Block joined(Block first, const Block& second) {
  append(first, second);
  return first;
}

/// The trips of the loop that fall to one of the parts.
Block share_of(const Stmt& stmt, const Expr& part, int parts) {
  const For& loop = *stmt.as<For>();
  const Expr trips = variable("trips", loop.extent.type());
  const Expr share = ceil_div(trips, parts);
  const Expr first = cast(loop.variable.type(), part * share);
  return {stmt.with(Let{trips, loop.extent}),
          stmt.with(For{loop.variable, minimum(share, trips - first),
                        substitute(loop.body, {{loop.variable, first + loop.variable}}), loop.kind,
                        loop.stages})};
}

/// Integers wrap.
Expr plus(const Expr& a, const Expr& b) {
  if (a.type().is_float()) return a + b;
  const DataType bits = DataType::unsigned_integer(a.type().bits);
  return cast(a.type(), cast(bits, a) + cast(bits, b));
}

}  // namespace

std::optional<Sum> find_sum(const Kernel& kernel, std::string* obstacle) {
  std::string reason = "no loop of tile operations comes before the kernel's first store";
  std::optional<Sum> found;
  const auto has_effect = [](const Stmt& stmt) {
    const StmtKind kind = stmt.kind();
    return kind == StmtKind::Print || kind == StmtKind::Extern || kind == StmtKind::Issue ||
           kind == StmtKind::Threads;
  };
  const auto is_barrier = [](const Buffer& tile) { return !tile->arrivals.empty(); };
  if (contains(kernel.body, has_effect) || kernel.launch.cluster > 1 ||
      std::ranges::any_of(kernel.buffers, is_barrier)) {
    reason = "the kernel prints, calls external code or schedules its own threads";
  } else {
    found = find_in(kernel, kernel.body, reason);
  }
  if (!found && obstacle != nullptr) *obstacle = reason;
  return found;
}

std::pair<Kernel, Kernel> split_sum(Function& function, const Kernel& kernel, const Sum& sum,
                                    int parts) {
  // So many loads of a thread are under way at once.
  constexpr int kPartsAtOnce = 32;
  const Stmt& at = sum.loop;
  const Expr& z = kernel.block[2];
  const Expr part = variable("part");

  Block cleared;
  Block stored;
  Block added;
  for (const Buffer& tile : sum.tiles) {
    std::vector<Expr> shape{maximum(kernel.grid[2], 0) * parts, maximum(kernel.grid[1], 0),
                            maximum(kernel.grid[0], 0)};
    shape.insert(shape.end(), tile->shape.begin(), tile->shape.end());
    const Buffer partial =
        function.workspaces.emplace_back(make_buffer({.name = tile->name + "_parts",
                                                      .type = tile->type,
                                                      .shape = shape,
                                                      .location = at.location()}));
    const auto place = [&](const Expr& which, std::vector<Expr> point) {
      point.insert(point.begin(), {z * parts + which, kernel.block[1], kernel.block[0]});
      return address(partial, point);
    };
    cleared.push_back(at.with(Fill{Region::whole(tile), int_constant(tile->type, 0)}));
    stored.push_back(parallel_loop(at.location(), static_shape(tile), [&](const auto& point) {
      return Block{at.with(Store{place(part, point), load(tile, point)})};
    }));
    for (int first = 0; first < parts; first += kPartsAtOnce) {
      added.push_back(parallel_loop(at.location(), static_shape(tile), [&](const auto& point) {
        Expr total = load(tile, point);
        for (int which = first; which < std::min(first + kPartsAtOnce, parts); ++which)
          total = plus(total, load(place(which, point)));
        return Block{at.with(Store{address(tile, point), total})};
      }));
    }
  }

  const Block shared = joined(joined(cleared, share_of(at, part, parts)), stored);
  Kernel summing = kernel;
  summing.block[2] = variable("z_and_part");
  summing.grid[2] = maximum(kernel.grid[2], 0) * parts;
  summing.body = {at.with(Let{z, cast(z.type(), summing.block[2] / parts)}),
                  at.with(Let{part, summing.block[2] % parts})};
  append(summing.body, replaced(kernel.body, at, [&](const Block&) { return shared; }));

  Kernel merging = kernel;
  merging.name += "_merge";
  merging.is_auxiliary = true;
  merging.order = {};
  merging.plan = {};
  merging.body = replaced(kernel.body, at, [&](const Block& rest) { return joined(added, rest); });
  for (Kernel* each : {&summing, &merging}) drop_unused_tiles(*each);
  return {summing, merging};
}

Kernel split_sum_in_cluster(Kernel kernel, const Sum& sum, int parts) {
  const Stmt& at = sum.loop;
  const Expr part = variable("part");
  const auto issue = [&](const std::string& name, std::vector<Expr> operands = {}) {
    return at.with(Issue{instruction_named(name), std::move(operands)});
  };
  Block cleared;
  Block sent;
  Block added;
  for (const Buffer& tile : sum.tiles) {
    const Shape shape = static_shape(tile);
    Shape of_all = shape;
    of_all.insert(of_all.begin(), parts - 1);
    const Buffer inbox =
        kernel.allocate(tile->name + "_parts", tile->type, Scope::Shared, of_all, at.location());
    const Expr held = address(kernel.allocate("sum", tile->type, Scope::Local, {1}), {0});
    const auto place = [&](const Expr& which, std::vector<Expr> point) {
      point.insert(point.begin(), which - 1);
      return address(inbox, point);
    };
    cleared.push_back(parallel_loop(at.location(), shape, [&](const auto& point) {
      const Expr start = select(eq(part, 0), load(tile, point), int_constant(tile->type, 0));
      return Block{at.with(Store{address(tile, point), start})};
    }));
    sent.push_back(parallel_loop(at.location(), shape, [&](const auto& point) {
      return Block{at.with(Store{held, load(tile, point)}),
                   issue("cluster.store." + std::to_string(tile->type.bytes()),
                         {place(part, point), held, 0})};
    }));
    added.push_back(parallel_loop(at.location(), shape, [&](const auto& point) {
      Expr total = load(tile, point);
      for (int which = 1; which < parts; ++which) total = plus(total, load(place(which, point)));
      return Block{at.with(Store{address(tile, point), total})};
    }));
  }
  // A block's memory may be written only once the block is known to have started.
  const Block summed =
      joined(joined(cleared, share_of(at, part, parts)),
             {issue("cluster.meet"), at.with(If{part > 0, sent}), issue("cluster.sync")});
  const Expr x = std::exchange(kernel.block[0], variable("x_and_part"));
  kernel.grid[0] = maximum(kernel.grid[0], 0) * parts;
  kernel.launch.cluster = parts;
  kernel.body = joined({at.with(Let{x, cast(x.type(), kernel.block[0] / parts)}),
                        at.with(Let{part, kernel.block[0] % parts})},
                       replaced(kernel.body, at, [&](const Block& rest) {
                         return joined(summed, {at.with(If{eq(part, 0), joined(added, rest)})});
                       }));
  return kernel;
}

std::optional<Kernel> cut_off_head(Kernel& kernel, int tail) {
  const std::optional<int64_t> x = kernel.grid[0].as_int();
  const std::optional<int64_t> y = kernel.grid[1].as_int();
  if (!x || !y || tail >= std::max(*x, *y)) return std::nullopt;
  const int axis = tail_axis(*x, *y);
  Kernel head = kernel;
  head.grid[axis] = int_constant(kernel.grid[axis].type(), std::max(*x, *y) - tail);
  kernel.name += "_tail";
  kernel.is_auxiliary = true;
  kernel.grid[axis] = int_constant(kernel.grid[axis].type(), tail);
  const Expr block = std::exchange(kernel.block[axis], variable("in_tail"));
  const Expr place = cast(block.type(), head.grid[axis] + kernel.block[axis]);
  kernel.body.insert(kernel.body.begin(), Stmt(kernel.location, Let{block, place}));
  return head;
}

}  // namespace smalti
