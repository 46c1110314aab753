#include "carver/quant_tiles.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "carver/keys.h"
#include "carver/shortlist.h"
#include "plan/planner.h"

namespace smalti::carver {
namespace {

using programs::kGpuUnitColumns;
using programs::kGpuUnitRows;
using programs::QuantKind;
using programs::QuantTiles;

/// The rows that few experts pass, if each row chooses at random. Routers are a little less even.
double spread_of(const QuantSizes& p) {
  return p.experts == 1 ? 0 : 1.1 * std::sqrt(real(p.m) / real(p.experts));
}

/// The product with one tall weight that takes as many tiles of so many rows as the experts do.
QuantSizes as_dense(const QuantSizes& p, const QuantTiles& t) {
  if (p.experts == 1) return p;
  const int64_t tokens = t.tokens;
  const double mean = real(p.m) / real(p.experts);
  const double used = std::min(real(p.m), 1.05 * real(p.experts) * -std::expm1(-mean));
  double tiles = std::min(used, real(p.experts));
  const double below = std::max(std::floor((mean - 4 * spread_of(p)) / real(tokens)), 0.0);
  tiles += real(p.experts) * below;
  for (double full = below + 1; full * real(tokens) < mean + 4 * spread_of(p); ++full) {
    const double beyond = (full * real(tokens) + 0.5 - mean) / spread_of(p);
    tiles += real(p.experts) * std::erfc(beyond / std::numbers::sqrt2) / 2;
  }
  const int64_t down = std::max<int64_t>(std::lround(tiles / used), 1);
  return {
      down * tokens,
      std::max<int64_t>(std::lround(tiles / real(down)), 1) * round_up(p.n, t.units * kGpuUnitRows),
      p.k};
}

class Candidates {
 public:
  Candidates(const Machine& machine, const QuantKind& kind, const QuantSizes& problem)
      : machine_(machine), kind_(kind), p_(problem) {}

  std::vector<QuantTiles> list() {
    for (const int64_t tokens : token_counts()) {
      for (const auto& [units, slices] :
           {std::pair{8, 1}, {4, 1}, {2, 2}, {1, 4}, {12, 1}, {16, 1}}) {
        if (slices > 1 && slices * tokens > 64) continue;
        for (const auto& [parts, depth] : {std::pair{4, 2}, {2, 2}, {1, 2}, {1, 1}}) {
          QuantTiles t{units, slices, parts, depth, tokens};
          t.scales_sums = slices * tokens <= 32 && kind_.group >= programs::kLeastSumGroup &&
                          !kind_.has_minimums;
          // The shortest step is only for tiles that have no room for another.
          if (fits_registers(t) && (depth > 1 || tokens > 64)) add_splits(t);
        }
      }
    }
    return std::move(list_);
  }

 private:
  /// The fewest that take all rows, and narrower tiles that they nearly fill.
  Shape token_counts() const {
    const bool has_room = machine_.offers(Meaning::AsyncMultiplyAccumulate);
    const int64_t widest = !has_room ? 128 : kind_.rounds_x() ? 192 : 256;
    Shape counts;
    if (p_.experts > 1) {
      const double most = real(p_.m) / real(p_.experts) + 3 * spread_of(p_);
      for (const int64_t tokens : {8, 16, 24, 32, 48, 64, 80, 96, 128, 144, 160, 192, 224, 256}) {
        if (tokens <= widest && real(2 * tokens) >= std::min(most, 192.0)) counts.push_back(tokens);
        if (real(tokens) >= most) break;
      }
      return counts;
    }
    for (const int64_t tokens : {8, 16, 32, 48, 64, 96, 128, 192, 256}) {
      if (tokens > widest) break;
      const bool fills = tokens >= 64 && 8 * tokens >= std::min(p_.m, 3 * widest) &&
                         4 * round_up(p_.m, tokens) <= 5 * p_.m;
      if (tokens >= p_.m || tokens == widest || fills) counts.push_back(tokens);
      if (tokens >= p_.m) break;
    }
    return counts;
  }

  bool fits_registers(const QuantTiles& t) const {
    const int64_t sums = t.slices * t.tokens;
    // A sparse weight's units are half as large.
    const int64_t units = t.parts * t.depth / (kind_.is_sparse && t.depth > 1 ? 2 : 1);
    const bool is_plain = t.scales_sums && !kind_.has_table;
    if (t.units > 8 && is_plain) return t.units * t.tokens <= 192 && units <= 4;
    if (t.units > 8)
      return t.units == 12 && sums <= (kind_.rounds_x() ? 96 : 192) && t.parts * t.depth == 2;
    if (kind_.rounds_x()) return t.depth > 1 && units <= (is_plain ? 8 : sums <= 128 ? 4 : 2);
    return units <= (is_plain ? 8 : (sums <= 64 ? 4 : (sums <= 192 ? 2 : 1)));
  }

  /// Blocks share the columns only where cores would be idle.
  void add_splits(QuantTiles t) {
    const QuantSizes dense = as_dense(p_, t);
    const int64_t blocks = ceil_div(dense.n, t.units * kGpuUnitRows) * ceil_div(dense.m, t.tokens);
    const int64_t steps = ceil_div(p_.k, t.step_columns());
    for (const int64_t splits : {1, 2, 3, 4, 8}) {
      if (splits > 1 && (blocks * splits > 2 * machine_.cores || steps < 2 * splits)) continue;
      t.splits = splits;
      t.stages = stages_for(t);
      if (t.stages >= 2) list_.push_back(t);
    }
  }

  /// Takes over half of the shared memory, since a block with a core to itself may start early.
  int64_t stages_for(const QuantTiles& t) const {
    const int64_t channels = t.units * kGpuUnitRows;
    const int64_t staged = t.slices * t.tokens * channels * (t.slices * t.splits > 1 ? 4 : 2);
    const int64_t stage =
        static_cast<int64_t>(kind_.gpu_bytes_per_weight() * real(channels * t.step_columns())) +
        t.tokens * t.step_columns() * kind_.operand.bytes() + 768;
    const int64_t room = machine_.shared_bytes_per_block - 4096 - staged;
    const int64_t wanted = std::max<int64_t>(t.tokens > 16 ? 4 : 3, room * 3 / 5 / stage + 1);
    return std::min({room / stage, wanted, int64_t{16}});
  }

  const Machine& machine_;
  const QuantKind& kind_;
  const QuantSizes& p_;
  std::vector<QuantTiles> list_;
};

}  // namespace

Shape numbers_of(const QuantTiles& t) {
  return {t.units,  t.slices, t.parts,  t.depth,
          t.tokens, t.stages, t.splits, code_of(t.scales_sums)};
}

QuantTiles quant_tiles_from(const Shape& n) {
  return {n.at(0), n.at(1), n.at(2), n.at(3), n.at(4), n.at(5), n.at(6), n.at(7) != 0};
}

Shape code_of(QuantTiles tiles) {
  tiles.splits = std::min<int64_t>(tiles.splits, 2);
  Shape code = numbers_of(tiles);
  code.push_back(code_of(tiles.reads_table));
  return code;
}

Shape code_of(const QuantKind& kind) {
  return {code_of(kind.type),
          code_of(kind.result),
          code_of(kind.operand),
          code_of(kind.scale),
          kind.group,
          kind.block,
          kind.table_reach,
          code_of(kind.rounds_blocks),
          code_of(kind.has_zeros),
          code_of(kind.has_minimums),
          code_of(kind.has_table),
          code_of(kind.has_exponent_scales),
          code_of(kind.is_sparse),
          code_of(kind.has_experts),
          kind.row_multiple};
}

cost::Sizes sizes_of(const QuantKind& kind, const QuantTiles& tiles, const QuantSizes& p) {
  return {{"m", p.m},
          {"n", ceil_div(p.n, kind.row_multiple)},
          {"k", p.k},
          {"pitch", ceil_div(p.k, x_pitch_multiple(kind))},
          {"units", ceil_div(p.n, kGpuUnitRows)},
          {"unit_columns", ceil_div(p.k, kGpuUnitColumns)},
          {"groups", ceil_div(p.k, kind.group)},
          {"splits", tiles.splits}};
}

std::vector<std::pair<QuantTiles, double>> QuantChooser::ranked(const QuantSizes& problem,
                                                                const cost::Model& model) {
  std::vector<std::pair<QuantTiles, double>> all;
  for (const QuantTiles& tiles : Candidates(model.machine(), kind_, problem).list()) {
    const auto program = programs_.look_up(code_of(tiles), [&] {
      auto made = std::make_shared<Program>(
          Program{function_of([&] { return programs::gpu_quant_matmul(kind_, tiles); })});
      for (const Kernel& kernel : made->function.kernels)
        made->freedoms.push_back(cost::freedom_of(made->function, kernel));
      return made;
    });
    const cost::Sizes sizes = sizes_of(kind_, tiles, as_dense(problem, tiles));
    cost::Workload workload;
    for (size_t i = 0; i < program->freedoms.size(); ++i) {
      const Function& function = program->function;
      workload.kernels.push_back(
          cost::work_of(function, function.kernels[i], program->freedoms[i], sizes).value());
    }
    const cost::Estimate estimate = plan::predict(workload, model);
    const double extra = tiles.splits > 1 ? plan::kHostSeconds : 0;
    if (estimate.obstacle.empty()) all.emplace_back(tiles, estimate.seconds + extra);
  }
  if (all.empty()) throw CompileError({}, "none of the operator's tiles fits this machine");
  std::ranges::stable_sort(all, {}, &std::pair<QuantTiles, double>::second);
  // Of tall tiles that the model cannot tell apart, the taller widens each weight less often.
  // A sparse weight has half as many to widen, and there the wider tile gains by reading x less.
  if (problem.m > 512 && problem.experts == 1) {
    break_near_ties(
        all, [](const auto& each) { return each.second; },
        [&](const auto& each) {
          return kind_.is_sparse ? each.first.units : each.first.tokens / 128;
        });
  }
  return all;
}

}  // namespace smalti::carver
