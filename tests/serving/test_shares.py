"""What the plug-in does without vLLM: following a loader's cuts, and a layer's products."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import smalti
from smalti._vllm import checkpoint
from smalti._vllm.products import Activation, Mixture, Product
from smalti._vllm.stand_ins import Slot
from smalti.quant import _files
from targets import gpu_targets

NEEDS_GPU = pytest.mark.skipif(not gpu_targets(), reason="needs a GPU")


@pytest.fixture(params=["cpu", "emulator:sm_90a", pytest.param("cuda", marks=NEEDS_GPU)])
def place(request, monkeypatch):
    """The device, the type of the rows, and a tolerance."""
    if request.param.startswith("emulator"):
        monkeypatch.setenv("SMALTI_TARGET", request.param)
    if request.param == "cpu":
        return "cpu", torch.float32, 1e-5
    return "cuda" if request.param == "cuda" else "cpu", torch.float16, 3e-3


def stored(shape, dtype="uint4", is_transposed=False, **options):
    """What vLLM is handed for a weight of the folder, and the floats that it stands for."""
    values = np.random.default_rng(shape).standard_normal(shape, np.float32) / shape[-1] ** 0.5
    weight = smalti.quant.quantize(values, dtype, **options)
    file = _files.encode(weight._header, weight._weight, is_transposed)
    file = torch.frombuffer(bytearray(file), dtype=torch.uint8)
    [(_, stand_in)] = checkpoint.with_stand_ins([("stored.weight", file)])
    floats = torch.from_numpy(weight.dequantize())
    return stand_in, floats.mT if is_transposed else floats


def loaded(shape, loader, *sources, device="cpu", dtype=torch.float32):
    """The slot that the loader fills from stand-ins, and the floats that it fills from floats."""
    with torch.device(device):
        slot = Slot("layer", shape, dtype)
    stand_ins, floats = zip(*sources, strict=True)
    with torch.no_grad():
        loader(slot.parameter(), *stand_ins)
        loader(wanted := torch.full(shape, torch.nan), *floats)
    return slot, wanted


def values_of(pieces):
    floats = [p if torch.is_tensor(p) else torch.from_numpy(p.dequantize()) for p in pieces]
    return torch.cat(floats)


def assert_close(found, wanted, tolerance):
    assert (found.cpu().double() - wanted).norm() <= tolerance * wanted.norm()


def heads(own, fused):
    for first, start in ((0, 16), (16, 32), (32, 48)):
        own.data.narrow(0, first, 16).copy_(fused.narrow(0, start, 16))


def columns(own, whole):
    own.data.copy_(whole.to(torch.float32).narrow(1, 48, 48))


def rotary_pairs(own, whole):
    own.copy_(whole.view(2, 16, 2, 96).transpose(1, 2).reshape(64, 96))


def experts_in_turn(own, stack):
    for half, matrices in enumerate(stack.chunk(2, dim=1)):
        for number, expert in zip((1, 0), matrices.unbind()[1:], strict=True):
            own.data[number].narrow(0, 8 * half, 8).copy_(expert[8:])


def experts_at_once(own, transposed):
    own.copy_(transposed[:, 48:].permute(0, 2, 1).contiguous())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("loader", "own", "whole"),
    [
        (heads, (48, 96), (64, 96)),
        (columns, (64, 48), (64, 96)),
        (rotary_pairs, (64, 96), (64, 96)),
        (experts_in_turn, (2, 16, 96), (3, 32, 96)),
        (experts_at_once, (3, 32, 48), (3, 32, 96)),
    ],
)
def test_a_loader_takes_of_the_codes_what_it_would_of_floats(loader, own, whole, mode):
    source = stored(whole, "uint3", loader is experts_at_once, group_size=32)
    with mode():
        slot, wanted = loaded(own, loader, source)
    pieces = slot.take()
    assert not any(map(torch.is_tensor, pieces))
    assert torch.equal(values_of(pieces), wanted.flatten(0, -2))


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "nvfp4"},
        {"dtype": "mxfp6"},
        {"dtype": "nf4", "group_size": "tensor"},
        {"dtype": "uint5", "group_size": "channel"},
        {"dtype": "uint3", "group_size": 32, "sparsity": "2:4"},
    ],
    ids=str,
)
def test_each_format_is_cut_exactly(options):
    slot, wanted = loaded((64, 48), columns, stored((64, 96), **options))
    assert torch.equal(values_of(slot.take()), wanted)


@pytest.mark.parametrize(
    "loader", [lambda own, w: own.copy_(w.T), lambda own, w: own.copy_(2 * w[:, range(32)])]
)
def test_what_the_codes_cannot_follow_is_dequantised_with_a_warning(loader, caplog):
    slot, wanted = loaded((32, 32), loader, stored((32, 32)))
    assert torch.equal(values_of(slot.take()), wanted)
    assert "stored.weight is dequantised" in caplog.text


@pytest.mark.parametrize(
    ("loader", "options", "words"),
    [
        (lambda own, w: own[:9].copy_(w[:9, :32]), {}, "no values for 7 of the 16 rows of layer"),
        (lambda own, w: own[:, :16].copy_(w[:, :16]), {}, "parts of the rows of layer"),
        (lambda own, w: own.copy_(w[:, 8:40]), {}, "columns 8 and 40. Lower --tensor-parallel"),
        (lambda own, w: own.copy_(w[:, 32:]), {"order": range(63, -1, -1)}, "activation order"),
        (lambda own, w: own.copy_(w[:, 32:]).mul_(2), {}, "mul_.* to layer"),
        (lambda own, w: own.copy_(w[:, 32:].add_(1)), {}, "add_.* to stored.weight"),
        (lambda own, w: own.uniform_(), {}, "load-format"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_followed_at_all_is_refused(loader, options, words):
    with pytest.raises(smalti.Error, match=words):
        loaded((16, 32), loader, stored((16, 64), **options))[0].take()


def test_a_slot_is_loaded_once():
    source = stored((16, 32))
    slot, _ = loaded((16, 32), lambda own, w: own.copy_(w), source)
    slot.take()
    with pytest.raises(smalti.Error, match="loaded already"):
        slot.parameter().copy_(source[0])


def test_a_damaged_weight_is_refused_by_name():
    with pytest.raises(smalti.ArgumentError, match=r"up\.weight cannot be loaded"):
        list(checkpoint.with_stand_ins([("up.weight", torch.zeros(40, dtype=torch.uint8))]))


def test_stacked_experts_get_the_names_of_their_checkpoints():
    assert checkpoint.stacks_experts("mixtral") and not checkpoint.stacks_experts("gpt_oss")
    both = torch.arange(16.0).view(2, 4, 2)
    given = {"layers.0.mlp.experts.gate_up_proj": both, "layers.0.mlp.gate.weight": both}
    found = dict(
        checkpoint.with_single_experts("block_sparse_moe", "w1", "w3", "w2", given.items())
    )
    assert len(found) == 5 and found["layers.0.block_sparse_moe.gate.weight"] is both
    assert torch.equal(found["layers.0.block_sparse_moe.experts.1.w3.weight"], both[1, 2:])


def test_a_layer_may_mix_formats_floats_and_padding(place):
    def loader(own, q, k, v):
        for rows, source in ((own[:32], q), (own[32:48], k), (own[48:64], v)):
            rows.copy_(source)
        own[64:].data.fill_(0)

    device, dtype, tolerance = place
    sources = stored((32, 64)), stored((16, 64)), (torch.randn(16, 64) / 8,) * 2
    slot, wanted = loaded((72, 64), loader, *sources, device=device, dtype=dtype)
    product, x = Product(slot.take(), slot), torch.randn(5, 64).to(dtype)
    assert len(product.runs) == 2
    assert_close(product(x.to(device)), x.double() @ wanted.double().T, tolerance)


def clamped(x):
    gate, up = x[::2].clamp(max=0.5), x[1::2].clamp(-0.5, 0.5)
    return gate / (1 + torch.exp(-1.702 * gate)) * (up + 1)


EXPERTS = {
    "silu": (Activation("silu"), lambda x: functional.silu(x[:32]) * x[32:], 64, False),
    "gpt-oss": (Activation("swigluoai", 0.5), clamped, 64, False),
    "ungated": (Activation("relu2_no_mul"), lambda x: x.clamp(min=0) ** 2, 32, True),
}


def mixture_of(kind, device, dtype):
    """With biases, and a function that gives what it should."""
    activation, function, rows, scales_input = EXPERTS[kind]
    (up, ups), (down, downs) = (
        loaded(shape, torch.Tensor.copy_, stored(shape), device=device, dtype=dtype)
        for shape in ((4, rows, 64), (4, 64, 32))
    )
    biases = torch.randn(4, rows).to(dtype), torch.randn(4, 64).to(dtype)
    mixture, own = Mixture(up, down, activation, scales_input), [b.to(device) for b in biases]

    def oracle(x, shares, choices):
        result = torch.zeros(x.shape, dtype=torch.float64)
        for (token, slot), expert in np.ndenumerate(choices.numpy()):
            before, after = (shares[token, slot], 1) if scales_input else (1, shares[token, slot])
            inner = function(
                ups[expert].double() @ (before * x[token].double()) + biases[0][expert]
            )
            result[token] += (
                (expert >= 0) * after * (downs[expert].double() @ inner + biases[1][expert])
            )
        return result

    return lambda *routed: mixture(*routed, *own), oracle


def routed(tokens, dtype):
    """Some choices are of another process's experts."""
    choices = torch.rand(tokens, 6).argsort()[:, :3].int() - 2
    return torch.randn(tokens, 64).to(dtype), torch.rand(tokens, 3), choices.clamp(min=-1)


@pytest.mark.parametrize("kind", EXPERTS)
def test_experts_give_the_sum_of_their_shares(place, kind):
    device, dtype, tolerance = place
    (mixture, oracle), given = mixture_of(kind, device, dtype), routed(7, dtype)
    assert_close(mixture(*(each.to(device) for each in given)), oracle(*given), tolerance)


def test_experts_are_one_graph_for_any_number_of_tokens():
    mixture, oracle = mixture_of("gpt-oss", "cpu", torch.float32)
    compiled = torch.compile(mixture, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((7, "default"), (11, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            given = routed(tokens, torch.float32)
            assert_close(compiled(*given), oracle(*given), 1e-5)


@NEEDS_GPU
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 3e-3), (torch.bfloat16, 2e-2)])
def test_a_cuda_graph_of_experts_follows_the_routing(dtype, tolerance):
    mixture, oracle = mixture_of("gpt-oss", "cuda", dtype)
    held = [each.cuda() for each in routed(8, dtype)]
    mixture(*held)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = mixture(*held)
    for given in (routed(8, dtype), routed(8, dtype)):
        for kept, new in zip(held, given, strict=True):
            kept.copy_(new)
        graph.replay()
        assert_close(result, oracle(*given), tolerance)


@pytest.mark.parametrize("activation", [Activation("situ"), Activation("silu", limit=3.0)], ids=str)
def test_an_unknown_activation_is_refused(activation):
    with pytest.raises(smalti.ArgumentError, match="cannot run the experts of layer"):
        activation.check("layer")
