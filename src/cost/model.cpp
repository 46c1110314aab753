#include "cost/model.h"

#include <algorithm>

#include "cost/coefficients.h"

namespace smalti::cost {
namespace {

std::string peak_name(DataType type) {
  if (type.bits == 8) return type.is_float() ? "float8" : "int8";
  return type.name();
}

/// The maker's figure for a type, as a core's multiply-adds a cycle; 0 if there is none.
double stated_rate(const Machine& machine, DataType type, double hertz) {
  const auto peak = machine.peaks.find(peak_name(type));
  return peak == machine.peaks.end() ? 0 : peak->second / 2 / machine.cores / hertz;
}

std::vector<Multiplier> from_table(const Machine& machine, const CompileOptions& options,
                                   double hertz) {
  std::vector<Multiplier> found;
  std::vector<Handle<Instruction>> entries = instruction_table();
  std::erase_if(entries, [](const Handle<Instruction>& entry) { return entry->is_sparse; });
  entries.insert(entries.end(), machine.added.begin(), machine.added.end());
  for (const Handle<Instruction>& entry : entries) {
    const bool is_async = entry->meaning == Meaning::AsyncMultiplyAccumulate;
    if (is_async ? !options.warpgroup_matrices || entry->space[1] != 8
                 : entry->meaning != Meaning::MultiplyAccumulate)
      continue;
    if (!machine.has(entry->feature) || (entry->approximate && !options.fast_math)) continue;
    const std::vector<Operand>& operands = entry->operands;
    // The four warps of a warpgroup each keep one unit busy.
    const int units = machine.unit_count(entry->unit);
    double rate =
        static_cast<double>(product(entry->space)) * units / (is_async ? 4 : 1) / entry->interval;
    if (const double stated = stated_rate(machine, operands[1].type, hertz); stated > 0)
      rate = std::min(rate, stated);
    const Shape& space = entry->space;
    found.push_back({operands[0].type,
                     operands[1].type,
                     operands[2].type,
                     {space[0], space[1], space[2]},
                     rate,
                     is_async});
  }
  return found;
}

std::vector<Multiplier> from_peaks(const Machine& machine, double hertz) {
  const Shape shape = machine.matrix_shape.empty() ? Shape{16, 16, 16} : machine.matrix_shape;
  std::vector<Multiplier> found;
  for (const DataType type :
       {kFloat64, kFloat32, kFloat16, kBFloat16, kFloat8E4M3, kFloat8E5M2, kInt8}) {
    const double rate = stated_rate(machine, type, hertz);
    const DataType sum = type == kFloat64 ? kFloat64 : type.is_float() ? kFloat32 : kInt32;
    const int64_t depth = std::max<int64_t>(shape[2] * 16 / type.bits, 1);
    if (rate > 0) found.push_back({sum, type, type, {shape[0], shape[1], depth}, rate});
  }
  return found;
}

}  // namespace

std::string_view limit_name(Limit limit, MachineKind kind) {
  constexpr std::array<std::string_view, kLimits> kOnGpu{
      "tensor cores", "arithmetic", "shared memory", "L2", "DRAM", "latency", "launch"};
  constexpr std::array<std::string_view, kLimits> kOnCpu{"products", "arithmetic", "L2",    "L3",
                                                         "DRAM",     "latency",    "launch"};
  return (kind == MachineKind::Gpu ? kOnGpu : kOnCpu)[static_cast<size_t>(limit)];
}

Limit Estimate::bound() const {
  return static_cast<Limit>(std::max_element(limits.begin(), limits.end()) - limits.begin());
}

void Estimate::add(const Estimate& next) {
  if (!obstacle.empty()) return;
  Estimate other = next;
  if (next.seconds > longest_ || !next.obstacle.empty()) {
    std::swap(*this, other);
    longest_ = next.seconds;
  }
  seconds += other.seconds;
  dram_bytes += other.dram_bytes;
  block_bytes += other.block_bytes;
  near_bytes += other.near_bytes;
  for (size_t i = 0; i < kLimits; ++i) limits[i] += other.limits[i];
}

Model::Model(Machine machine, const CompileOptions& options)
    : machine_(std::move(machine)), options_(options) {
  if (machine_.kind == MachineKind::Mesh) {
    throw CompileError({}, machine_.name + " is a mesh, and this model is of GPUs and CPUs",
                       "Rank its plans with smalti.mesh.plan.");
  }
  coefficients_ = std::make_shared<Coefficients>(coefficients_of(machine_));
  multipliers_ = machine_.has_back_end() ? from_table(machine_, options_, hertz())
                                         : from_peaks(machine_, hertz());
}

Model Model::with(const std::map<std::string, double>& constants, bool has_warm_cache) const {
  Model changed = *this;
  for (const auto& [name, value] : constants) changed.machine_.constants[name] = value;
  changed.coefficients_ = std::make_shared<Coefficients>(coefficients_of(changed.machine_));
  changed.has_warm_cache_ = has_warm_cache;
  return changed;
}

double Model::hertz() const {
  if (machine_.hertz > 0) return machine_.hertz;
  return machine_.kind == MachineKind::Gpu ? 1.5e9 : 3e9;
}

bool Model::has_matrix_unit(DataType operand, DataType sum) const {
  const DataType wide = sum.is_narrow_float() ? kFloat32 : sum;
  return machine_.kind == MachineKind::Gpu &&
         std::any_of(multipliers_.begin(), multipliers_.end(), [&](const Multiplier& each) {
           return each.a == operand && each.b == operand && each.sum == wide;
         });
}

}  // namespace smalti::cost
