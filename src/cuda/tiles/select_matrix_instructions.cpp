// Chooses how each Gemm runs: by wgmma, by mma.sync, or by scalar multiply-adds. Afterwards every
// Gemm names its instruction and accumulates into a whole fragment, and each operand has a layout
// that the instruction takes; operands that did not are copied. mma.sync has all three in
// registers:
//
//   gemm(a, b, c)   ->   for k: copy(a[:, k], a1); copy(b[k, :], b1); gemm(a1, b1, c, mma)
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "cost/gpu_products.h"
#include "cuda/passes.h"
#include "cuda/tiles/placement.h"
#include "cuda/tiles/shared_tiles.h"
#include "cuda/tiles/split_factors.h"
#include "ir/printer.h"
#include "passes/sparse_products.h"
#include "passes/tile_loops.h"

namespace smalti::cuda {
namespace {

/// A (rows, columns) layout for a region that may be transposed and have leading axes.
Layout as_region(const Layout& matrix, const Region& region, bool transposed = false) {
  std::vector<int> axes(region.extents.size() - 2, -1);
  axes.push_back(transposed ? 1 : 0);
  axes.push_back(transposed ? 0 : 1);
  return matrix.select_axes(axes);
}

int k_axis(const Region& region, bool is_last) {
  return static_cast<int>(region.extents.size()) - (is_last ? 1 : 2);
}

/// How instructions tile the accumulator: `outer` gives each its warp or warpgroup, and its turn.
struct Cover {
  Handle<Instruction> instruction;
  Layout outer;
};

class Selector {
 public:
  /// The name of the instruction must start with `pinned`.
  Selector(Lowering& state, const BufferSet& exposed, const Stmt& stmt, const Site& site,
           Block& out, std::string_view pinned)
      : state_(state),
        pinned_(pinned),
        exposed_(exposed),
        stmt_(stmt),
        site_(site),
        out_(out),
        gemm_(*stmt.as<Gemm>()) {}

  bool has_cover() const { return warpgroup_cover() || warp_cover(); }

  /// Returns the name of the instruction, or "scalar".
  std::string run() {
    const std::string shape = shape_text({gemm_.m(), gemm_.n(), gemm_.k()});
    std::optional<Cover> cover = warpgroup_cover();
    if (!cover && gemm_.self_timed) {
      throw CompileError(stmt_.location(),
                         fmt::format("wgmma cannot run this {} product here", shape),
                         "Use T.gemm, which chooses an instruction that can.");
    }
    if (!cover) cover = warp_cover();
    if (!cover && pinned_ == "scalar") {
      state_.note(stmt_.location(), fmt::format("the {} product runs on scalar units", shape));
    } else if (!cover) {
      const bool is_exact = gemm_.a.type() == kFloat32 && !state_.options.fast_math;
      state_.note(
          stmt_.location(),
          fmt::format("the {} product runs on scalar units: {}", shape,
                      is_exact ? "bfloat16 parts do not suit it here, and tf32 needs fast_math"
                               : "no tensor-core instruction fits its types, depth and threads"),
          !is_exact);
    }
    if (!cover) {
      multiply_scalars();
      return "scalar";
    }
    state_.note(stmt_.location(),
                fmt::format("the {} product runs as {}", shape, cover->instruction.text));
    gemm_.instruction = cover->instruction;
    const Layout sums = (cover->outer * *operand(0).layout).crop({gemm_.m(), gemm_.n()});
    if (gemm_.is_sparse()) hold_metadata(cover->outer);
    with_accumulator(sums, operand(0).type, [&] {
      gemm_.instruction->meaning == Meaning::MultiplyAccumulate
          ? multiply_by_warps(cover->outer)
          : multiply_by_warpgroups(cover->outer);
    });
    return cover->instruction->name;
  }

 private:
  const Operand& operand(int index) const { return gemm_.instruction->operands[index]; }

  /// The machine's instructions for the operand types, the largest first.
  std::vector<Handle<Instruction>> candidates(Meaning meaning) const {
    std::vector<Handle<Instruction>> entries =
        state_.machine.instructions(meaning, gemm_.is_sparse());
    std::erase_if(entries, [&](const Handle<Instruction>& entry) {
      const std::vector<Operand>& operands = entry->operands;
      const DataType sum = gemm_.c.type();
      return !entry->name.starts_with(pinned_) || operands[1].type != gemm_.a.type() ||
             operands[2].type != gemm_.b.type() ||
             operands[0].type != (sum.is_narrow_float() ? kFloat32 : sum) ||
             gemm_.k() % entry->space[2] != 0 || (entry->approximate && !state_.options.fast_math);
    });
    std::stable_sort(entries.begin(), entries.end(), [](const auto& a, const auto& b) {
      return product(a->space) > product(b->space);
    });
    return entries;
  }

  /// The covers by groups of `group` threads, the best first.
  std::vector<Layout> arrangements(const Instruction& entry, int group) const {
    const int64_t groups = site_.range.count / group;
    const int64_t rows = ceil_div(gemm_.m(), entry.space[0]);
    const int64_t columns = ceil_div(gemm_.n(), entry.space[1]);
    std::vector<std::pair<Shape, Layout>> ranked;
    for (int64_t down = 1; down <= groups; ++down) {
      if (groups % down != 0) continue;
      const Shape each{ceil_div(rows, down), ceil_div(columns, groups / down)};
      const int64_t loads = each[0] * entry.space[0] + each[1] * entry.space[1];
      int64_t preference = gemm_.policy == WarpPolicy::FullCol ? down : -down;
      if (gemm_.policy == WarpPolicy::Square && group == kWarp) preference = loads;
      ranked.emplace_back(Shape{product(each), preference, -down},
                          Layout::spatial({down, groups / down}) * Layout::local(each));
    }
    std::sort(ranked.begin(), ranked.end(),
              [](const auto& a, const auto& b) { return a.first < b.first; });
    std::vector<Layout> layouts;
    if (const auto kept = present_arrangement(entry); kept && kept->thread_count() == groups) {
      layouts.push_back(*kept);
    }
    for (auto& [rank, layout] : ranked) layouts.push_back(std::move(layout));
    return layouts;
  }

  /// The cover that the accumulator's layout already is, if any.
  std::optional<Layout> present_arrangement(const Instruction& entry) const {
    if (!is_whole_fragment(gemm_.c) || !state_.has_layout(gemm_.c.buffer())) return std::nullopt;
    const Layout& layout = state_.layout(gemm_.c.buffer());
    const auto matrix = layout.reshape({gemm_.m(), gemm_.n()});
    return matrix ? matrix->divide(*entry.operands[0].layout) : std::nullopt;
  }

  /// The swizzle under which wgmma can read a shared operand in blocks of `extent` along m or n.
  int descriptor_width(const Region& region, bool k_is_last, int64_t extent) const {
    const Buffer& tile = region.buffer();
    if (region.scope() != Scope::Shared || exposed_.contains(storage_of(tile))) return 0;
    if (!k_is_last && tile->type.bits != 16) return 0;
    const int64_t row = static_shape(tile).back();
    const int width = state_.has_layout(tile)
                          ? swizzle_width(state_.layout(tile), tile->type)
                          : widest_swizzle(k_is_last ? row : std::gcd(row, extent), tile->type);
    const int run =
        gemm_.is_sparse() && &region == &gemm_.b ? 64 : 32;  // An instruction's, along k.
    if (width == 0 || (k_is_last && width < run)) return 0;
    const int64_t step = (k_is_last ? run : width) * 8 / tile->type.bits;
    const size_t last = region.extents.size() - 1;
    const bool aligned = site_.analyzer.divisor(region.origin.arg(last)) % step == 0 &&
                         site_.analyzer.divisor(region.origin.arg(last - 1)) % 8 == 0 &&
                         (k_is_last || extent % step == 0 || step % extent == 0);
    return aligned ? width : 0;
  }

  std::optional<Cover> warpgroup_cover() const {
    if (!state_.options.warpgroup_matrices || !site_.has_whole(kWarpgroup)) return std::nullopt;
    std::optional<Cover> best;
    Shape best_rank;
    for (const auto& entry : candidates(Meaning::AsyncMultiplyAccumulate)) {
      const Shape& space = entry->space;
      const bool a_in_memory = descriptor_width(gemm_.a, !gemm_.transpose_a, space[0]) != 0;
      if (gemm_.m() % space[0] != 0 || gemm_.n() % space[1] != 0 ||
          entry->operands[1].is_descriptor != a_in_memory ||
          descriptor_width(gemm_.b, gemm_.transpose_b, space[1]) == 0) {
        continue;
      }
      const Layout outer = arrangements(*entry, kWarpgroup)[0];
      if (product(outer.padded_shape()) * space[0] * space[1] != gemm_.m() * gemm_.n()) continue;
      // The accumulator's present layout comes first, then the program's policy, then size.
      const int64_t across = outer.shape()[1] / outer.reduce(0).slot_count();
      const Shape rank{outer == present_arrangement(*entry) ? 0 : 1,
                       gemm_.policy == WarpPolicy::FullCol ? -across : across};
      if (best && !(rank < best_rank)) continue;
      best = Cover{entry, outer};
      best_rank = rank;
    }
    return best;
  }

  std::optional<Cover> warp_cover() const {
    const auto entries = candidates(Meaning::MultiplyAccumulate);
    if (entries.empty() || !site_.has_whole(kWarp)) return std::nullopt;
    return Cover{entries[0], arrangements(*entries[0], kWarp)[0]};
  }

  static bool is_whole_fragment(const Region& region) {
    return region.scope() == Scope::Fragment && region.is_whole();
  }

  /// Whether the region is a fragment that has this layout, or now gets it.
  bool claim(const Region& region, const Layout& layout) {
    return is_whole_fragment(region) &&
           *state_.kernel.layouts.try_emplace(region.buffer(), layout.handle()).first->second ==
               layout;
  }

  Region temporary(const Region& like, DataType type, const Layout& layout) {
    return Region::whole(
        state_.allocate(like.buffer()->name, type, Scope::Fragment, layout, stmt_.location()));
  }

  void with_accumulator(const Layout& matrix, DataType type,
                        const std::function<void()>& multiply) {
    const Region result = gemm_.c;
    const Layout layout = as_region(matrix, result);
    if (type == result.type() && claim(result, layout)) return multiply();
    if (gemm_.self_timed) {
      throw CompileError(stmt_.location(), "wgmma cannot accumulate into this tile in place",
                         "Give it a whole float32 or int32 fragment of its own, or use T.gemm.");
    }
    gemm_.c = temporary(result, type, layout);
    if (!gemm_.clear.is_int(1)) {
      const Stmt fetch = stmt_.with(Copy{result, gemm_.c});
      out_.push_back(gemm_.clear.is_int(0) ? fetch : stmt_.with(If{!gemm_.clear, {fetch}}));
    }
    multiply();
    out_.push_back(stmt_.with(Copy{gemm_.c, result}));
  }

  /// How many elements of the operand stand for so many steps of k.
  int64_t length_of(int index, int64_t depth) const {
    return depth * operand(index).layout->shape()[index == 2 ? 0 : 1] / gemm_.instruction->space[2];
  }

  /// The matrix of `depth` steps of b (operand 2) or another operand, for the cover `outer`.
  Layout matrix_layout(int index, const Layout& outer, int64_t depth) const {
    const bool is_b = index == 2;
    const int64_t steps = depth / gemm_.instruction->space[2];
    const Layout matrix = outer.reduce(is_b ? 0 : 1) *
                          Layout::local(is_b ? Shape{steps, 1} : Shape{1, steps}) *
                          *operand(index).layout;
    return matrix.crop(is_b ? Shape{depth, gemm_.n()} : Shape{gemm_.m(), length_of(index, depth)});
  }

  /// The same for the region of a (operand 1) or b.
  Layout operand_layout(int index, const Layout& outer, int64_t depth) const {
    const bool is_a = index == 1;
    return as_region(matrix_layout(index, outer, depth), is_a ? gemm_.a : gemm_.b,
                     is_a ? gemm_.transpose_a : gemm_.transpose_b);
  }

  /// Puts the metadata in a fragment of 16-bit words.
  void hold_metadata(const Layout& outer) {
    const auto last = static_cast<int>(gemm_.instruction->operands.size()) - 1;
    const Layout layout = matrix_layout(last, outer, gemm_.k());
    const Region& given = gemm_.metadata;
    if (given.type().bits == 16 && !gemm_.transpose_metadata &&
        claim(given, as_region(layout, given)))
      return;
    const Region words = temporary(given, kUInt16, layout);
    out_.push_back(parallel_loop(stmt_.location(), words.extents, [&](const std::vector<Expr>& at) {
      const Expr word = metadata_bits(gemm_, at[0], at[1] * 16, 16);
      return Block{stmt_.with(Store{words.at(at), cast(kUInt16, word)})};
    }));
    std::tie(gemm_.metadata, gemm_.transpose_metadata) = std::pair(words, false);
  }

  Region in_registers(const Region& region, const Layout& layout, Block& out) {
    if (claim(region, layout)) return region;
    Region copy = temporary(region, region.type(), layout);
    out.push_back(stmt_.with(Copy{region, copy}));
    return copy;
  }

  void multiply_by_warpgroups(const Layout& outer) {
    const auto swizzle = [&](const Region& region, bool k_is_last, int64_t extent) {
      const Layout layout = swizzled_layout(static_shape(region.buffer()), region.type().bits,
                                            descriptor_width(region, k_is_last, extent));
      state_.kernel.layouts[region.buffer()] = layout.handle();
    };
    swizzle(gemm_.b, gemm_.transpose_b, gemm_.instruction->space[1]);
    if (operand(1).is_descriptor) {
      swizzle(gemm_.a, !gemm_.transpose_a, gemm_.instruction->space[0]);
    } else {
      gemm_.a = in_registers(gemm_.a, operand_layout(1, outer, gemm_.k()), out_);
    }
    out_.push_back(stmt_.with(gemm_));
  }

  void clear_if_asked() {
    const Stmt clear = stmt_.with(Fill{gemm_.c, int_constant(gemm_.c.type(), 0)});
    if (!gemm_.clear.is_int(0)) {
      out_.push_back(gemm_.clear.is_int(1) ? clear : stmt_.with(If{gemm_.clear, {clear}}));
    }
    gemm_.clear = bool_constant(false);
  }

  void multiply_by_warps(const Layout& outer) {
    clear_if_asked();
    if (gemm_.a.scope() == Scope::Fragment) {
      gemm_.a = in_registers(gemm_.a, operand_layout(1, outer, gemm_.k()), out_);
    }
    if (gemm_.b.scope() == Scope::Fragment) {
      gemm_.b = in_registers(gemm_.b, operand_layout(2, outer, gemm_.k()), out_);
    }
    const int64_t depth = gemm_.instruction->space[2];
    append(out_, unrolled(stmt_.location(), "step", gemm_.k() / depth, [&](const Expr& step) {
             Block body;
             const auto part = [&](int index, const Region& region, bool k_is_last) {
               const int64_t length = length_of(index, depth);
               Region slice = region.slice(k_axis(region, k_is_last), step * length, length);
               if (region.scope() == Scope::Fragment) return slice;
               return in_registers(slice, operand_layout(index, outer, depth), body);
             };
             Gemm one = gemm_;
             one.a = part(1, gemm_.a, !gemm_.transpose_a);
             one.b = part(2, gemm_.b, gemm_.transpose_b);
             if (gemm_.is_sparse()) {
               const int64_t words = depth / kMetadataColumns;
               one.metadata = one.metadata.slice(k_axis(one.metadata, true), step * words, words);
             }
             body.push_back(stmt_.with(one));
             return body;
           }));
  }

  void multiply_scalars() {
    for (Region* region : {&gemm_.a, &gemm_.b}) {
      if (region->scope() != Scope::Fragment) continue;
      const Region copy =
          Region::whole(state_.kernel.allocate(region->buffer()->name, region->type(),
                                               Scope::Shared, region->extents, stmt_.location()));
      out_.push_back(stmt_.with(Copy{*region, copy}));
      *region = copy;
    }
    std::optional<Layout> sums;
    if (is_whole_fragment(gemm_.c) && state_.has_layout(gemm_.c.buffer())) {
      sums = state_.layout(gemm_.c.buffer()).reshape({gemm_.m(), gemm_.n()});
    }
    if (!sums) sums = blocked_layout(gemm_.m(), gemm_.n(), site_.range.count);
    const DataType type = gemm_.c.type().is_narrow_float() ? kFloat32 : gemm_.c.type();
    with_accumulator(*sums, type, [&] {
      clear_if_asked();
      constexpr int64_t kUnrolled = 4;
      const int64_t inner = gemm_.k() % kUnrolled == 0 ? kUnrolled : 1;
      const Expr step = variable("step");
      const Block body = unrolled(stmt_.location(), "k", inner, [&](const Expr& k) {
        return Block{outer_product(step * inner + k, type)};
      });
      out_.push_back(stmt_.with(For{step, gemm_.k() / inner, body, LoopKind::Rolled}));
    });
  }

  Stmt outer_product(const Expr& k, DataType type) const {
    return parallel_loop(
        stmt_.location(), {gemm_.m(), gemm_.n()}, [&](const std::vector<Expr>& point) -> Block {
          const Expr sum = gemm_.c.at(point[0], point[1], false);
          const Expr a = cast(type, load(gemm_.a.at(point[0], k, gemm_.transpose_a)));
          const Expr b = cast(type, load(gemm_.b.at(k, point[1], gemm_.transpose_b)));
          return {stmt_.with(Store{sum, load(sum) + a * b})};
        });
  }

  Lowering& state_;
  std::string_view pinned_;
  const BufferSet& exposed_;
  const Stmt& stmt_;
  const Site& site_;
  Block& out_;
  Gemm gemm_;
};

}  // namespace

void select_matrix_instructions(Lowering& state) {
  const BufferSet exposed = exposed_tiles(state.kernel);
  const Plan& plan = state.kernel.plan;
  const std::string start(cost::swaps_operands(plan) ? cost::kSwapped : "");
  std::vector<std::string> covers;
  FactorSplitter splitter(state);
  state.rewrite([&](Stmt stmt, const Site& site, Block& out) {
    if (stmt.kind() != StmtKind::Gemm) return out.push_back(stmt);
    std::string_view pinned = cost::pinned_cover(plan, covers.size());
    if (stmt.as<Gemm>()->is_sparse() &&
        !Selector(state, exposed, stmt, site, out, pinned).has_cover()) {
      state.note(stmt.location(),
                 "the sparse matrix is expanded in registers, and multiplied as dense: no sparse "
                 "instruction fits its types, depth and threads");
      const Block dense = as_dense_product(stmt, state.kernel);
      out.push_back(dense[0]);
      stmt = dense[1];
    }
    if (!state.may_split_factors || site.range.count < state.kernel.threads ||
        !site.has_whole(kWarp) ||
        !cost::goes_by_parts(*stmt.as<Gemm>(), pinned, state.machine, state.options)) {
      return covers.push_back(start + Selector(state, exposed, stmt, site, out, pinned).run());
    }
    pinned.remove_prefix(std::min(pinned.size(), cost::kByParts.size()));
    const size_t notes = state.notes.size();
    std::string name;
    append(out, splitter.split(stmt, site.in_loop, [&](const Stmt& each, Block& inner) {
      const bool is_part = each.as<Gemm>()->b.type() == kBFloat16;
      const std::string found =
          Selector(state, exposed, each, site, inner, is_part ? pinned : "scalar").run();
      if (is_part) name = found;
    }));
    state.notes.resize(notes);
    state.note(stmt.location(),
               fmt::format("the float32 product runs in bfloat16 parts, by {}; a block that "
                           "meets a value beyond 1e18, or with bits below 1e-40, goes on with "
                           "scalar units",
                           name));
    covers.push_back(start + std::string(cost::kByParts) + name);
  });
  const Block first = splitter.start();
  state.kernel.body.insert(state.kernel.body.begin(), first.begin(), first.end());
  state.kernel.plan.cover = covers;
}

}  // namespace smalti::cuda
