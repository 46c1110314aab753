"""Times every candidate cover of each study, tuned on its own, against the homogeneous cover."""

import argparse
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

# The libraries read these as they load.
os.environ.update({f"{name}_NUM_THREADS": "1" for name in ("SMALTI", "OMP", "MKL", "OPENBLAS")})

import torch

import smalti
from benchmarks.comparison import Contest, compare
from benchmarks.tessellation import pairs
from benchmarks.tessellation.studies import Study, studies

VENDOR, HOMOGENEOUS, CHOSEN = "the vendor's library", "mix=False", "as chosen"


def kernels(
    study: Study, device: str, cover: str = "", mix: bool = True
) -> dict[str, smalti.Kernel]:
    """By their tiles."""
    os.environ["SMALTI_COVER"] = cover
    build = partial(smalti.compile, out_idx=[-1], target=device, fast_math=True, mix=mix)
    with ThreadPoolExecutor() as pool:
        return dict(zip(study.programs, pool.map(build, study.programs.values()), strict=True))


def cover_of(kernel: smalti.Kernel) -> str:
    return "; ".join(dict.fromkeys(cover.name for cover in kernel.explain().covers))


def measure(name: str, device: str, study: Study, rounds: int) -> None:
    variants = {HOMOGENEOUS: kernels(study, device, mix=False), CHOSEN: kernels(study, device)}
    # A GPU's product tells of its candidates only when one is taken.
    probes = [*variants[CHOSEN].values()]
    probes += kernels(study, device, " + ").values() if not cover_of(probes[0]) else []
    others = [
        each
        for kernel in probes
        for cover in kernel.explain().covers
        for each in list(cover.candidates)[1:]
    ]
    variants |= {cover: kernels(study, device, cover) for cover in dict.fromkeys(others)}
    # Variants that have the same code are timed once.
    by_source = {
        kernel.get_kernel_source(): kernel
        for tuned in variants.values()
        for kernel in tuned.values()
    }
    work = {source: partial(kernel, *study.inputs) for source, kernel in by_source.items()}
    contest = Contest(next(iter(work.values())), work, study.expected, study.tolerance)
    seconds = compare(name, device, contest, rounds, 0.02).seconds
    beside = Contest(
        contest.smalti, {VENDOR: study.vendor}, study.expected, study.tolerance, alike=False
    )
    vendor = compare(name, device, beside, rounds, 0.02).ratio * seconds["smalti"]

    print(f"{name}: ms, against mix=False, against {VENDOR}")
    best = {
        variant: min(
            (seconds[kernel.get_kernel_source()], tiles) for tiles, kernel in tuned.items()
        )
        for variant, tuned in variants.items()
    }
    for variant, (time, tiles) in best.items():
        cover = cover_of(variants[variant][tiles])
        label = f"{variant}: {cover}" if variant == CHOSEN else variant
        ratios = f"{best[HOMOGENEOUS][0] / time:6.3f}x {vendor / time:6.2f}x"
        print(f"  {1e3 * time:8.3f} {ratios}  {label}, with tiles {tiles}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tessellation", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="of the device and the study")
    parser.add_argument("--rounds", type=int, default=9, help="turns that each contender takes")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if (
        re.search(arguments.only, "cpu paired products")
        and "fma" in Path("/proc/cpuinfo").read_text()
    ):
        pairs.report(arguments.rounds)
    for device in ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]:
        for name, make in studies(device).items():
            if re.search(arguments.only, f"{device} {name}"):
                measure(name, device, make(), arguments.rounds)


if __name__ == "__main__":
    main()
