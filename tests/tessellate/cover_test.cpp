// Matching, the checker and the scheduler.
#include <gtest/gtest.h>

#include <set>

#include "tessellate/register_covers.h"
#include "tessellate/trip.h"

namespace smalti::tessellate {
namespace {

Machine xeon() {
  return {.kind = MachineKind::Cpu,
          .units = {{"fma", 2}, {"add", 2}},
          .features = {"portable", "avx2", "avx512", "avx512_vnni", "avx512_bf16", "amx_bf16",
                       "amx_int8"}};
}

/// For each match, the task's axes along the entry's.
std::set<std::string> laid(const Task& task, const std::string& entry) {
  std::set<std::string> found;
  for (const Match& match : matches(task, instruction_named(entry))) {
    std::string text;
    for (const int axis : match.axes) text += axis < 0 ? "-" : task.axes[axis];
    found.insert(text);
  }
  return found;
}

using Texts = std::set<std::string>;

TEST(Matching, AConvolutionMeetsAMatrixInstructionInFourWays) {
  const Task convolution{Op::Fma,
                         {"p", "f", "r", "c"},
                         {56, 64, 3, 64},
                         {{kFloat32, {{1, 0, 0, 0}, {0, 1, 0, 0}}},
                          {kBFloat16, {{1, 0, 1, 0}, {0, 0, 0, 1}}},
                          {kBFloat16, {{0, 0, 1, 0}, {0, 0, 0, 1}, {0, 1, 0, 0}}}}};
  const Texts all = laid(convolution, "amx_bf16.tdpbf16ps.bfloat16.bfloat16");
  EXPECT_EQ(all, (Texts{"pfr", "pfc", "fpr", "fpc"}));
  EXPECT_EQ(laid(convolution, "avx2.vfmadd.float32.float32"), (Texts{"-f-", "-p-"}));
  EXPECT_TRUE(laid(convolution, "amx_int8.tdpbssd.int8.int8").empty());
}

TEST(Matching, ASumOfRowsIsAProductWithOnes) {
  const Task sums{
      Op::Fma, {"i", "j"}, {64, 256}, {{kInt32, {{1, 0}}}, {kInt8, {{1, 0}, {0, 1}}}, {kInt8, {}}}};
  EXPECT_TRUE(laid(sums, "amx_int8.tdpbssd.int8.int8").contains("i-j"));
  EXPECT_TRUE(laid(sums, "dp4a").contains("--j"));
}

TEST(Matching, AFunctionMeetsOnlyItsOwnEntriesAndCoarseOnesNeedConsent) {
  const Machine gpu = gpu_machine("sm_90a");
  EXPECT_EQ(matches(function_task(Op::Exp2, kFloat32, 8), gpu, false).size(), 1U);
  EXPECT_EQ(matches(function_task(Op::Exp2, kFloat32, 8), gpu, true).size(), 3U);
  EXPECT_TRUE(matches(function_task(Op::Log, kFloat32, 8), gpu, true).empty());
}

TEST(Checker, AcceptsEveryProposalAndEachFitsTheRegisters) {
  const Machine machine = xeon();
  size_t mixed = 0;
  for (const DataType type : {kFloat32, kBFloat16, kUInt8}) {
    for (const int64_t m : {1, 7, 17, 33, 40, 100}) {
      for (const auto& [n, k] : {std::pair{1, 1}, {16, 64}, {43, 70}, {96, 128}}) {
        const Task task = product_task({m, n, k}, type.is_float() ? kFloat32 : kInt32, type,
                                       type.is_float() ? type : kInt8);
        for (const Cover& cover : register_covers(task, {n}, machine, true)) {
          EXPECT_EQ(find_fault(cover), "") << cover.name;
          mixed += cover.name.find(" + ") != std::string::npos ? 1 : 0;
          for (const Patch& patch : cover.patches) {
            const Trip trip(patch, machine);
            const std::vector<int> order = schedule(trip.body, trip.free_registers);
            EXPECT_EQ(std::set(order.begin(), order.end()).size(), trip.body.size());
            EXPECT_LE(registers_needed(trip.body, order, 0), trip.free_registers[0]) << cover.name;
          }
        }
      }
    }
  }
  EXPECT_GT(mixed, 30U);
}

TEST(Checker, FindsGapsOverlapsAndOverruns) {
  const Task task = product_task({20, 64, 32}, kFloat32, kFloat32, kFloat32);
  const Cover right = register_covers(task, {64}, xeon(), true).at(1);
  const auto fault = [&](const std::function<void(Patch&)>& spoil) {
    Cover cover = right;
    spoil(cover.patches[0]);
    return find_fault(cover);
  };
  EXPECT_EQ(fault([](Patch& patch) { patch.pieces[1].origin[kN] = 16; }),
            "in a block, (0, 16, 0) is covered twice");
  EXPECT_EQ(fault([](Patch& patch) { --patch.counts[kM]; }), "10240 points are not covered");
  EXPECT_NE(fault([](Patch& patch) { ++patch.counts[kN]; }).find("reaches outside"),
            std::string::npos);
  EXPECT_NE(fault([](Patch& patch) { patch.pieces[0].match.shape[kK] = 5; }).find("overruns"),
            std::string::npos);
}

TEST(Scheduler, FillsALatencyWithOtherWorkAsFarAsRegistersAllow) {
  Loads loads;
  loads.add(xeon(), "fma", 2);
  // Two sums of two steps each. The steps of a sum share a value.
  const std::vector<Operation> body{
      {loads, 4, 0, 0, {0}}, {loads, 4, 0, 0, {0}}, {loads, 4, 1, 0, {1}}, {loads, 4, 1, 0, {1}}};
  EXPECT_EQ(schedule(body, {2}), (std::vector{0, 2, 1, 3}));
  EXPECT_EQ(schedule(body, {1}), (std::vector{0, 1, 2, 3}));
}

}  // namespace
}  // namespace smalti::tessellate
