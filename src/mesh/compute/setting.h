// What the kernels of a function have in common.
#pragma once

#include "arch/mesh.h"
#include "ir/function.h"
#include "mesh/compute/tables.h"
#include "mesh/compute/tiling.h"

namespace smalti::mesh {

struct Setting {
  Function function;
  Machine machine;
  ExprMap<Expr> values;
  bool fast_math = false;
  int fidelity = 0;         ///< The phases of each product, from 1 to 4; or 0 to go by `fast_math`.
  bool flat = false;        ///< The function has only long vectors.
  BufferMap<Tiling> pages;  ///< Of each tensor or view that is accessed.
  BufferMap<Format> formats;  ///< Of those pages.
  Tables tables;

  const Mesh& mesh() const { return *machine.mesh; }
  /// What the matrix unit takes for a product of two squares. The fast rate has two phases.
  double product_cycles() const {
    const Mesh::Core& core = mesh().core;
    const double flops = fidelity != 0 ? core.fast_matrix_flops * 2 / fidelity
                         : fast_math   ? core.fast_matrix_flops
                                       : core.matrix_flops;
    return 2 * kSide * kSquare / flops;
  }
};

}  // namespace smalti::mesh
