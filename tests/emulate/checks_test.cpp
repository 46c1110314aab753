#include <numeric>

#include "emulate/lowered_kernel.h"

namespace smalti {
namespace {

class Checks : public testing::Test {
 protected:
  Checks() { std::iota(input.begin(), input.end(), 100); }

  std::vector<int32_t> input = std::vector<int32_t>(2048);
  std::vector<int32_t> output = std::vector<int32_t>(64);
  LoweredKernel k{64};
  Expr t = k.thread;
  Buffer in = k.tensor("in", kInt32, input);
  Buffer out = k.tensor("out", kInt32, output);
  Buffer tile = k.shared("tile", kInt32, 2048);
  Buffer held = k.local("held", kInt32, 4);
  Stmt fill = k.store(tile, t, load(in, {t}));
};

TEST_F(Checks, ABarrierOrdersAWriteBeforeAnotherWarpsRead) {
  k.run({fill, k.barrier(), k.store(out, t, load(tile, {63 - t}))});
  for (int i = 0; i < 64; ++i) EXPECT_EQ(output[i], 163 - i);
}

TEST_F(Checks, ARaceNamesBothLinesBothThreadsAndTheAddress) {
  EXPECT_TRUE(mentions(k.fault({fill, k.store(out, t, load(tile, {t % 32}))}),
                       {"kernel.py:2: race on element 0 of tile (shared address 0x400)",
                        "thread 32 of block (0, 0, 0) reads it",
                        "thread 0 of block (0, 0, 0) wrote it at kernel.py:1"}));
}

TEST_F(Checks, LanesOfOneWarpRaceUnlessTheWarpSynchronises) {
  const Stmt swap = k.store(out, t, load(tile, {t ^ 1}));
  EXPECT_TRUE(mentions(k.fault({fill, swap}), {"race"}));
  EXPECT_EQ(k.fault({fill, k.issue("warp.sync"), swap}), "");
}

TEST_F(Checks, AWriteRacesWithAnEarlierRead) {
  EXPECT_TRUE(mentions(
      k.fault({fill, k.barrier(), k.store(out, t, load(tile, {63 - t})), k.store(tile, t, 0)}),
      {"race"}));
}

TEST_F(Checks, ThreadsMayWriteOneValueButNotTwo) {
  EXPECT_EQ(k.fault({k.store(tile, 0, 7), k.store(out, t, load(tile, {0}))}), "");
  EXPECT_TRUE(mentions(k.fault({k.store(tile, 0, t / 32)}), {"race"}));
}

TEST_F(Checks, NeighbouringBytesDoNotRace) {
  const Buffer bytes = make_view(tile, kInt8, {64});
  EXPECT_EQ(k.fault({k.store(bytes, t, t), k.store(out, t, load(bytes, {t}))}), "");
}

TEST_F(Checks, ThreadsOfABlockRaceInATensorToo) {
  EXPECT_TRUE(mentions(k.fault({k.store(in, t, t), k.store(out, t, load(in, {63 - t}))}),
                       {"race on element 32 of in"}));
}

TEST_F(Checks, AtomicsRaceWithPlainReadsButNotWithEachOther) {
  const Stmt add = k.at_next_line(Atomic{AtomicOp::Add, address(tile, {0}), 1});
  const Stmt read = k.store(out, t, load(tile, {0}));
  EXPECT_TRUE(mentions(k.fault({fill, k.barrier(), add, read}), {"race"}));
  k.run({fill, k.barrier(), add, k.barrier(), read});
  EXPECT_EQ(output[5], 164);
}

TEST_F(Checks, SharedMemoryMustBeWrittenBeforeItIsRead) {
  EXPECT_TRUE(mentions(k.fault({fill, k.barrier(), k.store(out, t, load(tile, {t + 1}))}),
                       {"element 64 of tile", "never written", "thread 63"}));
}

TEST_F(Checks, ATileDoesNotInheritTheContentsOfOneThatItOverlaps) {
  const Buffer other = k.shared("other", kInt32, 64);
  k.kernel.launch.shared_offsets[other] = 0;
  EXPECT_TRUE(mentions(k.fault({fill, k.store(out, t, load(other, {t}))}), {"never written"}));
}

TEST_F(Checks, AnUndefinedRegisterMayBeComputedWithButNotUsed) {
  const Stmt compute = k.store(held, 1, load(held, {0}) + 1);
  const Expr value = load(held, {1});
  EXPECT_EQ(k.fault({compute, k.store(out, t, select(t < 0, value, 3))}), "");
  EXPECT_TRUE(mentions(k.fault({compute, k.store(out, t, value)}), {"never written", "of out"}));
  EXPECT_TRUE(mentions(k.fault({compute, k.store(out, value & 1, 0)}), {"an index of out"}));
  EXPECT_TRUE(mentions(k.fault({compute, k.when(value < 1, {fill})}), {"a condition"}));
}

TEST_F(Checks, AValueStaysUndefinedOnItsWayThroughSharedMemory) {
  const Block half_set{k.store(held, 0, 5),
                       k.issue("move.8", {address(tile, {t * 2}), address(held, {0})}),
                       k.barrier()};
  const auto then = [&](const Block& rest) {
    Block body = half_set;
    append(body, rest);
    return k.fault(body);
  };
  const Stmt save = k.store(out, t, load(held, {2}));
  EXPECT_EQ(then({k.store(out, t, load(tile, {t * 2}))}), "");
  EXPECT_TRUE(
      mentions(then({k.store(out, t, load(tile, {t}))}), {"never written", "threads 33, 35"}));
  EXPECT_TRUE(
      mentions(then({k.issue("ldmatrix.x1", {address(held, {2}), address(tile, {t % 32 * 4})}),
                     k.when(eq(t % 4, 3), {save})}),
               {"never written", "threads 35, 39"}));
  EXPECT_TRUE(mentions(then({k.at_next_line(Atomic{AtomicOp::Add, address(tile, {1}), 1})}),
                       {"never written"}));
}

TEST_F(Checks, AccessesStayInsideEveryKindOfBuffer) {
  for (const Buffer& buffer : {out, tile, held}) {
    for (const Expr& index : {buffer->shape[0], Expr(-1)}) {
      EXPECT_TRUE(mentions(k.fault({k.when(eq(t, 3), {k.store(buffer, index, 0)})}),
                           {"out of bounds", "thread 3 ", buffer->name}));
    }
  }
}

TEST_F(Checks, VectorsMustBeAligned) {
  EXPECT_TRUE(mentions(k.fault({k.issue("move.16", {address(held, {0}), address(in, {t * 2})})}),
                       {"misaligned", "element 2 of in", "thread 1 "}));
}

TEST_F(Checks, ABarrierThatSomeWarpsSkipIsADeadlock) {
  EXPECT_TRUE(mentions(k.fault({k.when(t < 32, {k.barrier()})}),
                       {"deadlock", "threads 0-31", "barrier 0 has 32 of 64 threads"}));
  EXPECT_TRUE(mentions(k.fault({k.when(t < 5, {k.barrier()})}), {"only threads 0-4"}));
}

TEST_F(Checks, ALoopMayWaitForAnotherWarpButNotForEver) {
  const Expr seen = variable("seen");
  const Stmt spin = k.at_next_line(While{
      bool_constant(true),
      {k.at_next_line(Atomic{AtomicOp::Load, address(out, {0}), {}, seen, MemoryOrder::Acquire}),
       k.when(ne(seen, 0), {k.at_next_line(Break{})})}});
  const Stmt wait = k.when(eq(t, 0), {spin, k.store(out, 1, load(tile, {40}))});
  const auto signal = [&](MemoryOrder order) {
    return k.when(eq(t, 40),
                  {k.at_next_line(Atomic{AtomicOp::Exchange, address(out, {0}), 1, {}, order})});
  };
  EXPECT_TRUE(mentions(k.fault({fill, wait}), {"deadlock", "never ends"}));
  EXPECT_EQ(k.fault({fill, wait, signal(MemoryOrder::Release)}), "");
  EXPECT_EQ(output[1], 140);
  output[0] = 0;
  EXPECT_TRUE(mentions(k.fault({fill, wait, signal(MemoryOrder::Relaxed)}), {"race"}));
}

TEST_F(Checks, LanesLeaveALoopOneByOne) {
  const Expr i = variable("i");
  k.run({k.store(held, 0, 0),
         k.loop(i, t,
                {k.when(eq(i % 2, 1), {k.at_next_line(Continue{})}),
                 k.when(i > 20, {k.at_next_line(Break{})}), k.store(held, 0, load(held, {0}) + i)}),
         k.store(out, t, load(held, {0}))});
  for (int thread = 0; thread < 64; ++thread) {
    int expected = 0;
    for (int i = 0; i < thread && i <= 20; i += 2) expected += i;
    EXPECT_EQ(output[thread], expected);
  }
}

TEST_F(Checks, AnAsynchronousCopyEndsOnlyAtItsWait) {
  const auto copy = [&](int group) {
    return k.issue("cp.async.16", {address(tile, {group * 256 + t * 4}), address(in, {t * 4}), 8});
  };
  const auto body = [&](int pending) {
    return Block{copy(0),
                 k.issue("cp.async.commit"),
                 copy(1),
                 k.issue("cp.async.commit"),
                 k.issue("cp.async.wait", {pending}),
                 k.barrier(),
                 k.store(out, t, load(tile, {t}))};
  };
  EXPECT_TRUE(mentions(k.fault(body(2)), {"race", "by cp.async"}));
  k.run(body(1));
  for (int i = 0; i < 64; ++i) EXPECT_EQ(output[i], i % 4 < 2 ? 100 + i : 0);
}

TEST_F(Checks, AFailedAssertionNamesItsThreads) {
  EXPECT_TRUE(mentions(k.fault({k.at_next_line(Assert{t < 60, "too far"})}),
                       {"kernel.py:2", "threads 60-63", "too far"}));
}

TEST_F(Checks, ExternalCodeIsRefusedByName) {
  try {
    k.run({k.at_next_line(Extern{"decode_nibbles"})});
    FAIL();
  } catch (const CompileError& error) {
    EXPECT_TRUE(mentions(error.what(), {"kernel.py:2", "decode_nibbles"}));
  }
}

TEST_F(Checks, TrafficIsCountedByLine) {
  const auto lines = k.run({fill, k.barrier(), k.store(tile, t * 32, load(in, {t * 8}))});
  ASSERT_EQ(lines.size(), 2);
  EXPECT_EQ(lines[0].location->line, 1);
  EXPECT_EQ(lines[0].global_bytes_read, 256);
  EXPECT_EQ(lines[0].shared_bytes_written, 256);
  EXPECT_EQ(lines[0].bank_conflicts + lines[0].uncoalesced_sectors, 0);
  EXPECT_EQ(lines[1].bank_conflicts, 2 * 31);
  EXPECT_EQ(lines[1].uncoalesced_sectors, 2 * 28);
}

}  // namespace
}  // namespace smalti
