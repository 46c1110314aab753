"""Products with an epilogue, of 8-bit types, and with long sums, against PyTorch in float64."""

import functools

import pytest
import torch
from torch.nn import functional

import smalti
from operator_bench import Bench, assert_close, wide
from smalti import ops

ACTIVATIONS = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def exact(tensor):
    return torch.from_numpy(wide(tensor))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_follows_the_scale_and_the_bias(bench: Bench, name: str) -> None:
    a, b, bias = bench.random(37, 40), bench.random(40, 72), bench.random(73, dtype="float32")[1:]
    a[0] *= 300  # Far into both tails.
    found = ops.matmul(a, b, bias=bias, activation=name, scale=0.25, out_dtype=torch.float32)
    expected = ACTIVATIONS[name](0.25 * exact(a) @ exact(b) + exact(bias)).numpy()
    assert found.dtype == torch.float32
    assert_close(found[:1], expected[:1])
    assert_close(found[1:], expected[1:])


def test_a_gate_multiplies_the_second_product(bench: Bench) -> None:
    for m, n, k in [(2, 24, 40), (70, 33, 50)] + [(300, 520, 1000)] * bench.is_native:
        x, gate, up = bench.random(m, k) / 4, bench.random(n, k).T, bench.random(k, n)
        expected = functional.silu(exact(x) @ exact(gate)) * (exact(x) @ exact(up))
        assert_close(ops.gated_matmul(x, gate, up), expected.numpy())


def test_a_long_sum_is_shared_among_blocks(bench: Bench) -> None:
    a, b, bias = bench.random(5, 6200), bench.random(6200, 9), bench.random(9)
    expected = functional.relu(exact(a) @ exact(b) + exact(bias))
    assert_close(ops.matmul(a, b, bias=bias, activation="relu"), expected.numpy())


@pytest.mark.parametrize(
    ("tiles", "order"),
    [
        ((128, 208, 64, 256, 4, 1, 1, 2), "NT"),
        ((192, 160, 64, 384, 4, 2), "TN"),
        ((160, 256, 64, 256, 4, 1, 2, 1), "NN"),
        ((112, 128, 64, 256, 6, 3), "NT"),
        ((64, 96, 64, 128, 2, 1, 2, 2), "NT"),
        ((64, 64, 64, 128, 2, 2, 4, 2), "TN"),
        ((48, 64, 64, 128, 3, 1, 1, 4), "NT"),
        ((32, 64, 128, 128, 8, 1), "TT"),
        ((8, 64, 128, 128, 8, 11), "NN"),
    ],
    ids=str,
)
def test_the_last_tiles_move_back_over_their_neighbours(bench, target, impose, tiles, order):
    if target not in ("emulator:sm_90a", "cuda"):
        pytest.skip("these are Hopper's tiles")
    impose(tiles)
    for m, n, k in [(tiles[0] + 3, tiles[1] + 8, 200), (5, tiles[1] + 13, 72)]:
        a = bench.random(k, m).T if order[0] == "T" else bench.random(m, k)
        b = bench.random(n, k).T if order[1] == "T" else bench.random(k, n)
        bias = bench.random(n)
        assert_close(ops.matmul(a, b, bias=bias), (exact(a) @ exact(b) + exact(bias)).numpy())


@pytest.mark.parametrize(("rows", "columns"), [(9, 2), (11, 40)])
def test_each_tile_is_computed_in_a_narrow_grid_and_in_panels(bench, target, impose, rows, columns):
    if target not in ("emulator:sm_90a", "cuda"):
        pytest.skip("these are Hopper's tiles")
    impose((256, 8, 16, 256, 2, 1))
    a, b = bench.random(256 * rows, 16), bench.random(8 * columns, 16).T
    assert_close(ops.matmul(a, b), (exact(a) @ exact(b)).numpy())


def test_long_rows_that_are_not_aligned_are_copied_each_time(bench: Bench) -> None:
    b = bench.random(8, 264)[:, 7:].T
    for _ in range(2):
        a = bench.random(2, 3, 259)[..., 1:258]
        assert_close(ops.matmul(a, b), (exact(a) @ exact(b)).numpy())


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_sums_stay_accurate_however_long(bench: Bench, target, dtype: str) -> None:
    if target.endswith("sm_80"):
        pytest.skip("Ampere's tensor cores take no float8")
    m, n, k = (1024, 1024, 16400) if bench.device == "cuda" else (20, 24, 600)
    a, b = (bench.random(*shape).abs().to(getattr(torch, dtype)) for shape in [(m, k), (k, n)])
    found = ops.matmul(a, b, out_dtype="float32")
    torch.testing.assert_close(exact(found), exact(a) @ exact(b), rtol=2e-3, atol=0)
    assert ops.matmul(a[:, :64], b[:64], fast_sums=True).dtype == torch.bfloat16


def test_int8_sums_may_be_scaled_to_floats(bench: Bench) -> None:
    a, b = bench.random(30, 70, dtype="int8"), bench.random(70, 40, dtype="int8")
    assert_close(ops.matmul(a, b, scale=1e-3, out_dtype="float16"), 1e-3 * wide(a) @ wide(b))


def test_options_that_do_not_fit_are_named(cpu: Bench) -> None:
    x, whole = cpu.random(4, 4), cpu.random(4, 4, dtype="int8")
    for call, message in [
        (lambda: ops.matmul(x, x, bias=x), "bias must have one axis"),
        (lambda: ops.matmul(x, x, bias=whole[0]), "bias must be float16"),
        (lambda: ops.matmul(x, x, activation="swish"), "no activation 'swish'"),
        (lambda: ops.matmul(x, x, out_dtype="int32"), "out_dtype must be"),
        (lambda: ops.matmul(whole, whole, scale=2), "needs a float out_dtype"),
        (lambda: ops.gated_matmul(x, x, x[:, :2]), "must both be"),
    ]:
        with pytest.raises(smalti.ArgumentError, match=message):
            call()
