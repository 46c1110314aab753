"""The work that is compared: the example programs, and the operators."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import smalti
from benchmarks.comparison import Contest, Work
from examples import flash_attention, gemm

TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}


def random(device: str, dtype: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device).to(getattr(torch, dtype))


def matmul(device: str, dtype: str, m: int, n: int, k: int) -> Contest:
    a, b = random(device, dtype, m, k), random(device, dtype, k, n)
    tiles = gemm.GPU_TILES if device == "cuda" else gemm.CPU_TILES
    kernel = smalti.compile(gemm.gemm(m, n, k, dtype=dtype, **tiles), out_idx=[2], target=device)
    peers: dict[str, Work] = {"cuBLAS" if device == "cuda" else "PyTorch": lambda: a @ b}
    expected = a.float() @ b.float()
    if device == "cpu" and dtype == "float32":
        a, b = a.numpy(), b.numpy()
        peers = {"NumPy": lambda: a @ b}
    return Contest(lambda: kernel(a, b), peers, expected, TOLERANCES[dtype], 2 * m * n * k)


def attention(device: str, dtype: str, shape: tuple[int, int, int, int], causal: bool) -> Contest:
    q, k, v = (random(device, dtype, *shape) for _ in range(3))
    tiles = flash_attention.GPU_TILES if device == "cuda" else flash_attention.CPU_TILES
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


def contests(device: str) -> dict[str, Callable[[], Contest]]:
    """By name. Each is made only when its turn comes, since the tensors are large."""
    dtype = "bfloat16" if device == "cuda" else "float32"
    found: dict[str, Callable[[], Contest]] = {}
    for size in (4096, 8192) if device == "cuda" else (2048,):
        found[f"example gemm {dtype} {size}^3"] = partial(matmul, device, dtype, size, size, size)
    shape = (4, 16, 4096, 128) if device == "cuda" else (1, 16, 2048, 128)
    for causal in (False, True):
        name = f"example attention {dtype} {shape}{' causal' if causal else ''}"
        found[name] = partial(attention, device, dtype, shape, causal)
    return found
