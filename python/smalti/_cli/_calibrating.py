"""`calibrate`: fits the cost model to this machine."""

from __future__ import annotations

import itertools
import statistics
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from smalti import _core, carver
from smalti._cli._command import Commands, Options, Result, command, positive, table
from smalti._errors import ArgumentError
from smalti._frameworks import require

if TYPE_CHECKING:
    from smalti.carver._calibration.sweep import Swept

_SETS = "fitted", "held_out"
#: Between two templates, a GPU gets so many random products, and a low-bit one.
_PRODUCTS_IN_A_TURN = 4


def _sweep(device: str, seconds: int, count: int) -> tuple[list[Swept], list[Swept]]:
    """Times the problems of both sets in turn, until the time is up."""
    from smalti.carver._calibration import problems, products, quant_products, sweep, timing

    arch, supply = carver.arch.get_arch(device), timing.Supply(device)
    sets: tuple[list[Swept], list[Swept]] = [], []
    templates = zip(*(problems.problems(device, each) for each in (False, True)), strict=False)
    seeds = itertools.count()
    end = time.monotonic() + seconds
    for pair in templates:
        turn = [pair]
        for _ in range(_PRODUCTS_IN_A_TURN if device == "cuda" else 0):
            turn.append(
                (products.random_product(next(seeds)), products.random_product(next(seeds)))
            )
        if device == "cuda":
            low_bit = quant_products.random_quant_product
            turn.append((low_bit(next(seeds)), low_bit(next(seeds))))
        for both in turn:
            if sets[0] and time.monotonic() > end:
                return sets
            for problem, swept in zip(both, sets, strict=True):
                print(f"timing {problem.name}", file=sys.stderr, flush=True)
                swept.append(sweep.measure(problem, arch, problem.configs(arch, count), supply))
    return sets


def _calibrate(options: Options) -> Result:
    """Fit the cost model to this GPU or CPU, and write its machine file.

    It times many kernels, so leave the machine alone meanwhile. Half of the problems are held out
    of the fit, and judge it. SMALTI_MACHINE=FILE then gives the constants to every compile.

      smalti calibrate -o my_gpu.toml
      smalti calibrate -t cpu -o my_cpu.toml --seconds 300
    """
    from smalti.carver._calibration import fitting, machine_file, sweep

    if options.output.exists() and not options.overwrite:
        raise ArgumentError(f"{options.output} exists: name another file, or give --overwrite")
    if not options.output.parent.is_dir():
        raise ArgumentError(f"there is no folder {options.output.parent}")
    require("scipy", "fitting the cost model")
    device = options.target or ("cuda" if _core.Target.parse("auto").on_gpu else "cpu")
    paths = [options.times / f"{name}.jsonl" for name in _SETS] if options.times else []
    if paths and paths[0].exists():
        kept = [
            [each for each in sweep.read(path) if each.problem.device == device] for path in paths
        ]
        if not all(kept):
            raise ArgumentError(f"{options.times} has no times of a {device}")
    else:
        kept = list(_sweep(device, options.seconds, options.kernels))
        for path, swept in zip(paths, kept, strict=False):
            path.parent.mkdir(parents=True, exist_ok=True)
            _core.write_file(path, "".join(each.as_line() for each in swept).encode())

    machine = kept[0][-1].arch.machine
    fitted, held_out = ([each.race() for each in swept] for swept in kept)
    before = _core.constants_of(machine)
    after = fitting.fit(fitted, before, device == "cuda", options.steps)
    _core.write_file(options.output, machine_file.machine_text(machine, after).encode())
    scores = {
        label: {
            "first_over_best": statistics.geometric_mean(each.loss(constants) for each in held_out),
            "error": statistics.median(each.error(constants) for each in held_out),
        }
        for label, constants in [("before", before), ("after", after)]
    }
    rows = [(k, f"{v['first_over_best']:.3f}", f"{v['error']:.0%}") for k, v in scores.items()]
    text = table([(f"{len(held_out)} held-out problems", "first over best", "error"), *rows])
    return Result(
        f"{text}\nWrote {options.output}. To use it, set SMALTI_MACHINE to its path.",
        {"machine": machine.name, "file": options.output, **scores},
    )


def register(commands: Commands) -> None:
    parser = command(commands, "calibrate", _calibrate)
    add = parser.add_argument
    add("-t", "--target", choices=["cuda", "cpu"], help="default: the GPU, if there is one")
    add("-o", "--output", type=Path, default=Path("machine.toml"), help="default: %(default)s")
    add("--overwrite", action="store_true", help="replace that file if it exists")
    add("--seconds", type=positive, default=120, help="after which it times no more (%(default)s)")
    add("--kernels", type=positive, default=16, help="to time for each problem (%(default)s)")
    add("--steps", type=positive, default=20, help="of the fit (%(default)s)")
    add("--times", type=Path, help="a folder that keeps the times, and spares timing them again")
