"""Each family of instructions gives NumPy's values."""

import dataclasses
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import smalti
import smalti.language as T
from cpu_cases import PRODUCT_CASES, VECTOR_CASES, Case, products, products_in_place
from cpu_machines import PATHS, RUNNABLE, VECTOR_WIDTHS, machine, machine_with

CASES = PRODUCT_CASES | VECTOR_CASES

# Reads each tensor from a file, runs the first kernel's blocks, and writes the tensors back.
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
extern "C" void smalti_grid_0(const unsigned long*, long*);
extern "C" int smalti_run_0(void* const*, const unsigned long*, char*, long*, long, bool);
int main(int count, char** paths) {
  const size_t room = 1 << 24;
  void* tensors[16];
  size_t sizes[16];
  for (int i = 1; i < count; ++i) {
    sizes[i] = fread(tensors[i] = malloc(room), 1, room, fopen(paths[i], "r"));
  }
  long grid[4], block = 0;
  smalti_grid_0(0, grid);
  char* scratch = (char*)aligned_alloc(64, room);
  const long blocks = grid[0] * grid[1] * grid[2];
  const int failed = smalti_run_0(tensors + 1, 0, scratch, &block, blocks, false);
  for (int i = 1; i < count; ++i) fwrite(tensors[i], 1, sizes[i], fopen(paths[i], "w"));
  return failed;
}
"""

# Traps where the processor would: on tiles that are not configured, or whose shapes disagree.
TILE_MODEL = """
static signed char tiles[8][16][64];
static struct { char palette[16]; short bytes[16]; char rows[16]; } shapes;
static void load_tile(int t, const void* from, long pitch) {
  if (shapes.rows[t] == 0) __builtin_trap();
  for (int i = 0; i < shapes.rows[t]; ++i)
    __builtin_memcpy(tiles[t][i], (const char*)from + i * pitch, shapes.bytes[t]);
}
static void store_tile(int t, void* to, long pitch) {
  for (int i = 0; i < shapes.rows[t]; ++i)
    __builtin_memcpy((char*)to + i * pitch, tiles[t][i], shapes.bytes[t]);
}
static float widened(const signed char* row, int place) {
  const unsigned bits = ((const unsigned short*)row)[place] << 16;
  return *(const float*)&bits;
}
#define EACH(SIZE) \\
  if (shapes.rows[d] != shapes.rows[a] || shapes.bytes[d] != shapes.bytes[b] || \\
      shapes.bytes[a] != 4 * shapes.rows[b]) __builtin_trap(); \\
  for (int i = 0; i < shapes.rows[d]; ++i) for (int j = 0; j < shapes.bytes[d] / 4; ++j) \\
    for (int k = 0; k < shapes.bytes[a] / SIZE; ++k)
static void tdpbssd(int b, int a, int d) {
  EACH(1) ((int*)tiles[d][i])[j] += tiles[a][i][k] * tiles[b][k / 4][4 * j + k % 4];
}
static void tdpbf16ps(int b, int a, int d) {
  EACH(2) ((float*)tiles[d][i])[j] +=
      widened(tiles[a][i], k) * widened(tiles[b][k / 2], 2 * j + k % 2);
}
"""
TILE_CALLS = {
    r'tileloadd\w* \S+ %%tmm(\d)" :: "r"(.*), "r"(.*) : "memory"': r"load_tile(\1, \2, \3);",
    r'tilestored %%tmm(\d), \S+ :: "r"(.*), "r"(.*) : "memory"': r"store_tile(\1, \2, \3);",
    r'tilezero %%tmm(\d)" ::': r"__builtin_memset(tiles[\1], 0, 1024);",
    r'(tdp\w+) %%tmm(\d), %%tmm(\d), %%tmm(\d)" ::': r"\1(\2, \3, \4);",
    r'ldtilecfg %0" ::"m"(.*)': r"__builtin_memcpy(&shapes, &\1, 64);",
    r'tilerelease" ::': "shapes = {}",
}


def flags_of(source: str) -> list[str]:
    return re.findall(r"// Compile with: (.*)", source)[0].split()


def check_standalone(case: Case, source: str, folder: Path, compiler: str, *runner: str) -> None:
    """Builds the source into a program of its own, and checks what that computes."""
    (folder / "kernel.cpp").write_text(source)
    (folder / "driver.cpp").write_text(DRIVER)
    build = [compiler, *flags_of(source), "-static", "kernel.cpp", "driver.cpp"]
    subprocess.run(build, cwd=folder, check=True)
    tensors = case.inputs + case.blank_outputs()
    files = [folder / f"{number}.bin" for number in range(len(tensors))]
    for tensor, file in zip(tensors, files, strict=True):
        file.write_bytes(tensor.tobytes())
    subprocess.run([*runner, folder / "a.out", *files], check=True)
    pairs = list(zip(tensors, files, strict=True))[len(case.inputs) :]
    case.check([np.fromfile(file, like.dtype).reshape(like.shape) for like, file in pairs])


def check_on_model_of_tiles(case: Case, source: str, folder: Path) -> None:
    for pattern, call in TILE_CALLS.items():
        source = re.sub(rf'__asm__ volatile\("{pattern}\);?', call, source)
    assert "tmm" not in source
    check_standalone(case, TILE_MODEL + source, folder, "g++")


@pytest.mark.parametrize(
    ("path", "name"),
    [(path, name) for path in RUNNABLE for name in PRODUCT_CASES]
    + [(path, name) for path in VECTOR_WIDTHS for name in VECTOR_CASES],
)
def test_each_path_of_this_cpu_matches_numpy(path: str, name: str) -> None:
    case = CASES[name]()
    outputs = case.blank_outputs()
    smalti.compile(case.program, target=machine(path))(*case.inputs, *outputs)
    case.check(outputs)


@pytest.mark.parametrize("path", VECTOR_WIDTHS)
def test_approximate_functions_lose_a_bit_and_the_smallest_results(path: str) -> None:
    case = dataclasses.replace(CASES["functions"](), rtol=5e-7, atol=2e-38)
    outputs = case.blank_outputs()
    options = {smalti.PassConfigKey.TL_ENABLE_FAST_MATH: True}
    smalti.compile(case.program, target=machine(path), pass_configs=options)(*case.inputs, *outputs)
    case.check(outputs)


@pytest.mark.parametrize("path", VECTOR_WIDTHS)
@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_narrow_elements_are_copied_in_full_vectors_at_any_length(path, dtype):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n,), dtype), Y: T.Tensor((n,), dtype), Z: T.Tensor((200,), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(n):
                Y[i] = X[i]
            for i in T.Parallel(183):
                Z[i] = X[i]

    kernel = smalti.compile(main, target=machine(path))
    lanes = {"portable": 16, "avx2": 32, "avx512": 64}[path] // np.dtype(dtype).itemsize
    assert f"sm::store(&Y_[i_ * {lanes}], sm::load<{lanes}>" in kernel.get_kernel_source()
    assert f"sm::load_first<{lanes}>" in kernel.get_kernel_source()
    for length in range(1, 200):
        x = np.arange(1, length + 1).astype(dtype)
        y, z = np.full((2, 200), 7, dtype)
        kernel(x, y[:length], z)
        np.testing.assert_array_equal(y, np.pad(x, (0, 200 - length), constant_values=7))
        np.testing.assert_array_equal(z, [*np.pad(x, (0, 200))[:183], *[7] * 17])


def test_explain_names_what_is_not_vectorised() -> None:
    notes = smalti.compile(CASES["functions"]().program, target="cpu").explain()
    assert re.findall(r"(\w+) of float32 is computed one element", notes) == ["sin"]


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
@pytest.mark.parametrize("name", ["int8_products", "transposes", "narrow_floats", "functions"])
def test_clang_gives_the_same_values(name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SMALTI_CXX", "clang++")
    case = CASES[name]()
    outputs = case.blank_outputs()
    smalti.compile(case.program, target="cpu")(*case.inputs, *outputs)
    case.check(outputs)


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="needs g++-aarch64-linux-gnu and qemu-user",
)
@pytest.mark.parametrize(
    "name",
    ["float32_products", "float64_products", "int8_products", "narrow_floats", "functions"],
)
def test_neon_matches_numpy_under_qemu(name: str, tmp_path: Path) -> None:
    case = CASES[name]()
    target = machine_with(["neon", "neon_dot"], "aarch64")
    source = smalti.compile(case.program, target=target).get_kernel_source()
    assert "products" not in name or re.search(r"void neon(_dot)?_(fmla|sdot)", source)
    check_standalone(case, source, tmp_path, "aarch64-linux-gnu-g++", "qemu-aarch64")


@pytest.mark.skipif("avx2" not in RUNNABLE, reason="needs AVX2")
@pytest.mark.parametrize(
    ("dtype", "tile", "mix", "remark"),
    [
        ("bfloat16", (48, 48, 64), True, "blocks of 32×32;"),
        ("int8", (17, 32, 256), True, "17×32, shortened"),
        ("int8", (17, 32, 64), False, "17×32, padded"),
        ("bfloat16", (40, 48, 64), False, "32×32, padded"),
        ("bfloat16", (21, 43, 70), True, "shortened"),
    ],
)
def test_amx_matches_numpy_on_a_model_of_its_tiles(
    dtype: str, tile: tuple[int, int, int], mix: bool, remark: str, tmp_path: Path
) -> None:
    case = products(dtype, dtype, "int32" if dtype == "int8" else "float32", tile)
    target = machine_with(["avx2", "amx_bf16", "amx_int8"])
    kernel = smalti.compile(case.program, target=target, mix=mix)
    assert remark in kernel.explain()
    check_on_model_of_tiles(case, kernel.get_kernel_source(), tmp_path)


@pytest.mark.skipif("avx2" not in RUNNABLE, reason="needs AVX2")
def test_amx_works_on_tensors_in_place(tmp_path: Path) -> None:
    case = products_in_place("bfloat16", "float32", (32, 32, 32), turned=False)
    kernel = smalti.compile(case.program, target=machine_with(["avx2", "amx_bf16"]))
    assert "packed copy" not in kernel.explain()
    check_on_model_of_tiles(case, kernel.get_kernel_source(), tmp_path)


def test_a_loop_along_k_is_one_call_on_the_tensors_themselves() -> None:
    kernel = smalti.compile(CASES["turned_in_place"]().program, target="cpu")
    assert "packed copy" not in kernel.explain()
    assert "i64 repeats" in kernel.get_kernel_source()


@pytest.mark.parametrize(
    ("features", "dtype", "instruction"),
    [
        (PATHS["avx2"][0], "int8", "avx2.vpmaddwd"),
        (PATHS["avx_vnni"][0], "int8", "avx_vnni.vpdpbusd"),
        (["avx2", "avx512", "avx512_bf16"], "bfloat16", "avx512.vfmadd"),
        (PATHS["avx512_dot"][0], "bfloat16", "fast_bf16_dot.vdpbf16ps"),
        (PATHS["amx"][0], "bfloat16", "amx_bf16.tdpbf16ps"),
        (PATHS["amx"][0], "int8", "amx_int8.tdpbssd"),
    ],
)
def test_the_fastest_instruction_is_chosen_and_assembles(
    features: list[str], dtype: str, instruction: str, tmp_path: Path
) -> None:
    case = products(dtype, dtype, "int32" if dtype == "int8" else "float32", (16, 16, 64))
    kernel = smalti.compile(case.program, target=machine_with(features, "x86_64"))
    assert f"uses {instruction}" in kernel.explain()
    if "avx2" in RUNNABLE:
        source = kernel.get_kernel_source()
        command = ["g++", *flags_of(source), "-c", "-xc++", "-", "-o", tmp_path / "kernel.o"]
        subprocess.run(command, input=source, text=True, check=True)


def test_explain_says_why_a_faster_instruction_is_not_used() -> None:
    case = products("bfloat16", "bfloat16", "float32", (32, 32, 63))
    kernel = smalti.compile(case.program, target=machine_with(PATHS["amx"][0], "x86_64"))
    assert "tdpbf16ps.bfloat16.bfloat16 needs k to be a multiple of 2" in kernel.explain()


def test_a_kernel_for_another_processor_refuses_to_run() -> None:
    case = CASES["branches"]()
    other = machine_with([], "aarch64" if "avx2" in RUNNABLE else "x86_64")
    with pytest.raises(smalti.Error, match="which this one lacks"):
        smalti.compile(case.program, target=other)(*case.inputs, *case.blank_outputs())
