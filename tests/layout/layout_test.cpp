#include "layout/layout.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

namespace smalti {
namespace {

Layout random_layout(std::mt19937& random, int factors) {
  const auto extent = [&] { return static_cast<int64_t>(1 + random() % 3); };
  constexpr std::array kPrimitives{Layout::local, Layout::column_local, Layout::spatial,
                                   Layout::column_spatial};
  Layout layout = Layout::local({1, 1});
  for (int i = 0; i < factors; ++i)
    layout = layout * kPrimitives[random() % 4]({extent(), extent()});
  return layout;
}

TEST(LayoutTest, StatesTheAccumulatorOfThePtxManual) {
  const Layout layout = Layout::local({2, 1}) * Layout::spatial({8, 4}) * Layout::local({1, 2});
  for (int64_t lane = 0; lane < 32; ++lane) {
    for (int64_t slot = 0; slot < 4; ++slot) {
      EXPECT_EQ(layout.index(lane, slot),
                (Shape{lane / 4 + slot / 2 * 8, lane % 4 * 2 + slot % 2}));
    }
  }
}

TEST(LayoutTest, TheProductAssociatesAndDivisionUndoesIt) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    const Layout a = random_layout(random, 2);
    const Layout b = random_layout(random, 2);
    const Layout c = random_layout(random, 1);
    EXPECT_EQ((a * b) * c, a * (b * c));
    EXPECT_EQ((a * b).divide(b), a);
  }
}

TEST(LayoutTest, HoldsEachElementOnceInTheSlotThatItNames) {
  std::mt19937 random(2);
  for (int round = 0; round < 60; ++round) {
    const Layout layout = random_layout(random, 3);
    std::set<Shape> seen;
    for (int64_t thread = 0; thread < layout.thread_count(); ++thread) {
      for (int64_t slot = 0; slot < layout.slot_count(); ++slot) {
        seen.insert(layout.index(thread, slot));
        EXPECT_EQ(layout.slot(to_exprs(layout.index(thread, slot))).as_int(), slot);
      }
    }
    EXPECT_EQ(static_cast<int64_t>(seen.size()), product(layout.shape()));
  }
}

TEST(LayoutTest, ReshapingKeepsRowMajorOrder) {
  const Layout layout = Layout::spatial({4, 8}) * Layout::local({3, 4});
  const Layout reshaped = layout.reshape({12, 2, 16}).value_or(layout);
  ASSERT_EQ(reshaped.rank(), 3);
  for (int64_t thread = 0; thread < 32; ++thread) {
    const Shape before = layout.index(thread, 7);
    EXPECT_EQ(reshaped.index(thread, 7), (Shape{before[0], before[1] / 16, before[1] % 16}));
  }
  EXPECT_FALSE(layout.reshape({64, 6}));
}

TEST(LayoutTest, ReducingAnAxisReplicatesItsThreads) {
  const Layout rows = (Layout::spatial({8, 4}) * Layout::local({1, 2})).reduce(1);
  EXPECT_EQ(rows.slot_count(), 1);
  EXPECT_EQ(rows.index(4, 0), rows.index(7, 0));
  EXPECT_TRUE(rows.is_first_replica(4).is_int(1));
  EXPECT_TRUE(rows.is_first_replica(7).is_int(0));
}

TEST(LayoutTest, RefusesDigitsThatOverlapOrFallShort) {
  EXPECT_FALSE(Layout::make({8}, {{4, 0, 1}}, {{4, 0, 2}}));
  EXPECT_FALSE(Layout::make({8}, {{2, 0, 1}}, {{2, 0, 2}}));
  EXPECT_TRUE(Layout({7}, {{4, 0, 1}}, {{2, 0, 4}}).is_ragged());
}

TEST(LayoutTest, SwizzlesSixteenBytePiecesByTheRow) {
  const Layout layout = swizzled_layout({16, 128}, 16, 128);
  for (int row = 0; row < 16; ++row) {
    for (int column = 0; column < 128; ++column) {
      const int expected =
          column / 64 * 1024 + row * 64 + ((column / 8 % 8) ^ (row % 8)) * 8 + column % 8;
      EXPECT_EQ(layout.slot({row, column}).as_int(), expected);
    }
  }
}

}  // namespace
}  // namespace smalti
