"""Kernels that are defined in no file."""

import contextlib
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

import smalti

SESSION = """import smalti, smalti.language as T
def filler(size):
    @T.prim_func
    def main(Out: T.Tensor(size, "int32")):
        with T.Kernel(1):
            if size > 0:
                T.fill(Out, 1)
    return main

first = filler
def filler(size):
    @T.prim_func
    def main(Out: T.Tensor(size, "int32")):
        with T.Kernel(1):
            if size > 0:
                T.fill(Out, 2)
    return main

print("got", [int(smalti.compile(f(4), [0], "reference")()[0]) for f in (first, filler)])
exit()
"""


@pytest.mark.parametrize("way", ["terminal", "redirected", "interactive", "argument"])
def test_each_definition_keeps_its_own_source(way, tmp_path):
    folders = {"PYTHONPATH": str(Path(smalti.__file__).parents[1]), "HOME": str(tmp_path)}
    options = {"env": os.environ | folders | {"TERM": "dumb"}, "stderr": subprocess.STDOUT}
    (tmp_path / "typed").write_text(SESSION)
    if way == "terminal":
        pytest.importorskip("readline")
        ours, theirs = pty.openpty()
        child = subprocess.Popen([sys.executable], stdin=theirs, stdout=theirs, **options)
        os.close(theirs)
        os.write(ours, SESSION.encode())
        output = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while piece := terminal.read(4096):
                output += piece
        child.wait()
    else:
        words = {"redirected": [], "interactive": ["-i"], "argument": ["-c", SESSION]}[way]
        with open(tmp_path / "typed") as typed:
            output = subprocess.check_output([sys.executable, *words], stdin=typed, **options)
    assert b"got [1, 2]" in output, output.decode()
