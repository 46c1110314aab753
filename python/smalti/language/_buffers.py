"""Tensors and tiles, their elements and slices, and pointers into them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from smalti import _core
from smalti._errors import refusal
from smalti.language._math import index_to_coordinates
from smalti.language._trace import builder, current, current_or_none, unsupported
from smalti.language._values import (
    Lanewise,
    Read,
    Ref,
    Unbound,
    Value,
    Vector,
    VectorVariable,
    each_lane,
    element_of,
    is_integer,
    lanes_of,
    lanewise,
    node_of,
    nodes_of,
    not_a_scalar,
    read_now,
    simplest,
    spread,
    store,
)
from smalti.language._values import dtype as dtype_of

_MAX_LANES = 64
_SCOPES = {"shared": "shared.dyn", "fragment": "local.fragment"}


class _NoScalar:
    """Says what is wrong where a whole tile meets a scalar operator."""

    def _refuse(self, *_: object) -> NoReturn:
        raise not_a_scalar(self)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _refuse
    __truediv__ = __rtruediv__ = __lt__ = __le__ = __gt__ = __ge__ = __iter__ = _refuse

    def __matmul__(self, _: object) -> NoReturn:
        raise unsupported("`@`", "Multiply tiles with T.gemm(a, b, c).")


class Buffer(_NoScalar):
    """A tensor or a tile. An index gives an element, and slices give a Region."""

    __module__ = "smalti.language"

    def __init__(self, handle: _core.Buffer) -> None:
        self._handle = handle
        self.name = handle.name
        self.dtype = dtype_of(handle.dtype)
        self.shape = [simplest(size) for size in handle.shape]

    @property
    def strides(self) -> list[Any]:
        return [simplest(stride) for stride in self._handle.strides]

    @property
    def data(self) -> _core.Buffer:
        """The buffer's memory, for T.Tensor to make a view of."""
        return self._handle

    def access_ptr(self, access_mask: str | int = "r", offset: Any = 0, extent: Any = None) -> Any:
        return access_ptr(self, offset=offset)

    def scope(self) -> str:
        return _SCOPES.get(self._handle.scope, self._handle.scope)

    def __repr__(self) -> str:
        return str(self._as_slice())

    def _indices(self, key: Any) -> list[Any]:
        indices = list(key) if isinstance(key, (tuple, list)) else [key]
        rank = len(self.shape)
        for position, index in enumerate(indices):
            if index is Ellipsis:
                indices[position : position + 1] = [slice(None)] * (rank - len(indices) + 1)
                break
        if len(indices) > rank:
            raise refusal(
                f"{self} has {rank} axes, and is indexed with {len(indices)}",
                "Give one index for each axis.",
            )
        return indices

    def __getitem__(self, key: Any) -> Any:
        indices, rank = self._indices(key), len(self.shape)
        if any(isinstance(index, Lanewise) for index in indices):
            return lanewise(lambda *index: self[index], *indices)
        if len(indices) == rank and not any(isinstance(index, slice) for index in indices):
            element = self._handle.element(nodes_of(indices))
            return Value(element) if self._handle.is_barrier else read_now(element)
        indices += [slice(None)] * (rank - len(indices))
        spans = [_span(index, size) for index, size in zip(indices, self.shape, strict=True)]
        origin, extents = zip(*spans, strict=True)
        return Region(_core.Slice.box(self._handle, nodes_of(origin), nodes_of(extents)))

    def __setitem__(self, key: Any, value: Any) -> None:
        indices = self._indices(key)
        if any(isinstance(index, Lanewise) for index in indices):
            for lane, *index in each_lane([value, *indices]):
                store(self[index], lane)
        else:
            assign(self[key], value)

    def _as_slice(self) -> _core.Slice:
        return _core.Slice.whole(self._handle)


class Region(Lanewise, _NoScalar):
    """A box of a buffer. It keeps the buffer's axes: an index leaves one of extent 1.

    In arithmetic, a short one along one axis is a vector.
    """

    __module__ = "smalti.language"

    def __init__(self, box: _core.Slice) -> None:
        self._box = box

    @property
    def buffer(self) -> Buffer:
        return Buffer(self._box.buffer)

    @property
    def dtype(self) -> dtype_of:
        return dtype_of(self._box.buffer.dtype)

    @property
    def shape(self) -> list[Any]:
        return [simplest(extent) for extent in self._box.extents]

    def __repr__(self) -> str:
        return f"a slice of {self._box}"

    def __getitem__(self, key: Any) -> NoReturn:
        raise unsupported("indexing a slice", f"Index {self.buffer.name} itself, all axes at once.")

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key]

    def _as_slice(self) -> _core.Slice:
        return self._box

    def _read_lanes(self) -> list[Value]:
        return read_lanes(*_run_of(self))


@dataclass(frozen=True, eq=False)
class Pointer:
    element: _core.Expr

    @property
    def buffer(self) -> Buffer:
        return Buffer(_core.Slice.point(self.element).buffer)


def access_ptr(
    base: Any,
    access_type: str | int = "r",
    *extents: Any,
    offset: Any = 0,
    extent: Any = None,
    ignore_last_ndim: int = 0,
) -> Pointer:
    """A pointer to the first element of `base`, moved on by `offset` elements."""
    if isinstance(base, _core.Buffer):
        base = Buffer(base)
    pointer = base if isinstance(base, Pointer) else Pointer(first_element(base, "T.access_ptr"))
    buffer, indices = pointer.buffer, [Value(each) for each in pointer.element.args]
    place: list[Any] = indices[: len(indices) - ignore_last_ndim] + [0] * ignore_last_ndim
    if node_of(offset).value != 0:
        if buffer._handle.id in current().addressed:
            raise unsupported(f"an offset from an element of {buffer.name}", "Index the element.")
        flat = sum(index * math.prod(buffer.shape[axis + 1 :]) for axis, index in enumerate(place))
        flat += offset
        inner = buffer.shape[1:]
        place = [flat // math.prod(inner), *index_to_coordinates(flat, inner)]
    return Pointer(buffer._handle.element(nodes_of(place)))


def _is_negative(value: Any) -> bool:
    known: Any = value._node.value if isinstance(value, Value) else value
    return is_integer(known) and known < 0


def _span(index: Any, size: Any) -> tuple[Any, Any]:
    """The origin and the extent on one axis."""
    if not isinstance(index, slice):
        return (index + size if _is_negative(index) else index), 1
    if index.step is not None and not (is_integer(index.step) and index.step == 1):
        raise unsupported("a slice with a step", "Gather the elements in a T.Parallel loop.")
    start = 0 if index.start is None else index.start
    stop = size if index.stop is None else index.stop
    # `-1:7` is a halo that starts before the tensor, and does not wrap.
    if _is_negative(start) and (index.stop is None or _is_negative(stop)):
        start = start + size
    if _is_negative(stop):
        stop = stop + size
    extent = stop - start
    if not isinstance(extent, Value):
        return start, extent
    trace = current_or_none()
    node = extent._node if trace is None else trace.builder.expand(extent._node)
    return start, simplest(node.simplified())


def slice_of(operand: Any, operation: str) -> _core.Slice:
    if isinstance(operand, (Buffer, Region)):
        return operand._as_slice()
    element = element_of(operand)
    if element is None:
        given = "a computed scalar" if isinstance(operand, Value) else type(operand).__name__
        raise refusal(f"{operation} needs a buffer, a slice or an element, and was given {given}")
    return _core.Slice.point(element)


def first_element(operand: Any, operation: str) -> _core.Expr:
    box = slice_of(operand, operation)
    return box.element(nodes_of([0] * len(box.long_extents)))


def element_at(box: _core.Slice, offsets: Sequence[Any]) -> Value:
    """The element at `offsets` on the box's last axes."""
    padded = [0] * (len(box.origin) - len(offsets)) + list(offsets)
    indices = [Value(origin) + offset for origin, offset in zip(box.origin, padded, strict=True)]
    return Value(box.buffer.element(nodes_of(indices)))


def buffer_of(operand: Any, operation: str) -> Buffer:
    if not isinstance(operand, Buffer):
        raise refusal(f"{operation} needs a whole buffer, and was given {operand!r}")
    return operand


def assign(target: Value | Region, value: Any) -> None:
    """Stores to an element. A slice is copied into, or filled."""
    if isinstance(target, Value):
        store(target, value)
    elif isinstance(value, (Buffer, Region)):
        builder().copy(value._as_slice(), target._box, "any", None)
    elif isinstance(value, Lanewise):
        _assign_lanes(target, value)
    else:
        builder().fill(target._box, node_of(value, "float64"))


def buffer_store(buffer: Any, value: Any, indices: Any) -> None:
    """`buffer[indices] = value`."""
    buffer[indices] = value


def _fixed_indices(indices: list[_core.Expr]) -> list[_core.Expr]:
    return [builder().let("index", index) if index.reads_memory else index for index in indices]


def fixed_element(element: _core.Expr) -> _core.Expr:
    """The same element, even if what its indices were read from changes."""
    if not any(index.reads_memory for index in element.args):
        return element
    return _core.Slice.point(element).buffer.element(_fixed_indices(element.args))


def snapshot(name: str, value: Any) -> Any:
    """What a scalar or a slice means now, whatever is stored later. Anything else is itself."""
    if isinstance(value, Region):
        box = value._box
        origin, extents = _fixed_indices(box.origin), _fixed_indices(box.extents)
        return Region(_core.Slice.box(box.buffer, origin, extents))
    if not isinstance(value, Value):
        return value._now() if isinstance(value, VectorVariable) else value
    node = value._node
    if isinstance(value, Unbound):
        return Value(node, value._element)
    if node.op in ("variable", "constant", "address"):
        return Value(node, value._element) if isinstance(value, (Read, Ref)) else value
    if node.op != "load":
        return Value(builder().let(name, node))
    element = fixed_element(node)
    if _core.Slice.point(element).buffer.is_barrier:
        return Value(element)
    return Value(builder().let(name, element), element)


# ---- Short slices as vectors, which move to and from memory in wide pieces.


def _registers(dtype: Any, count: int) -> Buffer:
    return Buffer(builder().allocate("lanes", dtype_of(dtype), "local", nodes_of([count])))


def _in_registers(lanes: Sequence[Any], dtype: Any) -> Buffer:
    held = _registers(dtype, len(lanes))
    for lane, value in enumerate(lanes):
        held[lane] = value
    return held


@contextlib.contextmanager
def _wide_loop(count: int, condition: Any = True) -> Iterator[Value]:
    builder().begin_if(node_of(condition))
    start, stop, step = nodes_of((0, count, 1))
    yield Value(builder().begin_loop("lane", start, stop, step, "vectorized", 0))
    builder().end()
    builder().end()


def read_lanes(element: Callable[[Any], Value], count: int, condition: Any = True) -> list[Value]:
    first = element(0)
    if condition is True and _is_in_registers(first):
        return Vector([element(lane) for lane in range(count)])._read_lanes()
    held = _in_registers([0] * count, first.dtype)
    with _wide_loop(count, condition) as lane:
        held[lane] = element(lane)
    return Vector([held[lane] for lane in range(count)])._read_lanes()


def write_lanes(
    element: Callable[[Any], Value], lanes: Sequence[Any], condition: Any = True
) -> None:
    first = element(0)
    if condition is True and _is_in_registers(first):
        for position, value in enumerate(lanes):
            store(element(position), value)
        return
    held = _in_registers(lanes, first.dtype)
    with _wide_loop(len(lanes), condition) as lane:
        store(element(lane), held[lane])


def _is_in_registers(element: Value) -> bool:
    return slice_of(element, "a vector").buffer.scope in ("local", "fragment")


def _run_of(region: Region) -> tuple[Callable[[Any], Value], int]:
    """The elements of a slice that is short and has one axis, and their number."""
    box = region._as_slice()
    extents = [simplest(each) for each in box.long_extents]
    count = extents[0] if extents else 1
    if len(extents) > 1 or isinstance(count, Value) or not 1 <= count <= _MAX_LANES:
        raise not_a_scalar(region)
    return lambda lane: Value(box.element(nodes_of([lane] * len(extents)))), count


def _assign_lanes(target: Region, value: Any) -> None:
    element, count = _run_of(target)
    write_lanes(element, spread(lanes_of(value), count))
