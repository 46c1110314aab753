"""Covers reach a CPU's code, give NumPy's values, and are shown."""

import re
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

import smalti
import smalti.language as T
from cpu_cases import products, sample
from cpu_machines import PATHS, RUNNABLE, machine_with

needs_avx2 = pytest.mark.skipif("avx2" not in RUNNABLE, reason="needs AVX2")
WITH_ADDERS = "fma = 2, add = 2"
SECOND_UNIT = """
    [[instruction]]
    name = "side.multiply_add"
    sum = "int32"
    a = "int32"
    b = "int32"
    shape = [1, 4, 1]
    unit = "side"
    latency = 4
    interval = 1.5
    spelling = "$d -= -$a * $b; /* on the side */"
"""


def run(case, target, **options):
    kernel = smalti.compile(case.program, target=target, **options)
    outputs = case.blank_outputs()
    kernel(*case.inputs, *outputs)
    case.check(outputs)
    return kernel


def source_only(features, tile, types=("float32",) * 3, units=WITH_ADDERS, **options):
    """The kernel is for a processor that nobody has, so it is not built."""
    target = machine_with([*features, "neon_dot"], "x86_64", units)
    return smalti.compile(products(*types, tile).program, target=target, **options)


@pytest.mark.parametrize("path", [path for path in ("avx2", "avx512") if path in RUNNABLE])
def test_paired_products_match_numpy_at_ragged_sizes(path, monkeypatch):
    monkeypatch.setenv("SMALTI_COVER", "paired")
    case = products("float32", "float32", "float32", (63, 91, 138))
    case.atol = 3e-4
    kernel = run(case, machine_with(PATHS[path][0], units=WITH_ADDERS), fast_math=True)
    assert all(f"{path}.paired.float32" in cover.name for cover in kernel.explain().covers)


@pytest.mark.parametrize(
    "change", [{"fast_math": False}, {"mix": False}, {"units": "fma = 2"}, {"tile": (60, 64, 127)}]
)
def test_products_pair_only_with_consent_adders_and_an_even_depth(change):
    settings = {"tile": (60, 64, 128), "fast_math": True}
    assert "paired" in source_only(["avx2", "avx512"], **settings).explain()
    assert "paired" not in source_only(["avx2", "avx512"], **settings | change).explain()


def test_products_do_not_pair_in_sixteen_registers():
    assert "paired" not in source_only(["avx2"], (60, 64, 128), fast_math=True).explain()


@needs_avx2
def test_the_terms_of_paired_products_follow_every_write_of_an_operand(monkeypatch):
    @T.prim_func
    def main(X: T.Tensor((32, 32), "float32"), Out: T.Tensor((32, 32), "float32")):
        with T.Kernel(1):
            a = T.alloc_shared((32, 32), "float32")
            b = T.alloc_shared((32, 32), "float32")
            c = T.alloc_fragment((32, 32), "float32")
            T.copy(X, a)
            T.copy(X, b)
            T.clear(c)
            for step in T.serial(5):
                T.gemm(a, b, c)
                if step == 0:
                    a[3, 5] = 9
                    continue
                if step == 1:
                    T.gemm(c, X, a, clear_accum=True)
                if step == 2:
                    b[7, 2] = -4
            T.copy(c, Out)

    monkeypatch.setenv("SMALTI_COVER", "paired")
    x = np.random.default_rng(0).integers(-1, 2, (32, 32)).astype(np.float32)
    kernel = smalti.compile(main, out_idx=[1], target=machine_with(["avx2"]), fast_math=True)
    assert "paired" in kernel.explain()
    np.testing.assert_array_equal(kernel(x), smalti.compile(main, [1], "reference")(x))


@needs_avx2
@pytest.mark.parametrize(
    ("features", "types", "wanted", "mnemonics"),
    [
        (["avx2"], ("float32",) * 3, "paired", ("vfmadd231ps", "vaddps")),
        (
            [*PATHS["amx"][0], "avx512_vnni"],
            ("uint8", "int8", "int32"),
            "vpdp",
            ("tdpbusd", "vpdp"),
        ),
        (PATHS["amx"][0], ("bfloat16", "bfloat16", "float32"), "vdpbf", ("tdpbf16ps", "vdpbf16ps")),
    ],
)
def test_both_instructions_take_turns_in_the_assembly_and_nothing_spills(
    features, types, wanted, mnemonics, monkeypatch
):
    monkeypatch.setenv("SMALTI_COVER", wanted)
    tile = (30, 32, 256) if wanted == "paired" else (33, 32, 256)
    source = source_only(features, tile, types, fast_math=True).get_kernel_source()
    flags = re.findall(r"// Compile with: (.*)", source)[0].split()[:-1]
    command = ["g++", *flags, "-S", "-xc++", "-", "-o", "-"]
    assembly = subprocess.run(command, input=source, text=True, check=True, capture_output=True)
    functions = re.findall(r"(?s)\n_ZL\w+_m\d+n.*?cfi_endproc", assembly.stdout)
    body = max(functions, key=lambda text: text.count(mnemonics[1]))
    order = "".join(str(mnemonics.index(each)) for each in re.findall("|".join(mnemonics), body))
    assert order.count("01") >= 2
    assert not re.search(r"[yz]mm.*\(%r[sb]p\)|\(%r[sb]p\).*[yz]mm", body)


def test_an_instruction_from_a_machine_file_joins_the_cover():
    case = products("int32", "int32", "int32", (12, 16, 32))
    target = machine_with([], units="fma = 2, side = 1", more=SECOND_UNIT)
    kernel = run(case, target)
    assert "1/2 side.multiply_add" in kernel.explain()
    assert "on the side" in kernel.get_kernel_source()
    assert kernel.explain().covers[0].loads["side"] > 0.5
    assert " + " not in smalti.compile(case.program, target=target, mix=False).explain()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[1, 4, 1]", "[1, 8, 1]", r"choose from: \[1, 4, 1\]"),
        ('unit = "side"', 'unit = "sied"', "unknown unit 'sied'"),
        ("* $b", "", r"must use \$d, \$a and \$b"),
        ('b = "int32"', 'b = "int8"', "equally wide"),
        ('a = "int32"', 'a = "float32"', "unknown type 'float32'"),
        ("1.5", "0", "positive number of cycles"),
        ("side.multiply_add", "ex2", "a name of its own"),
        ("[[instruction]]", "[instruction]", r"Start each with \[\[instruction\]\]"),
    ],
)
def test_a_mistake_in_an_added_instruction_is_refused(old, new, message):
    with pytest.raises(smalti.CompileError, match=message):
        machine_with([], units="side = 1", more=SECOND_UNIT.replace(old, new))


def test_explain_gives_covers_that_hold_each_point_once_and_draws_them(tmp_path):
    explanation = source_only(["avx2", "avx512"], (63, 91, 138), fast_math=True).explain()
    assert re.search(r"predicted loads: .*fma \d+%.*add \d+%", explanation)
    cover = explanation.covers[0]
    times = np.zeros(cover.extents, int)
    for patch in cover.patches:
        for place in np.ndindex(*patch.counts):
            for piece in patch.pieces:
                first = np.multiply(place, patch.block) + patch.origin + piece.origin
                times[tuple(map(slice, first, first + piece.extents))] += 1
    assert (times == 1).all()
    assert cover.candidates[cover.name] < next(iter(cover.candidates.values()))
    drawing = explanation.draw(tmp_path / "covers.svg")
    assert (tmp_path / "covers.svg").read_text(encoding="utf-8") == drawing
    texts = {each.text for each in ElementTree.fromstring(drawing).iter()}
    assert {"avx512.paired.float32", "add", "m = 63 down, n = 91 across"} <= texts


def convolution(dtype, sums, shift=0):
    """With a `shift`, the filter moves through the image too, and the loops are no product."""

    @T.prim_func
    def main(
        X: T.Tensor((6, 9, 5), dtype), W: T.Tensor((20, 3, 5), dtype), Y: T.Tensor((6, 9, 20), sums)
    ):
        with T.Kernel(1):
            for i, j, f in T.Parallel(6, 9, 20):
                for r in T.serial(3):
                    for c in T.serial(5):
                        Y[i, j, f] += T.cast(W[f, r, c], sums) * X[i, j + r - 1 + shift * f, c]

    return main


@pytest.mark.parametrize(
    ("dtype", "sums", "shift", "fast_math", "is_matched"),
    [
        ("int8", "int32", 0, False, True),
        ("float32", "float32", 0, True, True),
        ("float32", "float32", 0, False, False),
        ("int8", "int32", 1, False, False),
    ],
)
def test_a_convolution_in_plain_loops_runs_on_microkernels(
    dtype, sums, shift, fast_math, is_matched
):
    x, w, y = sample(dtype, 6, 9, 5), sample(dtype, 20, 3, 5), np.ones((6, 9, 20), sums)
    kernel = smalti.compile(convolution(dtype, sums, shift), target="cpu", fast_math=fast_math)
    assert [cover.extents for cover in kernel.explain().covers] == [[54, 20, 15]] * is_matched
    kernel(x, w, y)
    padded = np.pad(x.astype(float), [(0, 0), (1, 30), (0, 0)])
    for f in range(20):
        wanted = 1 + sum(padded[:, r + shift * f :][:, :9] @ w[f, r] for r in range(3))
        np.testing.assert_allclose(y[..., f], wanted, atol=1e-5)
