// Moves the loads that TMA can do to a producer warpgroup, which runs ahead of the program's own
// threads. The producer gets the program's control flow and those loads; the consumers wait for a
// tile just before its first use and hand it back after its last.
//
//   for k in pipelined:              producer:  for k: reserve(s); copy(A[k], a[s])
//     copy(A[k], a); gemm(a)   ->    consumers: for k: acquire(s); gemm(a[s]); release
//
// A load moves only if it fills its tile, nothing in the kernel writes its tensor, and the producer
// can work out on its own whether and from where it happens. A kernel that schedules its own
// threads is left alone.
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "cuda/passes.h"
#include "cuda/pipeline/rings.h"
#include "cuda/pipeline/tensor_copy.h"
#include "cuda/pipeline/unevenness.h"
#include "cuda/tiles/shared_tiles.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/liveness.h"
#include "passes/variance.h"
#include "plan/rules.h"
#include "runtime/cuda_headers.h"

namespace smalti::cuda {
namespace {

/// A load that the producer takes over.
struct Channel {
  Block loads;                      ///< Copies that fill one tile between them.
  const void* first_use = nullptr;  ///< Statements of the load's own block.
  const void* last_use = nullptr;
  int stages = 0;        ///< Of the pipelined loop around it, if any.
  int most_parts = 1;    ///< Into how many it can be cut, for as many blocks to load.
  int shared_axis = -1;  ///< Of the grid, if the blocks along it do.
  size_t ring = 0;
  Buffer staged;
  Expr stage;

  const Copy& copy() const { return *loads[0].as<Copy>(); }
  const SourceLocation& location() const { return loads[0].location(); }
  const Buffer& tile() const { return copy().destination.buffer(); }
  int64_t bytes() const { return product(static_shape(tile())) * tile()->type.bytes(); }
};

Region part_of(const Region& region, const Expr& which, int parts) {
  const int axis = region.long_axes()[0];
  return region.slice(axis, which * (region.extents[axis] / parts), region.extents[axis] / parts);
}

/// What the producer cannot read ahead of the consumers.
BufferSet changing_memory(const Lowering& state) {
  BufferSet buffers = written_tensors(state.function, state.kernel);
  for (const Buffer& buffer : state.kernel.buffers) {
    if (buffer->scope != Scope::Local) buffers.insert(buffer);
  }
  return buffers;
}

bool meets_cluster(const Stmt& stmt) {
  return as_issue(stmt, Meaning::ClusterSync) != nullptr ||
         as_issue(stmt, Meaning::MoveRemote) != nullptr;
}

/// A producer that has ended counts as having come to its cluster's barriers. So a block may meet
/// its cluster, but only once all its tiles are loaded.
bool loads_after_meeting(const Block& block, bool& has_met) {
  return std::ranges::any_of(block, [&](const Stmt& stmt) {
    const auto* copy = stmt.as<Copy>();
    if (copy != nullptr && copy->source.scope() == Scope::Global &&
        copy->destination.scope() == Scope::Shared)
      return has_met;
    has_met = has_met || (stmt.kind() != StmtKind::If && contains({stmt}, meets_cluster));
    bool loads = false;
    for_each_body(stmt,
                  [&](const Block& body) { loads = loads || loads_after_meeting(body, has_met); });
    return loads;
  });
}

/// Whether imported code would neither wait for a producer's threads, nor notice them or another
/// order of the blocks. It may use no tile that the producer could load.
bool is_plain_call(const Lowering& state, const Extern& call) {
  const auto is_nosy = [](const std::string& text) {
    for (size_t at = 0; (at = text.find("#include", at)) != std::string::npos; ++at) {
      const std::string_view name =
          std::string_view(text).substr(std::min(text.find_first_of("<\"", at) + 1, text.size()));
      const auto is_it = [&](const CudaHeader& header) { return name.starts_with(header.name); };
      if (!name.starts_with("cuda_") && std::ranges::none_of(built_in_headers(), is_it))
        return true;
    }
    return std::ranges::any_of(
        std::array{"sync", "bar.", "barrier", "blockDim", "blockIdx", "gridDim", "%ntid", "%cta",
                   "%ncta", "cluster", "setmaxnreg", "griddep", "__shared__"},
        [&](const char* word) { return text.find(word) != std::string::npos; });
  };
  return !is_nosy(call.function) &&
         std::ranges::none_of(state.function.kernels,
                              [&](const Kernel& each) { return is_nosy(each.imported_source); }) &&
         std::ranges::none_of(call.arguments, [](const Expr& each) {
           return each.op() == Op::Address && each->buffer->scope != Scope::Local &&
                  each->buffer->scope != Scope::Fragment;
         });
}

class Specialiser {
 public:
  explicit Specialiser(Lowering& state)
      : state_(state),
        kernel_(state.kernel),
        changing_(changing_memory(state)),
        exposed_(exposed_tiles(kernel_)),
        hidden_(kernel_, changing_),
        analyzer_(state.function, kernel_) {}

  void run() {
    find_channels(kernel_.body, 0);
    if (std::none_of(channels_.begin(), channels_.end(),
                     [](const Channel& c) { return c.stages > 0; })) {
      return;
    }
    const int consumers = kernel_.threads;
    kernel_.threads += kWarpgroup;
    state_.has_producer = true;
    check_schedule();
    make_rings();
    const SourceLocation& at = kernel_.location;
    Block body;
    for (const Ring& ring : state_.rings) append(body, start_ring(ring));
    body.emplace_back(at, Threads{{consumers, 1}, duplicate(producer_part(kernel_.body))});
    body.emplace_back(at, Threads{{0, consumers}, consumer_part(kernel_.body)});
    kernel_.body = std::move(body);
  }

 private:
  void find_channels(const Block& block, int stages) {
    const Analyzer::Scope scope(analyzer_);
    for (size_t i = 0; i < block.size(); ++i) {
      const Stmt& stmt = block[i];
      if (stmt.kind() == StmtKind::Let) analyzer_.enter(stmt);
      if (stmt.kind() == StmtKind::Copy && !by_load_.contains(stmt.identity()))
        consider(block, i, stages);
      if (stmt.kind() == StmtKind::Parallel || hidden_.diverges(stmt)) continue;
      const auto* loop = stmt.as<For>();
      map_bodies_in_context(stmt, analyzer_, [&](const Block& body) {
        find_channels(body, loop != nullptr && loop->stages > 0 ? loop->stages : stages);
        return Block{};
      });
    }
    if (stages > 0) join_operands(block);
  }

  /// Tiles that feed one product, some by way of registers, are waited for and handed back as one.
  void join_operands(const Block& block) {
    const auto is_product = [](const Stmt& stmt) { return stmt.kind() == StmtKind::Gemm; };
    const auto position = [&](const void* stmt) {
      return std::ranges::find(block, stmt, &Stmt::identity);
    };
    auto product = std::ranges::find_if(block, is_product);
    if (product == block.end() || leaves_early(block)) return;
    // The product may be taken in parts, each of which reads some of an operand.
    const Effects first_part = effects_of(*product);
    for (const Channel& channel : channels_) {
      const auto last = position(channel.last_use);
      if (last != block.end() && is_product(*last) && first_part.touches(channel.tile()) &&
          !std::any_of(product, last, [&](const Stmt& each) {
            return is_product(each) && !effects_of(each).touches(channel.tile());
          }))
        product = std::max(product, last);
    }
    std::vector<Channel*> joined;
    auto first = product;
    for (Channel& channel : channels_) {
      const auto last = position(channel.last_use);
      if (last > product ||
          (last < product && effects_of(Block(last + 1, product + 1)).touches(channel.tile())))
        continue;
      joined.push_back(&channel);
      first = std::min(first, position(channel.first_use));
    }
    const auto is_late = [&](const Channel* each) {
      return position(each->loads.back().identity()) > first;
    };
    if (joined.size() < 2 || std::ranges::any_of(joined, is_late)) return;
    for (Channel* channel : joined) {
      channel->first_use = first->identity();
      channel->last_use = product->identity();
    }
  }

  std::string obstacle_to(const Copy& copy) const {
    const Buffer& tile = copy.destination.buffer();
    const Expr safe = kernel_.safe_value(copy.source.buffer());
    if (copy.path != CopyPath::Any) return "the program forbids it";
    if (changing_.contains(storage_of(copy.source.buffer()))) return "the kernel writes the tensor";
    if (hidden_.varies(copy.source.origin)) return "its index depends on what the kernel computes";
    if (exposed_.contains(storage_of(tile))) return "the tile has a view";
    if (safe.op() != Op::Constant || safe->bits != 0) return "the tensor has a safe value";
    if (shared_bytes(state_, tile) % 128 != 0) return "the tile is no multiple of 128 bytes";
    std::string obstacle;
    plan_tensor_copy(state_, copy.source, copy.destination, analyzer_, &obstacle);
    return obstacle;
  }

  void consider(const Block& block, size_t position, int stages) {
    const Stmt& stmt = block[position];
    const Copy& copy = *stmt.as<Copy>();
    if (copy.source.scope() != Scope::Global || copy.destination.scope() != Scope::Shared ||
        copy.path != CopyPath::Any || copy.combine) {
      return;
    }
    const auto first = block.begin() + static_cast<ptrdiff_t>(position);
    const auto count = static_cast<ptrdiff_t>(filling_copies({first, block.end()}));
    Channel channel{.loads = {first, first + count}, .stages = stages};
    std::string obstacle = count == 0 ? "it fills only a part or a view of the tile" : "";
    for (const Stmt& load : channel.loads) {
      if (obstacle.empty()) obstacle = obstacle_to(*load.as<Copy>());
    }
    if (obstacle.empty() && !find_uses(block, position + count - 1, channel)) {
      obstacle = "the tile is read outside the block that loads it";
    }
    if (!obstacle.empty()) {
      if (stages > 0) state_.note(stmt.location(), "this copy cannot use TMA: " + obstacle);
      return;
    }
    const int wished =
        std::max(2, std::ranges::max(kernel_.plan.cluster.value_or(std::array{1, 1})));
    while (count == 1 && channel.most_parts < wished && splits(copy, 2 * channel.most_parts))
      channel.most_parts *= 2;
    for (const Stmt& load : channel.loads) by_load_[load.identity()] = channels_.size();
    channels_.push_back(std::move(channel));
  }

  /// Whether each part can be loaded on its own.
  bool splits(const Copy& copy, int parts) const {
    bool possible = copy.source.long_axes().size() > 1 &&
                    copy.source.long_extents()[0] % (int64_t{8} * parts) == 0;
    for (int part = 0; possible && part < parts; ++part) {
      possible = plan_tensor_copy(state_, part_of(copy.source, part, parts),
                                  part_of(copy.destination, part, parts), analyzer_)
                     .has_value();
    }
    return possible;
  }

  bool find_uses(const Block& block, size_t position, Channel& channel) const {
    const Stmt* last = nullptr;
    bool may_leave = false;
    bool is_in_flight = false;  // A product that the program waits for itself still reads the tile.
    const auto starts_product = [](const Stmt& inner) {
      return inner.kind() == StmtKind::Gemm && inner.as<Gemm>()->self_timed;
    };
    for (size_t i = position + 1; i < block.size(); ++i) {
      may_leave = may_leave || leaves_early({block[i]});
      const Effects effects = effects_of(block[i]);
      const Issue* wait = as_issue(block[i], Meaning::MatrixWait);
      const bool ends_product = is_in_flight && wait != nullptr && wait->operands[0].is_int(0);
      if (!effects.touches(channel.tile()) && !ends_product) continue;
      is_in_flight = !ends_product && (is_in_flight || contains({block[i]}, starts_product));
      if (last != nullptr && effects.writes.contains(channel.tile()) &&
          !is_live_after(kernel_.body, *last, channel.tile())) {
        break;
      }
      const auto reloads = [&](const Stmt& inner) {
        const auto* copy = inner.as<Copy>();
        return copy != nullptr && copy->source.scope() == Scope::Global &&
               copy->destination.buffer() == channel.tile();
      };
      if (may_leave || contains({block[i]}, reloads)) return false;
      last = &block[i];
      if (channel.first_use == nullptr) channel.first_use = last->identity();
      channel.last_use = last->identity();
    }
    return last != nullptr && !is_in_flight && !is_live_after(kernel_.body, *last, channel.tile());
  }

  /// The variables whose values may differ between neighbours along a grid axis.
  Variance along(int axis) const {
    Kernel across = kernel_;
    across.thread = kernel_.block[axis];
    return Variance(across);
  }

  bool holds_channel(const Stmt& stmt) const {
    return contains({stmt}, [&](const Stmt& inner) { return by_load_.contains(inner.identity()); });
  }

  /// Blocks can be persistent if all do the same work. Neighbours can share a load if they also run
  /// in step, which only products by wgmma can afford.
  void check_schedule() {
    state_.persistent = kernel_.plan.persistent != false && !contains(kernel_.body, meets_cluster);
    const std::array<int, 2> wished = kernel_.plan.cluster.value_or(std::array{1, 1});
    bool can_cluster =
        plan::allows_clusters(state_.machine) && kernel_.launch.cluster == 1 &&
        contains(kernel_.body, [](const Stmt& s) { return as_async_gemm(s) != nullptr; });
    for (int axis = 0; axis < 3; ++axis) {
      const int blocks = axis < 2 ? wished[axis] : 1;
      can_cluster = can_cluster && analyzer_.divisor(kernel_.grid[axis]) % blocks == 0;
      if (kernel_.grid[axis].is_int(1)) continue;
      const Variance variance = along(axis);
      const bool is_uneven = contains(
          kernel_.body, [&](const Stmt& s) { return variance.diverges(s) && holds_channel(s); });
      // Where the work grows evenly along the axis, long blocks can be matched with short ones.
      if (is_uneven) state_.persistent = state_.persistent && find_unevenness(kernel_).axis == axis;
      const auto is_shared = [&](const Channel& each) { return is_common(each, variance, 1); };
      if (blocks > 1 && (is_uneven || std::ranges::none_of(channels_, is_shared)))
        can_cluster = false;
    }
    if (can_cluster && find_unevenness(kernel_).axis < 0)
      std::ranges::copy(wished, state_.cluster.begin());
  }

  bool is_common(const Channel& channel, const Variance& variance, int blocks) const {
    return channel.stages > 0 && channel.most_parts >= blocks && sites_of(channel.tile()) == 1 &&
           !variance.varies(channel.copy().source.origin);
  }

  int sites_of(const Buffer& tile) const {
    return static_cast<int>(std::count_if(channels_.begin(), channels_.end(),
                                          [&](const Channel& c) { return c.tile() == tile; }));
  }

  /// Loads into one tile share its stages. Tiles that are used together share their barriers.
  bool share_ring(const Channel& a, const Channel& b) const {
    return a.tile() == b.tile() || (a.first_use == b.first_use && a.last_use == b.last_use &&
                                    sites_of(a.tile()) == 1 && sites_of(b.tile()) == 1);
  }

  const char* sharing(const Channel& channel) const {
    if (channel.shared_axis < 0) return "";
    return state_.cluster[channel.shared_axis] == 2 ? " for two blocks at once"
                                                    : " for several blocks at once";
  }

  void make_rings() {
    for (int axis = 0; axis < 3; ++axis) {
      if (state_.cluster[axis] == 1) continue;
      const Variance neighbours = along(axis);
      for (Channel& channel : channels_) {
        if (is_common(channel, neighbours, state_.cluster[axis])) channel.shared_axis = axis;
      }
    }
    for (Channel& leader : channels_) {
      if (leader.staged) continue;
      std::vector<Channel*> members;
      int stages = 1;
      bool multicast = false;
      for (Channel& channel : channels_) {
        if (!share_ring(leader, channel)) continue;
        members.push_back(&channel);
        stages = std::max(stages, channel.stages);
        multicast = multicast || channel.shared_axis >= 0;
      }
      Ring ring = make_ring(state_, leader.tile()->name, stages, multicast);
      ring.sites = sites_of(leader.tile());
      for (Channel* channel : members) {
        const bool reuses = channel != &leader && channel->tile() == leader.tile();
        channel->ring = state_.rings.size();
        channel->staged = reuses ? leader.staged : state_.allocate_stages(channel->tile(), stages);
        channel->stage = channel == &leader || reuses ? variable("stage") : leader.stage;
        ring.tiles.insert(channel->staged);
        state_.note(
            channel->location(),
            fmt::format("a producer warp loads {} by TMA{}, in {} stage{}", channel->tile()->name,
                        sharing(*channel), stages, stages == 1 ? "" : "s"));
      }
      state_.rings.push_back(std::move(ring));
    }
  }

  /// Whether the channel is the first of those that share its stage.
  bool leads(const Channel& channel) const {
    const auto shares = [&](const Channel& other) { return same(other.stage, channel.stage); };
    return &*std::find_if(channels_.begin(), channels_.end(), shares) == &channel;
  }

  static bool starts(const Channel& channel, const Stmt& load) {
    return load.identity() == channel.loads[0].identity();
  }

  /// A deep ring that fills beside another kernel must not make that one's loads queue for long. So
  /// the blocks together ask for no more than keeps the memory busy.
  int stages_in_flight(int64_t stage_bytes) const {
    constexpr int64_t kBytesForCore = 28 << 10;
    const int64_t cores = state_.machine.cores;
    const Expr all = kernel_.grid[0] * kernel_.grid[1] * kernel_.grid[2];
    const int64_t blocks = std::clamp<int64_t>(all.as_int().value_or(cores), 1, cores);
    return static_cast<int>(
        std::max<int64_t>(ceil_div(kBytesForCore * cores, blocks * stage_bytes), 2));
  }

  Block produce(const Channel& channel, const Stmt& load) const {
    const Ring& ring = state_.rings[channel.ring];
    Block block;
    if (leads(channel) && starts(channel, load)) {
      int64_t bytes = 0;
      for (const Channel& other : channels_)
        bytes += same(other.stage, channel.stage) ? other.bytes() : 0;
      const int window = stages_in_flight(bytes);
      if (!kernel_.constants.empty() && window < ring.stages && !ring.multicast)
        block.push_back(await_earlier_load(ring, window, channel.location()));
      append(block, reserve_stage(ring, channel.stage, bytes, channel.location()));
    }
    Copy copy = *load.as<Copy>();
    copy.path = CopyPath::TensorMap;
    copy.barrier = address(ring.full, {channel.stage});
    if (const int axis = channel.shared_axis; axis >= 0) {
      const int parts = state_.cluster[axis];
      const Expr own = kernel_.block[axis] % parts;
      copy.source = part_of(copy.source, own, parts);
      copy.destination = part_of(copy.destination, own, parts);
      copy.shared_axis = axis;
    }
    append(block,
           replace_buffer({load.with(copy)}, channel.tile(), channel.staged, {channel.stage}));
    return block;
  }

  Block producer_part(const Block& block) const {
    Block out;
    for (const Stmt& stmt : block) {
      const auto* let = stmt.as<Let>();
      const auto* store = stmt.as<Store>();
      const StmtKind kind = stmt.kind();
      if (const auto found = by_load_.find(stmt.identity()); found != by_load_.end()) {
        append(out, produce(channels_[found->second], stmt));
      } else if (kind == StmtKind::If || kind == StmtKind::For || kind == StmtKind::While) {
        if (hidden_.diverges(stmt)) continue;
        out.push_back(map_bodies(stmt, [&](const Block& body) { return producer_part(body); }));
      } else if (kind == StmtKind::Break || kind == StmtKind::Continue ||
                 (let != nullptr && !hidden_.varies(let->value)) ||
                 (store != nullptr && !hidden_.varies(store->target->buffer))) {
        out.push_back(stmt);
      }
    }
    return out;
  }

  Block consumer_part(const Block& block) const {
    Block out;
    std::vector<const Channel*> open;
    for (const Stmt& stmt : block) {
      if (const auto found = by_load_.find(stmt.identity()); found != by_load_.end()) {
        if (starts(channels_[found->second], stmt)) open.push_back(&channels_[found->second]);
        continue;
      }
      Block use{map_bodies(stmt, [&](const Block& body) { return consumer_part(body); })};
      for (const Channel* channel : open) {
        use = replace_buffer(use, channel->tile(), channel->staged, {channel->stage});
        if (!leads(*channel)) continue;
        const Ring& ring = state_.rings[channel->ring];
        const SourceLocation& at = channel->location();
        if (channel->first_use == stmt.identity())
          append(out, acquire_stage(ring, channel->stage, at));
        if (channel->last_use == stmt.identity()) use.push_back(release_marker(ring, at));
      }
      std::erase_if(open,
                    [&](const Channel* channel) { return channel->last_use == stmt.identity(); });
      append(out, use);
    }
    return out;
  }

  Lowering& state_;
  Kernel& kernel_;
  BufferSet changing_;
  BufferSet exposed_;
  Variance hidden_;  ///< What the producer cannot work out.
  Analyzer analyzer_;
  std::vector<Channel> channels_;
  std::map<const void*, size_t> by_load_;
};

}  // namespace

void specialise_warps(Lowering& state) {
  const auto schedules_itself = [&](const Stmt& stmt) {
    if (const auto* call = stmt.as<Extern>()) return !is_plain_call(state, *call);
    if (stmt.kind() == StmtKind::Issue)
      return !meets_cluster(stmt) && as_issue(stmt, Meaning::MatrixWait) == nullptr &&
             as_issue(stmt, Meaning::Prefetch) == nullptr;
    const auto* copy = stmt.as<Copy>();
    return stmt.kind() == StmtKind::Threads || (copy != nullptr && copy->barrier.defined());
  };
  bool has_met = false;
  if (state.kernel.plan.producer != false && plan::allows_producer(state.machine, state.options) &&
      cost::has_room_for_producer(state.machine, state.kernel.threads,
                                  register_footprint(state.kernel)) &&
      !contains(state.kernel.body, schedules_itself) &&
      !loads_after_meeting(state.kernel.body, has_met)) {
    Specialiser(state).run();
  }
}

}  // namespace smalti::cuda
