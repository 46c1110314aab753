#include "mesh/emit/core_sources.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "ir/printer.h"
#include "mesh/emit/compute_sources.h"

namespace smalti::mesh {
namespace {

using Kind = Step::Kind;

constexpr int kFirstTensorArgument = 3;

/// Prints one of a core's three programs.
class KernelPrinter : KernelText {
 public:
  KernelPrinter(const Program& program, const Buffers& buffers, Role role)
      : KernelText(program, buffers), flow_(*program.flow), setting_(*flow_.setting), role_(role) {}

  std::string print() {
    const bool computes = role_ == Role::Compute;
    line("using namespace smalti;");
    arguments();
    print(program.roles[static_cast<size_t>(role_)]);
    if (!computes) line("finish();");
    if (!computes) line("noc_async_atomic_barrier();");
    return fmt::format(
        "// The {} kernel of {}, planned by Smalti for {}.\n#include \"{}.h\"\n\n{}void "
        "kernel_main() {{\n{}}}\n",
        kRoleNames[static_cast<size_t>(role_)], to_comment(setting_.function.name),
        to_comment(setting_.machine.name), computes ? "units" : "transfers", calls_.routines(),
        out);
  }

 private:
  void arguments() {
    const auto take = [&](const Expr& scalar, int number) {
      line("[[maybe_unused]] const auto {} = get_arg_val<{}>({});", names.of(scalar),
           scalar.type().is_float() ? "uint32_t" : "int32_t", number);
    };
    take(program.column, 0);
    take(program.row, 1);
    int number = kFirstTensorArgument;
    for (const auto& [tensor, pages] : setting_.pages) {
      const auto moves = [&, &tensor = tensor](const Transfer& transfer) {
        return !transfer.peer.defined() && transfer.region.buffer() == tensor &&
               role_ == (transfer.is_store ? Role::Writer : Role::Reader);
      };
      if (std::ranges::any_of(flow_.transfers, moves)) {
        const Format format = setting_.formats.at(tensor);
        line("const Tensor<{}, {}> {}(get_arg_val<uint32_t>({}));", pages.page_bytes(format),
             format.square_bytes(), names.of(tensor), number);
      }
      ++number;
    }
    for (const Expr& scalar : open_scalars(setting_)) take(scalar, number++);
    // The tables follow the semaphores.
    int64_t offset = 16 * int64_t{program.semaphores};
    for (const Table& table : setting_.tables) {
      line("[[maybe_unused]] const auto {} = table_at(get_arg_val<uint32_t>(2) + {});",
           names.of(table.words), offset);
      offset += 4 * product(table.shape);
    }
    if (role_ == Role::Compute) return line("Units units({});", buffers.token());
    line("[[maybe_unused]] const Cores cores{{{}, {}}};", number, program.used[0]);
    for (int semaphore = 0; semaphore < program.semaphores; ++semaphore) {
      line("[[maybe_unused]] Semaphore semaphore{}(get_arg_val<uint32_t>(2) + {});", semaphore,
           16 * semaphore);
    }
  }

  int64_t entry_squares(int buffer) const {
    return program.buffers[buffer].parts * flow_.tilings.at(flow_.transfers[buffer].tile).count;
  }

  /// An int32. One that a table may take past 32 bits stays outside the tensor, and does not wrap.
  std::string position(const Expr& expr) {
    if (!setting_.tables.used_by(expr)) return simple(cast(kInt32, expr));
    return fmt::format("saturated({})", index(widen(Analyzer().simplify(expr))));
  }

  /// Where a loop over a region's pages is.
  struct Cursor {
    Expr page = 0;
    Expr inside = bool_constant(true);
    Expr row;  ///< Of a store by rows: the square's first in the tile.
  };

  void move_page(const Step& step, const Cursor& at) {
    const Buffer& tensor = step.region.buffer();
    const Tiling& pages = setting_.pages.at(tensor);
    if (at.row.defined()) {
      const int axis = pages.axes[0];
      const Expr rows = step.rows.defined() ? step.rows : step.region.extents[axis];
      line("{}.write_rows({}, {}, square, {{{}, {}, {}, {}{}}});", names.of(tensor),
           index(at.inside), index(at.page), position(step.region.origin.arg(axis) + at.row),
           simple(rows - at.row), pages.shape[axis], pages.strides[axis],
           step.first_row.defined() ? ", " + simple(step.first_row - at.row) : "");
    } else {
      line("{}.{}({}, {}, square);", names.of(tensor), step.kind == Kind::Read ? "read" : "write",
           index(at.inside), index(at.page));
    }
    line("square += {};", setting_.formats.at(tensor).square_bytes());
  }

  /// Visits the pages of a region in the order of the tile's squares.
  void move_pages(const Step& step, size_t axis, Cursor at) {
    const Tiling& pages = setting_.pages.at(step.region.buffer());
    if (axis == pages.shape.size()) return move_page(step, at);
    const bool by_rows =
        flow_.transfers[step.buffer].by_rows && static_cast<int>(axis) == pages.axes[0];
    const int64_t count = step.region.extents[axis] / pages.sides[axis];
    const Expr number = variable("page");
    const auto rest = [&] { move_pages(step, axis + 1, at); };
    if (by_rows && step.kind == Kind::Write) {
      at.row = number * kSide;
      return loop(number, count, rest);
    }
    at.page = at.page + number * pages.strides[axis];
    at.inside = at.inside && number >= 0 && number < pages.squares_on(axis);
    const std::string first = position(step.region.origin.arg(axis) / pages.sides[axis]);
    const std::string name = names.of(number);
    if (count > 1 || by_rows) {
      return nested(fmt::format("for (int32_t {0} = {1}, end = {0} + {2}; {0} < end; ++{0})", name,
                                first, count + (by_rows ? 1 : 0)),
                    rest);
    }
    line("const int32_t {} = {};", name, first);
    rest();
  }

  std::string spare_of(const Transfer& transfer) {
    const Buffers::Place& place = buffers.place(transfer.spare);
    return fmt::format("get_write_ptr({}) + {}", place.buffer,
                       simple(place.first * flow_.formats.at(transfer.spare).square_bytes()));
  }

  std::string destination(const Step& step, const std::string& address) {
    if (step.kind == Kind::Signal || (step.kind == Kind::Send && step.buffer != step.target)) {
      return fmt::format("cores.at({}, {}, {})", index(step.cores[0]), index(step.cores[1]),
                         address);
    }
    return fmt::format("cores.within({}, {}, {}, {}, {})", index(step.cores[0]),
                       index(step.cores[1]), index(step.cores[2]), index(step.cores[3]), address);
  }

  std::string others(const Step& step) {
    return simple((step.cores[2] - step.cores[0] + 1) * (step.cores[3] - step.cores[1] + 1) - 1);
  }

  void print_transfer(const Step& step) {
    const Transfer& transfer = flow_.transfers[step.buffer];
    const int64_t squares = entry_squares(step.buffer);
    const std::string pointer =
        fmt::format("get_{}_ptr({})", transfer.is_store ? "read" : "write", step.buffer);
    const int64_t bytes = squares * flow_.formats.at(transfer.tile).square_bytes();
    const auto part = [&] {
      return fmt::format("{} + {}", pointer,
                         simple((transfer.is_store ? 0 : step.value) * transfer.tile_bytes));
    };
    location = transfer.location;
    switch (step.kind) {
      case Kind::Reserve:
        return line("cb_reserve_back({}, {});  // {}", step.buffer, squares,
                    to_comment(transfer.tile->name));
      case Kind::Push:
        return line("cb_push_back({}, {});", step.buffer, squares);
      case Kind::Wait:
        return line("cb_wait_front({}, {});  // {}", step.buffer, simple(step.value * squares),
                    to_comment(transfer.tile->name));
      case Kind::Pop:
        return line("cb_pop_front({}, {});", step.buffer, squares);
      case Kind::Send:
        if (step.buffer == step.target) {
          return line("noc_async_write_multicast({}, {}, {}, {});", pointer,
                      destination(step, pointer), bytes, others(step));
        }
        // A partial result's buffer has one entry, which is at the same address on every core.
        return line("noc_async_write({}, {}, {});", pointer,
                    destination(step, fmt::format("get_write_ptr({})", step.target)), bytes);
      case Kind::Shift: {
        const Tiling& tiling = flow_.tilings.at(transfer.tile);
        const int64_t rows = tiling.squares_on(tiling.axes[0]);
        const int64_t columns = tiling.squares_on(tiling.axes[1]);
        const int axis = setting_.pages.at(step.region.buffer()).axes[0];
        return line("{}.shift({}, {}, {}, {}, {}, {});", names.of(step.region.buffer()),
                    spare_of(transfer), part(), position(step.region.origin.arg(axis) % kSide),
                    tiling.count / rows / columns, rows, columns);
      }
      default:
        return nested("", [&] {
          line("uint32_t square = {};", transfer.spare ? spare_of(transfer) : part());
          move_pages(step, 0, {});
        });
    }
  }

  void print(const Steps& steps) {
    for (const Step& step : steps) {
      const std::string semaphore = fmt::format("semaphore{}", step.semaphore);
      if (step.kind == Kind::Loop) {
        loop(step.variable, step.value, [&] { print(step.body); });
      } else if (step.kind == Kind::When) {
        nested(fmt::format("if ({})", index(step.value)), [&] { print(step.body); });
      } else if (step.kind == Kind::Let) {
        nested("", [&] {
          line("[[maybe_unused]] const int32_t {} = {};", names.of(step.variable),
               index(step.value));
          print(step.body);
        });
      } else if (step.kind == Kind::Finish) {
        line("finish();");
      } else if (step.kind == Kind::Signal) {
        line("noc_semaphore_inc({}, 1);", destination(step, semaphore + ".address()"));
      } else if (step.kind == Kind::Announce) {
        line("{}.announce({}, {});", semaphore, destination(step, semaphore + ".address()"),
             others(step));
      } else if (step.kind == Kind::Await) {
        line("{}.await({});", semaphore, index(step.value));
      } else if (step.kind == Kind::Compute) {
        for (const Stmt& stmt : step.task->statement) {
          location = stmt.location();
          if (location) line("// {}", to_comment(smalti::to_string(location)));
        }
        calls_.print(step.task->schedule.calls);
      } else {
        print_transfer(step);
      }
    }
  }

  const Dataflow& flow_;
  const Setting& setting_;
  Role role_;
  CallPrinter calls_{*this};
};

}  // namespace

std::vector<Expr> open_scalars(const Setting& setting) {
  std::vector<Expr> scalars;
  for (const Parameter& parameter : setting.function.parameters) {
    if (parameter.tensor || setting.values.contains(parameter.scalar)) continue;
    if (parameter.scalar.type() != kFloat32 && parameter.scalar.type() != kInt32) {
      refuse_to_emit(setting.function.location,
                     parameter.scalar->name + " is a " + parameter.scalar.type().name(),
                     "A scalar parameter is a float32 or an int32.");
    }
    scalars.push_back(parameter.scalar);
  }
  return scalars;
}

CoreSources core_sources(const Program& program) {
  const Buffers buffers(program);
  CoreSources sources{.buffer_table = buffers.table()};
  for (const Role role : {Role::Reader, Role::Compute, Role::Writer})
    sources.kernels[role] = KernelPrinter(program, buffers, role).print();
  return sources;
}

}  // namespace smalti::mesh
