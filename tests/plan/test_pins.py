"""A kernel shows its plan, and any field of it can be pinned."""

import numpy as np
import pytest

import smalti
import smalti.language as T
from examples.gemm import gemm
from plan_kernels import product, product_case
from smalti import carver
from targets import Target

GPU_FIELDS = {
    *("threads", "stages", "producer", "persistent", "cluster", "order", "split", "realign"),
    *("tail", "cluster_merge", "shift", "overlap", "early_launch", "cover"),
}


@pytest.mark.parametrize("name", ["emulator:sm_90a", "emulator:sm_80", "cpu"])
@pytest.mark.parametrize("sizes", [(100, 88, 64), (16, 256, 8192), (1001, 515, 1027)])
def test_a_kernels_own_plan_gives_that_kernel(name, sizes):
    kernel = smalti.compile(product(*sizes), target=name)
    assert set(kernel.plan) == (
        {"split", "cover", "packing", "blocking"} if name == "cpu" else GPU_FIELDS
    )
    again = smalti.compile(product(*sizes), target=name, plan=kernel.plan)
    assert again.plans == [kernel.plan]
    assert again.get_kernel_source() == kernel.get_kernel_source()


@pytest.mark.parametrize(
    ("field", "value", "sign", "is_there"),
    [
        ("threads", 256, "__launch_bounds__(384", True),
        ("stages", 5, "in 5 stages", True),
        ("producer", False, "cp.async.bulk.tensor.2d.shared", False),
        ("persistent", False, "processors", False),
        ("cluster", (1, 2), "multicast", True),
        ("order", ("columns", 2), "panel", True),
        ("order", "grid", "panel", False),
        ("early_launch", False, "griddepcontrol", False),
        ("shift", False, "last tile", False),
        ("cover", ("mma.m16n8k16.f32.f16.f16",), "wgmma", False),
        ("cover", ("scalar",), "mma", False),
    ],
)
def test_a_pinned_field_shows_in_the_code(field, value, sign, is_there):
    program = product(200, 128, 64, (128, 64, 32))
    kernel = smalti.compile(program, target="cuda:sm_90a", plan={field: value})
    assert kernel.plan[field] == value
    assert (sign in kernel.get_kernel_source() + kernel.explain()) == is_there
    arguments, expected = product_case(200, 128, 64)
    smalti.compile(program, target="emulator", plan={field: value})(*arguments)
    np.testing.assert_array_equal(arguments[-1], expected)


@pytest.mark.parametrize("plan", [{"blocking": [(3, 16)]}, {"packing": ["abc"]}, {"split": 2}])
def test_a_cpu_takes_its_own_pins(plan):
    kernel = smalti.compile(product(70, 80, 64, (12, 32, 2)), target="cpu", plan=plan)
    (field, value), *_ = plan.items()
    assert kernel.plan[field] == (tuple(value) if isinstance(value, list) else value)
    arguments, expected = product_case(70, 80, 64)
    Target("cpu").call(kernel, *arguments)
    np.testing.assert_array_equal(arguments[-1], expected)


@pytest.mark.parametrize(
    ("name", "plan", "says"),
    [
        ("emulator", {"spilt": 2}, "no field 'spilt'"),
        ("emulator", {"split": 0}, "from 1 to 256"),
        ("emulator", {"split": True}, "from 1 to 256"),
        ("emulator", {"cluster": 2}, "pair of powers of two"),
        ("emulator", {"cluster": (4, 4)}, "8 blocks at most"),
        ("emulator", {"order": "rows"}, "with a panel"),
        ("emulator", [{}, {}], "2 plans were given"),
        ("emulator", {"tail": 3}, "longer than its tail"),
        ("emulator", {"tail": 1, "split": 1}, "a split sum"),
        ("emulator", {"overlap": True}, "starts and ends with a product"),
        ("emulator", {"realign": True}, "unaligned rows"),
        ("emulator", {"order": "longest_first"}, "length changes"),
        ("emulator", {"cluster": (1, 2), "shift": False}, "whole clusters"),
        ("emulator", {"cluster": (2, 1), "producer": False}, "a producer"),
        ("emulator", {"cover": "ldmatrix"}, "a name for each T.gemm"),
        ("emulator:sm_80", {"cluster": (2, 1)}, "does not offer"),
        ("emulator:sm_80", {"producer": True}, "does not offer"),
        ("emulator:sm_80", {"cover": "wgmma"}, "a name for each T.gemm"),
        ("cpu", {"stages": 3}, "does not offer"),
        ("cpu", {"blocking": [(60, 60)]}, "fit the registers"),
    ],
    ids=str,
)
def test_a_pin_that_cannot_be_honoured_is_an_error(name, plan, says):
    with pytest.raises(smalti.CompileError, match=says):
        smalti.compile(product(192, 256, 64, (64, 128, 32)), target=name, plan=plan)


def test_more_stages_than_fit_are_an_error():
    with pytest.raises(smalti.CompileError, match="shared memory"):
        smalti.compile(
            product(64, 128, 1024, (64, 128, 32)), target="emulator", plan={"stages": 32}
        )


def test_a_programs_own_pins_lapse_where_the_target_lacks_them(target):
    @T.prim_func
    def main(X: T.Tensor(8, T.int32)):
        with T.Kernel(1, threads=32):
            T.annotate_plan({"early_launch": True, "threads": 64})
            for i in T.Parallel(8):
                X[i] = i

    kernel, x = smalti.compile(main, target=target), np.zeros(8, np.int32)
    target.call(kernel, x)
    assert list(x) == list(range(8)) and kernel.plan.get("threads", 64) == 64


def test_threads_that_the_program_names_cannot_be_pinned():
    @T.prim_func
    def main(X: T.Tensor(64, T.int32)):
        with T.Kernel(1, threads=32):
            X[T.get_thread_binding()] = 1

    with pytest.raises(smalti.CompileError, match="number of threads"):
        smalti.compile(main, target="emulator", plan={"threads": 64})


def test_jit_and_the_tuner_take_plans():
    jitted = smalti.jit(target="emulator", plan={"stages": 3})(product)
    assert jitted(64, 64, 256).plan["stages"] == 3
    tuned = smalti.autotune(
        configs=[{"plan": {"split": 2}}, {"plan": {"split": 4}}], warmup=0, rep=0
    )
    kernel = tuned(jitted)(64, 64, 256)
    assert kernel.plan["stages"] == 3 and kernel.plan["split"] == kernel.config["plan"]["split"]


@pytest.mark.parametrize(
    ("sizes", "field"), [((256, 256, 32768), "split"), ((2001, 3003, 4099), "realign")]
)
def test_the_planner_does_for_a_users_kernel_what_operators_need(sizes, field):
    plan = smalti.compile(gemm(*sizes, 128, 128, 64, 4, 256), target="emulator").plan
    assert plan[field] >= (8 if field == "split" else True) and plan["producer"]


def test_only_a_short_last_wave_is_split():
    plan = smalti.compile(gemm(1408, 3328, 8192, 128, 256, 64, 4, 256), target="emulator").plan
    assert 1 <= plan["tail"] <= 2 and plan["split"] >= 4  # 11 by 13 tiles, for 132 cores.


@pytest.mark.parametrize("arch", ["H100", "A100"])
@pytest.mark.parametrize("sizes", [(5001, 3003, 4099), (16, 4096, 14336), (777, 600, 20000)])
def test_a_hint_compiles_to_the_plan_that_was_priced(arch, sizes):
    free = ["block_M", "block_N", "block_K", "stages", "threads"]
    for hint in carver.rank(gemm, free, dict(zip("MNK", sizes, strict=True)), arch=arch, topk=3):
        target = "emulator:sm_90a" if arch == "H100" else "emulator:sm_80"
        assert smalti.compile(hint.prim_func, target=target).plan == hint.plan


def test_sides_other_than_powers_of_two_need_a_grid_that_covers_the_result():
    def dividing(block_M=128, block_N=128):
        @T.prim_func
        def main(A: T.Tensor((2304, 64), T.float16), C: T.Tensor((2304, 2304), T.float16)):
            with T.Kernel(2304 // block_N, 2304 // block_M, threads=256) as (bx, by):
                a, b = (T.alloc_shared((side, 64), T.float16) for side in (block_M, block_N))
                c = T.alloc_fragment((block_M, block_N), T.float32)
                T.copy(A[by * block_M, 0], a)
                T.copy(A[bx * block_N, 0], b)
                T.gemm(a, b, c, transpose_B=True, clear_accum=True)
                T.copy(c, C[by * block_M, bx * block_N])

        return main

    hints = carver.rank(dividing, ["block_M", "block_N"], arch="H100", topk=None)
    sides = {side for hint in hints for side in hint.config.values()}
    assert 144 in sides and all(2304 % side == 0 for side in sides)
