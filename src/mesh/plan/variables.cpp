#include "mesh/plan/variables.h"

#include <algorithm>

#include "ir/walk.h"

namespace smalti::mesh {
namespace {

constexpr int64_t kMostTrips = 256;
constexpr uint32_t kLargestValue = 4000;

/// The integers of a thread that are only loaded and stored.
BufferSet integer_variables(const Block& body) {
  BufferMap<int> other_uses;
  visit_exprs(body, [&](const Expr& expr) {
    if (!expr->buffer) return;
    other_uses[expr->buffer] += expr.op() == Op::Load ? 0 : 1;
    if (expr->buffer->base) ++other_uses[storage_of(expr->buffer)];
    if (expr->args.size() != 1 || !expr.arg(0).is_int(0)) ++other_uses[expr->buffer];
  });
  visit(body, [&](const Stmt& stmt) {
    if (const auto* store = stmt.as<Store>()) --other_uses[store->target->buffer];
  });
  BufferSet found;
  for (const auto& [buffer, count] : other_uses) {
    if (count == 0 && buffer->scope == Scope::Local && !buffer->base && buffer->type.is_index())
      found.insert(buffer);
  }
  return found;
}

class Promoter {
 public:
  /// A variable that is missing has no known value.
  using Values = BufferMap<Expr>;

  explicit Promoter(const BufferSet& variables) : variables_(variables) {}

  Block run(const Block& block, Values values) {
    Block result;
    for (const Stmt& stmt : block) {
      std::vector<Buffer> written;
      visit(Block{stmt}, [&](const Stmt& inner) {
        const Buffer target = target_of(inner);
        if (target && std::ranges::count(written, target) == 0) written.push_back(target);
      });
      if (Values after = values; !written.empty() && follow({stmt}, after, {})) {
        for (const Buffer& each : written) {
          values.erase(each);
          if (!after.contains(each)) continue;
          values[each] = variable(each->name, each->type);
          result.push_back(stmt.with(Let{values[each], after[each]}));
        }
        continue;
      }
      for (const Buffer& each : written) values.erase(each);
      if (const Buffer target = target_of(stmt)) unknown.insert(target);
      result.push_back(
          map_bodies(map_exprs(stmt, [&](const Expr& expr) { return read(expr, values); }),
                     [&](const Block& body) { return run(body, values); }));
    }
    return result;
  }

  BufferSet unknown;  ///< The variables that were read with no known value.

 private:
  Buffer target_of(const Stmt& stmt) const {
    const auto* store = stmt.as<Store>();
    return store != nullptr && variables_.contains(store->target->buffer) ? store->target->buffer
                                                                          : Buffer();
  }

  Expr read(const Expr& expr, const Values& values) {
    return rewrite(expr, [&](const Expr& node) {
      if (node.op() != Op::Load || !variables_.contains(node->buffer)) return node;
      if (const auto found = values.find(node->buffer); found != values.end()) return found->second;
      unknown.insert(node->buffer);
      return node;
    });
  }

  /// Runs the block on expressions. False if it does anything but set variables.
  bool follow(const Block& block, Values& values, ExprMap<Expr> named) {
    const auto of = [&](const Expr& expr) { return substitute(read(expr, values), named); };
    for (const Stmt& stmt : block) {
      Expr made = 0;
      if (const Buffer target = target_of(stmt)) {
        made = of(stmt.as<Store>()->value);
        values[target] = made;
      } else if (const auto* let = stmt.as<Let>()) {
        made = of(let->value);
        named[let->variable] = made;
      } else if (const auto* branch = stmt.as<If>()) {
        if (!follow_branch(*branch, of(branch->condition), values, named)) return false;
      } else if (const auto* loop = stmt.as<For>()) {
        const std::optional<int64_t> trips = of(loop->extent).as_int();
        if (!trips || *trips > kMostTrips) return false;
        for (int64_t trip = 0; trip < *trips; ++trip) {
          named[loop->variable] = int_constant(loop->variable.type(), trip);
          if (!follow(loop->body, values, named)) return false;
        }
      } else {
        return false;
      }
      if (made->size > kLargestValue) return false;
    }
    return true;
  }

  bool follow_branch(const If& branch, const Expr& condition, Values& values,
                     const ExprMap<Expr>& named) {
    Values taken = values;
    if (!follow(branch.then_body, taken, named) || !follow(branch.else_body, values, named))
      return false;
    std::erase_if(values, [&](const auto& each) { return !taken.contains(each.first); });
    for (auto& [buffer, value] : values) {
      if (!same(value, taken[buffer])) value = select(condition, taken[buffer], value);
      if (value->size > kLargestValue) return false;
    }
    return true;
  }

  const BufferSet& variables_;
};

}  // namespace

Block promote_variables(const Block& body) {
  BufferSet variables = integer_variables(body);
  while (!variables.empty()) {
    // Any value serves for a variable that has not been set.
    Promoter::Values starts;
    for (const Buffer& each : variables) starts[each] = int_constant(each->type, 0);
    Promoter promoter(variables);
    Block result = promoter.run(body, starts);
    if (promoter.unknown.empty()) return result;
    for (const Buffer& each : promoter.unknown) variables.erase(each);
  }
  return body;
}

}  // namespace smalti::mesh
