"""Short ways to run a few lines of the language, and to expect a refusal of them."""

import contextlib
import linecache
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pytest

import smalti
import smalti.language as T
from targets import Target

REFERENCE = Target("reference")


def run(*arrays: np.ndarray, on: Target = REFERENCE, threads: Any = 128) -> Callable[..., Any]:
    """A decorator that runs the function at once, as one block, on up to three arrays."""
    padded = [*arrays, *(np.zeros(1, np.int8) for _ in range(3 - len(arrays)))]
    first, second, third = (T.Tensor(each.shape, each.dtype) for each in padded)

    def decorate(body: Callable[..., Any]) -> smalti.Kernel:
        macro = T.macro(body)

        @T.prim_func
        def snippet(A: first, B: second, C: third):
            with T.Kernel(1, threads=threads):
                macro(*(A, B, C)[: len(arrays)])

        return on.run(snippet, *padded)

    return decorate


@contextlib.contextmanager
def refused(words: str) -> Iterator[None]:
    """Expects a CompileError with those words, at the line that ends in `# <-`."""
    with pytest.raises(smalti.CompileError) as caught:
        yield
    error = caught.value
    assert words in str(error)
    assert error.filename is not None and error.line is not None, str(error)
    line = linecache.getline(error.filename, error.line)
    assert line.rstrip().endswith("# <-"), str(error)
    assert line.strip() in str(error)


def ints(*shape: int) -> np.ndarray:
    return np.zeros(shape, np.int32)


def counting(*shape: int, dtype: Any = np.int32) -> np.ndarray:
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)
