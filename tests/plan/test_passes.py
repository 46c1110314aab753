"""The passes that a plan asks for give the program's own results."""

import numpy as np
import pytest

import smalti
import smalti.language as T
from plan_kernels import EPILOGUES, product, product_case
from targets import Target, gpu_targets


@pytest.fixture(params=["emulator:sm_90a", *gpu_targets()[:1]])
def hopper(request):
    target = Target(request.param)
    if not smalti.compile(product(64, 64, 64), target=target).plan["producer"]:
        pytest.skip("it needs TMA")
    return target


def check(target, sizes, tile=(64, 64, 32), epilogue="plain", plan=None, symbols=None, **options):
    program = product(*(symbols or sizes), tile, epilogue=epilogue, **options)
    kernel = smalti.compile(program, target=target, plan=plan)
    arguments, expected = product_case(*sizes, tile, epilogue)
    target.call(kernel, *arguments)
    np.testing.assert_array_equal(arguments[-1], expected)
    return kernel


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_a_split_sum_is_the_same_sum(target, epilogue):
    check(target, (72, 80, 200), epilogue=epilogue, plan={"split": 3})


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize(
    ("sizes", "plan"), [((200, 72, 200), {"tail": 2}), ((72, 136, 200), {"tail": 1, "split": 3})]
)
def test_a_split_tail_gives_the_same_sums(hopper, sizes, plan, epilogue):
    assert check(hopper, sizes, epilogue=epilogue, plan=plan).plan["tail"] == plan["tail"]


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("producer", [False, True])
def test_a_cluster_merges_its_own_sums(hopper, epilogue, producer):
    plan = {"split": 3, "cluster_merge": True, "producer": producer}
    kernel = check(hopper, (72, 80, 200), epilogue=epilogue, plan=plan)
    assert "the first adds their parts" in kernel.explain()


def test_a_cluster_merges_parts_that_have_no_trips(hopper):
    symbols = T.dynamic("m"), 64, T.dynamic("k") * 8
    check(hopper, (70, 64, 40), plan={"split": 4, "cluster_merge": True}, symbols=symbols)


@pytest.mark.parametrize("plan", [{"split": 9}, {"split": 1}, {"split": 2, "tail": 1}])
def test_a_cluster_cannot_merge_every_split(hopper, plan):
    with pytest.raises(smalti.CompileError, match="2 to 8 blocks"):
        check(hopper, (200, 72, 640), plan={**plan, "cluster_merge": True})


def test_pinning_the_split_drops_what_was_chosen_for_another(hopper):
    program = product(200, 72, 200)._pinned({"split": 2, "tail": 2})
    assert smalti.compile(program, target=hopper, plan={"split": 1}).plan["tail"] == 0


@pytest.mark.parametrize("tail", [1, 2, 3])
def test_a_tail_goes_with_clusters_and_realigned_rows(hopper, tail):
    check(hopper, (300, 123, 131), plan={"tail": tail, "cluster": (2, 1), "realign": True})
    check(hopper, (300, 128, 128), plan={"tail": 2, "split": tail + 1, "cluster": (2, 2)})


@pytest.mark.parametrize("parts", [2, 7, 40])
def test_a_split_serves_every_size_of_a_dynamic_kernel(target, parts):
    symbols = T.dynamic("m"), 24, T.dynamic("k")
    kernel = smalti.compile(product(*symbols, (32, 32, 16)), target=target, plan={"split": parts})
    for m, k in [(33, 72), (1, 8), (5, 0)]:
        arguments, expected = product_case(m, 24, k)
        target.call(kernel, *arguments)
        np.testing.assert_array_equal(arguments[-1], expected)


def row_sums(dtype, kind):
    @T.prim_func
    def main(X: T.Tensor((6, 1000), dtype), Live: T.Tensor(3, T.int32), Y: T.Tensor(6, dtype)):
        with T.Kernel(3, threads=64) as b:
            x = T.alloc_fragment((2, 64), dtype)
            lanes = T.alloc_fragment((2, 64), dtype)
            total = T.alloc_fragment(2, dtype)
            if Live[b] > 0:
                T.fill(total, 5)
                T.clear(lanes)
                for k in range(Live[b]):
                    T.copy(X[b * 2, k * 64], x)
                    if kind == "reduce":
                        T.reduce_sum(x, total, dim=1, clear=False)
                    else:
                        for i, j in T.Parallel(2, 64):
                            lanes[i, j] += lanes[i, j] + x[i, j] if kind == "scaled" else x[i, j]
                if kind != "reduce":
                    T.reduce_sum(lanes, total, dim=1, clear=False)
                T.copy(total, Y[b * 2])

    return main


@pytest.mark.parametrize(
    ("dtype", "kind"), [("float32", "reduce"), ("int32", "reduce"), ("float32", "lanes")]
)
def test_any_loop_that_only_adds_can_be_split(target, dtype, kind):
    most = 2**31 if dtype == "int32" else 100
    x = np.random.default_rng(0).integers(-most, most, (6, 1000)).astype(dtype)
    live, y = np.array([16, 0, 3], np.int32), np.full(6, -1, dtype)
    target.call(smalti.compile(row_sums(dtype, kind), target=target, plan={"split": 4}), x, live, y)
    sums = [x[row, : 64 * live[row // 2]].sum(dtype=dtype) + 5 for row in range(6)]
    np.testing.assert_array_equal(y, np.where(live.repeat(2) > 0, sums, -1))


@pytest.mark.parametrize("name", ["cpu", "emulator"])
def test_a_loop_that_does_more_than_add_is_not_split(name):
    with pytest.raises(smalti.CompileError, match="does more to lanes than add") as refused:
        smalti.compile(row_sums("float32", "scaled"), target=name, plan={"split": 4})
    assert refused.value.line is not None


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_a_last_tile_moves_back_only_where_no_result_can_tell(hopper, epilogue):
    moved = check(hopper, (100, 88, 64), epilogue=epilogue).explain()
    stays = {
        "accumulates": "xy",
        "by place in the tile": "xy",
        "by block": "xy",
        "less the tile's row maximum": "x",
    }
    for axis in "xy":
        assert (f"last tile along {axis}" in moved) == (axis not in stays.get(epilogue, ""))


@pytest.mark.parametrize("cluster", [(2, 1), (1, 2), (2, 2), (4, 1)])
@pytest.mark.parametrize("split", [1, 2])
def test_a_grid_is_rounded_up_to_whole_clusters(hopper, cluster, split):
    plan = {"cluster": cluster, "split": split}
    assert check(hopper, (130, 184, 128), plan=plan).plan["cluster"] == cluster


def test_clusters_serve_every_size_of_a_dynamic_kernel(hopper):
    symbols = T.dynamic("m"), 128, 64
    kernel = check(hopper, (130, 128, 64), plan={"cluster": (1, 2)}, symbols=symbols)
    arguments, expected = product_case(3, 128, 64)
    hopper.call(kernel, *arguments)
    np.testing.assert_array_equal(arguments[-1], expected)


@pytest.mark.parametrize("sizes", [(70, 67, 99), (3, 64, 5), (65, 601, 64)])
def test_realigned_rows_are_loaded_by_tma(hopper, sizes):
    kernel = check(hopper, sizes, plan={"realign": True})
    assert kernel.plan["producer"] and "cannot use TMA" not in kernel.explain()


@pytest.mark.parametrize("epilogue", EPILOGUES[:-1])
def test_swapped_operands_give_the_same_product(hopper, epilogue):
    kernel = check(hopper, (40, 136, 64), (24, 128, 32), epilogue, {"cover": "swapped"})
    assert kernel.plan["cover"][0].startswith("swapped wgmma.m64n24")


@pytest.mark.parametrize("plan", [{"split": 2}, {"shift": True}, {"realign": True}])
def test_a_tensor_may_still_be_passed_twice(hopper, plan):
    sizes = 100, 88, 67 if "realign" in plan else 128
    kernel = smalti.compile(product(*sizes, epilogue="residual"), target=hopper, plan=plan)
    (a, b, d, _), expected = product_case(*sizes, epilogue="residual")
    hopper.call(kernel, a, b, d, d)
    np.testing.assert_array_equal(d, expected)


def test_a_sample_names_the_programs_own_blocks():
    kernel = smalti.compile(product(100, 88, 128), target="emulator", plan={"split": 2})
    arguments, expected = product_case(100, 88, 128)
    sample = kernel.sample(*arguments, blocks=[(1, 1)])
    assert sample.grid == (2, 2, 1) and sample.results["C"].count() == 36 * 24
    np.testing.assert_array_equal(sample.results["C"][64:, 64:], expected[64:, 64:])


def two_products(after):
    @T.prim_func
    def main(
        Q: T.Tensor((64, 64), T.float16),
        K: T.Tensor((2, 192, 64), T.float16),
        Y: T.Tensor((64, 64), T.float32),
    ):
        with T.Kernel(1, threads=128):
            q, k, v = (T.alloc_shared((64, 64), T.float16) for _ in range(3))
            s, o = (T.alloc_fragment((64, 64), T.float32) for _ in range(2))
            p = T.alloc_fragment((64, 64), T.float16)
            total = T.alloc_fragment(64, T.float32)
            T.copy(Q, q)
            T.clear(o)
            T.clear(total)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(K[0, step * 64, 0], k)
                T.gemm(q, k, s, transpose_B=True, clear_accum=True)
                T.copy(s, p)
                T.copy(K[1, step * 64, 0], v)
                T.gemm(p, v, o)
                T.reduce_sum(s if after == "scores" else o, total, dim=1, clear=False)
            for i, j in T.Parallel(64, 64):
                Y[i, j] = o[i, j] + total[i]

    return main


@pytest.mark.parametrize("after", ["scores", "output"])
def test_overlap_follows_dependences_and_not_the_order_of_the_text(hopper, after):
    random = np.random.default_rng(1)
    q, k = (random.integers(-1, 2, each).astype(np.float16) for each in [(64, 64), (2, 192, 64)])
    kernel = smalti.compile(two_products(after), target=hopper)
    scores = q.astype(float) @ k[0].T
    outputs = [scores[:, :end] @ k[1, :end] for end in (64, 128, 192)]
    total = scores.sum(1) if after == "scores" else sum(each.sum(1) for each in outputs)
    y = np.zeros((64, 64), np.float32)
    hopper.call(kernel, q, k, y)
    np.testing.assert_array_equal(y, outputs[-1] + total[:, None])
    assert kernel.plan["overlap"] == (after == "scores")
    assert ("cannot overlap" in kernel.explain()) == (after == "output")
