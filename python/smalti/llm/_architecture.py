"""What a decoder computes, whatever file described it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from smalti._errors import ArgumentError
from smalti.llm._rotation import Rotation

#: The window of a layer that sees every earlier token.
UNBOUNDED = 1 << 30


class Activation(NamedTuple):
    name: str
    #: Of "clamped_silu", which gpt-oss has.
    slope: float = 1.0
    limit: float = 0.0


class Mixture(NamedTuple):
    experts: int
    #: By each token.
    chosen: int
    inner: int
    #: Else the shares are those of a softmax over all the experts.
    shares_add_to_one: bool = True
    #: The layers that have a plain feed-forward network instead.
    plain_layers: frozenset[int] = frozenset()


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
    activation: Activation
    ties_head: bool
    #: None where positions are learnt. A second one is for the layers that have a window.
    rotations: tuple[Rotation, ...] = ()
    mixture: Mixture | None = None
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
        if self.mixture and self.mixture.chosen > self.mixture.experts:
            raise ArgumentError(
                f"a token cannot choose {self.mixture.chosen} of {self.mixture.experts} experts"
            )

    @property
    def is_gpt2(self) -> bool:
        """Its norms subtract the mean, and its feed-forward layers have no gate."""
        return self.family == "gpt2"

    @property
    def is_gemma(self) -> bool:
        """It scales its embeddings, and normalises the output of each sublayer too."""
        return self.family in ("gemma2", "gemma3")

    @property
    def norms_heads(self) -> bool:
        """Each head of queries and of keys is normalised before it is turned."""
        return self.family in ("gemma3", "qwen3", "qwen3_moe")

    @property
    def is_gpt_oss(self) -> bool:
        """Its attention has sinks, and its experts have biases."""
        return self.family == "gpt_oss"

    def rotation_of(self, layer: int) -> int:
        """Its number among `rotations`."""
        return int(len(self.rotations) > 1 and self.windows[layer] < UNBOUNDED)

    def score_scale(self, layer: int) -> float:
        gain = self.rotations[self.rotation_of(layer)].gain if self.rotations else 1
        return gain**2 / math.sqrt(self.query_scalar or self.head_size)

    def mixture_of(self, layer: int) -> Mixture | None:
        return None if self.mixture is None or layer in self.mixture.plain_layers else self.mixture

    def shape_of(self, role: str) -> tuple[int, ...]:
        """Of a weight. A bias has the first axis."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        experts, inner = (self.mixture.experts, self.mixture.inner) if self.mixture else (0, 0)
        shapes = {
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
            "router": (experts, self.width),
            "expert_gate": (inner, self.width),
            "expert_up": (inner, self.width),
            "expert_down": (self.width, inner),
            "q_norm": (self.head_size,),
            "k_norm": (self.head_size,),
            "sinks": (self.heads,),
        }
        return shapes.get(role, (self.width,))


def windows_in_turns(window: int, layers: int, period: int) -> tuple[int, ...]:
    """The last layer of each `period` sees every token."""
    return tuple(window if (layer + 1) % period else UNBOUNDED for layer in range(layers))
