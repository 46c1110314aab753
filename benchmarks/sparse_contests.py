"""Products with a 2:4 sparse matrix, against cuSPARSELt, in float16."""

import itertools
from collections.abc import Callable
from functools import partial

import torch

import smalti
from benchmarks import contests as shared
from benchmarks.comparison import Contest, Work
from benchmarks.contests import TOLERANCES, Shape
from examples.sparse_gemm import compress, sparse_gemm

# The sparse matrix's rows, the dense one's, and k.
SHAPES = [(8192, 8192, 8192), (4096, 4096, 4096), (14336, 2048, 4096)]
HALF = TOLERANCES["bfloat16"]


def vendors(sparse: torch.Tensor, x: torch.Tensor, gives_transpose: bool) -> dict[str, Work]:
    """With the algorithm that its own search finds. A transposed result is only a view."""
    packed = torch._cslt_compress(sparse)
    best = torch._cslt_sparse_mm_search(packed, x.T)
    multiply = partial(torch._cslt_sparse_mm, packed, x.T, alg_id=best)
    return {"cuSPARSELt": (lambda: multiply().T) if gives_transpose else multiply}


def example(shape: Shape) -> Contest:
    m, n, k = shape
    w, x = shared.random("cuda", "float16", m, k), shared.random("cuda", "float16", n, k)
    groups = w.view(m, -1, 4)
    groups.scatter_(-1, groups.abs().topk(2, largest=False).indices, 0)
    kernel = smalti.compile(sparse_gemm(m, n, k), out_idx=[3], target="cuda")
    ours, expected = partial(kernel, *compress(w), x), w.float() @ x.float().T
    return Contest(ours, vendors(w, x, False), expected, HALF, 2 * m * n * k, is_queued=True)


def quantised(shape: Shape) -> Contest:
    m, n, k = shape
    w = smalti.quant.quantize(shared.random("cuda", "float16", m, k), "uint4", sparsity="2:4")
    dense, x = w.dequantize().to("cuda", torch.float16), shared.random("cuda", "float16", n, k)
    ours, expected = partial(smalti.ops.quant_matmul, x, w), x.float() @ dense.float().T
    return Contest(ours, vendors(dense, x, True), expected, HALF, 2 * m * n * k, is_queued=True)


def add_contests(add: Callable[..., None]) -> None:
    kinds = {"T.gemm_sp": example, "4 bits": quantised}
    for (name, make), shape in itertools.product(kinds.items(), SHAPES):
        add(f"sparse GEMM, {name}", shape, "", make, shape)
