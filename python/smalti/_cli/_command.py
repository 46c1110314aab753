"""What the subcommands share: their parsers, their results, and tables."""

from __future__ import annotations

import argparse
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

Options = argparse.Namespace
#: What `add_subparsers` gives.
Commands = Any


class Result(NamedTuple):
    text: str
    #: What --json prints.
    figures: Any
    failed: bool = False


def command(
    commands: Commands, name: str, run: Callable[[Options], Result]
) -> argparse.ArgumentParser:
    """The docstring of `run` is the help, and its first line the summary."""
    text = inspect.getdoc(run) or ""
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=text.partition("\n")[0],
        description=text,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    common = parser.add_argument_group("output")
    common.add_argument("--json", action="store_true", help="print the result as JSON")
    common.add_argument("--traceback", action="store_true", help="show where a failure arose")
    parser.set_defaults(run=run)
    return parser


def positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 1 on")
    return int(text)


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(each) for each in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def assignments(values: dict[str, Any]) -> str:
    """As the command line takes them."""
    return " ".join(f"{name}={value}" for name, value in values.items())
