"""The matrix products of a model."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from smalti._errors import ArgumentError
from smalti._frameworks import numpy_type
from smalti.llm._checkpoint import Matrix
from smalti.llm._device import Device
from smalti.llm._kernels import Place
from smalti.quant._parts import Parts


class Dense:
    def __init__(self, device: Device, weight: Any, result: str | None = None) -> None:
        self._multiply = device.operators.matmul
        self._weight, self._result = weight.swapaxes(-1, -2), result
        self.rows, self.columns = weight.shape[-2:]
        self.tensors = [weight]
        #: Equal for products that use the same kernels.
        self.kind: Hashable = tuple(weight.shape)

    def __call__(self, x: Any, counts: Any = None) -> Any:
        return self._multiply(
            x, self._weight, None, None, None, self._result, False, None, None, counts
        )


class Packed:
    """Keeps only the device's packing of the weight."""

    def __init__(
        self, device: Device, parts: Parts, activations: str | None, experts: int = 0
    ) -> None:
        self._multiply = device.operators.quant_matmul
        upload = device.upload if device.torch else np.asarray
        self.weight = device.operators.repack(
            parts.weight(experts or 1), device.zeros([1]), activations, experts > 0, upload
        )
        self.rows, self.columns = self.weight.shape[-2:]
        self.kind: Hashable = parts.shape, parts.format, parts.block, bool(parts.order)

    @property
    def tensors(self) -> list[Any]:
        return self.weight.tensors

    def __call__(self, x: Any, counts: Any = None) -> Any:
        return self._multiply(x, self.weight, counts)


Product = Dense | Packed


def _can_join(first: Matrix, second: Matrix) -> bool:
    if isinstance(first, Parts) and isinstance(second, Parts):
        return first.can_join(second)
    return not isinstance(first, Parts) and not isinstance(second, Parts)


def product_of(
    device: Device, matrices: Sequence[Any], activations: str | None, experts: int = 0
) -> Product:
    """Of the rows of all the matrices, which that many `experts` share out evenly."""
    if len({getattr(each, "factor", 1) for each in matrices}) > 1:
        matrices = [each.without_factor() if isinstance(each, Parts) else each for each in matrices]
    first, *others = matrices
    if not all(_can_join(first, each) for each in others):
        raise ArgumentError(
            "they differ in format or in activation order, so one product cannot take them"
        )
    if isinstance(first, Parts):
        return Packed(device, first.join(others) if others else first, activations, experts)
    if others:
        first = np.concatenate(matrices, dtype=numpy_type(device.dtype), casting="unsafe")
    first = first.reshape(experts, -1, first.shape[1]) if experts else first
    return Dense(device, device.upload(first, device.dtype))


class Projection:
    """Weights that multiply the same rows. Neighbours of one format become one product."""

    def __init__(self, device: Device, matrices: Sequence[Matrix], activations: str | None) -> None:
        runs: list[list[Matrix]] = []
        for matrix in matrices:
            if not runs or not _can_join(runs[-1][0], matrix):
                runs.append([])
            runs[-1].append(matrix)
        self.products = [product_of(device, run, activations) for run in runs]
        self._owners = [number for number, run in enumerate(runs) for _ in run]
        heights = [[matrix.shape[0] for matrix in run] for run in runs]
        self.places = tuple(
            Place(sum(run), sum(run[:i])) for run in heights for i in range(len(run))
        )

    def __call__(self, x: Any) -> list[Any]:
        """For each weight, the tensor in which its result has its place."""
        results = [product(x) for product in self.products]
        return [results[owner] for owner in self._owners]
