"""Flash attention over (batch, heads, length, size). One program serves the GPU and the CPU."""

import math

import smalti
import smalti.language as T

GPU_TILES = {"block_M": 128, "block_N": 128, "stages": 2, "threads": 256}
SMALL_GPU_TILES = {"block_M": 128, "block_N": 64, "stages": 2, "threads": 256}
CPU_TILES = {"block_M": 256, "block_N": 128}
APPROXIMATE_EXP = {smalti.PassConfigKey.TL_ENABLE_FAST_MATH: True}


def flash_attention(
    batch: int,
    heads: int,
    length: int,
    size: int,
    block_M: int,
    block_N: int,
    stages: int = 2,
    threads: int = 128,
    dtype: str = "float16",
    causal: bool = False,
) -> T.PrimFunc:
    shape = (batch, heads, length, size)
    scale = math.log2(math.e) / math.sqrt(size)
    blocks = T.ceildiv(length, block_M)
    full_row = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def main(
        Q: T.Tensor(shape, dtype),
        K: T.Tensor(shape, dtype),
        V: T.Tensor(shape, dtype),
        Out: T.Tensor(shape, dtype),
    ):
        with T.Kernel(blocks, heads, batch, threads=threads) as (bx, h, b):
            q = T.alloc_shared((block_M, size), dtype)
            k = T.alloc_shared((block_N, size), dtype)
            v = T.alloc_shared((block_N, size), dtype)
            scores = T.alloc_fragment((block_M, block_N), T.float32)
            weights = T.alloc_fragment((block_M, block_N), dtype)
            out = T.alloc_fragment((block_M, size), T.float32)
            peak = T.alloc_fragment((block_M,), T.float32)
            rescale = T.alloc_fragment((block_M,), T.float32)
            total = T.alloc_fragment((block_M,), T.float32)

            row = (blocks - 1 - bx) * block_M  # The longest causal blocks start first.
            keys = T.min(row + block_M, length) if causal else length
            T.copy(Q[b, h, row, 0], q)
            T.clear(out)
            T.clear(total)
            T.fill(peak, -T.infinity(T.float32))

            for n in T.Pipelined(T.ceildiv(keys, block_N), num_stages=stages):
                T.copy(K[b, h, n * block_N, 0], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True, policy=full_row)
                if causal or length % block_N != 0:
                    for i, j in T.Parallel(block_M, block_N):
                        seen = n * block_N + j <= (row + i if causal else length - 1)
                        scores[i, j] = T.if_then_else(seen, scores[i, j], -T.infinity(T.float32))

                # Softmax, a tile at a time: what was summed under the old peak is scaled down.
                T.copy(peak, rescale)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i in T.Parallel(block_M):
                    rescale[i] = T.exp2((rescale[i] - peak[i]) * scale)
                    total[i] *= rescale[i]
                for i, j in T.Parallel(block_M, block_N):
                    scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
                T.reduce_sum(scores, total, dim=1, clear=False)
                T.copy(scores, weights)
                for i, j in T.Parallel(block_M, size):
                    out[i, j] *= rescale[i]

                T.copy(V[b, h, n * block_N, 0], v)
                T.gemm(weights, v, out, policy=full_row)

            for i, j in T.Parallel(block_M, size):
                out[i, j] *= 1 / total[i]
            T.copy(out, Out[b, h, row, 0])

    return main


if __name__ == "__main__":
    import numpy as np

    program = flash_attention(1, 4, 1000, 64, dtype="float32", causal=True, **CPU_TILES)
    kernel = smalti.compile(program, out_idx=[3], target="cpu", pass_configs=APPROXIMATE_EXP)
    x, y, z = np.random.default_rng(0).standard_normal((3, 1, 4, 1000, 64), dtype=np.float32)
    odds = np.tril(np.exp(x @ y.swapaxes(2, 3) / 8))
    np.testing.assert_allclose(kernel(x, y, z), odds @ z / odds.sum(3, keepdims=True), atol=1e-4)
    print("The result matches NumPy's.")
