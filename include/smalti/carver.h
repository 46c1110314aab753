// Tile sizes and times from a machine's description, without running anything. A device is "auto",
// "cpu", "cuda", or a GPU's name, such as "H100" or "sm_80".
#pragma once

#include <map>
#include <string>
#include <vector>

#include "smalti/language.h"

#pragma GCC visibility push(default)
namespace smalti::v1::carver {

struct Matmul {
  int64_t M = 1;
  int64_t N = 1;
  int64_t K = 1;
  DataType dtype = float16;
  bool transpose_A = false;
  bool transpose_B = false;
};

struct Hint {
  int block_M = 1;
  int block_N = 1;
  int block_K = 1;
  int threads = 1;
  int stages = 0;
  double predicted_seconds = 0;
  std::string bound;  ///< What limits it most, such as "tensor cores".
};

/// The best tiles for a product in which one block computes each tile, the fastest first.
std::vector<Hint> recommend_hints(const Matmul& product, const std::string& device = "auto",
                                  int topk = 10);

/// The predicted seconds of any function, given its dynamic sizes. One that does not fit the device
/// is a CompileError.
double predict(const language::PrimFunc& function, const std::string& device = "auto",
               const std::map<std::string, int64_t>& sizes = {});

}  // namespace smalti::v1::carver
#pragma GCC visibility pop
