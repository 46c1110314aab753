"""A signal's handler runs during a long kernel, and what it raises stops the kernel."""

import contextlib
import signal

import numpy as np
import pytest

import smalti
import smalti.language as T


@contextlib.contextmanager
def ticking(handler):
    """Counts the process's own time, so it does not fire while another program runs."""
    old = signal.signal(signal.SIGVTALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, old)


def press_ctrl_c():
    raise KeyboardInterrupt


@T.prim_func
def one_long_loop(X: T.Tensor((2,), T.float32), n: T.int32):
    with T.Kernel(2, threads=1) as b:
        # With two threads, the caller's is done at once and waits for the other.
        for _ in T.serial(T.cast(n, T.int64) * n * b):
            X[b] = T.sin(X[b]) + 1


@T.prim_func
def many_short_loops(X: T.Tensor((2,), T.float32), n: T.int32):
    with T.Kernel(1, threads=1):
        for _ in T.serial(n):
            for _ in T.serial(n):
                for _ in T.serial(n % 3 + 1):
                    X[0] = T.sin(X[0]) + 1


@T.prim_func
def many_passes_over_memory(X: T.Tensor((2,), T.float32), n: T.int32):
    with T.Kernel(1):
        for _ in T.serial(n):
            for i in T.serial(n >> 12):
                X[0] += X[i]


@T.prim_func
def a_while_loop(X: T.Tensor((2,), T.float32), n: T.int32):
    with T.Kernel(1, threads=1):
        while X[1] < n:
            X[0] = -X[0]


@T.prim_func
def many_blocks(X: T.Tensor((2,), T.float32), n: T.int32):
    with T.Kernel(n, T.min(n, 60000), threads=1):
        T.atomic_add(X[0], 1.0)


@pytest.mark.parametrize("host", ["cpu", "emulator", "reference"])
@pytest.mark.parametrize(
    "func",
    [one_long_loop, many_short_loops, many_passes_over_memory, a_while_loop, many_blocks],
    ids=lambda f: f.__name__,
)
def test_ctrl_c_stops_a_kernel_that_would_take_days(host, func):
    kernel, x = smalti.compile(func, target=host), np.ones(2, np.float32)
    with pytest.raises(KeyboardInterrupt), ticking(press_ctrl_c):
        kernel(x, 2_000_000_000)
    kernel(np.ones(2, np.float32), 1)


def test_ctrl_c_stops_the_simulator_of_a_mesh():
    @T.prim_func
    def main(X: T.Tensor((32, 32), T.float32)):
        with T.Kernel(1):
            tile = T.alloc_fragment((32, 32), T.float32)
            T.copy(X, tile)
            for _ in T.serial(2_000_000_000):
                for i, j in T.Parallel(32, 32):
                    tile[i, j] = tile[i, j] * 0.5 + 1
            T.copy(tile, X)

    kernel = smalti.compile(main, target="mesh:wormhole")
    with pytest.raises(KeyboardInterrupt), ticking(press_ctrl_c):
        kernel(np.ones((32, 32), np.float32))


def test_a_kernel_goes_on_after_a_handler_even_if_that_calls_it():
    @T.prim_func
    def main(X: T.Tensor((1 << 16,), T.int32), Stop: T.Tensor((1,), T.int32)):
        with T.Kernel(1, threads=1):
            tile = T.alloc_shared((1 << 16,), T.int32)
            T.copy(X, tile)
            seen = T.alloc_var(T.int32, 0)
            while seen == 0:
                seen = T.atomic_load(Stop[0])
            for i in T.Parallel(1 << 16):
                X[i] = tile[(1 << 16) - 1 - i]

    def handler():
        kernel(np.zeros_like(x), np.ones_like(stop))
        stop[0] = 1

    kernel = smalti.compile(main, target="cpu")
    x, stop = np.arange(1 << 16, dtype=np.int32), np.zeros(1, np.int32)
    with ticking(handler):
        kernel(x, stop)
    np.testing.assert_array_equal(x, np.arange(1 << 16)[::-1])


@pytest.mark.parametrize("count", [0, 1, 5_000_003])
def test_a_long_loop_makes_each_of_its_trips_once(count):
    @T.prim_func
    def main(Total: T.Tensor((1,), T.int64), n: T.int32):
        with T.Kernel(1, threads=1):
            for i in T.serial(n):
                Total[0] += T.cast(i, T.int64) + 1

    total = np.zeros(1, np.int64)
    smalti.compile(main, target="cpu")(total, count)
    assert total[0] == count * (count + 1) // 2


@pytest.mark.parametrize("count", [0, 1, 20_011])
def test_a_long_loop_around_another_makes_each_of_its_trips_once(count):
    @T.prim_func
    def main(Total: T.Tensor((3,), T.int64), n: T.int32, width: T.int32):
        with T.Kernel(1, threads=1):
            for i in T.serial(n):
                for j in T.serial(width):
                    Total[j] += T.cast(i, T.int64) + 1

    total = np.zeros(3, np.int64)
    smalti.compile(main, target="cpu")(total, count, 3)
    assert (total == count * (count + 1) // 2).all()
