"""Times an operator on a GPU with other tiles than it chooses, to show what its choice loses.

python -m benchmarks.tiles 'GEMM bfloat16: 2048.* NN' 128,128,64,256,6,1 128,256,64,256,4,1,1,2

A configuration is m, n, k, threads, stages and split, and for a product perhaps a cluster's blocks
along x and y. Softmax and the norms take rows and columns for m and n, and a cluster's blocks for
split; with a stage, the row waits in shared memory, and with two it is shifted onto 16 bytes.
"""

import re
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

import smalti
from benchmarks.comparison import Contest, Work, device_seconds
from benchmarks.gpu_contests import contests

ROUNDS = 3


def with_tiles(tiles: Sequence[int], work: Work) -> torch.Tensor:
    impose = smalti._core.Operators.impose_tiles
    impose(tiles)
    try:
        return work()
    finally:
        impose([])


def sweep(contest: Contest, configs: Sequence[str]) -> dict[str, float]:
    """The seconds of the peers, of the chosen tiles, and of each configuration that fits."""

    def fits(config: str) -> bool:
        try:
            contest.checked_error(works[config](), f"The result with {config}")
        except smalti.CompileError:
            return False
        return True

    works = {
        config: partial(with_tiles, [*map(int, re.findall(r"\d+", config))], contest.smalti)
        for config in ["chosen", *configs]
    }
    with ThreadPoolExecutor() as pool:
        valid = list(pool.map(fits, works))
    entrants = contest.peers | {who: works[who] for who, ok in zip(works, valid, strict=True) if ok}
    turns = [{who: device_seconds(work) for who, work in entrants.items()} for _ in range(ROUNDS)]
    return {who: statistics.median(turn[who] for turn in turns) for who in entrants}


if __name__ == "__main__":
    for name, make in contests().items():
        if re.search(sys.argv[1], name):
            print(name)
            for who, seconds in sorted(sweep(make(), sys.argv[2:]).items(), key=lambda x: x[1]):
                print(f"{1e6 * seconds:10.1f} µs  {who}")
