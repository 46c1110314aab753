"""Imports tl.dot."""

from __future__ import annotations

import math

from smalti._triton._expressions import expression, integer
from smalti._triton._integers import operate
from smalti._triton._reductions import reduced
from smalti._triton._state import ImportState
from smalti._triton._symbols import INDEX, Symbol, Variable, cast, make, validity
from smalti._triton._tiles import WrapMattersError, require_valid, whole
from smalti._triton._ttir import Operation
from smalti._triton._values import Value, long_axes, reshaped


def dot(importer: ImportState, operation: Operation, args: list[Value]) -> list[Value]:
    shape = args[2].shape
    count = math.prod(shape[:-2])
    a, b, c = (reshaped(arg, (count, *arg.shape[-2:])) for arg in args)
    if 1 in (*a.shape[1:], b.shape[2]):
        result = _sum_of_products(importer, operation.label, a, b, c)
    elif count > 1:
        result = _batch(importer, operation.label, a, b, c)
    else:
        matrices = (reshaped(each, each.shape[1:]) for each in (a, b, c))
        held = importer.accumulators.get(operation.results[0])
        result = _gemm(importer, operation.label, held, *matrices)
    return [reshaped(result, shape)]


def _gemm(
    importer: ImportState, name: str, held: Symbol | None, a: Value, b: Value, c: Value
) -> Value:
    """`held` is a tile that the sum may overwrite."""
    tiles = importer.tiles
    rows, columns = long_axes(c.shape)
    left = tiles.in_tile("left", a, "fragment", any_order=True)
    right = tiles.in_tile("right", b, "shared", any_order=True)
    if held is None or any(
        leaf.data is held.data and leaf.args != (rows, columns) for leaf in c.symbol.leaves
    ):
        held = tiles.allocate(name, c.dtype, "fragment", (rows, columns))
    sums = Symbol("element", c.dtype, (rows, columns), held.data)
    clear = c.symbol.op == "constant" and c.symbol.data == 0
    if not clear:
        tiles.assign(sums, c.typed())
    for operand, kept in ((left, rows), (right, columns)):
        if any(condition.axes != [kept] for condition in validity(operand)):
            raise WrapMattersError
        tiles.note_validity(sums, validity(operand))
    importer.builder.gemm(
        whole(left),
        whole(right),
        whole(sums),
        left.args[0].data[0] == 1,
        right.args[0].data[0] == 1,
        integer("bool", clear),
        "FullRow" if "tt.reduce" in importer.flow.names else "Square",
        False,
        None,
        False,
    )
    return Value(sums, c.shape, c.dtype)


def _batch(importer: ImportState, name: str, a: Value, b: Value, c: Value) -> Value:
    """One product after another."""
    require_valid(a.symbol, b.symbol, c.symbol)
    builder, tiles = importer.builder, importer.tiles
    result = Value(tiles.allocate(name, c.dtype, "shared", long_axes(c.shape)), c.shape, c.dtype)
    zero, count, one = (integer("int32", each) for each in (0, c.shape[0], 1))
    counter = builder.begin_loop("matrix", zero, count, one, "serial", 0)
    index = Symbol("variable", INDEX, data=Variable(counter, (0, c.shape[0] - 1)))
    target, *operands = (
        reshaped(each.along(0, 1, lambda _: index), each.shape[1:]) for each in (result, a, b, c)
    )
    sums = _gemm(importer, name, None, *operands)
    with tiles.each(long_axes(sums.shape)) as places:
        builder.store(expression(target.symbol, places), expression(sums.symbol, places))
    builder.end()
    return result


def _sum_of_products(importer: ImportState, name: str, a: Value, b: Value, c: Value) -> Value:
    """For a product with a side of 1, which is no larger than its other operand."""
    (count, rows, depth), columns, dtype = a.shape, b.shape[2], c.dtype

    def combine(op: str, shape: tuple[int, ...], *args: Symbol) -> Value:
        values = [Value(cast(dtype, arg), shape, dtype) for arg in args]
        symbol = (
            make(op, dtype, tuple(value.symbol for value in values))
            if "float" in dtype
            else operate(f"arith.{op}i", values)
        )
        return Value(symbol, shape, dtype)

    left, right = reshaped(a, (count, rows, depth, 1)), reshaped(b, (count, 1, depth, columns))
    products = combine("mul", (count, rows, depth, columns), left.symbol, right.symbol)
    sums = reduced(importer, name, "add", products, 2)
    return combine("add", c.shape, sums.symbol, c.symbol)
