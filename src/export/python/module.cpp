#include "export/python/module.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "export/python/calls.h"
#include "export/python/idioms.h"
#include "export/python/layouts.h"
#include "export/python/text.h"
#include "ir/walk.h"

namespace smalti::python_source {
namespace {

constexpr int kWarpgroup = 128;
/// In characters.
constexpr size_t kLongestRepeat = 28;
constexpr size_t kLongestListOfSizes = 36;

/// A name for an expression that the program gave none.
const char* likely_role(const Expr& expr) {
  if (expr.type().is_bool()) return "condition";
  if (expr.op() == Op::Min || expr.op() == Op::Max) return "extent";
  return expr.op() == Op::Div && expr.arg(0).op() == Op::Add ? "count" : "index";
}

std::string build_source(const std::string& name, const Settings& settings) {
  const CompileOptions& options = settings.options;
  std::vector<std::string> configs;
  const auto set = [&](bool is_set, const char* key) {
    if (is_set) configs.push_back(fmt::format("smalti.PassConfigKey.TL_{}: True", key));
  };
  set(options.approximate_functions && !options.fast_math, "ENABLE_FAST_MATH");
  set(!options.approximate_functions && options.fast_math, "DISABLE_FAST_MATH");
  set(!options.tensor_maps, "DISABLE_TMA_LOWER");
  set(!options.warp_specialisation, "DISABLE_WARP_SPECIALIZED");
  set(!options.warpgroup_matrices, "DISABLE_WGMMA");
  set(!options.automatic_barriers, "DISABLE_THREAD_STORAGE_SYNC");
  const std::string compiled = call(
      "smalti.compile",
      {name,
       settings.outputs.empty() ? ""
                                : fmt::format("out_idx=[{}]", fmt::join(settings.outputs, ", ")),
       "target=target", options.fast_math ? "fast_math=True" : "", options.mix ? "" : "mix=False",
       options.line_info ? "line_info=True" : "",
       configs.empty() ? "" : fmt::format("pass_configs={{{}}}", fmt::join(configs, ", "))});
  return fmt::format("def build(target={}):\n{}", string_literal(settings.target),
                     wrapped("return " + compiled, 1));
}

/// The bytes between neighbours on the hidden axis of a tensor that is found by its address.
int64_t step_of(const Buffer& addressed) {
  return *addressed->strides[0].as_int() * addressed->type.bits / 8;
}

class Module {
 public:
  /// The expressions in `repeated` get names if they are long. `mentions` is as in Expressions.
  Module(const Function& function, const Settings& settings, ExprSet repeated,
         ExprMap<int>* mentions)
      : function_(function),
        settings_(settings),
        repeated_(std::move(repeated)),
        places_(places_of(function)) {
    print_.mentions = mentions;
    for (const auto& [tensor, place] : places_) print_.addressed.insert(tensor);
  }

  std::string source() {
    // Parameters come first, since a call may give them by name.
    for (const auto& [tensor, scalar] : function_.parameters)
      tensor ? names_.define(tensor) : names_.define(scalar);
    const std::string name = names_.fresh(function_.name);
    declare_sizes();
    declare_layouts();
    text_ += "\n\n@T.prim_func\n";
    nest(signature(name), [&] { function_body(); });
    return fmt::format("import smalti\nimport smalti.language as T\n{}{}\n\n{}",
                       layouts_.empty() ? "" : "from smalti import layout\n", text_,
                       build_source(name, settings_));
  }

 private:
  void line(const std::string& statement) { text_ += wrapped(statement, depth_); }

  void nest(const std::string& header, const std::function<void()>& body) {
    line(header + ":");
    const size_t start = text_.size();
    ++depth_;
    names_.begin_block();
    body();
    names_.end_block();
    if (text_.size() == start) line("pass");
    --depth_;
  }

  void nest(const std::string& header, const Block& body) {
    nest(header, [&] { block(body); });
  }

  // ---- The module and the function.

  /// In the order in which they were made, which is that of the terms of a simplified sum.
  void declare_sizes() {
    if (!sizes_.empty()) text_ += '\n';
    for (auto size = sizes_.begin(); size != sizes_.end();) {
      const DataType type = size->type();
      std::string names = names_.define(*size);
      while (++size != sizes_.end() && size->type() == type &&
             names.size() + (*size)->name.size() < kLongestListOfSizes) {
        names += ", " + names_.define(*size);
      }
      line(names + " = " +
           call("T.dynamic", {string_literal(names), type == kInt32 ? "" : type_source(type)}));
    }
  }

  void declare_layouts() {
    const auto declare = [&](const std::string& owner, const Handle<Layout>& layout, int bits) {
      if (layouts_.contains(layout.text)) return;
      if (layouts_.empty()) text_ += '\n';
      const std::string& name = layouts_[layout.text] = names_.fresh(owner + "_layout");
      line(name + " = " + layout_source(*layout, bits));
    };
    for (const Kernel& kernel : function_.kernels) {
      for (const auto& [tile, layout] : kernel.layouts)
        declare(tile->name + (tile->base ? "_view" : ""), layout, tile->type.bits);
      visit(kernel.body, [&](const Stmt& stmt) {
        const auto* loop = stmt.as<Parallel>();
        if (loop != nullptr && loop->layout) declare("loop", loop->layout, 0);
      });
    }
  }

  static bool uses_only(const std::vector<Expr>& exprs, const ExprSet& variables) {
    const auto is_other = [&](const Expr& node) {
      return node->buffer || (node.op() == Op::Variable && !variables.contains(node));
    };
    return std::ranges::none_of(exprs, [&](const Expr& each) { return contains(each, is_other); });
  }

  /// An annotation cannot name a scalar parameter.
  bool is_declared_in_body(const Buffer& tensor) const {
    return std::ranges::count(settings_.pointers, tensor->name) > 0 ||
           !uses_only(tensor->shape, sizes_) || !uses_only(tensor->strides, sizes_);
  }

  std::string shape(const std::vector<Expr>& extents) const {
    return tuple(print_.indices(extents));
  }

  std::vector<std::string> parameters() const {
    std::vector<std::string> texts;
    for (const auto& [tensor, scalar] : function_.parameters) {
      if (!tensor) {
        texts.push_back(names_.of(scalar) + ": " + type_source(scalar.type()));
      } else if (is_declared_in_body(tensor)) {
        texts.push_back(names_.of(tensor) + ": T.ptr");
      } else {
        const bool is_dense = tensor->strides.empty();
        texts.push_back(names_.of(tensor) + ": " +
                        call(is_dense ? "T.Tensor" : "T.StridedTensor",
                             {shape(tensor->shape), is_dense ? "" : shape(tensor->strides),
                              type_source(tensor->type)}));
      }
    }
    return texts;
  }

  /// The last line of the `def`. If there are more, each parameter has one.
  std::string signature(const std::string& name) {
    const std::vector<std::string> texts = parameters();
    if (std::string whole = "def " + call(name, texts); fits(whole + ":", 0)) return whole;
    line("def " + name + "(");
    for (const std::string& text : texts) text_ += wrapped(text + ",", 1);
    return ")";
  }

  void function_body() {
    for (const auto& [tensor, scalar] : function_.parameters) {
      if (!tensor || !is_declared_in_body(tensor)) continue;
      const std::string& name = names_.of(tensor);
      line(name + " = " +
           call("T.match_buffer", {name, shape(tensor->shape), type_source(tensor->type),
                                   tensor->strides.empty() ? "" : shape(tensor->strides)}));
    }
    for (const Buffer& tensor : function_.workspaces) {
      if (tensor->strides.empty()) allocate(tensor);
    }
    std::vector<std::string> overlapping;
    for (const Buffer& tensor : function_.may_alias) {
      if (names_.has(tensor)) overlapping.push_back(names_.of(tensor));
    }
    if (!overlapping.empty()) line(call("T.annotate_restrict_buffers", overlapping));
    const std::vector<Expr> scalars = function_.scalars();
    of_host_.insert(scalars.begin(), scalars.end());
    for (const auto& [tensor, place] : places_) {
      if (uses_only({place}, of_host_)) find_by_address(tensor, place);
    }
    for (const auto& [condition, message] : function_.requirements) {
      // The builder has put its place before the message, and will again.
      const size_t colon = message.find(": ");
      const std::string text = colon == std::string::npos ? message : message.substr(colon + 2);
      if (!is_about_alignment(text))
        line(call("T.device_assert", {print_.converted(condition), string_literal(text)}));
    }
    for (const Kernel& each : function_.kernels) {
      if (&each != function_.kernels.data()) text_ += '\n';
      if (each.condition.is_int(1)) {
        kernel(each);
      } else {
        nest("if " + print_.value(each.condition), [&] { kernel(each); });
      }
    }
  }

  // ---- Buffers.

  std::string layout_of(const Buffer& tile) const {
    if (kernel_ == nullptr || !kernel_->layouts.contains(tile)) return "";
    return layouts_.at(kernel_->layouts.at(tile).text);
  }

  std::string allocation(const Buffer& buffer) const {
    const std::string type = type_source(buffer->type);
    const bool is_laid_out = buffer->scope == Scope::Fragment && !layout_of(buffer).empty();
    const std::string layout = is_laid_out ? "layout=" + layout_of(buffer) : "";
    if (!buffer->arrivals.empty())
      return fmt::format("T.alloc_barrier([{}])", fmt::join(buffer->arrivals, ", "));
    if (!buffer->base) {
      return call(fmt::format("T.alloc_{}", scope_name(buffer->scope)),
                  {shape(buffer->shape), type, layout});
    }
    return call("T.view",
                {names_.of(buffer->base), is_laid_out ? "dtype=" + type : shape(buffer->shape),
                 is_laid_out ? layout : type});
  }

  void allocate(const Buffer& buffer) {
    const std::string made = allocation(buffer);
    line(names_.define(buffer) + " = " + made);
    annotate(buffer);
  }

  void annotate(const Buffer& buffer) {
    if (kernel_ == nullptr) return;
    const std::string& name = names_.of(buffer);
    if (buffer->scope == Scope::Shared && !layout_of(buffer).empty())
      line(fmt::format("T.annotate_layout({{{}: {}}})", name, layout_of(buffer)));
    if (const auto found = kernel_->safe_values.find(buffer); found != kernel_->safe_values.end())
      line(fmt::format("T.annotate_safe_value({{{}: {}}})", name, print_.converted(found->second)));
  }

  /// T.make_tensor checks that itself.
  bool is_about_alignment(const std::string& message) const {
    return std::ranges::any_of(places_, [&](const auto& entry) {
      const Buffer& tensor = entry.first;
      return message == fmt::format("{} is not aligned to {} bytes", tensor->name, step_of(tensor));
    });
  }

  void find_by_address(const Buffer& tensor, const Expr& place) {
    const int64_t step = step_of(tensor);
    const bool is_quotient = place.op() == Op::Div && place.arg(1).is_int(step);
    const std::string made =
        call("T.make_tensor",
             {print_.value(is_quotient ? place.arg(0) : place * step),
              shape({tensor->shape.begin() + 1, tensor->shape.end()}), type_source(tensor->type),
              shape({tensor->strides.begin() + 1, tensor->strides.end()})});
    line(names_.define(tensor) + " = " + made);
    if (function_.may_alias.contains(tensor))
      line(call("T.annotate_restrict_buffers", {names_.of(tensor)}));
    annotate(tensor);
  }

  // ---- Kernels.

  void kernel(const Kernel& k) {
    ExprSet used;
    BufferSet buffers(k.buffers.begin(), k.buffers.end());
    visit_exprs(k.body, [&](const Expr& node) {
      if (node.op() == Op::Variable) used.insert(node);
      if (!node->buffer || !node->buffer->base) return;
      if (uses_only(node->buffer->shape, of_host_)) buffers.insert(node->buffer);
      for (const Expr& size : node->buffer->shape)
        visit(size, [&](const Expr& part) { used.insert(part); });
    });
    names_.begin_block();
    nest(launch(k, used), [&] {
      kernel_ = &k;
      print_.in_kernel = true;
      print_.variables = variables_of(k.body);
      annotate_kernel(k);
      for (const Buffer& buffer : buffers) {
        if (!print_.variables.contains(buffer)) allocate(buffer);
      }
      if (used.contains(k.thread) || contains(k.body, is_odd_range))
        line(names_.define(k.thread) + " = T.get_thread_binding()");
      block(k.body);
      print_.in_kernel = false;
      kernel_ = nullptr;
    });
    names_.end_block();
  }

  std::string launch(const Kernel& k, const ExprSet& used) {
    size_t axes = k.grid.size();
    while (axes > 1 && k.grid[axes - 1].is_int(1) && !used.contains(k.block[axes - 1])) --axes;
    std::vector<std::string> arguments = print_.indices({k.grid[0], k.grid[1], k.grid[2]});
    arguments.resize(axes);
    const bool has_clusters = k.launch.cluster > 1;
    if (has_clusters) arguments.push_back(fmt::format("cluster_dims={}", k.launch.cluster));
    arguments.push_back(fmt::format("threads={}", k.threads));
    std::vector<std::string> place;
    for (size_t axis = 0; axis < axes; ++axis) place.push_back(names_.define(k.block[axis]));
    return fmt::format("with {} as {}",
                       call(has_clusters ? "T.ClusterKernel" : "T.Kernel", arguments),
                       axes == 1 ? place[0] : tuple(place));
  }

  void annotate_kernel(const Kernel& k) {
    if (k.plan != Plan{}) line(fmt::format("T.annotate_plan({{{}}})", to_string(k.plan)));
    if (k.order.kind != BlockOrder::Kind::Grid) {
      const bool by_columns = k.order.kind == BlockOrder::Kind::Columns;
      line(call("T.use_swizzle",
                {fmt::to_string(k.order.panel), by_columns ? "order=\"column\"" : ""}));
    }
    if (k.launch.resident_blocks != 0)
      line(fmt::format("T.annotate_min_blocks_per_sm({})", k.launch.resident_blocks));
    for (const Buffer& tensor : k.constants) {
      if (names_.has(tensor)) line(call("T.annotate_constant", {names_.of(tensor)}));
    }
    if (k.releases_late) line("T.pdl_trigger()");
    if (!k.imported_source.empty()) import_source(k.imported_source);
    for (const auto& [tensor, value] : k.safe_values) {
      if (names_.has(tensor)) annotate(tensor);
    }
  }

  /// A literal for each line. The last newline is T.import_source's own.
  void import_source(std::string source) {
    if (source.ends_with('\n')) source.pop_back();
    line("T.import_source(");
    for (size_t start = 0; start < source.size();) {
      const size_t end = std::min(source.find('\n', start), source.size()) + 1;
      text_ += wrapped(string_literal(source.substr(start, end - start)), depth_ + 1);
      start = end;
    }
    line(")");
  }

  // ---- Statements.

  static bool is_odd_range(const Stmt& stmt) {
    const auto* threads = stmt.as<Threads>();
    return threads != nullptr &&
           (threads->range.first % kWarpgroup != 0 || threads->range.count % kWarpgroup != 0);
  }

  void block(const Block& body) {
    for (const Stmt& stmt : body) {
      // A view whose shape the kernel works out.
      for_each_expr(stmt, [&](const Expr& expr) {
        visit(expr, [&](const Expr& node) {
          if (node->buffer && node->buffer->base && !names_.has(node->buffer))
            allocate(node->buffer);
        });
      });
      name_repeats(stmt);
      statement(stmt);
    }
  }

  /// Names what the statement or its bodies repeat, as far as its variables are defined here.
  void name_repeats(const Stmt& stmt) {
    for_each_expr(stmt, [&](const Expr& expr) { name_repeats(expr); });
    for_each_body(stmt, [&](const Block& body) {
      for (const Stmt& inner : body) name_repeats(inner);
    });
  }

  /// Whether the expression has a value here.
  bool name_repeats(const Expr& expr) {
    if (names_.has(expr)) return true;
    bool is_known = expr.op() != Op::Variable;
    for (const Expr& arg : expr->args) is_known = name_repeats(arg) && is_known;
    if (!is_known || !repeated_.contains(expr)) return is_known;
    // T.meta_var adds no variable to the kernel, as a plain assignment would.
    if (const std::string text = print_.value(expr); text.size() > kLongestRepeat)
      line(names_.define(expr, likely_role(expr)) + " = " + call("T.meta_var", {text}));
    return true;
  }

  void statement(const Stmt& stmt) {
    if (const auto* branch = stmt.as<If>()) return chain("if", *branch);
    if (const auto* loop = stmt.as<For>()) return counted(*loop);
    if (const auto* loop = stmt.as<Parallel>()) return parallel(*loop);
    if (const auto* loop = stmt.as<While>())
      return nest("while " + print_.converted(loop->condition), loop->body);
    if (const auto* threads = stmt.as<Threads>()) return in_threads(stmt, *threads);
    if (const auto* check = stmt.as<Assert>();
        check != nullptr && is_about_alignment(check->message))
      return;
    const auto* store = stmt.as<Store>();
    if (store != nullptr && !names_.has(store->target->buffer)) return declare_variable(*store);
    const Expr result = defined_variable(stmt);
    if (!result.defined()) return line(statement_source(stmt, print_));
    const auto found = std::ranges::find_if(
        places_, [&](const auto& entry) { return same(entry.second, result); });
    const auto* let = stmt.as<Let>();
    if (found != places_.end() && let != nullptr && step_of(found->first) > 1)
      return find_by_address(found->first, let->value);
    const std::string value = statement_source(stmt, print_);
    line(names_.define(result) + " = " + value);
    for (const auto& [tensor, place] : places_) {
      if (same(place, result)) find_by_address(tensor, place);
    }
  }

  void declare_variable(const Store& first) {
    const DataType type = first.value.type();
    const bool is_zero = same(first.value, cast(type, 0));
    const std::string made = call(
        "T.alloc_var", {type_source(type), is_zero ? "" : "init=" + print_.converted(first.value)});
    line(names_.define(first.target->buffer) + " = " + made);
  }

  void chain(const std::string& keyword, const If& branch) {
    nest(keyword + " " + print_.converted(branch.condition), branch.then_body);
    const Block& rest = branch.else_body;
    const If* next = rest.size() == 1 ? rest[0].as<If>() : nullptr;
    const auto is_unnamed = [&](const Expr& node) {
      return node->buffer && !names_.has(node->buffer);
    };
    if (next != nullptr && !contains(next->condition, is_unnamed)) return chain("elif", *next);
    if (!rest.empty()) nest("else", rest);
  }

  void for_loop(const std::vector<Expr>& counters, const std::string& range, const Block& body) {
    names_.begin_block();
    std::vector<std::string> names;
    names.reserve(counters.size());
    for (const Expr& counter : counters) names.push_back(names_.define_counter(counter));
    nest(fmt::format("for {} in {}", fmt::join(names, ", "), range), body);
    names_.end_block();
  }

  void counted(const For& loop) {
    // The counter has the extent's type.
    const std::string extent =
        loop.extent.as_int() ? print_.value(loop.extent) : print_.index(loop.extent);
    std::string range = call("range", {extent});
    if (loop.kind == LoopKind::Unrolled) range = call("T.unroll", {extent});
    if (loop.kind == LoopKind::Vectorized) range = call("T.vectorized", {extent});
    if (loop.stages > 0)
      range = call("T.Pipelined", {extent, fmt::format("num_stages={}", loop.stages)});
    for_loop({loop.variable}, range, loop.body);
  }

  void parallel(const Parallel& loop) {
    const std::string layout = loop.layout ? "loop_layout=" + layouts_.at(loop.layout.text) : "";
    if (loop.is_async) {
      const Copy copy = copy_of(loop);
      return line(call("T.async_copy",
                       {print_.region(copy.source), print_.region(copy.destination), layout}));
    }
    std::vector<std::string> arguments = print_.indices(loop.extents);
    arguments.push_back(layout);
    for_loop(loop.variables, call("T.Parallel", arguments), loop.body);
  }

  void in_threads(const Stmt& stmt, const Threads& threads) {
    const auto [first, count] = threads.range;
    const Expr& thread = kernel_->thread;
    if (is_odd_range(stmt))
      return nest("if " + print_.value(thread >= first && thread < first + count), threads.body);
    std::vector<std::string> groups;
    for (int at = first; at < first + count; at += kWarpgroup)
      groups.push_back(fmt::to_string(at / kWarpgroup));
    nest("with " + call("T.ws", groups), threads.body);
  }

  const Function& function_;
  const Settings& settings_;
  ExprSet repeated_;
  BufferMap<Expr> places_;
  ExprSet sizes_{function_.sizes.begin(), function_.sizes.end()};
  ExprSet of_host_;  ///< The sizes and the scalar parameters.
  Names names_;
  Expressions print_{names_};
  std::map<std::string, std::string> layouts_;  ///< The name of each, by its text.
  const Kernel* kernel_ = nullptr;
  std::string text_;
  int depth_ = 0;
};

}  // namespace

std::string module_source(Function function, const Settings& settings) {
  for (Kernel& kernel : function.kernels) kernel.body = as_traced(kernel.body);
  ExprMap<int> mentions;
  Module(function, settings, {}, &mentions).source();
  ExprSet repeated;
  for (const auto& [expr, count] : mentions) {
    if (count > 1) repeated.insert(expr);
  }
  return Module(function, settings, std::move(repeated), nullptr).source();
}

}  // namespace smalti::python_source
