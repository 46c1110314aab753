"""Loads and assignments under conditions, as pooling and gathering kernels have them."""

import re

import numpy as np
import pytest

import smalti
import smalti.language as T


def body_of(program, **options):
    source = smalti.compile(program, target="cuda:sm_90a", **options).get_kernel_source()
    return source[source.index("__global__") :]


def pooling(dtype):
    """The largest of each padded 3×3 window, with the place of its last NaN or first maximum."""

    @T.prim_func
    def main(
        X: T.Tensor((3, 9, 11), dtype),
        Y: T.Tensor((3, 5, 6), T.float32),
        At: T.Tensor((3, 5, 6), T.int32),
    ):
        with T.Kernel(2, threads=64) as block:
            for i in T.Parallel(64):
                n = block * 64 + i
                if n < 90:
                    best, place = T.alloc_var(T.float32), T.alloc_var(T.int32)
                    is_first, has_nan = T.alloc_var(T.bool, init=True), T.alloc_var(T.bool)
                    for down, across in T.grid(3, 3):
                        y, x = n // 6 % 5 * 2 + down - 1, n % 6 * 2 + across - 1
                        if y >= 0 and y < 9 and x >= 0 and x < 11:
                            value = T.float32(X[n // 30, y, x])
                            if T.isnan(value):
                                has_nan = True
                                place = y * 11 + x
                            elif not has_nan and (is_first or value > best):
                                is_first = False
                                best = value
                                place = y * 11 + x
                    Y[n // 30, n // 6 % 5, n % 6] = T.float32("nan") if has_nan else best
                    At[n // 30, n // 6 % 5, n % 6] = place

    return main


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
def test_nested_branches_choose_as_written(target, dtype):
    x = np.random.default_rng(0).integers(-9, 0, (3, 9, 11)).astype(dtype)
    if dtype != "int8":
        x[1, 3::4, ::5] = np.nan
    found, places = np.zeros((3, 5, 6), np.float32), np.zeros((3, 5, 6), np.int32)
    target.run(pooling(dtype), x, found, places)
    numbers = np.arange(99).reshape(9, 11)
    for n, i, j in np.ndindex(found.shape):
        window = slice(max(2 * i - 1, 0), 2 * i + 2), slice(max(2 * j - 1, 0), 2 * j + 2)
        values = x[n][window].astype(np.float32).ravel()
        nans = np.flatnonzero(np.isnan(values))
        chosen = nans[-1] if len(nans) else values.argmax()
        np.testing.assert_equal(found[n, i, j], values[chosen])
        assert places[n, i, j] == numbers[window].ravel()[chosen]


def test_a_window_is_loaded_from_one_address_with_no_branch():
    body = body_of(pooling("float16"))
    assert body.count("if (") == 1, "only the program's test of n is left"
    (load,) = re.findall(r"load_if<.*", body)
    assert "&&" not in load
    assert re.search(r"\] \+ \(\w+ \* 11 \+ \w+ - 12\)", load)


def test_a_tile_that_threads_walk_down_together_is_not_swizzled(target):
    @T.prim_func
    def main(X: T.Tensor((16, 24), T.int32), Y: T.Tensor(24, T.int32)):
        with T.Kernel(1, threads=32):
            tile, sums = T.alloc_shared((16, 24), T.int32), T.alloc_fragment(24, T.int32)
            T.copy(X, tile)
            for j in T.Parallel(24):
                sums[j] = 0
                for k in range(16):
                    sums[j] += tile[k, j] * k
            T.copy(sums, Y)

    x, y = np.arange(384, dtype=np.int32).reshape(16, 24), np.zeros(24, np.int32)
    target.run(main, x, y)
    np.testing.assert_array_equal(y, np.arange(16) @ x)
    assert "^" not in body_of(main)


def test_a_fragment_that_only_feeds_a_sum_leaves_room_for_a_second_block():
    @T.prim_func
    def main(X: T.Tensor((256, 128, 128), T.float32), Y: T.Tensor((256, 128, 128), T.float32)):
        with T.Kernel(256, threads=512) as b:
            x, squares = (T.alloc_fragment((128, 128), T.float32) for _ in range(2))
            sums = T.alloc_fragment(128, T.float32)
            T.copy(X[b, :, :], x)
            for i, j in T.Parallel(128, 128):
                squares[i, j] = x[i, j] * x[i, j]
            T.reduce_sum(squares, sums, dim=0)
            for i, j in T.Parallel(128, 128):
                Y[b, i, j] = x[i, j] * sums[j]

    assert "__launch_bounds__(512, 2)" in body_of(main)


@pytest.mark.parametrize(("columns", "is_asynchronous"), [(7, False), (8, True)])
def test_only_loads_that_go_by_cp_async_are_committed(columns, is_asynchronous):
    @T.prim_func
    def main(X: T.Tensor((256, columns), T.float16), Y: T.Tensor((8, 256), T.float16)):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((256, 8), T.float16)
            T.copy(X[0, 0], tile)
            for j, i in T.Parallel(8, 256):
                Y[j, i] = tile[255 - i, j]

    assert ("commit_group" in body_of(main, plan={"threads": 64})) == is_asynchronous
