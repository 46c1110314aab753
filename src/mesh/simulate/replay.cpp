#include "mesh/simulate/replay.h"

#include <algorithm>
#include <map>
#include <utility>

#include "mesh/simulate/network.h"

namespace smalti::mesh {
namespace {

using Kind = ReplayStep::Kind;

class Replay {
 public:
  Replay(const Mesh& mesh, const std::vector<Script>& scripts) : mesh_(mesh), network_(mesh) {
    for (const Script& script : scripts) runners_.push_back({&script});
  }

  double run() {
    for (Runner& runner : runners_) resume(runner, 0);
    network_.run();
    if (std::ranges::any_of(runners_, &Runner::blocked))
      throw CheckError({}, "deadlock in the steps");
    return network_.now();
  }

 private:
  struct Runner {
    const Script* script = nullptr;
    size_t next = 0;
    int messages = 0;
    bool blocked = false;
  };

  Place place_of(int64_t core) const {
    return {mesh_.columns.at(core % mesh_.column_count()),
            mesh_.rows.at(core / mesh_.column_count())};
  }

  void resume(Runner& runner, double time) {
    network_.at(time, [this, &runner] { advance(runner); });
  }

  void wake(int64_t core) {
    for (Runner& runner : runners_) {
      if (runner.script->core == core && std::exchange(runner.blocked, false))
        resume(runner, network_.now());
    }
  }

  void advance(Runner& runner) {
    if (runner.next == runner.script->steps.size()) return;
    const ReplayStep& step = runner.script->steps[runner.next];
    int64_t& count = semaphores_[{runner.script->core, step.number}];
    runner.blocked = step.kind == Kind::Await ? count < step.amount
                                              : step.kind == Kind::Finish && runner.messages > 0;
    if (runner.blocked) return;
    ++runner.next;
    if (step.kind == Kind::Await) count -= step.amount;
    resume(runner,
           network_.now() + (step.kind == Kind::Work ? real(step.amount) : start(runner, step)));
  }

  /// Gives the cycles that it takes to issue the step's messages.
  double start(Runner& runner, const ReplayStep& step) {
    if (step.items.empty()) return 0;
    const int core = runner.script->core;
    const Place here = place_of(core);
    double busy = 0;
    const auto next = [&] { return network_.now() + (busy += mesh_.core.issue_cycles); };
    if (step.kind == Kind::Signal) {
      // To a core's own processors it is a store.
      const double time = step.items == std::vector<int64_t>{core} ? network_.now() : next();
      for (const int64_t other : step.items) {
        network_.at(time + (other == core ? 0 : network_.delay(step.number, here, place_of(other))),
                    [this, other, &step] {
                      ++semaphores_[{other, step.amount}];
                      wake(other);
                    });
      }
      return busy;
    }
    ++runner.messages;
    const int message = network_.begin_message([this, &runner, core] {
      --runner.messages;
      wake(core);
    });
    std::vector<Place> others;
    for (const int64_t item : step.items) {
      const auto channel = static_cast<int>(item % mesh_.channel_count());
      if (step.kind == Kind::Read)
        network_.read_page(message, next(), step.number, channel, here, step.amount);
      if (step.kind == Kind::Write)
        network_.write_page(message, next(), step.number, here, channel, step.amount);
      if (step.kind == Kind::Send) others.push_back(place_of(item));
    }
    for (int64_t left = others.empty() ? 0 : step.amount; left > 0; left -= mesh_.packet_bytes)
      network_.send_packet(message, next(), step.number, here, others,
                           std::min(left, mesh_.packet_bytes));
    return busy;
  }

  const Mesh& mesh_;
  Network network_;
  std::vector<Runner> runners_;
  std::map<std::pair<int64_t, int64_t>, int64_t> semaphores_;  ///< By core and number.
};

}  // namespace

double replay(const Mesh& mesh, const std::vector<Script>& scripts) {
  return Replay(mesh, scripts).run();
}

}  // namespace smalti::mesh
