"""Directed rounding, against exact fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import smalti
import smalti.language as T
from snippets import refused, run

MODES = ("rz", "ru", "rd")
#: Each with its arity, and a result on the same side of every float32 as the true one.
OPERATIONS = [
    (T.ieee_add, 2, lambda a, b: a + b),
    (T.ieee_sub, 2, lambda a, b: a - b),
    (T.ieee_mul, 2, lambda a, b: a * b),
    (T.ieee_fdiv, 2, lambda a, b: a / b),
    (T.ieee_fmaf, 3, lambda a, b, c: a * b + c),
    (T.ieee_frcp, 1, lambda a: 1 / a),
    (T.ieee_fsqrt, 1, lambda a: Fraction(math.isqrt(int(a * 4**300)), 2**300)),
]


def rounded(exact, mode):
    if exact < 0:
        return -rounded(-exact, {"ru": "rd", "rd": "ru"}.get(mode, mode))
    if exact == 0:
        return -0.0 if mode == "rd" else 0.0
    unit = Fraction(2) ** max(math.frexp(exact)[1] - 24, -149)
    if exact < unit * 2**23 and unit > Fraction(2) ** -149:  # frexp rounded it up to a power of 2.
        unit /= 2
    result = (math.ceil if mode == "ru" else math.floor)(exact / unit) * unit
    most = float(np.finfo(np.float32).max)
    return float(result) if result <= most else math.inf if mode == "ru" else most


def test_each_mode_rounds_the_exact_result(target):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((3, 64)) * 2.0 ** rng.integers(-40, 40, (3, 64))).astype(np.float32)
    x[:, :5] = [[1, 1, 3e38, 1e-30, 4], [-1e-30, 1, 3e38, -1e-30, 2], [1, -1, 1, 1e-45, -1e-30]]
    x[0] = abs(x[0])
    results = np.zeros((len(OPERATIONS), 3, 64), np.float32)

    @run(x, results, on=target)
    def _(X, Results):
        for i in T.Parallel(64):
            for row, (function, arity, _) in enumerate(OPERATIONS):
                for column, mode in enumerate(MODES):
                    Results[row, column, i] = function(*(X[0, i], X[1, i], X[2, i])[:arity], mode)

    exact = [[Fraction(float(value)) for value in each] for each in x.T]
    expected = [
        [[rounded(f(*each[:n]), mode) for each in exact] for mode in MODES]
        for _, n, f in OPERATIONS
    ]
    assert_array_equal(results.view(np.uint32), np.array(expected, np.float32).view(np.uint32))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_nextafter_agrees_with_numpy(dtype):
    values = np.array([0, -0.0, 1, -1, np.finfo(dtype).max, np.inf, -np.inf, np.nan], dtype)
    results = np.zeros((8, 8), dtype)

    @run(values, results)
    def _(X, Results):
        for i, j in T.Parallel(8, 8):
            Results[i, j] = T.nextafter(X[i], X[j])

    with np.errstate(all="ignore"):
        assert_array_equal(results, np.nextafter(values[:, None], values))


def test_only_float32_takes_a_direction():
    with refused("rounding a float64 by 'rz'"):

        @run(np.ones(1))
        def _(X):
            X[0] = T.ieee_add(X[0], X[0], "rz")  # <-


def test_stated_roundings_are_neither_fused_nor_approximate(target):
    @T.prim_func
    def main(X: T.Tensor((3, 256), T.float32), Y: T.Tensor((4, 256), T.float32)):
        with T.Kernel(1):
            for i in T.Parallel(256):
                a, b, c = X[0, i], X[1, i], X[2, i]
                Y[0, i] = T.ieee_mul(a, b) + c
                Y[1, i] = T.ieee_add(a * c, b)
                Y[2, i] = T.ieee_sub(a, b * c)
                Y[3, i] = T.ieee_fdiv(a, b)

    x = np.random.default_rng(0).standard_normal((3, 256)).astype(np.float32)
    (a, b, c), y = x, np.zeros((4, 256), np.float32)
    target.run(main, x, y, fast_math=True)
    assert (y == [a * b + c, a * c + b, a - b * c, a / b]).all()
    if target == "emulator:sm_90a":
        source = smalti.compile(main, target="cuda:sm_90a", fast_math=True).get_kernel_source()
        assert "fast_divide" not in source
