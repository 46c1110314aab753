#include "runtime/scheduled_executable.h"

#include <algorithm>
#include <utility>

#include "ir/walk.h"
#include "runtime/interrupt.h"

namespace smalti {
namespace {

class ScheduledExecutable final : public Executable {
 public:
  ScheduledExecutable(const Function& function, std::unique_ptr<Executable> launches)
      : schedule_(function.schedule),
        scalars_(function.scalars()),
        launches_(std::move(launches)) {}

  void run(const Call& call) const override {
    Call extended = call;
    for (size_t i = call.scalars.size(); i < scalars_.size(); ++i)
      extended.scalars.push_back(Scalar::from_int(scalars_[i].type(), 0));
    run(schedule_, extended);
  }

  std::string source() const override { return launches_->source(); }
  std::vector<Note> notes() const override { return launches_->notes(); }

 private:
  Scalar& slot(const Expr& variable, Call& call) const {
    const auto is_it = [&](const Expr& each) { return same(each, variable); };
    return call.scalars.at(std::ranges::find_if(scalars_, is_it) - scalars_.begin());
  }

  int64_t value(const Expr& expr, Call& call) const {
    const Expr known = rewrite(expr, [&](const Expr& node) {
      return node.op() == Op::Variable ? constant(slot(node, call)) : node;
    });
    if (known.op() != Op::Constant) throw ArgumentError("a loop around T.sync_grid has no length");
    return known->value().as_int();
  }

  void run(const Block& block, Call& call) const {
    for (const Stmt& stmt : block) {
      if (const auto* loop = stmt.as<For>()) {
        for (int64_t turn = 0, turns = value(loop->extent, call); turn < turns; ++turn) {
          slot(loop->variable, call) = Scalar::from_int(loop->variable.type(), turn);
          run(loop->body, call);
          poll_interrupt();
        }
      } else if (const auto* branch = stmt.as<If>()) {
        run(value(branch->condition, call) != 0 ? branch->then_body : branch->else_body, call);
      } else {
        const Let& phase = *stmt.as<Let>();
        slot(phase.variable, call) = phase.value->value();
        launches_->run(call);
      }
    }
  }

  Block schedule_;
  std::vector<Expr> scalars_;
  std::unique_ptr<Executable> launches_;
};

}  // namespace

std::unique_ptr<Executable> with_schedule(const Function& function,
                                          std::unique_ptr<Executable> launches) {
  if (function.schedule.empty()) return launches;
  return std::make_unique<ScheduledExecutable>(function, std::move(launches));
}

}  // namespace smalti
