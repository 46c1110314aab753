#include "cpu/call_microkernels.h"

#include <map>

#include "cpu/microkernel.h"
#include "cpu/tile_layout.h"
#include "ir/walk.h"

namespace smalti::cpu {
namespace {

/// `count` pieces of `size`, from `start` on.
struct Run {
  int64_t start = 0;
  int64_t count = 0;
  int64_t size = 0;
};

/// Pieces of `size`, then what is left.
std::vector<Run> whole_then_rest(int64_t extent, int64_t size) {
  return {{0, extent / size, size},
          {extent / size * size, extent % size > 0 ? 1 : 0, extent % size}};
}

/// Pieces of at most `size` that differ by at most one: a block of few rows has too few sums to
/// hide the instruction's latency.
std::vector<Run> even_pieces(int64_t extent, int64_t size) {
  const int64_t count = ceil_div(extent, size);
  const int64_t small = extent / count;
  const int64_t large = extent % count;
  return {{0, large, small + 1}, {large * (small + 1), count - large, small}};
}

Expr corner(const Region& region, const Expr& row, const Expr& column, bool transposed) {
  std::vector<Expr> offsets(region.extents.size(), 0);
  offsets.rbegin()[1] = transposed ? column : row;
  offsets.back() = transposed ? row : column;
  return region.at(offsets);
}

void cover(const Stmt& stmt, const Kernel& kernel, const Target& target, const Expr& lookahead,
           std::map<std::string, std::string>& sources, Block& out) {
  const Gemm& gemm = *stmt.as<Gemm>();
  const Buffer& a = gemm.a.buffer();
  const Buffer& c = gemm.c.buffer();
  const int64_t b_width = static_shape(gemm.b.buffer()).rbegin()[gemm.transpose_b ? 1 : 0];
  const RegisterBlock block = register_block(*gemm.instruction, b_width, target);
  Microkernel microkernel{.instruction = gemm.instruction,
                          .k = gemm.k(),
                          .a_pitch = pitch_of(a, a->rank() - (gemm.transpose_a ? 1 : 2), kernel),
                          .c_pitch = pitch_of(c, c->rank() - 2, kernel),
                          .panel_width = block.columns};
  const auto cut_rows = uses_tile_registers(*gemm.instruction) ? whole_then_rest : even_pieces;
  for (const Run& rows : cut_rows(gemm.m(), block.rows)) {
    if (rows.count == 0) continue;
    const Expr strip = variable("strip");
    const Expr i = strip * rows.size + rows.start;
    Block calls;
    for (const Run& columns : whole_then_rest(gemm.n(), block.columns)) {
      if (columns.count == 0) continue;
      const Expr panel = variable("panel");
      const Expr j = panel * columns.size + columns.start;
      microkernel.m = rows.size;
      microkernel.n = columns.size;
      sources[microkernel.name()] = microkernel.source();
      const Extern call{
          microkernel.name(),
          {lookahead, corner(gemm.c, i, j, false), corner(gemm.a, i, 0, gemm.transpose_a),
           corner(gemm.b, 0, j, gemm.transpose_b), gemm.clear}};
      calls.push_back(stmt.with(For{panel, columns.count, {stmt.with(call)}, LoopKind::Rolled}));
    }
    out.push_back(stmt.with(For{strip, rows.count, std::move(calls), LoopKind::Rolled}));
  }
}

}  // namespace

Function call_microkernels(const Function& function, const Target& target) {
  Function result = function;
  std::map<std::string, std::string> sources;
  for (Kernel& kernel : result.kernels) {
    kernel.imported_source.clear();
    if (!contains(kernel.body, [](const Stmt& stmt) { return stmt.kind() == StmtKind::Gemm; }))
      continue;
    const Expr lookahead =
        address(kernel.allocate("lookahead", kInt64, Scope::Fragment, {kLookaheadWords}), {0});
    bool uses_tiles = false;
    kernel.body = rewrite(kernel.body, [&](const Stmt& stmt, Block& out) {
      const auto* gemm = stmt.as<Gemm>();
      if (gemm == nullptr) return out.push_back(stmt);
      uses_tiles = uses_tiles || uses_tile_registers(*gemm->instruction);
      cover(stmt, kernel, target, lookahead, sources, out);
    });
    kernel.body.insert(kernel.body.begin(),
                       Stmt(kernel.location, Store{lookahead, int_constant(kInt64, 0)}));
    if (!uses_tiles) continue;
    sources["configure_tiles"] = tile_register_source();
    kernel.body.insert(kernel.body.begin(), Stmt(kernel.location, Extern{"configure_tiles"}));
    kernel.body.emplace_back(kernel.location, Extern{"release_tiles"});
  }
  // The kernels are printed into one file, so the first can import for all.
  for (const auto& [name, source] : sources) result.kernels.front().imported_source += source;
  return result;
}

}  // namespace smalti::cpu
