"""The planner's plans give the interpreter's results, and its model agrees with the simulator."""

import functools
import itertools
import xml.dom.minidom
from pathlib import Path

import pytest
import torch

import smalti
import smalti.language as T
from benchmarks import ttnn
from examples.expert_product import expert_product
from examples.flash_attention import flash_attention
from examples.flash_decode import flash_decode
from examples.gemm import gemm
from examples.mamba_chunk_scan import mamba_chunk_scan
from examples.paged_attention import paged_attention
from generator.compare import Verdict, compare
from generator.programs import generate
from mesh_kernels import CHIPS, INDICES, SMALL, arguments, interpreted, small_mesh

FIXED = ["no-reuse", "multicast-1d", "multicast-2d"]
MEDIUM = {
    "gemm": lambda: gemm(1000, 1500, 1100, 64, 64, 128, dtype="bfloat16"),
    "attention": lambda: flash_attention(1, 6, 1000, 128, 32, 128, dtype="bfloat16"),
    "decode": lambda: flash_decode(8, 1, 8, 4000, 128, 128, 8),
    "mamba": lambda: mamba_chunk_scan(1, 16, 2, 4, 200, 64, 128, 64, 64),
}


@functools.cache
def small(name: str) -> tuple[T.PrimFunc, torch.Tensor]:
    func = SMALL[name]()
    return func, interpreted(func)


def simulated(plan: smalti.mesh.Plan) -> torch.Tensor:
    tensors = arguments(plan.func)
    plan.simulate(*tensors)
    return tensors[-1]


def fixed_plans(func: T.PrimFunc, machine: str) -> list[smalti.mesh.Plan]:
    plans = []
    for dataflow in FIXED:
        try:
            plans += smalti.mesh.plan(func, machine, dataflow=dataflow)
        except smalti.CompileError as error:
            assert "blocks share a load" in str(error)
    return plans


def test_flash_decode_matches_pytorch() -> None:
    func, found = small("decode")
    q, k, v, _ = (tensor.float() for tensor in arguments(func))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(found.float(), expected, atol=4e-3, rtol=1e-2)


def test_the_chunk_scan_matches_pytorch() -> None:
    func, found = small("mamba")
    cb, x, step, decay, c, states, skip, _ = (tensor.float() for tensor in arguments(func))
    cb, c = (tensor.repeat_interleave(2, dim=2) for tensor in (cb, c))
    mixing = (cb * (decay[..., None] - decay[..., None, :]).exp() * step[..., None, :]).tril()
    expected = decay[..., None].exp() * (c @ states) + mixing @ x + skip[:, None, None] * x
    torch.testing.assert_close(found.float(), expected, atol=6e-2, rtol=1e-2)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", SMALL)
def test_every_top_plan_matches_the_interpreter(name: str, chip: str) -> None:
    func, expected = small(name)
    for plan in smalti.mesh.plan(func, chip, topk=5):
        torch.testing.assert_close(simulated(plan), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "scratchpad", "features"),
    [
        ("gemm", 160, ["bundles of", "kept over", "multicast", "waves, innermost"]),
        ("gemm", 28, ["1 buffer"]),
        ("attention", 160, ["bundles of", "multicast"]),
        ("mamba", 200, ["bundles of", "kept over", "multicast"]),
    ],
)
def test_every_kind_of_reuse_matches_the_interpreter(
    name: str, scratchpad: int, features: list[str], tmp_path: Path
) -> None:
    func, expected = small(name)
    plans = smalti.mesh.plan(func, small_mesh(tmp_path, scratchpad), topk=300)
    for feature in features:
        having = [plan for plan in plans if feature in plan.explain()]
        assert having, feature
        for plan in having[:: len(having) // 3 + 1]:
            torch.testing.assert_close(simulated(plan), expected)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", MEDIUM)
def test_the_model_ranks_plans_as_the_simulator_does(name: str, chip: str) -> None:
    func = MEDIUM[name]()
    ranked = smalti.mesh.plan(func, chip, topk=10)
    fixed = fixed_plans(func, chip)
    runs = {plan: plan.simulate() for plan in ranked + fixed}
    for plan, run in runs.items():
        assert plan.predicted_seconds == pytest.approx(run.seconds, rel=0.15), plan.explain()
        assert plan.dram_bytes == pytest.approx(run.dram_bytes, rel=0.05), plan.explain()
    best = min(runs[plan].seconds for plan in ranked[:5])
    assert best <= 1.03 * min(run.seconds for run in runs.values())
    assert ranked[0].predicted_seconds <= min(plan.predicted_seconds for plan in fixed) + 1e-9


def test_traffic_is_what_each_dataflow_must_move() -> None:
    func = gemm(512, 512, 256, 64, 64, 64)
    operand, result = 512 * 256 * 2, 512 * 512 * 2
    for dataflow, loads in (("no-reuse", 16), ("multicast-2d", 2)):
        [plan] = smalti.mesh.plan(func, "wormhole", dataflow=dataflow)
        run = plan.simulate()
        assert run.dram_bytes == plan.dram_bytes == loads * operand + result
        assert max(run.channel_bytes) < 1.3 * min(run.channel_bytes)
        assert all(0 < link.utilisation <= 1 for link in run.links)


@pytest.mark.parametrize("machine", [*CHIPS, "mesh:ring"])
def test_a_long_reduction_with_few_results_is_split(machine: str) -> None:
    func = gemm(30, 100, 5000, 32, 64, 128, relu=True)
    [plan] = smalti.mesh.plan(func, machine)
    assert "merged in a tree" in plan.explain()
    assert plan.simulate().seconds < 0.6 * fixed_plans(func, machine)[0].simulate().seconds
    torch.testing.assert_close(simulated(plan), interpreted(func))


def test_a_loop_that_carries_more_than_sums_is_not_split() -> None:
    func = flash_attention(1, 1, 2048, 32, 1024, 32)
    assert not any("split" in plan.explain() for plan in smalti.mesh.plan(func, "ring", topk=50))


def test_a_running_softmax_is_split_only_with_fast_math() -> None:
    """The second sequence is so short that three of its four cores see only hidden scores."""
    func = paged_attention(3, 2, 5, 64, 14, 64, 4, skip_unused=False)
    assert not any("split" in plan.explain() for plan in smalti.mesh.plan(func, "wormhole", 50))
    plans = smalti.mesh.plan(func, "wormhole", 50, fast_math=True)
    plan = next(each for each in plans if "split (4)" in each.explain())
    torch.testing.assert_close(simulated(plan), interpreted(func), atol=1e-2, rtol=1e-2)


def test_the_time_follows_a_table_and_the_results_ignore_its_example() -> None:
    func, expected = small("paged")
    short, long = (
        smalti.mesh.plan(func, "wormhole", examples={"Lengths": [length] * 3})[0]
        for length in (1, 256)
    )
    assert short.dram_bytes < long.dram_bytes / 2
    for plan in (short, long):
        assert plan.simulate().dram_bytes == pytest.approx(plan.dram_bytes, rel=0.1)
        torch.testing.assert_close(simulated(plan), expected)


def test_a_sum_of_a_table_and_a_tile_wraps() -> None:
    @T.prim_func
    def overflows(
        X: T.Tensor((32,), T.int32), Bias: T.Tensor((1,), T.int32), Out: T.Tensor((32,), T.int32)
    ):
        with T.Kernel(1):
            for i in T.Parallel(32):
                Out[i] = T.if_then_else(X[i] + Bias[0] + 1 < X[i] + Bias[0], 1, 0)

    x, bias = torch.arange(32, dtype=torch.int32), torch.tensor([2**31 - 8], dtype=torch.int32)
    out = torch.zeros_like(x)
    smalti.mesh.plan(overflows, "wormhole")[0].simulate(x, bias, out)
    assert torch.equal(out.bool(), x + bias + 1 < x + bias)


def test_a_sum_of_a_table_and_a_remainder_of_a_counter_wraps() -> None:
    @T.prim_func
    def overflows(Words: T.Tensor((3,), T.int32), Out: T.Tensor((3, 128), T.int32)):
        with T.Kernel(3) as b:
            for i in T.Parallel(128):
                x = i % Words[b] + Words[b]
                Out[b, i] = T.if_then_else(-x - 31 > -x, x, -31)

    words = torch.tensor([7, 2**31 - 2, 2**31 - 90], dtype=torch.int32)
    out = torch.zeros(3, 128, dtype=torch.int32)
    smalti.mesh.plan(overflows, "wormhole")[0].simulate(words, out)
    x = torch.arange(128, dtype=torch.int32) % words[:, None] + words[:, None]
    assert torch.equal(out, torch.where(-x - 31 > -x, x, -31))


def test_an_expert_product_matches_pytorch() -> None:
    func, found = small("experts")
    x, w, scale, _, _ = (tensor.float() for tensor in arguments(func))
    for expert, (first, end) in enumerate(itertools.pairwise(INDICES["Offsets"])):
        expected = x[first:end] @ w[expert] * scale[expert]
        torch.testing.assert_close(found[first:end].float(), expected, atol=1e-2, rtol=1e-2)


def test_paged_attention_matches_pytorch() -> None:
    func, found = small("paged")
    q, k, v, table, lengths, _ = arguments(func)
    for b, length in enumerate(lengths):
        keys, values = (
            each[table[b]].transpose(0, 1).flatten(1, 2)[:, :length].float() for each in (k, v)
        )
        expected = torch.nn.functional.scaled_dot_product_attention(q[b].float(), keys, values)
        torch.testing.assert_close(found[b].float(), expected, atol=1e-2, rtol=1e-2)


def test_fewer_bits_and_phases_take_less_time() -> None:
    def seconds(func: T.PrimFunc, **options) -> float:
        return smalti.mesh.plan(func, "blackhole", **options)[0].simulate().seconds

    offsets = {"Offsets": range(0, 17 * 32, 32)}
    wide, bytes_, nibbles = (
        seconds(
            expert_product(512, 16, 1024, 1024, 32, 128, 256, weight_dtype=dtype), examples=offsets
        )
        for dtype in ("bfloat16", "int8", "int4")
    )
    assert nibbles < bytes_ < 0.75 * wide
    func = gemm(1280, 1536, 2048, 128, 128, 128, dtype="bfloat16")
    formats = {"A": "bfloat8_b", "B": "bfloat4_b"}
    assert seconds(func, fidelity="LoFi", formats=formats) < 0.7 * seconds(func, formats=formats)


def test_attention_keeps_its_rate() -> None:
    func = flash_attention(1, 15, 2048, 128, 128, 512)
    [plan] = smalti.mesh.plan(func, "blackhole", fast_math=True)
    assert 4 * 15 * 2048**2 * 128 / plan.simulate().seconds > 80e12


def test_the_simulator_is_near_what_tenstorrent_measured() -> None:
    for predicted, measured in (
        (ttnn.gemm(ttnn.N150, (1024, 1024, 2048)), ttnn.N150_GEMM[1024, 1024, 2048]),
        (ttnn.gemm(ttnn.P150, (1280, 3328, 3328)), ttnn.P150_GEMM[1280, 3328, 3328]),
        (ttnn.attention(ttnn.P100, 4096), ttnn.P100_ATTENTION[4096]),
        (ttnn.decode(ttnn.N150, 16384), ttnn.N150_DECODE[16384]),
    ):
        assert predicted * 1e6 == pytest.approx(measured, rel=0.25)
    for case, measured in ttnn.WORMHOLE_DRAM.items():
        assert ttnn.scattered(*case) == pytest.approx(measured, rel=0.25), case


@pytest.mark.parametrize(("side", "faces"), [("row", 4), ("column", 2), ("scalar", 1)])
def test_a_broadcast_takes_the_time_of_the_faces_that_it_unpacks(side: str, faces: int) -> None:
    def cycles(name: str) -> int:
        return ttnn.work(ttnn.P150, [ttnn.Call(name, 4096, 4096)] * 1000).amount

    share = cycles(f"subtract_broadcast_{side}") / cycles("subtract")
    assert share == pytest.approx((4 + faces) / 8, rel=1e-2)


def test_a_wafer_is_planned() -> None:
    [plan] = smalti.mesh.plan(gemm(12800, 12800, 4096, 128, 128, 128), "mesh:wafer")
    assert "100×100 cores" in plan.explain()
    least = 2 * (2 * 12800 * 4096 + 12800 * 12800)
    assert least <= plan.dram_bytes < 2 * least


def test_tile_shapes_compete_and_a_timer_reranks_them() -> None:
    shapes = [gemm(512, 512, 512, side, side, 64) for side in (64, 512, 1024)]
    plans = smalti.mesh.plan(shapes, "wormhole", topk=4)
    assert {plan.func for plan in plans} == {shapes[0]}
    slowest = smalti.mesh.plan(shapes, "wormhole", 4, rerank=lambda plan: -plan.predicted_seconds)
    assert [plan.explain() for plan in slowest] == [plan.explain() for plan in plans[::-1]]
    timed = smalti.mesh.plan(shapes, "wormhole", topk=4, rerank="simulator")
    assert [plan.timed_seconds for plan in timed] == sorted(
        each.simulate().seconds for each in plans
    )


@T.prim_func
def scale_in_place(X: T.Tensor((T.dynamic("rows"), 40), T.float32), by: T.float32, times: T.int32):
    with T.Kernel(T.ceildiv(X.shape[0], 32)) as block:
        for _ in T.serial(times):
            for i, j in T.Parallel(32, 40):
                X[block * 32 + i, j] *= by


def test_a_mesh_is_a_target_that_plans_for_each_call() -> None:
    kernel = smalti.compile(scale_in_place, target="mesh:blackhole")
    assert kernel.target == "mesh:blackhole"
    for rows, times in ((70, 3), (5, 1)):
        x = torch.ones(rows, 40)
        kernel(x, 2.0, times)
        assert torch.equal(x, torch.full((rows, 40), 2.0**times))


def test_a_plan_keeps_to_the_sizes_that_it_was_made_for() -> None:
    with pytest.raises(smalti.CompileError, match=r"rows.*has no value"):
        smalti.mesh.plan(scale_in_place, "wormhole")
    with pytest.raises(smalti.CompileError, match="called 'row'"):
        smalti.mesh.plan(scale_in_place, "wormhole", sizes={"row": 70})
    [plan] = smalti.mesh.plan(scale_in_place, "wormhole", sizes={"rows": 70, "times": 2})
    with pytest.raises(smalti.ArgumentError, match="rows is 71, and the plan was made for 70"):
        plan.simulate(torch.ones(71, 40), 2.0, 2)


def test_random_programs_match_the_interpreter() -> None:
    outcomes = [compare(generate(seed), ["mesh:wormhole"])[-1] for seed in range(25)]
    for outcome in outcomes:
        assert outcome.verdict == Verdict.AGREED or "cannot be made affine" in outcome.message
    assert sum(outcome.verdict == Verdict.AGREED for outcome in outcomes) >= 12


def test_tiles_that_do_not_fit_are_refused_at_their_line() -> None:
    with pytest.raises(smalti.CompileError, match=r"(?s)has 1352 KiB.*alloc_fragment.*c takes"):
        smalti.mesh.plan(gemm(2048, 2048, 64, 1024, 1024, 32), "wormhole")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"machine": "mesh:grayskull"}, "blackhole, ring, wafer, wormhole"),
        ({"machine": smalti._core.Target.host().machine}, "is not a mesh"),
        ({"topk": 0}, "topk is 0"),
        ({"dataflow": "2d"}, "multicast-2d"),
        ({"rerank": "card"}, "simulator"),
        ({"func": gemm}, "prim_func"),
        ({"fidelity": "HiFi1"}, "LoFi, HiFi2"),
        ({"formats": {"B": "int8"}}, "bfloat8_b, bfloat4_b"),
        ({"formats": {"W": "bfloat8_b"}}, "no tensor called 'W'"),
        ({"formats": {"C": "bfloat8_b"}}, "no kernel writes"),
        ({"formats": "bfloat8_b"}, "by the tensors' names"),
        ({"examples": {"A": [1]}}, "no table called 'A'"),
        ({"func": SMALL["paged"](), "examples": {"Lengths": [1]}}, "has 3 elements"),
        ({"examples": {"A": [0.5]}}, "integers of 32 bits"),
    ],
)
def test_a_wrong_argument_is_refused(options: dict, words: str) -> None:
    with pytest.raises(smalti.CompileError, match=words):
        smalti.mesh.plan(**{"func": SMALL["gemm"](), "machine": "wormhole", **options})


def test_the_drawing_shows_cores_multicasts_links_and_time(tmp_path: Path) -> None:
    [plan] = smalti.mesh.plan(gemm(512, 512, 256, 64, 64, 64), "wormhole", dataflow="multicast-2d")
    plan.draw(tmp_path / "plan.svg")
    picture = xml.dom.minidom.parse(str(tmp_path / "plan.svg"))
    texts = [node.firstChild.data for node in picture.getElementsByTagName("text")]
    assert {f"{x},{y}" for x in range(8) for y in range(8)} <= set(texts)
    assert len(picture.getElementsByTagName("circle")) == 16
    assert any(text.startswith("Link load") for text in texts)
    assert any(f"{plan.simulate().seconds * 1e6:.1f} µs" in text for text in texts)
