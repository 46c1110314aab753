"""Random products, and the tilings of each that are worth timing."""

import dataclasses
import math
from random import Random

from smalti import _core

#: m, n, k, threads, stages, split, and a cluster's blocks along x and y.
Tiling = tuple[int, ...]
LINE_BYTES = 128
COPIED_UNLESS_ON_BYTES = 16


@dataclasses.dataclass(frozen=True)
class Product:
    dtype: str
    order: str
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.dtype} {self.m}x{self.n}x{self.k} {self.order}"

    def model(self) -> _core.HopperProduct:
        def alignment(length: int) -> int:
            pitch = length * (2 if self.dtype == "bfloat16" else 1)
            return LINE_BYTES if pitch % COPIED_UNLESS_ON_BYTES else math.gcd(pitch, LINE_BYTES)

        a = alignment(self.m if self.order[0] == "T" else self.k)
        b = alignment(self.k if self.order[1] == "T" else self.n)
        shortens_sums = self.dtype.startswith("float8")
        sizes = self.m, self.n, self.k
        return _core.HopperProduct(self.dtype, self.order, sizes, (a, b), shortens_sums)


def random_product(seed: int) -> Product:
    """Sizes spread evenly over the octaves. Most products are long enough to outlast a call."""
    generator = Random(seed)
    dtype = generator.choices(["bfloat16", "float8_e4m3fn", "int8"], [8, 1, 1])[0]
    order = generator.choice(["NN", "NT", "TN", "TT"]) if dtype == "bfloat16" else "NT"
    fewest = generator.choice([1e8, 4e9, 2e10])
    unit = generator.choice([8 if dtype == "bfloat16" else 16, 64, 128])

    def size(least: int, unit: int) -> int:
        return math.ceil(least * (16384 / least) ** generator.random() / unit) * unit

    while True:
        sizes = size(24, 8), size(64, unit), size(128, unit)
        if fewest < math.prod(sizes) < 2e11:
            return Product(dtype, order, *sizes)


def candidates(product: Product) -> list[Tiling]:
    """The chosen tiling and the best by the estimate: of all, of a cluster, and of a tile."""
    model = product.model()
    tilings = [tuple(each) for each in model.tilings()]
    ranked = [each for _, each in sorted(zip(model.cycles(tilings), tilings, strict=True))]

    def best_of_each(fields: slice, among: list[Tiling]) -> list[Tiling]:
        best: dict[Tiling, Tiling] = {}
        for each in among:
            best.setdefault(each[fields], each)
        return list(best.values())

    tile, cluster = slice(4), slice(6, 8)
    paired = [each for each in ranked if math.prod(each[cluster]) == 2]
    found = [tuple(model.chosen()), *ranked[:4], *best_of_each(cluster, ranked)]
    found += best_of_each(tile, ranked)[:6] + best_of_each(tile, paired)[:7]
    found += Random(str(product)).sample(ranked[:60], 2)
    return list(dict.fromkeys(found))
