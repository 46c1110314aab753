"""The operators and examples on a CPU, against the faster of NumPy and PyTorch."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import smalti
from benchmarks import contests
from benchmarks.comparison import Contest, Work

CUBES = [(side,) * 3 for side in (256, 512, 1000, 2048, 4096)]
SKINNY = [(rows, 4096, 4096) for rows in (1, 4, 16, 64)]
SKINNY += [(4096, 16, 4096), (4096, 4096, 32), (128, 128, 16384)]
HEADS = [(1, 16, 1024, 64), (1, 16, 2048, 128)]
ROWS = [(512, 4096), (8192, 128)]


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

    has_amx = "amx_bf16" in Path("/proc/cpuinfo").read_text()
    for shape in CUBES + SKINNY:
        add("matmul", matmul, "float32", shape)
    for rows in 1, 16:
        add("matmul", matmul, "float32", (rows, 4096, 4096), transposed=True)
    for dtype in ["bfloat16", "int8"] if has_amx else []:
        for side in 512, 1024, 2048, 4096:
            add("matmul", matmul, dtype, (side,) * 3)
        add("matmul", matmul, dtype, (32, 4096, 4096), transposed=True)
    attention = partial(contests.attention, "cpu", example=False)
    for dtype in ["float32", "bfloat16"] if has_amx else ["float32"]:
        add("attention", attention, dtype, HEADS[0], causal=False)
        for causal in False, True:
            add("attention", attention, dtype, HEADS[1], causal=causal)
    for make in contests.softmax, contests.rms_norm, contests.layer_norm:
        for shape in ROWS:
            add(make.__name__, partial(make, "cpu"), "float32", shape)
    example = partial(contests.example_gemm, "cpu", "float32", (2048,) * 3)
    found["example matmul float32 2048x2048x2048"] = example
    for causal in False, True:
        add("attention", attention, "float32", HEADS[1], example=True, causal=causal)
    return found
