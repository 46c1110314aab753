// What computing several narrow values in one register starts from: where their bits lie, and
// instructions on whole words. Buffers must be flat.
#pragma once

#include <map>

#include "cuda/kernel_state.h"

namespace smalti::cuda {

inline constexpr int kWord = 32;
inline constexpr int kHalf = 16;

inline Expr word_constant(uint32_t bits) { return constant({kUInt32, bits}); }
inline Expr shifted_left(const Expr& word, int count) {
  return count < 0 ? word >> -count : word << count;
}
inline bool is_small_integer(const Expr& value) {
  return value.type().is_integer() && value.type().bits <= kWord;
}

class WordMath {
 public:
  /// The instructions go to `out`. Their results are reused, so what they read must not change.
  WordMath(Lowering& state, SourceLocation location, Block& out)
      : state_(state), location_(std::move(location)), out_(out) {}

  /// A Local array as its registers.
  Buffer words_of(const Buffer& array);

 protected:
  /// Consecutive bits of a register array, or of a scalar.
  struct Field {
    Expr source;  ///< A uint32, or the Address of a Local's first word.
    int start = 0;
    int bits = 0;
    bool is_signed = false;
  };
  /// A word that has a field from bit `place` on, and anything around it.
  struct Window {
    Expr word;
    int place = 0;
  };

  /// The fewest bits that, extended, are an integer.
  static Field field_of(const Expr& value);
  static Field all_bits(const Expr& value);
  Window word_with(const Field& field);
  Expr compute(const std::string& instruction, std::vector<Expr> operands);

  Lowering& state_;

 private:
  SourceLocation location_;
  Block& out_;
  BufferMap<Buffer> words_;
  std::map<std::string, std::vector<std::pair<std::vector<Expr>, Expr>>> results_;
};

}  // namespace smalti::cuda
