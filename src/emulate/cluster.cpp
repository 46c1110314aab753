#include "emulate/cluster.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "runtime/interrupt.h"

namespace smalti::emulate {
namespace {

/// Turns of every warp that change nothing, after which a While loop is taken never to end.
constexpr int kIdleRounds = 2000;
constexpr int kTripsBetweenPolls = 4;
constexpr int kRegistersPerCore = 65536;

/// What ptxas gives each thread at most, under the kernel's launch bounds.
int initial_registers(const Kernel& kernel) {
  const int64_t threads =
      round_up(kernel.threads, 128) * std::max(kernel.launch.resident_blocks, 1);
  return static_cast<int>(std::min<int64_t>(kRegistersPerCore / threads / 8 * 8, 256));
}

}  // namespace

Warp::Warp(const Program& program, int block, int first_thread, int first_agent)
    : block(block),
      first_thread(first_thread),
      live(kAllLanes >> std::max(0, first_thread + kWarp - program.kernel.threads)),
      active(live),
      variables(program.variables),
      frames(std::max(program.frames, 1)),
      registers(program.register_bytes * kWarp, std::byte{0xff}),
      defined(program.register_bytes),
      register_uses(program.register_bytes / 4),
      order(first_agent),
      register_limit(initial_registers(program.kernel)) {}

Cluster::Cluster(const Program& program, const GpuLaunch& launch, const Call& call, int processors,
                 Progress& progress)
    : program_(program),
      call_(call),
      processors_(processors),
      agents_per_block_(static_cast<int>(round_up(program.kernel.threads, kWarp))),
      reached_(program.steps.size()),
      scratch_(program.temporaries),
      progress_(progress),
      history_(program.has_signals),
      blocks_(program.kernel.launch.cluster) {
  for (const Storage& storage : program.storages) {
    if (storage.scope != Scope::Global) break;
    const Buffer& buffer = storage.buffer;
    Tensor tensor{static_cast<std::byte*>(call.tensors[storage.number]), 0, buffer->type.bytes()};
    const std::vector<Expr> strides = strides_of(buffer);
    bool empty = false;
    for (int axis = 0; axis < buffer->rank(); ++axis) {
      const int64_t size = launch.value(buffer->shape[axis], call).as_int();
      const int64_t reach =
          (size - 1) * launch.value(strides[axis], call).as_int() * buffer->type.bytes();
      (reach < 0 ? tensor.begin : tensor.end) += reach;
      empty = empty || size == 0;
    }
    tensors_.push_back(empty ? Tensor{tensor.data} : tensor);
  }
  for (size_t written = 0; written < tensors_.size(); ++written) {
    if (!program.storages[written].written) continue;
    const auto at = [&](size_t tensor, int64_t Tensor::*edge) {
      return static_cast<int64_t>(address_of(program.storages[tensor], tensors_[tensor].*edge));
    };
    for (size_t i = 0; i < tensors_.size(); ++i) {
      tensors_[i].is_contended |= at(i, &Tensor::begin) < at(written, &Tensor::end) &&
                                  at(written, &Tensor::begin) < at(i, &Tensor::end);
    }
  }
  for (const TensorMap& map : program.kernel.launch.tensor_maps) {
    maps_.push_back(launch.tensor_map(maps_.size(), call));
    map_tensors_.push_back(&program.storages[launch.tensor_index(map.tensor)]);
  }
  for (const Step& step : program.steps) traffic_.push_back({step.stmt->location()});
  for (BlockState& block : blocks_) {
    block.shared.resize(round_up(program.kernel.launch.shared_bytes, Cell::kBytes));
    block.cells.resize(block.shared.size() / Cell::kBytes);
  }
}

void Cluster::reset(const std::array<uint32_t, 3>& first_block) {
  first_block_ = first_block;
  warps_.clear();
  for (int rank = 0; rank < static_cast<int>(blocks_.size()); ++rank) {
    BlockState& block = blocks_[rank];
    for (Cell& cell : block.cells) cell.clear();
    block = {.shared = std::move(block.shared), .cells = std::move(block.cells)};
    for (int thread = 0; thread < agents_per_block_; thread += kWarp) {
      Warp& warp = warps_.emplace_back(program_, rank, thread, rank * agents_per_block_ + thread);
      Lanes& index = warp.variables[Program::kThread];
      index.uniform = false;
      for (int lane = 0; lane < kWarp; ++lane) index.bits[lane] = thread + lane;
      warp.variables[Program::kBlockX].set_uniform(first_block[0] + rank);
      warp.variables[Program::kBlockY].set_uniform(first_block[1]);
      warp.variables[Program::kBlockZ].set_uniform(first_block[2]);
      warp.variables[Program::kProcessors].set_uniform(processors_);
      for (size_t i = 0; i < call_.scalars.size(); ++i) {
        warp.variables[Program::kScalars + i].set_uniform(call_.scalars[i].bits);
      }
    }
  }
  cluster_barrier_ = {};
  mbarrier_counters_ = 0;
  global_cells_.clear();
  turns_.clear();
}

void Cluster::run(const std::array<uint32_t, 3>& first_block) {
  ++group_;
  std::optional<uint32_t> visit;
  if (!program_.has_places) {
    std::vector<BlockIndex> blocks;
    for (int64_t rank = 0; rank < std::ssize(blocks_); ++rank) {
      blocks.push_back({first_block[0] + rank, first_block[1], first_block[2]});
    }
    visit = visit_blocks(blocks);
    if (!visit) return;
  }
  reset(first_block);
  for (Warp& warp : warps_) {
    if (visit) warp.visit = *visit + warp.block;
  }
  const auto running = [&](const Warp& warp) { return warp.step < program_.steps.size(); };
  for (int idle = 0; std::ranges::any_of(warps_, running);) {
    const uint64_t changes = changes_;
    bool moved = false;
    poll_interrupt();
    for (Warp& warp : warps_) {
      if (running(warp) && advance(warp)) moved = true;
    }
    idle = changes_ == changes ? idle + 1 : 0;
    if (!moved || idle > kIdleRounds) report_deadlock();
  }
  check_exit();
  history_.end_cluster(group_, std::exchange(released_, {}));
}

/// Gives whether the warp did anything.
bool Cluster::advance(Warp& warp) {
  warp_ = &warp;
  const bool had_arrived = warp.arrived;
  for (bool moved = false; warp.step < program_.steps.size(); moved = true) {
    reached_[warp.step] = true;
    if (step().kind != StepKind::Statement) {
      if (!run_control()) return true;
    } else if (run_statement()) {
      warp.step = warp.active == 0 ? step().closer : warp.step + 1;
    } else {
      return moved || warp.arrived != had_arrived;
    }
  }
  open_cluster_barrier();
  return true;
}

/// Gives false to let other warps run, since a While loop may be waiting for them.
bool Cluster::run_control() {
  Warp& warp = *warp_;
  const Step& now = step();
  Frame& frame = warp.frames[now.frame];
  size_t next = warp.step + 1;
  switch (now.kind) {
    case StepKind::If: {
      const Mask taken = warp.active & defined_operand(0, "a condition").nonzero();
      frame.deferred = warp.active & ~taken;
      warp.active = taken;
      if (taken == 0) next = now.target;
      break;
    }
    case StepKind::Else:
      frame.waiting = std::exchange(warp.active, frame.deferred);
      if (warp.active == 0) next = now.target;
      break;
    case StepKind::EndIf:
      warp.active |= frame.waiting;
      if (warp.active == 0) next = now.closer;
      break;
    case StepKind::Enter:
      frame.waiting = warp.active;
      frame.count = 0;
      if (now.operands[0] != nullptr) frame.extent = defined_operand(0, "a loop's extent");
      break;
    case StepKind::Test:
      frame.deferred = 0;
      if (now.variable >= 0) {
        warp.variables[now.variable].set_uniform(frame.count);
        for (const int lane : EachLane(frame.extent.uniform ? 1 : warp.active)) {
          if (frame.count < frame.extent.as_int(lane)) continue;
          warp.active &= frame.extent.uniform ? 0 : ~lane_bit(lane);
        }
      } else if (warp.active != 0) {
        warp.active &= defined_operand(0, "a condition").nonzero();
      }
      if (warp.active == 0) {
        warp.active = frame.waiting;
        next = now.target;
      }
      break;
    case StepKind::Place:
      if (!enter_place()) next = now.closer;
      break;
    default:
      warp.active |= frame.deferred;
      if (++frame.count % kTripsBetweenPolls == 0) poll_interrupt();
      // A long counted loop is progress, even if it only waits at barriers.
      if (now.stmt->kind() == StmtKind::For && frame.count > kIdleRounds / 2) ++changes_;
      next = now.target;
  }
  warp.step = next;
  return now.kind != StepKind::Repeat || now.stmt->kind() == StmtKind::For;
}

bool Cluster::run_statement() {
  const Stmt& stmt = *step().stmt;
  switch (stmt.kind()) {
    case StmtKind::Let:
      warp_->variables[step().variable] = operand(0);
      break;
    case StmtKind::Store:
      run_store();
      break;
    case StmtKind::Atomic:
      run_atomic(*stmt.as<Atomic>());
      break;
    case StmtKind::WarpExchange:
      run_exchange(*stmt.as<WarpExchange>());
      break;
    case StmtKind::Print:
      run_print(*stmt.as<Print>());
      break;
    case StmtKind::Assert:
      if (const Mask failed = warp_->active & ~defined_operand(0, "an assertion").nonzero()) {
        const std::string& message = stmt.as<Assert>()->message;
        fault(fmt::format("assertion failed in {}{}{}", who(failed), message.empty() ? "" : ": ",
                          message));
      }
      break;
    case StmtKind::Continue:
      warp_->frames[step().frame].deferred |= warp_->active;
      [[fallthrough]];
    case StmtKind::Break:
      warp_->active = 0;
      break;
    default:
      return issue();
  }
  return true;
}

bool Cluster::issue() {
  Warp& warp = *warp_;
  const Meaning meaning = step().instruction->meaning;
  switch (meaning) {
    case Meaning::MultiplyAccumulate:
    case Meaning::AsyncMultiplyAccumulate:
      multiply_accumulate();
      break;
    case Meaning::PairedProduct:
    case Meaning::Function:
      internal_error("no statement issues " + step().instruction->name);
    case Meaning::MatrixFence:
      require_whole_warp();
      warp.matrix_fence = warp.order.tick();
      break;
    case Meaning::MatrixCommit:
      require_whole_warp();
      warp.matrix_groups.push_back(warp.order.tick());
      break;
    case Meaning::MatrixWait:
      wait_for_matrices();
      break;
    case Meaning::PinRegister:
      check_bounds(place_operand(0), warp.active, 4, 4);
      break;
    case Meaning::Move:
      move();
      break;
    case Meaning::MoveRemote:
      move_remote();
      break;
    case Meaning::Compute:
      compute_word();
      break;
    case Meaning::ConvertPair:
      convert_pair();
      break;
    case Meaning::VectorAdd:
      vector_add();
      break;
    case Meaning::LoadMatrix:
    case Meaning::StoreMatrix:
      move_matrices(meaning == Meaning::LoadMatrix);
      break;
    case Meaning::AsyncCopy:
      async_copy();
      break;
    case Meaning::AsyncCommit:
      commit(warp.copy_groups);
      break;
    case Meaning::AsyncWait:
      wait_for_groups(warp.copy_groups, Track::Copy);
      break;
    case Meaning::TensorLoad:
    case Meaning::TensorLoadMulticast:
      tensor_load(meaning == Meaning::TensorLoadMulticast);
      break;
    case Meaning::TensorStore:
    case Meaning::TensorAdd:
      tensor_store(meaning == Meaning::TensorAdd);
      break;
    case Meaning::TensorCommit:
      commit(warp.store_groups);
      break;
    case Meaning::TensorWaitRead:
      wait_for_groups(warp.store_groups, Track::StoreRead);
      break;
    case Meaning::TensorWait:
      wait_for_groups(warp.store_groups, Track::StoreWrite);
      break;
    case Meaning::Prefetch:
    case Meaning::LaunchOrder:
      break;
    case Meaning::ProxyFence:
      warp.order.fence(warp.active);
      fence_mbarriers();
      break;
    case Meaning::BarrierSync:
    case Meaning::BarrierArrive:
      return named_barrier(meaning == Meaning::BarrierSync);
    case Meaning::WarpSync:
      warp_barrier();
      break;
    case Meaning::Elect:
      elect();
      break;
    case Meaning::ClusterSync:
      return cluster_barrier();
    case Meaning::MbarrierInit:
      init_mbarriers();
      break;
    case Meaning::MbarrierInitFence:
      fence_mbarriers();
      break;
    case Meaning::MbarrierArrive:
    case Meaning::MbarrierArriveRemote:
    case Meaning::MbarrierArriveExpect:
    case Meaning::MbarrierExpect:
      arrive(meaning);
      break;
    case Meaning::MbarrierWait:
      return wait_for_mbarrier();
    case Meaning::RegistersGrow:
    case Meaning::RegistersShrink:
      return set_register_limit(meaning == Meaning::RegistersGrow);
  }
  return true;
}

void Cluster::check_exit() {
  const auto fail = [&](size_t step, const std::string& cause, const std::string& way_out) {
    throw CheckError(program_.steps[step].stmt->location(), cause, way_out);
  };
  const size_t warps = warps_.size() / blocks_.size();
  for (size_t rank = 0; rank < blocks_.size(); ++rank) {
    const std::span<Warp> members(&warps_[rank * warps], warps);
    Clock known;
    for (Warp& warp : members) warp.order.release(warp.live, known);
    for (const auto& [offset, barrier] : blocks_[rank].mbarriers) {
      if (barrier.in_flight.empty()) continue;
      fail(barrier.in_flight.front().step, "a block exits while this TMA load into it is in flight",
           "Wait for the load's mbarrier.");
    }
    for (const auto& [key, duty] : blocks_[rank].obligations) {
      if (known.at(duty.track, key.first) >= duty.time) continue;
      const std::string by = who(key.first / kWarp * kWarp, lane_bit(key.first % kWarp));
      if (duty.track == Track::StoreRead) {
        fail(duty.step,
             fmt::format("the block exits while a TMA store by {} still reads its tile", by),
             "Commit the store and wait for it.");
      }
      fail(duty.step, fmt::format("{} arrives on an mbarrier of a block that may have exited", by),
           "End the kernel with a barrier over the cluster.");
    }
    for (size_t i = 0; i < warps; ++i) {
      const size_t last = i / 4 * 4 + 3;
      if (members[i].matrix_products == (last < warps ? members[last].matrix_products : 0))
        continue;
      throw CheckError(program_.kernel.location,
                       fmt::format("{} ran wgmmas that the rest of their warpgroup did not",
                                   who(members[i].order.first(), members[i].live)));
    }
  }
}

void Cluster::report_deadlock() {
  std::string waits;
  Warp* first = nullptr;
  for (Warp& warp : warps_) {
    if (warp.step == program_.steps.size()) continue;
    warp_ = &warp;
    if (first == nullptr) first = &warp;
    waits += fmt::format("\n  {} at {}: {}", who(warp.active), where(warp.step), describe_wait());
  }
  warp_ = first;
  fault("deadlock: no thread can go on", "The threads that have not exited:" + waits);
}

std::string Cluster::who(int first, Mask lanes) const {
  std::string threads;
  const int base = first % agents_per_block_;
  for (Mask rest = lanes; rest != 0;) {
    const int low = first_lane(rest);
    const int length = std::countr_one(rest >> low);
    threads += fmt::format("{}{}", threads.empty() ? "" : ", ", base + low);
    if (length > 1) threads += fmt::format("-{}", base + low + length - 1);
    rest &= ~((kAllLanes >> (kWarp - length)) << low);
  }
  const std::optional<uint32_t> visit = warps_[first / kWarp].visit;
  const BlockIndex launched{first_block_[0] + first / agents_per_block_, first_block_[1],
                            first_block_[2]};
  return fmt::format("thread{} {} of block ({})", std::has_single_bit(lanes) ? "" : "s", threads,
                     fmt::join(visit ? history_.block_of(*visit) : launched, ", "));
}

std::string Cluster::where(size_t step) const {
  const Step& found = program_.steps[step];
  std::string text = to_string(found.stmt->location());
  if (text.empty()) text = fmt::format("step {}", step);
  return found.instruction == nullptr ? text
                                      : fmt::format("{} ({})", text, found.instruction->name);
}

void Cluster::fault(const std::string& cause, const std::string& way_out) const {
  const SourceLocation& location = step().stmt->location();
  throw CheckError(location ? location : program_.kernel.location, cause, way_out);
}

void Cluster::require_whole_warp() const {
  if (warp_->active == warp_->live) return;
  fault(fmt::format("{} needs every thread of a warp, and only {} reached it",
                    step().instruction->name, who(warp_->active)),
        "Move it out of the condition that varies by thread.");
}

}  // namespace smalti::emulate
