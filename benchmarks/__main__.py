"""Prints how Smalti's speed compares with the vendor libraries', and writes JSON and a chart."""

import argparse
import dataclasses
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

THREAD_SETTINGS = ("SMALTI", "OMP", "MKL", "OPENBLAS")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: each that is present")
    parser.add_argument("--only", default="", metavar="REGEX", help="the comparisons to run")
    parser.add_argument("--rounds", type=int, default=9, help="turns that each contender takes")
    parser.add_argument("--turn", type=float, default=0.05, help="the seconds of a turn")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw; needs matplotlib")
    parser.add_argument("--json", type=Path, default=Path("build/benchmarks.json"))
    cores = int(os.environ.get("SMALTI_NUM_THREADS") or len(os.sched_getaffinity(0)))
    parser.add_argument("--threads", type=int, default=cores, help="for every CPU library")
    return parser.parse_args()


def describe_system(threads: int) -> dict[str, Any]:
    import numpy
    import threadpoolctl
    import torch

    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": processor and processor[1],
        "threads": threads,
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "numpy": numpy.__version__,
        "torch": torch.__version__,
        "libraries": [
            {key: library.get(key) for key in ("prefix", "version", "architecture", "num_threads")}
            for library in threadpoolctl.threadpool_info()
        ],
    }


def comparisons(device: str, arguments: argparse.Namespace) -> dict[str, Callable[[], Any]]:
    """By name, what gives each Result."""
    from benchmarks import cpu_contests, gpu_contests, overheads
    from benchmarks.comparison import compare

    def held(name: str, make: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: compare(name, device, make(), arguments.rounds, arguments.turn)

    if device == "cpu":
        makers = cpu_contests.cpu_contests()
        return {name: held(name, make) for name, make in makers.items()}
    makers = gpu_contests.contests() | overheads.call_contests(device)
    found = {name: held(name, make) for name, make in makers.items()}
    return found | {"cold compile": lambda: overheads.cold_compile(arguments.rounds)}


def main() -> None:
    arguments = parse_arguments()
    # The libraries read these as they load.
    os.environ.update({f"{name}_NUM_THREADS": str(arguments.threads) for name in THREAD_SETTINGS})
    import torch

    from benchmarks import overheads, summary
    from benchmarks.comparison import WrongResult
    from benchmarks.quant.gpu import bandwidth

    present = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    if arguments.device not in (None, *present):
        raise SystemExit("PyTorch finds no CUDA device.")
    devices = [arguments.device] if arguments.device else present
    chosen = [
        run
        for device in devices
        for name, run in comparisons(device, arguments).items()
        if re.search(arguments.only, name)
    ]
    with_memory = re.search(arguments.only, "memory")
    if not chosen and not with_memory:
        raise SystemExit(f"No comparison matches '{arguments.only}'.")
    torch.manual_seed(0)
    report: dict[str, Any] = {"system": describe_system(arguments.threads)}
    report |= {"results": [], "wrong": []}
    report["bandwidth"] = {"cuda": bandwidth()} if "cuda" in devices else {}
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    print(f"{'':70}{'Smalti':>13}{'peer':>13}{'ratio':>7}")
    for number, run in enumerate(chosen, 1):
        try:
            result = run()
        except WrongResult as error:
            print(error, flush=True)
            report["wrong"].append(str(error))
            continue
        ours, theirs = (1e3 * result.seconds[who] for who in ("smalti", result.peer))
        times = f"{ours:10.4f} ms{theirs:10.4f} ms{result.ratio:6.2f}x"
        progress = f"{number}/{len(chosen)}"
        print(f"{progress:>8} {result.device:5}{result.name:56}{times} {result.peer}", flush=True)
        report["results"].append(dataclasses.asdict(result))
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    if with_memory:
        report["memory"] = {device: overheads.memory_use(device) for device in devices}
    arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    print(summary.table(report))
    print(f"Wrote {arguments.json}")
    if arguments.chart:
        summary.draw(report, arguments.chart)
    if report["wrong"]:
        raise SystemExit("\n".join(report["wrong"]))


if __name__ == "__main__":
    main()
