// Comparisons of int32 sums that a call's data may take past 32 bits, such as the mask
// `Starts[b] + i < end`. Such a sum wraps, but across a tile it does so at most once. So it is
// exact on each side of a place that a core can work out, in 64 bits:
//
//   int32(uint32(s + i))   ->   start + i, less 2^32 where that reaches 2^31; start = s mod 2^32
#pragma once

#include <functional>
#include <optional>

#include "arith/linear.h"
#include "mesh/compute/setting.h"

namespace smalti::mesh {

inline constexpr int64_t kHalfPeriod = int64_t{1} << 31;
inline constexpr int64_t kPeriod = int64_t{1} << 32;

/// Whether an expression differs among a tile's elements.
using Varies = std::function<bool(const Expr&)>;

struct WrappedSum {
  Linear start;  ///< The same for all elements, and from 0 up to `kPeriod`.
  Linear step;   ///< The rest. The sum is as above if this is within `kHalfPeriod` of zero.
};

/// Whether `expr` depends on a table or on a scalar of the call, and so may have any value.
bool follows_data(const Expr& expr, const Setting& setting);

/// Nothing unless `atom` is an int32 sum that may wrap, of such data and of terms that vary.
std::optional<WrappedSum> split_wrapped(const Expr& atom, const Varies& varies,
                                        const Setting& setting);

/// With each comparison of what varies and such data in 64 bits, and free of those sums.
Expr compare_exactly(const Expr& value, const Varies& varies, const Setting& setting);

/// The nearest int32 from `low` to `high`.
Expr clamped(const Linear& sum, int64_t low, int64_t high);

}  // namespace smalti::mesh
