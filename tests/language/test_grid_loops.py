"""T.sync_grid inside loops and conditions that the host runs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import smalti
import smalti.language as T

n = T.dynamic("n")


@T.prim_func
def relaxed(X: T.Tensor((n, 32), T.int32), Sums: T.Tensor((n, 32), T.int32), steps: T.int32):
    """Each step moves every row to the next block. Tiles and variables live through them all."""
    with T.Kernel(n, threads=32) as bx:
        tx, first = T.get_thread_binding(), X[bx, 0]
        row, total = T.alloc_shared(32, T.int32), T.alloc_fragment(32, T.int32)
        own, turns = T.alloc_var(T.int32, tx), T.alloc_var(T.int32, 0)
        before = (bx + n - 1) % n
        T.clear(total)
        for step in T.serial(1, 2 * steps + 1, 2):
            T.copy(X[before, :], row)
            T.sync_grid()
            for i in T.Parallel(32):
                X[bx, i] = row[i] + step
                total[i] += row[31 - i]
            own += step
            turns += 1
            if step % 4 == 1:
                T.sync_grid()
                turns += 100
            T.sync_grid()
        T.copy(total, Sums[bx, :])
        T.sync_threads()
        Sums[bx, tx] += own + turns * 1000 + first


@pytest.fixture(scope="module")
def kernels():
    return {}


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_a_grid_waits_in_a_loop_whose_length_is_an_argument(target, kernels, steps):
    x = np.random.default_rng(0).integers(0, 100, (3, 32), np.int32)
    expected, sums = x.copy(), np.zeros_like(x) + np.arange(32, dtype=np.int32) + x[:, :1]
    for step in range(1, 2 * steps + 1, 2):
        moved = np.roll(expected, 1, 0)
        sums += moved[:, ::-1] + step + 1000 + 100_000 * (step % 4 == 1)
        expected = moved + step
    if target not in kernels:
        kernels[target] = smalti.compile(relaxed, target=str(target))
    got = np.zeros_like(x)
    target.call(kernels[target], x, got, steps)
    assert_array_equal(x, expected)
    assert_array_equal(got, sums)


def test_loops_around_a_barrier_nest_and_other_kernels_run_once(target):
    @T.prim_func
    def main(X: T.Tensor(n, T.int32)):
        with T.Kernel(n, threads=1) as bx:
            X[bx] += 1
        with T.Kernel(n, threads=1) as bx:
            for outer in T.serial(n):
                for _ in T.serial(outer):
                    neighbour = X[(bx + 1) % n]
                    T.sync_grid()
                    X[bx] += neighbour
                    T.sync_grid()
        with T.Kernel(n, threads=1) as bx:
            X[bx] *= 2

    x = np.arange(4, dtype=np.int32)
    expected = x + 1
    for _ in range(6):
        expected = expected + np.roll(expected, -1)
    target.run(main, x)
    assert_array_equal(x, 2 * expected)


def test_a_length_that_is_read_from_a_tensor_is_refused():
    @T.prim_func
    def main(X: T.Tensor(4, T.int32)):
        with T.Kernel(4):
            for _ in T.serial(X[0]):
                T.sync_grid()

    with pytest.raises(smalti.CompileError, match="whose length only the kernel knows"):
        smalti.compile(main, target="reference")


def test_exporting_such_a_function_is_refused(tmp_path):
    with pytest.raises(smalti.CompileError, match="cannot be exported"):
        smalti.compile(relaxed, target="cuda:sm_90a").export(tmp_path / "librelaxed.so")
