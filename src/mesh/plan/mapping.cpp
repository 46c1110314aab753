#include "mesh/plan/mapping.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "ir/printer.h"

namespace smalti::mesh {

Placement::Placement(const Dataflow& flow, const Mapping& mapping) : Mapping(mapping) {
  spans.fill({1, 1});
  for (size_t side = 0; side < 2; ++side) {
    for (const Digit& digit : sides[side]) {
      used[side] *= digit.size;
      spans[digit.axis][side] *= digit.size;
    }
  }
  for (size_t axis = 0; axis < flow.axes.size(); ++axis) {
    cores[axis] = int64_t{spans[axis][0]} * spans[axis][1];
    waves[axis] = ceil_div(flow.axes[axis].extent, cores[axis] * bundle[axis]);
    bundle_size *= bundle[axis];
    wave_count *= waves[axis];
    if (waves[axis] > 1 && static_cast<int>(axis) != innermost) {
      order.insert(order.begin(), static_cast<int>(axis));
    }
  }
  if (waves[innermost] > 1) order.push_back(innermost);

  scratchpad_bytes = flow.setting->tables.bytes();
  for (const auto& [tile, facts] : flow.tiles) {
    scratchpad_bytes += facts.bytes * (facts.carried ? bundle_size : 1);
  }
  routes.resize(flow.transfers.size());
  int multicasts = 0;
  for (size_t index = 0; index < routes.size(); ++index) {
    const Transfer& transfer = flow.transfers[index];
    Route& route = routes[index];
    for (size_t side = 0; side < 2 && multicast; ++side) {
      for (const Digit& digit : sides[side]) {
        if (digit.size == 1) continue;
        if (has_axis(transfer.axes, digit.axis)) break;
        route.group[side] *= digit.size;
        route.shared[side] |= 1U << digit.axis;
      }
    }
    if (route.group_size() > 1) route.stagger = multicasts++;
    for (size_t axis = 0; axis < flow.axes.size() && !transfer.is_store; ++axis) {
      if (has_axis(transfer.axes, axis)) route.parts *= bundle[axis];
    }
    if (index < 64 && ((kept >> index) & 1U) != 0 && transfer.trips > 0) {
      for (auto axis = order.rbegin(); axis != order.rend() && !has_axis(transfer.axes, *axis);
           ++axis) {
        route.kept_over |= 1U << *axis;
      }
    }
    const bool once = transfer.peer.defined() || (wave_count == 1 && transfer.trips == 1);
    route.entries = route.kept_over != 0 && transfer.trips > 1 ? transfer.trips : once ? 1 : depth;
    scratchpad_bytes += route.entries * route.parts * transfer.tile_bytes;
  }
  // What is left over holds a bundle's results, so that the next wave need not wait for DRAM.
  for (size_t index = 0; index < routes.size() && wave_count > 1; ++index) {
    const Transfer& transfer = flow.transfers[index];
    if (!transfer.is_store || transfer.peer.defined()) continue;
    const int64_t spare = flow.setting->mesh().core.scratchpad_bytes - scratchpad_bytes;
    const int64_t more = std::max<int64_t>(
        std::min(spare / transfer.tile_bytes, bundle_size - routes[index].entries), 0);
    routes[index].entries += more;
    scratchpad_bytes += more * transfer.tile_bytes;
  }
}

std::array<bool, 2> Placement::levelled(const Dataflow& flow, const Node& loop) const {
  std::array<bool, 2> sides_levelled{};
  if (flow.uneven < 0) return sides_levelled;
  const auto visit = [&](const auto& self, const Node& node) -> void {
    for (const int index : node.transfers) {
      for (size_t side = 0; side < 2; ++side) {
        sides_levelled[side] =
            sides_levelled[side] || has_axis(routes[index].shared[side], flow.uneven);
      }
    }
    for (const Node& inner : node.body) self(self, inner);
  };
  if (loop.can_level) visit(visit, loop);
  return sides_levelled;
}

std::vector<std::array<int, 4>> Placement::groups(const Route& route) const {
  std::vector<std::array<int, 4>> found;
  for (int y = 0; y < used[1]; y += route.group[1]) {
    for (int x = 0; x < used[0]; x += route.group[0]) {
      found.push_back({x, y, x + sender(route, 0, y / route.group[1]),
                       y + sender(route, 1, x / route.group[0])});
    }
  }
  return found;
}

PerAxis Placement::first_block(int column, int row) const {
  PerAxis block{};
  for (size_t side = 0; side < 2; ++side) {
    int rest = side == 0 ? column : row;
    for (const Digit& digit : sides[side]) {
      block[digit.axis] +=
          rest % digit.size * (side == 0 ? 1 : spans[digit.axis][0]) * bundle[digit.axis];
      rest /= digit.size;
    }
  }
  return block;
}

std::vector<Note> describe(const Dataflow& flow, const Placement& placement) {
  std::vector<Note> notes;
  const auto name = [&](size_t axis) { return flow.axes[axis].variable->name; };
  notes.push_back({flow.kernel.location,
                   fmt::format("{}×{} cores, each using {} KiB", placement.used[0],
                               placement.used[1], ceil_div(placement.scratchpad_bytes, 1024))});
  for (size_t axis = 0; axis < flow.axes.size(); ++axis) {
    std::vector<std::string> parts;
    const auto add = [&](int64_t count, const char* words) {
      if (count > 1) parts.push_back(fmt::format(fmt::runtime(words), count));
    };
    add(placement.spans[axis][0], "{} columns");
    add(placement.spans[axis][1], "{} rows");
    add(placement.bundle[axis], "bundles of {}");
    const bool inner =
        placement.order.size() > 1 && placement.order.back() == static_cast<int>(axis);
    add(placement.waves[axis], inner ? "{} waves, innermost" : "{} waves");
    notes.push_back(
        {flow.kernel.location,
         fmt::format("{} ({}): {}", name(axis), flow.axes[axis].extent, fmt::join(parts, ", "))});
  }
  for (size_t index = 0; index < flow.transfers.size(); ++index) {
    const Transfer& transfer = flow.transfers[index];
    const Route& route = placement.routes[index];
    if (transfer.peer.defined()) {
      if (transfer.is_store)
        notes.push_back({transfer.location, transfer.tile->name + " is merged in a tree"});
      continue;
    }
    std::string text = fmt::format(
        "{} ({}) is {}", transfer.region.buffer()->name,
        transfer.region.long_axes().empty() ? "1" : shape_text(transfer.region.long_extents()),
        transfer.is_store ? "stored" : "loaded");
    const Format format = flow.formats.at(transfer.tile);
    if (format.block_bits != 0) {
      text += fmt::format(" as block floats of {} bits", format.block_bits);
    } else if (format.type != transfer.tile->type) {
      text += " as " + format.type.name();
    }
    if (transfer.by_rows) text += " row by row";
    if (route.group_size() > 1) {
      text += fmt::format(" by {} of {}×{} cores and multicast",
                          placement.spread_senders ? "one" : "the first", route.group[0],
                          route.group[1]);
    }
    for (size_t axis = 0; axis < flow.axes.size(); ++axis) {
      if (has_axis(route.kept_over, axis)) text += ", kept over the waves of " + name(axis);
    }
    notes.push_back({transfer.location, fmt::format("{}; {} buffer{}", text, route.entries,
                                                    route.entries > 1 ? "s" : "")});
  }
  notes.insert(notes.end(), flow.notes.begin(), flow.notes.end());
  return notes;
}

}  // namespace smalti::mesh
