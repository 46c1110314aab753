"""Scalar functions that stand for one instruction in TileLang, and T.call_intrin."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from smalti._errors import refusal
from smalti.language import _math
from smalti.language._buffers import snapshot
from smalti.language._values import Lanewise, Value, apply, cast, lanewise


def _or_nan(a: Any, b: Any, result: Any) -> Any:
    return apply("select", _math.isnan(a), a, apply("select", _math.isnan(b), b, result))


def clamp_symmetric(x: Any, limit: Any) -> Any:
    """`x` within ±`limit`, or NaN if either is."""
    if isinstance(x, Lanewise):
        return lanewise(clamp_symmetric, x, limit)
    limit = cast(limit, x.dtype)
    return _or_nan(x, limit, _math.copysign(_math.min(abs(x), abs(limit)), x))


def nth_set_bit(mask: Any, base: Any, offset: Any) -> Value:
    """The place of the `offset`-th set bit from bit `base` on, downwards if `offset` is negative;
    with 0, `base` if that bit is set. All ones if there is no such bit."""
    bits, base, offset = cast(mask, "uint32"), cast(base, "int32"), cast(offset, "int32")
    ones = cast(0xFFFFFFFF, "uint32")
    upwards = bits & ones << base
    span = apply("select", offset < 0, bits & ones >> 31 - base, upwards)
    count = cast(_math.popcount(span), "int32")
    # Counted from the span's lowest bit.
    rank = snapshot("rank", apply("select", offset < 0, count + offset, offset - 1))
    place: Any = cast(0, "int32")
    for step in (16, 8, 4, 2, 1):
        below = cast(_math.popcount(span & ~(ones << place + step)), "int32")
        place = snapshot("place", apply("select", below <= rank, place + step, place))
    is_found = apply("select", offset == 0, (bits >> base & 1) != 0, (rank >= 0) & (rank < count))
    return apply(
        "select", is_found, cast(apply("select", offset == 0, base, place), "uint32"), ones
    )


def _pack_halves(low: Any, high: Any) -> Value:
    low, high = (cast(_math.reinterpret(each, "uint16"), "uint32") for each in (low, high))
    return low | high << 16  # type: ignore[no-any-return]


_INTRINSICS: dict[str, Callable[..., Any]] = {
    "tl.max_nan": lambda a, b: _or_nan(a, b, _math.max(a, b)),
    "tl.min_nan": lambda a, b: _or_nan(a, b, _math.min(a, b)),
    "tl.pack_b16": _pack_halves,
}


class Op(str):
    """The name of one of TVM's operators."""

    @staticmethod
    def get(op_name: str) -> Op:
        return Op(op_name)


def call_intrin(dtype: Any, func_name: str, *args: Any) -> Value:
    """One of the few operators that TileLang has no function for."""
    if func_name not in _INTRINSICS:
        raise refusal(
            f"the intrinsic {func_name} is not supported",
            f"T.call_intrin takes {', '.join(_INTRINSICS)}. Others have functions in T.",
        )
    return cast(_INTRINSICS[func_name](*args), dtype)
