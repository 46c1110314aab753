// Turns each Gemm into its instructions. The accumulator's layout, divided by the instruction's,
// says which warp or warpgroup computes which block; wgmma finds shared operands by descriptors.
#include "cuda/passes.h"
#include "cuda/tiles/matrix_registers.h"
#include "cuda/tiles/shared_tiles.h"
#include "ir/walk.h"
#include "passes/liveness.h"

namespace smalti::cuda {
namespace {

class ProductLowerer {
 public:
  ProductLowerer(const Lowering& state, const Stmt& stmt, const Site& site)
      : state_(state),
        stmt_(stmt),
        at_(stmt.location()),
        site_(site),
        gemm_(*stmt.as<Gemm>()),
        space_(gemm_.instruction->space),
        outer_(cover()) {}

  Block by_warps() const {
    return for_each_block([&](const Expr& m, const Expr& n, const Expr& k) {
      std::vector operands{gemm_.c.at(m, n, false), a_at(m, k),
                           gemm_.b.at(k, n, gemm_.transpose_b)};
      if (gemm_.is_sparse()) operands.push_back(metadata_at(m, k));
      return operands;
    });
  }

  Block by_warpgroups() const {
    const bool a_in_memory = gemm_.instruction->operands[1].is_descriptor;
    const Expr group = (state_.warp - site_.range.first / kWarp) / (kWarpgroup / kWarp);
    const std::vector<Expr> corner = outer_.index(group, 0);
    Block out;
    std::optional<Descriptor> a;
    if (a_in_memory)
      a = describe(gemm_.a.at(corner[0] * space_[0], 0, gemm_.transpose_a), gemm_.transpose_a, out);
    const Descriptor b =
        describe(gemm_.b.at(0, corner[1] * space_[1], gemm_.transpose_b), !gemm_.transpose_b, out);
    if (!gemm_.clear.is_int(1)) append(out, pin_registers(state_, gemm_.c.buffer(), at_));
    const auto pin = [&](const Buffer& factor) {
      const bool is_reused = is_live_after(state_.kernel.body, stmt_, factor);
      append(out, pin_registers(state_, factor, at_, is_reused));
    };
    if (!a_in_memory) pin(gemm_.a.buffer());
    if (gemm_.is_sparse()) pin(gemm_.metadata.buffer());
    out.push_back(issue(at_, "wgmma.fence"));
    append(out, for_each_block([&](const Expr& m, const Expr& n, const Expr& k) {
             std::vector operands{
                 gemm_.c.at(m, n, false),
                 a ? moved(*a, a_at(corner[0] * space_[0] + m, k)) : a_at(m, k),
                 moved(b, gemm_.b.at(k, corner[1] * space_[1] + n, gemm_.transpose_b)),
                 cast(kInt32, !gemm_.clear || k > 0)};
             for (size_t i = operands.size(); i < gemm_.instruction->operands.size(); ++i) {
               const std::string& name = gemm_.instruction->operands[i].name;
               const bool is_turned =
                   name == "transpose_a" ? gemm_.transpose_a : !gemm_.transpose_b;
               operands.push_back(name == "e" ? metadata_at(m, k) : Expr(is_turned ? 1 : 0));
             }
             return operands;
           }));
    out.push_back(issue(at_, "wgmma.commit"));
    return out;
  }

 private:
  struct Descriptor {
    Expr origin;
    Expr low;  ///< A variable: the address and the leading offset.
    uint64_t high = 0;
  };

  Expr a_at(const Expr& m, const Expr& k) const {
    return gemm_.a.at(m, gemm_.is_sparse() ? k / 2 : k, gemm_.transpose_a);
  }
  Expr metadata_at(const Expr& m, const Expr& k) const {
    return gemm_.metadata.at(m, k / kMetadataColumns, false);
  }

  Layout cover() const {
    const int rank = gemm_.c.buffer()->rank();
    const auto outer = state_.layout(gemm_.c.buffer())
                           .select_axes({rank - 2, rank - 1})
                           .divide(*gemm_.instruction->operands[0].layout);
    if (!outer) internal_error("an accumulator's layout does not fit its instruction", at_);
    return *outer;
  }

  /// Issues the instruction for each block that thread 0 holds, k outermost.
  Block for_each_block(const std::function<std::vector<Expr>(Expr, Expr, Expr)>& operands) const {
    return unrolled(at_, "k", gemm_.k() / space_[2], [&](const Expr& step) {
      return unrolled(at_, "part", outer_.slot_count(), [&](const Expr& part) {
        const std::vector<Expr> block = outer_.index(0, part);
        return Block{Stmt(
            at_, Issue{gemm_.instruction,
                       operands(block[0] * space_[0], block[1] * space_[1], step * space_[2])})};
      });
    });
  }

  /// The fields count in 16 bytes. The stride offset leads to the next 8 rows; where m or n is the
  /// contiguous axis, the leading offset leads to the next column of the swizzled tile.
  Descriptor describe(const Expr& origin, bool is_transposed, Block& out) const {
    const Layout& layout = state_.layout(origin->buffer);
    const uint64_t width = swizzle_width(layout, origin->buffer->type);
    const int64_t rows = layout.padded_shape()[layout.rank() - 2];
    const int64_t leading = is_transposed ? rows * static_cast<int64_t>(width) / 16 : 1;
    const uint64_t mode = width == 128 ? 1 : (width == 64 ? 2 : 3);
    Descriptor descriptor{origin, variable(origin->buffer->name + "_descriptor", kUInt32),
                          (8 * width / 16) | (mode << 30)};
    // What depends on the stage comes last, since it delays the step's first product.
    const Expr start = address(origin->buffer, std::vector<Expr>(origin->args.size(), 0));
    const Expr fixed = ((start & 0x3ffff) >> 4) | ((leading & 0x3fff) << 16);
    out.emplace_back(at_, Let{descriptor.low, fixed + pieces_between(start, origin)});
    return descriptor;
  }

  /// Swizzling is the hardware's to do, so distances are those of the plain layout.
  Expr pieces_between(const Expr& origin, const Expr& element) const {
    const Layout& swizzled = state_.layout(element->buffer);
    const Layout plain(swizzled.shape(), {}, swizzled.slots());
    const Expr distance = plain.slot(element->args) - plain.slot(origin->args);
    return cast(kUInt32, distance / (128 / element->buffer->type.bits));
  }

  Expr moved(const Descriptor& descriptor, const Expr& element) const {
    const Expr low = descriptor.low + pieces_between(descriptor.origin, element);
    return constant({kUInt64, descriptor.high << 32}) | cast(kUInt64, low);
  }

  const Lowering& state_;
  const Stmt& stmt_;
  const SourceLocation& at_;
  const Site& site_;
  const Gemm& gemm_;
  const Shape& space_;
  Layout outer_;
};

}  // namespace

Block pin_registers(const Lowering& state, const Buffer& fragment, const SourceLocation& at,
                    bool renews) {
  const Layout& layout = state.layout(fragment);
  const char* plain = fragment->type == kFloat32 ? "pin.float32" : "pin.uint32";
  const int per_register = 32 / fragment->type.bits;
  return unrolled(at, "word", layout.slot_count() / per_register, [&](const Expr& word) {
    return Block{issue(at, renews ? "pin.renew" : plain,
                       {address(fragment, layout.index(0, word * per_register))})};
  });
}

void lower_matrix_products(Lowering& state) {
  state.rewrite([&](const Stmt& stmt, const Site& site, Block& out) {
    if (stmt.kind() != StmtKind::Gemm) return out.push_back(stmt);
    const ProductLowerer lowerer(state, stmt, site);
    append(out, as_async_gemm(stmt) != nullptr ? lowerer.by_warpgroups() : lowerer.by_warps());
  });
}

}  // namespace smalti::cuda
