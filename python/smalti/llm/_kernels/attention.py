"""What comes before `ops.paged_attention`. A cache is (pages, heads of keys, PAGE, size)."""

from typing import Any, NamedTuple

import smalti.language as T
from smalti.llm._kernels import FIELDS, PAGE, SLOT, Place, threads_for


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

        def turned_at(h, i, j):
            """Of the group's queries, and then of its key."""
            query = read(0, (h * group + T.min(i, group - 1)) * size + j)
            return T.if_then_else(i < group, query, read(1, h * size + j))

        with T.Kernel(tokens, kv // together, threads=threads_for(2 * group * size)) as (t, first):
            T.annotate_plan({"early_launch": True})
            page, row = Tokens[t, SLOT] // PAGE, Tokens[t, SLOT] % PAGE
            shape = group + 1, half
            low, high, cos, sin = (T.alloc_fragment(shape, T.float32) for _ in range(4))
            values = T.alloc_fragment(size, T.float32)
            for h in range(first * together, (first + 1) * together):
                # All is loaded before the first sum or store, so that a GPU waits once.
                for j in T.Parallel(size):
                    values[j] = read(2, h * size + j)
                for i, j in T.Parallel(*shape):
                    low[i, j], high[i, j] = turned_at(h, i, j), turned_at(h, i, half + j)
                    cos[i, j] = Turns[t, 0, own * half + j] if rotations else 1
                    sin[i, j] = Turns[t, 1, own * half + j] if rotations else 0
                if epsilon is not None:
                    squares, lower, upper = (T.alloc_fragment(shape, T.float32) for _ in range(3))
                    totals = T.alloc_fragment(group + 1, T.float32)
                    for i, j in T.Parallel(*shape):
                        squares[i, j] = low[i, j] * low[i, j] + high[i, j] * high[i, j]
                        lower[i, j], upper[i, j] = Norms[i // group, j], Norms[i // group, half + j]
                    T.reduce_sum(squares, totals)
                    for i, j in T.Parallel(*shape):
                        factor = T.rsqrt(totals[i] / size + epsilon)
                        low[i, j] *= factor * lower[i, j]
                        high[i, j] *= factor * upper[i, j]
                for i, j in T.Parallel(*shape):
                    x, y = low[i, j], high[i, j]
                    pair = x * cos[i, j] - y * sin[i, j], y * cos[i, j] + x * sin[i, j]
                    for column, value in zip((j, half + j), pair, strict=True):
                        if i < group:
                            Queries[t, h * group + i, column] = value
                        else:
                            Keys[page, h, row, column] = value
                for j in T.Parallel(size):
                    Values[page, h, row, j] = values[j]

    return rotate_and_store
