"""The folders include each other only as docs/architecture.md says, and no import is circular."""

import ast
import graphlib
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
    """Each file, with the first part of each path of ours that it includes in quotes."""
    return [
        (str(path.relative_to(ROOT)), first)
        for path in folder.rglob("*.*")
        for whole, first in re.findall(r'^#include "(([^/"]+)/[^"]+)"', path.read_text(), re.M)
        # TT-Metalium has a folder called api too.
        if path.parent.name != "metalium" or (ROOT / "src" / whole).exists()
    ]


def test_the_table_has_every_folder():
    assert set(levels()) == {path.name for path in (ROOT / "src").iterdir()}


def test_a_folder_includes_only_those_in_earlier_rows():
    rows = levels() | {"smalti": levels()["language"] - 0.5}
    assert [
        (file, included)
        for name in levels()
        for file, included in includes(ROOT / "src" / name)
        if included != name and (included == ".." or rows.get(included, -1) >= rows[name])
    ] == []


def test_the_programs_see_only_the_public_language():
    included = {
        name
        for path in (ROOT / "src" / "programs").iterdir()
        for name in re.findall(r'^#include ["<](.*[./].*)[">]', path.read_text(), re.M)
        if not name.startswith("programs/")
    }
    assert included == {"smalti/language.h"}


def test_the_operators_build_no_programs():
    # A program needs a builder or the language, and changing one needs expressions or kernels.
    building = re.compile(r"\b(?:Builder|Expr|Stmt|Buffer)\b|\b(?:T|language)::|[.>]kernels\b")
    sources = (ROOT / "src" / "ops").iterdir()
    assert [path.name for path in sources if building.search(path.read_text())] == []


def test_the_public_headers_include_only_each_other():
    assert {included for _, included in includes(ROOT / "include")} == {"smalti"}


def python_imports(package: Path) -> dict[str, set[str]]:
    """The package's modules that each imports, also inside a function or only for type checkers."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path
        for path in package.rglob("*.py*")
        if path.suffix in (".py", ".pyi")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph: dict[str, set[str]] = {}
    for name, path in paths.items():
        named = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                named |= {each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{name} has a relative import"
                inner = [f"{node.module}.{each.name}" for each in node.names]
                named |= {each if each in paths else node.module for each in inner}
        # Importing a module of another folder runs that folder's __init__ too.
        folders = {each[: dot.start()] for each in named for dot in re.finditer(r"\.", each)}
        foreign = {each for each in folders if not f"{name}.".startswith(f"{each}.")}
        graph[name] = (named | foreign) & paths.keys()
    return graph


def test_the_python_modules_import_each_other_in_no_circle():
    graph = python_imports(ROOT / "python" / "smalti")
    assert "smalti._torch.dynamo" in graph["smalti._kernel"]  # That one is inside a function.
    graphlib.TopologicalSorter(graph).prepare()  # Its error lists a circle.
