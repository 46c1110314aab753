#include "cpu/products/widen_operands.h"

#include <algorithm>

#include "arch/instruction.h"
#include "ir/walk.h"
#include "tessellate/trip.h"

namespace smalti::cpu {

Function widen_operands(const Function& function) {
  Function result = function;
  for (Kernel& kernel : result.kernels) {
    BufferMap<DataType> types;
    BufferSet flipped;
    visit(kernel.body, [&](const Stmt& stmt) {
      if (const auto* gemm = stmt.as<Gemm>()) {
        types[gemm->a.buffer()] = gemm->instruction->operands[1].type;
        if (tessellate::flips_b(*gemm->instruction, gemm->b.type())) {
          flipped.insert(gemm->b.buffer());
        } else {
          types[gemm->b.buffer()] = gemm->instruction->operands[2].type;
        }
      }
    });
    for (const auto& [tile, type] : types) {
      if (tile->type == type) continue;
      const Buffer wide =
          make_tile(tile->name, type, tile->scope, static_shape(tile), tile->location);
      std::replace(kernel.buffers.begin(), kernel.buffers.end(), tile, wide);
      kernel.layouts[wide] = kernel.layouts.at(tile);
      kernel.layouts.erase(tile);
      kernel.body = replace_buffer(kernel.body, tile, wide);
    }
    const auto as_stored = [&](const Buffer& tile, const Expr& value) {
      if (!flipped.contains(tile)) return value;
      return value ^ int_constant(tile->type, tile->type.is_signed() ? -128 : 128);
    };
    kernel.body = rewrite_exprs(kernel.body, [&](const Expr& node) {
      return node.op() == Op::Load ? as_stored(node->buffer, node) : node;
    });
    kernel.body = rewrite(kernel.body, [&](const Stmt& stmt, Block& out) {
      const auto* store = stmt.as<Store>();
      if (store == nullptr) return out.push_back(stmt);
      const Buffer& tile = store->target->buffer;
      out.push_back(
          stmt.with(Store{store->target, as_stored(tile, cast(tile->type, store->value))}));
    });
  }
  return result;
}

}  // namespace smalti::cpu
