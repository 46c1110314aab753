// A load through a descriptor of the program's puts bytes where the hardware's swizzle says,
// whatever the tile's layout. So the two must agree, unless the tile is row-major, and the program
// then finds its elements itself.
#include <fmt/format.h>

#include <algorithm>

#include "cuda/passes.h"
#include "cuda/tiles/shared_tiles.h"
#include "ir/walk.h"

namespace smalti::cuda {

void check_described_loads(Lowering& state) {
  visit(state.kernel.body, [&](const Stmt& stmt) {
    const Issue* load = as_issue(stmt, Meaning::TensorLoad);
    if (load == nullptr) return;
    const Buffer& tile = storage_of(load->operands[0]->buffer);
    const auto map = std::ranges::find(state.kernel.launch.tensor_maps, load->operands[1]->buffer,
                                       &TensorMap::handle);
    const Layout& layout = state.layout(tile);
    const int width = swizzle_width(layout, tile->type);
    const bool is_plain = layout == Layout::local(layout.shape());
    if (width == 0 ? is_plain && (map->swizzle_bytes == 0 || layout.rank() == 1)
                   : width == map->swizzle_bytes) {
      return;
    }
    throw CompileError(
        stmt.location(),
        fmt::format("the descriptor swizzles {} bytes, and the layout of {} swizzles {}",
                    map->swizzle_bytes, tile->name, width),
        "Give the tile that swizzle with T.annotate_layout, and make no view of it. T.tma_copy "
        "makes a descriptor that suits any tile.");
  });
}

}  // namespace smalti::cuda
