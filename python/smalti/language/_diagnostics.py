"""Printing and assertions."""

from __future__ import annotations

from typing import Any

from smalti.language._buffers import Buffer, Region
from smalti.language._trace import builder, current
from smalti.language._values import Vector, node_of, nodes_of


def print(obj: Any = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Prints a line from each thread that gets here, or one for each element of a tile."""
    current().prints = True
    if isinstance(obj, tuple):
        builder().print(str(msg), nodes_of(obj))
    elif isinstance(obj, Vector):
        builder().print(str(msg), nodes_of(obj._read_lanes()))
    elif isinstance(obj, (Buffer, Region)):
        box = obj._as_slice()
        builder().print_tile(str(msg) or box.buffer.name, box)
    elif obj is None or isinstance(obj, str):
        builder().print(" ".join(each for each in (obj, str(msg)) if each), [])
    else:
        builder().print(str(msg), [node_of(obj)])


def device_assert(condition: Any, msg: str = "", no_stack_info: bool = False) -> None:
    """Stops the kernel where the condition is false."""
    builder().require(node_of(condition), str(msg) or "assertion failed")


def assume(cond: Any) -> None:
    """A promise about sizes is checked on each call, and then relied on. One about data or indices
    is not relied on, so that a false one cannot give a wrong result.
    """
    trace = current()
    holds, launch = trace.builder.expand(node_of(cond)), trace.launch
    if launch is None or trace.blocks[-1] is not launch._around or holds.reads_memory:
        return
    variables: list[Any] = []
    holds.given(variables.append)
    when_empty = holds.given(lambda _: node_of(0))
    own = [trace.builder.thread, *(each._node for each in launch._place)]
    is_about_sizes = all(
        trace.builder.is_position(each) and not any(map(each.same, own)) for each in variables
    )
    # A kernel with no blocks promises nothing.
    if variables and is_about_sizes and when_empty.value:
        launch._assumed.append((trace.site, holds))


def evaluate(value: Any) -> None:
    """Does nothing: a call takes effect where it is written."""
