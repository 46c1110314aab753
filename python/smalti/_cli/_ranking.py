"""`hints` and `plan`: predictions, for which nothing runs."""

from __future__ import annotations

import dataclasses
from typing import Any

from smalti import carver, mesh
from smalti._cli._command import Commands, Options, Result, assignments, command, positive, table
from smalti._cli._program import (
    Program,
    add_program,
    add_tunables,
    named_values,
    target_named,
    tunables,
)
from smalti._errors import ArgumentError
from smalti._figures import whole_sizes, with_prefix

_TEMPLATES: dict[str, Any] = {
    "matmul": carver.MatmulTemplate,
    "gemv": carver.GEMVTemplate,
    "conv": carver.ConvTemplate,
    "attention": carver.FlashAttentionTemplate,
    "reduction": carver.GeneralReductionTemplate,
    "elementwise": carver.ElementwiseTemplate,
}


def _template(options: Options) -> Any:
    kind, values = _TEMPLATES[options.program], named_values(options.values)
    names = [each.name for each in dataclasses.fields(kind) if each.name[0] != "_"]
    if values.keys() - names or options.tune or options.size or options.fast_math:
        raise ArgumentError(f"{options.program} takes only a target and {', '.join(names)}")
    return kind(**values)


def _hints(options: Options) -> Result:
    """Name good tile sizes for a device, without running anything.

    In place of a file, it takes a template: matmul, gemv, conv, attention, reduction or
    elementwise.

      smalti hints matmul M=4096 N=4096 K=4096 --target H100
      smalti hints kernels.py:gemm M=4096 N=4096 K=4096 --tune block_M --tune block_N -t A100
    """
    device = target_named(options.target) if options.target else None
    if options.program in _TEMPLATES:
        hints = _template(options).with_arch(device or "auto").recommend_hints(options.topk)
    else:
        options.target = None
        program = Program(options)
        space = tunables(options.tune) or getattr(program.found, "_configs", [{}])
        if callable(space):
            raise ArgumentError("name the arguments to vary, as in --tune block_M")
        sizes = whole_sizes(program.sizes)
        hints = carver.rank(
            program.function, space, program.arguments, arch=device, topk=options.topk, sizes=sizes
        )
    if not hints:
        raise ArgumentError("no configuration fits the device")
    fields = (
        "config",
        "predicted_seconds",
        "bound",
        "smem_cost",
        "registers",
        "measured",
        "is_guess",
    )
    rows = [
        [
            assignments(each.config),
            with_prefix(each.predicted_seconds, "s"),
            each.bound,
            each.smem_cost,
        ]
        for each in hints
    ]
    lines = [table([["configuration", "predicted", "bound by", "bytes of tiles"], *rows])]
    if not hints[0].measured:
        lines.append("The model has not been checked against this kind of device.")
    if hints[0].is_guess:
        lines.append("A size or a loop's length is not known, so these are guesses: see --size.")
    return Result(
        "\n".join(lines), [{name: getattr(each, name) for name in fields} for each in hints]
    )


def _plan(options: Options) -> Result:
    """Map a kernel onto a mesh accelerator.

    It ranks the placements and dataflows, and explains the best.

      smalti plan kernels.py:gemm M=2048 N=2048 K=2048 --target blackhole --simulate --emit out/
    """
    machine, options.target = target_named(options.target or "wormhole"), None
    program = Program(options)
    plans = mesh.plan(
        program.function.get_tir(**program.arguments),
        machine or "",
        options.topk,
        fast_math=program.function._settings["fast_math"],
        sizes=whole_sizes(program.sizes),
    )
    figures, rows = [], [["plan", "predicted", "simulated", "DRAM traffic"]]
    for number, plan in enumerate(plans, 1):
        simulated = plan.simulate().seconds if options.simulate else None
        figures.append(
            {
                "predicted_seconds": plan.predicted_seconds,
                "simulated_seconds": simulated,
                "dram_bytes": plan.dram_bytes,
                "explanation": plan.explain(),
            }
        )
        times = [
            with_prefix(each, "s") if each else "-" for each in (plan.predicted_seconds, simulated)
        ]
        rows.append([str(number), *times, with_prefix(plan.dram_bytes, "B")])
    if options.emit:
        plans[0].emit(options.emit)
    if options.draw:
        plans[0].draw(options.draw)
    return Result(f"{plans[0].explain()}\n{table(rows)}", figures)


def register(commands: Commands) -> None:
    parser = command(commands, "hints", _hints)
    add_program(parser, "a device, such as H100, sm_80, MI300X, cpu or a machine file")
    add_tunables(parser)
    parser.add_argument("--topk", type=positive, default=5, help="how many; default: %(default)s")

    parser = command(commands, "plan", _plan)
    add_program(parser, "wormhole (the default), blackhole, another mesh or a machine file")
    parser.add_argument("--topk", type=positive, default=3, help="how many; default: %(default)s")
    parser.add_argument("--simulate", action="store_true", help="also time each in the simulator")
    parser.add_argument("--emit", metavar="FOLDER", help="write the best as a TT-Metalium project")
    parser.add_argument("--draw", metavar="FILE.svg", help="draw the best")
