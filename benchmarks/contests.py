"""The work that is compared: the example programs, and the operators."""

import math
from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import smalti
from benchmarks.comparison import Contest, Work
from examples import flash_attention, gemm
from examples.demo import tiles_for

TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2, "int8": 0}
Shape = tuple[int, ...]


def random(device: str, dtype: str, *shape: int) -> torch.Tensor:
    if dtype == "int8":
        return torch.randint(-128, 128, shape, dtype=torch.int8, device=device)
    return torch.randn(shape, device=device).to(getattr(torch, dtype))


def example_gemm(device: str, dtype: str, shape: Shape) -> Contest:
    m, n, k = shape
    a, b = random(device, dtype, m, k), random(device, dtype, k, n)
    program = gemm.gemm(m, n, k, dtype=dtype, **tiles_for(gemm, device))
    multiply = smalti.compile(program, out_idx=[2], target=device)
    expected = a.double() @ b.double()
    if device == "cpu":
        a, b = a.numpy(), b.numpy()
    peers: dict[str, Work] = {"cuBLAS" if device == "cuda" else "NumPy": lambda: a @ b}
    return Contest(lambda: multiply(a, b), peers, expected, TOLERANCES[dtype], 2 * m * n * k)


def attention(device: str, dtype: str, shape: Shape, example: bool, causal: bool) -> Contest:
    q, k, v = (random(device, dtype, *shape) for _ in range(3))
    kernel = partial(smalti.ops.attention, causal=causal)
    if example:
        tiles = tiles_for(flash_attention, device)
        program = flash_attention.flash_attention(*shape, dtype=dtype, causal=causal, **tiles)
        options = flash_attention.APPROXIMATE_EXP
        kernel = smalti.compile(program, out_idx=[3], target=device, pass_configs=options)
    attend = partial(functional.scaled_dot_product_attention, is_causal=causal)

    def cudnn() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return attend(q, k, v)

    peers: dict[str, Work] = (
        {"cuDNN": cudnn} if device == "cuda" else {"PyTorch": lambda: attend(q, k, v)}
    )
    expected = attend(q.float(), k.float(), v.float())
    operations = (2 if causal else 4) * math.prod(shape) * shape[2]
    return Contest(lambda: kernel(q, k, v), peers, expected, TOLERANCES[dtype], operations)


def softmax(device: str, dtype: str, shape: Shape) -> Contest:
    x = random(device, dtype, *shape)
    peers: dict[str, Work] = {"PyTorch": lambda: x.softmax(-1)}
    expected = x.double().softmax(-1)
    return Contest(
        lambda: smalti.ops.softmax(x), peers, expected, TOLERANCES[dtype], bytes=2 * x.nbytes
    )


def rms_norm(device: str, dtype: str, shape: Shape) -> Contest:
    x, weight = random(device, dtype, *shape), random(device, dtype, shape[-1])
    peers: dict[str, Work] = {"PyTorch": lambda: functional.rms_norm(x, shape[-1:], weight, 1e-6)}
    expected = functional.rms_norm(x.double(), shape[-1:], weight.double(), 1e-6)
    return Contest(
        lambda: smalti.ops.rms_norm(x, weight),
        peers,
        expected,
        TOLERANCES[dtype],
        bytes=2 * x.nbytes,
    )


def layer_norm(device: str, dtype: str, shape: Shape) -> Contest:
    tensors = [random(device, dtype, *sides) for sides in (shape, shape[-1:], shape[-1:])]
    x, weight, bias = tensors
    peers: dict[str, Work] = {
        "PyTorch": partial(functional.layer_norm, x, shape[-1:], weight, bias)
    }
    expected = functional.layer_norm(x.double(), shape[-1:], weight.double(), bias.double())
    ours = partial(smalti.ops.layer_norm, *tensors)
    return Contest(ours, peers, expected, TOLERANCES[dtype], bytes=2 * x.nbytes)
