#include "tessellate/register_covers.h"

#include <fmt/format.h>

#include <algorithm>

#include "tessellate/trip.h"

namespace smalti::tessellate {
namespace {

constexpr int64_t kMostVectorRows = 12;
// Cycles, outside the loop along k.
constexpr double kCall = 20;
constexpr double kTileConfiguration = 200;
/// With 16 registers, whole kernels with paired products measure this much slower than their loops'
/// units predict, which is slower than without them.
constexpr double kCrampedPairs = 1.4;

/// `count` pieces of `size`, from `start` on.
struct Run {
  int64_t start = 0;
  int64_t count = 0;
  int64_t size = 0;
};
using Runs = std::vector<Run>;

Runs without_empty(Runs runs) {
  std::erase_if(runs, [](const Run& run) { return run.count == 0 || run.size == 0; });
  return runs;
}

Runs whole_then_rest(int64_t extent, int64_t size) {
  return without_empty({{0, extent / size, size}, {extent / size * size, 1, extent % size}});
}

/// Pieces of at most `size` that differ by at most one: a block of few rows has too few sums to
/// hide the instruction's latency.
Runs even_pieces(int64_t extent, int64_t size) {
  const int64_t count = ceil_div(extent, size);
  const int64_t small = extent / count;
  const int64_t large = extent % count;
  return without_empty({{0, large, small + 1}, {large * (small + 1), count - large, small}});
}

bool is_paired(const Match& match) { return match.instruction->meaning == Meaning::PairedProduct; }

bool is_shortened(const Patch& patch) {
  return std::ranges::any_of(patch.pieces, [](const Piece& piece) {
    return piece.match.shape != piece.match.instruction->space;
  });
}

class Proposer {
 public:
  using Fill = std::function<std::vector<Piece>(const Shape& block)>;

  Proposer(const Task& task, const WholeOfB& tile, const Machine& machine, bool fast_math,
           int64_t most_rows)
      : task_(task),
        tile_(tile),
        machine_(machine),
        most_rows_(most_rows > 0 ? most_rows : kMostVectorRows) {
    for (Match& match : matches(task, machine, fast_math)) {
      if (is_direct(match)) matches_.push_back(std::move(match));
    }
    if (task.operands[2].type == kInt8 || task.operands[2].type == kUInt8) {
      Task flipped = task;
      flipped.operands[2].type = task.operands[2].type == kInt8 ? kUInt8 : kInt8;
      for (Match& match : matches(flipped, machine, fast_math)) {
        if (is_direct(match) && !uses_tile_registers(*match.instruction) &&
            flips_b(*match.instruction, task.operands[2].type))
          matches_.push_back(std::move(match));
      }
    }
    std::ranges::stable_sort(matches_, std::greater(), [&](const Match& match) {
      Loads loads;
      loads.add(machine, *match.instruction, 1);
      return static_cast<double>(product(match.shape)) / loads.longest();
    });
  }

  std::vector<Cover> run() {
    const auto lead = std::ranges::find_if(matches_, [&](const Match& match) {
      const bool tiles = uses_tile_registers(*match.instruction);
      return !is_paired(match) && extent(kK) % match.shape[kK] == 0 &&
             (!tiles || (extent(kN) % match.shape[kN] == 0 && 2 * extent(kM) >= match.shape[kM]));
    });
    if (uses_tile_registers(*lead->instruction)) {
      add_padded_tiles(*lead);
    } else {
      add_vectors(*lead, *lead, 0);
      for (const Match& helper : helpers_of(*lead)) {
        for (int64_t vectors = 1; vectors * lead->shape[kN] < std::min(width(*lead), extent(kN));
             ++vectors)
          add_vectors(*lead, helper, vectors);
      }
    }
    const Match& fastest = matches_[0];
    if (uses_tile_registers(*fastest.instruction) &&
        extent(kK) % k_group(*fastest.instruction) == 0)
      add_shortened_tiles(fastest);
    return std::move(covers_);
  }

 private:
  int64_t extent(size_t axis) const { return task_.extents[axis]; }
  int64_t width(const Match& lead) const {
    return panel_width(*lead.instruction, tile_.width, machine_);
  }

  /// The fastest on each other set of units, of those that take the operands as `lead` does.
  std::vector<Match> helpers_of(const Match& lead) const {
    const auto units = [](const Match& match) {
      return std::pair(match.instruction->unit, is_paired(match));
    };
    std::vector<Match> found;
    for (const Match& match : matches_) {
      const Instruction& entry = *match.instruction;
      if (!uses_tile_registers(entry) && units(match) != units(lead) &&
          std::ranges::count(found, units(match), units) == 0 &&
          match.shape[kN] == lead.shape[kN] && extent(kK) % match.shape[kK] == 0 &&
          std::ranges::equal(entry.operands, lead.instruction->operands, {}, &Operand::type,
                             &Operand::type))
        found.push_back(match);
    }
    return found;
  }

  std::vector<Patch> patches(const Runs& rows, const Runs& columns, const Runs& depths,
                             const Fill& fill) const {
    std::vector<Patch> result;
    for (const Run& k : depths) {
      for (const Run& m : rows) {
        for (const Run& n : columns) {
          const Shape block{m.size, n.size, k.size};
          result.push_back(
              {{m.start, n.start, k.start}, block, {m.count, n.count, 1}, fill(block)});
        }
      }
    }
    return result;
  }

  /// `helper` takes the first `shared` vectors of each whole panel.
  void add_vectors(const Match& lead, const Match& helper, int64_t shared) {
    const int64_t lanes = lead.shape[kN];
    const Fill fill = [&](const Shape& block) {
      const int64_t helped = std::min(shared, (block[kN] - 1) / lanes) * lanes;
      std::vector<Piece> pieces{{lead, {0, helped, 0}, {block[kM], block[kN] - helped, block[kK]}}};
      if (helped > 0) pieces.push_back({helper, {0, 0, 0}, {block[kM], helped, block[kK]}});
      return pieces;
    };
    for (int64_t rows = std::min(most_rows_, extent(kM)); rows > 0; --rows) {
      const Shape block{rows, std::min(width(lead), extent(kN)), extent(kK)};
      if (!Trip({{}, block, {}, fill(block)}, machine_).fits_registers()) continue;
      return add(patches(even_pieces(extent(kM), rows), whole_then_rest(extent(kN), width(lead)),
                         {{0, 1, extent(kK)}}, fill));
    }
  }

  void add_padded_tiles(const Match& lead) {
    add(patches(whole_then_rest(extent(kM), 2 * lead.shape[kM]),
                whole_then_rest(extent(kN), width(lead)), {{0, 1, extent(kK)}},
                [&](const Shape& block) {
                  return std::vector<Piece>{{lead, {0, 0, 0}, block}};
                }),
        extent(kM) % lead.shape[kM] == 0 ? "" : ", padded");
  }

  /// Tiles that are configured to end where `box` does.
  static std::vector<Piece> shortened(const Match& lead, const Shape& box) {
    std::vector<Piece> pieces;
    for (const Run& m : even_pieces(box[kM], lead.shape[kM])) {
      for (const Run& n : whole_then_rest(box[kN], lead.shape[kN])) {
        pieces.push_back(
            {lead, {m.start, n.start, 0}, {m.count * m.size, n.count * n.size, box[kK]}});
        pieces.back().match.shape = {m.size, n.size, std::min(box[kK], lead.shape[kK])};
      }
    }
    return pieces;
  }

  void add_shortened_tiles(const Match& lead) {
    const int64_t m = extent(kM);
    const int64_t side = lead.shape[kM];
    const int64_t whole = extent(kK) / lead.shape[kK] * lead.shape[kK];
    const Runs depths = without_empty({{0, 1, whole}, {whole, 1, extent(kK) - whole}});
    const Runs panels = whole_then_rest(extent(kN), width(lead));
    const Fill fill = [&](const Shape& block) { return shortened(lead, block); };
    if (m % side != 0 || extent(kN) % side != 0 || whole < extent(kK))
      add(patches(whole_then_rest(m, 2 * side), panels, depths, fill), ", shortened");
    if (whole < extent(kK) || extent(kN) % side != 0) return;
    for (const Match& helper : helpers_of(lead)) {
      for (const int64_t extra : {1, 2}) {
        if (m < side + extra || (m < 2 * side + extra && m != side + extra)) continue;
        add(patches(whole_then_rest(m, 2 * side + extra), panels, depths, [&](const Shape& block) {
          if (block[kM] < side || block[kM] % side != extra) return fill(block);
          std::vector<Piece> pieces = fill({block[kM] - extra, block[kN], block[kK]});
          pieces.push_back({helper, {block[kM] - extra, 0, 0}, {extra, block[kN], block[kK]}});
          return pieces;
        }));
      }
    }
  }

  void add(std::vector<Patch> all, const std::string& remark = "") {
    Cover cover{task_, std::move(all)};
    const bool reconfigures =
        cover.patches.size() > 1 && std::ranges::any_of(cover.patches, is_shortened);
    for (const Patch& patch : cover.patches) {
      const Trip trip(patch, machine_);
      if (!trip.fits_registers()) return;
      const auto calls = static_cast<double>(product(patch.counts));
      const auto trips = static_cast<double>(ceil_div(patch.block[kK], trip.depth));
      cover.loads.add(trip.loads(), calls * trips);
      cover.cycles += calls * (kCall + trips * trip.cycles());
      for (const Value& sum : trip.sums)
        cover.cycles += calls * static_cast<double>(sum.extents[kM]);
      if (reconfigures) cover.cycles += kTileConfiguration;
    }
    const Patch& first = cover.patches[0];
    if (is_paired(first.pieces.back().match)) {
      // The terms to take off: a load for each vector of a and b, and a sum across each row's
      // lanes.
      const int64_t lanes = first.pieces[0].match.shape[kN];
      const int64_t loads = (extent(kM) + extent(kN)) * extent(kK) / lanes;
      cover.cycles +=
          static_cast<double>(ceil_div(loads, int64_t{2}) + lanes * extent(kM)) / tile_.parts;
      if (vector_registers(machine_) < 32) cover.cycles *= kCrampedPairs;
    }
    const bool flips = flips_b(*cover.lead(), task_.operands[2].type);
    cover.name = fmt::format("{} in blocks of {}×{}{}", mix_name(first), first.block[kM],
                             first.block[kN], flips ? ", with b offset by 128" : remark);
    covers_.push_back(std::move(cover));
  }

  const Task& task_;
  WholeOfB tile_;
  const Machine& machine_;
  int64_t most_rows_;
  std::vector<Match> matches_;  ///< The fastest first.
  std::vector<Cover> covers_;
};

}  // namespace

int64_t panel_width(const Instruction& instruction, int64_t n, const Machine& machine) {
  const int64_t lanes = instruction.space[kN];
  const int64_t needed = ceil_div(n, lanes);
  if (uses_tile_registers(instruction)) return std::min<int64_t>(2, needed) * lanes;
  int64_t vectors = std::min<int64_t>(vector_registers(machine) / 8, needed);
  if (vectors > 3 && needed % vectors != 0 && needed % (vectors - 1) == 0) --vectors;
  return vectors * lanes;
}

std::vector<Cover> register_covers(const Task& task, const WholeOfB& tile, const Machine& machine,
                                   bool fast_math, int64_t most_rows) {
  return Proposer(task, tile, machine, fast_math, most_rows).run();
}

}  // namespace smalti::tessellate
