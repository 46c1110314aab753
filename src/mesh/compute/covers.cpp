#include "mesh/compute/covers.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "ir/walk.h"
#include "mesh/compute/broadcasts.h"
#include "tessellate/cover.h"

namespace smalti::mesh {
namespace {

using Kind = Feed::Kind;
using Exp2 = LaneGraph::Exp2;

/// The instructions of a function that the vector unit lacks, for the estimate of its time.
constexpr int64_t kStepsOfUnknown = 50;

void rewrite_values(SquareOp& op, const ExprRewriter& rewriter) {
  for (Output& output : op.outputs) output.value = rewrite(output.value, rewriter);
}

bool has_power(const SquareOp& op) {
  return std::ranges::any_of(op.outputs, [](const Output& output) {
    return contains(output.value,
                    [](const Expr& node) { return node.op() == Op::Exp || node.op() == Op::Exp2; });
  });
}

/// A block float has a sign and a magnitude. So it holds the least integer as "minus zero",
/// which is unpacked as minus infinity, and the upper half of an unsigned type as negative.
void decode_integers(SquareOp& op, const SquareLowering& kernel) {
  for (Feed& feed : op.feeds) {
    const Expr element = feed.element;
    const DataType type = feed.a.tile->type;
    if (type.is_float() || kernel.format(feed.a.tile).block_bits != type.bits) continue;
    const int64_t half = int64_t{1} << (type.bits - 1);
    feed.element = variable("code", kFloat32);
    Expr value = cast(kInt32, maximum(feed.element, float_constant(kFloat32, -real(half))));
    if (type.is_unsigned()) value = select(value < 0, value + 2 * half, value);
    for (Output& output : op.outputs)
      output.value = substitute(output.value, {{element, cast(type, value)}});
  }
}

/// The ways to do one operation.
class Candidate {
 public:
  Candidate(SquareOp op, SquareLowering& kernel, bool on_matrix_unit, Exp2 exp2)
      : op_(std::move(op)), kernel_(kernel) {
    for (Feed& feed : op_.feeds) {
      if (feed.kind == Kind::Fold && !(on_matrix_unit && fold_on_matrix_unit(feed)))
        fold_in_tree(feed);
    }
    if (on_matrix_unit) {
      take_pairs();
      let_packer_add();
    }
    ops.push_back({op_, exp2});
  }

  std::vector<Covered> ops;

 private:
  /// Four squares at a time, until one is left for each line.
  void fold_in_tree(Feed& feed) {
    const int64_t lines = op_.rows * op_.columns;
    const DataType type = feed.element.type().is_float() ? kFloat32 : feed.element.type();
    Operand from{feed.a.tile, feed.a.first, op_.rows > 1 ? feed.a.down : feed.a.across, 0,
                 feed.a.deeper};
    for (int64_t depth = feed.depth; depth > 1; depth = ceil_div(depth, kRegisters)) {
      const Operand to =
          kernel_.temporary(Form::Matrix, lines, ceil_div(depth, kRegisters), type, op_.location);
      const auto merge = [&](int64_t first, int64_t groups, int64_t size) {
        if (groups == 0 || size == 0) return;
        SquareOp level{op_.location, Form::Matrix, lines, groups};
        Expr value;
        for (int64_t i = 0; i < size; ++i) {
          const Expr element = variable("x", type);
          level.feeds.push_back({.element = element,
                                 .a = {from.tile, from.at(0, 0, first * kRegisters + i), from.down,
                                       kRegisters * from.deeper}});
          value = i == 0 ? element : apply(feed.merge, {value, element});
        }
        level.outputs.push_back({{to.tile, first, to.down, to.across}, value});
        ops.push_back({std::move(level)});
      };
      merge(0, depth / kRegisters, kRegisters);
      merge(depth / kRegisters, 1, depth % kRegisters);
      from = {to.tile, 0, to.down, 0, 1};
    }
    feed.kind = Kind::Copy;
    feed.depth = 1;
    feed.a = {from.tile, from.first, op_.rows > 1 ? from.down : 0, op_.rows > 1 ? 0 : from.down};
  }

  /// A sum is a product with ones, which drops too much of a float32. A maximum keeps 10 bits of
  /// one, and then no longer equals any element. Tenstorrent's simulator has no maximum of float16.
  bool fold_on_matrix_unit(Feed& feed) {
    const Format format = kernel_.format(feed.a.tile);
    const bool is_wide = format.type == kFloat32;
    if (feed.gathers.size() != 1 || feed.merge == Op::Min || !feed.a.tile->type.is_float() ||
        (is_wide && (feed.merge == Op::Add || kernel_.compares_floats)) ||
        (format.type == kFloat16 && feed.merge == Op::Max)) {
      return false;
    }
    const bool across = feed.gathers[0] == Gather::Across;
    feed.b = kernel_.constant(format.type, 1, op_.location);
    if (feed.merge == Op::Max) {
      feed.kind = across ? Kind::RowMaximum : Kind::ColumnMaximum;
      feed.gathers = {across ? Gather::FirstColumn : Gather::FirstRow};
    } else {
      feed.kind = Kind::Product;
      feed.gathers.clear();
      if (!across) std::swap(feed.a, feed.b);
    }
    return true;
  }

  /// The feed of an element that the matrix unit may read, and so round.
  const Feed* readable(const Expr& value) const {
    const auto feed = std::ranges::find_if(
        op_.feeds, [&](const Feed& each) { return same(each.element, bare(value)); });
    if (feed == op_.feeds.end() || !feed->is_plain() || !feed->a.tile->type.is_float())
      return nullptr;
    const Form form = kernel_.tiling(feed->a.tile).form;
    return form == op_.form && kernel_.is_accumulated(feed->a.tile) ? nullptr : &*feed;
  }

  /// What stands for `left op right` once the matrix unit computes it. The unit reads both at the
  /// precision of the first.
  Expr pair(Op op, const Expr& left, const Expr& right) {
    const Feed* a = readable(left);
    const Feed* b = readable(right);
    if (a == nullptr || b == nullptr) return {};
    const auto type = [&](const Feed* feed) { return kernel_.format(feed->a.tile).type; };
    if (op != Op::Sub && type(b) == kFloat32) std::swap(a, b);
    if (type(a) != type(b) && (type(a) != kFloat32 || type(b) != kBFloat16)) return {};
    const Kind kind = op == Op::Add ? Kind::Add : op == Op::Sub ? Kind::Subtract : Kind::Multiply;
    for (const Feed& feed : op_.feeds) {
      if (feed.kind == kind && op_.coincide(feed.a, a->a) && op_.coincide(feed.b, b->a))
        return feed.element;
    }
    op_.feeds.push_back(Feed{kind, variable("x", kFloat32), a->a, b->a});
    return op_.feeds.back().element;
  }

  void take_pairs() {
    if (op_.form != Form::Matrix && op_.form != Form::Flat) return;
    const SquareOp before = op_;
    rewrite_values(op_, [&](const Expr& node) {
      const Op op = node.op();
      if (!node.type().is_float() || (op != Op::Add && op != Op::Sub && op != Op::Mul)) return node;
      const Expr& left = node.arg(0);
      const Expr& right = node.arg(1);
      if (const Expr both = pair(op, left, right); both.defined()) return cast(node.type(), both);
      // a * c - b * c is (a - b) * c.
      if (op == Op::Mul || left.op() != Op::Mul || right.op() != Op::Mul ||
          !same(left.arg(1), right.arg(1)))
        return node;
      const Expr both = pair(op, left.arg(0), right.arg(0));
      return both.defined() ? cast(node.type(), both) * left.arg(1) : node;
    });
    op_.drop_unused_feeds();
    if (op_.feeds.size() > kRegisters) op_ = before;
  }

  /// total = total + sum
  void let_packer_add() {
    if (op_.outputs.size() != 1 || op_.feeds.size() != 2 || op_.feeds[0].kind != Kind::Product)
      return;
    Output& output = op_.outputs[0];
    const Feed& old = op_.feeds[1];
    if (output.place.tile->type != kFloat32 || !old.is_plain() ||
        !op_.coincide(old.a, output.place) ||
        !same(output.value, old.element + op_.feeds[0].element)) {
      return;
    }
    output = {output.place, op_.feeds[0].element, bool_constant(true)};
    op_.feeds.pop_back();
  }

  SquareOp op_;
  SquareLowering& kernel_;
};

void name_entries(const UnitCalls& calls, std::vector<const Instruction*>& entries) {
  for (const UnitCall& call : calls) {
    const bool works = call.cost.kind == CallCost::Kind::Feed ||
                       call.cost.kind == CallCost::Kind::Direct || call.routine != nullptr;
    if (works && call.entry != &tensix("copy") && std::ranges::count(entries, call.entry) == 0)
      entries.push_back(call.entry);
    name_entries(call.body, entries);
  }
}

/// The operation's squares are the points of the task, and its first entry stands for them all.
tessellate::Cover priced(const std::vector<Covered>& ops, const SquareLowering& kernel) {
  const Machine& machine = kernel.setting.machine;
  const int64_t squares = ops.back().op.rows * ops.back().op.columns;
  tessellate::Cover made{.task = tessellate::function_task(Op::Add, kFloat32, squares)};
  std::vector<const Instruction*> entries;
  for (const Covered& each : ops) {
    const Rounds rounds = rounds_of(each, kernel);
    made.cycles += rounds.steady_cycles() + rounds.lone_cycles() + Effort::of(rounds.setup).front();
    made.loads.add(machine, "unpacker", real(rounds.count) * rounds.effort.unpack);
    made.loads.add(machine, "matrix unit", real(rounds.count) * rounds.effort.matrix);
    made.loads.add(machine, "vector unit and packer", real(rounds.count) * rounds.effort.back);
    name_entries(rounds.round, entries);
  }
  if (entries.empty()) entries.push_back(&tensix("copy"));
  constexpr std::array kPowers{"exp2.quadratic", "exp2.cubic", "exp2.quintic"};
  std::vector<std::string> names;
  for (const Instruction* entry : entries) {
    names.push_back(entry != &tensix("run")    ? entry->name
                    : has_power(ops.back().op) ? kPowers[static_cast<size_t>(ops.back().exp2)]
                                               : "vector");
  }
  made.name = fmt::format("{}", fmt::join(names, " + "));
  const tessellate::Match match{instruction_named(entries[0]->name), {0}, false, {1}};
  made.patches = {{{0}, {1}, {squares}, {{match, {0}, {1}}}}};
  return made;
}

std::vector<Covered> choose_units(const SquareOp& op, Need need, SquareLowering& kernel) {
  const bool fast = kernel.setting.fast_math;
  const bool is_rounded = std::ranges::all_of(op.outputs, [&](const Output& output) {
    return kernel.format(output.place.tile).type.is_narrow_float();
  });
  std::vector<std::vector<Covered>> ways;
  std::vector<tessellate::Cover> covers;
  const auto add = [&](std::vector<Covered> ops) {
    tessellate::Cover made = priced(ops, kernel);
    if (std::ranges::count(covers, made.name, &tessellate::Cover::name) > 0) return;
    ways.push_back(std::move(ops));
    covers.push_back(std::move(made));
  };
  const auto offer = [&](bool on_matrix_unit, Exp2 exp2) {
    const std::vector<Covered> ops = Candidate(op, kernel, on_matrix_unit, exp2).ops;
    const bool is_first = ways.empty();
    if (!is_first && !fits_registers(ops.back().op, fast)) return;
    if (is_first) add(ops);
    // Broadcasts come before their like, and so win a tie: they may also make a spread needless.
    const std::vector<SquareOp> last = with_broadcasts(ops.back().op, need, kernel);
    if (!last.empty()) {
      std::vector<Covered> broadcasting(ops.begin(), ops.end() - 1);
      for (const SquareOp& each : last) broadcasting.push_back({each, exp2});
      add(std::move(broadcasting));
    }
    if (!is_first) add(ops);
  };
  offer(false, fast ? Exp2::Cubic : Exp2::Quintic);
  if (fast) offer(true, Exp2::Cubic);
  for (const bool on_matrix_unit : {false, true}) {
    if (fast && is_rounded && has_power(op)) offer(on_matrix_unit, Exp2::Quadratic);
  }
  const Handle<tessellate::Cover> chosen = tessellate::choose(covers, {});
  if (covers.size() > 1) {
    kernel.notes.push_back({op.location,
                            fmt::format("{}, predicted {:.2f}× the speed of {}", chosen->name,
                                        covers[0].cycles / chosen->cycles, covers[0].name),
                            false, chosen});
  }
  return ways[std::ranges::find(covers, chosen->name, &tessellate::Cover::name) - covers.begin()];
}

std::vector<Covered> cover_one(SquareOp op, Need need, SquareLowering& kernel) {
  if (op.opaque_steps > 0) return {{op}};
  decode_integers(op, kernel);
  try {
    return choose_units(op, need, kernel);
  } catch (const NoLanes& reason) {
    kernel.obstacle(
        op.location, "the vector routines have no " + reason.what,
        "They have arithmetic, comparisons, abs, min, max, exp, log, sqrt, tanh and erf.");
    for (const Output& output : op.outputs)
      op.opaque_steps += op.rows * op.columns * kSide * (output.value->size + kStepsOfUnknown);
    return {{op}};
  }
}

}  // namespace

std::vector<Covered> cover(std::vector<SquareOp> ops, SquareLowering& kernel) {
  std::vector<std::vector<Covered>> parts(ops.size());
  for (size_t index = 0; index < ops.size(); ++index) {
    if (!is_spread(ops[index], kernel)) parts[index] = cover_one(ops[index], Need::Exact, kernel);
  }
  // What a spread must give depends on the covers of its readers, which may be spreads too.
  for (size_t index = ops.size(); index-- > 0;) {
    if (!is_spread(ops[index], kernel)) continue;
    Need need = Need::Nothing;
    for (size_t later = index + 1; later < ops.size(); ++later) {
      for (Covered& reader : parts[later])
        need = std::max(need, bypass_spread(ops[index], reader.op, kernel));
    }
    if (need != Need::Nothing) parts[index] = cover_one(ops[index], need, kernel);
  }
  std::vector<Covered> covered;
  for (std::vector<Covered>& part : parts) std::ranges::move(part, std::back_inserter(covered));
  return covered;
}

}  // namespace smalti::mesh
