"""Rotary embeddings: how fast each pair of a head turns, and the ways to stretch that."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from smalti.llm._options import Options


class Rotation(NamedTuple):
    #: The angle of one position for each pair of a head.
    frequencies: tuple[float, ...]
    #: Of both queries and keys.
    gain: float = 1.0
    #: The positions that it was stretched to, if it says.
    context: int = 0


def read_rotation(stated: Mapping[str, Any], size: int, ignored: Collection[str]) -> Rotation:
    """`stated` are the `rope_parameters` of transformers, and `size` that of a head."""
    rope = Options(stated, "the rotary embedding")
    base = rope.number("rope_theta")
    frequencies = np.power(base, -np.arange(0, size, 2) / size)
    rope.one_of("partial_rotary_factor", [1], 1)
    kinds = ["default", "linear", "llama3", "yarn"]
    kind = rope.one_of("rope_type", kinds, rope.take("type", "default"))
    factor = 1.0 if kind == "default" else rope.number("factor")
    kept, gain, context = np.zeros_like(frequencies), 1.0, 0
    if kind in ("llama3", "yarn"):
        # Pairs that turn often within the original context are kept, and slow ones are stretched.
        original = rope.count("original_max_position_embeddings")
        turns = frequencies * original / (2 * math.pi)
        kept = _llama3(rope, turns) if kind == "llama3" else _yarn(rope, turns[0], base, size)
    if kind == "yarn":
        gain, context = _yarn_gain(rope, factor), int(original * factor)
    rope.finish(ignored)
    return Rotation(tuple((frequencies * (kept + (1 - kept) / factor)).tolist()), gain, context)


def _llama3(rope: Options, turns: Any) -> Any:
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if many <= few:
        rope.refuse("high_freq_factor", many, "it must be above low_freq_factor")
    return np.clip((turns - few) / (many - few), 0, 1)


def _yarn(rope: Options, first_turns: float, base: float, size: int) -> Any:
    """Its ramp is straight in the number of the pair, between those that make so many turns."""
    if base <= 1:
        rope.refuse("rope_theta", base, "YaRN needs one above 1")
    start, end = (
        size / 2 * math.log(first_turns / rope.number(name, usual), base)
        for name, usual in (("beta_fast", 32), ("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, size - 1)
    return 1 - np.clip((np.arange(size // 2) - start) / (end - start or 1e-3), 0, 1)


def _yarn_gain(rope: Options, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above, below = (rope.number(name, 0, may_be_zero=True) for name in ("mscale", "mscale_all_dim"))
    usual = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    return rope.number("attention_factor", usual)
