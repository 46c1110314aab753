"""Joins C++ files into a few units, which compile three times as fast as the files do apart.

Usage: group_sources.py ROOT OUTPUT_STEM COUNT FILE...

It writes OUTPUT_STEM0.cpp and so on, and prints their paths as a CMake list. Two files share a
unit only if neither, nor a header that it brings, mentions a name that is private to the other.
So a file means the same in a unit as alone, and needs no care over its private names.
"""

import functools
import re
import sys
from pathlib import Path

#: Comments, literals, and the names after "." or "->", which are members.
NOT_NAMES = re.compile(
    r'R"(\w*)\(.*?\)\1"|//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|(?<!\w)\'(?:\\.|[^\'\\\n])+\''
    r"|(?:(?<!\.)\.|->)[A-Za-z_]\w*",
    re.S,
)
#: As clang-format lays out a declaration at namespace scope.
DECLARATION = re.compile(
    r"^(?:(?:struct|class|union|enum class|enum|using|namespace|concept) "
    r"(?:alignas\(\d+\) )?(?:\w+::)*(\w+)"
    r"|(?=[\w\[])[^\n=({;]*?(?:<[^\n]*?>[^\n=({;]*?)?\b(\w+)(?:\(| =|\{|\[|;))",
    re.M,
)
#: What is private to a file even outside an unnamed namespace.
INTERNAL = re.compile(r"^(?:using|constexpr|const|namespace) [^\n({]*[=;].*\n", re.M)


class Source:
    def __init__(self, root: Path, path: Path) -> None:
        text = path.read_text(encoding="utf-8")
        code = NOT_NAMES.sub("", text)
        self.path = path
        self.size = len(code)
        self.names = set(re.findall(r"[A-Za-z_]\w*", code))
        self.includes = [
            found
            for name in re.findall(r'^#include "(.*\.h)"', text, re.M)
            for folder in (path.parent, root / "src", root / "tests", root / "include")
            if (found := folder / name).is_file()
        ]
        self.namespaces = set(re.findall(r"^namespace ([\w:]+) \{", code, re.M))
        hidden = re.findall(r"^namespace \{\n(.*?)^\}  // namespace$", text, re.M | re.S)
        private = NOT_NAMES.sub("", "".join(hidden)) + "".join(INTERNAL.findall(code))
        private = re.sub(r", (?=k[A-Z]\w* =)", ";\nint ", private)
        declared = {kind or other for kind, other in DECLARATION.findall(private)}
        self.private = {name for name in declared if not name.startswith("TEST")}
        #: Whether it may change the meaning of a later file by more than its private names.
        self.leaks = bool(
            re.search(r"^(#define|#undef|#pragma|static|using namespace)\b", code, re.M)
            or re.search(r"^(enum \w* ?[:{]|[^\s].*\boperator\b)", private, re.M)
            or len(hidden) != len(re.findall(r"^namespace \{", code, re.M))
        )


read = functools.cache(Source)


@functools.cache
def closure(root: Path, path: Path) -> frozenset[Source]:
    source = read(root, path)
    return frozenset({source}.union(*(closure(root, each) for each in source.includes)))


def disturbs(owner: Source, other: Source) -> bool:
    """Whether `other` mentions one of the private names of `owner`, where it would see it."""
    return not owner.private.isdisjoint(other.names) and any(
        f"{inner}::".startswith(f"{outer}::")
        for inner in other.namespaces or {""}
        for outer in owner.namespaces or {inner}
    )


def can_share(root: Path, a: Source, b: Source) -> bool:
    with_a, with_b = closure(root, a.path), closure(root, b.path)
    return not (
        any(disturbs(a, each) for each in with_b - with_a)
        or any(disturbs(b, each) for each in with_a - with_b)
    )


def size_of(unit: list[Source]) -> int:
    return sum(source.size for source in unit)


def group(root: Path, paths: list[Path], count: int) -> list[list[Source]]:
    """`count` units of a like size, and more where names demand it. The largest is first."""
    sources = [read(root, path) for path in sorted(paths)]
    alone = [[source] for source in sources if source.leaks]
    sources = [source for source in sources if not source.leaks]
    rivals = {a: {b for b in sources if not can_share(root, a, b)} for a in sources}
    units: list[list[Source]] = [[] for _ in range(count)]
    for source in sorted(sources, key=lambda each: -len(rivals[each])):
        if not any(map(rivals[source].isdisjoint, units)):
            units.append([])
        min(filter(rivals[source].isdisjoint, units), key=size_of).append(source)
    return sorted(filter(None, units + alone), key=size_of, reverse=True)


def main(root: str, stem: str, count: str, *files: str) -> None:
    folder = Path(root)
    written = []
    for number, unit in enumerate(group(folder, [folder / name for name in files], int(count))):
        output = Path(f"{stem}{number}.cpp")
        text = "".join(f'#include "{each.path.relative_to(folder)}"\n' for each in unit)
        if not output.exists() or output.read_text() != text:
            output.parent.mkdir(parents=True, exist_ok=True)
            output.write_text(text)
        written.append(output)
    for stale in set(Path(stem).parent.glob(f"{Path(stem).name}[0-9]*.cpp")) - set(written):
        stale.unlink()
    print(";".join(map(str, written)), end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
