"""Measures and fits the estimate by which ops.matmul chooses its tiles on Hopper.

sweep   times some 17 tilings of each of many random products, on the GPU
fit     fits the estimate to those times; build anew afterwards
report  shows what the estimate's first choice among the timed tilings loses
"""

import argparse
import statistics
from pathlib import Path

import numpy as np

from benchmarks.hopper.products import random_product
from benchmarks.hopper.times import Swept, read


def report(products: list[Swept]) -> None:
    losses, ratios = [], []
    for each in products:
        time = each.time_of_first()
        losses.append(time / each.times.min())
        ratios.append(each.peer / time)
    print(f"{f'{len(products)} products':24}geometric mean  worst of 95%")
    for label, values, edge in [
        ("time over the best's", losses, 0.95),
        ("speed over cuBLAS's", ratios, 0.05),
    ]:
        mean, worst = statistics.geometric_mean(values), np.quantile(values, edge)
        print(f"{label:24}{mean:14.3f}{worst:14.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.hopper",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("command", choices=["sweep", "fit", "report"])
    parser.add_argument("--times", type=Path, default=Path(__file__).parent / "times.jsonl")
    parser.add_argument("--count", type=int, default=400, help="the products of a sweep")
    parser.add_argument("--turn", type=float, default=0.007, help="the seconds of a turn")
    options = parser.parse_args()
    # The first needs PyTorch, and the second SciPy.
    if options.command == "sweep":
        from benchmarks.hopper.sweep import sweep

        sweep([random_product(seed) for seed in range(options.count)], options.times, options.turn)
    elif options.command == "fit":
        from benchmarks.hopper.fit import fit

        fit(read(options.times))
    else:
        report(read(options.times))


if __name__ == "__main__":
    main()
