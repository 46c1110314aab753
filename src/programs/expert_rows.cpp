#include "programs/expert_rows.h"

#include <algorithm>

namespace smalti::programs {
namespace {

enum Field : int { kFirst, kEnd, kExpert, kIsIdle };

Buffer declare_table() {
  return T::Tensor("RowTiles", {T::dynamic("slots"), kRowTableFields}, T::int32);
}

}  // namespace

Value scan_for_count(const Buffer& counts, const Value& rows, const Value& height) {
  const T::Variable left = T::alloc_var("left", T::int32, rows);
  const T::Variable tiles = T::alloc_var("tiles", T::int32);
  for (auto expert : T::serial(counts.shape()[0])) {
    const Value own = T::let("rows", T::min(T::max(counts(expert), 0), left));
    tiles += ceil_div(own, height);
    left -= own;
  }
  return T::let("count", tiles + ceil_div(left, height));
}

RowTile scan_for_tile(const Buffer& counts, const Value& rows, const Value& tile,
                      const Value& height) {
  const Value experts = counts.shape()[0];
  const T::Variable start = T::alloc_var("start", T::int32);
  const T::Variable ahead = T::alloc_var("ahead", T::int32, tile);
  const T::Variable expert = T::alloc_var("expert", T::int32);
  const auto count = [&] { return T::min(T::max(counts(expert), 0), rows - start); };
  T::While(expert < experts && ahead >= ceil_div(count(), height), [&] {
    const Value own = T::let("rows", count());
    ahead -= ceil_div(own, height);
    start += own;
    expert += 1;
  });
  const Value is_idle = T::let("is_idle", expert == experts);
  return {T::let("first", start + ahead * height),
          T::let("end", T::if_then_else(is_idle, rows, start + count())),
          T::let("expert", T::min(expert, experts - 1)), is_idle};
}

RowTable::RowTable() : table_(declare_table()) {}

RowTile RowTable::operator[](const Value& tile) const {
  const auto field = [&](const char* name, int number) {
    return T::let(name, table_(1 + tile, number));
  };
  return {field("first", kFirst), field("end", kEnd), field("expert", kExpert),
          T::let("is_idle", table_(1 + tile, int{kIsIdle}) != 0)};
}

PrimFunc tabulate_rows(int64_t most_experts) {
  const int threads = static_cast<int>(std::clamp<int64_t>(most_experts, 32, 512));
  return T::prim_func("tabulate_rows", [&] {
    const Value experts = T::dynamic("experts");
    const Buffer counts = T::Tensor("Counts", {experts}, T::int32);
    const Buffer table = declare_table();
    const Value rows = T::max(T::Scalar("rows", T::int32), 0);
    const Value height = T::max(T::Scalar("height", T::int32), 1);
    const auto write = [&](const Value& tile, const std::array<Value, kRowTableFields>& fields) {
      for (int i = 0; i < kRowTableFields; ++i) table(1 + tile, i) = fields[i];
    };
    for ([[maybe_unused]] auto block : T::Kernel(1, {.threads = threads})) {
      T::annotate_plan({.early_launch = true});
      // The rows that are left over are those of one more expert.
      const auto wanted = [&](const Value& e) {
        return T::cast(T::if_then_else(e < experts, T::max(counts(e), 0), rows), T::int64);
      };
      const auto clipped = [&](const Value& row) { return T::cast(T::min(row, rows), T::int32); };
      const Buffer sums = T::alloc_fragment("sums", {most_experts}, T::int64);
      const Buffer starts = T::alloc_fragment("starts", {most_experts}, T::int32);
      const Buffer tiles = T::alloc_fragment("tiles", {most_experts}, T::int32);
      const Buffer tile_ends = T::alloc_shared("tile_ends", {most_experts}, T::int32);
      for (auto e : T::Parallel(most_experts)) sums(e) = wanted(e);
      T::cumsum(sums, sums);
      for (auto e : T::Parallel(most_experts)) {
        starts(e) = clipped(sums(e) - wanted(e));
        tiles(e) = ceil_div(clipped(sums(e)) - starts(e), height);
      }
      T::cumsum(tiles, tile_ends);
      for (auto e : T::Parallel(most_experts)) {
        for (auto i : T::serial(tiles(e))) {
          write(tile_ends(e) - tiles(e) + i,
                {starts(e) + i * height, clipped(sums(e)), T::min(e, experts - 1),
                 T::cast(e >= experts, T::int32)});
        }
      }
      const Value count = T::let("count", tile_ends(most_experts - 1));
      for (auto i : T::Parallel(table.shape()[0] - 1 - count)) write(count + i, {rows, rows, 0, 1});
      for ([[maybe_unused]] auto once : T::Parallel(1)) table(0, 0) = count;
    }
  });
}

}  // namespace smalti::programs
