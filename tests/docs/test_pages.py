"""The README and the pages of docs/ are true of the product."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import smalti
import smalti.language as T
from smalti.compat._modules import ALIASES
from smalti.language._refused import REFUSED

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def examples_of(page: Path) -> str:
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(examples_of(page))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / "python"), str(ROOT)])}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    broken = []
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose_of(page)):
        path = page.parent / name if name else page
        if not path.exists() or (anchor and anchor not in anchors_of(path)):
            broken.append((name, anchor))
    assert broken == []


def prose_of(page: Path) -> str:
    return re.sub(r"^```.*?^```|`[^`\n]*\]\([^`\n]*`", "", page.read_text(), flags=re.M | re.S)


def anchors_of(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*\]\(docs/(.*\.md)\)", (ROOT / "README.md").read_text(), re.M)
    assert sorted(listed) == sorted(page.name for page in (ROOT / "docs").glob("*.md"))


def test_the_cpp_on_a_page_is_the_example_that_is_built():
    [shown] = re.findall(r"^```cpp\n(.*?)^```", (ROOT / "docs/cpp.md").read_text(), re.M | re.S)
    assert shown in (ROOT / "examples/cpp/gemm.cpp").read_text()


def listed(heading: str) -> set[str]:
    """The bare names in backquotes, in one section of the page on compatibility."""
    text = (ROOT / "docs" / "compatibility.md").read_text()
    section = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return set(re.findall(r"`([\w.]+)`", section)) - {"T", "pass_configs", "compile_flags"}


def test_every_name_of_the_language_is_listed_once():
    supported, idle = listed("Supported"), listed("Accepted without effect")
    assert supported | idle == {name for name in vars(T) if re.fullmatch(r"(__)?[^_].*[^_]", name)}
    assert not supported & idle
    assert not any(getattr(T, name) is T.no_set_max_nreg for name in supported)


@pytest.mark.parametrize("name", sorted(listed("Accepted without effect")))
def test_a_name_without_effect_adds_nothing(name):
    def traced(call):
        @T.prim_func
        def main():
            with T.Kernel(1):
                call(1)

        return main.script()

    assert traced(getattr(T, name)) == traced(lambda _: None)


def test_every_refused_name_is_listed_and_refused():
    assert listed("Refused") == set(REFUSED)
    for name, way_out in REFUSED.items():
        with pytest.raises(smalti.CompileError, match=re.escape(way_out)):
            getattr(T, name)


def test_every_option_is_listed_and_every_listed_module_exists():
    assert listed("Options") == set(smalti.PassConfigKey.__members__)
    assert listed("Modules") <= set(ALIASES)
