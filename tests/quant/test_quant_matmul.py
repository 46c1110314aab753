"""smalti.ops.quant_matmul against float64 products of the dequantised weight."""

import numpy as np
import pytest
import torch

import smalti
from small_types import FLOATS, NAMES, values_of
from smalti.ops import quant_matmul
from smalti.quant import quantize
from targets import gpu_targets

#: Each type compiles a kernel, so the slower targets take a type of each width and kind.
SOME = ["uint1", "int2", "uint3", "float4_e2m1", "int5", "float6_e3m2", "uint7", "uint8"]


@pytest.fixture
def device(target, monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", target)
    return target.device


@pytest.fixture(params=["cpu", "emulator:sm_90a", *gpu_targets()[:1]])
def one_of_each(request, monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", request.param)
    return "cuda" if request.param == "cuda" else "cpu"


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def weights(*shape):
    """Rows and groups of very different sizes, so that a wrong scale shows."""
    return normal(*shape) * normal(*shape[:-1], 1).exp() * (1 + torch.arange(shape[-1]) // 16 % 3)


def assert_close(y, x, values):
    """Within what rounding each weight and the result to the type of y allows."""
    wanted = x.double().cpu() @ values.double().T
    size = (x.double().cpu() ** 2 @ values.double().T ** 2).sqrt()
    epsilon = max(torch.finfo(y.dtype).eps, 3e-6)
    assert y.shape == wanted.shape
    assert ((y.double().cpu() - wanted).abs() <= epsilon * (2 * size + wanted.abs()) + 1e-7).all()


def check(device, w, rows=3, dtype=torch.float16):
    x = normal(rows, w.shape[1]).to(device, dtype)
    y = quant_matmul(x, w)
    assert y.dtype == dtype
    assert_close(y, x, w.dequantize("float32"))


@pytest.mark.parametrize("name", SOME)
def test_each_width_on_each_target(device, name):
    check(device, quantize(weights(40, 200), name))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("where", ["emulator:sm_90a", *gpu_targets()[:1]])
def test_a_gpu_widens_every_type_exactly(where, name, monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", where)
    # Scales that are powers of two leave nothing to round.
    w = quantize(normal(32, 64) ** 3, name, 32, scale_dtype="float8_e8m0fnu")
    for dtype in (torch.float16, torch.bfloat16):
        x = torch.eye(64).to("cuda" if where == "cuda" else "cpu", dtype)
        assert torch.allclose(quant_matmul(x, w).cpu(), w.dequantize(dtype).T, rtol=0, atol=1e-7)


def with_every_code(name):
    """Each row has one level in its first half, and the largest, near 2¹⁵, in its second."""
    levels = values_of(name)
    levels = levels[np.isfinite(levels)]
    values = np.zeros((len(levels), 128), np.float32)
    values[:, 64] = levels.max()
    values[np.arange(len(levels)), np.arange(len(levels)) % 64] = levels
    values = torch.from_numpy(np.ldexp(values, 16 - np.frexp(levels.max())[1]))
    w = quantize(values, name, scale_dtype="float8_e8m0fnu")
    assert w.error == 0
    return w, values[:, :64].sum(1)


@pytest.mark.parametrize("name", [name for name in FLOATS if name[-3] in "567" or name[5] in "36"])
@pytest.mark.parametrize("where", ["emulator:sm_90a", *gpu_targets()[:1]])
def test_one_row_of_float16_meets_every_code_of_a_float(where, name, monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", where)
    w, wanted = with_every_code(name)
    x = (torch.arange(128) < 64).to("cuda" if where == "cuda" else "cpu", torch.float16)
    assert torch.equal(quant_matmul(x, w).cpu(), wanted.half())


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        *((name, 1) for name in FLOATS if name[5] == "7" or name[-4:] in ("e5m0", "e5m2", "e6m1")),
        *((name, 9) for name in ("float8_e4m3", "float8_e7m0")),
    ],
)
def test_a_cpu_meets_every_code_of_a_float(name, rows):
    w, wanted = with_every_code(name)
    x = (torch.arange(128) < 64).float().expand(rows, -1)
    # One exponent bit makes integers, for which x is rounded.
    tolerance = 2**-20 * wanted.max() if "e1" in name else 0
    assert (quant_matmul(x, w) - wanted).abs().max() <= tolerance


def test_a_cpu_takes_x_of_any_size_with_floats_of_many_exponents():
    w = quantize(normal(40, 300), "float6_e5m0")
    for size in (1e-30, 1e30):
        x = normal(1, 300) * size
        x[0, 128:256] = 0
        assert_close(quant_matmul(x, w) / size, x / size, w.dequantize())
    x[0, 7] = np.inf
    assert not quant_matmul(x, w).isfinite().any()


@pytest.mark.parametrize(
    "options",
    [
        {"group_size": 32},
        {"group_size": 256},
        {
            "group_size": 128,
            "order": torch.randperm(192, generator=torch.Generator().manual_seed(0)),
        },
    ],
    ids=["32", "256", "order"],
)
def test_groups_with_zero_points_that_do_not_divide_the_columns(device, options):
    check(device, quantize(weights(64, 192) + 0.5, "uint4", **options))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uint4", {"group_size": 16}),
        ("uint4", {"group_size": 48, "zero_point": False}),
        ("int4", {"group_size": "channel", "zero_point": True}),
        ("int8", {"group_size": "tensor", "scale_dtype": "float32"}),
        ("nf4", {"group_size": 64}),
        ("uint2", {"table": [-300, -20, 0.5, 1e5]}),
        ("mxfp4", {}),
        ("mxfp6", {}),
        ("mxfp8", {}),
        ("nvfp4", {}),
        ("uint4", {"sparsity": "2:4"}),
        ("uint1", {"sparsity": "2:4"}),
        ("uint2", {"sparsity": "2:4", "zero_point": True}),
        ("int8", {"sparsity": "2:4"}),
        ("int3", {"sparsity": "2:4", "group_size": 32}),
        ("float7_e5m1", {"sparsity": "2:4", "group_size": 16}),
    ],
    ids=str,
)
def test_formats(one_of_each, name, options):
    check(one_of_each, quantize(weights(40, 330), name, **options), dtype=torch.bfloat16)


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (2, 17, 1031), (16, 200, 1024), (70, 33, 136), (260, 130, 64)]
)
def test_any_sizes(one_of_each, sizes):
    rows, outputs, inputs = sizes
    check(one_of_each, quantize(weights(outputs, inputs), "uint3"), rows)


@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("name", ["uint4", "float5_e3m1"])
def test_float32_keeps_its_precision_on_the_cpu(name, rows):
    check("cpu", quantize(weights(40, 300), name), rows, torch.float32)


@pytest.mark.parametrize("size", [1e-9, 1e7])
def test_weights_may_lie_outside_the_range_of_float16(one_of_each, size):
    w = quantize(normal(32, 128) * size, "uint4")
    x = (normal(2, 128) * (1e4 if size < 1 else 1e-4)).to(one_of_each, torch.float16)
    assert_close(quant_matmul(x, w), x, w.dequantize())


@pytest.mark.parametrize(
    ("activations", "name", "options"),
    [
        (torch.int8, "uint4", {"group_size": 32}),
        (torch.int8, "int8", {"group_size": "channel"}),
        (torch.int8, "int4", {"sparsity": "2:4"}),
        (torch.int8, "int3", {"sparsity": "2:4", "group_size": 32}),
        (torch.float8_e4m3fn, "int4", {"sparsity": "2:4"}),
        (torch.float8_e4m3fn, "float4_e2m1", {}),
    ],
    ids=str,
)
def test_activations_of_8_bits_are_rounded_by_rows(one_of_each, activations, name, options):
    w = quantize(weights(40, 330), name, **options)
    x = weights(5, 330).half()
    x[1] = 0
    top = 127 if activations == torch.int8 else 448
    scale = x.float().abs().amax(1, keepdim=True) * np.float32(1 / top)
    steps = (x.float() / scale).nan_to_num()
    rounded = (steps.round() if activations == torch.int8 else steps).to(
        activations
    ).float() * scale
    y = quant_matmul(x.to(one_of_each), w, activations=activations)
    assert_close(y, rounded, w.dequantize())


@pytest.mark.parametrize(
    ("activations", "name"),
    [
        *[("int8", name) for name in ("uint1", "int2", "int3", "int4", "uint4", "uint5", "int7")],
        *[("float8_e4m3fn", name) for name in ("int2", "uint3", "int3", "int4", "float4_e2m1")],
    ],
)
@pytest.mark.parametrize("where", ["emulator:sm_90a", *gpu_targets()[:1]])
def test_a_gpu_widens_every_code_to_a_byte_exactly(where, activations, name, monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", where)
    w = quantize(normal(32, 128), name, 32, scale_dtype="float8_e8m0fnu")
    x = torch.eye(128)[::5].to("cuda" if where == "cuda" else "cpu", torch.float16)
    y = quant_matmul(x, w, activations=activations).cpu()
    assert torch.allclose(y, w.dequantize(torch.float16).T[::5], rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("counts", [[3, 0, 1, 2], [0, 70, 5, 0]])
def test_each_expert_takes_its_own_rows(one_of_each, counts):
    w = quantize(weights(4, 40, 200), "uint4", 64)
    x = normal(sum(counts), 200).to(one_of_each, torch.float16)
    y = quant_matmul(x, w, counts=torch.tensor(counts, device=one_of_each))
    for own, result, values in zip(x.split(counts), y.split(counts), w.dequantize(), strict=True):
        assert_close(result, own, values)


def test_x_may_be_an_array_with_any_axes_and_strides():
    w = quantize(weights(24, 64).numpy(), "uint4")
    x = normal(64, 3, 2).numpy().T
    np.testing.assert_allclose(quant_matmul(x, w), x @ w.dequantize().T, rtol=1e-4, atol=1e-4)
    assert quant_matmul(x[:0], w).shape == (0, 3, 24)


def test_arguments_that_do_not_fit_are_refused():
    w, experts = quantize(normal(8, 64), "uint8"), quantize(normal(2, 8, 64), "int4")
    x = normal(2, 64)
    for call, words in [
        (lambda: quant_matmul(x[:, :60], w), "weight's 64"),
        (lambda: quant_matmul(x.double(), w), "float64"),
        (lambda: quant_matmul(x, x), "smalti.quant"),
        (lambda: quant_matmul(x, w, activations="int8"), "uint8 less a zero point"),
        (lambda: quant_matmul(x, w, activations="int4"), "int8 or float8"),
        (lambda: quant_matmul(x, w, counts=[2]), "experts"),
        (lambda: quant_matmul(x, experts), "counts"),
        (lambda: quant_matmul(x, experts, counts=[1, 2]), "add up to 2"),
        (lambda: quant_matmul(x, experts, counts=[2]), "each of 2 experts"),
    ]:
        with pytest.raises(smalti.ArgumentError, match=words):
            call()


def test_hopper_loads_by_tma_and_widens_in_registers(monkeypatch):
    operators = smalti._core.Operators(smalti._core.Target.parse("emulator:sm_90a"))
    monkeypatch.setattr(smalti.ops, "operators_for", lambda tensor: operators)
    check("cpu", quantize(normal(16, 128), "uint3"))
    (source,) = operators.sources()
    assert all(word in source for word in ("tma.load", "wgmma.m64", "fma.float16x2"))
    assert "cp.async" not in source and "_moved" not in source
