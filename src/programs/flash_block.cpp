#include "programs/flash_block.h"

namespace smalti::programs {

FlashBlock::FlashBlock(const Scoring& scoring, const AttentionTiles& tiles)
    : scoring_(scoring),
      t_(tiles),
      sum_(sum_type(scoring.type)),
      holds_head_(scoring.key_size <= tiles.depth),
      to_bits_(T::cast(scoring.to_bits(), sum_)),
      nothing_(-T::infinity(sum_)) {
  const DataType type = scoring.type;
  q_ = T::alloc_shared("q", {t_.queries, t_.depth}, type);
  k_ = T::alloc_shared("k", {t_.keys, t_.depth}, type);
  v_ = T::alloc_shared("v", {t_.keys, t_.width}, type);
  scores_ = T::alloc_fragment("scores", {t_.queries, t_.keys}, sum_);
  // Warps that share out the keys need each other's weights.
  weights_ = t_.warps_share_keys ? T::alloc_shared("weights", scores_.shape(), type)
             : type != sum_      ? T::alloc_fragment("weights", scores_.shape(), type)
                                 : Buffer();
  out_ = T::alloc_fragment("out", {t_.queries, t_.width}, sum_);
  peak_ = T::alloc_fragment("peak", {t_.queries}, sum_);
  shift_ = T::alloc_fragment("shift", {t_.queries}, sum_);
  rescale_ = T::alloc_fragment("rescale", {t_.queries}, sum_);
  total_ = T::alloc_fragment("total", {t_.queries}, sum_);
}

T::GemmWarpPolicy FlashBlock::policy() const {
  return t_.warps_share_keys ? T::GemmWarpPolicy::FullCol : T::GemmWarpPolicy::FullRow;
}

void FlashBlock::attend(const FlashOperands& operands) const {
  if (holds_head_) operands.load_queries(0, q_);
  T::clear(out_);
  T::clear(total_);
  T::fill(peak_, nothing_);
  for (auto step : T::Pipelined(operands.steps, {.num_stages = holds_head_ ? t_.stages : 0})) {
    score(operands, step);
    weigh();
    for (auto [i, j] : T::Parallel(t_.queries, t_.width)) out_(i, j) *= rescale_(i);
    operands.load_values(step, v_);
    T::gemm(weights_ ? weights_ : scores_, v_, out_, {.policy = policy()});
  }
}

void FlashBlock::score(const FlashOperands& operands, const Value& step) const {
  const auto multiply = [&](const Value& piece) {
    if (!holds_head_) operands.load_queries(piece * t_.depth, q_);
    operands.load_keys(step, piece * t_.depth, k_);
    T::gemm(q_, k_, scores_, {.transpose_B = true, .policy = policy(), .clear_accum = piece == 0});
  };
  if (holds_head_) {
    multiply(0);
  } else {
    for (auto piece : T::serial(ceil_div(scoring_.key_size, t_.depth))) multiply(piece);
  }
  // A loop of its own keeps the tanh out of the mask's branches.
  if (scoring_.is_capped()) {
    for (auto [i, j] : T::Parallel(t_.queries, t_.keys))
      scores_(i, j) = scoring_.capped(scores_(i, j));
  }
  for (auto [i, j] : T::Parallel(t_.queries, t_.keys))
    scores_(i, j) = T::if_then_else(operands.sees(step, i, j), scores_(i, j), nothing_);
}

/// The online softmax: turns the scores into weights under the peak so far, and finds the factor
/// that brings the earlier sums under it too.
void FlashBlock::weigh() const {
  T::copy(peak_, rescale_);
  T::reduce_max(scores_, peak_, {.clear = false});
  for (auto i : T::Parallel(t_.queries)) {
    // A row that has seen no key yet has no peak to subtract.
    const Value subtracted =
        T::let("subtracted", T::if_then_else(peak_(i) == nothing_, 0, peak_(i) * to_bits_));
    shift_(i) = subtracted;
    rescale_(i) = T::exp2(rescale_(i) * to_bits_ - subtracted);
    total_(i) *= rescale_(i);
  }
  for (auto [i, j] : T::Parallel(t_.queries, t_.keys))
    scores_(i, j) = T::exp2(scores_(i, j) * to_bits_ - shift_(i));
  T::reduce_sum(scores_, total_, {.clear = false});
  if (weights_) T::copy(scores_, weights_);
}

SoftmaxEnd FlashBlock::end(const Value& i, const std::optional<Value>& sink) const {
  return {peak_(i) * to_bits_, total_(i), sink};
}

Buffer FlashBlock::normalised(const std::function<std::optional<Value>(const Value&)>& sink) const {
  for (auto i : T::Parallel(t_.queries)) total_(i) = end(i, sink(i)).factor();
  for (auto [i, j] : T::Parallel(t_.queries, t_.width)) out_(i, j) *= total_(i);
  return out_;
}

}  // namespace smalti::programs
