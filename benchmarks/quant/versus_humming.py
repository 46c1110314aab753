"""Low-bit products, experts and block scales beside Humming (`pip install humming-kernels`)."""

import argparse
import copy
import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

import smalti
from benchmarks.model_contests import SCALED_SHAPES, with_blocks
from benchmarks.quant.gpu import CALLS, L2_BYTES, activations, seconds_per_call
from benchmarks.quant.weights import DISTINCT_ROWS, GROUP, Calls, copies_for, repacked_copies
from smalti.quant import QuantizedWeight
from smalti.quant._parts import Parts

SHAPES = [(27648, 5120), (4096, 4096), (8192, 28672)]
ROWS = [1, 12, 48, 192, 768, 3072]
#: By Smalti's name for what x is rounded to, Humming's.
ACTIVATIONS = {None: "bfloat16", "float8_e4m3fn": "float8e4m3", "int8": "int8"}
#: The experts that a token chooses, and the weight's shape.
MIXTURES = [(2, 8, 14336, 4096), (8, 128, 1536, 2048), (8, 128, 2048, 768), (8, 256, 512, 7168)]
TOKENS = [1, 8, 64, 512, 4096]
FORMATS: dict[str, dict[str, Any]] = {
    "int4": {"dtype": "int4", "group_size": GROUP},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}
#: Of a product with the weight as it was before rounding, as a share of its norm.
MOST_ERROR = 0.15
#: The same for experts, which may be mxfp4.
MOST_EXPERT_ERROR = 0.17


class Case(NamedTuple):
    name: str
    contenders: dict[str, Calls]


def checked(name: str, expected: torch.Tensor, most: float, **contenders: Calls) -> Case:
    for who, calls in contenders.items():
        if not (calls[0]().float() - expected).norm() <= most * expected.norm():
            raise SystemExit(f"{name}: the result of {who} is wrong")
    return Case(name, contenders)


def chosen_by_humming(layer: HummingLayer, rows: int, form: str) -> dict[str, Any]:
    """Its own choice of kernel for these rows. Left alone, it compiles those for all others too."""
    ranges = get_heuristics_config(layer.humming_config, gemm_type=form)
    own = next(config for low, high, config in ranges if low < rows <= high)
    return {"compute_config": {"gemm_type": form}, "tuning_config": own}


class Weights:
    """The same few random rows again and again, as each library quantises them."""

    def __init__(self, shape: tuple[int, ...], kind: str, rounded: str | None = None) -> None:
        *experts, n, k = shape
        self.source = torch.randn(DISTINCT_ROWS, k, device="cuda")
        self.rows = np.arange(np.prod(shape[:-1])).reshape(shape[:-1]) % DISTINCT_ROWS
        few = smalti.quant.quantize(self.source.cpu(), kind, FORMATS[kind]["group_size"])
        codes = Parts.of(few)[self.rows.ravel()].weight(*experts)
        self.ours = QuantizedWeight(few._header._replace(shape=shape), codes)
        layer = HummingLayer(
            *(n, k, dict(FORMATS[kind]), {"dtype": ACTIVATIONS[rounded]}),
            num_experts=experts[0] if experts else None,
            torch_dtype=torch.bfloat16,
        ).cuda()
        layer.load_from_unquantized(self.source.bfloat16()[torch.from_numpy(self.rows)])
        layer.transform()
        self.theirs = [copy.deepcopy(layer) for _ in range(copies_for(self.ours.nbytes, L2_BYTES))]

    def our_copies(self, first_call: Callable[[QuantizedWeight], Any]) -> list[QuantizedWeight]:
        first_call(self.ours)
        return repacked_copies(self.ours, torch.bfloat16, L2_BYTES, torch.clone)


def products(shape: tuple[int, int], rounded: str | None) -> Iterator[Case]:
    weights = Weights(shape, "int4", rounded)
    multiply = partial(smalti.ops.quant_matmul, activations=rounded)
    ours = weights.our_copies(partial(multiply, activations(1, shape[1], "bfloat16")))
    for count in ROWS:
        x = activations(count, shape[1], "bfloat16")
        options = chosen_by_humming(weights.theirs[0], count, "dense")
        yield checked(
            f"{count} rows",
            (x.float() @ weights.source.T)[:, weights.rows],
            MOST_ERROR,
            Smalti=[partial(multiply, x, each) for each in ours],
            Humming=[partial(each, x, **options) for each in weights.theirs],
        )


def routed(tokens: int, chosen: int, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each expert's rows: as Smalti takes them, and as the borders that Humming takes."""
    choices = torch.randn(tokens, experts, device="cuda").topk(chosen).indices
    counts = choices.ravel().bincount(minlength=experts)
    return counts.int(), torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def experts(mixture: tuple[int, ...], kind: str) -> Iterator[Case]:
    """The rows are sorted by expert already. Each call has its own choice of experts."""
    chosen, count, _, k = mixture
    weights = Weights(mixture[1:], kind)
    multiply = smalti.ops.grouped_matmul
    row, one = activations(1, k, "bfloat16"), routed(1, 1, count)[0]
    ours = weights.our_copies(lambda weight: multiply(row, weight, one))
    for tokens in TOKENS:
        x = activations(tokens * chosen, k, "bfloat16")
        counts, borders = zip(*(routed(tokens, chosen, count) for _ in range(CALLS)), strict=True)
        columns = torch.from_numpy(weights.rows).cuda().repeat_interleave(counts[0], dim=0)
        options = chosen_by_humming(weights.theirs[0], len(x), "grouped_contiguous")
        theirs = zip(itertools.cycle(weights.theirs), borders)
        yield checked(
            f"{tokens} tokens",
            (x.float() @ weights.source.T).gather(1, columns),
            MOST_EXPERT_ERROR,
            Smalti=[partial(multiply, x, *each) for each in zip(itertools.cycle(ours), counts)],
            Humming=[partial(each, x, expert_layout=own, **options) for each, own in theirs],
        )


def block_scales(shape: tuple[int, ...]) -> Iterator[Case]:
    """Of ([experts], rows, n, k) in float8, with scales for each 1×128 and 128×128."""
    *count, m, n, k = shape
    x = activations(m, k, "float8_e4m3fn")
    w = torch.randn(*count, n, k, device="cuda", dtype=torch.bfloat16).to(x.dtype)
    (of_x, left), (of_w, right) = with_blocks(x, 1), with_blocks(w, 128)
    blocks = {"dtype": "float8e4m3", "group_size": 128}
    layer = HummingLayer(
        *(n, k, {**blocks, "group_size_n": 128}, blocks),
        pad_n_to_multiple=128,
        num_experts=count[0] if count else None,
        torch_dtype=torch.bfloat16,
    ).cuda()
    layer.load_from_tensors({"weight": w.view(torch.int32), "weight_scale": of_w})
    layer.transform()
    options = chosen_by_humming(layer, m, "grouped_contiguous" if count else "dense")
    if count:
        counts, options["expert_layout"] = routed(m, 1, *count)
        pairs = zip(left.split(counts.tolist()), right, strict=True)
        expected = torch.cat([rows @ own.T for rows, own in pairs])
        ours = partial(smalti.ops.grouped_matmul, x, counts=counts)
    else:
        expected, ours = left @ right.T, partial(smalti.ops.matmul, x)
    copies = range(copies_for(w.nbytes, L2_BYTES))
    yield checked(
        "",
        expected,
        MOST_ERROR,
        Smalti=[partial(ours, w.clone().mT, a_scale=of_x, b_scale=of_w.mT) for _ in copies],
        Humming=[partial(copy.deepcopy(layer), x, input_scale=of_x, **options) for _ in copies],
    )


def groups() -> dict[str, Callable[[], Iterator[Case]]]:
    """By name: the kind, a colon, and the shape."""
    found = {}

    def add(kind: str, shape: tuple[int, ...], make: Any, *arguments: Any) -> None:
        found[f"{kind}: {'x'.join(map(str, shape))}"] = partial(make, shape, *arguments)

    for rounded, shape in itertools.product(ACTIVATIONS, SHAPES):
        add(f"int4 by {rounded or 'bfloat16'}", shape, products, rounded)
    for kind, mixture in itertools.product(FORMATS, MIXTURES):
        add(f"experts, {kind}", mixture, experts, kind)
    for shape in [*SCALED_SHAPES, (8, 8192, 7168, 4096), (32, 256, 4096, 2048)]:
        add("block scales", shape, block_scales)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quant.versus_humming")
    parser.add_argument("--only", default="", metavar="REGEX", help="the comparisons to run")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    ratios = defaultdict(list)
    print(f"{'':60}{'µs':>9}{'Humming':>9}{'ratio':>7}")
    for group, cases in groups().items():
        for case in cases() if re.search(arguments.only, group) else ():
            own, other = seconds_per_call(case.contenders, arguments.rounds).values()
            label = f"{group} {case.name}"
            print(f"{label:60}{own * 1e6:9.1f}{other * 1e6:9.1f}{other / own:7.2f}", flush=True)
            ratios[group.partition(":")[0]].append(other / own)
    for kind, each in ratios.items():
        print(f"{kind}: {statistics.geometric_mean(each):.2f}, lowest {min(each):.2f}")


if __name__ == "__main__":
    main()
