"""smalti.ops.kernels: the kernels that a call would launch."""

import numpy as np
import pytest

import smalti
from smalti import ops, quant


def random(*shape: int, dtype: str = "float16") -> np.ndarray:
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("name", ["cpu", "emulator:sm_80"])
def test_a_listed_kernel_computes_the_operator(name):
    x = random(5, 200, dtype="float32")
    (kernel,) = ops.kernels(ops.rms_norm, x, x[0], target=name)
    y = np.zeros_like(x)
    kernel(x, x[0], y, 0.25)
    assert isinstance(kernel, smalti.Kernel) and kernel.target == name
    np.testing.assert_allclose(y, x / np.sqrt((x * x).mean(1)[:, None] + 0.25) * x[0], rtol=1e-4)


def test_the_kernels_are_those_that_the_call_compiles_in_the_order_of_their_launches():
    a, b = random(64, 128)[:, ::2], random(64, 64)
    listed = ops.kernels("matmul", a, b, activation="relu", target="emulator")
    assert [each.prim_func.__name__ for each in listed] == ["gather", "matmul"]
    operators = smalti._core.Operators(smalti._core.Target.parse("emulator"))
    operators.matmul(a, b, None, "relu", None, None, False)
    assert [each.get_kernel_source() for each in listed] == operators.sources()


def test_host_arrays_stand_for_a_gpus_tensors():
    x = random(8, 512)
    (kernel,) = ops.kernels(ops.softmax, x, target="cuda:sm_90a")
    assert kernel.target == "cuda:sm_90a" and "__global__" in kernel.get_kernel_source()


def test_the_tables_of_a_listed_call_are_only_examples():
    q, cache, table = random(3, 8, 64), random(2, 16, 2, 64), np.full((3, 4), -7)
    tables = table, table[0], table[0, :3]
    (kernel,) = ops.kernels(ops.paged_attention, q, cache, cache, *tables, target="emulator")
    assert "loads k by TMA" in kernel.explain()
    listed = ops.kernels("grouped_matmul", q[0], random(2, 64, 8), [3, 5], target="emulator")
    assert [each.prim_func.__name__ for each in listed] == ["tabulate_rows", "matmul"]


def test_listing_leaves_the_weight_and_later_calls_as_they_were(cpu):
    x, w = random(2, 128), quant.quantize(random(64, 128), "int4", group_size=128)
    assert ops.kernels(ops.quant_matmul, x, w, target="emulator")
    assert not w._repacked
    expected = x.astype("float32") @ w.dequantize().astype("float32").T
    np.testing.assert_allclose(ops.quant_matmul(x, w), expected, rtol=2e-2, atol=5e-2)


def test_a_call_that_is_refused_is_refused_here_too(cpu):
    with pytest.raises(smalti.ArgumentError, match="matmul"):
        ops.kernels(ops.matmul, random(4, 5), random(6, 7), target="emulator")
    with pytest.raises(smalti.ArgumentError, match=r"none of smalti\.ops"):
        ops.kernels(np.matmul, random(4, 5), random(5, 7))
    np.testing.assert_allclose(ops.softmax(np.zeros((1, 4), np.float32)), 0.25)
