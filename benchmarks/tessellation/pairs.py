"""Paired products in `ops.matmul`: their speed against the core's FMA peak, and their error."""

import ctypes
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np

import smalti

SIDE = 2048
# Twelve independent multiply-adds on the widest vectors, and nothing else.
PEAK = """
#if defined(__AVX512F__)
#define FILE "%%zmm"
#define LANES 16
#else
#define FILE "%%ymm"
#define LANES 8
#endif
extern "C" long operations(long trips) {
  const long count = trips * 12 * 2 * LANES;
  __asm__ volatile("vzeroall; 1: .irp i,0,1,2,3,4,5,6,7,8,9,10,11; vfmadd231ps " FILE "14, " FILE
                   "15, " FILE "\\\\i; .endr; dec %0; jnz 1b; vzeroall" : "+r"(trips));
  return count;
}
"""


def peak_loop(operations: int) -> Callable[[], int]:
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "peak.so"))
        command = ["g++", "-O1", "-march=native", "-shared", "-xc++", "-", "-o", library]
        subprocess.run(command, input=PEAK, text=True, check=True)
        loop = ctypes.CDLL(library).operations
    loop.restype, loop.argtypes = ctypes.c_long, [ctypes.c_long]
    trips = operations // loop(1)
    return lambda: loop(trips)


def error(a: np.ndarray, b: np.ndarray, fast_math: bool) -> float:
    exact = a.astype(np.float64) @ b
    found = smalti.ops.matmul(a, b, fast_math=fast_math)
    return float(np.linalg.norm(found - exact) / np.linalg.norm(exact))


@mock.patch.dict(os.environ, SMALTI_COVER="paired")  # Even where it would not be chosen.
def report(rounds: int) -> None:
    """Whoever shares the core takes issue slots, so the best turn is given beside the median."""
    a, b = np.random.default_rng(0).standard_normal((2, SIDE, SIDE), dtype=np.float32)
    for scale in 1, 4, 32:
        errors = [error(a[:240] * scale, b / scale, fast_math) for fast_math in (False, True)]
        print(f"A {scale**2}× B: error {errors[0]:.1e}, and with fast_math {errors[1]:.1e}")
    contenders = {
        "FMA peak": peak_loop(2 * SIDE**3),
        "fast_math": lambda: smalti.ops.matmul(a, b, fast_math=True),
        "homogeneous": lambda: smalti.ops.matmul(a, b),
        "NumPy": lambda: a @ b,
    }
    rates: dict[str, list[float]] = {who: [] for who in contenders}
    for _ in range(rounds):
        for who, work in contenders.items():
            start = time.thread_time()
            work()
            rates[who].append(2e-9 * SIDE**3 / (time.thread_time() - start))
    for who, each in rates.items():
        figures = [
            f"{pick.__name__} {pick(each):6.1f} GFLOP/s, {pick(each) / pick(rates['FMA peak']):.0%}"
            for pick in (statistics.median, max)
        ]
        print(f"{who:12}{'; '.join(figures)}")
