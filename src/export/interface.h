// An exported function as C sees it.
#pragma once

#include <string>
#include <vector>

#include "driver/compile.h"

namespace smalti::exported {

struct Interface {
  Interface(std::string name, const CanonicalFunction& canonical, const Target& target);

  std::string header() const;
  /// Defines the header's functions. `run` is a statement, in which `call` holds the arguments.
  std::string definitions(const std::string& run) const;

 private:
  std::string declaration() const;

  std::string name_;
  std::string machine_;
  bool on_gpu_;
  std::vector<std::string> parameters_;
  std::vector<std::string> descriptions_;
  std::vector<std::string> tensors_;  ///< The elements of Call::tensors.
  std::vector<std::string> scalars_;
};

/// An ArgumentError unless a C library may have a function of this name.
void check_name(const std::string& name);

}  // namespace smalti::exported
