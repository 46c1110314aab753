"""The forms of attention as `torch.ops.smalti`, with their shapes and gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from smalti._errors import Error
from smalti._operator_calls import Scoring, as_indices, operators_for, scoring_of
from smalti._torch.definitions import apply, like_first, registered, widened


def _like_attention(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Any:
    rows = q.shape[:-1]
    return q.new_empty((*rows, v.shape[-1])), q.new_empty(rows, dtype=widened(q.dtype))


@registered("attention", _like_attention)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    causal: bool,
    scale: float | None,
    left: int,
    right: int,
    softcap: float,
) -> tuple[Tensor, Tensor]:
    scoring = causal, scale, left, right, softcap
    out, lse = operators_for(q).attention(q, k, v, sinks, scoring, True)
    return out, lse


def _like_gradients(*inputs: Any) -> list[Tensor]:
    return [like_first(each) for each in (*inputs[:3], inputs[7]) if each is not None]


@registered("attention_backward", _like_gradients)
def _attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    given: Tensor,
    of_lse: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    scale: float | None,
    left: int,
    right: int,
    softcap: float,
) -> list[Tensor]:
    scoring = causal, scale, left, right, softcap
    backward = operators_for(q).attention_backward
    return list(backward(q, k, v, out, lse, given, of_lse, sinks, scoring))


def _keep_attention(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.scoring = inputs[4:]
    ctx.set_materialize_grads(False)


def _attention_gradients(ctx: Any, given: Tensor | None, of_lse: Tensor | None) -> Any:
    q, k, v, sinks, out, lse = ctx.saved_tensors
    given = torch.zeros_like(out) if given is None else given
    found = _attention_backward(q, k, v, out, lse, given, of_lse, sinks, *ctx.scoring)
    return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


_attention.register_autograd(_attention_gradients, setup_context=_keep_attention)


def attend(q: Any, k: Any, v: Any, sinks: Any, scoring: Scoring, return_lse: bool) -> Any:
    both = apply(_attention, "attention", (q, k, v, sinks), *scoring)
    return both if return_lse else both[0]


def attend_backward(tensors: Sequence[Any], scoring: Scoring) -> Any:
    return tuple(apply(_attention_backward, "attention_backward", tensors, *scoring))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    *,
    scale: float | None = None,
    window: Any = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """As `smalti.ops.attention`."""
    return attend(q, k, v, sinks, scoring_of(causal, scale, window, softcap), return_lse)


@registered("paged_attention", _like_attention)
def _paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    starts: Tensor,
    lengths: Tensor,
    sinks: Tensor | None,
    causal: bool,
    scale: float | None,
    left: int,
    right: int,
    softcap: float,
) -> tuple[Tensor, Tensor]:
    scoring = causal, scale, left, right, softcap
    table, starts, lengths = (
        as_indices(q, each, "paged_attention") for each in (table, starts, lengths)
    )
    out, lse = operators_for(q).paged_attention(
        q, k, v, table, starts, lengths, sinks, scoring, True, False
    )
    return out, lse


def _refuse_gradients(*_: Any) -> Any:
    raise Error("paged_attention has no gradient: train with attention, or use torch.no_grad()")


_paged_attention.register_autograd(_refuse_gradients)


def attend_pages(
    q: Any, k: Any, v: Any, tables: Sequence[Any], sinks: Any, scoring: Scoring, return_lse: bool
) -> Any:
    tensors = q, k, v, *(torch.as_tensor(each) for each in tables), sinks
    both = apply(_paged_attention, "paged_attention", tensors, *scoring)
    return both if return_lse else both[0]
