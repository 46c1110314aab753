#include "programs/cpu_attention.h"

namespace smalti::programs {
namespace {

/// The tensors, and a block's share of them.
struct Frame {
  Frame(const AttentionKind& kind, const CpuAttentionTiles& tiles,
        const std::optional<Paging>& paging)
      : t_(tiles),
        kind_(kind),
        paging_(paging),
        piece_(paging && tiles.takes_dots ? paging->piece_of(tiles.keys) : 1),
        scoring_(kind.scoring()),
        sum_(sum_type(kind.type)),
        nothing_(-T::infinity(sum_)) {}

  /// `body` gets the block's number of queries.
  using Body = std::function<void(const Value&)>;
  void launch(const Body& body) { paging_ ? launch_paged(*paging_, body) : launch_dense(body); }

  void launch_dense(const Body& body) {
    const Value batch = T::dynamic("batch");
    const Value heads = T::dynamic("heads");
    const Value key_heads = T::dynamic("key_heads");
    all_q_ = strided_tensor("Q", {batch, heads, queries_, kind_.key_size}, kind_.type);
    all_k_ = strided_tensor("K", {batch, key_heads, keys_, kind_.key_size}, kind_.type);
    all_v_ = strided_tensor("V", {batch, key_heads, keys_, kind_.value_size}, kind_.type);
    if (kind_.sinks) sinks_ = T::Tensor("Sinks", {T::dynamic("sinks")}, *kind_.sinks);
    const Value parts = kind_.is_split ? T::dynamic("parts") : 1;
    result_ = T::Tensor("Out", kind_.in_result({batch, heads, parts, queries_, kind_.value_size}),
                        kind_.result_type.value_or(kind_.type));
    if (kind_.gives_log_sums)
      logs_ = T::Tensor("Logs", kind_.in_result({batch, heads, parts, queries_}), sum_);
    const Value height = declare_scalars();
    const Value row_blocks = ceil_div(queries_, height);
    for (auto [bx, by] : T::Kernel(row_blocks, parts * heads * batch, {.threads = 1})) {
      row_.rebind(T::let("row", T::max((row_blocks - 1 - bx) * height, 0)));  // Longest first.
      part_.rebind(T::let("part", modulo(by, parts)));
      head_.rebind(T::let("head", by / parts % heads));
      item_.rebind(T::let("item", by / parts / heads));
      key_head_.rebind(T::let("key_head", head_ / (heads / key_heads)));
      const Value rows = T::min(height, queries_ - row_);
      share_keys(rows, parts);
      body(rows);
    }
  }

  void launch_paged(const Paging& paging, const Body& body) {
    PagedTensors& all = paged_.emplace(kind_, paging, false);
    all_k_ = all.k;
    all_v_ = all.v;
    const Value height = T::max(declare_scalars() / paging.group, 1);
    for (auto [bx, by] : T::Kernel(all.tiles(height), all.parts() * all.groups(), {.threads = 1})) {
      part_.rebind(T::let("part", modulo(by, all.parts())));
      all.enter(by / all.parts(), all.tiles(height) - 1 - bx, part_, height);
      keys_.rebind(all.keys());
      const Value rows = T::min(all.rows(), t_.panels * t_.panel);
      T::If(rows > 0, [&] {
        share_keys(rows, all.parts());
        body(rows);
      });
    }
  }

  /// Gives the most queries in a block.
  Value declare_scalars() {
    mask_.emplace(kind_.causal, kind_.is_windowed);
    return T::min(T::max(T::Scalar("height", T::int32), 1), t_.panels * t_.panel);
  }

  void share_keys(const Value& rows, const Value& parts) {
    if (kind_.is_windowed) origin_.rebind(T::let("origin", first_seen_by(row_) / piece_ * piece_));
    const Value tiles = T::let("tiles", ceil_div(seen_by(row_ + rows - 1) - origin_, t_.keys));
    const Value share = T::let("share", ceil_div(tiles, parts));
    skipped_.rebind(T::max(part_ * share, 0));
    turns_.rebind(T::min(share, tiles - skipped_));
  }

  /// Of the block's tile of keys in that turn.
  Value first_key(const Value& turn) const { return origin_ + (skipped_ + turn) * t_.keys; }

  T::Element query_at(const Value& query, const Value& column) const {
    return paged_ ? paged_->query(query, column) : all_q_(item_, head_, query, column);
  }
  /// An element of the keys or of the values.
  T::Element key_at(const Buffer& tensor, const Value& key, const Value& column) const {
    return paged_ ? paged_->cached(tensor, key, column) : tensor(item_, key_head_, key, column);
  }
  T::Element result(const Value& query, const Value& column) const {
    return paged_ ? paged_->result(query, column)
                  : result_.at(kind_.in_result({item_, head_, part_, query, column}));
  }

  Value position(const Value& query) const {
    return paged_ ? paged_->position(query) : kind_.position(query, queries_, keys_);
  }
  /// A query sees the keys from the one up to the other.
  Value first_seen_by(const Value& query) const {
    return mask_.value().first_seen(position(query));
  }
  Value seen_by(const Value& query) const { return mask_.value().end_seen(position(query), keys_); }
  Value sees(const Value& query, const Value& key) const {
    const Value is_early = key < seen_by(query);
    return kind_.is_windowed ? is_early && key >= first_seen_by(query) : is_early;
  }

  /// From products, or with a cap from their tanh, to bits.
  Value scale() const { return T::cast(scoring_.to_bits(), sum_); }
  Value capped_in_bits(const Value& product) const { return scoring_.capped(product) * scale(); }

  /// A query that has seen no key yet has no peak to subtract.
  Value shift_for(const Value& peak) const { return T::if_then_else(peak == nothing_, 0, peak); }

  /// Writes a query's log-sum if that is wanted, and gives the factor for its weighted sums.
  Value close(const Value& query, const Value& peak_in_bits, const Value& total) const {
    const SoftmaxEnd end(peak_in_bits, total,
                         paged_ ? paged_->sink(query)
                                : sink_of(sinks_, kind_.sink_head(head_, query, queries_), part_));
    if (logs_) logs_.at(kind_.in_result({item_, head_, part_, query})) = end.log_sum();
    if (paged_ && kind_.gives_log_sums)
      T::If(query < paged_->rows(), [&] { paged_->log_sum(query) = end.log_sum(); });
    return end.factor();
  }

  const CpuAttentionTiles& t_;
  const AttentionKind& kind_;
  const std::optional<Paging>& paging_;
  int64_t piece_;  ///< Above 1, tiles are read in pieces of so many keys, each from one page.
  Scoring scoring_;
  DataType sum_;
  Value nothing_;
  Value queries_ = T::dynamic("queries");
  Value keys_ = T::dynamic("keys");
  std::optional<PagedTensors> paged_;
  std::optional<Mask> mask_;
  Buffer all_q_, all_k_, all_v_, sinks_, result_, logs_;
  Value item_ = 0, head_ = 0, key_head_ = 0, part_ = 0, row_ = 0;
  Value origin_ = 0, skipped_ = 0, turns_ = 0;
};

class ByDots : Frame {
 public:
  using Frame::Frame;

  void record() {
    launch([&](const Value& count) { attend(count); });
  }

 private:
  void attend(const Value& count) {
    const int64_t rows = t_.panel;
    const int64_t depth = round_up(kind_.key_size, t_.lanes);
    q_ = T::alloc_shared("q", {rows, depth}, sum_);
    scores_ = T::alloc_fragment("scores", {rows, t_.keys}, sum_);
    out_ = T::alloc_fragment("out", {rows, kind_.value_size}, sum_);
    const Buffer peak = T::alloc_fragment("peak", {rows}, sum_);
    const Buffer rescale = T::alloc_fragment("rescale", {rows}, sum_);
    const Buffer total = T::alloc_fragment("total", {rows}, sum_);
    for (auto [i, j] : T::Parallel(rows, depth)) {
      const Value value = T::cast(query_at(row_ + i, j), sum_);
      q_(i, j) = scoring_.is_capped() ? value : value * scale();
    }
    T::clear(out_);
    T::clear(total);
    T::fill(peak, nothing_);
    for (auto turn : T::serial(turns_)) {
      const Value first = first_key(turn);
      const Value valid = T::min(keys_ - first, t_.keys);
      each_run(first, valid, [&](const Run& run) { score(run); });
      if (scoring_.is_capped()) {
        for (auto [i, j] : T::Parallel(rows, valid)) scores_(i, j) = capped_in_bits(scores_(i, j));
      }
      for (auto [i, j] : T::Parallel(rows, t_.keys))
        scores_(i, j) = T::if_then_else(sees(row_ + i, first + j), scores_(i, j), nothing_);
      T::copy(peak, rescale);
      T::reduce_max(scores_, peak, {.clear = false});
      for (auto i : T::Parallel(rows)) rescale(i) = T::exp2(rescale(i) - shift_for(peak(i)));
      for (auto [i, j] : T::Parallel(rows, t_.keys))
        scores_(i, j) = T::exp2(scores_(i, j) - shift_for(peak(i)));
      for (auto i : T::Parallel(rows)) total(i) *= rescale(i);
      for (auto [i, j] : T::Parallel(rows, kind_.value_size)) out_(i, j) *= rescale(i);
      T::reduce_sum(scores_, total, {.clear = false});
      each_run(first, valid, [&](const Run& run) { add_values(run); });
    }
    for (auto i : T::Parallel(rows)) total(i) = close(row_ + i, peak(i), total(i));
    for (auto [i, j] : T::Parallel(paged_ ? count : rows, kind_.value_size))
      result(row_ + i, j) = out_(i, j) * total(i);
  }

  /// A core reads faster from several parts of a tile at once than from one.
  static constexpr int kStreams = 4;

  /// Some keys of a tile that lie evenly in their tensor.
  struct Run {
    Value start;  ///< In the tile.
    Value count;
    /// An element of the run's key, or value, of that number.
    std::function<Value(const Buffer& tensor, const Value& key, const Value& column)> at;
  };

  void each_run(const Value& first, const Value& valid,
                const std::function<void(const Run&)>& body) const {
    if (piece_ == 1) {
      return body({0, valid, [&](const Buffer& tensor, const Value& key, const Value& column) {
                     return key_at(tensor, first + key, column);
                   }});
    }
    const PagedTensors& all = paged_.value();
    for (auto number : T::serial(ceil_div(valid, piece_))) {
      const Value key = first + number * piece_;
      const Value page = T::let("page", all.page_of(key));
      const Value slot = T::let("slot", key % paging_.value().page);
      const Value count = T::min(valid - number * piece_, piece_);
      body({number * piece_, count,
            [&](const Buffer& tensor, const Value& own, const Value& column) {
              return all.in_page(tensor, page, slot + T::min(own, count - 1), column);
            }});
    }
  }

  /// `body` gets a key of each stream, which may be just past the `valid` ones.
  void stream(const Value& valid, int64_t size,
              const std::function<void(const std::vector<Value>&)>& body) const {
    constexpr int64_t kBytesAhead = 1024;
    const Value length = T::let("length", ceil_div(valid, kStreams));
    const int64_t stages = ceil_div(kBytesAhead, std::max<int64_t>(size * kind_.type.bytes(), 64));
    for (auto step : T::Pipelined(length, {.num_stages = static_cast<int>(stages)})) {
      std::vector<Value> keys;
      for (int i = 0; i < kStreams; ++i) keys.push_back(i * length + step);
      body(keys);
    }
  }

  void score(const Run& run) const {
    std::vector<Buffer> partials(t_.panel);
    for (Buffer& partial : partials) partial = T::alloc_fragment("partial", {t_.lanes}, sum_);
    const auto score_one = [&](const Value& key) {
      for (auto lane : T::Parallel(t_.lanes)) {
        std::vector<Value> sums(partials.size(), T::cast(0, sum_));
        for (int64_t at = 0; at < kind_.key_size; at += t_.lanes) {
          const Value value = T::let("key", T::cast(run.at(all_k_, key, at + lane), sum_));
          for (int row = 0; row < t_.panel; ++row)
            sums[row].rebind(T::let("sum", multiply_add(q_(row, at + lane), value, sums[row])));
        }
        for (int row = 0; row < t_.panel; ++row) partials[row](lane) = sums[row];
      }
      for (int row = 0; row < t_.panel; ++row)
        T::reduce_sum(partials[row], {scores_(row, run.start + key), {1, 1}});
    };
    stream(run.count, kind_.key_size, [&](const std::vector<Value>& keys) {
      for (auto i : T::serial(kStreams)) score_one(keys[0] + i * (keys[1] - keys[0]));
    });
  }

  void add_values(const Run& run) const {
    stream(run.count, kind_.value_size, [&](const std::vector<Value>& keys) {
      for (auto j : T::Parallel(kind_.value_size)) {
        std::vector<Value> values;
        for (const Value& key : keys)
          values.push_back(T::let("value", T::cast(run.at(all_v_, key, j), sum_)));
        for (int row = 0; row < t_.panel; ++row) {
          Value sum = out_(row, j);
          for (int i = 0; i < kStreams; ++i)
            sum.rebind(multiply_add(scores_(row, run.start + keys[i]), values[i], sum));
          out_(row, j) = sum;
        }
      }
    });
  }

  Buffer q_, scores_, out_;
};

class ByPanels : Frame {
 public:
  using Frame::Frame;

  void record() {
    launch([&](const Value& rows) {
      const Value panels = ceil_div(rows, t_.panel);
      const auto visit = [&](const Value& panel, const Value& first, const Value& is_first) {
        const Value seen = seen_by(top_of(panel + 1) - 1) - first;
        // With a window, a panel may start in any turn. Its sums are then cleared beforehand.
        const bool is_windowed = kind_.is_windowed;
        T::If(is_windowed ? seen > 0 && first_seen_by(top_of(panel)) < first + t_.keys : seen > 0,
              [&] { attend(panel, first, T::min(seen, t_.keys), is_windowed ? false : is_first); });
      };
      const auto write = [&](const Value& panel) {
        finish(panel, T::min(t_.panel, rows - panel * t_.panel));
      };
      allocate();
      if (t_.has_one_tile) {
        fetch(0);
        for (auto panel : T::Pipelined(panels, {.num_stages = 2})) {
          start(panel);
          visit(panel, 0, true);
          write(panel);
        }
        return;
      }
      for (auto panel : T::serial(panels)) start(panel);
      for (auto turn : T::Pipelined(turns_, {.num_stages = 2})) {
        fetch(first_key(turn));
        for (auto panel : T::serial(panels)) visit(panel, first_key(turn), turn == 0);
      }
      for (auto panel : T::serial(panels)) write(panel);
    });
  }

 private:
  Value top_of(const Value& panel) const { return row_ + panel * t_.panel; }
  /// Where the tiles hold a panel.
  Value slot_of(const Value& panel) const { return t_.has_one_tile ? 0 : panel; }

  /// Queries that are not rounded again are scaled as they are loaded.
  bool scales_queries() const { return t_.operand == sum_ && !scoring_.is_capped(); }
  Value in_bits(const Value& score) const {
    return scales_queries() || scoring_.is_capped() ? score : score * scale();
  }

  void allocate() {
    const int64_t slots = t_.has_one_tile ? 1 : t_.panels;
    q_ = T::alloc_shared("q", {slots, t_.depth, t_.panel}, t_.operand);
    if (t_.copies_keys) k_ = T::alloc_shared("k", {t_.keys, t_.depth}, t_.operand);
    if (t_.copies_values) v_ = T::alloc_shared("v", {t_.keys, t_.width}, t_.operand);
    scores_ = T::alloc_shared("scores", {t_.keys, t_.panel}, sum_);
    weights_ = T::alloc_shared("weights", {t_.keys, t_.panel}, t_.operand);
    out_ = T::alloc_shared("out", {slots, t_.width, t_.panel}, sum_);
    peak_ = T::alloc_shared("peak", {slots, t_.panel}, sum_);
    total_ = T::alloc_shared("total", {slots, t_.panel}, sum_);
  }

  /// A vector of a panel's queries at a time.
  void each_query(const std::function<void(const Value&)>& body) const {
    for (int64_t first = 0; first < t_.panel; first += t_.lanes) {
      for (auto lane : T::Parallel(t_.lanes)) body(first + lane);
    }
  }

  void start(const Value& panel) const {
    const Value slot = slot_of(panel);
    for (auto [i, j] : T::Parallel(t_.panel, t_.depth)) {
      const Value value = T::cast(query_at(top_of(panel) + i, j), t_.operand);
      q_(slot, j, i) = scales_queries() ? value * scale() : value;
    }
    each_query([&](const Value& i) {
      peak_(slot, i) = nothing_;
      total_(slot, i) = 0;
    });
    if (kind_.is_windowed) T::clear({out_(slot, 0, 0), {1, t_.width, t_.panel}});
  }

  void fetch(const Value& first) const {
    const auto copy = [&](const Buffer& tensor, const Buffer& tile, int64_t multiple) {
      const Value rows = ceil_div(T::min(keys_ - first, t_.keys), multiple) * multiple;
      if (!paged_) return T::copy(key_at(tensor, first, 0), {tile(0, 0), {rows, tile.shape()[1]}});
      for (auto i : T::serial(rows))
        T::copy(key_at(tensor, first + i, 0), {tile(i, 0), {1, tile.shape()[1]}});
    };
    if (k_) copy(all_k_, k_, t_.strip);
    if (v_) copy(all_v_, v_, t_.step);
  }

  /// Rows of a tile of keys or values, or of their tensor if there is no such tile.
  T::Region rows_of(const Buffer& tile, const Buffer& tensor, const Value& first, const Value& row,
                    int64_t count) const {
    if (tile) return {tile(row, 0), {count, tile.shape()[1]}};
    return {tensor(item_, key_head_, first + row, 0), {1, 1, count, tensor.shape()[3]}};
  }

  /// Adds `valid` keys, from `first` on, to the results of one panel.
  void attend(const Value& panel, const Value& first, const Value& valid,
              const Value& is_first) const {
    const Value slot = slot_of(panel);
    const Value strips = ceil_div(valid, t_.strip);
    for (auto strip : T::serial(strips)) {
      T::gemm(rows_of(k_, all_k_, first, strip * t_.strip, t_.strip),
              {q_(slot, 0, 0), {1, t_.depth, t_.panel}},
              {scores_(strip * t_.strip, 0), {t_.strip, t_.panel}}, {.clear_accum = true});
    }
    const Value rows = strips * t_.strip;
    if (scoring_.is_capped()) {
      for (auto [j, i] : T::Parallel(rows, t_.panel)) scores_(j, i) = capped_in_bits(scores_(j, i));
    }
    const Value top = top_of(panel);
    const auto mask = [&](const Value& from, const Value& to) {
      for (auto [j, i] : T::Parallel(to - from, t_.panel)) {
        const Value key = from + j;
        scores_(key, i) = T::if_then_else(sees(top + i, first + key), scores_(key, i), nothing_);
      }
    };
    const Value unmasked = T::max(T::min(seen_by(top) - first, valid), 0);
    mask(unmasked, rows);
    if (kind_.is_windowed) mask(0, T::min(first_seen_by(top + t_.panel - 1) - first, unmasked));
    raise_peaks(slot, rows, is_first);
    weigh(slot, rows);
    for (auto step : T::serial(ceil_div(valid, t_.step))) {
      T::gemm(rows_of(v_, all_v_, first, step * t_.step, t_.step),
              {weights_(step * t_.step, 0), {t_.step, t_.panel}},
              {out_(slot, 0, 0), {1, t_.width, t_.panel}},
              {.transpose_A = true, .clear_accum = is_first && step == 0});
    }
  }

  /// Calls `body` with the first of each kRows rows of scores, and with each query.
  static constexpr int64_t kRows = 4;
  void sweep(const Value& rows, const std::function<void(const Value&, const Value&)>& body) const {
    for (auto group : T::serial(rows / kRows))
      each_query([&](const Value& i) { body(group * kRows, i); });
  }

  /// A peak may lag behind the scores by a few bits, which spares most tiles the rescaling.
  void raise_peaks(const Value& slot, const Value& rows, const Value& is_first) const {
    constexpr int kLag = 8;
    const auto greater = [](const Value& value, const Value& other) {
      return T::let("greater", T::if_then_else(value > other, value, other));
    };
    const Buffer highest = T::alloc_fragment("highest", {t_.panel}, sum_);
    const Buffer rise = T::alloc_fragment("rise", {t_.panel}, sum_);
    const Buffer most = T::alloc_fragment("most", {1}, sum_);
    each_query([&](const Value& i) { highest(i) = peak_(slot, i); });
    sweep(rows, [&](const Value& row, const Value& i) {
      // A NaN may hide its neighbours, but it spoils the query's result anyway.
      const auto pair = [&](int at) {
        return greater(scores_(row + at, i), scores_(row + at + 1, i));
      };
      const Value upper = pair(0);
      highest(i) = greater(greater(upper, pair(2)), highest(i));
    });
    each_query([&](const Value& i) {
      const Value old = peak_(slot, i);
      rise(i) = T::if_then_else(highest(i) > old, in_bits(highest(i) - old), 0);
    });
    T::reduce_max(rise, most);
    T::If(most(0) > kLag, [&] {
      each_query([&](const Value& i) {
        peak_(slot, i) = highest(i);
        rise(i) = T::exp2(-rise(i));
        total_(slot, i) *= rise(i);
      });
      for (auto j : T::serial(T::if_then_else(is_first, 0, t_.width)))
        each_query([&](const Value& i) { out_(slot, j, i) *= rise(i); });
    });
  }

  void weigh(const Value& slot, const Value& rows) const {
    const Buffer shift = T::alloc_fragment("shift", {t_.panel}, sum_);
    const Buffer added = T::alloc_fragment("added", {t_.panel}, sum_);
    each_query([&](const Value& i) {
      shift(i) = shift_for(peak_(slot, i));
      added(i) = 0;
    });
    const bool narrows = t_.operand != sum_;
    const Buffer& kept = narrows ? scores_ : weights_;
    sweep(rows, [&](const Value& row, const Value& i) {
      for (int at = 0; at < kRows; ++at) {
        const Value weight = T::let("weight", T::exp2(in_bits(scores_(row + at, i) - shift(i))));
        kept(row + at, i) = weight;
        added(i) += weight;
      }
    });
    each_query([&](const Value& i) { total_(slot, i) += added(i); });
    if (narrows) T::copy(scores_(0, 0), {weights_(0, 0), {rows, t_.panel}});
  }

  void finish(const Value& panel, const Value& count) const {
    const Value slot = slot_of(panel);
    const Value top = top_of(panel);
    const Buffer factor = T::alloc_fragment("factor", {t_.panel}, sum_);
    each_query([&](const Value& i) {
      factor(i) = close(top + i, in_bits(peak_(slot, i)), total_(slot, i));
    });
    for (auto [i, j] : T::Parallel(count, kind_.value_size)) {
      const Value value = T::let("value", out_(slot, j, i) * factor(i));
      result(top + i, j) = T::if_then_else(total_(slot, i) == 0, 0, value);
    }
  }

  Buffer q_, k_, v_, scores_, weights_, out_, peak_, total_;
};

}  // namespace

PrimFunc cpu_attention(const AttentionKind& kind, const CpuAttentionTiles& tiles,
                       const std::optional<Paging>& paging) {
  return T::prim_func(paging ? "paged_attention" : "attention", [&] {
    tiles.takes_dots ? ByDots(kind, tiles, paging).record()
                     : ByPanels(kind, tiles, paging).record();
  });
}

}  // namespace smalti::programs
