"""How much memory the host has to spare, and the refusal of what would not fit."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from smalti._errors import ArgumentError
from smalti._figures import with_prefix

#: For versions 2 and 1 of control groups, by the controller's name: the files of the limit and of
#: the use, and what in the statistics marks those that count the groups below too.
_GROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


def _spare_in_groups(root: Path) -> Iterator[int]:
    """Under each limit of this process's control group, or of one above it, as in a container."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, own = line.split(":", 2)
        if controller not in _GROUP_FILES:
            continue
        limit, use, total = _GROUP_FILES[controller]
        group = Path(own.lstrip("/"))
        for each in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controller / each
            if (folder / limit).exists() and (most := (folder / limit).read_text()) != "max\n":
                sizes = _table(folder / "memory.stat")
                # Cached files give way.
                cached = sizes[f"{total}active_file"] + sizes[f"{total}inactive_file"]
                yield int(most) - int((folder / use).read_text()) + cached


def host_spare_bytes(root: Path = Path("/")) -> int:
    sizes = _table(root / "proc/meminfo")
    return min([1024 * (sizes["MemAvailable"] + sizes["SwapFree"]), *_spare_in_groups(root)])


def require_room(what: str, needed: int, spare: int, way_out: str) -> None:
    if needed > spare:
        sizes = with_prefix(needed, "B"), with_prefix(spare, "B")
        raise ArgumentError(f"{what} would take {sizes[0]}, and {sizes[1]} is free: {way_out}")
