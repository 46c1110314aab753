"""The fit of Hopper's estimate stays in step with the estimate, and with its stored times."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

from benchmarks import hopper
from benchmarks.constants import constants_in
from benchmarks.hopper.products import candidates
from benchmarks.hopper.times import read

SWEPT = read(Path(hopper.__file__).parent / "times.jsonl")


def test_the_fit_finds_the_constants_that_made_the_times():
    fit = pytest.importorskip("benchmarks.hopper.fit", reason="it needs SciPy")
    names, true = zip(*constants_in(fit.HEADER.read_text()), strict=True)
    made = []
    for each in SWEPT[:80]:
        cycles = each.product.model().cycles(each.tilings)
        assert cycles == each.product.model().cycles(each.tilings, true)
        times = np.array(cycles) / fit.CYCLES_IN_MICROSECOND
        made.append(dataclasses.replace(each, times=times))
    wrong = names.index("product_slowdown")
    start = np.array(true)
    start[wrong] *= 1.3
    assert fit.fitted(made, start)[wrong] == pytest.approx(true[wrong], rel=0.05)


def test_the_estimate_ranks_the_stored_times():
    losses = [each.time_of_first() / each.times.min() for each in SWEPT]
    assert np.mean(losses) < 1.04


def test_a_sweep_times_the_chosen_tiling_first_among_several():
    for each in SWEPT[:20]:
        found = candidates(each.product)
        assert list(found[0]) == each.product.model().chosen()
        assert len(set(found)) == len(found) > 4
