"""Attention with rows that see no key gives zeros, forward and backward."""

import functools

import numpy as np
import pytest
import torch

import smalti
import smalti.language as T

BLOCK, SIZE = 64, 32
QUERIES, KEYS = T.dynamic("queries"), T.dynamic("keys")
SCALE = SIZE**-0.5


@T.macro
def masked_scores(q, k, scores, Visible, first_query, first_key):
    """The causal mask is aligned at the bottom right: the last query sees every key."""
    T.gemm(q, k, scores, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
    for i, j in T.Parallel(BLOCK, BLOCK):
        query, key = first_query + i, first_key + j
        sees = key <= query + KEYS - QUERIES and Visible[query, key] != 0
        scores[i, j] = T.if_then_else(sees, scores[i, j] * SCALE, -T.infinity(T.float32))


@T.prim_func
def forward(
    Q: T.Tensor((QUERIES, SIZE), T.float16),
    K: T.Tensor((KEYS, SIZE), T.float16),
    V: T.Tensor((KEYS, SIZE), T.float16),
    Visible: T.Tensor((QUERIES, KEYS), T.int8),
    Out: T.Tensor((QUERIES, SIZE), T.float32),
    LogSum: T.Tensor((QUERIES,), T.float32),
):
    with T.Kernel(T.ceildiv(QUERIES, BLOCK)) as bx:
        q = T.alloc_shared((BLOCK, SIZE), T.float16)
        k = T.alloc_shared((BLOCK, SIZE), T.float16)
        v = T.alloc_shared((BLOCK, SIZE), T.float16)
        scores = T.alloc_fragment((BLOCK, BLOCK), T.float32)
        weights = T.alloc_fragment((BLOCK, BLOCK), T.float16)
        out = T.alloc_fragment((BLOCK, SIZE), T.float32)
        peak = T.alloc_fragment((BLOCK,), T.float32)
        decay = T.alloc_fragment((BLOCK,), T.float32)
        total = T.alloc_fragment((BLOCK,), T.float32)
        T.copy(Q[bx * BLOCK, 0], q)
        T.clear(out)
        T.clear(total)
        T.fill(peak, -1e30)
        for step in T.Pipelined(T.ceildiv(KEYS, BLOCK), num_stages=2):
            T.copy(K[step * BLOCK, 0], k)
            T.copy(V[step * BLOCK, 0], v)
            masked_scores(q, k, scores, Visible, bx * BLOCK, step * BLOCK)
            T.copy(peak, decay)
            T.reduce_max(scores, peak, dim=1, clear=False)
            for i in T.Parallel(BLOCK):
                decay[i] = T.exp(decay[i] - peak[i])
                total[i] *= decay[i]
            for i, j in T.Parallel(BLOCK, BLOCK):
                scores[i, j] = T.exp(scores[i, j] - peak[i])
            for i, j in T.Parallel(BLOCK, SIZE):
                out[i, j] *= decay[i]
            T.reduce_sum(scores, total, dim=1, clear=False)
            T.copy(scores, weights)
            T.gemm(weights, v, out, policy=T.GemmWarpPolicy.FullRow)
        for i, j in T.Parallel(BLOCK, SIZE):
            Out[bx * BLOCK + i, j] = T.if_then_else(total[i] > 0, out[i, j] / total[i], 0)
        for i in T.Parallel(BLOCK):
            LogSum[bx * BLOCK + i] = T.if_then_else(total[i] > 0, peak[i] + T.log(total[i]), 0)


@T.prim_func
def backward(
    Q: T.Tensor((QUERIES, SIZE), T.float16),
    K: T.Tensor((KEYS, SIZE), T.float16),
    V: T.Tensor((KEYS, SIZE), T.float16),
    Visible: T.Tensor((QUERIES, KEYS), T.int8),
    LogSum: T.Tensor((QUERIES,), T.float32),
    Delta: T.Tensor((QUERIES,), T.float32),
    dOut: T.Tensor((QUERIES, SIZE), T.float16),
    dQ: T.Tensor((QUERIES, SIZE), T.float32),
    dK: T.Tensor((KEYS, SIZE), T.float32),
    dV: T.Tensor((KEYS, SIZE), T.float32),
):
    with T.Kernel(T.ceildiv(KEYS, BLOCK)) as bx:
        q = T.alloc_shared((BLOCK, SIZE), T.float16)
        k = T.alloc_shared((BLOCK, SIZE), T.float16)
        v = T.alloc_shared((BLOCK, SIZE), T.float16)
        d_out = T.alloc_shared((BLOCK, SIZE), T.float16)
        square = T.alloc_shared((BLOCK, BLOCK), T.float16)
        scores = T.alloc_fragment((BLOCK, BLOCK), T.float32)
        d_scores = T.alloc_fragment((BLOCK, BLOCK), T.float32)
        dq = T.alloc_fragment((BLOCK, SIZE), T.float32)
        dk = T.alloc_fragment((BLOCK, SIZE), T.float32)
        dv = T.alloc_fragment((BLOCK, SIZE), T.float32)
        T.copy(K[bx * BLOCK, 0], k)
        T.copy(V[bx * BLOCK, 0], v)
        T.clear(dk)
        T.clear(dv)
        for step in T.Pipelined(T.ceildiv(QUERIES, BLOCK), num_stages=2):
            T.copy(Q[step * BLOCK, 0], q)
            T.copy(dOut[step * BLOCK, 0], d_out)
            masked_scores(q, k, scores, Visible, step * BLOCK, bx * BLOCK)
            for i, j in T.Parallel(BLOCK, BLOCK):
                scores[i, j] = T.exp(scores[i, j] - LogSum[step * BLOCK + i])
            T.copy(scores, square)
            T.gemm(square, d_out, dv, transpose_A=True)
            T.gemm(d_out, v, d_scores, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(BLOCK, BLOCK):
                square[i, j] = scores[i, j] * (d_scores[i, j] - Delta[step * BLOCK + i]) * SCALE
            T.gemm(square, q, dk, transpose_A=True)
            T.gemm(square, k, dq, clear_accum=True)
            T.atomic_add(dQ[step * BLOCK : step * BLOCK + BLOCK, :], dq)
        T.copy(dk, dK[bx * BLOCK, 0])
        T.copy(dv, dV[bx * BLOCK, 0])


@functools.cache
def kernels(target):
    return [smalti.compile(each, target=target) for each in (forward, backward)]


def exact_attention(q, k, v, mask, d_out):
    """The output and the three gradients, in float64."""
    q, k, v = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (q, k, v))
    weights = torch.exp(q @ k.T * SCALE) * torch.tensor(mask)
    out = weights / weights.sum(1, keepdim=True).clamp_min(1e-100) @ v
    out.backward(torch.tensor(d_out, dtype=torch.float64))
    return [x.detach().numpy() for x in (out, q.grad, k.grad, v.grad)]


@pytest.mark.parametrize(("queries", "keys"), [(5, 3), (3, 5), (150, 70), (70, 150)])
def test_rows_that_see_no_key_are_zero(target, queries, keys):
    rng = np.random.default_rng(queries)
    q, d_out = (rng.standard_normal((queries, SIZE)).astype(np.float16) for _ in range(2))
    k, v = (rng.standard_normal((keys, SIZE)).astype(np.float16) for _ in range(2))
    visible = np.ones((queries, keys), np.int8)
    visible[-2] = 0
    mask = np.tril(visible, keys - queries)

    out, dq = (np.zeros((queries, SIZE), np.float32) for _ in range(2))
    dk, dv = (np.zeros((keys, SIZE), np.float32) for _ in range(2))
    log_sum = np.zeros(queries, np.float32)
    out += np.nan
    target.call(kernels(target)[0], q, k, v, visible, out, log_sum)
    delta = (out * d_out).sum(1)
    target.call(kernels(target)[1], q, k, v, visible, log_sum, delta, d_out, dq, dk, dv)

    for actual, expected in zip(
        (out, dq, dk, dv), exact_attention(q, k, v, mask, d_out), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=5e-3, equal_nan=False)
    blind = ~mask.any(1)
    assert blind.sum() == 1 + max(queries - keys, 0)
    assert not out[blind].any()
    assert not dq[blind].any()
