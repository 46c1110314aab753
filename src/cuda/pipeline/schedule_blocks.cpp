// Maps the program's grid onto the hardware's blocks, and its ranges of threads onto branches.
// Where the order of blocks matters, the launch is one-dimensional and each block works out its
// place: in panels that reuse L2, in clusters, and with the longest first. A
// persistent block loops over every so many places, so that the producer loads one while the
// consumers finish another; uneven places are then taken in pairs of equal work.
#include <algorithm>

#include "cuda/occupancy.h"
#include "cuda/passes.h"
#include "cuda/pipeline/early_prefetch.h"
#include "cuda/pipeline/rings.h"
#include "cuda/pipeline/unevenness.h"
#include "ir/walk.h"
#include "passes/access.h"

namespace smalti::cuda {
namespace {

/// Among more uneven blocks than this in a row, the hardware's own scheduling evens out better.
constexpr int kMostFolded = 16;

bool imports_read_grid(const Lowering& state) {
  const auto reads = [](const Kernel& kernel) {
    return kernel.imported_source.find("blockIdx") != std::string::npos ||
           kernel.imported_source.find("gridDim") != std::string::npos;
  };
  return std::ranges::any_of(state.function.kernels, reads) &&
         contains(state.kernel.body,
                  [](const Stmt& stmt) { return stmt.kind() == StmtKind::Extern; });
}

class BlockScheduler {
 public:
  explicit BlockScheduler(Lowering& state)
      : state_(state),
        kernel_(state.kernel),
        at_(kernel_.location),
        places_(kernel_.block),
        grid_(kernel_.grid),
        uneven_(find_unevenness(kernel_)),
        cluster_(state.cluster_size()) {
    const Analyzer analyzer(state.function, kernel_);
    Expr total = int_constant(kInt64, 1);
    for (int axis = 0; axis < 3; ++axis) {
      const Expr extent = kernel_.grid[axis] / state.cluster[axis];
      extents_[axis] = cast(kUInt32, extent);
      total = total * maximum(extent, 0);
      is_flat_ = is_flat_ || (axis > 0 && analyzer.bounds(extent).high > 65535);
    }
    const bool has_panels = order_.panel > 0 && !extents_[0].is_int(1) && !extents_[1].is_int(1);
    is_flat_ = is_flat_ || state.persistent || cluster_ > 1 || uneven_.axis >= 0 || has_panels;
    // The program's own clusters are neighbours in the hardware's grid.
    if (kernel_.launch.cluster > 1 && !state.persistent && cluster_ == 1) is_flat_ = false;
    if (is_flat_ && !state.persistent && cluster_ == 1 && imports_read_grid(state)) {
      state.note(at_, "the blocks keep the grid's order, since imported source reads it");
      is_flat_ = false;
    }
    if (!is_flat_) return;
    Expr launched = total;
    if (state.persistent) {
      kernel_.launch.processors = variable("processors");
      wave_ = maximum(cost::cores_for_clusters(kernel_.launch.processors, cluster_) *
                          state.resident_blocks / cluster_,
                      1);
      launched = minimum(total, wave_);
      if (uneven_.axis >= 0) {
        folds_ = extents_[uneven_.axis] <= kMostFolded && total >= 4 * wave_;
        launched = select(folds_, launched, total);
      }
    }
    kernel_.grid = {launched * cluster_, 1, 1};
    kernel_.block = {variable("block"), variable("block_y"), variable("block_z")};
    kernel_.launch.cluster = cluster_;
  }

  /// `work`, for each place in the grid that this block serves.
  Block serve(const Block& work, bool is_producer = false) const {
    const Expr turn = variable("turn");
    Block body = after_previous_kernel(work, turn, is_producer);
    if (!is_flat_) return body;
    const Expr first = cast(kUInt32, kernel_.block[0] / cluster_);
    if (folds_.defined()) return serve_in_folds(body, first, turn);
    Block block = decode(state_.persistent ? first + cast(kUInt32, turn * wave_) : first);
    append(block, body);
    if (!state_.persistent) return duplicate(block);
    const Expr total = extents_[0] * extents_[1] * extents_[2];
    const Expr turns = cast(kInt32, ceil_div(total - first, cast(kUInt32, wave_)));
    return duplicate({Stmt(at_, For{turn, turns, block, LoopKind::Rolled})});
  }

 private:
  /// Whether the statement may run before the stream's previous kernel has ended.
  bool can_be_early(const Stmt& stmt) const {
    const Effects effects = effects_of(stmt);
    const auto may_change = [&](const Buffer& buffer) {
      return buffer->scope == Scope::Global && !kernel_.constants.contains(buffer);
    };
    // A TMA instruction names its tensor by way of a map.
    const auto is_opaque = [&](const Stmt& inner) {
      const auto* op = inner.as<Issue>();
      if (op == nullptr) return inner.kind() == StmtKind::Extern || inner.kind() == StmtKind::Print;
      return std::ranges::any_of(kernel_.launch.tensor_maps, [&](const TensorMap& map) {
        const auto names = [&](const Expr& each) { return each->buffer == map.handle; };
        return std::ranges::any_of(op->operands, names) && may_change(map.tensor);
      });
    };
    return !kernel_.constants.empty() && std::ranges::none_of(effects.reads, may_change) &&
           std::ranges::none_of(effects.writes, may_change) && !contains({stmt}, is_opaque) &&
           !leaves_early({stmt});
  }

  /// Waits as late as it can, even inside loops: a wait that is already over costs next to nothing.
  Block waiting_late(const Block& block, const Stmt& wait) const {
    Block out;
    for (auto stmt = block.begin(); stmt != block.end(); ++stmt) {
      if (!can_be_early(map_bodies(*stmt, [](const Block&) { return Block{}; }))) {
        out.push_back(wait);
        out.insert(out.end(), stmt, block.end());
        break;
      }
      out.push_back(map_bodies(*stmt, [&](const Block& body) { return waiting_late(body, wait); }));
    }
    return out;
  }

  /// What a producer does until the stream's previous kernel ends.
  Block while_waiting(const Block& done, const Block& rest, const Expr& turn) const {
    const Block prefetches = prefetch_first_steps(state_, done, rest, places_, grid_);
    if (prefetches.empty()) return {};
    state_.note(at_,
                "tiles that one block alone reads are prefetched while the previous kernel ends");
    return state_.persistent ? Block{Stmt(at_, If{eq(turn, 0), prefetches})} : prefetches;
  }

  /// `work`, with a wait for the stream's previous kernel before the first statement that needs it.
  /// Only a producer may go without, since the next kernel's wait must cover that one too.
  Block after_previous_kernel(const Block& work, const Expr& turn, bool is_producer) const {
    if (!kernel_.launch.starts_early) return work;
    const auto late =
        std::ranges::find_if_not(work, [&](const Stmt& stmt) { return can_be_early(stmt); });
    if (is_producer && late == work.end()) {
      state_.note(at_, "the producer loads constant tensors while the previous kernel runs");
      return work;
    }
    ExprSet used;
    visit_exprs(work, [&](const Expr& node) {
      if (node.op() == Op::Variable) used.insert(node);
    });
    Expr known = 0;
    for (const Expr& place : places_) {
      if (used.contains(place)) known = known | cast(kInt32, place);
    }
    Block block(work.begin(), late);
    if (is_producer) append(block, while_waiting(block, {late, work.end()}, turn));
    const Stmt wait = issue(at_, "launch.wait", {known});
    if (is_producer && !kernel_.constants.empty()) {
      append(block, waiting_late({late, work.end()}, wait));
      return block;
    }
    block.push_back(wait);
    if (kernel_.releases_late) block.push_back(issue(at_, "launch.release"));
    block.insert(block.end(), late, work.end());
    return block;
  }

  /// A block takes a long place and then the short one that makes up for it, again and again. Where
  /// the launch has a block for every place, each takes its own.
  Block serve_in_folds(const Block& body, const Expr& first, const Expr& turn) const {
    const Expr wave = cast(kUInt32, wave_);
    const Expr count = cast(kUInt32, turn);
    Block block = decode(select(folds_, (first + count / 2 * wave) * 2 + count % 2, first));
    append(block, body);
    const Expr total = extents_[0] * extents_[1] * extents_[2];
    const Expr turns = ceil_div((total + 1) / 2 - first, wave) + ceil_div(total / 2 - first, wave);
    return duplicate(
        {Stmt(at_, For{turn, select(folds_, cast(kInt32, turns), 1), block, LoopKind::Rolled})});
  }

  Expr bind(const char* name, const Expr& value, Block& out) const {
    Expr bound = variable(name, value.type());
    out.emplace_back(at_, Let{bound, value});
    return bound;
  }

  /// Walks a grid `height` rows at a time, down before across. Returns the column and the row.
  std::pair<Expr, Expr> in_panels(const Expr& number, const Expr& columns, const Expr& rows,
                                  const Expr& height, bool snakes, Block& out) const {
    const Expr panel = bind("panel", number / (height * columns), out);
    const Expr within = bind("within", number % (height * columns), out);
    const Expr tall = bind("height", minimum(height, rows - panel * height), out);
    const Expr column = within / tall;
    return {snakes ? select(eq(panel % 2, 0), column, columns - 1 - column) : column,
            panel * height + within % tall};
  }

  /// In clusters. Where a wave is larger than a panel, rows in order are as compact, and only one
  /// of them is split between two waves, which both read its tiles.
  Expr panel_height(int across, int down) const {
    const int usual = std::max(1, std::min(order_.panel, 256) / state_.cluster[down]);
    const int widest = state_.machine.cores * state_.resident_blocks / (cluster_ * usual);
    const Expr is_narrow = extents_[across] <= widest && extents_[down] > usual;
    return cast(kUInt32,
                order_.kind == BlockOrder::Kind::Compact ? select(is_narrow, 1, usual) : usual);
  }

  Block decode(const Expr& position) const {
    Block out;
    const Expr number = bind("place", position, out);
    const Expr plane = extents_[0] * extents_[1];
    std::array<Expr, 3> place{number % extents_[0], number / extents_[0] % extents_[1],
                              number / plane};
    if (uneven_.axis >= 0) {
      // A panel holds about two waves: few enough rows for L2, and enough blocks to even out.
      const int second = uneven_.axis == 0 ? 1 : 0;
      const int third = uneven_.axis == 2 ? 1 : 2;
      const Expr& columns = extents_[uneven_.axis];
      const Expr height = maximum(2 * state_.machine.cores * state_.resident_blocks / columns, 1);
      auto [column, row] =
          in_panels(number, columns, extents_[second] * extents_[third], height, false, out);
      if (folds_.defined()) {
        const Expr within = number % columns;
        const Expr folded = select(eq(within % 2, 0), within / 2, columns - 1 - within / 2);
        column = select(folds_, folded, column);
        row = select(folds_, number / columns, row);
      }
      place[uneven_.axis] = uneven_.grows ? columns - 1 - column : column;
      place[second] = row % extents_[second];
      place[third] = row / extents_[second];
    } else if (order_.panel > 0) {
      const int across = order_.kind == BlockOrder::Kind::Columns ? 1 : 0;
      const int down = 1 - across;
      std::tie(place[across], place[down]) = in_panels(
          number % plane, extents_[across], extents_[down], panel_height(across, down), true, out);
    }
    for (int axis = 0; axis < 3; ++axis) {
      Expr value = cast(kInt32, place[axis]);
      if (const int size = state_.cluster[axis]; size > 1)
        value = value * size + kernel_.block[0] / state_.cluster_stride(axis) % size;
      out.emplace_back(at_, Let{places_[axis], cast(places_[axis].type(), value)});
    }
    return out;
  }

  Lowering& state_;
  Kernel& kernel_;
  SourceLocation at_;
  std::array<Expr, 3> places_;   ///< The program's block indices.
  std::array<Expr, 3> grid_;     ///< The program's.
  std::array<Expr, 3> extents_;  ///< The same, in clusters.
  Unevenness uneven_;
  BlockOrder order_ = *kernel_.plan.order;
  int cluster_;
  bool is_flat_ = false;
  Expr folds_;  ///< Whether a launch of uneven, persistent blocks has only one wave.
  Expr wave_;   ///< The clusters that run at once.
};

Block as_branches(const Block& block, const Expr& thread) {
  return rewrite(block, [&](const Stmt& stmt, Block& out) {
    const auto* threads = stmt.as<Threads>();
    if (threads == nullptr) return out.push_back(stmt);
    const auto [first, count] = threads->range;
    out.push_back(
        stmt.with(If{(first == 0 ? bool_constant(true) : thread >= first) && thread < first + count,
                     threads->body}));
  });
}

/// The producer gives its registers to the consumers.
Block as_roles(Lowering& state, const BlockScheduler& scheduler) {
  Kernel& kernel = state.kernel;
  const SourceLocation& at = kernel.location;
  const int consumers = state.consumer_threads();
  Block common;
  Block producer;
  Block consumer;
  const int roomy = cost::consumer_registers(state.machine, consumers, state.resident_blocks, 40);
  const int kept =
      state.footprint.fragment_registers + 2 * kWorkingRegisters <= roomy ? 40 : kFewestRegisters;
  // Registers that nobody needs leave room for the next kernel to start in.
  const bool spares =
      !kernel.constants.empty() &&
      state.footprint.fragment_registers + 2 * kWorkingRegisters <=
          cost::register_file(state.machine) / state.resident_blocks / kernel.threads;
  if (consumers * state.resident_blocks > kWarpgroup && !spares &&
      state.machine.offers(Meaning::RegistersGrow)) {
    producer.push_back(issue(at, "registers.shrink", {kept}));
    consumer.push_back(
        issue(at, "registers.grow",
              {cost::consumer_registers(state.machine, consumers, state.resident_blocks, kept)}));
  }
  for (const Stmt& stmt : kernel.body) {
    const auto* role = stmt.as<Threads>();
    if (role == nullptr) {
      if (effects_of(stmt).touches(Scope::Global))
        internal_error("a tensor is used outside the roles", at);
      common.push_back(stmt);
    } else if (role->range.first == 0) {
      append(consumer, scheduler.serve(role->body));
    } else {
      // Only after `elect` does the assembler know that one lane issues each TMA instruction.
      const Expr chosen = address(kernel.allocate("chosen", kUInt32, Scope::Local, {1}), {0});
      Block work = scheduler.serve(role->body, true);
      // A block must not end while its neighbour can still signal it.
      for (const Ring& ring : state.rings) {
        if (ring.multicast) work.push_back(drain_ring(ring, at));
      }
      const Stmt loads(at, If{ne(load(chosen), 0), work});
      producer.emplace_back(at, If{eq(state.warp, consumers / state.machine.warp_size),
                                   {issue(at, "elect", {chosen}), loads}});
    }
  }
  append(consumer, state.epilogue);
  common.emplace_back(at,
                      If{state.warp >= consumers / state.machine.warp_size, producer, consumer});
  kernel.launch.resident_blocks = state.resident_blocks;
  return common;
}

}  // namespace

void schedule_blocks(Lowering& state) {
  Kernel& kernel = state.kernel;
  if (kernel.launch.resident_blocks == 0) kernel.launch.resident_blocks = blocks_to_declare(state);
  const BlockScheduler scheduler(state);
  kernel.launch.starts_early = *kernel.plan.early_launch;
  if (state.has_producer) {
    kernel.body = as_roles(state, scheduler);
  } else {
    kernel.body = scheduler.serve(as_branches(kernel.body, kernel.thread));
    append(kernel.body, state.epilogue);
  }
  if (state.persistent) state.note(kernel.location, "blocks are persistent");
}

}  // namespace smalti::cuda
