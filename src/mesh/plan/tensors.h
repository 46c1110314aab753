// How a function's tensors are held: in pages of DRAM, or as tables on every core.
#pragma once

#include "mesh/plan/staging.h"

namespace smalti::mesh {

/// Raises CompileError for an example that is no table's, or has another size.
void give_examples(Setting& setting, const std::map<std::string, std::vector<int32_t>>& examples);

/// `block_floats` names the matrices of floats that are to be held so, with their bits. Matrices of
/// integers of 8 bits or fewer that no kernel writes always are, since that is exact.
void lay_out_tensors(Setting& setting, const std::vector<StagedKernel>& kernels,
                     const std::map<std::string, int>& block_floats);

/// Raises CompileError if it depends on a size that has no value.
Shape shape_of(const Buffer& tensor, const Setting& setting);

}  // namespace smalti::mesh
