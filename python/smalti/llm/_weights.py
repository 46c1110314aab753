"""Gives a checkpoint's weights as one process needs them: quantised if asked, and cut."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from smalti import quant
from smalti._errors import ArgumentError
from smalti.llm._checkpoint import Checkpoint, Matrix, about
from smalti.llm._kernels.attention import Heads
from smalti.llm._parallel import Team
from smalti.quant._parts import Parts

#: Cuts at these keep a weight's groups whole.
_UNITS = (256, 128, 32, 16, 1)


class Recipe(NamedTuple):
    """How to quantise."""

    dtype: Any
    group_size: int | str | None
    head_dtype: Any
    calibration: Any = None
    bits: float | None = None

    def apply(self, role: str, matrix: Matrix) -> quant.QuantizedWeight | None:
        if isinstance(matrix, Parts) and self.calibration is not None:
            return None
        if isinstance(matrix, Parts):
            raise ArgumentError("it is quantised already: leave quantize out")
        if role != "head":
            return quant.quantize(matrix, self.dtype, self.group_size)
        return None if self.head_dtype is None else quant.quantize(matrix, self.head_dtype)


class Weights:
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe | None, team: Team) -> None:
        self.checkpoint = checkpoint
        self._recipe = recipe
        model = checkpoint.architecture
        group, size = model.heads // model.kv_heads, model.head_size
        own = team.share(model.kv_heads, "key heads")
        self.heads = Heads(len(own), group, size)
        self._team = team
        #: This process's heads of queries.
        self.own_heads = slice(own.start * group, own.stop * group)
        queries, keys = (range(own.start * n, own.stop * n) for n in (group * size, size))
        #: This process's rows of each weight, or for `out` and `down` its columns.
        self._shares = {"q": queries, "k": keys, "v": keys, "out": queries}
        inner = team.share(model.inner, "inner columns", _UNITS)
        self._shares.update(dict.fromkeys(("gate", "up", "down"), inner))

    def quantized(self, role: str, layer: int | None, matrix: Matrix) -> Matrix:
        with about(self.checkpoint.name_of(role, layer)):
            packed = self._recipe and self._recipe.apply(role, matrix)
        return Parts.of(packed) if packed else matrix

    def matrix(self, role: str, layer: int) -> Matrix:
        return self.quantized(role, layer, self.checkpoint.weight(role, layer))

    def by_rows(self, roles: tuple[str, ...], layer: int) -> tuple[list[Matrix], Any]:
        """The matrices, and their biases end to end if any has one."""
        matrices: list[Any] = []
        biases: list[Any] = []
        for role in roles:
            whole, bias = self.matrix(role, layer), self.checkpoint.bias(role, layer)
            parts = ("q", "k", "v") if role == "qkv" else (role,)
            for number, part in enumerate(parts):
                first = number * whole.shape[0] // len(parts)
                rows = slice(first + self._shares[part].start, first + self._shares[part].stop)
                matrices.append(whole[rows])
                biases.append(None if bias is None else bias[rows].astype(np.float32))
        if all(bias is None for bias in biases):
            return matrices, None
        pairs = zip(matrices, biases, strict=True)
        return matrices, np.concatenate(
            [np.zeros(m.shape[0]) if b is None else b for m, b in pairs]
        )

    def by_columns(self, role: str, layer: int) -> Matrix:
        name = self.checkpoint.name_of(role, layer)
        return _columns_of(self.matrix(role, layer), self._shares[role], name)

    def experts(self, layer: int) -> tuple[list[Matrix], list[Matrix], Any, Any]:
        """Each expert's gate and up in turn, and their downs; then the biases of each list."""
        checkpoint, ups, downs = self.checkpoint, [], []
        inner = checkpoint.architecture.shape_of("expert_up")[0]
        share = self._team.share(inner, "inner columns of an expert", _UNITS)
        name, own = checkpoint.name_of("experts", layer), slice(share.start, share.stop)
        for matrices in checkpoint.find_experts(layer):
            gate, up, down = (self.quantized("experts", layer, each) for each in matrices)
            ups += [gate[own], up[own]]
            downs.append(_columns_of(down, share, name))
        if (biases := checkpoint.expert_biases(layer)) is None:
            return ups, downs, None, None
        # The processes' results are added up, so only one has that bias.
        of_ups = np.stack([each[:, own] for each in biases[:2]], axis=1)
        return ups, downs, of_ups, biases[2] if self._team.rank == 0 else None


def _columns_of(whole: Matrix, share: range, name: str) -> Matrix:
    if not isinstance(whole, Parts):
        return whole[:, share.start : share.stop]
    with about(f"{name} cannot be shared among the processes"):
        return whole.take_columns(share.start, share.stop)
