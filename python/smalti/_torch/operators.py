"""smalti.ops as `torch.ops.smalti`, with the shapes and gradients that PyTorch needs."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from smalti._errors import ArgumentError
from smalti._operator_calls import checked_counts, operators_for, window_of
from smalti._torch import gradient_kernels
from smalti._torch.autograd import dense
from smalti._torch.definitions import apply, launch, like_first, name_of_type, registered, widened
from smalti.quant._codes import type_name

_LONGEST_RUN = 2048
_SCALE_BLOCK = 128


def _keep(count: int) -> Any:
    """Saves that many tensors, and the options that follow them."""

    def keep(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[:count])
        ctx.options = inputs[count:]

    return keep


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


# ---- Activations.


def _like_activation_gradients(given: Tensor, z: Tensor, up: Tensor | None, _: Any) -> Tensor:
    return given.new_empty((1 if up is None else 2, *given.shape))


@registered("activation_backward", _like_activation_gradients)
def _activation_backward(
    given: Tensor, z: Tensor, up: Tensor | None, activation: str | None
) -> Tensor:
    """The gradient of `z`, stacked on that of any `up`."""
    flat = [None if each is None else dense(each).view(-1) for each in (given, z, up)]
    options = activation, up is not None, given.dtype, z.dtype
    found = launch(gradient_kernels.activation_gradients, options, *flat)
    return found.view(len(found), *given.shape)


# ---- Products.


def _result_type(a: Tensor, out_dtype: Any) -> Any:
    of_bytes = torch.bfloat16 if a.is_floating_point() else torch.int32
    return out_dtype or (of_bytes if a.element_size() == 1 else a.dtype)


def _like_product(a: Tensor, b: Tensor, *_: Any, out_dtype: Any = None) -> Tensor:
    has_axes = b.ndim >= 2 and a.ndim >= min(b.ndim - 1, 2)
    if not has_axes or (a.shape[-1] == b.shape[-2]) is False or a.dtype != b.dtype:
        raise ArgumentError(
            f"a product takes (..., k) and (k, n) of one type, not {a.dtype} {tuple(a.shape)} and "
            f"{b.dtype} {tuple(b.shape)}"
        )
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, *a.shape[-2:-1], b.shape[-1]), dtype=_result_type(a, out_dtype))


def _like_matmul(a: Tensor, b: Tensor, *options: Any) -> Tensor:
    return _like_product(a, b, out_dtype=options[5])


@registered("matmul", _like_matmul)
def _matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    activation: str | None,
    scale: float | None,
    out_dtype: torch.dtype | None,
    fast_sums: bool,
    fast_math: bool,
) -> Tensor:
    result = None if out_dtype is None else name_of_type(out_dtype)
    multiply = operators_for(a, fast_math).matmul
    return multiply(a, b, bias, activation, scale, result, fast_sums, a_scale, b_scale)


def _plain(
    a: Tensor, b: Tensor, dtype: Any = None, scale: Any = None, fast: bool = False
) -> Tensor:
    return _matmul(a, b, None, None, None, None, scale, dtype, False, fast)


def _product(a: Tensor, b: Tensor, like: Tensor, scale: Any = None, fast: bool = False) -> Tensor:
    """`scale * (a @ b)` in the type of `like`, from operands of any types."""
    kinds = [each.dtype for each in (a, b) if each.element_size() > 1]
    dtype = torch.promote_types(kinds[0], kinds[-1])
    return _plain(a.to(dtype), b.to(dtype), None, scale, fast).to(like.dtype)


def _column_sums(rows: Tensor, like: Tensor) -> Tensor:
    return _plain(rows.new_ones(rows.shape[0]), rows, widened(rows.dtype)).to(like.dtype)


class _Scaled:
    """A factor of a product, and any scales of its blocks."""

    def __init__(self, factor: Tensor, scales: Tensor | None) -> None:
        self._factor, self._scales, self.values = factor, scales, factor
        if scales is None:
            return
        self._spread = torch.atleast_2d(scales)
        #: The axes that have a scale for each block, and the block of each element along them.
        self._blocks = {
            axis: torch.arange(size, device=factor.device) // _SCALE_BLOCK
            for axis, size in zip((-2, -1), torch.atleast_2d(factor).shape[-2:], strict=True)
            if self._spread.shape[axis] not in (1, size)
        }
        for axis, blocks in self._blocks.items():
            self._spread = self._spread.index_select(axis, blocks)
        self.values = factor.float() * (self._spread if factor.ndim > 1 else self._spread[0])

    def gradients(self, of_values: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """Of the factor and of the scales. `of_values` may have more leading axes."""
        factor, scales = self._factor, self._scales
        if of_values is None:
            return None, None
        if scales is None:
            return of_values.sum_to_size(factor.shape), None
        of_scales = torch.atleast_2d(of_values * factor.float()).sum_to_size(self._spread.shape)
        for axis, blocks in self._blocks.items():
            shape = list(of_scales.shape)
            shape[axis] = scales.shape[axis]
            of_scales = of_scales.new_zeros(shape).index_add(axis, blocks, of_scales)
        of_factor = (of_values * self._spread).sum_to_size(torch.atleast_2d(factor).shape)
        return of_factor.reshape(factor.shape).to(factor.dtype), of_scales.reshape(scales.shape)


def _matmul_gradients(ctx: Any, given: Tensor) -> Any:
    a, b, bias, a_scale, b_scale = ctx.saved_tensors
    activation, scale, _, fast_sums, fast_math = ctx.options
    if activation is not None:
        z = _matmul(*ctx.saved_tensors, None, scale, widened(a.dtype), fast_sums, fast_math)
        given = _activation_backward(given, z, None, activation)[0]
    wanted, left, right = ctx.needs_input_grad, _Scaled(a, a_scale), _Scaled(b, b_scale)
    of_a = of_b = None
    if wanted[0] or wanted[3]:
        of_a = _product(given, right.values.mT, left.values, scale, fast_math)
    if wanted[1] or wanted[4]:
        rows, slopes = (left.values, given) if b.ndim > 2 else (_rows(left.values), _rows(given))
        of_b = _product(rows.mT, slopes, right.values, scale, fast_math)
    (of_a, of_a_scale), (of_b, of_b_scale) = left.gradients(of_a), right.gradients(of_b)
    of_bias = _column_sums(_rows(given), bias) if wanted[2] else None
    return of_a, of_b, of_bias, of_a_scale, of_b_scale, *[None] * len(ctx.options)


_matmul.register_autograd(_matmul_gradients, setup_context=_keep(5))


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    scale: float | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    out_dtype: Any = None,
    fast_sums: bool = False,
    fast_math: bool = False,
) -> Tensor:
    """As `smalti.ops.matmul`."""
    options = activation, None if scale is None else float(scale), _torch_type(out_dtype)
    tensors = a, b, bias, a_scale, b_scale
    return apply(_matmul, "matmul", tensors, *options, bool(fast_sums), bool(fast_math))


def _like_grouped(x: Tensor, w: Tensor, *options: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], w.shape[-1]), dtype=_result_type(x, options[3]))


@registered("grouped_matmul", _like_grouped)
def _grouped_matmul(
    x: Tensor,
    w: Tensor,
    counts: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    out_dtype: torch.dtype | None,
    fast_sums: bool,
) -> Tensor:
    result = None if out_dtype is None else name_of_type(out_dtype)
    rows = checked_counts(x, counts, "grouped_matmul")
    multiply = operators_for(x).matmul
    return multiply(x, w, None, None, None, result, fast_sums, a_scale, b_scale, rows)


def _like_experts(x: Tensor, given: Tensor, counts: Tensor) -> Tensor:
    return x.new_empty((counts.shape[0], x.shape[1], given.shape[1]))


@registered("experts_backward", _like_experts)
def _experts_backward(x: Tensor, given: Tensor, counts: Tensor) -> Tensor:
    """The gradient of each expert's weight: a product over its own rows."""
    found, start = _like_experts(x, given, counts), 0
    for expert, count in enumerate(counts.clamp(min=0).tolist()):
        own, start = slice(start, start + count), start + count
        found[expert] = _plain(x[own].T, given[own]) if count else 0
    return found


def _grouped_gradients(ctx: Any, given: Tensor) -> Any:
    x, w, counts, a_scale, b_scale = ctx.saved_tensors
    wanted, left, right = ctx.needs_input_grad, _Scaled(x, a_scale), _Scaled(w, b_scale)
    wide = [each for each in (given, left.values, right.values) if each.element_size() > 1]
    dtype = functools.reduce(torch.promote_types, [each.dtype for each in wide])
    slopes, of_x, of_w = given.to(dtype), None, None
    if wanted[0] or wanted[3]:
        of_x = _grouped_matmul(slopes, right.values.to(dtype).mT, counts, None, None, None, False)
    if wanted[1] or wanted[4]:
        of_w = _experts_backward(_rows(left.values).to(dtype), _rows(slopes), counts)
    (of_x, of_a_scale), (of_w, of_b_scale) = left.gradients(of_x), right.gradients(of_w)
    return of_x, of_w, None, of_a_scale, of_b_scale, None, None


_grouped_matmul.register_autograd(_grouped_gradients, setup_context=_keep(5))


def grouped_matmul(
    x: Tensor,
    w: Tensor,
    counts: Any,
    *,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    out_dtype: Any = None,
    fast_sums: bool = False,
) -> Tensor:
    """As `smalti.ops.grouped_matmul`, for a `w` that is a tensor."""
    tensors = x, w, torch.as_tensor(counts), a_scale, b_scale
    options = _torch_type(out_dtype), bool(fast_sums)
    return apply(_grouped_matmul, "grouped_matmul", tensors, *options)


def _torch_type(dtype: Any) -> Any:
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    return getattr(torch, _type_name(getattr(dtype, "name", dtype)))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _type_name(dtype: Any) -> str:
    return type_name(dtype)


@registered("gated_matmul", _like_product)
def _gated_matmul(x: Tensor, gate: Tensor, up: Tensor, activation: str | None) -> Tensor:
    return operators_for(x).gated_matmul(x, gate, up, activation)


def _gated_gradients(ctx: Any, given: Tensor) -> Any:
    x, *weights = ctx.saved_tensors
    wide, wanted = widened(x.dtype), ctx.needs_input_grad
    sums = [_plain(x, each, wide) for each in weights]
    found = _activation_backward(given, *sums, *ctx.options)
    of_weights = [
        _product(_rows(x).T, _rows(found[i]), weights[i]) if wanted[1 + i] else None for i in (0, 1)
    ]
    if not wanted[0]:
        return None, *of_weights, None
    terms = [_product(found[i], weights[i].T, given) for i in (0, 1)]
    return (terms[0] + terms[1]).to(x.dtype), *of_weights, None


_gated_matmul.register_autograd(_gated_gradients, setup_context=_keep(3))


def gated_matmul(x: Tensor, gate: Tensor, up: Tensor, activation: str | None = "silu") -> Tensor:
    """As `smalti.ops.gated_matmul`."""
    return apply(_gated_matmul, "gated_matmul", (x, gate, up), activation)


# ---- Convolution.


def _like_convolution(
    x: Tensor, w: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, _: Any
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
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    activation: str | None,
) -> Tensor:
    window = window_of(stride, padding, dilation)
    return operators_for(x).conv2d(x, w, *window, bias, activation)


def _convolution_gradients(ctx: Any, given: Tensor) -> Any:
    """A convolution is a product of the image's patches, so its gradients are products too."""
    x, w, bias = ctx.saved_tensors
    stride, padding, dilation, activation = ctx.options
    if activation is not None:
        z = _conv2d(x, w, bias, stride, padding, dilation, None).to(widened(x.dtype))
        given = _activation_backward(given, z, None, activation)[0]
    wanted, rows, of_x, of_w = ctx.needs_input_grad, _rows(given), None, None
    filters, height, width, channels = w.shape
    if wanted[0]:
        by_channel = w.permute(0, 3, 1, 2).reshape(filters, channels * height * width)
        patches = _product(given.flatten(1, 2), by_channel, x).transpose(1, 2)
        window = (height, width), dilation, padding, stride
        of_x = torch.nn.functional.fold(patches, x.shape[1:3], *window).permute(0, 2, 3, 1)
    if wanted[1]:
        patches = torch.nn.functional.pad(x, (0, 0, padding[1], padding[1], padding[0], padding[0]))
        for axis, size in enumerate((height, width)):
            reach = dilation[axis] * (size - 1) + 1
            patches = patches.unfold(1 + axis, reach, stride[axis])[..., :: dilation[axis]]
        columns = _rows(patches.permute(0, 1, 2, 4, 5, 3).flatten(3))
        of_w = _product(rows.T, columns, w).view(w.shape)
    return of_x, of_w, _column_sums(rows, bias) if wanted[2] else None, None, None, None, None


_conv2d.register_autograd(_convolution_gradients, setup_context=_keep(3))


def conv2d(
    x: Tensor,
    w: Tensor,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    bias: Any = None,
    *,
    activation: str | None = None,
) -> Tensor:
    """As `smalti.ops.conv2d`."""
    window = window_of(stride, padding, dilation)
    return apply(_conv2d, "conv2d", (x, w, bias), *window, activation)


# ---- Softmax.


@registered("softmax", like_first)
def _softmax(x: Tensor) -> Tensor:
    return operators_for(x).softmax(x)


@registered("softmax_backward", like_first)
def _softmax_backward(y: Tensor, given: Tensor) -> Tensor:
    if y.numel() == 0:
        return like_first(y)
    run = min(max(1 << (y.shape[-1] - 1).bit_length(), 32), _LONGEST_RUN)
    rows = _rows(dense(y)), _rows(dense(given))
    return launch(gradient_kernels.softmax_gradient, (run, y.dtype), *rows).view(y.shape)


def _keep_result(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(output)


_softmax.register_autograd(
    lambda ctx, given: _softmax_backward(*ctx.saved_tensors, given), setup_context=_keep_result
)


def softmax(x: Tensor) -> Tensor:
    """As `smalti.ops.softmax`."""
    return apply(_softmax, "softmax", (x,))


# ---- Norms.


@registered("rms_norm", like_first)
def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return operators_for(x).rms_norm(x, weight, eps)


@registered("layer_norm", like_first)
def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return operators_for(x).layer_norm(x, weight, bias, eps)


def _like_norm_gradients(x: Tensor, weight: Tensor, *_: Any) -> Any:
    return like_first(x), like_first(weight), weight.new_empty(weight.shape, dtype=widened(x.dtype))


@registered("norm_backward", _like_norm_gradients)
def _norm_backward(
    x: Tensor, weight: Tensor, given: Tensor, eps: float, is_centred: bool
) -> tuple[Tensor, Tensor, Tensor]:
    if x.numel() == 0:
        return tuple(each.zero_() for each in _like_norm_gradients(x, weight))
    options = x.shape[-1], is_centred, x.dtype, weight.dtype
    values = _rows(dense(x)), dense(weight), _rows(dense(given)), eps
    of_x, of_weight, of_bias = launch(gradient_kernels.norm_gradients, options, *values, outputs=3)
    return of_x.view(x.shape), of_weight, of_bias


def _norm_gradients(ctx: Any, given: Tensor) -> Any:
    x, weight, *bias = ctx.saved_tensors
    of_x, of_weight, of_bias = _norm_backward(x, weight, given, *ctx.options, bool(bias))
    return of_x, of_weight, *(of_bias.to(each.dtype) for each in bias), None


_rms_norm.register_autograd(_norm_gradients, setup_context=_keep(2))
_layer_norm.register_autograd(_norm_gradients, setup_context=_keep(3))


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """As `smalti.ops.rms_norm`."""
    return apply(_rms_norm, "rms_norm", (x, weight), float(eps))


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """As `smalti.ops.layer_norm`."""
    return apply(_layer_norm, "layer_norm", (x, weight, bias), float(eps))
