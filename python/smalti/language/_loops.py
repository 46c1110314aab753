"""The loops of the language."""

from __future__ import annotations

import abc
import functools
import itertools
import operator
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from smalti import _core
from smalti._errors import refusal
from smalti.language import _math
from smalti.language._trace import Trace, builder, current
from smalti.language._values import Index, Value, constant_int, node_of, nodes_of, simplest
from smalti.layout import Layout as Explicit

Annotations = Mapping[str, Any] | None


class LoopRange(abc.ABC):
    """What a `for` statement of a kernel loops over."""

    _is_parallel = False

    @abc.abstractmethod
    def _begin(self, names: Sequence[str]) -> tuple[Any, int]:
        """Opens the loop. Returns its value, and how many of the builder's blocks it took."""

    def _outside_kernel(self) -> Iterable[Any] | None:
        """Its values, if Python can run it."""
        return None

    def _counters(self, value: Any) -> list[tuple[Any, Any]] | None:
        """Given the loop's value: its counters, each from 0, with their extents."""
        return None

    def __enter__(self) -> Any:
        """`with T.serial(n) as i` opens the loop from plain Python, which cannot `for` over it."""
        turn = traced_turn(current(), *self._begin([]), self)
        current().open_turns.append(turn)
        return next(turn)

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            next(current().open_turns.pop(), None)

    def __iter__(self) -> NoReturn:
        raise refusal(
            "a loop of the language works only in a `for` statement of a kernel or a @T.macro",
            "Decorate the function that holds this loop with @T.macro.",
        )


def traced_turn(
    trace: Trace, value: Any, blocks: int = 1, over: LoopRange | None = None
) -> Iterator[Any]:
    """The one turn that Python makes of a loop which the builder has opened."""
    site = trace.site
    trace.push(is_loop=True)
    loop = trace.blocks[-1]
    if over is not None:
        loop.is_parallel, loop.counters = over._is_parallel, lambda: over._counters(value)
    yield value
    trace.at(site)
    trace.pop()
    for _ in range(blocks):
        trace.builder.end()
    for epilogue in loop.afterwards:
        epilogue()


def _one_or_all(values: Sequence[Value]) -> Any:
    return Index(values[0]._node) if len(values) == 1 else tuple(values)


@dataclass(frozen=True, eq=False)
class _Counted(LoopRange):
    start: Any
    stop: Any
    step: Any
    kind: str = "serial"
    stages: int = 0

    def _bounds(self) -> tuple[Any, Any, Any]:
        start, stop = (0, self.start) if self.stop is None else (self.start, self.stop)
        return start, stop, 1 if self.step is None else self.step

    def _begin(self, names: Sequence[str]) -> tuple[Any, int]:
        start, stop, step = nodes_of(self._bounds())
        name = names[0] if names else "i"
        return Index(builder().begin_loop(name, start, stop, step, self.kind, self.stages)), 1

    def _outside_kernel(self) -> Iterable[Any] | None:
        bounds = [simplest(node) for node in nodes_of(self._bounds())]
        return None if any(isinstance(each, Value) for each in bounds) else range(*bounds)

    def _counters(self, value: Any) -> list[tuple[Any, Any]] | None:
        start, stop, step = self._bounds()
        return [((value - start) // step, simplest(node_of(-((start - stop) // step))))]


@dataclass(frozen=True, eq=False)
class _Grid(LoopRange):
    extents: Sequence[Any]

    def _begin(self, names: Sequence[str]) -> tuple[Any, int]:
        loops = zip(self.extents, itertools.chain(names, itertools.repeat("i")), strict=False)
        values = [_Counted(extent, None, None)._begin([name])[0] for extent, name in loops]
        return _one_or_all(values), len(values)

    def _counters(self, value: Any) -> list[tuple[Any, Any]] | None:
        return list(zip(value, map(simplest, nodes_of(self.extents)), strict=True))


@dataclass(frozen=True, eq=False)
class _Parallel(_Grid):
    layout: Any = None
    is_async: bool = False
    _is_parallel = True

    def _begin(self, names: Sequence[str]) -> tuple[Any, int]:
        extents = nodes_of(self.extents)
        variables = builder().begin_parallel(extents, list(names), self._stated(), self.is_async)
        return _one_or_all([Value(each) for each in variables]), 1

    def _stated(self) -> _core.Layout | None:
        if self.layout is None:
            return None
        shape = [constant_int(each, "an extent with a loop_layout") for each in self.extents]
        if _shape_of(self.layout) != shape:
            raise _not_a_loop_layout(shape)
        stated: _core.Layout | None = (
            self.layout._handle
            if isinstance(self.layout, Explicit)
            else self.layout._for_tile(types.SimpleNamespace(shape=shape))
        )
        if stated is not None and stated.thread_count == builder().threads[1]:
            return stated
        builder().note("the loop_layout is not used: the threads follow the fragments", False)
        return None


def _shape_of(layout: Any) -> list[Any]:
    if isinstance(layout, Explicit):
        return list(layout.shape)
    return layout.get_input_shape() if hasattr(layout, "replicate_size") else [None]


def _not_a_loop_layout(shape: list[Any]) -> Exception:
    return refusal(
        f"the loop_layout must be a T.Fragment of the shape {shape}",
        "A layout of smalti.layout serves too.",
    )


def copy_in_loop(
    source: _core.Slice, destination: _core.Slice, layout: Any, is_async: bool
) -> bool:
    """Copies with the threads that `layout` names. False without one, or with a fragment."""
    if layout is None or {source.buffer.scope, destination.buffer.scope} - {"global", "shared"}:
        return False
    source, destination, falls_short = source.paired_with(destination)
    if falls_short:
        return False
    extents = [each.value for each in source.long_extents]
    shape = _shape_of(layout)
    if [size for size in shape if size != 1] != extents:
        raise _not_a_loop_layout(extents)
    point = _Parallel(tuple(shape), layout, is_async)._begin([])[0]
    axes = zip(point if len(shape) > 1 else [point], shape, strict=True)
    offsets = nodes_of([index for index, size in axes if size != 1])
    builder().store(destination.element(offsets), source.element(offsets))
    builder().end()
    return True


@dataclass(frozen=True, eq=False)
class _Persistent(LoopRange):
    domain: Sequence[Any]
    wave_size: Any
    index: Any
    group_size: Any
    stages: int

    def _begin(self, names: Sequence[str]) -> tuple[Any, int]:
        *outer, columns = self.domain
        rows = functools.reduce(operator.mul, outer, 1)
        waves = _Counted(self.index, rows * columns, self.wave_size, stages=self.stages)
        tile = waves._begin(["wave"])[0]
        # Tiles go row by row through a band of columns. The last band may be narrower.
        first = tile // (rows * self.group_size) * self.group_size
        is_even = isinstance(columns, int) and columns % self.group_size == 0
        width = self.group_size if is_even else _math.min(self.group_size, columns - first)
        within = tile % (rows * self.group_size)
        place = [*_math.index_to_coordinates(within // width, outer), first + within % width]
        named = zip(place, itertools.chain(names, itertools.repeat("i")), strict=False)
        return _one_or_all([Value(builder().let(name, node_of(each))) for each, name in named]), 1


def serial(
    start: Any, stop: Any = None, step: Any = None, *, annotations: Annotations = None
) -> LoopRange:
    """An ordinary loop, over the values that `range` would give."""
    stages = (annotations or {}).get("num_stages", 0)
    return _Counted(start, stop, step, stages=constant_int(stages, "num_stages"))


def unroll(
    start: Any,
    stop: Any = None,
    step: Any = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Annotations = None,
) -> LoopRange:
    """A loop that is unrolled. With an `unroll_factor`, the native compiler decides how far."""
    return _Counted(start, stop, step, "unrolled" if unroll_factor is None else "serial")


def vectorized(start: Any, stop: Any = None, *, annotations: Annotations = None) -> LoopRange:
    """A short loop whose loads and stores are joined into wide ones."""
    return _Counted(start, stop, None, "vectorized")


def grid(*extents: Any) -> LoopRange:
    """Serial loops inside each other."""
    return _Grid(extents)


def Pipelined(
    start: Any,
    stop: Any = None,
    num_stages: int = 0,
    order: Sequence[int] | None = None,
    stage: Sequence[int] | None = None,
    sync: Sequence[Any] | None = None,
    group: Sequence[Any] | None = None,
    annotations: Annotations = None,
) -> LoopRange:
    """A serial loop whose copies run ahead of its compute, into `num_stages` buffers.

    A schedule given by `order`, `stage`, `sync` and `group` cannot change the result, and Smalti
    derives its own; only the depth that `stage` asks for is kept.
    """
    stages = constant_int(num_stages, "num_stages")
    if stages == 0 and stage:
        stages = max(stage) + 1
    return _Counted(start, stop, None, stages=stages)


def Parallel(
    *extents: Any,
    coalesced_width: int | None = None,
    loop_layout: Any = None,
    prefer_async: bool | None = None,
    annotations: Annotations = None,
) -> LoopRange:
    """A loop whose iterations are independent, and are shared among the block's threads."""
    return _Parallel(extents, (annotations or {}).get("parallel_loop_layout", loop_layout))


def Persistent(
    domain: Sequence[Any],
    wave_size: Any,
    index: Any,
    group_size: Any = 8,
    num_stages: int = 0,
    *,
    annotations: Annotations = None,
) -> LoopRange:
    """The points of `domain` that fall to worker `index` of `wave_size`."""
    return _Persistent(
        list(domain), wave_size, index, group_size, constant_int(num_stages, "num_stages")
    )


def loop_break() -> None:
    """The same as `break`."""
    builder().break_loop()


def continue_loop() -> None:
    """The same as `continue`."""
    builder().continue_loop()
