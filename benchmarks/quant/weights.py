"""Random weights, in enough copies that no cache holds the next one."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch

import smalti
from benchmarks.comparison import relative_error
from smalti.quant import QuantizedWeight
from smalti.quant._parts import Parts

Calls = Sequence[Callable[[], torch.Tensor]]
Clone = Callable[[torch.Tensor], torch.Tensor]

GROUP = 128
SHAPE = (8192, 28672)
#: A weight of that shape repeats this many random rows. Quantising them all would take longer.
DISTINCT_ROWS = 61
TYPES_AT_ONCE = 12
TYPES = [
    *(f"uint{bits}" for bits in range(1, 9)),
    *(f"int{bits}" for bits in range(2, 9)),
    *(f"float{bits}_e{e}m{bits - 1 - e}" for bits in range(3, 9) for e in range(1, bits)),
]


def copies_for(size: int, cache_bytes: int) -> int:
    return max(2, math.ceil(4 * cache_bytes / size))


def repacked_copies(
    weight: QuantizedWeight, dtype: torch.dtype, cache_bytes: int, clone: Clone
) -> list[QuantizedWeight]:
    """Each has memory of its own for the weight, as that was repacked for x of this type."""
    copies = [copy.copy(weight) for _ in range(copies_for(weight.nbytes, cache_bytes))]
    for own in copies:
        own._repacked = {
            key: each.with_tensors([clone(part) for part in each.tensors])
            for key, each in weight._repacked.items()
            if dtype in key
        }
    return copies


def checked_calls(
    x: torch.Tensor, weight: QuantizedWeight, expected: torch.Tensor, cache_bytes: int, clone: Clone
) -> Calls:
    smalti.ops.quant_matmul(x, weight)
    copies = repacked_copies(weight, x.dtype, cache_bytes, clone)
    calls = [partial(smalti.ops.quant_matmul, x, each) for each in copies]
    for call in calls:
        check("Smalti", call(), expected)
    return calls


def for_each_type(
    names: Sequence[str], inputs: Sequence[torch.Tensor], cache_bytes: int, clone: Clone
) -> Iterator[tuple[dict[str, Any], list[Calls]]]:
    """A description of the weight, and the calls for each input. Nothing compiles meanwhile."""
    source, rows = torch.randn(DISTINCT_ROWS, SHAPE[1]), np.arange(SHAPE[0]) % DISTINCT_ROWS

    def compiled(name: str) -> tuple[str, QuantizedWeight, torch.Tensor]:
        few = quantized(source, name)
        weight = QuantizedWeight(few._header._replace(shape=SHAPE), Parts.of(few)[rows].weight())
        for x in inputs:
            smalti.ops.quant_matmul(x, weight)
        return name, weight, few.dequantize().to(inputs[0].device)

    for first in range(0, len(names), TYPES_AT_ONCE):
        with ThreadPoolExecutor(torch.get_num_threads()) as compilers:
            batch = list(compilers.map(compiled, names[first : first + TYPES_AT_ONCE]))
        for name, weight, values in batch:
            calls = [
                checked_calls(x, weight, (x.float() @ values.T)[:, rows], cache_bytes, clone)
                for x in inputs
            ]
            yield {"type": name, "shape": SHAPE, "bytes": weight.nbytes}, calls


def check(who: str, result: torch.Tensor, expected: torch.Tensor) -> None:
    error = relative_error(result, expected.to(result.device))
    if not error <= max(4 * torch.finfo(result.dtype).eps, 1e-4):
        raise SystemExit(f"the result of {who} is wrong, by {error:.3g}")


def quantized(values: torch.Tensor, name: str) -> QuantizedWeight:
    return smalti.quant.quantize(values, name, GROUP)
