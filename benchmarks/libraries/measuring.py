"""What one process does with its cases: compiles them, samples their results, and times them."""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import smalti.compat
from benchmarks.libraries.cases import Case
from smalti.profiler import do_bench

SAMPLED = 1 << 14
RUNS = 15
#: Of an element's size plus the tensor's typical one. Rounding to bfloat16 is an eighth of this.
TOLERANCE = 1 / 32


@dataclass(frozen=True)
class Sample:
    """Elements from all over one tensor, at places that depend only on its size."""

    values: np.ndarray
    is_exact: bool

    def differs_from(self, other: "Sample") -> np.ndarray:
        ours, theirs = self.values, other.values
        if ours.shape != theirs.shape:
            return np.ones(ours.shape, bool)
        finite = np.abs(theirs[np.isfinite(theirs)])
        tolerance = 0 if self.is_exact or not finite.size else TOLERANCE
        typical = np.median(finite) if finite.size else 0
        return ~np.isclose(ours, theirs, tolerance, tolerance * typical, equal_nan=True)


@dataclass(frozen=True)
class Prepared:
    #: Processor time, that of child processes included.
    compile_seconds: float
    #: Of two calls on the same inputs: the results, and then the inputs as the call left them.
    runs: tuple[list[Sample], list[Sample]]


def disagreement(ours: Prepared, theirs: Prepared) -> float:
    """The largest share of a tensor's elements that differ.

    An element counts if TileLang gives it the same value twice, which leaves out padding that is
    never written, and places that atomics hand out.
    """
    if len(ours.runs[0]) != len(theirs.runs[0]):
        return 1.0
    shares = [0.0]
    for first, second, expected, again in zip(*ours.runs, *theirs.runs, strict=True):
        counts = ~expected.differs_from(again)
        if counts.any():
            wrong = expected.differs_from(first) | expected.differs_from(second)
            shares.append(float(wrong[counts].mean()))
    return max(shares)


def sample(tensor: torch.Tensor) -> Sample:
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    count = flat.numel()
    places = (
        np.random.default_rng(0).integers(0, count, SAMPLED) if count > SAMPLED else range(count)
    )
    # PyTorch cannot index every type, but can index its bytes.
    rows = (
        flat.clone(memory_format=torch.contiguous_format)
        .view(torch.uint8)
        .view(count, flat.element_size())
    )
    picked = rows[torch.as_tensor(places, dtype=torch.int64, device=flat.device)].cpu()
    is_number = flat.is_floating_point() and "x2" not in str(flat.dtype)
    is_number |= flat.dtype in (torch.int32, torch.int64)
    values = picked.view(flat.dtype) if is_number and count else picked
    return Sample(values.double().numpy().ravel(), not is_number or not flat.is_floating_point())


def _tensors(values: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _processor_seconds() -> float:
    return sum(os.times()[:4])


def _dirty_free_memory(byte: int) -> None:
    """So that what a kernel leaves unwritten differs from one call to the next."""
    torch.cuda.empty_cache()
    sizes = [1 << 29] + [1 << 19] * 16  # PyTorch keeps small tensors apart.
    held = [torch.full((size,), byte, dtype=torch.uint8, device="cuda") for size in sizes]
    del held


def import_compiler(compiler: str) -> None:
    if compiler == "smalti":
        smalti.compat.alias_tilelang()
    else:
        # Where TileKernels looks for it.
        sys.modules["tilelang.utils.target"] = importlib.import_module("tilelang.backend.target")


def gpu_microseconds(call: Callable[[], Any], runs: int = RUNS) -> float:
    """The median time in kernels, with a cold L2 cache."""
    options = {"_n_warmup": 2, "_n_repeat": runs, "backend": "cupti", "return_mode": "median"}
    return 1e3 * float(do_bench(call, **options))


class Bench:
    """Its methods take the number of a case."""

    def __init__(self, compiler: str, cases: Sequence[Case]) -> None:
        import_compiler(compiler)
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        self._cases = cases
        self._calls: dict[int, Callable[[], Any]] = {}
        # The profiler is slow to start, and the processes would otherwise do so one by one.
        gpu_microseconds(torch.zeros(1, device="cuda").zero_, runs=1)

    def prepare(self, number: int) -> Prepared:
        torch.manual_seed(0)
        function, arguments = self._cases[number].make()
        inputs = _tensors(arguments)
        originals = [each.clone() for each in inputs]
        runs, seconds = [], []
        for byte in (0x11, 0x44):
            for each, original in zip(inputs, originals, strict=True):
                each.copy_(original)
            torch.manual_seed(1)
            _dirty_free_memory(byte)
            torch.cuda.synchronize()
            start = _processor_seconds()
            results = function(*arguments)
            seconds.append(_processor_seconds() - start)
            runs.append([sample(each) for each in _tensors(results) + inputs])
            del results
        del originals
        torch.cuda.empty_cache()
        self._calls[number] = functools.partial(function, *arguments)
        return Prepared(seconds[0], (runs[0], runs[1]))

    def time(self, number: int) -> float:
        return gpu_microseconds(self._calls[number])

    def is_usable(self) -> bool:
        """A kernel's fault spoils the whole process."""
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            return False
        return True
