"""A quantised weight as plain arrays, which checkpoints give and which can be cut and joined."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smalti import _core
from smalti._errors import ArgumentError
from smalti.quant._codes import Bytes, pack_rows, unpack_rows
from smalti.quant._formats import Format
from smalti.quant._weight import QuantizedWeight

_ARRAYS = ("codes", "positions", "scales", "zeros", "minimums", "block_scales", "block_minimums")
_LEAST_GROUP = 16
_LEAST_BLOCK = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Parts:
    """Each array has a row for each of the weight's. src/quant/weight.h gives their meaning."""

    format: Format
    columns: int
    codes: Bytes
    scales: NDArray[Any]
    zeros: Bytes | None = None
    minimums: NDArray[Any] | None = None
    block_scales: NDArray[Any] | None = None
    block_minimums: NDArray[Any] | None = None
    factor: float = 1.0
    order: tuple[int, ...] = ()
    positions: Bytes | None = None

    @classmethod
    def of(cls, source: QuantizedWeight) -> Parts:
        """The rows of any experts come in turn."""
        stated, weight = source._header.format, source._weight
        stated = stated._replace(table=tuple(stated.table))
        rows, columns = len(weight.codes), source.shape[-1]
        scales, zeros = (
            a if len(a) == rows else a.repeat(rows // len(a), axis=0)
            for a in (weight.scales, weight.zeros)
        )
        return cls(
            stated._replace(group_size="channel") if stated.group_size == "tensor" else stated,
            columns,
            weight.codes,
            scales,
            zeros if stated.zero_point else None,
            factor=weight.factor,
            order=tuple(weight.order),
            positions=weight.positions if stated.sparse else None,
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.columns

    @property
    def bits(self) -> int:
        return _core.type_bits(self.format.dtype)

    @property
    def group(self) -> int:
        return self.columns if isinstance(self.format.group_size, str) else self.format.group_size

    @property
    def block(self) -> int:
        return 0 if self.block_scales is None else self.columns // self.block_scales.shape[1]

    def weight(self, experts: int = 1) -> _core.Weight:
        """Refuses arrays that stand for no finite weight."""
        weight = self.format.empty(
            (experts, len(self.codes) // experts, self.columns),
            self.block,
            self.minimums is not None,
        )
        for name, array in self._arrays().items():
            getattr(weight, name)[...] = array
        weight.factor, weight.order = self.factor, list(self.order)
        weight.check()
        return weight

    def dequantize(self) -> NDArray[np.float32]:
        values = np.empty(self.shape, np.float32)
        self.weight().dequantize(values)
        return values

    def __getitem__(self, rows: Any) -> Parts:
        return self._with({name: array[rows] for name, array in self._arrays().items()})

    def take_columns(self, start: int, stop: int) -> Parts:
        """Groups and blocks are cut finer where the borders need it."""
        if (start, stop) == (0, self.columns):
            return self
        if self.order:
            raise ArgumentError("its columns have an activation order, and cannot be split")
        borders = math.gcd(start, stop % self.columns)
        if borders % (_LEAST_BLOCK if self.block else _LEAST_GROUP):
            raise ArgumentError(f"its groups cannot be cut at columns {start} and {stop}")
        is_whole = isinstance(self.format.group_size, str)
        group = self.group if is_whole else math.gcd(self.group, borders)

        def cut(array: NDArray[Any], old: int, new: int) -> NDArray[Any]:
            return array if is_whole else array[:, np.arange(start, stop, new) // old]

        arrays = self._arrays()
        for name in arrays.keys() & {"scales", "minimums"}:
            arrays[name] = cut(arrays[name], self.group, group)
        for name in arrays.keys() & {"block_scales", "block_minimums"}:
            arrays[name] = cut(arrays[name], self.block, math.gcd(self.block, borders))
        if self.zeros is not None:
            zeros = unpack_rows(self.zeros, self.bits, self.scales.shape[1])
            arrays["zeros"] = pack_rows(cut(zeros, self.group, group), self.bits)
        first, last = (start // 2, -(-stop // 4) * 2) if self.format.sparse else (start, stop)
        for name, bits in (("codes", self.bits), ("positions", 2)):
            if name in arrays:
                arrays[name] = arrays[name][:, first * bits // 8 : -(-last * bits // 8)]
        stated = self.format if is_whole else self.format._replace(group_size=group)
        return self._with({**arrays, "format": stated, "columns": stop - start})

    def without_factor(self) -> Parts:
        """The same values to within float32's rounding, so that other weights can join."""
        scales = self.scales * np.float32(self.factor)
        return self._with(
            {"format": self.format._replace(scale_dtype="float32"), "scales": scales, "factor": 1.0}
        )

    def can_join(self, other: Parts) -> bool:
        def kind(each: Parts) -> Any:
            return each.format, each.block, each.minimums is None, each.factor, each.order

        return bool(kind(self) == kind(other))

    def join(self, others: Sequence[Parts]) -> Parts:
        """With the rows of the others below."""
        every = [each._arrays() for each in (self, *others)]
        return self._with(
            {name: np.concatenate([each[name] for each in every]) for name in every[0]}
        )

    def _arrays(self) -> dict[str, NDArray[Any]]:
        return {name: getattr(self, name) for name in _ARRAYS if getattr(self, name) is not None}

    def _with(self, fields: dict[str, Any]) -> Parts:
        return dataclasses.replace(self, **fields)
