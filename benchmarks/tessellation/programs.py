"""The kernels in which mixes are measured, beside those in examples/."""

import smalti.language as T


def density(points: int, samples: int, each: int, threads: int) -> T.PrimFunc:
    """A Gaussian kernel density estimate: an exponential for every point and sample."""
    block, batch = each * threads, 512

    @T.prim_func
    def main(
        X: T.Tensor((points,), "float32"),
        Y: T.Tensor((samples,), "float32"),
        Out: T.Tensor((points,), "float32"),
    ):
        with T.Kernel(T.ceildiv(points, block), threads=threads) as bx:
            x = T.alloc_fragment((block,), "float32")
            y = T.alloc_shared((batch,), "float32")
            total = T.alloc_fragment((block,), "float32")
            T.copy(X[bx * block], x)
            T.clear(total)
            for step in T.serial(samples // batch):
                T.copy(Y[step * batch], y)
                for j in T.serial(batch):
                    slope, offset = 2 * y[j], -y[j] * y[j]
                    for i in T.Parallel(block):
                        total[i] += T.exp2(x[i] * slope + offset)
            for i in T.Parallel(block):
                Out[bx * block + i] = total[i] * T.exp2(-x[i] * x[i])

    return main


def fixed_point(points: int, steps: int, each: int, threads: int) -> T.PrimFunc:
    """Iterates x = 2 ** -x: exponentials and nothing else."""
    block = each * threads

    @T.prim_func
    def main(X: T.Tensor((points,), "float32"), Out: T.Tensor((points,), "float32")):
        with T.Kernel(T.ceildiv(points, block), threads=threads) as bx:
            x = T.alloc_fragment((block,), "float32")
            T.copy(X[bx * block], x)
            for _ in T.serial(steps):
                for i in T.Parallel(block):
                    x[i] = T.exp2(-x[i])
            T.copy(x, Out[bx * block])

    return main


def product(
    shape: tuple[int, int, int],
    types: tuple[str, str, str],
    tile: tuple[int, int, int],
    threads: int = 128,
) -> T.PrimFunc:
    """A @ B.T"""
    m, n, k = shape

    @T.prim_func
    def main(
        A: T.Tensor((m, k), types[0]), B: T.Tensor((n, k), types[1]), C: T.Tensor((m, n), types[2])
    ):
        with T.Kernel(T.ceildiv(n, tile[1]), T.ceildiv(m, tile[0]), threads=threads) as (bx, by):
            a = T.alloc_shared((tile[0], tile[2]), types[0])
            b = T.alloc_shared((tile[1], tile[2]), types[1])
            c = T.alloc_fragment(tile[:2], types[2])
            T.clear(c)
            for step in T.Pipelined(T.ceildiv(k, tile[2]), num_stages=3):
                T.copy(A[by * tile[0], step * tile[2]], a)
                T.copy(B[bx * tile[1], step * tile[2]], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C[by * tile[0], bx * tile[1]])

    return main


def batched(
    batch: int, shape: tuple[int, int, int], types: tuple[str, str, str], width: int
) -> T.PrimFunc:
    """Many short sequences, each times B.T."""
    m, n, k = shape

    @T.prim_func
    def main(
        A: T.Tensor((batch, m, k), types[0]),
        B: T.Tensor((n, k), types[1]),
        C: T.Tensor((batch, m, n), types[2]),
    ):
        with T.Kernel(T.ceildiv(n, width)) as bx:
            a = T.alloc_shared((m, k), types[0])
            b = T.alloc_shared((width, k), types[1])
            c = T.alloc_fragment((m, width), types[2])
            T.copy(B[bx * width, 0], b)
            for item in T.Pipelined(batch, num_stages=2):
                T.copy(A[item, 0, 0], a)
                T.gemm(a, b, c, transpose_B=True, clear_accum=True)
                T.copy(c, C[item, 0, bx * width])

    return main
