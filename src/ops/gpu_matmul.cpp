// The matrix product on a GPU.
#include "ops/programs.h"

namespace smalti::ops {
namespace {

/// How many terms a tensor core may sum before float8 products move to a sum of full precision.
constexpr int64_t kShortSum = 512;

Indices oriented(const Expr& row, const Expr& column, bool transposed) {
  return transposed ? Indices{column, row} : Indices{row, column};
}

class ProductProgram {
 public:
  ProductProgram(const GpuMatmulKind& kind, const MatmulTiles& tiles)
      : kind_(kind), tiles_(tiles), n_(variable("n") * kind.column_multiple) {
    a_ = aligned_tensor(b_, "A", kind.type, oriented(m_, k_, kind.transpose_a));
    for (const char* name : {"B", "Up"}) {
      weights_.push_back(aligned_tensor(b_, name, kind.type, oriented(k_, n_, kind.transpose_b)));
      if (!kind.epilogue.gated) break;
    }
    for (const Buffer& weight : weights_) {
      results_.push_back(tiles.is_split() ? b_.tensor(weight->name + "Sums", sum_, {parts_, m_, n_})
                                          : b_.tensor("C", kind.epilogue.result, {m_, n_}));
      if (!tiles.is_split()) break;
    }
    if (!tiles.is_split()) epilogue_.emplace(b_, kind.epilogue, sum_, n_);
  }

  Function build() {
    const auto blocks = [&](const Expr& extent, int64_t side, int axis) {
      return tiles_.paired_axis == axis ? ceil_div(extent, 2 * side) * 2 : ceil_div(extent, side);
    };
    const Indices grid{blocks(n_, tiles_.n, 0), blocks(m_, tiles_.m, 1),
                       tiles_.is_split() ? parts_ : 1};
    b_.launch(grid, tiles_.threads, [&](const Indices& block) {
      b_.kernel().order.panel = static_cast<int>(2048 / tiles_.m);
      row_ = block[1] * tiles_.m;
      column_ = block[0] * tiles_.n;
      Expr first = 0;
      Expr steps = ceil_div(k_, tiles_.k);
      if (tiles_.is_split()) {
        steps = ceil_div(steps, maximum(parts_, 1));
        first = block[2] * steps;
      } else {
        epilogue_->fetch(column_, tiles_.n);
      }
      const std::vector<Buffer> sums = new_sums("c");
      for (const Buffer& each : sums) b_.fill(each, 0);
      if (kind_.shortens_sums) {
        multiply_in_short_sums(first, steps, sums);
      } else {
        multiply(first, steps, sums, false);
      }
      store(sums, block[2]);
    });
    return b_.finish();
  }

 private:
  std::vector<Buffer> new_sums(const char* name) {
    std::vector<Buffer> sums;
    sums.reserve(weights_.size());
    while (sums.size() < weights_.size())
      sums.push_back(b_.fragment(name, sum_, {tiles_.m, tiles_.n}));
    return sums;
  }

  void multiply(const Expr& first, const Expr& steps, const std::vector<Buffer>& sums, bool clear) {
    const Buffer left = b_.shared("a", kind_.type, oriented(tiles_.m, tiles_.k, kind_.transpose_a));
    b_.pipelined(steps, tiles_.stages, [&](const Expr& step) {
      const Expr start = (first + step) * tiles_.k;
      b_.copy(load(a_, oriented(row_, start, kind_.transpose_a)), left);
      std::vector<Buffer> right;
      for (const Buffer& weight : weights_) {
        right.push_back(
            b_.shared("b", kind_.type, oriented(tiles_.k, tiles_.n, kind_.transpose_b)));
        b_.copy(load(weight, oriented(start, column_, kind_.transpose_b)), right.back());
      }
      for (size_t i = 0; i < sums.size(); ++i) {
        b_.gemm(left, right[i], sums[i],
                {kind_.transpose_a, kind_.transpose_b, bool_constant(clear) && eq(step, 0)});
      }
    });
  }

  void multiply_in_short_sums(const Expr& first, const Expr& steps,
                              const std::vector<Buffer>& sums) {
    const int64_t length = kShortSum / tiles_.k;
    const std::vector<Buffer> partial = new_sums("partial");
    b_.loop(ceil_div(steps, length), [&](const Expr& run) {
      multiply(first + run * length, minimum(steps - run * length, length), partial, true);
      for (size_t each = 0; each < sums.size(); ++each) {
        b_.parallel(sums[each]->shape, [&](const Indices& i) {
          b_.store(sums[each], i, load(sums[each], i) + load(partial[each], i));
        });
      }
    });
  }

  void store(const std::vector<Buffer>& sums, const Expr& part) {
    if (tiles_.is_split()) {
      for (size_t i = 0; i < sums.size(); ++i)
        b_.copy(sums[i], load(results_[i], {part, row_, column_}));
      return;
    }
    b_.parallel(sums[0]->shape, [&](const Indices& i) {
      b_.store(results_[0], {row_ + i[0], column_ + i[1]},
               epilogue_->value(load(sums[0], i), i[1], load(sums.back(), i)));
    });
  }

  const GpuMatmulKind& kind_;
  const MatmulTiles& tiles_;
  Builder b_{"matmul"};
  DataType sum_ = sum_type(kind_.type);
  Expr m_ = variable("m");
  Expr n_;
  Expr k_ = variable("k");
  Expr parts_ = variable("parts");
  Buffer a_;
  std::vector<Buffer> weights_;
  std::vector<Buffer> results_;
  std::optional<EpilogueBuilder> epilogue_;
  Expr row_;
  Expr column_;
};

}  // namespace

Function gpu_matmul(const GpuMatmulKind& kind, const MatmulTiles& tiles) {
  return ProductProgram(kind, tiles).build();
}

}  // namespace smalti::ops
