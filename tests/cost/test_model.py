"""The model's counts against the emulator's and the compiler's, and its bounds by arithmetic."""

import math
import re

import pytest
import torch

import smalti
import smalti.language as T
from examples.gemm import gemm
from generator.compare import trace
from generator.programs import generate
from smalti import carver

H100 = carver.CUDA("H100")


def strided_sum():
    @T.prim_func
    def main(X: T.Tensor((64, 512), T.float32), Y: T.Tensor((64, 32), T.float32)):
        with T.Kernel(64, threads=32) as row:
            lane, total = T.get_thread_binding(), T.alloc_var(T.float32)
            for step in T.serial(16):
                total += X[row, step * 32 + lane]
            Y[row, lane] = total

    return main


def template(made, *config):
    return made.with_arch(H100).hint_for(*config).prim_func


@pytest.mark.parametrize(
    "make",
    [
        lambda: gemm(128, 192, 256, 64, 64, 32),
        strided_sum,
        lambda: template(carver.MatmulTemplate(64, 64, 256), 64, 64, 32, 128, 2, 4),
        lambda: template(carver.ConvTemplate(2, 32, 8, 8, 64, 1, 2, 1, 0), 32, 32, 32, 128, 2),
        lambda: template(carver.GeneralReductionTemplate("SRS", [3, 64, 128]), 64, 2, 16),
        lambda: template(
            carver.FlashAttentionTemplate(1, 2, 64, 256, 256, True), 64, 64, 64, 128, 2
        ),
    ],
)
def test_traffic_is_what_the_emulator_counts(make):
    func = make()
    kernel = smalti.compile(func, target="emulator")
    kernel.get_profiler().run_once()
    counted = sum(line.global_bytes_read + line.global_bytes_written for line in kernel.traffic())
    assert carver.predict(func, H100).traffic == counted


@pytest.mark.parametrize("architecture", ["sm_90a", "sm_80"])
@pytest.mark.parametrize(
    "tiles",
    [(64, 64, 32, 0, 128), (128, 128, 32, 3, 256), (64, 256, 32, 2, 128), (128, 256, 64, 3, 128)],
)
def test_the_model_foresees_what_the_back_end_makes(architecture, tiles):
    func = gemm(2048, 2048, 2048, *tiles)
    hint = carver.predict(func, architecture)
    kernel = smalti.compile(func, target=f"cuda:{architecture}")
    stages = int(re.search(r"in (\d) stages", kernel.explain())[1])
    assert hint.smem_cost == pytest.approx(stages * 2 * tiles[2] * (tiles[0] + tiles[1]), abs=256)
    if kernel.plan["producer"]:
        resident = re.search(r"__launch_bounds__\(\d+, (\d)\)", kernel.get_kernel_source())
        assert hint.block_per_SM == int(resident[1])


def best(made, device=H100):
    return made.with_arch(device).recommend_hints(1)[0]


def test_each_kind_of_work_is_bound_by_its_own_ceiling():
    product = best(carver.MatmulTemplate(8192, 8192, 8192))
    assert (
        product.bound == "tensor cores"
        and 1 < product.predicted_seconds / (2 * 8192**3 / 989e12) < 1.6
    )
    for name, rate in {"H100": 3.35e12, "H200": 4.8e12, "V100": 900e9}.items():
        vector = best(carver.GEMVTemplate(16384, 16384), name)
        assert vector.bound == "DRAM" and vector.dram_traffic == pytest.approx(
            2 * 16384**2, rel=0.01
        )
        assert 1 < vector.predicted_seconds / (vector.dram_traffic / rate) < 1.35
    assert best(carver.ElementwiseTemplate([256])).bound == "launch"
    single = carver.MatmulTemplate(4096, 4096, 4096, in_dtype="float32")
    assert best(single).bound == "tensor cores" and best(single, "V100").bound == "arithmetic"


def test_one_block_more_than_a_wave_costs_a_second_wave_unless_it_is_split():
    def predicted(rows, plan):
        return carver.predict(gemm(128 * rows, 256, 8192, 128, 256, 64, 4, 256)._pinned(plan), H100)

    full, over, split = predicted(132, {}), predicted(133, {"split": 1}), predicted(133, {})
    assert full.num_wave == 1 and over.predicted_seconds > 1.5 * full.predicted_seconds
    assert split.plan["tail"] == 1 and split.predicted_seconds < 1.2 * full.predicted_seconds


def test_few_deep_results_are_split_and_many_are_not():
    assert best(carver.MatmulTemplate(128, 128, 65536)).split_k_factor > 4
    assert best(carver.MatmulTemplate(4096, 4096, 1024)).split_k_factor == 1


def test_spills_and_shallow_pipelines_cost_time():
    def seconds(*tiles):
        program = gemm(4096, 4096, 4096, *tiles)._pinned({"stages": tiles[3]})
        return carver.predict(program, H100).predicted_seconds

    assert 1.5 * seconds(128, 256, 64, 3, 256) < min(
        seconds(256, 256, 64, 3, 256), seconds(128, 256, 64, 1, 256)
    )


def test_a_cpus_tiles_follow_its_cache():
    def seconds(kibibytes, side):
        cpu = carver.CPU()
        cpu.compute_max_core, cpu.l2_cache_size_bytes = 1, kibibytes << 10
        return carver.predict(
            gemm(4096, 4096, 4096, side, side, side, dtype="float32"), cpu
        ).predicted_seconds

    slowdowns = {side: seconds(512, side) / seconds(64 << 10, side) for side in (64, 1024)}
    assert slowdowns[1024] > 1.05 and slowdowns[1024] > slowdowns[64]


def test_a_loop_whose_length_is_data_is_a_guess():
    @T.prim_func
    def main(Ends: T.Tensor((9,), T.int32), X: T.Tensor((1 << 16,), T.float32)):
        with T.Kernel(8) as bx:
            for step in T.serial(T.ceildiv(Ends[bx + 1] - Ends[bx], 128)):
                for i in T.Parallel(128):
                    X[Ends[bx] + step * 128 + i] = 0

    hint = carver.predict(main, H100)
    assert (
        hint.is_guess and hint.traffic > 0 and torch.isfinite(torch.tensor(hint.predicted_seconds))
    )


@pytest.mark.filterwarnings("ignore::smalti.CompileWarning")
def test_any_generated_program_has_a_time():
    for seed in range(120):
        func = trace(generate(seed))
        for device in (H100, carver.CPU()):
            hint = carver.predict(func, device)
            most = math.inf if hint.is_guess else 0.1
            assert 0 < hint.predicted_seconds < most, seed
            assert all(0 <= each < most for each in hint.limits.values()), seed
