"""Plans, and their ranking."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from smalti import _core
from smalti._errors import CompileError, refusal
from smalti._explanation import Explanation
from smalti._kernel import Kernel, Machine
from smalti.language._functions import PrimFunc
from smalti.mesh._drawing import draw
from smalti.mesh._simulation import LinkLoad, Simulation, Span

_DATAFLOWS = ("any", "no-reuse", "multicast-1d", "multicast-2d")
_FIDELITIES = (None, "LoFi", "HiFi2", "HiFi3", "HiFi4")
_BLOCK_FLOATS = {"bfloat8_b": 8, "bfloat4_b": 4}
_MOST_PLANS = 1000


class Plan:
    """One way to run a function on a mesh."""

    __module__ = "smalti.mesh"

    def __init__(self, plan: _core.MeshPlan, func: PrimFunc, machine: Machine) -> None:
        self._plan = plan
        self.func = func
        self.machine = machine
        #: By the analytical model.
        self.predicted_seconds = plan.seconds
        self.dram_bytes = plan.dram_bytes
        #: What `rerank` gave for it, if it was used.
        self.timed_seconds: float | None = None

    def simulate(self, *tensors: Any) -> Simulation:
        """Runs the cores' programs on the function's arguments, and fills its outputs in place.

        With no arguments it moves no data, and only takes the time and the traffic.
        """
        result = self._plan.simulate(self.func._function, tensors)
        seconds, dram_bytes, links, channels, timeline, calls = result
        return Simulation(
            seconds,
            dram_bytes,
            [LinkLoad(*link) for link in links],
            channels,
            [Span(*span) for span in timeline],
            calls,
        )

    def emit(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Writes a TT-Metalium project into `folder`.

        A file that Smalti did not write, or that was edited, is replaced only with `overwrite`.
        """
        files = self._plan.metalium_project().items()
        _core.write_generated([(Path(folder, name), text) for name, text in files], overwrite)
        return Path(folder)

    def draw(self, path: str | os.PathLike[str] | None = None) -> str:
        """An SVG picture of the placement, the multicasts, the links' load and the timeline."""
        picture = draw(self._title(), self._plan, self.simulate())
        if path is not None:
            _core.write_file(path, picture.encode())
        return picture

    def explain(self) -> str:
        """What the planner decided, a line for each decision."""
        lines = [self._title()]
        for filename, line, text in self._plan.notes():
            place = f"{os.path.basename(filename)}:{line}: " if filename else ""
            lines.append(f"  {place}{text}")
        return Explanation("\n".join(lines))

    def programs(self) -> str:
        """The steps of each core's reader, compute kernel and writer."""
        return Explanation(self._plan.programs())

    def _title(self) -> str:
        time, traffic = self.predicted_seconds * 1e6, self.dram_bytes / 2**20
        return (
            f"{self.func.__name__} on {self.machine.name}: "
            f"predicted {time:.1f} µs, {traffic:.1f} MiB of DRAM traffic"
        )

    def __repr__(self) -> str:
        return f"<smalti.mesh.Plan {self._title()}>"


def _functions(func: object) -> list[PrimFunc]:
    given = list(func) if isinstance(func, Iterable) and not isinstance(func, str) else [func]
    given = [each.prim_func if isinstance(each, Kernel) else each for each in given]
    functions = [each for each in given if isinstance(each, PrimFunc)]
    if not functions or len(functions) < len(given):
        raise refusal(
            f"only a @T.prim_func, or a list of them, can be planned, and this is {func!r}",
            "A @smalti.jit function gives its own with .get_tir(...).",
        )
    for each in functions:
        if each._kernel_type:
            cause, way_out = each._kernel_type.obstacle
            raise refusal(f"{each.__name__} cannot be planned: it {cause}", way_out)
    return functions


def _whole_number(value: Any, what: str, least: int, most: int) -> int:
    if not hasattr(value, "__index__") or not least <= operator.index(value) <= most:
        raise refusal(f"{what} is {value!r}", f"It is a whole number from {least} to {most}.")
    return operator.index(value)


def _by_name(given: Mapping[str, Any] | None, what: str) -> Iterable[tuple[str, Any]]:
    if not isinstance(given, Mapping | None):
        raise refusal(f"{what} is {given!r}", "It is a dictionary, by the tensors' names.")
    return ((str(name), each) for name, each in (given or {}).items())


def _block_bits(name: str, format: str) -> int:
    if not isinstance(format, str) or format not in _BLOCK_FLOATS:
        raise refusal(
            f"the format of {name} is {format!r}", f"Choose from: {', '.join(_BLOCK_FLOATS)}."
        )
    return _BLOCK_FLOATS[format]


def _words(name: str, example: ArrayLike) -> list[int]:
    words = np.asarray(example)
    if words.dtype.kind not in "iu" or (words != words.astype(np.int32)).any():
        raise refusal(
            f"the example of {name} holds {words.dtype}", "A table holds integers of 32 bits."
        )
    return list(words.ravel().tolist())


def plan(
    func: PrimFunc | Kernel | Iterable[PrimFunc],
    machine: str | Machine,
    topk: int = 1,
    *,
    rerank: Literal["simulator"] | Callable[[Plan], float] | None = None,
    sizes: Mapping[str, int] | None = None,
    fast_math: bool = False,
    dataflow: str = "any",
    fidelity: str | None = None,
    formats: Mapping[str, str] | None = None,
    examples: Mapping[str, ArrayLike] | None = None,
) -> list[Plan]:
    """The `topk` best plans, the best first.

    `func` may be a list of one kernel at several tile shapes, which then compete. `rerank` orders
    the model's best by the simulator, or by a function that gives a plan's seconds. `sizes` gives
    dynamic sizes and integer parameters their values. `dataflow` keeps the search to "no-reuse",
    "multicast-1d" or "multicast-2d". `fidelity` is that of the products, from "LoFi" to "HiFi4".
    `formats` names inputs to hold as "bfloat8_b" or "bfloat4_b". `examples` gives tables, such as
    page tables, the contents that times are predicted for.
    """
    functions = _functions(func)
    if isinstance(machine, str):
        machine = _core.mesh_machine(machine.removeprefix("mesh:"))
    if not isinstance(machine, Machine):
        raise refusal(
            f"the machine is {machine!r}", 'Name one, as in "mesh:wormhole", or load one.'
        )
    topk = _whole_number(topk, "topk", 1, _MOST_PLANS)
    if dataflow not in _DATAFLOWS:
        raise refusal(f"dataflow is {dataflow!r}", f"Choose from: {', '.join(_DATAFLOWS)}.")
    if not (rerank is None or rerank == "simulator" or callable(rerank)):
        raise refusal(f"rerank is {rerank!r}", 'It is "simulator", or a function of a plan.')
    if fidelity not in _FIDELITIES:
        raise refusal(f"fidelity is {fidelity!r}", "Choose from: LoFi, HiFi2, HiFi3, HiFi4.")
    phases = _FIDELITIES.index(fidelity)
    bits = {name: _block_bits(name, each) for name, each in _by_name(formats, "formats")}
    tables = {name: _words(name, each) for name, each in _by_name(examples, "examples")}
    values = {
        str(name): _whole_number(value, f"the size {name}", -(2**63), 2**63 - 1)
        for name, value in (sizes or {}).items()
    }

    plans: list[Plan] = []
    errors: list[CompileError] = []
    for each in functions:
        try:
            found = _core.plan_mesh(
                each._function,
                machine,
                topk,
                dataflow,
                bool(fast_math),
                phases,
                values,
                bits,
                tables,
            )
        except CompileError as error:
            errors.append(error)
        else:
            plans += (Plan(one, each, machine) for one in found)
    if not plans:
        raise errors[0]
    plans = sorted(plans, key=lambda each: each.predicted_seconds)[:topk]
    if rerank is None:
        return plans
    for one in plans:
        one.timed_seconds = float(rerank(one)) if callable(rerank) else one.simulate().seconds
    return sorted(plans, key=lambda each: each.timed_seconds or 0.0)
