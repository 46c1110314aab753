"""Kernels that work on each token's row on its own. The residual stream is float32."""

import math
from typing import Any, NamedTuple

import smalti.language as T
from smalti.llm._architecture import Activation
from smalti.llm._kernels import FIELDS, MOST_PICKS, POSITION, ROW, TOKEN, Place, threads_for


class Table(NamedTuple):
    """Embeddings. With a `group`, a value is (code - middle) × scale - minimum."""

    rows: int
    width: int
    dtype: str
    group: int = 0
    middle: int = 0
    has_minimums: bool = False


def embed(on_gpu: bool, table: Table, factor: float, context: int, pairs: int, dtype: str) -> Any:
    """Also adds the learnt positions of a `context`, or finds the turns of rotary `pairs`."""
    tokens, width = T.dynamic("tokens"), table.width
    groups = (table.rows, T.ceildiv(width, table.group or width))

    @T.prim_func
    def embed(
        Tokens: T.Tensor((tokens, FIELDS), T.int32),
        Chosen: T.Tensor(MOST_PICKS, T.int32),
        Codes: T.Tensor((table.rows, width), table.dtype),
        Scales: T.Tensor(groups, T.float32),
        Minimums: T.Tensor(groups, T.float32),
        Positions: T.Tensor((context or 1, width), dtype),
        Frequencies: T.Tensor(pairs or 1, T.float32),
        Residual: T.Tensor((tokens, width), T.float32),
        Turns: T.Tensor((tokens, 2, pairs or 1), T.float32),
    ):
        with T.Kernel(tokens, threads=threads_for(width)) as t:
            given, position = Tokens[t, TOKEN], Tokens[t, POSITION]
            token = T.if_then_else(given < 0, Chosen[-1 - given], given)
            for j in T.Parallel(width):
                value = T.float32(Codes[token, j])
                if table.group:
                    value = (value - table.middle) * Scales[token, j // table.group]
                if table.has_minimums:
                    value = value - Minimums[token, j // table.group]
                Residual[t, j] = value * factor + (Positions[position, j] if context else 0)
            if pairs:
                for j in T.Parallel(pairs):
                    angle = T.float32(position) * Frequencies[j]
                    Turns[t, 0, j] = T.cos(angle)
                    Turns[t, 1, j] = T.sin(angle)

    return embed


class NormKind(NamedTuple):
    width: int
    epsilon: float
    is_centred: bool
    has_bias: bool
    #: Whether a sublayer's output is added first, and what is done to it before that.
    adds: bool
    adds_bias: bool
    norms_addend: bool
    #: Whether only the rows in a table are wanted. The residual stream is then left as it was.
    picks: bool


@T.macro
def as_row(Vector):
    row = T.alloc_fragment((1, *Vector.shape), T.float32)
    T.copy(Vector, row[0, :])
    return row


@T.macro
def normalise(kind, x, weight):
    """In place, for fragments of (1, width)."""
    width = kind.width
    squares = T.alloc_fragment((1, width), T.float32)
    total = T.alloc_fragment(1, T.float32)
    if kind.is_centred:
        T.reduce_sum(x, total)
        for j in T.Parallel(width):
            x[0, j] -= total[0] / width
    for j in T.Parallel(width):
        squares[0, j] = x[0, j] * x[0, j]
    T.reduce_sum(squares, total)
    factor = T.rsqrt(total[0] / width + kind.epsilon)
    for j in T.Parallel(width):
        x[0, j] = x[0, j] * factor * weight[0, j]


@T.macro
def add_to_stream(kind, row, Residual, Addend, AddendBias, AddendWeight):
    """Gives a row's new residual. All is loaded before the first sum, so that a GPU waits once."""
    old, x = (T.alloc_fragment((1, kind.width), T.float32) for _ in range(2))
    weight = as_row(AddendWeight) if kind.norms_addend else None
    bias = as_row(AddendBias) if kind.adds_bias else None
    T.copy(Residual[row, 0], old)
    if not kind.adds:
        return old
    for j in T.Parallel(kind.width):
        x[0, j] = T.float32(Addend[row, j]) + (bias[0, j] if kind.adds_bias else 0)
    if kind.norms_addend:
        normalise(kind, x, weight)
    for j in T.Parallel(kind.width):
        x[0, j] += old[0, j]
    return x


def add_and_norm(on_gpu: bool, kind: NormKind, dtype: str) -> Any:
    tokens, width = T.dynamic("tokens"), kind.width
    wanted = T.dynamic("wanted") if kind.picks else tokens
    vector = T.Tensor(width, T.float32)

    @T.prim_func
    def add_and_norm(
        Residual: T.Tensor((tokens, width), T.float32),
        Addend: T.Tensor((tokens, width), dtype),
        AddendBias: vector,
        AddendWeight: vector,
        Weight: vector,
        Bias: vector,
        Picks: T.Tensor((wanted, FIELDS), T.int32),
        Out: T.Tensor((wanted, width), dtype),
    ):
        with T.Kernel(wanted, threads=threads_for(width)) as b:
            T.annotate_plan({"early_launch": True})
            T.annotate_constant(AddendBias, AddendWeight, Weight)
            weight = as_row(Weight)
            row = Picks[b, ROW] if kind.picks else b
            x = add_to_stream(kind, row, Residual, Addend, AddendBias, AddendWeight)
            if kind.adds and not kind.picks:
                T.copy(x, Residual[row, 0])
            normalise(kind, x, weight)
            for j in T.Parallel(width):
                Out[b, j] = x[0, j] + (Bias[j] if kind.has_bias else 0)

    return add_and_norm


def _activated(activation: Activation, x: Any) -> Any:
    name, slope, limit = activation
    if name == "clamped_silu":
        x = T.if_then_else(x > limit, limit, x)
        return x / (1 + T.exp(-slope * x))
    if name == "gelu":
        return 0.5 * x * (1 + T.erf(x * math.sqrt(0.5)))
    # (1 + tanh(y)) / 2 is the logistic function of 2y.
    inner = x if name == "silu" else math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)
    return x / (1 + T.exp(-inner))


def activated(activation: Activation, gate: Any, up: Any) -> Any:
    limit = activation.limit
    return _activated(activation, gate) * (T.clamp(up, -limit, limit) + 1 if limit else up)


def activate(
    on_gpu: bool,
    activation: Activation,
    width: int,
    places: tuple[Place, ...],
    biases: int,
    dtype: str,
) -> Any:
    """The activation of the first place, times the second if there is one.

    Where there are several `biases`, a row has that of its owner.
    """
    tokens = T.dynamic("tokens")
    first, last = places[0], places[-1]
    run = 1024 if on_gpu else min(width, 2048)

    @T.prim_func
    def activate(
        First: T.Tensor((tokens, first.pitch), dtype),
        Last: T.Tensor((tokens, last.pitch), dtype),
        Bias: T.Tensor((biases or 1, len(places), width), T.float32),
        Owners: T.Tensor(tokens, T.int32),
        Out: T.Tensor((tokens, width), dtype),
    ):
        with T.Kernel(T.ceildiv(width, run), tokens) as (part, t):
            T.annotate_plan({"early_launch": True})
            own = Owners[t] if biases > 1 else 0
            for i in T.Parallel(run):
                j = part * run + i
                x = T.float32(First[t, first.start + j]) + (Bias[own, 0, j] if biases else 0)
                if len(places) > 1:
                    up = T.float32(Last[t, last.start + j]) + (Bias[own, 1, j] if biases else 0)
                    Out[t, j] = activated(activation, x, up)
                else:
                    Out[t, j] = _activated(activation, x)

    return activate
