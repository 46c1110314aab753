// The multiply-accumulate instructions of CPUs.
//
// A vector entry has the space (1, lanes, k): `b` holds `k` neighbouring values of the inner axis
// for each lane, and `a` holds its `k` values repeated in every lane. An AMX entry's operands are
// the numbers of tile registers.
#include "arch/cpu_instructions.h"

#include <fmt/format.h>

namespace smalti {
namespace {

using Types = ProductTypes;

Instruction product(std::string feature, std::string_view mnemonic, Types types, Shape space,
                    std::string spelling) {
  const auto operand = [&](const char* name, DataType type, int rows, int columns) {
    std::vector<Shape> map(2, Shape(3, 0));
    map[0][rows] = map[1][columns] = 1;
    return Operand{.name = name,
                   .kind = OperandKind::Registers,
                   .type = type,
                   .count = static_cast<int>(space[rows] * space[columns]),
                   .written = name[0] == 'd',
                   .map = std::move(map),
                   .layout = Layout::local({space[rows], space[columns]})};
  };
  Instruction entry{
      .name = fmt::format("{}.{}.{}.{}", feature, mnemonic, types.a.name(), types.b.name()),
      .meaning = Meaning::MultiplyAccumulate,
      .feature = std::move(feature),
      .operands = {operand("d", types.d, 0, 1), operand("a", types.a, 0, 2),
                   operand("b", types.b, 2, 1)},
      .unit = "fma",
      .latency = 4,
      .spelling = std::move(spelling),
      .is_ptx = false};
  entry.space = std::move(space);
  return entry;
}

/// `first` is the operand that the manual lists first among the sources.
std::string x86(std::string_view mnemonic, int bytes, char first = 'a') {
  return fmt::format(R"(__asm__("{0} %2, %1, %0" : "+{1}"($d) : "{1}"(${2}), "{1}"(${3}));)",
                     mnemonic, bytes == 64 ? 'v' : 'x', first, first == 'a' ? 'b' : 'a');
}

std::string neon(std::string_view mnemonic, std::string_view sums, std::string_view factors) {
  return fmt::format(R"(__asm__("{0} %0.{1}, %1.{2}, %2.{2}" : "+w"($d) : "w"($a), "w"($b));)",
                     mnemonic, sums, factors);
}

constexpr Types kSingle{kFloat32, kFloat32, kFloat32};
constexpr Types kDouble{kFloat64, kFloat64, kFloat64};
constexpr Types kWords{kInt32, kInt16, kInt16};
constexpr Types kBrainFloats{kFloat32, kBFloat16, kBFloat16};
constexpr const char* kMultiplyThenAdd = "$d += $a * $b;";

void add_portable(std::vector<Instruction>& table) {
  for (const DataType type : {kFloat32, kFloat64, kInt32, kInt64}) {
    table.push_back(
        vector_product("portable", 16, "multiply_add", {type, type, type}, kMultiplyThenAdd, 3));
  }
}

/// One statement, since GCC would put each add beside its load, where it delays the FMAs.
Instruction paired_product(const std::string& feature, int bytes) {
  Instruction entry = product(
      feature, "", kSingle, {1, bytes / 4, 2},
      fmt::format(R"({{ decltype($a0 + $a1) s, t; )"
                  R"(__asm__("vaddps %6, %3, %1; vaddps %5, %4, %2; vfmadd231ps %2, %1, %0" )"
                  R"(: "+{0}"($d), "=&{0}"(s), "={0}"(t) )"
                  R"(: "{0}"($a0), "{0}"($a1), "{0}"($b0), "{0}"($b1)); }})",
                  bytes == 64 ? 'v' : 'x'));
  entry.name = feature + ".paired.float32";
  entry.meaning = Meaning::PairedProduct;
  entry.approximate = true;
  entry.other_units = {{"add", 2}, {"issue", 3}};
  return entry;
}

void add_x86_vectors(std::vector<Instruction>& table, int bytes) {
  const std::string base = bytes == 64 ? "avx512" : "avx2";
  table.push_back(vector_product(base, bytes, "vfmadd", kSingle, x86("vfmadd231ps", bytes)));
  table.push_back(paired_product(base, bytes));
  table.push_back(vector_product(base, bytes, "vfmadd", kDouble, x86("vfmadd231pd", bytes)));
  table.push_back(
      vector_product(base, bytes, "vpmulld", {kInt32, kInt32, kInt32}, kMultiplyThenAdd, 3));
  table.push_back(vector_product(
      base, bytes, "vpmaddwd", kWords,
      fmt::format(R"({{ auto t = $d; __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" )"
                  R"(: "+{0}"($d), "=&{0}"(t) : "{0}"($a), "{0}"($b)); }})",
                  bytes == 64 ? 'v' : 'x'),
      1.5));

  const std::string vnni = bytes == 64 ? "avx512_vnni" : "avx_vnni";
  const std::string prefix = bytes == 64 ? "" : "%{vex%} ";
  table.push_back(vector_product(vnni, bytes, "vpdpwssd", kWords, x86(prefix + "vpdpwssd", bytes)));
  table.push_back(vector_product(vnni, bytes, "vpdpbusd", {kInt32, kUInt8, kInt8},
                                 x86(prefix + "vpdpbusd", bytes)));
  table.push_back(vector_product(vnni, bytes, "vpdpbusd", {kInt32, kInt8, kUInt8},
                                 x86(prefix + "vpdpbusd", bytes, 'b')));
}

void add_amx(std::vector<Instruction>& table) {
  const auto add = [&](const char* feature, const std::string& mnemonic, Types types) {
    Instruction entry =
        product(feature, mnemonic, types, {16, 16, 64 / types.a.bytes()},
                fmt::format(R"(__asm__ volatile("{} %%tmm$b, %%tmm$a, %%tmm$d" ::);)", mnemonic));
    entry.unit = "amx";
    entry.latency = 52;
    entry.interval = 16;
    table.push_back(std::move(entry));
  };
  add("amx_bf16", "tdpbf16ps", kBrainFloats);
  for (const DataType a : {kInt8, kUInt8}) {
    for (const DataType b : {kInt8, kUInt8}) {
      add("amx_int8",
          fmt::format("tdpb{}{}d", a.is_signed() ? 's' : 'u', b.is_signed() ? 's' : 'u'),
          {kInt32, a, b});
    }
  }
}

void add_neon(std::vector<Instruction>& table) {
  table.push_back(vector_product("neon", 16, "fmla", kSingle, neon("fmla", "4s", "4s")));
  table.push_back(vector_product("neon", 16, "fmla", kDouble, neon("fmla", "2d", "2d")));
  table.push_back(
      vector_product("neon", 16, "mla", {kInt32, kInt32, kInt32}, neon("mla", "4s", "4s"), 2));
  table.push_back(
      vector_product("neon_dot", 16, "sdot", {kInt32, kInt8, kInt8}, neon("sdot", "4s", "16b")));
  table.push_back(
      vector_product("neon_dot", 16, "udot", {kInt32, kUInt8, kUInt8}, neon("udot", "4s", "16b")));
}

}  // namespace

Instruction vector_product(std::string feature, int bytes, std::string_view mnemonic,
                           ProductTypes types, std::string spelling, double interval) {
  const Shape space{1, bytes / types.d.bytes(), types.d.bits / types.a.bits};
  Instruction entry = product(std::move(feature), mnemonic, types, space, std::move(spelling));
  entry.interval = interval;
  return entry;
}

std::vector<Instruction> cpu_instructions() {
  std::vector<Instruction> table;
  add_portable(table);
  add_x86_vectors(table, 32);
  add_x86_vectors(table, 64);
  // On Intel's cores this does half the work a cycle of float32 FMA, and on AMD's twice as much.
  table.push_back(
      vector_product("avx512_bf16", 64, "vdpbf16ps", kBrainFloats, x86("vdpbf16ps", 64), 4));
  table.push_back(
      vector_product("fast_bf16_dot", 64, "vdpbf16ps", kBrainFloats, x86("vdpbf16ps", 64)));
  add_amx(table);
  add_neon(table);
  return table;
}

}  // namespace smalti
