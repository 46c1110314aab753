#include "cpu/plan_gemms.h"

#include <fmt/format.h>

#include <algorithm>

#include "arith/analyzer.h"
#include "cpu/tile_layout.h"
#include "ir/printer.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "tessellate/register_covers.h"
#include "tessellate/trip.h"

namespace smalti::cpu {
namespace {

using tessellate::k_group;
using tessellate::kM;
using tessellate::panel_width;

DataType sum_type(const Gemm& gemm) {
  const DataType c = gemm.c.type();
  if (!c.is_float()) return c.bits > 32 ? kInt64 : kInt32;
  return std::max({c.bits, gemm.a.type().bits, gemm.b.type().bits}) > 32 ? kFloat64 : kFloat32;
}

/// The multiple of rows that a and c must have room for.
int64_t row_multiple(const tessellate::Cover& cover) {
  const tessellate::Piece& last = cover.patches.back().pieces.back();
  return last.extents[kM] % last.match.shape[kM] == 0 ? 1 : last.match.shape[kM];
}

class Planner {
 public:
  Planner(Function& function, Kernel& kernel, const Target& target)
      : function_(function), kernel_(kernel), target_(target), analyzer_(function, kernel) {
    visit(kernel.body, [&](const Stmt& stmt) {
      const Stmt alone = map_bodies(stmt, [](const Block&) { return Block{}; });
      visit_exprs({alone}, [&](const Expr& node) {
        if (node->buffer && node->buffer->base) fixed_.insert(node->buffer->base);
      });
      if (const auto* gemm = stmt.as<Gemm>()) {
        read_by_rows_.insert(gemm->c.buffer());
      } else {
        read_by_rows_.merge(effects_of(alone).reads);
      }
      if (const auto* atomic = stmt.as<Atomic>()) fixed_.insert(atomic->target->buffer);
      const auto* copy = stmt.as<Copy>();
      if (copy != nullptr && copy->combine) fixed_.insert(copy->destination.buffer());
    });
  }

  void run() {
    kernel_.body = rewrite_in_context(kernel_.body, analyzer_, [&](const Stmt& stmt, Block& out) {
      if (stmt.kind() == StmtKind::Gemm) return plan(stmt, out);
      out.push_back(stmt);
    });
  }

 private:
  /// What a microkernel needs of an operand.
  struct Demand {
    DataType type;
    bool k_is_last = true;     ///< For c, stands for n.
    int64_t width = 0;         ///< Of its panels, if it is in panels.
    int64_t row_multiple = 1;  ///< Padded instructions reach that far.
  };

  static Layout layout_for(const Buffer& tile, const Demand& demand,
                           const Instruction& instruction) {
    const int k_axis = tile->rank() - (demand.k_is_last ? 1 : 2);
    if (demand.width == 0) return padded_rows(tile, k_axis, demand.type, demand.row_multiple);
    const int n_axis = tile->rank() - (demand.k_is_last ? 2 : 1);
    return panels(tile, n_axis, demand.width, k_group(instruction));
  }

  /// Gives the region's own tile the layout, if nothing speaks against it.
  bool claim(const Region& region, const Demand& demand, const Instruction& instruction) {
    const Buffer& tile = region.buffer();
    if (tile->scope == Scope::Global || tile->scope == Scope::Local) return false;
    const bool is_plain = demand.k_is_last && demand.width == 0 && demand.type == tile->type;
    const int row_axis = tile->rank() - (demand.k_is_last ? 2 : 1);
    const bool has_all_rows = region.extents[row_axis] == static_shape(tile)[row_axis];
    if (demand.row_multiple > 1 && (!has_all_rows || tile->base || fixed_.contains(tile)))
      return false;
    if (tile->base || fixed_.contains(tile)) return is_plain;
    if (read_by_rows_.contains(tile) && !is_plain) return false;
    if (demand.width > 0) {
      const int n_axis = tile->rank() - (demand.k_is_last ? 2 : 1);
      const int k_axis = tile->rank() - (demand.k_is_last ? 1 : 2);
      if (analyzer_.divisor(region.origin.arg(n_axis)) % demand.width != 0 ||
          analyzer_.divisor(region.origin.arg(k_axis)) % k_group(instruction) != 0) {
        return false;
      }
    }
    const Layout layout = layout_for(tile, demand, instruction);
    const auto [claimed, is_new] = types_.emplace(tile, demand.type);
    if (is_new) kernel_.layouts[tile] = layout.handle();
    return claimed->second == demand.type && *kernel_.layouts[tile] == layout;
  }

  /// A tile for the last two axes of `region`.
  Region stand_in(const Region& region, const Demand& demand, const Stmt& stmt,
                  const Instruction& instruction) {
    const Shape shape(region.extents.end() - 2, region.extents.end());
    const Buffer tile = kernel_.allocate(region.buffer()->name + "_packed", demand.type,
                                         Scope::Shared, shape, stmt.location());
    kernel_.layouts[tile] = layout_for(tile, demand, instruction).handle();
    function_.notes.push_back({stmt.location(), fmt::format("T.gemm works on a packed copy of {}",
                                                            region.buffer()->name)});
    return Region::whole(tile);
  }

  void plan(const Stmt& stmt, Block& out) {
    Gemm gemm = *stmt.as<Gemm>();
    const Shape extents{gemm.m(), gemm.n(), gemm.k()};
    const Shape b_shape =
        gemm.b.scope() == Scope::Global ? gemm.b.extents : static_shape(gemm.b.buffer());
    const tessellate::WholeOfB whole{
        b_shape.rbegin()[gemm.transpose_b ? 1 : 0],
        static_cast<double>(product(b_shape)) / static_cast<double>(product(gemm.b.extents))};
    gemm.cover = tessellate::choose(
        tessellate::register_covers(
            tessellate::product_task(extents, sum_type(gemm), gemm.a.type(), gemm.b.type()), whole,
            target_.machine, target_.options.fast_math),
        target_.options);
    gemm.instruction = gemm.cover->lead();
    const Instruction& instruction = *gemm.instruction;
    const int64_t rows = row_multiple(*gemm.cover);
    function_.notes.push_back(tessellate::explanation(
        stmt.location(), fmt::format("T.gemm of {} uses", shape_text(extents)), gemm.cover));
    report_faster(stmt, gemm);

    const Region c = gemm.c;
    const auto prepare = [&](Region& region, const Demand& demand) {
      const bool overlaps = storage_of(region.buffer()) == storage_of(c.buffer());
      if (!overlaps && claim(region, demand, instruction)) return;
      const Region packed = stand_in(region, demand, stmt, instruction);
      out.push_back(stmt.with(Copy{region, packed}));
      region = packed;
    };
    prepare(gemm.a, {instruction.operands[1].type, !gemm.transpose_a, 0, rows});
    prepare(gemm.b, {instruction.operands[2].type, gemm.transpose_b,
                     panel_width(instruction, whole.width, target_.machine)});
    const Demand sums{instruction.operands[0].type, true, 0, rows};
    if (c.type() == sums.type && claim(c, sums, instruction)) return out.push_back(stmt.with(gemm));
    gemm.c = stand_in(c, sums, stmt, instruction);
    if (!gemm.clear.is_int(1)) out.push_back(stmt.with(Copy{c, gemm.c}));
    out.push_back(stmt.with(gemm));
    out.push_back(stmt.with(Copy{gemm.c, c}));
  }

  void report_faster(const Stmt& stmt, const Gemm& gemm) {
    if (gemm.k() % 4 == 0) return;
    tessellate::Task even = gemm.cover->task;
    even.extents[tessellate::kK] = round_up(gemm.k(), 4);
    const std::vector<tessellate::Cover> covers =
        tessellate::register_covers(even, {gemm.n()}, target_.machine, false);
    const Instruction& ideal =
        *std::ranges::min_element(covers, {}, &tessellate::Cover::cycles)->lead();
    if (gemm.k() % k_group(ideal) == 0) return;
    function_.notes.push_back(
        {stmt.location(),
         fmt::format("the faster {} needs k to be a multiple of {}", ideal.name, k_group(ideal))});
  }

  Function& function_;
  Kernel& kernel_;
  const Target& target_;
  Analyzer analyzer_;
  BufferSet fixed_;         ///< Tiles whose bytes must stay as they are declared.
  BufferSet read_by_rows_;  ///< Tiles that are read other than as a or b.
  BufferMap<DataType> types_;
};

}  // namespace

Function plan_gemms(const Function& function, const Target& target) {
  Function result = function;
  for (Kernel& kernel : result.kernels) Planner(result, kernel, target).run();
  return result;
}

}  // namespace smalti::cpu
