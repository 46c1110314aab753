#include "cpu/microkernel.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "cpu/print_expression.h"
#include "ir/names.h"
#include "runtime/sha256.h"
#include "tessellate/trip.h"

namespace smalti::cpu {
namespace {

using tessellate::kK;
using tessellate::kM;
using tessellate::kN;
using tessellate::uses_tile_registers;
using tessellate::Value;

constexpr int kLinesAhead = 8;

/// `factors` are the registers of a, then as many of b. With two of each, they are $a0 to $b1.
std::string spell(const Instruction& instruction, const std::string& sum,
                  const std::vector<std::string>& factors) {
  std::string text;
  const std::string& spelling = instruction.spelling;
  const size_t each = factors.size() / 2;
  for (size_t i = 0; i < spelling.size(); ++i) {
    const char operand = spelling[i] == '$' ? spelling[i + 1] : '\0';
    if (operand == 'd') {
      text += sum;
      ++i;
    } else if (operand == 'a' || operand == 'b') {
      i += each;
      text += factors[(operand == 'a' ? 0 : each) + (each == 1 ? 0 : spelling[i] - '0')];
    } else {
      text += spelling[i];
    }
  }
  return text;
}

std::string tile_move(std::string_view operation, const std::string& place, int64_t pitch) {
  return fmt::format(
      R"(__asm__ volatile("{}" :: "r"({}), "r"(i64({} * sizeof *({}))) : "memory");)", operation,
      place, pitch, place);
}

class Writer {
 public:
  Writer(const Microkernel& kernel, const Target& target)
      : kernel_(kernel),
        block_(kernel.patch.block),
        trip_(kernel.patch, target.machine),
        lead_(*kernel.patch.pieces[0].match.instruction),
        lanes_(lead_.space[kN]),
        group_(tessellate::k_group(lead_)),
        on_tiles_(uses_tile_registers(lead_)),
        is_paired_(kernel.paired_columns() > 0),
        sum_type_(type_name(lead_.operands[0].type)) {
    for (const Value& sum : trip_.sums) sums_.push_back(name_register(sum));
    for (const Value& factor : trip_.factors) factors_.push_back(name_register(factor));
    tile_shapes_.resize(8, "0x1040");  // So that blocks of whole tiles share a configuration.
  }

  std::string body() {
    text_ = fmt::format("  using V = sm::vec<{}, {}>;\n", sum_type_, lanes_);
    if (on_tiles_) line(1, "sm::configure_tiles<{}>(ahead);", fmt::join(tile_shapes_, ", "));
    if (is_paired_) {
      line(1, "const f32* rows = sm::row_terms<{}, {}, {}, {}>(row_memory, a);", lanes_, block_[kM],
           block_[kK] / 2, kernel_.a_pitch);
      line(1, "const f32* columns = sm::column_terms<{}, {}, {}, {}>(column_memory, b);", lanes_,
           kernel_.paired_columns(), block_[kK] / 2, kernel_.panel_width);
    }
    start_sums();
    on_tiles_ ? tile_loop() : vector_loop();
    finish_sums();
    return text_;
  }

 private:
  template <typename... Arguments>
  void line(int depth, fmt::format_string<Arguments...> format, Arguments&&... arguments) {
    text_ += std::string(2 * static_cast<size_t>(depth), ' ') +
             fmt::format(format, std::forward<Arguments>(arguments)...) + "\n";
  }

  static bool is_tile(const Value& value) { return uses_tile_registers(*value.user); }

  /// A tile's name is its number, and its shape is rows × 256 + the bytes of a row.
  std::string name_register(const Value& value) {
    if (!is_tile(value)) return fmt::format("{}{}", "cab"[value.operand], vectors_++);
    const Shape& box = value.extents;
    const int64_t rows = value.operand == 2 ? box[kK] / group_ : box[kM];
    tile_shapes_.push_back(
        fmt::format("{:#x}", rows * 256 + 4 * (value.operand == 1 ? box[kK] / group_ : box[kN])));
    return std::to_string(tile_shapes_.size() - 1);
  }

  /// A pair is a step of the first half of k and one of the second, so that its terms are sums of
  /// whole vectors.
  std::string place_of(const Value& value) const {
    const Shape& at = value.origin;
    const int64_t k = is_paired_ ? at[kK] * (block_[kK] / 2) : at[kK];
    if (value.operand == 0) return fmt::format("c + {}", at[kM] * kernel_.c_pitch + at[kN]);
    if (value.operand == 1) return fmt::format("a + {}", at[kM] * kernel_.a_pitch + k);
    return fmt::format("b + {}", k * kernel_.panel_width + at[kN] * group_);
  }

  /// Vector sums start without c and meet it at the end, by which time it has been prefetched.
  void start_sums() {
    const int64_t bytes = lanes_ * lead_.operands[0].type.bytes();
    int pinned = 0;
    for (size_t i = 0; i < sums_.size(); ++i) {
      const Value& sum = trip_.sums[i];
      if (is_tile(sum)) {
        line(1, R"(if (clear) __asm__ volatile("tilezero %%tmm{}" ::);)", sums_[i]);
        line(1, "else {}",
             tile_move("tileloadd (%0,%1), %%tmm" + sums_[i], place_of(sum), kernel_.c_pitch));
        continue;
      }
      const std::string start = sum.user->meaning == Meaning::PairedProduct
                                    ? fmt::format("sm::load<{}>(columns + {}) + rows[{}]", lanes_,
                                                  sum.origin[kN], sum.origin[kM])
                                    : "V{}";
      // With nearly every register in use GCC spills sums, unless it is told where each one lives.
      if (bytes == 16 && !lead_.feature.starts_with("neon")) {
        line(1, "V {} = {};", sums_[i], start);
      } else {
        line(1, R"(register V {} __asm__("{}{}") = {};)", sums_[i],
             bytes == 16 ? "v" : (bytes == 32 ? "ymm" : "zmm"), pinned++, start);
      }
      if (sum.origin[kN] / lanes_ * bytes % Target::kLineBytes == 0)
        line(1, "__builtin_prefetch({});", place_of(sum));
    }
  }

  void load(int depth, int factor) {
    const Value& value = trip_.factors[factor];
    const std::string& name = factors_[factor];
    const std::string place = place_of(value);
    if (is_tile(value) && value.operand == 1) {
      line(depth, "{}", tile_move("tileloadd (%0,%1), %%tmm" + name, place, kernel_.a_pitch));
    } else if (is_tile(value)) {
      // The panel streams through, and must not push the rows of a out of the first cache.
      line(depth, "{}",
           tile_move("tileloaddt1 (%0,%1), %%tmm" + name, place, kernel_.panel_width * group_));
    } else if (value.operand == 1) {
      line(depth, "const V {} = sm::splat<V>(*(const {}*)({}));", name, sum_type_, place);
    } else {
      line(depth, "const V {} = sm::load<{}>((const {}*)({}));", name, lanes_, sum_type_, place);
    }
  }

  void write_trip(int depth) {
    std::vector<bool> is_loaded(factors_.size());
    for (const int index : tessellate::schedule(trip_.body, trip_.free_registers)) {
      const tessellate::Operation& operation = trip_.body[index];
      std::vector<std::string> names;
      for (const int factor : operation.values) {
        if (!is_loaded[factor]) load(depth, factor);
        is_loaded[factor] = true;
        names.push_back(factors_[factor]);
      }
      line(depth, "{}", spell(*trip_.instructions[index], sums_[operation.sum], names));
    }
  }

  std::string advance() const {
    const int64_t steps = is_paired_ ? 1 : trip_.depth;
    return fmt::format("a += {}, b += {}", steps, steps * kernel_.panel_width);
  }

  void vector_loop() {
    constexpr int64_t kTripsBetweenPrefetches = 16;
    const int64_t trips = block_[kK] / trip_.depth;
    const int64_t common = std::gcd(trips, kTripsBetweenPrefetches);
    const int64_t run = common >= 8 ? common : trips;
    line(0, "#pragma GCC unroll 1\n  for (int run = 0; run < {}; ++run) {{", trips / run);
    line(2, "sm::prefetch_some(ahead);");
    // Where two threads share a core, the loop's own instructions take slots from the products.
    const int64_t unrolled = trips < 64 ? 1 : std::gcd(run, trip_.body.size() <= 12 ? 4 : 2);
    line(0, "#pragma GCC unroll 1\n    for (int step = 0; step < {}; ++step) {{", run / unrolled);
    for (int64_t copy = 0; copy < unrolled; ++copy) {
      line(3, "{{");
      write_trip(4);
      prefetch_panel(4);
      line(4, "{};\n      }}", advance());
    }
    line(2, "}}\n  }}");
  }

  void prefetch_panel(int depth) {
    // At a cache line or more for each vector, the hardware's prefetcher falls behind.
    for (const Value& value : trip_.factors) {
      if (value.operand == 2 && lanes_ * lead_.operands[0].type.bytes() == Target::kLineBytes)
        line(depth, "__builtin_prefetch((const char*)({}) + {});", place_of(value),
             kLinesAhead * Target::kLineBytes);
    }
  }

  void tile_loop() {
    const int64_t trips = block_[kK] / trip_.depth;
    line(1, "for (int step = 0; step < {}; ++step, {}) {{", trips, advance());
    line(2, "sm::prefetch_some(ahead);");
    // Loading the sums stalls the unit, so each step fetches some rows of the block that comes
    // next.
    const int64_t next = kernel_.c_pitch == block_[kN] ? block_[kM] * block_[kN] : block_[kN];
    const int64_t rows = std::min<int64_t>(ceil_div(block_[kM], trips), 4);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < block_[kN]; j += lanes_)
        line(2, "__builtin_prefetch(c + step * {} + {});", rows * kernel_.c_pitch,
             next + i * kernel_.c_pitch + j);
    }
    write_trip(2);
    line(1, "}}");
  }

  void finish_sums() {
    std::string add;
    std::string store;
    for (size_t i = 0; i < sums_.size(); ++i) {
      const Value& sum = trip_.sums[i];
      const std::string place = place_of(sum);
      const int64_t valid = block_[kN] - sum.origin[kN];
      const size_t first =
          std::ranges::find(trip_.sums, sum.origin, &Value::origin) - trip_.sums.begin();
      if (is_tile(sum)) {
        line(1, "{}",
             tile_move(fmt::format("tilestored %%tmm{}, (%0,%1)", sums_[i]), place,
                       kernel_.c_pitch));
      } else if (first != i) {
        line(1, "{} += {};", sums_[first], sums_[i]);
      } else {
        add += fmt::format("    {} += sm::load<{}>({});\n", sums_[i], lanes_, place);
        store +=
            valid >= lanes_
                ? fmt::format("  sm::store({}, {});\n", place, sums_[i])
                : fmt::format("  sm::blend({}, {}, sm::lane_numbers<sm::vec<i32, {}>>() < {});\n",
                              place, sums_[i], lanes_, valid);
      }
    }
    if (!add.empty()) text_ += fmt::format("  if (!clear) {{\n{}  }}\n{}", add, store);
  }

  const Microkernel& kernel_;
  const Shape& block_;
  tessellate::Trip trip_;
  const Instruction& lead_;
  int64_t lanes_;
  int64_t group_;
  bool on_tiles_;
  bool is_paired_;
  std::string sum_type_;
  int vectors_ = 0;
  std::vector<std::string> tile_shapes_;
  std::vector<std::string> sums_;
  std::vector<std::string> factors_;
  std::string text_;
};

}  // namespace

int64_t Microkernel::paired_columns() const {
  const tessellate::Piece& last = patch.pieces.back();
  return last.match.instruction->meaning == Meaning::PairedProduct ? last.extents[kN] : 0;
}

std::pair<std::string, std::string> Microkernel::definition(const Target& target) const {
  const Instruction& lead = *patch.pieces[0].match.instruction;
  const std::string body = Writer(*this, target).body();
  const std::string name = fmt::format("{}_m{}n{}k{}_{}", to_identifier(lead.name), patch.block[kM],
                                       patch.block[kN], patch.block[kK], sha256(body).substr(0, 8));
  return {
      name,
      fmt::format("__attribute__((noinline)) static void {}(\n    void* ahead, {}* c, const {}* a, "
                  "const {}* b, bool clear{}) {{\n{}}}\n\n",
                  name, type_name(lead.operands[0].type), type_name(lead.operands[1].type),
                  type_name(lead.operands[2].type),
                  paired_columns() > 0 ? ", void* row_memory, void* column_memory" : "", body)};
}

}  // namespace smalti::cpu
