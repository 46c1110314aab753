// The builder's declarations, and its statements of one thread.
#include "ir/builder.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "ir/limits.h"
#include "ir/names.h"
#include "ir/printer.h"
#include "ir/returns.h"
#include "ir/walk.h"

namespace smalti {
namespace {

/// Larger definitions stay folded, so that `expand` cannot grow exponentially.
constexpr uint32_t kMaxExpansion = 64;

/// The product of the constant sizes. A double, since it may pass any integer.
double constant_elements(const Indices& shape) {
  double elements = 1;
  for (const Expr& size : shape) elements *= static_cast<double>(size.as_int().value_or(1));
  return elements;
}

Indices dynamic_sizes(const Indices& shape) {
  Indices sizes;
  std::copy_if(shape.begin(), shape.end(), std::back_inserter(sizes),
               [](const Expr& size) { return !size.as_int(); });
  return sizes;
}

}  // namespace

void check_size(const Expr& expr) {
  if (expr->size <= kMaxExpressionSize && expr->depth <= kMaxExpressionDepth) return;
  throw CompileError({},
                     fmt::format("an expression passes the limit of {} operations, {} deep",
                                 kMaxExpressionSize, kMaxExpressionDepth),
                     "Give its parts names in the kernel or a macro, or compute it in a loop.");
}

Builder::Builder(std::string name, SourceLocation location) : location_(std::move(location)) {
  function_.name = std::move(name);
  function_.location = location_;
}

Function Builder::finish() {
  if (!blocks_.empty()) fail("a block has not ended");
  return function_;
}

void Builder::fail(std::string cause, std::string way_out) const {
  throw CompileError(location_, std::move(cause), std::move(way_out));
}

void Builder::check(const Expr& expr) const {
  check_size(expr);
  visit(expr, [&](const Expr& node) {
    if (node.op() == Op::Variable && !visible_.contains(node->bits)) {
      if (ended_.contains(node->bits)) {
        fail(node->name + " is used after the block that defines it has ended",
             "To carry a value out of a block, make it with T.alloc_var before the block.");
      }
      fail(node->name + " has no value here: it is not a size of any tensor of this function",
           "Use it in a tensor's shape, or pass it as a scalar parameter.");
    }
    if (!node->buffer) return;
    if (!in_kernel()) {
      fail(node->buffer->name + " is read outside a kernel",
           "Move this into `with T.Kernel(...)`, or pass the value as a scalar parameter.");
    }
    if (!buffers_.contains(storage_of(node->buffer)->id)) {
      fail(node->buffer->name + " belongs to another kernel",
           "Kernels share only tensors: pass the data through one, such as a T.alloc_global.");
    }
  });
}

void Builder::check(const Stmt& stmt) const {
  if (!in_kernel()) {
    fail("this statement is outside a kernel", "Move it into `with T.Kernel(...)`.");
  }
  for_each_expr(stmt, [&](const Expr& expr) { check(expr); });
}

Expr Builder::as_index(const Expr& value, const std::string& what) const {
  const DataType type = value.type();
  if (type.is_float()) {
    fail(fmt::format("{} must be an integer, not a {}", what, type.name()),
         "Divide with // or T.ceildiv, or convert it with T.cast.");
  }
  if (type.is_index()) return value;
  return cast(type.bits < 32 ? kInt32 : kInt64, value);
}

Indices Builder::as_shape(Indices shape, const std::string& name) const {
  if (std::ssize(shape) > kMaxRank) {
    fail(fmt::format("{} has {} axes, and the limit is {}", name, shape.size(), kMaxRank),
         "Merge some of them.");
  }
  for (Expr& size : shape) {
    size = as_index(expand(size), "a size of " + name);
    if (const auto known = size.as_int()) {
      if (*known < 0) fail(fmt::format("{} has a negative size or stride, {}", name, *known));
      size = *known;
    }
  }
  return shape;
}

Buffer Builder::make_tensor(std::string name, DataType type, Indices shape, Indices strides) const {
  shape = as_shape(std::move(shape), name);
  strides = as_shape(std::move(strides), name);
  if (!strides.empty() && strides.size() != shape.size()) {
    fail(fmt::format("{} has {} axes and {} strides", name, shape.size(), strides.size()),
         "Give one stride for each axis.");
  }
  if (constant_elements(shape) > static_cast<double>(kMaxTensorElements)) {
    fail(name + " has more elements than any memory holds");
  }
  for (const Indices* sizes : {&shape, &strides}) {
    for (const Expr& size : *sizes) {
      const auto is_of_kernel = [&](const Expr& node) {
        if (node->buffer) return true;
        if (node.op() != Op::Variable) return false;
        const Indices known = function_.scalars();
        return (visible_.contains(node->bits) || ended_.contains(node->bits)) &&
               std::none_of(known.begin(), known.end(),
                            [&](const Expr& scalar) { return same(scalar, node); });
      };
      if (contains(size, is_of_kernel)) {
        fail(fmt::format("a size of {} is not known when the function is called", name),
             "A tensor's sizes may use only constants, other sizes and scalar parameters.");
      }
    }
  }
  return make_buffer({.name = std::move(name),
                      .type = type,
                      .shape = std::move(shape),
                      .strides = std::move(strides),
                      .location = location_});
}

Buffer Builder::tensor(std::string name, DataType type, Indices shape, Indices strides) {
  Buffer buffer = make_tensor(std::move(name), type, std::move(shape), std::move(strides));
  if (const Indices& steps = buffer->strides; type.is_packed() && !steps.empty()) {
    const auto is_bytes = [&](const Expr& count) {
      return count.as_int().value_or(0) % type.per_whole_bytes() == 0;
    };
    if (!steps.back().is_int(1) || !is_bytes(buffer->shape.back()) ||
        !std::all_of(steps.begin(), steps.end() - 1, is_bytes)) {
      fail(fmt::format("{} is strided, and elements of {} have no address", buffer->name,
                       type.name()),
           "Give its last axis the stride 1, and make its rows and other strides whole bytes.");
    }
    for (size_t axis = 0; axis + 1 < steps.size(); ++axis) {
      if (steps[axis].as_int()) continue;
      function_.requirements.push_back(
          {buffer->shape[axis] <= 1 || eq(steps[axis] % type.per_whole_bytes(), 0),
           to_string(location_) + ": the strides of " + buffer->name + " must be whole bytes"});
    }
  }
  for (const Indices* sizes : {&buffer->shape, &buffer->strides}) {
    for (const Expr& size : *sizes) {
      visit(size, [&](const Expr& node) {
        if (node.op() == Op::Variable && visible_.insert(node->bits).second) {
          function_.sizes.push_back(node);
        }
      });
    }
  }
  buffers_.insert(buffer->id);
  function_.parameters.push_back({.tensor = buffer});
  return buffer;
}

Expr Builder::scalar(std::string name, DataType type) {
  Expr value = variable(std::move(name), type);
  visible_.insert(value->bits);
  data_.insert(value);
  function_.parameters.push_back({.scalar = value});
  return value;
}

Buffer Builder::workspace(std::string name, DataType type, Indices shape) {
  Buffer buffer = make_tensor(std::move(name), type, std::move(shape), {});
  for (const Expr& size : buffer->shape) check(size);
  buffers_.insert(buffer->id);
  return function_.workspaces.emplace_back(buffer);
}

Buffer Builder::addressed(std::string name, DataType type, Indices shape, Indices strides) {
  constexpr int64_t kAddressBits = int64_t{8} << 52;
  constexpr int64_t kVectorBits = 128;
  if (shape.empty()) fail(name + " has no axes", "Give it the shape (1,).");
  shape.insert(shape.begin(), 1);
  if (!strides.empty()) strides.insert(strides.begin(), 0);
  BufferNode node = *make_tensor(std::move(name), type, std::move(shape), std::move(strides));
  if (node.strides.empty()) {
    node.strides.assign(node.shape.size(), 1);
    for (size_t axis = node.shape.size() - 1; axis > 1; --axis) {
      const Expr& inner = node.strides[axis];
      node.strides[axis - 1] =
          inner.is_int(1) ? node.shape[axis] : cast(kInt64, inner) * node.shape[axis];
    }
  }
  // Rows that cannot be moved in wide pieces gain nothing from a wide alignment.
  const int64_t row_bits = node.shape.back().as_int().value_or(0) * type.bits;
  const bool is_wide = row_bits % kVectorBits == 0 && node.strides.back().is_int(1);
  const int64_t step_bits = std::lcm<int64_t>(is_wide ? kVectorBits : 8, type.bits);
  node.shape.front() = kAddressBits / step_bits;
  node.strides.front() = step_bits / type.bits;
  for (const Indices* sizes : {&node.shape, &node.strides}) {
    for (const Expr& size : *sizes) check(size);
  }
  const Buffer buffer = make_buffer(std::move(node));
  buffers_.insert(buffer->id);
  return function_.workspaces.emplace_back(buffer);
}

void Builder::may_alias(const Buffer& tensor) {
  if (tensor->scope != Scope::Global) fail(tensor->name + " is a tile: only tensors can alias");
  function_.may_alias.insert(storage_of(tensor));
}

Buffer Builder::allocate(std::string name, DataType type, Scope scope, const Indices& shape) {
  if (!in_kernel()) {
    fail(name + " is allocated outside a kernel", "Move it into `with T.Kernel(...)`.");
  }
  const Indices sizes = as_shape(shape.empty() ? Indices{1} : shape, name);
  Shape extents;
  for (const Expr& size : sizes) {
    const auto known = size.as_int();
    if (!known) {
      fail(fmt::format("{} has a size that is not a constant: {}", name, to_string(size)),
           "Give the tile a fixed size, and loop over the dynamic one.");
    }
    if (*known == 0) fail(name + " has no elements", "Every size of a tile is at least 1.");
    extents.push_back(*known);
  }
  if (constant_elements(sizes) > static_cast<double>(kMaxTileElements)) {
    fail(fmt::format("{} is {}, and the limit for a tile is {} elements", name, shape_text(extents),
                     kMaxTileElements),
         "Use a smaller tile and a loop, or T.alloc_global for a large workspace.");
  }
  Buffer tile = kernel().allocate(std::move(name), type, scope, extents, location_);
  buffers_.insert(tile->id);
  return tile;
}

Buffer Builder::shared(std::string name, DataType type, const Indices& shape) {
  return allocate(std::move(name), type, Scope::Shared, shape);
}

Buffer Builder::fragment(std::string name, DataType type, const Indices& shape) {
  return allocate(std::move(name), type, Scope::Fragment, shape);
}

Expr Builder::mutable_variable(std::string name, DataType type, const Expr& initial) {
  Expr element = load(allocate(std::move(name), type, Scope::Local, {1}), {0});
  store(element, initial);
  return element;
}

Buffer Builder::reducer(std::string name, DataType type, const Indices& shape, Op op) {
  if (op >= Op::BitAnd && type.is_float()) fail("a bitwise reducer needs an integer type");
  Buffer tile = fragment(std::move(name), type, shape);
  reducers_[tile] = {op};
  return tile;
}

Buffer Builder::barriers(std::string name, const std::vector<int>& arrivals) {
  constexpr int kMaxArrivals = (1 << 20) - 1;
  const auto valid = [](int count) { return count >= 1 && count <= kMaxArrivals; };
  if (arrivals.empty() || !std::all_of(arrivals.begin(), arrivals.end(), valid)) {
    fail(fmt::format("a barrier waits for between 1 and {} arrivals", kMaxArrivals));
  }
  Buffer buffer = make_buffer({.name = std::move(name),
                               .type = kUInt64,
                               .scope = Scope::Shared,
                               .shape = {Expr(std::ssize(arrivals))},
                               .arrivals = arrivals,
                               .location = location_});
  buffers_.insert(buffer->id);
  return kernel().buffers.emplace_back(buffer);
}

Expr Builder::tensor_map(TensorMap map) {
  // A tensor of those sizes has what the host can work out.
  map.sizes = make_tensor("a descriptor", kUInt8, map.sizes, {})->shape;
  for (Expr& stride : map.stride_bytes)
    stride = make_tensor("a descriptor", kUInt8, {stride}, {})->shape[0];
  std::vector<TensorMap>& maps = kernel().launch.tensor_maps;
  auto found = std::ranges::find_if(maps, [&](const TensorMap& other) { return other == map; });
  if (found == maps.end()) {
    map.handle = make_tile(map.tensor->name + "_map", kUInt8, Scope::Parameter, {128});
    buffers_.insert(map.handle->id);
    found = maps.insert(found, std::move(map));
  }
  return address(found->handle, {0});
}

Buffer Builder::view(const Buffer& buffer, DataType type, Indices shape) {
  shape = as_shape(std::move(shape), "a view of " + buffer->name);
  if (!buffer->strides.empty()) {
    fail(buffer->name + " is strided, and only a dense buffer has views",
         "Declare it with T.Tensor, or index it directly.");
  }
  const Indices before = dynamic_sizes(buffer->shape);
  const Indices after = dynamic_sizes(shape);
  if (before.empty() && !after.empty()) {
    fail(fmt::format("a view of {} needs constant sizes, as {} has", buffer->name, buffer->name));
  }
  if (type.is_packed() && shape.size() > 1 && !shape.back().as_int()) {
    const Expr whole = eq(shape.back() % type.per_whole_bytes(), 0);
    function_.requirements.push_back(
        {whole, to_string(location_) + ": a view's rows must be whole bytes"});
  }
  const bool comparable =
      std::is_permutation(before.begin(), before.end(), after.begin(), after.end(), same);
  if (comparable && constant_elements(shape) * type.bits !=
                        constant_elements(buffer->shape) * buffer->type.bits) {
    const Buffer wanted = make_view(buffer, type, shape);
    fail(fmt::format("{} of {} and its view {} of {} differ in size", Slice(buffer).describe(),
                     buffer->type.name(), Slice(wanted).describe(), type.name()),
         "A view has exactly the bytes of its buffer.");
  }
  return make_view(buffer, type, std::move(shape));
}

Kernel& Builder::kernel() {
  if (!kernel_) fail("this needs a kernel", "Move it into `with T.Kernel(...)`.");
  return *kernel_;
}

void Builder::safe_value(const Buffer& tensor, const Expr& value) {
  if (tensor->scope != Scope::Global) {
    fail(tensor->name + " is a tile, and only a tensor has a safe value",
         "Annotate the tensor that is copied into it.");
  }
  if (value.op() != Op::Constant) fail("a safe value must be a constant");
  kernel().safe_values[tensor] = cast(tensor->type, value);
}

void Builder::constant(const Buffer& tensor) {
  if (tensor->scope != Scope::Global) {
    fail(tensor->name + " is a tile, and only a tensor can be constant",
         "Annotate the tensor that is copied into it.");
  }
  kernel().constants.insert(storage_of(tensor));
}

void Builder::store_as(const Buffer& tensor, Indices variables, Indices place, Indices shape) {
  kernel();
  if (place.empty() || std::ssize(variables) != tensor->rank() || place.size() != shape.size()) {
    fail(fmt::format("the layout of {} does not have its {} axes", tensor->name, tensor->rank()));
  }
  for (Expr& index : place) index = as_index(index, "an index of a layout");
  orders_[tensor] = {tensor, view(tensor, tensor->type, std::move(shape)), std::move(variables),
                     std::move(place)};
}

void Builder::suggest_layout(const Buffer& tile, Handle<Layout> layout) {
  check(Slice(tile).origin);
  // A layout on a fragment's view would make it a view of each thread's bits: see view_registers.
  if (tile->base && tile->scope == Scope::Fragment) return;
  kernel().layouts[tile] = std::move(layout);
}

void Builder::note(std::string text, bool warning) {
  function_.notes.push_back({location_, std::move(text), warning});
}

Expr Builder::define(std::string name, DataType type) {
  Expr value = variable(std::move(name), type);
  visible_.insert(value->bits);
  blocks_.back().defined.push_back(value);
  return value;
}

void Builder::add(Stmt stmt, int64_t weight) {
  if (++statements_ > kMaxStatements) {
    fail(fmt::format("the function passes the limit of {} statements", kMaxStatements),
         "A Python loop or recursion repeats its statements; a T.serial loop does not.");
  }
  if (const Expr result = defined_variable(stmt); result.defined()) {
    const auto* let = stmt.as<Let>();
    if (let == nullptr || !is_position(let->value)) data_.insert(result);
  }
  Open& block = blocks_.back();
  block.weight += weight;
  if (block.weight > kMaxUnrolledStatements) {
    throw CompileError(stmt.location(),
                       fmt::format("unrolled, the kernel passes the limit of {} statements",
                                   kMaxUnrolledStatements),
                       "Use T.serial for the outer loop.");
  }
  block.body.push_back(std::move(stmt));
}

Expr Builder::let(std::string name, const Expr& value) {
  if (value.op() == Op::Constant || value.op() == Op::Variable) return value;
  if (!in_kernel()) {
    if (value->reads_memory) check(value);
    return value;
  }
  check(value);
  Expr result = define(std::move(name), value.type());
  add(Stmt(location_, Let{result, value}));
  if (value.type().is_integer() && !value->reads_memory) {
    const Expr expanded = expand(value);
    if (expanded->size <= kMaxExpansion) expansions_[result] = expanded;
  }
  return result;
}

bool Builder::is_position(const Expr& expr) const {
  return !expr->reads_memory && !uses_any(expr, data_);
}

Expr Builder::expand(const Expr& expr) const { return substitute(expr, expansions_); }

void Builder::store(const Expr& element, const Expr& value) {
  const Slice target(element);
  emit(Store{target.origin, cast(target.buffer()->type, value)});
}

void Builder::store(const Buffer& buffer, Indices indices, const Expr& value) {
  store(element_of(buffer, std::move(indices)), value);
}

void Builder::check_atomic(AtomicOp op, const Buffer& buffer) const {
  if (buffer->scope != Scope::Global && buffer->scope != Scope::Shared) {
    fail(fmt::format("an atomic needs global or shared memory, and {} is a {} tile", buffer->name,
                     scope_name(buffer->scope)),
         "Registers belong to one thread: use an ordinary assignment.");
  }
  const bool on_bits = op == AtomicOp::And || op == AtomicOp::Or || op == AtomicOp::Xor;
  if (on_bits && buffer->type.is_float()) {
    fail(fmt::format("a bitwise atomic needs integers, and {} holds {}", buffer->name,
                     buffer->type.name()));
  }
}

Expr Builder::atomic(AtomicOp op, const Expr& element, const Expr& value, MemoryOrder order,
                     bool return_previous) {
  const Slice target(element);
  const DataType type = target.buffer()->type;
  check_atomic(op, target.buffer());
  kernel();
  const Expr previous = return_previous || op == AtomicOp::Load ? define("old", type) : Expr();
  emit(Atomic{op, target.origin, op == AtomicOp::Load ? Expr() : cast(type, value), previous,
              order});
  return previous;
}

Expr Builder::exchange(Exchange mode, const Expr& value, const Expr& lane, int width,
                       const Expr& members) {
  if (!is_power_of_two(width) || width > 32) {
    fail(fmt::format("a shuffle's width is {}", width), "It must be a power of two up to 32.");
  }
  kernel();
  const bool vote = mode == Exchange::Ballot;
  const Expr result = define(vote ? "votes" : "shuffled", vote ? kUInt32 : value.type());
  const Expr mask = members.defined() ? cast(kUInt32, members) : Expr();
  emit(WarpExchange{.mode = mode,
                    .variable = result,
                    .value = vote ? cast(kBool, value) : value,
                    .lane = vote ? Expr() : cast(kInt32, as_index(lane, "a lane")),
                    .width = width,
                    .members = mask.is_int(0xffffffff) ? Expr() : mask});
  return result;
}

void Builder::barrier(bool warp_only) {
  if (!warp_only) check_collective("T.sync_threads");
  emit(Barrier{warp_only});
}

void Builder::grid_barrier() {
  if (innermost({BlockKind::While, BlockKind::Parallel, BlockKind::Threads}) != nullptr) {
    fail("T.sync_grid stands inside a `while`, a T.Parallel or a T.ws",
         "Put it directly in the kernel, or in a T.serial loop.");
  }
  for (const Open& block : blocks_) {
    if (!contains(block.body, is_thread_return)) continue;
    fail("T.sync_grid waits for every thread, and follows a T.thread_return",
         "Put the work between them under an `if`.");
  }
  emit(Extern{kGridBarrier});
}

void Builder::thread_return() {
  if (innermost({BlockKind::Parallel}) != nullptr) {
    fail("T.thread_return cannot leave T.Parallel, whose iterations run on any thread",
         "Use `continue`, or a T.serial loop.");
  }
  emit(Extern{kThreadReturn});
}

void Builder::print(std::string text, Indices values) {
  emit(Print{std::move(text), std::move(values)});
}

void Builder::require(const Expr& condition, std::string message) {
  Expr holds = cast(kBool, condition);
  if (holds.is_int(1)) return;
  if (in_kernel()) return emit(Assert{holds, std::move(message)});
  check(holds);
  for (const Open& block : blocks_) {
    if (block.kind == BlockKind::If) {
      holds = (block.then_body ? block.condition : !block.condition) || holds;
    }
  }
  function_.requirements.push_back({holds, to_string(location_) + ": " + message});
}

Expr Builder::call_extern(std::string function, Indices arguments, std::optional<DataType> result) {
  const auto is_part_of_name = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("_:<>, ").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (function.empty() || !std::all_of(function.begin(), function.end(), is_part_of_name)) {
    fail(to_string_literal(function) + " is not the name of a C++ function");
  }
  kernel();
  const Expr value = result ? define("result", *result) : Expr();
  emit(Extern{std::move(function), std::move(arguments), value});
  return value;
}

void Builder::issue(Handle<Instruction> instruction, Indices operands) {
  emit(Issue{std::move(instruction), std::move(operands)});
}

}  // namespace smalti
