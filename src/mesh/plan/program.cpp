#include "mesh/plan/program.h"

#include <fmt/format.h>

#include <algorithm>

#include "ir/printer.h"
#include "ir/walk.h"

namespace smalti::mesh {
namespace {

using Kind = Step::Kind;

void extend(Steps& steps, Steps more) { std::ranges::move(more, std::back_inserter(steps)); }

class ProgramBuilder {
 public:
  ProgramBuilder(Program& program, const Placement& placement)
      : program_(program), flow_(*program.flow), placement_(placement) {
    analyzer_.bind_range(program.column, placement.used[0]);
    analyzer_.bind_range(program.row, placement.used[1]);
    for (size_t side = 0; side < 2; ++side) {
      int64_t below = 1;
      for (size_t axis = 0; axis < kAxes; ++axis) digits_[axis][side] = 0;
      for (const Digit& digit : placement.sides[side]) {
        if (digit.size == 1) continue;
        digits_[digit.axis][side] = place(side) / below % digit.size;
        strides_[digit.axis][side] = below;
        below *= digit.size;
      }
    }
    for (size_t axis = 0; axis < flow_.axes.size(); ++axis) {
      waves_[axis] = counter("wave", axis, placement.waves[axis]);
      members_[axis] = counter("member", axis, placement.bundle[axis]);
    }
  }

  void build() {
    program_.member = simple(member_number(~AxisSet{0}));
    for (size_t index = 0; index < flow_.transfers.size(); ++index) {
      const Transfer& transfer = flow_.transfers[index];
      const Route& route = placement_.routes[index];
      CircularBuffer& buffer =
          program_.buffers.emplace_back(CircularBuffer{route.entries, route.parts});
      if (transfer.is_store) continue;
      buffer.part = simple(member_number(transfer.axes));
      // In its last wave a kept tile is freed as it is used, so it is always at the front.
      if (route.kept_over != 0)
        buffer.entry = simple(select(in_wave(route, true), 0, transfer.trip));
    }
    for (const Role role : {Role::Reader, Role::Compute, Role::Writer}) {
      Steps steps = body(flow_.body, role, bool_constant(true));
      for (auto axis = placement_.order.rbegin(); axis != placement_.order.rend(); ++axis) {
        steps = loop(waves_[*axis], placement_.waves[*axis], std::move(steps));
      }
      if (role == Role::Compute && !flow_.prologue.schedule.calls.empty())
        steps.insert(steps.begin(), {.kind = Kind::Compute, .task = &flow_.prologue});
      program_.roles[static_cast<size_t>(role)] = std::move(steps);
    }
  }

 private:
  /// For each of a block's digits on an axis: whether to take its own, its least or its greatest.
  enum Pick : uint8_t { kOwn, kLeast, kGreatest };

  const Expr& place(size_t side) const { return side == 0 ? program_.column : program_.row; }
  Expr simple(const Expr& expr) const { return analyzer_.simplify(expr); }

  Expr counter(const std::string& kind, size_t axis, int64_t extent) {
    if (extent == 1) return 0;
    const Expr made = variable(kind + " " + flow_.axes[axis].variable->name);
    analyzer_.bind_range(made, extent);
    return made;
  }

  Expr block(size_t axis, Pick wave = kOwn, std::array<Pick, 2> core = {},
             Pick member = kOwn) const {
    const auto digit = [](Pick pick, const Expr& own, int64_t size) {
      return pick == kOwn ? own : Expr(pick == kLeast ? 0 : size - 1);
    };
    const auto [columns, rows] = placement_.spans[axis];
    const Expr number = digit(core[1], digits_[axis][1], rows) * columns +
                        digit(core[0], digits_[axis][0], columns);
    return (digit(wave, waves_[axis], placement_.waves[axis]) * placement_.cores[axis] + number) *
               placement_.bundle[axis] +
           digit(member, members_[axis], placement_.bundle[axis]);
  }

  Expr on_block(const Expr& expr) const {
    ExprMap<Expr> blocks;
    for (size_t axis = 0; axis < flow_.axes.size(); ++axis)
      blocks[flow_.axes[axis].variable] = block(axis);
    return simple(substitute(expr, blocks));
  }

  Expr member_number(AxisSet axes) const {
    Expr number = 0;
    for (size_t axis = flow_.axes.size(); axis-- > 0;) {
      if (has_axis(axes, axis)) number = number * placement_.bundle[axis] + members_[axis];
    }
    return number;
  }

  /// Whether this is the first, or the last, of the waves over which a load is kept.
  Expr in_wave(const Route& route, bool last) const {
    Expr holds = bool_constant(true);
    for (size_t axis = 0; axis < flow_.axes.size(); ++axis) {
      if (has_axis(route.kept_over, axis))
        holds = holds && eq(waves_[axis], last ? placement_.waves[axis] - 1 : 0);
    }
    return holds;
  }

  /// Whether any of the blocks that share a load is in the grid.
  Expr is_needed(int index) const {
    const Route& route = placement_.routes[index];
    Expr holds = bool_constant(true);
    for (size_t axis = 0; axis < flow_.axes.size(); ++axis) {
      const auto pick = [&](AxisSet shared) { return has_axis(shared, axis) ? kLeast : kOwn; };
      holds = holds &&
              block(axis, pick(route.kept_over), {pick(route.shared[0]), pick(route.shared[1])},
                    kLeast) < flow_.axes[axis].extent;
    }
    return holds;
  }

  Steps when(const Expr& condition, Steps steps) const {
    const Expr test = simple(condition);
    if (steps.empty() || test.is_int(0)) return {};
    if (test.is_int(1)) return steps;
    return {{.kind = Kind::When, .value = test, .body = std::move(steps)}};
  }

  Steps loop(const Expr& counter, const Expr& extent, Steps steps) const {
    if (steps.empty() || counter.op() != Op::Variable) return steps;
    return {{.kind = Kind::Loop,
             .value = simple(extent),
             .variable = counter,
             .body = std::move(steps)}};
  }

  /// Runs the steps for each block of the bundle that is in the grid, along those axes.
  Steps for_members(AxisSet axes, Steps steps) const {
    for (size_t axis = 0; axis < flow_.axes.size(); ++axis) {
      if (!has_axis(axes, axis)) continue;
      steps = loop(members_[axis], placement_.bundle[axis],
                   when(block(axis) < flow_.axes[axis].extent, std::move(steps)));
    }
    return steps;
  }

  int semaphore(int transfer, bool ready) {
    const auto [found, added] =
        semaphores_.emplace(std::pair(transfer, ready), program_.semaphores);
    if (added) ++program_.semaphores;
    return found->second;
  }

  static Step signal(int semaphore, const Expr& column, const Expr& row) {
    return {.kind = Kind::Signal, .semaphore = semaphore, .cores = {column, row, column, row}};
  }
  static Step await(int semaphore, int count = 1) {
    return {.kind = Kind::Await, .value = count, .semaphore = semaphore};
  }

  std::array<Expr, 2> core_of_peer(const Transfer& transfer) const {
    const Expr peer = on_block(transfer.peer);
    const int columns = placement_.spans[flow_.split][0];
    std::array<Expr, 2> core{peer % columns, peer / columns};
    for (size_t side = 0; side < 2; ++side) {
      core[side] = simple(place(side) +
                          (core[side] - digits_[flow_.split][side]) * strides_[flow_.split][side]);
    }
    return core;
  }

  /// The load by which a partial result arrives. Results are sent and received in the same order.
  int receiver_of(int store) const {
    std::array<std::vector<int>, 2> partial;
    for (size_t index = 0; index < flow_.transfers.size(); ++index) {
      const Transfer& transfer = flow_.transfers[index];
      if (transfer.peer.defined())
        partial[transfer.is_store ? 1 : 0].push_back(static_cast<int>(index));
    }
    return partial[0][std::ranges::find(partial[1], store) - partial[1].begin()];
  }

  /// All the reads of a group are under way together, and so are all its multicasts. No core waits
  /// for a tile before it has sent its own, so senders never wait for each other in a circle.
  Steps read(const Node& node) {
    std::array<Steps, 5> phases;
    auto& [reserving, reading, sending, announcing, receiving] = phases;
    for (const int index : node.transfers) {
      const Transfer& transfer = flow_.transfers[index];
      const Route& route = placement_.routes[index];
      const Expr needed = is_needed(index) && in_wave(route, false);
      Steps reserve{{Kind::Reserve, index}};
      Steps receive;
      if (transfer.peer.defined()) {
        const auto [column, row] = core_of_peer(transfer);
        reserve.push_back(signal(semaphore(index, true), column, row));
        receive.push_back(await(semaphore(index, false)));
      } else {
        std::array<Expr, 4> group;
        std::array<Expr, 2> sender;
        for (size_t side = 0; side < 2; ++side) {
          group[side] = simple(place(side) / route.group[side] * route.group[side]);
          group[side + 2] = simple(group[side] + (route.group[side] - 1));
          sender[side] =
              simple(group[side] +
                     placement_.sender(route, side, place(1 - side) / route.group[1 - side]));
        }
        const Expr sends = eq(place(0), sender[0]) && eq(place(1), sender[1]);
        if (transfer.after_stores) extend(reading, when(needed, {await(semaphore(index, true))}));
        const Step part{.kind = Kind::Read,
                        .buffer = index,
                        .value = program_.buffers[index].part,
                        .region = {on_block(transfer.region.origin), transfer.region.extents}};
        Steps reads{part};
        if (transfer.spare) {
          extend(reads, {{Kind::Finish}, part, {Kind::Finish}});
          reads[2].kind = Kind::Shift;
        }
        extend(reading, when(needed && sends, for_members(transfer.axes, reads)));
        if (route.group_size() > 1) {
          const int ready = semaphore(index, true);
          const int arrived = semaphore(index, false);
          extend(reserve, when(!sends, {signal(ready, sender[0], sender[1])}));
          extend(sending,
                 when(needed && sends,
                      {await(ready, route.group_size() - 1),
                       {.kind = Kind::Send, .buffer = index, .target = index, .cores = group}}));
          extend(announcing,
                 when(needed && sends,
                      {{.kind = Kind::Announce, .semaphore = arrived, .cores = group}}));
          receive = when(!sends, {await(arrived)});
        }
      }
      receive.push_back({Kind::Push, index});
      extend(reserving, when(needed, std::move(reserve)));
      extend(receiving, when(needed, std::move(receive)));
    }
    for (Steps* phase : {&reading, &sending}) {
      if (!phase->empty()) phase->push_back({Kind::Finish});
    }
    Steps steps;
    for (Steps& phase : phases) extend(steps, std::move(phase));
    return steps;
  }

  Steps task(const Node& node, Role role) {
    Steps steps;
    if (role == Role::Compute) {
      for (const int index : node.transfers) steps.push_back({Kind::Reserve, index});
      steps.push_back({.kind = Kind::Compute, .task = &node});
      for (const int index : node.transfers) steps.push_back({Kind::Push, index});
      return steps;
    }
    for (const int index : node.transfers) {
      const Transfer& transfer = flow_.transfers[index];
      steps.push_back({Kind::Wait, index, 1});
      if (transfer.peer.defined()) {
        const auto [column, row] = core_of_peer(transfer);
        const int target = receiver_of(index);
        extend(steps, {await(semaphore(target, true)),
                       {.kind = Kind::Send,
                        .buffer = index,
                        .target = target,
                        .cores = {column, row, column, row}},
                       {Kind::Finish},
                       signal(semaphore(target, false), column, row)});
      } else {
        extend(steps, {{.kind = Kind::Write,
                        .buffer = index,
                        .region = transfer.region,
                        .rows = transfer.rows},
                       {Kind::Finish}});
        if (const auto& [first, end] = transfer.later_rows; first.defined()) {
          const Step write{.kind = Kind::Write,
                           .buffer = index,
                           .region = transfer.region,
                           .rows = end,
                           .first_row = first};
          steps.push_back(
              {.kind = Kind::When, .value = first < end, .body = {write, {Kind::Finish}}});
        }
      }
      steps.push_back({Kind::Pop, index});
    }
    return steps;
  }

  /// The extent or condition outside a run, where blocks past the end of the grid follow the last.
  Expr head_at(const Node& node, Pick pick) const {
    if (flow_.uneven < 0) return node.head;
    const auto [columns, rows] = placement_.levelled(flow_, node);
    const Axis& axis = flow_.axes[flow_.uneven];
    const Expr place = block(flow_.uneven, kOwn, {columns ? pick : kOwn, rows ? pick : kOwn}, pick);
    return simple(substitute(node.head, {{axis.variable, minimum(place, axis.extent - 1)}}));
  }

  /// `active` tells whether a block still has trips to make in the levelled loops around.
  Steps body(const std::vector<Node>& nodes, Role role, const Expr& active, bool in_run = false) {
    Steps steps;
    Steps pops;
    for (const Node& node : nodes) {
      if (node.kind == Node::Kind::Task) {
        extend(steps, task(node, role));
      } else if (node.kind == Node::Kind::Loads) {
        loads(node, role, steps, pops);
      } else if (node.kind == Node::Kind::Run) {
        if (role != Role::Reader) extend(steps, run(node, role, active));
      } else if (node.kind == Node::Kind::Branch) {
        extend(steps, when(in_run ? node.head : head_at(node, kLeast),
                           body(node.body, role, active, in_run)));
      } else if (node.can_level) {
        extend(steps, loop(node.variable, maximum(head_at(node, kLeast), head_at(node, kGreatest)),
                           body(node.body, role,
                                is_level(node) ? active : active && node.variable < node.head)));
      } else {
        extend(steps, loop(node.variable, in_run ? node.head : head_at(node, kLeast),
                           body(node.body, role, active, in_run)));
      }
    }
    extend(steps, std::move(pops));
    return steps;
  }

  bool is_level(const Node& loop) const {
    return same(head_at(loop, kLeast), head_at(loop, kGreatest));
  }

  void loads(const Node& node, Role role, Steps& steps, Steps& pops) {
    if (role == Role::Reader) return extend(steps, read(node));
    for (const int index : node.transfers) {
      if (role == Role::Compute) {
        const Step wait{Kind::Wait, index, simple(program_.buffers[index].entry + 1)};
        extend(steps, when(is_needed(index), {wait}));
        extend(pops, when(is_needed(index) && in_wave(placement_.routes[index], true),
                          {{Kind::Pop, index}}));
      } else if (flow_.transfers[index].after_stores) {
        extend(steps, when(is_needed(index), {signal(semaphore(index, true), place(0), place(1))}));
      }
    }
  }

  Steps run(const Node& node, Role role, const Expr& active) {
    Steps steps = when(active, body(node.body, role, active, true));
    for (size_t axis = 0; axis < flow_.axes.size() && !steps.empty(); ++axis) {
      steps = {{.kind = Kind::Let,
                .value = simple(block(axis)),
                .variable = flow_.axes[axis].variable,
                .body = std::move(steps)}};
    }
    return for_members(~AxisSet{0}, std::move(steps));
  }

  Program& program_;
  const Dataflow& flow_;
  const Placement& placement_;
  Analyzer analyzer_;
  std::array<std::array<Expr, 2>, kAxes> digits_;
  std::array<std::array<int64_t, 2>, kAxes> strides_{};
  std::array<Expr, kAxes> waves_;
  std::array<Expr, kAxes> members_;
  std::map<std::pair<int, bool>, int> semaphores_;
};

void print(const Program& program, const Steps& steps, size_t indent, std::string& out) {
  constexpr std::array kNames{"for",    "if",       "let",   "reserve", "push", "wait",
                              "pop",    "read",     "shift", "write",   "send", "finish",
                              "signal", "announce", "await", "compute"};
  const auto text_of = [&](const Expr& expr) {
    return smalti::to_string(program.flow->setting->tables.as_loads(expr));
  };
  for (const Step& step : steps) {
    out += std::string(indent, ' ') + kNames[static_cast<size_t>(step.kind)];
    if (step.kind >= Kind::Reserve && step.kind <= Kind::Send) {
      out += fmt::format(" {}#{}", program.flow->transfers[step.buffer].tile->name, step.buffer);
    }
    if (step.kind >= Kind::Signal && step.kind <= Kind::Await)
      out += fmt::format(" #{}", step.semaphore);
    if (step.variable.defined())
      out += " " + step.variable->name + (step.kind == Kind::Let ? " =" : " <");
    if (step.value.defined()) out += " " + text_of(step.value);
    if (step.region.origin.defined()) out += " at " + text_of(step.region.origin);
    if (step.rows.defined()) out += ", rows < " + text_of(step.rows);
    if (step.first_row.defined()) out += " from " + text_of(step.first_row);
    if (step.cores[0].defined()) {
      out += fmt::format(" to ({}, {})", smalti::to_string(step.cores[0]),
                         smalti::to_string(step.cores[1]));
      if (!same(step.cores[0], step.cores[2]) || !same(step.cores[1], step.cores[3])) {
        out += fmt::format("..({}, {})", smalti::to_string(step.cores[2]),
                           smalti::to_string(step.cores[3]));
      }
    }
    if (step.task == &program.flow->prologue) out += " constants";
    out += '\n';
    for (const Stmt& stmt : step.task != nullptr ? step.task->statement : Block()) {
      const std::string text = smalti::to_string(Block{stmt});
      const size_t start = text.find_first_not_of(' ');
      out += std::string(indent + 2, ' ') + text.substr(start, text.find('\n') - start) + '\n';
    }
    print(program, step.body, indent + 2, out);
  }
}

}  // namespace

Program build_program(std::shared_ptr<const Dataflow> flow, const Placement& placement) {
  Program program{
      .flow = std::move(flow), .used = placement.used, .bundle_size = placement.bundle_size};
  ProgramBuilder(program, placement).build();
  return program;
}

std::string to_string(const std::vector<Program>& programs) {
  std::string text;
  for (const Program& program : programs) {
    for (size_t role = 0; role < program.roles.size(); ++role) {
      text += fmt::format("{} of core (x < {}, y < {}):\n", kRoleNames[role], program.used[0],
                          program.used[1]);
      print(program, program.roles[role], 2, text);
    }
  }
  return text;
}

}  // namespace smalti::mesh
