"""Quantising on a tensor's device gives the codes of the host's quantiser."""

import numpy as np
import pytest
import torch

import smalti
from smalti.quant import _on_device, _weight
from targets import gpu_targets

FORMATS = [
    {"dtype": "uint3", "group_size": 32},
    {"dtype": "uint1", "group_size": 16},
    {"dtype": "int8", "group_size": "channel", "scale_dtype": "float32"},
    {"dtype": "int4", "zero_point": True, "order": np.random.default_rng(0).permutation(70)},
    {"dtype": "uint5", "group_size": "tensor", "zero_point": False},
    {"dtype": "uint4", "group_size": 16, "sparsity": "2:4", "scale_dtype": "float8_e8m0fnu"},
    {"dtype": "float6_e3m2", "group_size": "channel", "sparsity": "2:4"},
    {"dtype": "int3", "group_size": 32, "scale_dtype": "float16"},
    {"dtype": "int4", "group_size": 16, "search": False},
    {"dtype": "uint2", "table": [1.0, -1.0, 1.0, 0.25]},
    *({"dtype": name} for name in ("nf4", "mxfp4", "mxfp8_e5m2", "nvfp4", "float8_e4m3fn")),
]


@pytest.fixture(params=["cpu", *gpu_targets()[:1]])
def on_device(request, monkeypatch):
    """Quantises as a GPU's tensor is, a few rows at a time."""

    def quantize(values, **stated):
        with monkeypatch.context() as patch:
            patch.setattr(_on_device, "_STRETCH", 1000)
            patch.setattr(_weight, "is_on_gpu", lambda _: True)
            patch.setattr(smalti._core.Weight, "quantize", None)
            return smalti.quant.quantize(values.to(request.param), **stated)

    return quantize


@pytest.mark.parametrize("stated", FORMATS, ids=lambda stated: stated["dtype"])
def test_the_codes_and_errors_are_those_of_the_host(on_device, stated):
    values = torch.randn(3, 70, 9, generator=torch.Generator().manual_seed(0)).half().mT
    values[0, 0], values[0, 1, ::2] = 0, -0.0
    values[1] = (4 * values[1]).round() / 4  # Many ties, and equal sizes.
    values[2, 3, :5] = torch.tensor([65504, -65504, 60000, -3, 64000])
    found, wanted = on_device(values, **stated), smalti.quant.quantize(values, **stated)
    for name in ("codes", "positions", "zeros", "scales", "factor"):
        assert np.array_equal(getattr(found._weight, name), getattr(wanted._weight, name)), name
    assert (found.error, found.max_error) == pytest.approx((wanted.error, wanted.max_error))


def test_a_value_that_is_not_finite_is_named(on_device):
    values = torch.ones(40, 70)
    values[33, 5] = -torch.inf
    with pytest.raises(smalti.ArgumentError, match="infinity in row 33, column 5"):
        on_device(values, dtype="uint4")
