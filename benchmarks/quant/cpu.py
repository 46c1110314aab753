"""One row of float32 against copies of a weight that together outgrow the caches."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch

import smalti
import smalti.language as T
from benchmarks.comparison import CPU_PAUSE_SECONDS
from benchmarks.quant.weights import SHAPE, check, copies, quantized
from smalti._frameworks import allocate
from smalti.quant import QuantizedWeight
from smalti.quant._parts import Parts

CACHE_BYTES = 128 << 20
DISTINCT_ROWS = 64
ROUNDS = 7


def seconds_per_call(contenders: dict[str, Sequence[Callable[[], Any]]]) -> dict[str, float]:
    times: dict[str, list[float]] = {who: [] for who in contenders}
    for _ in range(ROUNDS):
        for who, calls in contenders.items():
            calls[-1]()
            start = time.perf_counter()
            for call in calls:
                call()
            times[who].append((time.perf_counter() - start) / len(calls))
    return {who: statistics.median(each) for who, each in times.items()}


def fastest_reader() -> tuple[Callable[[], Any], int]:
    """Of PyTorch's sum and a kernel that adds up rows, with the bytes that it reads."""
    rows, width = 1 << 11, 1 << 16

    @T.prim_func
    def row_sums(X: T.Tensor((rows, width), T.float32), Y: T.Tensor((rows, 64), T.float32)):
        with T.Kernel(rows) as row:
            total = T.alloc_fragment(64, T.float32)
            T.clear(total)
            for run in range(width // 64):
                for i in T.Parallel(64):
                    total[i] += X[row, run * 64 + i]
            T.copy(total, Y[row, 0])

    x = _copy(torch.rand(rows, width))
    readers = {"torch": x.sum, "smalti": partial(smalti.compile(row_sums, 1, "cpu"), x)}
    seconds = {}
    for who, reader in readers.items():
        seconds.update(seconds_per_call({who: [reader]}))
        time.sleep(CPU_PAUSE_SECONDS)
    return readers[min(seconds, key=seconds.__getitem__)], x.nbytes


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """In NumPy's memory, as a repacked weight is, which has huge pages where the system does."""
    own = torch.from_numpy(allocate(None, list(tensor.shape), str(tensor.dtype)[6:], -1))
    return own.copy_(tensor)


def _full_copies(few: QuantizedWeight, x: torch.Tensor) -> list[QuantizedWeight]:
    """Of a weight that repeats these rows. Quantising and repacking them all would take longer."""
    rows = np.arange(SHAPE[0]) % few.shape[0]
    weight = QuantizedWeight(few._header._replace(shape=SHAPE), Parts.of(few)[rows].weight())
    smalti.ops.quant_matmul(x, weight)
    ((key, repacked),) = weight._repacked.items()
    made = copies(weight, CACHE_BYTES // 2)
    for each in made:
        each._repacked[key] = repacked.with_tensors([_copy(part) for part in repacked.tensors])
    return made


def one_row(names: Sequence[str]) -> Iterator[dict[str, Any]]:
    x, source = torch.randn(1, SHAPE[1]), torch.randn(DISTINCT_ROWS, SHAPE[1])
    smalls = [quantized(source, name) for name in names]
    with ThreadPoolExecutor() as compilers:
        list(compilers.map(partial(smalti.ops.quant_matmul, x), smalls))
    reader, size = fastest_reader()
    for name, few in zip(names, smalls, strict=True):
        weights = _full_copies(few, x)
        calls = [partial(smalti.ops.quant_matmul, x, each) for each in weights]
        expected = (x @ few.dequantize().T).repeat(1, SHAPE[0] // DISTINCT_ROWS)
        for call in calls:
            check("Smalti", call(), expected)
        time.sleep(CPU_PAUSE_SECONDS)
        seconds = seconds_per_call({"Smalti": calls, "reader": [reader]})
        case = {"type": name, "rows": 1, "x": "float32", "shape": SHAPE, "bytes": weights[0].nbytes}
        yield {**case, "bandwidth": size / seconds.pop("reader"), "seconds": seconds}
