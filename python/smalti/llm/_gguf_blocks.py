"""GGUF's block formats, as codes and scales. No value is rounded on the way."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smalti.llm._packed import mxfp4_parts
from smalti.quant._codes import Bytes, pack_rows
from smalti.quant._formats import format_of
from smalti.quant._parts import Parts

# Each reader takes an array of (rows, blocks, bytes).


def _half(blocks: Bytes, at: int) -> NDArray[np.float16]:
    return blocks[..., at : at + 2].view(np.float16)[..., 0]


def _fields(data: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` of bytes holds that many codes in its lowest bits, then as many in the next."""
    runs = data.reshape(len(data), -1, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    codes: Bytes = (runs >> shifts) & ((1 << bits) - 1)
    return codes.reshape(len(data), -1)


def _parts(codes: Bytes, bits: int, group: int, scales: NDArray[Any], **more: Any) -> Parts:
    stated = format_of(f"uint{bits}", group, "float16", False, None, None)
    return Parts(stated, codes.shape[1], pack_rows(codes, bits), scales, **more)


def _q4_0(blocks: Bytes) -> Parts:
    return _parts(_fields(blocks[..., 2:], 4, 16), 4, 32, _half(blocks, 0))


def _q5_0(blocks: Bytes) -> Parts:
    codes = _fields(blocks[..., 6:], 4, 16) | _fields(blocks[..., 2:6], 1, 1) << 4
    return _parts(codes, 5, 32, _half(blocks, 0))


def _q8_0(blocks: Bytes) -> Parts:
    return _parts((blocks[..., 2:] ^ 128).reshape(len(blocks), -1), 8, 32, _half(blocks, 0))


def _with_minimums(blocks: Bytes, codes: Bytes, bits: int, scales: Any, minimums: Any) -> Parts:
    return _parts(
        codes,
        bits,
        32,
        scales.reshape(len(blocks), -1),
        minimums=minimums.reshape(len(blocks), -1),
        block_scales=_half(blocks, 0),
        block_minimums=_half(blocks, 2),
    )


def _q4_1(blocks: Bytes) -> Parts:
    ones = np.ones(blocks.shape[:2], np.int8)
    return _with_minimums(blocks, _fields(blocks[..., 4:], 4, 16), 4, ones, -ones)


def _q5_1(blocks: Bytes) -> Parts:
    ones = np.ones(blocks.shape[:2], np.int8)
    codes = _fields(blocks[..., 8:], 4, 16) | _fields(blocks[..., 4:8], 1, 1) << 4
    return _with_minimums(blocks, codes, 5, ones, -ones)


def _six_bit_pairs(blocks: Bytes) -> tuple[Bytes, Bytes]:
    """The last four scales and minimums have a nibble each, and their top bits above the first."""
    scales, minimums, nibbles = blocks[..., 4:8], blocks[..., 8:12], blocks[..., 12:16]
    return (
        np.concatenate([scales & 63, nibbles & 15 | scales >> 6 << 4], axis=-1),
        np.concatenate([minimums & 63, nibbles >> 4 | minimums >> 6 << 4], axis=-1),
    )


def _q2_k(blocks: Bytes) -> Parts:
    pairs = blocks[..., :16].reshape(len(blocks), -1)
    of_blocks = {"block_scales": _half(blocks, 80), "block_minimums": _half(blocks, 82)}
    return _parts(
        _fields(blocks[..., 16:80], 2, 32), 2, 16, pairs & 15, minimums=pairs >> 4, **of_blocks
    )


def _q3_k(blocks: Bytes) -> Parts:
    codes = _fields(blocks[..., 32:96], 2, 32) | _fields(blocks[..., :32], 1, 32) << 2
    scales = _fields(blocks[..., 96:104], 4, 8) | _fields(blocks[..., 104:108], 2, 4) << 4
    return _parts(codes, 3, 16, scales.view(np.int8) - 32, block_scales=_half(blocks, 108))


def _q4_k(blocks: Bytes) -> Parts:
    return _with_minimums(blocks, _fields(blocks[..., 16:], 4, 32), 4, *_six_bit_pairs(blocks))


def _q5_k(blocks: Bytes) -> Parts:
    codes = _fields(blocks[..., 48:], 4, 32) | _fields(blocks[..., 16:48], 1, 32) << 4
    return _with_minimums(blocks, codes, 5, *_six_bit_pairs(blocks))


def _q6_k(blocks: Bytes) -> Parts:
    codes = _fields(blocks[..., :128], 4, 64) | _fields(blocks[..., 128:192], 2, 32) << 4
    scales = blocks[..., 192:208].view(np.int8).reshape(len(blocks), -1)
    return _parts(codes, 6, 16, scales, block_scales=_half(blocks, 208))


def _iq4_nl(blocks: Bytes) -> Parts:
    levels = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
    parts = _q4_0(blocks)
    return dataclasses.replace(parts, format=parts.format._replace(table=levels))


def _mxfp4(blocks: Bytes) -> Parts:
    return mxfp4_parts(pack_rows(_fields(blocks[..., 1:], 4, 16), 4), blocks[..., 0])


#: By the name of the type.
READERS: dict[str, Callable[[Bytes], Parts]] = {
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "MXFP4": _mxfp4,
}
