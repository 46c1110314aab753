"""Covers reach a GPU's code and give NumPy's values."""

import numpy as np
import pytest

import smalti
import smalti.language as T
from cpu_cases import products
from examples.flash_attention import flash_attention
from targets import Target, gpu_targets

TARGETS = [Target(name) for name in ["emulator:sm_90a", "emulator:sm_80", *gpu_targets()[:1]]]


def exponentials(function, dtype="float32"):
    @T.prim_func
    def main(X: T.Tensor((4096,), "float32"), Y: T.Tensor((4096,), dtype)):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment((4096,), "float32")
            T.copy(X, x)
            for i in T.Parallel(4096):
                x[i] = function(x[i])
            T.copy(x, Y)

    return main


def mixed(target, x, monkeypatch, function=T.exp2, dtype="float32"):
    monkeypatch.setenv("SMALTI_COVER", "1/2 exp2")
    y = np.zeros(x.shape, dtype)
    kernel = target.run(exponentials(function, dtype), x, y, fast_math=True)
    return y, kernel.explain()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("function", "base", "most"), [(T.exp2, 2, 127.9), (T.exp, np.e, 2)])
def test_the_polynomial_is_as_exact_as_the_unit(target, function, base, most, monkeypatch):
    x = np.linspace(-most + 3 if base == 2 else -most, most, 4096, dtype=np.float32)
    y, notes = mixed(target, x, monkeypatch, function)
    assert "1/2 ex2 + 1/2 exp2.quintic" in notes
    np.testing.assert_allclose(y, base ** x.astype(np.float64), rtol=4e-7)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_every_element_keeps_the_special_values(target, dtype, monkeypatch):
    x = np.repeat(np.float32([-np.inf, -1e30, -200, 0, 128, 1e30, np.inf, 1]), 512)
    for values in x, x[::-1].copy():
        with np.errstate(over="ignore"):
            wanted = np.exp2(values)
        np.testing.assert_array_equal(mixed(target, values, monkeypatch, dtype=dtype)[0], wanted)


@pytest.mark.parametrize("target", TARGETS)
def test_a_nan_gives_nothing_finite(target, monkeypatch):
    assert not np.isfinite(mixed(target, np.full(4096, np.nan, np.float32), monkeypatch)[0]).any()


def test_results_that_are_rounded_get_the_short_polynomial(monkeypatch):
    x = np.linspace(-8, 8, 4096, dtype=np.float32)
    y, notes = mixed(TARGETS[0], x, monkeypatch, dtype="float16")
    assert "exp2.cubic" in notes
    assert (y != np.exp2(x).astype(np.float16)).any()
    np.testing.assert_allclose(y, np.exp2(x), rtol=2**-11 + 1.1e-4)


def test_only_a_kernel_that_the_unit_bounds_is_mixed_and_only_with_consent():
    @T.prim_func
    def main(X: T.Tensor((2048,), "float32")):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment((2048,), "float32")
            T.copy(X, x)
            for _ in T.serial(200):
                for i in T.Parallel(2048):
                    x[i] = T.exp2(-x[i])
            T.copy(x, X)

    def notes(program, **options):
        return smalti.compile(program, target="emulator", **options).explain()

    assert "quintic" in notes(main, fast_math=True)
    assert "quintic" not in notes(main, fast_math=True, mix=False)
    assert "quintic" not in notes(main, pass_configs={"tl.enable_fast_math": True})
    assert "quintic" not in notes(exponentials(T.exp2), fast_math=True)


@pytest.mark.parametrize("target", TARGETS)
def test_attention_with_mixed_exponentials_matches_numpy(target, monkeypatch):
    monkeypatch.setenv("SMALTI_COVER", "1/4 exp2")
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 150, 64)).astype(np.float16)
    out = np.zeros_like(q)
    program = flash_attention(1, 1, 150, 64, 64, 64, causal=True)
    assert "1/4 exp2.cubic" in target.run(program, q, k, v, out, fast_math=True).explain()
    odds = np.tril(np.exp(q.astype(float) @ k.swapaxes(2, 3) / 8))
    np.testing.assert_allclose(out, odds @ v / odds.sum(3, keepdims=True), atol=2e-3)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("dtype", "sums", "depth", "wanted"),
    [
        ("float16", "float32", 36, "ffma"),
        ("int8", "int32", 40, "dp4a"),
        ("int8", "int32", 35, "imad"),
    ],
)
def test_cuda_cores_take_what_tensor_cores_cannot_of_k(
    target, dtype, sums, depth, wanted, monkeypatch
):
    monkeypatch.setenv("SMALTI_COVER", "dp4a" if wanted == "dp4a" else "")
    case = products(dtype, dtype, sums, (64, 16, depth))
    outputs = case.blank_outputs()
    notes = target.run(case.program, *case.inputs, *outputs).explain()
    case.check(outputs)
    assert [cover.name.split()[-1] for cover in notes.covers] == [wanted] * 2
    assert "scalar units" not in notes


@pytest.mark.parametrize("target", TARGETS[:1] + TARGETS[2:])
def test_sums_in_half_precision_need_consent(target, monkeypatch):
    monkeypatch.setenv("SMALTI_COVER", "hfma2")
    case = products("float16", "float16", "float32", (64, 16, 64))
    assert "hfma2" not in smalti.compile(case.program, target="emulator").explain()
    case.atol, outputs = 0.03, case.blank_outputs()
    notes = target.run(case.program, *case.inputs, *outputs, fast_math=True).explain()
    assert "1/8 hfma2.float16" in notes
    case.check(outputs)
