"""What TileLang's libraries write by hand: descriptors, CUDA, hints and TVM's expressions."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import smalti
import smalti.language as T
from printed_kernels import assert_round_trip
from smalti import _kernel
from smalti.compat._modules import ALIASES
from targets import require_hopper

tirx, tilelang = ALIASES["tvm.tirx"], ALIASES["tilelang"]


def source_of(func, **options):
    return smalti.compile(func, target="cuda:sm_90a", **options).get_kernel_source()


def run_on_gpu(target, func, *arguments, **options):
    """Without a GPU, imported source can only be compiled."""
    if target.device != "cuda":
        if target == "emulator:sm_90a":
            source_of(func, **options)
        pytest.skip("only a GPU runs imported source")
    target.run(func, *arguments, **options)


# ---- Descriptors.


def described(swizzle, annotated=True):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(X: T.Tensor((rows, 128), T.float16), Y: T.Tensor((16, 128), T.float16), at: T.int32):
        with T.Kernel(1, threads=32):
            tile, loaded = T.alloc_shared((16, 128), T.float16), T.alloc_barrier(1)
            if annotated:
                T.annotate_layout({tile: tilelang.layout.make_swizzled_layout(tile)})
            if T.get_thread_binding() == 0:
                T.mbarrier_arrive_expect_tx(loaded, 16 * 128 * 2)
                for panel in T.unroll(2):
                    boxes = T.create_tma_descriptor(
                        6, 2, X.data, 128, rows, 2, 256, 64, 16, 1, 1, 0, swizzle, 2, 0
                    )
                    to = T.address_of(tile[0, 64 * panel])
                    T.tma_load(boxes, loaded[0], to, 64 - 64 * panel, at, 1)
            T.mbarrier_wait_parity(loaded, 0)
            T.copy(tile, Y)

    return main


def test_a_load_through_a_descriptor_lands_in_a_swizzled_tile(target):
    require_hopper(target)
    x = np.random.default_rng(0).standard_normal((20, 128)).astype(np.float16)
    y, expected = np.ones((16, 128), np.float16), np.zeros((16, 128), np.float16)
    expected[:13] = np.roll(x[7:], 64, 1)
    target.run(described(3), x, y, 7)
    assert_array_equal(y, expected)


def test_printing_a_descriptor_as_python_is_refused():
    with pytest.raises(smalti.CompileError, match="to_python cannot print"):
        smalti.compile(described(3), target="emulator").to_python()


def test_a_descriptor_whose_swizzle_is_not_the_tiles_is_refused():
    with pytest.raises(smalti.CompileError, match=r"swizzles 0 bytes.* of tile swizzles 128"):
        smalti.compile(described(0), target="emulator")


STORE = """
#include <cstdint>
#include <cuda.h>
TL_DEVICE void store_box(const CUtensorMap& map, const void* tile, int row) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {0, %2}], [%1];"
               :: "l"((std::uint64_t)&map), "r"((unsigned)__cvta_generic_to_shared(tile)), "r"(row)
               : "memory");
}
"""


def test_imported_source_stores_through_a_descriptor_and_the_program_waits(target):
    require_hopper(target)

    @T.prim_func
    def main(Y: T.Tensor((8, 32), T.int32)):
        with T.Kernel(1, threads=32, prelude=STORE):
            tile = T.alloc_shared((4, 32), T.int32)
            for i, j in T.Parallel(4, 32):
                tile[i, j] = i * 32 + j
            T.fence_proxy_async()
            T.sync_threads()
            if T.get_thread_binding() == 0:
                boxes = T.create_tma_descriptor(
                    3, 2, Y.data, 32, 8, 4, 128, 32, 4, 1, 1, 0, 0, 0, 0
                )
                T.call_extern("handle", "store_box", boxes, T.address_of(tile[0, 0]), 2)
                T.tma_store_arrive()
                T.tma_store_wait(0)

    assert re.search(r"store_box\(.*commit_group.*wait_group.read 0", source_of(main), re.DOTALL)
    y = np.zeros((8, 32), np.int32)
    run_on_gpu(target, main, y)
    assert_array_equal(y[2:6].ravel(), np.arange(128))
    assert not y[:2].any() and not y[6:].any()


def test_a_demanded_tma_copy_may_start_at_a_column_that_is_read(target):
    require_hopper(target)

    @T.prim_func
    def main(X: T.Tensor((8, 64), T.int32), At: T.Tensor(1, T.int32), Y: T.Tensor((8, 8), T.int32)):
        with T.Kernel(1, threads=32):
            tile, loaded = T.alloc_shared((8, 8), T.int32), T.alloc_barrier(32)
            T.tma_copy(X[0, At[0]], tile, barrier=loaded, eviction_policy="evict_last")
            T.mbarrier_arrive(loaded)
            T.mbarrier_wait_parity(loaded, 0)
            T.copy(tile, Y)

    x, y = np.arange(512, dtype=np.int32).reshape(8, 64), np.zeros((8, 8), np.int32)
    kernel = target.run(main, x, np.array([12], np.int32), y)
    assert_array_equal(y, x[:, 12:20])
    if target.device == "cpu":
        assert "evict_last" in source_of(main)
        with pytest.raises(smalti.Error, match="misaligned"):
            kernel(x, np.array([13], np.int32), y)


# ---- Hints.


def test_a_pipelined_copy_keeps_its_eviction_policy():
    @T.prim_func
    def main(A: T.Tensor((64, 1024), T.float16), C: T.Tensor((64, 64), T.float32)):
        with T.Kernel(1):
            a, c = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
            T.clear(c)
            for k in T.Pipelined(16, num_stages=3):
                T.copy(A[0, k * 64], a, eviction_policy="evict_first")
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, C)

    assert "L2::evict_first" in source_of(main, plan={"producer": True})


def test_hints_change_no_result_and_reach_the_gpus_code(target):
    @T.prim_func
    def main(X: T.Tensor(64, T.int32), Y: T.Tensor(64, T.int32)):
        with T.Kernel(2, threads=32) as bx:
            at = bx * 32 + T.get_thread_binding()
            T.prefetch_l2(X[at], "evict_last")
            T.pdl_sync()
            Y[at] = X[at] + 1
            T.pdl_trigger()

    x, y = np.arange(64, dtype=np.int32), np.zeros(64, np.int32)
    kernel = target.run(main, x, y)
    assert_array_equal(y, x + 1)
    if target == "emulator:sm_90a":
        assert kernel.plan["early_launch"]
        assert_round_trip(kernel)
        assert re.search(r"griddepcontrol.wait.*prefetch.global.L2", source_of(main), re.DOTALL)


# ---- Kernels in CUDA.

TRANSPOSE = """
// __global__ void not_this_one(int* Y) {}
extern "C" __global__ void __launch_bounds__(32) turn(const float* X, float scale, float* Y) {
  __shared__ float tile[4][8];
  tile[threadIdx.y][threadIdx.x] = X[blockIdx.x * 32 + threadIdx.y * blockDim.x + threadIdx.x];
  __syncthreads();
  const int flat = threadIdx.y * blockDim.x + threadIdx.x;
  Y[(gridDim.x - 1 - blockIdx.x) * 32 + flat] = scale * tile[flat % 4][flat / 4];
}
"""


def in_cuda(source, **options):
    @T.prim_func
    def main(
        Y: T.Tensor((3, 8, 4), T.float32), X: T.Tensor((3, 4, 8), T.float32), scale: T.float32
    ):
        T.CUDASourceCodeKernel(3, threads=(8, 4), source_code_or_path=source, **options)

    return main


def test_a_kernel_in_cuda_gets_the_functions_parameters_by_name(target, tmp_path):
    (tmp_path / "turn.cu").write_text(TRANSPOSE)
    main = in_cuda(tmp_path / "turn.cu")
    assert re.search(r"turn\(\(float\*\)&X_\[0\], scale_, \(float\*\)&Y_\[0\]\);", source_of(main))
    x, y = np.arange(96, dtype=np.float32).reshape(3, 4, 8), np.zeros((3, 8, 4), np.float32)
    run_on_gpu(target, main, y, x, 2.0)
    assert_array_equal(y, 2 * x[::-1].transpose(0, 2, 1))


def test_a_kernel_in_cuda_is_launched_with_its_own_grid(target):
    rows = T.dynamic("rows")
    source = "__global__ void k(int* Y) { Y[blockIdx.y * gridDim.x + blockIdx.x] = blockIdx.y; }"

    @T.prim_func
    def main(Y: T.Tensor((rows, 3), T.int32)):
        T.CUDASourceCodeKernel(3, rows, threads=1, source_code_or_path=source)

    assert "keep the grid's order" in smalti.compile(main, target="cuda:sm_90a").explain()
    y = np.zeros((5, 3), np.int32)
    run_on_gpu(target, main, y)
    assert_array_equal(y, np.indices(y.shape)[0])


def test_a_tensor_that_imported_source_takes_as_constant_is_not_written():
    def written(source):
        return smalti.compile(in_cuda(source), target="cuda:sm_90a")._written

    assert written(TRANSPOSE) == [0]
    assert written(TRANSPOSE.replace("const float* X", "float* const X")) == [0, 1]


def test_a_kernel_in_cuda_that_does_not_match_is_refused():
    with pytest.raises(smalti.CompileError, match="no __global__ function other"):
        in_cuda(TRANSPOSE, entry_name="other")
    with pytest.raises(smalti.CompileError, match="turn takes factor, which is no parameter"):
        in_cuda(TRANSPOSE.replace("scale", "factor"))


def test_a_callback_is_refused_only_for_a_kernel_that_it_would_edit(monkeypatch):
    monkeypatch.setattr(_kernel, "cuda_checks", [])
    tilelang.register_cuda_postproc(lambda code, target: code.replace("scale *", "scale /"))
    source_of(in_cuda(TRANSPOSE.replace("scale *", "scale +")))
    with pytest.raises(smalti.CompileError, match="edits the CUDA of main"):
        source_of(in_cuda(TRANSPOSE))


# ---- Expressions.


def bound(value, body):
    variable = tirx.Var("operand", value.dtype)
    return tirx.Let(variable, value, body(variable))


def test_lets_nest_inside_an_expression(target):
    @T.prim_func
    def main(X: T.Tensor(32, T.float32), Y: T.Tensor(32, T.float32)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                Y[i] = bound(X[i] + 1, lambda a: a + bound(a * a, lambda b: b * b - a))

    x, y = np.arange(32, dtype=np.float32) / 8, np.zeros(32, np.float32)
    target.run(main, x, y)
    assert_allclose(y, (x + 1) ** 4, rtol=1e-6)
    assert isinstance(T.float32(1), tirx.FloatImm) and not isinstance(T.int32(1), tirx.FloatImm)


def test_a_call_inside_a_let_waits_for_its_variable(target):
    def inverse(a):
        return bound(T.call_extern("float32", "__fdividef", 1.0, a), lambda b: b * b + a)

    @T.prim_func
    def main(X: T.Tensor(32, T.float32), Y: T.Tensor(32, T.float32)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                Y[i] = bound(X[i] + 1, inverse)

    assert str(main).count("__fdividef") == 1
    x, y = np.arange(32, dtype=np.float32), np.zeros(32, np.float32)
    run_on_gpu(target, main, x, y)
    assert_allclose(y, (x + 1) ** -2 + x + 1, rtol=1e-5)


def nth_set_bit(mask, base, offset):
    if offset == 0:
        return base if mask >> base & 1 else 0xFFFFFFFF
    places = [i for i in (range(base, 32) if offset > 0 else range(base, -1, -1)) if mask >> i & 1]
    return places[abs(offset) - 1] if abs(offset) <= len(places) else 0xFFFFFFFF


def test_the_scalar_intrinsics_agree_with_numpy(target):
    @T.prim_func
    def main(A: T.Tensor((2, 256), T.float16), B: T.Tensor((3, 256), T.int32),
             X: T.Tensor((3, 256), T.float16), Y: T.Tensor(256, T.uint32)):  # fmt: skip
        with T.Kernel(1):
            for i in T.Parallel(256):
                X[0, i] = tirx.call_intrin(
                    "float16", tirx.op.Op.get("tl.max_nan"), A[0, i], A[1, i]
                )
                X[1, i] = T.call_intrin("float16", "tl.min_nan", A[0, i], A[1, i])
                X[2, i] = T.clamp_symmetric(A[0, i], 0.5)
                Y[i] = T.__fns(B[0, i], B[1, i], B[2, i])

    random = np.random.default_rng(0)
    a = random.standard_normal((2, 256)).astype(np.float16)
    a[random.random(a.shape) < 0.2] = np.nan
    ranges = (-(2**31), 2**31), (0, 32), (-9, 10)
    b = np.array([random.integers(*each, 256) for each in ranges], np.int32)
    x, y = np.zeros((3, 256), np.float16), np.zeros(256, np.uint32)
    target.run(main, a, b, x, y)
    assert_array_equal(x, [np.maximum(*a), np.minimum(*a), np.clip(a[0], -0.5, 0.5)])
    assert y.tolist() == [nth_set_bit(*each) for each in b.T.tolist()]


def test_plain_python_opens_loops_with_with(target):
    def triangle(out):
        with T.serial(4) as row, T.serial(row + 1) as column:
            T.buffer_store(out, row - column + 1, [row, column])

    @T.prim_func
    def main(Y: T.Tensor((4, 4), T.int32)):
        with T.Kernel(1, threads=1):
            triangle(Y)

    y = np.zeros((4, 4), np.int32)
    target.run(main, y)
    assert_array_equal(y, np.tril(np.subtract(*np.indices((4, 4))) + 1))


def test_a_variable_that_varied_by_thread_may_later_lead_to_a_barrier(target):
    @T.prim_func
    def main(X: T.Tensor(64, T.int32), Y: T.Tensor(64, T.int32)):
        with T.Kernel(1, threads=64):
            tx, held = T.get_thread_binding(), T.alloc_var(T.int32)
            passed = T.alloc_shared(64, T.int32)
            held = X[tx]
            if tx < 32:  # The others keep what they hold.
                held = tx
                T.sync_threads()
            passed[tx] = held
            T.sync_threads()
            held = passed[5]
            if held > 0:
                held = X[tx] * 2
                T.sync_threads()
                passed[tx] = held
                T.sync_threads()
                held = passed[7]
            Y[tx] = held + passed[63 - tx]

    x, y = np.arange(64, dtype=np.int32), np.zeros(64, np.int32)
    target.run(main, x, y)
    assert_array_equal(y, 14 + 2 * x[::-1])


# ---- Loops that lean on TileLang's layouts.


def test_a_loop_that_runs_past_the_fragment_that_it_scales_stops_there(target):
    @T.prim_func
    def main(X: T.Tensor((16, 8), T.int32)):
        with T.Kernel(1, threads=32):
            tile = T.alloc_fragment((16, 8), T.int32)
            T.copy(X, tile)
            for i, j in T.Parallel(16, 32):
                tile[i, j] *= i
            T.copy(tile, X)

    x = np.ones((16, 8), np.int32)
    with pytest.warns(smalti.CompileWarning, match="counts to 32, and stops at the end of axis 1"):
        target.run(main, x)
    assert_array_equal(x, np.indices(x.shape)[0])


def rescaled(counts):
    @T.prim_func
    def main(S: T.Tensor(64, T.int32), X: T.Tensor((64, 16), T.int32)):
        with T.Kernel(1):
            scales, tile = T.alloc_fragment(64, T.int32), T.alloc_fragment((64, 16), T.int32)
            T.copy(S, scales)
            T.copy(X, tile)
            changes = T.alloc_var(T.int32, 0)
            for i in T.Parallel(64):
                scales[i] -= 1
                if scales[i] != 1:
                    changes = changes + 1 if counts else 1
            if changes == 1:
                for i, j in T.Parallel(64, 16):
                    tile[i, j] *= scales[i]
            T.copy(tile, X)

    return main


def test_a_flag_that_one_parallel_loop_raises_guards_the_next(target):
    random = np.random.default_rng(0)
    scales, x = random.integers(0, 3, 64, np.int32), random.integers(1, 99, (64, 16), np.int32)
    expected = x * (scales[:, None] - 1)
    with pytest.warns(smalti.CompileWarning, match="one for each element of scales"):
        target.run(rescaled(counts=False), scales, x)
    assert_array_equal(x, expected)


def test_a_count_that_would_depend_on_the_layout_is_still_refused():
    with pytest.raises(smalti.CompileError, match="changes is private to a thread"):
        smalti.compile(rescaled(counts=True), target="reference")
