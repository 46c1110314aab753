// What one call of an operator allocated and launched. A later call whose tensors differ only in
// their addresses can repeat that, and skip every check and choice.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "runtime/executable.h"
#include "runtime/tensor.h"

namespace smalti::ops {

class Recording {
 public:
  /// Adds all that an operator may learn of its inputs, but their addresses, to a key.
  static void describe(std::span<const TensorView> inputs, Shape& key);

  explicit Recording(std::span<const TensorView> inputs);

  void add_allocation(const TensorView& tensor);
  void add_launch(const Executable& executable, const Call& call);
  /// For a call that works out addresses inside its tensors.
  void abandon() { is_whole_ = false; }

  bool is_whole() const { return is_whole_; }
  const std::vector<std::pair<Shape, DataType>>& allocations() const { return allocations_; }
  /// `addresses` are those of inputs with the same key, then those of new allocations.
  void repeat(std::span<void* const> addresses, void* stream) const;

 private:
  struct Launched {
    const Executable* executable = nullptr;
    Call call;
    std::vector<size_t> sources;  ///< For each tensor: among the inputs, then the allocations.
  };

  std::vector<void*> addresses_;
  std::vector<std::pair<Shape, DataType>> allocations_;
  std::vector<Launched> launches_;
  bool is_whole_ = true;
};

/// The recordings of recent calls, by key. Several threads may call at once.
class Recordings {
 public:
  /// Null if there is none.
  std::shared_ptr<const Recording> find(const Shape& key) const;
  void keep(Shape key, Recording recording);

 private:
  mutable std::mutex mutex_;
  std::map<Shape, std::shared_ptr<const Recording>> kept_;
};

}  // namespace smalti::ops
