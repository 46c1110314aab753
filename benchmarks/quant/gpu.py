"""Each contender is a CUDA graph of calls on different copies of the weight, so L2 is cold."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

import smalti
import smalti.language as T
from benchmarks.quant.weights import (
    GROUP,
    SHAPE,
    Calls,
    check,
    checked_calls,
    copies_for,
    for_each_type,
    quantized,
)

L2_BYTES = 60 << 20
CALLS = 16
ROUNDS = 7


def seconds_per_call(contenders: dict[str, Calls], rounds: int = ROUNDS) -> dict[str, float]:
    graphs = {}
    for who, calls in contenders.items():
        for call in calls:
            call()
        turns = list(calls) * -(-CALLS // len(calls))
        graphs[who] = torch.cuda.CUDAGraph(), len(turns)
        with torch.cuda.graph(graphs[who][0]):
            for call in turns:
                call()
    times: dict[str, list[float]] = {who: [] for who in contenders}
    for _ in range(rounds):
        for who, (graph, count) in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[who].append(start.elapsed_time(end) / 1e3 / count)
    return {who: statistics.median(each) for who, each in times.items()}


def bandwidth() -> float:
    """Bytes a second: the faster of two ways to add up 2 GiB."""
    rows, width = 1 << 16, 8192

    @T.prim_func
    def row_sums(X: T.Tensor((rows, width), T.float32), Y: T.Tensor((rows,), T.float32)):
        with T.Kernel(rows, threads=256) as row:
            held, total = T.alloc_fragment((1, width), T.float32), T.alloc_fragment(1, T.float32)
            T.copy(X[row, 0], held)
            T.reduce_sum(held, total, dim=1)
            T.copy(total, Y[row])

    x = torch.randn(rows, width, device="cuda")
    ours = smalti.compile(row_sums, out_idx=1, target="cuda")
    return x.nbytes / min(seconds_per_call({"a": [partial(ours, x)], "b": [x.sum]}, 3).values())


def affine(values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """For the peers: codes of 4 bits, scales, zero points, and the weight that they stand for."""
    groups = values.float().view(len(values), -1, GROUP)
    low = groups.amin(-1, keepdim=True)
    scale = ((groups.amax(-1, keepdim=True) - low) / 15).bfloat16().float()
    zero = (-low / scale).round()
    codes = ((groups / scale).round() + zero).clamp(0, 15)
    weight = ((codes - zero) * scale).view_as(values)
    return codes.byte().view_as(values), scale[..., 0], zero[..., 0], weight


def peers(values: torch.Tensor, x: torch.Tensor) -> dict[str, Calls]:
    codes, scale, zero, weight = affine(values)
    count = copies_for(values.numel() // 2, L2_BYTES)
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    groups = torch.stack([scale, (8 - zero) * scale], -1).transpose(0, 1).contiguous().bfloat16()
    found: dict[str, Calls] = {
        "PyTorch int4": [
            partial(torch._weight_int4pack_mm, x.bfloat16(), packed.clone(), GROUP, groups.clone())
            for _ in range(count)
        ]
    }
    try:
        import gemlite
    except ImportError:
        print("GemLite is left out: pip install gemlite")
    else:
        layers = [gemlite.GemLiteLinear(4, GROUP, *values.shape[::-1]) for _ in range(count)]
        for layer in layers:
            layer.pack(codes, scale.half().view(-1, 1), zero.half().view(-1, 1), None)
        found["GemLite"] = [partial(layer, x.half()) for layer in layers]
    for who, calls in found.items():
        check(who, calls[0]().bfloat16(), x.float() @ weight.T)
    return found


def activations(rows: int, columns: int, dtype: str) -> torch.Tensor:
    return torch.randn(rows, columns, device="cuda").to(getattr(torch, dtype))


def few_rows(names: Sequence[str]) -> Iterator[dict[str, Any]]:
    cases = list(itertools.product((1, 16), ("float16", "bfloat16")))
    inputs = [activations(rows, SHAPE[1], dtype) for rows, dtype in cases]
    for weight, calls in for_each_type(names, inputs, L2_BYTES, torch.clone):
        times = seconds_per_call(dict(zip(map(str, cases), calls, strict=True)))
        for (rows, dtype), seconds in zip(cases, times.values(), strict=True):
            yield {**weight, "rows": rows, "x": dtype, "seconds": {"Smalti": seconds}}


def against_peers() -> Iterator[dict[str, Any]]:
    for shape in ((4096, 4096), (14336, 4096), (8192, 28672)):
        source = torch.randn(shape, device="cuda")
        weight = quantized(source, "uint4")
        values = weight.dequantize()
        for rows in (1, 16, 4096) if shape[1] == 4096 else (4096,):
            x = activations(rows, shape[1], "bfloat16")
            if rows > 16:
                dense = values.bfloat16()
                others = {"cuBLAS": [partial(torch.mm, x, dense.T)]}
            else:
                others = peers(source, x)
            ours = checked_calls(x, weight, x.float() @ values.T, L2_BYTES, torch.clone)
            seconds = seconds_per_call({"Smalti": ours, **others}, 5)
            case = {"type": "uint4", "rows": rows, "x": "bfloat16", "shape": shape}
            yield {**case, "bytes": weight.nbytes, "seconds": seconds}
