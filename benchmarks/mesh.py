"""The tables of docs/mesh.md: python -m benchmarks.mesh [plans | attention | planning]

benchmarks.ttnn prints the comparison with Tenstorrent's measurements.

Every time but the planner's own is simulated or predicted, and so the same on any computer.
"""

import contextlib
import functools
import itertools
import sys
import time
from collections.abc import Iterable

import smalti
import smalti.language as T
from examples.flash_attention import flash_attention
from examples.flash_decode import flash_decode
from examples.gemm import gemm
from examples.mamba_chunk_scan import mamba_chunk_scan

CHIPS = ("wormhole", "blackhole")
FIXED = ("no-reuse", "multicast-1d", "multicast-2d")
#: How many of the model's best are simulated, besides the fixed dataflows.
POOL = 20
QUERIES = (32, 64, 128, 160, 256)

plan = functools.partial(smalti.mesh.plan, fast_math=True)


def products(m: int, k: int, n: int) -> list[T.PrimFunc]:
    sides = [(64, 64), (128, 128), (256, 256)]
    return [gemm(m, n, k, *side, depth, dtype="bfloat16") for side in sides for depth in (64, 128)]


def attentions(rows: Iterable[int], heads: int = 16, length: int = 2048) -> list[T.PrimFunc]:
    sides = itertools.product(rows, (256, 512))
    return [flash_attention(1, heads, length, 128, *side, dtype="bfloat16") for side in sides]


def kernels() -> dict[str, list[T.PrimFunc]]:
    """Each at several tile shapes, of which every dataflow takes its best."""
    return {
        "GEMM": products(2048, 2048, 2048),
        "attention": attentions(QUERIES),
        "decode": [flash_decode(8, 1, 8, 8192, 128, 256, splits) for splits in (4, 8, 16)],
        "chunk scan": [mamba_chunk_scan(1, 32, 1, 8, 256, 64, 128, side, 64) for side in (64, 128)],
    }


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def cost(run: smalti.mesh.Simulation | None) -> str:
    return f"{run.seconds * 1e6:.0f} µs, {run.dram_bytes / 2**20:.0f} MiB" if run else "none"


def plans() -> None:
    header("simulated", "chip", "planner", *FIXED, "model's worst error", "top five / best")
    for name, shapes in kernels().items():
        for chip in CHIPS:
            ranked = plan(shapes, chip, POOL)
            fixed: dict[str, smalti.mesh.Plan] = {}
            for dataflow in FIXED:
                with contextlib.suppress(smalti.CompileError):  # The kernel shares no load.
                    fixed[dataflow] = plan(shapes, chip, dataflow=dataflow)[0]
            runs = {each: each.simulate() for each in [*ranked, *fixed.values()]}
            error = max(abs(each.predicted_seconds / run.seconds - 1) for each, run in runs.items())
            chosen = min((runs[each] for each in ranked[:5]), key=lambda run: run.seconds)
            best = min(run.seconds for run in runs.values())
            others = (cost(runs[fixed[each]] if each in fixed else None) for each in FIXED)
            row(name, chip, cost(chosen), *others, f"{error:.1%}", f"{chosen.seconds / best:.3f}")


def rate(shapes: list[T.PrimFunc], chip: str, flops: float, dataflow: str) -> float:
    """The simulated TFLOP/s of the best of the model's top three."""
    return (
        flops
        / min(each.simulate().seconds for each in plan(shapes, chip, 3, dataflow=dataflow))
        / 1e12
    )


def attention() -> None:
    """But for the last row, each core gets as many blocks of 128 queries as any other."""
    sizes = (f"at {each} queries" for each in QUERIES[:3])
    header("simulated", "heads", "planner", "no reuse", "gain", *sizes)
    for chip, heads, length in (
        ("wormhole", 16, 2048),
        ("blackhole", 15, 2048),
        ("blackhole", 30, 4096),
        ("blackhole", 16, 2048),
    ):
        flops = 4 * heads * length**2 * 128
        pairs = [
            [
                rate(attentions(rows, heads, length), chip, flops, each)
                for each in ("any", "no-reuse")
            ]
            for rows in (QUERIES, *([each] for each in QUERIES[:3]))
        ]
        rates = (f"{each:.1f} TFLOP/s" for each in pairs[0])
        row(
            chip,
            f"{heads} of {length}×128",
            *rates,
            *(f"{shared / alone:.2f}×" for shared, alone in pairs),
        )


def planning() -> None:
    cases = {name: shapes[0] for name, shapes in kernels().items()}
    large = {
        "GEMM": gemm(32768, 32768, 8192, 128, 128, 128),
        "attention": flash_attention(8, 64, 8192, 128, 64, 128),
        "decode": flash_decode(256, 8, 8, 16384, 128, 256, 8),
        "chunk scan": mamba_chunk_scan(8, 128, 8, 32, 256, 64, 128, 64, 64),
    }
    header("planning, CPU seconds", *cases)
    for machine, functions in (("wormhole", cases), ("blackhole", cases), ("wafer", large)):
        seconds = []
        for func in functions.values():
            start = time.process_time()
            plan(func, machine, topk=5)
            seconds.append(f"{time.process_time() - start:.2f}")
        row(machine, *seconds)


if __name__ == "__main__":
    for table in (plans, attention, planning):
        if table.__name__ in sys.argv or len(sys.argv) == 1:
            table()
