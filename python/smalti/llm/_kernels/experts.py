"""The kernels around a mixture's two products. A token takes a row for each expert that it chose,
and the rows are sorted by expert."""

import math
from typing import Any

import smalti.language as T
from smalti.llm._architecture import Mixture
from smalti.llm._kernels import threads_for

#: The choices that a block compares at once.
_RUN = 256
#: Of a float32's bits.
_SIZE, _INFINITY = 0x7FFFFFFF, 0x7F800000


def route(on_gpu: bool, mixture: Mixture, has_bias: bool, dtype: str) -> Any:
    """Each token's best experts, the best first, and their shares of its result."""
    tokens, experts, chosen = T.dynamic("tokens"), mixture.experts, mixture.chosen
    # So many threads share an expert's comparisons, which they make in runs.
    ways = math.gcd(experts, 4) if on_gpu else 1
    run = math.gcd(experts // ways, 4)
    counted = chosen if mixture.shares_add_to_one else experts

    @T.prim_func
    def route(
        Logits: T.Tensor((tokens, experts), T.float32),
        Bias: T.Tensor(experts, T.float32),
        Choices: T.Tensor((tokens, chosen), T.int32),
        Shares: T.Tensor((tokens, chosen), T.float32),
    ):
        with T.Kernel(tokens, threads=threads_for(8 * ways * experts)) as t:
            T.annotate_plan({"early_launch": True})
            logits = T.alloc_fragment(experts, T.float32)
            keys, ranks = (T.alloc_fragment(experts, T.int32) for _ in range(2))
            ahead = T.alloc_fragment((experts, ways), T.int32)
            others = T.alloc_shared(experts, T.int32)
            best, owners = T.alloc_shared(counted, T.float32), T.alloc_shared(counted, T.int32)
            weights, total = T.alloc_fragment(counted, T.float32), T.alloc_fragment(1, T.float32)
            for j in T.Parallel(experts):
                logit = Logits[t, j] + (Bias[j] if has_bias else 0)
                logits[j] = logit
                # Integers in the logits' order, with NaN first. Each rank is then taken once.
                bits = T.reinterpret(logit, T.int32)
                size = T.min(bits & _SIZE, _INFINITY)
                keys[j] = T.if_then_else((bits < 0) & ~T.isnan(logit), -size, size)
            T.copy(keys, others)
            T.clear(ahead)
            for turn in T.unroll(experts // ways // run):
                for j, way in T.Parallel(experts, ways):
                    for step in T.unroll(run):
                        i = (turn * ways + way) * run + step
                        ahead[j, way] += T.int32(others[i] > keys[j] - T.int32(i < j))
            T.reduce_sum(ahead, ranks)
            for j in T.Parallel(experts):
                if ranks[j] < counted:
                    best[ranks[j]], owners[ranks[j]] = logits[j], j
            for c in T.Parallel(counted):
                weights[c] = T.exp(best[c] - best[0])
            T.reduce_sum(weights, total)
            for c in T.Parallel(counted):
                if c < chosen:
                    Choices[t, c] = owners[c]
                    Shares[t, c] = weights[c] / total[0]

    return route


def dispatch(on_gpu: bool, mixture: Mixture, width: int, dtype: str) -> Any:
    """Copies each token to its rows. A choice's row is the number of choices that sort before it,
    so no block waits for another. The blocks after the tokens' count each expert's rows."""
    tokens, experts, chosen = T.dynamic("tokens"), mixture.experts, mixture.chosen
    rows = tokens * chosen

    @T.prim_func
    def dispatch(
        X: T.Tensor((tokens, width), dtype),
        Choices: T.Tensor((tokens, chosen), T.int32),
        Rows: T.Tensor((rows, width), dtype),
        Owners: T.Tensor(rows, T.int32),
        Places: T.Tensor((tokens, chosen), T.int32),
        Counts: T.Tensor(experts, T.int32),
    ):
        with T.Kernel(tokens + T.ceildiv(experts, chosen), threads=_RUN) as b:
            T.annotate_plan({"early_launch": True})
            hits = T.alloc_fragment((chosen, _RUN), T.int32)
            lows, highs = (T.alloc_fragment(chosen, T.int32) for _ in range(2))
            found = T.alloc_shared(chosen, T.int32)
            first = (b - tokens) * chosen
            # A choice sorts by its expert, and then by its own number.
            for c in T.Parallel(chosen):
                lows[c] = T.max(first + c, 0) * rows
                own = Choices[b, c] * rows + b * chosen + c
                highs[c] = T.if_then_else(b < tokens, own, lows[c] + rows)
            T.clear(hits)
            for run in T.serial(T.ceildiv(rows, _RUN)):
                for c, i in T.Parallel(chosen, _RUN):
                    at = run * _RUN + i
                    key = Choices[at // chosen, at % chosen] * rows + at
                    hits[c, i] += T.int32(at < rows and lows[c] <= key and key < highs[c])
            T.reduce_sum(hits, found)
            if b < tokens:
                for c in T.Parallel(chosen):
                    Places[b, c] = found[c]
                    Owners[found[c]] = Choices[b, c]
                for c, j in T.Parallel(chosen, width):
                    Rows[found[c], j] = X[b, j]
            else:
                for c in T.Parallel(chosen):
                    Counts[first + c] = found[c]

    return dispatch


def combine(on_gpu: bool, mixture: Mixture, width: int, has_bias: bool, dtype: str) -> Any:
    """Adds up each token's rows by their shares."""
    tokens, chosen = T.dynamic("tokens"), mixture.chosen
    run = 1024 if on_gpu else width

    @T.prim_func
    def combine(
        Choices: T.Tensor((tokens, chosen), T.int32),
        Places: T.Tensor((tokens, chosen), T.int32),
        Shares: T.Tensor((tokens, chosen), T.float32),
        Rows: T.Tensor((tokens * chosen, width), dtype),
        Bias: T.Tensor((mixture.experts, width), T.float32),
        Out: T.Tensor((tokens, width), dtype),
    ):
        with T.Kernel(T.ceildiv(width, run), tokens) as (part, t):
            T.annotate_plan({"early_launch": True})
            total = T.alloc_fragment(run, T.float32)
            T.clear(total)
            for c in T.unroll(chosen):
                place, expert, share = Places[t, c], Choices[t, c], Shares[t, c]
                for i in T.Parallel(run):
                    j = part * run + i
                    total[i] += share * (
                        T.float32(Rows[place, j]) + (Bias[expert, j] if has_bias else 0)
                    )
            T.copy(total, Out[t, part * run])

    return combine
