"""A product with a 2:4 sparse matrix, which the sparse tensor cores take at twice the rate."""

import torch

import smalti.language as T


def compress(dense: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The two largest of each four in a row, and their places as (k / 16, m) words."""
    groups = dense.unflatten(1, (-1, 4))
    places = groups.abs().float().topk(2).indices.sort().values
    shifts = torch.arange(0, 16, 2, device=dense.device)
    words = (places.reshape(len(dense), -1, 8) << shifts).sum(-1)
    return groups.gather(-1, places).flatten(1), words.T.contiguous().to(torch.int16)


def sparse_gemm(
    M: int,
    N: int,
    K: int,
    block_M: int = 128,
    block_N: int = 256,
    block_K: int = 64,
    stages: int = 4,
    threads: int = 256,
    dtype: str = "float16",
) -> T.PrimFunc:
    @T.prim_func
    def main(
        A: T.Tensor((M, K // 2), dtype),
        E: T.Tensor((K // 16, M), T.int16),
        B: T.Tensor((N, K), dtype),
        C: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K // 2), dtype)
            e = T.alloc_shared((block_K // 16, block_M), T.int16)
            b = T.alloc_shared((block_N, block_K), dtype)
            c = T.alloc_fragment((block_M, block_N), T.float32)

            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * (block_K // 2)], a)
                T.copy(E[k * (block_K // 16), by * block_M], e)
                T.copy(B[bx * block_N, k * block_K], b)
                T.gemm_sp(a, e, b, c, transpose_E=True, transpose_B=True)
            T.copy(c, C[by * block_M, bx * block_N])

    return main
