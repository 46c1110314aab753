"""A CPU's operators are right however a call's work is cut into blocks."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch

import smalti
from cpu_cases import sample
from cpu_machines import PATHS, machine_with
from smalti import _core

# The number of threads is read once, so it takes a process of its own.
SCRIPT = """
import numpy as np
import smalti

rng = np.random.default_rng(0)
shapes = [(1, 700, 2001), (7, 3000, 1001), (30, 4100, 1100), (50, 2100, 1100), (2100, 3, 700)]
shapes += [(13, 33, 9000), (1300, 300, 1100), (700, 1100, 40), (40, 40, 0), (2, 70000, 5)]
shapes += [(5001, 3, 2), (101, 131, 3), (1001, 16, 5000)]
shapes += [rng.integers(5, 400, 3) for _ in range(20)]
for m, n, k in shapes:
    a, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in [(m, k), (k, n)])
    np.testing.assert_array_equal(smalti.ops.matmul(a, b), a @ b, str((m, n, k)))
    if m > 200 and n > 200:
        np.testing.assert_array_equal(smalti.ops.matmul(a, b, fast_math=True), a @ b)
for m, n, k in (3000, 3, 900), (1001, 40, 300):
    a, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in [(k, m), (k, n)])
    np.testing.assert_array_equal(smalti.ops.matmul(a.T, b), a.T @ b)
for m, n, k in (1, 11, 100003), (21, 1001, 2500):
    a, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in [(m, k), (n, k)])
    np.testing.assert_array_equal(smalti.ops.matmul(a, b.T), a @ b.T)

for rows in 1, 3:
    for n in 5, 97, 700, 1111:
        for name in "uint4", "nf4":
            w = smalti.quant.quantize(rng.standard_normal((n, 300), np.float32), name)
            x = rng.standard_normal((rows, 300), np.float32)
            wanted = x @ w.dequantize().astype(float).T
            np.testing.assert_allclose(smalti.ops.quant_matmul(x, w), wanted, atol=1e-4)
w = smalti.quant.quantize(rng.standard_normal((1111, 2100), np.float32), "uint4")
for rows in 25, 301:
    x = rng.standard_normal((rows, 2100), np.float32)
    wanted = x @ w.dequantize().astype(float).T
    np.testing.assert_allclose(smalti.ops.quant_matmul(x, w), wanted, atol=1e-3)
a, b = (rng.integers(-128, 128, shape, np.int8) for shape in [(1001, 200), (200, 1100)])
np.testing.assert_array_equal(smalti.ops.matmul(a, b), a.astype(float) @ b)

# Later keys are larger, so that peaks rise by little and by much.
for queries, keys in (3, 1700), (40, 1700), (700, 500), (500, 700), (250, 90):
    q, k, v = (rng.standard_normal((1, 1, length, 24)) for length in (queries, keys, keys))
    k *= np.linspace(0.1, 9, keys)[:, None]
    odds = np.tril(np.exp(q[0, 0] @ k[0, 0].T / 24**0.5), keys - queries)
    wanted = odds @ v[0, 0] / np.maximum(odds.sum(1, keepdims=True), 1e-300)
    found = smalti.ops.attention(*(x.astype(np.float32) for x in (q, k, v)), causal=True)
    np.testing.assert_allclose(found[0, 0], wanted, atol=1e-4)

for shape in [(1, 65), (2, 9000), (3, 9001), (300, 777), (50, 70001)]:
    x = 30 * rng.standard_normal(shape).astype(np.float32)
    odds = np.exp(x.astype(float) - x.max(1, keepdims=True))
    wanted = odds / odds.sum(1, keepdims=True)
    np.testing.assert_allclose(smalti.ops.softmax(x), wanted, 2e-5, 1e-30)
    x += 10 * np.arange(len(x), dtype=np.float32)[:, None]
    weight, bias = rng.standard_normal((2, shape[1])).astype(np.float32)
    wanted = (x - x.mean(1, float, keepdims=True)) / x.std(1, float, keepdims=True) * weight + bias
    np.testing.assert_allclose(smalti.ops.layer_norm(x, weight, bias), wanted, atol=1e-4)
level = np.full((2, 777), 1234.567, np.float32)
np.testing.assert_array_equal(smalti.ops.layer_norm(level, level[0], level[1]), level)
"""


def test_products_attention_and_rows_on_six_threads():
    environment = {**os.environ, "SMALTI_NUM_THREADS": "6", "SMALTI_TARGET": "cpu"}
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment, check=True)


#: One for each way in which a factor or the result is ragged, in place or not.
RAGGED = [(24, 516, 200), (70, 34, 268), (530, 17, 331), (100, 391, 16), (13, 384, 130)]
RAGGED += [(7, 200, 77), (50, 256, 90), (3, 1001, 70), (1001, 3, 70), (200, 130, 7)]
RAGGED += [(101, 129, 70), (99, 215, 64), (103, 1010, 700), (97, 1035, 650)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_ragged_products_read_nothing_beyond_their_factors(dtype):
    def factor(rows, columns):
        whole = torch.full((rows + 40, -(-columns // 64) * 64 + 64), 100).to(getattr(torch, dtype))
        whole[:rows, :columns] = torch.randint(-2, 3, (rows, columns), generator=generator)
        return whole[:rows, :columns]

    generator = torch.Generator().manual_seed(0)
    for m, n, k in RAGGED:
        a, b = factor(m, k), factor(k, n)
        found = smalti.ops.matmul(a, b)
        assert torch.equal(found, (a.double() @ b.double()).to(found.dtype)), (m, n, k)


@pytest.mark.parametrize(
    ("image", "filters", "window"),
    [
        ((2, 5, 14, 256), (150, 3, 3), {"padding": (2, 1)}),  # In place, in several rounds.
        ((2, 9, 29, 64), (70, 2, 3), {"stride": (3, 2), "dilation": (2, 3)}),  # In place, dilated.
        ((3, 7, 5, 131), (140, 3, 3), {"padding": 1}),  # Gathered, in steps that pass a run's end.
    ],
)
def test_convolutions_with_long_sums(image, filters, window):
    generator = torch.Generator().manual_seed(0)
    x, w = (
        torch.randint(-3, 4, shape, generator=generator).float()
        for shape in (image, (*filters, image[3]))
    )
    x[0, 2, 2, 0] = torch.inf  # Only the windows that hold it may see it.
    wanted = torch.conv2d(x.permute(0, 3, 1, 2).double(), w.permute(0, 3, 1, 2).double(), **window)
    found = smalti.ops.conv2d(x, w, **window).double()
    torch.testing.assert_close(found, wanted.permute(0, 2, 3, 1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("path", "dtype"), [("avx2", "int8"), ("amx", "int8"), ("amx", "bfloat16")]
)
def test_groups_of_k_are_packed_by_vectors(path, dtype):
    target = _core.Target.of(machine_with(PATHS[path][0], "x86_64"))
    operators = _core.Operators(target, False)
    x = sample(dtype, 256, 256)
    with contextlib.suppress(smalti.Error):  # This CPU may be unable to run it.
        operators.matmul(x, x, None, None, None, None, False)
    (source,) = operators.sources()
    assert "sm::interleave<" in source
    assert "sm::scatter(" not in source
