#include "mesh/simulate/simulator.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "interpret/interpreter.h"
#include "interpret/semantics.h"
#include "ir/walk.h"
#include "mesh/plan/index_values.h"
#include "mesh/simulate/network.h"
#include "mesh/simulate/threads.h"
#include "passes/access.h"
#include "runtime/interrupt.h"

namespace smalti::mesh {
namespace {

using Kind = Step::Kind;

/// What memory holds before it is written: a NaN in every float type.
constexpr std::byte kUndefined{0xff};
constexpr size_t kMostSpans = 256;

int64_t dense_bytes(const Buffer& tile) {
  return ceil_div(product(static_shape(tile)) * tile->type.bits, 8);
}

interpret::Place element_at(std::byte* first, int64_t number, DataType type) {
  return {first + floor_div(number * type.bits, 8),
          static_cast<int>(floor_mod(number * type.bits, 8))};
}

/// Calls `visitor` on each point of the box from `first` to `last`, in row-major order.
void for_each_point(const Shape& first, const Shape& last,
                    const std::function<void(const Shape&)>& visitor) {
  for (size_t axis = 0; axis < first.size(); ++axis) {
    if (last[axis] < first[axis]) return;
  }
  Shape point = first;
  while (true) {
    visitor(point);
    size_t axis = point.size();
    for (; axis > 0 && ++point[axis - 1] > last[axis - 1]; --axis)
      point[axis - 1] = first[axis - 1];
    if (axis == 0) return;
  }
}

std::byte* data_of(const Buffer& tensor, const Setting& setting, const Call& call) {
  const std::vector<Buffer> tensors = setting.function.tensors();
  return static_cast<std::byte*>(
      call.tensors[std::ranges::find(tensors, storage_of(tensor)) - tensors.begin()]);
}

/// The tables, with what the call gives them in place of their examples.
Tables tables_of(const Setting& setting, const Call* call, const IndexValues& values) {
  Tables tables = setting.tables;
  for (Table& table : tables) {
    if (call == nullptr) break;
    const DataType type = table.tensor->type;
    const std::vector<Expr> strides = strides_of(table.tensor);
    std::byte* data = data_of(table.tensor, setting, *call);
    Shape last = table.shape;
    for (int64_t& each : last) --each;
    table.example.clear();
    for_each_point(Shape(last.size()), last, [&](const Shape& point) {
      int64_t offset = 0;
      for (size_t axis = 0; axis < point.size(); ++axis)
        offset += point[axis] * values(strides[axis]);
      const int64_t word = interpret::read_element(type, element_at(data, offset, type)).as_int();
      if (word == table.example.emplace_back(static_cast<int32_t>(word))) return;
      throw ArgumentError(fmt::format("{}: {} holds {}, and a mesh's indices have 32 bits",
                                      setting.function.name, table.tensor->name, word));
    });
  }
  return tables;
}

/// The calls in the order in which they are made.
void unroll(const UnitCalls& calls, IndexValues& values, std::vector<const UnitCall*>& made) {
  for (const UnitCall& call : calls) {
    if (call.entry != nullptr) made.push_back(&call);
    for (int64_t trip = 0; call.entry == nullptr && trip < values(call.value); ++trip) {
      if (call.variable.defined()) values.set(call.variable, trip);
      unroll(call.body, values, made);
    }
  }
}

class KernelSimulation {
 public:
  KernelSimulation(const Program& program, const Call* call, Network& network, Simulation& result)
      : program_(program),
        flow_(*program.flow),
        setting_(*flow_.setting),
        mesh_(setting_.mesh()),
        call_(call),
        network_(network),
        result_(result),
        cores_(static_cast<size_t>(program.used[0]) * program.used[1]) {
    check_scratchpad();
    IndexValues given(tables_);
    const std::vector<Expr> scalars = setting_.function.scalars();
    for (size_t i = 0; call != nullptr && i < scalars.size(); ++i)
      given.set(scalars[i], call->scalars[i]);
    tables_ = tables_of(setting_, call, given);
    for (size_t number = 0; number < cores_.size(); ++number) {
      Core& core = cores_[number];
      core.column = static_cast<int>(number) % program.used[0];
      core.row = static_cast<int>(number) / program.used[0];
      core.rings.resize(program.buffers.size());
      core.semaphores.resize(program.semaphores);
      for (size_t role = 0; role < core.processes.size(); ++role) {
        Process& process = core.processes[role];
        process = {&core, static_cast<Role>(role), given, {{&program.roles[role]}}};
        process.values.set(program.column, core.column);
        process.values.set(program.row, core.row);
        process.awaited.resize(program.semaphores);
      }
    }
  }

  void run() {
    for (Core& core : cores_) {
      for (Process& process : core.processes) resume_at(process, network_.now());
    }
    network_.run();
    check_finished();
    for (const auto& [node, task] : tasks_) {
      for (const UnitCall* call : task.calls) result_.calls[call->entry->name] += task.runs;
    }
    for (const Core& core : cores_) {
      for (const Process& process : core.processes) {
        result_.timeline.insert(result_.timeline.end(), process.spans.begin(), process.spans.end());
      }
    }
  }

 private:
  struct Core;

  struct Ring {
    int64_t pushed = 0;
    int64_t popped = 0;
    bool reserved = false;
    std::vector<std::byte> data;
  };

  struct Frame {
    const Steps* steps = nullptr;
    size_t next = 0;
    const Step* loop = nullptr;
    int64_t trip = 0;
    int64_t trips = 1;
  };

  struct Process {
    Core* core = nullptr;
    Role role = Role::Reader;
    IndexValues values;
    std::vector<Frame> frames;
    std::vector<int64_t> awaited;
    int messages = 0;  ///< Under way.
    double first_message = 0;
    bool blocked = false;
    std::vector<Span> spans;
    double least_gap = 0;
  };

  struct Core {
    int column = 0;
    int row = 0;
    std::array<Process, 3> processes;
    std::vector<Ring> rings;
    std::vector<int64_t> semaphores;
    BufferMap<std::vector<std::byte>> tiles;
    Threads threads;
    double epoch = 0;  ///< What their clocks count from.
  };

  struct Task {
    std::vector<const UnitCall*> calls;
    int64_t runs = 0;
    std::vector<Buffer> tiles;
    std::vector<Expr> variables;
    std::unique_ptr<Executable> executable;
  };

  // ---- Faults.

  void check_scratchpad() const {
    int64_t bytes = setting_.tables.bytes();
    for (const auto& [tile, facts] : flow_.tiles)
      bytes += facts.bytes * (facts.carried ? program_.bundle_size : 1);
    for (size_t index = 0; index < program_.buffers.size(); ++index) {
      const CircularBuffer& buffer = program_.buffers[index];
      bytes += buffer.entries * buffer.parts * flow_.transfers[index].tile_bytes;
    }
    if (bytes <= mesh_.core.scratchpad_bytes) return;
    throw CheckError(
        flow_.kernel.location,
        fmt::format("overflow: a core's buffers take {} KiB, and its scratchpad has {} KiB",
                    ceil_div(bytes, 1024), mesh_.core.scratchpad_bytes / 1024));
  }

  static std::string who(const Process& process) {
    return fmt::format("the {} of core ({}, {})", kRoleNames[static_cast<size_t>(process.role)],
                       process.core->column, process.core->row);
  }

  void require(bool holds, const Process& process, int buffer, const char* fault) const {
    if (holds) return;
    const Transfer& transfer = flow_.transfers[buffer];
    throw CheckError(transfer.location, fmt::format("overflow in the buffer of {}: {} {}",
                                                    transfer.tile->name, who(process), fault));
  }

  void check_finished() const {
    std::string waits;
    SourceLocation location;
    int stuck = 0;
    for (const Core& core : cores_) {
      for (const Process& process : core.processes) {
        if (process.frames.empty() || ++stuck > 6) continue;
        const Step& step = (*process.frames.back().steps)[process.frames.back().next];
        if (step.kind == Kind::Await) {
          waits += fmt::format("\n  {} waits for semaphore {}", who(process), step.semaphore);
          continue;
        }
        const Transfer& transfer = flow_.transfers[step.buffer];
        if (!location) location = transfer.location;
        waits +=
            fmt::format("\n  {} waits for {} {}", who(process),
                        step.kind == Kind::Reserve ? "room for" : "a tile of", transfer.tile->name);
      }
    }
    if (stuck == 0) return;
    throw CheckError(location ? location : flow_.kernel.location,
                     fmt::format("deadlock: {} programs can never go on{}", stuck, waits));
  }

  // ---- Control.

  void resume_at(Process& process, double time) {
    network_.at(time, [this, &process] { advance(process); });
  }

  void wake(Core& core) {
    for (Process& process : core.processes) {
      if (std::exchange(process.blocked, false)) resume_at(process, network_.now());
    }
  }

  void advance(Process& process) {
    while (!process.frames.empty()) {
      poll_interrupt();
      Frame& frame = process.frames.back();
      if (frame.next == frame.steps->size()) {
        frame.next = 0;
        if (++frame.trip >= frame.trips) {
          process.frames.pop_back();
        } else {
          process.values.set(frame.loop->variable, frame.trip);
        }
        continue;
      }
      const Step& step = (*frame.steps)[frame.next];
      if (!is_ready(process, step)) {
        process.blocked = true;
        return;
      }
      ++frame.next;
      const double busy = perform(process, step);
      if (busy > 0) return resume_at(process, network_.now() + busy);
    }
  }

  bool is_ready(const Process& process, const Step& step) const {
    const Core& core = *process.core;
    if (step.kind == Kind::Finish) return process.messages == 0;
    if (step.kind == Kind::Await) {
      return core.semaphores[step.semaphore] >=
             process.awaited[step.semaphore] + process.values(step.value);
    }
    if (step.kind != Kind::Reserve && step.kind != Kind::Wait) return true;
    const int64_t held = core.rings[step.buffer].pushed - core.rings[step.buffer].popped;
    return step.kind == Kind::Wait ? held >= process.values(step.value)
                                   : held < program_.buffers[step.buffer].entries;
  }

  /// Gives the cycles for which the step keeps its process busy.
  double perform(Process& process, const Step& step) {
    switch (step.kind) {
      case Kind::Loop:
      case Kind::When:
        if (const int64_t trips = process.values(step.value); trips > 0) {
          process.frames.push_back({&step.body, 0, &step, 0, trips});
          if (step.kind == Kind::Loop) process.values.set(step.variable, 0);
        }
        return 0;
      case Kind::Let:
        process.values.set(step.variable, process.values(step.value));
        process.frames.push_back({&step.body});
        return 0;
      case Kind::Reserve:
        process.core->rings[step.buffer].reserved = true;
        return 0;
      case Kind::Push:
        entry(process, *process.core, step.buffer, {});
        process.core->rings[step.buffer].reserved = false;
        ++process.core->rings[step.buffer].pushed;
        wake(*process.core);
        return 0;
      case Kind::Pop:
        entry(process, *process.core, step.buffer, 0);
        ++process.core->rings[step.buffer].popped;
        wake(*process.core);
        return 0;
      case Kind::Read:
      case Kind::Write:
        return access_dram(process, step);
      case Kind::Shift:
        return shift(flow_.transfers[step.buffer]);
      case Kind::Send:
        return send(process, step);
      case Kind::Signal:
      case Kind::Announce:
        return signal(process, step);
      case Kind::Await:
        process.awaited[step.semaphore] += process.values(step.value);
        return 0;
      case Kind::Compute:
        return compute(process, *step.task);
      default:
        return 0;
    }
  }

  void record(Process& process, double start, double end) {
    std::vector<Span>& spans = process.spans;
    if (!spans.empty() && start <= spans.back().end + process.least_gap) {
      spans.back().end = std::max(spans.back().end, end);
      return;
    }
    spans.push_back({process.core->column, process.core->row, process.role, start, end});
    if (spans.size() < kMostSpans) return;
    process.least_gap = std::max(2 * process.least_gap, 64.);
    for (const Span& span : std::exchange(spans, {})) record(process, span.start, span.end);
  }

  // ---- Memory.

  int64_t part_bytes(int buffer) const {
    const Transfer& transfer = flow_.transfers[buffer];
    return dense_bytes(transfer.tile) + (transfer.mask ? dense_bytes(transfer.mask) : 0);
  }

  /// An entry of a circular buffer, counted from its front, or else the reserved one. It must be
  /// there. Null if there is no data.
  std::byte* entry(const Process& process, Core& core, int buffer,
                   std::optional<int64_t> from_front, int64_t part = 0) const {
    Ring& ring = core.rings[buffer];
    if (from_front) {
      require(ring.popped + *from_front < ring.pushed, process, buffer,
              "uses an entry that has not been filled");
    } else {
      require(ring.reserved, process, buffer, "fills an entry that has not been reserved");
    }
    if (call_ == nullptr) return nullptr;
    const CircularBuffer& shape = program_.buffers[buffer];
    ring.data.resize(shape.entries * shape.parts * part_bytes(buffer), kUndefined);
    const int64_t slot = (from_front ? ring.popped + *from_front : ring.pushed) % shape.entries;
    return ring.data.data() + (slot * shape.parts + part) * part_bytes(buffer);
  }

  /// Copies a tile from or to its tensor, with the language's meaning at the edges.
  /// `number` is the tile's element that belongs at the origin.
  void move_elements(const Transfer& transfer, const Shape& origin, const Shape& extents,
                     std::byte* tile, int64_t number, const IndexValues& values) const {
    const Buffer& tensor = transfer.region.buffer();
    std::byte* data = data_of(tensor, setting_, *call_);
    const Shape& shape = setting_.pages.at(tensor).shape;
    Shape strides;
    Shape last;
    for (const Expr& stride : strides_of(tensor)) strides.push_back(values(stride));
    for (size_t axis = 0; axis < origin.size(); ++axis)
      last.push_back(origin[axis] + extents[axis] - 1);
    const DataType type = tensor->type;
    const Scalar safe = values.scalar(flow_.kernel.safe_value(tensor));
    const std::byte* mask = transfer.mask ? tile + dense_bytes(transfer.tile) : nullptr;
    for_each_point(origin, last, [&](const Shape& point) {
      bool inside = mask == nullptr || *mask++ != std::byte{0};
      int64_t offset = 0;
      for (size_t axis = 0; axis < point.size(); ++axis) {
        inside = inside && point[axis] >= 0 && point[axis] < shape[axis];
        offset += point[axis] * strides[axis];
      }
      const interpret::Place own = element_at(tile, number++, type);
      const interpret::Place far = element_at(data, inside ? offset : 0, type);
      if (!transfer.is_store) {
        interpret::write_element(own, inside ? interpret::read_element(type, far) : safe);
      } else if (inside) {
        Scalar value = interpret::read_element(type, own);
        if (transfer.combine)
          value = interpret::atomic_result(*transfer.combine, interpret::read_element(type, far),
                                           value);
        interpret::write_element(far, value);
      }
    });
  }

  // ---- Messages. Data moves when the message is done, so a program that does not wait for it
  // gets the wrong result.

  Place place_of(const Core& core) const { return mesh_.place_of_core(core.column, core.row); }
  int network_of(const Process& process) const {
    return process.role == Role::Writer ? mesh_.store_network() : 0;
  }

  int begin_message(Process& process, Network::Action deliver) {
    if (process.messages++ == 0) process.first_message = network_.now();
    return network_.begin_message([this, &process, deliver = std::move(deliver)] {
      deliver();
      if (--process.messages > 0) return;
      record(process, process.first_message, network_.now());
      wake(*process.core);
    });
  }

  double access_dram(Process& process, const Step& step) {
    const Transfer& transfer = flow_.transfers[step.buffer];
    const Tiling& pages = setting_.pages.at(step.region.buffer());
    Shape extents = step.region.extents;
    const int64_t skipped = step.first_row.defined() ? process.values(step.first_row) : 0;
    if (step.rows.defined()) extents[extents.size() - 2] = process.values(step.rows) - skipped;
    Shape origin;
    Shape first;
    Shape last;
    for (size_t axis = 0; axis < pages.shape.size(); ++axis) {
      origin.push_back(process.values.position(step.region.origin.arg(axis)));
      if (axis + 2 == pages.shape.size()) origin[axis] += skipped;
      const int64_t end = std::min(origin[axis] + extents[axis], pages.shape[axis]);
      first.push_back(std::max<int64_t>(origin[axis], 0) / pages.sides[axis]);
      last.push_back(end > origin[axis] ? floor_div(end - 1, pages.sides[axis]) : -1);
    }
    const int64_t part = transfer.is_store ? 0 : process.values(step.value);
    const Network::Action deliver = [this, &process, &step, &transfer, origin, extents, part,
                                     skipped] {
      std::byte* tile = entry(process, *process.core, step.buffer,
                              transfer.is_store ? std::optional<int64_t>(0) : std::nullopt, part);
      if (tile != nullptr)
        move_elements(transfer, origin, extents, tile, skipped * extents.back(), process.values);
    };
    int message = -1;
    double busy = 0;
    for_each_point(first, last, [&](const Shape& point) {
      if (message < 0) message = begin_message(process, deliver);
      int64_t page = 0;
      for (size_t axis = 0; axis < point.size(); ++axis) page += point[axis] * pages.strides[axis];
      const int channel = static_cast<int>(page % mesh_.channel_count());
      const double time = network_.now() + (busy += mesh_.core.issue_cycles);
      const Place core = place_of(*process.core);
      if (transfer.is_store && transfer.by_rows) {
        // The page's share of the rows, in runs of eight on average, for each half of a row.
        const int axis = pages.axes[0];
        const int64_t rows = std::min(origin[axis] + extents[axis], (point[axis] + 1) * kSide) -
                             std::max(origin[axis], point[axis] * kSide);
        const int64_t runs = 2 * ceil_div(rows * kRunsOfRows, 2 * kSide);
        for (int64_t run = 0; run < runs; ++run) {
          network_.write_page(message, time + real(run) * mesh_.core.issue_cycles,
                              network_of(process), core, channel,
                              transfer.page_bytes * rows / kSide / runs);
        }
        busy += real(runs - 1) * mesh_.core.issue_cycles;
      } else if (transfer.is_store) {
        network_.write_page(message, time, network_of(process), core, channel, transfer.page_bytes);
      } else {
        network_.read_page(message, time, network_of(process), channel, core, transfer.page_bytes);
      }
    });
    if (message < 0) deliver();
    return busy;
  }

  /// The rows go through the core's own router. The data went to its place as it was read.
  double shift(const Transfer& transfer) const {
    return std::max(
        real(flow_.tilings.at(transfer.tile).count * kRunsOfRows) * mesh_.core.issue_cycles,
        real(transfer.tile_bytes) / mesh_.link_bytes);
  }

  /// The cores of a step's rectangle. The process's own is left out of one that has others.
  std::vector<Core*> receivers(const Process& process, const Step& step) {
    std::vector<Core*> found;
    for_each_point(
        {process.values(step.cores[1]), process.values(step.cores[0])},
        {process.values(step.cores[3]), process.values(step.cores[2])},
        [&](const Shape& at) { found.push_back(&cores_.at(at[0] * program_.used[0] + at[1])); });
    if (found.size() > 1) std::erase(found, process.core);
    return found;
  }

  double send(Process& process, const Step& step) {
    const std::vector<Core*> others = receivers(process, step);
    const int64_t parts = program_.buffers[step.buffer].parts;
    std::vector<Place> places;
    for (Core* other : others) {
      entry(process, *other, step.target, {});
      places.push_back(place_of(*other));
    }
    const int message = begin_message(process, [this, &process, &step, others, parts] {
      const std::byte* source =
          entry(process, *process.core, step.buffer,
                step.buffer == step.target ? std::nullopt : std::optional<int64_t>(0));
      for (Core* other : others) {
        std::byte* target = entry(process, *other, step.target, {});
        if (source != nullptr) std::copy_n(source, parts * part_bytes(step.buffer), target);
      }
    });
    double busy = 0;
    for (int64_t left = parts * flow_.transfers[step.buffer].tile_bytes; left > 0;
         left -= mesh_.packet_bytes) {
      network_.send_packet(message, network_.now() + (busy += mesh_.core.issue_cycles),
                           network_of(process), place_of(*process.core), places,
                           std::min(left, mesh_.packet_bytes));
    }
    return busy;
  }

  double signal(Process& process, const Step& step) {
    for (Core* other : receivers(process, step)) {
      const double delay =
          network_.delay(network_of(process), place_of(*process.core), place_of(*other));
      network_.at(network_.now() + mesh_.core.issue_cycles + delay,
                  [this, other, semaphore = step.semaphore] {
                    ++other->semaphores[semaphore];
                    wake(*other);
                  });
    }
    return mesh_.core.issue_cycles;
  }

  // ---- Computing. The reference interpreter runs each statement, on the core's own memory.

  Task& task_of(const Node& node) {
    const auto [found, is_new] = tasks_.try_emplace(&node);
    Task& task = found->second;
    if (!is_new) return task;
    IndexValues counters;
    unroll(node.schedule.calls, counters, task.calls);
    const Block statements = rewrite_exprs(node.statement, [&](const Expr& expr) {
      return tables_.looked_up(expr) < 0 ? expr : tables_.as_loads(expr);
    });
    BufferSet tiles;
    ExprSet variables;
    const ExprSet own = variables_defined_in(statements);
    visit_exprs(statements, [&](const Expr& expr) {
      if (expr->buffer) tiles.insert(storage_of(expr->buffer));
      if (expr.op() == Op::Variable && !own.contains(expr) && !same(expr, flow_.kernel.thread))
        variables.insert(expr);
    });
    task.tiles.assign(tiles.begin(), tiles.end());
    task.variables.assign(variables.begin(), variables.end());
    Function function;
    for (const Buffer& tile : tiles) function.parameters.push_back({.tensor = tile});
    function.sizes = task.variables;
    function.kernels = {
        {.threads = flow_.kernel.threads, .thread = flow_.kernel.thread, .body = statements}};
    task.executable = interpret::compile(function);
    return task;
  }

  std::byte* locate(Process& process, const Buffer& tile) {
    Core& core = *process.core;
    for (Table& table : tables_) {
      if (tile == table.words) return reinterpret_cast<std::byte*>(table.example.data());
    }
    for (int index = 0; index < std::ssize(flow_.transfers); ++index) {
      const Transfer& transfer = flow_.transfers[index];
      if (tile != transfer.tile && tile != transfer.mask) continue;
      const CircularBuffer& buffer = program_.buffers[index];
      if (!transfer.is_store)
        return entry(process, core, index, process.values(buffer.entry),
                     process.values(buffer.part));
      std::byte* place = entry(process, core, index, {});
      return place != nullptr && tile == transfer.mask ? place + dense_bytes(transfer.tile) : place;
    }
    if (call_ == nullptr) return nullptr;
    const bool carried = flow_.tiles.at(tile).carried;
    const int64_t bytes =
        dense_bytes(tile) * (tile->scope == Scope::Local ? flow_.kernel.threads : 1);
    std::vector<std::byte>& memory = core.tiles[tile];
    memory.resize(bytes * (carried ? program_.bundle_size : 1), kUndefined);
    return memory.data() + (carried ? process.values(program_.member) * bytes : 0);
  }

  double compute(Process& process, const Node& node) {
    Task& task = task_of(node);
    ++task.runs;
    Call call;
    for (const Buffer& tile : task.tiles) call.tensors.push_back(locate(process, tile));
    if (call_ != nullptr) {
      for (const Expr& each : task.variables) call.scalars.push_back(process.values.scalar(each));
      task.executable->run(call);
    }
    Core& core = *process.core;
    core.threads.restart_at(network_.now() - std::exchange(core.epoch, network_.now()));
    for (const UnitCall* each : task.calls) core.threads.run(each->cost);
    record(process, network_.now(), network_.now() + core.threads.finished());
    // The unpacker frees what was loaded and waits for more, and the packer hands on what is
    // stored.
    return node.transfers.empty() ? core.threads.unpacked() : core.threads.finished();
  }

  const Program& program_;
  const Dataflow& flow_;
  const Setting& setting_;
  const Mesh& mesh_;
  const Call* call_;
  Network& network_;
  Simulation& result_;
  Tables tables_;
  std::vector<Core> cores_;
  std::unordered_map<const Node*, Task> tasks_;
};

}  // namespace

Simulation simulate(const std::vector<Program>& programs, const Call* call) {
  Simulation result;
  if (programs.empty()) return result;
  const Mesh& mesh = programs.front().flow->setting->mesh();
  Network network(mesh);
  for (const Program& program : programs) KernelSimulation(program, call, network, result).run();
  result.cycles = network.now();
  const auto channels = network.bytes().begin() + mesh.link_count();
  result.link_bytes.assign(network.bytes().begin(), channels);
  result.channel_bytes.assign(channels, network.bytes().end());
  for (const int64_t bytes : result.channel_bytes) result.dram_bytes += bytes;
  return result;
}

}  // namespace smalti::mesh
