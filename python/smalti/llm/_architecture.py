"""What a decoder computes, whatever file described it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smalti._errors import ArgumentError

#: The window of a layer that sees every earlier token.
UNBOUNDED = 1 << 30


@dataclass(frozen=True)
class Architecture:
    family: str
    vocabulary: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    #: For each layer, how many tokens a query sees, its own included.
    windows: tuple[int, ...]
    epsilon: float
    activation: str
    ties_head: bool
    #: The angle of one position for each pair of a head. Empty where positions are learnt.
    frequencies: tuple[float, ...] = ()
    #: The roles that must have a bias.
    biases: tuple[str, ...] = ()
    #: Scores are divided by the root of this, or else of the head size.
    query_scalar: float = 0.0
    attention_cap: float = 0.0
    logit_cap: float = 0.0

    def __post_init__(self) -> None:
        for name in ("vocabulary", "width", "inner", "heads", "kv_heads", "head_size", "context"):
            size = getattr(self, name)
            if not isinstance(size, int) or not 0 < size < UNBOUNDED:
                raise ArgumentError(f"the model's {name} is {size!r}")
        if self.heads % self.kv_heads or self.head_size % 2:
            raise ArgumentError(
                f"{self.heads} heads of {self.head_size} cannot share {self.kv_heads} in pairs"
            )
        if not self.windows or min(self.windows) < 1:
            raise ArgumentError("the model has no layer, or a window of no token")

    @property
    def is_gpt2(self) -> bool:
        """Its norms subtract the mean, and its feed-forward layers have no gate."""
        return self.family == "gpt2"

    @property
    def is_gemma(self) -> bool:
        """It scales its embeddings, and normalises the output of each sublayer too."""
        return self.family == "gemma2"

    @property
    def score_scale(self) -> float:
        return 1 / math.sqrt(self.query_scalar or self.head_size)

    def shape_of(self, role: str) -> tuple[int, ...]:
        """Of a weight. A bias has the first axis."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        matrices = {
            "embedding": (self.vocabulary, self.width),
            "head": (self.vocabulary, self.width),
            "positions": (self.context, self.width),
            "q": (queries, self.width),
            "k": (keys, self.width),
            "v": (keys, self.width),
            "qkv": (queries + 2 * keys, self.width),
            "out": (self.width, queries),
            "gate": (self.inner, self.width),
            "up": (self.inner, self.width),
            "down": (self.width, self.inner),
        }
        return matrices.get(role, (self.width,))


def rotary_frequencies(base: float, head_size: int) -> NDArray[np.float64]:
    if not base > 0:
        raise ArgumentError(f"the base of the rotary embedding is {base!r}")
    return np.power(float(base), -np.arange(0, head_size, 2) / head_size)


def alternating_windows(window: int, layers: int) -> tuple[int, ...]:
    """Gemma-2's."""
    return tuple(UNBOUNDED if layer % 2 else window for layer in range(layers))
