"""Products with a 2:4 sparse matrix."""

import ml_dtypes  # noqa: F401
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import smalti
import smalti.language as T
from examples.sparse_gemm import compress, sparse_gemm
from snippets import refused, run

M, N, K = 128, 16, 128


def sparse_matrix(dtype, meta):
    """The dense matrix, its kept elements and their metadata."""
    rng, size = np.random.default_rng(0), 2 if dtype == "float32" else 4
    places = np.sort(rng.random((M, K // size, size)).argsort()[..., : size // 2])
    kept = rng.integers(-4, 5, places.shape).astype(dtype)
    dense = np.zeros((M, K // size, size), dtype)
    np.put_along_axis(dense, places, kept, -1)
    nibbles = places[..., 0] + 4 * places[..., 1] if size == 4 else 4 + 10 * places[..., 0]
    packed = (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).astype(np.uint8)
    return dense.reshape(M, K), kept.reshape(M, K // 2), packed.view(meta)


@pytest.mark.parametrize("in_registers", ["", "a", "e"])
@pytest.mark.parametrize(
    ("dtype", "meta", "total", "transposed"),
    [
        ("float16", "int16", "float32", False),
        ("float16", "uint8", "float32", True),
        ("bfloat16", "int64", "float32", False),
        ("float32", "int8", "float32", True),
        ("int8", "int32", "int32", True),
        ("int8", "uint16", "int32", False),
        ("float8_e4m3fn", "int32", "float32", True),
    ],
)
def test_a_sparse_product_is_that_of_the_dense_matrix(
    target, dtype, meta, total, transposed, in_registers
):
    dense, *operands = sparse_matrix(dtype, meta)
    b = np.random.default_rng(1).integers(-4, 5, (K, N)).astype(dtype)
    a, e, right = (each.T.copy() if transposed else each for each in (*operands, b))
    c = np.zeros((M, N), total)

    @T.prim_func
    def main(
        A: T.Tensor(a.shape, dtype),
        E: T.Tensor(e.shape, meta),
        B: T.Tensor(right.shape, dtype),
        C: T.Tensor(c.shape, total),
    ):
        with T.Kernel(1):
            tiles = [
                (T.alloc_fragment if name == in_registers else T.alloc_shared)(x.shape, x.dtype)
                for name, x in zip("aeb", (A, E, B), strict=True)
            ]
            sums = T.alloc_fragment(c.shape, total)
            for tensor, tile in zip((A, E, B), tiles, strict=True):
                T.copy(tensor, tile)
            for turn in range(2):
                T.gemm_sp(*tiles, sums, transposed, transposed, transposed, clear_accum=turn == 0)
            T.copy(sums, C)

    kernel = target.run(main, a, e, right, c)
    assert_array_equal(c, 2 * dense.astype(total) @ b.astype(total))
    if target.startswith(("emulator", "cuda")):
        lacks = dtype == "float32" or ("float8" in dtype and target.endswith("sm_80"))
        assert (".sp." in kernel.plan["cover"][0]) != lacks
        assert ("multiplied as dense" in kernel.explain()) == lacks


@pytest.mark.parametrize("tile", [(128, 64, 64, 3, 256), (32, 24, 32, 2, 64), (64, 32, 16, 2, 128)])
def test_the_example_multiplies_ragged_matrices(target, tile):
    w, x = torch.randint(-4, 5, (200, 208)).half(), torch.randint(-4, 5, (72, 208)).half()
    w.view(200, -1, 4).scatter_(-1, torch.rand(200, 52, 4).topk(2).indices, 0)
    kernel = smalti.compile(sparse_gemm(200, 72, 208, *tile), out_idx=[3], target=target)
    found = kernel(*(each.to(target.device) for each in (*compress(w), x)))
    assert_array_equal(found.cpu(), w.float() @ x.float().T)
    assert "T.gemm_sp(" in kernel.to_python()


def test_metadata_of_the_wrong_size_is_refused():
    with refused("Each int16 describes 16 elements"):

        @run()
        def _():
            a, e = T.alloc_shared((16, 16), T.float16), T.alloc_shared((16, 4), T.int16)
            b, c = T.alloc_shared((32, 8), T.float16), T.alloc_fragment((16, 8), T.float32)
            T.gemm_sp(a, e, b, c)  # <-
