"""Times tilings of products beside cuBLAS, and writes a line of JSON for each product."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random

from benchmarks import gpu_contests
from benchmarks.comparison import Contest
from benchmarks.hopper.products import Product, Tiling, candidates
from benchmarks.tiles import device_seconds, with_tiles
from smalti import ops

ROUNDS = 3
#: Calls that are shorter than their launch queue up behind a pause.
LAUNCH_SECONDS = 45e-6
QUEUED_CALLS = 24


def contest_of(product: Product) -> Contest:
    sizes = product.m, product.n, product.k
    if product.dtype.startswith("float8"):
        return gpu_contests.float8_gemm(sizes, fast=False)
    return gpu_contests.gemm(product.dtype, sizes, product.order)


def compile_all(planned: dict[Product, list[Tiling]]) -> None:
    """A kernel serves every size, so small tensors bring about each compile."""

    def compile_one(dtype: str, order: str, tiling: Tiling) -> None:
        square = gpu_contests.random(dtype, 256, 256)
        factors = (square.T if side == "T" else square for side in order)
        scale = 1.0 if dtype.startswith("float8") else None
        with_tiles(tiling, partial(ops.matmul, *factors, scale=scale))

    kernels = {
        (product.dtype, product.order, (*tiling[:5], min(tiling[5], 2), *tiling[6:]))
        for product, tilings in planned.items()
        for tiling in tilings
    }
    print(f"Compiling {len(kernels)} kernels", flush=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda kernel: compile_one(*kernel), kernels))


def microseconds(product: Product, tilings: Sequence[Tiling], turn: float) -> list[float]:
    """cuBLAS's, then each tiling's. They take turns without a rest, so the power limit binds."""
    contest = contest_of(product)
    works = [partial(with_tiles, each, contest.smalti) for each in tilings]
    for tiling, work in zip(tilings, works, strict=True):
        contest.checked_error(work(), f"{product} with {tiling}")
    works.insert(0, contest.peers["cuBLAS"])
    rough = device_seconds(works[1], 4, is_queued=True)
    is_queued = rough < LAUNCH_SECONDS
    calls = QUEUED_CALLS if is_queued else max(round(turn / rough), 2)
    turns: list[list[float]] = [[] for _ in works]
    for seed in range(ROUNDS):
        # A turn inherits the clock that the one before it left.
        for each in Random(seed).sample(range(len(works)), len(works)):
            turns[each].append(device_seconds(works[each], calls, is_queued))
    return [float(f"{1e6 * statistics.median(each):.4g}") for each in turns]


def sweep(products: Sequence[Product], path: Path, turn: float) -> None:
    planned = {product: candidates(product) for product in products}
    compile_all(planned)
    with path.open("w") as file:
        for product, tilings in planned.items():
            peer, *times = microseconds(product, tilings, turn)
            rows = [[*tiling, time] for tiling, time in zip(tilings, times, strict=True)]
            line = {"product": dataclasses.astuple(product), "cuBLAS": peer, "tilings": rows}
            print(json.dumps(line, separators=(",", ":")), file=file, flush=True)
            print(f"{product}: chosen {peer / times[0]:.2f}x, best {peer / min(times):.2f}x")
