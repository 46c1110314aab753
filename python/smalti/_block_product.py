"""The low-bit product as a part of a kernel of one's own."""

from __future__ import annotations

import functools
import operator
from typing import Any

from smalti import _core
from smalti._errors import ArgumentError, refusal
from smalti._frameworks import is_torch_tensor, numpy_type, torch_type
from smalti._operator_calls import operators_for, repacked_weight
from smalti.language._buffers import Buffer, buffer_of
from smalti.language._functions import Parameters
from smalti.language._trace import builder
from smalti.language._values import Value, nodes_of
from smalti.quant import QuantizedWeight

#: The rows of a weight in one piece.
PIECE = 16
_MOST_ROWS = 8
_MOST_PIECES = 16


class Sums:
    """`sums[row, piece, i]` is that row of x times row `i` of that piece, in float32."""

    def __init__(self, tile: Buffer, rows: int, slices: int) -> None:
        self._tile, self._rows, self._slices = tile, rows, slices

    def __getitem__(self, index: tuple[Any, Any, Any]) -> Value:
        row, piece, i = index
        parts = [self._tile[n * self._rows + row, piece * PIECE + i] for n in range(self._slices)]
        total: Value = functools.reduce(operator.add, parts)
        return total


class TracedWeight:
    """What a parameter that is annotated with a BlockProduct stands for."""

    def __init__(self, product: BlockProduct) -> None:
        experts, rows, columns = (1, *product._shape)[-3:]
        self._product, self._per_expert = product, -(-rows // PIECE)
        self._program = _core.ResidentProduct(
            builder(), product._kind, product._tiles, experts * self._per_expert, columns
        )
        self._holds_rows = False

    def hold(self, x: Any) -> None:
        """Keeps the rows to multiply: a tensor or a tile of (rows, columns)."""
        product, source = self._product, buffer_of(x, "hold")
        shape = product.rows, product._shape[-1]
        if not all(isinstance(each, int) for each in source.shape) or tuple(source.shape) != shape:
            raise refusal(f"hold takes a tensor or a tile of {shape}")
        if builder().threads != (0, product.threads):
            raise refusal(
                f"this product needs all of a block of {product.threads} threads",
                "Give T.Kernel `threads=product.threads`.",
            )
        self._program.hold(builder(), source._handle)
        self._holds_rows = True

    def multiply(self, *pieces: Any) -> Sums:
        """A piece is the number of 16 rows of the weight, or with experts (expert, number)."""
        product, has_experts = self._product, len(self._product._shape) == 3
        if not self._holds_rows:
            raise refusal("there are no rows to multiply", "Call `hold` first.")
        if len(pieces) != product.pieces or any(
            isinstance(each, tuple) != has_experts for each in pieces
        ):
            form = "(expert, number)" if has_experts else "a number"
            raise refusal(f"multiply takes {product.pieces} pieces, each of which is {form}")
        units = [each[0] * self._per_expert + each[1] if has_experts else each for each in pieces]
        tile = self._program.multiply(builder(), nodes_of(units))
        return Sums(Buffer(tile), product.rows, product._tiles[1])


class BlockProduct(Parameters):
    """`x @ w.T` for up to 8 rows of x, inside a GPU's kernel, so many `pieces` of `w` at a time.

    `x` is an example. The blocks share `turns` multiplications, by default those of all of `w`.
    docs/quant.md shows the use.
    """

    __module__ = "smalti.ops"

    def __init__(self, w: Any, x: Any, pieces: int = 1, turns: int | None = None) -> None:
        if not 1 <= pieces <= _MOST_PIECES or len(x.shape) != 2 or not 1 <= len(x) <= _MOST_ROWS:
            raise ArgumentError(
                f"BlockProduct takes 1 to {_MOST_PIECES} pieces, and x of 1 to {_MOST_ROWS} rows"
            )
        target = operators_for(x).target
        if not target.name.startswith(("cuda", "emulator")):
            raise ArgumentError("BlockProduct is for a GPU or the emulator: use quant_matmul")
        self._empty = x[:0].clone() if is_torch_tensor(x) else x[:0].copy()
        repacked = self._repacked(w)
        self._kind, self._shape = repacked.kind, tuple(repacked.shape)
        if repacked.needs_preparing or x.shape[1] != self._shape[-1]:
            raise ArgumentError(
                "BlockProduct needs a weight with x's columns, in their own order: use quant_matmul"
            )
        self.rows, self.pieces = len(x), pieces
        self.turns = turns or -(-self._shape[-2] // (PIECE * pieces))
        each = -(-self.turns // target.machine.cores)
        #: The fewest that take no longer than one on each multiprocessor would.
        self.blocks = -(-self.turns // each)
        sizes = self.rows, self._shape[-1], pieces
        tiles = _core.ResidentProduct.tiles_for(target, self._kind, sizes)
        if tiles is None:
            raise ArgumentError(
                f"{self.rows} rows of {x.shape[1]} do not fit shared memory: use quant_matmul"
            )
        self._tiles = tiles
        self.threads = 32 * pieces * tiles[1]

    def arguments(self, w: Any) -> list[Any]:
        """What a call passes for the parameter. Any weight of the same format and shape serves."""
        repacked = self._repacked(w)
        if (repacked.kind.code, tuple(repacked.shape)) != self._key[:2] or repacked.needs_preparing:
            raise ArgumentError("the weight has another format or shape than the BlockProduct's")
        type_of = torch_type if is_torch_tensor(self._empty) else numpy_type
        pairs = zip(repacked.tensors, repacked.forms, strict=True)
        return [each.view(type_of(dtype)).reshape(shape) for each, (shape, dtype) in pairs]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BlockProduct) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key[1:])

    @property
    def _key(self) -> tuple[Any, ...]:
        return self._kind.code, self._shape, self.turns, tuple(self._tiles)

    def _repacked(self, w: Any) -> _core.RepackedWeight:
        if isinstance(w, _core.RepackedWeight):
            return w
        has_experts = isinstance(w, QuantizedWeight) and len(w.shape) == 3
        return repacked_weight(operators_for(self._empty), self._empty, w, None, has_experts)

    def _declare(self) -> tuple[TracedWeight, list[Buffer]]:
        traced = TracedWeight(self)
        return traced, [Buffer(each) for each in traced._program.parameters]
