"""Attention's gradients and log-sums are those of PyTorch's autograd in float64."""

import pytest
import torch

import smalti
from operator_bench import Bench, assert_close, wide
from smalti import ops


def check(bench: Bench, q, k, v, causal: bool) -> None:
    slope = bench.random(*q.shape[:3], v.shape[3]).to(q.dtype)
    leaves = [torch.from_numpy(wide(each)).requires_grad_() for each in (q, k, v)]
    keys, values = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in leaves[1:])
    scores = leaves[0] @ keys.transpose(2, 3) / q.shape[3] ** 0.5
    seen = torch.ones(scores.shape[2:], dtype=torch.bool)
    seen = seen.tril(k.shape[2] - q.shape[2]) if causal else seen
    weights = scores.masked_fill(~seen, -1e300).softmax(-1) * seen
    (weights @ values).backward(torch.from_numpy(wide(slope)))

    out, lse = ops.attention(q, k, v, causal, return_lse=True)
    logs = scores.detach().masked_fill(~seen, -torch.inf).logsumexp(-1)
    torch.testing.assert_close(lse.cpu().double(), logs, rtol=1e-4, atol=1e-4)
    gradients = ops.attention_backward(q, k, v, out, lse, slope, causal)
    for found, leaf in zip(gradients, leaves, strict=True):
        assert found.dtype == q.dtype
        assert_close(found, leaf.grad.numpy())


@pytest.mark.parametrize("causal", [False, True])
def test_any_lengths_work(bench: Bench, causal: bool) -> None:
    lengths = [(5, 3), (3, 5), (4, 0), (0, 4), (130, 140)]
    for queries, keys in lengths + [(700, 700), (600, 130), (2, 1100)] * bench.is_native:
        heads = 2 if bench.is_native or queries < 100 else 1
        q = bench.random(1, queries, heads, 64).transpose(1, 2)
        check(bench, q, bench.random(1, 1, keys, 64), bench.random(1, 1, keys, 64), causal)


@pytest.mark.parametrize(
    ("dtype", "key_size", "value_size"),
    [("bfloat16", 128, 128), ("float32", 3, 17), ("float16", 256, 200)],
)
def test_any_head_up_to_256_works(bench: Bench, dtype: str, key_size: int, value_size: int) -> None:
    batch, length = (2, 300) if bench.is_native else (1, 9)
    q, k, v = (
        bench.random(batch, batch, length, size, dtype=dtype)
        for size in (key_size, key_size, value_size)
    )
    check(bench, q, k, v, causal=True)


def test_scores_far_below_zero_give_no_nan(bench: Bench) -> None:
    q = bench.random(1, 1, 4, 64) / 8 + 4
    k = bench.random(1, 1, 3, 64) / 8 - 4
    out, lse = ops.attention(q, k, k, return_lse=True)
    assert all(each.isfinite().all() for each in ops.attention_backward(q, k, k, out, lse, out))


def test_arguments_that_do_not_fit_are_named(cpu: Bench) -> None:
    q, wide_head = cpu.random(1, 1, 2, 8), cpu.random(1, 1, 2, 264)
    lse = q[..., 0].float()
    for arguments, message in [
        ((q, q, q, q, q[..., 0], q), "lse must be"),
        ((q, q, q, q, lse, q[:, :, :1]), "grad_out must have"),
        ((*[wide_head] * 4, lse, wide_head), "from 1 to 256"),
    ]:
        with pytest.raises(smalti.ArgumentError, match=message):
            ops.attention_backward(*arguments)
