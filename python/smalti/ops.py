"""Ready-made operators on NumPy, PyTorch or DLPack tensors of any size and strides.

Each runs where its tensors are, or on SMALTI_TARGET if that is set, and returns a new dense tensor.
"""

import functools
import os
from typing import TypeVar

from smalti import _core
from smalti._frameworks import is_on_gpu

__all__ = ["attention", "matmul", "rms_norm", "softmax"]

Tensor = TypeVar("Tensor")


@functools.cache
def _operators_on(target: str) -> _core.Operators:
    return _core.Operators(_core.Target.parse(target))


def _operators_for(tensor: object) -> _core.Operators:
    on_gpu = getattr(tensor, "is_cuda", None)  # PyTorch answers this far sooner than DLPack.
    if on_gpu is None:
        on_gpu = is_on_gpu(tensor)
    return _operators_on(os.environ.get("SMALTI_TARGET") or ("cuda" if on_gpu else "cpu"))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, for `a` of shape (..., k) and `b` of shape (k, n). int8 gives int32."""
    return _operators_for(a).matmul(a, b)


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    """`softmax(q @ k.T / sqrt(size)) @ v` over tensors of shape (batch, heads, length, size).

    The causal mask is aligned bottom right: the last query sees every key. A query that sees no
    key gives zeros. `k` and `v` may have fewer heads, each serving a run of `q`'s.
    """
    return _operators_for(q).attention(q, k, v, bool(causal))


def softmax(x: Tensor) -> Tensor:
    """Along the last axis."""
    return _operators_for(x).softmax(x)


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, along the last axis."""
    return _operators_for(x).rms_norm(x, weight, float(eps))
