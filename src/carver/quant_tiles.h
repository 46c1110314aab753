// The tiles of the low-bit product on a GPU: those that are worth ranking, and the choice among
// them.
#pragma once

#include "carver/shortlist.h"
#include "programs/quant_product.h"

namespace smalti::carver {

/// m rows of x, and a weight of (n, k) for each of the experts that share them.
struct QuantSizes {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t experts = 1;
};

/// Its fields as numbers, and back.
Shape numbers_of(const programs::QuantTiles& tiles);
programs::QuantTiles quant_tiles_from(const Shape& numbers);
/// What tells its program from the others of one kind.
Shape code_of(programs::QuantTiles tiles);
Shape code_of(const programs::QuantKind& kind);

/// The values of the program's dynamic sizes.
cost::Sizes sizes_of(const programs::QuantKind& kind, const programs::QuantTiles& tiles,
                     const QuantSizes& problem);

/// Ranks the tiles of one kind of weight. It builds each tile's program once. Several threads may
/// call at once.
class QuantChooser {
 public:
  explicit QuantChooser(const programs::QuantKind& kind) : kind_(kind) {}

  /// With their predicted seconds, the fastest first.
  std::vector<std::pair<programs::QuantTiles, double>> ranked(const QuantSizes& problem,
                                                              const cost::Model& model);

 private:
  struct Program {
    Function function;
    std::vector<cost::Freedom> freedoms;  ///< Of each kernel.
  };

  programs::QuantKind kind_;
  Choices<std::shared_ptr<const Program>> programs_;
};

}  // namespace smalti::carver
