// Expressions: immutable, typed, free of side effects, and cheap to copy.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ir/op.h"
#include "ir/scalar.h"
#include "ir/type.h"

namespace smalti {

struct ExprNode;
struct BufferNode;
/// Buffers are compared by identity.
using Buffer = std::shared_ptr<const BufferNode>;

class Expr {
 public:
  Expr() = default;
  explicit Expr(std::shared_ptr<const ExprNode> node) : node_(std::move(node)) {}
  /// An int32 constant, or an int64 one where the value needs it.
  Expr(int64_t value);                                    // NOLINT(google-explicit-constructor)
  Expr(int value) : Expr(static_cast<int64_t>(value)) {}  // NOLINT(google-explicit-constructor)
  Expr(bool) = delete;
  Expr(double) = delete;

  bool defined() const { return node_ != nullptr; }
  const ExprNode* get() const { return node_.get(); }
  const ExprNode* operator->() const { return node_.get(); }

  Op op() const;
  DataType type() const;
  const Expr& arg(size_t index) const;
  /// The value of an integer or bool constant.
  std::optional<int64_t> as_int() const;
  bool is_int(int64_t value) const { return as_int() == value; }

 private:
  std::shared_ptr<const ExprNode> node_;
};

struct ExprNode {
  Op op = Op::Constant;
  DataType type;
  bool reads_memory = false;  ///< Whether there is a Load anywhere in the tree.
  uint32_t size = 1;          ///< Nodes in the tree, shared ones counted each time; saturates.
  uint32_t depth = 1;
  uint64_t hash = 0;
  uint64_t bits = 0;  ///< A constant's Scalar::bits, or a variable's serial number.
  std::vector<Expr> args;
  Buffer buffer;     ///< Of a Load or an Address.
  std::string name;  ///< Of a variable. Need not be unique.

  Scalar value() const { return {type, bits}; }
};

inline Op Expr::op() const { return node_->op; }
inline DataType Expr::type() const { return node_->type; }
inline const Expr& Expr::arg(size_t index) const { return node_->args[index]; }

/// A total order on structure that is the same in every process. Variables and buffers compare by
/// when they were made.
int compare(const Expr& a, const Expr& b);
/// Whether two expressions have the same structure.
bool same(const Expr& a, const Expr& b);

struct ExprOrder {
  bool operator()(const Expr& a, const Expr& b) const { return compare(a, b) < 0; }
};
template <typename Value>
using ExprMap = std::map<Expr, Value, ExprOrder>;
using ExprSet = std::set<Expr, ExprOrder>;

// The constructors below convert their arguments to a common type and fold constants. A misuse
// throws a CompileError without a location, which the builder then supplies.

Expr constant(Scalar value);
Expr int_constant(DataType type, int64_t value);
Expr float_constant(DataType type, double value);
Expr bool_constant(bool value);
/// A variable distinct from every other, whatever its name.
Expr variable(std::string name, DataType type = kInt32);
Expr load(const Buffer& buffer, std::vector<Expr> indices);
/// As a number (in lowered code only), the byte address: a uint32 in shared memory, else a uint64.
Expr address(const Buffer& buffer, std::vector<Expr> indices);
/// The value at an Address.
Expr load(const Expr& address);
Expr cast(DataType type, const Expr& value);
Expr reinterpret(DataType type, const Expr& value);
Expr select(const Expr& condition, const Expr& if_true, const Expr& if_false);
/// Any operator from Op::Select on.
Expr apply(Op op, std::vector<Expr> args);
/// A node like `expr` with other arguments.
Expr with_args(const Expr& expr, std::vector<Expr> args);
/// A Load or an Address, as `element` is, of another place.
Expr with_buffer(const Expr& element, const Buffer& buffer, std::vector<Expr> indices);

Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator*(const Expr& a, const Expr& b);
Expr operator/(const Expr& a, const Expr& b);
Expr operator%(const Expr& a, const Expr& b);
Expr operator-(const Expr& a);
Expr operator&(const Expr& a, const Expr& b);
Expr operator|(const Expr& a, const Expr& b);
Expr operator^(const Expr& a, const Expr& b);
Expr operator<<(const Expr& a, const Expr& b);
Expr operator>>(const Expr& a, const Expr& b);
Expr operator<(const Expr& a, const Expr& b);
Expr operator<=(const Expr& a, const Expr& b);
Expr operator>(const Expr& a, const Expr& b);
Expr operator>=(const Expr& a, const Expr& b);
Expr operator&&(const Expr& a, const Expr& b);
Expr operator||(const Expr& a, const Expr& b);
Expr operator!(const Expr& a);
Expr eq(const Expr& a, const Expr& b);
Expr ne(const Expr& a, const Expr& b);
Expr minimum(const Expr& a, const Expr& b);
Expr maximum(const Expr& a, const Expr& b);
Expr ceil_div(const Expr& a, const Expr& b);

/// Integer constants as expressions.
std::vector<Expr> to_exprs(const std::vector<int64_t>& values);

}  // namespace smalti
