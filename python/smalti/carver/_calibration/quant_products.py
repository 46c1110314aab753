"""Random low-bit products for a GPU, in the program of `quant_matmul`, with its tiles."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from random import Random
from typing import Any

import numpy as np

from smalti import _core, carver, quant
from smalti._frameworks import require
from smalti._operator_calls import operators_on, repacked_weight
from smalti.carver._calibration.problems import Config, Problem
from smalti.carver._calibration.timing import Contest, Supply, in_parallel
from smalti.language._functions import PrimFunc
from smalti.quant._parts import Parts

_FIELDS = "units", "slices", "parts", "depth", "tokens", "stages", "splits", "scales_sums"
#: The weight's type, its group, and what x is rounded to.
_FORMATS = [
    *[("int4", 128, "none")] * 3,
    *[("uint4", 128, "none"), ("int4", 128, "float8_e4m3fn"), ("int4", 128, "int8")],
    *[("int2", 128, "none"), ("int3", 128, "none"), ("int8", 128, "none")],
    ("float4_e2m1", 32, "none"),
]
#: A weight repeats so many random rows. Quantising them all would take longer.
_DISTINCT_ROWS = 16
#: Calls take turns among so many bytes of copies, which no L2 cache holds.
_COPIED_BYTES = 1 << 28


@dataclasses.dataclass(frozen=True)
class QuantProduct(Problem):
    """Its sizes are m, n, k, and one of the formats."""

    @functools.cached_property
    def _few_rows(self) -> quant.QuantizedWeight:
        k, dtype, group = self.sizes[2:5]
        values = np.random.default_rng(0).standard_normal((_DISTINCT_ROWS, k), np.float32)
        return quant.quantize(values, dtype, group)

    def _repacked(self, target: str, x: Any, weight: quant.QuantizedWeight) -> _core.RepackedWeight:
        rounded = None if self.sizes[5] == "none" else self.sizes[5]
        return repacked_weight(operators_on(target), x, weight, rounded, False)

    @functools.cached_property
    def _product(self) -> _core.QuantProduct:
        x = np.zeros((1, self.sizes[2]), self.dtype)
        kind = self._repacked("emulator:sm_90a", x, self._few_rows).kind
        return _core.QuantProduct(kind, self.sizes[:3])

    def dynamic_sizes(self, config: Config) -> dict[str, int]:
        return self._product.sizes([*config.values()])

    def configs(self, arch: carver.TileDevice, count: int | None) -> list[Config]:
        ranked = self._product.tilings(_core.Model(arch.machine, self.options()))
        return self._some([dict(zip(_FIELDS, each, strict=True)) for each in ranked], count)

    def program(self, arch: carver.TileDevice, config: Config) -> PrimFunc:
        return PrimFunc._of(self._product.program([*config.values()]), [])

    def contest(self, arch: carver.TileDevice, configs: list[Config], supply: Supply) -> Contest:
        torch = require("torch", "calibrating")
        (m, n, k), few = self.sizes[:3], self._few_rows
        rows = np.arange(n) % _DISTINCT_ROWS
        whole = Parts.of(few)[rows].weight()
        x = torch.randn(m, k, device=self.device).to(getattr(torch, self.dtype))
        weight = self._repacked(
            self.device, x, quant.QuantizedWeight(few._header._replace(shape=(n, k)), whole)
        )
        count = math.ceil(_COPIED_BYTES / sum(each.nbytes for each in weight.tensors))
        copies = itertools.cycle(
            [weight.with_tensors([each.clone() for each in weight.tensors]) for _ in range(count)]
        )
        multiply = operators_on(self.device).quant_matmul

        def compiled(config: Config) -> Any:
            def call(x: Any, weight: _core.RepackedWeight) -> Any:
                return multiply(x, weight, None, [*config.values()])

            call(x, weight)
            return call

        expected = (x.float() @ torch.from_numpy(few.dequantize()).to(x.device).T)[:, rows]
        calls = in_parallel(compiled, configs)
        return Contest(calls, lambda: (x, next(copies)), (x, weight), expected)

    def tolerance(self) -> float:
        return 6e-2 if self.sizes[5].startswith("float8") else super().tolerance()


def random_quant_product(seed: int) -> QuantProduct:
    """Half have the few rows of decoding."""
    generator = Random(seed)

    def size(least: int, most: int, unit: int) -> int:
        return math.ceil(least * math.pow(most / least, generator.random()) / unit) * unit

    m = generator.choice([1, 8, 16, size(17, 256, 1), size(17, 256, 1), size(256, 4096, 8)])
    while True:
        n, k = size(1024, 32768, 256), size(2048, 16384, 256)
        if n * k < 1 << 28:
            return QuantProduct("cuda", "quant", "float16", (m, n, k, *generator.choice(_FORMATS)))
