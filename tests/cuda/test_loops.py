"""Loops that the GPU back end restates, widens or frees of barriers."""

import random
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import smalti
import smalti.language as T
from snippets import run
from targets import Target


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(dtype)


def source_of(kernel):
    return smalti.compile(kernel.prim_func, target="emulator:sm_90a").get_kernel_source()


def row_sums(blocks):
    @T.prim_func
    def main(X: T.Tensor((blocks * 4, 1024), T.float16), Y: T.Tensor((blocks * 4,), T.float32)):
        with T.Kernel(blocks, threads=128) as block:
            detour, x = T.alloc_shared((4, 1024), T.float16), T.alloc_fragment((4, 1024), T.float32)
            sums = T.alloc_fragment(4, T.float32)
            T.copy(X[block * 4, 0], detour)
            for i in range(4):
                for j in T.Parallel(1024):
                    x[i, j] = detour[i, j]
            T.reduce_sum(x, sums, dim=1)
            T.copy(sums, Y[block * 4])

    return main


def test_rows_that_pass_through_shared_memory_stay_in_registers(target):
    x, y = integers(8, 1024, dtype=np.float16), np.zeros(8, np.float32)
    target.run(row_sums(2), x, y)
    assert_array_equal(y, x.sum(1, dtype=float))
    source = smalti.compile(row_sums(4096), target="emulator:sm_90a").get_kernel_source()
    assert "bar.sync" not in source and "shared" not in source.replace("shared_bytes", "")


def test_only_a_small_grid_gets_more_threads_and_a_pin_forbids_it():
    def threads(blocks, **plan):
        return smalti.compile(row_sums(blocks), target="emulator", plan=plan).plan["threads"]

    assert (threads(2), threads(4096), threads(2, threads=128)) == (512, 128, 128)


def test_rows_that_depend_on_each_other_keep_their_order(target):
    x = integers(4, 256)
    expected = x.cumsum(0)

    @run(x, on=target, threads=64)
    def _(X):
        rows = T.alloc_fragment((4, 256), T.float32)
        T.copy(X, rows)
        for i in range(3):
            for j in T.Parallel(256):
                rows[i + 1, j] += rows[i, j]
        T.copy(rows, X)

    assert_array_equal(x, expected)


def test_rows_that_a_serial_loop_mixes_are_held_by_one_thread(target):
    x, mix, y = integers(4, 512), integers(4, 4), np.zeros((4, 512), np.float32)

    @run(x, mix, y, on=target, threads=128)
    def kernel(X, Mix, Y):
        T.annotate_plan({"threads": 128})
        rows, mixed = T.alloc_fragment((4, 512), T.float32), T.alloc_fragment((4, 512), T.float32)
        T.copy(X, rows)
        for i, j in T.Parallel(4, 512):
            mixed[i, j] = 0
            for k in range(4):
                mixed[i, j] += Mix[i, k] * rows[k, j]
        T.copy(mixed, Y)

    assert_array_equal(y, mix @ x)
    assert "converted" not in kernel.explain()


def test_a_fragment_that_a_loop_reads_by_its_counter_is_converted_once(target):
    e, w, y = integers(256), integers(256, 128), np.zeros(128, np.float32)

    @run(e, w, y, on=target, threads=64)
    def kernel(E, W, Y):
        weights, sums = T.alloc_fragment(256, T.float32), T.alloc_fragment(128, T.float32)
        T.annotate_plan({"split": 1})
        T.copy(E, weights)
        T.clear(sums)
        for i in range(250):
            for j in T.Parallel(128):
                sums[j] += weights[i] * W[i, j]
        T.copy(sums, Y)

    assert_array_equal(y, e[:250] @ w[:250])
    if target.startswith("emulator"):
        assert sum(line.shared_bytes_written for line in kernel.traffic()) == e.nbytes


@pytest.mark.parametrize("count", [0, 3, 8, 21])
def test_a_partly_unrolled_loop_runs_each_step_once_and_in_order(target, count):
    x, y = integers(21, 512), np.zeros(512, np.float32)

    @run(x, np.int32([count - 1]), y, on=target, threads=64)
    def _(X, Last, Y):
        total = T.alloc_fragment(512, T.float32)
        T.clear(total)
        for i in range(Last[0] + 1):
            for j in T.Parallel(512):
                total[j] = X[i, j] * i - total[j]
        T.copy(total, Y)

    signs = (-1) ** np.arange(count)[::-1]
    assert_array_equal(y, (signs * np.arange(count)) @ x[:count])


def test_a_serial_scan_inside_a_parallel_loop_has_wide_accesses(target):
    x = integers(8, 64)
    expected = x.cumsum(1)

    @run(x, on=target, threads=128)
    def kernel(X):
        tile, sums = T.alloc_fragment((8, 64), T.float32), T.alloc_fragment((8, 64), T.float32)
        carry = T.alloc_fragment(8, T.float32)
        T.clear(carry)
        T.copy(X, tile)
        for i in T.Parallel(8):
            for j in range(64):
                carry[i] += tile[i, j]
                sums[i, j] = carry[i]
        T.copy(sums, X)

    assert_array_equal(x, expected)
    assert not re.search(
        r"_moved\w*\[[^]]*lane", re.sub(r"\w+_held\w*\[[^]]*]", "", source_of(kernel))
    )


def test_a_serial_loop_does_not_need_an_aligned_tensor(target):
    x = np.arange(257, dtype=np.float32)

    @run(x[1:], on=target, threads=32)
    def _(X):
        for j in range(8):
            X[T.get_thread_binding() * 8 + j] *= 2

    assert_array_equal(x, np.arange(257) * 2)


def test_a_branch_that_a_run_takes_alike_keeps_its_accesses_wide(target):
    x, y = integers(16, 64, dtype=np.float16), np.ones((16, 64), np.float16)

    @run(x, y, on=target, threads=64)
    def kernel(X, Y):
        for i, j in T.Parallel(16, 64):
            if i % 3 == 0:
                Y[i, j] = X[i, j] + 1
            else:
                Y[i, 63 - j] = 5

    assert_array_equal(y, np.where(np.arange(16)[:, None] % 3 == 0, x + 1, 5))
    assert "issue move." in source_of(kernel)


def test_what_a_variable_was_just_set_to_is_known(target):
    x, y = integers(4, 1024), np.zeros(512, np.float32)

    @run(x, np.int32([1]), y, on=target, threads=32)
    def kernel(X, Which, Y):
        start = T.alloc_var(T.int32)
        start = Which[0] * 512
        for k in range(2):
            if k == 1:
                start = 4
                for j in T.Parallel(256):
                    Y[256 + j] = X[1, start + j]
        for j in T.Parallel(256):
            Y[j] = X[0, start + j]

    assert_array_equal(y, x[:2, 4:260].ravel())
    assert "move.16" in source_of(kernel)


def test_a_variable_that_overflows_is_not_taken_to_be_positive(target):
    x, y = np.float32([1, 2]), np.ones(32, np.float32)

    @run(x, np.uint16([60000]), y, on=target, threads=32)
    def _(X, Size, Y):
        index = T.alloc_var(T.int32)
        index = T.int32(Size[0]) * 60000
        Y[T.get_thread_binding()] = X[index] + T.if_then_else(index < 0, 7, 0)

    assert_array_equal(y, np.full(32, 7))


def test_a_tile_that_atomics_add_to_stays_in_shared_memory(target):
    x = integers(256)
    expected = x + 1

    @run(x, on=target, threads=64)
    def _(X):
        tile = T.alloc_shared(256, T.float32)
        T.copy(X, tile)
        for i in T.Parallel(256):
            T.atomic_add(tile[i], 1)
        T.copy(tile, X)

    assert_array_equal(x, expected)


def test_a_few_registers_at_a_run_time_index_stay_registers(target):
    x, y = integers(32, 4, 2), np.zeros((32, 4, 2), np.float32)

    @run(x, y, on=target, threads=32)
    def kernel(X, Y):
        held, thread = T.alloc_local((4, 2), T.float32), T.get_thread_binding()
        for i, j in T.grid(4, 2):
            held[i, j] = X[thread, i, j]
        for i, j in T.grid(4, 2):
            Y[thread, i, j] = held[(i + thread) % 4, j]

    assert_array_equal(y, [np.roll(rows, -thread, 0) for thread, rows in enumerate(x)])
    assert "local memory" not in kernel.explain()


def test_a_corner_of_a_product_s_fragment_needs_no_conversion(target):
    a, c = integers(64, 64, dtype=np.float16), np.zeros((64, 64), np.float32)

    @run(a, c, on=target)
    def kernel(A, C):
        tile, sums = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
        T.copy(A, tile)
        T.gemm(tile, tile, sums, clear_accum=True)
        for i, j in T.Parallel(32, 40):
            sums[i + 24, j + 3] += i - j
        T.copy(sums, C)

    expected = a.astype(float) @ a
    expected[24:56, 3:43] += np.subtract.outer(range(32), range(40))
    assert_array_equal(c, expected)
    assert "converted" not in kernel.explain()


def test_threads_that_keep_to_their_own_elements_need_no_barrier(target):
    x, y = integers(32, 128, dtype=np.float16), np.zeros((32, 128), np.float16)

    @run(x, y, on=target, threads=64)
    def kernel(X, Y):
        tile, held = T.alloc_shared((32, 128), T.float16), T.alloc_local(4, T.float16)
        row, column = T.get_thread_binding() // 32 * 16, T.get_thread_binding() % 32 * 4
        for i in range(16):
            for j in T.vectorized(4):
                held[j] = X[row + i, column + j]
                tile[row + i, column + j] = held[j] + 1
        for i in range(16):
            for j in T.vectorized(4):
                Y[row + i, column + j] = tile[row + 15 - i, column + j]

    assert_array_equal(y, x.reshape(2, 16, 128)[:, ::-1].reshape(32, 128) + 1)
    assert "bar.sync" not in source_of(kernel)


def owned_place(rng):
    """Gives each of 64 threads 4 of 256 places. Two seldom agree, but often nearly."""
    places = [0, 1, 2, 3, 4, 5, 6, 7]
    if rng.random() < 0.5:
        a, b = rng.sample(range(8), 2)
        places[a], places[b] = places[b], places[a]
    offset, turn = rng.choice([0, 0, 0, 1, 4, 64]), rng.choice([0, 0, 0, 1])

    def place(thread, step):
        bits = [(step + thread * turn) % 4 // 2**i % 2 for i in range(2)]
        bits += [thread // 2**i % 2 for i in range(6)]
        return sum(bit * 2**at for bit, at in zip(bits, places, strict=True)) + offset

    return place


@pytest.mark.parametrize("seed", range(40))
def test_a_barrier_is_left_out_only_where_no_two_threads_meet(seed):
    rng = random.Random(seed)
    write, read = owned_place(rng), owned_place(rng)
    threads, steps = np.indices((64, 4))
    y, expected = np.zeros((3, 64, 4), np.int32), np.zeros(320, np.int32)

    @run(y, on=Target("emulator"), threads=64)
    def _(Y):
        tile, thread = T.alloc_shared(320, T.int32), T.get_thread_binding()
        T.clear(tile)
        for turn in range(3):
            for step in range(4):
                tile[write(thread, step)] = thread * 4 + step + turn * 1000
            for step in range(4):
                Y[turn, thread, step] = tile[read(thread, step)]

    for turn in range(3):
        expected[write(threads, steps)] = threads * 4 + steps + turn * 1000
        assert_array_equal(y[turn], expected[read(threads, steps)])
