"""Emitted projects give the interpreter's results.

They always run on the host-side model in metalium_model/. With SMALTI_METALIUM set to the prefix of
a TT-Metalium, they are also built against it; and with TT_METAL_HOME too, they are run by it,
on the card or the simulator (TT_METAL_SIMULATOR) of the chip that SMALTI_METALIUM_CHIP names.
"""

import copy
import os
import re
from collections.abc import Callable
from pathlib import Path

import pytest
import torch

import smalti
import smalti.language as T
from examples.expert_product import expert_product
from examples.flash_attention import flash_attention
from examples.gemm import gemm
from examples.paged_attention import paged_attention
from mesh_kernels import (
    SMALL,
    WORMHOLE,
    arguments,
    broadcasts,
    cross_entropy,
    every_operation,
    interpreted,
    matrix_unit_work,
    searched_experts,
    small_mesh,
    widened,
)
from metalium_runs import build_on_model, build_with_metalium, run


@T.prim_func
def long_rows(X: T.Tensor((5, 3000), T.float16), Out: T.Tensor((5, 3000), T.float16)):
    with T.Kernel(5) as row:
        x = T.alloc_fragment((3072,), T.float32)
        total = T.alloc_fragment((1,), T.float32)
        T.copy(X[row, 0], x)
        T.reduce_abssum(x, total, dim=0)
        for i in T.Parallel(3072):
            Out[row, i] = x[i] * 3000 / total[0] + i * 0.001


def with_feature(
    func: T.PrimFunc, machine: str | smalti.Machine, *features: str, **options
) -> smalti.mesh.Plan:
    plans = smalti.mesh.plan(func, machine, topk=300, **options)
    return next(plan for plan in plans if all(each in plan.explain() for each in features))


#: Each makes a plan, from the name of a chip and a smaller one like it.
CASES: dict[str, Callable[[str, smalti.Machine], smalti.mesh.Plan]] = {
    **{
        name: lambda chip, _, make=make: smalti.mesh.plan(make(), chip)[0]
        for name, make in SMALL.items()
    },
    "kept": lambda _, small: with_feature(SMALL["gemm"](), small, "kept", "bundles", "multicast"),
    "split": lambda chip, _: with_feature(gemm(30, 100, 2000, 32, 64, 64, relu=True), chip, "tree"),
    "long rows": lambda chip, _: smalti.mesh.plan(long_rows, chip, fast_math=True)[0],
    "cross-entropy": lambda chip, _: smalti.mesh.plan(cross_entropy, chip)[0],
    "searched experts": lambda chip, _: smalti.mesh.plan(searched_experts, chip)[0],
    "4-bit experts": lambda chip, _: with_feature(
        expert_product(150, 4, 100, 70, 32, 64, 64, weight_dtype="int4"), chip, "floats of 4 bits"
    ),
}
#: The same, with fast_math.
FAST: dict[str, Callable[[str], smalti.mesh.Plan]] = {
    **{
        name: lambda chip, make=SMALL[name]: smalti.mesh.plan(make(), chip, fast_math=True)[0]
        for name in ("decode", "mamba")
    },
    **{
        f"{dtype} attention": lambda chip, dtype=dtype: with_feature(
            flash_attention(1, 1, 300, 64, 128, 256, dtype=dtype, causal=dtype == "bfloat16"),
            chip,
            "row_maximum",
            "subtract_broadcast_column + exp2.quadratic",
            "while the vector unit",
            fast_math=True,
        )
        for dtype in ("bfloat16", "float16")
    },
    "split softmax": lambda chip: with_feature(
        paged_attention(3, 2, 5, 64, 14, 64, 4, skip_unused=False),
        chip,
        "split (4)",
        fast_math=True,
    ),
    "block floats": lambda chip: with_feature(
        SMALL["gemm"](), chip, "floats of 8 bits", fidelity="HiFi2", formats={"B": "bfloat8_b"}
    ),
}


#: The model sees these as any use of a circular buffer.
TOKENS = ("tensix.publish", "tensix.await")


@pytest.fixture(params=["model", "metalium"])
def execute(request: pytest.FixtureRequest, tmp_path: Path) -> Callable:
    prefix = os.environ.get("SMALTI_METALIUM")
    if request.param == "metalium" and not prefix:
        pytest.skip("SMALTI_METALIUM is not set")

    def build_and_run(plan: smalti.mesh.Plan, values: list) -> torch.Tensor:
        if request.param == "model":
            calls = plan.simulate(*copy.deepcopy(values)).calls
            found, printed = run(build_on_model(plan, tmp_path), plan.func, values)
            # The simulator has timed the very calls that the kernels make.
            made = {
                f"tensix.{name}": int(count) for name, count in map(str.split, printed.splitlines())
            }
            assert made == {
                name: count for name, count in calls.items() if count and name not in TOKENS
            }
            return found
        program = build_with_metalium(plan, tmp_path, prefix)
        if "TT_METAL_HOME" not in os.environ:
            pytest.skip("the host program was built; TT_METAL_HOME is not set, so it was not run")
        return run(program, plan.func, values)[0]

    return build_and_run


def assert_near(found: torch.Tensor, expected: torch.Tensor, share: float) -> None:
    """Within that share of the largest element. What no block writes keeps its NaNs."""
    margin = share * expected.float().nan_to_num().abs().max().item()
    torch.testing.assert_close(
        found.float(), expected.float(), rtol=1e-2, atol=margin, equal_nan=True
    )


CHIP = os.environ.get("SMALTI_METALIUM_CHIP", "wormhole")


@pytest.mark.parametrize("name", CASES)
def test_an_emitted_kernel_matches_the_interpreter(name: str, execute, tmp_path: Path) -> None:
    plan = CASES[name](CHIP, small_mesh(tmp_path, 160, CHIP))
    expected = interpreted(plan.func).float()
    found = execute(plan, arguments(plan.func)).float()
    # The matrix unit keeps few bits of its partial sums.
    assert_near(found, expected, 2e-3)


@pytest.mark.parametrize("name", FAST)
def test_a_fast_kernel_is_near_the_interpreter(name: str, execute) -> None:
    plan = FAST[name](CHIP)
    assert_near(execute(plan, arguments(plan.func)), interpreted(plan.func), 1e-2)


def test_the_matrix_unit_adds_multiplies_and_reduces(execute) -> None:
    [plan] = smalti.mesh.plan(matrix_unit_work, CHIP, fast_math=True)
    kinds = ("add", "subtract", "multiply", "row_maximum", "column_maximum", "product")
    assert {f"tensix.{kind}" for kind in kinds} <= set(plan.simulate().calls)
    found, expected = execute(plan, arguments(plan.func)), interpreted(plan.func)
    assert_near(found[:5], expected[:5], 3e-4)
    assert_near(found[5:], expected[5:], 3e-3)


def broadcast_inputs(func: T.PrimFunc) -> tuple[list, torch.Tensor]:
    """With the infinities of a mask, which float16 lacks on the chip; and what they give."""
    values = arguments(func)
    if values[1].dtype != torch.float16:
        values[1][5] = values[1][:, 70] = -torch.inf
    expected = copy.deepcopy(values)
    smalti.compile(func, target="reference")(*expected)
    return values, expected[-1]


@pytest.mark.parametrize(("dtype", "narrow"), [("float32", "bfloat16"), ("float16", "float16")])
def test_the_matrix_unit_broadcasts(dtype: str, narrow: str, execute) -> None:
    [plan] = smalti.mesh.plan(broadcasts(dtype, narrow), CHIP, fast_math=True)
    kinds = ("add", "subtract", "multiply") if dtype == "float32" else ("add", "subtract")
    sides = ("row", "column", "scalar")
    calls = {f"tensix.{kind}_broadcast_{side}" for kind in kinds for side in sides}
    assert calls <= set(plan.simulate().calls)
    values, expected = broadcast_inputs(plan.func)
    found = execute(plan, values)
    assert_near(found[:9], expected[:9], 1e-3)
    # A vector that is only repeated keeps all its bits.
    assert torch.equal(found[9:], expected[9:])


def test_exact_broadcasts_need_no_fast_math(execute) -> None:
    wide, narrow = (smalti.mesh.plan(broadcasts(each), CHIP)[0] for each in ("float32", "bfloat16"))
    assert "broadcast" not in wide.explain()
    calls = {f"tensix.add_broadcast_{side}" for side in ("row", "column", "scalar")}
    assert calls <= set(narrow.simulate().calls)
    values, expected = broadcast_inputs(narrow.func)
    assert torch.equal(execute(narrow, values), expected)


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int8", "uint8"])
def test_narrow_integers_are_exact_as_block_floats(dtype: str, execute) -> None:
    plan = with_feature(widened(dtype), CHIP, f"floats of {dtype[-1]} bits")
    assert torch.equal(execute(plan, arguments(plan.func)), interpreted(plan.func))


def test_one_phase_multiplies_block_floats_of_four_bits(execute) -> None:
    func = gemm(70, 100, 64, 32, 64, 64, dtype="bfloat16")
    formats = dict.fromkeys("AB", "bfloat4_b")
    [plan] = smalti.mesh.plan(func, CHIP, fidelity="LoFi", formats=formats)
    # Nothing rounds these, nor any sum of 64 of their products.
    a, b, c = (each.mul(2).round().clamp(-2, 2) for each in arguments(func))
    assert torch.equal(execute(plan, [a, b, c]).double(), a.double() @ b.double())


@pytest.mark.parametrize("chip", ["wormhole", "blackhole"])
def test_a_plan_that_fills_the_scratchpad_fits_the_chip(chip: str, tmp_path: Path) -> None:
    text = WORMHOLE.with_stem(chip).read_text()
    kibibytes = int(re.findall(r'scratchpad = "(\d+) KiB"', text)[0])
    shape = (32, kibibytes // 4 * 32)

    @T.prim_func
    def doubled(X: T.Tensor(shape, T.bfloat16), Out: T.Tensor(shape, T.bfloat16)):
        with T.Kernel(1):
            for i, j in T.Parallel(*shape):
                Out[i, j] = X[i, j] * 2

    plan = with_feature(doubled, chip, f"1×1 cores, each using {kibibytes // 4 * 4} KiB")
    values = arguments(doubled)
    assert torch.equal(run(build_on_model(plan, tmp_path), doubled, values)[0], values[0] * 2)


def test_a_chip_with_too_few_cores_says_so(tmp_path: Path) -> None:
    path = tmp_path / "tall.toml"
    rows = "core_rows = [1, 2, 3, 4, 5, 7, 8, 9, 10]"
    path.write_text(re.sub(r"core_rows = .*", rows, WORMHOLE.read_text()))
    func = gemm(9 * 32, 8 * 32, 32, 32, 32, 32)
    plan = with_feature(func, smalti.Machine.load(str(path)), "8×9 cores,")
    with pytest.raises(AssertionError, match="needs 8x9 cores, and the chip gives programs 8x8"):
        run(build_on_model(plan, tmp_path / "project"), func, arguments(func))


@pytest.mark.parametrize("step", [64, 48])
def test_an_offset_past_32_bits_stays_outside_its_tensor(step: int, execute) -> None:
    @T.prim_func
    def moved(
        X: T.Tensor((128, 32), T.float32),
        Places: T.Tensor((2, 4), T.int32),
        Out: T.Tensor((256, 32), T.float32),
    ):
        with T.Kernel(4) as block:
            x = T.alloc_shared((32, 32), T.float32)
            T.copy(X[Places[0, block] * step, 0], x)
            T.copy(x, Out[Places[1, block] * step, 0])

    # Each product of the large ones is 0 in 32 bits, and so is its number of pages.
    places = torch.tensor([[1, -(2**31), 2**30, 1], [1, 2, 3, -(2**31)]], dtype=torch.int32)
    x, out = torch.arange(128 * 32.0).view(128, 32), torch.full((256, 32), -1.0)
    expected = out.clone()
    expected[step : step + 32] = x[step : step + 32]
    expected[2 * step : 2 * step + 32] = expected[3 * step : 3 * step + 32] = 0
    [plan] = smalti.mesh.plan(moved, CHIP)
    assert torch.equal(execute(plan, [x, places, out]), expected)
    plan.simulate(x, places, out)
    assert torch.equal(out, expected)


def test_a_condition_on_a_table_wraps(execute) -> None:
    @T.prim_func
    def overflows(Words: T.Tensor((2,), T.int32), Out: T.Tensor((2, 32, 32), T.float32)):
        with T.Kernel(2) as block:
            for i, j in T.Parallel(32, 32):
                Out[block, i, j] = T.if_then_else(Words[block] + 1 < Words[block], 2.0, 1.0)

    words, out = torch.tensor([5, 2**31 - 1], dtype=torch.int32), torch.zeros(2, 32, 32)
    found = execute(smalti.mesh.plan(overflows, CHIP)[0], [words, out])
    assert torch.equal(found, out + torch.tensor([1, 2]).view(2, 1, 1))


LEAST, MOST = -(2**31), 2**31 - 1
#: Pairs of a start and an end: ordinary ones, and ones whose sums or differences pass 32 bits.
SPANS = [
    (start, end)
    for start in (0, 70, -9, MOST, MOST - 4, MOST - 40, LEAST, LEAST + 37)
    for end in (0, 50, 100, MOST, MOST - 2, LEAST, LEAST + 11)
]
#: Each serves a kernel, and PyTorch as the oracle.
CONDITIONS: dict[str, Callable] = {
    "sum": lambda start, end, i, j: start + i < end,
    "difference": lambda start, end, i, j: start - i >= end,
    "counter": lambda start, end, i, j: i < end,
    "length": lambda start, end, i, j: i <= end - start,
    "aligned": lambda start, end, i, j: start * 64 + i < end,
    "causal": lambda start, end, i, j: start + i >= end + j,
    "equal": lambda start, end, i, j: start + 3 * i - j != end,
    "overflow": lambda start, end, i, j: start + i + 1 > start + i,
}


def assert_keeps(
    func: T.PrimFunc, condition: Callable, dtype: torch.dtype, execute: Callable
) -> None:
    """The kernel gives X where the condition holds, and -1 elsewhere."""
    spans = torch.tensor(SPANS, dtype=dtype)
    x = torch.arange(len(SPANS) * 64 * 32.0).view(-1, 64, 32)
    i, j = torch.arange(64, dtype=dtype).view(64, 1), torch.arange(32, dtype=dtype)
    expected = torch.where(condition(*spans.T.reshape(2, -1, 1, 1), i, j), x, -1)
    [plan], out = smalti.mesh.plan(func, CHIP), torch.full_like(x, -1)
    assert torch.equal(execute(plan, [x, spans, out]), expected)
    plan.simulate(x, spans, out)
    assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "int32") for name in CONDITIONS), ("causal", "int64")]
)
def test_a_mask_from_a_table_wraps(name: str, dtype: str, execute) -> None:
    condition, shape = CONDITIONS[name], (len(SPANS), 64, 32)

    @T.prim_func
    def masked(
        X: T.Tensor(shape, T.float32),
        Spans: T.Tensor((len(SPANS), 2), dtype),
        Out: T.Tensor(shape, T.float32),
    ):
        with T.Kernel(len(SPANS)) as b:
            x = T.alloc_fragment((64, 32), T.float32)
            # An index makes a table of 64-bit integers too. The next copy overwrites this one.
            T.copy(X[Spans[b, 0], 0, 0], x)
            T.copy(X[b, 0, 0], x)
            for i, j in T.Parallel(64, 32):
                x[i, j] = T.if_then_else(condition(Spans[b, 0], Spans[b, 1], i, j), x[i, j], -1.0)
            T.copy(x, Out[b, 0, 0])

    assert_keeps(masked, condition, getattr(torch, dtype), execute)


@pytest.mark.parametrize("name", ["sum", "difference", "counter", "length", "aligned"])
def test_a_limit_on_rows_from_a_table_wraps(name: str, execute) -> None:
    condition, shape = CONDITIONS[name], (len(SPANS), 64, 32)

    @T.prim_func
    def limited(
        X: T.Tensor(shape, T.float32),
        Spans: T.Tensor((len(SPANS), 2), T.int32),
        Out: T.Tensor(shape, T.float32),
    ):
        with T.Kernel(len(SPANS)) as b:
            x = T.alloc_fragment((64, 32), T.float32)
            T.copy(X[b, 0, 0], x)
            for i, j in T.Parallel(64, 32):
                if condition(Spans[b, 0], Spans[b, 1], i, j):
                    Out[b, i, j] = x[i, j]

    assert_keeps(limited, condition, torch.int32, execute)


@pytest.mark.parametrize("count", [20, LEAST, MOST - 7])
def test_a_mask_from_a_scalar_wraps(count: int, execute) -> None:
    @T.prim_func
    def masked(count: T.int32, Out: T.Tensor((32, 32), T.float32)):
        with T.Kernel(1):
            for i, j in T.Parallel(32, 32):
                Out[i, j] = T.if_then_else(i < count, 1.0, 0.0) + T.if_then_else(
                    count + j < 30, 2.0, 0.0
                )

    j = torch.arange(32, dtype=torch.int32)
    found = execute(smalti.mesh.plan(masked, CHIP)[0], [count, torch.zeros(32, 32)])
    assert torch.equal(found, (j.view(32, 1) < count) + 2.0 * (count + j < 30))


def test_every_routine_matches_the_interpreter(execute) -> None:
    values = arguments(every_operation)
    found = execute(smalti.mesh.plan(every_operation, CHIP)[0], values)
    expected = interpreted(every_operation)
    products = slice(13, 16)
    torch.testing.assert_close(
        found[products], expected[products], rtol=2e-3, atol=5e-2, equal_nan=True
    )
    found[products] = expected[products]
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=2e-5, equal_nan=True)


@T.prim_func
def running_sum(X: T.Tensor((32, 32), T.float32), Out: T.Tensor((32, 32), T.float32)):
    with T.Kernel(1):
        x = T.alloc_shared((32, 32), T.float32)
        T.copy(X, x)
        T.cumsum(x, dim=1)
        T.copy(x, Out)


@pytest.mark.parametrize(
    ("func", "machine", "words"),
    [
        (running_sum, "wormhole", r"(?s)no operation for.*T.cumsum"),
        (gemm(96, 96, 96, 48, 48, 32), "wormhole", "whole pages|no multiple of 32"),
        (gemm(64, 64, 64, 32, 32, 32, dtype="float32"), "blackhole", "fast_math=True"),
        (gemm(64, 64, 64, 32, 32, 32), "ring", "not a chip"),
    ],
    ids=["scan", "ragged tile", "float32 product", "ring"],
)
def test_what_cannot_be_emitted_is_refused_and_still_simulated(
    func, machine: str, words: str, tmp_path: Path
) -> None:
    [plan] = smalti.mesh.plan(func, machine)
    with pytest.raises(smalti.CompileError, match=words):
        plan.emit(tmp_path)
    assert not list(tmp_path.iterdir())
    tensors = arguments(func)
    plan.simulate(*tensors)
    torch.testing.assert_close(tensors[-1], interpreted(func))
