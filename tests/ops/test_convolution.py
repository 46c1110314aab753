"""Convolutions give the values of PyTorch's in float64."""

import pytest
import torch
from torch.nn import functional

import smalti
from operator_bench import Bench, assert_close, wide
from smalti import ops


def check(x, w, bias=None, **window) -> None:
    images, filters = (torch.from_numpy(wide(each)).permute(0, 3, 1, 2) for each in (x, w))
    offsets = None if bias is None else torch.from_numpy(wide(bias))
    expected = functional.conv2d(images, filters, offsets, **window).permute(0, 2, 3, 1)
    activation = None if bias is None else "relu"
    found = ops.conv2d(x, w, bias=bias, activation=activation, **window)
    assert_close(found, (expected.relu() if activation else expected).numpy())


@pytest.mark.parametrize("batch", [2, 15])
@pytest.mark.parametrize(
    ("channels", "taps", "window"),
    [
        (72, (3, 3), {"padding": 1}),
        (3, (7, 7), {"stride": 2, "padding": 3}),
        (21, (2, 3), {"stride": (2, 3), "padding": (0, 2), "dilation": (1, 2)}),
        (16, (1, 1), {"stride": 2}),
    ],
)
def test_any_window_works(bench: Bench, batch: int, channels: int, taps, window) -> None:
    side = 19 if bench.is_native else 4
    x = bench.random(batch, side, side + 1, channels)
    check(x, bench.random(24, *taps, channels), **window)


def test_a_bias_and_an_activation_are_fused(bench: Bench) -> None:
    x, bias = bench.random(16, 3, 3, 8), bench.random(5)
    check(x, bench.random(5, 1, 1, 8), bias)
    check(x, bench.random(5, 3, 1, 8), bias, padding=(1, 0))


def test_views_and_float32_work(bench: Bench) -> None:
    x = bench.random(1, 20, 5, 6, dtype="float32").permute(0, 2, 3, 1)
    w = bench.random(3, 3, 20, 4, dtype="float32").permute(3, 0, 1, 2)
    check(x, w, padding=1)
    check(x[:0], w, padding=1)


def test_a_window_that_does_not_fit_is_named(cpu: Bench) -> None:
    x = cpu.random(1, 4, 4, 8)
    for call, message in [
        (lambda: ops.conv2d(x, x[..., :4]), "x must be"),
        (lambda: ops.conv2d(x, x, dilation=2), "must fit"),
        (lambda: ops.conv2d(x, x, stride=0), "stride and dilation"),
        (lambda: ops.conv2d(x, x, padding="same"), "padding must be an integer"),
    ]:
        with pytest.raises(smalti.ArgumentError, match=message):
            call()
