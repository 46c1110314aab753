// The builder's tile operations.
#include <fmt/format.h>

#include <algorithm>

#include "ir/builder.h"
#include "ir/printer.h"

namespace smalti {
namespace {

bool is_empty(const Slice& slice) {
  return std::any_of(slice.extents.begin(), slice.extents.end(),
                     [](const Expr& extent) { return extent.is_int(0); });
}

bool is_local(const Slice& slice) { return slice.buffer()->scope == Scope::Local; }

/// Whether the shorter operand of a copy names all that is copied, as far as its tensor reaches.
Expr is_whole(const Shortfall& shortfall, const Slice& source, const Slice& destination) {
  const Slice& shorter = shortfall.of_source ? source : destination;
  const std::vector<int> axes = shorter.long_axes();
  Expr whole = bool_constant(true);
  for (size_t i = 0; i < axes.size(); ++i) {
    if (!shortfall.limits[i].defined()) continue;
    const Expr room = shorter.buffer()->shape[axes[i]] - shorter.origin.arg(axes[i]);
    whole = whole && minimum(shorter.extents[axes[i]], room) <= shortfall.limits[i];
  }
  return whole;
}

/// Cuts the slice down to the limits, if they and its own extents are constants.
bool shorten(Slice& slice, const Shortfall& shortfall) {
  const std::vector<int> axes = slice.long_axes();
  for (size_t i = 0; i < axes.size(); ++i) {
    const Expr& limit = shortfall.limits[i];
    if (!limit.defined()) continue;
    if (!limit.as_int() || !slice.extents[axes[i]].as_int()) return false;
    slice.extents[axes[i]] = limit;
  }
  slice.form = Slice::Form::Box;
  return true;
}

/// The rows and columns of a gemm operand, as it is multiplied.
std::pair<int64_t, int64_t> matrix_shape(const Region& region, bool transposed) {
  const int64_t rows = region.extents[region.extents.size() - 2];
  const int64_t columns = region.extents.back();
  return transposed ? std::pair(columns, rows) : std::pair(rows, columns);
}

}  // namespace

void Builder::check_collective(const std::string& operation) const {
  if (innermost({BlockKind::Parallel}) != nullptr) {
    fail(operation + " needs all the threads together, and stands inside T.Parallel",
         "Move it out of the loop, or make the loop T.serial.");
  }
}

void Builder::check_inside(const Slice& slice) const {
  const Buffer& buffer = slice.buffer();
  if (buffer->scope == Scope::Global) return;
  for (int axis = 0; axis < buffer->rank(); ++axis) {
    const int64_t size = buffer->shape[axis].as_int().value_or(0);
    const int64_t first = slice.origin.arg(axis).as_int().value_or(0);
    const int64_t extent = slice.extents[axis].as_int().value_or(1);
    if (first < 0 || extent > size - first) {
      fail(
          fmt::format("elements {} to {} of axis {} lie outside {}", first, first + (extent - 1),
                      axis, Slice(buffer).describe()),
          "Only a tensor may be read or written past its end. Shrink the slice, or grow the tile.");
    }
  }
}

Region Builder::static_region(const std::string& operation, const Slice& slice) const {
  if (!slice.is_static() || is_empty(slice)) {
    fail(fmt::format("{} needs constant extents above zero, and was given {}", operation,
                     slice.describe()),
         "Use a whole tile, and fill the part that should not count with a neutral value.");
  }
  if (is_local(slice)) {
    fail(fmt::format("{} works on shared tiles and fragments, and {} is local to a thread",
                     operation, slice.buffer()->name),
         "Allocate it with T.alloc_fragment, or write a T.serial loop.");
  }
  check_collective(operation);
  check_inside(slice);
  return slice.region();
}

int Builder::axis_of(const Slice& slice, int axis) const {
  const int rank = slice.buffer()->rank();
  if (axis < -rank || axis >= rank) {
    fail(fmt::format("dim is {}, and {} has {} axes", axis, slice.describe(), rank));
  }
  return axis < 0 ? axis + rank : axis;
}

void Builder::for_each_element(const Slice& slice, bool in_one_thread,
                               const std::function<void(const Indices&)>& body) {
  const Indices extents = slice.long_extents();
  if (!in_one_thread) return parallel(extents.empty() ? Indices{1} : extents, body);
  Indices offsets;
  for (const Expr& extent : extents) offsets.push_back(begin_loop("i", {.stop = extent}));
  body(offsets);
  for (size_t axis = 0; axis < extents.size(); ++axis) end();
}

void Builder::copy(Slice source, Slice destination, const CopyOptions& options) {
  if (options.combine) check_atomic(*options.combine, destination.buffer());
  if (source.form == Slice::Form::Point && destination.form == Slice::Form::Point) {
    return move_element(load(source.origin), destination.origin, options);
  }
  const std::string written = source.describe() + " to " + destination.describe();
  Shortfall shortfall;
  try {
    shortfall = pair_slices(options.combine ? "an atomic" : "T.copy", source, destination);
  } catch (const CompileError& error) {
    fail(error.cause(), error.way_out());
  }
  if (shortfall.differs) note("the copy from " + written + " joins different shapes", true);
  if (is_empty(source)) return;
  if (!shortfall.exists()) return copy_whole(source, destination, options);
  if (options.path == CopyPath::Async || options.path == CopyPath::TensorMap) {
    const Expr whole = is_whole(shortfall, source, destination);
    const std::string cause = "an asynchronous copy from " + written + " leaves the shorter slice";
    if (whole.is_int(0)) fail(cause, "Give both the same extents, or use T.copy.");
    require(whole, cause);
    return copy_whole(source, destination, options);
  }
  copy_clipped(source, destination, shortfall, options);
}

void Builder::copy_whole(const Slice& source, const Slice& destination,
                         const CopyOptions& options) {
  check_inside(source);
  check_inside(destination);
  if (source.is_static()) {
    return emit(Copy{.source = source.region(),
                     .destination = destination.region(),
                     .combine = options.combine,
                     .path = options.path,
                     .barrier = options.barrier,
                     .eviction = options.eviction});
  }
  if (options.path == CopyPath::Async || options.path == CopyPath::TensorMap) {
    static_region("an asynchronous copy", source);
  }
  copy_elements(source, destination, {}, options);
}

void Builder::copy_clipped(const Slice& source, const Slice& destination,
                           const Shortfall& shortfall, const CopyOptions& options) {
  const Slice& shorter = shortfall.of_source ? source : destination;
  check_inside(shortfall.of_source ? destination : source);
  if (!shortfall.of_source) {
    Slice from = source;
    Slice to = destination;
    if (shorten(from, shortfall) && shorten(to, shortfall)) return copy(from, to, options);
  }
  const auto by_elements = [&] { copy_elements(source, destination, shortfall, options); };
  // Only a tensor may be named past its end, and only a copy of the block has a faster way.
  if (shorter.buffer()->scope != Scope::Global || !source.is_static() || is_local(source) ||
      is_local(destination) || innermost({BlockKind::Parallel}) != nullptr ||
      storage_of(source.buffer()) == storage_of(destination.buffer())) {
    return by_elements();
  }
  const Expr whole = let("is_whole", is_whole(shortfall, source, destination));
  if (!shortfall.of_source || options.combine)
    return when(
        whole, [&] { copy_whole(source, destination, options); }, by_elements);
  // A load stays one statement, which a pipeline can run ahead.
  copy_whole(source, destination, options);
  when(!whole, [&] {
    for_each_element(destination, false, [&](const Indices& offsets) {
      when(!shortfall.names(offsets),
           [&] { store(destination.at_long(offsets), kernel().safe_value(source.buffer())); });
    });
  });
}

void Builder::copy_elements(const Slice& source, const Slice& destination,
                            const Shortfall& shortfall, const CopyOptions& options) {
  if (storage_of(source.buffer()) == storage_of(destination.buffer())) {
    fail(fmt::format("a copy within {} needs constant extents, since its two sides may overlap",
                     source.buffer()->name),
         "Copy through a tile, or write a T.Parallel loop if they do not overlap.");
  }
  for_each_element(source, is_local(source) || is_local(destination), [&](const Indices& offsets) {
    const Expr named = shortfall.names(offsets);
    const Expr value = load(source.at_long(offsets));
    const Expr target = destination.at_long(offsets);
    if (shortfall.of_source && !options.combine)
      return store(target, select(named, value, kernel().safe_value(source.buffer())));
    const auto move = [&] { move_element(value, target, options); };
    named.is_int(1) ? move() : when(named, move);
  });
}

void Builder::move_element(const Expr& value, const Expr& target, const CopyOptions& options) {
  options.combine ? void(atomic(*options.combine, target, value)) : store(target, value);
}

void Builder::fill(const Slice& destination, const Expr& value) {
  if (is_empty(destination)) return;
  check_inside(destination);
  const Expr converted = cast(destination.buffer()->type, value);
  const Expr fixed = value->reads_memory ? let("value", converted) : converted;
  if (destination.is_static()) return emit(Fill{destination.region(), fixed});
  for_each_element(destination, is_local(destination),
                   [&](const Indices& offsets) { store(destination.at_long(offsets), fixed); });
}

void Builder::check_metadata(const Gemm& gemm, int64_t rows, int64_t columns) const {
  const DataType kept = gemm.a.type();
  const DataType word = gemm.metadata.type();
  if ((kept.bits != 8 && kept.bits != 16 && kept.bits != 32) || !word.is_integer() ||
      word.bits < 8) {
    fail(fmt::format("T.gemm_sp cannot take {} with metadata of {}", kept.name(), word.name()),
         "The matrix has elements of 8, 16 or 32 bits, and the metadata is integers.");
  }
  const int64_t factor = word.bits / 4 * gemm.sparse_group();
  const auto [own_rows, words] = matrix_shape(gemm.metadata, gemm.transpose_metadata);
  if (own_rows != rows || words * factor != columns) {
    fail(fmt::format("the metadata of T.gemm_sp is {}×{}, and the dense matrix is {}×{}", own_rows,
                     words, rows, columns),
         fmt::format("Each {} describes {} elements of a row.", word.name(), factor));
  }
}

void Builder::gemm(const Slice& a, const Slice& b, const Slice& c, const GemmOptions& options) {
  const auto matrix = [&](const Slice& slice) {
    Region region = static_region("T.gemm", slice);
    const Shape& extents = region.extents;
    if (slice.form == Slice::Form::Point || extents.size() < 2 ||
        product(extents) != extents.back() * extents[extents.size() - 2]) {
      fail(fmt::format("T.gemm needs matrices, and was given {}", slice.describe()),
           "Slice the last two axes, as in tile[stage, :, :]; any before them have extent 1.");
    }
    return region;
  };
  const Gemm op{.a = matrix(a),
                .b = matrix(b),
                .c = matrix(c),
                .transpose_a = options.transpose_a,
                .transpose_b = options.transpose_b,
                .clear = cast(kBool, options.clear),
                .policy = options.policy,
                .self_timed = options.self_timed,
                .metadata = options.metadata ? matrix(*options.metadata) : Region{},
                .transpose_metadata = options.transpose_metadata};
  const auto [m, kept] = matrix_shape(op.a, op.transpose_a);
  const int64_t k = op.is_sparse() ? 2 * kept : kept;
  if (op.is_sparse()) check_metadata(op, m, k);
  const auto [rows, n] = matrix_shape(op.b, op.transpose_b);
  if (k != rows || m != op.m() || n != op.n()) {
    fail(
        fmt::format("T.gemm cannot multiply {}{} by {}{} into {}", a.describe(),
                    op.transpose_a ? " transposed" : "", b.describe(),
                    op.transpose_b ? " transposed" : "", c.describe()),
        "The shapes are (M, K), (K, N) and (M, N); transpose_A and transpose_B swap an operand's.");
  }
  const DataType left = op.a.type();
  const DataType right = op.b.type();
  const bool mixable = left.bits <= 8 && right.bits <= 8 && left.is_float() == right.is_float();
  if ((left != right && !mixable) || left.is_bool() || right.is_bool()) {
    fail(fmt::format("T.gemm cannot multiply {} ({}) by {} ({})", a.buffer()->name, left.name(),
                     b.buffer()->name, right.name()),
         "Give both the same numeric type: T.copy casts.");
  }
  const DataType sum = op.c.type();
  if (sum.is_float() != left.is_float() || sum.bits < (sum.is_float() ? 16 : 32)) {
    fail(fmt::format("T.gemm cannot sum products of {} in {} ({})", left.name(), c.buffer()->name,
                     sum.name()),
         left.is_float() ? "Make it float32." : "Make it int32.");
  }
  if (same(op.c.origin, op.a.origin) || same(op.c.origin, op.b.origin)) {
    fail(fmt::format("T.gemm writes {} while it reads it", c.buffer()->name),
         "Copy the operand to a tile of its own.");
  }
  emit(op);
}

void Builder::reduce(Op op, const Slice& source, const Slice& destination,
                     const ReduceOptions& options) {
  const Region from = static_region("a reduction", source);
  const Region to = static_region("a reduction", destination);
  const int axis = axis_of(source, options.axis);
  if (from.slice(axis, 0, 1).long_extents() != to.long_extents()) {
    Shape left = from.extents;
    left.erase(left.begin() + axis);
    fail(fmt::format("reducing axis {} of {} gives {} elements, and the destination is {}", axis,
                     source.describe(), left.empty() ? "1" : shape_text(left),
                     destination.describe()),
         "The destination has the source's shape, with that axis left out or of extent 1.");
  }
  if (op >= Op::BitAnd && (from.type().is_float() || to.type().is_float())) {
    fail("a bitwise reduction needs integers", "Use T.view to get at the bits of floats.");
  }
  emit(Reduce{from, to, axis, {op, options.propagate_nan}, options.absolute, options.clear});
}

void Builder::scan(Op op, Slice source, Slice destination, int axis, bool reverse) {
  const std::string written = source.describe() + " into " + destination.describe();
  try {
    if (const Shortfall found = pair_slices("a scan", source, destination);
        found.differs || found.exists()) {
      throw CompileError({}, "a scan of " + written + ": the shapes differ");
    }
  } catch (const CompileError& error) {
    fail(error.cause(), "Give the destination the source's shape.");
  }
  if (op >= Op::BitAnd &&
      (source.buffer()->type.is_float() || destination.buffer()->type.is_float())) {
    fail("a bitwise scan needs integers", "Use T.view to get at the bits of floats.");
  }
  emit(Scan{static_region("a scan", source),
            static_region("a scan", destination),
            axis_of(source, axis),
            {op},
            reverse});
}

void Builder::print_tile(const std::string& text, const Slice& tile) {
  check_inside(tile);
  const auto print_all = [&](bool in_one_thread) {
    for_each_element(tile, in_one_thread, [&](const Indices& offsets) {
      const Expr element = tile.at_long(offsets);
      Indices values = element->args;
      values.push_back(load(element));
      print(text, values);
    });
  };
  if (is_local(tile) || innermost({BlockKind::Parallel}) != nullptr) return print_all(true);
  if (tile.buffer()->scope == Scope::Fragment) return print_all(false);
  when(eq(kernel().thread, threads().first), [&] { print_all(true); });
}

}  // namespace smalti
