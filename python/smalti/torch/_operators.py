"""Registers `torch.ops.smalti`, with the shapes and gradients that PyTorch needs."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import smalti
from smalti import ops
from smalti.torch import _kernels

_Function = Callable[..., Any]


def registered(name: str, shapes: _Function) -> Callable[[_Function], Any]:
    """`shapes` gives empty results like the operator's."""

    def register(function: _Function) -> Any:
        operator = torch.library.custom_op(f"smalti::{name}", function, mutates_args=())
        operator.register_fake(shapes)
        return operator

    return register


def _like_x(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _like_product(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    of_bytes = torch.bfloat16 if a.is_floating_point() else torch.int32
    dtype = of_bytes if a.element_size() == 1 else a.dtype
    return a.new_empty((*a.shape[:-1], b.shape[1]), dtype=dtype)


# ---- Products.


@registered("matmul", _like_product)
def _matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    return ops.matmul(a, b, bias=bias)


def _keep_factors(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _matmul_gradients(ctx: Any, given: Tensor) -> Any:
    a, b, bias = ctx.saved_tensors
    rows = given.reshape(-1, given.shape[-1])
    wanted = ctx.needs_input_grad
    return (
        matmul(given, b.T) if wanted[0] else None,
        matmul(a.reshape(len(rows), a.shape[-1]).T, rows) if wanted[1] else None,
        matmul(rows.new_ones(len(rows)), rows).to(bias.dtype) if wanted[2] else None,
    )


_matmul.register_autograd(_matmul_gradients, setup_context=_keep_factors)


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`a @ b + bias`, with gradients."""
    return _matmul(a, b, bias)


@registered("gated_matmul", _like_product)
def _gated_matmul(x: Tensor, gate: Tensor, up: Tensor, activation: str | None) -> Tensor:
    return ops.gated_matmul(x, gate, up, activation)


def gated_matmul(x: Tensor, gate: Tensor, up: Tensor, activation: str | None = "silu") -> Tensor:
    """As `smalti.ops.gated_matmul`. It has no gradient."""
    return _gated_matmul(x, gate, up, activation)


def _like_convolution(
    x: Tensor, w: Tensor, stride: Any, padding: Any, dilation: Any, _: Any
) -> Any:
    sizes = [
        (x.shape[i + 1] + 2 * padding[i] - dilation[i] * (w.shape[i + 1] - 1) - 1) // stride[i] + 1
        for i in range(2)
    ]
    return x.new_empty((x.shape[0], *sizes, w.shape[0]))


@registered("conv2d", _like_convolution)
def _conv2d(
    x: Tensor,
    w: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    bias: Tensor | None,
) -> Tensor:
    window: Any = stride, padding, dilation
    return ops.conv2d(x, w, *window, bias=bias)


def conv2d(
    x: Tensor, w: Tensor, stride: Any = 1, padding: Any = 0, dilation: Any = 1, bias: Any = None
) -> Tensor:
    """As `smalti.ops.conv2d`. It has no gradient."""
    window = [
        (each, each) if isinstance(each, int) else each for each in (stride, padding, dilation)
    ]
    return _conv2d(x, w, *window, bias)


# ---- Attention.


def _like_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Any:
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty((*q.shape[:3], v.shape[3])), q.new_empty(q.shape[:3], dtype=wide)


@registered("attention", _like_attention)
def _attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    return ops.attention(q, k, v, causal, return_lse=True)


@registered("attention_backward", lambda *inputs: tuple(map(_like_x, inputs[:3])))
def _attention_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, given: Tensor, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return ops.attention_backward(q, k, v, out, lse, given, causal)


def _keep_attention(ctx: Any, inputs: Any, output: Any) -> None:
    *tensors, ctx.causal = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _attention_gradients(ctx: Any, given: Tensor, _: Any) -> Any:
    return *_attention_backward(*ctx.saved_tensors, given, ctx.causal), None


_attention.register_autograd(_attention_gradients, setup_context=_keep_attention)


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    """As `smalti.ops.attention`, with gradients."""
    return _attention(q, k, v, causal)[0]


@registered("softmax", _like_x)
def _softmax(x: Tensor) -> Tensor:
    return ops.softmax(x)


def softmax(x: Tensor) -> Tensor:
    """Along the last axis. It has no gradient."""
    return _softmax(x)


# ---- Norms.


@registered("rms_norm", _like_x)
def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return ops.rms_norm(x, weight, eps)


@registered("layer_norm", _like_x)
def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return ops.layer_norm(x, weight, bias, eps)


@functools.cache
def _norm_kernel(target: str, width: int, is_centred: bool, *types: Any) -> smalti.Kernel:
    names = (str(each).removeprefix("torch.") for each in types)
    return smalti.compile(_kernels.norm_gradients(width, is_centred, *names), [4, 5, 6], target)


def _like_norm_gradients(x: Tensor, weight: Tensor, *_: Any) -> Any:
    wide = torch.promote_types(x.dtype, torch.float32)
    return _like_x(x), _like_x(weight), weight.new_empty(weight.shape, dtype=wide)


@registered("norm_backward", _like_norm_gradients)
def _norm_backward(
    x: Tensor, weight: Tensor, given: Tensor, eps: float, is_centred: bool
) -> tuple[Tensor, Tensor, Tensor]:
    if x.numel() == 0:
        return tuple(each.zero_() for each in _like_norm_gradients(x, weight))

    def dense(tensor: Tensor) -> Tensor:
        is_usable = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
        return tensor if is_usable else tensor.clone(memory_format=torch.contiguous_format)

    width = x.shape[-1]
    target = os.environ.get("SMALTI_TARGET") or x.device.type
    kernel = _norm_kernel(target, width, is_centred, x.dtype, weight.dtype)
    of_x, of_weight, of_bias = kernel(
        dense(x).view(-1, width), dense(weight), dense(given).view(-1, width), eps
    )
    return of_x.view(x.shape), of_weight, of_bias


def _keep_norm(ctx: Any, inputs: Any, output: Any) -> None:
    *tensors, ctx.eps = inputs
    ctx.save_for_backward(*tensors)


def _norm_gradients(ctx: Any, given: Tensor) -> Any:
    x, weight, *bias = ctx.saved_tensors
    of_x, of_weight, of_bias = _norm_backward(x, weight, given, ctx.eps, bool(bias))
    return of_x, of_weight, *(of_bias.to(each.dtype) for each in bias), None


_rms_norm.register_autograd(_norm_gradients, setup_context=_keep_norm)
_layer_norm.register_autograd(_norm_gradients, setup_context=_keep_norm)


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """As `smalti.ops.rms_norm`, with gradients."""
    return _rms_norm(x, weight, eps)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """As `smalti.ops.layer_norm`, with gradients."""
    return _layer_norm(x, weight, bias, eps)
