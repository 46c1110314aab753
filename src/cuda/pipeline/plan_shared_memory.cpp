// Places the shared tiles, and foresees how many blocks a multiprocessor will hold. Tiles that are
// never live together overlap, but only where that is needed to fit or lets more blocks run, since
// it costs barriers.
#include <fmt/format.h>

#include <algorithm>

#include "cuda/passes.h"
#include "cuda/tiles/shared_tiles.h"
#include "ir/printer.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/liveness.h"

namespace smalti::cuda {
namespace {

/// Positions in the kernel's text, both included.
struct Span {
  int first = 0;
  int last = 0;

  bool meets(const Span& other) const { return first <= other.last && other.first <= last; }
  void cover(const Span& other) {
    *this = {std::min(first, other.first), std::max(last, other.last)};
  }
};

class Lifetimes {
 public:
  explicit Lifetimes(const Lowering& state) {
    walk(state.kernel.body);
    for (auto& [buffer, span] : spans_) {
      if (buffer->scope != Scope::Shared && buffer->scope != Scope::Fragment) continue;
      for (const auto& [loop, body] : loops_) {
        const bool inside = loop.first <= span.first && span.last <= loop.last;
        if (loop.meets(span) && (!inside || reads_old_contents(*body, buffer))) span.cover(loop);
      }
    }
    // Imported code and other blocks reach a tile at times that the text does not show.
    visit(state.kernel.body, [&](const Stmt& stmt) {
      if (stmt.kind() != StmtKind::Extern && as_issue(stmt, Meaning::MoveRemote) == nullptr) return;
      const Effects effects = effects_of(stmt);
      for (auto& [tile, span] : spans_) {
        if (tile->scope == Scope::Shared && effects.touches(tile)) span = {0, position_};
      }
    });
  }

  const BufferMap<Span>& spans() const { return spans_; }

 private:
  void walk(const Block& block) {
    for (const Stmt& stmt : block) {
      const int start = ++position_;
      const bool is_leaf = stmt.kind() == StmtKind::Parallel;
      Effects effects =
          effects_of(is_leaf ? stmt : map_bodies(stmt, [](const Block&) { return Block{}; }));
      effects.reads.merge(effects.writes);
      for (const Buffer& buffer : effects.reads) {
        spans_.try_emplace(buffer, Span{start, start}).first->second.last = start;
      }
      if (is_leaf) continue;
      for_each_body(stmt, [&](const Block& body) {
        walk(body);
        if (stmt.kind() == StmtKind::For || stmt.kind() == StmtKind::While) {
          loops_.emplace_back(Span{start, position_}, &body);
        }
      });
    }
  }

  int position_ = 0;
  BufferMap<Span> spans_;
  std::vector<std::pair<Span, const Block*>> loops_;  ///< Inner loops first.
};

struct Arrangement {
  BufferMap<int64_t> offsets;
  int64_t bytes = 0;
};

int64_t alignment_of(const Lowering& state, const Buffer& tile) {
  if (!tile->arrivals.empty()) return 8;
  return state.has_layout(tile) && state.layout(tile).swizzle().bits != 0 ? 1024 : 128;
}

/// First fit, the most demanding tiles first; mbarriers come last and overlap nothing.
Arrangement place(const Lowering& state, const BufferMap<Span>& spans, bool may_overlap) {
  std::vector<Buffer> tiles;
  for (const auto& [buffer, span] : spans) {
    if (buffer->scope == Scope::Shared) tiles.push_back(buffer);
  }
  const auto demand = [&](const Buffer& tile) {
    return std::pair(alignment_of(state, tile), shared_bytes(state, tile));
  };
  std::stable_sort(tiles.begin(), tiles.end(),
                   [&](const auto& a, const auto& b) { return demand(a) > demand(b); });
  Arrangement placed;
  for (const Buffer& tile : tiles) {
    const auto [alignment, bytes] = demand(tile);
    int64_t offset = may_overlap && tile->arrivals.empty() ? 0 : round_up(placed.bytes, alignment);
    for (bool moved = may_overlap; std::exchange(moved, false);) {
      for (const auto& [other, start] : placed.offsets) {
        const int64_t end = start + shared_bytes(state, other);
        if (offset >= end || start >= offset + bytes || !spans.at(tile).meets(spans.at(other)))
          continue;
        offset = round_up(end, alignment);
        moved = true;
      }
    }
    placed.offsets[tile] = offset;
    placed.bytes = std::max(placed.bytes, offset + bytes);
  }
  return placed;
}

int64_t peak_registers(const Lowering& state, const BufferMap<Span>& spans) {
  std::map<int, int64_t> changes;
  for (const auto& [buffer, span] : spans) {
    if (buffer->scope != Scope::Fragment || state.fleeting.contains(buffer)) continue;
    const int64_t count = registers_for(state.layout(buffer), buffer->type);
    // A statement's result can take over the registers of an operand that it uses last.
    changes[span.first] += count;
    changes[span.last] -= count;
  }
  int64_t live = 0;
  int64_t peak = 0;
  for (const auto& [position, change] : changes) peak = std::max(peak, live += change);
  return peak;
}

int resident_blocks(const Lowering& state, int64_t bytes) {
  cost::Footprint footprint = state.footprint;
  footprint.shared_bytes = bytes;
  return cost::resident_blocks(state.machine, state.consumer_threads(), state.has_producer,
                               footprint);
}

std::string kibibytes(int64_t bytes) {
  return fmt::format("{} KiB", ceil_div(bytes, int64_t{1024}));
}

[[noreturn]] void refuse(const Lowering& state, const Arrangement& placed) {
  const Buffer* largest = nullptr;
  int64_t staged_bytes = 0;
  int64_t stages = 1;
  for (const auto& [tile, offset] : placed.offsets) {
    const int64_t bytes = shared_bytes(state, tile);
    if (largest == nullptr || bytes > shared_bytes(state, *largest)) largest = &tile;
    if (!state.staged.contains(tile) || tile->shape[0].is_int(1)) continue;
    staged_bytes += bytes;
    stages = std::max(stages, static_shape(tile)[0]);
  }
  const Buffer& tile = *largest;
  Shape shape = static_shape(tile);
  std::string copies;
  if (state.staged.contains(tile)) {
    if (shape[0] > 1) copies = fmt::format("{} stages of ", shape[0]);
    shape.erase(shape.begin());
  }
  const int64_t limit = state.machine.shared_bytes_per_block;
  const int64_t fitting =
      staged_bytes == 0 ? 0 : stages - ceil_div(placed.bytes - limit, staged_bytes / stages);
  throw CompileError(
      tile->location ? tile->location : state.kernel.location,
      fmt::format("the kernel needs {} of shared memory, and the {} has {}",
                  kibibytes(placed.bytes), state.machine.name, kibibytes(limit)),
      fmt::format(
          "{} takes {}: {}{} {}. {}", tile->name, kibibytes(shared_bytes(state, tile)), copies,
          shape_text(shape), tile->type.name(),
          fitting > 0 ? fmt::format("num_stages={} would fit.", fitting) : "Use smaller tiles."));
}

}  // namespace

void plan_shared_memory(Lowering& state) {
  const Lifetimes lifetimes(state);
  state.footprint = register_footprint(state.kernel);
  state.footprint.fragment_registers = peak_registers(state, lifetimes.spans());
  const int64_t limit = state.machine.shared_bytes_per_block;
  Arrangement placed = place(state, lifetimes.spans(), false);
  // The order of the text says nothing of roles that the program runs side by side.
  const bool is_ordered = state.has_producer || !contains(state.kernel.body, [](const Stmt& stmt) {
                            return stmt.kind() == StmtKind::Threads;
                          });
  if (is_ordered) {
    const Arrangement tight = place(state, lifetimes.spans(), true);
    const bool adds_blocks =
        resident_blocks(state, tight.bytes) > resident_blocks(state, placed.bytes);
    if (placed.bytes > limit || (adds_blocks && state.kernel.plan.persistent != true)) {
      placed = tight;
      // The producer would load the next block's tiles over this one's.
      state.persistent = false;
    }
  }
  if (placed.bytes > limit) refuse(state, placed);
  state.resident_blocks = resident_blocks(state, placed.bytes);
  state.kernel.launch.shared_offsets = placed.offsets;
  state.kernel.launch.shared_bytes = state.footprint.shared_bytes = placed.bytes;
}

}  // namespace smalti::cuda
