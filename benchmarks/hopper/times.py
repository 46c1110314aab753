"""What a sweep wrote."""

import dataclasses
import json
from pathlib import Path

import numpy as np

from benchmarks.hopper.products import Product, Tiling


@dataclasses.dataclass
class Swept:
    product: Product
    #: All in microseconds.
    peer: float
    tilings: list[Tiling]
    times: np.ndarray

    def time_of_first(self) -> float:
        """Of the tiling that the estimate puts first."""
        return float(self.times[np.argmin(self.product.model().cycles(self.tilings))])


def read(path: Path) -> list[Swept]:
    found = []
    for line in map(json.loads, path.read_text().splitlines()):
        rows = line["tilings"]
        tilings, times = [tuple(row[:-1]) for row in rows], np.array([row[-1] for row in rows])
        found.append(Swept(Product(*line["product"]), line["cuBLAS"], tilings, times))
    return found
