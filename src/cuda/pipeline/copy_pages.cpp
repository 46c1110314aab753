// States a pipelined load through a page table as one Copy for each page, side by side, which is
// the form that TMA and the pipeline take. A program may write it as a loop of copies, or as a
// gather whose rows are contiguous within a page.
//
//   parallel i, d: k[i, d] = K[table[i // 16], i % 16, d]
//     ->   p0 = table[0]; p1 = table[1]; copy(K[p0], k[0:16]); copy(K[p1], k[16:32])
#include <algorithm>
#include <utility>

#include "cuda/passes.h"
#include "cuda/pipeline/tile_loads.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/simplify.h"
#include "passes/variance.h"
#include "plan/rules.h"

namespace smalti::cuda {
namespace {

constexpr int64_t kMostPages = 16;
/// A swizzle's period. TMA cannot start inside one.
constexpr int64_t kFewestRows = 8;

/// A loop whose steps each copy a part of one tile, written out.
std::optional<Block> written_out(const Stmt& stmt, Analyzer& analyzer) {
  const auto* loop = stmt.as<For>();
  if (loop == nullptr || loop->extent.as_int().value_or(kMostPages + 1) > kMostPages ||
      loop->body.empty() || loop->stages > 0) {
    return std::nullopt;
  }
  const auto* copy = loop->body.back().as<Copy>();
  const auto is_let = [](const Stmt& each) { return each.kind() == StmtKind::Let; };
  if (copy == nullptr || !loaded_tile(loop->body.back()) ||
      !uses(copy->destination.origin, loop->variable) ||
      !std::all_of(loop->body.begin(), loop->body.end() - 1, is_let)) {
    return std::nullopt;
  }
  Block steps;
  for (int64_t step = 0; step < *loop->extent.as_int(); ++step) {
    const Expr value = int_constant(loop->variable.type(), step);
    append(steps, duplicate(substitute(loop->body, {{loop->variable, value}})));
  }
  return simplify(steps, analyzer);
}

/// The part of the tensor that `rows` rows of the gather read, from row `first` on.
std::optional<Region> page_of(const Parallel& loop, const Expr& element, int64_t first,
                              int64_t rows, Analyzer& analyzer) {
  const Analyzer::Scope scope(analyzer);
  const Expr row = variable("row");
  const Expr& column = loop.variables[1];
  analyzer.bind_range(row, rows);
  analyzer.bind_range(column, loop.extents[1]);
  const Expr page = analyzer.simplify(substitute(element, {{loop.variables[0], row + first}}));
  Shape extents(page->args.size(), 1);
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    const bool is_last = axis + 1 == extents.size();
    const auto down = slope(page.arg(axis), row);
    if (slope(page.arg(axis), column) != (is_last ? 1 : 0) || (down != 0 && (down != 1 || is_last)))
      return std::nullopt;
    extents[axis] = is_last ? *loop.extents[1].as_int() : down == 1 ? rows : 1;
  }
  if (product(extents) != rows * extents.back()) return std::nullopt;
  const Expr origin = substitute(address(page->buffer, page->args), {{row, 0}, {column, 0}});
  return Region{origin, extents};
}

std::optional<Block> as_pages(const Stmt& stmt, const Kernel& kernel, Analyzer& analyzer) {
  const auto* loop = stmt.as<Parallel>();
  if (loop == nullptr || loop->layout || loop->variables.size() != 2 || !loaded_tile(stmt))
    return std::nullopt;
  Store store = *loop->body.back().as<Store>();
  for (auto each = loop->body.rbegin() + 1; each != loop->body.rend(); ++each)
    store.value = substitute(store.value, {{each->as<Let>()->variable, each->as<Let>()->value}});
  const Buffer& tile = store.target->buffer;
  const auto reads_table = [](const Expr& index) { return index->reads_memory; };
  if (store.value.op() != Op::Load || std::ranges::none_of(store.value->args, reads_table) ||
      !std::ranges::equal(store.target->args, loop->variables, same) ||
      !std::ranges::equal(tile->shape, loop->extents, same)) {
    return std::nullopt;
  }
  const int64_t height = static_shape(tile)[0];
  for (int64_t rows = height; rows % kFewestRows == 0 && rows * kMostPages >= height; rows /= 2) {
    Block copies;
    int64_t first = 0;
    for (; first < height; first += rows) {
      std::optional<Region> page = page_of(*loop, store.value, first, rows, analyzer);
      if (!page || Variance(kernel).varies(page->origin)) break;
      std::vector<Expr> indices = page->origin->args;
      for (Expr& index : indices) {
        if (!reads_table(index)) continue;
        const Expr name = variable("page", index.type());
        copies.push_back(stmt.with(Let{name, std::exchange(index, name)}));
      }
      page->origin = with_args(page->origin, indices);
      copies.push_back(stmt.with(Copy{*page, Region::whole(tile).slice(0, first, rows)}));
    }
    if (first == height) return copies;
  }
  return std::nullopt;
}

/// Puts the Lets that stand between copies into one tile before the first of them.
Block with_copies_together(Block block) {
  const auto tile_at = [&](size_t i) {
    return block[i].kind() == StmtKind::Copy ? loaded_tile(block[i]) : nullptr;
  };
  for (size_t first = 0; first < block.size(); ++first) {
    const Buffer tile = tile_at(first);
    for (size_t end = first + 1, next = end; tile && next < block.size(); ++next) {
      if (block[next].kind() == StmtKind::Let && !effects_of(block[next]).touches(tile)) continue;
      if (tile_at(next) != tile) break;
      const auto at = [&](size_t i) { return block.begin() + static_cast<ptrdiff_t>(i); };
      std::rotate(at(first), at(end), at(next));
      first += next - end;
      end = next + 1;
    }
  }
  return block;
}

Block in_pages(const Block& block, const Kernel& kernel, bool is_pipelined, bool has_tma,
               Analyzer& analyzer) {
  const Analyzer::Scope scope(analyzer);
  Block out;
  for (const Stmt& stmt : block) {
    std::optional<Block> pages = is_pipelined ? written_out(stmt, analyzer) : std::nullopt;
    if (!pages && is_pipelined && has_tma) pages = as_pages(stmt, kernel, analyzer);
    if (pages) {
      append(out, *pages);
      continue;
    }
    const auto* loop = stmt.as<For>();
    const bool inside = is_pipelined || (loop != nullptr && loop->stages > 0);
    out.push_back(map_bodies_in_context(stmt, analyzer, [&](const Block& body) {
      return stmt.kind() == StmtKind::Parallel ? body
                                               : in_pages(body, kernel, inside, has_tma, analyzer);
    }));
    if (stmt.kind() == StmtKind::Let) analyzer.enter(stmt);
  }
  return is_pipelined ? with_copies_together(out) : out;
}

}  // namespace

void copy_pages(Lowering& state) {
  Analyzer analyzer(state.function, state.kernel);
  const bool has_tma =
      plan::allows_producer(state.machine, state.options) && state.kernel.plan.producer != false &&
      contains(state.kernel.body, [](const Stmt& stmt) { return as_async_gemm(stmt) != nullptr; });
  state.kernel.body = in_pages(state.kernel.body, state.kernel, false, has_tma, analyzer);
}

}  // namespace smalti::cuda
