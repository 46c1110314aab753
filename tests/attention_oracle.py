"""Attention with all its options, written out in PyTorch for float64."""

import torch


def attend(q, k, v, causal=False, scale=None, window=None, softcap=None, sinks=None):
    """The result and the log-sums, for (..., heads, length, size). `window` is a pair."""
    k, v = (each.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for each in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    queries, keys = scores.shape[-2:]
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    left, right = (torch.inf if side == -1 else side for side in window or (-1, -1))
    seen = (ahead >= -left) & (ahead <= (0 if causal else right))
    weights = (scores.masked_fill(~seen, -torch.inf)).exp()
    totals = weights.sum(-1) + (0 if sinks is None else sinks.exp()[:, None])
    return weights @ v / torch.where(totals == 0, 1, totals)[..., None], totals.log()
