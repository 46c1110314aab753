// What the CPU passes know of the machine that they compile for.
#pragma once

#include "arch/machine.h"
#include "passes/pass.h"

namespace smalti::cpu {

struct Target {
  Machine machine;
  CompileOptions options;

  static constexpr int kLineBytes = 64;
  /// Small tiles are plain arrays, which the native compiler may keep in registers. The others are
  /// in the thread's scratch memory, which outlasts a block.
  static constexpr int kLargestArrayBytes = 1024;

  int vector_bytes() const {
    if (machine.has("avx512")) return 64;
    return machine.has("avx2") ? 32 : 16;
  }
};

}  // namespace smalti::cpu
