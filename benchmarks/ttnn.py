"""Predicts TTNN's own kernels, beside Tenstorrent's measurements: python -m benchmarks.ttnn

Each kernel is written out as the calls and transfers that TTNN's source makes, with the blocks that
it chooses. Smalti's simulator times them with the costs that it has for emitted kernels. No
constant here or there is fitted to any of these measurements.
"""

import random
import re
import statistics
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import smalti
from benchmarks.mesh import header, row
from smalti import _core

#: The bytes of a square, and the cycles of a product of two.
BFLOAT16, BFLOAT8 = 2048, 1088
HIFI2, HIFI4 = 32, 64
#: The vector unit's cycles for TTNN's exponential of a square, and for a softmax's other work on 32
#: rows. Both are from counters on a different kernel, in tt-metal's issue 55760.
EXP, FIRST_COLUMNS = 70, 204


class Call(NamedTuple):
    """An entry of the instruction table, or "on_second": the vector unit on the second thread."""

    name: str
    a_bytes: int = 0
    b_bytes: int = 0
    height: int = 1
    width: int = 1
    cycles: float = 0
    adds: bool = False


class Step(NamedTuple):
    """See src/mesh/simulate/replay.h."""

    kind: str
    number: int = 0
    amount: int = 0
    items: Sequence[int] = ()


class Card(NamedTuple):
    machine: smalti.Machine
    columns: int
    rows: int
    scratchpad: int


def card(chip: str, columns: Sequence[int], rows: Sequence[int]) -> Card:
    """The chip with the cores that a measurement used."""
    text = (Path(__file__).parents[1] / "machines" / f"{chip}.toml").read_text()
    for key, places in (("core_columns", columns), ("core_rows", rows)):
        text = re.sub(rf"{key} = \[.*\]", f"{key} = {list(places)}", text)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "chip.toml").write_text(text)
        machine = smalti.Machine.load(f"{folder}/chip.toml")
    kibibytes = int(re.findall(r'scratchpad = "(\d+) KiB"', text)[0])
    return Card(machine, len(columns), len(rows), kibibytes * 1024)


# Calls.

SETTLE = [Call("publish"), Call("await")]
BY_COLUMN = "_broadcast_column"


def one_round(feeds: list[Call], packs: list[Call]) -> list[Call]:
    return [Call("acquire"), *feeds, Call("hand_over"), *packs, Call("release")]


def packed(count: int, *, adds: bool = False) -> list[Call]:
    return [Call("pack", BFLOAT16, adds=adds)] * count


def operation(name: str, rounds: int, feeds: list[Call], packs: list[Call]) -> list[Call]:
    """It waits for the one before."""
    return [Call(f"begin_{name}"), Call("begin_pack"), *SETTLE, *one_round(feeds, packs) * rounds]


def pairwise(name: str, squares: int, at_once: int = 1) -> list[Call]:
    feeds = [Call(name, BFLOAT16, BFLOAT16)] * at_once
    return operation(name, squares // at_once, feeds, packed(at_once))


def subblock(rows: int, columns: int, registers: int) -> tuple[int, int]:
    """The most squares that divide the block, as near to a square as may be."""
    shapes = [
        (height, width)
        for height in divisors(rows)
        for width in divisors(columns)
        if height * width <= registers
    ]
    return max(shapes, key=lambda shape: (shape[0] * shape[1], min(shape), shape[0]))


def divisors(number: int) -> list[int]:
    return [each for each in range(number, 0, -1) if number % each == 0]


def product(
    rows: int,
    depth: int,
    columns: int,
    factor: Call,
    registers: int,
    *,
    adds: bool = False,
    reloads: bool = False,
) -> list[Call]:
    height, width = subblock(rows, columns, registers)
    squares = height * width
    feeds = [factor._replace(height=height, width=width)] * depth
    if reloads:
        feeds = [
            Call("begin_copy"),
            *[Call("copy", BFLOAT16)] * squares,
            Call("begin_product"),
            *feeds,
        ]
    return operation("product", rows * columns // squares, feeds, packed(squares, adds=adds))


def work(on: Card, calls: list[Call]) -> Step:
    return Step("work", amount=round(_core.time_mesh_calls(on.machine, calls)))


# Transfers. The semaphores of circular buffer b are these, plus 4 b.

FULL, FREE, READY, ARRIVED = range(4)
FINISH = Step("finish")


def signal(cores: Sequence[int], semaphore: int, buffer: int, network: int = 0) -> Step:
    return Step("signal", network, semaphore + 4 * buffer, cores)


def wait(semaphore: int, buffer: int, count: int = 1) -> Step:
    return Step("await", semaphore + 4 * buffer, count)


def load(core: int, buffer: int, turn: int, fill: Iterable[Step]) -> list[Step]:
    """Into a buffer of two entries."""
    return [*[wait(FREE, buffer)] * (turn >= 2), *fill, signal([core], FULL, buffer)]


def multicast(
    core: int, group: list[int], buffer: int, network: int, pages: list[int]
) -> list[Step]:
    """The first of the group reads a block, and sends it to the others."""
    if core != group[0]:
        return [signal(group[:1], READY, buffer, network), wait(ARRIVED, buffer)]
    steps = [Step("read", network, BFLOAT16, pages), FINISH, wait(READY, buffer, len(group) - 1)]
    steps += [Step("send", network, BFLOAT16 * len(pages), group[1:]), FINISH]
    return [*steps, signal(group[1:], ARRIVED, buffer, network)]


def box(top: int, left: int, rows: int, columns: int, pitch: int) -> list[int]:
    return [(top + i) * pitch + left + j for i in range(rows) for j in range(columns)]


def in_bursts(pages: list[int]) -> Iterator[Step]:
    """With 64 readers of 8-bit pages, TTNN's attention waits after every eight."""
    for first in range(0, len(pages), 8):
        yield Step("read", 0, BFLOAT8, pages[first : first + 8])
        yield FINISH


# The kernels.


def blocks_that_fit(on: Card, rows: int, columns: int, depth: int) -> tuple[int, int, int]:
    """The deepest, then largest, then squarest, with the inputs and the result twice each."""
    return max(
        (
            (height, width, step)
            for step in divisors(depth)
            for height in divisors(rows)
            for width in divisors(columns)
            if 2 * BFLOAT16 * ((height + width) * step + height * width) < on.scratchpad
        ),
        key=lambda block: (block[2], block[0] * block[1], min(block[:2])),
    )


def gemm(on: Card, size: tuple[int, int, int]) -> float:
    """ttnn.matmul with no configuration: the first column of cores reads A, and the first row B."""
    m, k, n = (side // 32 for side in size)
    across, down, depth = on.columns, on.rows, k // on.columns
    if m <= 16 < n:  # One core reads A for all, and each has its own columns of B.
        across, down, depth = min(n, on.columns * on.rows), 1, 2
    rows, columns = m // down, n // across
    height, width, depth = blocks_that_fit(on, rows, columns, depth)
    trips = k // depth
    factor = Call("product", BFLOAT16, BFLOAT16, cycles=HIFI2)
    first, middle, last = (
        work(on, product(height, depth, width, factor, 8, adds=adds, reloads=reloads))
        for adds, reloads in ((False, False), (True, False), (False, True))
    )
    # The last trip hands on each part of the result as it is done.
    part_rows, part_columns = subblock(height, width, 8)
    parts = [(i, j) for i in range(0, height, part_rows) for j in range(0, width, part_columns)]
    scripts = []
    for core in range(across * down):
        y, x = divmod(core, across)
        in_row = list(range(y * across, (y + 1) * across))
        in_column = list(range(x, across * down, across))
        left: list[Step] = []
        right: list[Step] = []
        compute: list[Step] = []
        corners = [
            (y * rows + i, x * columns + j)
            for i in range(0, rows, height)
            for j in range(0, columns, width)
        ]
        for block, (top, side) in enumerate(corners):
            for trip in range(trips):
                turn = block * trips + trip
                a, b = (
                    box(top, trip * depth, height, depth, k),
                    box(trip * depth, side, depth, width, n),
                )
                left += load(core, 0, turn, multicast(core, in_row, 0, 1, a))
                right += load(core, 1, turn, multicast(core, in_column, 1, 0, b))
                compute += [wait(FULL, 0), wait(FULL, 1)]
                if trip < trips - 1:
                    compute.append(middle if trip else first)
                else:
                    compute += [
                        last._replace(amount=last.amount // len(parts)),
                        signal([core], FULL, 2),
                    ] * len(parts)
                compute += [signal([core], FREE, 0), signal([core], FREE, 1)]
            # What loads B also stores, and in the right half of the chip on the other network.
            network = int(down > 1 and y > 0 and 2 * x > across)
            for i, j in parts:
                pages = box(top + i, side + j, part_rows, part_columns, n)
                right += [wait(FULL, 2), Step("write", network, BFLOAT16, pages), FINISH]
        scripts += [(core, left), (core, right), (core, compute)]
    return _core.replay_on_mesh(on.machine, scripts)


def softmax_step(rows: int, keys: int, queries: int, cycles: int, registers: int) -> list[Call]:
    """A chunk of keys, for heads of 128, by TTNN's compute_common.hpp. Sizes are in squares."""
    at_once = min(rows, registers)
    maxima = [Call("begin_copy"), *[Call("copy", BFLOAT16)] * at_once, Call("begin_row_maximum")]
    maxima += [
        *[Call("column_maximum", BFLOAT16)] * (keys - 1),
        Call("row_maximum", BFLOAT16, BFLOAT16),
    ] * at_once
    powers = [Call(f"subtract{BY_COLUMN}", BFLOAT16, BFLOAT16), Call("on_second", cycles=EXP)]
    # The packer also sums the weights.
    sums = [
        Call("begin_pack"),
        *packed(registers),
        Call("begin_pack"),
        *packed(registers, adds=True),
    ]
    shrinks = [Call("subtract", BFLOAT16, BFLOAT16), Call("on_second", cycles=FIRST_COLUMNS)]
    return [
        *product(rows, 4, keys, Call("product", queries, BFLOAT8, cycles=cycles), registers),
        *operation("row_maximum", rows // at_once, maxima, packed(at_once)),
        *operation(f"subtract{BY_COLUMN}", rows * keys // registers, powers * registers, sums),
        *product(rows, keys, 4, Call("product", BFLOAT16, BFLOAT8, cycles=cycles), registers),
        *operation("subtract", rows, shrinks, packed(1)),
        *pairwise(f"multiply{BY_COLUMN}", rows),
        *pairwise("add", rows),
        *pairwise(f"multiply{BY_COLUMN}", rows * 4, 4),
    ]


def streaming(on: Card, chunks: list[list[list[int]]], step: Step) -> float:
    """Each core takes its chunks of keys, and then of values, through `step`."""
    scripts = []
    for core, own in enumerate(chunks):
        reader = [
            each
            for turn, pages in enumerate(own)
            for buffer in (0, 1)
            for each in load(core, buffer, turn, in_bursts(pages))
        ]
        trip = [
            wait(FULL, 0),
            wait(FULL, 1),
            step,
            signal([core], FREE, 0),
            signal([core], FREE, 1),
        ]
        scripts += [(core, reader), (core, trip * len(own))]
    return _core.replay_on_mesh(on.machine, scripts)


def attention(on: Card, length: int) -> float:
    """Causal, with 32 heads over 8 of the cache, in chunks of 256, at HiFi4 with float32 registers.

    Two cores share a head, and each has long and short chunks of queries alike.
    """
    count = length // 256
    chunks = [
        [
            box(core // 8 * length // 32 + 8 * key, 0, 8, 4, 4)
            for pair in range(core % 2, count // 2, 2)
            for query in (pair, count - 1 - pair)
            for key in range(query + 1)
        ]
        for core in range(64)
    ]
    return streaming(on, chunks, work(on, softmax_step(8, 8, BFLOAT8, HIFI4, 4)))


def decode(on: Card, length: int) -> float:
    """32 sequences with one head of the cache, each on two cores, in chunks of 512."""
    count = length // 1024
    chunks = [
        [box(16 * (core * count + key), 0, 16, 4, 4) for key in range(count)] for core in range(64)
    ]
    return streaming(on, chunks, work(on, softmax_step(1, 16, BFLOAT16, HIFI4, 8)))


def scattered(kind: str, network: int, count: int) -> float:
    """The GB/s of cores that are picked at random, each with one channel: the mean of six draws."""
    rates = []
    for seed in range(6):
        cores = random.Random(seed).sample(range(80), count)
        scripts = [
            (core, [Step(kind, network, 8192, [i] * 32), FINISH]) for i, core in enumerate(cores)
        ]
        rates.append(
            count * 32 * 8192 / _core.replay_on_mesh(WHOLE_WORMHOLE.machine, scripts) / 1e9
        )
    return statistics.mean(rates)


#: (direction, network, cores): GB/s, from tt-isa-documentation, WormholeB0/DRAMTile.
WORMHOLE_DRAM = {
    ("read", 0, 12): 189.8, ("read", 0, 48): 200.3, ("read", 1, 12): 82.1, ("read", 1, 48): 78.2,
    ("write", 0, 12): 56.5, ("write", 0, 48): 52.3,
    ("write", 1, 12): 154.5, ("write", 1, 48): 133.7,
}  # fmt: skip
#: (M, K, N): µs. Every traced bfloat16 row of the "out of box" tables in tenstorrent/tt-metal,
#: tech_reports/GEMM_FLOPS: HiFi2, with all three tensors in DRAM, by the host's clock.
N150_GEMM = {
    (512, 512, 512): 20.0, (512, 1024, 1024): 115.2, (512, 1024, 2048): 140.7,
    (1024, 1024, 1024): 69.0, (1024, 1024, 2048): 113.1, (1024, 2048, 2048): 159.7,
    (2048, 2048, 2048): 298.9, (2048, 2048, 3072): 450.6, (2048, 3072, 3072): 576.9,
    (3072, 3072, 3072): 886.2, (3072, 3072, 4096): 1142.6, (3072, 4096, 4096): 1458.8,
    (4096, 4096, 4096): 2008.5,
}  # fmt: skip
P150_GEMM = {
    (640, 832, 832): 18.1, (640, 1664, 1664): 32.4, (640, 1664, 3328): 54.4,
    (1280, 1664, 1664): 48.3, (1280, 1664, 3328): 84.8, (1280, 3328, 3328): 127.1,
    (2560, 3328, 3328): 239.7, (2560, 3328, 4992): 343.9, (2560, 4992, 4992): 465.2,
    (3840, 4992, 4992): 699.4, (3840, 4992, 6656): 941.2, (3840, 6656, 6656): 1211.1,
    (5120, 6656, 6656): 1609.8,
}  # fmt: skip
#: Tokens: µs, on 8×8 cores of a p100a, from tt-metal's pull request 56898.
P100_ATTENTION = {4096: 2994.4, 8192: 11567.9}
#: tech_reports/FlashAttention/FlashDecode.md: the cache is read at up to 180 GB/s, a byte an
#: element.
N150_DECODE = {16384: 2 * 32 * 128 * 16384 / 180e3}

WHOLE_WORMHOLE = card("wormhole", [1, 2, 3, 4, 6, 7, 8, 9], [*range(1, 6), *range(7, 12)])
N150 = card("wormhole", [1, 2, 3, 4, 6, 7, 8, 9], [1, 2, 3, 4, 5, 7, 8, 9])
P150 = card("blackhole", [*range(1, 8), *range(10, 16)], range(2, 12))
P100 = card("blackhole", [*range(1, 8), 10], range(2, 10))


def main() -> None:
    def beside(what: str, measured: float, predicted: float) -> float:
        error = predicted * 1e6 / measured - 1
        row(what, f"{measured:.0f} µs", f"{predicted * 1e6:.0f} µs", f"{error:+.0%}")
        return abs(error)

    header("TTNN's kernel", "measured by Tenstorrent", "predicted", "difference")
    errors = [
        beside(f"{name} GEMM {'×'.join(map(str, size))}", measured, gemm(on, size))
        for name, on, table in (("n150", N150, N150_GEMM), ("p150", P150, P150_GEMM))
        for size, measured in table.items()
    ]
    for length, measured in P100_ATTENTION.items():
        beside(f"p100a attention, {length} tokens", measured, attention(P100, length))
    for length, measured in N150_DECODE.items():
        beside(f"n150 decoding, {length} tokens", measured, decode(N150, length))
    within = [sum(error <= bound for error in errors) for bound in (0.25, 0.15)]
    print(f"\nOf {len(errors)} GEMMs, {within[0]} are within 25% and {within[1]} within 15%.")
    print(f"The median difference is {statistics.median(errors):.0%}.")

    header("Wormhole's DRAM", "measured by Tenstorrent", "simulated", "difference")
    for (kind, network, count), measured in WORMHOLE_DRAM.items():
        rate = scattered(kind, network, count)
        what = f"{count} cores {kind} on network {network}"
        row(what, f"{measured:.0f} GB/s", f"{rate:.0f} GB/s", f"{rate / measured - 1:+.0%}")


if __name__ == "__main__":
    main()
