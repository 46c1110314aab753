"""What comes before `ops.paged_attention`. A cache is (pages, heads of keys, PAGE, size)."""

from typing import Any, NamedTuple

import smalti.language as T
from smalti.llm._kernels import FIELDS, PAGE, SLOT, Place


class Heads(NamedTuple):
    kv: int
    group: int
    size: int


class Turning(NamedTuple):
    """What happens to queries and keys."""

    has_bias: bool
    #: Of the heads' norms, if they have any.
    epsilon: float | None
    #: Of all the model's rotations, which may be none, and the number of this one.
    rotations: int
    own: int


def rotate_and_store(
    on_gpu: bool, heads: Heads, places: tuple[Place, ...], turning: Turning, dtype: str
) -> Any:
    """Adds the biases, normalises and turns queries and keys, and caches keys and values."""
    tokens, pages = T.dynamic("tokens, pages")
    kv, group, size = heads
    has_bias, epsilon, rotations, own = turning
    half, together = size // 2, 1 if on_gpu else kv
    biases = (0, kv * group * size, kv * (group + 1) * size)

    @T.prim_func
    def rotate_and_store(
        Q: T.Tensor((tokens, places[0].pitch), dtype),
        K: T.Tensor((tokens, places[1].pitch), dtype),
        V: T.Tensor((tokens, places[2].pitch), dtype),
        Bias: T.Tensor(kv * (group + 2) * size, T.float32),
        Norms: T.Tensor((2, size), T.float32),
        Tokens: T.Tensor((tokens, FIELDS), T.int32),
        Turns: T.Tensor((tokens, 2, rotations * half or 1), T.float32),
        Keys: T.Tensor((pages, kv, PAGE, size), dtype),
        Values: T.Tensor((pages, kv, PAGE, size), dtype),
        Queries: T.Tensor((tokens, kv * group, size), dtype),
    ):
        def read(which, column):
            value = T.float32((Q, K, V)[which][t, places[which].start + column])
            return value + Bias[biases[which] + column] if has_bias else value

        def turned(which, head, row, j):
            low, high = read(which, head * size + j), read(which, head * size + half + j)
            if epsilon is not None:
                factor = T.rsqrt(totals[row] / size + epsilon)
                low, high = low * factor * Norms[which, j], high * factor * Norms[which, half + j]
            if not rotations:
                return low, high
            cos, sin = Turns[t, 0, own * half + j], Turns[t, 1, own * half + j]
            return low * cos - high * sin, high * cos + low * sin

        with T.Kernel(tokens, kv // together) as (t, first):
            T.annotate_plan({"early_launch": True})
            page, row = Tokens[t, SLOT] // PAGE, Tokens[t, SLOT] % PAGE
            totals = T.alloc_shared(group + 1, T.float32) if epsilon is not None else None
            for h in range(first * together, (first + 1) * together):
                if epsilon is not None:
                    squares = T.alloc_fragment((group + 1, size), T.float32)
                    for i, j in T.Parallel(group + 1, size):
                        query = read(0, (h * group + T.min(i, group - 1)) * size + j)
                        value = T.if_then_else(i < group, query, read(1, h * size + j))
                        squares[i, j] = value * value
                    T.reduce_sum(squares, totals)
                for i, j in T.Parallel(group, half):
                    low, high = turned(0, h * group + i, i, j)
                    Queries[t, h * group + i, j] = low
                    Queries[t, h * group + i, half + j] = high
                for j in T.Parallel(half):
                    for column, value in zip((j, half + j), turned(1, h, group, j), strict=True):
                        Keys[page, h, row, column] = value
                for j in T.Parallel(size):
                    Values[page, h, row, j] = read(2, h * size + j)

    return rotate_and_store
