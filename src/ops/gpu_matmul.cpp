// The matrix product on a GPU.
#include "ops/programs.h"

namespace smalti::ops {
namespace {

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
      // For each weight, the sums of each piece of the tile's columns.
      std::vector<std::vector<Buffer>> sums(weights_.size());
      for (std::vector<Buffer>& pieces : sums) {
        for (int64_t left = 0; left < tiles_.n; left += width_)
          b_.fill(pieces.emplace_back(b_.fragment("c", sum_, {tiles_.m, width_})), 0);
      }
      b_.pipelined(steps, tiles_.stages,
                   [&](const Expr& step) { multiply((first + step) * tiles_.k, sums); });
      for (size_t piece = 0; piece < sums[0].size(); ++piece)
        store({sums[0][piece], sums.back()[piece]}, static_cast<int64_t>(piece) * width_, block[2]);
    });
    return b_.finish();
  }

 private:
  void multiply(const Expr& start, const std::vector<std::vector<Buffer>>& sums) {
    const Buffer left = b_.shared("a", kind_.type, oriented(tiles_.m, tiles_.k, kind_.transpose_a));
    b_.copy(load(a_, oriented(row_, start, kind_.transpose_a)), left);
    std::vector<Buffer> right;
    for (const Buffer& weight : weights_) {
      right.push_back(b_.shared("b", kind_.type, oriented(tiles_.k, tiles_.n, kind_.transpose_b)));
      b_.copy(load(weight, oriented(start, column_, kind_.transpose_b)), right.back());
    }
    const bool shortens = kind_.shortens_sums;
    const Buffer partial = shortens ? b_.fragment("partial", sum_, {tiles_.m, width_}) : nullptr;
    for (size_t each = 0; each < sums.size(); ++each) {
      int64_t first = 0;
      for (const Buffer& piece : sums[each]) {
        const Slice columns(right[each], oriented(0, first, kind_.transpose_b),
                            oriented(tiles_.k, width_, kind_.transpose_b));
        b_.gemm(left, columns, shortens ? partial : piece,
                {kind_.transpose_a, kind_.transpose_b, bool_constant(shortens)});
        first += width_;
        if (!shortens) continue;
        b_.parallel(piece->shape, [&](const Indices& i) {
          b_.store(piece, i, load(piece, i) + load(partial, i));
        });
      }
    }
  }

  void store(const std::array<Buffer, 2>& sums, int64_t first, const Expr& part) {
    if (tiles_.is_split()) {
      for (size_t i = 0; i < results_.size(); ++i)
        b_.copy(sums[i], load(results_[i], {part, row_, column_ + first}));
      return;
    }
    b_.parallel(sums[0]->shape, [&](const Indices& i) {
      b_.store(results_[0], {row_ + i[0], column_ + first + i[1]},
               epilogue_->value(load(sums[0], i), first + i[1], load(sums[1], i)));
    });
  }

  const GpuMatmulKind& kind_;
  const MatmulTiles& tiles_;
  Builder b_{"matmul"};
  DataType sum_ = sum_type(kind_.type);
  /// The columns that are multiplied at once. Short sums need registers beside the whole ones.
  int64_t width_ = kind_.shortens_sums && tiles_.n > 192 ? tiles_.n / 2 : tiles_.n;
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
