"""A mixture of experts: rows that are sorted by expert, each times its own expert's weights."""

import smalti.language as T


def expert_product(
    tokens: int,
    experts: int,
    depth: int,
    width: int,
    block_M: int,
    block_N: int,
    block_K: int,
    dtype: str = "bfloat16",
    weight_dtype: str | None = None,
) -> T.PrimFunc:
    """Expert e has the rows from `Offsets[e]` up to `Offsets[e + 1]`.

    The weights may be integers of a few bits. `Scale` has a factor for each of their columns.
    """
    stored = weight_dtype or dtype

    @T.prim_func
    def main(
        X: T.Tensor((tokens, depth), dtype),
        W: T.Tensor((experts, depth, width), stored),
        Scale: T.Tensor((experts, width), T.float32),
        Offsets: T.Tensor((experts + 1,), T.int32),
        Out: T.Tensor((tokens, width), dtype),
    ):
        with T.Kernel(T.ceildiv(width, block_N), experts) as (n, e):
            x = T.alloc_shared((block_M, block_K), dtype)
            w = T.alloc_shared((block_K, block_N), dtype)
            out = T.alloc_fragment((block_M, block_N), T.float32)

            for m in T.serial(T.ceildiv(Offsets[e + 1] - Offsets[e], block_M)):
                row = Offsets[e] + m * block_M
                T.clear(out)
                for k in T.Pipelined(T.ceildiv(depth, block_K), num_stages=2):
                    T.copy(X[row, k * block_K], x)
                    T.copy(W[e, k * block_K, n * block_N], w)
                    T.gemm(x, w, out)
                for i, j in T.Parallel(block_M, block_N):
                    out[i, j] *= Scale[e, n * block_N + j]
                for i, j in T.Parallel(block_M, block_N):
                    if row + i < Offsets[e + 1]:
                        Out[row + i, n * block_N + j] = out[i, j]

    return main
