// The GPU emulator: runs the lowered IR that CUDA source is printed from, and checks it as it goes.
#pragma once

#include <memory>
#include <vector>

#include "arch/machine.h"
#include "emulate/traffic.h"
#include "runtime/executable.h"

namespace smalti::emulate {

/// The value of Launch::processors: small, so that persistent blocks loop even on small problems.
inline constexpr int kProcessors = 4;

/// Clusters run one after another. A run raises CheckError for a race, a missing wait or fence, a
/// read of shared memory that was never written, an undefined value that reaches a tensor, an
/// address or a branch, an access that is out of bounds or misaligned, a deadlock, and a failed
/// assertion.
class Emulator : public Executable {
 public:
  /// By source line, for the last run that ended without a fault.
  virtual std::vector<Traffic> traffic() const = 0;
};

/// A call of external code is a CompileError. Lowering leaves no Parallel loops, so iterations that
/// conflict within one thread are found only if `original`, the function before it, is given.
std::unique_ptr<Emulator> compile(const Function& lowered, const Machine& machine,
                                  const Function& original = {});

}  // namespace smalti::emulate
