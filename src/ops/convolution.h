// Convolution of images with their channels last, as a matrix product whose rows are pixels.
#pragma once

#include <array>

#include "carver/hints.h"
#include "ops/epilogue.h"

namespace smalti::ops {

/// Each pair is (down, across).
struct Window {
  std::array<int64_t, 2> stride{1, 1};
  std::array<int64_t, 2> padding{0, 0};
  std::array<int64_t, 2> dilation{1, 1};
};

struct ConvolutionKind {
  DataType type;
  Epilogue epilogue;
  Window window;
  std::array<int64_t, 2> taps{1, 1};
  int64_t channels = 0;
  int64_t column_multiple = 1;  ///< Divides the number of filters.
  /// Above 0, a tile's rows are runs of this many images at one pixel each, which TMA can load
  /// whatever the window. Else they are the batch's pixels in order, and are gathered.
  int64_t images = 0;

  Shape code() const;
};

/// The places of a window along an axis.
inline Expr window_places(const Expr& size, const ConvolutionKind& kind, int axis) {
  const Window& window = kind.window;
  const int64_t reach = (kind.taps[axis] - 1) * window.dilation[axis] + 1;
  return (size + (2 * window.padding[axis] - reach)) / window.stride[axis] + 1;
}

/// (images, filters, result of (batch, pixels, filters), [bias])
Function convolution(const ConvolutionKind& kind, const carver::Config& tiles);

/// (images, result, columns before the first): copies rows of pixels into a tensor with more pixels
/// and channels, which are zero.
Function pad_pixels(DataType type, int64_t channels, int64_t padded_channels);

}  // namespace smalti::ops
