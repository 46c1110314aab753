"""The times of a problem's configurations: measuring them, and keeping them as lines of JSON."""

from __future__ import annotations

import dataclasses
import json
import math
from pathlib import Path

import numpy as np

from smalti import _core, carver
from smalti._errors import Error
from smalti.carver._calibration.fitting import Race
from smalti.carver._calibration.machine_file import machine_text
from smalti.carver._calibration.problems import Config, Problem
from smalti.carver._calibration.products import Product
from smalti.carver._calibration.quant_products import QuantProduct
from smalti.carver._calibration.timing import Supply, race

#: A template has some hundred configurations, and a product a dozen.
_TEMPLATE_WEIGHT = 8
_OPERATORS: dict[str, type[Problem]] = {"product": Product, "quant": QuantProduct}


@dataclasses.dataclass
class Swept:
    problem: Problem
    arch: carver.TileDevice
    configs: list[Config]
    microseconds: list[float]
    #: The calls were repeated on the same tensors.
    is_warm: bool = False
    #: The microseconds of other libraries' choices, by name.
    peers: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    def race(self) -> Race:
        kernels = _core.Timed(_core.Model(self.arch.machine, self.problem.options()), self.is_warm)
        for config in self.configs:
            program = self.problem.program(self.arch, config)
            kernels.add(program._function, self.problem.dynamic_sizes(config))
        weight = 1 if self.problem.kind in _OPERATORS else _TEMPLATE_WEIGHT
        return Race(kernels, np.array(self.microseconds) * 1e-6, weight)

    def as_line(self) -> str:
        machine = self.arch.machine
        is_built_in = machine.name in [each.name for each in _core.built_in_gpus()]
        rows = zip(self.configs, self.microseconds, strict=True)
        line = {
            "device": self.problem.device,
            "problem": self.problem.name,
            "machine": machine.name if is_built_in else machine_text(machine),
            "warm": self.is_warm,
            "peers": self.peers,
            "fields": list(self.configs[0]),
            "times": [[*config.values(), time] for config, time in rows],
        }
        return json.dumps(line, separators=(",", ":")) + "\n"


def read(path: Path) -> list[Swept]:
    found = []
    for line in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        kind, dtype, *words = line["problem"].split()
        sizes = tuple(int(each) if each.isdigit() else each for each in words)
        problem = _OPERATORS.get(kind, Problem)(line["device"], kind, dtype, sizes)
        text = line["machine"]
        arch = carver.arch.get_arch(_core.parse_machine(text, str(path)) if "\n" in text else text)
        configs = [dict(zip(line["fields"], row[:-1], strict=True)) for row in line["times"]]
        times = [row[-1] for row in line["times"]]
        found.append(Swept(problem, arch, configs, times, line["warm"], line["peers"]))
    return found


def measure(
    problem: Problem, arch: carver.TileDevice, configs: list[Config], supply: Supply
) -> Swept:
    """Compiles, checks and times each configuration. A wrong result is an error."""
    calls, arguments, given, expected = problem.contest(arch, configs, supply)
    allowed = float(expected.abs().max()) * problem.tolerance()
    for config, call in zip(configs, calls, strict=True):
        result = call(*given)
        error = float((result.float() - expected).abs().max())
        if not error <= allowed:
            raise Error(f"{problem.name} with {config} is wrong by {error:.3g}: please report this")
        result.fill_(math.nan)  # The next result is likely to be put in the same place.
        del result
    seconds = race(dict(enumerate(calls)), problem.device == "cuda", arguments)
    return Swept(problem, arch, configs, [float(f"{each * 1e6:.4g}") for each in seconds.values()])
