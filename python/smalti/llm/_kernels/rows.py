"""Kernels that work on each token's row on its own. The residual stream is float32."""

import math
from typing import Any, NamedTuple

import smalti.language as T
from smalti.llm._architecture import Activation
from smalti.llm._kernels import FIELDS, POSITION, ROW, TOKEN, Place, threads_for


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
        Codes: T.Tensor((table.rows, width), table.dtype),
        Scales: T.Tensor(groups, T.float32),
        Minimums: T.Tensor(groups, T.float32),
        Positions: T.Tensor((context or 1, width), dtype),
        Frequencies: T.Tensor(pairs or 1, T.float32),
        Residual: T.Tensor((tokens, width), T.float32),
        Turns: T.Tensor((tokens, 2, pairs or 1), T.float32),
    ):
        with T.Kernel(tokens, threads=threads_for(width)) as t:
            token, position = Tokens[t, TOKEN], Tokens[t, POSITION]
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


def add_and_norm(on_gpu: bool, kind: NormKind, dtype: str) -> Any:
    tokens, width = T.dynamic("tokens"), kind.width
    wanted = T.dynamic("wanted") if kind.picks else tokens
    vector = T.Tensor(width, T.float32)

    @T.macro
    def normalise(x, weight):
        squares = T.alloc_fragment(width, T.float32)
        total = T.alloc_fragment(1, T.float32)
        if kind.is_centred:
            T.reduce_sum(x, total)
            for j in T.Parallel(width):
                x[j] -= total[0] / width
        for j in T.Parallel(width):
            squares[j] = x[j] * x[j]
        T.reduce_sum(squares, total)
        factor = T.rsqrt(total[0] / width + kind.epsilon)
        for j in T.Parallel(width):
            x[j] = x[j] * factor * weight[j]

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
            x, old, weight, addend_weight = (T.alloc_fragment(width, T.float32) for _ in range(4))
            row = Picks[b, ROW] if kind.picks else b
            # Everything is loaded before the first sum, so that a GPU waits for memory once.
            T.copy(Residual[row, 0], old if kind.adds else x)
            T.copy(Weight, weight)
            if kind.adds:
                for j in T.Parallel(width):
                    x[j] = T.float32(Addend[row, j]) + (AddendBias[j] if kind.adds_bias else 0)
                if kind.norms_addend:
                    T.copy(AddendWeight, addend_weight)
                    normalise(x, addend_weight)
                for j in T.Parallel(width):
                    x[j] += old[j]
                if not kind.picks:
                    T.copy(x, Residual[row, 0])
            normalise(x, weight)
            for j in T.Parallel(width):
                Out[b, j] = x[j] + (Bias[j] if kind.has_bias else 0)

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
                value = _activated(activation, x)
                if len(places) > 1:
                    up = T.float32(Last[t, last.start + j]) + (Bias[own, 1, j] if biases else 0)
                    limit = activation.limit
                    value = value * (T.clamp(up, -limit, limit) + 1 if limit else up)
                Out[t, j] = value

    return activate
