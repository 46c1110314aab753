#include "cuda/threads/run_moves.h"

#include <fmt/format.h>

#include <algorithm>

#include "cuda/tiles/shared_tiles.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/guard_accesses.h"

namespace smalti::cuda {
namespace {

class Mover {
 public:
  explicit Mover(const RunOf& of)
      : state_(of.state),
        run_(of.run),
        analyzer_(of.analyzer),
        at_(of.run.location),
        element_(address(of.element->buffer, of.element->args)),
        bits_(of.element->buffer->type.bits) {}

  int64_t width() const {
    for (int64_t width = std::min<int64_t>(run_.lanes, 128 / bits_); width > 1; width /= 2) {
      const Analyzer::Scope scope(analyzer_);
      const Expr inner = counter(width);
      const Expr lane = counter(run_.lanes / width) * width + inner;
      if (is_contiguous(substitute(element_, {{run_.lane, lane}}), {{inner, 1}}, width))
        return width;
    }
    return 1;
  }

  std::optional<Block> move(const Buffer& held, bool stores) const {
    for (const bool transposed : {false, true}) {
      if (fits_matrices(stores, transposed)) return move_matrices(held, stores, transposed);
    }
    const int64_t width = this->width();
    if (width == 1) return std::nullopt;
    return by_pieces(width, [&](const Piece& piece) {
      const Expr registers = address(held, {piece.lane});
      const std::string name = fmt::format("move.{}", width * bits_ / 8);
      const Stmt wide = stores ? issue(at_, name, {piece.element, registers})
                               : issue(at_, name, {registers, piece.element});
      const Expr safe = state_.kernel.safe_value(element_->buffer);
      if (!stores && piece.is_whole && !piece.allowed.as_int() && width * bits_ >= 32 &&
          safe.op() == Op::Constant && safe->bits == 0) {
        Block load = clear_words(held, piece);
        load.push_back(load_if(piece, registers).value_or(Stmt(at_, If{piece.allowed, {wide}})));
        return load;
      }
      return guarded(piece, wide, [&](const Expr& lane) -> Block {
        const Expr element = substitute(element_, {{run_.lane, lane}});
        if (stores && piece.is_whole) return {};
        if (stores) return {masked(lane, Stmt(at_, Store{element, load(held, {lane})}))};
        const Expr value = piece.is_whole ? safe : select(mask_at(lane), load(element), safe);
        return {Stmt(at_, Store{address(held, {lane}), value})};
      });
    });
  }

  std::optional<Block> add(const Buffer& held) const {
    const std::vector<Handle<Instruction>> entries =
        state_.machine.instructions(Meaning::VectorAdd);
    const int64_t most = element_->buffer->scope == Scope::Global ? width() : 1;
    const auto entry = std::find_if(entries.rbegin(), entries.rend(), [&](const auto& each) {
      return each->operands[0].type == held->type && each->operands[0].count <= most;
    });
    if (entry == entries.rend()) return std::nullopt;
    return by_pieces((*entry)->operands[0].count, [&](const Piece& piece) {
      const Stmt wide(at_, Issue{*entry, {piece.element, address(held, {piece.lane})}});
      return guarded(piece, wide, [&](const Expr& lane) -> Block {
        if (piece.is_whole) return {};
        return {
            masked(lane, Stmt(at_, Atomic{AtomicOp::Add, substitute(element_, {{run_.lane, lane}}),
                                          load(held, {lane})}))};
      });
    });
  }

  std::optional<Block> copy_async(const Mover& target, const Expr& condition) const {
    const int64_t width = std::min(this->width(), target.width());
    const int64_t bytes = width * bits_ / 8;
    const Expr safe = state_.kernel.safe_value(element_->buffer);
    if (bytes < 4 || safe.op() != Op::Constant || safe->bits != 0) return std::nullopt;
    bool possible = true;
    Block block = by_pieces(width, [&](const Piece& piece) {
      const Expr inner = counter(width);
      const Expr wanted =
          analyzer_.simplify(substitute(condition, {{run_.lane, piece.lane + inner}}));
      possible = piece.is_whole && !uses(wanted, inner);
      const Expr valid = select(wanted && in_bounds(piece.element, analyzer_), bytes, 0);
      return Block{masked(piece.lane, issue(at_, fmt::format("cp.async.{}", bytes),
                                            {substitute(target.element_, {{run_.lane, piece.lane}}),
                                             piece.element, valid}))};
    });
    return possible ? std::optional(block) : std::nullopt;
  }

 private:
  struct Piece {
    Expr lane;  ///< Its first.
    int64_t width = 1;
    Expr element;
    Expr allowed;           ///< Whether all of it is to be moved.
    bool is_whole = false;  ///< It is moved either all or not at all.
  };

  Expr counter(int64_t extent) const {
    Expr name = variable("digit");
    analyzer_.bind_range(name, extent);
    return name;
  }

  Expr mask_at(const Expr& lane) const { return substitute(run_.mask, {{run_.lane, lane}}); }
  Stmt masked(const Expr& lane, const Stmt& stmt) const { return {at_, If{mask_at(lane), {stmt}}}; }

  /// Whether the variables step through memory by those strides, from a multiple of `alignment`.
  bool is_contiguous(const Expr& element, const std::vector<Term>& steps, int64_t alignment) const {
    const Expr offset = analyzer_.simplify(memory_offset(state_, analyzer_.simplify(element)));
    ExprMap<Expr> start;
    for (const auto& [name, stride] : steps) {
      if (analyzer_.bounds(name).high > 0 && slope(offset, name) != stride) return false;
      start[name] = 0;
    }
    return analyzer_.divisor(substitute(offset, start)) % alignment == 0;
  }

  Block by_pieces(int64_t width, const std::function<Block(const Piece&)>& body) const {
    return unrolled(at_, "piece", run_.lanes / width, [&](const Expr& index) {
      const Analyzer::Scope scope(analyzer_);
      if (!index.as_int()) analyzer_.bind_range(index, run_.lanes / width);
      const Expr inner = counter(width);
      const Expr lane = index * width + inner;
      const Expr element = analyzer_.simplify(substitute(element_, {{run_.lane, lane}}));
      Expr allowed = analyzer_.simplify(mask_at(lane));
      if (element->buffer->scope == Scope::Global)
        allowed = allowed && in_bounds(element, analyzer_);
      Piece piece{index * width, width, substitute(element, {{inner, 0}}), allowed,
                  !uses(allowed, inner)};
      if (!piece.is_whole) {
        piece.allowed = bool_constant(true);
        for (int64_t each = 0; each < width; ++each) {
          if (each == 0 || each == width - 1 || !is_monotonic(allowed, inner)) {
            piece.allowed = piece.allowed && substitute(allowed, {{inner, each}});
          }
        }
      }
      return body(piece);
    });
  }

  /// Whether a condition that holds at both ends of a range holds between them.
  static bool is_monotonic(const Expr& test, const Expr& name) {
    if (test.op() == Op::And)
      return is_monotonic(test.arg(0), name) && is_monotonic(test.arg(1), name);
    return !uses(test, name) ||
           ((test.op() == Op::Lt || test.op() == Op::Le) && test.arg(0).type().is_index() &&
            slope(test.arg(1) - test.arg(0), name));
  }

  /// The load with no branch around it, if its address can be worked out in any case.
  std::optional<Stmt> load_if(const Piece& piece, const Expr& registers) const {
    const auto reads_tile = [](const Expr& node) {
      return node->buffer && node->buffer->scope != Scope::Global;
    };
    if (contains(piece.element, reads_tile)) return std::nullopt;
    const bool is_constant =
        !*state_.kernel.plan.early_launch &&
        !written_tensors(state_.function, state_.kernel).contains(storage_of(element_->buffer));
    const char* name = is_constant ? "load_constant_if" : "load_if";
    return issue(at_, fmt::format("{}.{}", name, piece.width * bits_ / 8),
                 {registers, piece.element, piece.allowed});
  }

  Block clear_words(const Buffer& held, const Piece& piece) const {
    const Buffer words = make_view(held, kUInt32, {run_.lanes * bits_ / 32});
    return unrolled(at_, "word", piece.width * bits_ / 32, [&](const Expr& word) {
      const Expr target = address(words, {piece.lane * bits_ / 32 + word});
      return Block{Stmt(at_, Store{target, int_constant(kUInt32, 0)})};
    });
  }

  Block guarded(const Piece& piece, const Stmt& wide,
                const std::function<Block(const Expr&)>& narrow) const {
    const Block edge = unrolled(at_, "lane", piece.width,
                                [&](const Expr& inner) { return narrow(piece.lane + inner); });
    return {Stmt(at_, If{piece.allowed, {wide}, edge})};
  }

  int64_t per_register() const { return 32 / bits_; }

  /// Whether each register of a warp is an 8×8 matrix of 16-bit cells, with rows of 16 bytes.
  bool fits_matrices(bool stores, bool transposed) const {
    if (run_.together == nullptr || element_->buffer->scope != Scope::Shared ||
        !run_.mask.is_int(1) || bits_ > 32 || run_.lanes < per_register() ||
        (transposed && bits_ != 16) || (stores && !state_.machine.offers(Meaning::StoreMatrix)) ||
        element_->reads_memory ||
        run_.together->varies(substitute(element_, {{state_.kernel.thread, 0}}))) {
      return false;
    }
    // Where a thread's own run is 16 bytes long, a plain move does as well.
    if (width() * bits_ == 128) return false;
    const Analyzer::Scope scope(analyzer_);
    const Expr row = counter(8);
    const Expr quarter = counter(4);
    const Expr cell = counter(per_register());
    const Interval threads = analyzer_.bounds(state_.kernel.thread);
    const Expr warp = counter((threads.high + 1 - threads.low) / kWarp) * kWarp + threads.low;
    const Expr element = substitute(
        element_, {{state_.kernel.thread, warp + row * 4 + quarter},
                   {run_.lane, counter(run_.lanes / per_register()) * per_register() + cell}});
    if (transposed) return is_contiguous(element, {{row, 1}}, 8);
    return is_contiguous(element, {{quarter, per_register()}, {cell, 1}}, 128 / bits_);
  }

  Block move_matrices(const Buffer& held, bool stores, bool transposed) const {
    const int64_t matrices = std::min<int64_t>(4, run_.lanes / per_register());
    const Expr& thread = state_.kernel.thread;
    const Expr row = thread % 8;
    return unrolled(at_, "piece", run_.lanes / per_register() / matrices, [&](const Expr& piece) {
      // Each lane names a row, by the element that starts it: whichever thread and lane hold that.
      const Expr first = piece * matrices * per_register();
      const Expr owner = thread / kWarp * kWarp + (transposed ? row / 2 : row * 4);
      const Expr lane = first + thread / 8 % matrices * per_register() + (transposed ? row % 2 : 0);
      const Expr start = substitute(element_, {{thread, owner}, {run_.lane, lane}});
      const Expr registers = address(held, {first});
      const std::string form = fmt::format("matrix.x{}{}", matrices, transposed ? ".trans" : "");
      return Block{stores ? issue(at_, "st" + form, {start, registers})
                          : issue(at_, "ld" + form, {registers, start})};
    });
  }

  Lowering& state_;
  const Run& run_;
  Analyzer& analyzer_;
  const SourceLocation& at_;
  Expr element_;
  int bits_;
};

}  // namespace

int64_t width_of(const RunOf& run) { return Mover(run).width(); }

std::optional<Block> move_run(const RunOf& run, const Buffer& held, bool stores) {
  return Mover(run).move(held, stores);
}

std::optional<Block> add_run(const RunOf& run, const Buffer& held) { return Mover(run).add(held); }

std::optional<Block> copy_run_async(const RunOf& run, const Expr& target, const Expr& condition) {
  return Mover(run).copy_async(Mover({run.state, run.run, run.analyzer, target}), condition);
}

}  // namespace smalti::cuda
