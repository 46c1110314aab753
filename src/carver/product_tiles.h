// The tiles of a product on a GPU: those that are worth ranking, and the choice among them.
#pragma once

#include "carver/hints.h"
#include "carver/keys.h"
#include "runtime/arguments.h"

namespace smalti::carver {

struct ProductSizes {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t a_alignment = 128;  ///< The bytes, up to a cache line's, on which all its rows start.
  int64_t b_alignment = 128;
  int64_t items = 1;  ///< The products of a batch, or the experts that each take m rows.
};

/// The sizes that stand for all those that get the same tiles.
ProductSizes class_of(const ProductSizes& problem);

struct ProductTiles {
  Config config;  ///< Its split is left to the plan.
  Plan plan;

  /// Tells it from every other of one kind of product.
  int64_t code() const;
};

/// The operators' product, with the plan pinned.
Function product_program(const ProductKind& kind, const ProductTiles& tiles);

/// A few sizes that suit any GPU, for a block that multiplies its rows with so many `weights`. Each
/// has the stages that fit alone, and beside a second block. The first is the usual one.
std::vector<Config> common_products(const Machine& machine, DataType type, int64_t depth,
                                    int weights = 1, bool promotes = false);
/// Those that are worth ranking for this kind of product. The usual one comes first.
std::vector<Config> tiles_for(const ProductKind& kind, const cost::Model& model);

/// How many blocks with these tiles the GPU runs at once.
int64_t wave_of(const Config& config, DataType type, const Machine& machine);

/// The values of the product's dynamic sizes and strides.
cost::Sizes sizes_of(const ProductKind& kind, const ProductSizes& problem);
/// The shape and type of each workspace that the plan has given the compiled product.
std::vector<std::pair<Shape, DataType>> workspaces_of(const Signature& signature,
                                                      const ProductKind& kind,
                                                      const ProductSizes& problem);
/// The tiles with their own split and that cluster, for measuring others than the chosen ones.
ProductTiles with_tiling(const ProductKind& kind, const Config& config, std::array<int, 2> cluster,
                         const Machine& machine);

/// Ranks the tiles and plans of one kind of product. It builds each tile's program once.
class ProductChooser {
 public:
  ProductChooser(const ProductKind& kind, const cost::Model& model);

  /// Every plan of every tile that fits, with its predicted seconds.
  std::vector<std::pair<ProductTiles, double>> priced(const ProductSizes& problem,
                                                      const cost::Model& model) const;
  ProductTiles best(const ProductSizes& problem, const cost::Model& model) const;

 private:
  struct Candidate {
    Config config;
    Function program;
    cost::Freedom freedom;
  };

  cost::KernelWork work_of(const Candidate& candidate, const ProductSizes& problem) const;

  ProductKind kind_;
  std::vector<Candidate> candidates_;  ///< The first is the usual one.
};

}  // namespace smalti::carver
