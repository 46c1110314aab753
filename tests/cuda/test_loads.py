"""Loads that are made earlier, wider or once. Each program runs on every target."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import smalti
import smalti.language as T


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(dtype)


def on_hopper(func):
    return smalti.compile(func, target="emulator:sm_90a")


def bytes_read(kernel):
    return sum(line.global_bytes_read for line in kernel.traffic())


def test_a_guarded_value_is_loaded_once_for_all_elements_that_use_it(target):
    n = T.dynamic("n")

    @T.prim_func
    def main(
        Rows: T.Tensor((n,), T.float32),
        All: T.Tensor((n,), T.float32),
        Y: T.Tensor((8, 512), T.float32),
    ):
        with T.Kernel(1, threads=32):
            T.annotate_plan({"threads": 32})
            for i, j in T.Parallel(2, 512):
                Y[i, j] = Rows[i + 1] * All[0] + j

    rows, y = np.float32([5, 7]), np.zeros((8, 512), np.float32)
    kernel = target.run(main, rows, rows, y)
    assert_array_equal(y[:2], np.float32([[35], [0]]) + np.arange(512))
    if target.startswith("emulator"):
        assert bytes_read(kernel) <= 32 * 3 * 4


@pytest.mark.parametrize("dtype", ["uint8", "float16", "int32", "float64", "int64"])
def test_a_guarded_vector_gets_every_word(target, dtype):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n, 64), dtype), Y: T.Tensor((32, 64), dtype)):
        with T.Kernel(1, threads=32):
            T.annotate_plan({"threads": 32})
            T.copy(X[0, 0], Y)

    x, y = integers(20, 64, dtype=dtype), np.ones((32, 64), dtype)
    target.run(main, x, y)
    assert_array_equal(y, np.pad(x, [(0, 12), (0, 0)]))
    source = smalti.compile(main, target="cuda:sm_90a").get_kernel_source()
    words = re.findall(r'"\+r"(\S+\))', source)
    assert len(set(words)) == len(words) > 1


def test_a_load_in_a_branch_is_made_only_where_the_branch_is_taken(target):
    @T.prim_func
    def main(X: T.Tensor((40, 5), T.float16), Y: T.Tensor((40,), T.float32)):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(40):
                total = T.alloc_var(T.float32)
                for j in range(7):
                    if (i + j) % 3 != 0:
                        if j > 0:
                            total += X[i, j - 1]
                    else:
                        total -= X[39 - i, 0]
                Y[i] = total

    x, y = integers(40, 5, dtype=np.float16), np.zeros(40, np.float32)
    kernel = target.run(main, x, y)
    padded, third = np.pad(x, [(0, 0), (1, 1)]), np.indices((40, 7)).sum(0) % 3 == 0
    assert_array_equal(y, np.where(third, -x[::-1, :1], padded).sum(1))
    if target.startswith("emulator"):
        assert bytes_read(kernel) == 2 * (third.sum() + (~third)[:, 1:6].sum())


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_a_loop_with_a_reduction_loads_a_step_ahead(target, steps):
    @T.prim_func
    def main(
        X: T.Tensor((5, 1000), T.float16),
        Order: T.Tensor((6,), T.int32),
        W: T.Tensor((1000,), T.float16),
        Y: T.Tensor((1000,), T.float32),
    ):
        with T.Kernel(1, threads=64):
            x, y = T.alloc_fragment(1000, T.float32), T.alloc_fragment(1000, T.float32)
            top = T.alloc_fragment(1, T.float32)
            T.clear(y)
            for k in range(Order[5]):
                row = Order[k]
                T.copy(X[row, :], x)
                T.reduce_sum(x, top, dim=0)
                for j in T.Parallel(1000):
                    y[j] = 2 * y[j] + x[j] * top[0]
            T.reduce_max(y, top, dim=0)
            for j in T.Parallel(1000):
                Y[j] = (y[j] - top[0]) * W[j]

    x, w, y = integers(5, 1000, dtype=np.float16), integers(1000, dtype=np.float16), integers(1000)
    order, expected = np.int32([3, 0, 4, 4, 1, steps]), np.zeros(1000)
    target.run(main, x, order, w, y)
    for row in x[order[:steps]].astype(float):
        expected = 2 * expected + row * row.sum()
    assert_array_equal(y, (expected - expected.max()) * w)
    assert "X is loaded ahead, into registers" in on_hopper(main).explain()


def test_a_pipelined_copy_into_a_fragment_is_made_a_step_ahead(target):
    @T.prim_func
    def main(
        A: T.Tensor((64, 96), T.float16),
        S: T.Tensor((3, 64), T.float32),
        C: T.Tensor((64, 64), T.float32),
    ):
        with T.Kernel(1, threads=128):
            T.annotate_plan({"split": 1})
            a, scales = T.alloc_shared((64, 32), T.float16), T.alloc_fragment(64, T.float32)
            part, total = (T.alloc_fragment((64, 64), T.float32) for _ in range(2))
            T.clear(total)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.copy(S[k, :], scales)
                T.gemm(a, a, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    total[i, j] += part[i, j] * scales[i]
            T.copy(total, C)

    a, s, c = integers(64, 96, dtype=np.float16), integers(3, 64), np.zeros((64, 64), np.float32)
    target.run(main, a, s, c)
    steps = a.astype(float).reshape(64, 3, 32)
    assert_array_equal(c, np.einsum("ikd,jkd,ki->ij", steps, steps, s))
    assert "S is loaded ahead, into registers" in on_hopper(main).explain()


def test_what_an_earlier_step_wrote_is_not_loaded_ahead(target):
    @T.prim_func
    def main(X: T.Tensor((4, 256), T.float32)):
        with T.Kernel(1, threads=64):
            x, top = T.alloc_fragment(256, T.float32), T.alloc_fragment(1, T.float32)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(X[k, :], x)
                T.reduce_max(x, top, dim=0)
                for j in T.Parallel(256):
                    X[k + 1, 255 - j] = x[j] + top[0]

    x = integers(4, 256)
    expected = [x[0].copy()]
    target.run(main, x)
    for _ in range(3):
        expected.append(expected[-1][::-1] + expected[-1].max())
    assert_array_equal(x, expected)


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("length", [64, 100, 150])
def test_tiles_that_are_loaded_together_and_by_cases_are_copied_asynchronously(
    target, stages, length
):
    @T.prim_func
    def main(
        K: T.Tensor((2, 192, 64), T.float16),
        Length: T.Tensor((1,), T.int32),
        Y: T.Tensor((64, 64), T.float32),
    ):
        with T.Kernel(1, threads=128):
            k, v = T.alloc_shared((64, 64), T.float16), T.alloc_shared((64, 64), T.float16)
            sums, n = T.alloc_fragment((64, 64), T.float32), Length[0]
            T.clear(sums)
            for step in T.Pipelined(3, num_stages=stages):
                if step * 64 + 64 <= n:
                    for i, j in T.Parallel(64, 64):
                        k[i, j] = K[0, step * 64 + i, j]
                        v[i, j] = K[1, step * 64 + i, j]
                else:
                    for i, j in T.Parallel(64, 64):
                        if step * 64 + i >= n:
                            k[i, j] = 0
                            v[i, j] = 0
                        else:
                            k[i, j] = K[0, step * 64 + i, j]
                            v[i, j] = K[1, step * 64 + i, j]
                T.gemm(k, v, sums, transpose_A=True)
            T.copy(sums, Y)

    k, y = integers(2, 192, 64, dtype=np.float16), np.zeros((64, 64), np.float32)
    target.run(main, k, np.int32([length]), y, plan={"split": 1} if target != "reference" else None)
    assert_array_equal(y, k[0, :length].T.astype(float) @ k[1, :length])
    assert "K_held" not in on_hopper(main).get_kernel_source()


@pytest.mark.parametrize("form", ["copies", "gather"])
def test_pages_of_16_tokens_go_through_the_pipeline_by_tma(target, form):
    @T.prim_func
    def main(
        Q: T.Tensor((64, 128), T.float16),
        K: T.Tensor((9, 16, 2, 128), T.float16),
        Table: T.Tensor((12,), T.int32),
        Y: T.Tensor((64, 64), T.float32),
    ):
        with T.Kernel(1, threads=128):
            q, k = T.alloc_shared((64, 128), T.float16), T.alloc_shared((64, 128), T.float16)
            sums = T.alloc_fragment((64, 64), T.float32)
            T.copy(Q, q)
            T.clear(sums)
            for step in T.Pipelined(3, num_stages=2):
                if form == "copies":
                    for p in range(4):
                        T.copy(K[Table[step * 4 + p], :, 1, :], k[p * 16 : p * 16 + 16, :])
                else:
                    for i, d in T.Parallel(64, 128):
                        token = step * 64 + i
                        k[i, d] = K[Table[token // 16], token % 16, 1, d]
                T.gemm(q, k, sums, transpose_B=True)
            T.copy(sums, Y)

    q, k = integers(64, 128, dtype=np.float16), integers(9, 16, 2, 128, dtype=np.float16)
    table, y = np.int32([8, 3, 3, 0, 9, 1, 7, 2, -1, 5, 4, 6]), np.zeros((64, 64), np.float32)
    target.run(main, q, k, table, y)
    pages = np.concatenate([k, np.zeros_like(k[:1])])[table, :, 1].reshape(3, 64, 128)
    assert_array_equal(y, q.astype(float) @ pages.sum(0).T)
    assert "a producer warp loads k by TMA, in 2 stages" in on_hopper(main).explain()


def test_a_tensor_is_overwritten_only_once_every_thread_has_loaded_it(target):
    @T.prim_func
    def main(X: T.Tensor((32, 32), T.float32), Y: T.Tensor((32, 32), T.float32)):
        with T.Kernel(1, threads=64):
            T.annotate_plan({"threads": 64})
            tile, other = T.alloc_shared((32, 32), T.float32), T.alloc_shared(64, T.float32)
            T.copy(X, tile)
            other[T.get_thread_binding()] = 3
            value = other[63 - T.get_thread_binding()]
            X[31 - T.get_thread_binding() // 2, 5] = value
            for i, j in T.Parallel(32, 32):
                Y[i, j] = tile[j, i]

    x, y = integers(32, 32), np.zeros((32, 32), np.float32)
    expected = x.T.copy()
    target.run(main, x, y)
    assert_array_equal(y, expected)
    assert (x[:, 5] == 3).all()


def test_a_nest_of_vector_copies_is_in_flight_at_once(target):
    @T.prim_func
    def main(X: T.Tensor((60, 64), T.float16), Y: T.Tensor((64, 64), T.float16)):
        with T.Kernel(1, threads=64):
            tile, thread = T.alloc_shared((64, 64), T.float16), T.get_thread_binding()
            for r in range(8):
                for v in T.vectorized(8):
                    row, column = r * 8 + thread // 8, thread % 8 * 8 + v
                    tile[row, column] = X[row, column]
            for i, j in T.Parallel(64, 64):
                Y[i, j] = tile[j, i]

    x, y = integers(60, 64, dtype=np.float16), np.ones((64, 64), np.float16)
    target.run(main, x, y)
    assert_array_equal(y, np.pad(x, [(0, 4), (0, 0)]).T)
    assert "cp.async.16" in on_hopper(main).get_kernel_source()


def test_a_short_row_is_loaded_ahead_by_a_few_threads_and_a_short_loop_has_few_buffers(target):
    @T.prim_func
    def main(X: T.Tensor((32, 8), T.uint8), Y: T.Tensor((32,), T.float32)):
        with T.Kernel(1, threads=128):
            tile, sums = T.alloc_shared((32, 4), T.uint8), T.alloc_fragment(32, T.float32)
            T.clear(sums)
            for k in T.Pipelined(2, num_stages=4):
                T.copy(X[0, k * 4], tile)
                for i in T.Parallel(32):
                    sums[i] = sums[i] * 3 + tile[i, 0] - T.float32(tile[i, 3])
            T.copy(sums, Y)

    x, y = (np.arange(256) * 37).astype(np.uint8).reshape(32, 8), np.zeros(32, np.float32)
    target.run(main, x, y)
    assert_allclose(y, x @ np.float32([3, 0, 0, -3, 1, 0, 0, -1]))
    kernel = on_hopper(main)
    assert "cp.async.4" in kernel.get_kernel_source() and "in 2 stages" in kernel.explain()


def test_a_tile_that_is_loaded_transposed_is_stored_as_its_tensor_has_it(target):
    @T.prim_func
    def main(
        A: T.Tensor((64, 32), T.float16),
        B: T.Tensor((48, 32), T.float32),
        C: T.Tensor((64, 48), T.float32),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), T.float16), T.alloc_shared((32, 48), T.float16)
            c = T.alloc_fragment((64, 48), T.float32)
            T.copy(A, a)
            for n, k in T.Parallel(48, 32):
                b[k, n] = B[n, k]
            T.gemm(a, b, c, clear_accum=True)
            T.copy(c, C)

    a, b, c = integers(64, 32, dtype=np.float16), integers(48, 32), np.zeros((64, 48), np.float32)
    target.run(main, a, b, c)
    assert_array_equal(c, a @ b.T)
    assert "b is stored transposed" in on_hopper(main).explain()


def test_an_assumed_multiple_spares_the_second_version_and_is_checked(target):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((2, n), T.float16), Y: T.Tensor((2, n), T.float16)):
        with T.Kernel(T.ceildiv(n, 512), threads=64) as block:
            T.assume(n % 8 == 0)
            T.assume(block < 1)
            T.assume(X[0, 0] > 100)
            for i, j in T.Parallel(2, 512):
                Y[i, block * 512 + j] = -X[i, block * 512 + j]

    x, y = integers(2, 520, dtype=np.float16), np.zeros((2, 520), np.float16)
    kernel = target.run(main, x, y)
    assert_array_equal(y, -x)
    assert "second version" not in kernel.explain()
    with pytest.raises(smalti.ArgumentError, match=r"test_loads.py:\d+: what T.assume promises"):
        target.call(kernel, x[:, :7].copy(), y[:, :7].copy())


def test_explain_names_what_stays_slow():
    @T.prim_func
    def main(X: T.Tensor((64, 1001), T.float16), Index: T.Tensor((1,), T.int32)):
        with T.Kernel(64, threads=32) as row:
            table = T.alloc_local(32, T.float16)
            for i in range(32):
                table[i] = X[0, i]
            scale = table[Index[0] % 32]
            for j in T.Parallel(1000):
                X[row, j] *= scale

    notes = on_hopper(main).explain()
    assert "X is accessed an element at a time" in notes
    assert "table is kept in slow local memory" in notes


@pytest.mark.parametrize("gap", [64, 8, 0])
def test_two_stores_to_one_tensor_are_both_vectors_and_keep_their_order(target, gap):
    @T.prim_func
    def main(X: T.Tensor((512,), T.float16), Y: T.Tensor((8192,), T.float16)):
        with T.Kernel(1, threads=64):
            T.annotate_plan({"threads": 64})
            for i, j in T.Parallel(64, 8):
                Y[i * 128 + j] = X[i * 8 + j] + 1
                Y[i * 128 + j + gap] = X[i * 8 + j] * 2

    x, y = integers(512, dtype=np.float16), np.zeros(8192, np.float16)
    wanted = np.zeros((64, 128), np.float16)
    wanted[:, :8] = x.reshape(64, 8) + 1
    wanted[:, gap : gap + 8] = x.reshape(64, 8) * 2
    target.run(main, x, y)
    assert_array_equal(y, wanted.ravel())
    source = smalti.compile(main, target="cuda:sm_90a").get_kernel_source()
    assert len(re.findall(r"\*\(uint4\*\)&[^=]*Y_", source)) == (2 if gap else 1)


def test_a_gather_under_a_named_guard_is_copied_asynchronously(target):
    @T.prim_func
    def main(X: T.Tensor((5, 6, 6, 32), T.float16), Y: T.Tensor((64, 32), T.float32)):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 32), T.float16)
            total = T.alloc_fragment((64, 32), T.float32)
            T.clear(total)
            for tap in T.Pipelined(27, num_stages=3):
                for i, j in T.Parallel(64, 32):
                    d = i // 16 * 2 + tap // 9 - 1
                    h = i // 4 % 4 * 2 + tap // 3 % 3 - 1
                    w = i % 4 * 2 + tap % 3 - 1
                    inside = d >= 0 and h >= 0 and w >= 0 and d < 5 and h < 6 and w < 6
                    tile[i, j] = T.if_then_else(inside, X[d, h, w, j], 0)
                for i, j in T.Parallel(64, 32):
                    total[i, j] += tile[63 - i, j]
            T.copy(total, Y)

    x, y = integers(5, 6, 6, 32, dtype=np.float16), np.zeros((64, 32), np.float32)
    target.run(main, x, y)
    padded = np.pad(x, [(1, 3), (1, 2), (1, 2), (0, 0)]).astype(np.float32)
    wanted = sum(padded[d::2, h::2, w::2][:4, :4, :4] for d, h, w in np.ndindex(3, 3, 3))
    assert_array_equal(y, wanted.reshape(64, 32)[::-1])
    assert "cp.async.cg" in smalti.compile(main, target="cuda:sm_90a").get_kernel_source()
