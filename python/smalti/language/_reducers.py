"""Reducers, and TVM's reduction across threads."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from smalti import _core
from smalti._errors import refusal
from smalti.language import _launch, _tiles, _warps
from smalti.language._allocate import alloc_shared, alloc_var
from smalti.language._buffers import Buffer, buffer_of, first_element, slice_of
from smalti.language._functions import shape_tuple
from smalti.language._loops import Annotations
from smalti.language._trace import builder, current, unsupported
from smalti.language._values import Value, apply, cast, element_of, node_of, nodes_of, store
from smalti.language._values import dtype as dtype_of

_WARP = 32
_OPERATORS = {"sum": "add", **{op: op for op in ("max", "min", "bitand", "bitor", "bitxor")}}


def alloc_reducer(
    shape: Any, dtype: Any, op: str = "sum", replication: str | None = None
) -> Buffer:
    """A fragment into which many iterations of a T.Parallel loop may merge values."""
    if op not in _OPERATORS:
        raise refusal(f"there is no reducer {op!r}", f"Use {', '.join(_OPERATORS)}.")
    trace, sizes = current(), nodes_of(shape_tuple(shape))
    handle = trace.builder.reducer(trace.name("reducer"), dtype_of(dtype), sizes, _OPERATORS[op])
    trace.reducers[handle.id] = _OPERATORS[op]
    return Buffer(handle)


def _operator_of(reducer: Any) -> str:
    op = current().reducers.get(buffer_of(reducer, "a reducer's operation")._handle.id)
    if op is None:
        raise refusal(f"{reducer} is not a reducer", "Allocate it with T.alloc_reducer.")
    return op


def reducer_init(reducer: Any, init: Any = None) -> None:
    """Starts each element at `init`, or else at the operator's identity."""
    op = _operator_of(reducer)
    if init is None and op in ("min", "max"):
        init = Value(_core.extreme(reducer.dtype, op == "min"))
    _tiles.fill(reducer, (-1 if op == "bitand" else 0) if init is None else init)


def reducer_update(target: Any, value: Any) -> None:
    """Merges `value` into an element, written as `reducer[indices]`."""
    if element_of(target) is None:
        raise refusal("T.reducer_update takes an element of a reducer, as in reducer[i]")
    element = Value(first_element(target, "T.reducer_update"))
    op = _operator_of(Buffer(slice_of(target, "T.reducer_update").buffer))
    store(element, apply(op, element, cast(value, element.dtype)))


def finalize_reducer(
    reducer: Any, dst: Any = None, batch: int = 1, annotations: Annotations = None
) -> None:
    """Copies the result to `dst`. Without one, the reducer itself holds it."""
    _operator_of(reducer)
    _tiles.copy(reducer, reducer if dst is None else dst)


class _Combiner(NamedTuple):
    merge: Callable[[Value, Value], Any]


def comm_reducer(combiner: Callable[[Value, Value], Any], identity: Sequence[Any]) -> _Combiner:
    """How T.tvm_thread_allreduce merges two values."""
    return _Combiner(combiner)


@contextlib.contextmanager
def attr(node: Any, attr_key: str, value: Any) -> Iterator[None]:
    """`with T.attr(T.comm_reducer(...), "reduce_scope", ...)` sets the merge for its body.

    Under "async_scope", copies are complete where their loops end, which is within what it allows.
    """
    if attr_key == "async_scope":
        yield
        return
    if attr_key != "reduce_scope" or not isinstance(node, _Combiner):
        raise unsupported(f"the attribute {attr_key!r}", "Only reduce_scope and async_scope are.")
    trace = current()
    outer, trace.thread_merge = trace.thread_merge, node.merge
    yield
    trace.thread_merge = outer


def _thread_axis(binding: Any) -> int:
    index = builder().expand(node_of(binding))
    for axis in range(3):
        if index.same(_launch.get_thread_binding(axis)._node):
            return axis
    raise refusal(f"T.tvm_thread_allreduce reduces over thread indices, and {binding} is none")


def _merge_in_shared(merge: Callable[..., Any], value: Value, step: int, count: int) -> Value:
    """Over the `count` threads that lie `step` apart."""
    thread = _launch.flat_thread()
    values = alloc_shared(math.prod(_launch.get_thread_extents()), value.dtype)
    values[thread] = value
    builder().barrier(False)
    first = thread - thread // step % count * step
    total = Value(alloc_var(value.dtype, values[first])._node)
    peer = Value(builder().begin_loop("peer", node_of(1), node_of(count), node_of(1), "serial", 0))
    store(total, merge(total, values[first + peer * step]))
    builder().end()
    builder().barrier(False)
    return total


def tvm_thread_allreduce(
    count: Any, value: Any, condition: Any, result: Any, *threads: Any, dtype: Any = None
) -> None:
    """Merges `value` over the threads that differ in the given indices, and stores it in each."""
    merge = current().thread_merge
    if merge is None or int(count) != 1 or node_of(condition).value != 1:
        raise unsupported(
            "this form of T.tvm_thread_allreduce",
            'Reduce one value, with the condition True, inside T.attr(..., "reduce_scope", ...).',
        )
    extents = _launch.get_thread_extents()
    total = Value(builder().let("partial", node_of(value)))
    for axis in {_thread_axis(each) for each in threads}:
        step, left = math.prod(extents[:axis]), extents[axis]
        can_shuffle = _WARP % step == 0 and math.prod(extents) % _WARP == 0
        while can_shuffle and step < _WARP and left % 2 == 0:
            merged = cast(merge(total, _warps.shfl_xor(total, step)), total.dtype)
            total = Value(builder().let("partial", merged._node))
            step, left = step * 2, left // 2
        if left > 1:
            total = _merge_in_shared(merge, total, step, left)
    store(Value(first_element(result, "T.tvm_thread_allreduce")), total)
