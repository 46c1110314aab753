"""Timing a function on the CPU or the GPU. Times are in milliseconds."""

from __future__ import annotations

import math
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from smalti._errors import Error
from smalti._frameworks import require

Work = Callable[[], Any]

_FLUSH_BYTES = 256 << 20  # Several times any GPU's L2 cache.
_MAX_RUNS = 10_000
_GRAPH_REPLAYS = 10
_SUMMARIES: dict[str, Callable[[Sequence[float]], float]] = {
    "min": min,
    "max": max,
    "mean": lambda times: float(np.mean(times)),
    "median": lambda times: float(np.median(times)),
}
#: What takes every time under `python -m smalti.compat --emulate`.
emulated_timer: Callable[[Work], float] | None = None


def _wall_times(work: Work, runs: int) -> list[float]:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        times.append((time.perf_counter() - start) * 1e3)
    return times


class _Gpu:
    """Each way of timing returns a time for each run."""

    def __init__(self) -> None:
        self.torch = require("torch", "timing on the GPU")
        self.cuda = self.torch.cuda
        self.scratch = self.torch.empty(_FLUSH_BYTES // 2, dtype=self.torch.int16, device="cuda")

    def flush(self) -> None:
        """Evicts the L2 cache, with a kernel that no timed function is likely to launch."""
        self.scratch.fill_(1)

    def between_events(self, work: Work, runs: int, flush: bool = True) -> list[float]:
        events = [[self.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
        for start, end in events:
            if flush:
                self.flush()
            start.record()
            work()
            end.record()
        self.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in events]

    def in_graph(self, work: Work, runs: int) -> list[float]:
        graph = self.cuda.CUDAGraph()
        with self.cuda.graph(graph):
            for _ in range(runs):
                work()
        return [each / runs for each in self.between_events(graph.replay, _GRAPH_REPLAYS, False)]

    def in_kernels(self, work: Work, runs: int) -> list[float]:
        profiler = self.torch.profiler
        self.cuda.synchronize()
        with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(runs):
                self.flush()
                work()
            self.cuda.synchronize()
        on_device = self.torch.autograd.DeviceType.CUDA
        kernels = [event for event in profile.events() if event.device_type == on_device]
        times: list[float] = []
        busy_until = -math.inf  # A kernel that launches early waits beside the one before it.
        for kernel in sorted(kernels, key=lambda event: event.time_range.start):
            start, end = kernel.time_range.start, kernel.time_range.end
            if "FillFunctor<short>" in kernel.name:
                times.append(0.0)
            elif times:
                times[-1] += max(end - max(start, busy_until), 0) / 1e3
            busy_until = max(busy_until, end)
        if 0 < len(times) <= runs and any(times):
            return [each for each in times if each]
        warnings.warn("CUPTI gave no kernel times, so CUDA events are used", stacklevel=3)
        return self.between_events(work, runs)


def _gpu_in_use() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.cuda.is_initialized())


def do_bench(
    fn: Work,
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    fast_flush: bool = True,
    backend: str = "event",
    return_mode: str = "mean",
) -> Any:
    """The time of one call of `fn`, in milliseconds; or a time for each of `quantiles`.

    `warmup` and `rep` are the milliseconds to spend, unless `_n_warmup` and `_n_repeat` give
    counts. The backends are "event" (CUDA events, with a cold L2 cache), "cupti" (the time in
    kernels alone, likewise cold), "cudagraph" (warm, without launch costs) and "wall" (the CPU's
    clock). Where PyTorch has not used a GPU, all of them are "wall".
    """
    if backend not in ("event", "cupti", "cudagraph", "wall") or return_mode not in _SUMMARIES:
        raise Error(
            f"do_bench has no backend {backend!r} with return_mode {return_mode!r}: the backends "
            f"are event, cupti, cudagraph and wall, and the modes {', '.join(_SUMMARIES)}"
        )
    if emulated_timer is not None:
        once = emulated_timer(fn)
        return once if quantiles is None or len(quantiles) == 1 else [once] * len(quantiles)
    fn()
    measure: Callable[[Work, int], list[float]] = _wall_times
    rough = measure
    if backend != "wall" and _gpu_in_use():
        gpu = _Gpu()
        rough = gpu.between_events
        measure = {"event": rough, "cupti": gpu.in_kernels, "cudagraph": gpu.in_graph}[backend]
    rough(fn, 1)
    cost = _wall_times(lambda: rough(fn, 3), 1)[0] / 3
    rough(fn, _n_warmup or min(max(int(warmup / cost), 1), _MAX_RUNS))
    times = measure(fn, _n_repeat or min(max(int(rep / cost), 1), _MAX_RUNS))
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    values = np.quantile(times, quantiles).tolist()
    return values[0] if len(values) == 1 else values
