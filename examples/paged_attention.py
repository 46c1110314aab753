"""Attention for one new token of each sequence, over a cache that is kept in pages."""

import math

import smalti.language as T


def paged_attention(
    batch: int,
    kv_heads: int,
    group: int,
    size: int,
    pages: int,
    page: int,
    most_pages: int,
    dtype: str = "bfloat16",
    skip_unused: bool = True,
) -> T.PrimFunc:
    """Sequence b has `Lengths[b]` tokens, in the pages that `Table[b]` lists.

    Without `skip_unused`, every block goes through the whole of its list. The loop then has a fixed
    length, so a mesh can share it among cores.
    """
    queries, cache = (batch, kv_heads, group, size), (pages, kv_heads, page, size)
    scale = math.log2(math.e) / math.sqrt(size)
    rows = math.ceil(group / 32) * 32

    @T.prim_func
    def main(
        Q: T.Tensor(queries, dtype),
        K: T.Tensor(cache, dtype),
        V: T.Tensor(cache, dtype),
        Table: T.Tensor((batch, most_pages), T.int32),
        Lengths: T.Tensor((batch,), T.int32),
        Out: T.Tensor(queries, dtype),
    ):
        with T.Kernel(kv_heads, batch) as (h, b):
            q = T.alloc_shared((rows, size), dtype)
            k = T.alloc_shared((page, size), dtype)
            v = T.alloc_shared((page, size), dtype)
            scores = T.alloc_fragment((rows, page), T.float32)
            weights = T.alloc_shared((rows, page), dtype)
            out = T.alloc_fragment((rows, size), T.float32)
            peak = T.alloc_fragment((rows,), T.float32)
            old_peak = T.alloc_fragment((rows,), T.float32)
            shrink = T.alloc_fragment((rows,), T.float32)
            added = T.alloc_fragment((rows,), T.float32)
            total = T.alloc_fragment((rows,), T.float32)

            T.copy(Q[b, h, 0, 0], q)
            T.fill(peak, -T.infinity(T.float32))
            T.clear(total)
            T.clear(out)
            for n in T.Pipelined(T.ceildiv(Lengths[b], page) if skip_unused else most_pages):
                T.copy(K[Table[b, n], h, 0, 0], k)
                T.copy(V[Table[b, n], h, 0, 0], v)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(rows, page):
                    written = n * page + j < Lengths[b]
                    scores[i, j] = T.if_then_else(written, scores[i, j], -T.infinity(T.float32))
                T.copy(peak, old_peak)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i, j in T.Parallel(rows, page):
                    weights[i, j] = T.exp2((scores[i, j] - peak[i]) * scale)
                T.reduce_sum(weights, added, dim=1)
                for i in T.Parallel(rows):
                    shrink[i] = T.exp2((old_peak[i] - peak[i]) * scale)
                    total[i] = total[i] * shrink[i] + added[i]
                for i, j in T.Parallel(rows, size):
                    out[i, j] *= shrink[i]
                T.gemm(weights, v, out)
            for i, j in T.Parallel(rows, size):
                Out[b, h, i, j] = out[i, j] / total[i]

    return main
