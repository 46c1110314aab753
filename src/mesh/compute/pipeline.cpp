#include "mesh/compute/pipeline.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace smalti::mesh {
namespace {

/// How many operations after the routine are considered.
constexpr size_t kMostFollowers = 4;

/// An operation as a part of a step.
struct Stage {
  const Covered* covered = nullptr;
  int lag = 0;
  double apart = 0;  ///< Its cycles outside the pipeline.
  Rounds rounds;     ///< Of one row.
  int64_t turns = 1;

  const SquareOp& op() const { return covered->op; }
  double filling() const { return Effort::of(rounds.setup).front() + rounds.effort.front(); }
  double packing() const { return Effort::of(rounds.setup).back + rounds.effort.back; }
};

/// Whether each row of each operation has its own squares of the tiles that any of them writes.
bool rows_are_apart(const std::vector<Stage>& stages) {
  BufferMap<Operand> written;
  for (const Stage& stage : stages) {
    for (const Output& output : stage.op().outputs)
      written.emplace(output.place.tile, output.place);
  }
  return std::ranges::all_of(stages, [&](const Stage& stage) {
    const auto keeps_to_row = [&](const Operand& used, int64_t depth) {
      const auto made = used.tile ? written.find(used.tile) : written.end();
      return made == written.end() ||
             (same(used.first, made->second.first) && used.down == made->second.down &&
              used.across * (stage.op().columns - 1) + used.deeper * (depth - 1) < used.down);
    };
    return std::ranges::all_of(
               stage.op().outputs,
               [&](const Output& output) { return keeps_to_row(output.place, 1); }) &&
           std::ranges::all_of(stage.op().feeds, [&](const Feed& feed) {
             return keeps_to_row(feed.a, feed.depth) && keeps_to_row(feed.b, feed.depth);
           });
  });
}

/// Whether `reader` would have to wait for what `writer` packs.
bool unpacks_result(const SquareOp& reader, const SquareOp& writer) {
  return std::ranges::any_of(reader.feeds, [&](const Feed& feed) {
    return writer.writes(feed.a.tile) || writer.writes(feed.b.tile);
  });
}

/// The routine, and the others in their order.
class Steps {
 public:
  Steps(const Stage& lead, std::vector<Stage> others) : lead_(lead), others_(std::move(others)) {
    // There may be fewer rounds than others. The first of them always gets one.
    std::vector<size_t> order(others_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order.begin() + 1, order.end(), std::greater(),
                             [&](size_t i) { return others_[i].filling(); });
    shares_.resize(others_.size());
    int64_t left = lead.turns;
    for (const size_t i : order) left -= shares_[i] = std::min<int64_t>(left, 1);
    shares_[0] += left;
  }

  const std::vector<Stage>& others() const { return others_; }

  double cycles() const {
    const Effort& routine = lead_.rounds.effort;
    double step = real(lead_.turns) * routine.longest();
    double ends = 0;
    for (size_t i = 0; i < others_.size(); ++i) {
      const Stage& stage = others_[i];
      const bool last_before_lead = shares_[(i + 1) % others_.size()] > 0;
      const double covered = shares_[i] > 0 ? routine.back : others_[i - 1].rounds.effort.back;
      const double hidden = std::min(stage.filling(), covered);
      // The routine's next round can only be filled once its last is packed.
      const double packing =
          last_before_lead
              ? std::max(stage.packing() + Effort::of(lead_.rounds.setup).back, routine.front())
              : stage.packing();
      step += stage.filling() - hidden + real(stage.turns - 1) * stage.rounds.effort.longest() +
              packing;
      ends += hidden;
    }
    return real(lead_.op().rows) * step + ends;
  }

  /// The routine waits for the operation before it, and those after it wait for the routine.
  UnitCalls calls(const SquareLowering& kernel) const {
    const Machine& machine = kernel.setting.machine;
    const int64_t rows = lead_.op().rows;
    const int first_lag = std::min(others_.front().lag, lead_.lag);
    const int last_lag = std::max(others_.back().lag, lead_.lag);
    const Expr step = variable("step");
    UnitCalls body;
    const auto add = [&](const Stage& stage, int64_t first, int64_t turns, bool awaits,
                         bool publishes) {
      const Expr row = step - (stage.lag - first_lag);
      const Rounds rounds = rounds_of_row(*stage.covered, kernel, row, first);
      UnitCalls part = rounds.setup;
      if (awaits) part.push_back(plain_call("await", machine));
      extend(part, repeated(rounds.column, turns, rounds.round));
      if (publishes) part.push_back(plain_call("publish", machine));
      body.push_back({.value = row >= 0 && row < rows, .body = std::move(part)});
    };
    int64_t done = 0;
    for (size_t i = 0; i < others_.size(); ++i) {
      if (shares_[i] > 0) {
        add(lead_, done, shares_[i], done == 0 && first_lag < lead_.lag,
            done + shares_[i] == lead_.turns && last_lag > lead_.lag);
        done += shares_[i];
      }
      const bool follows = others_[i].lag > lead_.lag;
      add(others_[i], 0, others_[i].turns, follows && (i == 0 || others_[i - 1].lag < lead_.lag),
          !follows);
    }
    return repeated(step, rows + last_lag - first_lag, std::move(body));
  }

 private:
  Stage lead_;
  std::vector<Stage> others_;
  std::vector<int64_t> shares_;  ///< The routine's rounds that go before each.
};

class Search {
 public:
  Search(const std::vector<Covered>& ops, const SquareLowering& kernel, size_t lead)
      : ops_(ops), kernel_(kernel), lead_(lead) {
    for (size_t index = std::max<size_t>(lead, 1) - 1;
         index < std::min(ops.size(), lead + 1 + kMostFollowers); ++index) {
      const SquareOp& op = ops[index].op;
      if (op.opaque_steps > 0 || op.rows != ops[lead].op.rows) continue;
      const Rounds whole = rounds_of(ops[index], kernel);
      Rounds own = rounds_of_row(ops[index], kernel, variable("row"));
      const int64_t turns = op.columns / own.width;
      stages_[index] = {&ops[index],
                        index < lead    ? 0
                        : index == lead ? 1
                                        : 2,
                        whole.steady_cycles() + whole.lone_cycles(), std::move(own), turns};
    }
  }

  std::optional<Pipeline> best() const {
    std::vector<size_t> candidates;
    for (const auto& [index, stage] : stages_) {
      if (index != lead_) candidates.push_back(index);
    }
    std::set<size_t> chosen;
    double gain = 0;
    for (uint32_t subset = 1; subset < 1U << candidates.size(); ++subset) {
      std::set<size_t> members{lead_};
      for (size_t bit = 0; bit < candidates.size(); ++bit) {
        if ((subset >> bit & 1U) != 0) members.insert(candidates[bit]);
      }
      if (!is_legal(members)) continue;
      double own = -steps_of(members).cycles();
      for (const size_t index : members) own += stages_.at(index).apart;
      if (own <= gain) continue;
      gain = own;
      chosen = members;
    }
    if (chosen.empty()) return std::nullopt;
    const Steps steps = steps_of(chosen);
    Pipeline made{.location = ops_[lead_].op.location,
                  .calls = steps.calls(kernel_),
                  .cycles = steps.cycles()};
    for (size_t index = 0; index < ops_.size(); ++index)
      (chosen.contains(index) ? made.members
       : index < lead_        ? made.before
                              : made.after)
          .push_back(ops_[index]);
    return made;
  }

 private:
  bool is_legal(const std::set<size_t>& members) const {
    std::vector<Stage> stages;
    for (const size_t index : members) {
      stages.push_back(stages_.at(index));
      for (size_t earlier = lead_ + 1; earlier < index; ++earlier) {
        // One that is left out comes after them all.
        if (members.contains(earlier) ? unpacks_result(ops_[index].op, ops_[earlier].op)
                                      : ops_[earlier].op.conflicts_with(ops_[index].op))
          return false;
      }
    }
    return rows_are_apart(stages);
  }

  Steps steps_of(const std::set<size_t>& members) const {
    std::vector<Stage> others;
    for (const size_t index : members) {
      if (index != lead_) others.push_back(stages_.at(index));
    }
    return {stages_.at(lead_), std::move(others)};
  }

  const std::vector<Covered>& ops_;
  const SquareLowering& kernel_;
  size_t lead_;
  std::map<size_t, Stage> stages_;
};

}  // namespace

std::optional<Pipeline> find_pipeline(const std::vector<Covered>& ops,
                                      const SquareLowering& kernel) {
  std::optional<size_t> lead;
  double longest = 0;
  for (size_t index = 0; index < ops.size() && ops.size() > 1; ++index) {
    const SquareOp& op = ops[index].op;
    if (op.opaque_steps > 0 || op.form != Form::Matrix || op.rows < 2) continue;
    const Rounds rounds = rounds_of(ops[index], kernel);
    // For that long the matrix unit would have nothing to do.
    const double idle = real(rounds.count) * (rounds.effort.back - rounds.effort.front());
    if (idle <= longest) continue;
    longest = idle;
    lead = index;
  }
  return lead ? Search(ops, kernel, *lead).best() : std::nullopt;
}

}  // namespace smalti::mesh
