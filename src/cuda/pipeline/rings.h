// The protocol by which a producer and its consumers pass the stages of a Ring.
#pragma once

#include "cuda/kernel_state.h"

namespace smalti::cuda {

inline constexpr int kAcquiringStatements = 4;

Ring make_ring(Lowering& state, const std::string& name, int stages, bool multicast);
/// Sets the Locals of a ring, in every thread.
Block start_ring(const Ring& ring);

/// The producer waits for a free stage, binds it to `stage`, and announces `bytes` for it.
Block reserve_stage(const Ring& ring, const Expr& stage, int64_t bytes, const SourceLocation& at);
/// Before that, it may wait until the stage that it reserved `count` times ago has arrived.
Stmt await_earlier_load(const Ring& ring, int count, const SourceLocation& at);
/// The producer waits until every stage has been handed back.
Stmt drain_ring(const Ring& ring, const SourceLocation& at);
/// A consumer waits for the next stage, and binds it to `stage`. The wait is the second of
/// `kAcquiringStatements`.
Block acquire_stage(const Ring& ring, const Expr& stage, const SourceLocation& at);
/// Stands where the consumers are done with a stage, until `place_waits` knows when wgmma is too.
Stmt release_marker(const Ring& ring, const SourceLocation& at);
/// Hands back the oldest stage, if one `is_held`. `kept` is the oldest afterwards, if that is
/// known.
Block release_stage(const Lowering& state, const Ring& ring, const Expr& is_held,
                    const SourceLocation& at, const Expr& kept = {});

/// The ring that the statement waits on, or is the release marker of; else null.
const Ring* acquired_ring(const Lowering& state, const Stmt& stmt);
const Ring* released_ring(const Lowering& state, const Stmt& stmt);
Expr acquired_stage(const Stmt& wait);

}  // namespace smalti::cuda
