"""The benchmarks' check of results passes rounding, and stops faults."""

import json
import os
import sys

import pytest
import torch
from torch.nn import functional

from benchmarks import __main__ as command
from benchmarks import cpu_contests
from benchmarks.comparison import Contest, relative_error
from smalti import ops


def test_pooled_rows_pass_the_rounding_of_early_queries_but_not_a_lost_row():
    generator = torch.Generator().manual_seed(0)
    q, k, v, slope = torch.randn(4, 1, 2000, 8, 128, generator=generator).bfloat16()
    leaves = [each.double().requires_grad_() for each in (q, k, v)]
    exact = functional.scaled_dot_product_attention(*leaves, is_causal=True)
    expected = torch.autograd.grad(exact, leaves, slope.double())
    out, lse = ops.attention(q, k, v, True, return_lse=True)
    found = ops.attention_backward(q, k, v, out, lse, slope, True)
    assert relative_error(found, expected, pooled_rows=8) < 0.03
    found[0][0, 0, 5] = 0
    assert relative_error(found, expected, pooled_rows=8) > 0.1


def test_a_run_goes_on_after_a_wrong_result_and_then_fails(monkeypatch, tmp_path):
    ones = torch.ones(2, 4)

    def contest(factor):
        return lambda: Contest(lambda: factor * ones, {"peer": ones.clone}, ones, 1e-3)

    report = tmp_path / "report.json"
    options = ["--device=cpu", "--only=case", "--rounds=1", "--turn=0", f"--json={report}"]
    monkeypatch.setattr(sys, "argv", ["benchmarks", *options])
    monkeypatch.setattr(os, "environ", dict(os.environ))
    cases = {"bad case": contest(2), "good case": contest(1)}
    monkeypatch.setattr(cpu_contests, "cpu_contests", lambda: cases)
    with pytest.raises(SystemExit, match="bad case: the result of smalti is wrong, by 1"):
        command.main()
    written = json.loads(report.read_text())
    assert [each["name"] for each in written["results"]] == ["good case"]
    assert len(written["wrong"]) == 1
