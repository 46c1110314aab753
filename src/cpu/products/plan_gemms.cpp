#include "cpu/products/plan_gemms.h"

#include <fmt/format.h>

#include <algorithm>

#include "arith/analyzer.h"
#include "cost/planned_work.h"
#include "cpu/products/depth_loops.h"
#include "cpu/products/tile_layout.h"
#include "ir/printer.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/guard_accesses.h"
#include "tessellate/register_covers.h"
#include "tessellate/trip.h"

namespace smalti::cpu {
namespace {

using tessellate::k_group;
using tessellate::kM;
using tessellate::kN;
using tessellate::panel_width;

/// So few rows use each element of b too seldom for packing to pay.
constexpr int64_t kFewRows = 16;
/// The most elements of an operand that a loop's products pack at once.
constexpr int64_t kLargestCopy = 1 << 18;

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
    kernel_.plan = {.split = pins_.split};
    kernel_.body = plan(kernel_.body);
  }

 private:
  /// What a microkernel needs of an operand.
  struct Demand {
    DataType type;
    bool k_is_last = true;     ///< Or, without panels, that the rows lie as declared.
    int64_t width = 0;         ///< Of its panels, if it is in panels.
    int64_t row_multiple = 1;  ///< Padded instructions reach that far.
  };

  struct InPlace {
    bool a = false;
    bool b = false;
    bool c = false;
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

  /// A Gemm that has its cover, and the loop along k around it, if it is planned with one.
  struct Product {
    Stmt stmt;
    Gemm gemm;
    const For* loop = nullptr;
    Demand a, b, c;
  };

  Block plan(const Block& block) {
    const Analyzer::Scope scope(analyzer_);
    Block out;
    for (const Stmt& stmt : block) {
      if (stmt.kind() == StmtKind::Gemm) {
        place(covered(stmt), out);
      } else if (const std::optional<Product> whole = with_loop(stmt)) {
        place(*whole, out);
      } else {
        out.push_back(
            map_bodies_in_context(stmt, analyzer_, [&](const Block& body) { return plan(body); }));
      }
      if (stmt.kind() == StmtKind::Let) analyzer_.enter(stmt);
    }
    return out;
  }

  Product covered(const Stmt& stmt) const {
    Gemm gemm = *stmt.as<Gemm>();
    const Shape b_shape =
        gemm.b.scope() == Scope::Global ? gemm.b.extents : static_shape(gemm.b.buffer());
    const size_t index = kernel_.plan.cover.size();
    const Shape block = index < pins_.blocking.size() ? pins_.blocking[index] : Shape{};
    tessellate::WholeOfB whole{
        b_shape.rbegin()[gemm.transpose_b ? 1 : 0],
        static_cast<double>(product(b_shape)) / static_cast<double>(product(gemm.b.extents))};
    if (!block.empty() && block[1] < gemm.n()) whole.width = block[1];
    gemm.cover = tessellate::choose(
        tessellate::register_covers(
            tessellate::product_task({gemm.m(), gemm.n(), gemm.k()}, sum_type(gemm), gemm.a.type(),
                                     gemm.b.type()),
            whole, target_.machine, target_.options.fast_math, block.empty() ? 0 : block[0]),
        target_.options, cost::pinned_cover(pins_, index));
    gemm.instruction = gemm.cover->lead();
    const std::vector<Operand>& operands = gemm.instruction->operands;
    const int64_t rows = row_multiple(*gemm.cover);
    // A tensor, or a few rows of a tile, may as well lie across k if elements are loaded singly.
    const bool may_lie_across =
        takes_elements(gemm) && (gemm.m() <= kFewRows || suits(gemm.a, {operands[1].type}));
    const bool turns_a = gemm.transpose_a && !may_lie_across;
    return {.stmt = stmt,
            .gemm = gemm,
            .a = {operands[1].type, !turns_a, 0, rows},
            .b = {operands[2].type, gemm.transpose_b,
                  panel_width(*gemm.instruction, whole.width, target_.machine)},
            .c = {operands[0].type, true, 0, rows}};
  }

  std::optional<Product> with_loop(const Stmt& stmt) const {
    const Gemm* gemm = continued_product(stmt);
    if (gemm == nullptr || gemm->c.type() != sum_type(*gemm) || overlaps(gemm->a, gemm->c) ||
        overlaps(gemm->b, gemm->c)) {
      return std::nullopt;
    }
    const For& loop = *stmt.as<For>();
    const int64_t most_trips = analyzer_.bounds(loop.extent).high;
    const int64_t each = gemm->k() * std::max(gemm->m(), gemm->n());
    if (most_trips < 1 || most_trips > kLargestCopy / each) return std::nullopt;
    Product whole = covered(loop.body[0]);
    whole.loop = &loop;
    return can_continue(*whole.gemm.cover) ? std::optional(whole) : std::nullopt;
  }

  static bool takes_elements(const Gemm& gemm) {
    return k_group(*gemm.instruction) == 1 && !is_paired(*gemm.cover);
  }

  bool overlaps(const Region& first, const Region& second) const {
    const Buffer& one = storage_of(first.buffer());
    const Buffer& other = storage_of(second.buffer());
    return one == other ||
           (function_.may_alias.contains(one) && function_.may_alias.contains(other));
  }

  /// Whether a microkernel can use a tensor's own memory, where the region is inside it.
  static bool suits(const Region& region, const Demand& demand) {
    return region.scope() == Scope::Global && region.type() == demand.type &&
           demand.row_multiple == 1 && strides_of(region.buffer()).back().is_int(1);
  }

  Expr is_inside(const Region& region, const For* loop) const {
    std::vector<Expr> far_corner;
    for (const int64_t extent : region.extents) far_corner.emplace_back(extent - 1);
    Expr first = region.origin;
    Expr last = region.at(far_corner);
    if (loop != nullptr) {
      first = substitute(first, {{loop->variable, int_constant(loop->variable.type(), 0)}});
      last = substitute(last, {{loop->variable, cast(loop->variable.type(), loop->extent) - 1}});
    }
    return in_bounds(first, analyzer_) && in_bounds(last, analyzer_);
  }

  /// Whether the plan pins a copy of that operand of the last product.
  bool must_pack(char operand) const {
    const size_t index = kernel_.plan.cover.size() - 1;
    return index < pins_.packing.size() && pins_.packing[index].find(operand) != std::string::npos;
  }

  /// Tensors are used in place where all that can be are inside; else they go through tiles.
  void place(const Product& p, Block& out) {
    const Gemm& gemm = p.gemm;
    function_.notes.push_back(tessellate::explanation(
        p.stmt.location(), fmt::format("T.gemm of {} uses", shape_text(gemm.cover->task.extents)),
        gemm.cover));
    report_faster(p.stmt, gemm);

    const bool has_whole_vectors = gemm.n() % gemm.instruction->space[kN] == 0;
    const Shape& block = gemm.cover->patches[0].block;
    kernel_.plan.cover.push_back(gemm.cover->name);
    kernel_.plan.blocking.push_back({block[kM], block[kN]});
    kernel_.plan.packing.emplace_back();
    const InPlace able{!must_pack('a') && suits(gemm.a, p.a) && p.a.k_is_last &&
                           !is_paired(*gemm.cover) && !overlaps(gemm.a, gemm.c),
                       !must_pack('b') && suits(gemm.b, p.b) && !gemm.transpose_b &&
                           takes_elements(gemm) && has_whole_vectors && gemm.m() <= kFewRows &&
                           !overlaps(gemm.b, gemm.c),
                       !must_pack('c') && suits(gemm.c, p.c) && has_whole_vectors};
    Expr inside = bool_constant(true);
    for (const auto& [is_able, region] :
         {std::pair(able.a, &gemm.a), std::pair(able.b, &gemm.b), std::pair(able.c, &gemm.c)}) {
      if (is_able) inside = inside && is_inside(*region, p.loop);
    }
    inside = analyzer_.simplify(inside);
    Block body = version(p, inside.is_int(0) ? InPlace{} : able, true);
    if (!inside.as_int()) body = {p.stmt.with(If{inside, body, duplicate(version(p, {}, false))})};
    if (p.loop != nullptr) body = {p.stmt.with(If{p.loop->extent > 0, body})};
    append(out, body);
  }

  Block version(const Product& p, const InPlace& in_place, bool is_usual) {
    Gemm gemm = p.gemm;
    const Instruction& instruction = *gemm.instruction;
    const int64_t trips = p.loop != nullptr ? analyzer_.bounds(p.loop->extent).high : 1;
    // A tile for the last two axes of a region.
    const auto stand_in = [&](char operand, const Region& region, const Shape& shape,
                              const Demand& demand) {
      const std::string& name = region.buffer()->name;
      const bool flips = operand == 'b' && tessellate::flips_b(instruction, region.type());
      const DataType type = flips ? region.type() : demand.type;
      const Buffer tile =
          kernel_.allocate(name + "_packed", type, Scope::Shared, shape, p.stmt.location());
      kernel_.layouts[tile] = layout_for(tile, demand, instruction).handle();
      if (is_usual) {
        function_.notes.push_back({p.stmt.location(), "T.gemm works on a packed copy of " + name});
        kernel_.plan.packing.back() += operand;
      }
      return Region::whole(tile);
    };
    Block out;
    const auto prepare = [&](char operand, Region& region, int k_axis, const Demand& demand) {
      if (!must_pack(operand) && !overlaps(region, gemm.c) && claim(region, demand, instruction))
        return;
      Shape shape(region.extents.end() - 2, region.extents.end());
      shape[k_axis] *= trips;
      const Region packed = stand_in(operand, region, shape, demand);
      if (p.loop == nullptr) {
        out.push_back(p.stmt.with(Copy{region, packed}));
        region = packed;
        return;
      }
      out.push_back(p.stmt.with(copy_of_trips(p, region, packed, k_axis)));
      region = packed.slice(k_axis, p.loop->variable * gemm.k(), gemm.k());
    };
    Region a = gemm.a;
    Region b = gemm.b;
    if (!in_place.a) prepare('a', a, gemm.transpose_a ? 0 : 1, p.a);
    if (!in_place.b) prepare('b', b, gemm.transpose_b ? 1 : 0, p.b);
    gemm.a = a;
    gemm.b = b;
    const Region& c = p.gemm.c;
    const bool has_room =
        in_place.c || (!must_pack('c') && c.type() == p.c.type && claim(c, p.c, instruction));
    if (!has_room) {
      gemm.c = stand_in('c', c, {gemm.m(), gemm.n()}, p.c);
      const Expr clear = p.loop != nullptr ? first_trip(*p.loop).clear : gemm.clear;
      if (!clear.is_int(1)) out.push_back(p.stmt.with(If{!clear, {p.stmt.with(Copy{c, gemm.c})}}));
    }
    const Stmt product = p.stmt.with(gemm);
    out.push_back(p.loop != nullptr ? p.stmt.with(For{p.loop->variable, p.loop->extent, {product}})
                                    : product);
    if (!has_room) out.push_back(p.stmt.with(Copy{gemm.c, c}));
    return out;
  }

  /// Copies what all the trips of the product's loop take from `region`.
  static Parallel copy_of_trips(const Product& p, const Region& region, const Region& packed,
                                int k_axis) {
    const std::vector<Expr> point{variable("i"), variable("j")};
    std::vector<Expr> extents = to_exprs(packed.extents);
    extents[k_axis] = cast(kInt32, p.loop->extent) * p.gemm.k();
    std::vector<Expr> offsets(region.extents.size() - 2, 0);
    offsets.insert(offsets.end(), point.begin(), point.end());
    const Expr source = substitute(region.at(offsets),
                                   {{p.loop->variable, int_constant(p.loop->variable.type(), 0)}});
    return {
        point, extents, {p.stmt.with(Store{packed.at(point), cast(packed.type(), load(source))})}};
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
  Plan pins_ = kernel_.plan;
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
