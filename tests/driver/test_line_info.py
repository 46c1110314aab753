"""What a profiler can read from a kernel: its name, and the program's lines."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import smalti
import smalti.language as T


@T.prim_func
def squared_exp(X: T.Tensor((64, 64), T.float32), Y: T.Tensor((64, 64), T.float32)):
    with T.Kernel(1):
        x = T.alloc_shared((64, 64), T.float32)
        y = T.alloc_fragment((64, 64), T.float32)
        T.copy(X, x)
        T.gemm(x, x, y, clear_accum=True)
        for i, j in T.Parallel(64, 64):
            Y[i, j] = T.exp(y[i, j])


def line_of(words: str) -> int:
    lines = Path(__file__).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if words in line)


def output(*command: object, given: str = "") -> str:
    return subprocess.check_output(list(map(str, command)), text=True, input=given)


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_a_cpu_kernels_instructions_have_the_programs_lines(compiler, tmp_path, monkeypatch):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("SMALTI_CXX", compiler)
    monkeypatch.setenv("SMALTI_CACHE_DIR", str(tmp_path))
    x = np.random.default_rng(0).standard_normal((64, 64), np.float32) / 8
    kernel = smalti.compile(squared_exp, [1], "cpu", line_info=True)
    np.testing.assert_allclose(kernel(x), np.exp(x.astype(float) @ x), rtol=1e-5)
    [library] = tmp_path.glob("*.so")
    listing = output("objdump", "-d", "--no-show-raw-insn", library)
    assert "<squared_exp_kernel>:" in listing
    products = re.findall(r"^ *(\w+):\s+(?:v?mulps|vfmadd|fml[as]|fmul)", listing, re.M)
    places = output("addr2line", "-e", library, given="\n".join(products))
    lines = {int(each) for each in re.findall(rf"{re.escape(__file__)}:(\d+)", places)}
    assert lines >= {line_of("T.gemm"), line_of("T.exp")}
    assert places.count(__file__) > 0.9 * len(products)


@pytest.mark.parametrize("how", ["option", "flag", "variable"])
def test_mapping_a_gpu_kernels_lines_changes_nothing_else(how, monkeypatch):
    plain = smalti.compile(squared_exp, target="cuda:sm_90a").get_kernel_source()
    options = {"option": {"line_info": True}, "flag": {"compile_flags": "-lineinfo"}}.get(how, {})
    monkeypatch.setenv("SMALTI_LINE_INFO", str(int(how == "variable")))
    mapped = smalti.compile(squared_exp, target="cuda:sm_90a", **options).get_kernel_source()
    assert re.sub(r"(?m)^#line .*\n", "", mapped) == plain
    assert re.search(rf'#line {line_of("T.exp")} "{re.escape(__file__)}"\n.*expf', mapped)
