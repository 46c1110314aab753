"""Prints the low-bit product's speed for each type and against its peers, and plots it."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from benchmarks.quant import cpu, gpu
from benchmarks.quant.plot import plot
from benchmarks.quant.weights import TYPES


def show(result: dict[str, Any]) -> None:
    seconds = result["seconds"]["Smalti"]
    share = result["bytes"] / seconds / result["bandwidth"]
    peers = "".join(
        f"  {theirs / seconds:.2f}x {who}"
        for who, theirs in result["seconds"].items()
        if who != "Smalti"
    )
    shape = "×".join(map(str, result["shape"]))
    case = f"{result['device']:5}{result['type']:14}{shape:11}{result['rows']:5} {result['x']:9}"
    rate = f"{share:5.0%} of {result['bandwidth'] / 1e9:.0f} GB/s"
    print(f"{case}{seconds * 1e6:8.1f} µs{rate}{peers}", flush=True)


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
        print(torch.cuda.get_device_name())
        record(gpu.against_peers(), device="cuda", bandwidth=bandwidth)
        record(gpu.few_rows(arguments.types), device="cuda", bandwidth=bandwidth)
    if arguments.device != "cuda":
        record(cpu.one_row(arguments.types), device="cpu")
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
