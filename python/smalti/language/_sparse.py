"""Products with a matrix that has two nonzeros in each four of a row, or one in two at 32 bits.

Four bits of the metadata describe a group, from the least significant on. They hold the places of
its two kept 16-bit or 8-bit elements, the first in the low two bits; at 32 bits, of the two halves.
"""

from __future__ import annotations

from typing import Any

from smalti.language import _tiles
from smalti.language._buffers import slice_of
from smalti.language._loops import Annotations
from smalti.language._values import constant_flag
from smalti.language._values import dtype as dtype_of

_GROUP_BITS = 4


def group_of(dtype: Any) -> tuple[int, int]:
    """How many elements of a group are kept, and how many it has."""
    return (1, 2) if dtype_of(dtype).bits == 32 else (2, 4)


def get_e_factor(a_dtype: Any, meta_dtype: Any) -> int:
    """The elements of a dense row that one element of the metadata describes."""
    return dtype_of(meta_dtype).bits // _GROUP_BITS * group_of(a_dtype)[1]


def gemm_sp(
    A_sparse: Any,
    E: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: _tiles.GemmWarpPolicy = _tiles.GemmWarpPolicy.Square,
    clear_accum: Any = False,
    k_pack: int = 1,
    wg_wait: int = 0,
    annotations: Annotations = None,
) -> None:
    """`C += A @ B`, where `A_sparse` holds the kept half of A, and `E` their places."""
    metadata = slice_of(E, "T.gemm_sp"), constant_flag(transpose_E, "a transpose")
    _tiles.multiply(
        (A_sparse, B, C), (transpose_A, transpose_B), policy, clear_accum, False, metadata
    )
