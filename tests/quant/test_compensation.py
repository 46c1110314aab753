"""Rounding for given inputs, against the method's definition and against plain rounding."""

import numpy as np
import pytest
import torch

import smalti
from smalti.quant import _compensation, quantize
from targets import gpu_targets

NEEDS_GPU = pytest.mark.skipif(not gpu_targets(), reason="needs a GPU")
pytestmark = pytest.mark.usefixtures("one_torch_thread")
RNG = np.random.default_rng(0)
#: Inputs whose columns are correlated, and of different sizes.
X = RNG.standard_normal((900, 160)) @ (
    RNG.standard_normal((160, 160)) * RNG.uniform(size=(160, 1)) ** 3
)
X *= RNG.uniform(0.5, 2, 160)
W = RNG.standard_normal((2, 12, 160), np.float32)


def test_after_each_column_the_later_ones_take_the_values_that_lose_least():
    moments = X.T @ X
    made = quantize(W[0], "int4", "channel", moments=moments)
    scales = quantize(W[0], "int4", "channel")._weight.scales[:, 0]
    damped = moments + _compensation._DAMPING * moments.diagonal().mean() * np.eye(160)
    order, found = np.argsort(-moments.diagonal()), made.dequantize()
    for count, column in enumerate(order):
        done, left = order[:count], order[count:]
        pull = damped[np.ix_(left, done)] @ (W[0] - found)[:, done].T
        best = W[0][:, column] + np.linalg.solve(damped[np.ix_(left, left)], pull)[0]
        assert (np.abs(found[:, column] / scales - (best / scales).clip(-8, 7)) <= 0.501).all()
    assert made.error == pytest.approx(np.linalg.norm(found - W[0]) / np.linalg.norm(W[0]), 1e-4)


@pytest.mark.parametrize(
    "stated",
    [
        *({"dtype": name} for name in ("uint3", "int8", "nf4", "mxfp4", "nvfp4", "float6_e3m2")),
        {"dtype": "uint4", "group_size": 32, "order": RNG.permutation(160), "sparsity": "2:4"},
        {"dtype": "int3", "group_size": "tensor"},
    ],
    ids=lambda stated: stated["dtype"],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_every_format_loses_less_of_each_experts_own_outputs(stated, device):
    inputs, source = np.stack([X, X[:, ::-1]]), torch.from_numpy(W).to(device)

    def losses(moments):
        errors = quantize(source, **stated, moments=moments).dequantize().cpu().numpy() - W
        return np.linalg.norm(inputs @ errors.swapaxes(1, 2), axis=(1, 2))

    plain, made = losses(None), losses(inputs.swapaxes(1, 2) @ inputs)
    assert (made < (0.85 if "sparsity" in stated else 0.75) * plain).all()


def test_an_expert_that_saw_no_input_is_rounded_plainly():
    made = quantize(W, "uint4", moments=np.zeros((160, 160)))
    assert (made.dequantize() != quantize(W, "uint4").dequantize()).mean() < 1e-3


@pytest.mark.parametrize(
    ("moments", "words"),
    [
        (np.eye(8), "not 160×160"),
        (np.full((160, 160), np.nan), "NaN"),
        (-np.eye(160), "semidefinite"),
    ],
)
def test_moments_that_cannot_be_are_refused(moments, words):
    with pytest.raises(smalti.ArgumentError, match=words):
        quantize(W, "uint4", moments=moments)
