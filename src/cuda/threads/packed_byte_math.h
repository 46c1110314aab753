// Computes four bytes at once, in one register. Whatever depends on one code of up to 4 bits is
// worked out for every code, and looked up by `prmt`. Small integers are masked into their bytes.
#pragma once

#include "cuda/threads/word_math.h"

namespace smalti::cuda {

class ByteQuads : public WordMath {
 public:
  using WordMath::WordMath;
  using Four = std::array<Expr, 4>;

  /// A uint32 of these values, the first in its low byte. Undefined if they have neither form.
  Expr quad(const Four& values);

 private:
  using Fields = std::array<Field, 4>;
  /// Fields that one shift puts in their places.
  struct Piece {
    Window from;  ///< Of the first place, even if that has no field of this piece.
    uint32_t mask = 0;
  };

  static std::optional<Fields> fields_of(const Four& values, int most_bits);
  std::vector<Piece> pieces_of(const Fields& fields, int stride);
  /// The fields `stride` bits apart, in zeros, each with the bits of `flipped` flipped.
  Expr gathered(const Fields& fields, int stride, uint32_t flipped);
  Expr picked(uint64_t bytes, const Expr& codes);
  Expr looked_up(const Four& values);
  Expr looked_up(const std::array<uint8_t, 8>& table, const Expr& codes);
  /// Only if that takes at most so many pieces.
  Expr as_integers(const Four& values, size_t most_pieces);
};

}  // namespace smalti::cuda
