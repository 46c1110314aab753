"""Products of random regions of tensors and tiles, on every set of instructions, against NumPy.

SMALTI_TEST_SEEDS, such as "100:600", names other seeds than the usual few.
"""

import os
import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

import cpu_machines
import smalti
import smalti.language as T

SEEDS = range(*map(int, os.environ.get("SMALTI_TEST_SEEDS", "0:12").split(":")))
TYPES = [("float32", "float32")] * 3 + [("bfloat16", "float32"), ("int8", "int32")] * 2
TYPES += [("float16", "float32"), ("float64", "float64"), ("float16", "float16")]


@dataclass(frozen=True)
class Operand:
    """A box of a matrix. It may reach past a tensor's end, but not past a tile's."""

    shape: tuple[int, int]
    top: int
    left: int
    in_tile: bool
    is_dynamic: bool
    spare: int
    """Elements between the tensor's rows."""

    @staticmethod
    def draw(rng: random.Random, rows: int, columns: int) -> "Operand":
        in_tile = rng.random() < 0.4
        top, left = (rng.choice([0, 0, 0, 1, 4, 16, 32]) for _ in range(2))
        margins = [0, 0, 0, 0, 3, 16] + ([] if in_tile else [-1, -5])
        shape = tuple(max(end + rng.choice(margins), 1) for end in (top + rows, left + columns))
        is_dynamic = not in_tile and rng.random() < 0.5
        return Operand(shape, top, left, in_tile, is_dynamic, rng.choice([0, 0, 3, 64]))

    def annotation(self, name: str, dtype: str) -> object:
        shape = [T.dynamic(name + side) for side in "hw"] if self.is_dynamic else self.shape
        if self.spare == 0:
            return T.Tensor(shape, dtype)
        pitch = T.dynamic(name + "p") if self.is_dynamic else self.shape[1] + self.spare
        return T.StridedTensor(shape, (pitch, 1), dtype)

    def memory(self, rng: np.random.Generator, dtype: str) -> np.ndarray:
        values = rng.integers(-2, 3, (self.shape[0], self.shape[1] + self.spare))
        return values.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)

    def box(self, memory: np.ndarray, rows: int, columns: int) -> np.ndarray:
        """A view of what is inside the tensor."""
        return memory[:, : self.shape[1]][self.top :, self.left :][:rows, :columns]

    def padded(self, memory: np.ndarray, rows: int, columns: int) -> np.ndarray:
        inside = self.box(memory, rows, columns).astype(np.float64)
        return np.pad(inside, [(0, rows - inside.shape[0]), (0, columns - inside.shape[1])])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_product_of_any_regions(seed):
    rng = random.Random(seed)
    dtype, sums = rng.choice(TYPES)
    m = rng.choice([1, 3, 4, 8, 12, 16, 17, 32, 40, 64])
    n = rng.choice([1, 7, 8, 16, 24, 32, 48, 64, 64, 80, 128])
    k = rng.choice([1, 2, 4, 5, 16, 32, 64, 64, 70, 128])
    most = rng.choice([1, 2, 3, 5, 19] if k < 32 else [1, 2, 3])
    turn_a, turn_b, is_counted = (rng.random() < 0.35 for _ in range(3))
    clears = rng.choice(["never", "first", "first", "always", "second"])
    a_box, b_box = (most * k, m) if turn_a else (m, most * k), (most * k, n)[:: -1 if turn_b else 1]
    a, b, c = (Operand.draw(rng, *box) for box in (a_box, b_box, (m, n)))
    first, second, third = (
        a.annotation("a", dtype),
        b.annotation("b", dtype),
        c.annotation("c", sums),
    )

    def held(tensor, operand, allocate):
        if not operand.in_tile:
            return tensor
        tile = allocate(operand.shape, tensor.dtype)
        T.copy(tensor, tile)
        return tile

    def step_of(buffer, operand, step, side, k_is_first):
        top = operand.top + (step * k if k_is_first else 0)
        left = operand.left + (0 if k_is_first else step * k)
        rows, columns = (k, side) if k_is_first else (side, k)
        return buffer[top : top + rows, left : left + columns]

    def is_cleared(step):
        return {"never": False, "always": True, "first": step == 0, "second": step == 1}[clears]

    @T.prim_func
    def main(A: first, B: second, C: third, count: T.int32):
        with T.Kernel(1):
            left, right = held(A, a, T.alloc_shared), held(B, b, T.alloc_shared)
            out = held(C, c, T.alloc_fragment)
            for step in T.serial(T.min(count, most) if is_counted else most):
                T.gemm(
                    step_of(left, a, step, m, turn_a),
                    step_of(right, b, step, n, not turn_b),
                    out[c.top : c.top + m, c.left : c.left + n],
                    transpose_A=turn_a,
                    transpose_B=turn_b,
                    clear_accum=is_cleared(step),
                )
            if c.in_tile:
                T.copy(out, C)

    path = rng.choice(cpu_machines.RUNNABLE)
    units = rng.choice(["fma = 2", "fma = 2, add = 2"])  # Adders make it pay to pair products.
    machine = cpu_machines.machine_with(cpu_machines.PATHS[path][0], units=units)
    kernel = smalti.compile(main, target=machine, fast_math=rng.random() < 0.4)
    values = np.random.default_rng(seed)
    for count in [most, most - 1, 0, -1] if is_counted else [most]:
        memories = a.memory(values, dtype), b.memory(values, dtype), c.memory(values, sums)
        left, right = a.padded(memories[0], *a_box), b.padded(memories[1], *b_box)
        left, right = left.T if turn_a else left, right.T if turn_b else right
        total = c.padded(memories[2], m, n)
        for step in range(count):
            part = slice(step * k, step * k + k)
            total = (0 if is_cleared(step) else total) + left[:, part] @ right[part]
        expected = memories[2].copy()
        inside = c.box(expected, m, n)
        inside[:] = total[: inside.shape[0], : inside.shape[1]]
        kernel(*(x[:, : o.shape[1]] for x, o in zip(memories, (a, b, c), strict=True)), count)
        np.testing.assert_array_equal(memories[2], expected)
