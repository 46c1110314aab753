"""Forms that ptxas miscompiles never reach it. Only a GPU shows their wrong values."""

import re

import numpy as np
import pytest

import smalti
import smalti.language as T
from smalti._cli._compiling import _machine_code
from smalti._cli._doctor import find_disassembler

# Each is written once, for NumPy's functions and for the language's.
COUNTS = {
    "max of min": lambda f, n, m: f.max(0, f.min(64, n)),
    "min of max": lambda f, n, m: f.min(f.max(n, 0), 64),
    "between data": lambda f, n, m: f.max(f.min(n, m), 0),
    "by choices": lambda f, n, m: f.where(n < 0, 0, f.where(n > 64, 64, n)),
    "three with a negation": lambda f, n, m: f.max(f.max(-n, m), n),
}


class Language:
    max, min, where = map(staticmethod, (T.max, T.min, T.if_then_else))


class NumPy:
    max, min, where = map(staticmethod, (np.maximum, np.minimum, np.where))


def branching(form, dtype):
    @T.prim_func
    def main(N: T.Tensor(256, dtype), M: T.Tensor(256, dtype), Y: T.Tensor((256, 128), T.int32)):
        with T.Kernel(256, threads=128) as b:
            count = COUNTS[form](Language, N[b], M[b])
            if count == 64:
                T.sync_threads()
                for i in T.Parallel(128):
                    Y[b, i] = -1
            else:
                for i in T.Parallel(128):
                    if i < count:
                        Y[b, i] = i + 1

    return main


@pytest.mark.parametrize("dtype", ["int32", "int16"])
@pytest.mark.parametrize("form", COUNTS)
def test_a_clamped_count_decides_a_branch(target, form, dtype):
    n, m = np.arange(-96, 160, dtype=dtype), np.resize(np.array([64, 3, -5, 100], dtype), 256)
    y = np.zeros((256, 128), np.int32)
    target.run(branching(form, dtype), n, m, y)
    count, i = COUNTS[form](NumPy, n, m)[:, None], np.arange(128)
    np.testing.assert_array_equal(y, np.where(count == 64, -1, (i + 1) * (i < count)))


def test_the_least_int16_is_its_own_negation(target):
    @T.prim_func
    def main(X: T.Tensor(4, T.int16), Y: T.Tensor((2, 4), T.int16)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                Y[0, i] = T.max(-X[i], X[3 - i])
                Y[1, i] = T.min(T.abs(X[i]), X[3 - i])

    x, y = np.array([-32768, 32767, -1, 5], np.int16), np.zeros((2, 4), np.int16)
    target.run(main, x, y)
    np.testing.assert_array_equal(y, [np.maximum(-x, x[::-1]), np.minimum(np.abs(x), x[::-1])])


def shifted_size(dtype):
    @T.prim_func
    def main(X: T.Tensor((2, 4), dtype), Y: T.Tensor(4, dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                Y[i] = T.abs(X[0, i]) >> (X[1, i] & 7)

    return main


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_size_of_the_least_integer_stays_negative(target, dtype):
    least = np.iinfo(dtype).min
    x, y = np.array([[least, least, -9, 9], [0, 3, 1, 2]], dtype), np.zeros(4, dtype)
    target.run(shifted_size(dtype), x, y)
    np.testing.assert_array_equal(y, np.abs(x[0]) >> x[1])


def machine_code(func):
    kernel = smalti.compile(func, target="cuda:sm_90a")
    listing = smalti._core.listing_of(kernel._function(), kernel._target, kernel._options)
    return _machine_code(listing.cubin)


@pytest.mark.skipif(find_disassembler() is None, reason="needs nvdisasm")
def test_the_machine_code_shifts_a_size_with_its_sign():
    assert "SHF.R.S32.HI" in machine_code(shifted_size("int32"))


@pytest.mark.skipif(find_disassembler() is None, reason="needs nvdisasm")
@pytest.mark.parametrize("form", COUNTS)
def test_the_machine_code_has_no_fused_clamp(form):
    code = machine_code(branching(form, "int32"))
    assert "MNMX" in code
    assert not re.search(r"MNMX.*\.RELU", code)


@T.prim_func
def previous_slots(Out: T.Tensor((128, 64), T.int32), n: T.int32):
    with T.Kernel(1, threads=128):
        thread = T.get_thread_binding()
        last = T.alloc_local((1,), T.int32)
        fresh = T.alloc_local((1,), T.int32)
        for i in T.serial(n):
            fresh[0] = (thread + i) % 3
            if i > 0:
                Out[thread, i] = last[0] * 3 + fresh[0]
            last[0] = fresh[0]


def test_a_register_carries_a_value_to_the_next_trip(target):
    out = np.zeros((128, 64), np.int32)
    slots = np.add.outer(np.arange(128), np.arange(64)) % 3
    target.run(previous_slots, out, 64)
    assert (out[:, 1:] == slots[:, :-1] * 3 + slots[:, 1:]).all()


def test_only_the_carried_register_is_declared_with_a_value():
    source = smalti.compile(previous_slots, target="cuda:sm_90a").get_kernel_source()
    assert re.findall(r"(\w+)_\[1\] = \{\};", source) == ["last"]
