// The operator library. docs/operators.md gives each operator's meaning.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "carver/operator_tiles.h"
#include "driver/compile.h"
#include "ops/recording.h"
#include "repack/repack.h"
#include "runtime/tensor.h"

namespace smalti::ops {

using carver::code_of;
using programs::Activation;
using programs::ConvolutionKind;
using programs::Epilogue;
using programs::Window;

inline constexpr int64_t kGpuAlignment = 16;

using programs::QuantKind;
using programs::QuantTiles;

class Checks;

/// "relu", "gelu", "gelu_tanh" or "silu". Any other name is an ArgumentError.
Activation activation_named(std::string_view name);

/// What one call of an operator needs from its caller.
struct Context {
  /// Gives a dense tensor on the arguments' device, which must last until the work is done. It is
  /// called for each temporary tensor, and last for the results.
  std::function<TensorView(const Shape&, DataType)> allocate;
  void* stream = nullptr;          ///< A CUstream.
  Recording* recording = nullptr;  ///< Optional: is told of each launch.
};

/// A product's result is activation(scale × sums + bias).
struct ProductOptions {
  const TensorView* bias = nullptr;
  Activation activation = Activation::None;
  std::optional<double> scale;
  std::optional<DataType> result;
  bool fast_sums = false;  ///< Lets a GPU sum float8 products with fewer bits than float32's.
  /// For the whole factor, its rows or columns, or its blocks, as their shapes say.
  const TensorView* a_scale = nullptr;
  const TensorView* b_scale = nullptr;
};

struct AttentionOptions {
  bool causal = false;
  std::optional<double> scale;
  /// How many keys a query sees on the left and on the right of its own. -1 is all.
  std::array<int64_t, 2> window{-1, -1};
  double softcap = 0;
  const TensorView* sinks = nullptr;
  /// No kernel that may still be running writes a paged cache's tables.
  bool has_constant_tables = false;
};

/// What `attention` gave, and the gradients of that.
struct AttentionResults {
  TensorView out, log_sums, gradient;
  const TensorView* log_sums_gradient = nullptr;
};

/// The keys and values of many sequences, and which queries are whose.
struct PagedCache {
  TensorView keys, values, page_table, query_starts, lengths;
};

/// Compiles each kernel at its first use, and keeps it. Several threads may call at once. Arguments
/// may have any strides and alignment; those that do not fit each other are an ArgumentError.
class Operators {
 public:
  /// What makes a program callable, in place of compiling it for the target.
  using Compiler = std::function<CompiledFunction(const Function&, const CompileOptions&)>;

  explicit Operators(Target target, bool fast_math = false, bool mix = true,
                     Compiler compiler = {});

  TensorView matmul(const Context& context, const TensorView& a, const TensorView& b,
                    const ProductOptions& options = {});
  /// `w` is (experts, k, n), and `counts` are the rows of x for each. There is no bias.
  TensorView grouped_matmul(const Context& context, const TensorView& x, const TensorView& w,
                            const TensorView& counts, const ProductOptions& options = {});
  TensorView gated_matmul(const Context& context, const TensorView& x, const TensorView& gate,
                          const TensorView& up, Activation activation);
  TensorView conv2d(const Context& context, const TensorView& x, const TensorView& w,
                    const Window& window, const ProductOptions& options = {});
  /// `log_sums`, if given, receives a second result, which is allocated just before the first.
  TensorView attention(const Context& context, const TensorView& q, const TensorView& k,
                       const TensorView& v, const AttentionOptions& options,
                       TensorView* log_sums = nullptr);
  TensorView paged_attention(const Context& context, const TensorView& q, const PagedCache& cache,
                             const AttentionOptions& options, TensorView* log_sums = nullptr);
  /// The gradients of q, k, v and any sinks, which are allocated last and in that order.
  std::vector<TensorView> attention_backward(const Context& context, const TensorView& q,
                                             const TensorView& k, const TensorView& v,
                                             const AttentionResults& results,
                                             const AttentionOptions& options);
  TensorView softmax(const Context& context, const TensorView& x);
  TensorView rms_norm(const Context& context, const TensorView& x, const TensorView& weight,
                      double epsilon);
  TensorView layer_norm(const Context& context, const TensorView& x, const TensorView& weight,
                        const TensorView& bias, double epsilon);

  /// For activations like `x`, which each call first rounds to `rounded` if that is given, or to
  /// int8 in blocks.
  RepackedWeight repack(const quant::Weight& weight, const TensorView& x,
                        std::optional<DataType> rounded, bool rounds_blocks, bool has_experts,
                        const Upload& upload) const;
  /// `counts` are the rows of x for each expert. `given` overrides a GPU's tiles.
  TensorView quant_matmul(const Context& context, const TensorView& x, const RepackedWeight& weight,
                          const TensorView* counts = nullptr, std::optional<QuantTiles> given = {});

  /// For a caller that repeats calls. They are good for as long as this object lives.
  Recordings& recordings() { return recordings_; }
  const Target& target() const { return target_; }
  size_t kernel_count() const;
  /// The source of each kernel so far.
  std::vector<std::string> sources() const;

 private:
  /// The operator's name, and everything that its program depends on.
  using Key = std::pair<std::string_view, Shape>;

  bool has_gpu_programs() const { return machine_.kind == MachineKind::Gpu; }
  const CompiledFunction& kernel(const Key& key, const std::function<Function()>& make);
  const CompiledFunction& kernel(const Key& key, const MakeProgram& make) {
    return kernel(key, [&] { return function_of(make); });
  }
  /// The tensor with its leading axes merged down to `rank`, as a kernel can take it: itself where
  /// it can be, else a copy. Its strides are multiples of `multiple`.
  TensorView usable(const Context& context, const TensorView& tensor, int rank,
                    int64_t multiple = 1);
  /// The same, with rows that start on 16 bytes.
  TensorView aligned(const Context& context, const TensorView& tensor, int rank);
  /// As the products of attention take it: aligned on a GPU.
  TensorView operand(const Context& context, const TensorView& tensor, int rank) {
    return has_gpu_programs() ? aligned(context, tensor, rank) : usable(context, tensor, rank);
  }
  /// For a table that is read an element at a time, and so may start anywhere.
  TensorView indices(const Context& context, const TensorView& tensor);
  TensorView dense(const Context& context, const TensorView& tensor);
  /// A dense copy with `width` pixels of `channels` in a row. The image's start at `before`.
  TensorView padded_pixels(const Context& context, const TensorView& images, int64_t width,
                           int64_t channels, int64_t before);
  struct Factors;
  /// Checks and arranges the leading axes and the scales.
  Factors factors_of(const Context& context, const Checks& checks, const TensorView& a,
                     const TensorView& b, const TensorView* counts, const ProductOptions& options);
  /// `leading` are the axes that its factor's matrices come in.
  programs::Scaling add_scales(const Context& context, const Checks& checks,
                               const TensorView& given, const Shape& leading, bool of_b,
                               Factors& factors);
  /// With two leading axes: a view where it can be, else a copy.
  TensorView as_batches(const Context& context, const TensorView& tensor);
  void check_counts(const Context& context, const Checks& checks, const TensorView& counts,
                    int64_t experts, int64_t rows) const;
  /// On a GPU, the programs::RowTable of tiles of that height.
  TensorView row_table(const Context& context, const TensorView& counts, int64_t rows,
                       int64_t height);
  /// The product with one weight, or with two if the epilogue is gated.
  TensorView multiply(const Context& context, const Factors& factors, const Epilogue& epilogue,
                      const ProductOptions& options);
  TensorView gpu_multiply(const Context& context, const Factors& factors, const Epilogue& epilogue,
                          const ProductOptions& options);
  /// The result of `shape` from each product's sums, which are (parts, m, n).
  TensorView finish(const Context& context, const std::vector<TensorView>& sums, const Shape& shape,
                    const Epilogue& epilogue, const ProductOptions& options);
  /// Passes `tensors`, then a new result of `shape` that is viewed `as_stored`, then what the
  /// epilogue needs.
  TensorView launch_with_epilogue(const Context& context, const CompiledFunction& compiled,
                                  std::vector<TensorView> tensors, const Shape& shape,
                                  const Shape& as_stored, const Epilogue& epilogue,
                                  const ProductOptions& options,
                                  const std::vector<TensorView>& workspaces = {},
                                  const std::vector<Scalar>& last_scalars = {});
  /// Allocates attention's results, launches its kernel, and merges any parts.
  struct AttentionLaunch;
  TensorView attend(const Context& context, AttentionLaunch call, TensorView* log_sums);
  /// Whether an operator checks what this tensor of indices holds. Such a call is never repeated.
  bool inspects(const Context& context, const TensorView& indices) const;
  /// A layer norm if there is a bias, and else an RMS norm.
  TensorView normalise(const Context& context, const Checks& checks, const TensorView& x,
                       const TensorView& weight, const TensorView* bias, double epsilon);
  TensorView cpu_matmul(const Context& context, const TensorView& a, const TensorView& b,
                        DataType result_type);
  /// `shape` is the result's.
  TensorView cpu_conv2d(const Context& context, const TensorView& x, const TensorView& w,
                        const ConvolutionKind& kind, const Shape& shape,
                        const ProductOptions& options);
  /// For any form but the plain one.
  TensorView cpu_products(const Context& context, const Factors& factors, DataType result_type);
  TensorView shallow_matmul(const Context& context, const TensorView& a, const TensorView& b,
                            DataType result_type);
  /// With `swapped`, the transposes are multiplied the other way round.
  TensorView packed_matmul(const Context& context, const TensorView& a, const TensorView& b,
                           bool swapped, DataType result_type);
  /// The same, where it is then b that is thin.
  TensorView thin_matmul(const Context& context, const TensorView& a, const TensorView& b,
                         bool swapped, DataType result_type);
  /// x as the low-bit product multiplies it, and its scales if it has any.
  std::vector<TensorView> prepared(const Context& context, const TensorView& x,
                                   const RepackedWeight& weight);
  /// Into a dense tensor whose rows have `pitch` elements.
  void copy(const Context& context, const TensorView& source, const TensorView& destination,
            int64_t pitch);

  Target target_;
  CompileOptions options_;
  Compiler compiler_;
  Machine machine_;
  carver::OperatorTiles tiles_;
  Recordings recordings_;
  mutable std::mutex mutex_;
  std::map<Key, CompiledFunction> kernels_;
};

}  // namespace smalti::ops
