"""The gradients of smalti.ops, against PyTorch's in float64."""

import functools

import pytest
import torch
import torch.nn.functional as F

import smalti
from attention_oracle import attend
from smalti import ops
from targets import gpu_targets

ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
WINDOW = (2, 1), (1, 2), (1, 2)
PACKED = smalti.quant.quantize(torch.arange(3 * 24 * 64.0).view(3, 24, 64).sin(), "uint4", 32)
EXPERTS = PACKED.dequantize().double()[[0, 0, 2, 2, 2]]
OPTIONS = {"scale": 0.3, "window": (9, 2), "softcap": 2.0}
HEADS = [(1, 4, 40, 32), (1, 2, 40, 32), (1, 2, 40, 32)]


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def log_sums(q, k):
    scores = q @ k.repeat_interleave(2, 1).mT / 32**0.5
    return scores.masked_fill(torch.ones(40, 40).triu(1) == 1, -torch.inf).logsumexp(-1)


def convolved(x, w, bias):
    return F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), bias, *WINDOW).permute(0, 2, 3, 1)


def _joined(out, lse):
    return out + lse[..., None].to(out.dtype)


def with_log_sums(q, k, v):
    return _joined(*ops.attention(q, k, v, True, return_lse=True))


CASES = {
    "matmul": (smalti.torch.matmul, lambda a, b, c: a @ b + c, [(2, 9, 40), (40, 24), (24,)]),
    **{
        name: (
            lambda a, b, c, name=name: ops.matmul(a, b, bias=c, activation=name, scale=0.25),
            lambda a, b, c, function=function: function(0.25 * (a @ b) + c),
            [(2, 9, 40), (40, 24), (24,)],
        )
        for name, function in ACTIVATIONS.items()
    },
    "gated_matmul": (
        ops.gated_matmul,
        lambda x, gate, up: F.silu(x @ gate) * (x @ up),
        [(2, 9, 40), (40, 24), (40, 24)],
    ),
    "conv2d": (
        lambda x, w, bias: ops.conv2d(x, w, *WINDOW, bias=bias),
        convolved,
        [(2, 8, 7, 8), (16, 3, 2, 8), (16,)],
    ),
    "attention": (lambda q, k, v: ops.attention(q, k, v, causal=True), causal, HEADS),
    "lse": (with_log_sums, lambda q, k, v: causal(q, k, v) + log_sums(q, k)[..., None], HEADS),
    "sinks": (
        lambda *inputs: _joined(
            *ops.attention(*inputs[:3], sinks=inputs[3], return_lse=True, **OPTIONS)
        ),
        lambda *inputs: _joined(*attend(*inputs[:3], sinks=inputs[3], **OPTIONS)),
        [*HEADS, (4,)],
    ),
    "batches": (ops.matmul, torch.matmul, [(2, 1, 9, 40), (3, 40, 24)]),
    "grouped_matmul": (
        lambda x, w: ops.grouped_matmul(x, w, [2, 0, 3]),
        lambda x, w: (x[:, None] @ w[[0, 0, 2, 2, 2]])[:, 0],
        [(5, 40), (3, 40, 24)],
    ),
    "softmax": (ops.softmax, lambda x: x.softmax(-1), [(2, 3, 2500)]),
    "rms_norm": (ops.rms_norm, lambda x, w: F.rms_norm(x, [72], w, 1e-6), [(3, 90, 72), (72,)]),
    "layer_norm": (
        ops.layer_norm,
        lambda x, w, b: F.layer_norm(x, [72], w, b),
        [(5, 72), (72,), (72,)],
    ),
    "quant_matmul": (
        lambda x: ops.quant_matmul(x, PACKED, counts=[2, 0, 3]),
        lambda x: (EXPERTS @ x[..., None])[..., 0],
        [(5, 64)],
    ),
}


def check_gradients(name, device, dtype, tolerance, wrap=lambda function: function):
    ours, theirs, shapes = CASES[name]
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    exact = [each.detach().cpu().double().requires_grad_() for each in inputs]
    found, wanted = wrap(ours)(*inputs), theirs(*exact)
    given = torch.randn(wanted.shape).to(dtype)
    found.backward(given.to(device))
    wanted.backward(given.double())
    for a, b in [(found, wanted), *((x.grad, y.grad) for x, y in zip(inputs, exact, strict=True))]:
        assert a.dtype == dtype and (a.cpu().double() - b).norm() <= tolerance * b.norm()


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


@pytest.mark.parametrize("name", CASES)
def test_gradients_match(name):
    check_gradients(name, "cpu", torch.float32, 1e-5)


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"relu", "gelu", "gelu_tanh"}))
def test_gradients_match_under_torch_compile(name):
    check_gradients(name, "cpu", torch.float32, 1e-5, compiled)


@pytest.mark.parametrize("name", ["layer_norm", "softmax", "gated_matmul"])
def test_the_gradient_kernels_run_as_a_gpu_runs_them(monkeypatch, name):
    monkeypatch.setenv("SMALTI_TARGET", "emulator:sm_90a")
    check_gradients(name, "cpu", torch.float16, 2e-3)


@pytest.mark.skipif(not gpu_targets(), reason="needs a GPU")
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"relu", "gelu_tanh"}))
def test_gradients_match_on_a_gpu(name):
    check_gradients(name, "cuda", torch.float16, 3e-3)


@pytest.fixture
def interpreted(monkeypatch):
    """For what no back end has a part in, since a native product takes seconds to compile."""
    monkeypatch.setenv("SMALTI_TARGET", "reference")


def test_a_product_of_bytes_gives_its_bias_a_gradient(interpreted):
    a, bias = torch.ones(5, 64, dtype=torch.int8), torch.zeros(5, requires_grad=True)
    ops.matmul(a, a.T, bias=bias, scale=0.5, out_dtype="float32").sum().backward()
    assert bias.grad.tolist() == [5] * 5


@pytest.mark.parametrize("counts", [None, [3, 2]], ids=["one weight", "experts"])
def test_scales_have_gradients(interpreted, counts):
    torch.manual_seed(0)
    a, b = torch.randint(-9, 9, (5, 200)).char(), torch.randint(-9, 9, (2, 200, 130)).char()
    scales = [torch.rand(shape, requires_grad=True) for shape in [(5, 2), (2, 1, 2)]]
    exact = [each.detach().double().requires_grad_() for each in scales]
    left = a * exact[0].repeat_interleave(128, 1)[:, :200]
    right = b * exact[1].repeat_interleave(128, 2)[..., :130]
    wanted = (left[:, None] @ right[[0, 0, 0, 1, 1] if counts else [0] * 5])[:, 0]
    options = {"a_scale": scales[0], "out_dtype": "float32"}
    if counts:
        found = ops.grouped_matmul(a, b, counts, b_scale=scales[1], **options)
    else:
        found = ops.matmul(a, b[0], b_scale=scales[1][0], **options)
    given = torch.randn(5, 130)
    found.backward(given)
    wanted.backward(given.double())
    for ours, theirs in zip(scales, exact, strict=True):
        torch.testing.assert_close(ours.grad.double(), theirs.grad, rtol=1e-4, atol=1e-2)


def test_each_operator_declares_the_results_that_it_gives(interpreted):
    x, w = torch.randn(1, 2, 40, 32), torch.randn(32)
    counts, tables = torch.tensor([15, 25]), map(torch.tensor, ([[0]], [0, 2], [9]))
    for name, arguments in {
        "activation_backward": (x, x, x, "silu"),
        "attention": (x, x, x, w[:2], True, None, 5, -1, 2.0),
        "attention_backward": (x, x, x, x, x[..., 0], x, None, w[:2], False, 0.5, -1, -1, 0.0),
        "experts_backward": (x[0, 0], x[0, 1, :, :8], counts),
        "grouped_matmul": (x[0, 0], x[0].mT, counts, None, None, None, False),
        "paged_attention": (
            x[0],
            *[x.transpose(1, 2)[:, :, :1]] * 2,
            *tables,
            None,
            True,
            None,
            -1,
            -1,
            0.0,
        ),
        "conv2d": (x, torch.randn(8, 2, 3, 32), None, [1, 2], [1, 0], [1, 2], None),
        "gated_matmul": (x, x[0, 0].T, x[0, 1].T, "silu"),
        "matmul": (x, x[0, :1].mT, *[None] * 6, False, False),
        "norm_backward": (torch.randn(5, 72), torch.randn(72), torch.randn(5, 72), 1e-5, True),
        "rms_norm": (x, w, 1e-6),
        "softmax": (x,),
        "softmax_backward": (x, x),
    }.items():
        operator = getattr(torch.ops.smalti, name)
        torch.library.opcheck(operator, arguments, test_utils=["test_schema", "test_faketensor"])
