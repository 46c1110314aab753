// In a matrix instruction's layout, a thread holds only two neighbours of a row, so storing it
// straight to a tensor wastes most of each transaction. This pass lets each warp pass its part
// through a few 16-row chunks of shared memory that are its own. TMA empties a chunk where it can,
// while the warp goes on; otherwise the warp reads the chunk back by rows. No other warp is
// involved. Where the loop stores its tile transposed, so are the chunks.
//
//   parallel: C[...] = f(c[i, j])   ->   for chunk: parallel: s[warp] = f(c[...]); tma(s[warp], C)
#include <algorithm>
#include <numeric>
#include <set>

#include "cuda/passes.h"
#include "cuda/pipeline/tensor_copy.h"
#include "cuda/tiles/placement.h"
#include "cuda/tiles/shared_tiles.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/tile_loops.h"

namespace smalti::cuda {
namespace {

constexpr int64_t kRows = 16;

/// A Parallel loop that only writes, or adds to, a box of a tensor with each group of 16 rows.
struct BoxStore {
  Expr group;                  ///< A variable.
  Region box;                  ///< Of that group.
  bool is_one_box = false;     ///< The groups follow each other.
  bool is_transposed = false;  ///< The loop's rows are the box's columns.
  Expr value;
  bool adds = false;

  /// The `columns` of a group from `first` on.
  Region part(const Expr& number, const Expr& first, int64_t columns) const {
    return Region{substitute(box.origin, {{group, number}}), box.extents}.slice(
        box.long_axes()[is_transposed ? 0 : 1], first, columns);
  }

  /// `leading`, then one of the loop's rows and columns in the box's order.
  template <typename T>
  std::vector<T> in_order(std::vector<T> leading, const T& row, const T& column) const {
    leading.insert(leading.end(), {is_transposed ? column : row, is_transposed ? row : column});
    return leading;
  }
};

/// The box that `target` covers as the two counters run up to `extents`.
std::optional<Region> box_of(const Expr& target, const std::vector<Expr>& counters,
                             const Shape& extents) {
  Shape sides(target->args.size(), 1);
  size_t next = 0;
  for (size_t axis = 0; axis < sides.size(); ++axis) {
    for (size_t counter = 0; counter < 2; ++counter) {
      const auto step = slope(target.arg(axis), counters[counter]);
      if (step == 0) continue;
      if (step != 1 || counter != next++ || sides[axis] != 1) return std::nullopt;
      sides[axis] = extents[counter];
    }
  }
  if (next != 2 || sides.back() == 1) return std::nullopt;
  return Region{substitute(target, {{counters[0], 0}, {counters[1], 0}}), sides};
}

std::optional<BoxStore> as_box_store(const Parallel& loop, const Expr& thread) {
  if (loop.body.size() != 1 || loop.variables.size() != 2) return std::nullopt;
  const auto* store = loop.body[0].as<Store>();
  const auto* atomic = loop.body[0].as<Atomic>();
  const bool adds = atomic != nullptr && atomic->op == AtomicOp::Add &&
                    !atomic->variable.defined() && atomic->order == MemoryOrder::Relaxed &&
                    atomic->value.type().is_float() && atomic->value.type() != kFloat64;
  if (store == nullptr && !adds) return std::nullopt;
  const Expr& target = adds ? atomic->target : store->target;
  if (target->buffer->scope != Scope::Global || target->reads_memory || uses(target, thread))
    return std::nullopt;
  const Expr group = variable("group");
  const Expr row = variable("row");
  Analyzer ranges;
  ranges.bind_range(group, ceil_div(loop.extents[0], kRows));
  ranges.bind_range(row, kRows);
  BoxStore found{.group = group, .value = adds ? atomic->value : store->value, .adds = adds};
  const Expr& column = loop.variables[1];
  found.is_transposed = !target->args.empty() && !uses(target->args.back(), column);
  const Shape extents = found.in_order<int64_t>({}, kRows, *loop.extents[1].as_int());
  found.is_one_box =
      box_of(target, found.in_order({}, loop.variables[0], column), extents).has_value();
  const Expr grouped = substitute(target, {{loop.variables[0], group * kRows + row}});
  const auto box = box_of(found.is_one_box ? grouped : ranges.simplify(grouped),
                          found.in_order({}, row, column), extents);
  if (!box) return std::nullopt;
  found.box = *box;
  return found;
}

Expr lies_inside(const Region& box) {
  Expr inside = bool_constant(true);
  for (size_t axis = 0; axis < box.extents.size(); ++axis) {
    const Expr& first = box.origin.arg(axis);
    inside = inside && first >= 0 && first + box.extents[axis] <= box.buffer()->shape[axis];
  }
  return inside;
}

class StoreStager {
 public:
  StoreStager(Lowering& state, const Stmt& stmt, const Site& site, BoxStore store, int stores_left)
      : state_(state),
        stmt_(stmt),
        loop_(*stmt.as<Parallel>()),
        site_(site),
        store_(std::move(store)),
        stores_left_(stores_left) {}

  /// `is_last` says that no shared tile is used from this statement on.
  bool stage(bool is_last, Block& out) {
    if (!choose_chunk()) return false;
    int64_t offset = 0;
    int64_t slots = 0;
    std::tie(offset, slots) = find_room(is_last);
    if (slots == 0) return false;
    const DataType type = store_.box.type();
    const Shape shape = store_.in_order({warps(), slots}, kRows, columns_);
    const Layout layout =
        swizzled_layout(shape, type.bits, static_cast<int>(shape[3]) * type.bytes());
    staging_ = state_.allocate(store_.box.buffer()->name + "_staging", type, Scope::Shared, layout,
                               stmt_.location());
    const Expr inside = starts_inside();
    // TMA and plain stores could not be ordered if they took turns in a loop.
    const bool by_tma = is_only_access() && has_whole_pieces() &&
                        (inside.is_int(1) || !site_.in_loop) &&
                        plan(variable("chunk"), variable("slot"));
    if (store_.adds && !by_tma) return false;
    Launch& launch = state_.kernel.launch;
    if (offset < launch.shared_bytes) {
      // A product into another fragment may still be reading the tiles that the chunks overlay.
      const auto is_async = [](const Stmt& each) { return as_async_gemm(each) != nullptr; };
      if (site_.has_whole(kWarpgroup) && contains(state_.kernel.body, is_async))
        out.push_back(issue(stmt_.location(), "wgmma.wait", {0}));
      out.push_back(stmt_.with(Barrier{}));
    }
    launch.shared_offsets[staging_] = offset;
    launch.shared_bytes = std::max(launch.shared_bytes, offset + shared_bytes(state_, staging_));

    const SourceLocation& at = stmt_.location();
    if (by_tma && site_.in_loop && !store_.adds) {
      // An earlier turn's store may overlap this one, and must land first.
      append(out, by_one_lane({issue(at, "tma.wait", {0})}));
      out.push_back(stmt_.with(Barrier{}));
    }
    // A fence waits for the stores before it, which products may hold up. So in a loop, one fence
    // serves all the chunks that have room.
    const int64_t together = by_tma && site_.in_loop ? slots : 1;
    const Block chunks =
        unrolled(at, "chunk", outer_->slot_count() / together, [&](const Expr& chunk) {
          return by_tma ? store_by_tma(chunk * together, together, slots)
                        : store_by_rows(chunk, slots);
        });
    append(out, by_tma && !inside.is_int(1)
                    ? Block{stmt_.with(If{inside, chunks, duplicate({stmt_})})}
                    : chunks);
    if (by_tma && state_.epilogue.empty()) state_.epilogue = {issue(at, "tma.wait_read", {0})};
    state_.note(at,
                by_tma ? "each warp stores its part by TMA" : "each warp stores its part by rows");
    return true;
  }

 private:
  int64_t warps() const { return site_.range.count / kWarp; }
  int64_t chunk_bytes() const { return warps() * kRows * width_; }

  bool choose_chunk() {
    const Layout& sums = *instruction_named("mma.m16n8k16.f32.f16.f16")->operands[0].layout;
    const int bits = store_.box.type().bits;
    if (!site_.has_whole(kWarp) || loop_.layout->is_replicated() || loop_.layout->is_ragged() ||
        bits > 32 || (store_.is_transposed && bits < 16))
      return false;
    for (width_ = 128; width_ >= 32; width_ /= 2) {
      columns_ = width_ * 8 / bits;
      chunk_ = Layout::local({1, columns_ / 8}) * sums;
      outer_ = loop_.layout->divide(*chunk_);
      if (outer_) return true;
    }
    return false;
  }

  /// Where the staging tile goes, and how many chunks it holds for each warp.
  std::pair<int64_t, int64_t> find_room(bool is_last) const {
    const Launch& launch = state_.kernel.launch;
    const auto slots_in = [&](int64_t bytes) {
      int64_t slots = std::clamp<int64_t>(bytes / chunk_bytes(), 0, outer_->slot_count());
      while (slots > 0 && outer_->slot_count() % slots != 0) --slots;
      return slots;
    };
    const int64_t limit = std::min(
        state_.machine.shared_bytes_per_block,
        state_.machine.memory("shared").bytes / state_.resident_blocks - kReservedSharedBytes);
    const int64_t end = round_up(launch.shared_bytes, 1024);
    // The body does not yet hold the staging tiles of earlier stores.
    const Effects used = is_last ? effects_of(state_.kernel.body) : Effects{};
    int64_t tiles_end = 0;
    for (const auto& [tile, offset] : launch.shared_offsets) {
      if (tile->arrivals.empty() && state_.kernel.layouts.contains(tile) && used.touches(tile)) {
        tiles_end = std::max(tiles_end, offset + shared_bytes(state_, tile));
      }
    }
    const int64_t over = is_last && !state_.persistent ? slots_in(tiles_end) : 0;
    // Later stores need room too, though one in a loop needs it most.
    const int64_t share = site_.in_loop ? limit - end - (stores_left_ - 1) * chunk_bytes()
                                        : (limit - end) / stores_left_;
    const int64_t after = std::max(slots_in(share), std::min<int64_t>(slots_in(limit - end), 1));
    return over > after ? std::pair{int64_t{0}, over} : std::pair{end, after};
  }

  /// TMA clips a store at the far edges of a tensor, but faults on a negative coordinate.
  Expr starts_inside() const {
    Expr inside = bool_constant(true);
    for (int64_t group = 0; group < (store_.is_one_box ? 1 : outer_->shape()[0]); ++group) {
      for (const Expr& index : store_.box.origin->args)
        inside = inside && substitute(index, {{store_.group, group}}) >= 0;
    }
    return site_.analyzer.simplify(inside);
  }

  /// TMA clips a row only to whole pieces of 16 bytes, and would write on past any other end.
  bool has_whole_pieces() const {
    const Buffer& tensor = store_.box.buffer();
    return site_.analyzer.divisor(tensor->shape.back()) * tensor->type.bytes() % kVectorBytes == 0;
  }

  /// TMA's writes are not ordered with the threads' own accesses.
  bool is_only_access() const {
    const Buffer& tensor = storage_of(store_.box.buffer());
    int mentions = 0;
    visit_exprs(state_.kernel.body, [&](const Expr& node) {
      mentions += node->buffer && storage_of(node->buffer) == tensor ? 1 : 0;
    });
    const bool signals = contains(state_.kernel.body, [](const Stmt& stmt) {
      const auto* atomic = stmt.as<Atomic>();
      return stmt.kind() == StmtKind::Extern ||
             (atomic != nullptr &&
              (atomic->order != MemoryOrder::Relaxed || atomic->variable.defined()));
    });
    return (mentions == 1 || mentions == disjoint_stores()) && !signals &&
           !state_.function.may_alias.contains(tensor);
  }

  /// How many box stores into the tensor stand beside this one, itself included, if no two
  /// share a column. Else 0.
  int disjoint_stores() const {
    std::set<int64_t> starts;
    const int64_t width = store_.box.extents.back();
    bool are_disjoint = !site_.in_loop && !store_.is_transposed;
    visit(state_.kernel.body, [&](const Stmt& stmt) {
      const auto* loop = stmt.as<Parallel>();
      const auto other = loop != nullptr ? as_box_store(*loop, state_.kernel.thread) : std::nullopt;
      if (!other || other->box.buffer() != store_.box.buffer()) return;
      const auto gap =
          Analyzer()
              .simplify(other->box.origin->args.back() - store_.box.origin->args.back())
              .as_int();
      are_disjoint = are_disjoint && !other->is_transposed && other->box.extents.back() == width &&
                     gap && *gap % width == 0 && starts.insert(*gap).second;
    });
    return are_disjoint ? static_cast<int>(starts.size()) : 0;
  }

  /// Of the tensor, for this thread's warp.
  Region own_part(const Expr& chunk) const {
    const std::vector<Expr> block = outer_->index(warp(), chunk);
    return store_.part(block[0], block[1] * columns_, columns_);
  }

  std::optional<TensorCopy> plan(const Expr& chunk, const Expr& slot) const {
    return plan_tensor_copy(
        state_, own_part(chunk),
        {address(staging_, {warp(), slot, 0, 0}), store_.in_order({1, 1}, kRows, columns_)},
        site_.analyzer);
  }

  /// A loop over the chunk of every warp, from row `top` on; `body` gets the staged element, its
  /// group of rows, and its row and column in that group.
  Stmt over_chunks(const Layout& in_warp, const Expr& chunk, const Expr& slot,
                   const std::function<Store(const Expr&, const std::vector<Expr>&)>& body,
                   const Expr& top = 0) const {
    const Layout layout = Layout::spatial({warps(), 1, 1}) * in_warp;
    const auto at_point = [&](const std::vector<Expr>& point) {
      const std::vector<Expr> block = outer_->index(point[0], chunk);
      const Expr row = top + point[1];
      const Expr staged = address(staging_, store_.in_order({point[0], slot}, row, point[2]));
      const Store store = body(staged, {block[0], row, block[1] * columns_ + point[2]});
      return Block{loop_.body[0].with(store)};
    };
    Parallel loop = *parallel_loop(stmt_.location(), layout.shape(), at_point).as<Parallel>();
    loop.layout = layout.handle();
    return stmt_.with(loop);
  }

  /// Under TMA's swizzle, two neighbouring rows of 32-bit sums meet the same banks. Where products
  /// compete for those, odd rows store their halves in the other order.
  bool alternates() const {
    return site_.in_loop && width_ == 128 && columns_ == 32 && !store_.is_transposed &&
           store_.value.op() == Op::Load && store_.value->buffer->scope == Scope::Fragment;
  }

  Stmt fill(const Expr& chunk, const Expr& slot) const {
    return over_chunks(
        *chunk_, chunk, slot, [&](const Expr& staged, const std::vector<Expr>& point) {
          const auto value_at = [&](const Expr& column) {
            return substitute(store_.value, {{loop_.variables[0], point[0] * kRows + point[1]},
                                             {loop_.variables[1], column}});
          };
          if (!alternates()) return Store{staged, value_at(point[2])};
          std::vector<Expr> place = staged->args;
          const Expr own = place.back();
          const auto moved = [&](const Expr& by) { return (own / 16 + by) % 2 * 16 + own % 16; };
          place.back() = moved(point[1]);
          return Store{
              address(staging_, place),
              select(eq(point[1] % 2, 1), value_at(point[2] - own + moved(1)), value_at(point[2]))};
        });
  }

  /// With a producer, the assembler can be told that this is the same across the warp.
  Expr warp() const {
    return state_.has_producer ? state_.warp - site_.range.first / kWarp : site_.thread / kWarp;
  }

  /// Only after `elect` does the assembler issue a TMA instruction without a loop over the lanes.
  Block by_one_lane(const Block& body) const {
    if (!state_.has_producer) return {stmt_.with(If{eq(site_.thread % kWarp, 0), body})};
    const Expr chosen = address(state_.kernel.allocate("chosen", kUInt32, Scope::Local, {1}), {0});
    return {issue(stmt_.location(), "elect", {chosen}), stmt_.with(If{ne(load(chosen), 0), body})};
  }

  /// Of `count` chunks from `first` on.
  Block store_by_tma(const Expr& first, int64_t count, int64_t slots) const {
    const SourceLocation& at = stmt_.location();
    Block block = by_one_lane({issue(at, "tma.wait_read", {slots / count - 1})});
    block.push_back(issue(at, "warp.sync"));
    Block send;
    for (int64_t i = 0; i < count; ++i) {
      const Expr chunk = first + i;
      const Expr slot = count == slots ? Expr(i) : chunk % slots;
      block.push_back(fill(chunk, slot));
      append(send,
             issue_tensor_copy(state_, *plan(chunk, slot), store_.adds ? "add" : "store", {}, at));
    }
    send.push_back(issue(at, "tma.commit"));
    append(block, {issue(at, "fence.proxy"), issue(at, "warp.sync")});
    append(block, by_one_lane(send));
    return block;
  }

  Block store_by_rows(const Expr& chunk, int64_t slots) const {
    // Where the tensor's rows are not aligned, neighbouring lanes should take neighbouring
    // elements.
    const int64_t run = std::gcd(int64_t{128} / store_.box.type().bits,
                                 site_.analyzer.divisor(site_.analyzer.simplify(memory_offset(
                                     state_, store_.box.at_long({variable("row"), 0})))));
    const Layout by_rows =
        coalesced_layout({kRows, columns_}, kWarp, store_.is_transposed ? 0 : 1, run);
    const Stmt sync = issue(stmt_.location(), "warp.sync");
    const auto store = [&](const Expr& staged, const std::vector<Expr>& point) {
      const Expr target = store_.box.at_long(store_.in_order({}, point[1], point[2]));
      return Store{substitute(target, {{store_.group, point[0]}}), load(staged)};
    };
    Stmt empty = over_chunks(by_rows, chunk, chunk % slots, store);
    // A guard costs several times what a narrow store does, and a chunk inside the tensor needs
    // none.
    if (run * store_.box.type().bytes() < kVectorBytes) {
      const Expr row = variable("row");
      const Layout one_row = coalesced_layout({1, columns_}, kWarp, 1, 1);
      const For edge{
          row, kRows, {over_chunks(one_row, chunk, chunk % slots, store, row)}, LoopKind::Rolled};
      empty = stmt_.with(If{lies_inside(own_part(chunk)), {empty}, {stmt_.with(edge)}});
    }
    return {sync, fill(chunk, chunk % slots), sync, empty};
  }

  Lowering& state_;
  const Stmt& stmt_;
  const Parallel& loop_;
  const Site& site_;
  BoxStore store_;
  int stores_left_;  ///< In the kernel, this one included.
  int width_ = 0;    ///< Of a chunk, in bytes.
  int64_t columns_ = 0;
  std::optional<Layout> chunk_;
  std::optional<Layout> outer_;  ///< Which warp holds which chunks.
  Buffer staging_;
};

/// The last store of the consumers' own body, if nothing from there on uses shared memory.
const void* final_store(const Lowering& state) {
  const Block& root = state.kernel.body;
  const Block& body = state.has_producer ? root.back().as<Threads>()->body : root;
  for (auto stmt = body.rbegin(); stmt != body.rend(); ++stmt) {
    if (effects_of(*stmt).touches(Scope::Shared)) break;
    const auto* loop = stmt->as<Parallel>();
    if (loop != nullptr && as_box_store(*loop, state.kernel.thread)) return stmt->identity();
  }
  return nullptr;
}

}  // namespace

void stage_stores(Lowering& state) {
  const void* last = final_store(state);
  const auto store_in = [&](const Stmt& stmt) {
    const auto* loop = stmt.as<Parallel>();
    return loop != nullptr ? as_box_store(*loop, state.kernel.thread) : std::nullopt;
  };
  int stores = 0;
  visit(state.kernel.body, [&](const Stmt& stmt) { stores += store_in(stmt) ? 1 : 0; });
  state.rewrite([&](const Stmt& stmt, const Site& site, Block& out) {
    const auto store = store_in(stmt);
    if (!store ||
        !StoreStager(state, stmt, site, *store, stores--).stage(stmt.identity() == last, out))
      out.push_back(stmt);
  });
}

}  // namespace smalti::cuda
