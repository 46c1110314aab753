"""Times kernels that take turns, on inputs that a GPU's cache does not hold."""

from __future__ import annotations

import math
import os
import statistics
import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from smalti._errors import CompileWarning
from smalti._frameworks import require

Name = TypeVar("Name", bound=Hashable)
Call = Callable[..., Any]
#: The type, shape and strides of each input.
Inputs = Sequence[tuple[str, list[int], list[int]]]

#: How many rounds a kernel is timed in, and how near the best it must be to get them.
_ROUNDS = [(2, math.inf), (4, 1.6), (8, 1.15)]
#: Many times any GPU's L2 cache.
_ARENA_BYTES = 1 << 30
_CYCLES_FOR_A_LAUNCH = 60_000


class Contest(NamedTuple):
    """Calls that take the same arguments, and give the same result."""

    calls: Sequence[Call]
    #: Gives the arguments of each timed call.
    arguments: Callable[[], Sequence[Any]]
    example: Sequence[Any]
    expected: Any


def in_parallel(build: Call, configs: Sequence[Any]) -> list[Any]:
    with warnings.catch_warnings(), ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        warnings.simplefilter("ignore", CompileWarning)  # Some spill, and their times say so.
        return list(pool.map(build, configs))


class Supply:
    """Random tensors. A GPU's are cut in turn from an arena, so each set comes from DRAM."""

    def __init__(self, device: str) -> None:
        self._torch = require("torch", "calibrating")
        self._device = device
        self._arenas: dict[str, Any] = {}
        self._place = 0

    def _random(self, dtype: str, count: int) -> Any:
        values = self._torch.empty(count, dtype=getattr(self._torch, dtype), device=self._device)
        return values.normal_() if values.is_floating_point() else values.random_(0, 128)

    def _next(self, dtype: str, shape: list[int], strides: list[int]) -> Any:
        count = math.prod(shape)
        if self._device == "cpu":
            return self._random(dtype, count).as_strided(shape, strides)
        size = getattr(self._torch, dtype).itemsize
        if dtype not in self._arenas:
            self._arenas[dtype] = self._random(dtype, _ARENA_BYTES // size)
        start = self._place if self._place + count * size <= _ARENA_BYTES else 0
        self._place = start + -(-count * size // 512) * 512
        return self._arenas[dtype].as_strided(shape, strides, start // size)

    def sets(self, inputs: Inputs) -> Callable[[], Sequence[Any]]:
        """What gives the arguments of each call."""
        if self._device == "cpu":
            only = [self._next(*each) for each in inputs]
            return lambda: only
        return lambda: [self._next(*each) for each in inputs]


def _gpu_seconds(turns: list[tuple[Call, list[Sequence[Any]]]]) -> list[float]:
    """Each turn's launches queue up behind a wait, so that Python's speed does not count."""
    cuda = require("torch", "timing on the GPU").cuda
    events = []
    for call, (first, *others) in turns:
        start, end = (cuda.Event(enable_timing=True) for _ in range(2))
        cuda._sleep(_CYCLES_FOR_A_LAUNCH * (len(others) + 3))
        call(*first)
        start.record()
        for arguments in others:
            call(*arguments)
        end.record()
        events.append((start, end, len(others)))
    cuda.synchronize()
    return [start.elapsed_time(end) * 1e-3 / count for start, end, count in events]


def _cpu_seconds(turns: list[tuple[Call, list[Sequence[Any]]]]) -> list[float]:
    """The least of a turn's calls, of which the first warms the caches."""

    def once(call: Call, arguments: Sequence[Any]) -> float:
        start = time.perf_counter()
        call(*arguments)
        return time.perf_counter() - start

    return [min(once(call, each) for each in sets) for call, sets in turns]


def race(
    calls: dict[Name, Call], on_gpu: bool, arguments: Callable[[], Sequence[Any]] = tuple
) -> dict[Name, float]:
    """The median seconds of each. All take turns, and those near the best get more rounds."""
    times: dict[Name, list[float]] = {name: [] for name in calls}
    medians: dict[Name, float] = {}
    for turn in range(_ROUNDS[-1][0] if calls else 0):
        margin = next(margin for rounds, margin in _ROUNDS if turn < rounds)
        best = min(medians.values(), default=0)
        names = [name for name in calls if not turn or min(times[name]) <= margin * best]
        count = min(max(round(5e-4 / best), 3 if on_gpu else 1), 8) if turn else 1
        turns = [(calls[name], [arguments() for _ in range(count + 1)]) for name in names]
        for name, taken in zip(
            names, (_gpu_seconds if on_gpu else _cpu_seconds)(turns), strict=True
        ):
            # A first call may wait for the host, and the lower median passes over that.
            times[name].append(taken)
            medians[name] = statistics.median_low(times[name])
    return medians
