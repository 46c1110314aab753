// Expressions of lowered IR as CUDA C++.
#pragma once

#include <set>
#include <string>
#include <utility>

#include "ir/function.h"
#include "ir/names.h"

namespace smalti::cuda {

/// The C++ type that stores a value. A narrow float is held as its bits.
std::string c_type(DataType type);

class ExprSource {
 public:
  ExprSource(const Kernel& kernel, const BufferSet& constants, bool approximate,
             std::set<std::string>& called);

  std::string text(const Expr& expr);
  /// The same for all of a statement's value, where a guarded load takes no branch.
  std::string whole_value(const Expr& expr);
  /// The element of a Load or Address, as something that can be assigned to.
  std::string element(const Expr& expr);
  /// The type with which a tile is declared.
  std::string element_type(const Buffer& buffer) const;
  /// A call to a function of the prelude.
  std::string call(const std::string& function, const std::string& arguments);
  NameTable& names() { return names_; }

 private:
  /// `text`, in parentheses unless it binds at least as tightly as `level`.
  std::string operand(const Expr& expr, int level);
  std::string arguments(const Expr& expr);
  std::string address(const Expr& expr);
  /// A float32 value that `is_native_in` the type, as that type's bits.
  std::string in_halves(DataType type, const Expr& value);
  std::string conversion(const Expr& expr);
  std::string reinterpretation(const Expr& expr);
  std::string float_operation(const Expr& expr);
  std::string integer_operation(const Expr& expr);
  /// Whether both sides of a Select may be computed. The native compiler would branch around a
  /// conversion that is written in assembly, and no load moves across a branch.
  bool is_better_eager(const Expr& choice) const;
  std::string infix(const Expr& expr);
  /// A conjunction with `&`, as far as none of its parts guards the next.
  std::string without_branches(const Expr& condition);
  /// What unrolled loops add to the index stands apart, and so becomes the instruction's offset.
  std::string stepped_address(const Expr& load);

  const Kernel& kernel_;
  const BufferSet& constants_;  ///< The tensors that the kernel does not write.
  bool approximate_;
  std::set<std::string>& called_;
  BufferSet loaded_wide_;  ///< The Local arrays that are filled a word or more at a time.
  /// Variables of type bool that are held in a word: a narrower register costs a second
  /// instruction at each assignment.
  BufferSet flags_;
  ExprMap<int64_t> unrolled_;  ///< The counters of unrolled loops, with their extents.
  NameTable names_{"_"};
};

}  // namespace smalti::cuda
