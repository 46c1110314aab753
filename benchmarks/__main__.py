"""Prints how Smalti's speed compares with the vendor libraries', and writes it as JSON."""

import argparse
import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

THREAD_SETTINGS = ("SMALTI", "OMP", "MKL", "OPENBLAS")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: each that is present")
    parser.add_argument("--only", default="", metavar="REGEX", help="the comparisons to run")
    parser.add_argument("--rounds", type=int, default=9, help="turns that each contender takes")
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


def main() -> None:
    arguments = parse_arguments()
    # The libraries read these as they load.
    os.environ.update({f"{name}_NUM_THREADS": str(arguments.threads) for name in THREAD_SETTINGS})
    import torch

    from benchmarks.comparison import compare
    from benchmarks.contests import contests

    present = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    if arguments.device not in (None, *present):
        raise SystemExit("PyTorch finds no CUDA device.")
    torch.manual_seed(0)
    report = {"system": describe_system(arguments.threads), "results": []}
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    print(f"{'':61}{'Smalti':>11}{'peer':>11}{'ratio':>7}")
    for device in [arguments.device] if arguments.device else present:
        for name, make in contests(device).items():
            if not re.search(arguments.only, name):
                continue
            result = compare(name, device, make(), arguments.rounds)
            ours, theirs = (1e3 * result.seconds[who] for who in ("smalti", result.peer))
            times = f"{ours:8.3f} ms{theirs:8.3f} ms{result.ratio:6.2f}x"
            print(f"{device:5}{name:56}{times} {result.peer}", flush=True)
            report["results"].append(dataclasses.asdict(result))
            arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    if not report["results"]:
        raise SystemExit(f"No comparison matches '{arguments.only}'.")
    print(f"Wrote {arguments.json}")


if __name__ == "__main__":
    main()
