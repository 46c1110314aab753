"""The kernels that meshes are measured on, small and at sizes that do not divide."""

import operator
import re
from pathlib import Path

import torch

import smalti
import smalti.language as T
from examples.expert_product import expert_product
from examples.flash_attention import flash_attention
from examples.flash_decode import flash_decode
from examples.gemm import gemm
from examples.mamba_chunk_scan import mamba_chunk_scan
from examples.paged_attention import paged_attention

WORMHOLE = Path(__file__).parents[1] / "machines" / "wormhole.toml"
CHIPS = ["mesh:wormhole", "mesh:blackhole"]
SMALL = {
    "gemm": lambda: gemm(300, 200, 136, 32, 64, 64, dtype="bfloat16"),
    "attention": lambda: flash_attention(1, 3, 150, 32, 32, 64, dtype="bfloat16", causal=True),
    "decode": lambda: flash_decode(2, 2, 5, 300, 64, 64, 3),
    "mamba": lambda: mamba_chunk_scan(1, 4, 2, 2, 80, 40, 24, 32, 32),
    "experts": lambda: expert_product(150, 4, 100, 70, 64, 64, 64),
    "paged": lambda: paged_attention(3, 2, 5, 64, 14, 64, 4),
}
#: What the tensors of integers hold, by their names. One expert has no rows.
INDICES = {
    "Offsets": [0, 71, 71, 96, 149],
    "FirstBlocks": [0, 3, 3, 4],
    "Table": [[9, 2, 13, 0], [4, 0, 0, 0], [7, 11, 1, 5]],
    "Lengths": [150, 17, 256],
    "Labels": [(i * i * 37) % 300 for i in range(70)],
}


def small_mesh(folder: Path, scratchpad: int, chip: str = "wormhole") -> smalti.Machine:
    """3×2 cores, each with that many KiB: small kernels take several waves there."""
    text = WORMHOLE.with_stem(chip).read_text()
    text = re.sub(r"(core_columns = \[\d, \d, \d).*", r"\1]", text)
    text = re.sub(r"(core_rows = \[\d, \d).*", r"\1]", text)
    (folder / "small.toml").write_text(
        re.sub(r'"1\d+ KiB"(?= +# SoC)', f'"{scratchpad} KiB"', text)
    )
    return smalti.Machine.load(str(folder / "small.toml"))


def arguments(func: T.PrimFunc) -> list:
    """Random inputs, and a last parameter full of NaNs."""
    generator = torch.Generator().manual_seed(0)
    tensors = []
    for parameter in func.params:
        if not isinstance(parameter, T.Tensor):
            tensors.append(1.5)
            continue
        shape = [int(size) for size in parameter.shape]
        dtype = str(parameter.dtype)
        if parameter.name in INDICES:
            tensors.append(torch.tensor(INDICES[parameter.name], dtype=getattr(torch, dtype)))
            continue
        if dtype in ("int4", "uint4", "int8", "uint8"):
            shape[-1] //= 2 if "4" in dtype else 1
            codes = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
            tensors.append(codes.view(torch.int8) if dtype == "int8" else codes)
            continue
        tensor = torch.randn(shape, generator=generator)
        if parameter.name == "Decay":
            tensor = -(tensor.abs() / 16).cumsum(-1)
        tensors.append(tensor.to(getattr(torch, dtype)))
    tensors[-1].fill_(float("nan") if tensors[-1].is_floating_point() else 0)
    return tensors


def interpreted(func: T.PrimFunc) -> torch.Tensor:
    tensors = arguments(func)
    smalti.compile(func, target="reference")(*tensors)
    return tensors[-1]


@T.prim_func
def cross_entropy(
    Logits: T.Tensor((70, 300), T.bfloat16),
    Labels: T.Tensor((70,), T.int32),
    Loss: T.Tensor((70,), T.float32),
):
    with T.Kernel(3) as block:
        x = T.alloc_fragment((32, 320), T.float32)
        part = T.alloc_fragment((32, 320), T.float32)
        labels = T.alloc_fragment((32,), T.int32)
        peak = T.alloc_fragment((32,), T.float32)
        chosen = T.alloc_fragment((32,), T.float32)
        total = T.alloc_fragment((32,), T.float32)
        T.copy(Logits[block * 32, 0], x)
        T.copy(Labels[block * 32], labels)
        T.reduce_max(x, peak, dim=1)
        for i, j in T.Parallel(32, 320):
            part[i, j] = T.if_then_else(j == labels[i], x[i, j], 0)
        T.reduce_sum(part, chosen, dim=1)
        for i, j in T.Parallel(32, 320):
            part[i, j] = T.if_then_else(j < 300, T.exp(x[i, j] - peak[i]), 0)
        T.reduce_sum(part, total, dim=1)
        for i in T.Parallel(32):
            Loss[block * 32 + i] = T.log(total[i]) + peak[i] - chosen[i]


@T.prim_func
def searched_experts(
    X: T.Tensor((150, 64), T.bfloat16),
    W: T.Tensor((4, 64, 32), T.bfloat16),
    Offsets: T.Tensor((5,), T.int32),
    FirstBlocks: T.Tensor((4,), T.int32),
    Out: T.Tensor((150, 32), T.bfloat16),
):
    """Each block looks for its expert, with a variable that starts undefined. The last is idle."""
    with T.Kernel(7) as block:
        x = T.alloc_shared((32, 64), T.bfloat16)
        w = T.alloc_shared((64, 32), T.bfloat16)
        out = T.alloc_fragment((32, 32), T.float32)
        expert = T.alloc_local((1,), T.int32)
        for e in T.serial(4):
            expert[0] = T.if_then_else(FirstBlocks[e] <= block, e, expert[0])
        row = T.alloc_var(T.int32, Offsets[expert[0]])
        row += (block - FirstBlocks[expert[0]]) * 32
        T.copy(X[row, 0], x)
        T.copy(W[expert[0], 0, 0], w)
        T.gemm(x, w, out, clear_accum=True)
        for i, j in T.Parallel(32, 32):
            if row + i < Offsets[expert[0] + 1]:
                Out[row + i, j] = out[i, j]


def widened(dtype: str) -> T.PrimFunc:
    """Every integer of the type, and a margin of the zeros that lie outside a tensor."""

    @T.prim_func
    def main(Codes: T.Tensor((40, 50), dtype), Out: T.Tensor((96, 64), T.int32)):
        with T.Kernel(1):
            codes = T.alloc_shared((96, 64), dtype)
            T.copy(Codes[0, 0], codes)
            for i, j in T.Parallel(96, 64):
                Out[i, j] = T.max(T.cast(codes[i, j], T.int32) * 3 - j, -300) + i

    return main


@T.prim_func
def matrix_unit_work(
    X: T.Tensor((64, 160), T.bfloat16),
    Y: T.Tensor((64, 160), T.float32),
    Out: T.Tensor((7, 64, 160), T.float32),
):
    """With fast_math, each layer of the output takes another call of the matrix unit."""
    with T.Kernel(1):
        x = T.alloc_shared((64, 160), T.bfloat16)
        y = T.alloc_shared((64, 160), T.float32)
        rows = T.alloc_fragment((64,), T.float32)
        columns = T.alloc_fragment((160,), T.float32)
        T.copy(X, x)
        T.copy(Y, y)
        for layer, value in enumerate([operator.add, operator.sub, operator.mul]):
            for i, j in T.Parallel(64, 160):
                Out[layer, i, j] = value(y[i, j], x[i, j])
        for layer, (reduce, tile) in enumerate([(T.reduce_max, y), (T.reduce_sum, x)]):
            reduce(tile, rows, dim=1)
            reduce(tile, columns, dim=0)
            for i, j in T.Parallel(64, 160):
                Out[3 + 2 * layer, i, j] = rows[i]
            for i, j in T.Parallel(64, 160):
                Out[4 + 2 * layer, i, j] = columns[j]


def broadcasts(dtype: str, narrow: str = "bfloat16") -> T.PrimFunc:
    """Vectors and a scalar of `dtype` meet a matrix of it in every way that the matrix unit has.

    The last four layers only repeat a vector, or a maximum of the `narrow` matrix.
    """

    @T.prim_func
    def main(
        X: T.Tensor((64, 160), dtype),
        Y: T.Tensor((64, 160), narrow),
        V: T.Tensor((160,), dtype),
        S: T.Tensor((1,), dtype),
        Out: T.Tensor((13, 64, 160), T.float32),
    ):
        with T.Kernel(1):
            x = T.alloc_shared((64, 160), dtype)
            y = T.alloc_shared((64, 160), narrow)
            rows = T.alloc_fragment((64,), T.float32)
            columns = T.alloc_fragment((160,), T.float32)
            T.copy(X, x)
            T.copy(Y, y)
            T.reduce_max(y, rows, dim=1)
            T.reduce_max(y, columns, dim=0)
            vectors = [lambda i, j: V[j], lambda i, j: V[32 + i], lambda i, j: S[0]]
            values = [
                *(lambda i, j, v=v: wide(v(i, j)) + wide(x[i, j]) for v in vectors),
                *(lambda i, j, v=v: wide(x[i, j]) * wide(v(i, j)) for v in vectors),
                *(lambda i, j, v=v: wide(x[i, j]) - wide(v(i, j)) for v in vectors[1:]),
                lambda i, j: wide(V[i]) - wide(V[j]),
                lambda i, j: V[j],
                lambda i, j: V[64 + i],
                lambda i, j: rows[i],
                lambda i, j: columns[j],
            ]
            for layer, value in enumerate(values):
                for i, j in T.Parallel(64, 160):
                    Out[layer, i, j] = value(i, j)

    return main


def wide(value):
    return T.cast(value, T.float32)


@T.prim_func
def every_operation(
    X: T.Tensor((64, 160), T.float32),
    Y: T.Tensor((64, 160), T.bfloat16),
    V: T.Tensor((160,), T.float32),
    alpha: T.float32,
    Out: T.Tensor((17, 64, 160), T.float32),
):
    """Each layer of the output takes another routine of the emitted kernels."""
    with T.Kernel(1):
        x = T.alloc_fragment((64, 160), T.float32)
        y = T.alloc_shared((64, 160), T.bfloat16)
        square = T.alloc_shared((64, 64), T.bfloat16)
        small = T.alloc_fragment((64, 64), T.float32)
        out = T.alloc_fragment((64, 160), T.float32)
        rows = T.alloc_fragment((64,), T.float32)
        columns = T.alloc_fragment((160,), T.float32)
        whole = T.alloc_fragment((1,), T.float32)
        T.copy(X, x)
        T.copy(Y, y)
        T.copy(Y[0, 32], square)
        T.reduce_max(x, rows, dim=1)
        T.reduce_sum(x, columns, dim=0)
        T.reduce_min(columns, whole, dim=0)
        values = [
            lambda i, j: x[i, j] * alpha - y[i, j],
            lambda i, j: T.exp(x[i, j]),
            lambda i, j: T.log(T.abs(x[i, j])),
            lambda i, j: 1 / x[i, j],
            lambda i, j: T.sqrt(T.abs(x[i, j])) + T.tanh(x[i, j]),
            lambda i, j: T.erf(x[i, j] * 2),
            lambda i, j: T.if_then_else(2 * i < j - 3, x[i, j], -T.infinity(T.float32)),
            lambda i, j: T.if_then_else(x[i, j] <= y[i, j], 100 * i + j, 0),
            lambda i, j: rows[i],
            lambda i, j: columns[j] + whole[0],
            lambda i, j: V[i] - V[j],
            lambda i, j: columns[i],
            lambda i, j: (x[i, j] + rows[i]) * (y[i, j] + columns[j]) - V[j] * whole[0],
        ]
        for layer, value in enumerate(values):
            for i, j in T.Parallel(64, 160):
                Out[layer, i, j] = value(i, j)
        T.gemm(square, y, out, clear_accum=True)
        T.copy(out, Out[13, 0, 0])
        T.gemm(square, y, out, transpose_A=True)
        T.copy(out, Out[14, 0, 0])
        T.gemm(y, y, small, transpose_B=True, clear_accum=True)
        T.copy(small, Out[15, 0, 0])
        T.reduce_sum(x, rows, dim=1, clear=False)
        for i in T.Parallel(64):
            rows[i] = rows[i] * 2 + i
        for i, j in T.Parallel(64, 160):
            Out[16, i, j] = rows[i]
