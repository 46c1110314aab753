#include "cpu/loops/block_transposes.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "cpu/loops/lanes.h"
#include "ir/walk.h"
#include "passes/simplify.h"

namespace smalti::cpu {
namespace {

constexpr int64_t kLargestBlock = 16;
constexpr int64_t kSmallestBlock = 4;

/// One Parallel loop whose body is variables, then a store.
class Transposer {
 public:
  Transposer(const Stmt& stmt, Kernel& kernel, const Target& target)
      : stmt_(stmt),
        loop_(*stmt.as<Parallel>()),
        store_(*loop_.body.back().as<Store>()),
        kernel_(kernel),
        target_(target) {}

  static bool suits(const Stmt& stmt) {
    const auto* loop = stmt.as<Parallel>();
    if (loop == nullptr || loop->body.empty()) return false;
    const auto* store = loop->body.back().as<Store>();
    if (store == nullptr || store->target->reads_memory ||
        store->target->buffer->scope == Scope::Local)
      return false;
    return std::all_of(loop->body.begin(), loop->body.end() - 1, [&](const Stmt& each) {
      return each.kind() == StmtKind::Let && !uses(store->target, each.as<Let>()->variable);
    });
  }

  /// Null if blocks do not help.
  std::optional<Block> run() const {
    const std::optional<size_t> written = axis_with_store_step(1);
    if (!written) return std::nullopt;
    const int64_t run = size(*written);
    const int bytes = store_.target->buffer->type.bytes();
    const std::optional<size_t> next = axis_with_store_step(run);
    if (reads_along(*written, 1)) {
      // Reads and writes agree on a group too short for a vector, which then moves as one unit.
      const bool is_unit = run > 1 && run * bytes == 4 && next;
      for (size_t axis = 0; is_unit && axis < loop_.variables.size(); ++axis) {
        if (axis != *next && continues(*written, axis)) return transpose(*next, axis, written);
      }
      return std::nullopt;
    }
    if (next && run < kLargestBlock && is_power_of_two(run) && reads_along(*next, 1)) {
      if (auto block = interleave(*written, *next)) return block;
    }
    for (size_t axis = 0; axis < loop_.variables.size(); ++axis) {
      if (axis != *written && reads_along(axis, 1)) return transpose(*written, axis, std::nullopt);
    }
    return std::nullopt;
  }

 private:
  /// 0 if it is dynamic.
  int64_t size(size_t axis) const { return loop_.extents[axis].as_int().value_or(0); }

  std::optional<size_t> axis_with_store_step(int64_t step) const {
    for (size_t axis = 0; step > 0 && axis < loop_.variables.size(); ++axis) {
      if (slope(store_.target.arg(0), loop_.variables[axis]) == step) return axis;
    }
    return std::nullopt;
  }

  /// Whether every load that moves with the axis does so by `step`.
  bool reads_along(size_t axis, int64_t step) const {
    const Lanes lanes(loop_.variables[axis], loop_.body);
    bool all = true;
    visit_exprs(loop_.body, [&](const Expr& node) {
      if (node.op() == Op::Load) all = all && (lanes.step(node) == step || lanes.step(node) == 0);
    });
    return all;
  }

  /// Whether the value depends on the two axes only as the low and high digits of one number.
  bool continues(size_t low, size_t high) const {
    if (loop_.body.size() > 1 || low == high || !uses(store_.value, loop_.variables[high]))
      return false;
    const auto moved = [&](size_t axis, int64_t by) {
      const Expr& counter = loop_.variables[axis];
      return Analyzer().simplify(substitute(store_.value, {{counter, counter + by}}));
    };
    return same(moved(low, size(low)), moved(high, 1));
  }

  /// A loop that computes `rows` × `columns` values into a new block, and that block's Address.
  std::pair<Block, Expr> compute_block(
      int64_t rows, int64_t columns,
      const std::function<ExprMap<Expr>(const Expr&, const Expr&)>& point) const {
    const Buffer block =
        kernel_.allocate("block", store_.value.type(), Scope::Fragment, {rows * columns});
    const Expr row = variable("row");
    const Expr column = variable("column");
    Block body = loop_.body;
    body.back() = stmt_.with(Store{address(block, {row * columns + column}), store_.value});
    const Stmt across =
        stmt_.with(Parallel{{column}, {columns}, substitute(body, point(row, column))});
    const bool is_short = body.size() == 1 && !contains(store_.value, [](const Expr& node) {
                            return node.op() == Op::Select || is_float_function(node.op());
                          });
    return {
        {stmt_.with(For{row, rows, {across}, is_short ? LoopKind::Unrolled : LoopKind::Serial})},
        address(block, {0})};
  }

  std::optional<Block> interleave(size_t written, size_t read) const {
    const Expr& slow = loop_.variables[written];
    const Expr& fast = loop_.variables[read];
    Block dense = loop_.body;
    dense.back() = stmt_.with(Store{address(store_.target->buffer, {fast}), store_.value});
    const int64_t width = std::min(Lanes(fast, dense).width(target_), size(read) & -size(read));
    if (width < kSmallestBlock) return std::nullopt;
    auto [body, block] =
        compute_block(size(written), width, [&](const Expr& row, const Expr& column) {
          return ExprMap<Expr>{{slow, cast(slow.type(), row)}, {fast, fast * width + column}};
        });
    const Expr corner =
        substitute(store_.target, {{slow, int_constant(slow.type(), 0)}, {fast, fast * width}});
    body.push_back(stmt_.with(
        Extern{fmt::format("sm::interleave<{}, {}>", size(written), width), {corner, block}}));
    Parallel blocks{loop_.variables, loop_.extents, body};
    blocks.extents[written] = 1;
    blocks.extents[read] = size(read) / width;
    return Block{stmt_.with(blocks)};
  }

  std::optional<Block> transpose(size_t written, size_t read, std::optional<size_t> grouped) const {
    const Expr& down = loop_.variables[written];
    const Expr& along = loop_.variables[read];
    const int64_t group = grouped ? size(*grouped) : 1;
    int64_t side =
        std::min(kLargestBlock, target_.vector_bytes() / (group * store_.value.type().bytes()));
    for (const size_t axis : {written, read}) {
      while (size(axis) > 0 && side > size(axis)) side /= 2;
    }
    if (side < kSmallestBlock || !is_affine(store_.target.arg(0), along)) return std::nullopt;

    ExprMap<Expr> corner{{down, down * side}, {along, along * side}};
    auto [body, block] =
        compute_block(side, side * group, [&](const Expr& row, const Expr& column) {
          ExprMap<Expr> point = corner;
          point[down] = point[down] + row;
          const Expr& inner = grouped ? loop_.variables[*grouped] : along;
          point[inner] = cast(inner.type(), grouped ? column : point[along] + column);
          return point;
        });
    const auto offset_at = [&](int64_t place) {
      return substitute(store_.target.arg(0), {{along, int_constant(along.type(), place)}});
    };
    const Expr target = substitute(store_.target, corner);
    const Expr pitch = substitute(offset_at(1) - offset_at(0), corner);
    body.push_back(stmt_.with(
        Extern{fmt::format("sm::transpose<{}, {}>", side, group), {target, pitch, block}}));

    Parallel blocks{loop_.variables, loop_.extents, body};
    if (grouped) blocks.extents[*grouped] = 1;
    Block ragged;
    Parallel covered = loop_;
    for (const size_t axis : {written, read}) {
      const Expr& counter = loop_.variables[axis];
      const Expr extent = maximum(loop_.extents[axis], 0);
      blocks.extents[axis] = extent / side;
      Parallel rest = covered;
      rest.extents[axis] = extent % side;
      covered.extents[axis] = extent / side * side;
      rest.body =
          substitute(rest.body, {{counter, counter + cast(counter.type(), covered.extents[axis])}});
      if (!rest.extents[axis].is_int(0)) append(ragged, duplicate({stmt_.with(rest)}));
    }
    ragged.insert(ragged.begin(), stmt_.with(blocks));
    return ragged;
  }

  const Stmt& stmt_;
  const Parallel& loop_;
  const Store& store_;
  Kernel& kernel_;
  const Target& target_;
};

}  // namespace

Function block_transposes(const Function& function, const Target& target) {
  Function result = function;
  for (Kernel& kernel : result.kernels) {
    kernel.body = rewrite(kernel.body, [&](const Stmt& stmt, Block& out) {
      const auto blocks =
          Transposer::suits(stmt) ? Transposer(stmt, kernel, target).run() : std::nullopt;
      append(out, blocks.value_or(Block{stmt}));
    });
  }
  return result;
}

}  // namespace smalti::cpu
