// Convolution: its arguments' checks, and the kernels that each call launches.
#include <algorithm>
#include <numeric>

#include "ops/factors.h"

namespace smalti::ops {
namespace {

constexpr int64_t kLargestStep = 1 << 12;
constexpr int64_t kThinRowBytes = 128;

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

  TensorView images = x;
  TensorView filters = w;
  const int64_t piece = kGpuAlignment / x.type.bytes();
  const int64_t few = round_up(x.shape[3], piece / std::gcd(piece, window.stride[1]));
  if (has_gpu_programs() && !x.is_empty() && window.dilation[1] == 1 && kind.taps[1] > 1 &&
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
