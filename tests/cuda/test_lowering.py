"""Programs that take the GPU back end's less common ways, on every target."""

import numpy as np
import pytest

import smalti
import smalti.language as T
from examples.gemm import gemm


def integers(*shape, dtype=np.float16):
    return np.random.default_rng(len(shape)).integers(-2, 3, shape).astype(dtype)


def two_products():
    @T.prim_func
    def kernel(
        Q: T.Tensor((64, 32), T.float16),
        K: T.Tensor((224, 32), T.float16),
        Out: T.Tensor((64, 32), T.float32),
    ):
        with T.Kernel(1):
            q = T.alloc_fragment((64, 32), T.float16)
            p = T.alloc_fragment((64, 32), T.float16)
            s, out = T.alloc_fragment((64, 32), T.float32), T.alloc_fragment((64, 32), T.float32)
            k = T.alloc_shared((32, 32), T.float16)
            T.copy(Q, q)
            T.clear(out)
            for step in T.Pipelined(7, num_stages=2):
                T.copy(K[step * 32, 0], k)
                T.gemm(q, k, s, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 32):
                    p[i, j] = T.cast(s[i, j], T.int32) % 7
                T.gemm(p, k, out)
            T.copy(out, Out)

    return kernel


def test_an_operand_in_registers_survives_every_iteration(target):
    q, k, out = integers(64, 32), integers(7, 32, 32).reshape(224, 32), np.zeros((64, 32), "f")
    target.run(two_products(), q, k, out)
    np.testing.assert_array_equal(out, q.astype(float) @ k.T % 7 @ k)


def test_only_a_reused_operand_is_renewed_for_the_assembler():
    source = smalti.compile(two_products(), target="cuda:sm_90a").get_kernel_source()
    renewed = [line for line in source.splitlines() if "prmt.b32" in line]
    assert len(renewed) == 1
    assert "&q_[" in renewed[0]


def test_gathered_and_piecewise_tiles_are_loaded_ahead(target):
    @T.prim_func
    def kernel(
        A: T.Tensor((100, 64), T.float16),
        Rows: T.Tensor((5, 64), T.int32),
        B: T.Tensor((320, 64), T.float16),
        Out: T.Tensor((64, 64), T.float32),
    ):
        with T.Kernel(1):
            a = T.alloc_shared((64, 64), T.float16)
            b = T.alloc_shared((64, 64), T.float16)
            out = T.alloc_fragment((64, 64), T.float32)
            T.clear(out)
            for step in T.Pipelined(5, num_stages=3):
                for i, j in T.Parallel(64, 64):
                    a[i, j] = T.if_then_else(Rows[step, i] != 7, A[Rows[step, i], j], 0)
                T.copy(B[step * 32, 0], b[:32, :])
                T.copy(B[160 + step * 32, 0], b[32:, :])
                T.gemm(a, b, out)
            T.copy(out, Out)

    a, b, out = integers(100, 64), integers(2, 5, 32, 64), np.zeros((64, 64), np.float32)
    rows = np.random.default_rng(0).integers(0, 110, (5, 64), np.int32)
    notes = target.run(kernel, a, rows, b.reshape(320, 64), out).explain()
    padded = np.concatenate([a, np.zeros((10, 64))])
    padded[7] = 0
    np.testing.assert_array_equal(out, (padded[rows] @ np.concatenate(b, axis=1)).sum(0))
    if target not in ("cpu", "reference"):
        assert "a is loaded ahead" in notes
        assert "loads b by TMA" in notes or "b is loaded ahead" in notes


def test_fragments_too_large_for_the_threads_get_more_threads(target):
    @T.prim_func
    def kernel(X: T.Tensor((256, 128), T.float32), Y: T.Tensor((256, 128), T.float32)):
        with T.Kernel(1, threads=128):
            T.annotate_min_blocks_per_sm(1)
            x, peak = T.alloc_fragment((256, 128), T.float32), T.alloc_fragment((256,), T.float32)
            T.copy(X, x)
            T.reduce_max(x, peak)
            for i, j in T.Parallel(256, 128):
                Y[i, j] = x[i, j] - peak[i]

    x, y = integers(256, 128, dtype=np.float32), np.zeros((256, 128), np.float32)
    notes = target.run(kernel, x, y).explain()
    np.testing.assert_array_equal(y, x - x.max(1, keepdims=True))
    assert ("has 256 threads" in notes) == (target not in ("cpu", "reference"))


def test_a_reshaped_accumulator_stays_in_its_registers(target):
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), T.float16), Out: T.Tensor((64, 2), T.float32)):
        with T.Kernel(1):
            a, s = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
            sums = T.alloc_fragment((64, 2), T.float32)
            T.copy(A, a)
            T.gemm(a, a, s, clear_accum=True)
            T.reduce_sum(T.reshape(s, (64, 2, 32)), sums)
            T.copy(sums, Out)

    a, out = integers(64, 64), np.zeros((64, 2), np.float32)
    notes = target.run(kernel, a, out).explain()
    np.testing.assert_array_equal(out, (a.astype(float) @ a).reshape(64, 2, 32).sum(2))
    assert "converted" not in notes


def test_a_half_written_fragment_can_change_its_layout(target):
    @T.prim_func
    def kernel(X: T.Tensor((32, 64), T.float32), Y: T.Tensor((64, 32), T.float32)):
        with T.Kernel(1):
            x = T.alloc_fragment((64, 64), T.float32)
            y = T.alloc_fragment((64, 64), T.float32)
            T.copy(X, x[:32, :])
            T.clear(y)
            for i, j in T.Parallel(32, 32):
                y[i, j] = x[i, j] + x[j, i]
            T.copy(y[:, :32], Y)

    x, y = integers(32, 64, dtype=np.float32), np.ones((64, 32), np.float32)
    notes = target.run(kernel, x, y).explain()
    np.testing.assert_array_equal(y, np.pad(x[:, :32] + x[:, :32].T, ((0, 32), (0, 0))))
    assert ("converted" in notes) == (target not in ("cpu", "reference"))


def test_a_store_stops_at_the_end_of_a_row_that_is_no_multiple_of_sixteen_bytes(target):
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), T.float16), Out: T.StridedTensor((64, 6), (16, 1), T.float32)):
        with T.Kernel(1):
            a, s = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
            T.copy(A, a)
            T.gemm(a, a, s, clear_accum=True)
            T.copy(s, Out[0, 0])

    a, out = integers(64, 64), np.full((64, 16), 99, np.float32)
    assert "by TMA" not in target.run(kernel, a, out[:, :6]).explain()
    np.testing.assert_array_equal(out[:, :6], (a.astype(float) @ a)[:, :6])
    assert (out[:, 6:] == 99).all()


def test_a_role_of_per_thread_code_runs_beside_the_others():
    @T.prim_func
    def kernel(X: T.Tensor((4, 128), T.float32), Y: T.Tensor((4, 128), T.float32)):
        with T.Kernel(1, threads=256):
            tx = T.get_thread_binding()
            tile, first = T.alloc_shared((128,), T.float32), T.alloc_shared((128,), T.float32)
            full, empty = T.alloc_barrier(128), T.alloc_barrier(128)
            T.copy(X[0, :], first)
            if tx >= 128:
                for k in T.serial(4):
                    T.barrier_wait(empty, (k + 1) % 2)
                    tile[255 - tx] = X[k, tx - 128]
                    T.barrier_arrive(full)
            else:
                for k in T.serial(4):
                    T.barrier_wait(full, k % 2)
                    for i in T.Parallel(128):
                        Y[k, i] = tile[i] + first[127 - i]
                    T.barrier_arrive(empty)

    x = integers(4, 128, dtype=np.float32)
    np.testing.assert_array_equal(smalti.compile(kernel, -1, "emulator")(x), (x + x[0])[:, ::-1])


@pytest.mark.parametrize("columns", [1, 4, 5, 17])
def test_uneven_blocks_each_run_once_however_they_are_matched(target, columns):
    rows = 401 if target.device == "cuda" else 9

    @T.prim_func
    def prefix_sums(
        A: T.Tensor((columns, 64), T.float32), B: T.Tensor((rows, columns, 64), T.float32)
    ):
        with T.Kernel(columns, rows) as (column, row):
            tile, total = T.alloc_shared(64, T.float32), T.alloc_fragment(64, T.float32)
            T.clear(total)
            for k in T.Pipelined(column + 1, num_stages=2):
                T.copy(A[k, 0], tile)
                for i in T.Parallel(64):
                    total[i] += tile[i]
            for i in T.Parallel(64):
                B[row, column, i] += total[i]

    a = np.arange(columns * 64, dtype=np.float32).reshape(columns, 64)
    b = np.zeros((rows, columns, 64), np.float32)
    kernel = target.run(prefix_sums, a, b)
    np.testing.assert_array_equal(b, np.broadcast_to(a.cumsum(0), b.shape))
    assert ("persistent" in kernel.explain()) == (target in ("cuda", "emulator:sm_90a"))


def test_a_matrix_is_read_along_its_rows_though_a_vector_comes_first():
    @T.prim_func
    def product(
        X: T.Tensor(32, T.float32), W: T.Tensor((32, 128), T.float32), Y: T.Tensor(128, T.float32)
    ):
        with T.Kernel(1):
            terms, sums = T.alloc_fragment((32, 128), T.float32), T.alloc_fragment(128, T.float32)
            for k, n in T.Parallel(32, 128):
                terms[k, n] = X[k] * W[k, n]
            T.reduce_sum(terms, sums, dim=0)
            T.copy(sums, Y)

    x, w = integers(32, dtype="f"), integers(32, 128, dtype="f")
    kernel = smalti.compile(product, 2, "emulator")
    np.testing.assert_array_equal(kernel(x, w), x @ w)
    assert sum(line.uncoalesced_sectors for line in kernel.traffic()) == 0


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("columns", "route"), [(136, "by TMA"), (131, "by rows")])
def test_a_product_that_is_stored_transposed_is_staged(target, dtype, columns, route):
    @T.prim_func
    def kernel(
        A: T.Tensor((columns, 32), T.float16),
        B: T.Tensor((40, 32), T.float16),
        Out: T.Tensor((40, columns), dtype),
    ):
        with T.Kernel(2) as bx:
            a, b = T.alloc_shared((128, 32), T.float16), T.alloc_shared((48, 32), T.float16)
            c = T.alloc_fragment((128, 48), T.float32)
            T.copy(A[bx * 128, 0], a)
            T.copy(B[0, 0], b)
            T.gemm(a, b, c, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(128, 48):
                Out[j, bx * 128 + i] = c[i, j]

    a, b, out = integers(columns, 32), integers(40, 32)[::-1].copy(), np.zeros((40, columns), dtype)
    notes = target.run(kernel, a, b, out).explain()
    np.testing.assert_array_equal(out, b.astype(float) @ a.T)
    if target in ("emulator:sm_90a", "cuda"):
        assert f"each warp stores its part {route}" in notes


def test_lanes_take_neighbouring_elements_of_rows_that_are_not_aligned():
    @T.prim_func
    def kernel(X: T.Tensor((4, 1025), T.float16), Y: T.Tensor((4, 1025), T.float16)):
        with T.Kernel(4) as row:
            for j in T.Parallel(1024):
                Y[row, j] = X[row, j] + 1

    x, y = integers(4, 1025), np.zeros((4, 1025), np.float16)
    compiled = smalti.compile(kernel, target="emulator")
    compiled(x, y)
    np.testing.assert_array_equal(y[:, :-1], x[:, :-1] + 1)
    # A warp's 64 bytes straddle one sector more than they fill.
    accesses = 2 * 4 * 1024 // 32
    assert sum(line.uncoalesced_sectors for line in compiled.traffic()) <= accesses


def test_sums_are_right_where_products_stand_around_a_loop_of_products(target):
    @T.prim_func
    def kernel(A: T.Tensor((128, 256), T.float16), Out: T.Tensor((2, 128, 128), T.float32)):
        with T.Kernel(1):
            a, first = T.alloc_shared((128, 64), T.float16), T.alloc_shared((128, 64), T.float16)
            c = T.alloc_fragment((128, 128), T.float32)
            T.copy(A[0, 0], first)
            T.clear(c)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[0, k * 64], a)
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, Out[0, :, :])
            T.gemm(first, first, c, transpose_B=True)
            for _ in T.serial(3):
                T.gemm(first, first, c, transpose_B=True)
            T.gemm(first, first, c, transpose_B=True)
            T.copy(c, Out[1, :, :])

    a, out = integers(128, 256), np.zeros((2, 128, 128), np.float32)
    target.run(kernel, a, out)
    whole, first = (each.astype(float) @ each.T for each in (a, a[:, :64]))
    np.testing.assert_array_equal(out, [whole, whole + 5 * first])


def test_blocks_share_the_loads_of_rows_that_straddle_cache_lines(target):
    program = gemm(250, 120, 200, 64, 64, 64)
    a, b, c = integers(250, 200), integers(200, 1, 120)[:, 0], np.zeros((250, 120), np.float16)
    target.run(program, a, b, c)
    np.testing.assert_array_equal(c, a.astype(float) @ b)
    large = gemm(1400, 1400, 3000, 128, 128, 64, 6, 256)
    assert smalti.compile(large, target="emulator:sm_90a").explain().count("blocks at once") >= 1


@pytest.mark.parametrize("stages", [2, 3, 5])
def test_stages_go_round_through_loops_whose_lengths_are_read(target, stages):
    steps = np.array([3, 0, 7, 1, 0, 6], np.int32)

    @T.prim_func
    def kernel(
        A: T.Tensor((64, 448), T.float16),
        Steps: T.Tensor((6,), T.int32),
        Out: T.Tensor((6, 64, 64), T.float32),
    ):
        with T.Kernel(1):
            a, c = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
            for turn in T.serial(6):
                T.clear(c)
                for k in T.Pipelined(Steps[turn], num_stages=stages):
                    T.copy(A[0, k * 64], a)
                    T.gemm(a, a, c, transpose_B=True)
                T.copy(c, Out[turn, :, :])

    a, out = integers(64, 448), np.ones((6, 64, 64), np.float32)
    target.run(kernel, a, steps, out)
    np.testing.assert_array_equal(out, [a[:, :k].astype(float) @ a[:, :k].T for k in 64 * steps])
