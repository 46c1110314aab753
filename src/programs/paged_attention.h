// Attention of packed queries over a paged cache. A row of a tile is one head of one token, so the
// heads that share keys read them once.
#pragma once

#include <numeric>

#include "programs/attention.h"

namespace smalti::programs {

struct Paging {
  int64_t page = 0;   ///< The keys in one.
  int64_t group = 1;  ///< The heads in a tile. It divides those that share a head of keys.
  bool has_constant_tables = false;

  /// The longest pieces of a tile of keys that each lie in one page. Short ones do not pay, and the
  /// keys are then gathered one by one.
  int64_t piece_of(int64_t keys) const {
    return std::gcd(page, keys) < 16 ? 1 : std::gcd(page, keys);
  }
};

/// Declares the parameters that the paged programs begin with, and finds a block's part of them.
///
///   q        (tokens, heads, size)
///   k, v     (pages, page, key heads, size)
///   table    (sequences, width): the numbers of each sequence's pages, in order
///   starts   (sequences + 1): each one's first token. Tokens after the last see no key
///   lengths  (sequences): each one's keys, of which its queries' own are the last
///   [sinks]  (heads)
///   out      ([parts], tokens, heads, size), and [their log-sums], which are flat
class PagedTensors {
 public:
  PagedTensors(const AttentionKind& kind, const Paging& paging, bool on_gpu);

  /// The extents of the grid, for tiles of up to `height` tokens.
  Value groups() const { return heads_ / paging_.group; }
  Value tiles(const Value& height) const;
  const Value& parts() const { return parts_; }

  /// In the open kernel, makes all that follows be about that block.
  void enter(const Value& group, const Value& tile, const Value& part, const Value& height);
  /// Of the tile. There may be none.
  Value rows() const { return count_ * paging_.group; }
  const Value& keys() const { return length_; }
  Value position(const Value& row) const { return position_ + row / paging_.group; }

  T::Element query(const Value& row, const Value& column) const;
  Value page_of(const Value& key) const;
  T::Element in_page(const Buffer& cache, const Value& page, const Value& slot,
                     const Value& column) const;
  /// A key past the last gives the last, since an unused slot may hold a NaN.
  T::Element cached(const Buffer& cache, const Value& key, const Value& column) const;
  std::optional<Value> sink(const Value& row) const;
  T::Element result(const Value& row, const Value& column) const;
  T::Element log_sum(const Value& row) const;

  Buffer k, v;

 private:
  Value first_tile(const Value& sequence, const Value& height) const;
  Value sequence_of(const Value& tile, const Value& height) const;

  const AttentionKind& kind_;
  const Paging& paging_;
  Value tokens_ = T::dynamic("tokens");
  Value heads_ = T::dynamic("heads");
  Value key_heads_ = T::dynamic("key_heads");
  Value sequences_ = T::dynamic("sequences");
  Value parts_ = 1;
  Buffer q_, table_, starts_, lengths_, sinks_, out_, logs_;
  Value sequence_ = 0, first_ = 0, count_ = 0, length_ = 0, position_ = 0;
  Value head_ = 0, key_head_ = 0, part_ = 0;
};

/// (the PagedTensors, [left], [right]), on a GPU. A tile holds whole tokens.
PrimFunc paged_attention(const AttentionKind& kind, const Paging& paging,
                         const AttentionTiles& tiles);

}  // namespace smalti::programs
