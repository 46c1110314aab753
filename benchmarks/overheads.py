"""What surrounds a kernel: compiling it, calling it, and the memory that calls take."""

import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import triton

import smalti
import smalti.language as T
from benchmarks.carver.uses import triton_matmul
from benchmarks.comparison import Contest, Result
from examples.gemm import GPU_TILES, gemm

CALLS = 1_000_000


def call_contests(device: str) -> dict[str, Callable[[], Contest]]:
    """Each call allocates its result, and has next to nothing to compute."""

    def against_add(ours: Callable[..., torch.Tensor], expected: Callable) -> Contest:
        x = torch.randn(64, 64, device=device).half()
        wanted = expected(x.double(), x.double())
        return Contest(
            partial(ours, x, x), {"torch.add": partial(torch.add, x, x)}, wanted, 1e-2, alike=False
        )

    @T.prim_func
    def add(
        A: T.Tensor((64, 64), T.float16),
        B: T.Tensor((64, 64), T.float16),
        C: T.Tensor((64, 64), T.float16),
    ):
        with T.Kernel(1):
            for i, j in T.Parallel(64, 64):
                C[i, j] = A[i, j] + B[i, j]

    return {
        "a call: kernel": lambda: against_add(smalti.compile(add, 2, device), torch.add),
        "a call: ops.matmul": lambda: against_add(smalti.ops.matmul, torch.matmul),
    }


def cold_compile(rounds: int) -> Result:
    """From Python source to the first launch of a 128×256 GEMM, with empty caches.

    Each round has a depth of its own, and so a new kernel. The first only loads the compilers.
    """
    sizes = {"BLOCK_SIZE_M": 128, "BLOCK_SIZE_N": 256, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 8}

    def ours(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        program = gemm(len(a), len(a), len(b), dtype="bfloat16", **GPU_TILES)
        return smalti.compile(program, 2, "cuda")(a, b)

    contenders = {
        "smalti": ours,
        "Triton": lambda a, _: triton_matmul(a, a, triton.Config(sizes, num_warps=8, num_stages=4)),
    }
    turns: dict[str, list[float]] = {who: [] for who in contenders}
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(["SMALTI_CACHE_DIR", "TRITON_CACHE_DIR"], folder)
        for turn in range(rounds + 1):
            a = torch.randn(4096, 4096 + 64 * turn, device="cuda").bfloat16()
            b = a.T.contiguous()
            for who, compile_and_run in contenders.items():
                with mock.patch.dict(os.environ, caches):
                    start = time.perf_counter()
                    product = compile_and_run(a, b)
                    turns[who].append(time.perf_counter() - start)
                torch.testing.assert_close(product, a @ b, rtol=0.02, atol=1)
    seconds = {who: statistics.median(times[1:]) for who, times in turns.items()}
    ratio = seconds["Triton"] / seconds["smalti"]
    return Result("cold compile: 128x256 GEMM", "cuda", "Triton", ratio, seconds)


def memory_use(device: str) -> dict[str, int]:
    """In bytes: what a million calls leave behind, and attention's peak beside its tensors."""

    def held() -> int:
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * resource.getpagesize() + (torch.cuda.memory_reserved() if on_gpu else 0)

    on_gpu = device == "cuda"
    x = torch.randn(8, 64, device=device)
    marks = []
    for calls in (CALLS // 100, CALLS):
        for _ in range(calls):
            smalti.ops.softmax(x)
        marks.append(held())
    found = {"growth over a million calls": marks[1] - marks[0]}
    for length in (16384, 65536) if on_gpu else ():
        q = torch.randn(1, 1, length, 128, device=device).bfloat16()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out, lse = smalti.ops.attention(q, q, q, return_lse=True)
        smalti.ops.attention_backward(q, q, q, out, lse, q)
        found[f"attention and its gradients at {length}"] = (
            torch.cuda.max_memory_allocated() - before
        )
        del out, lse
    return found
