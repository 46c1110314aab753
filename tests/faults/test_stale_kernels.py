"""Kernels that differ are never confused, and those that do not are compiled once."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import smalti
import smalti.language as T
from cpu_machines import VECTOR_WIDTHS, machine

OFFSET = 1.0


@T.macro
def add(x, y):
    return x + y


@T.macro
def subtract(x, y):
    return x - y


def result_of(target, kernel, size=8):
    x = np.ones(size, np.float32)
    target.call(kernel, x)
    return set(x.tolist())


def test_a_captured_variable_a_global_and_a_macro_each_make_a_new_kernel(target, monkeypatch):
    scale, combine = 2.0, add

    @smalti.jit(target=target)
    def factory():
        @T.prim_func
        def kernel(X: T.Tensor((8,), T.float32)):
            with T.Kernel(1):
                for i in T.Parallel(8):
                    X[i] = combine(X[i] * scale, OFFSET)

        return kernel

    assert result_of(target, factory()) == {3}
    assert factory() is factory()
    scale = 2.0 + 2**-20
    assert result_of(target, factory()) == {3 + 2**-20}
    scale = 5.0
    monkeypatch.setitem(globals(), "OFFSET", 2.0)
    assert result_of(target, factory()) == {7}
    combine = subtract
    assert result_of(target, factory()) == {3}


def test_a_dynamic_size_never_recompiles(target):
    size = T.dynamic("size")

    @smalti.jit(target=target)
    def increment(X):
        X: T.Tensor((size,), T.float32)
        with T.Kernel(T.ceildiv(size, 64)) as bx:
            for i in T.Parallel(64):
                X[bx * 64 + i] += 1

    sizes = [1, 64, 100]
    assert [result_of(target, increment, n) for n in sizes] == [{2}] * 3
    kernels = {id(increment.compile(np.ones(n, np.float32))) for n in sizes}
    assert len(kernels) == 1


SCRIPT = """
import sys
import smalti
import smalti.language as T

@T.prim_func
def kernel(X: T.Tensor((64,), T.float32)):
    with T.Kernel(1):
        for i in T.Parallel(64):
            X[i] = T.exp(X[i]) / X[i]

smalti.compile(kernel, target=sys.argv[1], fast_math=sys.argv[2] == "fast")
"""


def entries_after(tmp_path, target, option="exact", **environment):
    """Compiles in a new process, and gives the cache's files with the identity of each."""
    (tmp_path / "script.py").write_text(SCRIPT)
    environment |= {"SMALTI_CACHE_DIR": str(tmp_path / "cache")}
    environment |= {"PYTHONPATH": str(Path(smalti.__file__).parents[1])}
    command = [sys.executable, tmp_path / "script.py", target, option]
    subprocess.run(command, env={**os.environ, **environment}, check=True)
    return {(path, path.stat().st_ino) for path in tmp_path.glob("cache/**/*") if path.is_file()}


@pytest.mark.parametrize("native", ["cpu", "cuda:sm_90a"])
def test_an_unchanged_kernel_hits_the_cache_across_processes(tmp_path, native):
    first = entries_after(tmp_path, native)
    assert first
    assert entries_after(tmp_path, native) == first


def test_an_option_or_an_architecture_makes_a_new_entry(tmp_path):
    first = entries_after(tmp_path, "cuda:sm_90a")
    second = entries_after(tmp_path, "cuda:sm_90a", "fast")
    assert first < second < entries_after(tmp_path, "cuda:sm_80")


def test_each_set_of_cpu_features_makes_a_new_entry(tmp_path, monkeypatch):
    @T.prim_func
    def triple(X: T.Tensor((1001,), T.float32)):
        with T.Kernel(1):
            for i in T.Parallel(1001):
                X[i] *= 3

    monkeypatch.setenv("SMALTI_CACHE_DIR", str(tmp_path))
    entries = [0]
    for path in VECTOR_WIDTHS:
        smalti.compile(triple, target=machine(path))
        entries.append(sum(each.is_file() for each in tmp_path.rglob("*")))
    assert entries == sorted(set(entries))
