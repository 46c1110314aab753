#include "cpu/products/microkernel.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "cpu/print/print_expression.h"
#include "ir/names.h"
#include "runtime/digest.h"
#include "tessellate/trip.h"

namespace smalti::cpu {
namespace {

using tessellate::kK;
using tessellate::kM;
using tessellate::kN;
using tessellate::uses_tile_registers;
using tessellate::Value;

constexpr int kLinesAhead = 8;
constexpr int64_t kPassed = Microkernel::kPassed;

/// `count` times a number that is `value`, or else is passed as `name`.
std::string times(int64_t count, int64_t value, const char* name) {
  if (value != kPassed || count == 0) return std::to_string(count * value);
  return count == 1 ? name : fmt::format("{} * {}", count, name);
}

/// `factors` are the registers of a, then as many of b. With two of each, they are $a0 to $b1.
std::string spell(const std::string& spelling, const std::string& sum,
                  const std::vector<std::string>& factors) {
  std::string text;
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

std::string tile_move(std::string_view operation, const std::string& place,
                      const std::string& pitch) {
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
    for (const int64_t row : pointed_rows()) line(1, "auto a_{} = a + {};", row, a_rows(row));
    if (kernel_.flips_b) find_offsets();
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
    const int64_t k =
        is_paired_ ? at[kK] * (block_[kK] / 2) + trips_done_ : at[kK] + trips_done_ * trip_.depth;
    if (value.operand == 0) return fmt::format("c + {} + {}", c_rows(at[kM]), at[kN]);
    if (value.operand == 1) {
      const int64_t first = at[kM] / rows_of_pointer() * rows_of_pointer();
      return fmt::format("{} + {} + {}", first == 0 ? "a" : fmt::format("a_{}", first),
                         a_rows(at[kM] - first), a_steps(k));
    }
    return fmt::format("b + {} + {}", b_rows(k), at[kN] * group_);
  }

  /// With a pitch that is passed, a has as many pointers as there are registers to spare.
  int64_t rows_of_pointer() const {
    constexpr int64_t kMostPointers = 8;
    return kernel_.a_pitch != kPassed || on_tiles_ ? block_[kM]
                                                   : ceil_div(block_[kM], kMostPointers);
  }

  /// The rows of a, after the first, that have a pointer.
  Shape pointed_rows() const {
    Shape rows;
    for (int64_t row = rows_of_pointer(); row < block_[kM]; row += rows_of_pointer())
      rows.push_back(row);
    return rows;
  }

  /// The place of a vector sum, by way of a pointer that goes from row to row.
  std::string walk_to(const Value& sum) {
    if (kernel_.c_pitch != kPassed || on_tiles_) return place_of(sum);
    const int64_t rows = sum.origin[kM] - std::exchange(c_row_, sum.origin[kM]);
    return fmt::format("{} + {}", rows == 0 ? "c" : fmt::format("sm::moved(c, {})", c_rows(rows)),
                       sum.origin[kN]);
  }

  std::string c_rows(int64_t count) const { return times(count, kernel_.c_pitch, "c_pitch"); }
  std::string a_rows(int64_t count) const { return times(count, kernel_.a_pitch, "a_pitch"); }
  std::string a_steps(int64_t count) const { return times(count, kernel_.a_step, "a_step"); }
  std::string b_rows(int64_t count) const { return times(count, kernel_.panel_width, "b_pitch"); }
  std::string trips() const { return times(block_[kK] / trip_.depth, kernel_.repeats, "repeats"); }

  /// More lines of c than a core can wait for at once would stall it, so the loop asks for them.
  bool spreads_prefetches() const {
    constexpr int64_t kLinesAtOnce = 12;
    const int64_t bytes = block_[kM] * block_[kN] * lead_.operands[0].type.bytes();
    const bool is_short =
        kernel_.repeats != kPassed && kernel_.repeats * block_[kK] < 64 * trip_.depth;
    return !on_tiles_ && !is_short && bytes > kLinesAtOnce * Target::kLineBytes;
  }

  /// `head` is a loop or a branch that defines `row`.
  void prefetch_row_of_c(int depth, const std::string& head) {
    line(depth, "{} {{", head);
    const int64_t step = Target::kLineBytes / lead_.operands[0].type.bytes();
    for (int64_t column = 0; column < block_[kN]; column += step)
      line(depth + 1, "__builtin_prefetch(c + row * {} + {});", c_rows(1), column);
    line(depth, "}}");
  }

  /// What the offset of b adds to each row's sums: the row's product with zeros, as b stores them.
  /// The lanes go along k.
  void find_offsets() {
    line(1, "const i64 words = {} * {};", trips(), trip_.depth / group_);
    line(1, "sm::Offsets{};",
         kernel_.keeps_offsets ? "& kept = *(sm::Offsets*)row_memory" : " kept");
    line(1, "if ({}) {{",
         kernel_.keeps_offsets ? "kept.operand != a || kept.words != words" : "true");
    line(2, "V offsets[{}] = {{}};", block_[kM]);
    line(2, "const V zeros = sm::splat<V>(0x80808080);");
    const auto add_rows = [&](const char* load, const char* more) {
      for (int64_t row = 0; row < block_[kM]; ++row) {
        line(3, "{{ const V row = sm::{}<{}>((const i32*)({}) + at{});", load, lanes_,
             place_of({1, {row, 0, 0}}), more);
        line(4, "{} }}", spell(lead_.spelling, fmt::format("offsets[{}]", row), {"row", "zeros"}));
      }
      line(2, "}}");
    };
    line(2, "i64 at = 0;");
    line(0, "#pragma GCC unroll 1");
    line(2, "for (; at + {0} <= words; at += {0}) {{", lanes_);
    add_rows("load", "");
    line(2, "if (at < words) {{");
    add_rows("load_first", ", words - at, 0");
    for (int64_t row = 0; row < block_[kM]; ++row)
      line(2, "kept.values[{0}] = -sm::total_of_lanes(offsets[{0}]);", row);
    line(2, "kept.operand = a;");
    line(2, "kept.words = words;");
    line(1, "}}");
  }

  std::string start_of(const Value& sum) const {
    if (sum.user->meaning == Meaning::PairedProduct)
      return fmt::format("sm::load<{}>(columns + {}) + rows[{}]", lanes_, sum.origin[kN],
                         sum.origin[kM]);
    const bool is_first = &*std::ranges::find(trip_.sums, sum.origin, &Value::origin) == &sum;
    return kernel_.flips_b && is_first
               ? fmt::format("sm::splat<V>(kept.values[{}])", sum.origin[kM])
               : "V{}";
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
             tile_move("tileloadd (%0,%1), %%tmm" + sums_[i], place_of(sum), c_rows(1)));
        continue;
      }
      const std::string start = start_of(sum);
      // With nearly every register in use GCC spills sums, unless it is told where each one lives.
      if (bytes == 16 && !lead_.feature.starts_with("neon")) {
        line(1, "V {} = {};", sums_[i], start);
      } else {
        line(1, R"(register V {} __asm__("{}{}") = {};)", sums_[i],
             bytes == 16 ? "v" : (bytes == 32 ? "ymm" : "zmm"), pinned++, start);
      }
      if (!spreads_prefetches() && sum.origin[kN] / lanes_ * bytes % Target::kLineBytes == 0)
        line(1, "__builtin_prefetch({});", walk_to(sum));
    }
  }

  /// A broadcast that one product uses can be part of it, which no asm statement would allow.
  bool folds(const Instruction& instruction) const {
    return instruction.name == "avx512.vfmadd.float32.float32" && block_[kN] <= lanes_;
  }

  void load(int depth, int factor) {
    const Value& value = trip_.factors[factor];
    const std::string& name = factors_[factor];
    const std::string place = place_of(value);
    if (is_tile(value) && value.operand == 1) {
      line(depth, "{}", tile_move("tileloadd (%0,%1), %%tmm" + name, place, a_rows(1)));
    } else if (is_tile(value)) {
      // The panel streams through, and must not push the rows of a out of the first cache.
      line(depth, "{}", tile_move("tileloaddt1 (%0,%1), %%tmm" + name, place, b_rows(group_)));
    } else if (value.operand == 1) {
      line(depth, "const V {} = {}(const {}*)({}));", name,
           folds(*value.user) ? "sm::splat<V>(*" : "sm::broadcast<V>(", sum_type_, place);
    } else {
      line(depth, "const V {} = sm::load<{}>((const {}*)({}));", name, lanes_, sum_type_, place);
    }
  }

  void write_trip(int depth) {
    std::vector<bool> is_loaded(factors_.size());
    for (const int index : tessellate::schedule(trip_.body, trip_.free_registers)) {
      const tessellate::Operation& operation = trip_.body[index];
      std::vector<std::string> names;
      const auto need = [&](int factor) {
        if (!is_loaded[factor]) load(depth, factor);
        is_loaded[factor] = true;
      };
      if (on_tiles_) need(operation.values.back());  // That of b comes from further away.
      for (const int factor : operation.values) {
        need(factor);
        names.push_back(factors_[factor]);
      }
      const Instruction& instruction = *trip_.instructions[index];
      line(depth, "{}",
           spell(folds(instruction) ? "$d = sm::multiply_add($a, $b, $d);" : instruction.spelling,
                 sums_[operation.sum], names));
    }
  }

  /// Moves on by `count` trips.
  void advance(int depth, int64_t count) {
    const int64_t steps = count * (is_paired_ ? 1 : trip_.depth);
    line(depth, "b += {};", b_rows(steps));
    if (pointed_rows().empty()) return line(depth, "a += {};", a_steps(steps));
    line(depth, "sm::moved(a, {});", a_steps(steps));
    for (const int64_t row : pointed_rows())
      line(depth, "sm::moved(a_{}, {});", row, a_steps(steps));
  }

  void vector_loop() {
    constexpr int64_t kTripsBetweenPrefetches = 16;
    const bool is_fixed = kernel_.repeats != kPassed;
    const int64_t count = block_[kK] / trip_.depth;
    const int64_t common = std::gcd(is_fixed ? count : 0, kTripsBetweenPrefetches);
    const int64_t run = common >= 8 ? common : count;
    const std::string runs = fmt::format("{} / {}", trips(), run);
    // Each of the last runs but one asks for a row of c. Those that it has no runs for come first.
    if (spreads_prefetches()) {
      line(0, "#pragma GCC unroll 1");
      prefetch_row_of_c(1, fmt::format("for (i64 row = {}; row >= 0 && row + 1 >= {}; --row)",
                                       block_[kM] - 1, runs));
    }
    loop(1, "run", runs);
    if (spreads_prefetches())
      prefetch_row_of_c(2, fmt::format("if (const u64 row = run - 2; row < {})", block_[kM]));
    line(2, "sm::prefetch_some<3>(ahead);");
    // Where two threads share a core, the loop's own instructions take slots from the products.
    const int64_t unrolled =
        is_fixed && count < 64 ? 1 : std::gcd(run, trip_.body.size() <= 12 ? 4 : 2);
    loop(2, "step", std::to_string(run / unrolled));
    for (int64_t copy = 0; copy < unrolled; ++copy) {
      line(3, "{{");
      write_trip(4);
      if (!is_paired_) prefetch_panel(4);  // Paired products leave no slot to issue it in.
      line(3, "}}");
      ++trips_done_;
    }
    advance(3, std::exchange(trips_done_, 0));
    line(2, "}}\n  }}");
    if (is_fixed || count % run == 0) return;
    loop(1, "step", fmt::format("{} % {}", trips(), run));
    write_trip(2);
    advance(2, 1);
    line(1, "}}");
  }

  void loop(int depth, const char* counter, const std::string& count) {
    line(0, "#pragma GCC unroll 1");
    line(depth, "for (u64 {0} = {1}; {0} != 0; --{0}) {{", counter, count);
  }

  void prefetch_panel(int depth) {
    const int64_t bytes = lead_.operands[0].type.bytes();
    for (const Value& value : trip_.factors) {
      if (value.operand != 2) continue;
      if (kernel_.panel_width == kPassed) {
        if (value.origin[kN] * bytes % Target::kLineBytes == 0)
          line(depth, "__builtin_prefetch({} + {});", place_of(value), b_rows(kLinesAhead));
      } else if (lanes_ * bytes == Target::kLineBytes) {
        // At a cache line or more for each vector, the hardware's prefetcher falls behind.
        line(depth, "__builtin_prefetch((const char*)({}) + {});", place_of(value),
             kLinesAhead * Target::kLineBytes);
      }
    }
  }

  void tile_loop() {
    constexpr int64_t kRowsFetched = 4;
    line(1, "for (i64 step = 0; step < {}; ++step) {{", trips());
    line(2, "sm::prefetch_some<5>(ahead);");
    // Loading the sums stalls the unit, so the first steps fetch the block that comes next.
    const int64_t next = kernel_.c_pitch == block_[kN] ? block_[kM] * block_[kN] : block_[kN];
    line(2, "if ({}step < {}) {{", kernel_.c_pitch == kPassed ? "" : "!clear && ",
         ceil_div(block_[kM], kRowsFetched));
    for (int64_t i = 0; i < kRowsFetched; ++i) {
      for (int64_t j = 0; j < block_[kN]; j += lanes_)
        line(3, "__builtin_prefetch(c + step * {} + {} + {});", c_rows(kRowsFetched), c_rows(i),
             next + j);
    }
    line(2, "}}");
    write_trip(2);
    advance(2, 1);
    line(1, "}}");
  }

  void finish_sums() {
    std::vector<size_t> vectors;
    for (size_t i = 0; i < sums_.size(); ++i) {
      const Value& sum = trip_.sums[i];
      const size_t first =
          std::ranges::find(trip_.sums, sum.origin, &Value::origin) - trip_.sums.begin();
      if (is_tile(sum)) {
        line(1, "{}",
             tile_move(fmt::format("tilestored %%tmm{}, (%0,%1)", sums_[i]), place_of(sum),
                       c_rows(1)));
      } else if (first != i) {
        line(1, "{} += {};", sums_[first], sums_[i]);
      } else {
        vectors.push_back(i);
      }
    }
    if (vectors.empty()) return;
    const int64_t row = c_row_;
    line(1, "if (!clear) {{");
    for (const size_t i : vectors)
      line(2, "{} += sm::load<{}>({});", sums_[i], lanes_, walk_to(trip_.sums[i]));
    if (c_row_ != row) line(2, "c += {};", c_rows(row - c_row_));
    c_row_ = row;
    line(1, "}}");
    for (const size_t i : vectors) {
      const int64_t valid = block_[kN] - trip_.sums[i].origin[kN];
      const std::string place = walk_to(trip_.sums[i]);
      if (valid >= lanes_) {
        line(1, "sm::store({}, {});", place, sums_[i]);
      } else {
        line(1, "sm::blend({}, {}, sm::lane_numbers<sm::vec<i32, {}>>() < {});", place, sums_[i],
             lanes_, valid);
      }
    }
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
  int64_t c_row_ = 0;       ///< Where c points.
  int64_t trips_done_ = 0;  ///< Since a and b last moved on.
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
  DataType b = lead.operands[2].type;
  if (flips_b) b = b == kInt8 ? kUInt8 : kInt8;
  std::string more;
  for (const auto& [value, parameter] :
       {std::pair(repeats, "repeats"), std::pair(c_pitch, "c_pitch"), std::pair(a_pitch, "a_pitch"),
        std::pair(a_step, "a_step"), std::pair(panel_width, "b_pitch")}) {
    if (value == kPassed) more += fmt::format(", i64 {}", parameter);
  }
  if (keeps_offsets) more += ", void* row_memory";
  if (paired_columns() > 0) more += ", void* row_memory, void* column_memory";
  const std::string name =
      fmt::format("{}_m{}n{}k{}_{}", to_identifier(lead.name), patch.block[kM], patch.block[kN],
                  patch.block[kK], digest(more + body).substr(0, 8));
  return {
      name,
      fmt::format("__attribute__((noinline)) static void {}(\n    void* ahead, {}* c, const {}* a, "
                  "const {}* b, bool clear{}) {{\n{}}}\n\n",
                  name, type_name(lead.operands[0].type), type_name(lead.operands[1].type),
                  type_name(b), more, body)};
}

}  // namespace smalti::cpu
