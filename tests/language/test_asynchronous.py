"""Kernels that schedule themselves, and TileLang's emitter of matrix instructions."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import smalti
import smalti.language as T
from smalti.compat._emitters import TensorCoreIntrinEmitter
from snippets import counting, ints, run
from targets import Target, gpu_targets

ANY_GPU = [Target(name) for name in ("emulator:sm_80", *gpu_targets()[:1])]
HOPPER = [Target("emulator:sm_90a")] + [Target("cuda")] * ("cuda:sm_89" in gpu_targets())


def small_integers(*shape, dtype=np.float16):
    return np.random.default_rng(len(shape) + shape[0]).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize("target", HOPPER)
def test_a_producer_feeds_a_consumer_through_mbarriers(target):
    a, b, c = small_integers(64, 256), small_integers(256, 64), np.zeros((64, 64), np.float32)

    @run(a, b, c, on=target, threads=256)
    def _(A, B, C):
        left, right = (T.alloc_shared((2, 64, 64), T.float16) for _ in range(2))
        total = T.alloc_fragment((64, 64), T.float32)
        full, empty = T.alloc_barrier([128, 128]), T.alloc_barrier([128, 128])
        with T.ws(1):
            for k in range(4):
                T.barrier_wait(empty[k % 2], k // 2 ^ 1)
                T.tma_copy(A[0, k * 64], left[k % 2, :, :], barrier=full[k % 2])
                T.tma_copy(B[k * 64, 0], right[k % 2, :, :], barrier=full[k % 2])
                T.barrier_arrive(full[k % 2])
        with T.ws(0):
            T.clear(total)
            for k in range(4):
                T.barrier_wait(full[k % 2], k // 2)
                T.wgmma_gemm(left[k % 2, :, :], right[k % 2, :, :], total)
                T.wait_wgmma(0)
                T.barrier_arrive(empty[k % 2])
            T.copy(total, C)

    assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


@pytest.mark.parametrize("target", HOPPER)
def test_a_programs_own_refill_does_not_overtake_its_reads(target):
    x, y = counting(4 * 32, 64), np.zeros((32, 64), np.int32)

    @run(x, y, on=target, threads=256)
    def _(X, Y):
        tile, total = T.alloc_shared((32, 64), T.int32), T.alloc_fragment((32, 64), T.int32)
        full, empty = T.alloc_barrier(128), T.alloc_barrier(128)
        with T.ws(1):
            for k in range(4):
                T.barrier_wait(empty, k % 2 ^ 1)
                T.tma_copy(X[k * 32, 0], tile, barrier=full)
                T.barrier_arrive(full)
        with T.ws(0):
            T.clear(total)
            for k in range(4):
                T.barrier_wait(full, k % 2)
                for i, j in T.Parallel(32, 64):
                    total[i, j] += tile[i, j]
                T.barrier_arrive(empty)
            T.copy(total, Y)

    assert_array_equal(y, x.reshape(4, 32, 64).sum(0))


@pytest.mark.parametrize("target", HOPPER)
def test_cp_async_fills_with_zeros_past_the_edge_or_the_predicate(target):
    x, y = counting(30, 8) + 1, np.full((2, 32, 8), -1, np.int32)

    @run(x, y, on=target, threads=64)
    def _(X, Y):
        by_hand, whole = T.alloc_shared((32, 8), T.int32), T.alloc_shared((32, 8), T.int32)
        landed = T.alloc_barrier(64)
        row, column = T.get_thread_binding() // 2, T.get_thread_binding() % 2 * 4
        T.ptx_cp_async(
            T.access_ptr(by_hand[row, column]), T.access_ptr(X[row, column]), 4, row != 3
        )
        T.cp_async_barrier_noinc(landed)
        T.barrier_wait(landed, 0)
        T.async_copy(X[0, 0], whole)
        T.ptx_wait_group(0)
        T.sync_threads()
        T.copy(by_hand, Y[0, 0, 0])
        T.copy(whole, Y[1, 0, 0])

    expected = np.stack([np.pad(x, [(0, 2), (0, 0)])] * 2)
    expected[0, 3] = 0
    assert_array_equal(y, expected)


@pytest.mark.parametrize("target", HOPPER)
@pytest.mark.parametrize("threads", [256, 512])
def test_warpgroups_share_the_columns_of_a_tile_that_another_product_laid_out(target, threads):
    a, b, c = small_integers(64, 64), small_integers(65, 64)[1:], np.zeros((2, 64, 64), np.float32)

    @run(a, b, c, on=target, threads=threads)
    def _(A, B, C):
        left, right = T.alloc_shared(A.shape, A.dtype), T.alloc_shared(B.shape, B.dtype)
        first, second = T.alloc_fragment(A.shape, C.dtype), T.alloc_fragment(A.shape, C.dtype)
        T.copy(A, left)
        T.copy(B, right)
        T.wgmma_gemm(left, right, first, transpose_B=True, clear_accum=True)
        T.wgmma_gemm(left, right, second, transpose_A=True, clear_accum=True)
        T.wait_wgmma(0)
        T.copy(first, C[0, :, :])
        T.copy(second, C[1, :, :])

    assert_array_equal(c, [a.astype(np.float32) @ b.T, a.T.astype(np.float32) @ b])


@pytest.mark.parametrize("target", ANY_GPU)
@pytest.mark.parametrize(
    ("dtype", "a_transposed", "b_transposed"),
    [
        ("float16", False, True),
        ("float16", True, False),
        ("int8", False, True),
        ("int8", True, False),
        ("float32", True, True),
    ],
)
def test_the_emitter_multiplies_matrices(target, dtype, a_transposed, b_transposed):
    sums = "int32" if dtype == "int8" else "float32"
    a, b = small_integers(64, 64, dtype=dtype), small_integers(64, 32, dtype=dtype)
    stored_a, stored_b = (a.T if a_transposed else a).copy(), (b.T if b_transposed else b).copy()
    c = np.zeros((64, 32), sums)
    emitter = TensorCoreIntrinEmitter(
        dtype, dtype, sums, a_transposed, b_transposed, 2, 2, 32, 16, 64
    )

    @run(stored_a, stored_b, c, on=target)
    def _(A, B, C):
        left, right = T.alloc_shared(A.shape, dtype), T.alloc_shared(B.shape, dtype)
        a_part = T.alloc_local(2 * emitter.local_size_a, dtype)
        b_part = T.alloc_local(emitter.local_size_b, dtype)
        c_part = T.alloc_local(2 * emitter.local_size_out, sums)
        T.copy(A, left)
        T.copy(B, right)
        T.clear(c_part)
        for step in range(64 // emitter.micro_size_k):
            emitter.ldmatrix_a(a_part, left, step)
            emitter.ldmatrix_b(b_part, right, step)
            emitter.mma(a_part, b_part, c_part)
        emitter.stmatrix(c_part, C)

    assert_array_equal(c, a.astype(sums) @ b.astype(sums))


@pytest.mark.parametrize("target", ANY_GPU)
def test_a_warp_issues_matrix_instructions_by_name(target):
    a, b = small_integers(16, 16, dtype="float16"), small_integers(8, 16, dtype="float16")
    c = np.zeros((16, 8), np.float32)

    @run(a, b, c, on=target, threads=32)
    def _(A, B, C):
        lane, half = T.get_thread_binding(), T.type_annotation("float16")
        left, right = T.alloc_shared(A.shape, half), T.alloc_shared(B.shape, half)
        parts, sums = T.alloc_local(12, half), T.alloc_local(4, T.float32)
        T.copy(A, left)
        T.copy(B, right)
        T.clear(sums)
        T.tvm_storage_sync("shared")
        T.ptx_ldmatrix(False, 4, T.access_ptr(left[lane % 16, lane // 16 * 8]), parts.access_ptr())
        after = T.tvm_access_ptr(half, parts.data, 8, 4, 2)
        T.ptx_ldmatrix(False, 2, T.access_ptr(right[lane % 8, lane // 8 % 2 * 8]), after)
        form = "m16n8k16", "row", "col", "fp16", "fp16", "fp32"
        T.ptx_mma("float32", *form, parts.data, 0, parts.data, 8, sums.data, 0, False)
        for i in range(4):
            C[i // 2 * 8 + lane // 4, lane % 4 * 2 + i % 2] = sums[i]

    assert_array_equal(c, a.astype(np.float32) @ b.T)


@T.prim_func
def imported(X: T.Tensor((32,), T.int32)):
    with T.Kernel(1, threads=32, prelude="__device__ int twice(int x) { return 2 * x; }"):
        T.import_source("__device__ void bump(int* x) { *x += 1; }")
        own = T.alloc_local(1, T.int32)
        own[0] = T.call_extern(T.int32, "twice", X[T.get_thread_binding()])
        T.call_extern("bump", T.access_ptr(own, "rw"), dtype=T.int32)
        X[T.get_thread_binding()] = own[0]


def test_imported_source_compiles_for_cuda_and_is_refused_elsewhere():
    assert "bump(" in smalti.compile(imported, target="cuda:sm_80").get_kernel_source()
    with pytest.raises(smalti.CompileError, match="twice"):
        smalti.compile(imported, target="reference")


def test_imported_source_runs_on_a_gpu(gpu_target):
    x = counting(32)
    gpu_target.run(imported, x)
    assert_array_equal(x, 2 * counting(32) + 1)


@pytest.mark.parametrize("target", ANY_GPU)
def test_the_programs_named_barriers_order_its_roles_and_are_its_alone(target):
    x, y = counting(128), ints(128)

    @run(x, y, on=target, threads=256)
    def _(X, Y):
        thread = T.get_thread_binding()
        first, second = T.alloc_shared(128, T.int32), T.alloc_shared(128, T.int32)
        with T.ws(0):
            T.sync_threads(1, 256)
            Y[thread] = second[127 - thread]
        with T.ws(1):
            first[thread - 128] = X[thread - 128]
            second[thread - 128] = first[(thread + 40) % 128]
            T.named_barrier_arrive(1, 256)

    assert_array_equal(y, np.roll(x, -40)[::-1])


@pytest.mark.parametrize("target", ANY_GPU)
def test_without_automatic_barriers_those_of_two_roles_are_one(target):
    @T.prim_func
    def hand_over(X: T.Tensor((128,), T.int32), Y: T.Tensor((128,), T.int32)):
        with T.Kernel(1, threads=256):
            first, second = T.alloc_shared(128, T.int32), T.alloc_shared(128, T.int32)
            if T.get_thread_binding() < 128:
                T.sync_threads()
                for i in T.Parallel(128):
                    second[127 - i] = first[i]
                T.copy(second, Y)
            else:
                T.copy(X, first)
                T.sync_threads()

    x, y = counting(128), ints(128)
    target.run(hand_over, x, y, pass_configs={"tl.disable_thread_storage_sync": True})
    assert_array_equal(y, x[::-1])


@pytest.mark.parametrize(("columns", "threads"), [(256, 256), (256, 128)])
def test_a_wide_product_has_its_registers_where_two_blocks_would_fit(columns, threads):
    @T.prim_func
    def product(
        A: T.Tensor((4096, 512), T.float16),
        B: T.Tensor((columns, 512), T.float16),
        C: T.Tensor((4096, columns), T.float16),
    ):
        with T.Kernel(64, threads=threads) as block:
            a, b = T.alloc_shared((64, 32), T.float16), T.alloc_shared((columns, 32), T.float16)
            c = T.alloc_fragment((64, columns), T.float32)
            T.clear(c)
            for k in T.Pipelined(16, num_stages=3):
                T.copy(A[block * 64, k * 32], a)
                T.copy(B[0, k * 32], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C[block * 64, 0])

    assert "wgmma" in smalti.compile(product, target="cuda:sm_90a").get_kernel_source()


@pytest.mark.parametrize("target", ANY_GPU)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_thread_needs_no_barrier_for_what_a_loop_layout_had_it_copy(target, is_async):
    layout = T.Fragment((2, 1, 512), lambda i, _, j: (j // 4 % 64 * 2 + i, j // 256 * 4 + j % 4))

    @T.prim_func
    def gather(X: T.Tensor((2, 512), T.int32), Y: T.Tensor((128,), T.int32)):
        with T.Kernel(1, threads=128):
            tile, thread = T.alloc_shared((2, 512), T.int32), T.get_thread_binding()
            (T.async_copy if is_async else T.copy)(X, tile, loop_layout=layout)
            T.ptx_wait_group(0)
            Y[thread] = tile[thread % 2, 256 + thread // 2 * 4]

    x, y = counting(2, 512), ints(128)
    kernel = target.run(gather, x, y, pass_configs={"tl.disable_thread_storage_sync": True})
    assert_array_equal(y, x[:, 256::4].T.ravel())
    assert not re.search(r"bar\.sync", kernel.get_kernel_source())
