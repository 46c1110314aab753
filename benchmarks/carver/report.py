"""Judges the present model's hints by a sweep's times."""

import itertools
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np

from smalti import _core
from smalti.carver._calibration.sweep import Swept, read

DEVICES = ("cuda", "cpu")


class Score(NamedTuple):
    """The first two are times over that of the sweep's best."""

    first: float
    best_of_ten: float
    #: Microseconds, for each of the sweep's configurations.
    predicted: np.ndarray


def score(swept: Swept) -> Score:
    race, constants = swept.race(), _core.constants_of(swept.arch.machine)
    return Score(race.loss(constants), race.loss(constants, 10), race.predicted(constants) * 1e6)


def family_of(swept: Swept) -> str:
    if swept.problem.kind == "quant":
        return "the operators' low-bit product"
    if swept.problem.kind != "product":
        return f"templates on the {swept.problem.device}"
    return f"the operators' product, with a {'warm' if swept.is_warm else 'cold'} L2"


def plot(scored: list[tuple[Swept, Score]], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, len(DEVICES), figsize=(10, 4.8), layout="constrained")
    kinds = list(dict.fromkeys(swept.problem.kind for swept, _ in scored))
    for panel, device in zip(panels, DEVICES, strict=True):
        for swept, result in scored:
            if swept.problem.device != device:
                continue
            kind, first = swept.problem.kind, np.nanargmin(result.predicted)
            is_new = kind not in panel.get_legend_handles_labels()[1]
            colour = f"C{kinds.index(kind)}"
            panel.scatter(
                np.array(swept.microseconds),
                result.predicted,
                5,
                colour,
                alpha=0.5,
                lw=0,
                label=kind * is_new,
            )
            panel.scatter(
                np.array(swept.microseconds)[first],
                result.predicted[first],
                30,
                colour,
                ec="black",
                zorder=3,
            )
            panel.set_title(f"{swept.arch.name}, {swept.arch.compute_max_core} cores")
        panel.set(xscale="log", yscale="log", xlabel="measured, µs", ylabel="predicted, µs")
        panel.axline((100, 100), (200, 200), color="grey", lw=0.7)
        panel.legend(markerscale=3, title="ringed: first hint")
    figure.savefig(path, dpi=100)


def report(path: Path, picture: Path | None) -> None:
    scored = sorted(((each, score(each)) for each in read(path)), key=lambda x: family_of(x[0]))
    for family, group in itertools.groupby(scored, lambda each: family_of(each[0])):
        own = list(group)
        print(f"\n| {family} | kernels | best, µs | first | of ten | TileLang |")
        for swept, result in own if family.startswith("templates") else []:
            best, peer = min(swept.microseconds), swept.peers.get("TileLang")
            print(
                f"| {swept.problem.name} | {len(swept.configs)} | {best:.1f} | {result.first:.3f} "
                f"| {result.best_of_ten:.3f} "
                f"| {f'{peer[0] / best:.2f}, {min(peer) / best:.2f}' if peer else ''} |"
            )
        first, ten = (statistics.geometric_mean(result[i] for _, result in own) for i in (0, 1))
        errors = np.concatenate([each.predicted / swept.microseconds - 1 for swept, each in own])
        print(f"| geometric mean of {len(own)} | | | {first:.3f} | {ten:.3f} | |")
        print(f"The median error of a predicted time is {np.median(np.abs(errors)):.0%}.")
    if picture:
        plot([each for each in scored if family_of(each[0]).startswith("templates")], picture)
