"""From logits to tokens."""

from typing import Any

import smalti.language as T
from smalti.llm._kernels import FIELDS, SEED, TEMPERATURE, TOP_P, threads_for


def _capped(logit: Any, cap: float) -> Any:
    if not cap:
        return T.float32(logit)
    # `T.tanh` would be the GPU's own, whose 11 bits tie logits that differ.
    saturated, twice = 40, T.float32(logit) * (2 / cap)
    rise = T.expm1(T.if_then_else(twice > saturated, saturated, twice))
    return cap * (rise / (rise + 2))


def finish_logits(on_gpu: bool, vocabulary: int, cap: float, dtype: str) -> Any:
    rows, run = T.dynamic("rows"), 2048

    @T.prim_func
    def finish_logits(
        Logits: T.Tensor((rows, vocabulary), dtype), Out: T.Tensor((rows, vocabulary), T.float32)
    ):
        with T.Kernel(T.ceildiv(vocabulary, run), rows) as (part, row):
            for i in T.Parallel(run):
                Out[row, part * run + i] = _capped(Logits[row, part * run + i], cap)

    return finish_logits


@T.macro
def _scrambled(word):
    for shift, odd in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        word = (word ^ (word >> shift)) * T.uint32(odd)
    return word ^ (word >> 16)


@T.macro
def _gumbel(seed, token):
    """Depends on nothing else, so every target and every batch draws the same."""
    bits = _scrambled(_scrambled(T.uint32(token) + seed * T.uint32(0x9E3779B9)) ^ seed)
    return -T.log(-T.log((T.float32(T.int32(bits >> 9)) + 0.5) * 2.0**-23))


def sample(on_gpu: bool, vocabulary: int, cap: float, dtype: str) -> Any:
    """Gives -1 for a row that holds a NaN or an infinity.

    The greatest of the scores plus Gumbel noise is a draw from their softmax. If the tokens above
    that one already hold `top_p` of the mass, it is not in the nucleus, and the draw is repeated
    among those above. So nothing is sorted.
    """
    rows = T.dynamic("rows")
    run = min(8192 if on_gpu else 256, -(-vocabulary // 256) * 256)
    infinity = float("inf")

    @T.prim_func
    def sample(
        Logits: T.Tensor((rows, vocabulary), dtype),
        Picks: T.Tensor((rows, FIELDS), T.int32),
        Chosen: T.Tensor(T.dynamic("room"), T.int32),
    ):
        with T.Kernel(rows, threads=threads_for(run)) as row:
            T.annotate_plan({"early_launch": True})
            best, peaks, above, masses = (T.alloc_fragment(run, T.float32) for _ in range(4))
            top, peak, mass_above, mass = (T.alloc_fragment(1, T.float32) for _ in range(4))
            places, place = T.alloc_fragment(run, T.int32), T.alloc_fragment(1, T.int32)
            floor = T.alloc_var(T.float32, init=-infinity)
            temperature = T.reinterpret(Picks[row, TEMPERATURE], T.float32)
            top_p = T.reinterpret(Picks[row, TOP_P], T.float32)
            seed = T.uint32(Picks[row, SEED])
            heat = T.if_then_else(temperature > 0, 1 / temperature, 1.0)

            @T.macro
            def score_of(token, cap=cap):
                logit = T.float32(Logits[row, token])
                score = T.if_then_else(logit < infinity, _capped(logit, cap) * heat, infinity)
                return T.if_then_else(token < vocabulary, score, -infinity)

            @T.macro
            def search(is_noisy):
                for part in range(T.ceildiv(vocabulary, run)):
                    for i in T.Parallel(run):
                        token = part * run + i
                        score = score_of(token, cap if is_noisy else 0)  # A cap keeps the order.
                        key = score + _gumbel(seed, token) if is_noisy else score
                        wins = (score > floor) & (key > best[i])
                        places[i] = T.if_then_else(wins, token, places[i])
                        best[i] = T.if_then_else(wins, key, best[i])
                        if is_noisy:
                            peaks[i] = T.max(peaks[i], score)

            while True:
                T.fill(best, -infinity)
                T.fill(peaks, -infinity)
                T.fill(places, vocabulary)
                if temperature > 0:
                    search(True)
                else:
                    search(False)
                T.reduce_max(best, top)
                for i in T.Parallel(run):
                    places[i] = T.if_then_else(best[i] == top[0], places[i], vocabulary)
                T.reduce_min(places, place)
                if temperature <= 0 or top_p >= 1 or T.abs(top[0]) == infinity:
                    break
                floor = score_of(place[0])
                T.reduce_max(peaks, peak)
                T.clear(above)
                T.clear(masses)
                for part in range(T.ceildiv(vocabulary, run)):
                    for i in T.Parallel(run):
                        score = score_of(part * run + i)
                        odds = T.exp(score - peak[0])
                        masses[i] += odds
                        above[i] += T.if_then_else(score > floor, odds, 0.0)
                T.reduce_sum(above, mass_above)
                T.reduce_sum(masses, mass)
                if mass_above[0] <= 0 or mass_above[0] < top_p * mass[0]:
                    break
            for _ in T.Parallel(1):
                Chosen[row] = T.if_then_else(T.abs(top[0]) < infinity, place[0], -1)

    return sample
