"""What current models ask of a CPU: attention's options, paging, batches, scales and experts."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import contests
from benchmarks.comparison import Contest, Work
from benchmarks.contests import TOLERANCES, Shape
from smalti import ops

random = partial(contests.random, "cpu")


def variant(
    dtype: str, shape: Shape, window: bool = False, cap: bool = False, sinks: bool = False
) -> Contest:
    """Causal. PyTorch's fused attention takes a window as a mask, and has no cap nor sinks."""
    q, k, v = (random(dtype, *shape) for _ in range(3))
    reach, softcap = 256 if window else shape[2], 50 * cap
    logits = random("float32", shape[1]) if sinks else None
    seen = torch.ones(shape[2], shape[2], dtype=torch.bool).tril().triu(1 - reach)

    def theirs(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not cap and logits is None:
            return functional.scaled_dot_product_attention(q, k, v, seen)
        scores = q @ k.mT / shape[3] ** 0.5
        scores = (softcap * torch.tanh(scores / softcap) if cap else scores).where(seen, -torch.inf)
        if logits is not None:
            scores = torch.cat([scores, logits[:, None, None].expand(*shape[:3], 1).to(q)], -1)
        return scores.softmax(-1)[..., : shape[2]] @ v

    options: Any = {"window": reach if window else None, "softcap": softcap, "sinks": logits}
    return Contest(
        partial(ops.attention, q, k, v, causal=True, **options),
        {"PyTorch": partial(theirs, q, k, v)},
        theirs(q.float(), k.float(), v.float()),
        TOLERANCES[dtype],
        4 * math.prod(shape) * int(seen.sum()) / shape[2],
    )


def paged(dtype: str, shape: Shape) -> Contest:
    """32 heads of 128 share 8. The peer reads the same keys from a dense tensor."""
    sequences, queries, keys, page = shape
    q = random(dtype, sequences, queries, 32, 128)
    dense = [random(dtype, sequences, keys, 8, 128) for _ in range(2)]
    order = torch.randperm(sequences * keys // page)
    caches = [each.view(-1, page, 8, 128)[order.argsort()] for each in dense]
    starts = torch.arange(sequences + 1).int() * queries
    tables = order.int().view(sequences, -1), starts, torch.full_like(starts[1:], keys)
    heads = [each.transpose(1, 2).contiguous() for each in (q, *dense)]

    def theirs(*heads: Tensor) -> Tensor:
        found = functional.scaled_dot_product_attention(
            *heads, is_causal=queries > 1, enable_gqa=True
        )
        return found.transpose(1, 2)

    def ours() -> Tensor:
        return ops.paged_attention(q.flatten(0, 1), *caches, *tables).view(q.shape)

    expected = theirs(*(each.float() for each in heads))
    return Contest(ours, {"PyTorch": partial(theirs, *heads)}, expected, TOLERANCES[dtype])


def batched(dtype: str, shape: Shape) -> Contest:
    count, m, n, k = shape
    a, b = random(dtype, count, m, k), random(dtype, count, n, k).mT
    peers: dict[str, Work] = {"PyTorch": partial(torch.bmm, a, b)}
    expected = a.double() @ b.double()
    return Contest(
        partial(ops.matmul, a, b), peers, expected, TOLERANCES[dtype], 2 * math.prod(shape)
    )


def block_scaled(dtype: str, shape: Shape) -> Contest:
    """The peer multiplies float32 factors that were scaled beforehand."""
    m, n, k = shape
    a, b = random(dtype, m, k), random(dtype, n, k)
    of_a, of_b = (random("float32", rows, k // 128).sigmoid() for rows in (m, n // 128))
    left = a.float() * of_a.repeat_interleave(128, 1)
    right = b.float() * of_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
    ours = partial(ops.matmul, a, b.T, a_scale=of_a, b_scale=of_b.T, out_dtype=torch.float32)
    peers: dict[str, Work] = {"PyTorch, float32": partial(torch.matmul, left, right.T)}
    return Contest(ours, peers, left @ right.T, TOLERANCES["float32"], 2 * m * n * k)


def experts(dtype: str, shape: Shape) -> Contest:
    count, m, n, k = shape
    counts = torch.randint(count, (m,)).bincount(minlength=count).int()
    x, w = random(dtype, m, k), random(dtype, count, n, k).mT

    def theirs(x: Tensor, w: Tensor) -> Tensor:
        pairs = zip(x.split(counts.tolist()), w, strict=True)
        return torch.cat([rows @ own for rows, own in pairs])

    return Contest(
        partial(ops.grouped_matmul, x, w, counts),
        {"PyTorch": partial(theirs, x, w)},
        theirs(x.float(), w.float()),
        TOLERANCES[dtype],
        2 * m * n * k,
    )


def add_contests(add: Callable[..., None]) -> None:
    """`add` takes the work's name, its function, the type, the shape, and flags."""
    for option in "window", "cap", "sinks":
        add("attention", variant, "float32", (1, 8, 1024, 128), **{option: True})
    # Sequences, queries in each, keys in each, and keys in a page.
    for shape in (8, 1, 1024, 16), (2, 512, 512, 16):
        add("paged_attention", paged, "float32", shape)
    # Products or experts, then m, n and k.
    for shape in (16, 512, 512, 128), (256, 64, 64, 64), (128, 4, 512, 128):
        add("batched matmul", batched, "float32", shape)
    for shape in (8, 1024, 1024, 1024), (32, 256, 768, 1024), (32, 8, 768, 1024):
        add("grouped_matmul", experts, "float32", shape)
    for rows in 1, 512:
        add("scaled matmul", block_scaled, "float8_e4m3fn", (rows, 2048, 2048))
