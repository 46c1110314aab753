"""The folders include each other only as docs/architecture.md says."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def levels() -> dict[str, int]:
    """Each folder's row in the table."""
    section = (
        (ROOT / "docs" / "architecture.md").read_text().split("## Folders")[1].split("\n## ")[0]
    )
    rows = re.findall(r"^\| (`.*?`) \|", section, re.M)
    return {name: row for row, cell in enumerate(rows) for name in re.findall(r"`(\w+)`", cell)}


def includes(folder: Path) -> list[tuple[str, str]]:
    """Each file, with the first part of each path that it includes in quotes."""
    return [
        (str(path.relative_to(ROOT)), first)
        for path in folder.rglob("*.*")
        for first in re.findall(r'^#include "([^/"]+)/', path.read_text(), re.M)
    ]


def test_the_table_has_every_folder():
    assert set(levels()) == {path.name for path in (ROOT / "src").iterdir()}


def test_a_folder_includes_only_those_in_earlier_rows():
    rows = levels() | {"smalti": levels()["api"] - 0.5}
    assert [
        (file, included)
        for name in levels()
        for file, included in includes(ROOT / "src" / name)
        if included != name and (included == ".." or rows.get(included, -1) >= rows[name])
    ] == []


def test_the_public_headers_include_only_each_other():
    assert {included for _, included in includes(ROOT / "include")} == {"smalti"}
