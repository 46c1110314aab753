#include "cuda/tiles/placement.h"

#include <algorithm>
#include <numeric>

#include "ir/walk.h"
#include "passes/access.h"
#include "passes/guard_accesses.h"

namespace smalti::cuda {
namespace {

/// Deals the prime factors of the thread count to axes. The rest of each axis goes to slots.
class Dealer {
 public:
  Dealer(const Shape& shape, int axis, int64_t run) : shape_(shape), reach_(shape.size(), 1) {
    slots_.push_back({run, axis, 1});
    reach_[axis] = run;
  }

  int64_t left(int axis) const { return ceil_div(shape_[axis], reach_[axis]); }
  int64_t reach(int axis) const { return reach_[axis]; }
  /// How much larger than its size an axis would be padded by one more digit.
  double waste(int axis, int64_t prime) const {
    return static_cast<double>(round_up(shape_[axis], reach_[axis] * prime)) /
           static_cast<double>(shape_[axis]);
  }

  /// The first of `axes` that takes the digit with least padding; replicated if all are full.
  int best_of(const std::vector<int>& axes, int64_t prime) const {
    int best = Digit::kReplicated;
    double least = 0;
    for (const int axis : axes) {
      const double growth = waste(axis, prime) / waste(axis, 1);
      if (left(axis) == 1 || (best != Digit::kReplicated && growth >= least)) continue;
      best = axis;
      least = growth;
    }
    return best;
  }

  void deal(int axis, int64_t prime) {
    threads_.push_back({prime, axis, axis == Digit::kReplicated ? 0 : reach_[axis]});
    if (axis != Digit::kReplicated) reach_[axis] *= prime;
  }

  Layout finish(const std::vector<int>& axes) {
    for (const int axis : axes) slots_.push_back({left(axis), axis, reach_[axis]});
    return {shape_, threads_, slots_};
  }

 private:
  const Shape& shape_;
  Shape reach_;
  Digits threads_;
  Digits slots_;
};

/// The longest run, a power of two up to `most`, that divides `size` and leaves every thread work.
int64_t run_length(int64_t size, int64_t points, int threads, int64_t most) {
  int64_t run = 1;
  while (run < most && size % (2 * run) == 0 && points >= 2 * run * threads) run *= 2;
  return run;
}

bool feeds(const Digit& digit, const Digit& step) {
  return digit.axis == step.axis && digit.stride == step.stride;
}

/// A variable for each prime digit. Returns the number that they spell.
Expr spell(const Digits& digits, std::vector<Expr>& point, ExprSet& names, Analyzer& analyzer) {
  Expr number = 0;
  int64_t place = 1;
  for (const Digit& digit : split_into_primes(digits)) {
    const Expr name = variable("digit");
    analyzer.bind_bounds(name, {0, digit.extent - 1});
    names.insert(name);
    if (!digit.is_replicated()) point[digit.axis] = point[digit.axis] + name * digit.stride;
    number = number + name * place;
    place *= digit.extent;
  }
  return number;
}

/// Whether `layout` has a replicated prime digit of that extent at that place.
bool replicates(const Layout& layout, int64_t place, int64_t extent) {
  int64_t at = 1;
  for (const Digit& digit : split_into_primes(layout.threads())) {
    if (at == place) return digit.is_replicated() && digit.extent == extent;
    at *= digit.extent;
  }
  return false;
}

}  // namespace

Layout coalesced_layout(const Shape& shape, int threads, int axis, int64_t vector,
                        int64_t shortest_run) {
  constexpr double kTolerableWaste = 1.34;
  Dealer dealer(
      shape, axis,
      std::max(run_length(shape[axis], product(shape), threads, vector),
               run_length(shape[axis], product(shape), 1, std::min(vector, shortest_run))));
  std::vector<int> others;
  for (int other = static_cast<int>(shape.size()) - 1; other >= 0; --other) {
    if (other != axis) others.push_back(other);
  }
  std::vector<int> rows_first = others;
  rows_first.push_back(axis);
  others.insert(others.begin(), axis);
  int64_t place = 1;
  for (const Digit& factor : split_into_primes({{threads}})) {
    const int64_t prime = factor.extent;
    // Lanes lie along the axis. Warps take other rows, so that a row's reduction needs no barrier.
    const bool along =
        place < 8 && dealer.left(axis) > 1 && dealer.waste(axis, prime) < kTolerableWaste;
    dealer.deal(along ? axis : dealer.best_of(place < kWarp ? others : rows_first, prime), prime);
    place *= prime;
  }
  return dealer.finish(others);
}

Layout blocked_layout(int64_t rows, int64_t columns, int threads) {
  // The threads form the same grid for every matrix, so that the rows of two products agree.
  const Digits factors = split_into_primes({{threads}});
  int64_t across = 1;
  size_t wide = 0;
  for (; across * across < threads; ++wide) across *= factors[wide].extent;
  const Shape shape{rows, columns};
  Dealer dealer(shape, 1, run_length(columns, columns, static_cast<int>(across), 4));
  for (size_t i = 0; i < factors.size(); ++i) {
    const int64_t prime = factors[i].extent;
    dealer.deal(dealer.best_of(i < wide ? std::vector{1, 0} : std::vector{0, 1}, prime), prime);
  }
  return dealer.finish({1, 0});
}

Layout replicated_layout(const Shape& shape, int threads) {
  return {shape, {{threads}}, Layout::local(shape).slots()};
}

Analyzer with_loop_bounds(const Lowering& state) {
  Analyzer analyzer(state.function, state.kernel);
  visit(state.kernel.body, [&](const Stmt& stmt) {
    if (stmt.kind() == StmtKind::Let) analyzer.enter(stmt);
    if (const auto* loop = stmt.as<For>()) {
      analyzer.bind_bounds(loop->variable,
                           {0, std::max<int64_t>(analyzer.bounds(loop->extent).high - 1, 0)});
    }
  });
  return analyzer;
}

LoopPlacement::LoopPlacement(const Parallel& loop, const Kernel& kernel, int threads,
                             Analyzer& analyzer)
    : variables_(loop.variables), threads_(threads), opaque_{kernel.thread} {
  for (const Expr& extent : loop.extents) shape_.push_back(*extent.as_int());
  visit(loop.body, [&](const Stmt& stmt) {
    if (const Expr defined = defined_variable(stmt); defined.defined()) opaque_.insert(defined);
  });
  visit_exprs(loop.body, [&](const Expr& node) {
    if (!node->buffer || node->buffer->scope != Scope::Fragment) return;
    const auto known =
        std::find_if(accesses_.begin(), accesses_.end(), [&](const FragmentAccess& old) {
          return old.fragment == node->buffer &&
                 std::equal(old.index.begin(), old.index.end(), node->args.begin(), same);
        });
    FragmentAccess& access = known != accesses_.end()
                                 ? *known
                                 : accesses_.emplace_back(FragmentAccess{node->buffer, node->args});
    access.writes = access.writes || node.op() == Op::Address;
  });
  std::stable_partition(accesses_.begin(), accesses_.end(),
                        [](const FragmentAccess& access) { return access.writes; });
  const Expr leader = find_contiguous_axis(loop.body);
  if (leader.defined() && leader->buffer->scope == Scope::Global)
    fit_runs_to(leader, loop.body, analyzer);
  // cp.async moves 4 bytes at least, and passes the first-level cache by with 16.
  if (leader.defined() && loop.is_async)
    shortest_run_ = 8 * kVectorBytes / leader->buffer->type.bits;
}

Expr LoopPlacement::find_contiguous_axis(const Block& body) {
  Expr leader;
  contiguous_axis_ = static_cast<int>(shape_.size()) - 1;
  std::pair<int, int64_t> best;
  int narrowest = 64;
  int widest = 0;
  int widest_stored = 8;
  visit_exprs(body, [&](const Expr& node) {
    const Scope scope = node->buffer ? node->buffer->scope : Scope::Local;
    if ((scope != Scope::Global && scope != Scope::Shared) || node->args.empty()) return;
    touches_global_ = touches_global_ || scope == Scope::Global;
    const std::vector<Expr> strides = strides_of(node->buffer);
    const auto unit =
        std::find_if(strides.rbegin(), strides.rend(), [](const Expr& s) { return s.is_int(1); });
    const Expr& index =
        unit == strides.rend() ? node->args.back() : node.arg(strides.rend() - unit - 1);
    int64_t reach = 1;  // Of two loads, the one with more distinct elements decides.
    for (size_t axis = 0; axis < variables_.size(); ++axis)
      reach *= uses(node, variables_[axis]) ? shape_[axis] : 1;
    for (size_t axis = 0; axis < variables_.size(); ++axis) {
      if (shape_[axis] == 1 || slope(index, variables_[axis]) != 1) continue;
      narrowest = std::min<int>(narrowest, node->buffer->type.bits);
      widest = std::max<int>(widest, node->buffer->type.bits);
      if (scope == Scope::Global)
        global_bits_ = std::max<int>(global_bits_, node->buffer->type.bits);
      if (scope == Scope::Global && node.op() == Op::Address)
        widest_stored = std::max<int>(widest_stored, node->buffer->type.bits);
      const std::pair weight((scope == Scope::Global ? 3 : 1) + (node.op() == Op::Address ? 1 : 0),
                             reach);
      if (weight <= best) continue;
      contiguous_axis_ = static_cast<int>(axis);
      leader = node;
      best = weight;
    }
  });
  // A store of half a sector costs as much as a whole one.
  vector_ = widest == 0 ? 4
                        : std::min({8 * kVectorBytes / narrowest, 16 * kVectorBytes / widest,
                                    8 * kVectorBytes / widest_stored});
  return leader;
}

void LoopPlacement::fit_runs_to(const Expr& access, const Block& body, Analyzer& analyzer) {
  const Analyzer::Scope scope(analyzer);
  for (size_t axis = 0; axis < shape_.size(); ++axis)
    analyzer.bind_range(variables_[axis], shape_[axis]);
  visit(body, [&](const Stmt& stmt) {
    if (stmt.kind() == StmtKind::Let) analyzer.enter(stmt);
  });
  const Expr first = substitute(element_offset(access), {{variables_[contiguous_axis_], 0}});
  const int64_t aligned = std::gcd(vector_, analyzer.divisor(analyzer.simplify(first)));
  const int64_t points = product(shape_);
  if (aligned * access->buffer->type.bytes() < 4 &&
      aligned < run_length(shape_[contiguous_axis_], points, threads_, vector_))
    unaligned_ = access->buffer;
  if (aligned * access->buffer->type.bytes() < kVectorBytes) vector_ = aligned;
}

Layout LoopPlacement::coalesced(const std::set<int>& private_axes) const {
  Shape spread = shape_;
  for (const int axis : private_axes) spread[axis] = 1;
  if (private_axes.contains(contiguous_axis_) || product(spread) < threads_) spread = shape_;
  const Layout part = coalesced_layout(spread, threads_, contiguous_axis_, vector_, shortest_run_);
  Digits slots = part.slots();
  for (int axis = part.rank() - 1; axis >= 0; --axis) {
    if (spread[axis] != shape_[axis]) slots.push_back({shape_[axis], axis, 1});
  }
  return {shape_, part.threads(), slots};
}

std::optional<Digit> LoopPlacement::probe(const FragmentAccess& access, int axis,
                                          int64_t stride) const {
  const auto at = [&](const Expr& index, int64_t step) {
    return rewrite(index,
                   [&](const Expr& node) {
                     if (node.op() != Op::Variable) return node;
                     return int_constant(node.type(), same(node, variables_[axis]) ? step : 0);
                   })
        .as_int();
  };
  Digit moved;
  for (size_t i = 0; i < access.index.size(); ++i) {
    const auto before = at(access.index[i], 0);
    const auto after = at(access.index[i], stride);
    if (!before || !after) return std::nullopt;
    if (*after == *before) continue;
    if (!moved.is_replicated()) return std::nullopt;
    // A thread may go through its own slots backwards.
    moved = {1, static_cast<int>(i), std::abs(*after - *before)};
  }
  return moved;
}

bool LoopPlacement::match_digits(const FragmentAccess& access, const Digits& theirs,
                                 ptrdiff_t thread_digits, Digits& ours, Digits& free) const {
  const auto digit_for = [&](const std::optional<Digit>& step) {
    return !step || step->is_replicated() ? theirs.end()
                                          : std::ranges::find_if(theirs, [&](const Digit& digit) {
                                              return feeds(digit, *step);
                                            });
  };
  Shape reach(shape_.size(), 1);
  for (int axis = static_cast<int>(shape_.size()) - 1; axis >= 0; --axis) {
    for (int64_t& stride = reach[axis]; stride < shape_[axis];) {
      const auto step = probe(access, axis, stride);
      const auto match = digit_for(step);
      if (!step || (match != theirs.end() && ours[match - theirs.begin()].extent != 1))
        return false;
      Digit& digit = match == theirs.end() ? free.emplace_back() : ours[match - theirs.begin()];
      const int64_t left = ceil_div(shape_[axis], stride);
      digit = {match == theirs.end() ? split_into_primes({{left}})[0].extent : match->extent, axis,
               stride};
      stride *= digit.extent;
    }
  }
  // Threads that hold elements past the loop's end become threads that it leaves idle.
  const auto has_threads_above = [&](const Digit& step) {
    for (ptrdiff_t i = 0; i < thread_digits; ++i) {
      if (theirs[i].axis == step.axis && theirs[i].stride >= step.stride && ours[i].extent == 1)
        return true;
    }
    return false;
  };
  for (int axis = 0; axis < static_cast<int>(shape_.size()); ++axis) {
    for (int64_t& stride = reach[axis];;) {
      const auto match = digit_for(probe(access, axis, stride));
      if (match == theirs.end() || ours[match - theirs.begin()].extent != 1 ||
          !has_threads_above(*match))
        break;
      ours[match - theirs.begin()] = {match->extent, axis, stride};
      stride *= match->extent;
    }
  }
  return true;
}

std::optional<LoopPlacement::Guess> LoopPlacement::follow(const FragmentAccess& access,
                                                          const Layout& fragment) const {
  Digits theirs = split_into_primes(fragment.threads());
  const auto thread_digits = static_cast<ptrdiff_t>(theirs.size());
  for (const Digit& digit : split_into_primes(fragment.slots())) theirs.push_back(digit);
  Digits ours(theirs.size());
  Digits free;
  if (!match_digits(access, theirs, thread_digits, ours, free)) return std::nullopt;
  const bool complete = free.empty();
  // Threads that hold copies share out the axes that the access leaves free.
  const int64_t copies =
      fragment.thread_count() /
      std::max<int64_t>(1, extent_of({ours.begin(), ours.begin() + thread_digits}));
  Digits slots;
  while (!free.empty() && free[0].axis == contiguous_axis_ && free[0].extent == 2 &&
         extent_of(slots) < vector_ && extent_of(free) >= 2 * copies) {
    slots.push_back(free[0]);
    free.erase(free.begin());
  }
  for (ptrdiff_t i = 0; i < thread_digits; ++i) {
    if (ours[i].extent != 1) continue;
    if (!theirs[i].is_replicated()) return std::nullopt;
    const auto taken = std::find_if(free.begin(), free.end(), [&](const Digit& digit) {
      return digit.extent == theirs[i].extent;
    });
    ours[i] = taken == free.end() || access.writes ? theirs[i] : *taken;
    if (!ours[i].is_replicated()) free.erase(taken);
  }
  slots.insert(slots.end(), ours.begin() + thread_digits, ours.end());
  slots.insert(slots.end(), free.begin(), free.end());
  const auto layout = Layout::make(shape_, {ours.begin(), ours.begin() + thread_digits}, slots);
  if (!layout) return std::nullopt;
  return Guess{*layout, complete};
}

std::optional<Layout> LoopPlacement::lead(const FragmentAccess& access, const Layout& loop,
                                          Analyzer& analyzer) const {
  Digits threads;
  Digits slots;
  for (const auto& [from, to] : {std::pair{&loop.threads(), &threads}, {&loop.slots(), &slots}}) {
    for (const Digit& digit : split_into_primes(*from)) {
      const auto step = digit.is_replicated() ? digit : probe(access, digit.axis, digit.stride);
      if (!step) return std::nullopt;
      if (to == &threads || !step->is_replicated())
        to->push_back({digit.extent, step->axis, step->stride});
    }
  }
  // What the loop's own variables leave out, each thread holds in slots.
  Digits placed = threads;
  placed.insert(placed.end(), slots.begin(), slots.end());
  std::sort(placed.begin(), placed.end(),
            [](const Digit& a, const Digit& b) { return a.stride < b.stride; });
  const Shape shape = static_shape(access.fragment);
  for (int axis = static_cast<int>(shape.size()) - 1; axis >= 0; --axis) {
    int64_t reach = 1;
    for (const Digit& digit : placed) {
      if (digit.axis != axis) continue;
      if (digit.stride % reach != 0) return std::nullopt;
      slots.insert(reach == 1 ? slots.begin() : slots.end(), {digit.stride / reach, axis, reach});
      reach = digit.stride * digit.extent;
    }
    slots.push_back({ceil_div(shape[axis], reach), axis, reach});
  }
  auto layout = Layout::make(shape, threads, slots);
  return layout && is_resident(access, loop, *layout, analyzer) ? layout : std::nullopt;
}

bool LoopPlacement::is_resident(const FragmentAccess& access, const Layout& loop,
                                const Layout& fragment, Analyzer& analyzer) const {
  if (loop.threads() == fragment.threads() &&
      std::equal(access.index.begin(), access.index.end(), variables_.begin(), variables_.end(),
                 same)) {
    return true;
  }
  const auto is_opaque = [&](const Expr& index) {
    return index->reads_memory || uses_any(index, opaque_);
  };
  if (std::any_of(access.index.begin(), access.index.end(), is_opaque)) return false;

  const Analyzer::Scope scope(analyzer);
  std::vector<Expr> point(variables_.size(), 0);
  ExprSet of_thread;
  ExprSet of_slot;
  const Expr thread = spell(loop.threads(), point, of_thread, analyzer);
  spell(loop.slots(), point, of_slot, analyzer);
  ExprMap<Expr> values;
  for (size_t axis = 0; axis < point.size(); ++axis) values[variables_[axis]] = point[axis];
  std::vector<Expr> index;
  index.reserve(access.index.size());
  for (const Expr& each : access.index)
    index.push_back(analyzer.simplify(substitute(each, values)));

  int64_t place = 1;
  for (const Digit& digit : split_into_primes(fragment.threads())) {
    const bool holds = digit.is_replicated()
                           ? !access.writes || replicates(loop, place, digit.extent)
                           : analyzer.prove(eq(index[digit.axis] / digit.stride % digit.extent,
                                               thread / place % digit.extent));
    if (!holds) return false;
    place *= digit.extent;
  }
  return !uses_any(analyzer.simplify(fragment.slot(index)), of_thread);
}

}  // namespace smalti::cuda
