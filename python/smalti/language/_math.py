"""Functions of scalars. Integer functions of Python numbers give Python numbers."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from smalti import _core
from smalti._errors import refusal
from smalti.language._trace import current_or_none, unsupported
from smalti.language._values import (
    Lanewise,
    Value,
    apply,
    divide,
    is_number,
    joined,
    lanes_of,
    lanewise,
    node_of,
    power,
    read_now,
    split_type,
)
from smalti.language._values import cast as _cast
from smalti.language._values import dtype as dtype_of


def _function(op: str) -> Callable[..., Value]:
    def function(*operands: Any) -> Value:
        return apply(op, *operands)

    function.__name__ = function.__qualname__ = op
    return function


def _rounding(op: str) -> Callable[[Any], Value]:
    def function(x: Any) -> Value:
        value = read_now(node_of(x))
        return apply(op, value) if value.dtype.is_float() else value

    function.__name__ = function.__qualname__ = op
    return function


exp, exp2, exp10, expm1 = map(_function, ("exp", "exp2", "exp10", "expm1"))
log, log2, log10, log1p = map(_function, ("log", "log2", "log10", "log1p"))
sqrt, rsqrt, erf = map(_function, ("sqrt", "rsqrt", "erf"))
sin, cos, tan, sinh, cosh, tanh = map(_function, ("sin", "cos", "tan", "sinh", "cosh", "tanh"))
asin, acos, atan, atan2 = map(_function, ("asin", "acos", "atan", "atan2"))
copysign, fma, isnan, isinf = map(_function, ("copysign", "fma", "isnan", "isinf"))
popcount, clz = map(_function, ("popcount", "clz"))
floor, ceil, trunc, nearbyint = map(_rounding, ("floor", "ceil", "trunc", "rint"))

bitwise_and, bitwise_or, bitwise_xor = operator.and_, operator.or_, operator.xor
bitwise_not, shift_left, shift_right = operator.invert, operator.lshift, operator.rshift
floordiv, floormod = operator.floordiv, operator.mod


def _are_numbers(*values: Any) -> bool:
    return all(is_number(value) for value in values)


def round(x: Any, rounding_mode: str = "ties-to-even") -> Value:
    modes = {"ties-to-even": "rint", "ties-away-from-zero": "round"}
    if rounding_mode not in modes:
        raise refusal(f"there is no rounding mode {rounding_mode!r}", f"Use {' or '.join(modes)}.")
    return _rounding(modes[rounding_mode])(x)


def abs(x: Any) -> Any:
    return builtins.abs(x) if is_number(x) else apply("abs", x)


def _extreme(op: str, python: Callable[..., Any], values: Sequence[Any]) -> Any:
    if _are_numbers(*values) and all(value == value for value in values):
        return python(values)
    return functools.reduce(lambda a, b: apply(op, a, b), values)


def min(a: Any, b: Any, *more: Any) -> Any:
    """Of a NaN and a number, the number."""
    return _extreme("min", builtins.min, (a, b, *more))


def max(a: Any, b: Any, *more: Any) -> Any:
    """Of a NaN and a number, the number."""
    return _extreme("max", builtins.max, (a, b, *more))


def clamp(dst: Any, min_val: Any, max_val: Any) -> Any:
    """As NumPy's `clip`: a NaN in any of the three gives NaN."""
    if any(isinstance(each, Lanewise) for each in (dst, min_val, max_val)):
        return lanewise(clamp, dst, min_val, max_val)
    result = min(max(dst, min_val), max_val)
    for each in (max_val, min_val, dst):
        if isinstance(each, Value) and each.dtype.is_float():
            result = apply("select", isnan(each), each, result)
        elif is_number(each) and each != each:
            result = result + each
    return result


def pow(x: Any, y: Any) -> Value:
    return power(x, y)


def sigmoid(x: Any) -> Value:
    value = Value(node_of(x))
    if value.dtype == "float64" or not value.dtype.is_float():
        return 1 / (1 + exp(-value))
    return (1 / (1 + exp(-value.astype("float32")))).astype(value.dtype)


def isfinite(x: Any) -> Value:
    return apply("not", isnan(x) | isinf(x))


def hypot(x: Any, y: Any) -> Value:
    dtype = (sqrt(x) + sqrt(y)).dtype
    x, y = abs(_cast(x, "float64")), abs(_cast(y, "float64"))
    large, small = max(x, y), min(x, y)
    ratio = small / large
    finite = if_then_else((small == 0) | isnan(x + y), x + y, large * sqrt(1 + ratio * ratio))
    return if_then_else(isinf(large), large, finite).astype(dtype)  # type: ignore[no-any-return]


def ceildiv(a: Any, b: Any) -> Any:
    """`a / b` rounded up."""
    if isinstance(a, Lanewise) or isinstance(b, Lanewise):
        return lanewise(ceildiv, a, b)
    if not isinstance(a, Value) and not isinstance(b, Value):  # Numbers, arrays or tensors.
        return a // b + (a % b != 0)
    quotient = divide("div", a, b)
    trace = current_or_none()
    # A size or a grid is worked out on the host, in 64 bits.
    is_size = quotient.dtype in ("int32", "int64") and not (trace and trace.builder.in_kernel)
    if is_size and (node_of(b).value or 0) > 0:
        return (a + (b - 1)) // b
    return read_now(_core.ceiling_quotient(node_of(a), node_of(b)))


def next_power_of_2(x: int) -> int:
    """The least power of two that is not below the Python integer `x`."""
    return 1 << builtins.max(operator.index(x) - 1, 0).bit_length()


def align_up(x: Any, y: Any) -> Any:
    return ceildiv(x, y) * y


def truncdiv(a: Any, b: Any) -> Value:
    """Division that rounds towards zero, as in C."""
    return divide("truncdiv", a, b)


def truncmod(a: Any, b: Any) -> Value:
    """A remainder with the sign of `a`, as in C."""
    return divide("truncmod", a, b)


def div(a: Any, b: Any) -> Value:
    """C's division: true for floats, towards zero for integers."""
    quotient = divide("div", a, b)
    return quotient if quotient.dtype.is_float() else truncdiv(a, b)


def if_then_else(cond: Any, t: Any, f: Any) -> Any:
    """Evaluates only the side that it chooses."""
    if _are_numbers(cond, t, f):
        return t if cond else f
    return apply("select", cond, t, f)


def And(a: Any, b: Any, *more: Any) -> Value:
    return functools.reduce(_function("and"), more, apply("and", a, b))


def Or(a: Any, b: Any, *more: Any) -> Value:
    return functools.reduce(_function("or"), more, apply("or", a, b))


def Not(a: Any) -> Value:
    return apply("not", a)


def cast(
    value: Any, dtype: Any, round: str | None = None, sat: bool = True, rbits: Any = None
) -> Value:
    """Rounds to nearest even between floats, and truncates to an integer. float8 saturates."""
    if round not in (None, "", "rn") or not sat or rbits is not None:
        raise unsupported("a cast that does not round to nearest and saturate")
    return _cast(value, dtype)


def Cast(dtype: Any, value: Any) -> Value:
    return _cast(value, dtype)


def reinterpret(value: Any, dtype: Any) -> Value:
    """The same bits as another type of the same width. The type may also come first."""
    if isinstance(value, str):
        value, dtype = dtype, value
    if dtype == "handle":  # The null pointer that T.attr takes and ignores.
        return Value(node_of(value))
    if isinstance(value, Lanewise) or split_type(dtype)[1] > 1:
        return reinterpret_lanes(value, dtype)  # type: ignore[no-any-return]
    return read_now(_core.reinterpret(dtype_of(dtype), node_of(value)))


def reinterpret_lanes(value: Any, dtype: Any) -> Any:
    """The first lane has the least significant bits."""
    lanes, (element, count) = lanes_of(value), split_type(dtype)
    before, after = lanes[0].dtype.bits, element.bits
    if before * len(lanes) != after * count:
        raise refusal(f"{before * len(lanes)} bits cannot be read as a {dtype_of(dtype)}")
    word = f"uint{builtins.max(before, after, 32)}"
    codes = [_cast(reinterpret(each, f"uint{before}"), word) for each in lanes]
    parts: list[Any] = []
    for first in range(0, after * count, after):
        held = codes[first // before : ceildiv(first + after, before)]
        whole = sum((each << place * before for place, each in enumerate(held[1:], 1)), held[0])
        parts.append(reinterpret(_cast(whole >> first % before, f"uint{after}"), element))
    return joined(parts)


def infinity(dtype: Any) -> Value:
    highest = Value(_core.extreme(dtype_of(dtype), True))
    if not highest.dtype.is_float() or not isinf(highest):
        raise refusal(f"{dtype_of(dtype)} has no infinity", "Use T.max_value or T.min_value.")
    return highest


def max_value(dtype: Any) -> Value:
    """The greatest finite value."""
    highest = Value(_core.extreme(dtype_of(dtype), True))
    if not highest.dtype.is_float() or not isinf(highest):
        return highest
    bits = f"uint{highest.dtype.bits}"
    return reinterpret((reinterpret(highest, bits) - 1).astype(bits), dtype)


def min_value(dtype: Any) -> Value:
    """The least finite value."""
    lowest = Value(_core.extreme(dtype_of(dtype), False))
    return -max_value(dtype) if lowest.dtype.is_float() and isinf(lowest) else lowest


def index_to_coordinates(index: Any, shape: Sequence[Any]) -> list[Any]:
    """The place of a flat row-major index in `shape`."""
    coordinates = []
    for size in reversed(shape):
        coordinates.append(index % size)
        index = index // size
    return coordinates[::-1]


def _in_float64(function: Callable[[Value], Value]) -> Callable[[Any], Value]:
    """For a formula that would lose digits in the argument's own type."""
    return lambda x: _cast(function(_cast(x, "float64")), sqrt(x).dtype)


#: Beyond this, adding 1 to a square changes nothing, and squaring or doubling may overflow.
_HUGE = 2.0**28


def _asinh(x: Value) -> Value:
    size = abs(x)
    near = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return copysign(if_then_else(size > _HUGE, log(size) + math.log(2), near), x)


def _acosh(x: Value) -> Value:
    above = x - 1
    near = log1p(above + sqrt(above) * sqrt(x + 1))
    return if_then_else(x > _HUGE, log(x) + math.log(2), near)  # type: ignore[no-any-return]


asinh, acosh = _in_float64(_asinh), _in_float64(_acosh)
atanh = _in_float64(lambda x: (log1p(x) - log1p(-x)) / 2)


def ldexp(x: Any, exponent: Any) -> Value:
    # In three factors, since one power of two may overflow where the product does not.
    whole = _cast(min(max(_cast(exponent, "float64"), -3000), 3000), "int32")
    third = truncdiv(whole, 3)
    factor, rest = (exp2(_cast(each, "float64")) for each in (third, whole - 2 * third))
    return _in_float64(lambda wide: wide * factor * factor * rest)(x)


def first_set_bit(value: Any) -> Value:
    """The place of the lowest set bit, counted from 1; or 0 if there is none."""
    bits = _cast(value, f"uint{builtins.max(dtype_of(node_of(value).dtype).bits, 32)}")
    return _cast(if_then_else(bits == 0, 0, popcount(bits ^ (bits - 1))), "int32")


def likely(condition: Any) -> Any:
    return condition
