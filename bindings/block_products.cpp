// The low-bit product as a part of a kernel that Python traces.
#include "bindings.h"
#include "carver/quant_tiles.h"
#include "carver/resident_tiles.h"
#include "driver/targets.h"
#include "ir/builder.h"
#include "language/trace.h"

namespace smalti::python {
namespace {

namespace T = v1::language;
using programs::QuantKind;
using programs::ResidentProduct;
using T::detail::Access;

std::optional<Shape> tiles_for(const Target& target, const QuantKind& kind, const Shape& sizes) {
  const auto tiles =
      carver::resident_tiles(target.machine, kind, {sizes.at(0), sizes.at(1), sizes.at(2)});
  return tiles ? std::optional(carver::numbers_of(*tiles)) : std::nullopt;
}

void declare(ResidentProduct* self, Builder& builder, const QuantKind& kind, const Shape& tiles,
             int64_t units, int64_t columns) {
  record_into(builder, [&] {
    new (self) ResidentProduct(kind, carver::quant_tiles_from(tiles), units, columns);
  });
}

std::vector<BufferHandle> parameters(const ResidentProduct& product) {
  std::vector<BufferHandle> all;
  for (const T::Buffer& each : product.weight().all()) all.push_back({Access::of(each)});
  return all;
}

void hold(ResidentProduct& product, Builder& builder, const BufferHandle& x) {
  record_into(builder, [&] { product.hold(Access::buffer(x.buffer)); });
}

BufferHandle multiply(const ResidentProduct& product, Builder& builder, const Indices& units) {
  T::Buffer sums;
  record_into(builder, [&] { sums = product.multiply(T::detail::wrap_all(units)); });
  return {Access::of(sums)};
}

}  // namespace

void bind_block_products(nb::module_& module) {
  nb::class_<QuantKind>(module, "QuantKind").def_prop_ro("code", [](const QuantKind& kind) {
    return carver::code_of(kind);
  });
  nb::class_<ResidentProduct>(module, "ResidentProduct")
      .def("__init__", declare)
      .def_static("tiles_for", tiles_for)
      .def_prop_ro("parameters", parameters)
      .def("hold", hold)
      .def("multiply", multiply);
}

}  // namespace smalti::python
