// How a GPU's threads share a kernel's products, and so its fragments, under a plan.
#pragma once

#include "cost/model.h"

namespace smalti::cost {

/// How a cover starts whose float32 factors are each split into three parts of bfloat16, and so how
/// many products of parts it takes.
inline constexpr std::string_view kByParts = "bf16x6 ";
inline constexpr int kProductsOfParts = 6;
/// The most steps of k that the tensor cores sum before the scalar units take over.
inline constexpr int64_t kLongestPartsSum = 64;

/// Whether that is the default for large enough products.
bool splits_factors(const Machine& machine, const CompileOptions& options);
/// Whether the product has that cover. `pinned` is what its plan names.
bool goes_by_parts(const Gemm& gemm, std::string_view pinned, const Machine& machine,
                   const CompileOptions& options);
/// Whether the parts of b stay in registers, with each warp on columns of its own. That suits a
/// product too small for wgmma whose a needs no splitting.
bool holds_parts_of_b(const Gemm& gemm);
/// How much of k is split at once.
int64_t depth_of_parts(const Gemm& gemm);

class GpuProducts {
 public:
  /// The plan must have its threads.
  GpuProducts(const KernelWork& work, const Plan& plan, const Model& model)
      : work_(work), plan_(plan), model_(model), threads_(plan.threads.value()) {}

  bool goes_by_parts(const Product& product) const;
  /// Null for a product on scalar units.
  const Multiplier* multiplier_for(const Product& product) const;
  /// The warps or warpgroups that issue it.
  int groups(const Multiplier& unit) const;
  /// The rows and columns of the product that each of those takes.
  std::pair<double, double> share_of(const Gemm& gemm, const Multiplier& unit) const;
  /// How many threads hold each element.
  double copies_of(const Buffer& fragment) const;
  double registers_for(const Tile& fragment) const;

 private:
  const KernelWork& work_;
  const Plan& plan_;
  const Model& model_;
  int threads_;
};

}  // namespace smalti::cost
