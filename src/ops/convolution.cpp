// Convolution: its arguments' checks, and the kernels that each call launches.
#include <algorithm>
#include <numeric>

#include "carver/cpu_blocks.h"
#include "ops/factors.h"
#include "programs/cpu_convolution.h"

namespace smalti::ops {
namespace {

constexpr int64_t kLargestStep = 1 << 12;
constexpr int64_t kThinRowBytes = 128;
constexpr int64_t kFiltersForCopy = 64;

bool is_within(const std::array<int64_t, 2>& pair, int64_t least) {
  return std::ranges::min(pair) >= least && std::ranges::max(pair) <= kLargestStep;
}

/// The longest run of images that pads the batch by little.
int64_t images_in_a_run(int64_t batch) {
  for (const int64_t run : {64, 32, 16}) {
    if (round_up(batch, run) * 8 <= batch * 9) return run;
  }
  return batch >= 10 ? 16 : 0;
}

}  // namespace

TensorView Operators::padded_pixels(const Context& context, const TensorView& images, int64_t width,
                                    int64_t channels, int64_t before) {
  const int64_t rows = images.shape[0] * images.shape[1];
  const TensorView source =
      reshaped(dense(context, images), {rows, images.shape[2], images.shape[3]});
  const TensorView padded = context.allocate({rows, width, channels}, images.type);
  const Key key{"pad_pixels", {code_of(images.type), images.shape[3], channels}};
  launch(context,
         kernel(key,
                [&] {
                  return programs::pad_pixels(outer_type(images.type), images.shape[3], channels);
                }),
         {source, padded}, {Scalar::from_int(kInt32, before)});
  return reshaped(padded, {images.shape[0], images.shape[1], width, channels});
}

TensorView Operators::cpu_conv2d(const Context& context, const TensorView& x, const TensorView& w,
                                 const ConvolutionKind& kind, const Shape& shape,
                                 const ProductOptions& options) {
  const int64_t channels = kind.channels;
  const Shape flat = with_rank(shape, 2);
  const auto& [stride, padding, dilation] = kind.window;
  const int64_t across = dilation[1] == 1 ? 1 : kind.taps[1];
  const int64_t runs = kind.taps[0] * across;
  const int64_t length = kind.taps[1] / across * channels;
  const TensorView filters = reshaped(dense(context, w), {flat[1], runs, length});
  const int64_t step = carver::step_along_run(machine_, kind.type, length);
  // Images are read in place only with their padding in memory, and many filters pay for that copy.
  const bool may_stay = length % step == 0 && !x.is_empty() &&
                        (padding[1] == 0 || flat[1] >= kFiltersForCopy * stride[0] * stride[1]);
  const carver::CpuProblem problem{.kind = {kind.type, false, true, kind.epilogue.result},
                                   .m = flat[0],
                                   .n = flat[1],
                                   .k = runs * round_up(length, step),
                                   .source = carver::CpuSource::Images,
                                   .step = step,
                                   .line = may_stay ? shape[2] : 0};
  const programs::CpuTiles tiles = packed_tiles(machine_, problem, false);
  const carver::CpuBlocks blocks = packed_blocks(machine_, problem, tiles);
  Shape scalars{shape[1], stride[0], padding[0], dilation[0], across};
  TensorView images;
  if (tiles.copies_a) {
    images = reshaped(dense(context, x), {x.shape[0], x.shape[1], x.shape[2] * channels});
    scalars.insert(scalars.end(),
                   {shape[2], stride[1] * channels, padding[1] * channels, dilation[1] * channels});
  } else {
    const int64_t width = x.shape[2] + 2 * padding[1];
    images =
        padding[1] > 0 ? padded_pixels(context, x, width, channels, padding[1]) : dense(context, x);
    images = reshaped(images, {x.shape[0], x.shape[1], across, shape[2], length});
    const Shape strides{x.shape[1] * width * channels, width * channels, dilation[1] * channels,
                        stride[1] * channels};
    std::ranges::copy(strides, images.strides.begin());
  }
  scalars.insert(scalars.end(), {blocks.rows, blocks.columns, blocks.steps});
  const bool is_ragged = length % step != 0;
  Key key{"convolution", carver::code_of(tiles)};
  key.second.insert(key.second.end(),
                    {code_of(kind.type), code_of(kind.epilogue), code_of(is_ragged)});
  return launch_with_epilogue(
      context,
      kernel(key,
             [&] { return programs::cpu_convolution(kind.type, kind.epilogue, tiles, is_ragged); }),
      {images, filters}, shape, flat, kind.epilogue, options, {}, as_scalars(scalars));
}

TensorView Operators::conv2d(const Context& context, const TensorView& x, const TensorView& w,
                             const Window& window, const ProductOptions& options) {
  const Checks checks("conv2d", target_.device(), {{"x", &x}, {"w", &w}});
  checks.require_float(x);
  checks.require(x.type == w.type, "x and w must have one type");
  checks.require(x.rank == 4 && w.rank == 4 && x.shape[3] == w.shape[3],
                 "x must be (batch, height, width, channels), and w (filters, height, width, "
                 "channels)");
  checks.require(w.shape[1] * w.shape[2] * w.shape[3] > 0, "a filter must not be empty");
  checks.require(
      is_within(window.stride, 1) && is_within(window.dilation, 1) && is_within(window.padding, 0),
      "stride and dilation must be from 1 to 4096, and padding from 0 to 4096");
  ConvolutionKind kind{outer_type(x.type),
                       epilogue_of(checks, x, w.shape[0], options),
                       window,
                       {w.shape[1], w.shape[2]},
                       x.shape[3]};
  const auto places = [&](int axis) {
    return floor_div(x.shape[1 + axis] + kind.slack(axis), window.stride[axis]) + 1;
  };
  const Shape shape{x.shape[0], places(0), places(1), w.shape[0]};
  checks.require(shape[1] > 0 && shape[2] > 0, "a filter must fit in the padded image");
  checks.require(shape[0] * shape[1] * shape[2] < kInt32SizeLimit, "there are too many pixels");
  if (product(shape) == 0) return context.allocate(shape, inner_type(kind.epilogue.result));

  const bool is_pointwise = kind.taps == std::array<int64_t, 2>{1, 1} &&
                            window.stride == kind.taps && window.padding == Window{}.padding;
  if (is_pointwise) {
    const TensorView filters = transposed(usable(context, w, 2));
    return multiply(context, factors_of(context, checks, x, filters, nullptr, {}), kind.epilogue,
                    options);
  }

  if (!has_gpu_programs()) {
    checks.require((x.shape[2] + 3 * kLargestStep) * x.shape[3] < kInt32SizeLimit,
                   "a row of an image is too long");
    return cpu_conv2d(context, x, w, kind, shape, options);
  }

  TensorView images = x;
  TensorView filters = w;
  const int64_t piece = kGpuAlignment / x.type.bytes();
  const int64_t few = round_up(x.shape[3], piece / std::gcd(piece, window.stride[1]));
  if (!x.is_empty() && window.dilation[1] == 1 && kind.taps[1] > 1 &&
      kind.taps[1] * few * x.type.bytes() <= kThinRowBytes) {
    // With so few channels, a row of taps becomes the channels of one tap, in overlapping views.
    const int64_t width = round_up(x.shape[2] + 2 * window.padding[1], piece);
    images = padded_pixels(context, x, width, few, window.padding[1]);
    filters = padded_pixels(context, w, round_up(kind.taps[1], piece), few, 0);
    images.shape[2] = shape[2];
    images.strides[2] *= window.stride[1];
    filters.shape[2] = 1;
    images.shape[3] = filters.shape[3] = kind.channels = kind.taps[1] * few;
    kind.taps[1] = kind.window.stride[1] = 1;
    kind.window.padding[1] = 0;
  } else {
    filters = aligned(context, dense(context, w), 4);
  }
  // Taps lie evenly, row after row.
  if (kind.taps[1] > 1) filters.strides[1] = filters.strides[2];
  filters.shape[1] *= kind.taps[1];
  filters.shape[2] = filters.shape[3];
  filters.strides[2] = 1;
  filters.rank = 3;
  kind.column_multiple = column_multiple(shape[3], inner_type(kind.epilogue.result));
  kind.images = machine_.offers(Meaning::AsyncMultiplyAccumulate) && x.type.bits == 16
                    ? images_in_a_run(shape[0])
                    : 0;
  const carver::Config tiles = tiles_.convolution(kind, shape);
  Key key{"convolution", code_of(kind)};
  key.second.insert(key.second.end(), {tiles.m, tiles.n, tiles.k, tiles.threads, tiles.stages});
  return launch_with_epilogue(
      context, kernel(key, [&] { return programs::convolution(kind, tiles_of(tiles)); }),
      {aligned(context, images, 4), filters}, shape, {shape[0], shape[1] * shape[2], shape[3]},
      kind.epilogue, options);
}

}  // namespace smalti::ops
