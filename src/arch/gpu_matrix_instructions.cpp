// The tensor-core entries: mma.sync and wgmma, with the register layouts of the PTX manual.
#include <fmt/format.h>

#include "arch/instruction.h"

namespace smalti {
namespace {

struct Types {
  DataType d;
  DataType a;
  DataType b;
};

std::string_view ptx_type(DataType type, bool is_input) {
  if (type == kFloat32) return is_input ? "tf32" : "f32";
  if (type == kFloat16) return "f16";
  if (type == kBFloat16) return "bf16";
  if (type == kFloat64) return "f64";
  if (type == kFloat8E4M3) return "e4m3";
  if (type == kFloat8E5M2) return "e5m2";
  if (type == kInt32) return "s32";
  return type == kInt8 ? "s8" : "u8";
}

std::string type_suffix(const Types& types) {
  return fmt::format("{}.{}.{}", ptx_type(types.d, false), ptx_type(types.a, true),
                     ptx_type(types.b, true));
}

std::vector<Types> tensor_core_types() {
  std::vector<Types> all{{kFloat32, kFloat16, kFloat16},
                         {kFloat16, kFloat16, kFloat16},
                         {kFloat32, kBFloat16, kBFloat16},
                         {kFloat32, kFloat32, kFloat32}};
  for (const DataType a : {kFloat8E4M3, kFloat8E5M2}) {
    for (const DataType b : {kFloat8E4M3, kFloat8E5M2}) all.push_back({kFloat32, a, b});
  }
  for (const DataType a : {kInt8, kUInt8}) {
    for (const DataType b : {kInt8, kUInt8}) all.push_back({kInt32, a, b});
  }
  return all;
}

/// Lanes form 8 rows of 4, and each holds `run` neighbours of a row.
Layout quad_rows(int64_t run) { return Layout::spatial({8, 4}) * Layout::local({1, run}); }

int64_t per_register(DataType type) { return std::max(1, 32 / type.bits); }

/// The d or a operand of a warp: an (m, columns) tile whose slots run down before they run across.
Layout warp_tile(int64_t m, int64_t columns, int64_t run) {
  return Layout::column_local({m / 8, columns / (4 * run)}) * quad_rows(run);
}

Operand matrix(const std::string& name, DataType type, std::optional<Layout> layout) {
  const Shape m{1, 0, 0};
  const Shape n{0, 1, 0};
  const Shape k{0, 0, 1};
  return {.name = name,
          .kind = layout ? OperandKind::Registers : OperandKind::Value,
          .type = type,
          .count = layout ? static_cast<int>(layout->slot_count()) : 1,
          .written = name == "d",
          .map = {name == "b" ? k : m, name == "a" || name == "e" ? k : n},
          .layout = layout,
          .is_descriptor = !layout};
}

/// The cycles for which a product keeps one of an H100 multiprocessor's four tensor cores busy.
double tensor_cycles(const Shape& space, DataType input) {
  const double per_cycle = input == kFloat64 ? 32 : 512.0 * 16 / input.bits;
  return static_cast<double>(product(space)) / per_cycle;
}

/// Turing has only the smallest shape, and only of float16 and of 8-bit integers.
const char* mma_feature(DataType input, int64_t m, int64_t k) {
  if (input.is_float() && input.bits == 8) return "sm_89";
  if (input == kFloat64 && m == 16) return "sm_90";
  return (input == kFloat16 && k == 8) || (input.is_integer() && m == 8) ? "sm_75" : "sm_80";
}

Instruction mma(const Types& types, int64_t m, int64_t k) {
  const int64_t run = per_register(types.a);
  const Shape space{m, 8, k};
  const std::string shape = fmt::format("m{}n8k{}", m, k);
  return {
      .name = fmt::format("mma.{}.{}", shape, type_suffix(types)),
      .meaning = Meaning::MultiplyAccumulate,
      .feature = mma_feature(types.a, m, k),
      .space = space,
      .operands = {matrix("d", types.d, warp_tile(m, 8, 2)),
                   matrix("a", types.a, warp_tile(m, k, run)),
                   matrix("b", types.b, warp_tile(8, k, run).select_axes({1, 0}))},
      .approximate = types.a == kFloat32,
      .unit = "tensor",
      .latency = 33,
      .interval = tensor_cycles(space, types.a),
      .spelling = fmt::format("mma.sync.aligned.{}.row.col.{}.{} {{$d}}, {{$a}}, {{$b}}, {{$d}};",
                              shape, type_suffix(types), ptx_type(types.d, false)),
  };
}

Instruction wgmma(const Types& types, int64_t n, bool a_in_registers) {
  const int64_t k = 256 / types.a.bits;
  const Layout warps = Layout::spatial({4, 1});
  std::optional<Layout> a_layout;
  if (a_in_registers) a_layout = warps * warp_tile(16, k, per_register(types.a));
  std::vector<Operand> operands{matrix("d", types.d, warps * warp_tile(16, n, 2)),
                                matrix("a", types.a, a_layout),
                                matrix("b", types.b, std::nullopt),
                                {.name = "accumulate", .type = kInt32}};
  std::string tail = types.a.is_float() ? ", 1, 1" : "";
  for (const std::string name : {"transpose_a", "transpose_b"}) {
    if (types.a.bits != 16 || (a_in_registers && name == "transpose_a")) continue;
    operands.push_back({.name = name, .kind = OperandKind::Immediate, .type = kInt32});
    tail += ", $" + name;
  }
  const std::string form = fmt::format("m64n{}k{}.{}", n, k, type_suffix(types));
  const double cycles = tensor_cycles({16, n, k}, types.a);
  return {
      .name = fmt::format("wgmma.{}.{}", form, a_in_registers ? "rs" : "ss"),
      .meaning = Meaning::AsyncMultiplyAccumulate,
      .feature = "sm_90a",
      .space = {64, n, k},
      .operands = std::move(operands),
      .approximate = types.a == kFloat32,
      .unit = "tensor",
      .latency = cycles + 64,
      .interval = cycles,
      .spelling = fmt::format("{{ .reg .pred p; setp.ne.b32 p, $accumulate, 0; "
                              "wgmma.mma_async.sync.aligned.{} {{$d}}, {}, $b, p{}; }}",
                              form, a_in_registers ? "{$a}" : "$a", tail),
  };
}

/// Of a warp's 16 rows, for one sparse instruction. At 16 bits two lanes of each four have it.
Layout metadata_tile(DataType input) {
  if (input.bits == 16) return {{16, 2}, {{2, 1, 1}, {2}, {8, 0, 1}}, {{2, 0, 8}}};
  return {{16, 4}, {{2, 0, 8}, {2, 1, 2}, {8, 0, 1}}, {{2, 1, 1}}};
}

/// The same product over twice the steps of k, in the same time, with a 2:4 sparse `a`.
Instruction sparse(Instruction entry) {
  const auto replace = [](std::string& text, const std::string& old, const std::string& with) {
    text.replace(text.find(old), old.size(), with);
  };
  const bool is_async = entry.meaning == Meaning::AsyncMultiplyAccumulate;
  const DataType input = entry.operands[1].type;
  const std::string half = fmt::format("k{}.", entry.space[2]);
  const std::string whole = fmt::format("k{}.", entry.space[2] *= 2);
  replace(entry.name, half, whole);
  replace(entry.name, ".m", ".sp.m");
  replace(entry.spelling, half, whole);
  replace(entry.spelling, ".sync", ".sp.sync");
  is_async ? replace(entry.spelling, "$b, p", "$b, $e, 0, p")
           : replace(entry.spelling, ";", ", $e, 0;");
  if (!is_async) {
    entry.operands[2] =
        matrix("b", input, warp_tile(8, entry.space[2], per_register(input)).select_axes({1, 0}));
  }
  const Layout warps = Layout::spatial({is_async ? 4 : 1, 1});
  entry.operands.push_back(matrix("e", kUInt16, warps * metadata_tile(input)));
  entry.is_sparse = true;
  return entry;
}

Instruction ordering(std::string name, Meaning meaning, std::vector<Operand> operands,
                     std::string spelling) {
  return {.name = std::move(name),
          .meaning = meaning,
          .feature = "sm_90a",
          .operands = std::move(operands),
          .unit = "tensor",
          .spelling = std::move(spelling)};
}

}  // namespace

std::vector<Instruction> gpu_matrix_instructions() {
  const Types doubles{kFloat64, kFloat64, kFloat64};
  std::vector<Instruction> entries{mma(doubles, 8, 4), mma(doubles, 16, 4), mma(doubles, 16, 8)};
  for (const Types& types : tensor_core_types()) {
    const int64_t k = 256 / types.a.bits;
    const bool has_sparse = types.a == types.b && types.a.bits <= 16 && types.d.bits == 32;
    const auto add = [&](const Instruction& entry) {
      entries.push_back(entry);
      if (has_sparse) entries.push_back(sparse(entry));
    };
    add(mma(types, 16, k));
    if (types.a.bits == 16 || types.a.is_integer()) entries.push_back(mma(types, 16, k / 2));
    if (types.a.is_integer()) entries.push_back(mma(types, 8, k / 2));
    for (int64_t n = 8; n <= 256; n += types.a.is_integer() && n >= 32 ? 16 : 8) {
      add(wgmma(types, n, false));
      add(wgmma(types, n, true));
    }
  }
  entries.push_back(ordering("wgmma.fence", Meaning::MatrixFence, {}, "wgmma.fence.sync.aligned;"));
  entries.push_back(
      ordering("wgmma.commit", Meaning::MatrixCommit, {}, "wgmma.commit_group.sync.aligned;"));
  entries.push_back(ordering("wgmma.wait", Meaning::MatrixWait,
                             {{.name = "count", .kind = OperandKind::Immediate, .type = kInt32}},
                             "wgmma.wait_group.sync.aligned $count;"));
  for (const DataType type : {kFloat32, kUInt32}) {
    entries.push_back(ordering(
        "pin." + type.name(), Meaning::PinRegister,
        {{.name = "register", .kind = OperandKind::Registers, .type = type, .written = true}}, ""));
  }
  // Up to CUDA 13.0 at least, ptxas may reuse the registers of wgmma's `a` although a later
  // iteration needs them. This identity, which it cannot see through, gives each product a value of
  // its own.
  Instruction& renew = entries.emplace_back(entries.back());
  renew.name = "pin.renew";
  renew.spelling = "prmt.b32 $register, $register, $register, 0x3210;";
  return entries;
}

}  // namespace smalti
