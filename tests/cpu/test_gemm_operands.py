"""A product is right wherever its operands are, and however else they are used."""

import re

import numpy as np
import pytest

import smalti
import smalti.language as T
from cpu_machines import RUNNABLE, machine

X = np.random.default_rng(0).integers(-3, 4, (40, 40)).astype(np.float32)


def run(body: object, dtype: str = "float32") -> tuple[np.ndarray, str]:
    """`body` is a macro of a tile that holds X, and a cleared tile for the result."""

    @T.prim_func
    def main(In: T.Tensor(X.shape, "float32"), Out: T.Tensor(X.shape, "float32")):
        with T.Kernel(1):
            x = T.alloc_shared(X.shape, dtype)
            out = T.alloc_fragment(X.shape, "float32")
            T.copy(In, x)
            T.clear(out)
            body(x, out)
            T.copy(out, Out)

    kernel = smalti.compile(main, out_idx=[1], target="cpu")
    return kernel(X), kernel.explain()


def test_one_tile_is_both_factors() -> None:
    @T.macro
    def body(x, out):
        T.gemm(x, x, out)
        T.gemm(x, x, out, transpose_B=True)

    out, notes = run(body, "float16")
    np.testing.assert_array_equal(out, X @ X + X @ X.T)
    assert "packed copy of x" in notes


@pytest.mark.parametrize("path", RUNNABLE)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_bytes_of_one_sign_are_exact_in_every_role(path: str, dtype: str) -> None:
    """An instruction may take b offset. The tile is also a, and changes between products."""

    @T.prim_func
    def main(In: T.Tensor((3, 80, 80), dtype), Out: T.Tensor((80, 80), "int32")):
        with T.Kernel(1):
            x, y = T.alloc_shared((80, 80), dtype), T.alloc_shared((80, 80), dtype)
            out = T.alloc_fragment((80, 80), "int32")
            T.clear(out)
            T.copy(In[2, :, :], y)
            for i in T.serial(2):
                T.copy(In[i, :, :], x)
                T.gemm(x, y, out)
                T.gemm(y, x, out)
            T.copy(out, Out)

    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max + 1, (3, 80, 80), dtype)
    x[:, 0], x[:, :, 1] = limits.min, limits.max
    wide = x.astype(np.int64)
    found = smalti.compile(main, out_idx=[1], target=machine(path))(x)
    np.testing.assert_array_equal(found, wide[:2].sum(0) @ wide[2] + wide[2] @ wide[:2].sum(0))


def test_a_nest_of_loops_is_prefetched_for_the_next_trip() -> None:
    @T.prim_func
    def main(In: T.Tensor((12, 200), "float32"), Out: T.Tensor((40, 40), "float32")):
        with T.Kernel(1):
            x, out = T.alloc_shared((40, 40), "float32"), T.alloc_fragment((40, 40), "float32")
            T.clear(out)
            for step in T.Pipelined(12, num_stages=2):
                for i in T.serial(40):
                    for j in T.Parallel(40):
                        x[i, j] = In[step, 4 * i + j]
                T.gemm(x, x, out)
            T.copy(out, Out)

    kernel = smalti.compile(main, out_idx=[1], target="cpu")
    assert re.search(r"sm::look_ahead<\d>\(.*&In_\[", kernel.get_kernel_source())
    lines = np.resize(X, (12, 200))
    windows = np.lib.stride_tricks.sliding_window_view(lines, 40, 1)[:, :160:4]
    np.testing.assert_array_equal(kernel(lines), (windows @ windows).sum(0))


def test_parts_of_tiles_leave_the_rest_alone() -> None:
    @T.macro
    def body(x, out):
        T.fill(out, 1)
        T.gemm(x[3:10, 1:6], x[7:12, 9:28], out[2:9, 5:24])

    expected = np.ones_like(X)
    expected[2:9, 5:24] += X[3:10, 1:6] @ X[7:12, 9:28]
    np.testing.assert_array_equal(run(body)[0], expected)


def test_a_result_feeds_the_next_product() -> None:
    @T.macro
    def body(x, out):
        square = T.alloc_fragment(X.shape, "float32")
        T.gemm(x, x, square, clear_accum=True)
        T.gemm(square, x, out)

    np.testing.assert_array_equal(run(body)[0], X @ X @ X)


def test_an_operand_that_is_stored_wide_still_rounds_to_its_own_type() -> None:
    @T.macro
    def body(x, out):
        rounded = T.alloc_shared(X.shape, "bfloat16")
        for i, j in T.Parallel(*X.shape):
            rounded[i, j] = T.if_then_else(i == j, 1.001, 0.0)
        T.gemm(x, rounded, out)

    np.testing.assert_array_equal(run(body, "bfloat16")[0], X)


def test_a_packed_copy_of_part_of_a_tile_has_the_panels_that_its_cover_expects() -> None:
    n = T.dynamic("n")

    @T.prim_func
    def main(In: T.Tensor((96, n), "float32"), Out: T.Tensor((8, 80), "float32")):
        with T.Kernel(1):
            x = T.alloc_shared((96, 96), "float32")
            out = T.alloc_fragment((8, 80), "float32")
            T.copy(In[0, 0], x)
            T.gemm(x[:8, :], x[:, 3:83], out, clear_accum=True)
            T.gemm(x[:8, :], In[:, 3:83], out)
            T.copy(out, Out)

    x = np.resize(X, (96, 96))
    kernel = smalti.compile(main, out_idx=[1], target="cpu")
    np.testing.assert_array_equal(kernel(x), 2 * x[:8] @ x[:, 3:83])
