// Shares a product between the tensor cores and the CUDA cores, along k. That pays where k is not a
// multiple of the tensor cores' step, and the whole product would otherwise be scalar. Needs
// `normalise`.
//
//   gemm(a, b, c) with k = 72   ->   gemm(a[:, :64], b[:64, :], c)
//                                    parallel i, j: c[i, j] += a[i, 64] × b[64, j] + ...
#include <fmt/format.h>

#include "cuda/passes.h"
#include "ir/printer.h"
#include "passes/tile_loops.h"
#include "tessellate/thread_covers.h"

namespace smalti::cuda {
namespace {

using tessellate::kK;

/// The piece's part of one sum.
Block add_products(const Stmt& stmt, const tessellate::Piece& piece, const Expr& i, const Expr& j,
                   Kernel& kernel) {
  const Gemm& gemm = *stmt.as<Gemm>();
  const Instruction& entry = *piece.match.instruction;
  const DataType sum = entry.operands[0].type;
  const auto a = [&](int64_t k) { return load(gemm.a.at(i, k, gemm.transpose_a)); };
  const auto b = [&](int64_t k) { return load(gemm.b.at(k, j, gemm.transpose_b)); };
  const Expr target = gemm.c.at(i, j, false);
  const int64_t end = piece.origin[kK] + piece.extents[kK];
  Expr total = cast(sum, load(target));
  Block body;
  if (entry.spelling.empty()) {
    for (int64_t k = piece.origin[kK]; k < end; ++k)
      total = total + cast(sum, a(k)) * cast(sum, b(k));
  } else {
    const Handle<Instruction>& on_words = instruction_named(entry.spelling);
    const Operand& result = on_words->operands[0];
    const int bits = gemm.a.type().bits;
    const auto word = [&](const std::function<Expr(int64_t)>& part, int64_t first) {
      Expr all = int_constant(kUInt32, 0);
      for (int64_t k = 0; k < entry.space[kK]; ++k) {
        all = all | cast(kUInt32, reinterpret(DataType::unsigned_integer(bits), part(first + k)))
                        << int_constant(kUInt32, k * bits);
      }
      return all;
    };
    const Buffer parts =
        kernel.allocate("parts", result.type, Scope::Local, {result.count}, stmt.location());
    for (int64_t k = piece.origin[kK]; k < end; k += entry.space[kK]) {
      const Expr before = k == piece.origin[kK] ? int_constant(kUInt32, 0)
                                                : load(make_view(parts, kUInt32, {1}), {0});
      body.push_back(
          stmt.with(Issue{on_words, {address(parts, {0}), word(a, k), word(b, k), before}}));
    }
    for (int part = 0; part < result.count; ++part) total = total + cast(sum, load(parts, {part}));
  }
  body.push_back(stmt.with(Store{target, cast(gemm.c.type(), total)}));
  return body;
}

}  // namespace

void cover_products(Lowering& state) {
  state.rewrite([&](const Stmt& stmt, const Site& site, Block& out) {
    out.push_back(stmt);
    const auto* gemm = stmt.as<Gemm>();
    // A narrow c would be rounded twice, and a fragment's factors are in other threads.
    if (gemm == nullptr || gemm->self_timed || gemm->is_sparse() || gemm->c.type().bits < 32 ||
        gemm->c.scope() != Scope::Fragment || gemm->a.scope() != Scope::Shared ||
        gemm->b.scope() != Scope::Shared || !site.has_whole(state.machine.warp_size))
      return;
    const Shape extents{gemm->m(), gemm->n(), gemm->k()};
    std::vector<tessellate::Cover> candidates = tessellate::depth_covers(
        tessellate::product_task(extents, gemm->c.type(), gemm->a.type(), gemm->b.type()),
        state.machine, state.options.fast_math);
    if (candidates.empty()) return;
    const Handle<tessellate::Cover> cover =
        tessellate::choose(std::move(candidates), state.options);
    const std::vector<tessellate::Piece>& pieces = cover->patches[0].pieces;
    if (pieces.size() == 1) return;
    state.notes.push_back(tessellate::explanation(
        stmt.location(), fmt::format("the {} product is shared along k:", shape_text(extents)),
        cover));
    const auto first_steps = [&](const Region& region, bool k_is_last) {
      return region.slice(region.buffer()->rank() - (k_is_last ? 1 : 2), 0, pieces[0].extents[kK]);
    };
    Gemm main = *gemm;
    main.a = first_steps(gemm->a, !gemm->transpose_a);
    main.b = first_steps(gemm->b, gemm->transpose_b);
    out.back() = stmt.with(main);
    out.push_back(
        parallel_loop(stmt.location(), {gemm->m(), gemm->n()}, [&](const std::vector<Expr>& point) {
          return add_products(stmt, pieces[1], point[0], point[1], state.kernel);
        }));
  });
}

}  // namespace smalti::cuda
