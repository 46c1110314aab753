#include "ir/builder.h"

#include <gtest/gtest.h>

#include <numeric>

#include "driver/compile.h"
#include "ir/verifier.h"

namespace smalti {
namespace {

Function doubling() {
  Builder b("twice");
  const Expr n = variable("n");
  const Buffer x = b.tensor("x", kInt32, {n});
  b.launch({ceil_div(n, 4)}, 32, [&](const Indices& block) {
    const Buffer tile = b.fragment("tile", kInt32, {4});
    b.copy(load(x, {block[0] * 4}), tile);
    b.parallel({4}, [&](const Indices& i) { b.store(tile, i, load(tile, i) * 2); });
    b.copy(tile, load(x, {block[0] * 4}));
  });
  return b.finish();
}

TEST(Builder, MakesAFunctionThatRunsFromCpp) {
  const CompiledFunction compiled = compile(doubling(), Target{});
  std::vector<int32_t> data(7);
  std::iota(data.begin(), data.end(), 1);
  Arguments arguments(compiled.signature);
  arguments.tensor(0) = {
      .data = data.data(), .type = kInt32, .rank = 1, .shape = {6}, .strides = {1}};
  arguments.check();
  compiled.executable->run(arguments.call());
  EXPECT_EQ(data, (std::vector<int32_t>{2, 4, 6, 8, 10, 12, 7}));
}

TEST(Builder, JoinsAParallelLoopThatIsAllOfAnothersBody) {
  Builder b("nest");
  const Buffer x = b.tensor("x", kInt32, {4, 8});
  b.launch({1}, 32, [&](const Indices&) {
    b.parallel({4}, [&](const Indices& i) {
      b.parallel({8}, [&](const Indices& j) { b.store(x, {i[0], j[0]}, 1); });
    });
  });
  EXPECT_EQ(b.finish().kernels[0].body[0].as<Parallel>()->variables.size(), 2U);
}

TEST(Builder, RefusesAtTheLocationLastGiven) {
  Builder b("late");
  b.begin_kernel({1}, 32);
  const Buffer tile = b.shared("tile", kInt32, {8});
  b.at(std::make_shared<const SourceLine>(SourceLine{"kernel.cpp", 12}));
  try {
    b.fill(Slice(tile, {6}, {6}), 7);
    FAIL() << "a fill past the end was accepted";
  } catch (const CompileError& error) {
    EXPECT_EQ(to_string(error.location()), "kernel.cpp:12");
  }
}

TEST(Verifier, ObjectsToEachKindOfDamage) {
  const Function sound = doubling();
  verify(sound);
  const Buffer tile = sound.kernels[0].buffers[0];
  const Expr first = address(tile, {0});
  const Buffer stranger = make_tile("stranger", kInt32, Scope::Shared, {4});
  const std::vector<Stmt> damage{
      Stmt({}, Store{first, variable("undefined")}),
      Stmt({}, Store{first, float_constant(kFloat32, 1)}),
      Stmt({}, Let{sound.kernels[0].thread, 0}),
      Stmt({}, Fill{Region::whole(stranger), 0}),
      Stmt({}, Copy{Region::whole(tile), Region{first, {2}}}),
      Stmt({}, If{1}),
      Stmt({}, Break{}),
  };
  for (const Stmt& stmt : damage) {
    Function damaged = sound;
    damaged.kernels[0].body.push_back(stmt);
    EXPECT_THROW(verify(damaged), CompileError);
  }
}

}  // namespace
}  // namespace smalti
