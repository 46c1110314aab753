#include "cuda/pipeline/tile_loads.h"

#include <algorithm>

#include "ir/walk.h"
#include "passes/access.h"

namespace smalti::cuda {
namespace {

/// The block's last statement, if only Lets stand before it.
const Stmt* after_lets(const Block& block) {
  const auto is_let = [](const Stmt& each) { return each.kind() == StmtKind::Let; };
  return !block.empty() && std::all_of(block.begin(), block.end() - 1, is_let) ? &block.back()
                                                                               : nullptr;
}

}  // namespace

bool only_loads(const Expr& value) {
  if (value.op() != Op::Select)
    return value.op() == Op::Load && value->buffer->scope == Scope::Global;
  const auto is_plain = [](const Expr& side) {
    return side.op() == Op::Constant || only_loads(side);
  };
  return is_plain(value.arg(1)) && is_plain(value.arg(2)) &&
         (value.arg(1)->reads_memory || value.arg(2)->reads_memory);
}

Buffer loaded_tile(const Stmt& stmt) {
  if (const auto* copy = stmt.as<Copy>()) {
    const bool is_free = copy->path == CopyPath::Any || copy->path == CopyPath::NoTensorMap;
    const bool loads =
        copy->source.scope() == Scope::Global && copy->destination.scope() == Scope::Shared;
    return is_free && loads && !copy->combine ? copy->destination.buffer() : nullptr;
  }
  if (const auto* branch = stmt.as<If>()) {
    const Stmt* first = after_lets(branch->then_body);
    const Stmt* second = after_lets(branch->else_body);
    const Buffer tile = first != nullptr && second != nullptr ? loaded_tile(*first) : nullptr;
    return tile && loaded_tile(*second) == tile ? tile : nullptr;
  }
  const auto* gather = stmt.as<Parallel>();
  const Stmt* last = gather != nullptr && !gather->is_async ? after_lets(gather->body) : nullptr;
  const Store* store = last != nullptr ? last->as<Store>() : nullptr;
  if (store == nullptr || store->target->buffer->scope != Scope::Shared ||
      !only_loads(store->value) ||
      effects_of(stmt).reads.contains(storage_of(store->target->buffer))) {
    return nullptr;
  }
  return store->target->buffer;
}

Block as_async(const Block& loads) {
  return rewrite(loads, [](const Stmt& stmt, Block& out) {
    out.push_back(stmt);
    if (stmt.kind() == StmtKind::Copy) {
      Copy copy = *stmt.as<Copy>();
      copy.path = CopyPath::Async;
      out.back() = stmt.with(copy);
    } else if (stmt.kind() == StmtKind::Parallel) {
      Parallel gather = *stmt.as<Parallel>();
      gather.is_async = true;
      out.back() = stmt.with(gather);
    }
  });
}

}  // namespace smalti::cuda
