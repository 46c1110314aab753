#include "ir/verifier.h"

#include <unordered_set>

#include "ir/printer.h"
#include "ir/walk.h"

namespace smalti {
namespace {

class Verifier {
 public:
  void function(const Function& function) {
    location_ = function.location;
    for (const Expr& scalar : function.scalars()) define(scalar);
    for (const Buffer& tensor : function.tensors()) {
      require(tensor->scope == Scope::Global, "a parameter is not a tensor");
      declare(tensor);
      for (const Expr& size : tensor->shape) index(size);
      for (const Expr& stride : tensor->strides) index(stride);
    }
    for (const Kernel& each : function.kernels) Verifier(*this).kernel(each);
  }

 private:
  void require(bool holds, const char* what) const {
    if (!holds) internal_error(what, location_);
  }

  void define(const Expr& variable) {
    require(variable.defined() && variable.op() == Op::Variable, "a definition has no variable");
    if (!defined_.insert(variable->bits).second) {
      internal_error(variable->name + " is defined twice", location_);
    }
    visible_.insert(variable->bits);
  }

  void declare(const Buffer& buffer) {
    require(!buffer->base, "a view is declared");
    require(buffers_.insert(buffer->id).second, "a buffer is declared twice");
  }

  void expr(const Expr& root) const {
    require(root.defined(), "an expression is missing");
    visit(root, [&](const Expr& node) {
      if (node.op() == Op::Variable && !visible_.contains(node->bits)) {
        internal_error(node->name + " is used where it is not defined", location_);
      }
      if (node->buffer && !buffers_.contains(storage_of(node->buffer)->id)) {
        internal_error(node->buffer->name + " is not declared", location_);
      }
    });
  }

  void index(const Expr& value) const {
    expr(value);
    require(value.type().is_index(), "a size is not an int32 or int64");
  }

  void condition(const Expr& value) const {
    require(value.defined() && value.type().is_bool(), "a condition is not a bool");
  }

  void element(const Expr& target) const {
    require(target.defined() && target.op() == Op::Address, "a target is not an address");
  }

  void value_of(DataType type, const Expr& value) const {
    require(value.defined(), "a value is missing");
    if (value.type() != type) {
      internal_error(to_string(value) + " is not a " + type.name(), location_);
    }
  }

  void region(const Region& box, size_t least_rank = 0) const {
    element(box.origin);
    require(box.extents.size() == box.origin->args.size() && box.extents.size() >= least_rank,
            "a region has the wrong rank");
    for (const int64_t extent : box.extents) require(extent > 0, "a region is empty");
  }

  void paired(const Region& source, const Region& destination) const {
    region(source);
    region(destination);
    require(source.long_extents() == destination.long_extents(), "two regions do not pair");
  }

  void axis_of(const Region& box, int axis) const {
    require(axis >= 0 && axis < box.buffer()->rank(), "an axis is out of range");
  }

  void kernel(const Kernel& kernel) {
    location_ = kernel.location;
    if (kernel.launch.processors.defined()) define(kernel.launch.processors);
    expr(kernel.condition);
    condition(kernel.condition);
    for (const Expr& extent : kernel.grid) index(extent);
    for (const Expr& scalar : kernel.launch.scalars) expr(scalar);
    for (const Expr& place : kernel.block) define(place);
    define(kernel.thread);
    if (kernel.launch.continues.defined()) define(kernel.launch.continues);
    require(kernel.threads > 0, "a kernel has no threads");
    for (const Buffer& tile : kernel.buffers) {
      require(tile->scope != Scope::Global, "a tensor is declared as a tile");
      static_shape(tile);
      declare(tile);
    }
    for (const TensorMap& map : kernel.launch.tensor_maps) buffers_.insert(map.handle->id);
    block(kernel.body, {});
  }

  void block(const Block& body, std::vector<Expr> own) {
    for (const Expr& variable : own) define(variable);
    for (const Stmt& stmt : body) {
      location_ = stmt.location();
      for_each_expr(stmt, [&](const Expr& used) { expr(used); });
      thread_statement(stmt);
      tile_operation(stmt);
      control(stmt);
      if (const Expr variable = defined_variable(stmt); variable.defined()) {
        define(variable);
        own.push_back(variable);
      }
    }
    for (const Expr& variable : own) visible_.erase(variable->bits);
  }

  void thread_statement(const Stmt& stmt) const {
    if (const auto* let = stmt.as<Let>()) {
      require(let->variable.defined(), "a definition has no variable");
      value_of(let->variable.type(), let->value);
    } else if (const auto* store = stmt.as<Store>()) {
      element(store->target);
      value_of(store->target->buffer->type, store->value);
    } else if (const auto* atomic = stmt.as<Atomic>()) {
      element(atomic->target);
      const DataType type = atomic->target->buffer->type;
      if (atomic->op != AtomicOp::Load) value_of(type, atomic->value);
      if (atomic->variable.defined()) value_of(type, atomic->variable);
    } else if (const auto* exchange = stmt.as<WarpExchange>()) {
      require(exchange->value.defined(), "a value is missing");
      const bool vote = exchange->mode == Exchange::Ballot;
      value_of(vote ? kUInt32 : exchange->value.type(), exchange->variable);
      require(vote || exchange->lane.defined(), "a shuffle has no lane");
    } else if (const auto* check = stmt.as<Assert>()) {
      condition(check->condition);
    } else if (const auto* issue = stmt.as<Issue>()) {
      require(static_cast<bool>(issue->instruction), "an instruction is missing");
    }
  }

  void tile_operation(const Stmt& stmt) const {
    if (const auto* copy = stmt.as<Copy>()) {
      paired(copy->source, copy->destination);
    } else if (const auto* fill = stmt.as<Fill>()) {
      region(fill->destination);
      value_of(fill->destination.type(), fill->value);
    } else if (const auto* gemm = stmt.as<Gemm>()) {
      for (const Region* operand : {&gemm->a, &gemm->b, &gemm->c}) region(*operand, 2);
      condition(gemm->clear);
      if (gemm->is_sparse()) region(gemm->metadata, 2);
      require(product(gemm->a.extents) * (gemm->is_sparse() ? 2 : 1) == gemm->m() * gemm->k() &&
                  product(gemm->b.extents) == gemm->k() * gemm->n() &&
                  product(gemm->c.extents) == gemm->m() * gemm->n(),
              "the operands of a gemm do not fit");
    } else if (const auto* reduce = stmt.as<Reduce>()) {
      region(reduce->source);
      axis_of(reduce->source, reduce->axis);
      paired(reduce->source.slice(reduce->axis, 0, 1), reduce->destination);
    } else if (const auto* scan = stmt.as<Scan>()) {
      paired(scan->source, scan->destination);
      axis_of(scan->source, scan->axis);
    }
  }

  void loop_body(const Block& body, const std::vector<Expr>& variables) {
    ++loops_;
    block(body, variables);
    --loops_;
  }

  void control(const Stmt& stmt) {
    if (const auto* branch = stmt.as<If>()) {
      condition(branch->condition);
      block(branch->then_body, {});
      block(branch->else_body, {});
    } else if (const auto* loop = stmt.as<For>()) {
      index(loop->extent);
      loop_body(loop->body, {loop->variable});
    } else if (const auto* repeat = stmt.as<While>()) {
      condition(repeat->condition);
      loop_body(repeat->body, {});
    } else if (const auto* parallel = stmt.as<Parallel>()) {
      require(parallel->variables.size() == parallel->extents.size(),
              "a parallel loop's variables and extents do not pair");
      for (const Expr& extent : parallel->extents) index(extent);
      loop_body(parallel->body, parallel->variables);
    } else if (const auto* threads = stmt.as<Threads>()) {
      require(threads->range.first >= 0 && threads->range.count > 0, "a thread range is empty");
      block(threads->body, {});
    } else if (stmt.kind() == StmtKind::Break || stmt.kind() == StmtKind::Continue) {
      require(loops_ > 0, "a break or continue is outside every loop");
    }
  }

  SourceLocation location_;
  std::unordered_set<uint64_t> defined_;
  std::unordered_set<uint64_t> visible_;
  std::unordered_set<uint64_t> buffers_;
  int loops_ = 0;
};

}  // namespace

void verify(const Function& function) { Verifier().function(function); }

}  // namespace smalti
