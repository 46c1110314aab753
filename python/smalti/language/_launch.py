"""T.Kernel, and a thread's place in the launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from smalti._errors import refusal
from smalti.language._functions import shape_tuple
from smalti.language._trace import builder, current, current_or_none
from smalti.language._values import BoundIndex, Index, Value, constant_int, node_of, nodes_of

_DEFAULT_THREADS = 128
_WARP = 32
_WARPGROUP = 128
_LARGEST_CLUSTER = 16


def _cluster_sides(given: int | Sequence[int] | None) -> list[int]:
    sides = [
        constant_int(each, "cluster_dims") for each in shape_tuple(1 if given is None else given)
    ]
    if not 1 <= len(sides) <= 3 or min(sides) < 1 or math.prod(sides) > _LARGEST_CLUSTER:
        raise refusal(
            f"cluster_dims is {given}",
            f"Give up to three positive numbers, for {_LARGEST_CLUSTER} blocks at most.",
        )
    return sides + [1] * (3 - len(sides))


class Kernel:
    """`with T.Kernel(nx, ny, threads=128) as (bx, by)` runs its body once for each block.

    `threads` may have up to three axes. `prelude` is CUDA source, as for T.import_source. The
    blocks form clusters of `cluster_dims`, which must divide the grid. `name` is the one that
    profilers show.
    """

    __module__ = "smalti.language"

    def __init__(
        self,
        *blocks: Any,
        threads: int | Sequence[int] | None = None,
        prelude: str | None = None,
        cluster_dims: int | Sequence[int] | None = None,
        name: str | None = None,
        is_cpu: bool = False,
    ) -> None:
        self._trace = current()
        given = (1 if is_cpu else _DEFAULT_THREADS) if threads is None else threads
        extents = [constant_int(each, "threads") for each in shape_tuple(given)]
        if not 1 <= len(extents) <= 3 or min(extents) < 1:
            raise refusal(f"threads is {threads}", "Give a positive number, or up to three.")
        self._threads = extents + [1] * (3 - len(extents))
        self._blocks = list(blocks) or [1]
        self._prelude, self._name = prelude, name
        self._sides = _cluster_sides(cluster_dims)
        #: The states that T.rng_init has made.
        self._streams: list[Any] = []
        #: The run-time block that it stands in, and what T.assume says of the sizes.
        self._around = self._trace.blocks[-1]
        self._assumed: list[tuple[Any, Any]] = []

    def __enter__(self) -> Any:
        trace = self._trace
        trace.before_kernel()
        self._place = self._begin()
        place = self._place[: len(self._blocks)]
        trace.launch, self._site = self, trace.site
        if self._name is not None:
            trace.builder.name_kernel(self._name)
        for source in [*trace.sources, self._prelude]:
            if source:
                trace.builder.import_source(source)
        return Index(place[0]._node) if len(place) == 1 else tuple(place)

    def _begin(self) -> list[Value]:
        """Opens the kernel, and gives the block's place on all three axes.

        The launch has clusters along x alone, so each one's blocks are laid out in a row.
        """
        build, (wide, high, deep) = self._trace.builder, self._sides
        size, launched = wide * high * deep, self._blocks
        grid = [*launched, *[1] * (3 - len(launched))]
        for extent, side, axis in zip(grid, self._sides, "xyz", strict=False):
            cause = f"the grid's blocks along {axis} do not make whole clusters of {side}"
            is_whole = node_of(side == 1 or extent % side == 0).simplified()
            if is_whole.value is False:
                raise refusal(cause, "Round the grid up with T.align_up.")
            build.require(is_whole, cause)
        if size > wide:
            launched = [grid[0] * (high * deep), grid[1] // high, grid[2] // deep, *grid[3:]]
        build.begin_kernel(nodes_of(launched), math.prod(self._threads))
        build.form_clusters(size)
        x, y, z = map(Value, build.block)
        if size == wide:
            return [x, y, z]
        rank = x % size
        place = (
            x // size * wide + rank % wide,
            y * high + rank // wide % high,
            z * deep + rank // (wide * high),
        )
        named = zip(("column", "row", "layer"), place, strict=True)
        return [Value(build.let(name, index._node)) for name, index in named]

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self._trace.at(self._site)
            self._trace.builder.end()
            self._trace.launch = None
            for site, holds in self._assumed:
                self._trace.at(site)
                self._trace.builder.require(holds, "what T.assume promises is false")


def open_kernel() -> Kernel:
    launch: Kernel | None = current().launch
    if launch is None:
        raise refusal("this needs a kernel", "Move it into `with T.Kernel(...)`.")
    return launch


def _axis(dim: Any) -> int:
    if constant_int(dim, "dim") not in (0, 1, 2):
        raise refusal(f"a launch has the axes 0, 1 and 2, and not {dim}")
    return int(dim)


def flat_thread() -> Value:
    return Value(builder().thread)


def get_thread_binding(dim: int = 0) -> Value:
    """The thread's index in its block."""
    extents, axis = open_kernel()._threads, _axis(dim)
    index = flat_thread() // math.prod(extents[:axis])
    is_last = math.prod(extents[axis + 1 :]) == 1
    return index if is_last else index % extents[axis]


def get_thread_bindings() -> list[Value]:
    return [get_thread_binding(axis) for axis in range(3)]


def thread_binding(
    start: int, stop: int | None = None, thread: str | None = None, *, annotations: Any = None
) -> Value:
    """The index of the thread or block that `thread` names. A `for` over it has that one turn."""
    if isinstance(stop, str):
        stop, thread = None, stop
    kind, _, letter = str(thread).partition(".")
    if kind not in ("threadIdx", "blockIdx") or letter not in ("x", "y", "z"):
        raise refusal(f"T.thread_binding cannot bind {thread!r}", 'Name one such as "threadIdx.x".')
    axis, is_thread = "xyz".index(letter), kind == "threadIdx"
    extent = get_thread_extent(axis) if is_thread else get_block_extent(axis)
    start, stop = (0, start) if stop is None else (start, stop)
    if not node_of(stop - start).same(node_of(extent)):
        raise refusal(f"{thread} has {extent} values in this kernel, and not {stop - start}")
    index = get_thread_binding(axis) if is_thread else get_block_binding(axis)
    return BoundIndex((index + start)._node)


def get_thread_extent(dim: int = 0) -> int:
    return open_kernel()._threads[_axis(dim)]


def get_thread_extents() -> list[int]:
    return list(open_kernel()._threads)


def get_block_binding(dim: int = 0) -> Value:
    """The block's index in the grid."""
    return open_kernel()._place[_axis(dim)]


def get_block_bindings() -> list[Value]:
    return [get_block_binding(axis) for axis in range(3)]


def get_block_extent(dim: int = 0) -> Any:
    return get_block_extents()[_axis(dim)]


def get_block_extents() -> list[Any]:
    return [*open_kernel()._blocks, 1, 1][:3]


def block_rank_in_cluster() -> Value:
    """The block's index in its cluster, counted along x first."""
    return Value(builder().block[0]) % math.prod(open_kernel()._sides)


def get_lane_idx(warp_size: int | None = None) -> Value:
    return flat_thread() % (warp_size or _WARP)


def get_warp_idx(warp_size: int | None = None) -> Value:
    return flat_thread() // (warp_size or _WARP)


def get_warp_group_idx(warp_size: int | None = None, warps_per_group: int | None = None) -> Value:
    return get_warp_idx(warp_size) // (warps_per_group or _WARPGROUP // _WARP)


def shuffle_elect(thread_extent: int) -> Value:
    """True in the first of each `thread_extent` threads; with 0, in the first of the block."""
    thread = flat_thread()
    return (thread % thread_extent if thread_extent else thread) == 0  # type: ignore[no-any-return]


class KernelLaunchFrame:
    """`T.KernelLaunchFrame.Current()` answers as the functions of the same names do."""

    __module__ = "smalti.language"

    get_block_binding = staticmethod(get_block_binding)
    get_block_bindings = staticmethod(get_block_bindings)
    get_block_extent = staticmethod(get_block_extent)
    get_block_extents = staticmethod(get_block_extents)
    get_thread_binding = staticmethod(get_thread_binding)
    get_thread_bindings = staticmethod(get_thread_bindings)
    get_thread_extent = staticmethod(get_thread_extent)
    get_thread_extents = staticmethod(get_thread_extents)

    @classmethod
    def Current(cls) -> KernelLaunchFrame | None:
        trace = current_or_none()
        return None if trace is None or trace.launch is None else cls()

    @staticmethod
    def get_num_threads() -> int:
        return math.prod(get_thread_extents())


class ws:
    """`with T.ws(1)` runs its body in those warpgroups of 128 threads alone."""

    __module__ = "smalti.language"

    def __init__(self, *warp_groups: int) -> None:
        self._groups = sorted({constant_int(group, "a warpgroup") for group in warp_groups})
        if not self._groups or self._groups[-1] - self._groups[0] >= len(self._groups):
            raise refusal(
                "T.ws takes one warpgroup, or several in a row", "Write a block for each."
            )

    def __enter__(self) -> None:
        builder().begin_threads(self._groups[0] * _WARPGROUP, len(self._groups) * _WARPGROUP)
        current().push(is_loop=False)

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            current().pop()
            builder().end()


def thread_return() -> None:
    """Ends the kernel for the threads that get here."""
    builder().thread_return()
