"""smalti.torch: gradients against PyTorch's in float64, torch.compile, and swapped layers."""

import copy

import pytest
import torch
import torch.nn.functional as F

import smalti
from small_models import random_model, tokens
from targets import gpu_targets


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


CASES = {
    "matmul": (smalti.torch.matmul, lambda a, b, c: a @ b + c, [(2, 9, 40), (40, 24), (24,)]),
    "attention": (
        lambda q, k, v: smalti.torch.attention(q, k, v, causal=True),
        causal,
        [(1, 4, 40, 32), (1, 2, 40, 32), (1, 2, 40, 32)],
    ),
    "rms_norm": (
        smalti.torch.rms_norm,
        lambda x, w: F.rms_norm(x, [72], w, 1e-6),
        [(3, 90, 72), (72,)],
    ),
    "layer_norm": (
        smalti.torch.layer_norm,
        lambda x, w, b: F.layer_norm(x, [72], w, b),
        [(5, 72), (72,), (72,)],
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
        assert (a.cpu().double() - b).norm() <= tolerance * b.norm()


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_under_torch_compile(name):
    check_gradients(name, "cpu", torch.float32, 1e-5, compiled)


def test_a_gpu_has_the_gradients_of_a_norm(monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", "emulator:sm_90a")
    check_gradients("layer_norm", "cpu", torch.float16, 2e-3)


@pytest.mark.skipif(not gpu_targets(), reason="needs a GPU")
@pytest.mark.parametrize("name", CASES)
def test_gradients_match_on_a_gpu(name):
    check_gradients(name, "cuda", torch.float16, 2e-3)


def test_each_operator_declares_the_results_that_it_gives():
    x, w = torch.randn(1, 2, 40, 32), torch.randn(32)
    for name, arguments in {
        "attention": (x, x, x, True),
        "conv2d": (x, torch.randn(8, 2, 3, 32), [1, 2], [1, 0], [1, 2], None),
        "gated_matmul": (x, x[0, 0].T, x[0, 1].T, "silu"),
        "norm_backward": (torch.randn(5, 72), torch.randn(72), torch.randn(5, 72), 1e-5, True),
        "rms_norm": (x, w, 1e-6),
        "softmax": (x,),
    }.items():
        operator = getattr(torch.ops.smalti, name)
        torch.library.opcheck(operator, arguments, test_utils=["test_schema", "test_faketensor"])


@pytest.mark.parametrize(("family", "count"), [("llama", 14), ("gpt2", 8)])
def test_quantize_swaps_the_linear_layers(family, count):
    model, reference = random_model(family), random_model(family)
    assert smalti.torch.quantize_(model, "uint4") is model
    layers = {n: m for n, m in model.named_modules() if isinstance(m, smalti.torch.QuantizedLinear)}
    assert len(layers) == count and type(model.lm_head) is torch.nn.Linear
    for name, layer in layers.items():
        values = layer.packed.dequantize()
        reference.get_submodule(name).weight.data = values.T if family == "gpt2" else values
    ids = torch.tensor([tokens(9)])
    run = compiled(model) if family == "llama" else model
    losses = [each(ids, labels=ids, use_cache=False).loss for each in (run, reference)]
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    gradients = [each.get_input_embeddings().weight.grad for each in (model, reference)]
    torch.testing.assert_close(*gradients)


def test_a_quantised_layer_is_saved_and_copied():
    first, second = (torch.nn.Sequential(torch.nn.Linear(64, 8)) for _ in range(2))
    for each in (first, second):
        smalti.torch.quantize_(each, "uint4")
    second.load_state_dict(first.state_dict())
    x = torch.randn(1, 64)
    assert (second(x) == first(x)).all() and (copy.deepcopy(first)(x) == first(x)).all()


def test_a_model_that_cannot_be_quantised_is_left_whole():
    model = torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.Linear(8, 8))
    model[1].weight.data[0, 0] = torch.nan
    with pytest.raises(smalti.ArgumentError, match=r"1 cannot be quantised.*NaN"):
        smalti.torch.quantize_(model, "uint4")
    assert type(model[0]) is torch.nn.Linear
    with pytest.raises(smalti.ArgumentError, match="no linear layer"):
        smalti.torch.quantize_(model, "uint4", skip=["*"])


@pytest.mark.skipif(not gpu_targets(), reason="needs a GPU")
def test_quantised_layers_run_in_the_cuda_graphs_of_torch_compile():
    layers = [torch.nn.Linear(256, 128), torch.nn.GELU(), torch.nn.Linear(128, 64)]
    model = smalti.torch.quantize_(torch.nn.Sequential(*layers).cuda().half(), "uint4")
    graphed = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for x in torch.randn(4, 3, 256).cuda().half():
            torch.testing.assert_close(graphed(x), model(x), atol=3e-3, rtol=3e-3)
