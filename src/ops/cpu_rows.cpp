// Softmax and layer norm of a CPU's long rows. Each takes three passes over a row, and three rows
// are under way at once, so that reading one and writing another hide behind the work on the third.
#include "ops/programs.h"

namespace smalti::ops {
namespace {

constexpr int64_t kRun = 64;
constexpr int kRunsAhead = 4;

/// What is done for a column of a row, and for its place in a run.
using Step = std::function<void(const Expr& row, const Expr& column, const Indices& place)>;

struct Stage {
  std::function<Step()> start;  ///< Reads what earlier passes found.
  Builder::Body finish = [] {};
};

struct LongRows {
  Builder b;
  DataType sum;
  Expr count = variable("rows");
  Expr length = variable("length");
  Buffer x;
  Expr first, last;  ///< The block's rows.

  LongRows(const char* name, DataType type)
      : b(name), sum(sum_type(type)), x(strided_tensor(b, "X", type, {count, length})) {}

  Expr value(const Expr& row, const Expr& column) const {
    return cast(sum, load(x, {row, column}));
  }

  /// Adds the last parameter, which is a block's number of rows.
  void launch(const Builder::Body& body) {
    const Expr share = maximum(b.scalar("share", kInt32), 1);
    b.launch({ceil_div(count, share)}, 1, [&](const Indices& block) {
      first = block[0] * share;
      last = minimum(first + share, count) - 1;
      body();
    });
  }

  /// One pass along the rows, with each stage on its own row. List later stages first.
  void pass(const std::vector<std::pair<const Stage&, Expr>>& work) {
    std::vector<Step> steps;
    steps.reserve(work.size());
    for (const auto& [stage, row] : work) steps.push_back(stage.start());
    b.pipelined(ceil_div(length, kRun), kRunsAhead, [&](const Expr& run) {
      b.parallel({kRun}, [&](const Indices& place) {
        for (size_t i = 0; i < work.size(); ++i)
          steps[i](work[i].second, run * kRun + place[0], place);
      });
    });
    for (const auto& [stage, row] : work) stage.finish();
  }

  void overlap(const Stage& scan, const Stage& middle, const Stage& write) {
    pass({{scan, first}});
    pass({{middle, first}, {scan, minimum(first + 1, last)}});
    b.loop(last - first, [&](const Expr& i) {
      pass({{write, first + i}, {middle, first + i + 1}, {scan, minimum(first + i + 2, last)}});
    });
    pass({{write, last}});
  }

  /// A stage that merges a term of each column into `result`. `start` gives the term.
  using Term = std::function<Expr(const Expr& row, const Expr& column)>;
  Stage fold(Op op, const Buffer& result, const std::function<Term()>& start) {
    const Buffer partial = b.fragment("partial", sum, {kRun});
    const auto begin = [=, this]() -> Step {
      b.fill(partial, Combiner{op}.identity(sum));
      return [=, this, term = start()](const Expr& row, const Expr& column, const Indices& place) {
        const Expr next = b.let("term", term(row, column));
        const Expr old = load(partial, place);
        b.store(partial, place, op == Op::Max ? select(next > old, next, old) : old + next);
      };
    };
    return {begin, [=, this] { b.reduce(op, partial, result); }};
  }

  Buffer number(const char* name) { return b.fragment(name, sum, {1}); }
  Expr now(const Expr& value) { return b.let("of_row", value); }
};

}  // namespace

Function softmax_by_rows(DataType type) {
  constexpr int64_t kLongestKept = 1 << 16;
  LongRows p("softmax", type);
  Builder& b = p.b;
  const Buffer y = b.tensor("Y", type, {p.count, p.length});
  p.launch([&] {
    b.safe_value(p.x, constant(lowest_value(type)));
    const Buffer peak = p.number("peak");
    const Buffer total = p.number("total");
    const Stage scan = p.fold(Op::Max, peak, [&] { return std::bind_front(&LongRows::value, &p); });
    const auto weights = [&]() -> LongRows::Term {
      return [&, shift = p.now(load(peak, {0}))](const Expr& row, const Expr& column) {
        return apply(Op::Exp, {p.value(row, column) - shift});
      };
    };
    const auto write = [&](const LongRows::Term& weight) -> Step {
      return [&, weight, factor = p.now(1 / load(total, {0}))](const Expr& row, const Expr& column,
                                                               const Indices&) {
        b.store(y, {row, column}, weight(row, column) * factor);
      };
    };
    const auto keeping = [&] {
      const Buffer kept = b.shared("kept", p.sum, {kLongestKept});
      const Stage weigh = p.fold(Op::Add, total, [&]() -> LongRows::Term {
        return [&, weight = weights()](const Expr& row, const Expr& column) {
          Expr value = b.let("weight", weight(row, column));
          b.store(kept, {column}, value);
          return value;
        };
      });
      p.overlap(
          scan, weigh, {[&] {
            return write([&](const Expr&, const Expr& column) { return load(kept, {column}); });
          }});
    };
    b.when(p.length <= kLongestKept, keeping, [&] {
      const Stage weigh = p.fold(Op::Add, total, weights);
      const Stage weigh_again{[&] { return write(weights()); }};
      b.loop(p.last - p.first + 1, [&](const Expr& i) {
        for (const Stage* stage : {&scan, &weigh, &weigh_again}) p.pass({{*stage, p.first + i}});
      });
    });
  });
  return b.finish();
}

Function layer_norm_by_rows(DataType type, DataType weight_type) {
  LongRows p("layer_norm", type);
  Builder& b = p.b;
  const Buffer weight = b.tensor("W", weight_type, {p.length});
  const Buffer bias = b.tensor("B", weight_type, {p.length});
  const Buffer y = b.tensor("Y", type, {p.count, p.length});
  const Expr epsilon = b.scalar("epsilon", p.sum);
  p.launch([&] {
    const Buffer total = p.number("total");
    const Buffer earlier_total = p.number("earlier_total");
    const Buffer squares = p.number("squares");
    const Stage scan =
        p.fold(Op::Add, total, [&] { return std::bind_front(&LongRows::value, &p); });
    const Stage spread = p.fold(Op::Add, squares, [&]() -> LongRows::Term {
      b.copy(total, earlier_total);
      return [&, mean = p.now(load(total, {0}) / p.length)](const Expr& row, const Expr& column) {
        const Expr centred =
            b.let("centred", select(column < p.length, p.value(row, column) - mean, 0));
        return centred * centred;
      };
    });
    const Stage write{[&]() -> Step {
      const Expr mean = p.now(load(earlier_total, {0}) / p.length);
      const Expr factor = p.now(apply(Op::Rsqrt, {load(squares, {0}) / p.length + epsilon}));
      return [&, mean, factor](const Expr& row, const Expr& column, const Indices&) {
        b.store(y, {row, column},
                (p.value(row, column) - mean) * factor * cast(p.sum, load(weight, {column})) +
                    cast(p.sum, load(bias, {column})));
      };
    }};
    p.overlap(scan, spread, write);
  });
  return b.finish();
}

}  // namespace smalti::ops
