"""smalti.ops.BlockProduct in kernels of one's own, against products of the dequantised weight."""

import pytest
import torch

import smalti
import smalti.language as T
from smalti.ops import BlockProduct
from smalti.quant import quantize
from targets import gpu_targets


@pytest.fixture(params=["emulator:sm_90a", "emulator:sm_80", *gpu_targets()])
def device(request, monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", request.param)
    return "cuda" if request.param.startswith("cuda") else "cpu"


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def whole(product, x, n, threads=None):
    @T.prim_func
    def multiply(X: T.Tensor(x.shape, x.dtype), W: product, Y: T.Tensor((len(x), n), T.float32)):
        with T.Kernel(2, threads=threads or product.threads) as block:
            W.hold(X)
            for turn in T.serial(block, product.turns, 2):
                first = turn * product.pieces
                sums = W.multiply(*[first + piece for piece in range(product.pieces)])
                for row, piece, i in T.Parallel(len(x), product.pieces, 16):
                    Y[row, (first + piece) * 16 + i] = sums[row, piece, i]

    return multiply


@pytest.mark.parametrize(
    ("dtype", "options", "shape", "pieces", "x_type"),
    [
        ("uint4", {}, (1, 96, 1152), 2, torch.bfloat16),
        ("mxfp4", {}, (2, 48, 896), 1, torch.bfloat16),
        ("int3", {"group_size": 64}, (8, 70, 200), 4, torch.float16),
        ("nf4", {}, (3, 100, 256), 3, torch.float16),
        ("int4", {"sparsity": "2:4"}, (1, 32, 512), 2, torch.float16),
    ],
)
def test_a_kernel_multiplies_every_piece(device, dtype, options, shape, pieces, x_type):
    m, n, k = shape
    w, x = quantize(normal(n, k), dtype, **options), normal(m, k).to(device, x_type)
    product = BlockProduct(w, x, pieces)
    y = smalti.compile(whole(product, x, n), out_idx=-1)(x, *product.arguments(w))
    wanted = x.double().cpu() @ w.dequantize().double().T
    assert (y.cpu() - wanted).abs().max() < torch.finfo(x_type).eps * wanted.abs().max()


def test_pieces_come_from_the_experts_that_a_tensor_names(device):
    w, x = quantize(normal(5, 40, 256), "uint4"), normal(1, 256).to(device, torch.float16)
    product = BlockProduct(w, x, pieces=2)

    @T.prim_func
    def chosen(
        X: T.Tensor((1, 256), T.float16),
        Experts: T.Tensor(2, T.int32),
        W: product,
        Y: T.Tensor((2, 16), T.float32),
    ):
        with T.Kernel(1, threads=product.threads):
            W.hold(X)
            sums = W.multiply((Experts[0], 1), (Experts[1], 0))
            for piece, i in T.Parallel(2, 16):
                Y[piece, i] = sums[0, piece, i]

    experts = torch.tensor([4, 2], dtype=torch.int32, device=device)
    y = smalti.compile(chosen, out_idx=-1)(x, experts, *product.arguments(w))
    values = w.dequantize()
    wanted = torch.stack([values[4, 16:32], values[2, :16]]) @ x[0].float().cpu()
    assert torch.allclose(y.cpu(), wanted, atol=0.03)


def test_what_it_cannot_do_is_refused(monkeypatch):
    w, x = quantize(normal(32, 256), "uint4"), normal(1, 256).half()
    with pytest.raises(smalti.ArgumentError, match="use quant_matmul"):
        BlockProduct(w, x)
    monkeypatch.setenv("SMALTI_TARGET", "emulator:sm_90a")
    with pytest.raises(smalti.ArgumentError, match="1 to 8 rows"):
        BlockProduct(w, normal(9, 256).half())
    with pytest.raises(smalti.ArgumentError, match="in their own order"):
        BlockProduct(quantize(normal(32, 256), "uint4", order=list(range(255, -1, -1))), x)
    product = BlockProduct(w, x)
    with pytest.raises(smalti.ArgumentError, match="another format or shape"):
        product.arguments(quantize(normal(32, 256), "int4"))
    with pytest.raises(smalti.CompileError, match=r"threads=product\.threads"):
        whole(product, x, 32, threads=2 * product.threads)
    with pytest.raises(smalti.CompileError, match=r"of \(1, 256\)"):
        whole(product, normal(2, 256).half(), 32)
