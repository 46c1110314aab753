"""A decoder's weights on a device, and the kernels of one step."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from smalti.llm._checkpoint import Matrix, about
from smalti.llm._device import Device
from smalti.llm._kernels import MOST_PICKS, rows
from smalti.llm._layer import Layer, Norm
from smalti.llm._lone_layer import LoneLayer
from smalti.llm._parallel import Team
from smalti.llm._projection import Dense, Product, product_of
from smalti.llm._weights import Weights
from smalti.quant._parts import Parts


class Tables(NamedTuple):
    """A step's work, on the device. `_kernels` gives the columns."""

    tokens: Any
    picks: Any
    #: As `ops.paged_attention` takes them.
    page_table: Any
    query_starts: Any
    lengths: Any


class Embedding:
    def __init__(self, device: Device, weights: Weights, table: Matrix) -> None:
        checkpoint = weights.checkpoint
        model = checkpoint.architecture
        if isinstance(table, Parts) and (
            table.zeros is not None or table.order or table.format.table
        ):
            table = table.dequantize()
        if isinstance(table, Parts):
            kind, self.tensors = self._of_codes(device, table)
        else:
            kind = rows.Table(model.vocabulary, model.width, device.dtype)
            self.tensors = [device.upload(table, device.dtype), None, None]
        learnt = checkpoint.floats("positions") if model.is_gpt2 else None
        pairs = [each for rotation in model.rotations for each in rotation.frequencies]
        frequencies = np.array(pairs, np.float32) if pairs else None
        self.tensors += [device.upload(learnt, device.dtype), device.upload(frequencies)]
        factor = math.sqrt(model.width) if model.is_gemma else 1.0
        context = model.context if model.is_gpt2 else 0
        self._kernel = device.kernel(
            rows.embed, kind, factor, context, len(pairs), outputs=2, is_exact=True
        )

    @staticmethod
    def _of_codes(device: Device, table: Parts) -> tuple[rows.Table, list[Any]]:
        def by_group(own: Any, blocks: Any) -> Any:
            if own is None:
                return None
            shared = 1 if blocks is None else blocks.repeat(table.block // table.group, axis=1)
            return device.upload(own.astype(np.float32) * shared * np.float32(table.factor))

        table.weight()  # Refuses scales that are not finite.
        has_minimums = table.minimums is not None
        is_centred = table.format.dtype.startswith("uint") and not has_minimums
        middle = 1 << (table.bits - 1) if is_centred else 0
        return rows.Table(*table.shape, table.format.dtype, table.group, middle, has_minimums), [
            device.upload(table.codes),
            by_group(table.scales, table.block_scales),
            by_group(table.minimums, table.block_minimums),
        ]

    def __call__(self, tokens: Any, chosen: Any) -> Any:
        """The residual stream, and the cosines and sines of each token's rotary pairs."""
        return self._kernel(tokens, chosen, *self.tensors)


class Network:
    def __init__(
        self,
        device: Device,
        weights: Weights,
        team: Team,
        activations: Any,
        layers: Iterable[Layer],
    ) -> None:
        checkpoint = weights.checkpoint
        self.device, self.team, self.heads = device, team, weights.heads
        self.architecture = model = checkpoint.architecture
        self.layers = list(layers)
        self.lone_layers = [LoneLayer.of(device, each) for each in self.layers]
        #: The tokens that the last step chose.
        self.chosen = device.upload(np.zeros(MOST_PICKS, np.int32))
        table = checkpoint.weight("embedding")
        self.embedding = Embedding(device, weights, table)
        self.final_norm = Norm(
            device, weights, ("final_norm", None), ("down", len(model.windows) - 1)
        )
        head = weights.quantized(
            "head", None, table if model.ties_head else checkpoint.weight("head")
        )
        if head is table and not isinstance(table, Parts):
            self.head: Product = Dense(device, self.embedding.tensors[0])
        else:
            with about("the head"):
                self.head = product_of(device, [head], activations)

    @property
    def nbytes(self) -> int:
        tensors = [*self.embedding.tensors, *self.final_norm.tensors, *self.head.tensors]
        tensors += [tensor for layer in self.layers for tensor in layer.tensors()]
        return sum({id(each): each.nbytes for each in tensors if each is not None}.values())

    def attend(self, number: int, queries: Any, cache: tuple[Any, Any], tables: Tables) -> Any:
        """That of a layer, with the heads of a token end to end."""
        model = self.architecture
        sinks = self.layers[number].sinks
        # If any layer has a window, all take the kernels that have one.
        left = model.windows[number] - 1 if min(model.windows) < model.context else -1
        scoring = True, model.score_scale(number), left, -1, model.attention_cap
        keys, values = (each.swapaxes(1, 2) for each in cache)
        attend = self.device.operators.paged_attention
        return attend(queries, keys, values, *tables[2:], sinks, scoring, False, True).reshape(
            len(queries), -1
        )

    def __call__(self, tables: Tables, cache: list[tuple[Any, Any]]) -> Any:
        """Caches the tokens' keys and values, and gives the picked rows' logits before any cap."""
        tokens, picks, add_up = tables.tokens, tables.picks, self.team.add_up
        residual, turns = self.embedding(tokens, self.chosen)
        addend = None
        for number, (layer, own) in enumerate(zip(self.layers, cache, strict=True)):
            if len(tokens) == 1 and (lone := self.lone_layers[number]):
                residual, x = lone.queries(residual, addend, tokens, turns, own)
                x = add_up(lone.out(self.attend(number, x, own, tables)))
                residual, x = lone.mlp(residual, x)
                addend = add_up(x)
                continue
            x = layer.attention_norm(residual, addend)
            x = layer.rotate(*layer.qkv(x), layer.qkv_bias, layer.norms, tokens, turns, *own)
            x = self.attend(number, x, own, tables)
            addend = add_up(layer.mlp(layer.mlp_norm(residual, add_up(layer.out(x)))))
        return self.head(self.final_norm(residual, addend, picks)) if len(picks) else None
