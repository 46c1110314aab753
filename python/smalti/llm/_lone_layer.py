"""A layer's step for one token on a GPU, in the kernels of `_kernels.lone`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from smalti._block_product import PIECE, BlockProduct
from smalti._errors import ArgumentError
from smalti.llm._device import Device
from smalti.llm._feedforward import Experts
from smalti.llm._kernels import lone
from smalti.llm._kernels.rows import NormKind
from smalti.llm._layer import Layer
from smalti.llm._projection import Packed, Product


class _Fused(NamedTuple):
    product: BlockProduct
    kernel: Callable[..., Any]

    def __call__(self, before: tuple[Any, ...], weight: Product, *after: Any) -> Any:
        return self.kernel(*before, *self.product.arguments(_codes_of(weight)), *after)

    def plainly(self, x: Any, weight: Product, *after: Any) -> Any:
        """With no norm before the product."""
        return self((None, x, None, None, None), weight, *after)[1]


class LoneLayer:
    def __init__(self, device: Device, layer: Layer) -> None:
        self._device, self._layer = device, layer
        heads, turning, mlp, gating = layer.heads, layer.turning, layer.mlp, layer.mlp.gating
        first, second = layer.attention_norm.kind, layer.mlp_norm.kind
        qkv, up = _only(layer.qkv.products), _only(mlp.products()[:-1])
        if first.is_centred:
            raise ArgumentError("its norms subtract the mean")
        if gating.inner % PIECE:
            raise ArgumentError("its gates do not fill whole pieces")
        # A head's norm needs all of that head, which is too much for one block.
        self._turns = turning.epsilon is None and heads.size % (2 * PIECE) == 0
        if self._turns:
            self._qkv = self._fuse(
                lone.project_and_turn, self._product(qkv, 2), first, heads, turning
            )
        else:
            self._qkv = self._project(qkv, first)
        self._out = self._project(layer.out, None)
        gates = self._product(up, 2, gating.chosen * gating.inner // PIECE)
        norm = None if gating.experts else second
        self._up = self._fuse(
            lone.project_and_gate, gates, norm, second.width, gating, device.cores
        )
        if not isinstance(mlp, Experts):
            self._down = self._project(mlp.down, None)
            return
        self._score = device.kernel(lone.score_experts, second, gating.experts, outputs=3)
        down = self._product(mlp.down, gating.chosen, -(-second.width // PIECE), gating.chosen)
        shape, has_bias = (gating.experts, second.width, gating.inner), mlp.biases[2] is not None
        self._down = self._fuse(lone.project_and_combine, down, shape, has_bias, outputs=1)

    @classmethod
    def of(cls, device: Device, layer: Layer) -> LoneLayer | None:
        """None for a layer that these kernels do not serve."""
        try:
            return cls(device, layer) if device.has_gpu_programs else None
        except ArgumentError:
            return None

    def queries(
        self, residual: Any, addend: Any, tokens: Any, turns: Any, cache: Any
    ) -> tuple[Any, Any]:
        """Caches the token's key and value. Gives the residual stream too."""
        layer = self._layer
        given, weight = (residual, addend, *layer.attention_norm.tensors[:3]), layer.qkv.products[0]
        if self._turns:
            residual, x = self._qkv(given, weight, layer.qkv_bias, tokens, turns, *cache)
            return residual, x
        residual, x = self._qkv(given, weight)
        return residual, layer.rotate(x, x, x, layer.qkv_bias, layer.norms, tokens, turns, *cache)

    def out(self, x: Any) -> Any:
        return self._out.plainly(x, self._layer.out)

    def mlp(self, residual: Any, addend: Any) -> tuple[Any, Any]:
        """Gives the residual stream, and what is to be added to it."""
        mlp, given = self._layer.mlp, (residual, addend, *self._layer.mlp_norm.tensors[:3])
        if not isinstance(mlp, Experts):
            residual, x = self._up(given, mlp.products()[0], mlp.bias, None)
            return residual, self._down.plainly(x, mlp.down)
        residual, x, logits = self._score(*given, *mlp.router.tensors)
        choices, shares = mlp.route(logits, mlp.biases[0])
        x = self._up.plainly(x, mlp.up, mlp.biases[1], choices)
        return residual, self._down((x,), mlp.down, mlp.biases[2], choices, shares)

    def _product(
        self, weight: Product, pieces: int, turns: int | None = None, rows: int = 1
    ) -> BlockProduct:
        x = self._device.zeros([rows, weight.columns])
        return BlockProduct(_codes_of(weight), x, pieces, turns)

    def _fuse(self, program: Any, product: BlockProduct, *fixed: Any, outputs: int = 2) -> _Fused:
        return _Fused(product, self._device.kernel(program, product, *fixed, outputs=outputs))

    def _project(self, weight: Product, norm: NormKind | None) -> _Fused:
        """Pairs of pieces share a reduction, unless single ones fill the cores more evenly."""
        count, cores = -(-weight.rows // PIECE), self._device.cores
        pieces = 2 if -(-count // cores) % 2 == 0 or count > 8 * cores else 1
        shape = weight.rows, weight.columns
        return self._fuse(lone.project, self._product(weight, pieces), norm, shape)


def _only(products: list[Product]) -> Product:
    if len(products) > 1:
        raise ArgumentError("its weights differ in format")
    return products[0]


def _codes_of(weight: Product) -> Any:
    if not isinstance(weight, Packed):
        raise ArgumentError("its weights are floats")
    return weight.weight
