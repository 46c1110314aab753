#include <fmt/format.h>

#include "language/trace.h"

namespace smalti::v1::language {
namespace {

smalti::Plan inner_plan(const Plan& pins) {
  smalti::Plan plan;
  plan.threads = pins.threads;
  plan.stages = pins.stages;
  plan.producer = pins.producer;
  plan.persistent = pins.persistent;
  plan.cluster = pins.cluster;
  if (pins.order)
    plan.order = {static_cast<smalti::BlockOrder::Kind>(pins.order->kind), pins.order->panel};
  plan.split = pins.split;
  plan.tail = pins.tail;
  plan.realign = pins.realign;
  plan.shift = pins.shift;
  plan.overlap = pins.overlap;
  plan.cluster_merge = pins.cluster_merge;
  plan.early_launch = pins.early_launch;
  plan.cover = pins.cover;
  plan.packing = pins.packing;
  plan.blocking = pins.blocking;
  return plan;
}

}  // namespace

void annotate_plan(const Plan& pins, detail::Line line) {
  detail::record(line, [&](Builder& builder) {
    builder.kernel().plan = builder.kernel().plan.with(inner_plan(pins));
  });
}

void use_swizzle(int panel_size, detail::Line line) {
  detail::record(line, [&](Builder& builder) {
    if (panel_size < 1) throw smalti::CompileError({}, "a panel has at least one row");
    builder.kernel().order = {smalti::BlockOrder::Kind::Rows, panel_size};
  });
}

void annotate_min_blocks_per_sm(int blocks, detail::Line line) {
  detail::record(line, [&](Builder& builder) {
    if (blocks < 1) throw smalti::CompileError({}, "at least one block must fit");
    builder.kernel().launch.resident_blocks = blocks;
  });
}

void annotate_safe_value(const Buffer& tensor, const Operand& value) {
  detail::record(value.line, [&](Builder& builder) {
    builder.safe_value(detail::Access::of(tensor), detail::unwrap(value.value, true));
  });
}

void annotate_constant(const Buffer& tensor, detail::Line line) {
  detail::record(line, [&](Builder& builder) { builder.constant(detail::Access::of(tensor)); });
}

void annotate_layout(const Buffer& fragment, const layout::Layout& layout, detail::Line line) {
  detail::record(line, [&](Builder& builder) {
    const smalti::Buffer& tile = detail::Access::of(fragment);
    if (tile->scope != Scope::Fragment || tile->base) {
      throw smalti::CompileError(
          {}, tile->name + " is not a fragment of its own",
          "Give the layout to what T::alloc_fragment returns, or to T::view.");
    }
    if (layout.shape() != static_shape(tile) || layout.threads() > builder.kernel().threads) {
      throw smalti::CompileError(
          {}, fmt::format("{} in a block of {} threads cannot have the layout {}",
                          Slice(tile).describe(), builder.kernel().threads, layout.to_string()));
    }
    builder.suggest_layout(tile, detail::Access::of(layout).handle());
  });
}

void device_assert(const Operand& condition, const std::string& message) {
  detail::record(condition.line, [&](Builder& builder) {
    builder.require(detail::unwrap(condition.value), message);
  });
}

}  // namespace smalti::v1::language
