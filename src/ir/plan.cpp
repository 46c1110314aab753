#include "ir/plan.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "ir/names.h"

namespace smalti {
namespace {

/// Calls `visit` with the name of each field, and that field of each plan.
template <typename Visit, typename... Plans>
void for_each_field(const Visit& visit, Plans&... plans) {
  visit("threads", plans.threads...);
  visit("stages", plans.stages...);
  visit("producer", plans.producer...);
  visit("persistent", plans.persistent...);
  visit("cluster", plans.cluster...);
  visit("order", plans.order...);
  visit("split", plans.split...);
  visit("tail", plans.tail...);
  visit("cluster_merge", plans.cluster_merge...);
  visit("realign", plans.realign...);
  visit("shift", plans.shift...);
  visit("overlap", plans.overlap...);
  visit("early_launch", plans.early_launch...);
  visit("cover", plans.cover...);
  visit("packing", plans.packing...);
  visit("blocking", plans.blocking...);
}

template <typename T>
bool is_set(const std::optional<T>& field) {
  return field.has_value();
}
template <typename T>
bool is_set(const std::vector<T>& field) {
  return !field.empty();
}

std::string literal(bool flag) { return flag ? "True" : "False"; }
std::string literal(int number) { return std::to_string(number); }
std::string literal(int64_t number) { return std::to_string(number); }
std::string literal(const std::string& text) { return to_string_literal(text); }
std::string literal(const BlockOrder& order) {
  const std::string name = literal(order_names().at(static_cast<size_t>(order.kind)));
  return order.panel == 0 ? name : fmt::format("({}, {})", name, order.panel);
}
template <std::ranges::range Items>
std::string literal(const Items& items) {
  std::vector<std::string> parts;
  parts.reserve(items.size());
  for (const auto& item : items) parts.push_back(literal(item));
  return fmt::format("({}{})", fmt::join(parts, ", "), parts.size() == 1 ? "," : "");
}
template <typename T>
std::string literal(const std::optional<T>& field) {
  return literal(*field);
}

}  // namespace

const std::array<std::string, 5>& order_names() {
  static const std::array<std::string, 5> names{"grid", "rows", "columns", "compact",
                                                "longest_first"};
  return names;
}

Plan Plan::with(const Plan& pins) const {
  Plan merged = *this;
  const auto take = [](const char* /*name*/, auto& own, const auto& pinned) {
    if (is_set(pinned)) own = pinned;
  };
  // These were chosen for another split.
  if (pins.split && pins.split != split) {
    merged.tail.reset();
    merged.cluster_merge.reset();
  }
  for_each_field(take, merged, pins);
  return merged;
}

std::string to_string(const Plan& plan) {
  std::vector<std::string> entries;
  const auto add = [&](const char* name, const auto& field) {
    if (is_set(field)) entries.push_back(fmt::format("\"{}\": {}", name, literal(field)));
  };
  for_each_field(add, plan);
  return fmt::format("{}", fmt::join(entries, ", "));
}

}  // namespace smalti
