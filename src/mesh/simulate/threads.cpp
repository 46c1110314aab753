#include "mesh/simulate/threads.h"

#include <algorithm>
#include <utility>

#include "ir/error.h"

namespace smalti::mesh {
namespace {

/// The matrix unit starts on a square's first face, so it ends about this long after the last.
constexpr double kAfterLastFace = 16;

}  // namespace

void Threads::run(const CallCost& call) {
  using Kind = CallCost::Kind;
  auto& [unpack, matrix, back, bank, other_bank, set, other_set] = clocks_;
  if (call.kind == Kind::Acquire) matrix = std::max(matrix, set);
  if (call.kind == Kind::Feed) unpack = std::max(unpack, bank);
  if (call.kind == Kind::Direct) unpack = matrix = std::max(unpack, matrix);
  if (call.kind == Kind::Await) {
    if (published_.empty()) internal_error("a compute kernel waits for what it has not packed");
    unpack = std::max(unpack, published_.front());
    published_.pop_front();
  }
  const double started = unpack;
  unpack += call.unpack;
  matrix += call.matrix;
  if (call.kind == Kind::Feed) {
    matrix =
        std::max({matrix, started + call.matrix, unpack + std::min(call.matrix, kAfterLastFace)});
    bank = std::exchange(other_bank, matrix);
  }
  if (call.kind == Kind::HandOver) back = std::max(back, matrix);
  back += call.back;
  if (call.kind == Kind::Release) set = std::exchange(other_set, back);
  if (call.kind == Kind::Publish) published_.push_back(back);
}

double Threads::finished() const { return std::ranges::max(clocks_); }

void Threads::restart_at(double time) {
  for (double& clock : clocks_) clock = std::max(clock - time, 0.);
}

}  // namespace smalti::mesh
