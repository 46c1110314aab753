"""The work on which covers are compared, each with the tiles to tune over."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import smalti.language as T
from benchmarks.comparison import Work
from benchmarks.tessellation import programs
from examples.flash_attention import flash_attention

POINTS = 132 * 32768
THREAD_TILES = [(8, 256), (16, 256), (32, 128)]
HALF = ("bfloat16", "bfloat16", "float32")
SIGNED = ("int8", "int8", "int32")
UNSIGNED = ("uint8", "int8", "int32")
Shape = tuple[int, int, int]
Types = tuple[str, str, str]


@dataclass(frozen=True)
class Study:
    """Each program takes the inputs, and gives `expected` in its last parameter."""

    programs: dict[str, T.PrimFunc]
    inputs: Sequence[torch.Tensor]
    expected: torch.Tensor
    tolerance: float
    vendor: Work


def random(device: str, dtype: str, *shape: int) -> torch.Tensor:
    kind = getattr(torch, dtype)
    if "int" in dtype:
        return torch.randint(0, 256, shape, device=device).to(kind)
    return torch.randn(shape, device=device).to(kind)


def density() -> Study:
    points, samples = POINTS, 1024
    x, y = random("cuda", "float32", points), random("cuda", "float32", samples)

    def vendor(kind: torch.dtype = torch.float32) -> torch.Tensor:
        parts = x.to(kind)[:, None].chunk(8)
        return torch.cat([(part - y).square_().neg_().exp2_().sum(1) for part in parts])

    tuned = {str(tile): programs.density(points, samples, *tile) for tile in THREAD_TILES}
    return Study(tuned, [x, y], vendor(torch.float64), 1e-5, vendor)


def fixed_point() -> Study:
    steps, start = 256, random("cuda", "float32", POINTS)

    def vendor() -> torch.Tensor:
        x = start.clone()
        for _ in range(steps):
            x.neg_().exp2_()
        return x

    tuned = {str(tile): programs.fixed_point(POINTS, steps, *tile) for tile in THREAD_TILES}
    return Study(tuned, [start], vendor(), 1e-5, vendor)


def attention(size: int, causal: bool) -> Study:
    shape = (4, 2048 // size, 4096, size)
    q, k, v = (random("cuda", "bfloat16", *shape) for _ in range(3))
    attend = partial(functional.scaled_dot_product_attention, is_causal=causal)

    def vendor() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return attend(q, k, v)

    tiles = [(128, 128, 2, 256)]
    tiles += [(192, 128, 2, 384), (128, 192, 2, 256), (256, 64, 3, 512)] if size == 64 else []
    tuned = {str(tile): flash_attention(*shape, *tile, "bfloat16", causal) for tile in tiles}
    return Study(tuned, [q, k, v], attend(q.float(), k.float(), v.float()), 3e-2, vendor)


def multiplication(tuned: dict[str, T.PrimFunc], a: torch.Tensor, b: torch.Tensor) -> Study:
    rows = a.flatten(0, -2)
    if a.is_floating_point():
        return Study(tuned, [a, b], a.double() @ b.double().T, 1e-2, lambda: a @ b.T)
    # The vendor's product is of signed bytes only, and is timed on the same bits.
    vendor = partial(torch._int_mm, rows.view(torch.int8), b.T)
    return Study(tuned, [a, b], a.double() @ b.double().T, 0, vendor)


def product(device: str, shape: Shape, types: Types, tiles: list[Shape]) -> Study:
    m, n, k = shape
    tuned = {str(tile): programs.product(shape, types, tile, 256) for tile in tiles}
    return multiplication(tuned, random(device, types[0], m, k), random(device, types[1], n, k))


def batched(rows: int, types: Types) -> Study:
    batch, n, k = 64, 1024, 512 if types == HALF else 1024
    tuned = {
        str(width): programs.batched(batch, (rows, n, k), types, width) for width in (512, 1024)
    }
    return multiplication(
        tuned, random("cpu", types[0], batch, rows, k), random("cpu", types[1], n, k)
    )


def studies(device: str) -> dict[str, Callable[[], Study]]:
    found: dict[str, Callable[[], Study]] = {}
    if device == "cuda":
        found["fixed point"] = fixed_point
        found["density estimate"] = density
        for size, causal in (64, False), (64, True), (128, False):
            found[f"attention, size {size}{', causal' * causal}"] = partial(attention, size, causal)
        for types, step in (HALF, 64), (SIGNED, 128):
            found[f"{types[0]} 4096³"] = partial(
                product, device, (4096,) * 3, types, [(128, 128, step)]
            )
        for types, k in (HALF, 36), (SIGNED, 40):
            found[f"{types[0]} 8192×8192×{k}"] = partial(
                product, device, (8192, 8192, k), types, [(128, 128, k)]
            )
    elif "amx_int8" in Path("/proc/cpuinfo").read_text():
        for types, k in (HALF, 512), (UNSIGNED, 1024):
            tiles = [(528, 256, k), (1056, 256, k)]
            found[f"{types[0]} 2112×2048×2048"] = partial(
                product, device, (2112, 2048, 2048), types, tiles
            )
            for rows in 17, 40:
                found[f"{types[0]} 64 of {rows}×1024×{k}"] = partial(batched, rows, types)
                found[f"{types[0]} {rows}×1024×{k}"] = partial(
                    product, device, (rows, 1024, k), types, [(rows, 256, k)]
                )
    return found
