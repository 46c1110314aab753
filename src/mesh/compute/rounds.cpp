#include "mesh/compute/rounds.h"

#include <algorithm>

namespace smalti::mesh {
namespace {

using Kind = Feed::Kind;

/// By Feed::Kind.
constexpr std::array kFeedNames{"copy",     "transpose", "add",         "subtract",
                                "multiply", "product",   "row_maximum", "column_maximum"};
/// By Form.
constexpr std::array kBroadcastNames{"", "", "_broadcast_row", "_broadcast_column",
                                     "_broadcast_scalar"};

class RoundWriter {
 public:
  RoundWriter(const Covered& covered, const SquareLowering& kernel, const Expr& row, int64_t first,
              int64_t height, int64_t width)
      : op_(covered.op),
        kernel_(kernel),
        rounds_{height, width, row.defined() || op_.rows == height ? 0 : variable("r"),
                op_.columns == width ? 0 : variable("c")},
        squares_(height * width),
        square_(squares_ > 1 ? variable("square") : 0),
        top_(row.defined() ? row : rounds_.row * height),
        left_((rounds_.column + first) * width),
        row_(top_ + (height == 1 ? 0 : square_ / width)),
        column_(left_ + (width == 1    ? 0
                         : height == 1 ? square_
                                       : square_ % width)),
        work_(lane_work(op_, row_, column_, static_cast<int>(squares_), covered.exp2)) {}

  Rounds write() {
    UnitCalls& round = rounds_.round;
    round.push_back(plain_call("acquire", kernel_.setting.machine));
    fill();
    round.push_back(plain_call("hand_over", kernel_.setting.machine));
    UnitCalls running;
    for (const auto& [routine, first] : work_.routines) {
      running.push_back(call("run", {}, {}, {{"target", square_ + first}}, routine->cycles()));
      running.back().routine = routine;
    }
    extend(round, repeated(square_, squares_, std::move(running)));
    pack();
    round.push_back(plain_call("release", kernel_.setting.machine));
    rounds_.effort = Effort::of(round);
    rounds_.count = op_.rows * op_.columns / squares_;
    return std::move(rounds_);
  }

 private:
  UnitCall call(const std::string& name, const Buffer& a, const Buffer& b,
                std::map<std::string, Expr> operands, double cycles = 0, bool adds = false) const {
    const auto bytes = [&](const Buffer& tile) {
      return tile ? kernel_.format(tile).square_bytes() : 0;
    };
    const Instruction& entry = tensix(name);
    return {&entry,
            a,
            b,
            std::move(operands),
            nullptr,
            cost_of(entry, {bytes(a), bytes(b), rounds_.height, rounds_.width, cycles, adds},
                    kernel_.setting.machine)};
  }

  /// Puts a call that configures a unit before the rounds, if all that use the unit are alike; and
  /// otherwise wherever it changes.
  template <typename Item, typename Alike>
  void configure(const std::vector<Item>& items, size_t index, const Alike& alike, UnitCall begin) {
    if (index > 0 && alike(items[index - 1], items[index])) return;
    const auto like_this = [&](const Item& other) { return alike(other, items[index]); };
    (std::ranges::all_of(items, like_this) ? rounds_.setup : rounds_.round)
        .push_back(std::move(begin));
  }

  bool same_format(const Buffer& a, const Buffer& b) const {
    return a == b || (a && b && kernel_.format(a) == kernel_.format(b));
  }

  void fill() {
    const auto alike = [&](const Feed& a, const Feed& b) {
      return a.kind == b.kind && a.broadcast == b.broadcast && same_format(a.a.tile, b.a.tile) &&
             same_format(a.b.tile, b.b.tile) && (a.kind != Kind::Product || &a == &b);
    };
    for (size_t index = 0; index < op_.feeds.size(); ++index) {
      const Feed& feed = op_.feeds[index];
      const std::string name = std::string(kFeedNames.at(static_cast<size_t>(feed.kind))) +
                               kBroadcastNames.at(static_cast<size_t>(feed.broadcast));
      const bool as_block = feed.kind == Kind::Product;
      std::map<std::string, Expr> operands{{"transposed", feed.transpose_b ? 1 : 0},
                                           {"height", rounds_.height},
                                           {"width", rounds_.width},
                                           {"pitch", feed.a.down}};
      configure(op_.feeds, index, alike, call("begin_" + name, feed.a.tile, feed.b.tile, operands));
      const Expr step = feed.depth > 1 ? variable("step") : 0;
      const auto square_of = [&](const Operand& operand) {
        return as_block ? operand.at(top_, left_, step) : operand.at(row_, column_, step);
      };
      operands.insert(
          {{"i", square_of(feed.a)},
           {"j", square_of(feed.b)},
           {"target", (as_block ? 0 : square_) + static_cast<int64_t>(index) * squares_}});
      const UnitCalls steps = repeated(
          step, feed.depth,
          {call(name, feed.a.tile, feed.b.tile, operands, kernel_.setting.product_cycles())});
      extend(rounds_.round, as_block ? steps : repeated(square_, squares_, steps));
    }
  }

  void pack() {
    const auto alike = [&](const Output& a, const Output& b) {
      return same_format(a.place.tile, b.place.tile);
    };
    for (size_t index = 0; index < op_.outputs.size(); ++index) {
      const Output& output = op_.outputs[index];
      const Buffer& tile = output.place.tile;
      configure(op_.outputs, index, alike, call("begin_pack", tile, {}, {{"adds", output.adds}}));
      const UnitCall packing =
          call("pack", tile, {},
               {{"i", output.place.at(row_, column_)}, {"source", square_ + work_.outputs[index]}},
               0, !output.adds.is_int(0));
      extend(rounds_.round, repeated(square_, squares_, {packing}));
    }
  }

  const SquareOp& op_;
  const SquareLowering& kernel_;
  Rounds rounds_;
  int64_t squares_;
  Expr square_;  ///< Counts them.
  Expr top_;
  Expr left_;
  Expr row_;
  Expr column_;
  LaneWork work_;
};

/// With a `row`, of that one alone.
Rounds fastest_rounds(const Covered& covered, const SquareLowering& kernel, const Expr& row,
                      int64_t first) {
  const SquareOp& op = covered.op;
  const int64_t room = kRegisters / registers_needed(op);
  const bool multiplies = std::ranges::count(op.feeds, Kind::Product, &Feed::kind) > 0;
  // The squares of a product's second factor in a round must be neighbours.
  const bool narrow = std::ranges::any_of(
      op.feeds, [](const Feed& feed) { return feed.kind == Kind::Product && feed.b.across != 1; });
  const auto cycles = [](const Rounds& each) {
    return each.steady_cycles() + each.lone_cycles() / 2;
  };
  std::optional<Rounds> best;
  for (int64_t width = narrow ? 1 : room; width > 0; --width) {
    if (op.columns % width != 0) continue;
    int64_t height = row.defined() ? 1 : room / width;
    while (op.rows % height != 0) --height;
    Rounds rounds = RoundWriter(covered, kernel, row, first, height, width).write();
    if (!best || cycles(rounds) < cycles(*best)) best = std::move(rounds);
    if (!multiplies) break;
  }
  return std::move(*best);
}

}  // namespace

void extend(UnitCalls& calls, UnitCalls more) {
  std::ranges::move(more, std::back_inserter(calls));
}

UnitCall plain_call(const std::string& name, const Machine& machine) {
  return {.entry = &tensix(name), .cost = cost_of(tensix(name), {}, machine)};
}

UnitCalls repeated(const Expr& counter, int64_t count, UnitCalls body) {
  if (counter.op() != Op::Variable || body.empty()) return body;
  return {{.variable = counter, .value = count, .body = std::move(body)}};
}

Effort Effort::of(const UnitCalls& calls) {
  Effort total;
  for (const UnitCall& call : calls) {
    const double times = call.variable.defined() ? real(*call.value.as_int()) : 1;
    const Effort inner = of(call.body);
    total.unpack += call.cost.unpack + times * inner.unpack;
    total.matrix += call.cost.matrix + times * inner.matrix;
    total.back += call.cost.back + times * inner.back;
  }
  return total;
}

Rounds rounds_of(const Covered& covered, const SquareLowering& kernel) {
  return fastest_rounds(covered, kernel, {}, 0);
}

Rounds rounds_of_row(const Covered& covered, const SquareLowering& kernel, const Expr& row,
                     int64_t first) {
  return fastest_rounds(covered, kernel, row, first);
}

}  // namespace smalti::mesh
