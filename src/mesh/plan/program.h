// What every core runs: a reader, a compute kernel and a writer, which work side by side and meet
// in circular buffers. The simulator executes these steps, and the emitter prints them.
//
// There is a circular buffer for each transfer, with the same number. A multicast goes:
//
//   the sender                              the others
//   Reserve, Read, Finish                   Reserve
//   Await(ready, others)             <--    Signal(ready)
//   Send, Finish, Announce(arrived)  -->    Await(arrived)
//   Push                                    Push
#pragma once

#include "mesh/plan/mapping.h"

namespace smalti::mesh {

struct Step {
  enum class Kind : uint8_t {
    Loop,      ///< Counts `variable` up to `value`.
    When,      ///< Runs the body if `value` holds.
    Let,       ///< Runs the body with `variable` set to `value`.
    Reserve,   ///< Waits for a free entry at the back of `buffer`.
    Push,      ///< Hands that entry on.
    Wait,      ///< Waits until `buffer` holds `value` entries.
    Pop,       ///< Frees the entry at its front.
    Read,      ///< Starts to read `region` into part `value` of the reserved entry.
    Shift,     ///< Starts to move the rows that were read into the spare tile to that part.
    Write,     ///< Starts to write the front entry to `region`.
    Send,      ///< Starts to copy an entry into the one that the other `cores` have reserved in
               ///< `target`: the reserved entry if that is the same buffer, else the front one.
    Finish,    ///< Waits for all that it has started.
    Signal,    ///< Adds one to `semaphore` on one core.
    Announce,  ///< The same on the other `cores`, whose semaphore nothing else changes.
    Await,     ///< Waits until `semaphore` has grown by `value` more.
    Compute,
  };

  Kind kind = Kind::Finish;
  int buffer = 0;
  Expr value;
  Expr variable;
  std::vector<Step> body;
  Region region;
  Expr rows;       ///< Of a Write that ends early.
  Expr first_row;  ///< Of a Write that starts late.
  int target = 0;
  int semaphore = 0;
  std::array<Expr, 4> cores;  ///< The first column and row of a rectangle, and its last.
  const Node* task = nullptr;
};

using Steps = std::vector<Step>;

struct CircularBuffer {
  int64_t entries = 1;
  int64_t parts = 1;
  /// Where a task finds a loaded tile: the entry, counted from the front, and the part of that.
  Expr entry = 0;
  Expr part = 0;
};

enum class Role : uint8_t { Reader, Compute, Writer };
inline constexpr std::array<const char*, 3> kRoleNames{"reader", "compute", "writer"};

struct Program {
  std::shared_ptr<const Dataflow> flow;
  std::array<int, 2> used{1, 1};  ///< Columns and rows.
  Expr column = variable("x");
  Expr row = variable("y");
  std::array<Steps, 3> roles;
  std::vector<CircularBuffer> buffers;
  int semaphores = 0;
  int64_t bundle_size = 1;
  Expr member = 0;  ///< Which copy of a carried tile a task uses.
};

Program build_program(std::shared_ptr<const Dataflow> flow, const Placement& placement);
std::string to_string(const std::vector<Program>& programs);

}  // namespace smalti::mesh
