#pragma once

#include "arch/instruction.h"

namespace smalti {

struct ProductTypes {
  DataType d, a, b;
};

/// An entry on vectors of `bytes`, which issues on the multiply-add pipes.
Instruction vector_product(std::string feature, int bytes, std::string_view mnemonic,
                           ProductTypes types, std::string spelling, double interval = 1);

}  // namespace smalti
