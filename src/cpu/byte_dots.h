// Sums of products of the bytes of words, which vector units compute four at a time.
//
//   s + Σ int32(a >> 8k & 15) * int32(int8(b >> 8k))   ->   byte_dots<15>(s, {a}, {b})
//
// for k from 0 to 3, and uint32 words a and b. One sum may hold several such pairs.
#pragma once

#include <optional>

#include "arch/machine.h"
#include "ir/expr.h"

namespace smalti::cpu {

struct ByteDots {
  Expr rest;
  int64_t mask = 0;  ///< Of each byte of each first word.
  std::vector<std::pair<Expr, Expr>> words;
};

bool has_byte_dots(const Machine& machine);
std::optional<ByteDots> find_byte_dots(const Expr& sum);

}  // namespace smalti::cpu
