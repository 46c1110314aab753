// The operator library. docs/operators.md gives each operator's meaning.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "driver/compile.h"
#include "ops/quant_repack.h"
#include "ops/tiles.h"
#include "runtime/tensor.h"

namespace smalti::ops {

/// What one call of an operator needs from its caller.
struct Context {
  /// Gives a dense tensor on the arguments' device, which must last until the work is done. It is
  /// called for each argument that has to be copied, and last for the result.
  std::function<TensorView(const Shape&, DataType)> allocate;
  void* stream = nullptr;  ///< A CUstream.
};

/// Compiles each kernel at its first use, and keeps it. Several threads may call at once. Arguments
/// may have any strides and alignment; those that do not fit each other are an ArgumentError.
class Operators {
 public:
  explicit Operators(Target target, bool fast_math = false, bool mix = true);

  TensorView matmul(const Context& context, const TensorView& a, const TensorView& b);
  TensorView attention(const Context& context, const TensorView& q, const TensorView& k,
                       const TensorView& v, bool causal);
  TensorView softmax(const Context& context, const TensorView& x);
  TensorView rms_norm(const Context& context, const TensorView& x, const TensorView& weight,
                      double epsilon);

  /// For activations like `x`, which each call first rounds to `rounded` if that is given.
  RepackedWeight repack(const quant::Weight& weight, const TensorView& x,
                        std::optional<DataType> rounded, bool has_experts,
                        const Upload& upload) const;
  /// `counts` are the rows of x for each expert. `given` overrides a GPU's tiles.
  TensorView quant_matmul(const Context& context, const TensorView& x, const RepackedWeight& weight,
                          const TensorView* counts = nullptr, std::optional<QuantTiles> given = {});

  size_t kernel_count() const;
  /// The source of each kernel so far.
  std::vector<std::string> sources() const;

 private:
  /// The operator's name, and everything that its program depends on.
  using Key = std::pair<std::string_view, Shape>;

  bool has_gpu_programs() const { return machine_.kind == MachineKind::Gpu; }
  const CompiledFunction& kernel(const Key& key, const std::function<Function()>& make);
  /// The tensor with its leading axes merged down to `rank`, as a kernel can take it: itself where
  /// it can be, else a dense copy.
  TensorView usable(const Context& context, const TensorView& tensor, int rank);
  TensorView cpu_matmul(const Context& context, const TensorView& a, const TensorView& b);
  /// With `swapped`, it is b that is thin, and the transposes are multiplied the other way round.
  TensorView thin_matmul(const Context& context, const TensorView& a, const TensorView& b,
                         bool swapped);
  /// x as the low-bit product multiplies it, and its scales if it has any.
  std::vector<TensorView> prepared(const Context& context, const TensorView& x,
                                   const RepackedWeight& weight);
  QuantTiles tiles_for(const RepackedWeight& weight, int64_t tokens);
  void copy(const Context& context, const TensorView& source, const TensorView& destination);

  Target target_;
  CompileOptions options_;
  Machine machine_;
  TileChooser tiles_;
  mutable std::mutex mutex_;
  std::map<Key, CompiledFunction> kernels_;
  std::map<Shape, QuantTiles> quant_tiles_;
};

}  // namespace smalti::ops
