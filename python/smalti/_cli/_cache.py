"""`cache`: the compiled kernels and tuning records on disk."""

from __future__ import annotations

import sys

from smalti import _core, _records
from smalti._cli._command import Commands, Options, Result, command, table
from smalti._errors import ArgumentError, Error


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


def _cache(options: Options) -> Result:
    """Show or empty the cache of compiled kernels.

    SMALTI_CACHE_DIR names its folder, and SMALTI_CACHE_LIMIT its size, such as 500M; 1G by
    default. Past that, the entries that have gone unused longest are removed.
    """
    if options.tuning and options.action != "clear":
        raise ArgumentError("--tuning goes with clear")
    limit = _core.cache_limit()
    entries, size = _core.trim_cache(
        {"show": sys.maxsize, "trim": limit, "clear": 0}[options.action]
    )
    if options.action == "clear" and entries:
        raise Error(f"{entries} entries of {_core.cache_folder()} could not be removed")
    if options.tuning:
        for path in _records.stored():
            path.unlink()
    folder, records = _core.cache_folder(), len(_records.stored())
    rows = [
        ["folder", folder or "none: set SMALTI_CACHE_DIR"],
        ["kernels", f"{entries}, in {_mebibytes(size)} of at most {_mebibytes(limit)}"],
        ["tuning records", str(records)],
    ]
    figures = {"folder": folder, "entries": entries, "bytes": size, "limit_bytes": limit}
    return Result(table(rows), figures | {"tuning_records": records})


def register(commands: Commands) -> None:
    parser = command(commands, "cache", _cache)
    parser.add_argument(
        "action",
        nargs="?",
        choices=("show", "trim", "clear"),
        default="show",
        help="show its size (the default), trim it to the limit now, or remove every kernel",
    )
    parser.add_argument("--tuning", action="store_true", help="clear the tuning records too")
