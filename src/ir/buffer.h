// Buffers, and the rectangular regions of them that tile operations act on.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "ir/error.h"
#include "ir/expr.h"

namespace smalti {

using Shape = std::vector<int64_t>;

int64_t product(const Shape& shape);

enum class Scope : uint8_t {
  Global,    ///< A tensor: visible to every block. The only scope with dynamic sizes.
  Shared,    ///< One for a block.
  Fragment,  ///< One for a block, spread over the registers of its threads.
  Local,     ///< One for each thread. A variable is a Local of shape (1,).
  Parameter  ///< In lowered GPU code: a tensor map that is passed to the kernel.
};

std::string_view scope_name(Scope scope);

struct BufferNode {
  std::string name;  ///< Need not be unique.
  DataType type;
  Scope scope = Scope::Global;
  std::vector<Expr> shape;
  /// In elements, for a strided tensor. Empty means dense and row-major.
  std::vector<Expr> strides;
  /// For a view: the buffer whose bytes it shares, from the first on. Never itself a view.
  Buffer base;
  /// For an array of mbarriers (uint64, shared): how many arrivals complete a phase of each.
  std::vector<int> arrivals;
  SourceLocation location;
  uint64_t id = 0;  ///< Set by `make_buffer`.

  int rank() const { return static_cast<int>(shape.size()); }
};

Buffer make_buffer(BufferNode node);
Buffer make_tile(std::string name, DataType type, Scope scope, const Shape& shape,
                 SourceLocation location = {});
/// A dense view of the bytes of `buffer`.
Buffer make_view(const Buffer& buffer, DataType type, std::vector<Expr> shape);

/// The buffer that owns the bytes: a view's base, or else the buffer itself.
inline const Buffer& storage_of(const Buffer& buffer) {
  return buffer->base ? buffer->base : buffer;
}
/// The shape of a buffer whose sizes are all constants.
Shape static_shape(const Buffer& buffer);
/// The declared strides or the row-major ones, as int64 expressions.
std::vector<Expr> strides_of(const Buffer& buffer);

struct BufferOrder {
  bool operator()(const Buffer& a, const Buffer& b) const { return a->id < b->id; }
};
template <typename Value>
using BufferMap = std::map<Buffer, Value, BufferOrder>;
using BufferSet = std::set<Buffer, BufferOrder>;

/// A box of a buffer. It may reach outside a Global buffer, and no other.
struct Region {
  Expr origin;    ///< The Address of its first element.
  Shape extents;  ///< One for each axis of the buffer.

  static Region whole(const Buffer& buffer);

  const Buffer& buffer() const { return origin->buffer; }
  Scope scope() const { return buffer()->scope; }
  DataType type() const { return buffer()->type; }
  bool is_whole() const;
  /// The axes whose extent is not 1, and their extents.
  std::vector<int> long_axes() const;
  Shape long_extents() const;
  /// The Address of the element at `offsets` from the origin, one for each axis.
  Expr at(const std::vector<Expr>& offsets) const;
  /// The same, with one offset for each long axis.
  Expr at_long(const std::vector<Expr>& offsets) const;
  /// The same for a matrix on the last two axes, which may be stored transposed.
  Expr at(const Expr& row, const Expr& column, bool transposed) const;
  /// The part that is `extent` long on `axis`, from `offset` on.
  Region slice(int axis, const Expr& offset, int64_t extent) const;
};

}  // namespace smalti
