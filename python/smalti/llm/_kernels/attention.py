"""What comes before `ops.paged_attention`. A cache is (pages, heads of keys, PAGE, size)."""

from typing import Any, NamedTuple

import smalti.language as T
from smalti.llm._kernels import FIELDS, PAGE, SLOT, Place


class Heads(NamedTuple):
    kv: int
    group: int
    size: int


def rotate_and_store(
    on_gpu: bool, heads: Heads, places: tuple[Place, ...], has_bias: bool, turns: bool, dtype: str
) -> Any:
    """Adds the biases, turns queries and keys, and puts keys and values in their slots."""
    tokens, pages = T.dynamic("tokens, pages")
    kv, group, size = heads
    half, together = size // 2, 1 if on_gpu else kv
    biases = (0, kv * group * size, kv * (group + 1) * size)

    @T.prim_func
    def rotate_and_store(
        Q: T.Tensor((tokens, places[0].pitch), dtype),
        K: T.Tensor((tokens, places[1].pitch), dtype),
        V: T.Tensor((tokens, places[2].pitch), dtype),
        Bias: T.Tensor(kv * (group + 2) * size, T.float32),
        Tokens: T.Tensor((tokens, FIELDS), T.int32),
        Turns: T.Tensor((tokens, 2, half if turns else 1), T.float32),
        Keys: T.Tensor((pages, kv, PAGE, size), dtype),
        Values: T.Tensor((pages, kv, PAGE, size), dtype),
        Queries: T.Tensor((tokens, kv * group, size), dtype),
    ):
        def read(which, column):
            value = T.float32((Q, K, V)[which][t, places[which].start + column])
            return value + Bias[biases[which] + column] if has_bias else value

        def turned(which, head, j):
            low, high = read(which, head * size + j), read(which, head * size + half + j)
            if not turns:
                return low, high
            cos, sin = Turns[t, 0, j], Turns[t, 1, j]
            return low * cos - high * sin, high * cos + low * sin

        with T.Kernel(tokens, kv // together) as (t, first):
            T.annotate_plan({"early_launch": True})
            page, row = Tokens[t, SLOT] // PAGE, Tokens[t, SLOT] % PAGE
            for h in range(first * together, (first + 1) * together):
                for i, j in T.Parallel(group, half):
                    low, high = turned(0, h * group + i, j)
                    Queries[t, h * group + i, j] = low
                    Queries[t, h * group + i, half + j] = high
                for j in T.Parallel(half):
                    for column, value in zip((j, half + j), turned(1, h, j), strict=True):
                        Keys[page, h, row, column] = value
                for j in T.Parallel(size):
                    Values[page, h, row, j] = read(2, h * size + j)

    return rotate_and_store
