"""What is provably faulty does not compile, and its sound neighbours do."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import smalti
import smalti.language as T
from snippets import counting, ints, refused, run
from targets import Target

CONFLICTS = ["sum", "maximum", "shift", "far shift", "reverse", "transpose", "halves", "last wins"]
CONFLICTS += ["guarded", "scatter", "inner loop", "atomic", "dynamic"]


@pytest.mark.parametrize("fault", CONFLICTS)
def test_iterations_that_provably_conflict_are_refused(target, fault):
    @T.macro
    def clash(X, tile, i, j, n):
        if fault == "sum":
            tile[i, 0] += X[i, j]  # <-
        elif fault == "maximum":
            tile[0, j] = T.max(tile[0, j], X[i, j])  # <-
        elif fault == "shift":
            X[i, j] = X[i - 1, j]  # <-
        elif fault == "far shift":
            X[i, j] = X[i, j + 32]  # <-
        elif fault == "reverse":
            tile[i, j] = tile[i, 63 - j]  # <-
        elif fault == "transpose":
            tile[i, j] = tile[j, i]  # <-
        elif fault == "halves":
            tile[i, j // 2] = X[i, j]  # <-
        elif fault == "last wins":
            tile[i, 0] = j  # <-
        elif fault == "guarded":
            if j < n:
                tile[i, 0] += 1  # <-
        elif fault == "scatter":
            tile[X[i, 0], 0] += j  # <-
        elif fault == "inner loop":
            for k in range(4):
                tile[i, k] += X[j, k]  # <-
        elif fault == "atomic":
            T.atomic_add(tile[i, 0], tile[i, j])  # <-
        else:
            tile[0, 0] += i  # <-

    with refused("iterations of a T.Parallel loop conflict"):

        @run(ints(64, 64), on=target)
        def _(X):
            tile = T.alloc_shared((64, 64), T.int32)
            T.copy(X, tile)
            n = X[0, 0]
            for i, j in T.Parallel(*((n, 1) if fault == "dynamic" else (64, 64))):
                clash(X, tile, i, j, n)
            T.copy(tile, X)


def test_iterations_that_agree_or_exclude_each_other_compile(target):
    x, y = counting(8, 64), ints(4, 8)

    @run(x, y, on=target)
    def _(X, Y):
        pairs = T.alloc_shared((8, 2), T.int32)
        for i, j in T.Parallel(8, 64):
            pairs[i, j // 32] = X[i, j // 32]
            if j == 5:
                Y[0, i] += X[i, j]
            if X[i, j] % 64 == 9:
                Y[1, i] = j
            if j == X[0, 3]:
                Y[2, i] += j
        T.copy(pairs[:, 1], Y[3, :])

    assert_array_equal(y, [x[:, 5], [9] * 8, [3] * 8, x[:, 1]])


UNDEFINED = ["gemm", "sum", "merge", "atomic", "local", "too late", "half", "branch", "through"]


@pytest.mark.parametrize("fault", UNDEFINED)
def test_a_tile_that_is_provably_never_written_is_refused(target, fault):
    with refused("is read before it is written"):

        @run(np.ones((32, 32), np.float32), on=target)
        def _(X):
            a, shared = T.alloc_shared((32, 32), T.float32), T.alloc_shared((32, 32), T.float32)
            c, own = T.alloc_fragment((32, 32), T.float32), T.alloc_local(2, T.float32)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(X, a)
                if fault == "gemm":
                    T.gemm(a, a, c)  # <-
                elif fault == "sum":
                    if k > 0:
                        for i, j in T.Parallel(32, 32):
                            c[i, j] += a[i, j]  # <-
                elif fault == "merge":
                    T.reduce_max(a, c[0, :], dim=1, clear=False)  # <-
                elif fault == "atomic":
                    T.atomic_add(shared, a)  # <-
                    T.copy(shared, c)
                elif fault == "local":
                    own[0] = 0
                    X[0, 0] = own[1] + k  # <-
                    T.clear(c)
                elif fault == "too late":
                    T.copy(c, X)  # <-
                    T.clear(c)
                elif fault == "half":
                    T.clear(shared[0:16, :])
                    T.copy(shared, X)  # <-
                    T.clear(c)
                elif fault == "branch":
                    if shared[0, 0] > 0:  # <-
                        T.clear(c)
                else:
                    T.cumsum(shared)  # <-
                    T.copy(shared, c)
            T.copy(c, X)


@pytest.mark.parametrize("merge", ["sum", "maximum", "product", "gemm", "reduce", "local"])
def test_an_accumulator_that_nothing_fills_starts_empty_where_it_is_not_refused(target, merge):
    x, y = -1 - counting(32, 32).astype(np.float32) % 5, np.zeros((32, 32), np.float32)
    with pytest.warns(smalti.CompileWarning, match="is never filled"):

        @run(x, y, on=target, threads=32)
        def _(X, Y):
            a, result = T.alloc_shared((32, 32), T.float32), T.alloc_shared((32, 32), T.float32)
            c, rows = T.alloc_fragment((32, 32), T.float32), T.alloc_fragment(32, T.float32)
            own = T.alloc_local(1, T.float32)
            T.clear(result)  # So the compiler no longer follows what it holds.
            T.copy(X, a)
            for _ in range(2):
                if merge == "gemm":
                    T.gemm(a, a, c)
                elif merge == "reduce":
                    T.reduce_min(a, rows, dim=1, clear=False)
                elif merge == "local":
                    own[0] += X[0, T.get_thread_binding()]
                else:
                    for i, j in T.Parallel(32, 32):
                        if merge == "maximum":
                            c[i, j] = T.max(c[i, j], a[i, j])
                        else:
                            c[i, j] = c[i, j] + a[i, j] if merge == "sum" else c[i, j] * a[i, j]
            if merge == "local":
                result[0, T.get_thread_binding()] = own[0]
            elif merge == "reduce":
                T.copy(rows, result[0, :])
            else:
                T.copy(c, result)
            T.copy(result, Y)

    whole = {"sum": 2 * x, "maximum": x, "product": x * x, "gemm": 2 * x @ x}
    row = x.min(1) if merge == "reduce" else 2 * x[0]
    assert_array_equal(y, whole.get(merge, np.pad([row], [(0, 31), (0, 0)])))


@pytest.mark.filterwarnings("ignore:unused is never filled")
def test_a_tile_may_be_written_in_the_first_iteration_in_parts_or_through_a_view(target):
    x, y = np.ones((32, 32), np.float32), np.zeros((4, 32, 32), np.float32)

    @run(x, y, on=target)
    def _(X, Y):
        a, last = T.alloc_shared((32, 32), T.float32), T.alloc_shared((32, 32), T.float32)
        c, d = T.alloc_fragment((32, 32), T.float32), T.alloc_fragment((32, 32), T.float32)
        unused, tall = T.alloc_fragment(32, T.float32), T.alloc_shared((40, 32), T.float32)
        T.copy(X[0:16, :], a[0:16, :])
        T.fill(T.reshape(a, 1024)[512:], 1)
        for k in range(2):
            T.gemm(a, a, c, clear_accum=k == 0)
            if k > 0:
                T.copy(last, Y[0, :, :])
            if k == 0:
                T.clear(d)
            T.gemm(a, a, d)
            T.copy(a, last)
        for i in T.Parallel(32):
            unused[i] += 1
        T.copy(c, Y[1, :, :])
        T.copy(d, Y[2, :, :])
        T.copy(a, tall[0:32, :])
        for i, j in T.Parallel(40, 32):
            if i < 32:
                Y[3, i, j] = tall[i, j]

    assert_array_equal(y, [x, 64 * x, 64 * x, x])


OUTSIDE = ["store", "load", "gather", "region", "lazy", "count", "while", "variable", "scaled"]


@pytest.mark.parametrize("kind", OUTSIDE)
def test_on_the_cpu_an_index_from_memory_is_checked_against_its_tile(kind):
    @T.prim_func
    def indexed(At: T.Tensor(16, T.int32), Y: T.Tensor(16, T.int32)):
        with T.Kernel(1, threads=1):
            tile = T.alloc_shared(16, T.int32)
            T.fill(tile, 1)
            if kind == "store":
                tile[At[5]] = 2
            elif kind == "region":
                T.fill(tile[At[5] : At[5] + 4], 2)
            elif kind == "count":
                for i in T.Parallel(T.abs(At[5])):
                    tile[i] = 2
            elif kind == "while":
                while tile[At[5]] < 2:
                    T.fill(tile, 2)
            elif kind == "variable":
                v = T.alloc_var(T.int32, At[5])
                tile[v] = 2
            else:
                for i in T.Parallel(16):
                    if kind == "lazy":
                        Y[i] = tile[At[i]] if At[i] != 99 else 0
                    else:
                        Y[i] = tile[{"load": At[5], "gather": At[i], "scaled": At[i] * 4}[kind]]
            Y[0] = tile[3]

    kernel, at = smalti.compile(indexed, target="cpu"), ints(16) + 3
    at[9] = 99 if kind == "lazy" else 3
    y, want = ints(16), ints(16)
    kernel(at, y)
    Target("reference").run(indexed, at, want)
    assert_array_equal(y, want)
    for outside in (17, -(10**9), 2**30):
        at[5] = outside
        with pytest.raises(smalti.CheckError, match="lies outside tile") as caught:
            kernel(at, y)
        assert caught.value.filename == __file__


@pytest.mark.parametrize("loop", [T.serial, T.Parallel], ids=["serial", "parallel"])
def test_on_the_cpu_an_index_with_a_stride_that_the_call_gives_stays_in_its_tile(loop):
    @T.prim_func
    def strided(Y: T.Tensor(8, T.int32), count: T.int32, stride: T.int32):
        with T.Kernel(1):
            tile = T.alloc_shared(8, T.int32)
            T.clear(tile)
            for i in loop(count):
                tile[i * stride + 1] = 1
            T.copy(tile, Y)

    kernel, y = smalti.compile(strided, target="cpu"), ints(8)
    kernel(y, 3, 3)
    assert y.tolist() == [0, 1, 0, 0, 1, 0, 0, 1]
    for count, stride in ((4, 3), (2, -2), (4000, 4000)):
        with pytest.raises(smalti.CheckError, match="lies outside tile"):
            kernel(y, count, stride)


@pytest.mark.parametrize("merge", ["sum", "maximum"])
def test_iterations_may_merge_into_a_fragment_whose_layout_is_given(target, merge):
    x, y = counting(32, 64) * 7 % 101, ints(32, 4)

    @run(x, y, on=target)
    def _(X, Y):
        parts = T.alloc_fragment((32, 4), T.int32)
        T.annotate_layout({parts: T.Fragment((32, 4), forward_thread_fn=lambda i, j: 4 * i + j)})
        T.clear(parts)
        for i, j in T.Parallel(32, 64):
            if merge == "sum":
                parts[i, j // 16] += X[i, j]
            else:
                parts[i, j // 16] = T.max(parts[i, j // 16], X[i, j])
        T.copy(parts, Y)

    assert_array_equal(y, getattr(x.reshape(32, 4, 16), merge[:3])(-1))


def test_merges_that_a_gpu_cannot_keep_in_one_thread_are_refused():
    with refused("iterations of a T.Parallel loop conflict"):

        @run(ints(128, 64), on=Target("emulator:sm_90a"))
        def _(X):
            sums = T.alloc_fragment(128, T.int32)
            T.annotate_layout({sums: T.Fragment((128,), forward_thread_fn=lambda i: i)})
            T.clear(sums)
            by_columns = T.Fragment((128, 64), forward_thread_fn=lambda i, j: i % 2 * 64 + j)
            for i, j in T.Parallel(128, 64, loop_layout=by_columns):
                sums[i] += X[i, j]  # <-
            T.copy(sums, X[:, 0])
