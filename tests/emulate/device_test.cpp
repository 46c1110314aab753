// Every GPU entry of the instruction table and every mode of copy, on a GPU and in the emulator.
// Integers and moved data must agree to the bit, and sums of floats within rounding.
#include <dlfcn.h>
#include <fmt/format.h>

#include <atomic>
#include <cmath>
#include <deque>
#include <random>
#include <thread>

#include "cuda/print/source.h"
#include "emulate/lowered_kernel.h"
#include "interpret/semantics.h"
#include "ir/walk.h"
#include "runtime/cuda_driver.h"
#include "runtime/cuda_executable.h"
#include "runtime/nvrtc.h"

namespace smalti {
namespace {

using Bytes = std::vector<std::byte>;

/// A small kernel with its data.
class Case : public LoweredKernel {
 public:
  Case(std::string name, int threads) : LoweredKernel(threads), name(std::move(name)) {}

  /// A tensor of random bits, or of random floats between -1 and 1.
  Buffer random(DataType type, int64_t count) {
    Bytes& bytes = memory.emplace_back(count * type.bytes());
    // Repeats with a prime period, since rounding takes longer than the kernels do.
    constexpr int64_t kPeriod = 1021;
    for (int64_t i = 0; i < count; ++i) {
      if (i >= kPeriod) {
        std::memcpy(&bytes[i * type.bytes()], &bytes[(i - kPeriod) * type.bytes()], type.bytes());
        continue;
      }
      const double fraction = static_cast<int32_t>(bits_()) * 0x1p-31;
      interpret::write_element(&bytes[i * type.bytes()], type.is_float()
                                                             ? Scalar::from_double(type, fraction)
                                                             : Scalar::from_bits(type, bits_()));
    }
    types.push_back(type);
    return tensor(fmt::format("t{}", types.size()), type, bytes.data(), count);
  }

  void add(Stmt stmt) { body.push_back(std::move(stmt)); }
  void add(const std::string& entry, std::vector<Expr> operands = {}) {
    add(issue(entry, std::move(operands)));
  }
  Stmt unrolled(int64_t count, const std::function<Stmt(const Expr&)>& make) {
    const Expr i = variable("i");
    return at_next_line(For{i, count, {make(i)}, LoopKind::Unrolled});
  }

  Buffer random_registers(DataType type, int count) {
    const Buffer source = random(type, int64_t{count} * kernel.threads);
    Buffer registers = local("r", type, count);
    add(unrolled(count, [&](const Expr& i) {
      return store(registers, i, load(source, {thread * count + i}));
    }));
    return registers;
  }
  void save_registers(const Buffer& registers) {
    const int64_t count = static_shape(registers)[0];
    const Buffer result = random(registers->type, count * kernel.threads);
    add(unrolled(count, [&](const Expr& i) {
      return store(result, thread * count + i, load(registers, {i}));
    }));
  }

  Buffer random_tile(DataType type, int64_t count) {
    Buffer tile = shared("s", type, count);
    copy(random(type, count), tile, 0);
    if (has_fence) add("fence.proxy");
    add(barrier());
    return tile;
  }
  void save_tile(const Buffer& tile) {
    const int64_t count = static_shape(tile)[0];
    add(barrier());
    copy(tile, random(tile->type, count * kernel.launch.cluster), block * count);
  }

  std::string name;
  Block body;
  std::deque<Bytes> memory;
  std::vector<DataType> types;
  double tolerance = 0;
  bool has_fence = false;

 private:
  void copy(const Buffer& from, const Buffer& to, const Expr& offset) {
    const Expr i = variable("i");
    const int64_t run = 16 / from->type.bytes();
    const Expr index = (i * kernel.threads + thread) * run;
    const Stmt move = issue("move.16", {address(to, {offset + index}), address(from, {index})});
    const Expr count = from->shape[0];
    add(at_next_line(For{i,
                         ceil_div(count, run * kernel.threads),
                         {when(index < count, {move})},
                         LoopKind::Rolled}));
  }

  std::mt19937_64 bits_{1};
};

/// Each case is made only when it runs, since together they hold much memory.
using Cases = std::vector<std::function<std::unique_ptr<Case>()>>;

Expr at(const Buffer& buffer, const Expr& index = 0) { return address(buffer, {index}); }

/// `mode` is the descriptor's swizzle field. Swizzled rows are entered part of the way along.
Expr descriptor(const Buffer& tile, uint64_t mode, bool transposed) {
  const uint64_t width = mode == 0 ? 16 : 256 >> mode;
  const uint64_t leading = mode == 0 ? 4224 : 24 * width;
  const int64_t skip = transposed || width <= 32 ? 0 : 32;
  const uint64_t fields = mode << 62 | (8 * width >> 4) << 32 | (leading >> 4) << 16;
  const Expr start = at(tile, (1024 + skip) / tile->type.bytes()) & cast(kUInt32, 0x3ffff);
  return cast(kUInt64, start >> cast(kUInt32, 4)) | constant({kUInt64, fields});
}

/// Pairs of places that differ from word to word, and agree where threads hold copies.
Buffer metadata(Case& k, const Operand& operand) {
  Buffer words = k.local("e", kUInt16, operand.count);
  for (int slot = 0; slot < operand.count; ++slot) {
    const std::vector<Expr> index = operand.layout->index(k.thread, slot);
    Expr word = 0;
    for (int group = 0; group < 4; ++group) {
      const Expr pair = (index[0] * 5 + index[0] / 8 + index[1] * (group + 1) + group) % 6;
      word = word + (Expr(0xedc984) >> pair * 4) % 16 * (1 << 4 * group);
    }
    k.add(Stmt({}, Store{at(words, slot), cast(kUInt16, word)}));
  }
  return words;
}

/// The low bits of `variant` choose the swizzle, and the next ones the flags.
std::unique_ptr<Case> product(const Instruction& entry, int variant) {
  const bool is_async = entry.meaning == Meaning::AsyncMultiplyAccumulate;
  auto k = std::make_unique<Case>(fmt::format("{} #{}", entry.name, variant), is_async ? 128 : 32);
  k->has_fence = is_async;
  std::vector<Expr> operands;
  for (const Operand& operand : entry.operands) {
    const auto flag = [&](const std::string& name) {
      const bool has = entry.operands[1].type.bits == 16;
      return has && (variant & (name.ends_with('a') ? 4 : 8)) != 0;
    };
    if (operand.is_descriptor) {
      const Buffer tile = k->random_tile(operand.type, 34 * 1024 / operand.type.bytes());
      // Only the widest row holds all of a sparse instruction's steps of b.
      const int swizzle = entry.is_sparse ? 1 : variant % 4;
      operands.push_back(descriptor(tile, swizzle, flag(operand.name)));
    } else if (operand.name == "e") {
      operands.push_back(at(metadata(*k, operand)));
    } else if (operand.layout) {
      operands.push_back(at(k->random_registers(operand.type, operand.count)));
    } else {
      const bool set = operand.name == "accumulate" ? variant % 5 != 4 : flag(operand.name);
      operands.emplace_back(set ? 1 : 0);
    }
  }
  const Buffer sums = operands[0]->buffer;
  const auto pin = [&](const Buffer& registers) {
    const DataType word = registers->type == kFloat32 ? kFloat32 : kUInt32;
    const int64_t count = static_shape(registers)[0] * registers->type.bytes() / 4;
    const Buffer words = word == kFloat32 ? registers : make_view(registers, word, {count});
    const std::string name = registers == sums ? "pin." + word.name() : "pin.renew";
    k->add(k->unrolled(count, [&](const Expr& i) { return k->issue(name, {at(words, i)}); }));
  };
  if (is_async) {
    pin(sums);
    if (entry.operands[1].layout) pin(operands[1]->buffer);
    if (entry.is_sparse) pin(operands.back()->buffer);
    k->add("wgmma.fence");
  }
  k->add(entry.name, operands);
  if (is_async) {
    k->add("wgmma.commit");
    k->add("wgmma.wait", {0});
    pin(sums);
  }
  k->save_registers(sums);
  // Tensor cores keep about 14 bits when they sum products of 8-bit floats.
  const bool coarse = sums->type == kFloat16 || entry.operands[1].type.bits == 8;
  if (sums->type.is_float()) k->tolerance = sums->type == kFloat64 ? 1e-14 : coarse ? 1e-2 : 1e-5;
  return k;
}

std::unique_ptr<Case> moves(const Instruction& entry) {
  auto k = std::make_unique<Case>(entry.name, 32);
  const int bytes = entry.bytes;
  const Buffer tile = k->shared("s", kUInt8, int64_t{32} * bytes);
  const Buffer registers = k->local("r", kUInt8, bytes);
  const Expr own = k->thread * bytes;
  k->add(entry.name, {at(tile, own), at(k->random(kUInt8, int64_t{32} * bytes), own)});
  k->add("warp.sync");
  k->add(entry.name, {at(registers), at(tile, (31 - k->thread) * bytes)});
  k->add(entry.name, {at(k->random(kUInt8, int64_t{32} * bytes), own), at(registers)});
  return k;
}

std::unique_ptr<Case> guarded_load(const Instruction& entry) {
  auto k = std::make_unique<Case>(entry.name, 32);
  const int words = entry.bytes / 4;
  const Buffer registers = k->random_registers(kUInt32, words);
  const Expr source = at(k->random(kUInt32, int64_t{32} * words), (31 - k->thread) * words);
  k->add(entry.name, {at(registers), source, k->thread % 3});
  k->save_registers(registers);
  return k;
}

/// Scales reach from the subnormals to past the largest value.
std::unique_ptr<Case> conversion(const Instruction& entry) {
  auto k = std::make_unique<Case>(entry.name, 256);
  const Buffer values = k->random_registers(kFloat32, 2);
  const Buffer pair = k->local("pair", entry.operands[0].type, 2);
  const Expr scale = reinterpret(kFloat32, (k->thread % 48 + 100) << 23);
  k->add(entry.name, {at(pair), load(values, {0}) * scale, load(values, {1}) * scale});
  k->save_registers(pair);
  return k;
}

std::unique_ptr<Case> election(const Instruction& entry) {
  auto k = std::make_unique<Case>(entry.name, 64);
  const Buffer chosen = k->local("chosen", kUInt32, 1);
  k->add(entry.name, {at(chosen)});
  k->save_registers(chosen);
  return k;
}

std::unique_ptr<Case> vector_add(const Instruction& entry) {
  auto k = std::make_unique<Case>(entry.name, 32);
  const Operand& source = entry.operands[1];
  const Buffer values = k->random_registers(source.type, source.count);
  const Buffer sums = k->random(source.type, int64_t{32} * source.count);
  k->add(entry.name, {at(sums, k->thread * source.count), at(values)});
  return k;
}

std::unique_ptr<Case> matrix_move(const Instruction& entry) {
  auto k = std::make_unique<Case>(entry.name, 32);
  const Buffer tile = k->random_tile(kUInt16, 512);
  const Buffer registers = k->random_registers(kUInt16, entry.bytes / 2);
  const Expr row = at(tile, k->thread * 7 % 64 * 8);
  const bool loads = entry.meaning == Meaning::LoadMatrix;
  k->add(entry.name, {loads ? at(registers) : row, loads ? row : at(registers)});
  k->save_registers(registers);
  k->save_tile(tile);
  return k;
}

std::unique_ptr<Case> async_copy(const Instruction& entry) {
  auto k = std::make_unique<Case>(entry.name, 32);
  const int bytes = entry.bytes;
  const Buffer tile = k->random_tile(kUInt8, int64_t{32} * bytes);
  const Buffer source = k->random(kUInt8, int64_t{32} * bytes);
  k->add(entry.name, {at(tile, k->thread * bytes), at(source, (31 - k->thread) * bytes),
                      k->thread % (bytes + 1)});
  k->add("cp.async.commit");
  k->add("cp.async.wait", {0});
  k->save_tile(tile);
  return k;
}

/// The box hangs over the far edges of a padded tensor; a load's starts before the near ones too.
/// It lands 128 bytes into the swizzle's pattern.
std::unique_ptr<Case> tensor_copy(const Instruction& entry, DataType type, int swizzle) {
  auto k = std::make_unique<Case>(fmt::format("{} {} {}", entry.name, type.name(), swizzle), 32);
  const bool multicast = entry.meaning == Meaning::TensorLoadMulticast;
  const bool loads = multicast || entry.meaning == Meaning::TensorLoad;
  const size_t rank = entry.operands.size() - (multicast ? 4 : loads ? 3 : 2);
  const int64_t run = 16 / type.bytes();
  const int64_t width = (swizzle == 0 ? 48 : swizzle) / type.bytes();
  Shape box{width, 10, 2, 2, 2};
  Shape sizes{loads ? width - run - 1 : width, 9, 3, 2, 2};
  Shape origin = loads ? Shape{-run, -1, 2, 0, -1} : Shape{run, 1, 2, 0, 1};
  Shape strides{(width + 2 * run) * type.bytes()};
  for (size_t axis = 1; axis < rank; ++axis) strides.push_back(strides.back() * sizes[axis]);
  const Buffer tensor = k->random(type, strides.back() / type.bytes());
  strides.pop_back();
  for (Shape* each : {&box, &sizes, &origin}) each->resize(rank);
  const Buffer handle = make_tile("map", kUInt8, Scope::Parameter, {128});
  k->kernel.launch.tensor_maps.push_back(
      {handle, tensor, to_exprs(sizes), to_exprs(strides), box, swizzle});
  k->kernel.grid[0] = k->kernel.launch.cluster = multicast ? 2 : 1;
  k->has_fence = true;

  const Buffer tile = k->random_tile(type, 12 * 1024 / type.bytes());
  const Expr signal = at(k->shared("signal", kUInt64, 1));
  const Expr elected = eq(k->thread, 0);
  std::vector<Expr> operands{at(tile, 128 / type.bytes()), at(handle)};
  if (loads) operands.push_back(signal);
  if (multicast) operands.push_back(cast(kUInt16, 3));
  for (const int64_t coordinate : origin) operands.emplace_back(coordinate);
  const Stmt transfer = k->issue(entry.name, operands);
  if (!loads) {
    k->add(k->when(elected,
                   {k->issue("tma.prefetch_map", {at(handle)}), transfer, k->issue("tma.commit"),
                    k->issue("tma.wait_read", {0}), k->issue("tma.wait", {0})}));
    return k;
  }
  const Stmt meet = multicast ? k->issue("cluster.sync") : k->barrier();
  k->add(
      k->when(elected, {k->issue("mbarrier.init", {signal, 1}), k->issue("mbarrier.init_fence")}));
  k->add(multicast ? k->issue("cluster.meet") : meet);
  const int64_t bytes = smalti::product(box) * type.bytes();
  std::vector<Expr> place{at(handle)};
  place.insert(place.end(), origin.begin(), origin.end());
  k->add(k->when(elected, {k->issue(fmt::format("tma.prefetch.{}d", rank), place),
                           k->issue("mbarrier.expect", {signal, 16}),
                           k->issue("mbarrier.arrive_expect", {signal, bytes - 16}),
                           k->when(eq(k->block, 0), {transfer})}));
  k->add("mbarrier.wait", {signal, 0});
  k->save_tile(tile);
  k->add(meet);
  return k;
}

/// One warpgroup hands a value to another by a named barrier, and gets it back by an mbarrier that
/// the other block of the cluster also arrives on.
std::unique_ptr<Case> handover() {
  auto k = std::make_unique<Case>("handover", 384);
  k->kernel.grid[0] = k->kernel.launch.cluster = 2;
  k->kernel.launch.resident_blocks = 1;
  const Expr t = k->thread;
  const Buffer source = k->random(kInt32, 256);
  const Buffer result = k->random(kInt32, 256);
  const Buffer tile = k->shared("s", kInt32, 128);
  const Expr signal = at(k->shared("signal", kUInt64, 1));
  k->add(k->when(eq(t, 0),
                 {k->issue("mbarrier.init", {signal, 512}), k->issue("mbarrier.init_fence")}));
  k->add("cluster.arrive");
  k->add("cluster.wait");
  k->add("cluster.arrive_relaxed");
  k->add("cluster.wait");
  k->add(k->when(
      t < 128,
      {k->issue("registers.shrink", {40}), k->store(tile, t, load(source, {k->block * 128 + t})),
       k->issue("bar.arrive", {1, 384}), k->issue("mbarrier.wait", {signal, 0}),
       k->store(result, k->block * 128 + t, load(tile, {127 - t}))},
      {k->issue("registers.grow", {232}), k->issue("bar.sync", {1, 384}),
       k->when(t < 256, {k->store(tile, t - 128, load(tile, {t - 128}) ^ t)}),
       k->issue("mbarrier.arrive", {signal}),
       k->issue("mbarrier.arrive_remote", {signal, 1 - k->block})}));
  return k;
}

/// Each block sends its threads' registers to the other, in reverse order.
std::unique_ptr<Case> remote_store(const Instruction& entry) {
  auto k = std::make_unique<Case>(entry.name, 32);
  k->kernel.grid[0] = k->kernel.launch.cluster = 2;
  const int count = entry.bytes / 2;
  const Buffer source = k->random(kUInt16, int64_t{64} * count);
  const Buffer values = k->kernel.allocate("values", kUInt16, Scope::Local, {count});
  const Buffer tile = k->shared("s", kUInt16, int64_t{32} * count);
  const Expr signal = at(k->shared("signal", kUInt64, 1));
  const Expr first = (k->block * 32 + k->thread) * count;
  for (const char* level : {"L1", "L2", "L2::evict_normal", "L2::evict_last"})
    k->add(std::string("prefetch.") + level, {address(source, {first})});
  for (int i = 0; i < count; ++i) k->add(k->store(values, i, load(source, {first + i})));
  k->add(k->when(eq(k->thread, 0),
                 {k->issue("mbarrier.init", {signal, 32}), k->issue("mbarrier.init_fence")}));
  k->add("cluster.sync");
  k->add(entry.name, {address(tile, {(31 - k->thread) * count}), at(values), 1 - k->block});
  k->add("cluster.fence");
  k->add("mbarrier.release_remote", {signal, 1 - k->block});
  k->add("mbarrier.acquire_remote", {signal, 0});
  k->save_tile(tile);
  k->add("cluster.sync");
  return k;
}

std::unique_ptr<Case> shuffles(int width) {
  auto k = std::make_unique<Case>(fmt::format("shuffles {}", width), 64);
  const Buffer values = k->random_registers(kInt32, 5);
  for (int mode = 0; mode < 5; ++mode) {
    const bool votes = static_cast<Exchange>(mode) == Exchange::Ballot;
    const Expr got = variable("got", votes ? kUInt32 : kInt32);
    const Expr value = load(values, {mode});
    k->add(k->at_next_line(WarpExchange{static_cast<Exchange>(mode), got, votes ? value < 0 : value,
                                        votes ? Expr() : k->thread * 5 % 13, width}));
    k->add(k->store(values, mode, got));
  }
  k->save_registers(values);
  return k;
}

std::unique_ptr<Case> word_arithmetic(const Instruction& entry) {
  auto k = std::make_unique<Case>(entry.name, 256);
  const DataType type = entry.operands[0].type;
  const int count = entry.operands[0].count;
  const Buffer words = make_view(k->random_registers(type, 4 * count), kUInt32, {4});
  const Buffer result = k->local("d", kUInt32, 1);
  k->add(entry.name, {address(result, {0}), load(words, {0}), load(words, {1}), load(words, {2})});
  k->save_registers(result);
  return k;
}

std::unique_ptr<Case> launch_order(const Instruction& entry) {
  auto k = std::make_unique<Case>(entry.name, 32);
  k->add(entry.name, std::vector<Expr>(entry.operands.size(), 0));
  k->save_registers(k->random_registers(kInt32, 1));
  return k;
}

void add_cases(const Instruction& entry, Cases& cases) {
  const auto add = [&](auto make, auto... more) {
    cases.emplace_back([=, &entry] { return make(entry, more...); });
  };
  switch (entry.meaning) {
    case Meaning::MultiplyAccumulate:
      return add(product, 0);
    case Meaning::AsyncMultiplyAccumulate:
      if (entry.space[1] != 128) return add(product, static_cast<int>(entry.space[1] / 8));
      for (int i = 0; i < (entry.operands[1].type.bits == 16 ? 16 : 4); ++i) add(product, i);
      return;
    case Meaning::Move:
      return add(entry.is_ptx ? guarded_load : moves);
    case Meaning::MoveRemote:
      return add(remote_store);
    case Meaning::ConvertPair:
      return add(conversion);
    case Meaning::Compute:
      return add(word_arithmetic);
    case Meaning::VectorAdd:
      return add(vector_add);
    case Meaning::LoadMatrix:
    case Meaning::StoreMatrix:
      return add(matrix_move);
    case Meaning::AsyncCopy:
      return add(async_copy);
    case Meaning::TensorLoad:
    case Meaning::TensorLoadMulticast:
    case Meaning::TensorStore:
      add(tensor_copy, kUInt8, 128);
      if (entry.name.find("evict") != std::string::npos) return;
      add(tensor_copy, kFloat16, 64);
      add(tensor_copy, kFloat32, 32);
      return add(tensor_copy, kFloat64, 0);
    case Meaning::TensorAdd:
      add(tensor_copy, kFloat32, 128);
      add(tensor_copy, kFloat16, 64);
      add(tensor_copy, kBFloat16, 32);
      return add(tensor_copy, kInt32, 0);
    case Meaning::Elect:
      return add(election);
    case Meaning::LaunchOrder:
      return add(launch_order);
    case Meaning::BarrierArrive:
      cases.emplace_back(handover);
      return;
    case Meaning::WarpSync:
      for (const int width : {32, 8}) cases.emplace_back([=] { return shuffles(width); });
      return;
    default:
      return;  // The entry is part of another's case.
  }
}

std::vector<const Instruction*> entries_of(const Machine& machine) {
  std::vector<const Instruction*> entries;
  for (const Handle<Instruction>& entry : instruction_table()) {
    if (machine.has(entry->feature) && entry->meaning != Meaning::Function)
      entries.push_back(&*entry);
  }
  return entries;
}

Cases cases_for(const Machine& machine) {
  Cases cases;
  for (const Instruction* entry : entries_of(machine)) {
    if (entry->meaning != Meaning::BarrierArrive || machine.offers(Meaning::RegistersGrow))
      add_cases(*entry, cases);
  }
  return cases;
}

std::unique_ptr<Executable> build(const Case& k, const std::string& architecture) {
  const Function function = k.function(k.body);
  return load_cuda(function, cuda::print_source(function, gpu_machine(architecture), {}),
                   architecture);
}

/// The contents of the case's tensors after a run on the first GPU.
std::deque<Bytes> run_on_gpu(const Case& k, const Executable& executable) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  const auto call_driver = [](const char* name, auto... arguments) {
    const auto function = reinterpret_cast<int (*)(decltype(arguments)...)>(dlsym(library, name));
    CudaDriver::get().check(function(arguments...), name);
  };
  const CudaDriver& driver = CudaDriver::get();
  CudaDriver::Handle context = nullptr;
  driver.check(driver.retain_primary_context(&context, driver.device(0)), "opening the context");
  const CudaContextScope scope(context);
  std::deque<Bytes> memory = k.memory;
  Call call;
  for (Bytes& bytes : memory) {
    call_driver("cuMemAlloc_v2", &call.tensors.emplace_back(), bytes.size());
    call_driver("cuMemcpyHtoD_v2", call.tensors.back(), bytes.data(), bytes.size());
  }
  executable.run(call);
  for (size_t i = 0; i < memory.size(); ++i) {
    call_driver("cuMemcpyDtoH_v2", memory[i].data(), call.tensors[i], memory[i].size());
    call_driver("cuMemFree_v2", call.tensors[i]);
  }
  return memory;
}

void expect_agreement(const Case& emulated, const std::deque<Bytes>& measured) {
  for (size_t i = 0; i < measured.size(); ++i) {
    const DataType type = emulated.types[i];
    for (size_t byte = 0; byte < measured[i].size(); byte += type.bytes()) {
      const Scalar ours = interpret::read_element(type, &emulated.memory[i][byte]);
      const Scalar theirs = interpret::read_element(type, &measured[i][byte]);
      if (ours.bits == theirs.bits) continue;
      if (std::fabs(ours.as_double() - theirs.as_double()) < emulated.tolerance) continue;
      ADD_FAILURE() << emulated.name << ": element " << byte / type.bytes() << " of tensor " << i
                    << " is " << theirs.as_double() << " on the GPU and " << ours.as_double()
                    << " in the emulator";
      return;
    }
  }
}

TEST(Device, EveryEntryHasACaseThatTheEmulatorAccepts) {
  const Machine machine = gpu_machine("sm_90a");
  std::set<std::string> used;
  for (const auto& make : cases_for(machine)) {
    const std::unique_ptr<Case> k = make();
    const std::deque<Bytes> before = k->memory;
    EXPECT_EQ(k->fault(k->body), "") << k->name;
    EXPECT_TRUE(k->memory != before) << k->name;
    visit(k->body, [&](const Stmt& stmt) {
      if (const auto* issue = stmt.as<Issue>()) used.insert(issue->instruction->name);
    });
  }
  for (const Instruction* entry : entries_of(machine)) {
    EXPECT_TRUE(used.contains(entry->name)) << entry->name;
  }
}

TEST(Device, EveryKindOfEntryAssembles) {
  if (!has_nvrtc()) GTEST_SKIP() << "needs NVRTC";
  for (const Instruction* entry : entries_of(gpu_machine("sm_90a"))) {
    // A family of wgmmas differs only in its number of columns.
    if (entry->meaning == Meaning::AsyncMultiplyAccumulate && entry->space[1] != 24) continue;
    Cases cases;
    add_cases(*entry, cases);
    if (cases.empty()) continue;
    EXPECT_NO_THROW(build(*cases.front()(), "sm_90a")) << entry->name;
  }
}

TEST(Device, AgreesWithTheEmulator) {
  if (cuda_device_count() == 0) GTEST_SKIP() << "needs a GPU";
  const std::string architecture = cuda_device_architecture(0);
  const Cases cases = cases_for(gpu_machine(architecture));
  std::vector<std::unique_ptr<Executable>> built(cases.size());
  std::atomic<size_t> next{0};
  std::vector<std::thread> compilers(std::max(std::thread::hardware_concurrency(), 1U));
  for (std::thread& compiler : compilers) {
    compiler = std::thread([&] {
      for (size_t i = next++; i < cases.size(); i = next++) {
        EXPECT_NO_THROW(built[i] = build(*cases[i](), architecture));
      }
    });
  }
  for (std::thread& compiler : compilers) compiler.join();
  for (size_t i = 0; i < cases.size(); ++i) {
    if (!built[i]) continue;
    const std::unique_ptr<Case> k = cases[i]();
    std::deque<Bytes> measured;
    // A fault on the GPU spoils its context, so the first one ends the test.
    ASSERT_NO_THROW(measured = run_on_gpu(*k, *built[i])) << k->name;
    k->run(k->body);
    expect_agreement(*k, measured);
  }
  RecordProperty("cases", static_cast<int>(cases.size()));
}

}  // namespace
}  // namespace smalti
