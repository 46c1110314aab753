#include "cuda/pipeline/rings.h"

namespace smalti::cuda {
namespace {

Expr value_of(const Buffer& local) { return load(local, {0}); }

Stmt set(const Buffer& local, const Expr& value, const SourceLocation& at) {
  return {at, Store{address(local, {0}), cast(local->type, value)}};
}

Expr stage_in(const Ring& ring, const Buffer& local) {
  return ring.stages == 1 ? 0 : cast(kInt32, value_of(local));
}

/// Without a division, which the tensor cores would wait for between two steps.
Expr following(const Ring& ring, const Expr& stage) {
  return select(eq(stage, ring.stages - 1), 0, stage + 1);
}

/// Waits for the barrier's phase that lies `lag` rounds behind this thread's.
Block wait_for(const Ring& ring, const Buffer& barriers, const Expr& stage, int lag,
               const SourceLocation& at) {
  const Expr phase = value_of(ring.phase);
  return {Stmt(at, Let{stage, stage_in(ring, ring.next)}),
          issue(at, "mbarrier.wait", {address(barriers, {stage}), phase ^ lag}),
          set(ring.phase, phase ^ cast(kUInt32, eq(stage, ring.stages - 1)), at),
          set(ring.next, following(ring, stage), at)};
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
          .empty = barriers("_empty", state.consumer_threads() / state.machine.warp_size *
                                          (multicast ? state.cluster_size() : 1)),
          .next = kernel.allocate(name + "_next", kUInt32, Scope::Local, {1}),
          .phase = kernel.allocate(name + "_phase", kUInt32, Scope::Local, {1}),
          .oldest = kernel.allocate(name + "_oldest", kUInt32, Scope::Local, {1}),
          .stages = stages,
          .multicast = multicast};
}

Block start_ring(const Ring& ring) {
  return {set(ring.next, 0, {}), set(ring.phase, 0, {}), set(ring.oldest, 0, {})};
}

Block reserve_stage(const Ring& ring, const Expr& stage, int64_t bytes, const SourceLocation& at) {
  Block block = wait_for(ring, ring.empty, stage, 1, at);
  block.push_back(issue(at, "mbarrier.arrive_expect", {address(ring.full, {stage}), bytes}));
  return block;
}

Stmt await_earlier_load(const Ring& ring, int count, const SourceLocation& at) {
  const Expr next = stage_in(ring, ring.next);
  const Expr wraps = next < count;
  const Expr stage = select(wraps, next + (ring.stages - count), next - count);
  return issue(at, "mbarrier.wait",
               {address(ring.full, {stage}), value_of(ring.phase) ^ cast(kUInt32, wraps)});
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

Block release_stage(const Lowering& state, const Ring& ring, const Expr& is_held,
                    const SourceLocation& at, const Expr& kept) {
  const Expr lane = state.kernel.thread % state.machine.warp_size;
  const Expr stage = stage_in(ring, ring.oldest);
  const Expr barrier = address(ring.empty, {stage});
  const Stmt arrive = ring.multicast ? issue(at, "mbarrier.arrive_remote", {barrier, lane})
                                     : issue(at, "mbarrier.arrive", {barrier});
  const Expr oldest = kept.defined() ? kept : select(is_held, following(ring, stage), stage);
  return {issue(at, "warp.sync"),
          Stmt(at, If{is_held && lane < (ring.multicast ? state.cluster_size() : 1), {arrive}}),
          set(ring.oldest, oldest, at)};
}

Expr acquired_stage(const Stmt& wait) { return wait.as<Issue>()->operands[0].arg(0); }

const Ring* acquired_ring(const Lowering& state, const Stmt& stmt) {
  return ring_of(state, as_issue(stmt, Meaning::MbarrierWait), &Ring::full);
}

const Ring* released_ring(const Lowering& state, const Stmt& stmt) {
  return ring_of(state, as_issue(stmt, Meaning::MbarrierArrive), &Ring::empty);
}

}  // namespace smalti::cuda
