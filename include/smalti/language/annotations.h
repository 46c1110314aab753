// Statements that describe a kernel or its calls, and compute nothing.
#pragma once

#include "smalti/language/buffers.h"

#pragma GCC visibility push(default)
namespace smalti::v1::language {

/// The order in which a GPU's blocks start.
struct BlockOrder {
  enum class Kind : uint8_t { Grid, Rows, Columns, Compact, LongestFirst };
  Kind kind = Kind::Grid;
  int panel = 0;
};

/// The fields of a kernel's plan. The planner chooses those that are left unset.
struct Plan {
  std::optional<int> threads{};
  std::optional<int> stages{};
  std::optional<bool> producer{};
  std::optional<bool> persistent{};
  std::optional<std::array<int, 2>> cluster{};
  std::optional<BlockOrder> order{};
  std::optional<int> split{};
  std::optional<int> tail{};
  std::optional<bool> cluster_merge{};
  std::optional<bool> realign{};
  std::optional<bool> shift{};
  std::optional<bool> overlap{};
  std::optional<bool> early_launch{};
  std::vector<std::string> cover{};
  std::vector<std::string> packing{};
  std::vector<Shape> blocking{};
};

/// Pins the fields that are set, for the open kernel.
void annotate_plan(const Plan& pins, detail::Line line = detail::Line::here());
void use_swizzle(int panel_size, detail::Line line = detail::Line::here());
/// Limits the kernel's registers so that this many blocks fit on a multiprocessor.
void annotate_min_blocks_per_sm(int blocks, detail::Line line = detail::Line::here());
/// Sets what a load outside the tensor gives.
void annotate_safe_value(const Buffer& tensor, const Operand& value);
/// Promises that no earlier kernel that may still be running writes the tensor, as for a weight. A
/// kernel that launches early then reads it before the previous one has ended.
void annotate_constant(const Buffer& tensor, detail::Line line = detail::Line::here());
/// Gives a fragment a layout, which is then never changed.
void annotate_layout(const Buffer& fragment, const layout::Layout& layout,
                     detail::Line line = detail::Line::here());
/// Stops the kernel where the condition is false. Outside a kernel, each call must meet it.
void device_assert(const Operand& condition, const std::string& message = "assertion failed");

}  // namespace smalti::v1::language
#pragma GCC visibility pop
