// The analysis knows nothing of what a variable holds. Where a program sets one and then reads it,
// this pass names the value instead, so that its bounds drop guards and its factors widen accesses.
//
//   n[0] = i * 256; copy(c, C[m, n[0]])   ->   value = i * 256; n[0] = value; copy(c, C[m, value])
#include "arith/wrapping.h"
#include "cuda/passes.h"
#include "ir/walk.h"
#include "passes/access.h"

namespace smalti::cuda {
namespace {

class Forwarder {
 public:
  explicit Forwarder(const Lowering& state) : analyzer_(state.function, state.kernel) {}

  /// `known` has the values of variables where the block starts.
  Block forward(const Block& block, BufferMap<Expr> known) {
    const Analyzer::Scope scope(analyzer_);
    Block out;
    for (const Stmt& original : block) {
      const BufferSet written = known.empty() ? BufferSet{} : effects_of(original).writes;
      const auto forget = [&] {
        for (const Buffer& each : written) known.erase(each);
      };
      if (original.kind() != StmtKind::Store && original.kind() != StmtKind::If) forget();
      Stmt stmt = map_bodies_in_context(with_values(original, known), analyzer_,
                                        [&](const Block& body) { return forward(body, known); });
      forget();
      if (const auto* store = stmt.as<Store>(); store != nullptr && is_telling(*store)) {
        const Expr target = store->target;
        const Expr name = variable(target->buffer->name, store->value.type());
        out.push_back(stmt.with(Let{name, store->value}));
        analyzer_.enter(out.back());
        stmt = stmt.with(Store{target, known[target->buffer] = name});
      }
      if (stmt.kind() == StmtKind::Let) analyzer_.enter(stmt);
      out.push_back(stmt);
    }
    return out;
  }

 private:
  static Stmt with_values(const Stmt& stmt, const BufferMap<Expr>& known) {
    if (known.empty()) return stmt;
    return map_exprs(stmt, [&](const Expr& expr) {
      if (!expr->reads_memory) return expr;
      return rewrite(expr, [&](const Expr& node) {
        return node.op() == Op::Load && known.contains(node->buffer) ? known.at(node->buffer)
                                                                     : node;
      });
    });
  }

  bool is_telling(const Store& store) const {
    const Buffer& cell = store.target->buffer;
    if (cell->scope != Scope::Local || cell->base || !cell->type.is_index() ||
        product(static_shape(cell)) != 1) {
      return false;
    }
    // A store wraps its value, and the analysis would take the same sum under a name to be exact.
    if (store.value.op() == Op::Abs || !fits(Linear::of(store.value), cell->type, analyzer_))
      return false;
    return analyzer_.divisor(store.value) != 1 || analyzer_.bounds(store.value).low >= 0;
  }

  Analyzer analyzer_;
};

}  // namespace

void forward_variables(Lowering& state) {
  state.kernel.body = Forwarder(state).forward(state.kernel.body, {});
}

}  // namespace smalti::cuda
