"""On one core, a block's threads still run in step."""

import numpy as np
import pytest

import smalti
import smalti.language as T

THREADS = 64
X = np.random.default_rng(0).integers(1, 40, THREADS, dtype=np.int32)
LANES = np.arange(THREADS)


def run(body: object, rows: int) -> np.ndarray:
    """`body` is a macro of the input, the output and the thread's index."""

    @T.prim_func
    def main(In: T.Tensor((THREADS,), "int32"), Out: T.Tensor((rows, THREADS), "int32")):
        with T.Kernel(1, threads=THREADS):
            body(In, Out, T.get_thread_binding())

    out = np.zeros((rows, THREADS), np.int32)
    smalti.compile(main, target="cpu")(X, out)
    return out


def test_every_thread_reads_before_any_writes() -> None:
    @T.macro
    def body(In, Out, t):
        s = T.alloc_shared((THREADS,), "int32")
        mine = In[t]
        s[t] = mine
        s[t] = s[(t + 63) % THREADS]
        Out[0, t] = s[THREADS - 1 - t] + mine
        if mine > 10:
            s[t] = s[t ^ 1]
        Out[1, t] = s[t]
        Out[2, 0] += 5

    out = run(body, 3)
    rolled = np.roll(X, 1)
    np.testing.assert_array_equal(out[0], rolled[::-1] + X)
    np.testing.assert_array_equal(out[1], np.where(X > 10, rolled[LANES ^ 1], rolled))
    assert out[2, 0] == 5


def test_threads_leave_loops_at_different_times() -> None:
    @T.macro
    def body(In, Out, t):
        value = T.alloc_var("int32", In[t])
        steps = T.alloc_var("int32")
        while value > 1:
            value = value // 2
            steps += 1
        Out[0, t] = steps
        for i in T.serial(In[t]):
            if i % 3 == 0:
                continue
            if i > t:
                break
            Out[1, t] += i

    out = run(body, 2)
    np.testing.assert_array_equal(out[0], np.log2(X).astype(int))
    sums = [sum(i for i in range(min(x, t + 1)) if i % 3) for t, x in enumerate(X)]
    np.testing.assert_array_equal(out[1], sums)


def test_warps_exchange_values() -> None:
    @T.macro
    def body(In, Out, t):
        Out[0, t] = T.warp_reduce_sum(In[t])
        Out[1, t] = T.shfl_up(In[t], 3, width=8)
        Out[2, t] = T.shfl_down(In[t], 2)
        Out[3, t] = T.popcount(T.ballot(In[t] > 20))
        if In[t // 32] == In[1]:
            Out[4, t] = T.shfl_sync(In[t], 5)

    out = run(body, 5)
    warps = X.reshape(2, 32)
    np.testing.assert_array_equal(out[0], warps.sum(1).repeat(32))
    np.testing.assert_array_equal(out[1], X[np.where(LANES % 8 >= 3, LANES - 3, LANES)])
    np.testing.assert_array_equal(out[2], X[np.where(LANES % 32 < 30, LANES + 2, LANES)])
    np.testing.assert_array_equal(out[3], (warps > 20).sum(1).repeat(32))
    np.testing.assert_array_equal(out[4], np.where(LANES >= 32, X[37], 0))


def test_each_range_of_threads_has_its_own_variables_and_tile_operations() -> None:
    @T.macro
    def body(In, Out, t):
        row = T.alloc_var("int32", 1)
        if t < 32:
            row = 0
            T.copy(In, Out[row, :])
        else:
            T.fill(Out[row, :], 9)

    np.testing.assert_array_equal(run(body, 2), [X, [9] * THREADS])


def test_a_local_buffer_is_seen_through_a_view() -> None:
    @T.macro
    def body(In, Out, t):
        parts = T.alloc_local((4,), "uint8")
        for i in T.serial(4):
            parts[i] = In[t] + i
        Out[0, t] = T.view(parts, (1,), "int32")[0]

    np.testing.assert_array_equal(run(body, 1)[0], X * 0x01010101 + 0x03020100)


def test_atomics_from_many_blocks_all_count() -> None:
    @T.prim_func
    def main(
        Counts: T.Tensor((4,), "float32"),
        Next: T.Tensor((1,), "int32"),
        Seen: T.Tensor((64000,), "int32"),
    ):
        with T.Kernel(2000, threads=32):
            T.atomic_add(Counts[T.get_thread_binding() % 4], 1)
            Seen[T.atomic_add(Next[0], 1, return_prev=True)] = 1

    counts, following, seen = np.zeros(4, "f"), np.zeros(1, "i"), np.zeros(64000, "i")
    smalti.compile(main, target="cpu")(counts, following, seen)
    assert counts.tolist() == [16000] * 4
    assert following[0] == seen.sum() == 64000


def test_threads_print_in_order(capfd: pytest.CaptureFixture[str]) -> None:
    @T.macro
    def body(In, Out, t):
        if t < 2:
            T.print(In[t] * 0.5, msg='100% "half"')

    run(body, 1)
    lines = capfd.readouterr().out.splitlines()
    assert [float(line.split()[-1]) for line in lines] == [X[0] / 2, X[1] / 2]
    assert all('100% "half"' in line for line in lines)


def test_a_failed_assertion_names_its_line_and_block() -> None:
    @T.prim_func
    def main(In: T.Tensor((50,), "int32")):
        with T.Kernel(10, 5) as (x, y):
            T.device_assert(In[y * 10 + x] == 0, "not zero")

    kernel = smalti.compile(main, target="cpu")
    kernel(np.zeros(50, np.int32))
    with pytest.raises(smalti.CheckError, match=r"test_threads.py:\d+: .* \(7, 3, 0\): not zero"):
        kernel((np.arange(50) == 37).astype(np.int32))
