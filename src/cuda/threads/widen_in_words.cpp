// Unrolls the loops that widen values of up to 8 bits into registers of 16-bit floats or of bytes,
// and computes those a word at a time (see packed_half_math.h and packed_byte_math.h). Needs flat
// buffers.
//
//   for i in 8: a[i] = float16(w[0] >> 4 * i & 15) * s[0]   ->   a32[0] = fma(...); ...
#include <algorithm>

#include "cuda/passes.h"
#include "cuda/threads/packed_byte_math.h"
#include "cuda/threads/packed_half_math.h"
#include "ir/walk.h"
#include "passes/access.h"

namespace smalti::cuda {
namespace {

constexpr int64_t kMostTrips = 512;

bool is_half(DataType type) { return type == kFloat16 || type == kBFloat16; }

bool is_byte(DataType type) { return type.bits == 8 && !type.is_bool(); }

class Widener {
 public:
  explicit Widener(Lowering& state) : state_(state), analyzer_(state.function, state.kernel) {}

  Block rewrite_block(const Block& block) {
    const Analyzer::Scope scope(analyzer_);
    Block out;
    for (const Stmt& stmt : block) {
      if (const int64_t trips = widening_trips(stmt); trips > 1 && trips <= kMostTrips) {
        unroll({stmt}, out);
        flush(out);
        continue;
      }
      out.push_back(map_bodies_in_context(stmt, analyzer_,
                                          [&](const Block& body) { return rewrite_block(body); }));
      if (stmt.kind() == StmtKind::Let) analyzer_.enter(stmt);
    }
    return out;
  }

 private:
  bool is_widening(const Expr& node) const {
    if (node.op() != Op::Cast) return false;
    const Expr& from = node.arg(0);
    if (is_byte(node.type())) {
      return from->reads_memory &&
             (from.type().is_packed() || (from.type().is_integer() && from.type().bits > 8 &&
                                          analyzer_.bounds(from).within(-127, 127)));
    }
    if (!is_half(node.type())) return false;
    return from.type().bits <= 8 || (from.type().is_integer() && from->reads_memory &&
                                     analyzer_.bounds(from).within(-255, 255));
  }

  /// A body that only stores a half or a byte in a register, as one statement.
  std::optional<Store> only_store(const Block& body) const {
    const auto* store = body.empty() ? nullptr : body.back().as<Store>();
    if (store == nullptr) return std::nullopt;
    const DataType type = store->value.type();
    if (!is_byte(type) && !(is_half(type) && state_.machine.offers("fma." + type.name() + "x2")))
      return std::nullopt;
    const Buffer& array = store->target->buffer;
    if (array->scope != Scope::Local || array->base ||
        static_shape(array)[0] * type.bits % kWord != 0 || effects_of(body).reads.contains(array)) {
      return std::nullopt;
    }
    Store result = *store;
    for (auto stmt = body.rbegin() + 1; stmt != body.rend(); ++stmt) {
      const auto* let = stmt->as<Let>();
      if (let == nullptr || result.value->size > kMostTrips) return std::nullopt;
      result = {substitute(result.target, {{let->variable, let->value}}),
                substitute(result.value, {{let->variable, let->value}})};
    }
    return result;
  }

  /// How many widening stores an unrolled nest of loops makes.
  int64_t widening_trips(const Stmt& stmt) const {
    const auto* loop = stmt.as<For>();
    if (loop == nullptr || !loop->extent.as_int() || leaves_early(loop->body) ||
        (loop->kind != LoopKind::Unrolled && loop->kind != LoopKind::Vectorized)) {
      return 0;
    }
    int64_t inner = 0;
    if (const auto store = only_store(loop->body)) {
      const auto widens = [&](const Expr& node) {
        return node.type().bits == store->value.type().bits && is_widening(node);
      };
      inner = contains(store->value, widens) ? 1 : 0;
    }
    for (const Stmt& each : loop->body) inner += widening_trips(each);
    return std::min(inner * *loop->extent.as_int(), kMostTrips + 1);
  }

  void unroll(const Block& block, Block& out) {
    for (const Stmt& stmt : block) {
      if (widening_trips(stmt) == 0) {
        flush(out);
        out.push_back(stmt);
        continue;
      }
      const For& loop = *stmt.as<For>();
      const std::optional<Store> store = only_store(loop.body);
      for (int64_t trip = 0; trip < *loop.extent.as_int(); ++trip) {
        const ExprMap<Expr> value{{loop.variable, int_constant(loop.variable.type(), trip)}};
        if (store) {
          hold(stmt.with(Store{analyzer_.simplify(substitute(store->target, value)),
                               substitute(store->value, value)}),
               out);
        } else {
          unroll(duplicate(substitute(loop.body, value)), out);
        }
      }
    }
  }

  void hold(const Stmt& stmt, Block& out) {
    const Expr& target = stmt.as<Store>()->target;
    const auto index = target.arg(0).as_int();
    if (!index || target->buffer != array_) flush(out);
    if (!index) return out.push_back(stmt);
    array_ = target->buffer;
    held_.insert_or_assign(*index, stmt);
  }

  /// None of the held stores reads what another writes, so they may run in any order.
  void flush(Block& out) {
    if (held_.empty()) return;
    const SourceLocation& at = held_.begin()->second.location();
    HalfPairs pairs(state_, array_->type, at, out);
    ByteQuads quads(state_, at, out);
    const int64_t lanes = kWord / array_->type.bits;
    for (auto first = held_.begin(); first != held_.end();) {
      const int64_t number = first->first / lanes;
      Block stores;
      for (; first != held_.end() && first->first / lanes == number; ++first)
        stores.push_back(first->second);
      const auto value = [&](int lane) { return stores[lane].as<Store>()->value; };
      Expr word;
      if (std::ssize(stores) == lanes) {
        word = lanes == 2 ? pairs.pair(value(0), value(1))
                          : quads.quad({value(0), value(1), value(2), value(3)});
      }
      if (word.defined())
        stores = {stores[0].with(Store{address(pairs.words_of(array_), {number}), word})};
      append(out, stores);
    }
    held_.clear();
  }

  Lowering& state_;
  Analyzer analyzer_;
  Buffer array_;
  std::map<int64_t, Stmt> held_;  ///< Stores to `array_`, by index.
};

}  // namespace

void widen_in_words(Lowering& state) {
  const Block body = state.kernel.body;
  state.kernel.body = Widener(state).rewrite_block(body);
}

}  // namespace smalti::cuda
