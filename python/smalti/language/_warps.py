"""Barriers, and the shuffles and votes of a warp."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from smalti._errors import refusal
from smalti.language._allocate import alloc_shared, alloc_var
from smalti.language._asynchronous import issue
from smalti.language._launch import flat_thread, get_thread_extents
from smalti.language._math import min, reinterpret
from smalti.language._trace import builder, current, unsupported
from smalti.language._values import Value, apply, cast, constant_int, node_of, nodes_of, store

_WARP = 32
_ALL_LANES = 0xFFFFFFFF


def sync_threads(barrier_id: Any = None, arrive_count: Any = None) -> None:
    """Waits for the threads that run this statement; or at a named barrier, for `arrive_count`."""
    # A plain barrier works on every target, but a kernel with mbarriers is for a GPU anyway.
    if arrive_count is None or (
        not current().has_mbarriers and node_of(arrive_count).value == builder().active_threads()
    ):
        builder().barrier(False)
    else:
        issue("bar.sync", barrier_id, arrive_count)


def named_barrier_arrive(barrier_id: Any, thread_count: Any) -> None:
    """Counts towards a named barrier without waiting."""
    issue("bar.arrive", barrier_id, thread_count)


def tvm_storage_sync(storage_scope: str, *barrier: Any) -> None:
    """T.sync_threads for "shared", T.sync_warp for "warp", and T.sync_grid for "global"."""
    if storage_scope in ("shared", "shared.dyn"):
        return sync_threads(*barrier)
    if storage_scope not in ("warp", "global"):
        raise refusal(f"there is no scope {storage_scope!r}", "Use shared, warp or global.")
    return sync_warp() if storage_scope == "warp" else sync_grid()


def sync_grid() -> None:
    """Waits for every block. It ends a launch, so the host runs the loops around it."""
    builder().grid_barrier()


def syncthreads_count(predicate: Any) -> Value:
    """Waits for the block's threads, and counts those in which the predicate holds."""
    count = alloc_shared(1, "int32")
    builder().fill(count._as_slice(), node_of(0))
    sync_threads()
    vote = cast(cast(predicate, "bool"), "int32")
    builder().atomic("add", count[0]._node, vote._node, "relaxed", False)
    sync_threads()
    total = Value(builder().let("count", count[0]._node))
    sync_threads()
    return total


def syncthreads_or(predicate: Any) -> Value:
    return cast(syncthreads_count(predicate) != 0, "int32")


def syncthreads_and(predicate: Any) -> Value:
    return cast(syncthreads_count(apply("not", predicate)) == 0, "int32")


def sync_warp(mask: Any = None) -> None:
    if mask is not None and cast(mask, "uint32")._node.value != _ALL_LANES:
        raise unsupported("waiting for only some lanes", "Call T.sync_warp() in the whole warp.")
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


def _in_tvm_order(mode: str) -> Callable[..., Value]:
    def shuffle(mask: Any, value: Any, lane: Any, width: int, warp_size: int) -> Value:
        return _exchange(mode, value, lane, width, mask)

    return shuffle


tvm_warp_shuffle, tvm_warp_shuffle_up, tvm_warp_shuffle_down = map(
    _in_tvm_order, ("index", "up", "down")
)


def ballot_sync(predicate: Any, mask: Any = _ALL_LANES) -> Value:
    """A uint64 with a bit for each lane of `mask` in which the predicate holds."""
    return cast(_exchange("ballot", predicate, 0, _WARP, mask), "uint64")


def ballot(predicate: Any) -> Value:
    return ballot_sync(predicate)


def any_sync(predicate: Any, mask: Any = _ALL_LANES) -> Value:
    return cast(ballot_sync(predicate, mask) != 0, "int32")


def all_sync(predicate: Any, mask: Any = _ALL_LANES) -> Value:
    return cast(ballot_sync(apply("not", predicate), mask) == 0, "int32")


def match_any_sync(value: Any, mask: Any = _ALL_LANES) -> Value:
    """A uint32 with a bit for each lane of `mask` whose value has the same bits as this lane's."""
    own = Value(builder().let("own", node_of(value)))
    code = reinterpret(own, f"uint{own.dtype.bits}") if own.dtype.is_float() else own
    alike = Value(alloc_var("uint32", cast(mask, "uint32"))._node)
    start, stop, step = nodes_of((0, own.dtype.bits, 1))
    bit = Value(builder().begin_loop("bit", start, stop, step, "serial", 0))
    is_set = (cast(code, "uint64") >> bit & 1) != 0
    votes = _exchange("ballot", is_set, 0, _WARP, mask)
    store(alike, alike & apply("select", is_set, votes, ~votes))
    builder().end()
    return alike


def match_all_sync(value: Any, mask: Any = _ALL_LANES) -> Value:
    """`mask` if all its lanes have the same value, and else 0."""
    members = cast(mask, "uint32")
    return apply("select", match_any_sync(value, mask) == members, members, 0)


def activemask() -> Value:
    """The lanes that the warp has. It is defined only where all of them must be together."""
    if len(current().blocks) > 1:
        raise refusal(
            "which lanes run together in a loop or a branch is not defined",
            "Call T.ballot on the condition before it.",
        )
    lanes = min(math.prod(get_thread_extents()) - flat_thread() // _WARP * _WARP, _WARP)
    return (cast(1, "uint64") << lanes) - 1  # type: ignore[no-any-return]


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
