// Asks Carver for tiles, builds a GEMM with them, runs it, and compares it with ops::matmul.
// Usage: gemm [cpu|cuda]
#include <smalti/smalti.h>

#include <iostream>

namespace T = smalti::language;

T::PrimFunc gemm(int M, int N, int K, const smalti::carver::Hint& tiles) {
  const int rows = tiles.block_M, columns = tiles.block_N, depth = tiles.block_K;
  return T::prim_func("gemm", [&] {
    auto A = T::Tensor("A", {M, K}, T::float32);
    auto B = T::Tensor("B", {K, N}, T::float32);
    auto C = T::empty("C", {M, N}, T::float32);
    for (auto [bx, by] :
         T::Kernel(T::ceildiv(N, columns), T::ceildiv(M, rows), {.threads = tiles.threads})) {
      auto a = T::alloc_shared({rows, depth}, T::float32);
      auto b = T::alloc_shared({depth, columns}, T::float32);
      auto c = T::alloc_fragment({rows, columns}, T::float32);
      T::clear(c);
      for (auto k : T::Pipelined(T::ceildiv(K, depth), {.num_stages = tiles.stages})) {
        T::copy(A(by * rows, k * depth), a);
        T::copy(B(k * depth, bx * columns), b);
        T::gemm(a, b, c);
      }
      T::copy(c, C(by * rows, bx * columns));
    }
  });
}

int main(int count, char** words) try {
  const std::string target = count > 1 ? words[1] : "cpu";
  const auto device = target == "cuda" ? smalti::Device::cuda() : smalti::Device::cpu();
  const int size = 300;

  const auto hint = smalti::carver::recommend_hints({size, size, size, smalti::float32}, target)[0];
  const smalti::Kernel kernel = smalti::compile(gemm(size, size, size, hint), {.target = target});
  std::cout << kernel.explain() << "\n";

  std::vector<float> values(size * size);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 7);
  const auto x = smalti::Tensor::from(values, {size, size}).to(device);
  const auto ours = kernel(x, x)[0].to_vector<float>();
  float corner = 0;
  for (int k = 0; k < size; ++k) corner += values[k] * values[k * size];

  const bool agree = ours[0] == corner && ours == smalti::ops::matmul(x, x).to_vector<float>();
  std::cout << (agree ? "The results agree.\n" : "The results differ.\n");
  return agree ? 0 : 1;
} catch (const smalti::Error& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
