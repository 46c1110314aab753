"""How compile time grows with a kernel's length: `python -m benchmarks.compile_scaling`."""

import os
import tempfile
import time
from typing import Any

import smalti
import smalti.language as T

TARGETS = ["emulator:sm_90a", "emulator:sm_80", "cuda:sm_90a", "cpu"]


def layers(count: int, scale: float) -> Any:
    """Each layer is a pipelined product, a softmax and a store: about one attention kernel."""

    @T.macro
    def layer(index: int, X: Any, W: Any, x: Any, w: Any, bx: Any) -> None:
        sums = T.alloc_fragment((64, 64), T.float32)
        peak = T.alloc_fragment((64,), T.float32)
        total = T.alloc_fragment((64,), T.float32)
        T.clear(sums)
        for k in T.Pipelined(8, num_stages=2):
            T.copy(W[index, bx * 64, k * 64], x)
            T.copy(W[index, k * 64, 0], w)
            T.gemm(x, w, sums)
        T.reduce_max(sums, peak, dim=1)
        for i, j in T.Parallel(64, 64):
            sums[i, j] = T.exp((sums[i, j] - peak[i]) * scale)
        T.reduce_sum(sums, total, dim=1)
        for i, j in T.Parallel(64, 64):
            sums[i, j] /= total[i]
        T.copy(sums, X[index, bx * 64, 0])

    def stack(X: Any, W: Any, bx: Any) -> None:
        x = T.alloc_shared((64, 64), T.float16)
        w = T.alloc_shared((64, 64), T.float16)
        for index in range(count):
            layer(index, X, W, x, w, bx)

    @T.prim_func
    def kernel(X: T.Tensor((count, 512, 64), T.float16), W: T.Tensor((count, 512, 512), T.float16)):
        with T.Kernel(8) as bx:
            stack(X, W, bx)

    return kernel


def seconds(count: int, target: str) -> float:
    """The best of three, each a kernel that no cache holds."""
    best = float("inf")
    for attempt in range(3):
        start = time.perf_counter()
        smalti.compile(layers(count, 1.0 + attempt), target=target)
        best = min(best, time.perf_counter() - start)
    return best


def main() -> None:
    print(f"{'target':16}{'1 layer':>10}{'10 layers':>11}{'ratio':>7}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SMALTI_CACHE_DIR"] = cache
        for target in TARGETS:
            short, long = seconds(1, target), seconds(10, target)
            print(f"{target:16}{short:9.3f}s{long:10.3f}s{long / short:7.1f}")


if __name__ == "__main__":
    main()
