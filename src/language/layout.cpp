#include "smalti/layout.h"

#include <fmt/format.h>

#include <algorithm>

#include "arch/instruction.h"
#include "language/boundary.h"

namespace smalti {

std::vector<Layout> matrix_layouts(DataType type) {
  const Instruction* deepest = nullptr;
  for (const Handle<Instruction>& entry : instruction_table()) {
    if (entry->meaning == Meaning::MultiplyAccumulate && entry->is_ptx && !entry->is_sparse &&
        entry->operands[1].type == type && entry->operands[1].layout &&
        (deepest == nullptr || product(entry->space) > product(deepest->space))) {
      deepest = &*entry;
    }
  }
  if (deepest == nullptr) return {};
  const std::vector<Operand>& operands = deepest->operands;
  return {*operands[1].layout, *operands[2].layout, *operands[0].layout};
}

}  // namespace smalti

namespace smalti::v1::layout {
namespace {

using language::detail::Access;

constexpr int64_t kMostPlaces = 1 << 24;
constexpr size_t kMostAxes = 8;

/// `sizes`, if they are positive and their product is not too large.
const Shape& checked_sizes(const Shape& sizes) {
  double places = 1;
  for (const int64_t size : sizes) {
    if (size < 1) throw ArgumentError(fmt::format("a layout takes positive sizes, not {}", size));
    places *= real(size);
  }
  if (places > kMostPlaces)
    throw ArgumentError(fmt::format("a layout has at most {} places", kMostPlaces));
  return sizes;
}

const Shape& checked_shape(const Shape& shape) {
  if (shape.empty() || shape.size() > kMostAxes)
    throw ArgumentError(fmt::format("a layout has 1 to {} axes, not {}", kMostAxes, shape.size()));
  return checked_sizes(shape);
}

std::vector<Digit> outer_digits(const Digits& digits) {
  std::vector<Digit> primes;
  for (const auto& [extent, axis, stride] : split_into_primes(digits))
    primes.push_back({extent, axis, stride});
  return primes;
}

}  // namespace

const Shape& Layout::shape() const { return state_->layout.shape(); }
int64_t Layout::threads() const { return state_->layout.thread_count(); }
int64_t Layout::slots() const { return state_->layout.slot_count(); }

Shape Layout::index(int64_t thread, int64_t slot) const {
  if (thread < 0 || thread >= threads() || slot < 0 || slot >= slots())
    throw ArgumentError(fmt::format("the layout has {} threads of {} slots", threads(), slots()));
  return state_->layout.index(thread, slot);
}

std::vector<Digit> Layout::thread_digits() const { return outer_digits(state_->layout.threads()); }
std::vector<Digit> Layout::slot_digits() const { return outer_digits(state_->layout.slots()); }

Layout Layout::operator*(const Layout& inner) const {
  checked_sizes({threads(), slots(), inner.threads(), inner.slots()});
  return in_public([&] { return Access::layout(state_->layout * inner.state_->layout); });
}

Layout Layout::operator/(const Layout& inner) const {
  if (const auto outer = state_->layout.divide(inner.state_->layout)) return Access::layout(*outer);
  throw ArgumentError(to_string() + " is not a multiple of " + inner.to_string());
}

Layout Layout::local(const Shape& shape) const { return *this * layout::local(shape); }
Layout Layout::spatial(const Shape& shape) const { return *this * layout::spatial(shape); }
Layout Layout::column_local(const Shape& shape) const {
  return *this * layout::column_local(shape);
}
Layout Layout::column_spatial(const Shape& shape) const {
  return *this * layout::column_spatial(shape);
}

bool Layout::operator==(const Layout& other) const {
  return state_->layout == other.state_->layout;
}
std::string Layout::to_string() const { return state_->layout.to_string(); }

Layout local(const Shape& shape) {
  return Access::layout(smalti::Layout::local(checked_shape(shape)));
}

Layout spatial(const Shape& shape) {
  return Access::layout(smalti::Layout::spatial(checked_shape(shape)));
}

Layout column_local(const Shape& shape) {
  return Access::layout(smalti::Layout::column_local(checked_shape(shape)));
}

Layout column_spatial(const Shape& shape) {
  return Access::layout(smalti::Layout::column_spatial(checked_shape(shape)));
}

Layout replicated(int64_t threads) {
  checked_sizes({threads});
  return Access::layout(smalti::Layout::replicated(1, threads));
}

Layout from_digits(const Shape& shape, const std::vector<Digit>& threads,
                   const std::vector<Digit>& slots) {
  Shape extents;
  const auto inner = [&](const std::vector<Digit>& digits) {
    Digits converted;
    for (const Digit& digit : digits) {
      if (digit.axis < -1 || digit.axis >= std::ssize(shape))
        throw ArgumentError(fmt::format("the layout has no axis {}", digit.axis));
      extents.push_back(digit.extent);
      converted.push_back({digit.extent, digit.axis, digit.stride});
    }
    return converted;
  };
  const Digits of_threads = inner(threads);
  const Digits of_slots = inner(slots);
  checked_sizes(extents);
  if (const auto made = smalti::Layout::make(checked_shape(shape), of_threads, of_slots))
    return Access::layout(*made);
  throw ArgumentError("the digits of each axis must count through it, with no gap or overlap");
}

MatrixOperands mma_operands(DataType type) {
  const std::vector<smalti::Layout> found = matrix_layouts(inner_type(type));
  if (found.empty())
    throw ArgumentError(std::string("no matrix instruction multiplies ") + type.name);
  return {Access::layout(found[0]), Access::layout(found[1]), Access::layout(found[2])};
}

}  // namespace smalti::v1::layout
