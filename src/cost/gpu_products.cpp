#include "cost/gpu_products.h"

#include <numeric>

namespace smalti::cost {

bool splits_factors(const Machine& machine, const CompileOptions& options) {
  const auto peak = [&](const char* name) {
    return machine.peaks.contains(name) ? machine.peaks.at(name) : 0;
  };
  // Half of the tensor cores' time may go in waiting for the parts.
  return !options.fast_math && options.mix && machine.has_back_end() &&
         peak("bfloat16") > 2 * kProductsOfParts * peak("vector");
}

bool goes_by_parts(const Gemm& gemm, std::string_view pinned, const Machine& machine,
                   const CompileOptions& options) {
  constexpr int64_t kDeepestFragment = 256;
  const bool is_legal = (gemm.a.type() == kFloat32 || gemm.a.type() == kBFloat16) &&
                        gemm.b.type() == kFloat32 && gemm.c.type() == kFloat32 &&
                        gemm.k() % 16 == 0 && gemm.b.scope() == Scope::Shared && !gemm.self_timed &&
                        !gemm.is_sparse() &&
                        (gemm.a.scope() == Scope::Shared || gemm.k() <= kDeepestFragment) &&
                        machine.offers("mma.m16n8k16.f32.bf16.bf16");
  if (!pinned.empty()) return is_legal && (std::string(pinned) + " ").starts_with(kByParts);
  // Splitting a value takes as long as a dozen multiply-adds.
  return is_legal && splits_factors(machine, options) &&
         gemm.m() * gemm.n() >= 12 * (gemm.m() + gemm.n());
}

bool holds_parts_of_b(const Gemm& gemm) {
  return gemm.a.type() == kBFloat16 && gemm.m() < 64 && gemm.n() <= 64 && gemm.n() % 32 == 0;
}

int64_t depth_of_parts(const Gemm& gemm) {
  constexpr int64_t kMostHeld = 8192;
  if (holds_parts_of_b(gemm)) return std::gcd(gemm.k(), kMostHeld / gemm.n());
  if (gemm.a.scope() != Scope::Shared) return gemm.k();
  return std::gcd(gemm.k(), kLongestPartsSum);
}

bool GpuProducts::goes_by_parts(const Product& product) const {
  return cost::goes_by_parts(product.gemm, pinned_cover(plan_, product.index), model_.machine(),
                             model_.options());
}

const Multiplier* GpuProducts::multiplier_for(const Product& product) const {
  const Gemm& gemm = product.gemm;
  const std::string_view cover = pinned_cover(plan_, product.index);
  const bool by_parts = goes_by_parts(product);
  const DataType a = by_parts ? kBFloat16 : gemm.a.type();
  const DataType b = by_parts ? kBFloat16 : gemm.b.type();
  if (cover == "scalar" || threads_ % model_.machine().warp_size != 0) return nullptr;
  const DataType sum = gemm.c.type().is_narrow_float() ? kFloat32 : gemm.c.type();
  const bool suits_groups = threads_ % kWarpgroup == 0 && gemm.m() % 64 == 0 &&
                            gemm.b.scope() == Scope::Shared && gemm.n() % 8 == 0 &&
                            gemm.m() / 64 * (gemm.n() / 8) % (threads_ / kWarpgroup) == 0 &&
                            (b.bits == 16 || gemm.transpose_b) && !cover.starts_with("mma");
  const Multiplier* best = nullptr;
  for (const Multiplier& each : model_.multipliers()) {
    if (each.a != a || each.b != b || each.sum != sum || gemm.k() % each.space[2] != 0 ||
        (each.is_async && !suits_groups))
      continue;
    if (best == nullptr || each.is_async || each.space[0] > best->space[0]) best = &each;
  }
  return best;
}

int GpuProducts::groups(const Multiplier& unit) const {
  return threads_ / (unit.is_async ? kWarpgroup : model_.machine().warp_size);
}

std::pair<double, double> GpuProducts::share_of(const Gemm& gemm, const Multiplier& unit) const {
  const int64_t all = groups(unit);
  std::pair<double, double> best;
  std::pair<double, double> least;
  for (int64_t down = 1; down <= all; ++down) {
    if (all % down != 0) continue;
    const double rows = real(round_up(ceil_div(gemm.m(), down), unit.space[0]));
    const double columns = real(round_up(ceil_div(gemm.n(), all / down), unit.space[1]));
    double preference = gemm.policy == WarpPolicy::FullCol ? real(down) : -real(down);
    if (gemm.policy == WarpPolicy::Square && !unit.is_async) preference = rows + columns;
    const std::pair rank(rows * columns, preference);
    if (down > 1 && !(rank < least)) continue;
    least = rank;
    best = {rows, columns};
  }
  return best;
}

/// Warps that share out a product's columns each need all of its first operand's rows, and four
/// lanes share each row of its result.
double GpuProducts::copies_of(const Buffer& fragment) const {
  for (const Section& section : work_.sections) {
    for (const Product& product : section.products) {
      if (fragment->rank() == 1) return 4;
      const Gemm& gemm = product.gemm;
      const Multiplier* unit = gemm.a.buffer() == fragment ? multiplier_for(product) : nullptr;
      if (unit != nullptr) return groups(*unit) * share_of(gemm, *unit).first / real(gemm.m());
    }
  }
  return 1;
}

double GpuProducts::registers_for(const Tile& fragment) const {
  return std::ceil(copies_of(fragment.buffer) * fragment.bytes / 4 / threads_);
}

}  // namespace smalti::cost
