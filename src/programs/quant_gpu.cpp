// The low-bit product on a GPU: a QuantBlock for each tile of the result.
#include "programs/quant_block.h"

namespace smalti::programs {
namespace {

/// Tiles of up to so many rows of x are taken to hold all that meet a weight.
constexpr int64_t kMostSoleTokens = 48;

class GpuQuantProduct {
 public:
  GpuQuantProduct(const QuantKind& kind, const QuantTiles& tiles)
      : kind_(kind),
        t_(tiles),
        p_(kind, tiles.reads_table),
        weight_(kind, T::dynamic("units"), T::dynamic("unit_columns"), T::dynamic("groups")),
        splits_(tiles.splits > 1 ? T::dynamic("splits") : 1),
        across_(ceil_div(p_.n, tiles.units * kGpuUnitRows)) {
    if (tiles.splits > 1) partials_ = T::Tensor("Partials", {splits_, p_.m, p_.n}, T::float32);
  }

  void record() const {
    if (p_.counts) {
      record_experts();
    } else {
      for (auto [bx, by, split] :
           T::Kernel(across_, p_.row_blocks(t_.tokens), splits_, {.threads = t_.threads()})) {
        T::annotate_plan({.cluster = {{1, 1}}, .split = 1});
        multiply(QuantBlock(kind_, t_, weight_, 1), bx, p_.rows_of(by, t_.tokens), split);
      }
    }
    if (partials_) add_up();
  }

 private:
  /// Only the GPU knows how many tiles there are, so one wave of blocks loops over them.
  void record_experts() const {
    const Value blocks = T::max(T::Scalar("blocks", T::int32), 1);
    for (auto first : T::Kernel(blocks, {.threads = t_.threads()})) {
      T::annotate_plan({.cluster = {{1, 1}}, .split = 1});
      const QuantBlock block(kind_, t_, weight_, 1);
      const Value down = T::let("down", T::max(p_.used_row_blocks(t_.tokens), 0));
      for (auto turn : T::serial(ceil_div(down * across_ * splits_ - first, blocks))) {
        const auto [tile, split] = divide(turn * blocks + first, splits_);
        const auto [row, side] = divide(tile, across_);
        multiply(block, side, p_.rows_of(row, t_.tokens), split);
      }
    }
  }

  void multiply(const QuantBlock& block, const Value& side, const QuantProduct::Rows& tokens,
                const Value& split) const {
    const int64_t length = t_.step_columns() / t_.slices;
    const Buffer x = T::alloc_shared("x", {t_.operand_rows(), length}, kind_.operand);
    const Value steps = ceil_div(ceil_div(p_.k, t_.step_columns()), splits_);
    block.multiply({.runs = {tokens.expert * ceil_div(p_.n, kGpuUnitRows) + side * t_.units},
                    .first_step = split * steps,
                    .steps = T::if_then_else(tokens.is_idle, 0, steps),
                    .load_x =
                        [&](const Value& step) {
                          for (int64_t slice = 0; slice < t_.slices; ++slice) {
                            T::copy(p_.x(tokens.first, step * t_.step_columns() + slice * length),
                                    {x(slice * t_.tokens, 0), {t_.tokens, length}});
                          }
                        },
                    .x = [&](const Value&, int64_t column) { return x(0, column); },
                    .is_sole_reader = t_.tokens <= kMostSoleTokens});
    store(block, tokens, side * t_.units * kGpuUnitRows, split);
  }

  void store(const QuantBlock& block, const QuantProduct::Rows& tokens, const Value& channel,
             const Value& split) const {
    const bool is_final = t_.slices == 1 && !partials_;
    const Buffer staged = block.staged(
        is_final ? kind_.result : T::float32, [&](const Value& sum, const Value& token) {
          return p_.x_scales ? sum * p_.x_scales(tokens.first + token) : sum;
        });
    if (is_final && !p_.counts) return T::copy(staged, p_.y(tokens.first, channel));
    for (auto [i, j] : T::Parallel(t_.tokens, t_.units * kGpuUnitRows)) {
      const Value total = block.total(staged, i, j);
      const Value token = tokens.first + i;
      const T::Element place =
          partials_ ? partials_(split, token, channel + j) : p_.y(token, channel + j);
      T::If(token < tokens.end, [&] { place = total; });
    }
  }

  /// The second kernel of split-K.
  void add_up() const {
    constexpr int64_t kRun = 512;
    for (auto [run, row] : T::Kernel(ceil_div(p_.n, kRun), p_.m)) {
      T::annotate_plan({.early_launch = true});
      const Buffer total = T::alloc_fragment("total", {kRun}, T::float32);
      T::clear(total);
      for (auto split : T::serial(splits_)) {
        for (auto i : T::Parallel(kRun)) total(i) += partials_(split, row, run * kRun + i);
      }
      T::copy(total, p_.y(row, run * kRun));
    }
  }

  const QuantKind& kind_;
  const QuantTiles& t_;
  QuantProduct p_;
  GpuWeight weight_;
  Value splits_;
  Value across_;  ///< The tiles along a row of the result.
  Buffer partials_;
};

}  // namespace

PrimFunc gpu_quant_matmul(const QuantKind& kind, const QuantTiles& tiles) {
  return T::prim_func("quant_matmul", [&] { GpuQuantProduct(kind, tiles).record(); });
}

}  // namespace smalti::programs
