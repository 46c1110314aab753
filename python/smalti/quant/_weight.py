"""A quantised weight."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from smalti import _core
from smalti._errors import ArgumentError
from smalti._frameworks import (
    is_on_gpu,
    is_torch_tensor,
    like_tensor,
    numpy_type,
    on_host,
    require,
    torch_type,
)
from smalti.language._math import max_value
from smalti.language._values import dtype as dtype_of
from smalti.quant import _files
from smalti.quant._formats import format_of

_WIDE_FLOATS = ("float16", "bfloat16", "float32", "float64")


def largest_of(dtype: str) -> float:
    """The largest finite value of a source's type, as far as float32 goes."""
    return float(max_value("float32" if dtype == "float64" else dtype))


class QuantizedWeight:
    """What `quantize` and `load` give. It never changes."""

    __module__ = "smalti.quant"
    _traced_key = _core.traced_key

    def __init__(self, header: _files.Header, weight: _core.Weight, like: Any = None) -> None:
        self._header = header
        self._weight = weight
        #: An empty tensor of the source's framework and device.
        self._like = like
        self._repacked: dict[Hashable, _core.RepackedWeight] = {}

    @property
    def shape(self) -> tuple[int, ...]:
        return self._header.shape

    @property
    def dtype(self) -> str:
        """The type of the codes."""
        return dtype_of(self._header.format.dtype)

    @property
    def group_size(self) -> int | str:
        return self._header.format.group_size

    @property
    def error(self) -> float:
        """The norm of the difference from the source, over the norm of the source."""
        return self._header.error

    @property
    def max_error(self) -> float:
        """The largest difference from the source."""
        return self._header.max_error

    @property
    def nbytes(self) -> int:
        """Of the codes, scales, zero points and positions, as they are saved."""
        weight = self._weight
        scale_bytes = weight.scales.size * dtype_of(self._header.format.scale_dtype).bytes
        return weight.codes.size + weight.positions.size + weight.zeros.size + scale_bytes

    def dequantize(self, dtype: Any = None) -> Any:
        """The values that the codes stand for, in the source's type unless another is given.

        A weight that came from a PyTorch tensor gives one, on that device; any other, an array.
        """
        name = self._header.source_dtype if dtype is None else str(dtype_of(dtype))
        if name not in _WIDE_FLOATS:
            raise ArgumentError(f"dequantize gives {', '.join(_WIDE_FLOATS)}, not {name}")
        values = np.empty(self.shape, np.float32)
        self._weight.dequantize(values)
        # A stored code may stand for a little more than the source's type holds.
        limit = largest_of(self._header.source_dtype)
        np.clip(values, -limit, limit, out=values)
        if self._like is None:
            return values.astype(numpy_type(name), copy=False)
        return like_tensor(self._like, values).to(torch_type(name))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file that serves every target."""
        _files.write(path, self._header, self._weight)

    def __repr__(self) -> str:
        bits = 8 * self.nbytes / np.prod(self.shape)
        return (
            f"<QuantizedWeight {self.shape} of {self.dtype}, group_size={self.group_size!r}, "
            f"{bits:.2f} bits a weight, error {self.error:.3g}>"
        )


def quantize(
    w: Any,
    dtype: Any,
    group_size: int | str | None = None,
    *,
    zero_point: bool | None = None,
    scale_dtype: Any = None,
    table: Sequence[float] | None = None,
    sparsity: str | None = None,
    order: Any = None,
    search: bool = True,
    moments: Any = None,
) -> QuantizedWeight:
    """Packs a weight of (out, in) or (experts, out, in). docs/quant.md gives the formats."""
    stated = format_of(dtype, group_size, scale_dtype, zero_point, sparsity, table)
    stays = is_torch_tensor(w) and is_on_gpu(w)
    values = w if stays else on_host(w, np.float32)
    weight = stated.empty(tuple(values.shape))
    if order is not None:
        columns = on_host(order)
        if columns.dtype.kind not in "iu" or columns.shape != values.shape[-1:]:
            raise ArgumentError(f"the order is {values.shape[-1]} integers, one for each column")
        weight.order = np.clip(columns.astype(np.int64), -1, len(columns)).tolist()
    source = str(getattr(w, "dtype", "")).removeprefix("torch.")
    source = source if source in _WIDE_FLOATS else "float32"
    options = largest_of(source), bool(search)
    if stays:
        from smalti.quant import _on_device  # It needs PyTorch.

        error, max_error = _on_device.quantize(values, stated, weight, *options)
    else:
        error, max_error = weight.quantize(values, *options)
    if moments is not None:
        require("torch", "quantising with moments")
        from smalti.quant._compensation import compensate

        error, max_error = compensate(values, moments, stated, weight, largest_of(source))
    header = _files.Header(stated, tuple(values.shape), source, error, max_error)
    return QuantizedWeight(header, weight, w.new_empty(0) if is_torch_tensor(w) else None)


def load(path: str | os.PathLike[str]) -> QuantizedWeight:
    """Reads what `save` wrote. A file that is cut short, damaged or of another kind is refused."""
    return QuantizedWeight(*_files.read(path))
