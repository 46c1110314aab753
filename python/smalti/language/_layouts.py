"""Layouts that a program states as functions of an element's index.

The layout of a tensor changes where its elements are stored. That of a tile cannot change a result,
so it is passed on where the layout algebra can state it, and `explain()` says where it cannot.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from smalti import _core
from smalti._errors import refusal
from smalti.language._buffers import Buffer, buffer_of
from smalti.language._functions import shape_tuple
from smalti.language._launch import get_thread_extents
from smalti.language._layout_methods import FragmentMethods, LayoutMethods
from smalti.language._math import index_to_coordinates
from smalti.language._trace import builder, current
from smalti.language._values import Value, node_of, nodes_of
from smalti.layout import Layout as Explicit

#: (extent, axis, stride), as in src/layout/layout.h.
_Digit = tuple[int, int, int]
_REPLICATED = -1
_SWIZZLE_BYTES = (128, 64, 32)
_SWIZZLE_ROWS = 8
_SAMPLES = 256
_LARGE_PRIME = 2**31 - 1


class Layout(LayoutMethods):
    """Stores each element at `forward_fn(*index)`, in a row-major array just large enough."""

    __module__ = "smalti.language"

    def __init__(self, shape: Any, forward_fn: Callable[..., Any]) -> None:
        self._shape = shape_tuple(shape)
        self._forward = forward_fn
        self._variables = [
            _core.variable("i", "int64" if node_of(size).dtype == "int64" else "int32")
            for size in self._shape
        ]

    @staticmethod
    def _plain(shape: Any, forward_fn: Callable[..., Any]) -> Layout:
        return Layout(shape, forward_fn)

    def get_input_shape(self) -> list[Any]:
        return list(self._shape)

    def map_forward_index(self, indices: Sequence[Any]) -> list[Any]:
        return list(shape_tuple(self._forward(*indices)))

    def __call__(self, *indices: Any) -> list[Any]:
        return self.map_forward_index(indices)

    def _place(self) -> list[_core.Expr]:
        return nodes_of(self.map_forward_index([Value(each) for each in self._variables]))

    def get_output_shape(self) -> list[Any]:
        return [self._extent(index) for index in self._place()]

    def _extent(self, index: _core.Expr) -> Any:
        for variable, size in zip(self._variables, self._shape, strict=True):
            if index.same(variable):
                return size
        bounds = index.bounds(self._variables, nodes_of(self._shape))
        if not bounds or bounds[0] < 0 or (not self._is_static() and bounds[1] >= 1 << 24):
            raise refusal(
                f"a layout's index {index} has no constant range from 0",
                "A layout can move a dynamic axis, but cannot split it.",
            )
        return bounds[1] + 1

    def _is_static(self) -> bool:
        return not any(isinstance(size, Value) for size in self._shape)

    def _offsets(self) -> Callable[..., int]:
        extents = self.get_output_shape()

        def offset(*index: int) -> int:
            flat = 0
            for place, extent in zip(self.map_forward_index(index), extents, strict=True):
                flat = flat * extent + int(place)
            return flat

        return offset

    def _for_tile(self, tile: Buffer) -> _core.Layout | None:
        offset = self._offsets()
        for width in _SWIZZLE_BYTES:
            known = _Swizzled(tile.shape, tile.dtype.bits, [width])
            same = known._offsets()
            if known._width and all(same(*each) == offset(*each) for each in _sample(tile.shape)):
                return known._for_tile(tile)
        return _fit(tile.shape, lambda *index: (0, offset(*index)), 1)


class _Swizzled(Layout):
    """XORs the 16-byte pieces of each row with the row's number, as far as its width allows."""

    def __init__(self, shape: Any, bits: int, widths: Sequence[int]) -> None:
        shape = shape_tuple(shape)
        fits = len(shape) >= 2 and shape[-2] % _SWIZZLE_ROWS == 0
        self._width = next((w for w in widths if fits and shape[-1] * bits % (8 * w) == 0), None)
        super().__init__(shape, self._swizzle)
        self._bits = bits

    def _swizzle(self, *index: Any) -> Sequence[Any]:
        if self._width is None:
            return index
        *outer, row, column = index
        piece, pieces = 128 // self._bits, self._width // 16
        turn = row * pieces // _SWIZZLE_ROWS % pieces
        within = (column // piece % pieces ^ turn) * piece + column % piece
        return [*outer, column // (piece * pieces), row, within]

    def _for_tile(self, tile: Buffer) -> _core.Layout | None:
        return _core.Layout.swizzled(tile.shape, self._bits, self._width) if self._width else None


def swizzled(buffer: Any, widths: Sequence[int] = _SWIZZLE_BYTES) -> Layout:
    return _Swizzled(buffer.shape, buffer.dtype.bits, widths)


class Fragment(FragmentMethods, Layout):  # type: ignore[misc]
    """Gives each element of a fragment a thread and a place among that thread's registers.

    `forward_fn` returns both; or else `forward_thread_fn` and `forward_index_fn` return one each.
    With `replicate` above 1, the function for the thread also takes the replica's number.
    """

    __module__ = "smalti.language"

    def __init__(
        self,
        shape: Any,
        forward_fn: Callable[..., Any] | None = None,
        forward_thread_fn: Callable[..., Any] | None = None,
        replicate: int = 1,
        forward_index_fn: Callable[..., Any] | None = None,
    ) -> None:
        if (forward_fn is None) == (forward_thread_fn is None):
            raise refusal("T.Fragment takes either forward_fn or forward_thread_fn")
        self.replicate_size = replicate
        self._both, self._thread, self._index = forward_fn, forward_thread_fn, forward_index_fn
        super().__init__(shape, lambda *index: self._locate(index)[1])

    def _locate(self, index: Sequence[Any], replica: int = 0) -> tuple[Any, Any]:
        """Without a function for the register, the row-major position gives the order."""
        given = (*index, replica) if self.replicate_size > 1 else index
        if self._both is not None:
            thread, slot = self._both(*given)
        else:
            assert self._thread is not None
            thread = self._thread(*given)
            strides = [math.prod(self._shape[axis + 1 :]) for axis in range(len(index))]
            flat = sum(each * stride for each, stride in zip(index, strides, strict=True))
            slot = self._index(*index) if self._index else flat
        return shape_tuple(thread)[0], shape_tuple(slot)[-1]

    def map_forward_thread(self, indices: Sequence[Any]) -> list[Any]:
        return [self._locate(indices)[0]]

    def _for_tile(self, tile: Buffer) -> _core.Layout | None:
        return _fit(
            tile.shape, lambda *index: tuple(map(int, self._locate(index))), self.replicate_size
        )


def _sample(shape: Sequence[int]) -> Iterator[list[int]]:
    """Indices from all over a tile. A layout that is misread from them can only be slower."""
    count = math.prod(shape)
    for turn in range(min(count, _SAMPLES)):
        yield index_to_coordinates(turn * _LARGE_PRIME % count, shape)


def _fit(
    shape: Sequence[int], locate: Callable[..., Sequence[int]], replicas: int
) -> _core.Layout | None:
    """The digits that put each element in the thread that `locate` does, and its slots in order."""
    # Keyed by how far one step of the digit moves the thread, or else the slot.
    threads: dict[int, _Digit] = {}
    slots: list[tuple[int, _Digit]] = []
    for axis, size in enumerate(shape):

        def along(position: int, axis: int = axis) -> Sequence[int]:
            return locate(*(position if each == axis else 0 for each in range(len(shape))))

        stride = 1
        while stride < size:
            thread, slot = along(stride)
            extent = 2
            while stride * extent < size:
                reached = along(stride * extent)
                if reached[0] != thread * extent or (not thread and reached[1] != slot * extent):
                    break
                extent += 1
            if thread:
                threads[thread] = extent, axis, stride
            else:
                slots.append((slot, (extent, axis, stride)))
            stride *= extent

    digits: list[_Digit] = []
    count = 1
    for step, digit in sorted(threads.items()):
        if step % count or step < count:
            return None
        digits += [(step // count, _REPLICATED, 0), digit]
        replicas, count = replicas // (step // count), step * digit[0]
    digits.append((max(replicas, 1), _REPLICATED, 0))
    for index in _sample(shape):
        thread, offset = (
            sum(step * (index[axis] // stride % extent) for step, (extent, axis, stride) in each)
            for each in (threads.items(), slots)
        )
        if thread != locate(*index)[0] or (not threads and offset != locate(*index)[1]):
            return None
    digits = [digit for digit in digits if digit[0] > 1]
    return _core.Layout.of_digits(list(shape), digits, [digit for _, digit in sorted(slots)])


def give_layout(buffer: Buffer, layout: Any) -> None:
    """Gives a fragment a layout of `smalti.layout`, which is then never changed."""
    if not isinstance(layout, Explicit) or buffer._handle.scope != "fragment":
        raise refusal(
            "a layout of smalti.layout is for a fragment, or with one thread for a shared tile",
            "Tensors take a T.Layout, through T.annotate_layout.",
        )
    if layout._handle.is_swizzled:
        raise refusal(f"{buffer} is a fragment, and a swizzled layout is for a shared tile")
    threads = math.prod(get_thread_extents())
    if layout.shape != tuple(buffer.shape) or layout.threads > threads:
        raise refusal(
            f"{buffer} has the shape {tuple(buffer.shape)} and a block of {threads} threads, and "
            f"its layout has the shape {layout.shape} and {layout.threads} threads"
        )
    if buffer._handle.is_view:
        raise refusal(f"{buffer} is a view", "Give it a layout with T.view(..., layout=...).")
    builder().suggest_layout(buffer._handle, layout._handle)
    current().explicit_layouts[buffer._handle.id] = layout


def _order_shared_tile(tile: Buffer, layout: Explicit) -> None:
    """The layout's slots are the tile's places in memory."""
    if layout.shape != tuple(tile.shape):
        raise refusal(f"the layout of {tile} is for the shape {list(layout.shape)}")
    current().laid_out.add(tile._handle.id)
    current().reordered.add(tile._handle.id)
    builder().suggest_layout(tile._handle, layout._handle)


def view_registers(buffer: Buffer, dtype: str, layout: Any) -> Buffer:
    """The bits that each thread holds of `buffer`, as another type and layout."""
    known = current().explicit_layouts
    if not isinstance(layout, Explicit) or buffer._handle.id not in known:
        raise refusal(
            f"a view with a layout needs one of smalti.layout, both for {buffer} and for itself",
            "Allocate it with T.alloc_fragment(shape, dtype, layout=...).",
        )
    view = Buffer(builder().view_registers(buffer._handle, dtype, layout._handle))
    known[view._handle.id] = layout
    return view


def annotate_layout(layout_map: Mapping[Any, Any]) -> None:
    """Sets the layout of each tensor or tile, for the whole kernel."""
    for key, given in layout_map.items():
        buffer = buffer_of(key, "T.annotate_layout")
        if isinstance(given, Explicit):
            is_in_memory = buffer._handle.scope == "shared" and given.threads == 1
            (_order_shared_tile if is_in_memory else give_layout)(buffer, given)
            continue
        if buffer._handle.id in current().explicit_layouts:
            raise refusal(f"{buffer} already has a layout")
        layout = given if isinstance(given, Layout) else Layout(buffer.shape, given)
        sizes = zip(nodes_of(layout._shape), nodes_of(buffer.shape), strict=False)
        if len(layout._shape) != len(buffer.shape) or not all(a.same(b) for a, b in sizes):
            raise refusal(f"the layout of {buffer} is for the shape {list(layout._shape)}")
        scope = buffer._handle.scope
        if scope == "global":
            shape = nodes_of(layout.get_output_shape())
            builder().store_as(buffer._handle, layout._variables, layout._place(), shape)
            continue
        current().laid_out.add(buffer._handle.id)
        if not isinstance(layout, _Swizzled):
            current().reordered.add(buffer._handle.id)
        threads = math.prod(get_thread_extents()) if scope == "fragment" else 1
        stated = layout._for_tile(buffer) if scope != "local" else None
        if stated is not None and stated.thread_count == threads:
            builder().suggest_layout(buffer._handle, stated)
        else:
            builder().note(
                f"the layout given for {buffer.name} is not used: one is inferred", False
            )
