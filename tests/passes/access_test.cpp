#include "passes/access.h"

#include <gtest/gtest.h>

#include "ir/printer.h"
#include "passes/liveness.h"
#include "passes/tile_loops.h"

namespace smalti {
namespace {

class AccessTest : public ::testing::Test {
 protected:
  /// The write of `for i in parallel(32): tile[index(i)] = 0`.
  Access write_of(const std::function<Expr(const Expr&)>& index) {
    const Stmt loop = parallel_loop({}, {32}, [&](const std::vector<Expr>& i) {
      return Block{Stmt({}, Store{address(tile, {index(i[0])}), 0})};
    });
    return accesses_of(loop, analyzer).back();
  }

  Stmt fill(int first, int count) const { return {{}, Fill{{address(tile, {first}), {count}}, 0}}; }
  Stmt read() const { return {{}, Let{variable("x"), load(tile, {3})}}; }

  Buffer tile = make_tile("tile", kInt32, Scope::Shared, {256});
  Expr k = variable("k");
  Analyzer analyzer;
};

TEST_F(AccessTest, ADenseLoopIsExact) {
  const Access access = write_of([&](const Expr& i) { return k * 32 + i; });
  EXPECT_EQ(access.precision, Precision::Exact);
  EXPECT_EQ(to_string(access.base[0]), "k * 32");
  EXPECT_TRUE(access.extents[0].is_int(32));
}

TEST_F(AccessTest, GapsAreConservativeAndLoadedIndicesUnknown) {
  EXPECT_EQ(write_of([](const Expr& i) { return i * 2; }).precision, Precision::Conservative);
  EXPECT_EQ(write_of([&](const Expr& i) { return load(tile, {i}); }).precision, Precision::Unknown);
}

TEST_F(AccessTest, IterationsAreDisjointOnlyIfAStepClearsTheBox) {
  const Access apart = write_of([&](const Expr& i) { return k * 32 + i; });
  const Access sliding = write_of([&](const Expr& i) { return k * 31 + i; });
  const Access next = write_of([&](const Expr& i) { return k * 32 + i + 32; });
  EXPECT_TRUE(iterations_are_disjoint(apart, apart, k, {}, analyzer));
  EXPECT_FALSE(iterations_are_disjoint(sliding, sliding, k, {}, analyzer));
  EXPECT_FALSE(may_overlap(apart, next, analyzer));
  EXPECT_FALSE(iterations_are_disjoint(apart, next, k, {}, analyzer));
}

TEST_F(AccessTest, OnlyACertainWholeWriteEndsATilesLife) {
  EXPECT_FALSE(reads_old_contents({fill(0, 256), read()}, tile));
  EXPECT_TRUE(reads_old_contents({fill(0, 255), read()}, tile));
  EXPECT_TRUE(reads_old_contents({Stmt({}, If{k > 0, {fill(0, 256)}}), read()}, tile));
}

TEST_F(AccessTest, ATileIsLiveIfTheNextIterationReadsIt) {
  const Stmt write = fill(0, 256);
  EXPECT_TRUE(is_live_after({Stmt({}, For{k, 4, {read(), write}})}, write, tile));
  EXPECT_FALSE(is_live_after({read(), write}, write, tile));
}

}  // namespace
}  // namespace smalti
