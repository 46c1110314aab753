"""Times `quant_matmul` beside Humming (`pip install humming-kernels`), with 4-bit weights."""

import argparse
import copy
import statistics
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from humming.layer import HummingLayer

import smalti
from benchmarks.quant.gpu import L2_BYTES, activations, seconds_per_call
from benchmarks.quant.weights import DISTINCT_ROWS, GROUP, copies_for, quantized, repacked_copies
from smalti.quant import QuantizedWeight
from smalti.quant._parts import Parts

SHAPES = [(27648, 5120), (4096, 4096), (8192, 28672)]
ROWS = [1, 12, 48, 192, 768, 3072]
#: By Smalti's name for what x is rounded to, Humming's.
ACTIVATIONS = {"none": "bfloat16", "float8_e4m3fn": "float8e4m3", "int8": "int8"}
#: Of a product with the weight as it was before rounding, as a share of its norm.
MOST_ERROR = 0.15


def ratios(shape: tuple[int, int], rounded: str, rounds: int) -> Iterator[float]:
    source = torch.randn(DISTINCT_ROWS, shape[1])
    rows = np.arange(shape[0]) % DISTINCT_ROWS
    few = quantized(source, "int4")
    weight = QuantizedWeight(few._header._replace(shape=shape), Parts.of(few)[rows].weight())
    multiply = partial(smalti.ops.quant_matmul, activations=None if rounded == "none" else rounded)
    multiply(activations(1, shape[1], "bfloat16"), weight)
    ours = repacked_copies(weight, torch.bfloat16, L2_BYTES, torch.clone)

    formats = {"dtype": "int4", "group_size": GROUP}, {"dtype": ACTIVATIONS[rounded]}
    layer = HummingLayer(*shape, *formats, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_unquantized(source.cuda().bfloat16()[rows])
    layer.transform()
    theirs = [copy.deepcopy(layer) for _ in range(copies_for(weight.nbytes, L2_BYTES))]

    for count in ROWS:
        x = activations(count, shape[1], "bfloat16")
        contenders = {
            "Smalti": [partial(multiply, x, each) for each in ours],
            "Humming": [partial(each, x) for each in theirs],
        }
        expected = (x.float() @ source.cuda().T)[:, rows]
        for who, calls in contenders.items():
            if not (calls[0]().float() - expected).norm() <= MOST_ERROR * expected.norm():
                raise SystemExit(f"the result of {who} is wrong")
        own, other = (1e6 * each for each in seconds_per_call(contenders, rounds).values())
        case = f"{rounded:14}{shape[0]:6}×{shape[1]:<6}{count:5}"
        print(f"{case}{own:9.1f}{other:9.1f}{other / own:7.2f}", flush=True)
        yield other / own


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quant.versus_humming")
    parser.add_argument("--activations", nargs="*", choices=ACTIVATIONS, default=ACTIVATIONS)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    found = defaultdict(list)
    print(f"{'x is rounded to':16}{'weight':12}{'rows':4}{'µs':>9}{'Humming':>9}{'ratio':>7}")
    for rounded in arguments.activations:
        for shape in SHAPES:
            found[rounded] += ratios(shape, rounded, arguments.rounds)
    for rounded, each in found.items():
        print(f"{rounded}: {statistics.geometric_mean(each):.2f}, lowest {min(each):.2f}")


if __name__ == "__main__":
    main()
