// Convolution on a CPU: a product whose rows are pixels. A row of the window is one run of memory,
// unless it is dilated. Strips are gathered from the images, or if each lies in one line of pixels,
// read in place.
#pragma once

#include "programs/cpu_block.h"
#include "programs/epilogue.h"

namespace smalti::programs {

/// (images, filters of (filters, runs, a run's length), result of (pixels, filters), [bias], the
/// window, the BlockSizes). The window is the result's side, the stride, the padding and the
/// distance between runs, down the image; then the runs in a row of the window.
///
/// If the tiles copy a, the images are (batch, height, width × channels), and the same four numbers
/// follow for across, the last three in elements. Else they are a view of (batch, height, runs in a
/// row, the result's width, a run's length), whose padding across is in memory.
///
/// Each run takes whole steps of the tiles. With `is_ragged`, the last may reach past its end.
PrimFunc cpu_convolution(DataType type, const Epilogue& epilogue, const CpuTiles& tiles,
                         bool is_ragged);

}  // namespace smalti::programs
