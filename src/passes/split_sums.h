// Shares the trips of a loop that only adds to tiles among several blocks (split-K). Each stores
// its sums to a workspace, and a second kernel adds those in a fixed order, so every run gives the
// same bits. That kernel then does all that followed the loop.
//
//   clear(c)                       part p:  clear(c); for k in its share: gemm(c); W[p] = c
//   for k: gemm(a, b, c)     ->    merge:   clear(c); c += W[0] + W[1] + ...; C[...] = f(c)
//   C[...] = f(c)
#pragma once

#include <optional>
#include <string>

#include "ir/function.h"

namespace smalti {

struct Sum {
  Stmt loop;
  std::vector<Buffer> tiles;  ///< What it adds to.
};

/// The kernel's last such loop. If there is none, `obstacle` is told why.
std::optional<Sum> find_sum(const Kernel& kernel, std::string* obstacle = nullptr);

/// The two kernels. The workspaces are added to `function`.
std::pair<Kernel, Kernel> split_sum(Function& function, const Kernel& kernel, const Sum& sum,
                                    int parts);

/// The most blocks that a cluster has on every GPU.
inline constexpr int kLargestCluster = 8;

/// One kernel, in which the parts are the blocks of a cluster. The others send their sums to the
/// first one's shared memory, and it alone does what followed the loop.
Kernel split_sum_in_cluster(Kernel kernel, const Sum& sum, int parts);

/// The axis from which a plan's tail is cut, in a grid of x by y blocks.
constexpr int tail_axis(int64_t x, int64_t y) { return x > y ? 0 : 1; }

/// Leaves `kernel` only the last `tail` places on that axis, and returns a kernel for the others.
/// Nothing, if the grid's size is not fixed or it has no others.
std::optional<Kernel> cut_off_head(Kernel& kernel, int tail);

}  // namespace smalti
