#include "passes/promote_narrow_floats.h"

#include "ir/walk.h"

namespace smalti {
namespace {

Expr promote_node(const Expr& node) {
  if (node.op() == Op::Cast) {
    const bool is_narrow = node.type().is_narrow_float() || node.arg(0).type().is_narrow_float();
    return is_narrow ? cast(node.type(), cast(kFloat32, node.arg(0))) : node;
  }
  if (node.op() < Op::Add || !node.arg(0).type().is_narrow_float()) return node;
  std::vector<Expr> args;
  args.reserve(node->args.size());
  for (const Expr& arg : node->args) args.push_back(cast(kFloat32, arg));
  return cast(node.type(), smalti::apply(node.op(), std::move(args)));
}

}  // namespace

Expr promote_narrow_floats(const Expr& expr) { return rewrite(expr, promote_node); }

Function promote_narrow_floats(const Function& function) {
  Function result = function;
  for (Kernel& kernel : result.kernels) kernel.body = rewrite_exprs(kernel.body, promote_node);
  return result;
}

}  // namespace smalti
