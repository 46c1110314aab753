"""Compiles, checks and times both examples on the best device: `python -m examples.demo`."""

import time
from collections.abc import Callable
from types import ModuleType

import torch

import smalti
import smalti.language as T
from examples import flash_attention, gemm


def tiles_for(example: ModuleType, target: str) -> dict[str, int]:
    """Only Hopper has the shared memory for the largest tiles."""
    if target == "cpu":
        return example.CPU_TILES
    is_hopper = torch.cuda.get_device_capability()[0] == 9 if target == "cuda" else "90" in target
    return example.GPU_TILES if is_hopper else example.SMALL_GPU_TILES


def show(
    title: str,
    program: T.PrimFunc,
    inputs: torch.Tensor,
    reference: Callable[..., torch.Tensor],
    operations: int,
) -> None:
    start = time.perf_counter()
    kernel = smalti.compile(
        program, [len(inputs)], inputs.device.type, pass_configs=flash_attention.APPROXIMATE_EXP
    )
    print(f"{title}: ready for {kernel.target} in {time.perf_counter() - start:.2f} s")
    expected = reference(*inputs.float())
    torch.testing.assert_close(kernel(*inputs).float(), expected, rtol=2e-3, atol=2e-2)
    profiler = kernel.get_profiler()
    ours = profiler.do_bench(input_tensors=list(inputs))
    theirs = profiler.do_bench(reference, input_tensors=list(inputs))
    print(f"  The result matches PyTorch's. {ours:.3f} ms, {operations / ours / 1e6:,.0f} GFLOP/s.")
    print(f"  PyTorch takes {theirs:.3f} ms.")


def main() -> None:
    on_gpu = torch.cuda.is_available()
    device, dtype, size = ("cuda", "float16", 4096) if on_gpu else ("cpu", "float32", 1024)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=getattr(torch, dtype))

    show(
        f"GEMM with ReLU, {size}×{size}×{size} {dtype}",
        gemm.gemm(size, size, size, dtype=dtype, relu=True, **tiles_for(gemm, device)),
        random(2, size, size),
        lambda a, b: (a @ b).relu(),
        2 * size**3,
    )
    shape = (1, 16, size, 128)
    tiles = tiles_for(flash_attention, device)
    show(
        f"Causal attention, {shape} {dtype}",
        flash_attention.flash_attention(*shape, dtype=dtype, causal=True, **tiles),
        random(3, *shape),
        lambda *qkv: torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True),
        2 * 16 * size * size * 128,
    )


if __name__ == "__main__":
    main()
