"""The search for each group's scale, against a far finer one in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from small_types import NAMES, values_of
from smalti.quant import load, quantize

NORMAL = np.random.default_rng(0).standard_normal((16, 512), np.float32)


def group_errors(w, made, length):
    return np.square(made.dequantize() - w, dtype=np.float64).reshape(-1, length).sum(1)


@pytest.mark.parametrize("name", ["int2", "int3", "int4", "float4_e2m1"])
@pytest.mark.parametrize("group", [32, 128, "channel", "tensor"])
def test_the_error_is_near_the_least_of_any_scale(name, group):
    groups = NORMAL.reshape(-1, {"channel": 512, "tensor": NORMAL.size}.get(group, group))
    levels = np.unique(values_of(name))
    least = np.inf
    for ratio in np.geomspace(0.2, 1.6, 80):
        for sign in (1, -1):
            scales = sign * ratio * np.abs(groups).max(1, keepdims=True) / np.abs(levels).max()
            nearest = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, groups / scales)]
            least = np.minimum(least, np.square(nearest * scales - groups).sum(1))
    best = np.sqrt(least.sum()) / np.linalg.norm(NORMAL)
    assert 0.99 * best < quantize(NORMAL, name, group).error < 1.05 * best


@pytest.mark.parametrize("name", [*NAMES, "nf4", "mxfp4", "mxfp6", "mxfp8", "nvfp4"])
def test_each_type_gains_and_no_group_loses(name):
    rng = np.random.default_rng(1)
    w = (rng.standard_t(4, (16, 256)) * 2.0 ** rng.integers(-6, 0, (16, 1))).astype(np.float32)
    length = 16 if name == "nvfp4" else 32
    searched, plain = (
        group_errors(w, quantize(w, name, length, search=search), length)
        for search in (True, False)
    )
    # The search measures each error to about a hundredth of a step.
    assert searched.sum() < plain.sum() and (searched <= 1.05 * plain).all()


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("sign", [1, -1])
def test_a_weight_that_uses_the_whole_signed_range_is_exact(bits, sign):
    half = 1 << (bits - 1)
    codes = np.random.default_rng(0).integers(-half, half, (4, 32))
    codes[:, 5] = -half
    w = np.float32(sign * 0.375 * codes)
    assert_array_equal(quantize(w, f"int{bits}", 32).dequantize(), w)


@pytest.mark.parametrize("scales", ["bfloat16", "float16", "float32", "float8_e4m3fn"])
def test_scales_of_either_sign_and_any_size_are_saved_whole(tmp_path, scales):
    w = NORMAL * np.float32(10.0 ** np.r_[-42, -38, -30, -8:4, 0])[:, None]
    w[-1] = 0
    made = quantize(w, "int4", scale_dtype=scales)
    made.save(tmp_path / "w")
    assert (made._weight.scales < 0).any() and made.error < 0.11
    assert_array_equal(load(tmp_path / "w").dequantize(), made.dequantize())
