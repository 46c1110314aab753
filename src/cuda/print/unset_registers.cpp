#include "cuda/print/unset_registers.h"

#include <algorithm>
#include <vector>

#include "ir/walk.h"

namespace smalti::cuda {
namespace {

/// Stands for an index that is not a constant. A write there is taken to fill the array.
constexpr int64_t kAnywhere = -1;

class Finder {
 public:
  BufferSet unset;

  void walk(const Block& block, bool is_in_loop) {
    for (const Stmt& stmt : block) {
      for_each_element(stmt, Op::Load, [&](const Buffer& array, int64_t place) {
        if (is_in_loop && !is_written(array, place)) unset.insert(array);
      });
      // An instruction may write any number of elements from an address on.
      const bool is_store = stmt.kind() == StmtKind::Store;
      for_each_element(stmt, Op::Address, [&](const Buffer& array, int64_t place) {
        written_.emplace_back(array, is_store ? place : kAnywhere);
      });
      const bool is_loop = stmt.kind() == StmtKind::For || stmt.kind() == StmtKind::While;
      const auto* loop = stmt.as<For>();
      const bool is_sure = loop != nullptr && loop->extent.as_int().value_or(0) > 0;
      for_each_body(stmt, [&](const Block& body) {
        const size_t before = written_.size();
        walk(body, is_in_loop || (is_loop && !(is_sure && loop->kind == LoopKind::Unrolled)));
        if (!is_sure) written_.resize(before);
      });
    }
  }

 private:
  template <typename Visitor>
  static void for_each_element(const Stmt& stmt, Op op, const Visitor& visitor) {
    for_each_expr(stmt, [&](const Expr& root) {
      visit(root, [&](const Expr& node) {
        if (node.op() != op) return;
        const Scope scope = node->buffer->scope;
        if (scope == Scope::Local || scope == Scope::Fragment)
          visitor(node->buffer, node->args[0].as_int().value_or(kAnywhere));
      });
    });
  }

  bool is_written(const Buffer& array, int64_t place) const {
    return std::ranges::any_of(written_, [&](const auto& each) {
      return each.first == array &&
             (place == kAnywhere || each.second == kAnywhere || each.second == place);
    });
  }

  std::vector<std::pair<Buffer, int64_t>> written_;
};

}  // namespace

BufferSet unset_registers(const Block& body) {
  Finder finder;
  finder.walk(body, false);
  return finder.unset;
}

}  // namespace smalti::cuda
