#include "mesh/compute/schedule.h"

#include <algorithm>
#include <utility>

#include "mesh/compute/pipeline.h"

namespace smalti::mesh {
namespace {

class Scheduler {
 public:
  explicit Scheduler(SquareLowering& kernel) : kernel_(kernel), machine_(kernel.setting.machine) {}

  Schedule result;

  void add(const std::vector<Covered>& ops) {
    const std::optional<Pipeline> pipeline = find_pipeline(ops, kernel_);
    for (const Covered& each : pipeline ? pipeline->before : ops) alone(each);
    if (!pipeline) return;
    if (std::ranges::any_of(pipeline->members,
                            [&](const Covered& each) { return must_wait(each.op); }))
      settle();
    extend(result.calls, pipeline->calls);
    result.cycles += pipeline->cycles;
    for (const Covered& each : pipeline->members) note_writes(each.op);
    kernel_.notes.push_back(
        {pipeline->location,
         "the matrix unit works on other rows while the vector unit does this"});
    add(pipeline->after);
  }

  /// Has the unpacker wait until all that came before is packed.
  void settle() {
    extend(result.calls, {plain_call("publish", machine_), plain_call("await", machine_)});
    drain();
    result.cycles +=
        tensix("publish").other_units[1].cycles + tensix("await").other_units[0].cycles;
    written_ = BufferSet();
  }

  void drain() { result.cycles += std::exchange(lone_cycles_, 0); }

 private:
  /// Until the first wait, that is any tile that an earlier task may have written.
  bool is_in_flight(const Buffer& tile) const {
    const bool constant = std::ranges::any_of(
        kernel_.prologue, [&](const SquareOp& fill) { return fill.writes(tile); });
    return tile && (written_ ? written_->contains(tile) : !kernel_.is_loaded(tile) && !constant);
  }

  bool must_wait(const SquareOp& op) const {
    return std::ranges::any_of(op.feeds, [&](const Feed& feed) {
      return is_in_flight(feed.a.tile) || is_in_flight(feed.b.tile);
    });
  }

  void note_writes(const SquareOp& op) {
    for (const Output& output : op.outputs) {
      if (written_) written_->insert(output.place.tile);
    }
  }

  void alone(const Covered& covered) {
    const SquareOp& op = covered.op;
    if (op.opaque_steps > 0) {
      const CallCost cost = cost_of(tensix("run"), {.cycles = real(op.opaque_steps)}, machine_);
      result.calls.push_back({.entry = &tensix("run"), .cost = cost});
      result.cycles += cost.back;
      return settle();
    }
    const Rounds rounds = rounds_of(covered, kernel_);
    // The units are configured while the last operation drains.
    extend(result.calls, rounds.setup);
    const Effort setup = Effort::of(rounds.setup);
    if (must_wait(op)) {
      if (result.cycles == 0) lone_cycles_ = rounds.lone_cycles();
      settle();
    } else {
      result.cycles += rounds.effort.front() > rounds.effort.back ? setup.matrix : setup.back;
    }
    extend(result.calls,
           repeated(rounds.row, op.rows / rounds.height,
                    repeated(rounds.column, op.columns / rounds.width, rounds.round)));
    result.cycles += rounds.steady_cycles();
    lone_cycles_ = std::max(lone_cycles_, rounds.lone_cycles());
    note_writes(op);
  }

  SquareLowering& kernel_;
  const Machine& machine_;
  std::optional<BufferSet> written_;  ///< Since the last wait.
  double lone_cycles_ = 0;
};

}  // namespace

Schedule schedule(const std::vector<Covered>& ops, SquareLowering& kernel, bool stores) {
  Scheduler scheduler(kernel);
  scheduler.add(ops);
  if (stores) scheduler.drain();
  return std::move(scheduler.result);
}

Schedule schedule_prologue(const BufferSet& read, SquareLowering& kernel) {
  Scheduler scheduler(kernel);
  for (const SquareOp& fill : kernel.prologue) {
    if (read.contains(fill.outputs[0].place.tile)) scheduler.add({{fill}});
  }
  if (!scheduler.result.calls.empty()) scheduler.settle();
  return std::move(scheduler.result);
}

void for_each_call(const UnitCalls& calls, const std::function<void(const UnitCall&)>& visitor) {
  for (const UnitCall& call : calls) {
    if (call.entry != nullptr) visitor(call);
    for_each_call(call.body, visitor);
  }
}

}  // namespace smalti::mesh
