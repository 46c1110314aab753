"""An unusual argument gives the right result, or an ArgumentError that names it."""

import functools

import numpy as np
import pytest

import smalti
import smalti.language as T


@functools.cache
def doubler(target, strided):
    rows, columns = T.dynamic("rows"), T.dynamic("columns")
    kind = T.Tensor((rows, 64), T.float16)
    if strided:
        kind = T.StridedTensor((rows, columns), (T.dynamic("down"), T.dynamic("across")), T.float16)

    @T.prim_func
    def double(source: kind, result: T.Tensor((rows, 64), T.float16)):
        with T.Kernel(T.ceildiv(rows, 64)) as bx:
            tile = T.alloc_shared((32, 64), T.float16)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(source[bx * 64 + k * 32, 0], tile)
                for i, j in T.Parallel(32, 64):
                    result[bx * 64 + k * 32 + i, j] = tile[i, j] * 2

    return smalti.compile(double, target=target)


def numbered(*shape):
    return (np.arange(np.prod(shape)) % 1021).reshape(shape).astype(np.float16)


VIEWS = {
    "transposed": lambda: numbered(64, 64).T,
    "sliced": lambda: numbered(70, 80)[:, 8:72],
    "every other row": lambda: numbered(140, 64)[::2],
    "every other column": lambda: numbered(70, 128)[:, ::2],
    "off alignment": lambda: numbered(70 * 64 + 1)[1:].reshape(70, 64),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_read_correctly_or_refused_by_name(target, view):
    source = VIEWS[view]()
    result = np.zeros(source.shape, np.float16)
    try:
        target.call(doubler(target, False), source, result)
    except smalti.ArgumentError as error:
        assert "source" in str(error)
        assert not result.any()
    else:
        np.testing.assert_array_equal(result, 2 * source)


@pytest.mark.parametrize("view", [name for name in VIEWS if name != "off alignment"])
def test_declared_strides_are_honoured(target, view):
    source = VIEWS[view]()
    result = np.zeros(source.shape, np.float16)
    target.call(doubler(target, True), source, result)
    np.testing.assert_array_equal(result, 2 * source)


@pytest.mark.parametrize(
    "result",
    [
        np.zeros((8, 64), np.float32),
        np.zeros((8, 63), np.float16),
        np.zeros((9, 64), np.float16),
        np.zeros(8 * 64, np.float16),
        None,
        3,
    ],
    ids=["type", "size", "dynamic size", "rank", "nothing", "number"],
)
def test_a_wrong_type_or_shape_is_refused_by_name(target, result):
    with pytest.raises(smalti.ArgumentError, match="result"):
        target.call(doubler(target, False), numbered(8, 64), result)


def test_a_host_tensor_is_refused_by_name_on_a_gpu(gpu_target):
    with pytest.raises(smalti.ArgumentError, match="source"):
        doubler(gpu_target, False)(numbered(8, 64), numbered(8, 64))


def test_an_empty_grid_touches_nothing(target):
    result = np.zeros((4, 64), np.float16)
    target.call(doubler(target, False), numbered(4, 64)[2:2], result[2:2])
    assert not result.any()


def test_a_product_over_an_empty_axis_is_zero(target):
    K = T.dynamic("K")

    @T.prim_func
    def product(A: T.Tensor((K, 64), T.float16), C: T.Tensor((64, 64), T.float32)):
        with T.Kernel(1):
            a = T.alloc_shared((32, 64), T.float16)
            c = T.alloc_fragment((64, 64), T.float32)
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, 32), num_stages=2):
                T.copy(A[k * 32, 0], a)
                T.gemm(a, a, c, transpose_A=True)
            T.copy(c, C)

    c = np.ones((64, 64), np.float32)
    target.run(product, np.zeros((0, 64), np.float16), c)
    assert not c.any()
