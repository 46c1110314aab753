// The three threads of a core's compute kernel, each with a clock of its own, and what they wait
// for between them.
#pragma once

#include <array>
#include <deque>

#include "mesh/compute/call_cost.h"

namespace smalti::mesh {

class Threads {
 public:
  void run(const CallCost& call);

  /// When the unpacker is done, and so with the tiles that were loaded.
  double unpacked() const { return clocks_[kUnpack]; }
  double finished() const;
  /// Counts from `time` on. All that was earlier is then at zero.
  void restart_at(double time);

 private:
  /// The unpacker fills two banks in turn, and there are two sets of registers. Of each pair, the
  /// first is the one that is used next, and its clock tells when that is free.
  enum Clock : uint8_t { kUnpack, kMatrix, kBack, kBank, kOtherBank, kSet, kOtherSet, kClocks };

  std::array<double, kClocks> clocks_{};
  std::deque<double> published_;
};

}  // namespace smalti::mesh
