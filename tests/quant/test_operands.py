"""Weights in the order of a matrix instruction, and the tutorial's product of them."""

import itertools

import numpy as np
import pytest
import torch

import smalti
from benchmarks import tutorial
from printed_kernels import module_of
from smalti import quant
from smalti.layout import Layout, from_digits, local, spatial


@pytest.mark.parametrize(
    ("dtype", "into"),
    [(dtype, None) for dtype in ("uint1", "uint3", "int4", "uint6")]
    + [("int4", "int8"), ("int3", "int8"), ("int4", "float8_e4m3fn"), ("int2", "float8_e4m3fn")],
)
def test_the_operand_layout_is_the_one_that_the_library_uses(dtype, into):
    w = quant.quantize(np.ones((64, 128), np.float32), dtype)
    x = np.ones((1, 128), np.float16)
    kernel = smalti.ops.kernels("quant_matmul", x, w, activations=into, target="emulator")[-1]
    tile = quant.operand_layout(dtype, into or "float16")
    stated = [each for each in module_of(kernel.to_python()).values() if isinstance(each, Layout)]
    blocks = [
        spatial(warps, 1).local(1, depth) * tile for warps in (4, 8, 12, 16) for depth in (1, 2)
    ]
    assert set(stated) & set(blocks)


def test_repacking_lays_each_threads_slots_end_to_end_and_pads_with_zeros():
    codes = np.random.default_rng(0).integers(0, 8, (5, 14))
    order = spatial(2, 2).column_local(2, 4)
    tiles = quant.repack(torch.from_numpy(codes), "uint3", order)
    assert tiles.shape == (2, 2, 12) and tiles.dtype == torch.uint8
    padded = np.pad(codes, [(0, 3), (0, 2)])
    for down, across, thread, slot in itertools.product(range(2), range(2), range(4), range(8)):
        bits = int.from_bytes(tiles[down, across].numpy().tobytes(), "little")
        row, column = 4 * down + thread // 2 * 2 + slot % 2, 8 * across + thread % 2 * 4 + slot // 2
        assert bits >> 3 * (8 * thread + slot) & 7 == padded[row, column]


def test_what_cannot_be_repacked_is_refused():
    ragged = from_digits((1, 7), slots=[(8, 1, 1)])
    for values, order in [
        (np.ones(8), local(1, 8)),
        (np.ones((2, 8)), local(8)),
        (np.ones((2, 8)), local(1, 4)),
        (np.ones((2, 8)), ragged),
    ]:
        with pytest.raises(smalti.ArgumentError, match="repack"):
            quant.repack(values, "uint3", order)
    with pytest.raises(smalti.ArgumentError, match="8 or 16 bits"):
        quant.operand_layout("int4", "float32")


@pytest.mark.parametrize(
    ("rows", "tiles", "groups", "cores"), [(1, 7, 12, 4), (16, 5, 6, 4), (7, 3, 33, 1)]
)
def test_the_tutorials_product_is_right_however_it_is_shared_out(
    target, rows, tiles, groups, cores
):
    page, random = tutorial.definitions(), np.random.default_rng(0)
    page["GPU"].compute_max_core, page["GPU"].smem_cap = cores, 96 << 10
    codes = random.integers(-4, 4, (16 * tiles, 128 * groups))
    scales = random.uniform(0.01, 0.02, (16 * tiles, groups)).astype(np.float16)
    inputs = (
        random.standard_normal((rows, 128 * groups)).astype(np.float16),
        *page["repacked"](codes, scales),
    )
    func, y = page["matmul_3_bits"].get_tir(*inputs), np.zeros((rows, 16 * tiles), np.float16)
    target.run(smalti.language.PrimFunc._of(func._function, []), *inputs, y)
    expected = inputs[0] @ (codes * scales.repeat(128, axis=1).astype(float)).T
    np.testing.assert_allclose(y, expected, rtol=1e-3, atol=1e-3)


def test_the_benchmark_checks_and_times_both_contenders(monkeypatch):
    def count_calls(contenders):
        return {who: len([call() for call in calls]) for who, calls in contenders.items()}

    monkeypatch.setenv("SMALTI_TARGET", "emulator")
    monkeypatch.setattr(tutorial.gpu, "seconds_per_call", count_calls)
    results = list(tutorial.measure([(144, 256)], (1, 16), "cpu", cache_bytes=1))
    assert results == [((144, 256), rows, {"tutorial": 2, "quant_matmul": 2}) for rows in (1, 16)]
