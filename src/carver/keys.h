// The numbers that tell one of an operator's kernels from another.
#pragma once

#include <bit>

#include "language/boundary.h"
#include "programs/attention.h"
#include "programs/convolution.h"
#include "programs/product.h"

namespace smalti::carver {

using programs::ConvolutionKind;
using programs::Epilogue;
using programs::ProductKind;

inline int64_t code_of(bool flag) { return flag ? 1 : 0; }
inline int64_t code_of(DataType type) {
  return (static_cast<int64_t>(type.kind) * 256 + type.bits) * 256 + type.exponent_bits;
}
inline int64_t code_of(v1::DataType type) { return code_of(inner_type(type)); }

inline int64_t code_of(const Epilogue& epilogue) {
  return code_of(epilogue.result) << 32 | (epilogue.bias ? code_of(*epilogue.bias) : 0) << 8 |
         static_cast<int>(epilogue.activation) << 2 | code_of(epilogue.scaled) << 1 |
         code_of(epilogue.gated);
}

/// Of eight bits.
inline int64_t code_of(const programs::ProductForm& form) {
  auto code = static_cast<int64_t>(form.batching);
  for (const auto& scaling : {form.a_scale, form.b_scale})
    code = code << 3 |
           (scaling ? 4 | code_of(scaling->span > 1) << 1 | code_of(scaling->by_depth) : 0);
  return code;
}

/// With its epilogue's, tells it from every other.
inline int64_t code_of(const ProductKind& kind) {
  return code_of(kind.form) << 40 | code_of(kind.type) << 16 | kind.column_multiple << 3 |
         code_of(kind.promotes) << 2 | code_of(kind.transpose_a) << 1 | code_of(kind.transpose_b);
}

/// All that the choice of tiles depends on.
inline Shape form_of(const programs::AttentionKind& kind) {
  return {code_of(kind.type), kind.key_size, kind.value_size,
          code_of(kind.causal) << 3 | code_of(kind.is_split) << 2 | code_of(kind.is_windowed)};
}

inline Shape code_of(const programs::AttentionKind& kind) {
  Shape code = form_of(kind);
  code.insert(code.end(),
              {std::bit_cast<int64_t>(kind.scale), std::bit_cast<int64_t>(kind.softcap),
               (kind.sinks ? code_of(*kind.sinks) : 0) << 2 | code_of(kind.gives_log_sums) << 1 |
                   code_of(kind.queries_are_heads)});
  return code;
}

inline Shape code_of(const ConvolutionKind& kind) {
  Shape code{code_of(kind.type), code_of(kind.epilogue), kind.channels, kind.column_multiple,
             kind.images};
  for (const auto& pair :
       {kind.window.stride, kind.window.padding, kind.window.dilation, kind.taps})
    code.insert(code.end(), pair.begin(), pair.end());
  return code;
}

}  // namespace smalti::carver
