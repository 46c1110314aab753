#include "programs/paged_attention.h"

namespace smalti::programs {
namespace {

/// A block's way through its sequence's keys. A tile of them is loaded in pieces, each of which
/// lies in one page.
///
/// The slots after the last key may hold NaN, which a weight of zero would not hide. So the piece
/// that has that key moves back to end on it. It then starts with zeros from before its page, or
/// with keys that were seen already, and the mask hides either.
class PageWalk {
 public:
  PageWalk(const PagedTensors& all, const Mask& mask, const Paging& paging,
           const AttentionTiles& tiles, const Value& part)
      : all_(all), mask_(mask), paging_(paging), t_(tiles), piece_(paging.piece_of(tiles.keys)) {
    // No page that lies wholly before the window is read.
    const Value oldest = T::let("oldest", mask.first_seen(all.position(0)) / piece_ * piece_);
    const Value end = mask.end_seen(all.position(all.rows() - 1), all.keys());
    const Value needed =
        T::let("needed", T::if_then_else(all.rows() > 0, ceil_div(end - oldest, tiles.keys), 0));
    const Value share = T::let("share", ceil_div(needed, all.parts()));
    steps_.rebind(T::let("steps", T::max(T::min(share, needed - part * share), 0)));
    origin_.rebind(T::let("origin", oldest + part * share * tiles.keys));
    plain_from_.rebind(T::let("plain_from", mask.first_seen(all.position(all.rows() - 1))));
    plain_to_.rebind(T::let("plain_to", mask.end_seen(all.position(0), all.keys()) - tiles.keys));
  }

  const Value& steps() const { return steps_; }

  void load(const Buffer& cache, const Value& step, const Value& column, const Buffer& tile) const {
    if (piece_ == 1) {
      for (auto [i, j] : T::Parallel(t_.keys, tile.shape()[1]))
        tile(i, j) = all_.cached(cache, first(step) + i, column + j);
      return;
    }
    // The copies follow each other, so that the compiler takes them for one.
    std::vector<Value> pages;
    for (int64_t row = 0; row < t_.keys; row += piece_)
      pages.push_back(T::let("page", all_.page_of(first(step) + row)));
    for (int64_t row = 0; row < t_.keys; row += piece_) {
      const Value back = T::min(T::max(row + piece_ - within(step, all_.keys()), 0), piece_);
      const Value slot =
          piece_ == paging_.page
              ? -back
              : T::if_then_else(back < piece_, (first(step) + row) % paging_.page - back, -piece_);
      T::copy(
          {all_.in_page(cache, pages[row / piece_], slot, column), {1, piece_, 1, tile.shape()[1]}},
          {tile(row, 0), {piece_, tile.shape()[1]}});
    }
  }

  Value sees(const Value& step, const Value& i, const Value& j) const {
    // The columns from `moved` on have moved `back`, and so many of them are hidden.
    const Value moved = within(step, all_.keys() / piece_ * piece_);
    const Value back = piece_ - all_.keys() % piece_;
    const auto column_of = [&](const Value& key) {
      const Value own = within(step, key);
      return piece_ == 1 ? own : T::if_then_else(own < moved, own, own + back);
    };
    Value is_seen = j <= column_of(mask_.end_seen(all_.position(i), all_.keys()) - 1);
    if (mask_.left()) is_seen.rebind(is_seen && j >= column_of(mask_.first_seen(all_.position(i))));
    if (piece_ > 1) is_seen.rebind(is_seen && (j < moved || j >= moved + back));
    // This tells the compiler which tiles need no mask.
    const Value is_plain = first(step) >= plain_from_ && first(step) <= plain_to_;
    return is_plain || is_seen;
  }

 private:
  Value first(const Value& step) const { return origin_ + step * t_.keys; }
  /// A key's place in the step's tile, or just outside it.
  Value within(const Value& step, const Value& key) const {
    return T::min(T::max(key - first(step), -1), t_.keys);
  }

  const PagedTensors& all_;
  const Mask& mask_;
  const Paging& paging_;
  const AttentionTiles& t_;
  int64_t piece_;
  Value origin_ = 0, steps_ = 0;
  Value plain_from_ = 0, plain_to_ = 0;  ///< Every row sees the whole of a tile that starts here.
};

}  // namespace

PagedTensors::PagedTensors(const AttentionKind& kind, const Paging& paging, bool on_gpu)
    : kind_(kind), paging_(paging) {
  const auto input = on_gpu ? aligned_tensor : strided_tensor;
  const Value pages = T::dynamic("pages");
  q_ = input("Q", {tokens_, heads_, kind.key_size}, kind.type);
  k = input("K", {pages, paging.page, key_heads_, kind.key_size}, kind.type);
  v = input("V", {pages, paging.page, key_heads_, kind.value_size}, kind.type);
  table_ = strided_tensor("Table", {sequences_, T::dynamic("width")}, T::int32);
  starts_ = T::Tensor("Starts", {T::dynamic("borders")}, T::int32);
  lengths_ = T::Tensor("Lengths", {sequences_}, T::int32);
  if (kind.sinks) sinks_ = T::Tensor("Sinks", {heads_}, *kind.sinks);
  Extents rows{tokens_, heads_};
  if (kind.is_split) {
    parts_.rebind(T::dynamic("parts"));
    rows.insert(rows.begin(), parts_);
  }
  out_ = T::Tensor("Out", joined(rows, {kind.value_size}), kind.result_type.value_or(kind.type));
  if (kind.gives_log_sums)
    logs_ = T::Tensor("Logs", {T::dynamic("rows", T::int64)}, sum_type(kind.type));
}

// Each sequence is given room for height - 1 more tokens than it has, so its first tile follows
// from its first token alone. The tokens after the last sequence count as one more.
Value PagedTensors::first_tile(const Value& sequence, const Value& height) const {
  return (starts_(sequence) + sequence * (height - 1)) / height;
}

Value PagedTensors::tiles(const Value& height) const {
  return (tokens_ + (sequences_ + 1) * (height - 1)) / height;
}

Value PagedTensors::sequence_of(const Value& tile, const Value& height) const {
  // Where each sequence has one token, it has the tile of its own number.
  const Value guess = T::let("guess", T::min(tile, sequences_));
  const Value own = T::let("own", first_tile(guess, height));
  const Value next = T::let("next", first_tile(guess + 1, height));
  const Value is_right = T::let("is_right", own <= tile && (tile < next || guess == sequences_));
  const T::Variable low = T::alloc_var("low", T::int32, T::if_then_else(is_right, guess, 0));
  const T::Variable high =
      T::alloc_var("high", T::int32, T::if_then_else(is_right, guess, sequences_));
  T::While(low < high, [&] {
    const Value middle = T::let("middle", high - (high - low) / 2);
    T::If(
        first_tile(middle, height) <= tile, [&] { low = middle; }, [&] { high = middle - 1; });
  });
  return T::let("sequence", low);
}

void PagedTensors::enter(const Value& group, const Value& tile, const Value& part,
                         const Value& height) {
  const auto within = [](const Value& value, const Value& most) {
    return T::min(T::max(value, 0), most);
  };
  if (paging_.has_constant_tables) {
    for (const Buffer& table : {table_, starts_, lengths_}) T::annotate_constant(table);
  }
  sequence_.rebind(sequence_of(tile, height));
  const Value end = T::let(
      "end",
      T::if_then_else(sequence_ < sequences_, within(starts_(sequence_ + 1), tokens_), tokens_));
  const Value start = starts_(sequence_) + (tile - first_tile(sequence_, height)) * height;
  first_.rebind(T::let("first", within(start, tokens_)));
  count_.rebind(T::let("count", within(end - first_, height)));
  const Value room = T::min(table_.shape()[1], Mask::kLongestWindow / paging_.page) * paging_.page;
  length_.rebind(T::let("length", within(lengths_(sequence_), room)));
  position_.rebind(T::let("position", length_ - (end - first_)));
  head_.rebind(T::let("head", group * paging_.group));
  key_head_.rebind(T::let("key_head", head_ / (heads_ / key_heads_)));
  part_.rebind(part);
}

T::Element PagedTensors::query(const Value& row, const Value& column) const {
  return q_(first_ + row / paging_.group, head_ + modulo(row, paging_.group), column);
}

T::Element PagedTensors::in_page(const Buffer& cache, const Value& page, const Value& slot,
                                 const Value& column) const {
  return cache(page, slot, key_head_, column);
}

Value PagedTensors::page_of(const Value& key) const {
  return table_(sequence_, key / paging_.page);
}

T::Element PagedTensors::cached(const Buffer& cache, const Value& key, const Value& column) const {
  const Value held = T::max(T::min(key, length_ - 1), 0);
  return in_page(cache, page_of(held), modulo(held, paging_.page), column);
}

std::optional<Value> PagedTensors::sink(const Value& row) const {
  return sink_of(sinks_, head_ + modulo(row, paging_.group), part_);
}

T::Element PagedTensors::result(const Value& row, const Value& column) const {
  const Extents place{first_ + row / paging_.group, head_ + modulo(row, paging_.group), column};
  return out_.at(kind_.is_split ? joined({part_}, place) : place);
}

T::Element PagedTensors::log_sum(const Value& row) const {
  const Value token = T::cast(part_, T::int64) * tokens_ + first_ + row / paging_.group;
  return logs_(token * heads_ + head_ + modulo(row, paging_.group));
}

PrimFunc paged_attention(const AttentionKind& kind, const Paging& paging,
                         const AttentionTiles& tiles) {
  const int64_t value_blocks = ceil_div(kind.value_size, tiles.width);
  const int64_t height = tiles.queries / paging.group;
  return T::prim_func("paged_attention", [&] {
    PagedTensors all(kind, paging, true);
    const Mask mask(kind.causal, kind.is_windowed);
    for (auto [bx, by] : T::Kernel(value_blocks * all.parts() * all.groups(), all.tiles(height),
                                   {.threads = tiles.threads})) {
      if (tiles.warps_share_keys) T::annotate_plan({.early_launch = true});
      const FlashBlock flash(kind.scoring(), tiles);
      const Value column = modulo(bx, value_blocks) * tiles.width;
      const auto [group, part] = divide(bx / value_blocks, all.parts());
      // A sequence's longest tiles come first.
      all.enter(group, all.tiles(height) - 1 - by, part, height);
      const PageWalk walk(all, mask, paging, tiles, part);

      flash.attend(
          {.steps = walk.steps(),
           .load_queries =
               [&](const Value& from, const Buffer& tile) {
                 for (auto [i, j] : T::Parallel(tiles.queries, tiles.depth))
                   tile(i, j) = all.query(i, from + j);
               },
           .load_keys = [&](const Value& step, const Value& from,
                            const Buffer& tile) { walk.load(all.k, step, from, tile); },
           .load_values = [&](const Value& step,
                              const Buffer& tile) { walk.load(all.v, step, column, tile); },
           .sees = [&](const Value& step, const Value& i,
                       const Value& j) { return walk.sees(step, i, j); }});

      if (kind.gives_log_sums) {
        for (auto i : T::Parallel(tiles.queries)) {
          const Value log = T::let("log", flash.end(i, all.sink(i)).log_sum());
          T::If(column == 0 && i < all.rows(), [&] { all.log_sum(i) = log; });
        }
      }
      Buffer results = flash.normalised([&](const Value& i) { return all.sink(i); });
      if (!kind.is_split || tiles.warps_share_keys) {
        // By way of shared memory, so that whole rows are stored at once.
        const Buffer staged =
            T::alloc_shared("staged", results.shape(), kind.result_type.value_or(kind.type));
        T::copy(results, staged);
        results = staged;
      }
      for (auto at : T::Parallel(tiles.queries, tiles.width))
        T::If(at[0] < all.rows(), [&] { all.result(at[0], column + at[1]) = results.at(at); });
    }
  });
}

}  // namespace smalti::programs
