"""Edge tiles, parts of tiles, and regions that reach too far."""

import inspect

import numpy as np
import pytest

import smalti
import smalti.language as T


def numbered(*shape, dtype=np.float16):
    return (np.arange(np.prod(shape)) % 2039 + 1).reshape(shape).astype(dtype)


@pytest.mark.parametrize("columns", [60, 56, 57])
@pytest.mark.parametrize("safe", [None, -5])
@pytest.mark.parametrize("scope", ["shared", "local.fragment"])
def test_an_edge_tile_holds_the_safe_value_outside_the_tensor(target, columns, safe, scope):
    @T.prim_func
    def pad(A: T.Tensor((2, 60, columns), T.float16), B: T.Tensor((2, 64, 64), T.float16)):
        with T.Kernel(1):
            tile = T.alloc_buffer((64, 64), T.float16, scope)
            if safe is not None:
                T.annotate_safe_value({A: safe})
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[k, 0, 0], tile)
                T.copy(tile, B[k, 0, 0])

    a, b = numbered(2, 60, columns), numbered(2, 64, 64)
    target.run(pad, a, b)
    padding = [(0, 0), (0, 4), (0, 64 - columns)]
    np.testing.assert_array_equal(b, np.pad(a, padding, constant_values=safe or 0))


@pytest.mark.parametrize("shift", [0, 8, 3])
@pytest.mark.parametrize("scope", ["shared", "local.fragment"])
def test_stores_outside_a_tensor_are_dropped(target, shift, scope):
    @T.prim_func
    def crop(
        A: T.Tensor((64, 64), T.float16),
        B: T.StridedTensor((50, 52), (80, 1), T.float16),
        back: T.int32,
    ):
        with T.Kernel(1):
            tile = T.alloc_buffer((64, 64), T.float16, scope)
            T.copy(A, tile)
            T.copy(tile, B[-back, -back])

    a, surroundings = numbered(64, 64), np.zeros((96, 80), np.float16)
    target.run(crop, a, surroundings[16:66, 8:60], shift)
    expected = np.zeros_like(surroundings)
    expected[16:66, 8:60] = a[shift : shift + 50, shift : shift + 52]
    np.testing.assert_array_equal(surroundings, expected)


@pytest.mark.parametrize("atomic", [False, True])
def test_a_product_may_be_stored_before_the_start_of_a_tensor(target, atomic):
    @T.prim_func
    def shifted(A: T.Tensor((64, 64), T.float16), C: T.Tensor((64, 64), T.float32), back: T.int32):
        with T.Kernel(1):
            a = T.alloc_shared((64, 64), T.float16)
            c = T.alloc_fragment((64, 64), T.float32)
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            if atomic:
                T.atomic_add(C[-back, back * -8], c)
            else:
                T.copy(c, C[-back, back * -8])

    a, c = numbered(64, 64) % 7, np.zeros((64, 64), np.float32)
    target.run(shifted, a, c, 3)
    product = a.astype(np.float64) @ a.astype(np.float64)
    np.testing.assert_array_equal(c, np.pad(product[3:, 24:], [(0, 3), (0, 24)]))


@pytest.mark.parametrize("stages", [0, 2])
@pytest.mark.parametrize(("pitch", "first"), [(72, 0), (72, 8), (128, 64), (67, 3)])
def test_rows_of_a_sub_region_land_at_the_tiles_pitch(target, stages, pitch, first):
    @T.prim_func
    def inset(
        A: T.Tensor((3, 64, 64), T.float16),
        Whole: T.Tensor((3, 64, pitch), T.float16),
        Part: T.Tensor((3, 64, 64), T.float16),
    ):
        with T.Kernel(1):
            tile = T.alloc_shared((64, pitch), T.float16)
            T.fill(tile, -1)
            for k in T.Pipelined(3, num_stages=stages):
                T.copy(A[k, :, :], tile[:, first : first + 64])
                T.copy(tile, Whole[k, :, :])
                T.copy(tile[:, first : first + 64], Part[k, :, :])

    a, whole, part = numbered(3, 64, 64), numbered(3, 64, pitch), np.zeros((3, 64, 64), np.float16)
    target.run(inset, a, whole, part)
    padding = [(0, 0), (0, 0), (first, pitch - 64 - first)]
    np.testing.assert_array_equal(whole, np.pad(a, padding, constant_values=-1))
    np.testing.assert_array_equal(part, a)


@pytest.mark.parametrize("first", [0, 8])
def test_a_pipelined_product_reads_sub_regions_at_their_pitch(target, first):
    @T.prim_func
    def product(A: T.Tensor((64, 192), T.float16), C: T.Tensor((64, 64), T.float32)):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 72), T.float16)
            c = T.alloc_fragment((64, 64), T.float32)
            T.clear(c)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[:, k * 64 : k * 64 + 64], tile[:, first : first + 64])
                T.gemm(
                    tile[:, first : first + 64], tile[:, first : first + 64], c, transpose_B=True
                )
            T.copy(c, C)

    a, c = numbered(64, 192) % 7, np.zeros((64, 64), np.float32)
    target.run(product, a, c)
    np.testing.assert_array_equal(c, a.astype(np.float64) @ a.T.astype(np.float64))


@pytest.mark.parametrize("scope", ["shared", "local.fragment", "local"])
@pytest.mark.parametrize("use", ["fill", "source", "destination"])
def test_a_region_past_the_end_of_a_tile_is_an_error_at_its_line(target, scope, use):
    def overrun(A: T.Tensor((16,), T.float32)):
        with T.Kernel(1):
            tile = T.alloc_buffer((8,), T.float32, scope)
            T.clear(tile)
            if use == "fill":
                T.fill(tile[6:12], 7)  # fill
            elif use == "source":
                T.copy(tile[6:12], A[0:6])  # source
            else:
                T.copy(A[0:6], tile[6:12])  # destination

    with pytest.raises(smalti.CompileError) as caught:
        smalti.compile(T.prim_func(overrun), target=target)
    lines, first = inspect.getsourcelines(overrun)
    assert lines[caught.value.line - first].endswith(f"# {use}\n")
