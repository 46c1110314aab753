"""Progress bars, on standard error."""

import sys
from collections.abc import Collection, Iterator
from typing import Any

from smalti._frameworks import require


def shows(progress: bool | None) -> bool:
    """By default on a terminal or in a notebook."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules if progress is None else progress


def progress_of(items: Collection[Any], title: str, progress: bool | None) -> Iterator[Any]:
    if not shows(progress):
        return iter(items)
    bar: Collection[Any] = require("tqdm", "a progress bar").tqdm(items, title, leave=False)
    return iter(bar)
