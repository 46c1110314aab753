#include "cuda/rings.h"

namespace smalti::cuda {
namespace {

Expr count(const Buffer& counter) { return load(counter, {0}); }

Stmt advance(const Buffer& counter, const SourceLocation& at) {
  return {at, Store{address(counter, {0}), count(counter) + 1}};
}

Expr stage_of(const Ring& ring, const Buffer& counter) {
  return cast(kInt32, count(counter) % ring.stages);
}

/// Waits for the barrier's phase that lies `lag` rounds behind this thread's count.
Block wait_for(const Ring& ring, const Buffer& barriers, const Expr& stage, int lag,
               const SourceLocation& at) {
  const Expr parity = (count(ring.acquired) / ring.stages + lag) & 1;
  return {Stmt(at, Let{stage, stage_of(ring, ring.acquired)}),
          issue(at, "mbarrier.wait", {address(barriers, {stage}), parity}),
          advance(ring.acquired, at)};
}

const Ring* ring_of(const Lowering& state, const Issue* op, Buffer Ring::*barriers) {
  if (op == nullptr) return nullptr;
  for (const Ring& ring : state.rings) {
    if (ring.*barriers == op->operands[0]->buffer) return &ring;
  }
  return nullptr;
}

}  // namespace

Ring make_ring(Lowering& state, const std::string& name, int stages, bool multicast) {
  Kernel& kernel = state.kernel;
  const auto barriers = [&](const char* role, int arrivals) {
    return kernel.buffers.emplace_back(make_buffer({.name = name + role,
                                                    .type = kUInt64,
                                                    .scope = Scope::Shared,
                                                    .shape = {stages},
                                                    .arrivals = std::vector(stages, arrivals)}));
  };
  return {.full = barriers("_full", 1),
          .empty = barriers(
              "_empty", state.consumer_threads() / kWarp * (multicast ? state.cluster_size() : 1)),
          .acquired = kernel.allocate(name + "_acquired", kUInt32, Scope::Local, {1}),
          .released = kernel.allocate(name + "_released", kUInt32, Scope::Local, {1}),
          .stages = stages,
          .multicast = multicast};
}

Block start_ring(const Ring& ring) {
  const Expr zero = int_constant(kUInt32, 0);
  return {Stmt({}, Store{address(ring.acquired, {0}), zero}),
          Stmt({}, Store{address(ring.released, {0}), zero})};
}

Block reserve_stage(const Ring& ring, const Expr& stage, int64_t bytes, const SourceLocation& at) {
  Block block = wait_for(ring, ring.empty, stage, 1, at);
  block.push_back(issue(at, "mbarrier.arrive_expect", {address(ring.full, {stage}), bytes}));
  return block;
}

Stmt drain_ring(const Ring& ring, const SourceLocation& at) {
  return {at, For{variable("left"), ring.stages,
                  wait_for(ring, ring.empty, variable("stage"), 1, at), LoopKind::Rolled}};
}

Block acquire_stage(const Ring& ring, const Expr& stage, const SourceLocation& at) {
  return wait_for(ring, ring.full, stage, 0, at);
}

Stmt release_marker(const Ring& ring, const SourceLocation& at) {
  return issue(at, "mbarrier.arrive", {address(ring.empty, {0})});
}

Block release_stage(const Lowering& state, const Ring& ring, int held, const SourceLocation& at) {
  const Expr lane = state.kernel.thread % kWarp;
  const Expr barrier = address(ring.empty, {stage_of(ring, ring.released)});
  const Stmt arrive = ring.multicast ? issue(at, "mbarrier.arrive_remote", {barrier, lane})
                                     : issue(at, "mbarrier.arrive", {barrier});
  Block block{issue(at, "warp.sync"),
              Stmt(at, If{lane < (ring.multicast ? state.cluster_size() : 1), {arrive}}),
              advance(ring.released, at)};
  if (held < 0) return block;
  return {Stmt(at, If{count(ring.acquired) - count(ring.released) > held, block})};
}

const Ring* acquired_ring(const Lowering& state, const Stmt& stmt) {
  return ring_of(state, as_issue(stmt, Meaning::MbarrierWait), &Ring::full);
}

const Ring* released_ring(const Lowering& state, const Stmt& stmt) {
  return ring_of(state, as_issue(stmt, Meaning::MbarrierArrive), &Ring::empty);
}

}  // namespace smalti::cuda
