#include "mesh/compute/lowering.h"

#include <fmt/format.h>

#include <algorithm>

#include "ir/printer.h"
#include "ir/walk.h"
#include "mesh/compute/whole_numbers.h"
#include "mesh/compute/wrapped_sums.h"
#include "passes/access.h"
#include "passes/liveness.h"
#include "passes/tile_loops.h"

namespace smalti::mesh {
namespace {

/// Thrown where a statement is not made of operations on squares.
struct NotSquare {
  std::string what;
};

/// An estimate for a statement that is not made of operations on squares: its arithmetic fills the
/// lanes, and each of its elements is fetched on its own.
int64_t opaque_steps(const Stmt& stmt, Analyzer analyzer, int64_t elements) {
  constexpr int64_t kUnknownTrips = 16;
  const auto trips = [&](const Expr& extent) {
    const int64_t most = analyzer.bounds(extent).high;
    return most < 1 << 24 ? std::max<int64_t>(most, 0) : kUnknownTrips;
  };
  if (const auto* parallel = stmt.as<Parallel>()) {
    elements = 1;
    for (const Expr& extent : parallel->extents) elements *= trips(extent);
  }
  if (const auto* copy = stmt.as<Copy>()) elements = product(copy->source.extents);
  if (const auto* fill = stmt.as<Fill>()) elements = product(fill->destination.extents);
  if (const auto* reduce = stmt.as<Reduce>()) elements = product(reduce->source.extents);
  if (const auto* scan = stmt.as<Scan>()) elements = product(scan->source.extents);
  if (const auto* gemm = stmt.as<Gemm>()) elements = gemm->m() * gemm->n() * gemm->k() / kSide;
  int64_t steps = 0;
  for_each_expr(stmt, [&](const Expr& expr) {
    steps += ceil_div(elements, kSide) * expr->size;
    visit(expr, [&](const Expr& node) { steps += node->buffer != nullptr ? elements : 0; });
  });
  const auto* loop = stmt.as<For>();
  const int64_t repeats = loop ? trips(loop->extent) : stmt.as<While>() ? kUnknownTrips : 1;
  analyzer.enter(stmt);
  for_each_body(stmt, [&](const Block& body) {
    for (const Stmt& inner : body) steps += repeats * opaque_steps(inner, analyzer, elements);
  });
  return steps;
}

Operand with_strides(Operand operand, int64_t down, int64_t across, int64_t deeper = 0) {
  return {std::move(operand.tile), std::move(operand.first), down, across, deeper};
}

}  // namespace

class StatementLowering {
 public:
  StatementLowering(SquareLowering& kernel, const Stmt& stmt, const Analyzer& analyzer)
      : kernel_(kernel), location_(stmt.location()), analyzer_(analyzer) {}

  std::vector<SquareOp> lower(const Stmt& stmt) {
    visit_exprs({stmt}, [&](const Expr& expr) {
      if (same(expr, kernel_.thread_)) throw NotSquare{"code for single threads"};
      if (expr->buffer == nullptr) return;
      if (expr->buffer->base) throw NotSquare{"a view of a tile"};
      check_type(expr->buffer);
    });
    const auto* copy = stmt.as<Copy>();
    if (const auto* gemm = stmt.as<Gemm>()) {
      multiply(*gemm);
    } else if (const auto* reduce = stmt.as<Reduce>()) {
      fold(*reduce);
    } else if (const auto* parallel = stmt.as<Parallel>()) {
      map(*parallel);
    } else if ((copy != nullptr && !copy->combine) || stmt.kind() == StmtKind::Fill) {
      map(*as_parallel_loop(stmt).as<Parallel>());
    } else {
      map(Parallel{.body = {stmt}});
    }
    return std::move(ops_);
  }

 private:
  /// The points of a Map: up to two counters, and the squares that they cover.
  struct Space {
    Form form = Form::Scalar;
    std::vector<Expr> counters;
    Shape extents;
    int64_t rows = 1;
    int64_t columns = 1;
  };

  void check_type(const Buffer& tile) {
    if (Format::of(tile->type).is_native()) return;
    kernel_.obstacle(location_, fmt::format("{} holds {}", tile->name, tile->type.name()),
                     "The emitted kernels compute on float16, bfloat16, float32 and integers.");
  }

  void check_side(int64_t extent, int64_t side) {
    if (extent % side == 0) return;
    kernel_.obstacle(location_,
                     fmt::format("a tile's side of {} is no multiple of {}", extent, side),
                     "Round the tile up: it may reach past the edge of a tensor.");
  }

  Space space_of(Form form, std::vector<Expr> counters, const Shape& extents) {
    Space space{form, std::move(counters), extents};
    const int64_t side = form == Form::Flat ? kSquare : kSide;
    for (const int64_t extent : extents) check_side(extent, side);
    if (form == Form::Scalar) return space;
    if (form != Form::Row) space.rows = ceil_div(extents.front(), side);
    if (form == Form::Row || form == Form::Matrix) space.columns = ceil_div(extents.back(), side);
    return space;
  }

  /// Adds an operation that stores what one feed gives, and gives the place.
  Operand pass_on(Feed feed, Form form, int64_t rows, int64_t columns,
                  std::optional<Operand> place = {}, std::optional<DataType> type = {}) {
    feed.element = variable("x", feed.a.tile->type);
    if (!place)
      place = kernel_.temporary(form, rows, columns, type.value_or(feed.a.tile->type), location_);
    ops_.push_back({location_,
                    form,
                    rows,
                    columns,
                    {feed},
                    {{*place, cast(place->tile->type, feed.element)}}});
    return *place;
  }

  /// The square at which a box starts, which must be at its corner.
  Expr first_square(const Tiling& tiling, std::vector<Expr> origin) const {
    for (Expr& index : origin) {
      if (index->reads_memory) throw NotSquare{"an index that is read from memory"};
    }
    for (const int axis : tiling.axes) {
      if (analyzer_.divisor(origin[axis]) % tiling.sides[axis] != 0) {
        throw NotSquare{"a part of a tile that does not start at a multiple of 32"};
      }
    }
    return analyzer_.simplify(tiling.square_of(origin));
  }

  Operand matrix(const Region& region) {
    const Tiling tiling = kernel_.tiling(region.buffer());
    const int rank = region.buffer()->rank();
    if (tiling.axes != std::vector{rank - 2, rank - 1}) throw NotSquare{"a product of vectors"};
    for (const int axis : tiling.axes) check_side(region.extents[axis], kSide);
    return {region.buffer(), first_square(tiling, region.origin->args), tiling.strides[rank - 2],
            1};
  }

  /// `rows` and `columns` are the result's, and `input` is indexed as the result is.
  Operand transposed(const Operand& input, int64_t rows, int64_t columns) {
    check_narrow(input, "a transposition");
    return pass_on({.kind = Feed::Kind::Transpose, .a = input}, Form::Matrix, rows, columns);
  }

  /// The matrix unit takes the operand.
  void check_narrow(const Operand& operand, const std::string& operation) {
    if (kernel_.format(operand.tile).type != kFloat32) return;
    if (!operand.tile->type.is_float()) {
      kernel_.obstacle(location_, operation + " of integers keeps only 11 bits of each here",
                       "Convert them to floats first.");
    } else if (!kernel_.setting.fast_math) {
      kernel_.obstacle(location_,
                       operation + " of float32 keeps only 10 bits of each mantissa here",
                       "Allow that with fast_math=True, or use bfloat16.");
    }
  }

  void multiply(const Gemm& gemm) {
    if (gemm.clear->reads_memory) throw NotSquare{"a condition that is read from memory"};
    const int64_t rows = ceil_div(gemm.m(), kSide);
    const int64_t columns = ceil_div(gemm.n(), kSide);
    const int64_t depth = ceil_div(gemm.k(), kSide);
    Operand a = matrix(gemm.a);
    Operand b = matrix(gemm.b);
    const Operand c = matrix(gemm.c);
    if (!a.tile->type.is_float() || !b.tile->type.is_float() || !c.tile->type.is_float()) {
      kernel_.obstacle(location_, "the matrix unit would not sum integers exactly",
                       "Copy them to a tile of bfloat16, and multiply that.");
    }
    check_narrow(a, "a product");
    check_narrow(b, "a product");
    if (gemm.transpose_a) a = transposed(with_strides(a, a.across, a.down), rows, depth);
    // The unit reads both factors with the same width of exponent.
    if (a.tile->type == kFloat16 && b.tile->type != kFloat16) {
      a = pass_on({.a = a}, Form::Matrix, rows, depth, {}, kFloat32);
    } else if (b.tile->type == kFloat16 && a.tile->type != kFloat16) {
      b = pass_on({.a = b}, Form::Matrix, gemm.transpose_b ? columns : depth,
                  gemm.transpose_b ? depth : columns, {}, kFloat32);
    }
    if (gemm.transpose_b) std::swap(b.down, b.across);
    const Feed feed{Feed::Kind::Product,
                    variable("x", c.tile->type),
                    with_strides(a, a.down, 0, a.across),
                    with_strides(b, 0, b.across, b.down),
                    depth,
                    gemm.transpose_b};
    ops_.push_back(
        {location_, Form::Matrix, rows, columns, {feed}, {{c, feed.element, !gemm.clear}}});
  }

  /// `count` squares of a vector or a scalar, `step` apart, in the form that is wanted.
  Operand in_form(Operand input, int64_t step, Form wanted, int64_t count) {
    const Form held = kernel_.tiling(input.tile).form;
    const bool loaded = kernel_.is_loaded(input.tile) && held != Form::Flat;
    (wanted == Form::Row ? input.across : input.down) = step;
    if (held == wanted && !loaded) return input;
    if (held == Form::Flat || wanted == Form::Flat) throw NotSquare{"a long vector in a matrix"};
    return spread(input, loaded ? std::nullopt : std::optional(held), wanted, count);
  }

  /// Gives a vector or a scalar its form. One that has just been loaded has no `source` form: it is
  /// in the first row alone.
  Operand spread(const Operand& input, std::optional<Form> source, Form form, int64_t count,
                 const std::optional<Operand>& place = {}) {
    Feed feed{.a = input};
    if (!source) feed.gathers.push_back(Gather::FirstRow);
    if (form == Form::Column || source == Form::Column) {
      feed.gathers.push_back(Gather::Diagonal);
      feed.gathers.push_back(form == Form::Column ? Gather::Across : Gather::Down);
    }
    const int64_t rows = form == Form::Row ? 1 : count;
    return pass_on(feed, form, rows, count / rows, place);
  }

  /// A Load or an Address whose indices are the counters, each plus something fixed.
  Operand element(const Expr& place, const Space& space) {
    const Tiling tiling = kernel_.tiling(place->buffer);
    std::vector<Expr> origin = place->args;
    std::vector<size_t> counters;
    for (const int axis : tiling.axes) {
      const Linear index = Linear::of(origin[axis]);
      const auto counter = std::ranges::find_if(
          space.counters, [&](const Expr& each) { return index.coefficient(each) == 1; });
      if (counter == space.counters.end()) throw NotSquare{"one row or element of a tile"};
      counters.push_back(counter - space.counters.begin());
      origin[axis] = (index - Linear::term(*counter)).to_expr();
    }
    for (const Expr& index : origin) {
      if (uses_any(index, {space.counters.begin(), space.counters.end()})) {
        throw NotSquare{"an index that is not a loop's own variable"};
      }
    }
    const Operand start{place->buffer, first_square(tiling, origin)};
    if (counters.empty()) return in_form(start, 0, Form::Scalar, 1);
    if (counters.size() == 1) {
      const Form in_matrix = counters[0] == 0 ? Form::Column : Form::Row;
      const Form form = space.form == Form::Matrix ? in_matrix : space.form;
      return in_form(start, 1, form, form == Form::Row ? space.columns : space.rows);
    }
    const int64_t pitch = tiling.strides[tiling.axes[0]];
    if (counters[0] == counters[1]) throw NotSquare{"a diagonal"};
    if (counters[0] == 0) return {start.tile, start.first, pitch, 1};
    return transposed({start.tile, start.first, 1, pitch}, space.rows, space.columns);
  }

  /// Computes `value` into a tile of its own, and gives what stands for that.
  Expr keep(const Expr& value, const Space& space) {
    const Operand result =
        kernel_.temporary(space.form, space.rows, space.columns,
                          value.type().is_float() ? kFloat32 : value.type(), location_);
    compute(result, value, space);
    const Expr kept = variable("kept", value.type());
    operands_[kept] = result;
    return kept;
  }

  ExprSet inputs_of(const Expr& expr) const {
    ExprSet found;
    visit(expr, [&](const Expr& node) {
      if (node.op() == Op::Load || operands_.contains(node)) found.insert(node);
    });
    return found;
  }

  /// Sets parts of `expr` aside until the rest fits the registers.
  Expr fit(const Expr& expr, const Space& space) {
    if (inputs_of(expr).size() <= kRegisters) return expr;
    std::vector<Expr> args;
    for (const Expr& arg : expr->args) args.push_back(fit(arg, space));
    while (inputs_of(with_args(expr, args)).size() > kRegisters) {
      Expr& widest = *std::ranges::max_element(
          args, {}, [&](const Expr& arg) { return inputs_of(arg).size(); });
      widest = keep(widest, space);
    }
    return with_args(expr, args);
  }

  /// Computes a costly value that a whole row or column has in common once for it.
  Expr hoist(const Expr& expr, const Space& space) {
    if (space.form != Form::Matrix || !expr->reads_memory || expr.op() == Op::Load) return expr;
    const auto is_costly = [](const Expr& node) {
      return node.type().is_float() && (node.op() == Op::Div || is_float_function(node.op()));
    };
    const auto along_one_side = [&](const Expr& part) {
      return part->reads_memory &&
             !(uses(part, space.counters[0]) && uses(part, space.counters[1])) &&
             !contains(part, [&](const Expr& node) { return operands_.contains(node); });
    };
    if (along_one_side(expr) && contains(expr, is_costly)) {
      const size_t side = uses(expr, space.counters[1]) ? 1 : 0;
      return keep(expr, space_of(side == 0 ? Form::Column : Form::Row, {space.counters[side]},
                                 {space.extents[side]}));
    }
    std::vector<Expr> args = expr->args;
    if (expr.op() == Op::Div && expr.type().is_float() && along_one_side(args[1]))
      return hoist(args[0], space) * hoist(float_constant(expr.type(), 1) / args[1], space);
    for (Expr& arg : args) arg = hoist(arg, space);
    return with_args(expr, args);
  }

  void compute(const Operand& result, const Expr& whole, const Space& space) {
    SquareOp op{location_, space.form, space.rows, space.columns};
    const Expr value = fit(hoist(whole, space), space);
    ExprMap<Expr> names;
    for (const Expr& input : inputs_of(value)) {
      op.feeds.push_back(
          {.element = names[input] = variable("x", input.type()),
           .a = input.op() == Op::Load ? element(input, space) : operands_.at(input)});
    }
    const Expr only = space.form == Form::Row    ? op.column
                      : space.form == Form::Flat ? op.row * kSide + op.column
                                                 : op.row;
    ExprMap<Expr> places;
    for (size_t i = 0; i < space.counters.size(); ++i) {
      places[space.counters[i]] = i == 0 ? only : op.column;
    }
    const auto named = [&](const Expr& node) { return names.contains(node) ? names[node] : node; };
    const auto varies = [&](const Expr& part) { return is_lanewise(part, op); };
    op.outputs.push_back({result, compare_exactly(substitute(rewrite(value, named), places), varies,
                                                  kernel_.setting)});
    if (const std::string fault = inexact_integer(op, analyzer_); !fault.empty()) {
      kernel_.obstacle(location_, fault,
                       "The emitted kernels hold integers as floats. Use a float, or a narrower "
                       "integer that is widened before the arithmetic.");
    }
    ops_.push_back(std::move(op));
  }

  void map(const Parallel& loop) {
    std::vector<Expr> counters;
    Shape extents;
    ExprMap<Expr> values;
    for (size_t i = 0; i < loop.variables.size(); ++i) {
      if (!loop.extents[i].as_int()) throw NotSquare{"a parallel loop whose size varies"};
      if (loop.extents[i].is_int(1)) {
        values[loop.variables[i]] = 0;
        continue;
      }
      counters.push_back(loop.variables[i]);
      extents.push_back(*loop.extents[i].as_int());
    }
    if (counters.size() > 2) throw NotSquare{"a parallel loop of more than two axes"};
    Expr target;
    int stores = 0;
    visit(loop.body, [&](const Stmt& stmt) {
      if (const auto* store = stmt.as<Store>(); store != nullptr && stores++ == 0)
        target = store->target;
    });
    if (stores == 0) throw NotSquare{"a statement that stores no element"};
    const Tiling tiling = kernel_.tiling(target->buffer);
    if (counters.size() == 2 && tiling.axes.size() == 2 &&
        !uses(target.arg(tiling.axes[0]), counters[0])) {
      std::ranges::reverse(counters);
      std::ranges::reverse(extents);
    }
    if (counters.size() != tiling.axes.size()) throw NotSquare{"a store to a part of a square"};
    const BufferSet written = stores > 1 ? effects_of(loop.body).writes : BufferSet();
    map_body(loop.body, bool_constant(true), values, written,
             space_of(tiling.form, counters, extents));
  }

  void map_body(const Block& body, const Expr& condition, ExprMap<Expr> values,
                const BufferSet& written, const Space& space) {
    // A value that a later store may change is computed now.
    const auto settled = [&](const Expr& expr) {
      const Expr value = substitute(expr, values);
      const bool changes = contains(
          value, [&](const Expr& node) { return node->buffer && written.contains(node->buffer); });
      return changes ? keep(value, space) : value;
    };
    for (const Stmt& stmt : body) {
      if (const auto* let = stmt.as<Let>()) {
        values[let->variable] = settled(let->value);
      } else if (const auto* branch = stmt.as<If>()) {
        const Expr test = settled(branch->condition);
        map_body(branch->then_body, condition && test, values, written, space);
        map_body(branch->else_body, condition && !test, values, written, space);
      } else if (const auto* store = stmt.as<Store>()) {
        const Expr target = substitute(store->target, values);
        const Expr value = substitute(store->value, values);
        assign(target, condition.is_int(1) ? value : select(condition, value, load(target)), space);
      } else {
        throw NotSquare{"this kind of statement"};
      }
    }
  }

  void assign(const Expr& target, const Expr& value, const Space& space) {
    const Tiling tiling = kernel_.tiling(target->buffer);
    if (tiling.axes.size() != space.counters.size())
      throw NotSquare{"a store to a part of a square"};
    const Space own = space_of(tiling.form, space.counters, space.extents);
    if (own.form != space.form && !operands_.empty()) throw NotSquare{"this mix of vectors"};
    const size_t before = ops_.size();
    const Operand result = element(target, own);
    if (ops_.size() != before) throw NotSquare{"stores in two orders"};
    compute(result, value, own);
  }

  /// `source` has the squares of each line, and `old` what the result is merged with.
  void fold_into(const Operand& result, Form form, Feed source, std::optional<Operand> old,
                 int64_t lines) {
    const DataType type = result.tile->type;
    source.kind = Feed::Kind::Fold;
    source.element = variable("x", type);
    if (form != Form::Row) source.gathers.push_back(Gather::Across);
    if (form != Form::Column) source.gathers.push_back(Gather::Down);
    const int64_t rows = form == Form::Row ? 1 : lines;
    SquareOp op{location_, form, rows, lines / rows, {source}, {{result, source.element}}};
    if (old) {
      op.feeds.push_back({.element = variable("x", type), .a = *old});
      op.outputs[0].value = apply(source.merge, {op.feeds[1].element, source.element});
    }
    ops_.push_back(std::move(op));
  }

  void fold(const Reduce& reduce) {
    const Op merge = reduce.combiner.op;
    if ((merge != Op::Add && merge != Op::Max && merge != Op::Min) ||
        reduce.combiner.propagate_nan) {
      throw NotSquare{"this kind of reduction"};
    }
    const DataType type = reduce.destination.type();
    if (!type.is_float() && (merge == Op::Add || reduce.source.type() != type)) {
      kernel_.obstacle(location_, "a reduction into " + type.name() + " may not be exact",
                       "The emitted kernels hold integers as floats. Reduce into a float32.");
    }
    const Tiling from = kernel_.tiling(reduce.source.buffer());
    const Tiling to = kernel_.tiling(reduce.destination.buffer());
    if (reduce.source.long_axes() != from.axes || reduce.destination.long_axes() != to.axes ||
        to.axes.size() + 1 != from.axes.size()) {
      throw NotSquare{"a reduction of this shape"};
    }
    std::vector<Expr> counters{variable("i"), variable("j")};
    counters.resize(from.axes.size());
    const Space space = space_of(from.form, counters, reduce.source.long_extents());
    const Expr value = load(reduce.source.at_long(counters));
    const bool as_it_is = value.type().is_float() && !reduce.absolute;
    const Operand source =
        as_it_is ? element(value, space)
                 : operands_.at(keep(reduce.absolute ? apply(Op::Abs, {value}) : value, space));
    const auto unless_cleared = [&](const auto& old) {
      return reduce.clear ? std::nullopt : std::optional<Operand>(old());
    };
    if (from.form != Form::Matrix) {
      const Operand result = element(reduce.destination.origin, {});
      // A vector that repeats in its squares is merged one way only, and comes out as a scalar.
      const Form form = from.form == Form::Flat  ? Form::Scalar
                        : from.form == Form::Row ? Form::Column
                                                 : Form::Row;
      return fold_into(
          result, form,
          {.a = with_strides(source, 0, 0, 1), .depth = space.rows * space.columns, .merge = merge},
          unless_cleared([&] { return result; }), 1);
    }
    const bool across = reduce.axis == from.axes[1];
    const Form form = across ? Form::Column : Form::Row;
    const int64_t lines = across ? space.rows : space.columns;
    const Space line = space_of(form, {counters[0]}, reduce.destination.long_extents());
    const Expr total = reduce.destination.at_long(line.counters);
    const std::optional<Operand> old = unless_cleared([&] { return element(total, line); });
    const Operand result = to.form == form
                               ? element(total, line)
                               : kernel_.temporary(form, line.rows, line.columns, type, location_);
    fold_into(result, form,
              {.a = across ? with_strides(source, source.down, 0, source.across)
                           : with_strides(source, 0, source.across, source.down),
               .depth = across ? space.columns : space.rows,
               .merge = merge},
              old, lines);
    if (to.form == form) return;
    spread(with_strides(result, result.across, result.down), form, to.form, lines,
           element(total, space_of(to.form, line.counters, line.extents)));
  }

  SquareLowering& kernel_;
  SourceLocation location_;
  const Analyzer& analyzer_;
  std::vector<SquareOp> ops_;
  ExprMap<Operand> operands_;  ///< What `keep` has set aside.
};

SquareLowering::SquareLowering(const Setting& setting, const Kernel& kernel,
                               BufferMap<Format> loaded, BufferMap<Format> stored)
    : setting(setting),
      formats(loaded),
      thread_(kernel.thread),
      threads_(kernel.threads),
      loaded_(std::move(loaded)),
      stored_(std::move(stored)) {
  formats.insert(stored_.begin(), stored_.end());
  if (!setting.flat) orient_vectors(kernel.body);
  visit_exprs(kernel.body, [&](const Expr& expr) {
    compares_floats = compares_floats ||
                      (expr.op() >= Op::Eq && expr.op() <= Op::Le && expr.arg(0).type().is_float());
  });
  visit(kernel.body, [&](const Stmt& stmt) {
    const auto* loop = stmt.as<For>();
    if (loop == nullptr) return;
    for (const Buffer& tile : effects_of(loop->body).writes) {
      if (reads_old_contents(loop->body, tile)) accumulated_.insert(tile);
    }
  });
}

/// A vector is a column if it meets the rows of a matrix, or a vector that is one.
void SquareLowering::orient_vectors(const Block& body) {
  for (const auto& [tile, format] : loaded_) vectors_[tile] = Form::Row;
  for (const auto& [tile, format] : stored_) vectors_[tile] = Form::Row;
  std::vector<BufferSet> together;
  visit(body, [&](const Stmt& stmt) {
    if (const auto* reduce = stmt.as<Reduce>()) {
      const std::vector<int> axes = reduce->source.long_axes();
      if (axes.size() != 2) return;
      vectors_.emplace(reduce->destination.buffer(),
                       reduce->axis == axes[1] ? Form::Column : Form::Row);
      return;
    }
    const auto* loop = stmt.as<Parallel>();
    if (loop == nullptr && stmt.kind() != StmtKind::Copy) return;
    BufferSet& vectors = together.emplace_back();
    visit_exprs({stmt}, [&](const Expr& expr) {
      if (!expr->buffer || expr->buffer->scope == Scope::Global) return;
      if (Region::whole(expr->buffer).long_axes().size() != 1) return;
      if (loop != nullptr && loop->variables.size() == 2) {
        vectors_.emplace(expr->buffer, uses(expr, loop->variables[0]) ? Form::Column : Form::Row);
      } else if (!loaded_.contains(expr->buffer) && !stored_.contains(expr->buffer)) {
        vectors.insert(expr->buffer);
      }
    });
  });
  for (size_t known = 0; known != vectors_.size();) {
    known = vectors_.size();
    for (const BufferSet& group : together) {
      const auto settled =
          std::ranges::find_if(group, [&](const Buffer& tile) { return vectors_.contains(tile); });
      if (settled == group.end()) continue;
      for (const Buffer& tile : group) vectors_.emplace(tile, vectors_.at(*settled));
    }
  }
}

Tiling SquareLowering::tiling(const Buffer& tile) const {
  const auto found = vectors_.find(tile);
  const Form usual = setting.flat ? Form::Flat : Form::Row;
  return {static_shape(tile), Region::whole(tile).long_axes(),
          found == vectors_.end() ? usual : found->second};
}

Format SquareLowering::format(const Buffer& tile) const {
  const auto found = formats.find(tile);
  return found != formats.end() ? found->second : Format::of(tile->type);
}

Operand SquareLowering::temporary(Form form, int64_t rows, int64_t columns, DataType type,
                                  const SourceLocation& location) {
  const int64_t side = form == Form::Flat ? kSquare : kSide;
  const Shape shape = form == Form::Matrix   ? Shape{rows * side, columns * side}
                      : form == Form::Scalar ? Shape{1}
                                             : Shape{rows * columns * side};
  const Buffer tile = make_tile("temporary", type, Scope::Fragment, shape, location);
  vectors_[tile] = form;
  temporaries_.insert(tile);
  return {tile, 0, rows > 1 ? columns : 0, columns > 1 ? 1 : 0};
}

Operand SquareLowering::constant(DataType type, double number, const SourceLocation& location) {
  const Expr value = float_constant(type, number);
  for (const SquareOp& fill : prologue) {
    if (same(fill.outputs[0].value, value)) return fill.outputs[0].place;
  }
  const Operand square = temporary(Form::Matrix, 1, 1, type, location);
  prologue.push_back({.location = location, .outputs = {{square, value}}});
  return square;
}

void SquareLowering::obstacle(const SourceLocation& location, std::string cause,
                              std::string way_out) {
  if (first_obstacle) return;
  first_obstacle.emplace(location, "this cannot be emitted for TT-Metalium: " + std::move(cause),
                         std::move(way_out));
}

std::vector<SquareOp> SquareLowering::lower(const Stmt& stmt, const Analyzer& analyzer) {
  try {
    return StatementLowering(*this, stmt, analyzer).lower(stmt);
  } catch (const NotSquare& reason) {
    obstacle(stmt.location(), "a core's units have no operation for " + reason.what,
             "They copy, multiply and reduce tiles, and run T.Parallel loops over whole tiles. "
             "The plan can still be simulated.");
    return {{.location = stmt.location(),
             .opaque_steps = std::max<int64_t>(opaque_steps(stmt, analyzer, threads_), 1)}};
  }
}

}  // namespace smalti::mesh
