#include "mesh/compute/lane_routine.h"

#include <algorithm>
#include <set>

#include "ir/walk.h"

namespace smalti::mesh {
namespace {

using Kind = LaneNode::Kind;

constexpr int kWritable = 8;
/// Three more registers can be set to a value that all lanes share.
constexpr int kFirstProgrammable = 12;
constexpr int kProgrammable = 3;
/// From here on, a number stands for a value that has no register yet.
constexpr int kFirstValue = 16;
constexpr double kLoopInstructions = 2;
/// A processor has no floats, and converts an integer in software.
constexpr double kConversionInstructions = 40;

/// The vectors of a square that may differ.
struct Sweep {
  int trips;
  int step;
  int second;               ///< The rows from a trip's first vector to its other.
  std::vector<int> copies;  ///< And from a vector to those that equal it.

  static Sweep of(Form form) {
    if (form == Form::Matrix || form == Form::Flat) return {16, 2, 32, {0}};
    if (form == Form::Column) return {4, 4, 32, {0, 2, 16, 18}};
    return {2, 2, 16, {0, 4, 8, 12, 32, 36, 40, 44}};
  }
};

struct Result {
  int node = 0;
  int rows = 0;  ///< Where it is stored.
};

double issue_cycles(const std::vector<LaneInstruction>& code, double around) {
  double unit = 0;
  for (const LaneInstruction& each : code) {
    unit += each.entry->interval;
    around += each.entry->other_units[0].cycles;
  }
  return std::max(unit, around);
}

/// The unit does not wait for a result that takes two cycles.
std::vector<LaneInstruction> spaced(const std::vector<LaneInstruction>& code) {
  std::vector<LaneInstruction> out;
  for (size_t i = 0; i < code.size(); ++i) {
    const LaneInstruction& own = out.emplace_back(code[i]);
    if (own.entry->latency <= own.entry->interval) continue;
    const auto touches = [&](const LaneInstruction& next) {
      return next.a == own.d || next.b == own.d || next.c == own.d || next.d == own.d ||
             next.entry == &tensix("sfptransp");
    };
    if (i + 1 == code.size() || touches(code[i + 1])) out.push_back({&tensix("sfpnop"), -1});
  }
  return out;
}

/// One attempt to fit a graph into the registers.
class Assembly {
 public:
  Assembly(const LaneGraph& graph, const Sweep& sweep) : graph_(graph), sweep_(sweep) {
    routine_.trips = sweep.trips;
    routine_.step = sweep.step;
    routine_.arguments = graph.uniforms;
    for (size_t i = 0; i < graph.uniforms.size(); ++i)
      routine_.parameters.push_back(variable("uniform"));
  }

  /// The `kept` nodes are computed once, before the loop.
  std::optional<LaneRoutine> run(const std::vector<Result>& results, std::vector<int> kept,
                                 bool interleave) {
    std::ranges::stable_sort(kept, {}, [&](int node) { return graph_.nodes[node].per_lane; });
    int programmed = 0;
    for (const int node : kept) {
      Strand strand;
      const int value = emit(node, strand);
      const bool shared = programmed < kProgrammable && !graph_.nodes[node].per_lane;
      const int place = shared ? 0 : --writable_;
      // It is built in the lowest registers, and may have to move.
      if (writable_ < 2 || !allocate(strand.steps, routine_.preamble, value)) return {};
      if (places_.at(value) != place)
        routine_.preamble.push_back({&tensix("sfpmov"), place, -1, -1, places_.at(value)});
      homes_[node] = shared ? kFirstProgrammable + programmed++ : place;
      if (shared) routine_.preamble.push_back({&tensix("sfpconfig"), homes_[node]});
    }
    std::array<Strand, 2> strands{Strand{0}, Strand{sweep_.second}};
    for (Strand& strand : strands) {
      std::vector<int> values;
      for (const Result& result : results)
        values.push_back(writable(emit(result.node, strand), strand));
      for (size_t i = 0; i < results.size(); ++i) {
        for (const int copy : sweep_.copies) {
          strand.steps.push_back(
              {{&tensix("sfpstore"), -1, -1, -1, values[i], results[i].rows + strand.rows + copy}});
        }
      }
    }
    std::vector<Step> steps;
    const size_t length = strands[0].steps.size();
    for (size_t i = 0; i < 2 * length; ++i)
      steps.push_back(interleave ? strands[i % 2].steps[i / 2]
                                 : strands[i / length].steps[i % length]);
    steps.back().own.entry = &tensix("sfpstore.advance");
    if (!allocate(steps, routine_.body)) return {};
    routine_.preamble = spaced(routine_.preamble);
    routine_.body = spaced(routine_.body);
    return routine_;
  }

 private:
  /// An instruction on values. With no entry, it is a choice.
  struct Step {
    LaneInstruction own;
    int old = -1;  ///< The value that it overwrites.
  };

  /// The steps of one vector.
  struct Strand {
    int rows = 0;
    std::vector<Step> steps;
    std::map<int, int> values;
  };

  int push(Strand& strand, Step step) {
    step.own.d = next_value_++;
    return strand.steps.emplace_back(std::move(step)).own.d;
  }

  /// Only those registers can be stored that can be written.
  int writable(int value, Strand& strand) {
    return value < kWritable || value >= kFirstValue
               ? value
               : push(strand, {{&tensix("sfpmov"), 0, -1, -1, value}});
  }

  /// What is the same for every vector is made again at each use, unless it is kept.
  int emit(int index, Strand& strand) {
    const LaneNode& node = graph_.nodes[index];
    if (node.kind == Kind::Fixed) return static_cast<int>(node.number);
    if (homes_.contains(index)) return homes_[index];
    if (strand.values.contains(index)) return strand.values[index];
    const auto load = [&](const char* name, const Expr& immediate, int old = -1) {
      return push(strand, {{&tensix(name), 0, -1, -1, -1, immediate}, old});
    };
    if (node.kind == Kind::Constant) {
      const int high = load("sfploadi.high", node.number >> 16);
      return node.number % 65536 == 0 ? high : load("sfploadi.low", node.number % 65536, high);
    }
    if (node.kind == Kind::Uniform) return load("sfploadi.word", routine_.parameters[node.number]);
    if (node.kind == Kind::Input)
      return strand.values[index] = load("sfpload", node.number + strand.rows);
    if (node.kind == Kind::Offset) {
      const Expr rows = routine_.trip * sweep_.step + strand.rows;
      return load("sfploadi.short", node.number == 0 ? ((rows >> 1) & 16) + (rows & 12)
                                                     : (rows & 16) + ((rows >> 1) & 1));
    }
    std::array<size_t, 4> order{0, 1, 2, 3};
    std::ranges::stable_sort(order, std::greater(), [&](size_t i) {
      if (node.args[i] < 0) return -1;
      const LaneNode& arg = graph_.nodes[node.args[i]];
      return 2 * arg.depth + (arg.varies ? 1 : 0);
    });
    std::array<int, 4> args{-1, -1, -1, -1};
    for (const size_t i : order) {
      if (node.args[i] >= 0) args[i] = emit(node.args[i], strand);
    }
    const int value =
        push(strand, {{node.entry, 0, args[0], args[1], args[2], node.number}, args[3]});
    if (node.varies || node.depth > 2) strand.values[index] = value;
    return value;
  }

  /// Gives each value a register for as long as it is needed, and `last` one to the end.
  bool allocate(const std::vector<Step>& steps, std::vector<LaneInstruction>& out, int last = -1) {
    std::map<int, size_t> ends;
    for (size_t i = 0; i < steps.size(); ++i) {
      for (const int value : {steps[i].own.a, steps[i].own.b, steps[i].own.c, steps[i].old})
        ends[value] = i;
    }
    ends[last] = steps.size();
    std::set<int> free;
    for (int place = 0; place < writable_; ++place) free.insert(place);
    const auto take = [&] { return free.empty() ? -1 : free.extract(free.begin()).value(); };
    const auto place_of = [&](int value) {
      return value < kFirstValue ? value : places_.at(value);
    };
    for (size_t i = 0; i < steps.size(); ++i) {
      const auto& [own, old] = steps[i];
      LaneInstruction made{own.entry,       -1,           place_of(own.a), place_of(own.b),
                           place_of(own.c), own.immediate};
      std::set<int> dying;
      for (const int value : {own.a, own.b, own.c, old}) {
        if (value >= kFirstValue && ends[value] == i) dying.insert(place_of(value));
      }
      // A register that the instruction may change, with that value in it.
      const auto spare = [&](int place) {
        if (dying.erase(place) > 0) return place;
        const int copy = take();
        out.push_back({&tensix("sfpmov"), copy, -1, -1, place});
        return copy;
      };
      if (old >= 0 && (made.d = spare(place_of(old))) < 0) return false;
      if (own.entry != nullptr && own.entry->name.starts_with("tensix.sfpswap") &&
          made.c < kWritable) {
        if ((made.c = spare(made.c)) < 0) return false;
        dying.insert(made.c);
      }
      free.merge(dying);
      if (old < 0 && own.d >= 0 && (made.d = take()) < 0) return false;
      places_[own.d] = made.d;
      if (own.entry != nullptr) {
        out.push_back(made);
        continue;
      }
      out.push_back({&tensix("sfpsetcc"), -1, -1, -1, made.a, made.immediate});
      out.push_back({&tensix("sfpmov"), made.d, -1, -1, made.c});
      out.push_back({&tensix("sfpencc"), -1});
    }
    return true;
  }

  const LaneGraph& graph_;
  const Sweep& sweep_;
  LaneRoutine routine_;
  std::map<int, int> homes_;   ///< By node.
  std::map<int, int> places_;  ///< By value.
  int writable_ = kWritable;
  int next_value_ = kFirstValue;
};

/// The nodes that are the same for every vector and that others use, the most used first.
std::vector<int> invariants(const LaneGraph& graph, const std::vector<Result>& results) {
  std::vector<int> uses(graph.nodes.size());
  for (const Result& result : results) ++uses[result.node];
  std::vector<int> found;
  for (int index = static_cast<int>(graph.nodes.size()); index-- > 0;) {
    const LaneNode& node = graph.nodes[index];
    if (uses[index] == 0 || node.kind == Kind::Fixed) continue;
    if (!node.varies) found.push_back(index);
    for (const int arg : node.args) {
      if (arg >= 0 && node.varies) ++uses[arg];
    }
  }
  std::ranges::stable_sort(found, std::greater(), [&](int index) {
    const LaneNode& node = graph.nodes[index];
    const bool is_short = node.kind == Kind::Constant && node.number % 65536 == 0;
    return uses[index] * (is_short ? 1 : node.kind == Kind::Constant ? 2 : 8 + node.depth);
  });
  return found;
}

std::shared_ptr<const LaneRoutine> assemble(const LaneGraph& graph, Form form,
                                            const std::vector<Result>& results) {
  const Sweep sweep = Sweep::of(form);
  std::vector<int> kept = invariants(graph, results);
  kept.resize(std::min<size_t>(kept.size(), kWritable));
  std::optional<LaneRoutine> best;
  for (bool done = false; !done; kept.resize(kept.size() - (done ? 0 : 1))) {
    done = kept.empty();
    for (const bool interleave : {true, false}) {
      std::optional<LaneRoutine> routine = Assembly(graph, sweep).run(results, kept, interleave);
      if (!routine) continue;
      if (!best || routine->cycles() < best->cycles()) best = std::move(routine);
      done = done || interleave;
      break;
    }
  }
  if (!best) throw NoLanes{"an expression with so many values at once"};
  return std::make_shared<const LaneRoutine>(std::move(*best));
}

/// Transposing four copies of a vector gives each of its rows a register of its own.
std::shared_ptr<const LaneRoutine> downwards(Gather gather, Op merge) {
  const Sweep sweep = Sweep::of(Form::Row);
  std::vector<LaneInstruction> code;
  const auto merge_into = [&](int d, int c) {
    constexpr int kOne = 10;
    if (merge == Op::Add) return code.push_back({&tensix("sfpmad"), d, d, kOne, c});
    code.push_back({&tensix(merge == Op::Min ? "sfpswap.min" : "sfpswap.max"), d, -1, -1, c});
  };
  for (const int rows : {0, sweep.second}) {
    code.push_back({&tensix("sfpload"), 0, -1, -1, -1, rows});
    for (size_t part = 1; gather == Gather::Down && part < sweep.copies.size(); ++part) {
      code.push_back({&tensix("sfpload"), 1, -1, -1, -1, rows + sweep.copies[part]});
      merge_into(0, 1);
    }
    for (int copy = 1; copy < 4; ++copy) code.push_back({&tensix("sfpmov"), copy, -1, -1, 0});
    code.push_back({&tensix("sfptransp"), -1});
    for (int row = 1; gather == Gather::Down && row < 4; ++row) merge_into(0, row);
    for (const int copy : sweep.copies)
      code.push_back({&tensix("sfpstore"), -1, -1, -1, 0, rows + copy});
  }
  code.back().entry = &tensix("sfpstore.advance");
  return std::make_shared<const LaneRoutine>(
      LaneRoutine{.body = spaced(code), .trips = sweep.trips, .step = sweep.step});
}

/// For each output, its register, and whether it must be computed. One that is just a feed stays
/// where it is, and equal ones share a register.
std::vector<std::pair<int, bool>> places_of_outputs(const SquareOp& op) {
  std::vector<Expr> held(kRegisters);
  for (size_t feed = 0; feed < op.feeds.size(); ++feed) {
    const auto passes = [&](const Output& output) {
      return same(bare(output.value), op.feeds[feed].element);
    };
    if (std::ranges::any_of(op.outputs, passes)) held[feed] = op.feeds[feed].element;
  }
  std::vector<std::pair<int, bool>> places;
  for (const Output& output : op.outputs) {
    const Expr value = bare(output.value);
    auto place = std::ranges::find_if(
        held, [&](const Expr& each) { return each.defined() && same(each, value); });
    const bool computed = place == held.end();
    if (computed) *(place = std::ranges::find(held, false, &Expr::defined)) = value;
    places.emplace_back(place - held.begin(), computed);
  }
  return places;
}

std::vector<Result> results_of(const SquareOp& op, LaneGraph& graph, int stride,
                               LaneGraph::Exp2 exp2) {
  std::vector<Result> results;
  const auto places = places_of_outputs(op);
  for (size_t i = 0; i < places.size(); ++i) {
    if (!places[i].second) continue;
    results.push_back(
        {graph.value(op.outputs[i].value, exp2), places[i].first * stride * LaneGraph::kRows});
  }
  return results;
}

}  // namespace

double LaneRoutine::cycles() const {
  double converting = 0;
  for (const Expr& argument : arguments)
    converting += argument.type().is_float() ? 0 : kConversionInstructions;
  return issue_cycles(preamble, converting) + trips * issue_cycles(body, kLoopInstructions);
}

int registers_needed(const SquareOp& op) {
  int needed = static_cast<int>(op.feeds.size());
  for (const auto& [place, computed] : places_of_outputs(op)) needed = std::max(needed, place + 1);
  return needed;
}

bool fits_registers(const SquareOp& op, bool fast_math) {
  try {
    LaneGraph graph(op, variable("row"), variable("column"), 1);
    const std::vector<Result> results =
        results_of(op, graph, 1, fast_math ? LaneGraph::Exp2::Cubic : LaneGraph::Exp2::Quintic);
    return results.empty() || Assembly(graph, Sweep::of(op.form)).run(results, {}, false);
  } catch (const NoLanes&) {
    return false;
  }
}

LaneWork lane_work(const SquareOp& op, const Expr& row, const Expr& column, int stride,
                   LaneGraph::Exp2 exp2) {
  LaneWork work;
  for (size_t index = 0; index < op.feeds.size(); ++index) {
    const Feed& feed = op.feeds[index];
    for (const Gather gather : feed.gathers) {
      LaneGraph graph(op, row, column, stride);
      work.routines.emplace_back(
          gather == Gather::FirstRow || gather == Gather::Down
              ? downwards(gather, feed.merge)
              : assemble(graph, gather == Gather::Diagonal ? Form::Matrix : Form::Column,
                         {{graph.gathered(gather, feed.merge)}}),
          static_cast<int>(index) * stride);
    }
  }
  LaneGraph graph(op, row, column, stride);
  const std::vector<Result> results = results_of(op, graph, stride, exp2);
  if (!results.empty()) work.routines.emplace_back(assemble(graph, op.form, results), 0);
  for (const auto& [place, computed] : places_of_outputs(op))
    work.outputs.push_back(place * stride);
  return work;
}

}  // namespace smalti::mesh
