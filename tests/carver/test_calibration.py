"""The model's constants live in machine files, and are fitted without a rebuild."""

import dataclasses
import json
import statistics
from pathlib import Path

import pytest

import smalti
from benchmarks.carver import report
from examples.gemm import GPU_TILES, gemm
from smalti import _core, carver
from smalti._cli import main
from smalti.carver._calibration import fitting, sweep
from smalti.carver._calibration.machine_file import machine_text
from smalti.carver._calibration.products import random_product

ROOT = Path(__file__).parents[2]
H100 = (ROOT / "machines" / "h100.toml").read_text().split("[model]")[0]


@pytest.fixture(scope="module")
def held_out():
    return sweep.read(ROOT / "benchmarks/carver/times/held_out.jsonl")


@pytest.mark.parametrize(
    ("family", "most"),
    [
        ("templates on the cuda", 1.055),
        ("templates on the cpu", 1.1),
        ("the operators' product, with a warm L2", 1.04),
    ],
)
def test_the_model_picks_well_among_times_that_it_was_not_fitted_to(held_out, family, most):
    firsts = [report.score(each).first for each in held_out if report.family_of(each) == family]
    assert len(firsts) >= 6 and statistics.geometric_mean(firsts) < most


def test_the_fit_finds_the_constant_that_made_the_times(held_out):
    usual = _core.constants_of(carver.CUDA("H100").machine)
    true = {"async_matrix_share": 0.6, "launch_cycles": 5000.0}
    races = [each.race() for each in held_out if each.problem.kind == "product"][:30]
    made = [dataclasses.replace(each, seconds=each.predicted(true)) for each in races]
    found = fitting.fit(made, {name: usual[name] for name in true}, on_gpu=True)
    assert found == pytest.approx(true, rel=0.03)


def test_a_sweep_times_the_chosen_tiling_among_several():
    arch = carver.CUDA("H100")
    for product in map(random_product, range(3)):
        configs = product.configs(arch, 12)
        assert len({tuple(each.values()) for each in configs}) == len(configs) > 8
        plan = smalti.compile(product.program(arch, configs[-1]), target="emulator").plan
        assert (plan["split"], *plan["cluster"], plan["cluster_merge"]) == tuple(
            configs[-1].values()
        )[5:]


def test_a_file_gives_its_constants_to_its_machine_or_to_the_whole_process(tmp_path, monkeypatch):
    def seconds(arch):
        return carver.predict(gemm(4096, 4096, 4096, 128, 256, 64, 3, 256), arch).predicted_seconds

    path = tmp_path / "slow.toml"
    path.write_text(H100 + "[model]\nasync_matrix_share = 0.2\nsecond_launch_cycles = 1e9\n")
    usual, ampere = seconds("H100"), seconds("A100")
    assert seconds(smalti.Machine.load(path)) > 3 * usual
    deep = gemm(256, 256, 32768, **GPU_TILES)
    assert smalti.compile(deep, target="emulator").plan["split"] > 1
    monkeypatch.setenv("SMALTI_MACHINE", str(path))
    assert seconds("H100") > 3 * usual and seconds("A100") == ampere
    assert smalti.compile(deep, target="emulator").plan["split"] == 1


@pytest.mark.parametrize(
    ("line", "says"),
    [("lunch_cycles = 3", "unknown key 'lunch_cycles'"), ('l2_share = "half"', "positive number")],
)
def test_a_mistake_in_the_constants_is_an_error_at_its_line(tmp_path, line, says):
    path = tmp_path / "typed.toml"
    path.write_text(f"{H100}[model]\n{line}\n")
    with pytest.raises(smalti.CompileError, match=says) as refused:
        smalti.Machine.load(path)
    assert refused.value.line == H100.count("\n") + 2


@pytest.mark.parametrize("name", ["H100", "A100", "cpu"])
def test_a_machine_is_written_as_it_is_read(name):
    machine = carver.arch.get_arch(name).machine
    facts, again = map(
        _core.machine_facts, (machine, _core.parse_machine(machine_text(machine), ""))
    )
    for key in ("kind", "threads_per_core", "units", "peaks", "per_core", "memories"):
        assert again[key] == facts[key]
    assert set(again["features"]) == set(facts["features"])


def test_calibrate_writes_a_file_that_compiles(tmp_path, capsys):
    path, times = tmp_path / "mine.toml", tmp_path / "times"
    words = ["calibrate", "-t", "cpu", "-o", str(path), "--times", str(times), "--json"]
    words += ["--seconds", "1", "--kernels", "2", "--steps", "3"]
    assert main(words) == 0
    assert json.loads(capsys.readouterr().out)["after"]["first_over_best"] >= 1
    machine, text = smalti.Machine.load(path), path.read_text()
    assert _core.constants_of(machine) != _core.constants_of(carver.CPU().machine)
    assert carver.MatmulTemplate(M=64, N=64, K=64).with_arch(machine).recommend_hints(1)[0].plan
    assert main(words) == 1 and "exists" in capsys.readouterr().err
    assert main([*words, "--overwrite"]) == 0 and path.read_text() == text
