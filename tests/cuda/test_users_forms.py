"""Forms that libraries' kernels take, and that must stay on the fast path."""

import math
import re
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import smalti
import smalti.language as T
from examples.gemm import gemm
from smalti.layout import spatial
from targets import Target, gpu_targets

on_a_gpu = pytest.mark.skipif(not gpu_targets(), reason="it needs a GPU")


def source_of(program):
    return smalti.compile(program, target="cuda:sm_90a").get_kernel_source()


def test_a_vector_store_in_a_branch_needs_no_barrier_among_its_lanes(target):
    @T.prim_func
    def main(Live: T.Tensor(64, T.int32), Y: T.Tensor(800, T.int32)):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            if Live[t] > 0 and t % 13 < 12:
                for e in T.vectorized(4):
                    Y[t // 13 * 48 + t % 13 * 4 + e] = t + e

    live, y = np.arange(64, dtype=np.int32) % 3, np.zeros(800, np.int32)
    target.run(main, live, y)
    expected = np.zeros_like(y)
    for t in range(64):
        if live[t] and t % 13 < 12:
            expected[t // 13 * 48 + t % 13 * 4 :][:4] = t + np.arange(4)
    np.testing.assert_array_equal(y, expected)
    assert "bar.sync" not in source_of(main)


def test_a_branch_that_fixes_an_index_leaves_the_fragment_in_registers(target):
    @T.prim_func
    def main(X: T.Tensor((8, 24), T.float32), Y: T.Tensor(25, T.float32)):
        with T.Kernel(1, threads=32):
            sums = T.alloc_fragment(25, T.float32)
            for j in T.Parallel(25):
                sums[j] = 0
                for k in range(8):
                    if j < 24:
                        sums[j] += X[k, j]
                    else:
                        sums[j] += X[k, 0] * X[k, 0]
            T.copy(sums, Y)

    x, y = np.arange(192, dtype=np.float32).reshape(8, 24), np.zeros(25, np.float32)
    assert "converted" not in target.run(main, x, y).explain()
    np.testing.assert_array_equal(y, [*x.sum(0), x[:, 0] @ x[:, 0]])


def test_64_bits_are_divided_by_32_as_in_python(target):
    random = np.random.default_rng(0)
    wide = [-(2**63), 2**63 - 1, -1, 0, 1, 2**53 + 1, -(2**62) - 1, 2**31, 3 * 2**60]
    wide += [int(x) >> (i % 50) for i, x in enumerate(random.integers(-(2**63), 2**63 - 1, 55))]
    narrow = [-(2**31), 2**31 - 1, -1, 1, 2, -2, 3, -3, 0]
    narrow += [int(x) >> (i % 28) | 1 for i, x in enumerate(random.integers(-(2**31), 2**31, 23))]

    @T.prim_func
    def main(A: T.Tensor(64, T.int64), B: T.Tensor(32, T.int32), Y: T.Tensor((4, 64, 32), T.int64)):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(64, 32):
                Y[0, i, j] = A[i] // B[j]
                Y[1, i, j] = A[i] % B[j]
                Y[2, i, j] = T.truncdiv(A[i], B[j])
                Y[3, i, j] = T.truncmod(A[i], B[j])

    def divided(a, b):
        truncated = math.trunc(Fraction(a, b))
        return (*divmod(a, b), truncated, a - truncated * b)

    y = np.zeros((4, 64, 32), np.int64)
    target.run(main, np.array(wide), np.array(narrow, np.int32), y)
    expected = [[divided(a, b) if b else (0,) * 4 for b in narrow] for a in wide]
    assert (y.transpose(1, 2, 0).astype(object) % 2**64 == np.array(expected, object) % 2**64).all()


def waited_product(imported):
    @T.prim_func
    def main(
        A: T.Tensor((64, 256), T.float16),
        B: T.Tensor((32, 256), T.float16),
        C: T.Tensor((64, 32), T.float32),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), T.float16), T.alloc_shared((32, 32), T.float16)
            c, part = (T.alloc_fragment((64, 32), T.float32) for _ in range(2))
            if imported:
                T.import_source(imported)
            T.clear(c)
            for k in T.Pipelined(8, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.copy(B[0, k * 32], b)
                T.wgmma_gemm(a, b, part, transpose_B=True, clear_accum=True)
                T.wait_wgmma(0)
                for i, j in T.Parallel(64, 32):
                    c[i, j] += T.call_extern("float32", "f", part[i, j]) if imported else part[i, j]
            T.copy(c, C)

    return main


@pytest.mark.parametrize("name", ["emulator:sm_90a", *gpu_targets()[:1]])
def test_a_product_that_the_program_waits_for_gets_a_producer(name):
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, (rows, 256)).astype(np.float16) for rows in (64, 32))
    c = np.zeros((64, 32), np.float32)
    assert Target(name).run(waited_product(""), a, b, c).plan["producer"]
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.T)


@pytest.mark.parametrize(
    ("body", "has_producer"), [("", True), ("__syncthreads();", False), ("x += blockIdx.x;", False)]
)
def test_only_imported_code_that_cannot_tell_goes_with_a_producer(body, has_producer):
    program = waited_product(f"__device__ float f(float x) {{ {body} return x; }}")
    assert smalti.compile(program, target="cuda:sm_90a").plan["producer"] == has_producer


@on_a_gpu
@pytest.mark.parametrize(("blocks", "is_whole"), [(1, True), (16, True), (4000, False)])
def test_a_grid_that_is_resident_waits_for_itself(blocks, is_whole):
    @T.prim_func
    def main(X: T.Tensor((blocks, 64), T.int32), Y: T.Tensor((blocks, 64), T.int32)):
        with T.Kernel(blocks, threads=64) as b:
            kept = T.alloc_fragment(64, T.int32)
            T.copy(X[b, 0], kept)
            for turn in range(3):
                T.copy(kept, Y[b, 0])
                T.sync_grid()
                for i in T.Parallel(64):
                    kept[i] += Y[(b + 1) % blocks, 63 - i] * turn
                T.sync_grid()
            T.copy(kept, Y[b, 0])

    x = np.random.default_rng(0).integers(0, 9, (blocks, 64), np.int32)
    y, expected = np.zeros_like(x), x.copy()
    for turn in range(3):
        expected += np.roll(expected, -1, 0)[:, ::-1] * turn
    assert ("cooperative" in Target("cuda").run(main, x, y).explain()) == is_whole
    np.testing.assert_array_equal(y, expected)


@on_a_gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_imported_code_takes_and_gives_16_bit_floats(dtype):
    @T.prim_func
    def main(X: T.Tensor(64, dtype), Y: T.Tensor((2, 64), dtype)):
        with T.Kernel(1, threads=64):
            T.import_source("template <typename V> __device__ V negated(V x) { return -x; }")
            tx = T.get_thread_binding()
            Y[0, tx] = T.call_extern(dtype, "negated", X[tx] * X[tx])
            Y[1, tx] = T.call_extern(dtype, "negated", T.float32(X[tx]) / 3)

    x = np.random.default_rng(0).standard_normal(64).astype(getattr(ml_dtypes, dtype, dtype))
    y = np.zeros((2, 64), x.dtype)
    Target("cuda").run(main, x, y)
    np.testing.assert_array_equal(y, [-(x * x), (-x.astype(np.float32) / 3).astype(x.dtype)])


@pytest.mark.parametrize("name", ["emulator:sm_90a", *gpu_targets()[:1]])
@pytest.mark.parametrize(("rows", "prefetches"), [(64, True), (128, False)])
def test_tiles_that_one_block_reads_are_prefetched_before_the_wait(name, rows, prefetches):
    program = gemm(rows, 256, 512, block_M=64, block_N=128, block_K=64, stages=8, threads=128)
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype(np.float16) for shape in [(rows, 512), (512, 256)])
    c, plan = np.zeros((rows, 256), np.float16), {"early_launch": True, "split": 1}
    Target(name).run(program, a, b, c, plan=plan)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b)
    source = smalti.compile(program, target="cuda:sm_90a", plan=plan).get_kernel_source()
    before_producers_wait = source.partition("griddepcontrol.wait")[0]
    found = re.findall(r"bulk\.prefetch.*&(\w)_map", before_producers_wait)
    assert found == ["B"] * prefetches and source.count("bulk.prefetch") == len(found)


@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_a_run_that_starts_where_memory_says_is_moved_wide(target, index_type):
    @T.prim_func
    def main(
        X: T.Tensor(4096, T.float16), Starts: T.Tensor(4, index_type), Y: T.Tensor(4096, T.float16)
    ):
        with T.Kernel(4, threads=32) as b:
            for j in T.Parallel(256):
                Y[Starts[3 - b] * 256 + j] = X[Starts[b] * 256 + j]

    x = np.random.default_rng(0).standard_normal(4096).astype(np.float16)
    y, expected = np.zeros((2, 16, 256), np.float16)
    target.run(main, x, np.array([15, 2, 16, -1], index_type), y.reshape(-1))
    target.run(main, x, np.array([3, 9, 0, 7], index_type), y.reshape(-1))
    expected[[7, 0, 9, 3]] = x.reshape(16, 256)[[3, 9, 0, 7]]
    np.testing.assert_array_equal(y, expected)
    assert re.search(r"ld\.global\.nc\.v[24].*\(uint[24]\*\)Y_", source_of(main), re.S)
    assert "not contiguous" not in smalti.compile(main, target="cpu").explain()


@pytest.mark.parametrize("first", [-(1 << 31), -70, 0, 5, (1 << 31) - 200])
def test_a_mask_of_unrolled_lanes_holds_for_any_bound(target, first):
    @T.prim_func
    def main(X: T.Tensor(512, T.float32), Y: T.Tensor(512, T.float16), low: T.int32, high: T.int32):
        with T.Kernel(1, threads=32):
            for j in T.Parallel(512):
                Y[j] = T.float16(X[j] * 3) if low <= j and j < high else T.float16(-2)

    x, y = np.random.default_rng(0).standard_normal(512, np.float32), np.zeros(512, np.float16)
    target.run(main, x, y, first, first + 199)
    is_inside = (first <= np.arange(512)) & (np.arange(512) < first + 199)
    np.testing.assert_array_equal(y, np.where(is_inside, x * 3, -2).astype(np.float16))


@pytest.mark.parametrize(("rows", "side", "is_deepened"), [(1024, 64, True), (1 << 18, 256, False)])
def test_a_loop_gets_stages_in_the_shared_memory_that_is_idle(rows, side, is_deepened):
    program = gemm(rows, side, 4096, block_M=64, block_N=side, block_K=128, stages=2, threads=128)
    plan = smalti.compile(program, target="cuda:sm_90a", plan={"split": 1}).plan
    assert (plan["stages"] > 2) == is_deepened
    assert smalti.compile(program, target="cuda:sm_90a", plan={"stages": 2}).plan["stages"] == 2


@pytest.mark.parametrize("moved_rows", [[], [3], [0, 9, 63]])
@pytest.mark.parametrize("factor", [1.0, 2.0])
def test_a_search_for_factors_that_move_stays_in_registers(target, moved_rows, factor):
    @T.prim_func
    def main(X: T.Tensor((64, 128), T.float32), S: T.Tensor(64, T.float32)):
        with T.Kernel(1, threads=128):
            x, s = T.alloc_fragment((64, 128), T.float32), T.alloc_fragment(64, T.float32)
            T.annotate_layout({x: spatial(32, 4).local(2, 32)})
            T.copy(X, x)
            T.copy(S, s)
            moved = T.alloc_var(T.int32, init=0)
            for i in T.Parallel(64):
                if s[i] != factor:
                    moved = 1
            if moved == 1:
                for i, j in T.Parallel(64, 128):
                    x[i, j] *= s[i]
            T.copy(x, X)

    x, s = np.random.default_rng(0).standard_normal((64, 128), np.float32), np.full(64, factor, "f")
    s[moved_rows] = 0.25
    expected = x * s[:, None] if moved_rows else x.copy()
    target.run(main, x, s)
    np.testing.assert_array_equal(x, expected)
    assert ("bar.sync" not in source_of(main)) == (factor == 1)


def test_a_thread_goes_through_its_elements_backwards_in_registers(target):
    @T.prim_func
    def main(X: T.Tensor(1024, T.float16), Y: T.Tensor(1024, T.float16)):
        with T.Kernel(1, threads=128):
            T.annotate_plan({"threads": 128})
            x = T.alloc_fragment(1024, T.float16)
            T.copy(X, x)
            for i, lane in T.Parallel(128, 8):
                x[i * 8 + 7 - lane] += lane
            T.copy(x, Y)

    x, y = np.arange(1024).astype(np.float16), np.zeros(1024, np.float16)
    target.run(main, x, y)
    np.testing.assert_array_equal(y, x + 7 - x % 8)
    assert "bar.sync" not in source_of(main)


@pytest.mark.parametrize("column", [0, 64, 3, 200, -8])
def test_a_tile_is_stored_wide_where_its_column_turns_out_aligned(target, column):
    @T.prim_func
    def main(
        X: T.Tensor((16, 64), "float16"),
        At: T.Tensor(1, "int32"),
        Y: T.Tensor((16, 256), "float16"),
    ):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((16, 64), T.float16)
            for i, j in T.Parallel(64, 16):
                tile[j, i] = X[15 - j, 63 - i]
            first = At[0]
            T.copy(tile, Y[0, first])

    x = np.random.default_rng(0).standard_normal((16, 64)).astype(np.float16)
    y, expected = np.zeros((16, 256), np.float16), np.zeros((16, 384), np.float16)
    target.run(main, x, np.array([column], np.int32), y)
    expected[:, 64 + column : 128 + column] = x[::-1, ::-1]
    np.testing.assert_array_equal(y, expected[:, 64:320])
    assert re.search(r"\(uint[24]\*\)Y_", source_of(main))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_arithmetic_on_16_bit_floats_rounds_at_each_step(target, dtype):
    @T.prim_func
    def main(X: T.Tensor((2, 1 << 14), dtype), Y: T.Tensor((5, 1 << 14), dtype)):
        with T.Kernel(16) as b:
            for i in T.Parallel(1024):
                j = b * 1024 + i
                x, y = X[0, j], X[1, j]
                Y[0, j], Y[1, j], Y[2, j] = x + y, x - y, x * y
                Y[3, j] = T.max(T.abs(x), T.min(-y, x))
                Y[4, j] = x * y - x * 3

    kind = getattr(ml_dtypes, dtype, dtype)
    inputs = np.random.default_rng(0).integers(0, 1 << 16, (2, 1 << 14), np.uint16)
    inputs[1, ::2] = inputs[0, ::2] ^ (inputs[1, ::2] & 0x81FF)  # So that sums round.
    (x, y), found = inputs.view(kind), np.zeros((5, 1 << 14), kind)
    target.run(main, inputs.view(kind), found)
    with np.errstate(all="ignore"):
        wide = x.astype(np.float32) + 0, y.astype(np.float32) + 0
        extreme = np.fmax(np.abs(wide[0]), np.fmin(-wide[1], wide[0]))
        expected = [x + y, x - y, x * y, extreme, x * y - x * np.array(3, kind)]
        is_quiet = ~np.isnan(wide[0]) & ~np.isnan(wide[1])
        for got, wanted in zip(found.astype(np.float32), expected, strict=True):
            np.testing.assert_array_equal(got[is_quiet], wanted.astype(np.float32)[is_quiet])
    assert "_math(" in source_of(main)
