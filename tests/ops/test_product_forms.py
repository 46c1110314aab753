"""Products with batches, experts and scales, against NumPy in float64."""

import numpy as np
import pytest
import torch

import smalti
from operator_bench import Bench, assert_close, wide
from smalti import ops


def by_experts(x: np.ndarray, w: np.ndarray, counts) -> np.ndarray:
    parts = np.split(x, np.cumsum(counts))
    left_over = np.zeros((len(parts[-1]), w.shape[2]))
    return np.concatenate([*map(np.matmul, parts, w), left_over])


def scaled(factor: torch.Tensor, scales: torch.Tensor | None) -> np.ndarray:
    spread = np.atleast_2d(1 if scales is None else wide(scales))
    for axis in (-2, -1):
        if spread.shape[axis] not in (1, factor.shape[axis]):
            spread = spread.take(np.arange(factor.shape[axis]) // 128, axis)
    return wide(factor) * spread


def scales(bench: Bench, shape) -> torch.Tensor | None:
    return None if shape is None else bench.random(*shape, dtype="float32").exp()


@pytest.fixture
def byte_type(target) -> str:
    """Ampere's tensor cores take no float8."""
    return "int8" if target.endswith("sm_80") else "float8_e4m3fn"


def test_leading_axes_broadcast(bench: Bench) -> None:
    shapes = [((3,), (3,)), ((), (2,)), ((2, 1), (1, 3)), ((2, 1, 2), (2, 1)), ((0,), (1,))]
    for a_axes, b_axes in shapes:
        a, b = bench.random(*a_axes, 37, 40), bench.random(*b_axes, 40, 24)
        assert_close(ops.matmul(a, b), wide(a) @ wide(b))


def test_batches_take_views_and_an_epilogue(bench: Bench) -> None:
    for m, n, k in [(1, 24, 40), (40, 33, 72)] + [(300, 520, 1100)] * bench.is_native:
        a = bench.random(2, k, 3, m).permute(0, 2, 3, 1)
        b, bias = bench.random(2, n, 1, k).permute(0, 2, 3, 1).expand(2, 3, k, n), bench.random(n)
        found = ops.matmul(a, b, bias=bias, activation="relu", scale=0.5)
        assert_close(found, np.maximum(0.5 * wide(a) @ wide(b) + wide(bias), 0))


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((70, 3), (3, 2)), ((70, 1), (1, 136)), ((), (3, 136)), ((1, 3), None)],
    ids=["blocks", "rows and columns", "whole and 128x1", "128x128 alone"],
)
def test_scales_follow_their_shapes(bench: Bench, byte_type, a_shape, b_shape) -> None:
    a, b = bench.random(70, 300, dtype=byte_type), bench.random(136, 300, dtype=byte_type).T
    of_a, of_b = scales(bench, a_shape), scales(bench, b_shape)
    found = ops.matmul(
        a, b, a_scale=of_a, b_scale=of_b, out_dtype="float16" if byte_type != "int8" else "bfloat16"
    )
    assert_close(found, scaled(a, of_a) @ scaled(b, of_b))


@pytest.mark.parametrize(
    "tiles",
    [(128, 256, 128, 256, 3, 1), (128, 192, 128, 256, 4, 1), (64, 32, 128, 128, 4, 2)],
    ids=str,
)
def test_block_scales_of_any_strides_suit_wide_and_split_tiles(
    bench, target, impose, tiles
) -> None:
    if target not in ("emulator:sm_90a", "cuda"):
        pytest.skip("these are Hopper's tiles")
    impose(tiles)
    a, b = (bench.random(rows, 400, dtype="float8_e4m3fn") for rows in (140, 272))
    of_a, of_b = scales(bench, (4, 140)).T, scales(bench, (3, 4)).T
    found = ops.matmul(a, b.T, a_scale=of_a, b_scale=of_b, out_dtype="float16")
    assert_close(found, scaled(a, of_a) @ scaled(b.T, of_b))


def test_scales_take_their_factors_leading_axes(bench: Bench, byte_type) -> None:
    a, b = bench.random(2, 9, 200, dtype=byte_type), bench.random(2, 200, 16, dtype=byte_type)
    for right, a_shape, b_shape in [(b, (9, 2), (2, 2, 1)), (b[0], (2, 1, 2), (2, 1))]:
        of_a, of_b = scales(bench, a_shape), scales(bench, b_shape)
        found = ops.matmul(a, right, a_scale=of_a, b_scale=of_b, out_dtype="bfloat16")
        assert_close(found, scaled(a, of_a) @ scaled(right, of_b))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_each_expert_takes_its_own_rows(bench: Bench, is_transposed: bool) -> None:
    cases = [([1, 0, 2], 24, 40), ([130, 0, 1, 70], 40, 72), ([0, 0], 8, 8)]
    for counts, n, k in cases + [([700, 3, 0, 1100], 520, 1030)] * bench.is_native:
        x = bench.random(sum(counts), k)
        w = bench.random(len(counts), n, k).mT if is_transposed else bench.random(len(counts), k, n)
        assert_close(ops.grouped_matmul(x, w, counts), by_experts(wide(x), wide(w), counts))


def test_experts_have_block_scales(bench: Bench, byte_type) -> None:
    counts = [3, 0, 135]
    x, w = bench.random(138, 256, dtype=byte_type), bench.random(3, 136, 256, dtype=byte_type).mT
    of_x, of_w = scales(bench, (138, 2)), scales(bench, (3, 2, 2))
    found = ops.grouped_matmul(x, w, counts, a_scale=of_x, b_scale=of_w, out_dtype="bfloat16")
    assert_close(found, by_experts(scaled(x, of_x), scaled(w, of_w), counts))


@pytest.mark.parametrize("experts", [3, 70])
def test_experts_may_be_quantised(bench: Bench, experts: int) -> None:
    counts = [19] + [0, 1] * (experts // 2 - 1) + [0] * (experts % 2) + [2]
    x, w = (
        bench.random(sum(counts), 64),
        smalti.quant.quantize(bench.random(experts, 24, 64), "int4", 32),
    )
    expected = by_experts(wide(x), wide(w.dequantize("float32").mT), counts)
    assert_close(ops.grouped_matmul(x, w, counts), expected)


@pytest.mark.parametrize("counts", [[2, -5, 3], [4, 1 << 30, (1 << 31) - 1]], ids=str)
def test_counts_that_a_gpu_cannot_check_are_clipped(bench: Bench, target, counts) -> None:
    if target in ("cpu", "reference"):
        pytest.skip("a CPU checks them")
    x, w = bench.random(9, 16), bench.random(3, 16, 8)
    given = torch.tensor(counts, dtype=torch.int32, device=bench.device)
    operators = smalti._operator_calls.operators_for(x)
    found = operators.matmul(x, w, None, None, None, None, False, counts=given)
    assert_close(found, by_experts(wide(x), wide(w), np.maximum(counts, 0)))


def test_arguments_that_do_not_fit_are_named(cpu: Bench) -> None:
    x, w, one = cpu.random(4, 300, dtype="int8"), cpu.random(2, 300, 8, dtype="int8"), torch.ones
    packed = smalti.quant.quantize(w.mT, "int4")

    def with_scales(a=x, b=w[0], **given):
        return ops.matmul(a, b, out_dtype="float32", **given)

    for call, message in [
        (lambda: ops.matmul(x.expand(3, 4, 300), w), "leading axes"),
        (lambda: ops.matmul(x[0], w), "for batches"),
        (lambda: with_scales(a_scale=one(4)), "a_scale must be"),
        (lambda: with_scales(a_scale=one(4, 2)), "a_scale must be"),
        (lambda: with_scales(b_scale=one(8, 3)), "b_scale must be"),
        (lambda: with_scales(b=w, b_scale=one(3, 1, 1)), "b_scale must be"),
        (lambda: with_scales(a_scale=one(4, 1).half()), "must be float32"),
        (lambda: with_scales(x.half(), w[0].half(), a_scale=one(1)), "int8 or float8"),
        (lambda: ops.matmul(x, w[0], a_scale=one(1)), "needs a float out_dtype"),
        (lambda: ops.grouped_matmul(x, w, [1, 2]), "add up to 4"),
        (lambda: ops.grouped_matmul(x, w, [1, 2, 1]), "each of 2 experts"),
        (lambda: ops.grouped_matmul(x, w[0], [4]), r"\(experts, k, n\)"),
        (lambda: ops.grouped_matmul(x, w, [1, 3], activations="int8"), "quantised weight"),
        (lambda: ops.grouped_matmul(x.half(), packed, [1, 3], a_scale=one(1)), "only option"),
    ]:
        with pytest.raises(smalti.ArgumentError, match=message):
            call()
