"""Matrix multiplication, optionally fused with a ReLU. One program serves the GPU and the CPU."""

import smalti
import smalti.language as T

GPU_TILES = {"block_M": 128, "block_N": 256, "block_K": 64, "stages": 4, "threads": 256}
SMALL_GPU_TILES = {"block_M": 128, "block_N": 128, "block_K": 32, "stages": 3, "threads": 128}
CPU_TILES = {"block_M": 512, "block_N": 256, "block_K": 256}


def gemm(
    M: int,
    N: int,
    K: int,
    block_M: int,
    block_N: int,
    block_K: int,
    stages: int = 2,
    threads: int = 128,
    dtype: str = "float16",
    relu: bool = False,
) -> T.PrimFunc:
    @T.prim_func
    def main(A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared((block_K, block_N), dtype)
            c = T.alloc_fragment((block_M, block_N), T.float32)
            T.use_swizzle(8)

            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(B[k * block_K, bx * block_N], b)
                T.gemm(a, b, c)
            if relu:
                for i, j in T.Parallel(block_M, block_N):
                    c[i, j] = T.max(c[i, j], 0)
            T.copy(c, C[by * block_M, bx * block_N])

    return main


if __name__ == "__main__":
    import numpy as np

    size = 1024
    program = gemm(size, size, size, dtype="float32", relu=True, **CPU_TILES)
    kernel = smalti.compile(program, out_idx=[2], target="cpu")
    x, y = np.random.default_rng(0).standard_normal((2, size, size), dtype=np.float32)
    np.testing.assert_allclose(kernel(x, y), np.maximum(x @ y, 0), atol=1e-3)
    print("The result matches NumPy's.")
