"""What every kind of file gives: an architecture, its weights by role, and a tokenizer."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smalti._errors import ArgumentError
from smalti.llm._architecture import Architecture
from smalti.llm._text import Tokenizer
from smalti.quant._parts import Parts

Matrix = NDArray[Any] | Parts
EXPERT_ROLES = ("expert_gate", "expert_up", "expert_down")


@contextlib.contextmanager
def about(subject: str) -> Iterator[None]:
    """Says what an ArgumentError is about."""
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"{subject}: {error}") from None


class Checkpoint(abc.ABC):
    """Roles are those of `Architecture.shape_of`. The norms are `attention_norm`, `mlp_norm`,
    `final_norm`, `q_norm`, `k_norm` and, for Gemma, `after_attention_norm` and `after_mlp_norm`."""

    architecture: Architecture
    #: The type that the weights were made in, if the file says.
    dtype: str | None = None
    #: The tokens that end a text.
    stops: frozenset[int] = frozenset()

    @abc.abstractmethod
    def name_of(self, role: str, layer: int | None) -> str:
        """Without ".weight" or ".bias"."""

    @abc.abstractmethod
    def find_weight(self, role: str, name: str) -> Matrix | None:
        """A matrix is (out, in), and a head's rotary pairs are its two halves."""

    @abc.abstractmethod
    def find_bias(self, role: str, name: str) -> NDArray[Any] | None: ...

    @abc.abstractmethod
    def find_experts(self, layer: int) -> Iterator[list[Any]]:
        """For each expert in turn, its matrices of EXPERT_ROLES."""

    def expert_biases(self, layer: int) -> list[Any] | None:
        """For each of EXPERT_ROLES, an array of (experts, rows)."""
        return None

    @abc.abstractmethod
    def unread(self) -> list[str]:
        """The tensors that nothing has asked for."""

    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer | None: ...

    def weight(self, role: str, layer: int | None = None) -> Any:
        return self.matrix(role, self.name_of(role, layer))

    def matrix(self, role: str, name: str) -> Any:
        with about(name):
            return checked(self.find_weight(role, name), self.architecture.shape_of(role))

    def floats(self, role: str, layer: int | None = None) -> NDArray[Any]:
        found = self.weight(role, layer)
        return found.dequantize() if isinstance(found, Parts) else np.asarray(found)

    def bias(self, role: str, layer: int | None = None) -> Any:
        name = self.name_of(role, layer)
        found = self.find_bias(role, name)
        if found is None and role not in self.architecture.biases:
            return None
        with about(f"{name}.bias"):
            return checked(found, self.architecture.shape_of(role)[:1])

    def check_all_read(self) -> None:
        if names := self.unread():
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise ArgumentError(
                f"a {self.architecture.family} model has no use for {', '.join(names[:3])}{more}"
            )


def checked(found: Matrix | None, shape: tuple[int, ...]) -> Any:
    if found is None:
        raise ArgumentError("the tensor is missing")
    if tuple(found.shape) != shape:
        raise ArgumentError(f"it is {tuple(found.shape)}, and the model needs {shape}")
    return found


def unstacked(stack: Matrix, experts: int) -> list[Matrix]:
    """Each expert's rows of a matrix that has them all in turn."""
    rows = stack.shape[0] // experts
    return [stack[first : first + rows] for first in range(0, experts * rows, rows)]
