"""Barriers, and the shuffles and votes of a warp."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from smalti.language._trace import builder, unsupported
from smalti.language._values import Value, apply, cast, constant_int, node_of

_WARP = 32
_ALL_LANES = 0xFFFFFFFF


def sync_threads(barrier_id: Any = None, arrive_count: Any = None) -> None:
    """Waits for every thread of the block, or of the enclosing T.ws."""
    if barrier_id is not None:
        raise unsupported("a named barrier")
    builder().barrier(False)


def sync_warp(mask: Any = None) -> None:
    builder().barrier(True)


def _exchange(mode: str, value: Any, lane: Any, width: Any, mask: Any) -> Value:
    lanes = constant_int(width, "a shuffle's width")
    return Value(builder().exchange(mode, node_of(value), node_of(lane), lanes, node_of(mask)))


def shfl_sync(value: Any, srcLane: Any, width: int = _WARP, mask: Any = _ALL_LANES) -> Value:
    """The value of lane `srcLane`, within each group of `width` lanes."""
    return _exchange("index", value, srcLane, width, mask)


def shfl_xor(value: Any, delta: Any, width: int = _WARP, mask: Any = _ALL_LANES) -> Value:
    return _exchange("xor", value, delta, width, mask)


def shfl_up(value: Any, delta: Any, width: int = _WARP, mask: Any = _ALL_LANES) -> Value:
    return _exchange("up", value, delta, width, mask)


def shfl_down(value: Any, delta: Any, width: int = _WARP, mask: Any = _ALL_LANES) -> Value:
    return _exchange("down", value, delta, width, mask)


def ballot_sync(predicate: Any, mask: Any = _ALL_LANES) -> Value:
    """A uint64 with a bit for each lane of `mask` in which the predicate holds."""
    return cast(_exchange("ballot", predicate, 0, _WARP, mask), "uint64")


def ballot(predicate: Any) -> Value:
    return ballot_sync(predicate)


def any_sync(predicate: Any, mask: Any = _ALL_LANES) -> Value:
    return cast(ballot_sync(predicate, mask) != 0, "int32")


def all_sync(predicate: Any, mask: Any = _ALL_LANES) -> Value:
    return cast(ballot_sync(apply("not", predicate), mask) == 0, "int32")


def butterfly(merge: Callable[[Value, Value], Any], value: Any, lanes: int = _WARP) -> Value:
    """Merges the values of each group of `lanes` lanes, and gives the result to all of them."""
    result = Value(builder().let("partial", node_of(value)))
    while lanes > 1:
        lanes //= 2
        merged = cast(merge(result, shfl_xor(result, lanes)), result.dtype)
        result = Value(builder().let("partial", merged._node))
    return result


def _warp_reduction(op: str, name: str) -> Callable[[Any], Value]:
    def function(value: Any) -> Value:
        """Reduces over the warp, and gives the result to every lane."""
        return butterfly(lambda a, b: apply(op, a, b), value)

    function.__name__ = function.__qualname__ = f"warp_reduce_{name}"
    return function


warp_reduce_sum = _warp_reduction("add", "sum")
warp_reduce_max = _warp_reduction("max", "max")
warp_reduce_min = _warp_reduction("min", "min")
warp_reduce_bitand = _warp_reduction("bitand", "bitand")
warp_reduce_bitor = _warp_reduction("bitor", "bitor")
