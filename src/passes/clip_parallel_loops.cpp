#include <fmt/format.h>

#include <algorithm>

#include "ir/printer.h"
#include "ir/walk.h"
#include "passes/canonical.h"

namespace smalti {

Function clip_parallel_loops(const Function& function) {
  Function result = function;
  const auto clip = [&](const Stmt& stmt, Block& out) {
    const auto* loop = stmt.as<Parallel>();
    const auto* store = loop != nullptr && loop->body.size() == 1 && !loop->layout
                            ? loop->body[0].as<Store>()
                            : nullptr;
    if (store == nullptr || store->target->buffer->scope != Scope::Fragment ||
        !std::ranges::equal(store->target->args, loop->variables, same)) {
      return out.push_back(stmt);
    }
    const Buffer& fragment = store->target->buffer;
    const Shape shape = static_shape(fragment);
    Parallel clipped = *loop;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const int64_t extent = loop->extents[axis].as_int().value_or(0);
      if (extent <= shape[axis]) continue;
      clipped.extents[axis] = int_constant(loop->extents[axis].type(), shape[axis]);
      result.notes.push_back(
          {stmt.location(),
           fmt::format("the loop counts to {}, and stops at the end of axis {} of {} ({})", extent,
                       axis, fragment->name, shape_text(shape)),
           true});
    }
    out.push_back(stmt.with(clipped));
  };
  for (Kernel& kernel : result.kernels) kernel.body = rewrite(kernel.body, clip);
  return result;
}

}  // namespace smalti
