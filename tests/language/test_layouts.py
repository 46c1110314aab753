"""Layouts that a program states."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import smalti
import smalti.language as T
from smalti.language._layouts import swizzled
from snippets import counting, ints, refused, run

ORDERS = {
    "transposed": (lambda i, j: [j, i], lambda x: x.T),
    "blocked": (
        lambda i, j: [i // 4, j // 8, i % 4 * 8 + j % 8],
        lambda x: x.reshape(2, 4, 2, 8).transpose(0, 2, 1, 3),
    ),
    "flat": (lambda i, j: j * 8 + i, lambda x: x.T),
}


@pytest.mark.parametrize("order", ORDERS)
def test_a_tensors_layout_moves_its_elements_and_keeps_its_edges(target, order):
    place, stored = ORDERS[order]
    x, y, edge = counting(8, 16) + 1, ints(8, 16), ints(8, 16)

    @run(x, y, edge, on=target)
    def _(X, Y, Edge):
        T.annotate_layout({Y: T.Layout(Y.shape, place)})
        tile = T.alloc_shared((8, 16), T.int32)
        T.copy(X[:7, :], Y[:7, :])
        T.copy(X[7, :], Y[7, :])
        for i, j in T.Parallel(8, 16):
            T.atomic_add(Y[i, j], X[i, j])
        T.copy(Y[5, 3], tile)
        T.copy(tile, Edge)

    assert_array_equal(y.ravel(), stored(2 * x).ravel())
    assert_array_equal(edge, np.pad(2 * x[5:, 3:], [(0, 5), (0, 3)]))


def test_a_layout_can_move_a_dynamic_axis():
    n = T.dynamic("n")

    @T.prim_func
    def store(X: T.Tensor((n, 4), T.int32), Y: T.Tensor((n, 4), T.int32)):
        with T.Kernel(4) as j:
            T.annotate_layout({Y: T.Layout(Y.shape, lambda i, j: [j, i])})
            T.copy(X[:, j], Y[:, j])

    x = counting(5, 4)
    assert_array_equal(smalti.compile(store, 1, "reference")(x).ravel(), x.T.ravel())


def test_a_layout_larger_than_its_tensor_is_refused():
    with refused("differ in size"):

        @run(ints(6))
        def _(X):
            T.annotate_layout({X: T.Layout(6, lambda i: [i % 4, i // 4])})  # <-


def test_the_layouts_of_tiles_are_taken_and_change_no_result(target):
    x, y = counting(16, 32), ints(16, 32)

    @run(x, y, on=target)
    def kernel(X, Y):
        tile = T.alloc_shared((16, 32), T.int32)
        registers = T.alloc_fragment((16, 32), T.int32)
        columns = T.Fragment((16, 32), forward_thread_fn=lambda i, j: j // 4 * 16 + i)
        T.annotate_layout({tile: T.Layout((16, 32), lambda i, j: [j, i]), registers: columns})
        T.copy(X, tile)
        T.copy(tile, registers)
        T.copy(registers, Y)

    assert_array_equal(y, x)
    assert "is not used" not in kernel.explain()


def test_a_swizzle_that_is_written_out_is_recognised():
    def traced(layout_of):
        @T.prim_func
        def main():
            with T.Kernel(1):
                tile = T.alloc_shared((64, 32), T.float16)
                T.annotate_layout({tile: layout_of(tile)})

        return main.script()

    by_hand = traced(lambda tile: lambda i, j: [i, (j // 8 ^ i // 2 % 4) * 8 + j % 8])
    assert by_hand == traced(swizzled) != traced(lambda tile: lambda i, j: [i, j])


def test_explain_names_a_layout_that_cannot_be_stated():
    @run(ints(4, 32))
    def kernel(X):
        skewed = T.alloc_fragment((4, 32), T.int32)
        layout = T.Fragment((4, 32), lambda i, j: (i * 32 + (i + j) % 32, 0))
        T.annotate_layout({skewed: layout})
        T.copy(X, skewed)

    assert "the layout given for skewed is not used" in kernel.explain()
