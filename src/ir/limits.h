// Limits on a program's size. They lie well above real use, and keep a compile short.
#pragma once

#include <cstdint>

namespace smalti {

inline constexpr int64_t kMaxStatements = 20'000;          ///< In a function, as traced.
inline constexpr int64_t kMaxUnrolledStatements = 65'536;  ///< In a kernel, once unrolled.
inline constexpr int64_t kMaxNesting = 100;                ///< Blocks inside each other.
inline constexpr int64_t kMaxExpressionSize = 20'000;
inline constexpr int64_t kMaxExpressionDepth = 512;
inline constexpr int64_t kMaxTileElements = int64_t{1} << 22;
inline constexpr int64_t kMaxTensorElements = int64_t{1} << 56;
inline constexpr int64_t kMaxRank = 12;
inline constexpr int64_t kMaxThreads = 1024;
inline constexpr int64_t kMaxStages = 32;
/// An int32 size stays below this, so that rounding it up to a whole tile cannot overflow.
inline constexpr int64_t kInt32SizeLimit = (int64_t{1} << 31) - (int64_t{1} << 24);

}  // namespace smalti
