// The GPU entries that move data and order threads.
#include <fmt/format.h>

#include <bit>
#include <cmath>

#include "arch/instruction.h"

namespace smalti {
namespace {

Operand input(std::string name, OperandKind kind, DataType type = kUInt32, int count = 1) {
  return {.name = std::move(name), .kind = kind, .type = type, .count = count};
}

Operand output(std::string name, OperandKind kind, DataType type = kUInt32, int count = 1) {
  Operand operand = input(std::move(name), kind, type, count);
  operand.read = false;
  operand.written = true;
  return operand;
}

Operand value(std::string name) { return input(std::move(name), OperandKind::Value, kInt32); }
Operand count() { return input("count", OperandKind::Immediate, kInt32); }
Operand tensor_map() { return input("map", OperandKind::Global); }

Operand mbarrier() {
  return {.name = "barrier", .kind = OperandKind::Shared, .type = kUInt64, .written = true};
}

class Table {
 public:
  Instruction& add(std::string name, Meaning meaning, std::string feature,
                   std::vector<Operand> operands, std::string spelling) {
    entries_.push_back({.name = std::move(name),
                        .meaning = meaning,
                        .feature = std::move(feature),
                        .operands = std::move(operands),
                        .unit = "memory",
                        .latency = 30,
                        .spelling = std::move(spelling)});
    return entries_.back();
  }
  std::vector<Instruction> take() { return std::move(entries_); }

 private:
  std::vector<Instruction> entries_;
};

void add_moves(Table& table) {
  for (const auto& [bytes, word] :
       {std::pair{2, "unsigned short"}, {4, "unsigned"}, {8, "uint2"}, {16, "uint4"}}) {
    Instruction& move = table.add(
        fmt::format("move.{}", bytes), Meaning::Move, "sm_75",
        {output("destination", OperandKind::Memory), input("source", OperandKind::Memory)},
        fmt::format("*({0}*)$destination = *(const {0}*)$source;", word));
    move.bytes = bytes;
    move.is_ptx = false;
  }
  // A branch around a load would keep it from starting beside its neighbours.
  for (const auto& [words, form] : {std::pair{1, "b32"}, {2, "v2.b32"}, {4, "v4.b32"}}) {
    Operand destination = input("destination", OperandKind::Registers, kUInt32, words);
    destination.written = true;
    for (const auto& [name, cache] : {std::pair{"load_if", ""}, {"load_constant_if", ".nc"}}) {
      table
          .add(fmt::format("{}.{}", name, 4 * words), Meaning::Move, "sm_75",
               {destination, input("source", OperandKind::Global), value("wanted")},
               fmt::format("{{ .reg .pred p; setp.ne.b32 p, $wanted, 0; "
                           "@p ld.global{}.{} {{$destination}}, [$source]; }}",
                           cache, form))
          .bytes = 4 * words;
    }
  }
  // The one for float8_e5m2 would make infinities finite.
  for (const auto& [type, ptx] :
       {std::pair{kFloat16, "f16x2"}, {kBFloat16, "bf16x2"}, {kFloat8E4M3, "satfinite.e4m3x2"}}) {
    table
        .add("convert_pair." + type.name(), Meaning::ConvertPair,
             type.bits == 8 ? "sm_89" : "sm_80",
             {output("destination", OperandKind::Registers, type, 2),
              input("low", OperandKind::Value, kFloat32),
              input("high", OperandKind::Value, kFloat32)},
             fmt::format("cvt.rn.{}.f32 $destination, $high, $low;", ptx))
        .unit = "fma";
  }
  const auto vector_add = [&](DataType type, int lanes, const char* feature, const char* spelling) {
    Operand destination = input("destination", OperandKind::Global, type, lanes);
    destination.written = true;
    table
        .add(fmt::format("vector_add.{}x{}", type.name(), lanes), Meaning::VectorAdd, feature,
             {destination, input("source", OperandKind::Registers, type, lanes)}, spelling)
        .bytes = lanes * type.bytes();
  };
  vector_add(kFloat16, 2, "sm_75", "red.global.add.noftz.f16x2 [$destination], $source;");
  vector_add(kBFloat16, 2, "vector_atomics",
             "red.global.add.noftz.bf16x2 [$destination], $source;");
  vector_add(kFloat32, 2, "vector_atomics", "red.global.add.v2.f32 [$destination], {$source};");
  vector_add(kFloat32, 4, "vector_atomics", "red.global.add.v4.f32 [$destination], {$source};");
}

/// a × b + c on each half of the words, rounded once.
template <const DataType& Type>
uint32_t multiply_add_halves(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result = 0;
  for (const int shift : {0, 16}) {
    const auto half = [&](uint32_t word) {
      return Scalar::from_bits(Type, word >> shift).as_double();
    };
    const double exact = std::fma(half(a), half(b), half(c));
    // Rounding to odd on the way keeps the second rounding right.
    const auto near = static_cast<float>(exact);
    uint32_t bits = std::bit_cast<uint32_t>(near);
    if (near != exact && std::isfinite(near)) {
      bits = (bits - (std::fabs(near) > std::fabs(exact) ? 1 : 0)) | 1;
    }
    result |= Scalar::from_double(Type, std::bit_cast<float>(bits)).bits << shift;
  }
  return result;
}

/// Each of the low four hex digits of `c` names a byte of a (0 to 3) or b (4 to 7).
uint32_t pick_bytes(uint32_t a, uint32_t b, uint32_t c) {
  const uint64_t both = uint64_t{b} << 32 | a;
  uint32_t result = 0;
  for (int byte = 0; byte < 4; ++byte) {
    const uint32_t digit = c >> 4 * byte;
    const uint32_t picked = both >> 8 * (digit & 7) & 0xff;
    result |= ((digit & 8) != 0 ? (picked >> 7) * 0xff : picked) << 8 * byte;
  }
  return result;
}

void add_word_arithmetic(Table& table) {
  const auto add = [&](const char* name, DataType type, const char* spelling, auto formula) {
    Instruction& entry = table.add(
        name, Meaning::Compute, type == kBFloat16 ? "sm_80" : "sm_75",
        {output("d", OperandKind::Registers, type, 32 / type.bits), input("a", OperandKind::Value),
         input("b", OperandKind::Value), input("c", OperandKind::Value)},
        spelling);
    entry.formula = formula;
    entry.unit = "fma";
    entry.latency = 6;
  };
  add("fma.float16x2", kFloat16, "fma.rn.f16x2 $d, $a, $b, $c;", multiply_add_halves<kFloat16>);
  add("fma.bfloat16x2", kBFloat16, "fma.rn.bf16x2 $d, $a, $b, $c;", multiply_add_halves<kBFloat16>);
  add("dot.int8x4", kInt32, "dp4a.s32.s32 $d, $a, $b, $c;", [](uint32_t a, uint32_t b, uint32_t c) {
    for (const int shift : {0, 8, 16, 24})
      c += static_cast<int8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
    return c;
  });
  add("pick_bytes", kUInt32, "prmt.b32 $d, $a, $b, $c;", pick_bytes);
  add("and_xor", kUInt32, "lop3.b32 $d, $a, $b, $c, 0x6a;",
      [](uint32_t a, uint32_t b, uint32_t c) { return (a & b) ^ c; });
}

void add_matrix_moves(Table& table) {
  for (const int matrices : {1, 2, 4}) {
    for (const bool transposed : {false, true}) {
      const std::string form = fmt::format("x{}{}", matrices, transposed ? ".trans" : "");
      const auto finish = [&](Instruction& entry) {
        entry.bytes = 4 * matrices;
        entry.transposed = transposed;
      };
      finish(table.add(
          "ldmatrix." + form, Meaning::LoadMatrix, "sm_75",
          {output("registers", OperandKind::Registers, kUInt32, matrices),
           input("row", OperandKind::Shared)},
          fmt::format("ldmatrix.sync.aligned.m8n8.{}.shared.b16 {{$registers}}, [$row];", form)));
      finish(table.add(
          "stmatrix." + form, Meaning::StoreMatrix, "stmatrix",
          {output("row", OperandKind::Shared),
           input("registers", OperandKind::Registers, kUInt32, matrices)},
          fmt::format("stmatrix.sync.aligned.m8n8.{}.shared.b16 [$row], {{$registers}};", form)));
    }
  }
}

void add_async_copies(Table& table) {
  for (const int bytes : {4, 8, 16}) {
    table
        .add(fmt::format("cp.async.{}", bytes), Meaning::AsyncCopy, "sm_80",
             {output("destination", OperandKind::Shared), input("source", OperandKind::Global),
              value("valid")},
             fmt::format("cp.async.{}.shared.global [$destination], [$source], {}, $valid;",
                         bytes == 16 ? "cg" : "ca", bytes))
        .bytes = bytes;
  }
  table.add("cp.async.commit", Meaning::AsyncCommit, "sm_80", {}, "cp.async.commit_group;");
  table.add("cp.async.wait", Meaning::AsyncWait, "sm_80", {count()}, "cp.async.wait_group $count;");
}

void add_tensor_copies(Table& table) {
  std::vector<Operand> coordinates;
  std::string place;
  for (int rank = 1; rank <= 5; ++rank) {
    coordinates.push_back(value(fmt::format("c{}", rank - 1)));
    place += fmt::format("{}$c{}", rank == 1 ? "" : ", ", rank - 1);
    const std::string box = fmt::format("[$map, {{{}}}]", place);
    const auto add = [&](const std::string& name, Meaning meaning, std::vector<Operand> operands,
                         const std::string& spelling, const char* feature = "tma") {
      operands.insert(operands.end(), coordinates.begin(), coordinates.end());
      table.add(fmt::format("tma.{}.{}d", name, rank), meaning, feature, operands, spelling);
    };
    const Operand destination = output("destination", OperandKind::Shared);
    const Operand source = input("source", OperandKind::Shared);
    const auto load = [&](const char* window, const std::string& modifier) {
      return fmt::format(
          "cp.async.bulk.tensor.{}d.shared::{}.global.mbarrier::complete_tx::bytes{} "
          "[$destination], {}, [$barrier]",
          rank, window, modifier, box);
    };
    // Where a chip has no multicast, ptxas puts a call into the driver beside each load that names
    // the cluster's shared memory. But CUDA before 12.8 has no other form.
    for (const std::string hint : {"", ".evict_first", ".evict_last"}) {
      const auto hinted = [&](const char* window, const std::string& modifier, const char* more) {
        if (hint.empty()) return load(window, modifier) + more + ";";
        return fmt::format(
            "{{ .reg .b64 policy; createpolicy.fractional.L2::{}.b64 policy, 1.0; {}{}, policy; }}",
            hint.substr(1), load(window, modifier + ".L2::cache_hint"), more);
      };
      add("load" + hint, Meaning::TensorLoad, {destination, tensor_map(), mbarrier()},
          hinted("cluster", "", ""), "multicast");
      add("block_load" + hint, Meaning::TensorLoad, {destination, tensor_map(), mbarrier()},
          hinted("cta", "", ""));
      add("multicast" + hint, Meaning::TensorLoadMulticast,
          {destination, tensor_map(), mbarrier(), input("blocks", OperandKind::Value, kUInt16)},
          hinted("cluster", ".multicast::cluster", ", $blocks"), "multicast");
    }
    add("prefetch", Meaning::Prefetch, {tensor_map()},
        fmt::format("cp.async.bulk.prefetch.tensor.{}d.L2.global {};", rank, box));
    add("store", Meaning::TensorStore, {source, tensor_map()},
        fmt::format("cp.async.bulk.tensor.{}d.global.shared::cta.bulk_group {}, [$source];", rank,
                    box));
    add("add", Meaning::TensorAdd, {source, tensor_map()},
        fmt::format(
            "cp.reduce.async.bulk.tensor.{}d.global.shared::cta.add.bulk_group {}, [$source];",
            rank, box));
  }
  table.add("tma.commit", Meaning::TensorCommit, "tma", {}, "cp.async.bulk.commit_group;");
  table.add("tma.wait_read", Meaning::TensorWaitRead, "tma", {count()},
            "cp.async.bulk.wait_group.read $count;");
  table.add("tma.wait", Meaning::TensorWait, "tma", {count()}, "cp.async.bulk.wait_group $count;");
  table.add("tma.prefetch_map", Meaning::Prefetch, "tma", {tensor_map()},
            "prefetch.tensormap [$map];");
  // Programmatic dependent launch.
  table.add("launch.release", Meaning::LaunchOrder, "dependent_launch", {},
            "griddepcontrol.launch_dependents;");
  // Only a condition makes ptxas work `after` out first, while the wait hides what that costs.
  table.add("launch.wait", Meaning::LaunchOrder, "dependent_launch", {value("after")},
            "{ .reg .pred p; setp.ge.s32 p, $after, 0; @p griddepcontrol.wait; }");
  table.add("fence.proxy", Meaning::ProxyFence, "tma", {}, "fence.proxy.async.shared::cta;");
}

void add_prefetches(Table& table) {
  for (const std::string level : {"L1", "L2", "L2::evict_normal", "L2::evict_last"}) {
    table.add("prefetch." + level, Meaning::Prefetch, level.size() > 2 ? "sm_80" : "sm_75",
              {input("element", OperandKind::Global)}, "prefetch.global." + level + " [$element];");
  }
}

/// What passes data between the shared memories of a cluster.
void add_remote_accesses(Table& table) {
  const std::string mapped = "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, ";
  for (const auto& [bytes, form] :
       {std::pair{2, "b16"}, {4, "b32"}, {8, "v2.b32"}, {16, "v4.b32"}}) {
    const Operand source = bytes == 2 ? input("source", OperandKind::Registers, kUInt16)
                                      : input("source", OperandKind::Registers, kUInt32, bytes / 4);
    table
        .add(fmt::format("cluster.store.{}", bytes), Meaning::MoveRemote, "clusters",
             {output("destination", OperandKind::Shared), source, value("block")},
             mapped + fmt::format("$destination, $block; st.shared::cluster.{} [remote], {}; }}",
                                  form, bytes > 4 ? "{$source}" : "$source"))
        .bytes = bytes;
  }
  table.add("cluster.fence", Meaning::ProxyFence, "clusters", {},
            "fence.acq_rel.cluster; fence.proxy.async;");
  // The plain forms order only the accesses of one block.
  table.add(
      "mbarrier.release_remote", Meaning::MbarrierArriveRemote, "clusters",
      {mbarrier(), value("block")},
      mapped +
          "$barrier, $block; mbarrier.arrive.release.cluster.shared::cluster.b64 _, [remote]; }");
  table.add("mbarrier.acquire_remote", Meaning::MbarrierWait, "clusters",
            {mbarrier(), value("parity")},
            "{ .reg .pred done; retry: "
            "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [$barrier], $parity; "
            "@!done bra retry; }");
}

void add_barriers(Table& table) {
  table.add("bar.sync", Meaning::BarrierSync, "sm_75", {value("id"), value("threads")},
            "bar.sync $id, $threads;");
  table.add("bar.arrive", Meaning::BarrierArrive, "sm_75", {value("id"), value("threads")},
            "bar.arrive $id, $threads;");
  table.add("warp.sync", Meaning::WarpSync, "sm_75", {}, "bar.warp.sync 0xffffffff;");
  table.add("elect", Meaning::Elect, "tma", {output("chosen", OperandKind::Registers)},
            "{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 $chosen, 1, 0, p; }");
  table.add("cluster.sync", Meaning::ClusterSync, "clusters", {},
            "barrier.cluster.arrive; barrier.cluster.wait;");
  // Waits for no earlier store to land. It orders only what mbarrier.init_fence has released.
  table.add("cluster.meet", Meaning::ClusterSync, "clusters", {},
            "barrier.cluster.arrive.relaxed; barrier.cluster.wait;");
  // The two halves of those, between which a thread may work.
  table.add("cluster.arrive", Meaning::ClusterSync, "clusters", {}, "barrier.cluster.arrive;");
  table.add("cluster.arrive_relaxed", Meaning::ClusterSync, "clusters", {},
            "barrier.cluster.arrive.relaxed;");
  table.add("cluster.wait", Meaning::ClusterSync, "clusters", {}, "barrier.cluster.wait;");
  table.add("mbarrier.init", Meaning::MbarrierInit, "tma", {mbarrier(), value("arrivals")},
            "mbarrier.init.shared::cta.b64 [$barrier], $arrivals;");
  table.add("mbarrier.init_fence", Meaning::MbarrierInitFence, "tma", {},
            "fence.mbarrier_init.release.cluster;");
  table.add("mbarrier.arrive", Meaning::MbarrierArrive, "tma", {mbarrier()},
            "mbarrier.arrive.shared::cta.b64 _, [$barrier];");
  table.add("mbarrier.arrive_remote", Meaning::MbarrierArriveRemote, "clusters",
            {mbarrier(), value("block")},
            "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, $barrier, $block; "
            "mbarrier.arrive.shared::cluster.b64 _, [remote]; }");
  table.add("mbarrier.arrive_expect", Meaning::MbarrierArriveExpect, "tma",
            {mbarrier(), value("bytes")},
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], $bytes;");
  table.add("mbarrier.expect", Meaning::MbarrierExpect, "tma", {mbarrier(), value("bytes")},
            "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$barrier], $bytes;");
  table.add("mbarrier.wait", Meaning::MbarrierWait, "tma", {mbarrier(), value("parity")},
            "{ .reg .pred done; retry: "
            "mbarrier.try_wait.parity.shared::cta.b64 done, [$barrier], $parity; "
            "@!done bra retry; }");
  table.add("registers.grow", Meaning::RegistersGrow, "setmaxnreg", {count()},
            "setmaxnreg.inc.sync.aligned.u32 $count;");
  table.add("registers.shrink", Meaning::RegistersShrink, "setmaxnreg", {count()},
            "setmaxnreg.dec.sync.aligned.u32 $count;");
}

}  // namespace

std::vector<Instruction> gpu_memory_instructions() {
  Table table;
  add_moves(table);
  add_word_arithmetic(table);
  add_matrix_moves(table);
  add_async_copies(table);
  add_tensor_copies(table);
  add_prefetches(table);
  add_remote_accesses(table);
  add_barriers(table);
  return table.take();
}

}  // namespace smalti
