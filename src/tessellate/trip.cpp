#include "tessellate/trip.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>

namespace smalti::tessellate {
namespace {

enum File : uint8_t { kVectors, kTiles };
constexpr int kTileRegisters = 8;
// Cycles, measured on a Xeon with AMX.
constexpr double kShortestTileProduct = 9;
constexpr double kNearTileLoad = 9;
constexpr double kStreamedLine = 1.2;  ///< Of b, from the second cache.
/// Tile registers are not renamed, so their loads overlap the products only in part.
constexpr double kTileOverlap = 4;

File file_of(const Instruction& instruction) {
  return uses_tile_registers(instruction) ? kTiles : kVectors;
}

struct Issue {
  Shape rank;
  const Piece* piece;
  Shape point;
};

/// Vectors go row by row, so that a row of b stays in registers. Tiles go column by column, which
/// spaces out the loads of b, and gives each of them longer before its register is wanted.
std::vector<Issue> issues_of(const Patch& patch, int64_t depth) {
  int64_t vector_depth = 1;
  for (const Piece& piece : patch.pieces) {
    if (file_of(*piece.match.instruction) == kVectors)
      vector_depth = std::max(vector_depth, piece.match.shape[kK]);
  }
  std::vector<Issue> issues;
  for (const Piece& piece : patch.pieces) {
    const Shape& step = piece.match.shape;
    for (int64_t k = 0; k < depth; k += step[kK]) {
      for (int64_t i = 0; i < piece.extents[kM]; i += step[kM]) {
        for (int64_t j = 0; j < piece.extents[kN]; j += step[kN]) {
          const int64_t m = piece.origin[kM] + i;
          const int64_t n = piece.origin[kN] + j;
          issues.push_back({file_of(*piece.match.instruction) == kTiles
                                ? Shape{-1, n, m}
                                : Shape{k / vector_depth, m, step[kK], k, n},
                            &piece,
                            {m, n, k}});
        }
      }
    }
  }
  std::ranges::sort(issues, {}, &Issue::rank);
  return issues;
}

void add_load(const Value& value, bool beside_tiles, const Machine& machine, Loads& loads) {
  const Instruction& user = *value.user;
  const auto lines =
      static_cast<double>(product(value.extents) * user.operands[2].type.bytes()) / 64;
  // A tile's load leaves nothing in the first cache, and vectors fetch the same lines more slowly.
  const double slowdown = beside_tiles && file_of(user) == kVectors ? 2 : 1;
  if (value.operand == 2) loads.add(machine, "stream", slowdown * kStreamedLine * lines);
  if (file_of(user) == kVectors) {
    loads.add(machine, "load", 1);
  } else if (value.operand == 1) {
    loads.add(machine, "stream", kNearTileLoad);
  }
  loads.add(machine, "issue", 1);
}

}  // namespace

bool uses_tile_registers(const Instruction& instruction) { return instruction.space[kM] > 1; }

int64_t k_group(const Instruction& instruction) {
  const std::vector<Operand>& operands = instruction.operands;
  return operands[0].type.bits / operands[2].type.bits;
}

bool flips_b(const Instruction& instruction, DataType b) {
  const DataType taken = instruction.operands[2].type;
  return (taken == kUInt8 && b == kInt8) || (taken == kInt8 && b == kUInt8);
}

int vector_registers(const Machine& machine) {
  return machine.has("avx512") || machine.has("neon") ? 32 : 16;
}

Trip::Trip(const Patch& patch, const Machine& machine)
    : free_registers{vector_registers(machine), kTileRegisters} {
  for (const Piece& piece : patch.pieces) depth = std::lcm(depth, piece.match.shape[kK]);
  std::map<Shape, int> sum_numbers;
  std::map<Shape, int> factor_numbers;
  for (const auto& [rank, piece, point] : issues_of(patch, depth)) {
    const Instruction& entry = *piece->match.instruction;
    const Shape& step = piece->match.shape;
    const File file = file_of(entry);
    Operation operation{.latency = entry.latency, .file = file};
    const int64_t chain = depth / step[kK] > 2 ? point[kK] / step[kK] % 2 : 0;
    const auto [sum, is_new] = sum_numbers.try_emplace({point[kM], point[kN], chain}, sums.size());
    if (is_new) {
      sums.push_back({0, {point[kM], point[kN], 0}, {step[kM], step[kN], 1}, &entry});
      --free_registers[file];
    }
    operation.sum = sum->second;
    const int64_t group = file == kTiles ? step[kK] : k_group(entry);
    for (const int operand : {1, 2}) {
      for (int64_t k = point[kK]; k < point[kK] + step[kK]; k += group) {
        Value value{operand, {point[kM], point[kN], k}, {step[kM], step[kN], group}, &entry};
        for (const size_t axis : {kM, kN}) {
          if (moves_along(entry.operands[operand].map, axis)) continue;
          value.origin[axis] = 0;
          value.extents[axis] = 1;
        }
        const auto [factor, is_first] = factor_numbers.try_emplace(
            {file, operand, value.origin[kM], value.origin[kN], k}, factors.size());
        operation.values.push_back(factor->second);
        if (!is_first) continue;
        factors.push_back(value);
        add_load(value, uses_tile_registers(*patch.pieces[0].match.instruction), machine,
                 operation.loads);
      }
    }
    if (file == kTiles) {
      const double share = static_cast<double>(step[kM]) / static_cast<double>(entry.space[kM]);
      operation.loads.add(machine, entry, std::max(share, kShortestTileProduct / entry.interval));
      operation.latency = 0;  // A sum passes straight from one product to the next.
    } else {
      operation.loads.add(machine, entry, 1);
      const bool is_sequence = entry.interval > 1 || entry.feature == "portable";
      operation.temporaries = entry.meaning == Meaning::PairedProduct ? 2 : is_sequence ? 1 : 0;
    }
    body.push_back(std::move(operation));
    instructions.push_back(piece->match.instruction);
  }
}

bool Trip::fits_registers() const {
  std::vector<int> order(body.size());
  std::iota(order.begin(), order.end(), 0);
  const auto tiles = std::ranges::count_if(
      factors, [](const Value& value) { return file_of(*value.user) == kTiles; });
  return registers_needed(body, order, kVectors) <= free_registers[kVectors] &&
         tiles <= free_registers[kTiles];
}

Loads Trip::loads() const {
  Loads total;
  for (const Operation& operation : body) total.add(operation.loads, 1);
  return total;
}

double Trip::cycles() const {
  std::vector<double> chains(sums.size());
  for (const Operation& operation : body) chains[operation.sum] += operation.latency;
  const bool has_tiles = free_registers[kTiles] < kTileRegisters;
  return std::max(has_tiles ? loads().blended(kTileOverlap) : loads().longest(),
                  std::ranges::max(chains));
}

}  // namespace smalti::tessellate
