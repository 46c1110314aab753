"""The comparison with TileLang goes on past a case that fails, and counts none that differs."""

import os
import time

import numpy as np
import pytest
import torch

from benchmarks.libraries import __main__ as command
from benchmarks.libraries.cases import Case
from benchmarks.libraries.measuring import Prepared, Sample, disagreement, sample
from benchmarks.libraries.workers import Workers

NAMES = ["first", "raises", "crashes", "differs", "spoils", "hangs", "last"]


class Scripted:
    """Each case does what its name says, under Smalti."""

    def __init__(self, compiler):
        self._is_ours, self._is_spoiled = compiler == "smalti", False

    def prepare(self, number):
        name = NAMES[number] if self._is_ours else ""
        self._is_spoiled = name == "spoils"
        if name in ("raises", "spoils"):
            raise ValueError(name)
        if name == "crashes":
            os._exit(1)
        while name == "hangs":
            time.sleep(1)
        samples = [Sample(np.arange(8.0) + (name == "differs"), is_exact=True)]
        return Prepared(1.0, (samples, samples))

    def time(self, number):
        return 10.0 if self._is_ours else 10.0 * (number + 1)

    def is_usable(self):
        return not self._is_spoiled


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_each_fault_is_reported_and_the_other_cases_are_timed(tmp_path):
    cases = [Case("Library", "family", name, list) for name in NAMES]
    with Workers(Scripted, {"smalti": 1, "tilelang": 2}, 4, tmp_path / "log") as workers:
        rows = list(command.measure(cases, workers, time.monotonic(), 100))
    assert [row.fault for row in rows] == [
        None,
        "smalti failed: ValueError: raises",
        "smalti failed: the process crashed",
        "results differ: 100.0% of a tensor's elements",
        "smalti failed: ValueError: spoils",
        "smalti failed: out of time",
        None,
    ]
    assert f"| both | 2 | {7**0.5:.2f} | 1.00 | 7.00 |" in command.summary(rows)


def test_results_may_round_otherwise_and_differ_where_tilelangs_own_do():
    def prepared(*runs):
        return Prepared(0, tuple([sample(each)] for each in runs))

    exact = torch.randn(300, 100, generator=torch.Generator().manual_seed(0))
    padded, lost = exact.clone(), exact.clone()
    padded[:, 90:], lost[:30] = 1e9, 0
    assert disagreement(prepared(exact.bfloat16(), exact.bfloat16()), prepared(exact, exact)) == 0
    assert disagreement(prepared(padded, padded), prepared(exact, padded)) == 0
    assert 0.08 < disagreement(prepared(exact, lost), prepared(exact, exact)) < 0.12
