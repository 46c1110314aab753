"""T.ClusterKernel and T.cluster_sync."""

import numpy as np
import pytest

import smalti
import smalti.language as T
from printed_kernels import assert_round_trip
from targets import require_hopper

blocks = T.dynamic("blocks")


def ranks(sides):
    @T.prim_func
    def main(Out: T.Tensor((2, 4, blocks, 2), T.int32)):
        with T.ClusterKernel(blocks, 4, 2, cluster_dims=sides, threads=32) as (bx, by, bz):
            Out[bz, T.get_block_binding(1), bx, 0] = T.block_rank_in_cluster()
            Out[bz, by, bx, 1] = T.get_block_extent(1)

    return main


@pytest.mark.parametrize("sides", [(2, 1, 1), (2, 2, 2), (1, 4, 1), (2, 4, 2)])
def test_each_block_runs_once_and_knows_its_rank(target, sides):
    if target not in ("cpu", "reference"):
        require_hopper(target)
    out = np.full((2, 4, 6, 2), -1, np.int32)
    target.run(ranks(sides), out)
    z, y, x = np.indices(out.shape[:3])
    assert (
        out[..., 0] == x % sides[0] + sides[0] * (y % sides[1] + sides[1] * (z % sides[2]))
    ).all()
    assert (out[..., 1] == 4).all()


def exchange(waits=True):
    """Each block gets the product that its neighbour along y has made."""

    @T.prim_func
    def main(
        A: T.Tensor((256, 128), T.float16),
        B: T.Tensor((128, 128), T.float16),
        Own: T.Tensor((256, 128), T.float32),
        Other: T.Tensor((256, 128), T.float32),
    ):
        with T.ClusterKernel(2, 4, cluster_dims=(1, 2)) as (bx, by):
            T.use_swizzle(2)
            a, b = (T.alloc_shared((64, 64), T.float16) for _ in range(2))
            c = T.alloc_fragment((64, 64), T.float32)
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[by * 64, k * 64], a)
                T.copy(B[k * 64, bx * 64], b)
                T.gemm(a, b, c)
            T.copy(c, Own[by * 64, bx * 64])
            if waits:
                T.cluster_sync()
            T.copy(Own[(by ^ 1) * 64, bx * 64], c)
            T.copy(c, Other[by * 64, bx * 64])

    return main


def operands():
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, (rows, 128)).astype(np.float16) for rows in (256, 128))
    return a, b, *np.zeros((2, 256, 128), np.float32)


def assert_exchanged(a, b, own, other):
    assert (own == a.astype(np.float32) @ b).all()
    assert (other == own.reshape(2, 2, 64, 128)[:, ::-1].reshape(256, 128)).all()


def test_a_clusters_blocks_see_each_others_stores_after_a_sync(target):
    require_hopper(target)
    arrays = operands()
    target.run(exchange(), *arrays)
    assert_exchanged(*arrays)


@pytest.mark.parametrize(
    "plan",
    [
        {"persistent": True},
        {"split": 2},
        {"cluster": (2, 1)},
        {"producer": True},
        {"order": ("columns", 2)},
    ],
    ids=str,
)
def test_no_plan_takes_a_cluster_apart(plan):
    try:
        kernel = smalti.compile(exchange(), target="emulator", plan=plan)
    except smalti.CompileError as error:
        assert "internal" not in str(error)
    else:
        arrays = operands()
        kernel(*arrays)
        assert_exchanged(*arrays)


def test_the_emulator_finds_a_missing_sync():
    with pytest.raises(smalti.CheckError, match="Own"):
        smalti.compile(exchange(waits=False), target="emulator")(*operands())


def test_a_cluster_kernel_is_printed_as_one():
    assert_round_trip(smalti.compile(exchange(), target="emulator"))


@pytest.mark.parametrize("name", ["cpu", "reference", "emulator:sm_80"])
def test_a_target_without_clusters_refuses_the_wait_at_its_line(name):
    with pytest.raises(smalti.CompileError, match=r"test_clusters\.py:\d+") as refusal:
        smalti.compile(exchange(), target=name)(*operands())
    assert "T.cluster_sync()" in str(refusal.value) or "T.ClusterKernel(" in str(refusal.value)


def test_a_grid_must_be_whole_clusters():
    with pytest.raises(smalti.CompileError, match="along y do not make whole clusters of 3"):
        ranks((1, 3))
    with pytest.raises(smalti.CompileError, match="16 blocks at most"):
        ranks((8, 4))
    with pytest.raises(smalti.ArgumentError, match="along x do not make whole clusters of 2"):
        smalti.compile(ranks(2), target="emulator")(np.zeros((2, 4, 3, 2), np.int32))


def test_a_plain_kernel_takes_clusters_and_says_which_one_a_block_is_in(target):
    if target not in ("cpu", "reference"):
        require_hopper(target)

    @T.prim_func
    def main(Out: T.Tensor((4, 6), T.int32)):
        with T.Kernel(6, 4, cluster_dims=(3, 2), threads=32, name="placed") as (bx, by):
            x, y = T.get_cluster_ids()
            Out[by, bx] = (y * T.get_cluster_extent(0) + x) * T.get_cluster_size()

    out = np.zeros((4, 6), np.int32)
    assert "placed" in target.run(main, out).get_kernel_source()
    y, x = np.indices(out.shape)
    assert (out == (y // 2 * 2 + x // 3) * 6).all()


def passed_on(dtype, start, waits=True):
    """Each block sends a part of its tile to the next one's, where a product reads it."""

    @T.prim_func
    def main(X: T.Tensor((4, 64, 64), dtype), Y: T.Tensor((4, 64, 64), dtype)):
        with T.ClusterKernel(4, cluster_dims=4) as bx:
            own, got = T.alloc_shared((64, 64), dtype), T.alloc_shared((64, 64), dtype)
            arrived = T.alloc_cluster_barrier(1)
            T.copy(X[bx, :, :], own)
            T.clear(got)
            T.cluster_sync()
            following = (T.block_rank_in_cluster() + 1) % 4
            T.copy_cluster(
                own[:, 0:32],
                got[:, start : start + 32],
                dst_block=following,
                remote_barrier=arrived,
            )
            if waits:
                T.mbarrier_wait_parity(arrived, 0)
            T.copy(got, Y[bx, :, :])
            T.cluster_sync()

    return main


@pytest.mark.parametrize(("dtype", "start"), [("float16", 16), ("float16", 3), ("int32", 2)])
def test_a_block_copies_into_the_shared_memory_of_another(target, dtype, start):
    require_hopper(target)
    x = np.random.default_rng(0).integers(1, 1000, (4, 64, 64)).astype(dtype)
    y, expected = np.empty_like(x), np.zeros_like(x)
    expected[:, :, start : start + 32] = np.roll(x, 1, 0)[:, :, :32]
    target.run(passed_on(dtype, start), x, y)
    assert (y == expected).all()


def test_the_emulator_finds_a_read_that_does_not_wait_for_the_other_block():
    x = np.ones((4, 64, 64), np.int32)
    with pytest.raises(smalti.Error, match=r"race on element .* of got"):
        smalti.compile(passed_on("int32", 0, waits=False), target="emulator")(x, x.copy())


@pytest.mark.parametrize("by_tma", [False, True])
def test_the_blocks_of_a_mask_get_what_its_first_block_loads(target, by_tma):
    require_hopper(target)

    @T.prim_func
    def main(X: T.Tensor((8, 16, 32), T.int32), Y: T.Tensor((8, 16, 32), T.int32)):
        with T.ClusterKernel(8, cluster_dims=4, threads=32) as bx:
            tile, loaded = T.alloc_shared((16, 32), T.int32), T.alloc_barrier(32)
            if by_tma:
                T.tma_copy(X[bx, :, :], tile, barrier=loaded, cluster_mask=0b1010)
                T.mbarrier_arrive(loaded)
                T.mbarrier_wait_parity(loaded, 0)
            else:
                T.copy_cluster(X[bx, :, :], tile, cluster_mask=0b1010)
            T.copy(tile, Y[bx, :, :])

    x = np.arange(8 * 16 * 32, dtype=np.int32).reshape(8, 16, 32)
    y = np.zeros_like(x)
    target.run(main, x, y)
    assert (y == x[[0, 1, 2, 1, 4, 5, 6, 5]]).all()
