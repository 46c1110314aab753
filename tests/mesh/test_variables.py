"""A mesh follows indices that a kernel keeps in variables."""

import itertools

import numpy as np
import pytest
import torch

import smalti
import smalti.language as T
from mesh_kernels import CHIPS, INDICES, arguments, searched_experts

PAGES = np.arange(8 * 32 * 32, dtype=np.float32).reshape(8, 32, 32)


def run(func: T.PrimFunc, choices: list[int]) -> np.ndarray:
    out = np.zeros((4, 32, 32), np.float32)
    smalti.mesh.plan(func, "wormhole")[0].simulate(PAGES, np.array(choices, np.int32), out)
    return out


@pytest.mark.parametrize("chip", CHIPS)
def test_a_block_searches_for_its_expert(chip: str) -> None:
    for plan in smalti.mesh.plan(searched_experts, chip, topk=5):
        x, w, *_, out = tensors = arguments(searched_experts)
        plan.simulate(*tensors)
        for expert, (first, end) in enumerate(itertools.pairwise(INDICES["Offsets"])):
            expected = x[first:end].float() @ w[expert].float()
            torch.testing.assert_close(out[first:end].float(), expected, atol=1e-2, rtol=1e-2)
        assert out[149].isnan().all()


def test_branches_choose_an_index_and_keep_its_earlier_value() -> None:
    @T.prim_func
    def main(
        X: T.Tensor((8, 32, 32), T.float32),
        Choices: T.Tensor((4,), T.int32),
        Out: T.Tensor((4, 32, 32), T.float32),
    ):
        with T.Kernel(4) as block:
            first = T.alloc_var(T.int32, Choices[block])
            second = T.alloc_var(T.int32, 7)
            if first > 4:
                second = first - 5
                first = 1
            elif first == 0:
                first = second - block
            for i, j in T.Parallel(32, 32):
                Out[block, i, j] = X[first, i, j] * 2 - X[second, i, j]

    expected = PAGES[[1, 6, 3, 1]] * 2 - PAGES[[1, 7, 7, 0]]
    np.testing.assert_array_equal(run(main, [6, 0, 3, 5]), expected)


def test_a_loop_sets_an_index_in_each_trip_and_carries_a_count() -> None:
    @T.prim_func
    def main(
        X: T.Tensor((8, 32, 32), T.float32),
        Choices: T.Tensor((4,), T.int32),
        Out: T.Tensor((4, 32, 32), T.float32),
    ):
        with T.Kernel(1):
            page = T.alloc_var(T.int32)
            total = T.alloc_var(T.int32)
            for n in T.serial(4):
                page = Choices[n]
                total += page
                for i, j in T.Parallel(32, 32):
                    Out[n, i, j] = X[page, i, j] + total

    choices = [6, 0, 3, 5]
    expected = PAGES[choices] + np.cumsum(choices)[:, None, None]
    np.testing.assert_array_equal(run(main, choices), expected)


def test_an_index_that_a_loop_of_transfers_carries_is_refused() -> None:
    @T.prim_func
    def main(
        X: T.Tensor((8, 32, 32), T.float32),
        Choices: T.Tensor((4,), T.int32),
        Out: T.Tensor((4, 32, 32), T.float32),
    ):
        with T.Kernel(1):
            page = T.alloc_var(T.int32)
            for n in T.serial(4):
                for i, j in T.Parallel(32, 32):
                    Out[n, i, j] = X[page, i, j]
                page = Choices[page]

    with pytest.raises(smalti.CompileError, match=r"(?s)access to X.*A variable may hold it"):
        smalti.mesh.plan(main, "wormhole")
