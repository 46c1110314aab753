"""Arithmetic with a stated rounding mode, and the neighbours of a float.

A directed float32 result comes from the float64 one, and from what that one lost.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from smalti._errors import refusal
from smalti.language import _math
from smalti.language._math import if_then_else, reinterpret
from smalti.language._trace import builder, current, unsupported
from smalti.language._values import Lanewise, Value, cast, lanewise, node_of


def _named(value: Any) -> Value:
    return Value(builder().let("exact", node_of(value)))


def nextafter(x1: Any, x2: Any) -> Value:
    """The float of the type of `x1` that follows it towards `x2`."""
    x = _named(x1)
    if not x.dtype.is_float() or x.dtype.bits < 16:
        raise refusal(f"T.nextafter takes floats of 16 bits or more, and not {x.dtype}")
    toward, bits = _named(cast(x2, x.dtype)), f"uint{x.dtype.bits}"
    code = reinterpret(x, bits) + cast(if_then_else((x < toward) == (x > 0), 1, -1), bits)
    least = _math.copysign(reinterpret(cast(1, bits), x.dtype), toward)
    moved = if_then_else(x == 0, least, reinterpret(code, x.dtype))
    is_nan = _math.isnan(x) | _math.isnan(toward)
    return _named(if_then_else(is_nan, x + toward, if_then_else(x == toward, toward, moved)))


def _directed(mode: str, wide: Value, lost: Any = 0) -> Value:
    """`wide + lost` as a float32."""
    wide = _named(wide)
    nearest = _named(cast(wide, "float32"))
    above = _named(wide - nearest + lost)
    is_wrong = {"ru": above > 0, "rd": above < 0, "rz": above * _math.copysign(1.0, wide) < 0}[mode]
    toward = {"ru": float("inf"), "rd": float("-inf"), "rz": 0.0}[mode]
    return _named(if_then_else(is_wrong, nextafter(nearest, toward), nearest))


def _sum(mode: str, a: Value, b: Value) -> Value:
    if mode == "rd":  # An exact zero is negative in this mode alone.
        return -_sum("ru", -a, -b)
    a, b = _named(a), _named(b)
    total = _named(a + b)
    part = _named(total - a)
    return _directed(mode, total, (a - (total - part)) + (b - part))


def _operation(
    name: str,
    arity: int,
    nearest: Callable[..., Any],
    directed: Callable[..., Value] | None = None,
    is_exact: bool = False,
) -> Callable[..., Any]:
    """`is_exact` is for those that fast maths would make approximate."""

    def rounded(*operands: Any, rounding_mode: str = "rn") -> Any:
        mode = operands[arity] if len(operands) > arity else rounding_mode
        if any(isinstance(each, Lanewise) for each in operands):
            return lanewise(functools.partial(rounded, rounding_mode=mode), *operands[:arity])
        values = [Value(node_of(each)) for each in operands[:arity]]
        if is_exact:
            current().must_be_exact = True
        result = nearest(*values)
        if mode == "rn":
            return result
        if mode not in ("rz", "ru", "rd"):
            raise refusal(f"there is no rounding mode {mode!r}", "Use rn, rz, ru or rd.")
        if result.dtype != "float32":
            raise unsupported(f"rounding a {result.dtype} by {mode!r}", "Only a float32 can be.")
        wide = [cast(cast(each, "float32"), "float64") for each in values]
        return directed(mode, *wide) if directed else _directed(mode, nearest(*wide))

    rounded.__name__ = rounded.__qualname__ = name
    return rounded


def _alone(operation: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """As a whole multiply-add, which no native compiler fuses with the operations around it."""

    def fused(a: Value, b: Value) -> Value:
        kind = operation(a, b).dtype
        a, b = cast(a, kind), cast(b, kind)
        if operation is operator.mul:
            return _math.fma(a, b, cast(-0.0, kind))
        return _math.fma(b, cast(1 if operation is operator.add else -1, kind), a)

    return fused


ieee_add = _operation("ieee_add", 2, _alone(operator.add), _sum)
ieee_sub = _operation("ieee_sub", 2, _alone(operator.sub), lambda mode, a, b: _sum(mode, a, -b))
ieee_mul = _operation("ieee_mul", 2, _alone(operator.mul))
ieee_fdiv = _operation("ieee_fdiv", 2, operator.truediv, is_exact=True)
ieee_fmaf = _operation("ieee_fmaf", 3, _math.fma, lambda mode, a, b, c: _sum(mode, a * b, c))
ieee_frcp = _operation("ieee_frcp", 1, lambda x: 1 / x, is_exact=True)
ieee_fsqrt = _operation("ieee_fsqrt", 1, _math.sqrt, is_exact=True)


def fast_rcp(x: Any) -> Any:
    """`1 / x`, which is approximate under fast maths."""
    return 1 / (x if isinstance(x, Lanewise) else Value(node_of(x)))


def ieee_frsqrt(x: Any, rounding_mode: str = "rn") -> Value:
    if rounding_mode != "rn":
        raise unsupported(f"the rounding mode {rounding_mode!r}", 'This one takes only "rn".')
    return cast(_math.rsqrt(cast(x, "float64")), node_of(x).dtype)
