#include "cpu/products/call_microkernels.h"

#include <fmt/format.h>

#include <map>
#include <set>

#include "cpu/products/depth_loops.h"
#include "cpu/products/microkernel.h"
#include "cpu/products/tile_layout.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "tessellate/trip.h"

namespace smalti::cpu {
namespace {

using tessellate::kK;
using tessellate::kM;
using tessellate::kN;
using Sources = std::map<std::string, std::string>;

bool is_gemm(const Stmt& stmt) { return stmt.kind() == StmtKind::Gemm; }

class Caller {
 public:
  Caller(Kernel& kernel, const Target& target, Sources& sources)
      : kernel_(kernel),
        target_(target),
        sources_(sources),
        state_(kernel.allocate("lookahead", kInt64, Scope::Fragment, {kLookaheadWords})) {}

  void run() {
    visit(kernel_.body, [&](const Stmt& stmt) {
      const auto* gemm = stmt.as<Gemm>();
      if (gemm == nullptr) return;
      if (gemm->a.scope() == Scope::Global) in_place_.insert(gemm->transpose_a ? 'T' : 'a');
      if (gemm->b.scope() == Scope::Global) in_place_.insert('b');
      if (gemm->c.scope() == Scope::Global) in_place_.insert('c');
    });
    plan_calls(kernel_.body);
    Block body;
    for (const int word : {0, 1, 2})
      body.emplace_back(kernel_.location, Store{address(state_, {word}), int_constant(kInt64, 0)});
    append(body, replace(kernel_.body));
    if (uses_tiles_) body.emplace_back(kernel_.location, Extern{"SM_RELEASE_TILES"});
    kernel_.body = body;
  }

 private:
  void plan_calls(const Block& block) {
    for (const Stmt& stmt : block) {
      const Gemm* continued = continued_product(stmt);
      if (is_gemm(stmt)) {
        calls_[stmt.identity()] = calls(stmt, *stmt.as<Gemm>(), 1);
      } else if (continued != nullptr && can_continue(*continued->cover)) {
        const For& loop = *stmt.as<For>();
        calls_[stmt.identity()] = {
            stmt.with(If{loop.extent > 0, calls(loop.body[0], first_trip(loop), loop.extent)})};
      } else {
        for_each_body(stmt, [&](const Block& body) { plan_calls(body); });
      }
    }
  }

  Block calls(const Stmt& stmt, const Gemm& gemm, const Expr& repeats) {
    Block out;
    if (gemm.a.scope() == Scope::Global) {
      Extern reads{kReadsInPlace, {gemm.a.origin, gemm.m(), repeats * gemm.k()}};
      if (gemm.transpose_a) std::swap(reads.arguments[1], reads.arguments[2]);
      out.push_back(stmt.with(reads));
    }
    for (const tessellate::Patch& patch : gemm.cover->patches)
      out.push_back(call(stmt, gemm, patch, repeats));
    return out;
  }

  /// After each stretch of statements that writes an operand, its terms are forgotten.
  Block replace(const Block& block) {
    Block out;
    BufferSet written;
    const auto forget = [&] {
      for (const auto& [tile, memory] : terms_) {
        if (!written.contains(tile)) continue;
        out.emplace_back(kernel_.location,
                         Extern{fmt::format("sm::forget_terms<{}>", static_shape(memory)[0]),
                                {address(memory, {0, 0})}});
      }
      written.clear();
    };
    for (const Stmt& stmt : block) {
      const bool multiplies = contains({stmt}, is_gemm);
      if (multiplies || leaves_early({stmt})) forget();
      if (const auto found = calls_.find(stmt.identity()); found != calls_.end()) {
        append(out, found->second);
      } else if (multiplies || leaves_early({stmt})) {
        out.push_back(map_bodies(stmt, [&](const Block& body) { return replace(body); }));
        continue;
      } else {
        out.push_back(stmt);
      }
      if (!terms_.empty()) written.merge(effects_of(stmt).writes);
    }
    forget();
    return out;
  }

  /// The Address of the Terms for the lines from `first` on: `size` rows of a, or a panel of b.
  Expr terms_for(const Expr& first, int axis, int64_t size, int64_t depth) {
    const Shape shape = static_shape(first->buffer);
    int64_t slots = ceil_div(shape[axis], size);
    Expr slot = first.arg(axis) / size;
    const int rank = first->buffer->rank();
    for (int other = 0; other < rank; ++other) {
      if (other == axis) continue;
      const int64_t step = other < rank - 2 ? 1 : depth;
      slot = slot + first.arg(other) / step * slots;
      slots *= ceil_div(shape[other], step);
    }
    const Buffer memory = kernel_.allocate("terms", kInt64, Scope::Shared, {slots, kTermsWords});
    terms_.emplace_back(storage_of(first->buffer), memory);
    return address(memory, {slot, 0});
  }

  Stmt call(const Stmt& stmt, const Gemm& gemm, const tessellate::Patch& patch,
            const Expr& repeats) {
    const Buffer& a = gemm.a.buffer();
    const Buffer& b = gemm.b.buffer();
    const Buffer& c = gemm.c.buffer();
    const int m_axis = a->rank() - (gemm.transpose_a ? 1 : 2);
    const int n_axis = b->rank() - (gemm.transpose_b ? 2 : 1);
    const bool is_paired = Microkernel{patch}.paired_columns() > 0;
    std::vector<Expr> passed;
    const auto pass = [&](const Expr& number) {
      passed.push_back(cast(kInt64, number));
      return Microkernel::kPassed;
    };
    // A product that leaves a tensor works on a tile in its stead, and shares the microkernel.
    const auto pitch = [&](char operand, const Buffer& buffer, int axis, int64_t group = 1) {
      const Expr size = buffer->scope == Scope::Global ? strides_of(buffer)[axis]
                                                       : pitch_of(buffer, axis, kernel_, group);
      const bool varies = in_place_.contains(operand) && !size.is_int(1) &&
                          (operand == 'c' || (!is_paired && group == 1));
      return varies ? pass(size) : *size.as_int();
    };
    const char left = gemm.transpose_a ? 'T' : 'a';
    const bool flips = tessellate::flips_b(*gemm.instruction, b->type);
    const Microkernel microkernel{
        patch,
        repeats.is_int(1) ? 1 : pass(repeats),
        pitch('c', c, c->rank() - 2),
        pitch(left, a, m_axis),
        pitch(left, a, 2 * a->rank() - 3 - m_axis),
        pitch('b', b, 2 * b->rank() - 3 - n_axis, tessellate::k_group(*gemm.instruction)),
        flips,
        flips && a->scope != Scope::Global};
    const auto [name, source] = microkernel.definition(target_);
    sources_[name] = source;
    uses_tiles_ = uses_tiles_ || tessellate::uses_tile_registers(*gemm.instruction);

    const Expr strip = variable("strip");
    const Expr panel = variable("panel");
    const Expr i = strip * patch.block[kM] + patch.origin[kM];
    const Expr j = panel * patch.block[kN] + patch.origin[kN];
    const int64_t k = patch.origin[kK];
    const Expr rows = gemm.a.at(i, k, gemm.transpose_a);
    const Expr columns = gemm.b.at(k, j, gemm.transpose_b);
    Extern invocation{name,
                      {address(state_, {0}), gemm.c.at(i, j, false), rows, columns,
                       k == 0 ? gemm.clear : bool_constant(false)}};
    invocation.arguments.insert(invocation.arguments.end(), passed.begin(), passed.end());
    if (microkernel.keeps_offsets) {
      const int64_t depth = static_shape(a)[2 * a->rank() - 3 - m_axis];
      invocation.arguments.push_back(terms_for(rows, m_axis, patch.block[kM], depth));
    }
    if (is_paired) {
      invocation.arguments.push_back(terms_for(rows, m_axis, patch.block[kM], gemm.k()));
      invocation.arguments.push_back(terms_for(columns, n_axis, microkernel.panel_width, gemm.k()));
    }
    For outer{strip, patch.counts[kM], {}, LoopKind::Rolled};
    For inner{panel, patch.counts[kN], {}, LoopKind::Rolled};
    // Paired products would take b faster than the second cache gives it, so there a panel stays.
    const int64_t panel_bytes = microkernel.panel_width * patch.block[kK] * b->type.bytes();
    if (is_paired && 2 * panel_bytes <= target_.machine.memory("l1").bytes) std::swap(outer, inner);
    inner.body = {stmt.with(invocation)};
    outer.body = {stmt.with(inner)};
    return stmt.with(outer);
  }

  Kernel& kernel_;
  const Target& target_;
  Sources& sources_;
  Buffer state_;
  bool uses_tiles_ = false;
  std::set<char> in_place_;  ///< The operands that are ever tensors; T is a transposed a.
  std::map<const void*, Block> calls_;
  std::vector<std::pair<Buffer, Buffer>> terms_;  ///< An operand's tile, and memory for its terms.
};

}  // namespace

Function call_microkernels(const Function& function, const Target& target) {
  Function result = function;
  Sources sources;
  for (Kernel& kernel : result.kernels) {
    kernel.imported_source.clear();
    if (contains(kernel.body, is_gemm)) Caller(kernel, target, sources).run();
  }
  // The kernels are printed into one file, so the first can import for all.
  for (const auto& [name, source] : sources) result.kernels.front().imported_source += source;
  return result;
}

}  // namespace smalti::cpu
