"""What current models ask of a GPU: attention's options, paging, batches, scales and experts."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks import contests as shared
from benchmarks import tileops_peers
from benchmarks.comparison import Contest, Work
from benchmarks.contests import TOLERANCES, Shape
from smalti import ops

# Batch, heads, length, size; and the window, the cap, and whether there are sinks. All are causal.
VARIANTS = [
    ((4, 16, 4096, 128), (1024, 0, False)),
    ((4, 16, 4096, 128), (0, 50, False)),
    ((2, 8, 8192, 256), (4096, 50, False)),
    ((2, 64, 4096, 64), (128, 0, True)),
    ((2, 64, 4096, 64), (0, 0, True)),
]
# Sequences, queries in each, keys in each, and keys in a page. 32 heads of 128 share 8.
PAGED_SHAPES = [
    *[(*sizes, page) for sizes in [(64, 1, 4096), (4, 2048, 2048)] for page in (16, 256)],
    *[(sequences, length, length, 64) for sequences, length in [(16, 512), (1, 8192)]],
    (1, 1, 65536, 16),
    (16, 1, 8192, 64),
]
# Products, m, n, k.
BATCH_SHAPES = [(16, 2048, 2048, 1024), (128, 512, 512, 128), (128, 16, 512, 128)]
SCALED_SHAPES = [(4096, 4096, 4096), (4096, 7168, 16384), (4096, 2112, 7168), (64, 7168, 2048)]
# Experts, rows in all, n, k.
EXPERT_SHAPES = [
    (8, 8192, 14336, 4096),
    (8, 32, 14336, 4096),
    (128, 32768, 1536, 2048),
    (128, 8, 1536, 2048),
    (32, 4096, 4096, 7168),
]
HALF = TOLERANCES["bfloat16"]
DEVICE = "cuda"


def random(dtype: str, *shape: int) -> Tensor:
    return shared.random(DEVICE, dtype, *shape)


def variant(shape: Shape, window: int, cap: float, has_sinks: bool, backward: bool) -> Contest:
    q, k, v, slope = (random("bfloat16", *shape) for _ in range(4))
    sinks = random("float32", shape[1]) if has_sinks else None
    length, reach = shape[2], window or shape[2]

    def sees(item: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < reach)

    def capped(score: Tensor, *_: Any) -> Tensor:
        return cap * torch.tanh(score / cap) if cap else score

    def sunk(out: Tensor, lse: Tensor, own: Any) -> Tensor:
        return out if own is None else (out * torch.sigmoid(lse - own)[..., None]).to(out.dtype)

    def flex(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, lse = flex_attention(q, k, v, capped, blocks, return_lse=True)
        return sunk(out, lse, None if sinks is None else sinks[:, None])

    def exact(item: int, head: int) -> tuple[Tensor, ...]:
        leaves = [each[item, head].float().requires_grad_() for each in (q, k, v)]
        scores = capped(leaves[0] @ leaves[1].T / shape[3] ** 0.5).masked_fill(~seen, -torch.inf)
        own = None if sinks is None else sinks[head]
        out = sunk(scores.softmax(-1) @ leaves[2], scores.logsumexp(-1), own)
        return (
            torch.autograd.grad(out, leaves, slope[item, head].float())
            if backward
            else (out.detach(),)
        )

    places = torch.arange(length, device=DEVICE)
    seen = sees(None, None, places[:, None], places)
    blocks = create_block_mask(sees, None, None, length, length, device=DEVICE)
    by_head = itertools.starmap(exact, itertools.product(*map(range, shape[:2])))
    expected = tuple(torch.stack(each).view(shape) for each in zip(*by_head, strict=True))
    torch.compiler.reset()
    compiled = torch.compile(flex, dynamic=False)
    options: Any = {"causal": True, "window": window or None, "softcap": cap, "sinks": sinks}
    operations = 4 * math.prod(shape) * int(seen.sum()) / length
    if not backward:
        peers: dict[str, Work] = {"FlexAttention": partial(compiled, q, k, v)}
        peers |= tileops_peers.attention([q, k, v], window, cap, sinks)
        return Contest(
            partial(ops.attention, q, k, v, **options), peers, expected[0], HALF, operations
        )
    out, lse = ops.attention(q, k, v, return_lse=True, **options)
    leaves = [each.detach().requires_grad_() for each in (q, k, v)]
    torch._functorch.config.donated_buffer = False  # The graph is kept for the next turn.
    theirs = partial(torch.autograd.grad, compiled(*leaves), leaves, slope, retain_graph=True)

    def ours() -> tuple[Tensor, ...]:
        return ops.attention_backward(q, k, v, out, lse, slope, **options)[:3]

    peers = {"FlexAttention": theirs}
    if sinks is None:
        peers |= tileops_peers.attention_backward([q, k, v], slope, window, cap)
    return Contest(ours, peers, expected, 0.05, 2.5 * operations, pooled_rows=8)


def paged(shape: Shape) -> Contest:
    """The peer reads the same keys from a dense tensor."""
    sequences, queries, keys, page = shape
    q = random("bfloat16", sequences, queries, 32, 128)
    dense = [random("bfloat16", sequences, keys, 8, 128) for _ in range(2)]
    order = torch.randperm(sequences * keys // page, device=DEVICE)
    caches = [each.view(-1, page, 8, 128)[order.argsort()] for each in dense]
    starts = torch.arange(sequences + 1, device=DEVICE).int() * queries
    tables = order.int().view(sequences, -1), starts, torch.full_like(starts[1:], keys)
    heads = [each.transpose(1, 2) for each in (q, *dense)]
    attend = partial(
        functional.scaled_dot_product_attention, is_causal=queries > 1, enable_gqa=True
    )

    def cudnn() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return attend(*heads).transpose(1, 2)

    def ours() -> Tensor:
        return ops.paged_attention(q.flatten(0, 1), *caches, *tables).view(q.shape)

    expected = torch.cat(
        [attend(*(each[i, None].float() for each in heads)) for i in range(sequences)]
    )
    size: Any = (
        {"operations": 2 * q.numel() * keys} if queries > 1 else {"bytes": 2 * dense[0].nbytes}
    )
    peers = {"cuDNN, not paged": cudnn, **tileops_peers.paged_attention(q, caches, *tables)}
    return Contest(ours, peers, expected.transpose(1, 2), HALF, **size)


def batched(shape: Shape) -> Contest:
    count, m, n, k = shape
    a, b = random("bfloat16", count, m, k), random("bfloat16", count, n, k).mT
    peers = {"cuBLAS": partial(torch.bmm, a, b), **tileops_peers.batched_matmul(a, b)}
    return Contest(
        partial(ops.matmul, a, b), peers, a.float() @ b.float(), HALF, 2 * math.prod(shape)
    )


def with_blocks(factor: Tensor, height: int) -> tuple[Tensor, Tensor]:
    """Scales for each `height`×128 of (..., rows, k), and the values that result."""
    *leading, rows, k = factor.shape
    scales = random("float32", *leading, -(-rows // height), k // 128).sigmoid()
    spread = scales.repeat_interleave(height, -2)[..., :rows, :].repeat_interleave(128, -1)
    return scales, factor.float() * spread


def block_scaled(shape: Shape) -> Contest:
    m, n, k = shape
    a, b = random("float8_e4m3fn", m, k), random("float8_e4m3fn", n, k)
    (of_a, left), (of_b, right) = with_blocks(a, 1), with_blocks(b, 128)
    by_columns = of_a.T.contiguous().T
    vendor = partial(torch._scaled_mm, a, b.T, by_columns, of_b.T, out_dtype=torch.bfloat16)
    ours = partial(ops.matmul, a, b.T, a_scale=by_columns, b_scale=of_b.T)
    peers = {"cuBLAS": vendor, **tileops_peers.scaled_matmul(a, b, of_a, of_b)}
    return Contest(ours, peers, left @ right.T, HALF, 2 * m * n * k)


def experts(shape: Shape, kind: str) -> Contest:
    """The peer multiplies bfloat16, whatever the weights' type is."""
    count, m, n, k = shape
    counts = torch.randint(count, (m,), device=DEVICE).bincount(minlength=count).int()
    x = random("float8_e4m3fn" if kind == "float8" else "bfloat16", m, k)
    w = random("float8_e4m3fn" if kind == "float8" else "bfloat16", count, n, k)
    ours = partial(ops.grouped_matmul, x, w.mT, counts)
    if kind == "float8":
        (of_x, x), (of_w, w) = with_blocks(x, 1), with_blocks(w, 128)
        ours = partial(ours, a_scale=of_x, b_scale=of_w.mT)
    pairs = zip(x.split(counts.tolist()), w, strict=True)
    expected = torch.cat([rows.float() @ own.float().T for rows, own in pairs])
    vendor = partial(torch._grouped_mm, x.bfloat16(), w.bfloat16().mT, counts.cumsum(0).int())
    peers: dict[str, Work] = {"PyTorch, bfloat16": vendor}
    if kind == "bfloat16":
        peers |= tileops_peers.grouped_matmul(x, w, counts)
    return Contest(ours, peers, expected, HALF, 2 * m * n * k)


def add_contests(add_any: Callable[..., None]) -> None:
    """`add_any` takes the group, the shape, the case, and a function with its arguments."""

    def add(group: str, shape: Shape, case: str, make: Callable[..., Contest], *given: Any) -> None:
        add_any(group, shape, case, lambda: dataclasses.replace(make(*given), is_queued=True))

    for (shape, options), backward in itertools.product(VARIANTS, [False, True]):
        names = f"window {options[0]}", "cap", "sinks"
        case = ", ".join(itertools.compress(names, options))
        add(
            "attention's options" + ", backward" * backward,
            shape,
            case,
            variant,
            shape,
            *options,
            backward,
        )
    for shape in PAGED_SHAPES:
        add("paged attention", shape, "", paged, shape)
    for shape in BATCH_SHAPES:
        add("batched GEMM", shape, "", batched, shape)
    for shape in SCALED_SHAPES:
        add("GEMM float8, block scales", shape, "", block_scaled, shape)
    for kind, shape in itertools.product(["bfloat16", "float8"], EXPERT_SHAPES):
        add(f"experts, {kind}", shape, "", experts, shape, kind)
