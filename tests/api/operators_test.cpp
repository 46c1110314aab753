// The operators' options reach them from C++. tests/ops has their arithmetic.
#include <gtest/gtest.h>
#include <smalti/smalti.h>

#include <cmath>

namespace {

using smalti::Tensor;
using Floats = std::vector<float>;
using Indices = std::vector<int32_t>;

void expect_near(const Tensor& found, const Floats& wanted) {
  const Floats values = found.to_vector<float>();
  ASSERT_EQ(values.size(), wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) EXPECT_NEAR(values[i], wanted[i], 1e-5) << i;
}

TEST(Operators, AttentionTakesAWindowAndSinksOverDenseAndPagedKeys) {
  // Every score is 0, so the query takes the mean of the last two values and of the sink's nothing.
  const Tensor q = Tensor::from(Floats{0}, {1, 1, 1, 1});
  const Tensor v = Tensor::from(Floats{100, 3, 6}, {1, 1, 3, 1});
  const smalti::ops::AttentionOptions options{.window = {1, 0},
                                              .sinks = Tensor::from(Floats{0}, {1})};
  const auto [out, lse] = smalti::ops::attention_with_lse(q, v, v, options);
  expect_near(out, {3});
  expect_near(lse, {std::log(3.0F)});
  const Tensor one = Tensor::from(Floats{1}, {1, 1, 1, 1});
  const std::vector gradients = smalti::ops::attention_backward(q, v, v, out, lse, one, options);
  expect_near(gradients.at(2), {0, 1 / 3.0F, 1 / 3.0F});
  expect_near(gradients.at(3), {-1});

  const Tensor pages = Tensor::from(Floats{6, NAN, 100, 3}, {2, 2, 1, 1});
  expect_near(smalti::ops::paged_attention(Tensor::from(Floats{0}, {1, 1, 1}), pages, pages,
                                           Tensor::from(Indices{1, 0}, {1, 2}),
                                           Tensor::from(Indices{0, 1}, {2}),
                                           Tensor::from(Indices{3}, {1}), options),
              {3});
}

TEST(Operators, ExpertsTakeTheirRowsAndScales) {
  const Tensor x = Tensor::from(std::vector<int8_t>{1, 2, 3}, {3, 1});
  const Tensor w = Tensor::from(std::vector<int8_t>{5, 7}, {2, 1, 1});
  const smalti::ops::ProductOptions options{.b_scale = Tensor::from(Floats{0.5, 2}, {2, 1, 1}),
                                            .out_dtype = smalti::float32};
  expect_near(smalti::ops::grouped_matmul(x, w, Tensor::from(Indices{1, 2}, {2}), options),
              {2.5, 28, 42});
  EXPECT_THROW(smalti::ops::grouped_matmul(x, w, Tensor::from(Indices{4, -1}, {2})),
               smalti::ArgumentError);
}

}  // namespace
