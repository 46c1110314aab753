"""Compares the error of `ops.matmul` in float32 with cuBLAS's, on an NVIDIA GPU."""

from collections.abc import Callable

import torch

import smalti

SIDE = 1024
DEPTHS = (16, 64, 256, 1024, 8192, 65536)


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda")


DATA: dict[str, Callable[..., torch.Tensor]] = {
    "normal": normal,
    "positive": lambda *shape: normal(*shape).abs(),
    "scales of 2^±20": lambda *shape: normal(*shape) * 2 ** (40 * normal(*shape).sigmoid() - 20),
}


def main() -> None:
    torch.manual_seed(0)
    print("Smalti's error over cuBLAS's, each beside the sum of the terms' sizes: mean (largest)")
    print(f"{'k':18}" + "".join(f"{depth:>14}" for depth in DEPTHS))
    for name, draw in DATA.items():
        cells = []
        for depth in DEPTHS:
            a, b = draw(SIDE, depth), draw(depth, SIDE)
            exact, size = a.double() @ b.double(), a.double().abs() @ b.double().abs()
            ours, theirs = ((c - exact).abs() / size for c in (smalti.ops.matmul(a, b), a @ b))
            cells.append(f"{ours.mean() / theirs.mean():.2f} ({ours.max() / theirs.max():.2f})")
        print(f"{name:18}" + "".join(f"{cell:>14}" for cell in cells))


if __name__ == "__main__":
    main()
