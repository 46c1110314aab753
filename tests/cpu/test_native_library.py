"""Finding the system's compiler, and doing without it once a kernel is cached."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import smalti
import smalti.language as T


def filled_with(value: int) -> np.ndarray:
    @T.prim_func
    def main(Out: T.Tensor((8,), "int32")):
        with T.Kernel(1):
            T.fill(Out, value)

    return smalti.compile(main, out_idx=[0], target="cpu")()


def script(folder: Path, text: str) -> str:
    path = folder / "compiler"
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)
    return str(path)


def test_a_missing_compiler_is_named(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("SMALTI_CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(smalti.CompileError, match=r"apt install g\+\+"):
        filled_with(1)


def test_a_failing_compiler_is_quoted(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SMALTI_CXX", script(tmp_path, "echo out of luck >&2; exit 1"))
    with pytest.raises(smalti.CompileError, match="out of luck"):
        filled_with(1)


def test_only_a_new_kernel_is_compiled(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    compiler = shutil.which("g++") or shutil.which("clang++")
    monkeypatch.setenv("SMALTI_CXX", script(tmp_path, f'echo >> $0.log; exec {compiler} "$@"'))
    monkeypatch.setenv("SMALTI_CACHE_DIR", str(tmp_path / "cache"))
    assert [filled_with(value)[7] for value in (1, 2, 1, 2)] == [1, 2, 1, 2]
    assert (tmp_path / "compiler.log").read_text() == "\n\n"
