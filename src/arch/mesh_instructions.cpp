// The entries of Tenstorrent's Tensix core: the calls that a compute kernel makes, and the
// instructions of the vector unit. Their costs come from:
//
//   ISA      tenstorrent/tt-isa-documentation: MatrixUnit, VectorUnit and UNPACR
//   counted  the instructions that a call of TT-Metalium 0.59 and its caller run in attention on
//            ttsim's Blackhole, but for waiting, at one a cycle
//   #N       microbenchmarks on a Blackhole, in that issue or pull request of tenstorrent/tt-metal
//
// The bytes that a call moves take their time from the machine's file.
#include <fmt/format.h>

#include <cctype>

#include "arch/mesh.h"

namespace smalti {
namespace {

/// The operands are those that the spelling names, in that order.
Instruction entry(const std::string& name, std::string unit, double interval, double latency,
                  std::string spelling, std::vector<UnitUse> other_units = {}) {
  Instruction made{.name = "tensix." + name,
                   .meaning = Meaning::Compute,
                   .feature = kTensix,
                   .unit = std::move(unit),
                   .latency = latency,
                   .interval = interval,
                   .spelling = std::move(spelling),
                   .is_ptx = false,
                   .other_units = std::move(other_units)};
  const std::string& text = made.spelling;
  for (size_t at = text.find('$'); at != std::string::npos; at = text.find('$', at)) {
    const size_t first = ++at;
    while (std::isalpha(static_cast<unsigned char>(text[at])) != 0) ++at;
    made.operands.push_back({.name = text.substr(first, at - first)});
  }
  return made;
}

/// A call that keeps the matrix unit busy, and the unpacker's processor for at least `issuing`.
Instruction feed(const std::string& name, double cycles, double issuing, const std::string& call) {
  return entry(name, "matrix", cycles, 5, "units." + call, {{"unpack", issuing}});
}

/// A call that only runs instructions on each of the three processors.
Instruction control(const std::string& name, double unpack, double matrix, double pack,
                    const std::string& call = "") {
  return entry(name, "matrix", matrix, 1, "units." + (call.empty() ? name + "()" : call),
               {{"unpack", unpack}, {"pack", pack}});
}

Instruction lanes(const std::string& name, const std::string& spelling, double latency = 1,
                  double interval = 1, double issuing = 1) {
  return entry(name, "vector", interval, latency, spelling, {{"issue", issuing}});
}

constexpr const char* kTwoSquares = "($a, $i, $b, $j, $target)";

/// Sums, differences and products of two squares, and the calls that begin them. The unit can
/// broadcast the first row, column or element of the second, and then unpacks fewer of its four
/// faces. ISA: an instruction takes 8×16 elements, so a square takes 8 for each fidelity phase. The
/// instructions around them are counted.
void add_pairs(std::vector<Instruction>& table) {
  struct Arithmetic {
    const char* name;
    const char* type;
    double cycles;
  };
  struct Broadcast {
    const char* suffix;
    const char* type;
    double cycles;  ///< More than with none.
    double faces;
  };
  for (const Arithmetic& arithmetic :
       {Arithmetic{"add", "ELWADD", 8 + 8}, Arithmetic{"subtract", "ELWSUB", 8 + 8},
        Arithmetic{"multiply", "ELWMUL", 4 * 8 + 13}}) {
    for (const Broadcast& broadcast :
         {Broadcast{"", "NONE", 0, 4}, Broadcast{"_broadcast_row", "ROW", 0, 4},
          Broadcast{"_broadcast_column", "COL", 3, 2},
          Broadcast{"_broadcast_scalar", "SCALAR", 1, 1}}) {
      const std::string name = std::string(arithmetic.name) + broadcast.suffix;
      const std::string call = fmt::format("pairs<EltwiseBinaryType::{}, BroadcastType::{}>",
                                           arithmetic.type, broadcast.type);
      table.push_back(feed(name, arithmetic.cycles + broadcast.cycles, 34, call + kTwoSquares));
      table.back().other_units.push_back({"second_faces", broadcast.faces});
      table.push_back(control("begin_" + name, 62, 40, 0, "begin_" + call + "($a, $b)"));
    }
  }
}

}  // namespace

std::vector<Instruction> mesh_instructions() {
  const std::string across = "maximum<ReduceDim::REDUCE_ROW>";
  const std::string down = "maximum<ReduceDim::REDUCE_COL>";
  std::vector<Instruction> table{
      // Counted. A transpose is taken to be as a copy, but float32 then has each face turned in the
      // registers by 20 instructions. A row's maximum is from #55053.
      feed("copy", 42, 81, "copy($a, $i, $target)"),
      entry("transpose", "matrix", 42, 5, "units.transpose($a, $i, $target)",
            {{"unpack", 81}, {"in_registers", 4 * 20}}),
      feed("row_maximum", 58, 34, across + kTwoSquares),
      feed("column_maximum", 38, 34, down + kTwoSquares),
      // Its interval is what each square takes besides its phases.
      feed("product", 2, 45,
           "product<$transposed, $height, $width>($a, $i, $b, $j, $target, $pitch)"),
      // The packer takes this besides its bytes (#51901), while the processor runs ahead (counted).
      entry("pack", "pack", 9.13, 1, "units.pack($a, $i, $source)", {{"issue", 41}}),

      // Counted.
      control("begin_copy", 75, 38, 0, "begin_copy($a)"),
      control("begin_transpose", 75, 38, 0, "begin_transpose($a)"),
      control("begin_row_maximum", 59, 38, 0, "begin_" + across + "($a, $b)"),
      control("begin_column_maximum", 59, 38, 0, "begin_" + down + "($a, $b)"),
      control("begin_product", 98, 66, 0,
              "begin_product($a, $b, $transposed, $height, $width, $pitch)"),
      control("begin_pack", 0, 0, 76, "begin_pack($a, $adds)"),
      control("acquire", 0, 1, 0),
      control("hand_over", 0, 14, 3),
      control("release", 0, 0, 23),
      control("publish", 0, 0, 38),
      control("await", 32, 0, 0),
      control("run", 0, 0, 13, "run($routine, $target)"),

      // ISA. $i is an immediate.
      lanes("sfpload", "TTI_SFPLOAD($d, 3, 0, $i)"),
      lanes("sfpstore", "TTI_SFPSTORE($c, 3, 0, $i)"),
      lanes("sfpstore.advance", "TTI_SFPSTORE($c, 3, 2, $i)"),
      lanes("sfploadi.high", "TTI_SFPLOADI($d, 0, $i)"),
      lanes("sfploadi.low", "TTI_SFPLOADI($d, 10, $i)"),
      lanes("sfploadi.short", "TT_SFPLOADI($d, 2, $i)", 1, 1, 6),
      lanes("sfploadi.word", "load_word($d, $i)", 1, 2, 8),
      lanes("sfpconfig", "TTI_SFPCONFIG(0, $d, 0)", 2),
      lanes("sfpmov", "TTI_SFPMOV(0, $c, $d, 0)"),
      lanes("sfpmov.negate", "TTI_SFPMOV(0, $c, $d, 1)"),
      lanes("sfpmad", "TTI_SFPMAD($a, $b, $c, $d, 0)", 2),
      lanes("sfpswap.min", "TTI_SFPSWAP(0, $c, $d, 1)", 2, 2),
      lanes("sfpswap.max", "TTI_SFPSWAP(0, $c, $d, 9)", 2, 2),
      lanes("sfpabs", "TTI_SFPABS(0, $c, $d, 1)"),
      lanes("sfpand", "TTI_SFPAND(0, $c, $d, 0)"),
      lanes("sfpxor", "TTI_SFPXOR(0, $c, $d, 0)"),
      lanes("sfpiadd", "TTI_SFPIADD(0, $c, $d, 4)"),
      lanes("sfpiadd.subtract", "TTI_SFPIADD(0, $c, $d, 6)"),
      lanes("sfpiadd.immediate", "TTI_SFPIADD($i & 0xfff, $c, $d, 5)"),
      lanes("sfpshft", "TTI_SFPSHFT($i & 0xfff, 0, $d, 1)"),
      lanes("sfpexexp", "TTI_SFPEXEXP(0, $c, $d, 1)"),
      lanes("sfpsetexp", "TTI_SFPSETEXP($i, $c, $d, 1)"),
      lanes("sfpsetman", "TTI_SFPSETMAN(0, $c, $d, 1)"),
      lanes("sfpcast", "TTI_SFPCAST($c, $d, 0)"),
      lanes("sfpstochrnd", "TTI_SFP_STOCH_RND(0, 0, 0, $c, $d, 6)"),
      lanes("sfpsetcc", "TTI_SFPSETCC(0, $c, 0, $i)"),
      lanes("sfpencc", "TTI_SFPENCC(3, 0, 0, 10)"),
      lanes("sfpshft2.rotate", "TTI_SFPSHFT2(0, $c, $d, 3)", 2, 2),
      lanes("sfptransp", "TTI_SFPTRANSP(0, 0, 0, 0)"),
      lanes("sfpnop", "TTI_SFPNOP"),
  };
  add_pairs(table);
  return table;
}

}  // namespace smalti
