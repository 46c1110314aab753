#include "runtime/cuda_executable.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "arch/instruction.h"
#include "ir/walk.h"
#include "runtime/gpu_launch.h"
#include "runtime/ptxas_log.h"

namespace smalti {
namespace {

/// The CUtensorMapDataType that moves and adds elements of `type`.
int map_element_type(DataType type) {
  if (type == kInt32) return 3;
  if (type == kInt64) return 4;  // As unsigned: TMA adds no signed 64-bit integers.
  if (type == kFloat16) return 6;
  if (type == kFloat32) return 7;
  if (type == kFloat64) return 8;
  if (type == kBFloat16) return 9;
  return type.bytes() == 8 ? 4 : std::countr_zero(static_cast<unsigned>(type.bytes()));
}

MapFormat format_of(const TensorMap& map, const Kernel& kernel) {
  const bool is_stored = contains(kernel.body, [&](const Stmt& stmt) {
    const auto* issue = stmt.as<Issue>();
    if (const auto* call = stmt.as<Extern>()) {
      return std::ranges::any_of(call->arguments,
                                 [&](const Expr& each) { return each->buffer == map.handle; });
    }
    if (issue == nullptr) return false;
    const Meaning meaning = issue->instruction->meaning;
    return (meaning == Meaning::TensorStore || meaning == Meaning::TensorAdd) &&
           storage_of(issue->operands[1]->buffer) == map.handle;
  });
  const DataType type = map.tensor->type;
  return {map.tensor->name,  map_element_type(type),
          type.bytes(),      {map.box.begin(), map.box.end()},
          map.swizzle_bytes, is_stored};
}

/// Where in a Call a kernel's parameters are.
struct Places {
  std::vector<size_t> tensors;
  std::vector<size_t> mapped;                  ///< The tensor of each map.
  std::vector<std::optional<size_t>> scalars;  ///< Nothing for the count of processors.

  Places(const Launch& launch, const GpuLaunch& plan) {
    for (const Buffer& tensor : launch.tensors) tensors.push_back(plan.tensor_index(tensor));
    for (const TensorMap& map : launch.tensor_maps) mapped.push_back(plan.tensor_index(map.tensor));
    for (const Expr& scalar : launch.scalars) scalars.push_back(plan.scalar_index(scalar));
  }
};

/// What a thread last worked out for a launch. It holds for any call with the same device and
/// scalars, and tensors that are aligned alike.
struct Prepared {
  uint64_t launch = 0;  ///< A serial number; 0 while the rest is not valid.
  Call call;
  std::optional<GpuLaunch::Grid> grid;
  std::vector<TensorMapValue> values;
  std::vector<CudaDriver::EncodedMap> maps;
  uint64_t processors = 0;
  /// The kernel's parameters, which point into the members above.
  std::vector<const void*> arguments;

  void point_arguments(const Places& places) {
    arguments.clear();
    for (const size_t place : places.tensors)
      arguments.push_back(static_cast<const void*>(&call.tensors[place]));
    for (const CudaDriver::EncodedMap& map : maps) arguments.push_back(&map);
    // A scalar of any width is the low bytes of its 64 bits.
    static_assert(std::endian::native == std::endian::little);
    for (const std::optional<size_t>& place : places.scalars)
      arguments.push_back(place ? &call.scalars[*place].bits : &processors);
  }

  bool suits(const Call& other) const {
    constexpr uintptr_t kLargestAlignment = 16;
    const auto offset = [](void* data) {
      return data == nullptr ? kLargestAlignment
                             : reinterpret_cast<uintptr_t>(data) % kLargestAlignment;
    };
    return call.device == other.device &&
           std::ranges::equal(call.scalars, other.scalars, {}, &Scalar::bits, &Scalar::bits) &&
           std::ranges::equal(call.tensors, other.tensors, {}, offset, offset);
  }
};

uint64_t take_serial_numbers(size_t count) {
  static std::atomic<uint64_t> next{1};
  return next.fetch_add(count);
}

class CudaExecutable final : public Executable {
 public:
  CudaExecutable(Function lowered, std::string source, const std::string& architecture,
                 const CudaBinary& binary)
      : function_(std::move(lowered)),
        source_(std::move(source)),
        log_(binary.log),
        module_(cuda_code(function_, binary, architecture), [this](const std::string& present) {
          return compile_kernels(function_, source_, present).cubin;
        }) {
    for (const Kernel& kernel : function_.kernels)
      places_.emplace_back(kernel.launch, launches_.emplace_back(function_, kernel));
  }

  void run(const Call& call) const override {
    if (!suits_driver_) {
      require_driver_for_nvrtc();
      suits_driver_ = true;
    }
    const CudaModule::Loaded& loaded = module_.on(call.device);
    const CudaContextScope scope(loaded.context);
    for (size_t i = 0; i < launches_.size(); ++i) {
      Prepared& prepared = prepare(i, loaded, call);
      if (prepared.grid)
        module_.launch(loaded, i, *prepared.grid, prepared.arguments.data(), call.stream);
    }
  }

  std::string source() const override { return source_; }

  std::vector<Note> notes() const override {
    std::vector<Note> notes = function_.notes;
    for (Note& note : notes_from_ptxas(function_, log_)) notes.push_back(std::move(note));
    return notes;
  }

 private:
  /// The driver copies the arguments during a launch, so the next one may reuse their memory.
  Prepared& prepare(size_t index, const CudaModule::Loaded& loaded, const Call& call) const {
    constexpr size_t kRemembered = 64;
    thread_local std::vector<Prepared> recent(kRemembered);
    const GpuLaunch& plan = launches_[index];
    const Places& places = places_[index];
    const uint64_t serial = first_serial_ + index;
    Prepared& last = recent[serial % kRemembered];
    const bool is_known =
        std::exchange(last.launch, 0) == serial && !plan.depends_on_addresses() && last.suits(call);
    if (is_known) {
      std::ranges::copy(call.tensors, last.call.tensors.begin());
    } else {
      last.call = call;
      last.grid = plan.grid(call, loaded.processors);
      last.values.resize(last.grid ? places.mapped.size() : 0);
      last.maps.resize(last.values.size());
      last.processors = loaded.processors;
      last.point_arguments(places);
    }
    for (size_t i = 0; i < last.values.size(); ++i) {
      TensorMapValue& value = last.values[i];
      if (is_known) {
        void* const data = call.tensors[places.mapped[i]];
        if (value.data == data || value.data == nullptr) continue;  // Null is an empty tensor.
        value.data = data;
      } else {
        value = plan.tensor_map(i, call);
      }
      CudaModule::encode(loaded, module_.code().kernels[index].maps[i], value, last.maps[i]);
    }
    last.launch = serial;
    return last;
  }

  Function function_;
  std::string source_;
  std::string log_;
  CudaModule module_;
  std::vector<GpuLaunch> launches_;
  std::vector<Places> places_;
  mutable std::atomic<bool> suits_driver_{false};
  uint64_t first_serial_ = take_serial_numbers(function_.kernels.size());
};

}  // namespace

CudaBinary compile_kernels(const Function& lowered, std::string source,
                           const std::string& architecture) {
  bool imports = false;
  bool has_maps = false;
  for (const Kernel& kernel : lowered.kernels) {
    imports =
        imports || !kernel.imported_source.empty() ||
        contains(kernel.body, [](const Stmt& stmt) { return stmt.kind() == StmtKind::Extern; });
    has_maps = has_maps || !kernel.launch.tensor_maps.empty();
  }
  if (has_maps) {
    source += fmt::format("\nextern \"C\" {{ __device__ __align__(128) char {}[{}] = {{}}; }}\n",
                          kStandInName, kStandInBytes);
  }
  try {
    return compile_cuda(source, architecture, imports);
  } catch (const CompileError& error) {
    if (!imports) internal_error(error.cause(), lowered.location);
    const bool is_foreign = error.cause().find("tl_templates/") != std::string::npos ||
                            error.cause().find("<cute/") != std::string::npos;
    throw CompileError(
        lowered.location, error.cause(),
        is_foreign ? "TileLang's C++ templates and CuTe are not there. Write that part with "
                     "T.gemm and T.copy, or in plain CUDA."
                   : "Check the imported source, and the arguments of each T.call_extern.");
  }
}

CudaCode cuda_code(const Function& lowered, const CudaBinary& binary,
                   const std::string& architecture) {
  CudaCode code{lowered.name, architecture, binary.cubin,
                architecture.ends_with('a') ? "" : binary.ptx};
  for (const Kernel& kernel : lowered.kernels) {
    const Launch& launch = kernel.launch;
    code.kernels.push_back({kernel.name, static_cast<uint32_t>(kernel.threads),
                            static_cast<uint32_t>(launch.shared_bytes),
                            static_cast<uint32_t>(launch.cluster), launch.starts_early});
    code.kernels.back().is_cooperative = contains(kernel.body, [](const Stmt& stmt) {
      return stmt.kind() == StmtKind::Extern && stmt.as<Extern>()->function == kMeetGrid;
    });
    for (const TensorMap& map : launch.tensor_maps)
      code.kernels.back().maps.push_back(format_of(map, kernel));
  }
  return code;
}

std::unique_ptr<Executable> load_cuda(const Function& lowered, const std::string& source,
                                      const std::string& architecture) {
  return std::make_unique<CudaExecutable>(lowered, source, architecture,
                                          compile_kernels(lowered, source, architecture));
}

}  // namespace smalti
