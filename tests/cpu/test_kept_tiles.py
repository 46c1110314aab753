"""A tile that the blocks along x load alike is loaded once, and no other is."""

import numpy as np
import pytest

import smalti
import smalti.language as T

BLOCKS, ROWS, WIDTH = 37, 5, 512


def scaled(load):
    """`load` is a macro that fills a tile, by which each block scales its own row of X."""

    @T.prim_func
    def main(
        X: T.Tensor((BLOCKS, WIDTH), "int32"),
        W: T.Tensor((BLOCKS, WIDTH), "int32"),
        Y: T.Tensor((ROWS, BLOCKS, WIDTH), "int32"),
        trips: T.int32,
    ):
        with T.Kernel(BLOCKS, ROWS) as (x, y):
            w = T.alloc_shared((WIDTH,), "int32")
            for trip in T.serial(trips):
                load(X, W, w, x, y, trip)
                for i in T.Parallel(WIDTH):
                    Y[y, x, i] += X[x, i] * w[WIDTH - 1 - i]

    return main


@T.macro
def by_row(X, W, w, x, y, trip):
    T.copy(W[y + trip, :], w)


@T.macro
def by_column(X, W, w, x, y, trip):
    T.copy(W[x // 2, :], w)


@T.macro
def by_content(X, W, w, x, y, trip):
    chosen = X[x, 0] % BLOCKS
    T.copy(W[chosen, :], w)


@T.macro
def by_variable(X, W, w, x, y, trip):
    chosen = T.alloc_var("int32", y)
    if x % 3 == 0:
        chosen = 9
    T.copy(W[chosen, :], w)


@T.macro
def changed_afterwards(X, W, w, x, y, trip):
    T.copy(W[y, :], w)
    for i in T.Parallel(WIDTH):
        w[i] += 1


@pytest.mark.parametrize("load", [by_row, by_column, by_content, by_variable, changed_afterwards])
def test_each_block_sees_the_tile_that_it_loads(load):
    kernel, reference = (smalti.compile(scaled(load), target=each) for each in ("cpu", "reference"))
    assert ("continues" in kernel.get_kernel_source()) == (load is by_row)
    rng = np.random.default_rng(0)
    for trips in 1, 2, 1:
        x, w = rng.integers(0, 100, (2, BLOCKS, WIDTH), np.int32)
        found, wanted = np.zeros((2, ROWS, BLOCKS, WIDTH), np.int32)
        kernel(x, w, found, trips)
        reference(x, w, wanted, trips)
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("first", [0, 3])
def test_blocks_that_skip_a_load_leave_nothing_to_keep(first):
    @T.prim_func
    def main(W: T.Tensor((ROWS, WIDTH), "int32"), Y: T.Tensor((ROWS, BLOCKS, WIDTH), "int32")):
        with T.Kernel(BLOCKS, ROWS) as (x, y):
            w = T.alloc_shared((WIDTH,), "int32")
            if x >= first:
                T.copy(W[y, :], w)
                T.copy(w, Y[y, x, :])

    kernel = smalti.compile(main, target="cpu")
    assert ("w is kept from one block to the next" in kernel.explain()) == (first == 0)
    w = np.random.default_rng(0).integers(1, 100, (ROWS, WIDTH), np.int32)
    found = np.zeros((ROWS, BLOCKS, WIDTH), np.int32)
    kernel(w, found)
    np.testing.assert_array_equal(found, w[:, None] * (np.arange(BLOCKS) >= first)[:, None])
