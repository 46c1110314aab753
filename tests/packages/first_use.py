"""What a new user does first. It runs in an environment that has only Smalti and NumPy."""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import smalti
import smalti.language as T


@smalti.jit
def shifted(X, by: int):
    n = T.dynamic("n")
    X: T.Tensor((n,), T.int32)
    Y = T.empty((n,), T.int32)
    with T.Kernel(T.ceildiv(n, 64)) as bx:
        for i in T.Parallel(64):
            Y[bx * 64 + i] = X[bx * 64 + i] + by
    return Y


def is_right(size: int) -> bool:
    x = np.arange(1000 + size, dtype=np.int32)
    return bool((shifted(x, size % 2) == x + size % 2).all())


if __name__ == "__main__":
    assert Path(smalti.__file__).is_relative_to(sys.prefix), smalti.__file__
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, range(40)))
    with multiprocessing.get_context("fork").Pool(2) as children:
        assert all(children.map_async(is_right, range(8)).get(timeout=60))
    assert "Roofline" in shifted.compile(by=1).report(sizes={"n": 100})
    print("It works.")
