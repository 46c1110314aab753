"""Prints the low-bit product's speed for each type and against its peers, and plots it."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from benchmarks.quant import cpu, gpu
from benchmarks.quant.plot import plot
from benchmarks.quant.weights import SHAPE, TYPES, quantized


def show(result: dict[str, Any]) -> None:
    seconds = result["seconds"]["Smalti"]
    share = result["bytes"] / seconds / result["bandwidth"]
    peers = "".join(
        f"  {theirs / seconds:.2f}x {who}"
        for who, theirs in result["seconds"].items()
        if who != "Smalti"
    )
    shape = "×".join(map(str, result["shape"]))
    case = f"{result['device']:5}{result['type']:12}{shape:11}{result['rows']:5} {result['x']:9}"
    print(f"{case}{seconds * 1e6:8.1f} µs{share:5.0%}{peers}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quant", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: each that is present")
    parser.add_argument("--types", nargs="*", default=TYPES)
    parser.add_argument("--json", type=Path, default=Path("build/quant.json"))
    parser.add_argument("--plot", type=Path, help="an SVG file to draw; needs matplotlib")
    arguments = parser.parse_args()
    results: list[dict[str, Any]] = []
    arguments.json.parent.mkdir(parents=True, exist_ok=True)

    def record(found: Iterable[dict[str, Any]], **common: Any) -> None:
        for result in found:
            results.append({**common, **result})
            show(results[-1])
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")

    torch.manual_seed(0)
    on_gpu = arguments.device == "cuda" or (arguments.device is None and torch.cuda.is_available())
    if on_gpu:
        bandwidth = gpu.bandwidth()
        print(f"{torch.cuda.get_device_name()} reads {bandwidth / 1e12:.2f} TB/s")
        record(gpu.against_peers(), device="cuda", bandwidth=bandwidth)
        source = torch.randn(SHAPE)
        for name in arguments.types:
            weight = quantized(source, name)
            found = gpu.few_rows(weight, weight.dequantize())
            record(found, device="cuda", type=name, bandwidth=bandwidth)
    if arguments.device != "cuda":
        record(cpu.one_row(arguments.types), device="cpu")
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
