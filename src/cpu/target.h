// What the CPU passes know of the machine that they compile for.
#pragma once

#include "arch/machine.h"
#include "passes/pass.h"

namespace smalti::cpu {

struct Target {
  Machine machine;
  CompileOptions options;

  static constexpr int kLineBytes = 64;

  int vector_bytes() const {
    if (machine.has("avx512")) return 64;
    return machine.has("avx2") ? 32 : 16;
  }
};

}  // namespace smalti::cpu
