// Flash attention: two products and the softmax between them, fused in one kernel.
#pragma once

#include <optional>

#include "carver/hints.h"
#include "ir/builder.h"

namespace smalti::carver {

struct AttentionKind {
  DataType type;
  int64_t key_size = 0;
  int64_t value_size = 0;
  bool causal = false;                  ///< The last query sees every key.
  std::optional<DataType> result_type;  ///< If it is not `type`.
  /// A last tensor gets the logarithm of each query's sum of exponentials.
  bool gives_log_sums = false;
  /// The results have an axis of parts before the queries. Each part takes a share of the keys.
  bool is_split = false;
};

struct AttentionSizes {
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t queries = 1;
  int64_t keys = 1;
};

/// (Q, K, V, Out). A configuration has `m` queries and `n` keys in a tile. It takes `k` of a head's
/// size at a time, and a wider head of values is shared among blocks.
class AttentionSchedule : public Schedule {
 public:
  /// With `is_dynamic`, the sizes serve only to rank: the program takes any, and any leading
  /// strides (on a GPU, of whole 16 bytes), and K and V may have fewer heads.
  AttentionSchedule(AttentionKind kind, const AttentionSizes& sizes, bool is_dynamic = false)
      : kind_(kind), sizes_(sizes), is_dynamic_(is_dynamic) {}

  std::vector<Config> candidates(const cost::Model& model) const override;
  Function program(const Config& config) const override;
  cost::Sizes sizes() const override;
  Tiling tiling(const Config& config, const cost::Model& model) const override;

 private:
  std::vector<Config> for_gpu(const cost::Model& model) const;
  std::vector<Config> for_cpu(const Machine& machine) const;
  /// How much of a head of values one block takes.
  int64_t width(bool on_gpu) const;

  AttentionKind kind_;
  AttentionSizes sizes_;
  bool is_dynamic_;
};

/// A tensor parameter whose last axis is contiguous, and whose other strides are the caller's.
Buffer strided_tensor(Builder& builder, const std::string& name, DataType type,
                      const Indices& shape);

/// The same, with rows that start on 16 bytes.
Buffer aligned_tensor(Builder& builder, const std::string& name, DataType type,
                      const Indices& shape);

}  // namespace smalti::carver
