#include "mesh/compute/chains.h"

#include <algorithm>
#include <span>

#include "ir/walk.h"
#include "mesh/compute/lane_routine.h"

namespace smalti::mesh {
namespace {

using Kind = Feed::Kind;

/// A forwarded value is written out at each of its uses.
constexpr uint32_t kLargestValue = 2000;

bool has_feed(const SquareOp& op, Kind kind) {
  return std::ranges::count(op.feeds, kind, &Feed::kind) > 0;
}

bool accumulates(const SquareOp& op) {
  return std::ranges::any_of(op.outputs, [](const Output& each) { return !each.adds.is_int(0); });
}

/// Whether only the sum of its elements matters, so that their roundings do not grow.
bool only_sums(const Feed& feed) {
  return feed.kind == Kind::Product || (feed.kind == Kind::Fold && feed.merge == Op::Add);
}

/// Both in one pass over the squares, if the second uses what the first has in its registers.
std::optional<SquareOp> fused(SquareOp first, const SquareOp& second, bool fast_math) {
  if (first.form != second.form || first.rows != second.rows || first.columns != second.columns ||
      first.outputs.empty() || second.outputs.empty() || accumulates(first) ||
      accumulates(second) || has_feed(second, Kind::Product)) {
    return {};
  }
  ExprMap<Expr> known{{second.row, first.row}, {second.column, first.column}};
  const size_t own_feeds = first.feeds.size();
  for (const Feed& feed : second.feeds) {
    const auto written = std::ranges::find_if(
        first.outputs, [&](const Output& output) { return first.coincide(output.place, feed.a); });
    const auto shared = std::ranges::find_if(first.feeds, [&](const Feed& other) {
      return other.is_plain() && first.coincide(other.a, feed.a);
    });
    if (first.writes(feed.a.tile)) {
      if (written == first.outputs.end() || !feed.is_plain()) return {};
      known[feed.element] = cast(feed.element.type(), written->value);
    } else if (feed.is_plain() && shared != first.feeds.end()) {
      known[feed.element] = shared->element;
    } else {
      first.feeds.push_back(feed);
    }
  }
  // A product needs all the registers to use each factor several times.
  const size_t most = has_feed(first, Kind::Product) ? own_feeds : kRegisters;
  if (known.size() == 2 || first.feeds.size() > most) return {};
  for (const Output& output : second.outputs) {
    const auto elsewhere = [&](const Operand& other) {
      return other.tile == output.place.tile && !first.coincide(other, output.place);
    };
    const auto disturbed = [&](const Feed& feed) {
      return feed.kind == Kind::Copy ? elsewhere(feed.a) : feed.reads(output.place.tile);
    };
    if (std::ranges::any_of(first.feeds, disturbed) ||
        std::ranges::any_of(first.outputs, elsewhere, &Output::place)) {
      return {};
    }
    std::erase_if(first.outputs,
                  [&](const Output& old) { return old.place.tile == output.place.tile; });
    first.outputs.push_back({output.place, substitute(output.value, known)});
    if (first.outputs.back().value->size > kLargestValue) return {};
  }
  first.drop_unused_feeds();
  if (first.outputs.size() > kRegisters || !fits_registers(first, fast_math)) return {};
  return first;
}

class Chains {
 public:
  Chains(std::vector<SquareOp>& ops, const SquareLowering& kernel,
         const std::function<bool(const Buffer&)>& is_live)
      : ops_(ops), kernel_(kernel), is_live_(is_live) {}

  void run() {
    for (size_t later = 1; later < ops_.size();) later += fuse_back(later) ? 0 : 1;
    for (size_t index = 0; index < ops_.size() && kernel_.setting.fast_math; ++index)
      read_rounded_copies(index);
    for (size_t index = ops_.size(); index-- > 0;) drop_dead_outputs(index);
  }

 private:
  bool fuse_back(size_t later) {
    for (size_t earlier = later; earlier-- > 0;) {
      if (auto both = fused(ops_[earlier], ops_[later], kernel_.setting.fast_math)) {
        ops_[earlier] = std::move(*both);
        ops_.erase(ops_.begin() + static_cast<std::ptrdiff_t>(later));
        return true;
      }
      if (ops_[earlier].conflicts_with(ops_[later])) break;
    }
    return false;
  }

  std::span<SquareOp> after(size_t index) { return std::span(ops_).subspan(index + 1); }

  bool fills(const SquareOp& op, const Output& output) const {
    return output.adds.is_int(0) && op.rows * op.columns == kernel_.tiling(output.place.tile).count;
  }

  bool is_read_after(size_t index, const Buffer& tile) {
    for (const SquareOp& op : after(index)) {
      if (op.opaque_steps > 0 || op.reads(tile)) return true;
      for (const Output& output : op.outputs) {
        if (output.place.tile == tile && fills(op, output)) return false;
      }
    }
    return kernel_.is_stored(tile) || (!kernel_.is_temporary(tile) && is_live_(tile));
  }

  void drop_dead_outputs(size_t index) {
    SquareOp& op = ops_[index];
    std::erase_if(op.outputs,
                  [&](const Output& output) { return !is_read_after(index, output.place.tile); });
    op.drop_unused_feeds();
    if (op.outputs.empty() && op.opaque_steps == 0)
      ops_.erase(ops_.begin() + static_cast<std::ptrdiff_t>(index));
  }

  /// Where the program also rounds a float32 matrix to 16 bits, sums read that copy.
  void read_rounded_copies(size_t index) {
    const SquareOp& op = ops_[index];
    for (const Output& wide : op.outputs) {
      const auto narrow = std::ranges::find_if(op.outputs, [&](const Output& other) {
        return other.place.tile->type.is_narrow_float() && !kernel_.is_stored(other.place.tile) &&
               same(bare(other.value), bare(wide.value)) && fills(op, other) &&
               op.coincide(
                   {wide.place.tile, other.place.first, other.place.down, other.place.across},
                   wide.place);
      });
      if (op.form != Form::Matrix || wide.place.tile->type != kFloat32 ||
          narrow == op.outputs.end() || !fills(op, wide)) {
        continue;
      }
      for (SquareOp& reader : after(index)) {
        if (reader.opaque_steps > 0 || reader.writes(wide.place.tile) ||
            reader.writes(narrow->place.tile)) {
          break;
        }
        for (Feed& feed : reader.feeds) {
          if (feed.kind == Kind::Fold && only_sums(feed) && feed.a.tile == wide.place.tile)
            feed.a.tile = narrow->place.tile;
        }
      }
    }
  }

  std::vector<SquareOp>& ops_;
  const SquareLowering& kernel_;
  const std::function<bool(const Buffer&)>& is_live_;
};

}  // namespace

void fuse_chains(std::vector<SquareOp>& ops, const SquareLowering& kernel,
                 const std::function<bool(const Buffer&)>& is_live) {
  Chains(ops, kernel, is_live).run();
}

void narrow_intermediates(const std::vector<const SquareOp*>& ops, SquareLowering& kernel) {
  BufferSet wide;
  BufferSet written;
  bool has_halves = false;
  for (const SquareOp* op : ops) {
    if (op->opaque_steps > 0) return;
    for (const Feed& feed : op->feeds) {
      if (!only_sums(feed)) wide.insert(feed.a.tile);
      has_halves = has_halves || kernel.format(feed.a.tile).type == kFloat16;
    }
    for (const Output& output : op->outputs) {
      const bool summed = !output.adds.is_int(0) || kernel.is_accumulated(output.place.tile);
      (op->form == Form::Matrix && !summed ? written : wide).insert(output.place.tile);
      has_halves = has_halves || output.place.tile->type == kFloat16;
    }
  }
  // A kernel has one kind of 16-bit float, and float16 lacks the range.
  if (!kernel.setting.fast_math || has_halves) return;
  for (const Buffer& tile : written) {
    if (tile->type != kFloat32 || wide.contains(tile) || kernel.is_stored(tile)) continue;
    kernel.formats[tile] = {kBFloat16};
    if (!kernel.is_temporary(tile))
      kernel.notes.push_back({tile->location, tile->name + " is held as bfloat16"});
  }
}

}  // namespace smalti::mesh
