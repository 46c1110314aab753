"""Parts of TileLang that its libraries use, and that the tutorials do not."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import smalti
import smalti.language as T
from printed_kernels import assert_round_trip
from targets import require_hopper


def integers(*shape, dtype=np.int32):
    return np.random.default_rng(0).integers(-128, 128, shape).astype(dtype)


def refused(text):
    return pytest.raises(smalti.CompileError, match=text)


# ---- Reductions of local arrays.


def test_each_thread_reduces_its_own_array(target):
    @T.prim_func
    def main(X: T.Tensor((32, 3, 5), T.int8), Y: T.Tensor((32, 9), T.int32)):
        with T.Kernel(1, threads=32):
            tx, own = T.get_thread_binding(), T.alloc_local((3, 5), T.int8)
            sums, sizes = T.alloc_local(5, T.int32), T.alloc_local((3, 1), T.int32)
            least = T.alloc_var(T.int32)
            T.copy(X[tx, :, :], own)
            T.fill(sums, 1000)
            T.reduce_sum(own, sums, dim=0, clear=False)
            T.reduce_absmax(own, sizes)
            T.reduce_min(sums[1:4], least, dim=0)
            T.copy(sums, Y[tx, 0:5])
            T.copy(sizes[:, 0], Y[tx, 5:8])
            Y[tx, 8] = least

    x, y = integers(32, 3, 5, dtype=np.int8), np.zeros((32, 9), np.int32)
    x[0, 0, 0] = -128
    target.run(main, x, y)
    sums = x.sum(1) + 1000
    assert_array_equal(y, np.c_[sums, abs(x.astype(int)).max(2), sums[:, 1:4].min(1)])


def test_a_local_maximum_keeps_a_nan_only_when_asked(target):
    @T.prim_func
    def main(X: T.Tensor((4, 4), T.float16), Y: T.Tensor((4, 2), T.float16)):
        with T.Kernel(1, threads=4):
            tx = T.get_thread_binding()
            own, most = T.alloc_local(4, T.float16), T.alloc_local(2, T.float16)
            T.copy(X[tx, :], own)
            T.reduce_max(own, most[0:1])
            T.reduce_max(own, most[1:2], annotations={"nan_propagate": True})
            T.copy(most, Y[tx, :])

    x, y = integers(4, 4, dtype=np.float16), np.zeros((4, 2), np.float16)
    x[1, 0] = x[2, 3] = np.nan
    target.run(main, x, y)
    assert_array_equal(y, np.c_[np.nanmax(x, 1), x.max(1)])


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (lambda: T.alloc_fragment(2, T.int32), "is not local to a thread"),
        (lambda: T.alloc_local(4, T.int32), "cannot be reduced into"),
    ],
)
def test_a_local_reduction_needs_a_local_result_of_its_shape(result, text):
    with refused(text):

        @T.prim_func
        def _():
            with T.Kernel(1):
                T.reduce_sum(T.alloc_local((2, 4), T.int32), result())


# ---- Variables of vector types.


def test_a_vector_variable_is_carried_round_a_loop_and_read_by_value(target):
    @T.prim_func
    def main(X: T.Tensor((32, 16), T.int32), Y: T.Tensor((32, 12), T.int32)):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            total, last = T.alloc_var(T.int32x4, 7), T.alloc_var("int32x4")
            before = total
            for k in T.serial(4):
                if X[tx, 4 * k] > 0:
                    total += X[tx, 4 * k : 4 * k + 4]
                total, last = T.Shuffle([total], [1, 2, 3, 0]), total
            Y[tx, 0:4], Y[tx, 4:8], Y[tx, 8:12] = total, last, before

    x, y = integers(32, 16), np.zeros((32, 12), np.int32)
    target.run(main, x, y)
    total = before = np.full((32, 4), 7)
    for part in np.split(x, 4, axis=1):
        last = total + part * (part[:, :1] > 0)
        total = np.roll(last, -1, axis=1)
    assert_array_equal(y, np.c_[total, last, before])


# ---- T.sync_grid in a loop.


def test_blocks_pass_values_round_in_a_loop(target):
    @T.macro
    def exchange(Ring, turn, bx, held):
        T.copy(held, Ring[turn, bx, :])
        T.sync_grid()
        for i in T.Parallel(32):
            held[i] += Ring[turn, (bx + 1) % 5, 31 - i] * turn

    @T.prim_func
    def main(X: T.Tensor((5, 32), T.int32)):
        Ring = T.alloc_global((5, 5, 32), T.int32)
        with T.Kernel(5, threads=32) as bx:
            held, count = T.alloc_fragment(32, T.int32), T.alloc_var(T.int32)
            T.copy(X[bx, :], held)
            for turn in T.serial(1, 5):
                count += turn
                if turn != 3:
                    exchange(Ring, turn, bx, held)
            for i in T.Parallel(32):
                X[bx, i] = held[i] + count

    x = integers(5, 32)
    expected = x.copy()
    for turn in (1, 2, 4):
        expected += np.roll(expected, -1, axis=0)[:, ::-1] * turn
    target.run(main, x)
    assert_array_equal(x, expected + 10)


@pytest.mark.parametrize(
    ("leaves", "text"), [(True, "with a `break`"), (False, "under a condition")]
)
def test_a_grid_barrier_that_the_host_cannot_follow_is_refused(leaves, text):
    @T.prim_func
    def main(X: T.Tensor(4, T.int32), n: T.int32):
        with T.Kernel(4, threads=1) as bx:
            for turn in T.serial(2):
                X[bx] += 1
                if leaves and turn == n:
                    break
                if leaves or X[0] < n:
                    T.sync_grid()

    with refused(text):
        smalti.compile(main, target="reference")


# ---- The halves of a cluster's barrier.


def swapping(arrive):
    @T.prim_func
    def main(X: T.Tensor((4, 64), T.int32), Y: T.Tensor((4, 64), T.int32)):
        with T.ClusterKernel(4, cluster_dims=2, threads=64) as bx:
            tx = T.get_thread_binding()
            for _ in T.serial(2):
                X[bx, tx] += bx
                arrive()
                Y[bx, tx] *= 2
                T.cluster_wait()
                Y[bx, tx] += X[bx ^ 1, 63 - tx]
                T.cluster_sync()

    return main


def test_a_block_works_between_arriving_and_waiting(target):
    require_hopper(target)
    x, y = integers(4, 64), np.ones((4, 64), np.int32)
    first, second = ((x + turn * np.arange(4)[:, None])[[1, 0, 3, 2], ::-1] for turn in (1, 2))
    target.run(swapping(T.cluster_arrive), x, y)
    assert_array_equal(y, (2 + first) * 2 + second)


def test_the_halves_of_the_barrier_are_printed_as_python():
    assert_round_trip(smalti.compile(swapping(T.cluster_arrive), target="cuda:sm_90a"))


@pytest.mark.parametrize(
    ("arrive", "text"),
    [
        (T.cluster_arrive_relaxed, "race"),
        (lambda: None, "have not arrived"),
        (lambda: (T.cluster_arrive(), T.cluster_arrive()), "twice in a row"),
    ],
)
def test_the_emulator_finds_a_wrong_arrival(arrive, text):
    with pytest.raises(smalti.Error, match=text):
        smalti.compile(swapping(arrive), target="emulator:sm_90a")(integers(4, 64), integers(4, 64))


# ---- leader_scope_threads.


def test_each_warp_copies_its_own_page(target):
    require_hopper(target)

    @T.prim_func
    def main(
        X: T.Tensor((9, 8, 32), T.int32),
        Pages: T.Tensor(4, T.int32),
        Y: T.Tensor((4, 8, 32), T.int32),
    ):
        with T.Kernel(1, threads=128):
            tile, full = T.alloc_shared((4, 8, 32), T.int32), T.alloc_barrier([32] * 4)
            warp = T.get_warp_idx()
            page = Pages[warp]
            T.tma_copy(X[page, :, :], tile[warp, :, :], barrier=full[warp], leader_scope_threads=32)
            T.barrier_arrive(full[warp])
            T.barrier_wait(full[warp], 0)
            T.tma_copy(tile[warp, :, :], Y[3 - warp, 0, 0], leader_scope_threads=32)

    x, y = integers(9, 8, 32), np.zeros((4, 8, 32), np.int32)
    pages = np.array([7, 0, 8, 2], np.int32)
    target.run(main, x, pages, y)
    assert "cp.async.bulk.tensor" in smalti.compile(main, target="cuda:sm_90a").get_kernel_source()
    assert_array_equal(y, x[pages[::-1]])


# ---- Strided tensors of under 8 bits.


def bytes_of(codes, bits):
    each_bit = codes[..., None] >> np.arange(bits) & 1
    return np.packbits(each_bit.reshape(len(codes), -1), axis=1, bitorder="little")


def incrementing(dtype, stride):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(
        X: T.StridedTensor((rows, 32), (stride, 1), dtype),
        Y: T.StridedTensor((rows, 32), (stride, 1), dtype),
    ):
        with T.Kernel(T.ceildiv(rows, 4), threads=32) as bx:
            tile = T.alloc_fragment((4, 32), T.int32)
            T.copy(X[bx * 4, 0], tile)
            for i, j in T.Parallel(4, 32):
                tile[i, j] += 1
            T.copy(tile, Y[bx * 4, 0])

    return main


@pytest.mark.parametrize(("bits", "stride"), [(4, 50), (3, T.dynamic("stride"))], ids=str)
def test_packed_rows_may_lie_apart(target, bits, stride):
    codes, gap = integers(7, 32) % (2**bits - 1), 9
    x, y = (np.full((7, 4 * bits + gap), 0xA5, np.uint8) for _ in range(2))
    x[:, :-gap] = bytes_of(codes, bits)
    target.run(incrementing(f"uint{bits}", stride), x[:, :-gap], y[:, :-gap])
    assert_array_equal(y[:, :-gap], bytes_of(codes + 1, bits))
    assert (y[:, -gap:] == 0xA5).all()


def test_packed_rows_must_start_on_bytes_where_the_kernel_says():
    with refused("whole bytes"):
        incrementing("uint4", 33)
    for stride, dtype, width in [(50, "uint4", 16), (T.dynamic("stride"), "uint3", 12)]:
        kernel = smalti.compile(incrementing(dtype, stride), target="reference")
        x, y = np.zeros((2, 7, 50), np.uint8)[:, :, :width]
        with pytest.raises(smalti.ArgumentError, match=r"has strides|must be whole bytes"):
            kernel(x, y)


# ---- Flags.


@T.prim_func
def calling(X: T.Tensor(32, T.int32)):
    with T.Kernel(1, threads=32):
        tx = T.get_thread_binding()
        X[tx] = T.call_extern(T.int32, "mine::scaled", X[tx])


def flags_with_header(folder, expression):
    header = folder / "my header.h"
    function = f"__device__ int scaled(int x) {{ return {expression}; }}"
    header.write_text(f"#pragma once\nnamespace mine {{ {function} }}")
    return ["-include", str(header), "-D SCALE=3", "--maxrregcount=64"]


def test_a_header_is_compiled_as_it_is_now_and_sees_the_macros(tmp_path):
    flags = flags_with_header(tmp_path, "x * SCALE")
    kernel = smalti.compile(calling, target="cuda:sm_80", compile_flags=flags)
    assert "#define SCALE 3\n" in kernel.get_kernel_source()
    flags_with_header(tmp_path, "x * OTHER")
    with refused("OTHER"):
        smalti.compile(kernel.prim_func, target="cuda:sm_80", compile_flags=flags)
    with refused("absent.h"):
        smalti.compile(calling, target="cuda:sm_80", compile_flags="-include absent.h")


def test_an_included_function_runs_on_a_gpu(gpu_target, tmp_path):
    x = integers(32)
    gpu_target.run(calling, x, compile_flags=flags_with_header(tmp_path, "x * SCALE"))
    assert_array_equal(x, integers(32) * 3)


def test_a_kernel_that_calls_nothing_needs_no_header():
    flags = ["-include", "tl_templates/cuda/gemm.h"]
    plain, flagged = (
        smalti.compile(swapping(T.cluster_arrive), target="cuda:sm_90a", compile_flags=each)
        for each in ([], flags)
    )
    assert plain.get_kernel_source() == flagged.get_kernel_source()


# ---- Shared memory.


def test_a_large_fragment_that_is_used_row_by_row_needs_no_second_tile(target):
    if target not in ("cpu", "reference"):
        require_hopper(target)

    @T.prim_func
    def main(X: T.Tensor((8, 4096), T.float32)):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((8, 4096), T.float32)
            rows, sums = T.alloc_fragment((8, 4096), T.float32), T.alloc_fragment(8, T.float32)
            T.copy(X, tile)
            T.copy(tile, rows)
            T.reduce_sum(rows, sums)
            for i in T.serial(8):
                for j in T.Parallel(4096):
                    rows[i, j] /= sums[i]
            T.copy(rows, tile)
            T.copy(tile, X)

    x = abs(integers(8, 4096, dtype=np.float32))
    expected = x / x.sum(1, keepdims=True)
    target.run(main, x)
    assert_allclose(x, expected, rtol=1e-6)
