"""The operators on a GPU, against cuBLAS, cuDNN, `torch.compile` and the memory's bandwidth."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from random import Random

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import contests as shared
from benchmarks import model_contests, sparse_contests
from benchmarks.comparison import Contest, Work
from benchmarks.contests import TOLERANCES, Shape
from smalti import ops

GEMM_SHAPES = [
    *[(size,) * 3 for size in (1024, 2048, 4096, 8192)],
    (4096, 14336, 4096),
    (4096, 4096, 14336),
    (512, 4096, 4096),
    (128, 8192, 8192),
    (3000, 5000, 2000),
    (4097,) * 3,
]
WIDE_SHAPES = [(2048,) * 3, (4096,) * 3, (512, 4096, 4096), (3000, 5000, 2000)]
# Few rows, few columns, long sums, and sizes that leave the usual tiles a partial wave.
OTHER_GEMM_SHAPES = [
    (1, 4096, 4096),
    (16, 14336, 4096),
    (16, 4096, 14336),
    (160, 8192, 4096),
    (16384, 16, 4096),
    (768, 768, 32768),
    (552, 1280, 11264),
    (16384, 3072, 768),
    (2304,) * 3,
    (2560,) * 3,
    (3072,) * 3,
    (1330, 7680, 5760),
]
# Batch, heads, length, size.
ATTENTION_SHAPES = [(4, 32, 4096, 64), (16, 16, 1024, 128), (4, 16, 4096, 128), (1, 16, 16384, 128)]
# Batch, heads, heads of keys, keys, size.
DECODE_SHAPES = [(1, 32, 8, 131072, 128), (16, 32, 8, 8192, 128), (64, 32, 32, 1024, 128)]
ROW_SHAPES = [(16384, 4096), (131072, 768), (4096, 16384), (4096, 32768), (2048, 65536)]
OTHER_ROW_SHAPES = [(6000, 20000), (1024, 128256), (40000, 3001), (2560, 50257)]
# Each distinct layer of ResNet-50: the side of its images, channels, filters, their side, stride.
RESNET_LAYERS = [
    (224, 3, 64, 7, 2),
    (56, 64, 64, 1, 1),
    (56, 64, 64, 3, 1),
    (56, 64, 256, 1, 1),
    (56, 256, 64, 1, 1),
    *[
        layer
        for side, width in [(56, 128), (28, 256), (14, 512)]
        for layer in [
            (side, 2 * width, width, 1, 1),
            (side, width, width, 3, 2),
            (side, 2 * width, 4 * width, 1, 2),
            (side // 2, width, 4 * width, 1, 1),
            (side // 2, 4 * width, width, 1, 1),
            (side // 2, width, width, 3, 1),
        ]
    ],
]
RESNET_BATCH = 128
HALF = TOLERANCES["bfloat16"]

random = partial(shared.random, "cuda")


def random_products(count: int) -> list[tuple[Shape, str]]:
    """Shapes and orders. Sizes spread evenly over the octaves; a third straddle cache lines."""
    generator = Random(0)

    def size(least: int, unit: int) -> int:
        return math.ceil(least * (16384 / least) ** generator.random() / unit) * unit

    found: list[tuple[Shape, str]] = []
    while len(found) < count:
        unit = generator.choice([8, 64, 128])
        shape = size(16, 8), size(256, unit), size(256, unit)
        if 4e9 < math.prod(shape) < 2e11:
            found.append((shape, generator.choice(["NN", "NT", "TN", "TT"])))
    return found


def gemm(dtype: str, shape: Shape, order: str) -> Contest:
    """`order` has an N for an operand that is stored by rows, and a T for a transposed one."""
    m, n, k = shape
    a = random(dtype, k, m).T if order[0] == "T" else random(dtype, m, k)
    b = random(dtype, n, k).T if order[1] == "T" else random(dtype, k, n)
    vendor = partial(torch._int_mm if dtype == "int8" else torch.matmul, a, b)
    expected = a.double() @ b.double()
    tolerance = 0 if dtype == "int8" else HALF
    return Contest(
        partial(ops.matmul, a, b), {"cuBLAS": vendor}, expected, tolerance, 2 * m * n * k
    )


def wide_gemm(kind: str, shape: Shape, order: str) -> Contest:
    """`kind` is float64, float32, or tf32, in which both sides may round float32 factors."""
    m, n, k = shape
    dtype, rounds = "float32" if kind == "tf32" else kind, kind == "tf32"
    a, b = random(dtype, m, k), random(dtype, n, k).T if order[1] == "T" else random(dtype, k, n)
    expected = a.double() @ b.double()

    def vendor() -> torch.Tensor:
        torch.backends.cuda.matmul.allow_tf32 = rounds
        result = a @ b
        torch.backends.cuda.matmul.allow_tf32 = False
        return result

    ours = partial(ops.matmul, a, b, fast_math=rounds)
    tolerance = {"float64": 1e-13, "float32": 1e-5, "tf32": 3e-3}[kind]
    return Contest(ours, {"cuBLAS": vendor}, expected, tolerance, 2 * m * n * k)


def float8_gemm(shape: Shape, fast: bool) -> Contest:
    m, n, k = shape
    a, b = random("float8_e4m3fn", m, k), random("float8_e4m3fn", n, k).T
    one = torch.ones((), device="cuda")
    vendor = partial(
        torch._scaled_mm, a, b, one, one, out_dtype=torch.bfloat16, use_fast_accum=fast
    )
    ours = partial(ops.matmul, a, b, scale=1.0, fast_sums=fast)
    return Contest(ours, {"cuBLAS": vendor}, a.double() @ b.double(), HALF, 2 * m * n * k)


def tuned(function: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> dict[str, Work]:
    compiled = torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=False)
    return {"torch.compile": partial(compiled, *tensors), "PyTorch": partial(function, *tensors)}


def fused(shape: Shape, activation: str) -> Contest:
    m, n, k = shape
    tensors = random("bfloat16", m, k), random("bfloat16", n, k) / k**0.5, random("bfloat16", n)
    function = {"relu": functional.relu, "gelu_tanh": partial(functional.gelu, approximate="tanh")}

    def layer(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return function[activation](functional.linear(x, weight, bias))

    ours = partial(ops.matmul, tensors[0], tensors[1].T, bias=tensors[2], activation=activation)
    expected = layer(*(each.double() for each in tensors))
    return Contest(ours, tuned(layer, *tensors), expected, HALF, 2 * m * n * k)


def gated_mlp(shape: Shape) -> Contest:
    m, n, k = shape
    x = random("bfloat16", m, k)
    weights = [random("bfloat16", *sides) / sides[1] ** 0.5 for sides in [(n, k), (n, k), (k, n)]]
    gate, up, down = (each.T for each in weights)

    def mlp(x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        hidden = functional.silu(functional.linear(x, weights[0])) * functional.linear(
            x, weights[1]
        )
        return functional.linear(hidden, weights[2])

    def ours() -> torch.Tensor:
        return ops.matmul(ops.gated_matmul(x, gate, up), down)

    expected = mlp(x.double(), *(each.double() for each in weights))
    return Contest(ours, tuned(mlp, x, *weights), expected, HALF, 6 * m * n * k)


def attention_backward(shape: Shape, causal: bool) -> Contest:
    q, k, v, slope = (random("bfloat16", *shape) for _ in range(4))
    out, lse = ops.attention(q, k, v, causal, return_lse=True)

    def through(backend: SDPBackend, dtype: torch.dtype) -> Work:
        leaves = [each.detach().to(dtype).requires_grad_() for each in (q, k, v)]
        with sdpa_kernel(backend):
            result = functional.scaled_dot_product_attention(*leaves, is_causal=causal)
        return partial(torch.autograd.grad, result, leaves, slope.to(dtype), retain_graph=True)

    return Contest(
        partial(ops.attention_backward, q, k, v, out, lse, slope, causal),
        {"cuDNN": through(SDPBackend.CUDNN_ATTENTION, q.dtype)},
        through(SDPBackend.EFFICIENT_ATTENTION, torch.float32)(),
        0.05,
        (5 if causal else 10) * math.prod(shape) * shape[2],
        # An early query's gradient is a difference of a few rounded terms. It may be near zero by
        # chance, while its error is as large as its neighbours'.
        pooled_rows=8,
    )


def decode(shape: Shape) -> Contest:
    batch, heads, key_heads, keys, size = shape
    q = random("bfloat16", batch, heads, 1, size)
    k, v = (random("bfloat16", batch, key_heads, keys, size) for _ in range(2))

    def cudnn() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    scores = q.float().view(batch, key_heads, -1, size) @ k.float().mT / size**0.5
    expected = (scores.softmax(-1) @ v.float()).view(q.shape)
    ours = partial(ops.attention, q, k, v)
    return Contest(ours, {"cuDNN": cudnn}, expected, HALF, bytes=k.nbytes + v.nbytes)


def convolution(layer: Shape) -> Contest:
    side, channels, filters, taps, stride = layer
    x = random("bfloat16", RESNET_BATCH, side, side, channels)
    w = random("bfloat16", filters, taps, taps, channels)
    window = {"stride": stride, "padding": taps // 2}
    images, weights = x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2)
    torch.backends.cudnn.benchmark = False
    expected = functional.conv2d(images.float(), weights.float(), **window).permute(0, 2, 3, 1)
    torch.backends.cudnn.benchmark = True

    def cudnn() -> torch.Tensor:
        return functional.conv2d(images, weights, **window).permute(0, 2, 3, 1)

    operations = 2 * expected.numel() * w[0].numel()
    return Contest(
        partial(ops.conv2d, x, w, **window), {"cuDNN": cudnn}, expected, HALF, operations
    )


def contests() -> dict[str, Callable[[], Contest]]:
    """By name: the group, a colon, and the case. Each is made only when its turn comes."""
    found: dict[str, Callable[[], Contest]] = {}

    def add(group: str, shape: Shape, case: str, make: Callable[..., Contest], *arguments) -> None:
        found[f"{group}: {'x'.join(map(str, shape))} {case}".strip()] = partial(make, *arguments)

    for dtype, order, shape in itertools.product(
        ["bfloat16", "float16"], ["NN", "NT", "TN", "TT"], GEMM_SHAPES
    ):
        add(f"GEMM {dtype}", shape, order, gemm, dtype, shape, order)
    for shape in OTHER_GEMM_SHAPES:
        add("GEMM, other shapes", shape, "NT", gemm, "bfloat16", shape, "NT")
    for shape, order in random_products(40):
        add("GEMM, random shapes", shape, order, gemm, "bfloat16", shape, order)
    for shape in GEMM_SHAPES[:8]:
        add("GEMM float8", shape, "", float8_gemm, shape, False)
        add("GEMM float8, fast sums", shape, "", float8_gemm, shape, True)
        add("GEMM int8", shape, "", gemm, "int8", shape, "NT")
    for kind, order, shape in itertools.product(
        ["float32", "tf32", "float64"], ["NN", "NT"], WIDE_SHAPES
    ):
        add(f"GEMM {kind}", shape, order, wide_gemm, kind, shape, order)
    for shape, activation in [((4096,) * 3, "gelu_tanh"), ((8192, 4096, 1024), "relu")]:
        add("GEMM with bias and activation", shape, activation, fused, shape, activation)
    add("gated MLP", GEMM_SHAPES[4], "", gated_mlp, GEMM_SHAPES[4])
    for shape, causal in itertools.product(ATTENTION_SHAPES, [False, True]):
        case = "causal" * causal
        add("attention", shape, case, shared.attention, "cuda", "bfloat16", shape, False, causal)
        add("attention backward", shape, case, attention_backward, shape, causal)
    for shape in DECODE_SHAPES:
        add("decode attention", shape, "", decode, shape)
    model_contests.add_contests(add)
    sparse_contests.add_contests(add)
    by_rows = {
        "softmax": shared.softmax,
        "RMS norm": shared.rms_norm,
        "layer norm": shared.layer_norm,
    }
    for shape, (name, make) in itertools.product(ROW_SHAPES, by_rows.items()):
        add(name, shape, "", make, "cuda", "bfloat16", shape)
    for shape, (name, make) in itertools.product(OTHER_ROW_SHAPES, by_rows.items()):
        add("rows, other shapes", shape, name, make, "cuda", "bfloat16", shape)
    for layer in RESNET_LAYERS:
        add("convolution", layer, "", convolution, layer)
    for shape in GEMM_SHAPES[2:4]:
        add("examples", shape, "GEMM", shared.example_gemm, "cuda", "bfloat16", shape)
    for causal in (False, True):
        shape, case = ATTENTION_SHAPES[2], "attention" + " causal" * causal
        add("examples", shape, case, shared.attention, "cuda", "bfloat16", shape, True, causal)
    return found
