#include "passes/kept_values.h"

#include <algorithm>
#include <utility>

#include "ir/builder.h"
#include "passes/access.h"

namespace smalti {

bool is_grid_barrier(const Stmt& stmt) {
  const auto* call = stmt.as<Extern>();
  return call != nullptr && call->function == kGridBarrier;
}

Keeper::Keeper(Function& function, const Kernel& kernel, Stmt barrier)
    : function_(function),
      kernel_(kernel),
      barrier_(std::move(barrier)),
      variance_(kernel),
      written_(written_tensors(function, kernel)) {}

bool Keeper::can_repeat(const Stmt& stmt) const {
  const StmtKind kind = stmt.kind();
  return (kind == StmtKind::Let || kind == StmtKind::Store || kind == StmtKind::Fill) &&
         std::ranges::none_of(effects_of(stmt).reads, [&](const Buffer& read) {
           return read->scope != Scope::Global || written_.contains(read);
         });
}

Region Keeper::storage(const std::string& name, DataType type, const Shape& shape,
                       bool per_thread) {
  Expr blocks = int_constant(kInt64, 1);
  Expr block = int_constant(kInt64, 0);
  for (size_t axis = 0; axis < kernel_.grid.size(); ++axis) {
    block = block + blocks * kernel_.block[axis];
    blocks = blocks * maximum(kernel_.grid[axis], 0);
  }
  std::vector<Expr> sizes{blocks, per_thread ? kernel_.threads : 1};
  std::vector<Expr> origin{block, per_thread ? kernel_.thread : Expr(0)};
  Shape extents{1, 1};
  for (const int64_t extent : shape) {
    sizes.emplace_back(extent);
    origin.emplace_back(0);
    extents.push_back(extent);
  }
  const Buffer& workspace = function_.workspaces.emplace_back(make_buffer(
      {.name = name + kKeptSuffix, .type = type, .shape = sizes, .location = barrier_.location()}));
  function_.notes.push_back(
      {barrier_.location(), name + " is kept in global memory across T.sync_grid"});
  return {address(workspace, origin), extents};
}

Stmt Keeper::saving(const Stmt& stmt, bool per_thread) const {
  return per_thread ? stmt : barrier_.with(If{eq(kernel_.thread, 0), {stmt}});
}

Keeper::Kept Keeper::keep(const Expr& variable) {
  const bool varies = variance_.varies(variable);
  const Expr place = storage(variable->name, variable.type(), {}, varies).origin;
  return {saving(barrier_.with(Store{place, variable}), varies),
          barrier_.with(Let{variable, load(place)})};
}

Keeper::Kept Keeper::keep(const Buffer& tile) {
  if (!tile->arrivals.empty()) {
    throw CompileError(barrier_.location(), tile->name + " is used on both sides of T.sync_grid",
                       "Allocate a barrier for each side.");
  }
  const Shape shape = static_shape(tile);
  if (tile->scope != Scope::Local) {
    const Region place = storage(tile->name, tile->type, shape, false);
    return {barrier_.with(Copy{Region::whole(tile), place}),
            barrier_.with(Copy{place, Region::whole(tile)})};
  }
  const bool varies = variance_.varies(tile);
  const Region place = storage(tile->name, tile->type, shape, varies);
  const auto each_element = [&](const Region& from, const Region& to) {
    const Shape extents = from.long_extents();
    std::vector<Expr> point(extents.size());
    std::ranges::generate(point, [] { return variable("i"); });
    Stmt nest = barrier_.with(Store{to.at_long(point), load(from.at_long(point))});
    for (size_t axis = point.size(); axis-- > 0;) {
      nest = barrier_.with(For{point[axis], extents[axis], {nest}, LoopKind::Unrolled});
    }
    return nest;
  };
  return {saving(each_element(Region::whole(tile), place), varies),
          each_element(place, Region::whole(tile))};
}

}  // namespace smalti
