#include "arith/analyzer.h"

#include <gtest/gtest.h>

#include <random>

#include "ir/printer.h"
#include "ir/walk.h"

namespace smalti {
namespace {

class AnalyzerTest : public ::testing::Test {
 protected:
  AnalyzerTest() {
    analyzer.bind_range(i, 8);
    analyzer.bind_range(j, 96);
    analyzer.bind_bounds(s, {-20, 20});
  }

  int pick(int count) { return static_cast<int>(random() % count); }

  Expr random_index(int depth) {
    if (depth == 0) return std::array<Expr, 4>{i, j, s, pick(19) - 6}[pick(4)];
    const Expr a = random_index(depth - 1);
    const Expr b = random_index(pick(depth));
    const int step = std::array{2, 3, 4, 6, 8, 32}[pick(6)];
    switch (pick(12)) {
      case 0:
        return a + b;
      case 1:
        return a - b;
      case 2:
        return a * step + b;
      case 3:
        return a / step;
      case 4:
        return a % step;
      case 5:
        return a / step * step + a % step;
      case 6:
        return pick(2) == 0 ? minimum(a, b) : maximum(a, b);
      case 7:
        return select(random_test(a, b), a, b);
      case 8:
        return pick(2) == 0 ? a ^ b : a & (step - 1);
      case 9:
        return pick(2) == 0 ? a >> pick(4) : cast(kInt32, cast(kInt8, a));
      case 10:
        return a + b * pick(9) - a % step;
      default:
        return pick(2) == 0 ? a / (i + 1) : a % (j + 1);
    }
  }

  Expr random_test(const Expr& a, const Expr& b) {
    return std::array{a < b, a <= b, eq(a, b), !(a < b), ne(a, b)}[pick(5)];
  }

  ExprMap<Expr> random_point() { return {{i, pick(8)}, {j, pick(96)}, {s, pick(41) - 20}}; }

  std::string simplified(const Expr& expr) const { return to_string(analyzer.simplify(expr)); }

  Expr i = variable("i");
  Expr j = variable("j");
  Expr s = variable("s");
  Analyzer analyzer;
  std::mt19937 random{7};
};

TEST_F(AnalyzerTest, WhatItClaimsHoldsAtEveryPoint) {
  for (int round = 0; round < 3000; ++round) {
    const Analyzer::Scope scope(analyzer);
    const Expr fact =
        round % 2 == 0 ? bool_constant(true) : random_test(random_index(1), random_index(1));
    analyzer.assume(fact);
    const Expr expr = random_index(1 + round % 4);
    const Expr simple = analyzer.simplify(expr);
    const Interval range = analyzer.bounds(expr);
    const int64_t divisor = analyzer.divisor(expr);
    for (int trial = 0; trial < 12; ++trial) {
      const ExprMap<Expr> point = random_point();
      if (!substitute(fact, point).is_int(1)) continue;
      const int64_t value = substitute(expr, point)->value().as_int();
      ASSERT_TRUE(substitute(simple, point).is_int(value) && value >= range.low &&
                  value <= range.high && (divisor == 0 ? value : value % divisor) == 0)
          << to_string(expr) << " became " << to_string(simple) << " given " << to_string(fact);
    }
  }
}

TEST_F(AnalyzerTest, SplitsAndJoinsDigits) {
  EXPECT_EQ(simplified((j * 8 + i) / 8), "j");
  EXPECT_EQ(simplified((j * 8 + i) % 32), "(j % 4) * 8 + i");
  EXPECT_EQ(simplified(j % 4 + j / 4 % 3 * 4 + j / 12 * 12), "j");
}

TEST_F(AnalyzerTest, FreesAGuardFromTheLanesOfAnAlignedVector) {
  const Expr n = variable("n");
  EXPECT_TRUE(uses(analyzer.simplify(j * 8 + i < n), i));
  analyzer.assume(eq(n % 8, 0));
  EXPECT_FALSE(uses(analyzer.simplify(j * 8 + i < n), i));
}

TEST_F(AnalyzerTest, KnowsThatWhatIsRoundedDownIsAligned) {
  EXPECT_EQ(analyzer.divisor(analyzer.simplify(j * 16 + s * i - s * i % 8)), 8);
  EXPECT_EQ(analyzer.divisor(analyzer.simplify(j * 2 + s * i - s * i % 8)), 2);
}

TEST_F(AnalyzerTest, KnowsThatATileStartsInsideADynamicSize) {
  const Expr n = variable("n");
  const Expr block = variable("block");
  analyzer.bind_range(block, ceil_div(n, 128));
  EXPECT_TRUE(analyzer.prove(block * 128 < n));
  EXPECT_FALSE(analyzer.prove(block * 128 + 1 < n));
}

TEST_F(AnalyzerTest, BoundsAQuotientByWhatIsKnownOfItsNumerator) {
  const Expr a = variable("a");
  const Expr b = variable("b");
  analyzer.assume(a * 64 + b < 90);
  analyzer.assume(a * 64 + b >= 30);
  EXPECT_TRUE(analyzer.prove((a * 64 + b) / 30 < 3));
  EXPECT_TRUE(analyzer.prove((a * 64 + b) / 30 >= 1));
  EXPECT_FALSE(analyzer.prove((a * 64 + b) / 29 < 3));
  EXPECT_FALSE(analyzer.prove((a * 64 + b) / 31 >= 1));
}

TEST_F(AnalyzerTest, ForgetsWhatAScopeLearnt) {
  {
    const Analyzer::Scope scope(analyzer);
    analyzer.assume(j < i);
    EXPECT_TRUE(analyzer.prove(j < i + 1));
  }
  EXPECT_FALSE(analyzer.prove(j < i + 1));
}

}  // namespace
}  // namespace smalti
