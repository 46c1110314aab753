#include "tensors.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>

#include "cpu_graphs.h"
#include "dlpack.h"
#include "runtime/cuda_driver.h"
#include "runtime/thread_pool.h"

namespace smalti::python {
namespace {

// What is kept here is guarded by the GIL, and never released: it may outlive the interpreter.

/// How the objects of one Python type are read.
struct Reader {
  nb::handle type;
  bool is_numpy = false;
  bool is_immutable = false;
  TorchKind torch_kind = TorchKind::Foreign;
  const dlpack::ExchangeApi* api = nullptr;
  nb::handle is_negated;  ///< PyTorch's method that tells of a sign which the memory does not show.
  nb::handle storage_offset;  ///< Another of its methods.
};

const dlpack::ExchangeApi* exchange_api(nb::handle type) {
  constexpr const char* kName = "dlpack_exchange_api";
  nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* api =
      static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.release().ptr(), kName));
  while (api != nullptr && api->major != dlpack::kMajorVersion) api = api->previous;
  return api != nullptr && api->borrow != nullptr ? api : nullptr;
}

const Reader& find_reader(nb::handle type) {
  static auto& readers = *new std::deque<Reader>;
  for (const Reader& reader : readers) {
    if (reader.type.is(type)) return reader;
  }
  const nb::object traits = framework_function("traits_of")(type);
  const auto has = [&](const char* trait) { return nb::cast<bool>(traits.attr(trait)); };
  Reader reader{type.inc_ref(), has("is_numpy"), has("is_immutable")};
  if (has("is_torch")) {
    reader.torch_kind = has("is_wrapper") ? TorchKind::Wrapper : TorchKind::Plain;
    reader.is_negated = nb::getattr(type, "is_neg").release();
    reader.storage_offset = nb::getattr(type, "storage_offset").release();
  }
  if (!has("needs_export")) reader.api = exchange_api(type);
  return readers.emplace_back(reader);
}

const Reader& reader_of(nb::handle object) {
  // Two, since a call's tensors alternate with its scalars or None.
  static std::array<const Reader*, 2> latest{};
  const nb::handle type = object.type();
  for (const Reader* reader : latest) {
    if (reader != nullptr && reader->type.is(type)) return *reader;
  }
  const Reader& found = find_reader(type);
  latest = {&found, latest[0]};
  return found;
}

[[noreturn]] void refuse_type(nb::handle object) {
  const nb::object type = nb::getattr(object, "dtype", nb::str("a type"));
  throw ArgumentError(std::string("holds ") + nb::str(type).c_str() + ", which no kernel takes");
}

void set_rank(TensorView& view, int rank) {
  if (rank > kMaxRank) throw ArgumentError("has " + std::to_string(rank) + " axes");
  view.rank = rank;
}

DataType numpy_type(nb::handle array) {
  constexpr size_t kRemembered = 64;
  static auto& known = *new std::vector<std::pair<nb::handle, DataType>>;
  static const nb::handle attribute(PyUnicode_InternFromString("dtype"));
  nb::object dtype = nb::getattr(array, attribute);
  for (const auto& [seen, type] : known) {
    if (seen.is(dtype)) return type;
  }
  // The name of a byte-swapped type does not parse. ml_dtypes' float8_e4m3 has infinities, unlike
  // the type that kernels call so.
  const std::string name = nb::str(dtype).c_str();
  const auto type = DataType::parse(name);
  if (!type || type->name() != name) refuse_type(array);
  if (type->is_packed()) {
    throw ArgumentError("holds one " + name + " in each byte: pack it with smalti.quant.pack");
  }
  if (known.size() < kRemembered) known.emplace_back(dtype.release(), *type);
  return *type;
}

// Through the buffer protocol, without a format: ml_dtypes' types have none, and no DLPack code.
void read_numpy(nb::handle array, TensorView& view) {
  view.type = numpy_type(array);
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_STRIDES) != 0) throw nb::python_error();
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&buffer, PyBuffer_Release);
  view.data = buffer.buf;
  view.device = {};
  view.read_only = buffer.readonly != 0;
  set_rank(view, buffer.ndim);
  for (int axis = 0; axis < view.rank; ++axis) {
    view.shape[axis] = buffer.shape[axis];
    view.strides[axis] = buffer.strides[axis] / buffer.itemsize;
    if (view.strides[axis] * buffer.itemsize != buffer.strides[axis] && view.shape[axis] > 1) {
      throw ArgumentError("has a stride that is no whole number of elements: pass a copy");
    }
  }
}

std::optional<DataType> dlpack_type(const dlpack::Tensor& tensor) {
  // PyTorch's float4_e2m1fn_x2: the bytes of a packed tensor.
  if (tensor.code == dlpack::kFloat4E2M1 && tensor.lanes == 2) return kUInt8;
  if (tensor.lanes != 1 || tensor.bits < 8 || tensor.bits > 64) return std::nullopt;
  switch (tensor.code) {
    case dlpack::kInt:
      return DataType::integer(tensor.bits);
    case dlpack::kUInt:
      return DataType::unsigned_integer(tensor.bits);
    case dlpack::kFloat:
      for (const DataType type : {kFloat16, kFloat32, kFloat64}) {
        if (type.bits == tensor.bits) return type;
      }
      return std::nullopt;
    case dlpack::kBFloat:
      return kBFloat16;
    case dlpack::kBool:
      return kBool;
    case dlpack::kFloat8E4M3Fn:
      return kFloat8E4M3;
    case dlpack::kFloat8E5M2:
      return kFloat8E5M2;
    case dlpack::kFloat8E3M4:
      return DataType::parse("float8_e3m4");
    case dlpack::kFloat8E8M0:
      return kFloat8E8M0;
    default:
      return std::nullopt;
  }
}

void read_dlpack(nb::handle object, const dlpack::Tensor& tensor, TensorView& view) {
  const auto type = dlpack_type(tensor);
  if (!type) refuse_type(object);
  view.type = *type;
  view.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  view.device = {};
  view.read_only = false;
  if (tensor.device_type == dlpack::kCuda || tensor.device_type == dlpack::kCudaManaged) {
    view.device = {DeviceKind::Cuda, tensor.device_id};
  } else if (tensor.device_type != dlpack::kCpu && tensor.device_type != dlpack::kCudaHost) {
    throw ArgumentError("is on a device that is neither a CPU nor a CUDA GPU");
  }
  set_rank(view, tensor.rank);
  int64_t dense = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = tensor.shape[axis];
    view.strides[axis] = tensor.strides != nullptr ? tensor.strides[axis] : dense;
    dense *= tensor.shape[axis];
  }
}

/// The capsule is never marked as used, so dropping it releases the tensor.
nb::object read_capsule(nb::handle object, TensorView& view) {
  static const nb::handle export_tensor = framework_function("export_tensor");
  nb::object capsule = export_tensor(object);
  if (capsule.is_none()) {
    throw ArgumentError(std::string("is a ") + nb::inst_name(object).c_str() +
                        ", and the kernel takes a NumPy, PyTorch or DLPack tensor");
  }
  const char* name = PyCapsule_GetName(capsule.ptr());
  const void* contents = name != nullptr ? PyCapsule_GetPointer(capsule.ptr(), name) : nullptr;
  const auto* versioned = static_cast<const dlpack::VersionedTensor*>(contents);
  if (contents != nullptr && std::strcmp(name, "dltensor") == 0) {
    read_dlpack(object, *static_cast<const dlpack::Tensor*>(contents), view);
  } else if (contents != nullptr && std::strcmp(name, "dltensor_versioned") == 0 &&
             versioned->major == dlpack::kMajorVersion) {
    read_dlpack(object, versioned->tensor, view);
    view.read_only = (versioned->flags & dlpack::kReadOnlyFlag) != 0;
  } else {
    PyErr_Clear();
    throw ArgumentError("gave no tensor of DLPack 0 or 1 from its __dlpack__");
  }
  return capsule;
}

/// How tensors of one element type are made on one kind of device, beside those of a Python type.
struct Allocator {
  nb::handle like;
  DataType type;
  DeviceKind device = DeviceKind::Cpu;
  nb::handle type_name;
  nb::handle direct;  ///< Optional: a quicker function of the shape, the strides and `dtype`.
  nb::handle dtype;
  /// Above 0, `direct` is NumPy's, takes no strides, and serves arrays of fewer bytes than this.
  int64_t small_bytes = 0;
  std::optional<DataType> held;  ///< The type that the tensors from `direct` have shown.
  /// The latest shape given to `direct`, and the tuples that stood for it.
  Shape shape;
  nb::object sizes;
  nb::object strides;
};

Allocator& allocator_for(nb::handle like, DataType type, DeviceKind device) {
  static auto& allocators = *new std::vector<Allocator*>;
  for (Allocator* each : allocators) {
    if (each->like.is(like.type()) && each->type == type && each->device == device) return *each;
  }
  static const nb::handle find = framework_function("direct_allocator");
  Allocator made{like.type().inc_ref(), type, device, nb::cast(type.name()).release()};
  const nb::object found = find(like, made.type_name, device == DeviceKind::Cuda);
  if (!found.is_none() && (reader_of(like).api != nullptr || reader_of(like).is_numpy)) {
    if (reader_of(like).is_numpy) made.small_bytes = nb::cast<int64_t>(found[2]);
    made.direct = nb::object(found[0]).release();
    made.dtype = nb::object(found[1]).release();
  }
  return *allocators.emplace_back(new Allocator(made));
}

void set_shape(Allocator& allocator, const Shape& shape) {
  const nb::tuple sizes = blank_tuple(shape.size());
  const nb::tuple strides = blank_tuple(shape.size());
  int64_t stride = 1;
  for (Py_ssize_t axis = std::ssize(shape) - 1; axis >= 0; --axis) {
    PyTuple_SetItem(sizes.ptr(), axis, nb::int_(shape[axis]).release().ptr());
    PyTuple_SetItem(strides.ptr(), axis, nb::int_(stride).release().ptr());
    // An overflow here is one of the size too, which the framework refuses.
    if (__builtin_mul_overflow(stride, std::max<int64_t>(shape[axis], 1), &stride)) stride = 1;
  }
  allocator.shape = shape;
  allocator.sizes = sizes;
  allocator.strides = strides;
}

nb::object allocate_directly(Allocator& allocator, const Shape& shape) {
  if (!allocator.sizes.is_valid() || allocator.shape != shape) set_shape(allocator, shape);
  // Copies, since another thread may set another shape meanwhile.
  if (allocator.small_bytes > 0)
    return call_function(allocator.direct, nb::object(allocator.sizes), allocator.dtype);
  return call_function(allocator.direct, nb::object(allocator.sizes), nb::object(allocator.strides),
                       allocator.dtype);
}

/// Reads a tensor from `allocate_directly`, which is on the current device.
void read_allocated(Allocator& allocator, nb::handle tensor, const Shape& shape, TensorView& view) {
  const bool has_one_device = allocator.device == DeviceKind::Cpu || cuda_device_count() == 1;
  if (allocator.held && has_one_device && read_address(tensor, view)) {
    view.type = *allocator.held;
    view.device = {allocator.device, 0};
    view.read_only = false;
    set_rank(view, static_cast<int>(shape.size()));
    uint64_t stride = 1;
    for (int axis = view.rank - 1; axis >= 0; --axis) {
      view.shape[axis] = shape[axis];
      view.strides[axis] = static_cast<int64_t>(stride);
      stride *= std::max<int64_t>(shape[axis], 1);
    }
    return;
  }
  dlpack::Tensor borrowed{};
  if (reader_of(tensor).api->borrow(tensor.ptr(), &borrowed) != 0) throw nb::python_error();
  read_dlpack(tensor, borrowed, view);
  allocator.held = view.type;
}

/// A large tensor is fresh memory, and faults on small pages take longer than most kernels.
void ask_for_huge_pages(const TensorView& view) {
  constexpr int64_t kHugePage = 2 << 20;
  if (view.device.kind != DeviceKind::Cpu) return;
  int64_t bits = view.type.bits;
  for (int axis = 0; axis < view.rank; ++axis) bits *= view.shape[axis];
  const int64_t before = -reinterpret_cast<intptr_t>(view.data) & (kHugePage - 1);
  const int64_t pages = (bits / 8 - before) / kHugePage;
  if (pages <= 0) return;
  char* const first = static_cast<char*>(view.data) + before;
  madvise(first, pages * kHugePage, MADV_HUGEPAGE);
  // Threads that meet on a new page would each clear one, so each page is touched by one thread.
  constexpr int64_t kFewestShared = 8;
  if (pages < kFewestShared || thread_count() == 1) return;
  parallel_for(pages, [&](int64_t begin, int64_t end) {
    for (int64_t page = begin; page < end; ++page) first[page * kHugePage] = 0;
  });
}

bool is_as_asked(const TensorView& view, const Shape& shape, DataType type, Device device) {
  const bool takes_bytes = type.is_packed() || type.is_emulated();
  if (view.type != type && !(takes_bytes && view.type.bits == 8)) return false;
  if (view.device != device || view.rank != std::ssize(shape)) return false;
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; stride *= shape[axis--]) {
    if (view.shape[axis] != shape[axis]) return false;
    if (view.strides[axis] != stride && shape[axis] > 1 && !view.is_empty()) return false;
  }
  return true;
}

/// None for a framework that does not show its stream.
std::optional<void*> current_stream(nb::handle like, Device device) {
  if (const dlpack::ExchangeApi* api = reader_of(like).api) {
    void* stream = nullptr;
    if (api->current_stream(dlpack::kCuda, device.ordinal, &stream) != 0) throw nb::python_error();
    return stream;
  }
  static const nb::handle stream_of = framework_function("stream_of");
  const nb::object stream = stream_of(like, device.ordinal);
  return stream.is_none() ? std::nullopt : std::optional(PyLong_AsVoidPtr(stream.ptr()));
}

}  // namespace

nb::handle framework_function(const char* name) {
  return nb::getattr(nb::module_::import_("smalti._frameworks"), name).release();
}

nb::tuple blank_tuple(size_t size) {
  PyObject* tuple = PyTuple_New(static_cast<Py_ssize_t>(size));
  if (tuple == nullptr) throw nb::python_error();
  return nb::steal<nb::tuple>(tuple);
}

TorchKind torch_kind(nb::handle object) { return reader_of(object).torch_kind; }

nb::object read_tensor(nb::handle object, TensorView& view, bool may_be_negated) {
  try {
    const Reader& reader = reader_of(object);
    if (reader.torch_kind == TorchKind::Wrapper) {
      throw ArgumentError(
          std::string("is a ") + nb::inst_name(object).c_str() +
          ", a subclass whose memory cannot be read: pass the tensor that it wraps");
    }
    if (may_be_negated && reader.is_negated.is_valid() &&
        call_function(reader.is_negated, object).ptr() == Py_True) {
      throw ArgumentError("is negated lazily: pass its resolve_neg()");
    }
    nb::object capsule;
    if (reader.is_numpy) {
      read_numpy(object, view);
    } else if (reader.api != nullptr) {
      dlpack::Tensor tensor{};
      if (reader.api->borrow(object.ptr(), &tensor) != 0) throw nb::python_error();
      read_dlpack(object, tensor, view);
    } else {
      capsule = read_capsule(object, view);
      view.read_only |= reader.is_immutable;
    }
    if (reader.torch_kind == TorchKind::Plain) refuse_freed_view(object, view);
    return capsule;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const std::string reason = nb::str(error.value()).c_str();
    throw ArgumentError("cannot be read in place: " + reason.substr(0, reason.find('\n')));
  }
}

void refuse_freed_view(nb::handle tensor, const TensorView& view) {
  // No storage was ever this large, and nearly all memory lies above it.
  constexpr uintptr_t kLargestOffset = uintptr_t{1} << 42;
  const auto address = reinterpret_cast<uintptr_t>(view.data);
  if (address >= kLargestOffset || address == 0) return;
  // The heap of a Python that is not position-independent, as Debian's, lies below it. Freeing a
  // tensor's storage changes its address, so one that was sound there need not be asked again.
  static std::array<std::pair<PyObject*, uintptr_t>, 256> sound;
  auto& remembered = sound[address / 64 % sound.size()];
  if (remembered == std::pair(tensor.ptr(), address) || view.is_empty()) return;
  const nb::object offset = call_function(reader_of(tensor).storage_offset, tensor);
  if (nb::cast<uintptr_t>(offset) * view.type.bytes() == address)
    throw ArgumentError("has no memory: it is a view of a storage that was resized to 0");
  remembered = {tensor.ptr(), address};
}

bool read_address(nb::handle tensor, TensorView& view) {
  // Asking runs Python, which must not happen under the lock that guards a static's initialiser.
  static std::optional<void* (*)(PyObject*)> address_of;
  if (!address_of) {
    const nb::object found = framework_function("address_reader")();
    address_of = std::bit_cast<void* (*)(PyObject*)>(PyLong_AsVoidPtr(found.ptr()));
  }
  if (*address_of == nullptr) return false;
  try {
    view.data = (*address_of)(tensor.ptr());
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

namespace {

nb::object new_tensor(nb::handle like, const Shape& shape, DataType type, Device device,
                      TensorView& view) {
  Allocator& allocator = allocator_for(like, type, device.kind);
  if (allocator.small_bytes > 0) {
    double bytes = type.bytes();
    for (const int64_t size : shape) bytes *= static_cast<double>(size);
    if (bytes < static_cast<double>(allocator.small_bytes)) {
      nb::object array = allocate_directly(allocator, shape);
      read_numpy(array, view);
      return array;
    }
  } else if (allocator.direct.is_valid()) {
    nb::object tensor = allocate_directly(allocator, shape);
    read_allocated(allocator, tensor, shape, view);
    ask_for_huge_pages(view);
    if (view.device == device) return tensor;
  }
  static const nb::handle allocate = framework_function("allocate");
  nb::object tensor = allocate(like, shape, allocator.type_name,
                               device.kind == DeviceKind::Cuda ? device.ordinal : -1);
  read_tensor(tensor, view);
  // Nothing else can have seen a new array yet, even an immutable one.
  view.read_only &= !reader_of(tensor).is_immutable;
  if (view.read_only || !is_as_asked(view, shape, type, device)) {
    throw ArgumentError(fmt::format(
        "a writable, dense result of ({}) {} on {} is needed, and the arguments' framework made a "
        "{} of ({}) {} on {}{}",
        fmt::join(shape, ", "), type.name(), device.name(), nb::inst_name(tensor).c_str(),
        fmt::join(view.shape.begin(), view.shape.begin() + view.rank, ", "), view.type.name(),
        view.device.name(),
        type.bits == 64 && view.type.bits == 32 ? ": in JAX, turn on jax_enable_x64" : ""));
  }
  ask_for_huge_pages(view);
  return tensor;
}

}  // namespace

nb::object allocate_tensor(nb::handle like, const Shape& shape, DataType type, Device device,
                           TensorView& view) {
  nb::object tensor = new_tensor(like, shape, type, device, view);
  if (device.kind == DeviceKind::Cpu) keep_for_graph(tensor);
  return tensor;
}

Queue::Queue(nb::handle first, Device device) : first_type_(first.type()), device_(device) {
  const std::optional<void*> stream = current_stream(first, device);
  stream_ = stream.value_or(nullptr);
  is_foreign_ = !stream;
}

void Queue::add_other(nb::handle tensor) {
  const std::optional<void*> stream = current_stream(tensor, device_);
  if (stream == stream_) return;
  is_foreign_ = true;
  // Exporting has made the default stream wait for a framework that shows none of its own.
  if (stream.value_or(nullptr) != stream_) wait_for(stream.value_or(nullptr));
}

void Queue::wait_for(void* stream) const {
  const CudaDriver& driver = CudaDriver::get();
  const nb::gil_scoped_release release;
  const CudaContextScope scope(driver.primary_context(device_.ordinal));
  driver.check(driver.synchronise_stream(stream), "waiting for a stream");
}

}  // namespace smalti::python
