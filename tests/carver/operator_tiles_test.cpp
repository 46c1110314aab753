// The operators' tiles, as Carver ranks them.
#include <gtest/gtest.h>

#include "ops/programs.h"

namespace smalti::ops {
namespace {

GpuMatmulKind plain(DataType type) { return {{type}, {type}, 16 / type.bytes()}; }

TEST(OperatorTiles, ASmallProductGetsBlocksForMostCores) {
  TileChooser chooser(gpu_machine("sm_90a"));
  const MatmulTiles large = chooser.matmul(plain(kBFloat16), 8192, 8192, 8192);
  const MatmulTiles small = chooser.matmul(plain(kBFloat16), 1024, 1024, 1024);
  EXPECT_EQ(large.m * large.n, 128 * 256);
  EXPECT_GE(1024 / small.m * (1024 / small.n), 100);
}

TEST(OperatorTiles, EveryChoiceFitsItsGpu) {
  for (const char* architecture : {"sm_80", "sm_86", "sm_89", "sm_90a", "sm_100"}) {
    const Machine machine = gpu_machine(architecture);
    TileChooser chooser(machine);
    for (const DataType type : {kFloat16, kFloat32, kFloat64}) {
      for (const int64_t size : {1, 64, 80, 256, 520}) {
        const carver::Config c = chooser.attention({type, size, size}, 3, size, 1000);
        const int64_t tiles = c.m * c.k + c.stages * c.n * 2 * c.k;
        EXPECT_LE(tiles * type.bytes(), machine.shared_bytes_per_block) << architecture << size;
        const MatmulTiles t = chooser.matmul(plain(type), size, 100 * size, 0);
        EXPECT_LE((t.m + t.n) * t.k * t.stages * type.bytes(), machine.shared_bytes_per_block);
      }
    }
  }
}

}  // namespace
}  // namespace smalti::ops
