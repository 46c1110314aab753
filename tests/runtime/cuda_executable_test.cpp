#include "runtime/cuda_executable.h"

#include <gtest/gtest.h>

#include "runtime/nvrtc.h"
#include "runtime/ptxas_log.h"

namespace smalti {
namespace {

Function function_of(const std::vector<std::string>& names) {
  Function function{.name = "f"};
  for (const std::string& name : names) {
    const int line = static_cast<int>(function.kernels.size()) + 1;
    function.kernels.push_back(
        {.name = name, .location = std::make_shared<SourceLine>(SourceLine{"f.py", line})});
  }
  return function;
}

constexpr const char* kTwoKernels = R"(
extern "C" __global__ void lean(float* x) { x[threadIdx.x] += 1; }
extern "C" __global__ void __launch_bounds__(1024, 2) lean_not(volatile float* x) {
  float held[96];
#pragma unroll
  for (int i = 0; i < 96; ++i) held[i] = x[i];
#pragma unroll
  for (int i = 0; i < 96; ++i) x[i] = held[95 - i];
})";

TEST(CudaExecutable, WarnsOfSpillsAtTheKernelThatHasThem) {
  if (!has_nvrtc()) GTEST_SKIP() << "needs NVRTC";
  for (const char* architecture : {"sm_80", "sm_90a", "sm_90a"}) {
    int warnings = 0;
    const std::vector<Note> notes =
        load_cuda(function_of({"lean", "lean_not"}), kTwoKernels, architecture)->notes();
    for (const Note& note : notes) {
      if (!note.warning) continue;
      ++warnings;
      EXPECT_EQ(note.location->line, 2);
      EXPECT_NE(note.text.find("spills registers"), std::string::npos);
    }
    EXPECT_EQ(warnings, 1);
    EXPECT_EQ(notes.size(), 3);
  }
}

TEST(CudaExecutable, KeepsThePtx) {
  if (!has_nvrtc()) GTEST_SKIP() << "needs NVRTC";
  EXPECT_NE(compile_cuda(kTwoKernels, "sm_80", false).ptx.find(".target sm_80"), std::string::npos);
  EXPECT_NE(compile_cuda(kTwoKernels, "sm_90a", false).ptx.find("sm_90a"), std::string::npos);
}

TEST(CudaExecutable, GivesHeadersOnlyToImportedSource) {
  if (!has_nvrtc()) GTEST_SKIP() << "needs NVRTC";
  const std::string source = "#include <cuda_fp16.h>\nextern \"C\" __global__ void k(half* x) {}";
  Function function = function_of({"k"});
  EXPECT_THROW(load_cuda(function, source, "sm_80"), CompileError);
  function.kernels[0].imported_source = "// something";
  EXPECT_EQ(load_cuda(function, source, "sm_80")->source(), source);
}

TEST(PtxasLog, WarnsWhenWgmmaIsSerialisedOrARegisterCountIsIgnored) {
  const std::vector<Note> notes = notes_from_ptxas(
      function_of({"a", "b"}),
      "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are "
      "serialized due to function boundary in the function 'b'\n"
      "ptxas info    : (C7508) Potential Performance Loss: 'setmaxnreg' ignored; unable to "
      "determine register count at entry.\n");
  ASSERT_EQ(notes.size(), 2);
  EXPECT_TRUE(notes[0].warning && notes[1].warning);
  EXPECT_EQ(notes[0].location->line, 2);
}

}  // namespace
}  // namespace smalti
