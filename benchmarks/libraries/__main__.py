"""Times the kernels of TileOPs and TileKernels under Smalti and under TileLang, on one GPU."""

import argparse
import dataclasses
import functools
import importlib.metadata
import json
import os
import re
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.libraries.cases import Case, shuffled, tile_kernels_cases, tileops_cases
from benchmarks.libraries.measuring import Bench, disagreement
from benchmarks.libraries.workers import Failure, Workers

COMPILERS = ("smalti", "tilelang")
#: A quantised value on a boundary may round either way.
MOST_DISAGREEMENT = 0.01
#: Of the run's time, the share in which compiles begin.
COMPILING = 0.6


@dataclasses.dataclass
class Row:
    library: str
    family: str
    name: str
    microseconds: dict[str, float] = dataclasses.field(default_factory=dict)
    compile_seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    disagreement: float | None = None
    #: Why the case does not count.
    fault: str | None = None

    @property
    def ratio(self) -> float:
        return self.microseconds["tilelang"] / self.microseconds["smalti"]

    def __str__(self) -> str:
        figures = ""
        if len(self.microseconds) == len(COMPILERS):
            times = "".join(f"{self.microseconds[each]:10.1f}" for each in COMPILERS)
            compiles = "".join(f"{self.compile_seconds[each]:7.2f}" for each in COMPILERS)
            figures = f"{self.ratio:6.2f}{times}{compiles}"
        fault = f"  [{self.fault.splitlines()[0][:150]}]" if self.fault else ""
        return f"{figures:40}  {self.library} {self.family}: {self.name}{fault}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.libraries", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run")
    parser.add_argument("--per-family", type=int, default=5, help="operators of TileOPs")
    parser.add_argument("--seconds", type=float, default=900, help="to stop after, at the latest")
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--jobs", type=int, default=min(cores, 16), help="TileLang's processes")
    parser.add_argument("--json", type=Path, default=Path("build/libraries.json"))
    return parser.parse_args()


def measure(cases: Sequence[Case], workers: Workers, start: float, seconds: float) -> Iterator[Row]:
    prepared = workers.prepare(len(cases), start + COMPILING * seconds)
    for number, case in enumerate(cases):
        row = Row(case.library, case.family, case.name)
        found = {each: prepared[each, number] for each in COMPILERS if (each, number) in prepared}
        failed = [each for each, result in found.items() if isinstance(result, Failure)]
        if failed:
            row.fault = f"{failed[0]} failed: {found[failed[0]].reason}"
        elif len(found) < len(COMPILERS) or time.monotonic() > start + seconds:
            row.fault = "not reached: out of time"
        else:
            row.compile_seconds = {each: found[each].compile_seconds for each in COMPILERS}
            row.disagreement = disagreement(found["smalti"], found["tilelang"])
            if row.disagreement > MOST_DISAGREEMENT:
                row.fault = f"results differ: {row.disagreement:.1%} of a tensor's elements"
            for compiler in COMPILERS[:: -1 if number % 2 else 1]:
                if isinstance(result := workers.time(compiler, number), Failure):
                    row.fault = f"{compiler} failed: {result.reason}"
                else:
                    row.microseconds[compiler] = result
        yield row


def summary(rows: Sequence[Row]) -> str:
    lines = [
        "| library | cases | geometric mean | lowest | highest | compile, Smalti | TileLang |",
        "|---|---|---|---|---|---|---|",
    ]
    counted = [row for row in rows if row.fault is None]
    groups = {row.library: [r for r in counted if r.library == row.library] for row in counted}
    for name, group in {**dict(sorted(groups.items())), "both": counted}.items():
        if ratios := [row.ratio for row in group]:
            figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
            compiles = [statistics.median(r.compile_seconds[c] for r in group) for c in COMPILERS]
            cells = [name, str(len(group)), *(f"{each:.2f}" for each in figures)]
            lines.append(f"| {' | '.join(cells + [f'{each:.2f} s' for each in compiles])} |")
    faults = [row.fault.partition(":")[0] for row in rows if row.fault]
    lines += [f"{kind}: {faults.count(kind)} of {len(rows)} cases" for kind in sorted(set(faults))]
    return "\n".join(lines)


def main() -> None:
    start, arguments = time.monotonic(), parse_arguments()
    try:
        packages = ("tilelang", "tileops", "tile-kernels", "torch")
        versions = {name: importlib.metadata.version(name) for name in packages}
    except importlib.metadata.PackageNotFoundError as error:
        raise SystemExit(f"{error}. docs/compatibility.md says what to install.") from None
    importlib.import_module("torch._dynamo")  # TileOPs' first call would, as if it were compiling.
    cases = shuffled(tileops_cases(arguments.per_family) + tile_kernels_cases())
    cases = [each for each in cases if re.search(arguments.only, str(each))]
    if not cases:
        raise SystemExit(f"No case matches '{arguments.only}'.")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    log = arguments.json.with_suffix(".log")
    log.write_text("")
    print(f"Compiling {len(cases)} cases; what the compilers print goes to {log}", flush=True)
    counts = {"smalti": max(arguments.jobs // 4, 1), "tilelang": arguments.jobs}
    rows: list[Row] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        os.environ.update(SMALTI_CACHE_DIR=f"{caches}/smalti", TILELANG_CACHE_DIR=f"{caches}/tl")
        patience = min(arguments.seconds / 3, 120)
        with Workers(functools.partial(Bench, cases=cases), counts, patience, log) as workers:
            print(f"{'ratio':>6}{'Smalti µs':>10}{'TileLang':>10}{'compile, s':>14}", flush=True)
            for row in measure(cases, workers, start, arguments.seconds):
                print(row, flush=True)
                rows.append(row)
                report: dict[str, Any] = {"versions": versions}
                report["cases"] = [dataclasses.asdict(each) for each in rows]
                arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    print(summary(rows))
    print(f"Wrote {arguments.json} after {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
