#include "mesh/compute/broadcasts.h"

#include <algorithm>

namespace smalti::mesh {
namespace {

using Kind = Feed::Kind;
using Gathers = std::vector<Gather>;

class Broadcasts {
 public:
  Broadcasts(SquareOp op, Need need, SquareLowering& kernel)
      : op_(std::move(op)), need_(need), kernel_(kernel) {}

  std::vector<SquareOp> run() {
    bool changed = false;
    for (Feed& feed : op_.feeds)
      changed = (feed.is_pair() ? broadcast_second(feed) : replace_gathers(feed)) || changed;
    if (changed) ops_.push_back(std::move(op_));
    return std::move(ops_);
  }

 private:
  bool repeats(const Operand& operand) const {
    const Form form = kernel_.tiling(operand.tile).form;
    return form != Form::Matrix && form != Form::Flat;
  }

  bool broadcast_second(Feed& pair) const {
    // The unit reads both at the precision of the first.
    if (pair.kind != Kind::Subtract && !repeats(pair.b) &&
        kernel_.format(pair.a.tile) == kernel_.format(pair.b.tile)) {
      std::swap(pair.a, pair.b);
    }
    if (repeats(pair.b)) pair.broadcast = kernel_.tiling(pair.b.tile).form;
    return pair.broadcast != Form::Matrix;
  }

  bool replace_gathers(Feed& feed) {
    if (feed.gathers.empty() || !feed.a.tile->type.is_float()) return false;
    const DataType type = kernel_.format(feed.a.tile).type;
    if (feed.kind == Kind::RowMaximum || feed.kind == Kind::ColumnMaximum) {
      const Form form = feed.kind == Kind::RowMaximum ? Form::Column : Form::Row;
      feed = repeating(set_aside(feed, type), form, feed.element);
      return true;
    }
    if (feed.kind != Kind::Copy || (type == kFloat32 && need_ == Need::Exact)) return false;
    const Feed transposed{Kind::Transpose, feed.element, feed.a};
    if (feed.gathers == Gathers{Gather::FirstRow}) {
      feed = repeating(feed.a, op_.form == Form::Scalar ? Form::Scalar : Form::Row, feed.element);
    } else if (feed.gathers == Gathers{Gather::FirstRow, Gather::Diagonal, Gather::Across}) {
      feed = need_ == Need::FirstColumn
                 ? transposed
                 : repeating(set_aside(transposed, type), Form::Column, feed.element);
    } else if (feed.gathers[0] == Gather::Diagonal) {
      feed = transposed;
    } else {
      return false;
    }
    return true;
  }

  /// The unit reads only from the scratchpad, so what a feed gives must be packed first.
  Operand set_aside(Feed feed, DataType type) {
    feed.gathers.clear();
    const Operand place =
        kernel_.temporary(Form::Matrix, op_.rows, op_.columns, type, op_.location);
    ops_.push_back(
        {op_.location, Form::Matrix, op_.rows, op_.columns, {feed}, {{place, feed.element}}});
    return place;
  }

  /// A broadcast alone is a sum with zeros.
  Feed repeating(const Operand& source, Form form, const Expr& element) {
    const Operand zeros = kernel_.constant(kernel_.format(source.tile).type, 0, op_.location);
    return {.kind = Kind::Add, .element = element, .a = zeros, .b = source, .broadcast = form};
  }

  SquareOp op_;
  Need need_;
  SquareLowering& kernel_;
  std::vector<SquareOp> ops_;
};

}  // namespace

bool is_spread(const SquareOp& op, const SquareLowering& kernel) {
  if (op.feeds.size() != 1 || op.outputs.size() != 1) return false;
  const Feed& feed = op.feeds[0];
  const Output& output = op.outputs[0];
  return feed.kind == Kind::Copy && !feed.gathers.empty() && same(output.value, feed.element) &&
         kernel.is_temporary(output.place.tile) && !kernel.is_stored(output.place.tile);
}

Need bypass_spread(const SquareOp& spread, SquareOp& reader, const SquareLowering& kernel) {
  const Feed& source = spread.feeds[0];
  const Operand& result = spread.outputs[0].place;
  const bool has_first_row = source.gathers == Gathers{Gather::FirstRow} &&
                             kernel.is_loaded(source.a.tile) &&
                             kernel.format(source.a.tile) == kernel.format(result.tile);
  Need need = reader.opaque_steps > 0 ? Need::Exact : Need::Nothing;
  for (Feed& feed : reader.feeds) {
    if (has_first_row && feed.broadcast == spread.form && reader.coincide(feed.b, result))
      feed.b = source.a;
    if (!feed.reads(result.tile)) continue;
    const bool by_column = feed.broadcast == Form::Column && feed.a.tile != result.tile;
    need = std::max(need, !feed.is_pair() ? Need::Exact
                          : by_column     ? Need::FirstColumn
                                          : Need::Rounded);
  }
  return need;
}

std::vector<SquareOp> with_broadcasts(SquareOp op, Need need, SquareLowering& kernel) {
  return Broadcasts(std::move(op), need, kernel).run();
}

}  // namespace smalti::mesh
