"""Weights in the order in which a matrix instruction takes them, for kernels of one's own."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from smalti import _core
from smalti._errors import ArgumentError
from smalti._frameworks import like_tensor, on_host
from smalti.layout import Layout, local, mma_operands
from smalti.quant._codes import pack, small_type, type_name

_COLUMNS = 64
_HALFWORD = 16


def operand_layout(dtype: Any, into: Any = "float16") -> Layout:
    """The layout of a warp's 16×64 codes that is quickest to cast to `into`, for T.gemm's `a`.

    Each code is in the thread that the matrix instruction needs it in, so the cast moves nothing.
    """
    bits, wide = small_type(dtype)[1], type_name(into)
    if _core.type_bits(wide) not in (8, _HALFWORD):
        raise ArgumentError(f"operand_layout: codes are cast to 8 or 16 bits, and not to {wide}")
    a = mma_operands(wide).a
    tile = (local(1, _COLUMNS // a.shape[1]) * a)._handle
    # A row's codes share their scale, so they come together.
    slots = sorted(tile.slot_digits, key=lambda digit: digit[1] == 0)
    # The elements of a register lie whole elements apart, so that one mask takes out all. Bytes
    # that are looked up have a hex digit each.
    is_masked = wide == "int8" and "int" in small_type(dtype)[0]
    width, within = (_HALFWORD, 1) if _core.type_bits(wide) > 8 else (8 if is_masked else 4, 2)
    end = within + int(math.log2(width // math.gcd(width, bits)))
    slots[:end] = slots[within:end] + slots[:within]
    handle = _core.Layout.of_digits(tile.shape, tile.thread_digits, slots)
    assert handle is not None
    return Layout(handle)


def repack(values: Any, dtype: Any, layout: Layout) -> Any:
    """As `pack` for a matrix, in tiles: uint8 of (tiles down, tiles across, a tile's bytes).

    A tile has the layout's shape, and holds each thread's slots in turn. Zeros fill the last ones.
    """
    matrix, bits = on_host(values), small_type(dtype)[1]
    if not isinstance(layout, Layout) or len(layout.shape) != 2 or matrix.ndim != 2:
        raise ArgumentError("repack takes a matrix, and a layout of smalti.layout with two axes")
    (height, width), size = layout.shape, layout.threads * layout.slots
    rows, columns = np.array([layout.index(*divmod(at, layout.slots)) for at in range(size)]).T
    if size * bits % 8 or rows.max() >= height or columns.max() >= width:
        raise ArgumentError("repack: the layout must fill whole bytes, and leave no slot empty")
    down, across = -(-matrix.shape[0] // height), -(-matrix.shape[1] // width)
    places = rows, np.arange(across)[:, None] * width + columns
    tiles = np.empty((down, across, size * bits // 8), np.uint8)
    for number, row_of_tiles in enumerate(tiles):
        band = matrix[number * height :][:height]
        padding = (0, height - len(band)), (0, across * width - band.shape[1])
        row_of_tiles[:] = pack(np.pad(band, padding)[places], dtype)
    return like_tensor(values, tiles)
