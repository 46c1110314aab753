"""The operators and examples on a CPU, against the faster of NumPy and PyTorch."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

import smalti
from benchmarks import contests, cpu_model_contests
from benchmarks.comparison import Contest, Work

CUBES = [(side,) * 3 for side in (256, 512, 1000, 2048, 4096)]
SKINNY = [(rows, 4096, 4096) for rows in (1, 4, 16, 64)]
SKINNY += [(4096, 16, 4096), (4096, 4096, 32), (128, 128, 16384)]
HEADS = [(1, 16, 1024, 64), (1, 16, 2048, 128)]
ROWS = [(512, 4096), (8192, 128)]
# Images, their side, channels, filters, the window's side, and its stride: layers of ResNet-50.
LAYERS = [(8, 224, 3, 64, 7, 2), (8, 56, 64, 64, 3, 1), (8, 56, 128, 128, 3, 2)]
LAYERS += [(8, 28, 128, 128, 3, 1), (8, 14, 256, 256, 3, 1), (8, 7, 512, 512, 3, 1)]
LAYERS += [(8, 56, 64, 256, 1, 1), (8, 28, 512, 1024, 1, 2), (1, 56, 64, 64, 3, 1)]
LAYERS += [(1, 14, 256, 256, 3, 1)]


def matmul(dtype: str, shape: contests.Shape, transposed: bool = False) -> Contest:
    """With `transposed`, b is stored as a linear layer's weight is."""
    m, n, k = shape
    a = contests.random("cpu", dtype, m, k)
    b = contests.random("cpu", dtype, n, k).T if transposed else contests.random("cpu", dtype, k, n)
    peers: dict[str, Work] = {
        "PyTorch": partial(torch._int_mm if dtype == "int8" else torch.matmul, a, b)
    }
    if dtype == "float32":
        peers["NumPy"] = partial(a.numpy().__matmul__, b.numpy())
    expected = a.double() @ b.double()
    return Contest(
        partial(smalti.ops.matmul, a, b), peers, expected, contests.TOLERANCES[dtype], 2 * m * n * k
    )


def small_matmul(dtype: str, shape: contests.Shape) -> Contest:
    """On NumPy's arrays, where the call is much of the time."""
    m, n, k = shape
    a, b = (contests.random("cpu", dtype, *sides).numpy() for sides in [(m, k), (k, n)])
    expected = torch.from_numpy(a.astype(float) @ b)
    peers: dict[str, Work] = {"NumPy": partial(a.__matmul__, b)}
    return Contest(partial(smalti.ops.matmul, a, b), peers, expected, contests.TOLERANCES[dtype])


def conv2d(dtype: str, layer: contests.Shape) -> Contest:
    """With a bias. PyTorch has its channels last too, which is its faster way."""
    images, side, channels, filters, taps, stride = layer
    x = contests.random("cpu", dtype, images, side, side, channels)
    w = contests.random("cpu", dtype, filters, taps, taps, channels)
    bias = contests.random("cpu", dtype, filters)
    window = {"stride": stride, "padding": taps // 2}

    def theirs(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        found = functional.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), bias, **window)
        return found.permute(0, 2, 3, 1)

    expected = theirs(x.float(), w.float(), bias.float())
    return Contest(
        partial(smalti.ops.conv2d, x, w, bias=bias, **window),
        {"PyTorch": partial(theirs, x, w, bias)},
        expected,
        contests.TOLERANCES[dtype],
        2 * expected.numel() * w[0].numel(),
    )


def quant_matmul(dtype: str, shape: contests.Shape) -> Contest:
    """Of 4 bits in groups of 128. The peer is Smalti's own product with the widened weight."""
    m, n, k = shape
    x = contests.random("cpu", dtype, m, k)
    w = smalti.quant.quantize(torch.randn(n, k), "uint4")
    dense = torch.as_tensor(w.dequantize())
    peers: dict[str, Work] = {
        f"dense, {name}": partial(smalti.ops.matmul, x, b.to(x.dtype))
        for name, b in {"(k, n)": dense.T.contiguous(), "(n, k)": dense.T}.items()
    }
    ours = partial(smalti.ops.quant_matmul, x, w)
    return Contest(ours, peers, x.float() @ dense.T, contests.TOLERANCES[dtype], 2 * m * n * k)


def cpu_contests() -> dict[str, Callable[[], Contest]]:
    """By name. Each is made only when its turn comes, since the tensors are large."""
    found: dict[str, Callable[[], Contest]] = {}

    def add(
        work: str, make: Callable[..., Contest], dtype: str, shape: contests.Shape, **flags: bool
    ) -> None:
        source = "example" if flags.get("example") else "ops"
        name = f"{source} {work} {dtype} {'x'.join(map(str, shape))}"
        name += "".join(
            f" {flag}" for flag, is_set in flags.items() if is_set and flag != "example"
        )
        found[name] = partial(make, dtype, shape, **flags)

    flags = Path("/proc/cpuinfo").read_text()
    # Without these instructions, PyTorch's narrow products take minutes.
    has_bfloat16, has_int8 = "avx512_bf16" in flags, "avx512_vnni" in flags
    for shape in CUBES + SKINNY:
        add("matmul", matmul, "float32", shape)
    for rows in 1, 16:
        add("matmul", matmul, "float32", (rows, 4096, 4096), transposed=True)
    add("matmul", small_matmul, "float32", (40, 40, 40))
    for dtype in ["bfloat16"] * has_bfloat16 + ["int8"] * has_int8:
        for side in 512, 1024, 2048, 4096:
            add("matmul", matmul, dtype, (side,) * 3)
        add("matmul", matmul, dtype, (32, 4096, 4096), transposed=True)
    for layer in LAYERS:
        add("conv2d", conv2d, "float32", layer)
    attention = partial(contests.attention, "cpu", example=False)
    for dtype in ["float32"] + ["bfloat16"] * has_bfloat16:
        for rows in 64, 100, 256, 512:
            add("quant_matmul", quant_matmul, dtype, (rows, 4096, 4096))
        add("attention", attention, dtype, HEADS[0], causal=False)
        for causal in False, True:
            add("attention", attention, dtype, HEADS[1], causal=causal)
    cpu_model_contests.add_contests(add)
    for make in contests.softmax, contests.rms_norm, contests.layer_norm:
        for shape in ROWS:
            add(make.__name__, partial(make, "cpu"), "float32", shape)
    example = partial(contests.example_gemm, "cpu", "float32", (2048,) * 3)
    found["example matmul float32 2048x2048x2048"] = example
    for causal in False, True:
        add("attention", attention, "float32", HEADS[1], example=True, causal=causal)
    return found
