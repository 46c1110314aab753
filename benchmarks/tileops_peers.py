"""TileOPs' operators under TileLang, as further peers where both are installed.

Each function takes tensors as Smalti's operator does, and gives a result of that one's shape. It
first copies them to the layouts that TileOPs wants, which is not timed.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.comparison import Work


@functools.cache
def _is_installed() -> bool:
    found = all(importlib.util.find_spec(name) for name in ("tileops", "tilelang"))
    if not found:
        print("TileOPs is left out: docs/compatibility.md says what to install.")
    return found


def _peer(make: Callable[..., Work]) -> Callable[..., dict[str, Work]]:
    """Gives no peer for a case that TileOPs refuses, or fails to compile."""

    @functools.wraps(make)
    def peers(*arguments: Any, **options: Any) -> dict[str, Work]:
        if not _is_installed():
            return {}
        try:
            work = make(*arguments, **options)
            work()
        except (ValueError, RuntimeError) as refusal:
            print(f"TileOPs has no {make.__name__} for this case: {refusal!s:.200}")
            return {}
        return {"TileOPs": work}

    return peers


def _operator(family: str, name: str, **options: Any) -> Any:
    return getattr(importlib.import_module(f"tileops.{family}"), name)(**options)


def _scoring(window: int, cap: float) -> dict[str, Any]:
    return {"is_causal": True, "window_size_left": window - 1, "softcap": cap or None}


def _by_tokens(*tensors: Tensor) -> list[Tensor]:
    return [each.transpose(1, 2).contiguous() for each in tensors]


@_peer
def attention(tensors: list[Tensor], window: int, cap: float, sinks: Tensor | None) -> Work:
    attend = _operator("attention", "GQADenseFwdOp", **_scoring(window, cap))
    inputs = _by_tokens(*tensors)
    return lambda: attend(*inputs, sinks=sinks).transpose(1, 2)


@_peer
def attention_backward(tensors: list[Tensor], slope: Tensor, window: int, cap: float) -> Work:
    inputs = _by_tokens(slope, *tensors)
    saved = _operator("attention", "GQADenseWithLSEFwdOp", **_scoring(window, cap))(*inputs[1:])
    backward = _operator("attention", "GQADenseBwdOp", **_scoring(window, cap))
    return lambda: tuple(each.transpose(1, 2) for each in backward(*inputs, *saved))


@_peer
def paged_attention(
    q: Tensor, caches: list[Tensor], table: Tensor, starts: Tensor, lengths: Tensor
) -> Work:
    """Its `q` is (sequences, queries, heads, size)."""
    attend = _operator("attention", "GQAPagedFwdOp", is_causal=True)
    return lambda: attend(q.flatten(0, 1), *caches, table, lengths, starts).view(q.shape)


@_peer
def batched_matmul(a: Tensor, b: Tensor) -> Work:
    return functools.partial(_operator("gemm", "BMMFwdOp"), a, b.contiguous())


@_peer
def scaled_matmul(a: Tensor, w: Tensor, a_scale: Tensor, w_scale: Tensor) -> Work:
    """Its `w` is (n, k)."""
    return functools.partial(_operator("gemm", "GEMMFP8FwdOp"), a, w, a_scale, w_scale)


@_peer
def grouped_matmul(x: Tensor, w: Tensor, counts: Tensor) -> Work:
    """Its `w` is (experts, n, k)."""
    starts = (counts.cumsum(0) - counts).to(torch.int32)
    return functools.partial(_operator("gemm", "GroupedGEMMFwdOp"), x, w, counts, starts)
