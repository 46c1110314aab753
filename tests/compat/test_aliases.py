"""Programs that import TileLang."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import smalti

SCRIPT = """
import sys

import numpy as np
import tilelang
import tilelang.language as T
import tilelang.testing
from sibling import SIZE
from tilelang import tvm
from tilelang.autotuner import *
from tvm import DataType, tirx


@autotune(configs=[{"threads": 32}], warmup=0, rep=0)
@jit(out_idx=-1, pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def nibbles(threads=None):
    @T.prim_func
    def main(X: T.Tensor(SIZE, "uint8"), Y: T.Tensor(SIZE, "int32")):
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(SIZE):
                Y[i] = X[i] >> DataType("int4").bits & tirx.const(15, "uint8")

    return main


if __name__ == "__main__":
    print(sys.argv[1:], nibbles()(np.array([0x12, 0xF0], np.uint8)), tvm.tirx is tirx)
"""


def python(*arguments, **options):
    path = str(Path(smalti.__file__).parents[1])
    environment = {**os.environ, "PYTHONPATH": path, "SMALTI_TARGET": "reference"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, **options)


@pytest.mark.parametrize("as_module", [False, True])
def test_a_script_runs_as_main_with_its_arguments_and_its_siblings(tmp_path, as_module):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "sibling.py").write_text("SIZE = 2")
    which = ["-m", "script"] if as_module else [tmp_path / "script.py"]
    done = python("-m", "smalti.compat", *which, "--flag", cwd=tmp_path if as_module else None)
    assert done.stdout == "['--flag'] [ 1 15] True\n", done.stderr


def test_a_missing_script_is_named():
    done = python("-m", "smalti.compat", "absent.py")
    assert done.returncode == 1 and "there is no file absent.py" in done.stderr


def test_aliasing_refuses_to_replace_an_imported_tilelang():
    script = "import sys, smalti.compat as c; sys.modules['tilelang'] = sys; c.alias_tilelang()"
    assert "tilelang is already imported" in python("-c", script).stderr
