"""Programs for every CPU path, each with its inputs and what NumPy says that it gives.

A case packs several operations into one program, since the native compile takes most of the time.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import smalti.language as T


@dataclass
class Case:
    """The program's parameters are the inputs, then the outputs."""

    program: T.PrimFunc
    inputs: list[np.ndarray]
    expected: list[np.ndarray]
    rtol: float = 0
    atol: float = 0

    def blank_outputs(self) -> list[np.ndarray]:
        return [np.full_like(wanted, 7) for wanted in self.expected]

    def check(self, outputs: list[np.ndarray]) -> None:
        for number, (found, wanted) in enumerate(zip(outputs, self.expected, strict=True)):
            if found.dtype.kind in "iub":
                np.testing.assert_array_equal(found, wanted, f"output {number}")
            else:
                with np.errstate(invalid="ignore"):  # Some codes are signalling NaNs.
                    pair = found.astype(np.float64), wanted.astype(np.float64)
                np.testing.assert_allclose(*pair, self.rtol, self.atol, err_msg=f"output {number}")


def numpy_type(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


def sample(dtype: str, *shape: int) -> np.ndarray:
    rng = np.random.default_rng([len(dtype), *shape])
    if "int" in dtype:
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return rng.standard_normal(shape).astype(numpy_type(dtype))


def products_in_place(dtype: str, sums: str, tile: tuple[int, int, int], turned: bool) -> Case:
    """Operands that are tensors, in loops along k of 0 to 20 trips, and past the tensors' ends."""
    m, n, k = 3 * tile[0] - 3, 3 * tile[1] - 5, 19 * tile[2] + tile[2] // 2
    rows, columns, step = tile

    @T.prim_func
    def main(
        A: T.Tensor((k, m) if turned else (m, k), dtype),
        B: T.Tensor((k, n), dtype),
        C: T.Tensor((3, m, n), sums),
    ):
        with T.Kernel(3, 3, 3) as (x, y, z):
            i, j = y * rows, x * columns
            b = T.alloc_shared((20 * step, columns), dtype)
            T.copy(B[0, j], b)
            for t in T.serial(T.min(17 * z, 20)):
                at = t * step
                T.gemm(
                    A[at : at + step, i : i + rows] if turned else A[i : i + rows, at : at + step],
                    B[at : at + step, j : j + columns] if turned else b[at : at + step, :],
                    C[z, i : i + rows, j : j + columns],
                    transpose_A=turned,
                    clear_accum=z != 2 and t == 0,
                )

    a, b = (sample("int8", *shape) // 16 for shape in [(m, k), (k, n)])
    wide, cut = a.astype(np.int64), 17 * step
    wanted = np.stack([np.full((m, n), 7), wide[:, :cut] @ b[:cut], 7 + wide @ b]).astype(sums)
    inputs = [np.ascontiguousarray(x, numpy_type(dtype)) for x in (a.T if turned else a, b)]
    return Case(main, inputs, [wanted])


def products(a_type: str, b_type: str, sums: str, tile: tuple[int, int, int]) -> Case:
    """Plain and with both operands transposed, over sizes that the tile does not divide."""
    m, n, k = 2 * tile[0] - 3, 2 * tile[1] - 5, 3 * tile[2] - 1

    @T.prim_func
    def main(
        A: T.Tensor((m, k), a_type),
        B: T.Tensor((k, n), b_type),
        At: T.Tensor((k, m), a_type),
        Bt: T.Tensor((n, k), b_type),
        C: T.Tensor((2, m, n), sums),
    ):
        with T.Kernel(2, 2) as (x, y):
            a = T.alloc_shared((tile[0], tile[2]), a_type)
            b = T.alloc_shared((tile[2], tile[1]), b_type)
            at = T.alloc_shared((tile[2], tile[0]), a_type)
            bt = T.alloc_shared((tile[1], tile[2]), b_type)
            c = T.alloc_fragment(tile[:2], sums)
            d = T.alloc_fragment(tile[:2], sums)
            T.clear(c)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(A[y * tile[0], step * tile[2]], a)
                T.copy(B[step * tile[2], x * tile[1]], b)
                T.gemm(a, b, c)
                T.copy(At[step * tile[2], y * tile[0]], at)
                T.copy(Bt[x * tile[1], step * tile[2]], bt)
                T.gemm(at, bt, d, transpose_A=True, transpose_B=True, clear_accum=step == 0)
            T.copy(c, C[0, y * tile[0], x * tile[1]])
            T.copy(d, C[1, y * tile[0], x * tile[1]])

    a, b = sample(a_type, m, k), sample(b_type, k, n)
    wide = np.int64 if "int" in sums else np.float64
    product = (a.astype(wide) @ b.astype(wide)).astype(numpy_type(sums))
    atol = {"float16": 0.05, "float32": 1e-4}.get(sums, 1e-12)
    return Case(main, [a, b, a.T.copy(), b.T.copy()], [np.stack([product] * 2)], atol=atol)


def transposes() -> Case:
    m, n = 37, 53

    @T.prim_func
    def main(
        A: T.Tensor((m, n), "float32"),
        B: T.Tensor((m, n), "int8"),
        Same: T.Tensor((n, m), "float32"),
        Half: T.Tensor((n, m), "float16"),
        Double: T.Tensor((n, m), "float64"),
        Bytes: T.Tensor((n, m), "int8"),
        Pairs: T.Tensor((m, 32), "int8"),
    ):
        with T.Kernel(1):
            for i, j in T.Parallel(m, n):
                Same[j, i] = A[i, j]
            for i, j in T.Parallel(n, m):
                Half[i, j] = A[j, i] * 2
            for i, j in T.Parallel(m, n):
                Double[j, i] = A[i, j]
            for i, j in T.Parallel(m, n):
                Bytes[j, i] = B[i, j]
            for i, j in T.Parallel(m, 32):
                Pairs[i, j] = (B[i, j // 2] >> (j % 2 * 4)) & 15

    a, b = sample("float32", m, n), sample("int8", m, n)
    nibbles = np.stack([b[:, :16] & 15, b[:, :16] >> 4 & 15], -1).reshape(m, 32)
    turned = [a.T, (a.T * 2).astype(np.float16), a.T.astype(np.float64), b.T]
    return Case(main, [a, b], [each.copy() for each in turned] + [nibbles])


def narrow_floats() -> Case:
    """Every code is widened. Every tie, and the float32 on each side of it, is rounded."""
    names = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
    count = 1 << 16
    codes = np.arange(count, dtype=np.uint32)
    patterns = [codes << 16 | low for low in (0, 0x1000, 0x3000, 0x8000)]
    values = np.concatenate([each + step for each in patterns for step in np.uint32([0, 1])])
    values = np.concatenate([values, patterns[1] - 1, patterns[3] - 1]).view(np.float32)

    @T.macro
    def both_ways(Codes, X, Wide, Rounded, row, x):
        name = names[row]
        bits = "uint8" if "8" in name else "uint16"
        for i in T.Parallel(1024):
            Wide[row, x * 1024 + i] = T.reinterpret(T.cast(Codes[x * 1024 + i], bits), name)
        for i in T.Parallel(10 * 1024):
            Rounded[row, x * 10240 + i] = T.cast(X[x * 10240 + i], name)

    @T.prim_func
    def main(
        Codes: T.Tensor((count,), "uint32"),
        X: T.Tensor((10 * count,), "float32"),
        Wide: T.Tensor((4, count), "float32"),
        Rounded: T.Tensor((4, 10 * count), "float32"),
    ):
        with T.Kernel(64) as x:
            both_ways(Codes, X, Wide, Rounded, 0, x)
            both_ways(Codes, X, Wide, Rounded, 1, x)
            both_ways(Codes, X, Wide, Rounded, 2, x)
            both_ways(Codes, X, Wide, Rounded, 3, x)

    wide, rounded = [], []
    with np.errstate(all="ignore"):
        for dtype in map(numpy_type, names):
            wide.append(codes.astype(f"u{dtype.itemsize}").view(dtype).astype(np.float32))
            limit = float(ml_dtypes.finfo(dtype).max) if dtype.itemsize == 1 else np.inf
            keeps = np.isinf(values) & (dtype == ml_dtypes.float8_e5m2)
            rounded.append(
                np.where(keeps, values, np.clip(values, -limit, limit))
                .astype(dtype)
                .astype(np.float32)
            )
    return Case(main, [codes, values], [np.stack(wide), np.stack(rounded)])


def functions() -> Case:
    specials = [np.nan, np.inf, -np.inf, 0, -0.0, 1e-41, 88.7, 88.8, 127.9, 128, -149, 1e30, -1e30]
    spans = [np.linspace(-limit, limit, 5000) for limit in (1, 10, 160)]
    x = np.concatenate([*spans, specials]).astype(np.float32)
    y = np.roll(x, 5)
    n = len(x)

    @T.prim_func
    def main(
        X: T.Tensor((n,), "float32"),
        Y: T.Tensor((n,), "float32"),
        Out: T.Tensor((12, n), "float32"),
        Whole: T.Tensor((3, n), "int32"),
    ):
        with T.Kernel(1):
            for i in T.Parallel(n):
                Out[0, i] = T.exp(X[i])
                Out[1, i] = T.exp2(X[i])
                Out[2, i] = T.tanh(X[i])
                Out[3, i] = T.log(X[i])
                Out[4, i] = T.rsqrt(X[i])
                Out[5, i] = T.max(X[i], Y[i])
                Out[6, i] = T.min(X[i], Y[i])
                Out[7, i] = T.floor(T.abs(X[i]))
                Out[8, i] = T.log2(X[i])
                Out[9, i] = T.erf(X[i])
                Out[10, i] = T.sin(X[i])
                Out[11, i] = T.expm1(X[i])
                Whole[0, i] = T.cast(X[i] * 1e8, "int32")
                Whole[1, i] = T.cast(X[i], "int8")
                Whole[2, i] = T.cast(X[i], "uint16")

    def saturated(values: np.ndarray, dtype: type) -> np.ndarray:
        finite = np.nan_to_num(values.astype(np.float64))
        return np.clip(finite, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(np.int32)

    with np.errstate(all="ignore"):
        w = x.astype(np.float64)
        rows = [np.exp(w), np.exp2(w), np.tanh(w), np.log(w), 1 / np.sqrt(w)]
        rows += [np.fmax(x, y), np.fmin(x, y), np.floor(abs(x))]
        rows += [np.log2(w), np.vectorize(math.erf)(w), np.sin(w), np.expm1(w)]
        floats = np.stack(rows).astype("f")
        whole = [saturated(x * np.float32(1e8), np.int32)]
        whole += [saturated(x, np.int8), saturated(x, np.uint16)]
    return Case(main, [x, y], [floats, np.stack(whole)], rtol=3e-7, atol=1.5e-45)


def integers(dtype: str) -> Case:
    n = 203
    a = sample(dtype, n)
    b = sample(dtype, 2, n)[0] >> (np.arange(n) % (8 * a.itemsize)).astype(dtype)
    b[b == 0] = 3

    @T.prim_func
    def main(A: T.Tensor((n,), dtype), B: T.Tensor((n,), dtype), Out: T.Tensor((8, n), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(n):
                Out[0, i] = A[i] // B[i]
                Out[1, i] = A[i] % B[i]
                Out[2, i] = A[i] // T.cast(7, dtype)
                Out[3, i] = A[i] % T.cast(8, dtype)
                Out[4, i] = A[i] * B[i] - T.max(A[i], B[i])
                Out[5, i] = A[i] >> (B[i] & T.cast(7, dtype))
                Out[6, i] = T.popcount(A[i])
                Out[7, i] = A[i] < B[i] or not B[i] > T.cast(9, dtype)

    bits = np.unpackbits(a.view(np.uint8)).reshape(n, -1).sum(1)
    rows = [a // b, a % b, a // 7, a % 8, a * b - np.maximum(a, b), a >> (b & 7), bits]
    rows.append((a < b) | (b <= 9))
    return Case(main, [a, b], [np.stack([row.astype(dtype) for row in rows])])


def reductions(dtype: str, n: int) -> Case:
    @T.prim_func
    def main(
        X: T.Tensor((11, n), dtype),
        Rows: T.Tensor((3, 11), dtype),
        Columns: T.Tensor((n,), dtype),
        Running: T.Tensor((2, 11, n), dtype),
    ):
        with T.Kernel(1):
            x = T.alloc_fragment((11, n), dtype)
            scanned = T.alloc_shared((11, n), dtype)
            row = T.alloc_fragment((11,), dtype)
            column = T.alloc_fragment((n,), dtype)
            T.copy(X, x)
            T.reduce_sum(x, row)
            T.copy(row, Rows[0, :])
            T.reduce_absmax(x, row)
            T.copy(row, Rows[1, :])
            T.fill(row, -2)
            T.reduce_min(x, row, clear=False)
            T.copy(row, Rows[2, :])
            T.reduce_max(x, column, dim=0)
            T.copy(column, Columns)
            T.cumsum(x, scanned, dim=0)
            T.copy(scanned, Running[0, :, :])
            T.cumsum(x, scanned, dim=1, reverse=True)
            T.copy(scanned, Running[1, :, :])

    x = np.round(sample("float32", 11, n) * 2).astype(np.int64)
    rows = [x.sum(1), abs(x).max(1), np.minimum(x.min(1), -2)]
    running = [x.cumsum(0), x[:, ::-1].cumsum(1)[:, ::-1]]
    arrays = [np.array(each).astype(numpy_type(dtype)) for each in (x, rows, x.max(0), running)]
    return Case(main, arrays[:1], arrays[1:])


def branches() -> Case:
    """Lanes that take different ways, gather, scatter, and keep variables."""
    n = 77

    @T.prim_func
    def main(
        X: T.Tensor((n,), "float32"),
        Places: T.Tensor((n,), "int32"),
        Out: T.Tensor((4, n), "float32"),
        Flags: T.Tensor((n,), "bool"),
    ):
        with T.Kernel(1):
            for i in T.Parallel(n):
                Out[0, i] = X[Places[i] * 3 - 50] + X[i + 9] * X[i - 4]
                Out[1, Places[i]] = X[i]
                Flags[i] = X[i] > 0 and X[i + 1] > 0
                if X[i] < 0:
                    Out[2, i] = 1
                elif X[i] > 1:
                    Out[2, i] = -X[i]
                total = T.alloc_var("float32", 1)
                for step in T.serial(5):
                    if X[i + step] > 0:
                        total += X[i + step]
                Out[3, i] = total

    x = np.round(sample("float32", n) * 8) / 8
    places = np.random.default_rng(0).permutation(n).astype(np.int32)
    i = np.arange(n)

    def at(index: np.ndarray) -> np.ndarray:
        return np.where((index >= 0) & (index < n), x[index % n], 0)

    rows = [at(places * 3 - 50) + at(i + 9) * at(i - 4), x[np.argsort(places)]]
    rows.append(np.where(x < 0, 1, np.where(x > 1, -x, 7)))
    rows.append(1 + sum(np.maximum(at(i + step), 0) for step in range(5)))
    return Case(main, [x, places], [np.stack(rows).astype("f"), (x > 0) & (at(i + 1) > 0)])


#: Those whose instructions depend on more than the width of a vector.
PRODUCT_CASES: dict[str, Callable[[], Case]] = {
    "in_place": lambda: products_in_place("float32", "float32", (11, 32, 1), turned=False),
    "turned_in_place": lambda: products_in_place("float32", "float32", (7, 16, 2), turned=True),
    "bfloat16_products": lambda: products("bfloat16", "bfloat16", "float32", (48, 80, 64)),
    "int8_products": lambda: products("int8", "int8", "int32", (32, 48, 128)),
    "mixed_sign_products": lambda: products("uint8", "int8", "int32", (16, 32, 64)),
    "unsigned_products": lambda: products("uint8", "uint8", "int32", (7, 32, 76)),
}
VECTOR_CASES: dict[str, Callable[[], Case]] = {
    "float32_products": lambda: products("float32", "float32", "float32", (32, 128, 32)),
    "ragged_float16_products": lambda: products("float16", "float16", "float16", (13, 21, 7)),
    "float64_products": lambda: products("float64", "float64", "float64", (16, 24, 8)),
    "transposes": transposes,
    "narrow_floats": narrow_floats,
    "functions": functions,
    "int8_arithmetic": lambda: integers("int8"),
    "uint32_arithmetic": lambda: integers("uint32"),
    "int64_arithmetic": lambda: integers("int64"),
    "float32_reductions": lambda: reductions("float32", 147),
    "float16_reductions": lambda: reductions("float16", 6),
    "branches": branches,
}
