"""The packages, used from outside the checkout. `make test` names its build in SMALTI_BUILD."""

import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
BUILD = os.environ.get("SMALTI_BUILD", "")
needs_build = pytest.mark.skipif(not BUILD, reason="needs the build of `make test`")


def run(*command: object, cwd: Path) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    words = list(map(str, command))
    done = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs_build
def test_the_wheel_and_then_the_cmake_package_work_alone(tmp_path):
    """One test, since both use the build folder."""
    pip = sys.executable, "-m", "pip"
    settings = "--no-build-isolation", "--config-settings", f"build-dir={BUILD}"
    run(*pip, "wheel", "--no-deps", *settings, "--wheel-dir", tmp_path, ".", cwd=ROOT)
    [wheel] = tmp_path.glob("*.whl")
    assert wheel.stat().st_size < 15e6
    assert ("cp312-abi3" in wheel.name) == (sys.version_info >= (3, 12))
    assert {"smalti/_core.pyi", "smalti/py.typed"} <= set(zipfile.ZipFile(wheel).namelist())

    run(sys.executable, "-m", "venv", "--without-pip", "clean", cwd=tmp_path)
    python = tmp_path / "clean/bin/python"
    run(*pip, "--python", python, "install", "--no-deps", "--no-compile", wheel, cwd=tmp_path)
    [packages] = tmp_path.glob("clean/lib/*/site-packages")
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / folder.name).symlink_to(folder)
    assert "It works" in run(python, Path(__file__).with_name("first_use.py"), cwd=tmp_path)
    assert "smalti[torch]" in run(python.with_name("smalti"), "doctor", cwd=tmp_path)

    run("cmake", "--install", BUILD, "--prefix", tmp_path / "prefix", cwd=ROOT)
    found = f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix"
    run("cmake", "-S", ROOT / "examples/cpp", "-B", "example", "-GNinja", found, cwd=tmp_path)
    run("cmake", "--build", "example", cwd=tmp_path)
    assert "The results agree" in run(tmp_path / "example/gemm", cwd=tmp_path)


@needs_build
def test_the_source_distribution_has_all_that_a_build_reads(tmp_path):
    script = f"import scikit_build_core.build as b; b.build_sdist({str(tmp_path)!r})"
    run(sys.executable, "-c", script, cwd=ROOT)
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    folders = "bindings", "cmake", "include", "machines", "python", "src"
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*.*"))
    needed = {str(p.relative_to(ROOT)) for p in paths if p.suffix not in (".pyc", ".so")}
    assert needed | {"CMakeLists.txt", "LICENSE"} <= held
    assert not any(name.startswith((".venv", "build/", "dist/")) for name in held)


def test_importing_brings_in_no_package_but_numpy(tmp_path):
    script = (
        f"import sys; sys.path.insert(0, {str(ROOT / 'python')!r}); import numpy\n"
        "before = set(sys.modules); import smalti\n"
        "print(*{each.split('.')[0] for each in set(sys.modules) - before})"
    )
    imported = set(run(sys.executable, "-c", script, cwd=tmp_path).split())
    assert imported - sys.stdlib_module_names - {"numpy"} == {"smalti"}
