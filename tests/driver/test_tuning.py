"""The profiler and the autotuner. No test depends on how long anything takes."""

import json
import sys

import numpy as np
import pytest
import torch

import smalti
import smalti.language as T
from smalti.autotuner import AutoTuner, set_autotune_inputs
from smalti.profiler import Profiler, do_bench
from targets import Target


def adder(amount=1, block=8, size=32):
    @T.prim_func
    def add(X: T.Tensor((size,), T.float32), Y: T.Tensor((size,), T.float32)):
        with T.Kernel(T.ceildiv(size, block)) as bx:
            tile = T.alloc_shared(block, T.float32)
            T.copy(X[bx * block], tile)
            for i in T.Parallel(block):
                Y[bx * block + i] = tile[i] + amount

    return add


@pytest.fixture(autouse=True)
def records(monkeypatch, tmp_path):
    """No test finds the winners of another."""
    monkeypatch.setattr(smalti._core, "cache_folder", lambda: str(tmp_path))
    return tmp_path / "tuning"


@pytest.fixture
def blocks_are_times(monkeypatch):
    """Makes a kernel's time the size of its tile. Gives the times that have been asked for."""
    timed = []

    def time_of(profiler, *args, **options):
        script = profiler.func.prim_func.script()
        timed.append(float(script.split("tile: shared float32[")[1].split("]")[0]))
        return timed[-1]

    monkeypatch.setattr(Profiler, "do_bench", time_of)
    return timed


def test_the_profiler_accepts_the_right_reference_and_no_other(target: Target):
    profiler = smalti.compile(adder(), -1, target).get_profiler(smalti.TensorSupplyType.Normal)
    profiler.assert_allclose(lambda x: x + 1, max_mismatched_ratio=0)
    profiler.assert_consistent(2)
    with pytest.raises(AssertionError, match="32 of 32 elements differ"):
        profiler.assert_allclose(lambda x: x + 2)


def test_a_kernel_without_outputs_is_judged_by_what_it_writes():
    profiler = smalti.compile(adder(), target="reference").get_profiler()
    profiler.assert_allclose(lambda x, y: x + 1)
    profiler.assert_allclose(lambda x, y: y.copy_(x + 1))
    with pytest.raises(AssertionError):
        profiler.assert_allclose(lambda x, y: None)


@pytest.mark.parametrize("has_torch", [True, False])
@pytest.mark.parametrize(
    ("kind", "mean", "deviation"),
    [
        ("Normal", -1, 1),
        ("Randn", 0, 1),
        ("Uniform", 0, 3**-0.5),
        ("Integer", 0, 2**0.5),
        ("One", 1, 0),
    ],
)
def test_random_inputs_have_their_distribution(monkeypatch, has_torch, kind, mean, deviation):
    kernel = smalti.compile(adder(size=100_000), -1, "reference")
    if not has_torch:
        monkeypatch.delitem(sys.modules, "torch")
    x = kernel.get_profiler(smalti.TensorSupplyType[kind]).run_once(lambda x: x)
    assert isinstance(x, torch.Tensor if has_torch else np.ndarray)
    assert [float(x.mean()), float(x.std())] == pytest.approx([mean, deviation], abs=0.05)


def test_random_inputs_need_the_dynamic_sizes():
    profiler = smalti.compile(adder(size=T.dynamic("n")), -1, "reference").get_profiler()
    with pytest.raises(smalti.ArgumentError, match="n is not known"):
        profiler.do_bench()
    sizes = []
    profiler.do_bench(lambda x: sizes.append(len(x)), 0, 0, dynamic_symbolic_constraints={"n": 5})
    assert set(sizes) == {5}


@pytest.mark.parametrize("backend", ["event", "cupti", "cudagraph", "wall"])
def test_every_backend_gives_ordered_quantiles(target: Target, backend):
    kernel = smalti.compile(adder(), -1, target)
    x = torch.zeros(32, device=target.device)
    low, high = do_bench(
        lambda: kernel(x), 0, 0, _n_repeat=3, quantiles=[0.1, 0.9], backend=backend
    )
    assert 0 < low <= high


def test_the_fastest_configuration_that_compiles_and_is_right_wins(blocks_are_times):
    configs = [{"block": 16}, {"block": 0}, {"block": 4}, {"block": 2, "amount": 5}]
    tuner = AutoTuner.from_kernel(adder, configs).set_compile_args(out_idx=-1, target="reference")
    with pytest.warns(smalti.CompileWarning, match="'amount': 5} is wrong"):
        result = tuner.set_profile_args(ref_prog=lambda x: x + 1).run(warmup=1, rep=1)
    assert (result.config, result.latency) == ({"block": 4}, 4)
    assert result.kernel(np.zeros(32, np.float32))[0] == 1


def test_a_decorated_factory_is_tuned_once_unless_the_call_chooses(blocks_are_times):
    def configs(size):
        asked.append(size)
        return [
            {"block": size, "pass_configs": {}},
            {"block": 2, "pass_configs": {"tl.disable_wgmma": 1}},
        ]

    asked = []
    tuned = smalti.autotune(configs=configs)(smalti.jit(adder, out_idx=-1, target="reference"))
    with set_autotune_inputs(np.zeros(16, np.float32), np.zeros(16, np.float32)):
        kernel = tuned(size=16)
    assert kernel.config["block"] == 2 and tuned(size=16) is kernel and asked == [16]
    assert tuned(size=16, block=8).config is None


def test_tuning_an_in_place_kernel_applies_it_once():
    @smalti.autotune(configs=[{"threads": 32}, {"threads": 64}], warmup=0, rep=0)
    @smalti.jit(target="reference")
    def increment(X, threads):
        X: T.Tensor((8,), T.float32)
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(8):
                X[i] += 1

    x = np.zeros(8, np.float32)
    increment(x)
    assert (x == 1).all()


def test_the_first_failure_is_raised_if_no_configuration_works():
    with pytest.raises(smalti.CompileError, match="limit for a tile"):
        AutoTuner(adder, [{"block": 1 << 30}]).run()


def tune(configs, factory=adder, target="reference", **options):
    tuner = AutoTuner(factory, configs).set_compile_args(out_idx=-1, target=target)
    return tuner.run(**options)


def test_only_the_best_few_are_measured_and_a_failure_gives_way(blocks_are_times, capsys):
    def long_adder(block):
        return adder(2 if block == 2048 else 1, block, size=1 << 14)

    blocks = [1, 2, 4, 512, 1024, 2048, 1 << 20]
    with pytest.warns(smalti.CompileWarning, match="'block': 2048} is wrong"):
        result = tune(
            {"block": blocks},
            long_adder,
            "emulator",
            topk=3,
            ref_prog=lambda x: x + 1,
            progress=True,
        )
    assert set(blocks_are_times) == {4, 512, 1024} and result.config == {"block": 4}
    assert "measured 3 of 3" in capsys.readouterr().err


def test_every_configuration_can_be_measured(blocks_are_times, capsys):
    configs = [{"block": block} for block in range(1, 14)]
    tune(configs)
    assert len(blocks_are_times) == 10 and capsys.readouterr().err == ""
    assert tune(configs, topk=None).config == {"block": 1} and len(blocks_are_times) == 23


def test_without_a_reference_the_majority_is_right(blocks_are_times):
    with pytest.warns(smalti.CompileWarning, match="'amount': 5} is wrong: its result differs"):
        assert tune([{"block": 2, "amount": 5}, {"block": 16}, {"block": 4}]).config == {"block": 4}


def test_a_winner_is_recalled_until_the_program_or_the_machine_changes(blocks_are_times, records):
    def measured(amount=1, **options):
        blocks_are_times.clear()
        result = tune({"block": [8, 4]}, lambda block: adder(amount, block), **options)
        assert (result.config, result.latency) == ({"block": 4}, 4)
        return len(blocks_are_times)

    assert [measured(), measured(), measured(record=False)] == [2, 0, 2]
    (path,) = records.iterdir()
    record = json.loads(path.read_text())
    assert (record["format"], record["config"]) == (1, {"block": "4"})
    for damaged in [
        "{",
        "[]",
        json.dumps({**record, "format": 2}),
        json.dumps({**record, "config": 3}),
    ]:
        path.write_text(damaged)
        assert [measured(), measured()] == [2, 0]
    assert [measured(2), measured(2), measured(2, target="emulator")] == [2, 0, 2]


def test_a_later_release_recalls_a_winner(blocks_are_times, records, monkeypatch):
    tune({"block": [8, 4]}, lambda block: adder(1, block))
    (path,) = records.iterdir()
    assert json.loads(path.read_text())["version"] == "0.1.0"
    blocks_are_times.clear()
    monkeypatch.setattr(smalti._core, "version", "7.0.0")
    assert tune({"block": [8, 4]}, lambda block: adder(1, block)).config == {"block": 4}
    assert not blocks_are_times


def test_records_name_the_host_without_its_measured_units():
    name = smalti._core.machine_facts(smalti._core.Target.host().machine)["fingerprint"]
    assert " fma*2" in name and " add*" not in name


def test_a_parameter_can_be_tuned_by_its_name_alone(blocks_are_times):
    tuned = smalti.autotune(configs=["block"], topk=2)(
        smalti.jit(adder, out_idx=-1, target="emulator")
    )
    assert tuned(size=1 << 12).config["block"] == min(blocks_are_times) >= 16
    assert tuned(block=8).config is None
