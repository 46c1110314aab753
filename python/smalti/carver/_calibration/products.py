"""Random products for a GPU, in the operators' program, with its tiles, splits and clusters."""

from __future__ import annotations

import dataclasses
import functools
import math
from random import Random
from typing import Any

from smalti import _core, carver
from smalti.carver._calibration.problems import Config, Problem
from smalti.language._functions import PrimFunc

_FIELDS = "m", "n", "k", "threads", "stages", "split", "x", "y", "cluster_merge"
_LINE_BYTES = 128


@dataclasses.dataclass(frozen=True)
class Product(Problem):
    """Its sizes are m, n, k, and an N or a T for each factor."""

    @functools.cached_property
    def _product(self) -> _core.OperatorProduct:
        m, n, k, order = self.sizes
        element = 2 if self.dtype.endswith("float16") else 1

        def alignment(length: int) -> int:
            # The operator copies rows that are not on 16 bytes.
            pitch = length * element
            return _LINE_BYTES if pitch % 16 else math.gcd(pitch, _LINE_BYTES)

        rows = m if order[0] == "T" else k, k if order[1] == "T" else n
        return _core.OperatorProduct(self.dtype, order, (m, n, k), [*map(alignment, rows)])

    def dynamic_sizes(self, config: Config) -> dict[str, int]:
        return self._product.sizes

    def configs(self, arch: carver.TileDevice, count: int | None) -> list[Config]:
        """The chosen tiling, then in turn the best: of all, of a tile, a cluster and a split."""
        chosen, priced = self._product.tilings(_core.Model(arch.machine, self.options()))
        ranked = [tuple(each) for each, _ in sorted(priced, key=lambda each: each[1])]

        def best_of_each(fields: slice) -> list[tuple[int, ...]]:
            best: dict[tuple[int, ...], tuple[int, ...]] = {}
            for each in ranked:
                best.setdefault(each[fields], each)
            return list(best.values())

        tiles = best_of_each(slice(4))
        lists = [ranked[:3], tiles[:5], tiles[5:20:3], best_of_each(slice(6, 8))]
        lists += [best_of_each(slice(5, 6))[:4], [each for each in ranked if each[-1]][:4]]
        found = [tuple(chosen), *(each[i] for i in range(8) for each in lists if i < len(each))]
        return [dict(zip(_FIELDS, each, strict=True)) for each in dict.fromkeys(found)][:count]

    def program(self, arch: carver.TileDevice, config: Config) -> PrimFunc:
        tiling = [config.get(field, 0) for field in _FIELDS]
        return PrimFunc._of(self._product.program(tiling, arch.machine), [2])

    def inputs(self, program: PrimFunc) -> list[tuple[str, list[int], list[int]]]:
        m, n, k, order = self.sizes
        shapes = [k, m] if order[0] == "T" else [m, k], [n, k] if order[1] == "T" else [k, n]
        return [(self.dtype, shape, [shape[1], 1]) for shape in shapes]

    def reference(self, *inputs: Any) -> Any:
        a, b = (
            x.float().T if way == "T" else x.float()
            for x, way in zip(inputs, self.sizes[3], strict=True)
        )
        return a @ b


def random_product(seed: int) -> Product:
    """Sizes spread evenly over the octaves, and a third straddle cache lines."""
    generator = Random(seed)
    order = generator.choice(["NN", "NT", "NN", "NT", "TN"])
    fewest = generator.choice([3e7, 1e9, 1e10])
    unit = generator.choice([8, 64, 128])

    def size(least: int, most: int, unit: int) -> int:
        return math.ceil(least * math.pow(most / least, generator.random()) / unit) * unit

    while True:
        sizes = size(8, 16384, 8), size(64, 16384, unit), size(128, 32768, unit)
        if fewest < math.prod(sizes) < 1e11 and max(sizes[:2]) * sizes[2] < 1 << 27:
            return Product("cuda", "product", "float16", (*sizes, order))
