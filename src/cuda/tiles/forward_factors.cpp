// A product fixes the layout of a fragment that it takes as a factor, so a loop that reads other
// elements of it than its own would get them through shared memory. Where the fragment is only a
// copy of a shared tile, this pass has such loops read that tile. A float32 product that goes by
// parts reads it too, if it is bfloat16 and so its own only part. Needs `normalise`.
//
//   copy(tile, x); s[i, j] += x[i, 4k + j]; gemm(x, b, c)   ->   s[i, j] += tile[i, 4k + j]; ...
#include <algorithm>

#include "cost/gpu_products.h"
#include "cuda/passes.h"
#include "ir/walk.h"
#include "passes/access.h"

namespace smalti::cuda {
namespace {

int mentions(const Block& block, const Buffer& tile, bool Mention::*how) {
  int count = 0;
  visit(block, [&](const Stmt& stmt) {
    for_each_mention(stmt, [&](const Mention& each) {
      count += each.*how && storage_of(each.element->buffer) == tile ? 1 : 0;
    });
  });
  return count;
}

class Forwarder {
 public:
  explicit Forwarder(const Lowering& state) : state_(state) {}

  Block forward(Block block) {
    for (size_t i = 0; i < block.size(); ++i) {
      block[i] = map_bodies(block[i], [&](const Block& body) { return forward(body); });
      const auto* copy = block[i].as<Copy>();
      if (copy == nullptr) continue;
      const Block rest(block.begin() + static_cast<ptrdiff_t>(i) + 1, block.end());
      const std::optional<Region> tile = tile_behind(*copy, rest);
      if (!tile) continue;
      const Buffer fragment = copy->destination.buffer();
      tiles_.emplace(fragment, *tile);
      if (!gains(fragment, *tile, rest)) continue;
      std::ranges::copy(reading(*tile, fragment, rest), block.end() - std::ssize(rest));
      has_changed = true;
    }
    return block;
  }

  /// Takes out the copies that nothing reads any more.
  Block without_idle_copies(const Block& body) const {
    const BufferSet read = effects_of(body).reads;
    bool has_dropped = false;
    const Block kept = rewrite(body, [&](const Stmt& stmt, Block& out) {
      const auto* copy = stmt.as<Copy>();
      const bool is_idle = copy != nullptr && tiles_.contains(copy->destination.buffer()) &&
                           !read.contains(copy->destination.buffer());
      has_dropped = has_dropped || is_idle;
      if (!is_idle) out.push_back(stmt);
    });
    return has_dropped ? without_idle_copies(kept) : kept;
  }

  bool has_changed = false;

 private:
  /// The shared matrix whose values the copy's destination has wherever it is read.
  std::optional<Region> tile_behind(const Copy& copy, const Block& rest) const {
    const Region& to = copy.destination;
    Region from = copy.source;
    if (to.scope() != Scope::Fragment || !to.is_whole() || to.long_axes() != std::vector{0, 1} ||
        to.extents.size() != 2 || copy.combine ||
        (to.type() != from.type() && !(from.type().is_narrow_float() && to.type() == kFloat32)))
      return std::nullopt;
    if (from.is_whole() && tiles_.contains(from.buffer())) from = tiles_.at(from.buffer());
    // A program that schedules itself may hand a tile back as soon as it has copied it.
    const auto may_signal = [](const Stmt& stmt) {
      const StmtKind kind = stmt.kind();
      return kind == StmtKind::Threads || kind == StmtKind::Issue || kind == StmtKind::Extern;
    };
    const Block& body = state_.kernel.body;
    if (from.scope() != Scope::Shared || from.extents.size() < 2 ||
        !std::equal(to.extents.rbegin(), to.extents.rend(), from.extents.rbegin()) ||
        effects_of(rest).writes.contains(storage_of(from.buffer())) || contains(rest, may_signal) ||
        mentions(body, to.buffer(), &Mention::writes) != 1 ||
        mentions(body, to.buffer(), &Mention::reads) !=
            mentions(rest, to.buffer(), &Mention::reads))
      return std::nullopt;
    return from;
  }

  /// The product with `tile` for its first factor, if that saves splitting `fragment`.
  std::optional<Gemm> narrowed(const Stmt& stmt, const Buffer& fragment, const Region& tile) const {
    const auto* given = stmt.as<Gemm>();
    if (given == nullptr || given->a.buffer() != fragment || !given->a.is_whole() ||
        tile.type() != kBFloat16 || !state_.may_split_factors)
      return std::nullopt;
    Gemm gemm = *given;
    gemm.a = tile;
    return cost::goes_by_parts(*given, "", state_.machine, state_.options) ? std::optional(gemm)
                                                                           : std::nullopt;
  }

  bool gains(const Buffer& fragment, const Region& tile, const Block& rest) const {
    bool is_factor = false;
    bool is_narrowed = false;
    visit(rest, [&](const Stmt& stmt) {
      is_factor |= stmt.kind() == StmtKind::Gemm && stmt.as<Gemm>()->a.buffer() == fragment;
      is_narrowed |= narrowed(stmt, fragment, tile).has_value();
    });
    bool reads_others = false;
    visit_exprs(rest, [&](const Expr& node) {
      reads_others |= node.op() == Op::Load && node->buffer == fragment &&
                      std::ranges::any_of(
                          node->args, [](const Expr& index) { return index.op() != Op::Variable; });
    });
    return is_narrowed || (is_factor && reads_others);
  }

  Block reading(const Region& tile, const Buffer& fragment, const Block& block) const {
    const Block loads = rewrite_exprs(block, [&](const Expr& node) {
      if (node.op() != Op::Load || node->buffer != fragment) return node;
      return cast(node.type(), load(tile.at(node.arg(0), node.arg(1), false)));
    });
    return rewrite(loads, [&](const Stmt& stmt, Block& out) {
      const std::optional<Gemm> gemm = narrowed(stmt, fragment, tile);
      out.push_back(gemm ? stmt.with(*gemm) : stmt);
    });
  }

  const Lowering& state_;
  BufferMap<Region> tiles_;  ///< For each fragment that is a copy of one.
};

}  // namespace

void forward_factors(Lowering& state) {
  const auto multiplies_fragment = [](const Stmt& stmt) {
    return stmt.kind() == StmtKind::Gemm && stmt.as<Gemm>()->a.scope() == Scope::Fragment;
  };
  if (!state.options.automatic_barriers || !contains(state.kernel.body, multiplies_fragment))
    return;
  Forwarder forwarder(state);
  const Block body = forwarder.forward(state.kernel.body);
  if (forwarder.has_changed) state.kernel.body = forwarder.without_idle_copies(body);
}

}  // namespace smalti::cuda
