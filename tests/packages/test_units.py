"""cmake/group_sources.py keeps apart the files that would change each other's meaning."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "cmake" / "group_sources.py"


def source(public: str = "", private: str = "", namespace: str = "a", head: str = "") -> str:
    hidden = f"namespace {{\n{private}\n}}  // namespace"
    return f"{head}\nnamespace {namespace} {{\n{hidden}\n{public}\n}}\n"


@pytest.mark.parametrize(
    ("first", "second", "units"),
    [
        (source(private="int f(int);"), source(private="int g(long);"), 1),
        (source(private="int f(int);"), source(private="int f(long);"), 2),
        (source(private="int f(int);"), source("int x = f(1);", namespace="a::inner"), 2),
        (source(private="int f(int);", namespace="b"), source(private="int f(long);"), 1),
        (source(private="int f(int);"), source('int x = y.f("f");  // f'), 1),
        (source(private="struct Shared {};"), source(head='#include "shared.h"'), 2),
        (source(private="constexpr int kMost = 1;"), source("int x = kMost;"), 2),
        (source(private="std::function<void(int)> make(int);"), source("auto x = make(1);"), 2),
        (source(private="const std::map<int, int>& all() {}"), source("auto x = all();"), 2),
        (source(private="std::vector<int>\nlisted(int);"), source("auto x = listed(1);"), 2),
        (source(private="using b::Thing;"), source("Thing x;"), 2),
        (source("constexpr int kA = 1, kB = 2;"), source("int x = kB;"), 2),
        (source("static int f();"), source(), 2),
        (source(head="#define LIMIT 1"), source(), 2),
    ],
)
def test_files_share_a_unit_only_if_their_names_cannot_meet(first, second, units, tmp_path):
    (tmp_path / "shared.h").write_text("namespace a {\nstruct Shared {};\n}\n")
    (tmp_path / "1.cpp").write_text(first)
    (tmp_path / "2.cpp").write_text(second)
    command = [sys.executable, "-S", SCRIPT, tmp_path, tmp_path / "unit", "1", "1.cpp", "2.cpp"]
    assert len(subprocess.check_output(command, text=True).split(";")) == units
