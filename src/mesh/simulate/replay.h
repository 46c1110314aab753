// Times kernels that Smalti did not plan, such as a library's, on the simulator's network. Each is
// written out as the steps that every processor of every core takes.
#pragma once

#include <string>
#include <vector>

#include "arch/mesh.h"

namespace smalti::mesh {

struct ReplayStep {
  enum class Kind : uint8_t {
    Read,    ///< Starts to read the pages `items`, of `amount` bytes, on network `number`.
    Write,   ///< The same the other way.
    Send,    ///< Starts to multicast `amount` bytes to the cores `items`, on that network.
    Finish,  ///< Waits for all that it has started.
    Signal,  ///< Adds one to semaphore `amount` on the cores `items`, by that network.
    Await,   ///< Takes `amount` from semaphore `number`, once it has that much.
    Work,    ///< For `amount` cycles.
  };

  Kind kind = Kind::Finish;
  int number = 0;
  int64_t amount = 0;
  std::vector<int64_t> items;
};

/// A core's number counts along its row first.
struct Script {
  int core = 0;
  std::vector<ReplayStep> steps;
};

/// The cycles until all are done. Raises CheckError for a deadlock.
double replay(const Mesh& mesh, const std::vector<Script>& scripts);

}  // namespace smalti::mesh
