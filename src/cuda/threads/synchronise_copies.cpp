// On a machine without cp.async, makes the program's own asynchronous copies complete at once,
// which is one of the orders that they allow. Nothing is then left to commit or wait for, nor is
// it in a kernel whose loads all proved too narrow for cp.async. Needs flat buffers.
//
//   cp.async(a[i], A[j], valid); commit; wait   ->   if valid == 16: move(a[i], A[j]) else: ...
#include <fmt/format.h>

#include "cuda/passes.h"
#include "ir/walk.h"

namespace smalti::cuda {
namespace {

Stmt plain_copy(const Stmt& stmt, const Issue& copy) {
  const Expr& to = copy.operands[0];
  const Expr& from = copy.operands[1];
  const Expr& valid = copy.operands[2];
  const DataType type = from->buffer->type;
  const int bytes = copy.instruction->bytes;
  const int held = to->buffer->type.bytes();
  const Buffer tile = make_view(to->buffer, type, {to->buffer->shape[0] * held / type.bytes()});
  const Block edge = unrolled(stmt.location(), "lane", bytes / type.bytes(), [&](const Expr& lane) {
    const Expr value = select(lane * type.bytes() < valid, load(from->buffer, {from.arg(0) + lane}),
                              constant({type, 0}));
    return Block{stmt.with(Store{address(tile, {to.arg(0) * held / type.bytes() + lane}), value})};
  });
  const Stmt whole = issue(stmt.location(), fmt::format("move.{}", bytes), {to, from});
  return stmt.with(If{eq(valid, bytes), {whole}, edge});
}

}  // namespace

void synchronise_copies(Lowering& state) {
  const auto may_copy = [](const Stmt& stmt) {
    return as_issue(stmt, Meaning::AsyncCopy) != nullptr || stmt.kind() == StmtKind::Extern;
  };
  const bool can_copy = state.machine.offers(Meaning::AsyncCopy);
  // ptxas moves no load past a commit, even one of nothing.
  if (can_copy && contains(state.kernel.body, may_copy)) return;
  state.kernel.body = rewrite(state.kernel.body, [&](const Stmt& stmt, Block& out) {
    if (const Issue* copy = as_issue(stmt, Meaning::AsyncCopy)) {
      out.push_back(plain_copy(stmt, *copy));
    } else if (as_issue(stmt, Meaning::AsyncCommit) != nullptr) {
      if (can_copy) return;
      state.note(stmt.location(),
                 "the target has no cp.async, so these copies do not overlap the work after them");
    } else if (as_issue(stmt, Meaning::AsyncWait) == nullptr) {
      out.push_back(stmt);
    }
  });
}

}  // namespace smalti::cuda
