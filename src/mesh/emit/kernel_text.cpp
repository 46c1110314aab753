#include "mesh/emit/kernel_text.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "arith/wrapping.h"

namespace smalti::mesh {
namespace {

constexpr size_t kMostBuffers = 32;
/// A pipeline publishes no more than this before it awaits.
constexpr int64_t kTokens = 3;

}  // namespace

void refuse_to_emit(const SourceLocation& location, const std::string& cause,
                    const std::string& way_out) {
  throw CompileError(location, "this cannot be emitted for TT-Metalium: " + cause, way_out);
}

std::string name_of(Format format) {
  if (format.block_bits != 0) return fmt::format("Format::Block{}", format.block_bits);
  return format.type == kFloat32   ? "Format::Float32"
         : format.type == kFloat16 ? "Format::Float16"
                                   : "Format::BFloat16";
}

Buffers::Buffers(const Program& program) {
  const Dataflow& flow = *program.flow;
  for (size_t index = 0; index < flow.transfers.size(); ++index) {
    const Buffer& tile = flow.transfers[index].tile;
    const CircularBuffer& shape = program.buffers[index];
    const int64_t squares = flow.tilings.at(tile).count;
    places_[tile] = {static_cast<int>(index), (shape.entry * shape.parts + shape.part) * squares};
    entries_.push_back({shape.entries * shape.parts * squares, flow.formats.at(tile)});
  }
  for (const auto& [tile, facts] : flow.tiles) {
    if (facts.bytes == 0) continue;
    const Format format = flow.formats.at(tile);
    auto pool = std::ranges::find(entries_.begin() + std::ssize(flow.transfers), entries_.end(),
                                  format, &Entry::format);
    if (pool == entries_.end()) pool = entries_.insert(pool, {0, format});
    const int64_t squares = flow.tilings.at(tile).count;
    places_[tile] = {static_cast<int>(pool - entries_.begin()),
                     (facts.carried ? program.member : 0) * squares + pool->squares};
    pool->squares += squares * (facts.carried ? program.bundle_size : 1);
  }
  const auto holds = [&](DataType type) {
    return std::ranges::any_of(entries_,
                               [&](const Entry& each) { return each.format.type == type; });
  };
  if (holds(kFloat16) && holds(kBFloat16)) {
    refuse_to_emit(flow.kernel.location, "it has both float16 and bfloat16 tiles",
                   "A kernel may have only one of them.");
  }
  entries_.push_back({kTokens, {holds(kFloat16) ? kFloat16 : kBFloat16}});
  if (entries_.size() > kMostBuffers) {
    refuse_to_emit(flow.kernel.location,
                   fmt::format("it needs {} circular buffers, and a core has {}", entries_.size(),
                               kMostBuffers),
                   "Each load and each store takes one. Split the kernel.");
  }
}

std::string Buffers::table() const {
  std::string text;
  for (const Entry& entry : entries_)
    text += fmt::format("               {{{}, {}}},\n", entry.squares, name_of(entry.format));
  return text;
}

void KernelText::nested(const std::string& head, const std::function<void()>& body) {
  line("{}{{", head.empty() ? "" : head + " ");
  ++depth_;
  body();
  --depth_;
  line("}}");
}

void KernelText::loop(const Expr& counter, const Expr& count, const std::function<void()>& body) {
  const std::string name = names.of(counter);
  nested(fmt::format("for (int32_t {0} = 0; {0} < {1}; ++{0})", name, index(count)), body);
}

std::string KernelText::index(const Expr& expr) {
  if (!expr.type().is_index() && !expr.type().is_bool()) {
    refuse_to_emit(location, "an index or a condition is computed in " + expr.type().name(),
                   "Use int32.");
  }
  const std::string type = expr.type().is_bool() ? "bool" : expr.type().name() + "_t";
  if (expr.op() == Op::Constant) return std::to_string(*expr.as_int());
  if (expr.op() == Op::Variable) return names.of(expr);
  if (const Expr sum = unwrapped(expr); sum.defined())
    return fmt::format("{}({})", type, index(widen(sum)));
  const Tables& tables = program.flow->setting->tables;
  if (const int table = tables.looked_up(expr); table >= 0)
    return fmt::format("{}[{}]", names.of(tables[table].words), index(expr.arg(1)));
  std::vector<std::string> args;
  for (const Expr& arg : expr->args) args.push_back(index(arg));
  static const std::map<Op, std::string_view> kInfix{
      {Op::Add, "+"},        {Op::Sub, "-"},         {Op::Mul, "*"},   {Op::TruncDiv, "/"},
      {Op::TruncMod, "%"},   {Op::BitAnd, "&"},      {Op::BitOr, "|"}, {Op::BitXor, "^"},
      {Op::ShiftLeft, "<<"}, {Op::ShiftRight, ">>"}, {Op::Eq, "=="},   {Op::Ne, "!="},
      {Op::Lt, "<"},         {Op::Le, "<="},         {Op::And, "&&"},  {Op::Or, "||"}};
  static const std::map<Op, std::string_view> kCalls{
      {Op::Div, "floor_div"}, {Op::Mod, "floor_mod"}, {Op::Min, "least"}, {Op::Max, "greatest"}};
  if (kInfix.contains(expr.op()))
    return fmt::format("({} {} {})", args[0], kInfix.at(expr.op()), args[1]);
  if (kCalls.contains(expr.op()))
    return fmt::format("{}<{}>({})", kCalls.at(expr.op()), type, fmt::join(args, ", "));
  if (expr.op() == Op::Select) return fmt::format("({} ? {} : {})", args[0], args[1], args[2]);
  if (expr.op() == Op::Cast) return fmt::format("{}({})", type, args[0]);
  if (expr.op() == Op::Not || expr.op() == Op::Neg)
    return fmt::format("({}{})", expr.op() == Op::Not ? '!' : '-', args[0]);
  refuse_to_emit(location, fmt::format("an index is computed with {}", op_name(expr.op())),
                 "Use plain arithmetic.");
}

}  // namespace smalti::mesh
