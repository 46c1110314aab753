"""What a kernel that launches early may do before the previous one has ended."""

import numpy as np
import pytest

import smalti
import smalti.language as T
from printed_kernels import assert_round_trip
from targets import Target, gpu_targets

WAIT, RELEASE, LOAD = "griddepcontrol.wait", "launch_dependents", "cp.async.bulk.tensor.2d.shared"


def product(constants, is_late=False):
    """The rows of x stay in a tile, so the loop loads nothing but w."""

    @T.prim_func
    def main(
        X: T.Tensor((8, 512), T.float16),
        W: T.Tensor((128, 512), T.float16),
        Bias: T.Tensor(128, T.float32),
        Y: T.Tensor((128, 8), T.float32),
    ):
        with T.Kernel(2, threads=128) as b:
            T.pdl_trigger() if is_late else T.pdl_sync()
            T.annotate_plan({"split": 1})
            T.annotate_constant(*[{"W": W, "Bias": Bias, "Y": Y}[name] for name in constants])
            x, w = T.alloc_shared((8, 512), T.float16), T.alloc_shared((64, 64), T.float16)
            sums = T.alloc_fragment((64, 8), T.float32)
            for i, j in T.Parallel(64, 8):
                sums[i, j] = Bias[b * 64 + i]
            for i, j in T.Parallel(8, 512):
                x[i, j] = X[i, j] * 2
            for k in T.Pipelined(8, num_stages=6):
                T.copy(W[b * 64, k * 64], w)
                T.gemm(w, x[:, k * 64 : (k + 1) * 64], sums, transpose_B=True)
            T.copy(sums, Y[b * 64, 0])

    return main


def roles_of(program):
    """The text before the roles, the producer's and the consumers'."""
    source = smalti.compile(program, target="cuda:sm_90a").get_kernel_source()
    common, _, rest = source.partition("if (4 <= warp_)")
    producer, _, consumers = rest.partition("\n  } else {")
    assert LOAD in producer and "wgmma" in consumers
    return common, producer, consumers


@pytest.mark.parametrize("name", ["cpu", "emulator:sm_90a", "emulator:sm_80", *gpu_targets()])
def test_the_result_is_the_same(name):
    random = np.random.default_rng(0)
    x, w = (random.integers(-3, 4, (rows, 512)).astype(np.float16) for rows in (8, 128))
    bias, y = np.arange(128, dtype=np.float32), np.zeros((128, 8), np.float32)
    Target(name).run(product(["W", "Bias"]), x, w, bias, y)
    np.testing.assert_array_equal(y, w.astype(np.float32) @ x.T * 2 + bias[:, None])


@pytest.mark.parametrize("constants", [[], ["Bias"], ["W"], ["W", "Bias"]])
def test_only_constant_tensors_are_read_before_the_wait(constants):
    _, producer, consumers = roles_of(product(constants))
    assert (LOAD in producer.partition(WAIT)[0]) == ("W" in constants)
    early = consumers.partition(WAIT)[0]
    assert ("Bias_" in early) == ("Bias" in constants)
    assert "X_" not in early and "Y_" not in early


@pytest.mark.parametrize("is_late", [False, True])
def test_a_trigger_lets_the_next_kernel_start_only_after_the_wait(is_late):
    common, _, consumers = roles_of(product(["W"], is_late))
    assert (RELEASE in common) != is_late
    assert (RELEASE in consumers.partition(WAIT)[2]) == is_late


def test_a_printed_kernel_keeps_both():
    assert_round_trip(smalti.compile(product(["W", "Bias"], True), target="cuda:sm_90a"))


def test_a_tensor_that_the_kernel_writes_is_not_constant():
    with pytest.raises(smalti.CompileError, match="Y is annotated as constant"):
        smalti.compile(product(["Y"]), target="cuda:sm_90a")
