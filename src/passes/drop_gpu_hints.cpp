#include "passes/drop_gpu_hints.h"

#include "arch/instruction.h"
#include "ir/walk.h"

namespace smalti {

Function drop_gpu_hints(const Function& function) {
  Function result = function;
  for (Kernel& kernel : result.kernels) {
    kernel.body = rewrite(kernel.body, [](const Stmt& stmt, Block& out) {
      const auto* issue = stmt.as<Issue>();
      const Meaning meaning = issue != nullptr ? issue->instruction->meaning : Meaning::Move;
      if (meaning != Meaning::Prefetch && meaning != Meaning::TensorCommit &&
          meaning != Meaning::TensorWaitRead && meaning != Meaning::TensorWait) {
        out.push_back(stmt);
      }
    });
  }
  return result;
}

}  // namespace smalti
