"""One row of float32 against copies of a weight that together outgrow the caches.

SMALTI_NUM_THREADS and OMP_NUM_THREADS, set alike, choose the threads.
"""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

import smalti
import smalti.language as T
from benchmarks.comparison import wait_for_idle_threads
from benchmarks.quant.weights import SHAPE, for_each_type
from smalti._frameworks import allocate

CACHE_BYTES = 128 << 20
ROUNDS = 21


def seconds_per_call(contenders: dict[str, Sequence[Callable[[], Any]]]) -> dict[str, float]:
    # One thread is timed by its own clock, which stops while other programs have the core.
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    times: dict[str, list[float]] = {who: [] for who in contenders}
    for _ in range(ROUNDS):
        for who, calls in contenders.items():
            start = clock()
            for call in calls:
                call()
            times[who].append((clock() - start) / len(calls))
    return {who: statistics.median(each) for who, each in times.items()}


def fastest_reader() -> tuple[Callable[[], Any], int]:
    """Of PyTorch's sum and kernels that add up rows, with the bytes that it reads.

    Some cores read much faster from several rows at once than from one.
    """
    rows, width = 1 << 11, 1 << 16

    def row_sums(streams: int) -> smalti.Kernel:
        blocks = rows // streams

        @T.prim_func
        def add(X: T.Tensor((rows, width), T.float32), Y: T.Tensor((blocks, 32), T.float32)):
            with T.Kernel(blocks) as block:
                total = T.alloc_fragment(32, T.float32)
                T.clear(total)
                for run in range(width // 32):
                    for row in T.unroll(streams):
                        for i in T.Parallel(32):
                            total[i] += X[block * streams + row, run * 32 + i]
                T.copy(total, Y[block, 0])

        return smalti.compile(add, 1, "cpu")

    x = _copy(torch.rand(rows, width))
    readers = [x.sum, *(partial(row_sums(streams), x) for streams in (1, 4, 8))]

    def seconds(reader: Callable[[], Any]) -> float:
        wait_for_idle_threads()
        return seconds_per_call({"reader": [reader]})["reader"]

    return min(readers, key=seconds), x.nbytes


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """In NumPy's memory, as a repacked weight is, which has huge pages where the system does."""
    own = torch.from_numpy(allocate(None, list(tensor.shape), str(tensor.dtype)[6:], -1))
    return own.copy_(tensor)


def one_row(names: Sequence[str]) -> Iterator[dict[str, Any]]:
    reader, size = fastest_reader()
    for weight, (calls,) in for_each_type(names, [torch.randn(1, SHAPE[1])], CACHE_BYTES, _copy):
        wait_for_idle_threads()
        seconds = seconds_per_call({"Smalti": calls, "reader": [reader]})
        bandwidth = size / seconds.pop("reader")
        yield {**weight, "rows": 1, "x": "float32", "bandwidth": bandwidth, "seconds": seconds}
