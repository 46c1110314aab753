"""What the simulator reports."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


class LinkLoad(NamedTuple):
    """A link that leaves the router at (x, y)."""

    network: int
    x: int
    y: int
    #: "east", "west", "south" or "north"; "inject" and "eject" join the router to what it serves.
    direction: str
    bytes: int
    #: The share of the whole time for which it carried data.
    utilisation: float


class Span(NamedTuple):
    """Seconds in which a core's "compute" kernel works, or its "reader" or "writer" moves data."""

    column: int
    row: int
    role: str
    start: float
    end: float


@dataclass(frozen=True)
class Simulation:
    seconds: float
    dram_bytes: int
    links: list[LinkLoad] = field(repr=False)
    channel_bytes: list[int] = field(repr=False)
    timeline: list[Span] = field(repr=False)
    #: How often the compute kernels make each call, such as "tensix.product".
    calls: dict[str, int] = field(repr=False)
