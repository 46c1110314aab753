#include "cpu/microkernel.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "cpu/print_expression.h"
#include "ir/names.h"

namespace smalti::cpu {
namespace {

/// A lane's sum takes this many bytes of each factor, if the factors are narrower.
constexpr int kGroupBytes = 4;
constexpr int kLinesAhead = 8;

std::string spell(const Instruction& instruction, const std::string& d, const std::string& a,
                  const std::string& b) {
  std::string text;
  const std::string& spelling = instruction.spelling;
  for (size_t i = 0; i < spelling.size(); ++i) {
    if (spelling[i] != '$') {
      text += spelling[i];
      continue;
    }
    const char operand = spelling[++i];
    text += operand == 'd' ? d : (operand == 'a' ? a : b);
  }
  return text;
}

/// With nearly every register in use GCC spills sums, unless it is told where each one lives.
std::string declare_sum(const Instruction& instruction, const std::string& name, int64_t number) {
  if (instruction.feature == "portable") return fmt::format("  V {}{{}};\n", name);
  const int64_t bytes = instruction.space[1] * instruction.operands[0].type.bytes();
  const char* file = bytes == 16 ? "v" : (bytes == 32 ? "ymm" : "zmm");
  return fmt::format("  register V {} __asm__(\"{}{}\") = {{}};\n", name, file, number);
}

/// Each step loads a row of the panel, and multiplies it by one broadcast value of each row of a.
/// The sums start at zero and meet c at the end, by which time c has been prefetched.
std::string vector_body(const Microkernel& kernel) {
  const Instruction& instruction = *kernel.instruction;
  const std::string sum_type = type_name(instruction.operands[0].type);
  const int64_t lanes = instruction.space[1];
  const int64_t group = instruction.space[2];
  const int64_t vectors = ceil_div(kernel.n, lanes);
  const int64_t line = Target::kLineBytes / instruction.operands[0].type.bytes();
  const auto sum = [](int64_t i, int64_t j) { return fmt::format("c{}_{}", i, j); };

  std::string text = fmt::format("  using V = sm::vec<{}, {}>;\n", sum_type, lanes);
  for (int64_t i = 0; i < kernel.m; ++i) {
    for (int64_t j = 0; j < vectors; ++j)
      text += declare_sum(instruction, sum(i, j), i * vectors + j);
    text += " ";
    for (int64_t j = 0; j < kernel.n; j += line) {
      text += fmt::format(" __builtin_prefetch(c + {});", i * kernel.c_pitch + j);
    }
    text += "\n";
  }
  std::string step;
  for (int64_t j = 0; j < vectors; ++j) {
    step += fmt::format("      const V b{} = sm::load<{}>((const {}*)b + {});\n", j, lanes,
                        sum_type, j * lanes);
  }
  for (int64_t i = 0; i < kernel.m; ++i) {
    step += fmt::format("      const V a{} = sm::splat<V>(*(const {}*)(a + {}));\n", i, sum_type,
                        i * kernel.a_pitch);
    for (int64_t j = 0; j < vectors; ++j) {
      step += fmt::format("      {}\n", spell(instruction, sum(i, j), fmt::format("a{}", i),
                                              fmt::format("b{}", j)));
    }
  }
  // At a cache line or more for each vector, the hardware's prefetcher falls behind.
  for (int64_t j = 0; lanes == line && j < vectors; ++j) {
    step += fmt::format("      __builtin_prefetch((const char*)b + {});\n",
                        (kLinesAhead + j) * Target::kLineBytes);
  }
  constexpr int64_t kStepsBetweenPrefetches = 16;
  const int64_t steps = kernel.k / group;
  const int64_t run = std::gcd(steps, kStepsBetweenPrefetches) >= 8
                          ? std::gcd(steps, kStepsBetweenPrefetches)
                          : steps;
  text += fmt::format(
      "#pragma GCC unroll 1\n  for (int run = 0; run < {}; ++run) {{\n    "
      "sm::prefetch_some(ahead);\n"
      "#pragma GCC unroll 1\n    for (int step = 0; step < {}; ++step, a += {}, b += {}) {{\n{}    "
      "}}\n",
      steps / run, run, group, group * kernel.panel_width, step);
  std::string add;
  std::string store;
  for (int64_t i = 0; i < kernel.m; ++i) {
    for (int64_t j = 0; j < vectors; ++j) {
      const int64_t offset = i * kernel.c_pitch + j * lanes;
      const int64_t valid = kernel.n - j * lanes;
      add += fmt::format("    {} += sm::load<{}>(c + {});\n", sum(i, j), lanes, offset);
      store +=
          valid >= lanes
              ? fmt::format("  sm::store(c + {}, {});\n", offset, sum(i, j))
              : fmt::format("  sm::blend(c + {}, {}, sm::lane_numbers<sm::vec<i32, {}>>() < {});\n",
                            offset, sum(i, j), lanes, valid);
    }
  }
  return fmt::format("{}  }}\n  if (!clear) {{\n{}  }}\n{}", text, add, store);
}

/// Tiles 0 to 3 hold the sums, 4 and 5 hold a, and 6 and 7 hold b.
std::string tile_body(const Microkernel& kernel) {
  const Instruction& instruction = *kernel.instruction;
  const Shape& space = instruction.space;
  const int64_t group = k_group(instruction);
  const int64_t rows = kernel.m / space[0];
  const int64_t columns = kernel.n / space[1];
  const auto move = [](std::string_view operation, const std::string& place, int64_t pitch) {
    return fmt::format(
        R"(__asm__ volatile("{}" :: "r"({}), "r"(i64({} * sizeof *({}))) : "memory");)"
        "\n",
        operation, place, pitch, place);
  };
  const auto load = [&](std::string_view mnemonic, int64_t tile, const std::string& place,
                        int64_t pitch) {
    return "    " + move(fmt::format("{} (%0,%1), %%tmm{}", mnemonic, tile), place, pitch);
  };
  std::string zero;
  std::string fetch;
  std::string step = "    sm::prefetch_some(ahead);\n";
  // Loading the sums stalls the unit, so each step fetches some rows of the block that comes next.
  const int64_t next = kernel.c_pitch == kernel.n ? kernel.m * kernel.n : kernel.n;
  const int64_t rows_a_step = std::min<int64_t>(ceil_div(kernel.m, kernel.k / space[2]), 4);
  for (int64_t i = 0; i < rows_a_step; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      step += fmt::format("    __builtin_prefetch(c + step * {} + {});\n",
                          rows_a_step * kernel.c_pitch, next + i * kernel.c_pitch + j * space[1]);
    }
  }
  std::string store;
  for (int64_t i = 0; i < rows; ++i) {
    step += load("tileloadd", 4 + i, fmt::format("a + {}", i * space[0] * kernel.a_pitch),
                 kernel.a_pitch);
    for (int64_t j = 0; j < columns; ++j) {
      const int64_t tile = 2 * i + j;
      const std::string c = fmt::format("c + {}", i * space[0] * kernel.c_pitch + j * space[1]);
      zero += fmt::format("    __asm__ volatile(\"tilezero %%tmm{}\" ::);\n", tile);
      fetch += load("tileloadd", tile, c, kernel.c_pitch);
      // The panel streams through, and must not push the rows of a out of the first cache.
      if (i == 0) {
        step += load("tileloaddt1", 6 + j, fmt::format("b + {}", j * space[1] * group),
                     kernel.panel_width * group);
      }
      step += fmt::format("    {}\n", spell(instruction, std::to_string(tile),
                                            std::to_string(4 + i), std::to_string(6 + j)));
      store += "  " + move(fmt::format("tilestored %%tmm{}, (%0,%1)", tile), c, kernel.c_pitch);
    }
  }
  return fmt::format(
      "  if (clear) {{\n{}  }} else {{\n{}  }}\n"
      "  for (int step = 0; step < {}; ++step, a += {}, b += {}) {{\n{}  }}\n{}",
      zero, fetch, kernel.k / space[2], space[2], space[2] * kernel.panel_width, step, store);
}

}  // namespace

bool uses_tile_registers(const Instruction& instruction) { return instruction.space[0] > 1; }

int64_t k_group(const Instruction& instruction) {
  return std::max(1, kGroupBytes / instruction.operands[2].type.bytes());
}

RegisterBlock register_block(const Instruction& instruction, int64_t n, const Target& target) {
  const int64_t lanes = instruction.space[1];
  if (uses_tile_registers(instruction))
    return {2 * instruction.space[0], std::min(2 * lanes, round_up(n, lanes))};
  // Beside the sums, registers hold a row of the panel, a value of a, and a temporary.
  constexpr int64_t kMostRows = 12;
  const int64_t registers = target.vector_registers();
  const int64_t needed = ceil_div(n, lanes);
  int64_t vectors = std::min(registers / 8, needed);
  if (vectors > 3 && needed % vectors != 0 && needed % (vectors - 1) == 0) --vectors;
  return {std::min((registers - vectors - 2) / vectors, kMostRows), vectors * lanes};
}

std::string Microkernel::name() const {
  return fmt::format("{}_m{}n{}k{}_a{}b{}c{}", to_identifier(instruction->name), m, n, k, a_pitch,
                     panel_width, c_pitch);
}

std::string Microkernel::source() const {
  const std::vector<Operand>& operands = instruction->operands;
  return fmt::format(
      "__attribute__((noinline)) static void {}(\n    void* ahead, {}* c, const {}* a, const {}* "
      "b, bool clear) "
      "{{\n{}}}\n\n",
      name(), type_name(operands[0].type), type_name(operands[1].type), type_name(operands[2].type),
      uses_tile_registers(*instruction) ? tile_body(*this) : vector_body(*this));
}

std::string tile_register_source() {
  return R"(static void configure_tiles() {
  static const struct {
    u8 palette[16];
    u16 row_bytes[16];
    u8 rows[16];
  } shapes = {{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  __asm__ volatile("ldtilecfg %0" :: "m"(shapes));
}

static void release_tiles() { __asm__ volatile("tilerelease" ::); }

)";
}

}  // namespace smalti::cpu
