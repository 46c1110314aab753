"""The fitted constants of a C++ header: each is a field `double name = number;`."""

import re
from collections.abc import Iterable
from pathlib import Path

FIELD = re.compile(r"(?<=  double )(\w+) =\s+([\d.e+-]+)(?=;)")


def constants_in(text: str) -> list[tuple[str, float]]:
    return [(name, float(number)) for name, number in FIELD.findall(text)]


def rewrite_constants(header: Path, values: Iterable[float]) -> None:
    """Each keeps three digits."""
    numbers = (float(f"{each:.3g}") for each in values)
    header.write_text(FIELD.sub(lambda old: f"{old[1]} = {next(numbers):g}", header.read_text()))
