#include "tessellate/thread_covers.h"

#include <algorithm>

namespace smalti::tessellate {
namespace {

/// Warps overlap their units less well than a CPU does. Fitted on an H100.
constexpr double kWarpOverlap = 10;
constexpr double kWarpLanes = 32;

double rate_of(const Match& match, const Machine& machine) {
  Loads loads;
  loads.add(machine, *match.instruction, 1);
  return static_cast<double>(product(match.shape)) / loads.longest();
}

}  // namespace

std::vector<Cover> function_covers(Op function, double count, const Loads& other, bool is_rounded,
                                   const Machine& machine) {
  const Task task = function_task(function, kFloat32, kPeriod);
  const std::vector<Match> found = matches(task, machine, true);
  std::vector<Cover> covers;
  const auto add = [&](std::vector<Piece> pieces) {
    Cover cover{task, {{{0}, {kPeriod}, {1}, std::move(pieces)}}};
    cover.name = mix_name(cover.patches[0]);
    cover.loads = other;
    for (const Piece& piece : cover.patches[0].pieces) {
      cover.loads.add(machine, *piece.match.instruction,
                      count * static_cast<double>(piece.extents[0]) / kPeriod);
    }
    cover.cycles = cover.loads.blended(kWarpOverlap);
    covers.push_back(std::move(cover));
  };
  if (found.empty()) return covers;
  add({{found[0], {0}, {kPeriod}}});
  // The table lists an entry before any that is coarser.
  const Match& helper = is_rounded ? found.back() : found[1];
  for (int64_t share = 1; 2 * share <= kPeriod; ++share)
    add({{found[0], {0}, {kPeriod - share}}, {helper, {kPeriod - share}, {share}}});
  return covers;
}

std::vector<Cover> depth_covers(const Task& task, const Machine& machine, bool fast_math) {
  std::vector<Match> tensor;
  std::vector<Match> scalar;
  for (Match& match : matches(task, machine, fast_math)) {
    const std::vector<Operand>& operands = match.instruction->operands;
    if (!is_direct(match)) continue;
    if (match.instruction->meaning == Meaning::Function) {
      scalar.push_back(std::move(match));
    } else if (match.instruction->meaning == Meaning::MultiplyAccumulate &&
               operands[1].type == task.operands[1].type &&
               operands[2].type == task.operands[2].type) {
      tensor.push_back(std::move(match));
    }
  }
  std::vector<Cover> covers;
  if (tensor.empty() || scalar.empty()) return covers;
  const int64_t k = task.extents[kK];
  const auto piece = [&](const Match& match, int64_t first, int64_t depth) {
    return Piece{match, {0, 0, first}, {task.extents[kM], task.extents[kN], depth}};
  };
  // Both add to the same sums, so one follows the other.
  const auto add = [&](std::vector<Piece> pieces) {
    Cover cover{task, {{{0, 0, 0}, task.extents, {1, 1, 1}, std::move(pieces)}}};
    cover.name = mix_name(cover.patches[0]);
    for (const Piece& each : cover.patches[0].pieces) {
      const Instruction& entry = *each.match.instruction;
      const double lanes = entry.meaning == Meaning::Function ? kWarpLanes : 1;
      Loads loads;
      loads.add(machine, entry,
                static_cast<double>(product(each.extents)) /
                    static_cast<double>(product(each.match.shape)) / lanes);
      // Factors are packed into words, and the sums in a word are added at the end. That costs as
      // much as the plain products, from which the native compiler makes dp4a by itself.
      if (entry.meaning == Meaning::Function && !entry.spelling.empty())
        loads.add(machine, entry.unit,
                  entry.interval * static_cast<double>(product(each.extents)) / lanes);
      cover.loads.add(loads, 1);
      cover.cycles += loads.longest();
    }
    covers.push_back(std::move(cover));
  };
  const Match& lead = *std::ranges::max_element(
      tensor, {}, [&](const Match& match) { return rate_of(match, machine); });
  const int64_t step =
      std::ranges::min(tensor, {}, [](const Match& match) { return match.shape[kK]; }).shape[kK];
  const auto on_tensor_cores = [&](int64_t depth) {
    const auto divides = [&](const Match& match) { return depth % match.shape[kK] == 0; };
    return piece(divides(lead) ? lead : *std::ranges::find_if(tensor, divides), 0, depth);
  };
  add({k % step == 0 ? on_tensor_cores(k) : piece(scalar[0], 0, k)});
  const int64_t main = (k - 1) / step * step;
  for (const Match& helper : scalar) {
    if (main > 0 && (k - main) % helper.shape[kK] == 0)
      add({on_tensor_cores(main), piece(helper, main, k - main)});
  }
  return covers;
}

}  // namespace smalti::tessellate
