"""Quantising, and saved weights."""

import json
import zlib

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch
from numpy.testing import assert_allclose, assert_array_equal

import smalti
from small_types import NAMES, bits_of, nearest_codes, packed, values_of
from smalti.quant import load, pack, quantize, unpack


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("name", NAMES)
def test_packing_rounds_to_nearest_even_and_saturates(name):
    values = np.unique(values_of(name)[np.isfinite(values_of(name))])
    ties = (values[1:] + values[:-1]) / 2
    numbers = np.concatenate([values, ties, ties * 1.001, [np.inf, -np.inf, -0.0]])
    codes = nearest_codes(name, numbers)
    assert_array_equal(pack(numbers, name), packed(codes, bits_of(name)))
    assert_array_equal(unpack(pack(numbers, name), name, codes.shape), values_of(name)[codes])


@pytest.mark.parametrize("name", [name for name in NAMES if name[0] != "u"])
def test_a_signed_weight_is_its_nearest_level_times_a_scale(name):
    top = np.nanmax(np.where(np.isfinite(values_of(name)), values_of(name), np.nan))
    steps = np.random.default_rng(0).integers(-64, 65, (4, 32)) / 64 * top
    steps[:, 0] = top
    scales = 2.0 ** np.arange(-2, 2)[:, None]
    wanted = values_of(name)[nearest_codes(name, steps)] * scales
    assert_array_equal(quantize(steps * scales, name, 32, search=False).dequantize(), wanted)


@pytest.mark.parametrize("bits", range(1, 9))
def test_an_unsigned_weight_is_within_half_a_step_and_reports_its_error(bits):
    w = normal(8, 192) + 0.3
    made = quantize(w, f"uint{bits}", 64, search=False)
    error = made.dequantize() - w
    step = np.ptp(w.reshape(8, 3, 64), axis=-1) / (2**bits - 1)
    assert (np.abs(error).reshape(8, 3, 64).max(-1) <= 0.505 * step).all()
    assert_allclose(made.error, np.linalg.norm(error) / np.linalg.norm(w), 1e-5)
    assert_allclose(made.max_error, np.abs(error).max(), 1e-5)
    assert made.nbytes == 8 * (24 * bits + 3 * 2 + -(-3 * bits // 8))


@pytest.mark.parametrize(
    ("name", "element"),
    [("mxfp4", "float4_e2m1fn"), ("mxfp6", "float6_e3m2fn"), ("mxfp8", "float8_e4m3fn")],
)
def test_microscaling_follows_the_ocp_rule(name, element):
    blocks = normal(6, 4, 32) * 10.0 ** np.arange(-3, 3, dtype=np.float32)[:, None, None]
    kind = getattr(ml_dtypes, element)
    top = float(ml_dtypes.finfo(kind).max)
    scale = 2 ** (np.floor(np.log2(np.abs(blocks).max(-1, keepdims=True))) - np.floor(np.log2(top)))
    wanted = np.clip(blocks / scale, -top, top).astype(kind).astype(np.float64) * scale
    found = quantize(blocks.reshape(6, 128), name, search=False).dequantize()
    assert_array_equal(found, wanted.reshape(6, 128))


def test_nvfp4_has_a_scale_for_the_tensor_and_one_of_8_bits_for_each_block():
    blocks = normal(6, 4, 16)
    factor = np.abs(blocks).max() / (6 * 448)
    scale = np.abs(blocks).max(-1, keepdims=True) / 6 / factor
    scale = scale.astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * factor
    wanted = (blocks / scale).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scale
    found = quantize(blocks.reshape(6, 64), "nvfp4", search=False).dequantize()
    assert_allclose(found.ravel(), wanted.ravel(), 1e-6)


def test_nf4_has_the_quantiles_of_the_normal_distribution():
    quantile = torch.distributions.Normal(0, 1).icdf
    sides = [quantile(torch.linspace(0.9677083, 0.5, n)[:-1]) for n in (8, 9)]
    levels = torch.cat([-sides[0], torch.zeros(1), sides[1]]) / sides[1][0]
    assert torch.allclose(quantize(levels[None], "nf4", 16).dequantize()[0], levels, atol=1e-6)


def test_sparsity_keeps_the_two_largest_of_each_four():
    w = np.tile(np.float32([1, -7, 3, 2, 0, 0, 5, 0, 7, -6]), (2, 1))
    kept = quantize(w, "int4", sparsity="2:4").dequantize()
    assert_array_equal(kept[1], [0, -7, 3, 0, 0, 0, 5, 0, 7, -6])


def test_an_order_decides_which_columns_share_a_scale():
    w = np.outer(np.arange(-7, 9).clip(max=7), [256, 1]).reshape(1, 32)
    order = np.argsort(np.arange(32) % 2, kind="stable")
    assert quantize(w, "int4", 16, order=order).error == 0 < quantize(w, "int4", 16).error


def test_a_tensor_comes_back_in_its_own_framework_and_type():
    values = quantize(torch.ones(2, 16, dtype=torch.bfloat16), "int2").dequantize()
    assert values.dtype == torch.bfloat16 and (values == 1).all()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"w": np.float32([[1, 2], [3, np.nan]])}, "NaN in row 1, column 1"),
        ({"w": np.float64([[1e300, 0]])}, "infinity in row 0"),
        ({"w": normal(4)}, r"\(out, in\)"),
        ({"dtype": "uint9"}, "uint9"),
        ({"dtype": "float16"}, "1 to 8 bits"),
        ({"group_size": 24}, "multiple of 16"),
        ({"group_size": "row"}, "channel"),
        ({"dtype": "mxfp4", "group_size": 128}, "groups of 32"),
        ({"dtype": "float4_e2m1", "zero_point": True}, "only integers"),
        ({"table": [1, 2]}, "each code"),
        ({"order": [0] * 32}, "each column once"),
        ({"sparsity": "1:4"}, "2:4"),
    ],
)
def test_what_cannot_be_quantised_is_refused(arguments, words):
    with pytest.raises(smalti.ArgumentError, match=words):
        quantize(**{"w": normal(2, 32), "dtype": "uint4", **arguments})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uint3", {"order": np.arange(70)[::-1]}),
        ("int5", {"group_size": "tensor", "scale_dtype": "float16", "sparsity": "2:4"}),
        ("nf4", {"group_size": "channel", "scale_dtype": "float32"}),
        ("mxfp8", {}),
        ("nvfp4", {}),
    ],
)
def test_a_saved_weight_loads_whole(tmp_path, name, options):
    saved = quantize(normal(2, 5, 70), name, **options)
    saved.save(tmp_path / "w.safetensors")
    loaded = load(tmp_path / "w.safetensors")
    assert_array_equal(loaded.dequantize(), saved.dequantize())
    assert repr(loaded) == repr(saved)


@pytest.fixture
def version_1(tmp_path):
    """Writes a file as the manual describes it, with changes."""

    def write(metadata=(), described=(), **changed):
        tensors = {
            "codes": packed([np.arange(16) % 8], 3),
            "factor": np.float32([2]),
            "scales": np.uint16([[0x3FC0]]),
            "zeros": np.uint8([[3]]),
            **changed,
        }
        weight = {"dtype": "uint3", "group_size": 16, "scale_dtype": "bfloat16", "zero_point": True}
        weight |= {"sparse": False, "table": [], "shape": [1, 16], "source_dtype": "float32"}
        text = json.dumps({**weight, "error": 0.0, "max_error": 0.0, **dict(described)})
        crc = zlib.crc32(
            text.encode() + b"".join(tensors[key].tobytes() for key in sorted(tensors))
        )
        stated = {"format": "smalti.quant", "format_version": "1", "weight": text}
        path = tmp_path / "w.safetensors"
        safetensors.numpy.save_file(
            tensors, path, {**stated, "crc32": f"{crc:08x}", **dict(metadata)}
        )
        return path

    return write


def test_a_file_of_version_1_opens(version_1):
    assert_array_equal(load(version_1()).dequantize(), [(np.arange(16) % 8 - 3) * 3.0])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"metadata": {"format": "pt"}}, "not a weight"),
        ({"metadata": {"format_version": "2"}}, "format version 2"),
        ({"metadata": {"crc32": "0"}}, "checksum"),
        ({"metadata": {"weight": "{"}}, "damaged"),
        ({"described": {"dtype": "uint4"}}, r"codes are uint8 \(1, 6\).*\(1, 8\)"),
        ({"described": {"shape": [1 << 20, 1 << 20]}}, "too few codes"),
        ({"scales": np.uint16([[0x7FC0]])}, "NaN"),
        ({"order": np.zeros(16, np.int32)}, "each column once"),
    ],
)
def test_a_mismatched_file_is_refused_by_name(version_1, changes, words):
    with pytest.raises(smalti.ArgumentError, match=rf"w\.safetensors cannot be loaded: .*{words}"):
        load(version_1(**changes))


def test_a_truncated_file_is_refused_by_name(version_1):
    path = version_1()
    whole = path.read_bytes()
    for length in (0, 4, 40, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(smalti.ArgumentError, match=r"w\.safetensors.*truncated"):
            load(path)


@pytest.mark.parametrize("name", ["int8", "uint4", "int3", "float8_e4m3", "nf4", "mxfp4"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_greatest_finite_weights_stay_finite(name, dtype):
    most = np.finfo(dtype).max
    weight = np.ones((2, 128), dtype)
    weight[0, 0], weight[1, :2] = most, (most, -most)
    found = smalti.quant.quantize(weight, name).dequantize()
    assert np.isfinite(found).all()
    np.testing.assert_allclose(found[:, 0].astype(np.float64) / most, 1, atol=0.26)
