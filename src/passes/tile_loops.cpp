#include "passes/tile_loops.h"

#include "ir/walk.h"

namespace smalti {

Stmt parallel_loop(const SourceLocation& location, const Shape& extents,
                   const std::function<Block(const std::vector<Expr>&)>& body) {
  Parallel loop{.extents = to_exprs(extents)};
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    loop.variables.push_back(variable(std::string(1, static_cast<char>('i' + axis % 8))));
  }
  loop.body = body(loop.variables);
  if (extents.empty()) {
    loop.variables = {variable("i")};
    loop.extents = {1};
  }
  return {location, std::move(loop)};
}

Stmt as_parallel_loop(const Stmt& stmt) {
  const auto* copy = stmt.as<Copy>();
  const Region& destination = copy != nullptr ? copy->destination : stmt.as<Fill>()->destination;
  return parallel_loop(
      stmt.location(), destination.long_extents(), [&](const std::vector<Expr>& point) -> Block {
        const Expr target = destination.at_long(point);
        if (copy == nullptr) return {stmt.with(Store{target, stmt.as<Fill>()->value})};
        const Expr value = cast(destination.type(), load(copy->source.at_long(point)));
        if (copy->combine) return {stmt.with(Atomic{*copy->combine, target, value})};
        return {stmt.with(Store{target, value})};
      });
}

Stmt as_serial_loops(const Stmt& parallel, LoopKind kind) {
  const Parallel& loop = *parallel.as<Parallel>();
  Block body = loop.body;
  for (size_t axis = loop.variables.size(); axis-- > 0;) {
    body = {parallel.with(For{loop.variables[axis], loop.extents[axis], std::move(body), kind})};
  }
  return body[0];
}

}  // namespace smalti
