"""What a weight's codes stand for, and the formats that have names."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from smalti import _core
from smalti._errors import ArgumentError
from smalti.quant._codes import type_name

#: As in src/quant/weight.h.
_WHOLE_GROUPS = {"channel": -1, "tensor": -2}

#: The quantiles of the normal distribution that QLoRA (Dettmers et al., 2023) defines.
_NF4 = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)

#: A code type, a group size and a scale type, all fixed by the format's specification.
_BLOCK_FORMATS = {
    "mxfp4": ("float4_e2m1fn", 32, "float8_e8m0fnu"),
    "mxfp6": ("float6_e3m2fn", 32, "float8_e8m0fnu"),
    "mxfp6_e3m2": ("float6_e3m2fn", 32, "float8_e8m0fnu"),
    "mxfp6_e2m3": ("float6_e2m3fn", 32, "float8_e8m0fnu"),
    "mxfp8": ("float8_e4m3fn", 32, "float8_e8m0fnu"),
    "mxfp8_e4m3": ("float8_e4m3fn", 32, "float8_e8m0fnu"),
    "mxfp8_e5m2": ("float8_e5m2", 32, "float8_e8m0fnu"),
    "nvfp4": ("float4_e2m1fn", 16, "float8_e4m3fn"),
}


class Format(NamedTuple):
    dtype: str
    group_size: int | str
    scale_dtype: str
    zero_point: bool
    sparse: bool
    table: Sequence[float]

    def empty(self, shape: Sequence[int], block: int = 0, minimums: bool = False) -> _core.Weight:
        """Room for a weight of (rows, columns) or (experts, rows, columns)."""
        if len(shape) not in (2, 3):
            raise ArgumentError(f"a weight is (out, in) or (experts, out, in), not {tuple(shape)}")
        group = self.group_size
        if group not in _WHOLE_GROUPS and not (isinstance(group, int) and 0 < group < 1 << 31):
            raise ArgumentError(f'the group size is a number, "channel" or "tensor", not {group!r}')
        experts, rows, columns = (1, *shape)[-3:]
        return _core.Weight(
            self.dtype,
            _WHOLE_GROUPS[group] if isinstance(group, str) else group,
            self.scale_dtype,
            self.zero_point,
            self.sparse,
            list(self.table),
            experts,
            rows,
            columns,
            block,
            minimums,
        )


def format_of(
    dtype: Any,
    group_size: int | str | None,
    scale_dtype: Any,
    zero_point: bool | None,
    sparsity: str | None,
    table: Sequence[float] | None,
) -> Format:
    """Fills in what the arguments of `quantize` leave open."""
    if sparsity not in (None, "2:4"):
        raise ArgumentError(f'the sparsity is "2:4" or None, not {sparsity!r}')
    if hasattr(group_size, "__index__"):
        group_size = "channel" if group_size == -1 else operator.index(group_size)  # type: ignore[arg-type]
    scales = None if scale_dtype is None else type_name(scale_dtype)
    name = dtype.lower() if isinstance(dtype, str) else dtype
    if name in _BLOCK_FORMATS:
        dtype, size, kind = _BLOCK_FORMATS[name]
        if group_size not in (None, size) or scales not in (None, kind):
            raise ArgumentError(f"{name} has groups of {size} and scales of {kind}")
        group_size, scales = size, kind
    elif name == "nf4":
        if table is not None:
            raise ArgumentError('nf4 has a table of its own: give yours with "uint4"')
        dtype, table = "uint4", _NF4
    code = type_name(dtype)
    if table is not None and len(table) == 0:
        raise ArgumentError("a table has a value for each code of an unsigned type")
    return Format(
        code,
        128 if group_size is None else group_size,
        scales or "bfloat16",
        code.startswith("uint") and table is None if zero_point is None else bool(zero_point),
        sparsity is not None,
        () if table is None else tuple(map(float, table)),
    )


def check_types(dtype: Any, calibration: Any, bits: Any) -> None:
    """A model's weights need one type, or a size within which calibration chooses theirs."""
    if bits is None:
        if dtype is None:
            raise ArgumentError("give a type to quantise to, or bits and calibration")
        return
    if not isinstance(bits, numbers.Real) or not 2 < float(bits) < math.inf:
        raise ArgumentError(f"bits is the average size of a weight, above 2, not {bits!r}")
    if calibration is None:
        raise ArgumentError("bits needs calibration, whose texts measure what each matrix loses")
    if dtype is not None:
        raise ArgumentError(f"bits chooses the types: leave {dtype} out")
