#include "cuda/pipeline/tensor_copy.h"

#include <fmt/format.h>

#include <algorithm>

#include "cuda/tiles/shared_tiles.h"
#include "ir/limits.h"

namespace smalti::cuda {
namespace {

constexpr int64_t kLongestBox = 256;
constexpr int64_t kMostBoxes = 64;
constexpr int kTileAlignment = 128;

bool is_aligned(const Expr& elements, DataType type, int64_t bytes, const Analyzer& analyzer) {
  return analyzer.divisor(analyzer.simplify(elements)) * type.bytes() % bytes == 0;
}

const char* tensor_obstacle(const Lowering& state, const Region& tensor, const Analyzer& analyzer,
                            bool is_demanded) {
  const Buffer& buffer = tensor.buffer();
  if (!state.machine.offers(Meaning::TensorLoad) || !state.options.tensor_maps)
    return "TMA is not available";
  if (buffer->rank() < 1 || buffer->rank() > 5) return "TMA takes one to five axes";
  const std::vector<Expr> strides = strides_of(buffer);
  if (tensor.extents.back() == 1 || !analyzer.simplify(strides.back()).is_int(1)) {
    return "its rows are not contiguous";
  }
  for (int axis = 0; axis < buffer->rank(); ++axis) {
    const Interval size = analyzer.bounds(buffer->shape[axis]);
    // A call is refused if an int32 size of its tensors passes the limit.
    const bool is_checked = !buffer->base && buffer->shape[axis].type() == kInt32;
    if ((size.high > kInt32SizeLimit && !is_checked) || size.high < 1)
      return "an axis may be too long for TMA";
    const Expr& step = axis + 1 < buffer->rank() ? strides[axis] : tensor.origin.arg(axis);
    if (strides[axis].as_int().value_or(0) < 0) return "a stride is negative";
    const bool is_promised =
        is_demanded && axis + 1 == buffer->rank() && !analyzer.simplify(step).as_int();
    if (!is_promised && !is_aligned(step, buffer->type, kVectorBytes, analyzer)) {
      return "its rows may not start on 16 bytes";
    }
  }
  return nullptr;
}

/// The longest box on each long axis that is contiguous in the tile's layout.
Shape box_in(const Layout& layout, const Region& tile, const Analyzer& analyzer) {
  const std::vector<int> axes = tile.long_axes();
  Shape box(axes.size(), 1);
  size_t next = axes.size();
  for (const Digit& digit : layout.slots()) {
    if (next == 0 || digit.axis != axes[next - 1] || digit.stride != 1) break;
    const bool wraps = digit.extent < layout.shape()[digit.axis];
    const int64_t start = wraps ? analyzer.divisor(tile.origin.arg(digit.axis)) : 0;
    int64_t& length = box[--next];
    length = std::min(digit.extent, kLongestBox);
    while (tile.extents[digit.axis] % length != 0 || start % length != 0 ||
           (wraps && digit.extent % length != 0)) {
      --length;
    }
    if (length != digit.extent) break;
  }
  return box;
}

Shape box_counts(const TensorCopy& copy) {
  Shape counts = copy.tile.long_extents();
  for (size_t axis = 0; axis < counts.size(); ++axis) counts[axis] /= copy.box[axis];
  return counts;
}

/// Where box number `turn` starts, on each long axis.
std::vector<Expr> box_offsets(const TensorCopy& copy, const Expr& turn) {
  std::vector<Expr> offsets = Layout::local(box_counts(copy)).index(0, turn);
  for (size_t axis = 0; axis < offsets.size(); ++axis)
    offsets[axis] = offsets[axis] * copy.box[axis];
  return offsets;
}

bool fits_tile(const Lowering& state, const TensorCopy& copy, const Analyzer& analyzer) {
  const DataType type = copy.tile.type();
  const int width = copy.map.swizzle_bytes;
  const int64_t row = copy.box.back() * type.bytes();
  const int64_t boxes = product(box_counts(copy));
  if ((width != 0 ? row != width : row % kVectorBytes != 0) || boxes > kMostBoxes) return false;
  for (int64_t turn = 0; turn < boxes; ++turn) {
    const Expr start = memory_offset(state, copy.tile.at_long(box_offsets(copy, turn)));
    if (!is_aligned(start, type, std::max(kTileAlignment, 8 * width), analyzer)) return false;
  }
  return true;
}

Buffer map_handle(Lowering& state, const TensorMap& wanted) {
  std::vector<TensorMap>& maps = state.kernel.launch.tensor_maps;
  if (const auto found = std::ranges::find(maps, wanted); found != maps.end()) return found->handle;
  TensorMap& map = maps.emplace_back(wanted);
  map.handle = make_tile(wanted.tensor->name + "_map", kUInt8, Scope::Parameter, {128});
  return map.handle;
}

}  // namespace

std::optional<TensorCopy> plan_tensor_copy(const Lowering& state, const Region& tensor,
                                           const Region& tile, const Analyzer& analyzer,
                                           std::string* obstacle, bool is_demanded) {
  const auto refuse = [&](const char* reason) {
    if (obstacle != nullptr) *obstacle = reason;
    return std::nullopt;
  };
  if (const char* reason = tensor_obstacle(state, tensor, analyzer, is_demanded))
    return refuse(reason);
  const Buffer& buffer = tensor.buffer();
  if (tile.type() != buffer->type || buffer->type != storage_of(buffer)->type) {
    return refuse("it changes the type");
  }
  if (!state.has_layout(tile.buffer())) return refuse("the tile is a view");
  const Layout& layout = state.layout(tile.buffer());
  TensorCopy copy{tensor, tile, {.tensor = storage_of(buffer)}, box_in(layout, tile, analyzer)};
  copy.map.swizzle_bytes = swizzle_width(layout, buffer->type);
  if ((copy.map.swizzle_bytes == 0 && layout.swizzle().bits != 0) ||
      !fits_tile(state, copy, analyzer)) {
    return refuse("the tile's rows do not make aligned boxes");
  }
  const std::vector<Expr> strides = strides_of(buffer);
  size_t long_axis = copy.box.size();
  for (int axis = buffer->rank() - 1; axis >= 0; --axis) {
    copy.map.sizes.push_back(buffer->shape[axis]);
    copy.map.box.push_back(tensor.extents[axis] == 1 ? 1 : copy.box[--long_axis]);
    if (axis + 1 < buffer->rank())
      copy.map.stride_bytes.push_back(strides[axis] * buffer->type.bytes());
  }
  return copy;
}

Block issue_tensor_copy(Lowering& state, const TensorCopy& copy, const std::string& family,
                        const std::vector<Expr>& operands, const SourceLocation& location) {
  const Expr map = address(map_handle(state, copy.map), {0});
  return unrolled(location, "box", product(box_counts(copy)), [&](const Expr& turn) -> Block {
    const std::vector<Expr> offsets = box_offsets(copy, turn);
    std::vector<Expr> all{copy.tile.at_long(offsets), map};
    all.insert(all.end(), operands.begin(), operands.end());
    const std::vector<Expr> corner = copy.tensor.at_long(offsets)->args;
    for (auto index = corner.rbegin(); index != corner.rend(); ++index) {
      // A coordinate has 32 bits. One that is clamped is still outside the tensor.
      all.push_back(index->type() == kInt32
                        ? *index
                        : minimum(maximum(*index, -kInt32SizeLimit), kInt32SizeLimit));
    }
    return {issue(location, fmt::format("tma.{}.{}d", family, corner.size()), all)};
  });
}

}  // namespace smalti::cuda
