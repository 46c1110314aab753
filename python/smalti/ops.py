"""Ready-made operators on NumPy, PyTorch or DLPack tensors of any size and strides.

Each runs where its tensors are, or on SMALTI_TARGET if that is set, and returns a new dense tensor.
One that PyTorch has to see, for a gradient or a tracer, goes through `torch.ops.smalti`.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

from smalti import _core
from smalti._block_product import BlockProduct
from smalti._core import needs_pytorch
from smalti._errors import ArgumentError
from smalti._frameworks import is_on_gpu, is_torch_tensor
from smalti._kernel import Kernel, TargetName, compile_for, resolve_target
from smalti._operator_calls import (
    as_indices,
    checked_counts,
    listing,
    operators_for,
    repacked_weight,
    scoring_of,
    window_of,
)
from smalti._tracing import is_in_dynamo
from smalti.language._functions import PrimFunc
from smalti.quant import QuantizedWeight
from smalti.quant._codes import type_name

__all__ = [
    "BlockProduct",
    "attention",
    "attention_backward",
    "conv2d",
    "gated_matmul",
    "grouped_matmul",
    "kernels",
    "layer_norm",
    "matmul",
    "paged_attention",
    "quant_matmul",
    "rms_norm",
    "softmax",
]

Tensor = TypeVar("Tensor")
_Window = int | tuple[int | None, int | None] | None


def _in_pytorch() -> Any:
    from smalti._torch import operators

    return operators


def _attention_in_pytorch() -> Any:
    from smalti._torch import attention_operators

    return attention_operators


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Any = None,
    activation: str | None = None,
    scale: float | None = None,
    a_scale: Any = None,
    b_scale: Any = None,
    out_dtype: Any = None,
    fast_sums: bool = False,
    fast_math: bool = False,
) -> Tensor:
    """`activation(scale * (a @ b) + bias)`, for `a` of shape (..., k) and `b` of shape (k, n).

    A `b` of (..., k, n) makes it a batch of products, whose leading axes broadcast. `a_scale` and
    `b_scale` multiply factors of 8 bits: the whole, each row or column, or each block of 128, as
    their shapes say.

    Unless `out_dtype` says otherwise, int8 gives int32 and float8 gives bfloat16. `fast_sums` lets
    a GPU sum float8 products with fewer bits than float32 has. `fast_math` allows covers that
    change rounding: tf32 on a GPU, and paired products on a CPU.
    """
    if is_in_dynamo() or needs_pytorch(a, b, bias, a_scale, b_scale):
        return _in_pytorch().matmul(  # type: ignore[no-any-return]
            a,
            b,
            bias,
            activation=activation,
            scale=scale,
            a_scale=a_scale,
            b_scale=b_scale,
            out_dtype=out_dtype,
            fast_sums=fast_sums,
            fast_math=fast_math,
        )
    result = None if out_dtype is None else type_name(out_dtype)
    factor = None if scale is None else float(scale)
    return operators_for(a, fast_math).matmul(
        a, b, bias, activation, factor, result, bool(fast_sums), a_scale, b_scale
    )


def grouped_matmul(
    x: Tensor,
    w: Any,
    counts: Any,
    *,
    a_scale: Any = None,
    b_scale: Any = None,
    out_dtype: Any = None,
    fast_sums: bool = False,
    activations: Any = None,
) -> Tensor:
    """A product for each expert, which takes `counts[expert]` of the rows of `x`, in order.

    `w` is a tensor of (experts, k, n), with options as for `matmul`; or a quantised weight of
    (experts, n, k), with `activations` as for `quant_matmul`.
    """
    if isinstance(w, QuantizedWeight):
        if a_scale is not None or b_scale is not None or out_dtype is not None or fast_sums:
            raise ArgumentError("grouped_matmul: a quantised weight's only option is activations")
        return quant_matmul(x, w, activations=activations, counts=counts)
    if activations is not None:
        raise ArgumentError("grouped_matmul: activations goes with a quantised weight")
    if is_in_dynamo() or needs_pytorch(x, w, a_scale, b_scale):
        return _in_pytorch().grouped_matmul(  # type: ignore[no-any-return]
            x, w, counts, a_scale=a_scale, b_scale=b_scale, out_dtype=out_dtype, fast_sums=fast_sums
        )
    result = None if out_dtype is None else type_name(out_dtype)
    rows = checked_counts(x, counts, "grouped_matmul")
    return operators_for(x).matmul(
        x, w, None, None, None, result, bool(fast_sums), a_scale, b_scale, rows
    )


def gated_matmul(x: Tensor, gate: Tensor, up: Tensor, activation: str | None = "silu") -> Tensor:
    """`activation(x @ gate) * (x @ up)`: the first half of a gated MLP."""
    if is_in_dynamo() or needs_pytorch(x, gate, up):
        return _in_pytorch().gated_matmul(x, gate, up, activation)  # type: ignore[no-any-return]
    return operators_for(x).gated_matmul(x, gate, up, activation)


def conv2d(
    x: Tensor,
    w: Tensor,
    stride: int | tuple[int, int] = 1,
    padding: int | tuple[int, int] = 0,
    dilation: int | tuple[int, int] = 1,
    *,
    bias: Any = None,
    activation: str | None = None,
) -> Tensor:
    """As PyTorch's, with channels last.

    `x` is (batch, height, width, channels) and `w` is (filters, height, width, channels).
    """
    stride, padding, dilation = window_of(stride, padding, dilation)
    if is_in_dynamo() or needs_pytorch(x, w, bias):
        convolve = _in_pytorch().conv2d
        return convolve(x, w, stride, padding, dilation, bias, activation=activation)  # type: ignore[no-any-return]
    return operators_for(x).conv2d(x, w, stride, padding, dilation, bias, activation)


def quant_matmul(
    x: Tensor, w: QuantizedWeight, *, activations: Any = None, counts: Any = None
) -> Tensor:
    """`x @ w.dequantize().T`, for `x` of shape (..., in).

    `activations`, "int8" or "float8_e4m3fn", rounds each row of `x` to that type first, and on a
    CPU "int8_blocks" rounds each 32 columns of it on their own. For a weight of (experts, out, in),
    `counts` says how many of the rows, in order, each expert takes.
    """
    if is_in_dynamo() or needs_pytorch(x):
        from smalti._torch import quant_operators

        return quant_operators.quant_matmul(x, w, activations, counts)  # type: ignore[no-any-return]
    operators = operators_for(x)
    repacked = repacked_weight(operators, x, w, activations, counts is not None)
    return operators.quant_matmul(
        x, repacked, None if counts is None else checked_counts(x, counts)
    )


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    *,
    scale: float | None = None,
    window: _Window = None,
    softcap: float | None = None,
    sinks: Any = None,
    return_lse: Literal[False] = False,
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    *,
    scale: float | None = None,
    window: _Window = None,
    softcap: float | None = None,
    sinks: Any = None,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    *,
    scale: float | None = None,
    window: _Window = None,
    softcap: float | None = None,
    sinks: Any = None,
    return_lse: bool = False,
) -> Any:
    """`softmax(scale * q @ k.T) @ v` over tensors of shape (batch, heads, length, size).

    `scale` is 1 / sqrt(size) by default. Masks are aligned bottom right: the last query stands at
    the last key. `window=(left, right)` shows a query that many keys on each side of its own, or
    all for -1; `window=n` is (n - 1, n - 1). `softcap` turns a score into
    `softcap * tanh(score / softcap)`. `sinks` has one more score for each head, with no value.

    A query that sees no key gives zeros. `k` and `v` may have fewer heads, each serving a run of
    `q`'s. `return_lse` adds the logarithm of each query's sum of exponentials, which
    `attention_backward` needs.
    """
    scoring = scoring_of(causal, scale, window, softcap)
    if is_in_dynamo() or needs_pytorch(q, k, v, sinks):
        return _attention_in_pytorch().attend(q, k, v, sinks, scoring, return_lse)
    return operators_for(q).attention(q, k, v, sinks, scoring, bool(return_lse))


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    causal: bool = False,
    *,
    scale: float | None = None,
    window: _Window = None,
    softcap: float | None = None,
    sinks: Any = None,
    grad_lse: Any = None,
) -> tuple[Tensor, ...]:
    """The gradients of `q`, `k`, `v` and any `sinks`, given that of `out` and perhaps of `lse`.

    `out, lse = attention(..., return_lse=True)`, with the same options.
    """
    tensors = q, k, v, out, lse, grad_out, grad_lse, sinks
    scoring = scoring_of(causal, scale, window, softcap)
    if is_in_dynamo() or needs_pytorch(*tensors):
        return _attention_in_pytorch().attend_backward(tensors, scoring)  # type: ignore[no-any-return]
    return operators_for(q).attention_backward(*tensors, scoring)


def paged_attention(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    page_table: Any,
    query_starts: Any,
    lengths: Any,
    causal: bool = True,
    *,
    scale: float | None = None,
    window: _Window = None,
    softcap: float | None = None,
    sinks: Any = None,
    return_lse: bool = False,
    constant_tables: bool = False,
) -> Any:
    """`attention` for several sequences, whose keys and values lie in the pages of a cache.

    `q` is (tokens, heads, size), and sequence `s` has those from `query_starts[s]` up to
    `query_starts[s + 1]`. The caches are (pages, keys in a page, heads, size). `page_table[s]`
    lists the sequence's pages, which hold `lengths[s]` keys; its queries' own are the last.
    """
    scoring = scoring_of(causal, scale, window, softcap)
    tables = page_table, query_starts, lengths
    if is_in_dynamo() or needs_pytorch(q, k_pages, v_pages, sinks):
        attend = _attention_in_pytorch().attend_pages
        return attend(q, k_pages, v_pages, tables, sinks, scoring, return_lse)
    table, starts, keys = (as_indices(q, each, "paged_attention") for each in tables)
    return operators_for(q).paged_attention(
        q,
        k_pages,
        v_pages,
        table,
        starts,
        keys,
        sinks,
        scoring,
        bool(return_lse),
        bool(constant_tables),
    )


def softmax(x: Tensor) -> Tensor:
    """Along the last axis."""
    if is_in_dynamo() or needs_pytorch(x):
        return _in_pytorch().softmax(x)  # type: ignore[no-any-return]
    return operators_for(x).softmax(x)


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, along the last axis."""
    if is_in_dynamo() or needs_pytorch(x, weight):
        return _in_pytorch().rms_norm(x, weight, eps)  # type: ignore[no-any-return]
    return operators_for(x).rms_norm(x, weight, float(eps))


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, along the last axis."""
    if is_in_dynamo() or needs_pytorch(x, weight, bias):
        return _in_pytorch().layer_norm(x, weight, bias, eps)  # type: ignore[no-any-return]
    return operators_for(x).layer_norm(x, weight, bias, float(eps))


def kernels(
    operator: Callable[..., Any] | str, *arguments: Any, target: TargetName = None, **options: Any
) -> list[Kernel]:
    """The kernels that `operator(*arguments, **options)` would launch on `target`, in order.

    Nothing runs. The tensors are only examples, of which the types, shapes, strides and alignment
    count, so arrays on the host serve for a GPU. By default the target is where they are.
    """
    name = operator if isinstance(operator, str) else getattr(operator, "__name__", "")
    names = [each for each in __all__ if each not in ("BlockProduct", "kernels")]
    if name not in names or operator not in (name, globals()[name]):
        raise ArgumentError(f"kernels: {operator!r} is none of smalti.ops' {', '.join(names)}")
    arguments = tuple(map(_detached, arguments))
    options = {key: _detached(value) for key, value in options.items()}
    on_gpu = next(filter(is_on_gpu, (*arguments, *options.values())), None)
    if target is None:
        target = (
            "cpu" if on_gpu is None else _core.Target.of_gpu(on_gpu.__dlpack_device__()[1]).name
        )
    chosen = resolve_target(target)
    listed = _core.LaunchList(chosen, on_gpu is not None)
    token = listing.set(listed)
    try:
        globals()[name](*arguments, **options)
    finally:
        listing.reset(token)
    return [_kernel_of(function, chosen, settings) for function, settings in listed.launches]


def _detached(value: Any) -> Any:
    return value.detach() if is_torch_tensor(value) else value


def _kernel_of(function: _core.Function, target: _core.Target, options: _core.Options) -> Kernel:
    func = PrimFunc._of(function, [], options.approximate_functions)
    return compile_for(target, func, None, None, None, options.fast_math, options.mix)
