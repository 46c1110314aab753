"""The gradients of the norms."""

from typing import Any

import smalti.language as T

#: The most blocks. Each adds up the weight's gradient over its own rows.
_BLOCKS = 256
_RUN = 256


def norm_gradients(width: int, is_centred: bool, dtype: str, weight_dtype: str) -> Any:
    """With n the normalised x, and g the gradient times the weight, that of x is
    (g - mean(g) - n × mean(g × n)) / deviation. Without centring, mean(g) is left out."""
    rows = T.dynamic("rows")
    blocks = T.min(rows, _BLOCKS)
    wide = "float64" if dtype == "float64" else "float32"
    threads = min(max(1 << (-(-width // 8) - 1).bit_length(), 32), 1024)

    @T.prim_func
    def norm_gradients(
        X: T.Tensor((rows, width), dtype),
        Weight: T.Tensor(width, weight_dtype),
        Given: T.Tensor((rows, width), dtype),
        epsilon: T.dtype(wide),
        OfX: T.Tensor((rows, width), dtype),
        OfWeight: T.Tensor(width, weight_dtype),
        OfBias: T.Tensor(width, wide),
    ):
        Partial = T.alloc_global((blocks, 2, width), wide)
        with T.Kernel(blocks, threads=threads) as block:
            x, g, terms, of_weight, of_bias = (T.alloc_fragment(width, wide) for _ in range(5))
            total = T.alloc_fragment(1, wide)

            @T.macro
            def mean_of(values):
                T.reduce_sum(values, total)
                return total[0] / width

            T.clear(of_weight)
            T.clear(of_bias)
            for row in range(block, rows, _BLOCKS):
                T.copy(X[row, 0], x)
                T.copy(Given[row, 0], g)
                if is_centred:
                    middle = mean_of(x)
                    for j in T.Parallel(width):
                        x[j] -= middle
                for j in T.Parallel(width):
                    terms[j] = x[j] * x[j]
                factor = T.rsqrt(mean_of(terms) + epsilon)
                for j in T.Parallel(width):
                    x[j] *= factor
                    of_weight[j] += g[j] * x[j]
                    of_bias[j] += g[j]
                    g[j] *= T.cast(Weight[j], wide)
                    terms[j] = g[j] * x[j]
                along = mean_of(terms)
                level = mean_of(g) if is_centred else 0
                for j in T.Parallel(width):
                    OfX[row, j] = (g[j] - level - x[j] * along) * factor
            T.copy(of_weight, Partial[block, 0, 0])
            T.copy(of_bias, Partial[block, 1, 0])

        with T.Kernel(T.ceildiv(width, _RUN)) as part:
            sums = T.alloc_fragment((2, _RUN), wide)
            T.clear(sums)
            for block in range(blocks):
                for i, j in T.Parallel(2, _RUN):
                    sums[i, j] += Partial[block, i, part * _RUN + j]
            T.copy(sums[0, :], OfWeight[part * _RUN])
            T.copy(sums[1, :], OfBias[part * _RUN])

    return norm_gradients
