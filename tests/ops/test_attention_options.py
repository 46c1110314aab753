"""Attention's scale, window, cap and sinks, forward and backward, against autograd in float64."""

import pytest
import torch

import smalti
from attention_oracle import attend
from operator_bench import Bench, assert_close
from smalti import ops

CAUSAL = {"causal": True, "scale": 0.2, "window": (70, 9), "softcap": 3.0}
BAND = {"window": (20, 33)}


def check(bench: Bench, q, k, v, sinks, backward=True, **options) -> None:
    leaves = [t.cpu().double().requires_grad_() for t in (q, k, v, sinks) if t is not None]
    wanted, logs = attend(*leaves[:3], sinks=leaves[3] if leaves[3:] else None, **options)
    out, lse = ops.attention(q, k, v, sinks=sinks, return_lse=True, **options)
    assert_close(out, wanted.detach().numpy())
    torch.testing.assert_close(lse.cpu().double(), logs.detach(), rtol=1e-4, atol=1e-4)
    if not backward:
        return
    slope = bench.random(*out.shape).to(q.dtype)
    wanted.backward(slope.cpu().double())
    gradients = ops.attention_backward(q, k, v, out, lse, slope, sinks=sinks, **options)
    for found, leaf in zip(gradients, leaves, strict=True):
        assert_close(found, leaf.grad.numpy())


@pytest.mark.parametrize("options", [CAUSAL, BAND], ids=["causal with all", "band"])
def test_the_options_hold_at_any_lengths(bench: Bench, options) -> None:
    sinks = 2 * bench.random(2) if options is CAUSAL else None
    for queries, keys in [(60, 20), (9, 300)] + [(700, 700), (300, 650)] * bench.is_native:
        q, k, v = (bench.random(1, *sides, 32) for sides in [(2, queries), (1, keys), (1, keys)])
        check(bench, q, k, v, sinks, **options)


@pytest.mark.parametrize("name", ["emulator:sm_90a"])
def test_a_window_skips_whole_tiles_on_a_gpu(name, monkeypatch, cpu: Bench) -> None:
    monkeypatch.setenv("SMALTI_TARGET", name)
    q, k, v = (cpu.random(1, 1, 400, 32) for _ in range(3))
    check(cpu, q, k, v, None, window=(130, 5))


def test_each_side_of_a_window_may_be_open_or_nothing(cpu: Bench) -> None:
    q, k, v = (cpu.random(1, 2, length, 32) for length in (60, 50, 50))
    for window in (5, -1), (-1, 7), (0, 3), (1 << 40, 1):
        check(cpu, q, k, v, None, window=window)
    check(cpu, q, k, v, None, backward=False, window=(0, 0))
    assert torch.equal(ops.attention(q, k, v, window=8), ops.attention(q, k, v, window=(7, 7)))


@pytest.mark.parametrize("window", [(-1, -1), (600, 0)], ids=str)
def test_lone_queries_keep_their_own_sinks_when_blocks_share_the_keys(bench: Bench, window) -> None:
    q, k, v = (bench.random(1, *sides, 32) for sides in [(4, 1), (1, 800), (1, 800)])
    sinks = torch.tensor([7, -torch.inf, 30, 5], device=bench.device)
    check(bench, q, k, v, sinks, backward=False, causal=True, window=window)


@pytest.mark.parametrize(("dtype", "softcap"), [("float32", 2.0), ("bfloat16", 1e6)])
def test_a_cap_of_any_size_is_as_accurate_as_the_type(bench: Bench, dtype, softcap) -> None:
    q, k, v = (bench.random(1, 1, 20, 32, dtype=dtype) for _ in range(3))
    check(bench, q, k, v, None, backward=False, softcap=softcap)


def test_options_that_do_not_fit_are_named(cpu: Bench) -> None:
    q = cpu.random(1, 3, 2, 8)
    for options, message in [
        ({"scale": 0}, "scale must be above 0"),
        ({"scale": float("nan")}, "scale must be above 0"),
        ({"softcap": -1}, "softcap must be"),
        ({"window": 0}, "window is"),
        ({"window": (1, 2, 3)}, "window is"),
        ({"window": (2.5, 0)}, "window is"),
        ({"window": (-2, 0)}, "-1 or more"),
        ({"sinks": q[0, 0, 0]}, "one for each of q's heads"),
        ({"sinks": torch.zeros(3, dtype=torch.int32)}, "type must be"),
    ]:
        with pytest.raises(smalti.ArgumentError, match=message):
            ops.attention(q, q, q, **options)
