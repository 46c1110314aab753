// The builder and the functions that it makes.
#include "ir/builder.h"

#include <nanobind/stl/map.h>

#include "arch/instruction.h"
#include "bindings.h"
#include "ir/printer.h"
#include "passes/count_work.h"
#include "passes/register_views.h"

namespace smalti::python {
namespace {

using BuilderClass = nb::class_<Builder>;
using Name = const std::string&;
using MaybeExpr = const std::optional<Expr>&;

std::optional<Expr> if_defined(const Expr& expr) {
  return expr.defined() ? std::optional(expr) : std::nullopt;
}

AtomicOp atomic_named(Name name) {
  return enumerator<AtomicOp>(name, {"add", "min", "max", "and", "or", "xor", "exchange", "load"});
}

Op combiner_named(Name name) {
  const auto op = parse_op(name);
  if (!op) internal_error("there is no operator " + name);
  return *op;
}

/// Casts each value to the type that the entry takes.
void issue(Builder& builder, Name name, Indices operands) {
  const Handle<Instruction>& entry = instruction_named(name);
  if (operands.size() != entry->operands.size()) internal_error(name + " has other operands");
  for (size_t i = 0; i < operands.size(); ++i) {
    const Operand& wanted = entry->operands[i];
    if (wanted.kind <= OperandKind::Immediate) operands[i] = cast(wanted.type, operands[i]);
  }
  builder.issue(entry, std::move(operands));
}

/// The name of the warp-wide matrix instruction for those types, with that (m, n, k).
std::optional<std::string> matrix_instruction(Name a, Name b, Name sum, const Shape& space) {
  for (const Handle<Instruction>& entry : instruction_table()) {
    if (entry->meaning != Meaning::MultiplyAccumulate || !entry->is_ptx || entry->is_sparse)
      continue;
    const std::vector<Operand>& operands = entry->operands;
    if (entry->space == space && operands[0].type == type_named(sum) &&
        operands[1].type == type_named(a) && operands[2].type == type_named(b)) {
      return entry->name;
    }
  }
  return std::nullopt;
}

void bind_declarations(BuilderClass& builder) {
  builder
      .def("__init__", [](Builder* self, Name name,
                          const LocationHandle& at) { new (self) Builder(name, at.location); })
      .def("at", [](Builder& b, const LocationHandle& at) { b.at(at.location); })
      .def("finish",
           [](Builder& b, const std::vector<size_t>& order) {
             Function function = b.finish();
             const std::vector<Parameter> declared = std::exchange(function.parameters, {});
             for (const size_t index : order) function.parameters.push_back(declared.at(index));
             return function;
           })
      .def("tensor",
           [](Builder& b, Name name, Name type, const Indices& shape, const Indices& strides) {
             return BufferHandle{b.tensor(name, type_named(type), shape, strides)};
           })
      .def("scalar",
           [](Builder& b, Name name, Name type) { return b.scalar(name, type_named(type)); })
      .def("workspace",
           [](Builder& b, Name name, Name type, const Indices& shape) {
             return BufferHandle{b.workspace(name, type_named(type), shape)};
           })
      .def("addressed",
           [](Builder& b, Name name, Name type, const Indices& shape, const Indices& strides) {
             return BufferHandle{b.addressed(name, type_named(type), shape, strides)};
           })
      .def("may_alias", [](Builder& b, const BufferHandle& tensor) { b.may_alias(tensor.buffer); })
      .def("allocate",
           [](Builder& b, Name name, Name type, Name scope, const Indices& shape) {
             const auto where = enumerator<Scope>(scope, {"global", "shared", "fragment", "local"});
             return BufferHandle{b.allocate(name, type_named(type), where, shape)};
           })
      .def("reducer",
           [](Builder& b, Name name, Name type, const Indices& shape, Name op) {
             return BufferHandle{b.reducer(name, type_named(type), shape, combiner_named(op))};
           })
      .def("barriers",
           [](Builder& b, Name name, const std::vector<int>& arrivals) {
             return BufferHandle{b.barriers(name, arrivals)};
           })
      .def("tensor_map",
           [](Builder& b, const BufferHandle& tensor, const Indices& sizes, const Indices& strides,
              const Shape& box, int swizzle) {
             return b.tensor_map({{}, tensor.buffer, sizes, strides, box, swizzle});
           })
      .def("view", [](Builder& b, const BufferHandle& of, Name type, const Indices& shape) {
        return BufferHandle{b.view(of.buffer, type_named(type), shape)};
      });
}

void bind_blocks(BuilderClass& builder) {
  builder.def("begin_kernel", &Builder::begin_kernel)
      .def("begin_loop",
           [](Builder& b, Name name, const Expr& start, const Expr& stop, const Expr& step,
              Name kind, int64_t stages) {
             return b.begin_loop(name, {start, stop, step},
                                 enumerator<LoopKind>(kind, {"serial", "unrolled", "vectorized"}),
                                 stages);
           })
      .def(
          "begin_parallel",
          [](Builder& b, const Indices& extents, const std::vector<std::string>& names,
             const Layout* layout, bool is_async) {
            return b.begin_parallel(
                extents, names, layout != nullptr ? layout->handle() : Handle<Layout>(), is_async);
          },
          nb::arg(), nb::arg(), nb::arg().none() = nb::none(), nb::arg() = false)
      .def("begin_if", &Builder::begin_if)
      .def("begin_else", &Builder::begin_else)
      .def("begin_while", &Builder::begin_while)
      .def("begin_threads",
           [](Builder& b, int first, int count) {
             b.begin_threads({first, count});
           })
      .def("end", &Builder::end)
      .def("begin_expression", &Builder::begin_expression)
      .def("end_expression", &Builder::end_expression)
      .def_prop_ro("in_kernel", &Builder::in_kernel)
      .def_prop_ro("thread", [](Builder& b) { return b.kernel().thread; })
      .def_prop_ro(
          "block",
          [](Builder& b) { return Indices(b.kernel().block.begin(), b.kernel().block.end()); })
      .def_prop_ro("threads",
                   [](Builder& b) { return nb::make_tuple(b.threads().first, b.threads().count); })
      .def("safe_value", [](Builder& b, const BufferHandle& tensor,
                            const Expr& value) { b.safe_value(tensor.buffer, value); })
      .def("constant", [](Builder& b, const BufferHandle& tensor) { b.constant(tensor.buffer); })
      .def("release_late", [](Builder& b) { b.kernel().releases_late = true; })
      .def("pin",
           [](Builder& b, const Plan& pins) { b.kernel().plan = b.kernel().plan.with(pins); })
      .def("name_kernel", [](Builder& b, Name name) { b.kernel().name = name; })
      .def("form_clusters", [](Builder& b, int blocks) { b.kernel().launch.cluster = blocks; })
      .def("order_blocks",
           [](Builder& b, int panel, bool columns) {
             b.kernel().order = {columns ? BlockOrder::Kind::Columns : BlockOrder::Kind::Rows,
                                 panel};
           })
      .def("resident_blocks",
           [](Builder& b, int count) { b.kernel().launch.resident_blocks = count; })
      .def("import_source",
           [](Builder& b, Name text) { b.kernel().imported_source += text + "\n"; })
      .def(
          "store_as",
          [](Builder& b, const BufferHandle& tensor, const Indices& variables, const Indices& place,
             const Indices& shape) { b.store_as(tensor.buffer, variables, place, shape); })
      .def("suggest_layout",
           [](Builder& b, const BufferHandle& tile, const Layout& layout) {
             b.suggest_layout(tile.buffer, layout.handle());
           })
      .def("view_registers",
           [](Builder& b, const BufferHandle& of, Name type, const Layout& layout) {
             return BufferHandle{view_registers(b, of.buffer, type_named(type), layout)};
           })
      .def("active_threads", &Builder::active_threads)
      .def("note", &Builder::note);
}

void bind_statements(BuilderClass& builder) {
  builder.def("let", &Builder::let)
      .def("expand", &Builder::expand)
      .def("is_position", &Builder::is_position)
      .def("now",
           [](const Builder& b) {
             const Builder::Moment moment = b.now();
             return nb::make_tuple(moment.block, moment.statements);
           })
      .def("value_at",
           [](Builder& b, uint64_t block, size_t statements, const Expr& value) {
             return b.value_at({block, statements}, value);
           })
      .def("store", nb::overload_cast<const Expr&, const Expr&>(&Builder::store))
      .def("atomic",
           [](Builder& b, Name op, const Expr& element, const Expr& value, Name order,
              bool previous) {
             const auto ordering = enumerator<MemoryOrder>(
                 order, {"relaxed", "acquire", "release", "acq_rel", "seq_cst"});
             return if_defined(b.atomic(atomic_named(op), element, value, ordering, previous));
           })
      .def("exchange",
           [](Builder& b, Name mode, const Expr& value, const Expr& lane, int width,
              const Expr& members) {
             return b.exchange(enumerator<Exchange>(mode, {"index", "xor", "up", "down", "ballot"}),
                               value, lane, width, members);
           })
      .def("barrier", &Builder::barrier)
      .def("grid_barrier", &Builder::grid_barrier)
      .def("thread_return", &Builder::thread_return)
      .def("issue", issue)
      .def("break_loop", &Builder::break_loop)
      .def("continue_loop", &Builder::continue_loop)
      .def("print", &Builder::print)
      .def("require", &Builder::require)
      .def(
          "call_extern",
          [](Builder& b, Name function, const Indices& arguments,
             const std::optional<std::string>& result) {
            const auto type = result ? std::optional(type_named(*result)) : std::nullopt;
            return if_defined(b.call_extern(function, arguments, type));
          },
          nb::arg(), nb::arg(), nb::arg().none());
}

void bind_tile_operations(BuilderClass& builder) {
  builder
      .def(
          "copy",
          [](Builder& b, const Slice& source, const Slice& destination, Name path,
             MaybeExpr barrier, Name eviction) {
            b.copy(source, destination,
                   {.path = enumerator<CopyPath>(path, {"any", "no_tma", "async", "tma"}),
                    .barrier = barrier.value_or(Expr()),
                    .eviction = enumerator<Eviction>(
                        eviction, {"evict_normal", "evict_first", "evict_last"})});
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg() = "evict_normal")
      .def("merge",
           [](Builder& b, Name op, const Slice& source, const Slice& destination) {
             b.copy(source, destination, {atomic_named(op)});
           })
      .def("fill", &Builder::fill)
      .def(
          "gemm",
          [](Builder& builder, const Slice& a, const Slice& b, const Slice& c, bool transpose_a,
             bool transpose_b, const Expr& clear, Name policy, bool self_timed,
             const std::optional<Slice>& metadata, bool transpose_metadata) {
            const auto warps = enumerator<WarpPolicy>(policy, {"Square", "FullRow", "FullCol"});
            builder.gemm(
                a, b, c,
                {transpose_a, transpose_b, clear, warps, self_timed, metadata, transpose_metadata});
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
          nb::arg().none(), nb::arg())
      .def("reduce",
           [](Builder& b, Name op, const Slice& source, const Slice& destination, int axis,
              bool clear, bool absolute, bool propagate_nan) {
             b.reduce(combiner_named(op), source, destination,
                      {axis, clear, absolute, propagate_nan});
           })
      .def("scan",
           [](Builder& b, Name op, const Slice& source, const Slice& destination, int axis,
              bool reverse) { b.scan(combiner_named(op), source, destination, axis, reverse); })
      .def("print_tile", &Builder::print_tile);
}

}  // namespace

void bind_builder(nb::module_& module) {
  nb::class_<Function>(module, "Function")
      .def_ro("name", &Function::name)
      .def_prop_ro("kernel_count", [](const Function& self) { return self.kernels.size(); })
      .def("with_plans",
           [](Function function, const std::vector<Plan>& plans) {
             for (Kernel& kernel : function.kernels)
               kernel.plan = kernel.plan.with(plans.at(kernel.origin));
             return function;
           })
      .def("with_prelude",
           [](Function function, Name old, Name text) {
             // The kernels share one source, which has their imports in order.
             if (!function.kernels.empty())
               function.kernels[0].imported_source.replace(0, old.size(), text);
             return function;
           })
      .def_prop_ro(
          "parameters",
          [](const Function& function) {
            nb::list parameters;
            for (const auto& [tensor, scalar] : function.parameters) {
              parameters.append(tensor ? nb::cast(BufferHandle{tensor}) : nb::cast(scalar));
            }
            return parameters;
          })
      .def("work",
           [](const Function& function) {
             const Work work = count_work(function);
             return nb::make_tuple(work.operations, work.tensor_bytes);
           })
      .def("__str__", [](const Function& function) { return to_string(function); });

  module.def("matrix_instruction", matrix_instruction);
  BuilderClass builder(module, "Builder");
  bind_declarations(builder);
  bind_blocks(builder);
  bind_statements(builder);
  bind_tile_operations(builder);
}

}  // namespace smalti::python
