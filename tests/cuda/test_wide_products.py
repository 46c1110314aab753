"""Products of float32 and float64 on the tensor cores."""

import ml_dtypes
import numpy as np
import pytest

import smalti
import smalti.language as T
from targets import Target, gpu_targets


@pytest.fixture(params=["emulator:sm_90a", "emulator:sm_80", *gpu_targets()[:1]])
def gpu(request):
    return Target(request.param)


def product(M, N, K, tile, dtype="float32", order="NN", a_in_registers=False, clears=False):
    bm, bn, bk = tile
    turn_a, turn_b = (way == "T" for way in order)

    def shaped(rows, columns, is_turned):
        return (columns, rows) if is_turned else (rows, columns)

    @T.prim_func
    def main(
        A: T.Tensor(shaped(M, K, turn_a), dtype),
        B: T.Tensor(shaped(K, N, turn_b), dtype),
        C: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=128) as (bx, by):
            alloc_a = T.alloc_fragment if a_in_registers else T.alloc_shared
            a = alloc_a(shaped(bm, bk, turn_a), dtype)
            b = T.alloc_shared(shaped(bk, bn, turn_b), dtype)
            c = T.alloc_fragment((bm, bn), dtype)
            T.fill(c, 7 if clears else 0)
            for k in T.Pipelined(T.ceildiv(K, bk), num_stages=2):
                T.copy(A[shaped(by * bm, k * bk, turn_a)], a)
                T.copy(B[shaped(k * bk, bx * bn, turn_b)], b)
                T.gemm(a, b, c, turn_a, turn_b, clear_accum=clears and k == 0)
            T.copy(c, C[by * bm, bx * bn])

    return main


def multiplied(target, a, b, tile=(64, 64, 32), order="NN", options=None, **form):
    given = [
        np.array(x.T if way == "T" else x, order="C") for x, way in zip((a, b), order, strict=True)
    ]
    c = np.zeros((len(a), b.shape[1]), a.dtype)
    program = product(*c.shape, len(b), tile, a.dtype.name, order, **form)
    return c, target.run(program, *given, c, **options or {}).plan["cover"][0]


def factors(m, n, k, dtype=np.float32):
    random = np.random.default_rng(m + n + k)
    return [random.standard_normal(shape).astype(dtype) for shape in [(m, k), (k, n)]]


def error_of(c, a, b):
    """Beside the sum of the terms' sizes."""
    a, b = a.astype(np.longdouble), b.astype(np.longdouble)
    return (np.abs(c - a @ b) / (np.abs(a) @ np.abs(b))).max()


@pytest.mark.parametrize("order", ["NN", "NT", "TN", "TT"])
@pytest.mark.parametrize("form", [{}, {"a_in_registers": True}, {"clears": True}], ids=str)
def test_float32_by_parts_is_as_accurate_as_float32(gpu, order, form):
    a, b = factors(72, 40, 200)
    scales = np.float32(2) ** np.random.default_rng(0).integers(-40, 40, 200)
    a, b = (a * scales).astype(np.float32), (b / scales[:, None]).astype(np.float32)
    c, cover = multiplied(gpu, a, b, (64, 32, 32), order, **form)
    assert cover.startswith("bf16x6") and error_of(c, a, b) < 2**-23


def test_a_deep_tile_is_split_a_piece_at_a_time(gpu):
    a, b = factors(32, 32, 400)
    c, cover = multiplied(gpu, a, b, (32, 32, 192), clears=True)
    assert cover.startswith("bf16x6") and error_of(c, a, b) < 2**-23


@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
def test_a_deep_fragment_of_widened_values_keeps_its_accuracy(gpu, narrow):
    @T.prim_func
    def main(
        A: T.Tensor((32, 512), narrow),
        B: T.Tensor((32, 512), "float32"),
        C: T.Tensor((32, 32), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_fragment((32, 256), "float32"), T.alloc_shared((32, 256), "float32")
            c = T.alloc_fragment((32, 32), "float32")
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 256], a)
                T.copy(B[0, k * 256], b)
                T.gemm(a, b, c, transpose_B=True, clear_accum=k == 0)
            T.copy(c, C)

    a, b = factors(32, 32, 512)
    a, c = a.astype(getattr(ml_dtypes, narrow, narrow)), np.zeros((32, 32), np.float32)
    kernel = gpu.run(main, a, b.T.copy(), c)
    assert "bfloat16 parts" in kernel.explain() and "converted" not in kernel.explain()
    assert error_of(c, a.astype(np.float32), b) < 2**-23


def test_the_identity_changes_no_bit(gpu):
    a, _ = factors(64, 64, 64)
    one = np.eye(64, dtype=np.float32)
    np.testing.assert_array_equal(multiplied(gpu, a, one)[0], a)
    np.testing.assert_array_equal(multiplied(gpu, one, a)[0], a)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        *[(np.inf, 1.001), (1.001, -np.inf), (np.nan, 1), (np.inf, 0), (np.inf, 1e-44)],
        *[(3.4e38, 0.5), (1.001e30, 1.001e30), (1.2345678e-38, 1e17), (1e17, 1.234e-42)],
    ],
)
def test_extreme_values_come_out_as_on_scalar_units(gpu, left, right):
    a, b = factors(128, 64, 64)
    a[70], b[:, 3] = 0, 0
    a[70, 40], b[40, 3] = left, right
    c, cover = multiplied(gpu, a, b)
    scalar, _ = multiplied(gpu, a, b, options={"plan": {"cover": "scalar"}})
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(c[70, 3], a[70, 40] * b[40, 3])
    assert cover.startswith("bf16x6")
    np.testing.assert_allclose(c, scalar, rtol=1e-5, atol=1e-5)


def test_a_kernel_with_no_room_for_parts_multiplies_on_scalar_units():
    program = product(96, 128, 256, (96, 128, 128))
    assert smalti.compile(program, target="emulator:sm_90a").plan["cover"] == ("scalar",)


@pytest.mark.parametrize("order", ["NN", "NT", "TT"])
def test_tf32_runs_by_wgmma_unless_both_factors_lie_across_the_sum(order):
    a, b = factors(136, 136, 1024)
    options = {"fast_math": True, "plan": {"split": 1}}
    c, cover = multiplied(Target("emulator:sm_90a"), a, b, (64, 128, 32), order, options)
    assert "wgmma" in cover and error_of(c, a, b) < 2**-10


@pytest.mark.parametrize("order", ["NN", "TT"])
def test_float64_runs_on_the_tensor_cores(gpu, order):
    a, b = factors(72, 40, 72, np.float64)
    c, cover = multiplied(gpu, a, b, (64, 32, 16), order)
    assert cover.startswith("mma.m8n8k4" if gpu.endswith("sm_80") else "mma.m16n8k8")
    assert error_of(c, a, b) < 2**-50


def normed_product(rows, columns, dtype, overwrites_tile=False):
    """x @ w.T beside the sums of x's squares, with x widened in registers."""

    @T.prim_func
    def main(
        X: T.Tensor((rows, 512), dtype),
        W: T.Tensor((columns, 512), T.float32),
        C: T.Tensor((rows, columns), T.float32),
        S: T.Tensor((rows, 4), T.float32),
    ):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((rows, 128), dtype)
            w = T.alloc_shared((columns, 128), T.float32)
            narrow, x = T.alloc_fragment(tile.shape, dtype), T.alloc_fragment(tile.shape, T.float32)
            c, squares = T.alloc_fragment(C.shape, T.float32), T.alloc_fragment(S.shape, T.float32)
            T.clear(c)
            T.clear(squares)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(X[0, k * 128], tile)
                T.copy(W[0, k * 128], w)
                T.copy(tile, narrow)
                if overwrites_tile:
                    T.clear(tile)
                T.copy(narrow, x)
                for step in range(32):
                    for i, j in T.Parallel(rows, 4):
                        squares[i, j] += x[i, step * 4 + j] * x[i, step * 4 + j]
                T.gemm(x, w, c, transpose_B=True)
            T.copy(c, C)
            T.copy(squares, S)

    return main


@pytest.mark.parametrize(
    ("rows", "columns", "dtype", "overwrites_tile"),
    [
        (32, 32, "bfloat16", False),
        (16, 64, "bfloat16", False),
        (64, 24, "bfloat16", False),
        (32, 32, "float16", False),
        (32, 32, "bfloat16", True),
    ],
)
@pytest.mark.parametrize("odd", [1, np.inf])
def test_a_widened_copy_of_a_tile_is_read_from_the_tile(
    gpu, rows, columns, dtype, overwrites_tile, odd
):
    x, w = factors(rows, columns, 512)
    x[3, 300], w[300] = odd, 1
    x = x.astype(getattr(ml_dtypes, dtype, dtype))
    c, squares = np.zeros((rows, columns), np.float32), np.zeros((rows, 4), np.float32)
    kernel = gpu.run(
        normed_product(rows, columns, dtype, overwrites_tile), x, w.T.copy(), c, squares
    )
    wide = x.astype(np.float64)
    np.testing.assert_allclose(c[3], wide[3] @ w, atol=1e-4)
    assert error_of(c[4:], wide[4:], w) < 2**-23
    np.testing.assert_allclose(squares, (wide**2).reshape(rows, -1, 4).sum(1), rtol=1e-5)
    assert ("x is converted" in kernel.explain()) == overwrites_tile
