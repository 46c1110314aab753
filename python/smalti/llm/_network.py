"""A decoder's weights on a device, and the kernels of one step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from smalti.llm._checkpoint import Matrix, about
from smalti.llm._device import Device
from smalti.llm._feedforward import Experts, Feedforward
from smalti.llm._kernels import attention, rows
from smalti.llm._parallel import Team
from smalti.llm._projection import Dense, Product, Projection, product_of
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

    def __call__(self, tokens: Any) -> Any:
        """The residual stream, and the cosines and sines of each token's rotary pairs."""
        return self._kernel(tokens, *self.tensors)


class Norm:
    """Adds the output of the sublayer before, whose last weight is `after`, and normalises."""

    def __init__(
        self,
        device: Device,
        weights: Weights,
        own: tuple[str, int | None],
        after: tuple[str, int] | None,
    ) -> None:
        checkpoint = weights.checkpoint
        model = checkpoint.architecture
        vectors = [None, None, checkpoint.weight(*own), checkpoint.bias(*own)]
        if after is not None:
            vectors[0] = checkpoint.bias(*after)
        if after is not None and model.is_gemma:
            role = "after_attention_norm" if after[0] == "out" else "after_mlp_norm"
            vectors[1] = checkpoint.weight(role, after[1])
        self.tensors = [device.upload(vector, "float32") for vector in vectors]
        kind = rows.NormKind(
            model.width,
            model.epsilon,
            is_centred=model.is_gpt2,
            has_bias=vectors[3] is not None,
            adds=after is not None,
            adds_bias=vectors[0] is not None,
            norms_addend=vectors[1] is not None,
            picks=own[0] == "final_norm",
        )
        self._kernel = device.kernel(rows.add_and_norm, kind)

    def __call__(self, residual: Any, addend: Any, picks: Any = None) -> Any:
        return self._kernel(residual, addend, *self.tensors, picks)


class Layer:
    def __init__(self, device: Device, weights: Weights, number: int, activations: Any) -> None:
        model = weights.checkpoint.architecture
        before = ("down", number - 1) if number else None
        self.attention_norm = Norm(device, weights, ("attention_norm", number), before)
        self.mlp_norm = Norm(device, weights, ("mlp_norm", number), ("out", number))
        qkv, qkv_bias = weights.by_rows(("qkv",) if model.is_gpt2 else ("q", "k", "v"), number)
        out = weights.by_columns("out", number)
        with about(f"layer {number}"):
            self.qkv = Projection(device, qkv, activations)
            self.out = product_of(device, [out], activations)
        given, mixture = (device, weights, number, activations), model.mixture_of(number)
        self.mlp = Feedforward(*given) if mixture is None else Experts(*given, mixture)
        self.qkv_bias = device.upload(qkv_bias, "float32")
        self.norms = self.sinks = None
        read = weights.checkpoint.weight
        if model.norms_heads:
            norms = np.stack([read("q_norm", number), read("k_norm", number)])
            self.norms = device.upload(norms, "float32")
        if model.is_gpt_oss:
            self.sinks = device.upload(
                weights.checkpoint.floats("sinks", number)[weights.own_heads], "float32"
            )
        turning = attention.Turning(
            qkv_bias is not None,
            model.epsilon if model.norms_heads else None,
            len(model.rotations),
            model.rotation_of(number),
        )
        self.rotate = device.kernel(
            attention.rotate_and_store, weights.heads, self.qkv.places, turning
        )

    def products(self) -> list[Product]:
        return [*self.qkv.products, self.out, *self.mlp.products()]

    def steps(self) -> list[Product | Experts]:
        """What takes rows, and has kernels for each class of their number."""
        return (
            [*self.qkv.products, self.out, self.mlp]
            if isinstance(self.mlp, Experts)
            else [*self.products()]
        )

    def tensors(self) -> Iterator[Any]:
        for part in (self.attention_norm, self.mlp_norm, *self.qkv.products, self.out, self.mlp):
            yield from part.tensors
        yield from (self.qkv_bias, self.norms, self.sinks)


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
        return attend(queries, keys, values, *tables[2:], sinks, scoring, False).reshape(
            len(queries), -1
        )

    def __call__(self, tables: Tables, cache: list[tuple[Any, Any]]) -> Any:
        """Caches the tokens' keys and values, and gives the picked rows' logits before any cap."""
        tokens, picks, add_up = tables.tokens, tables.picks, self.team.add_up
        residual, turns = self.embedding(tokens)
        addend = None
        for number, (layer, own) in enumerate(zip(self.layers, cache, strict=True)):
            x = layer.attention_norm(residual, addend)
            x = layer.rotate(*layer.qkv(x), layer.qkv_bias, layer.norms, tokens, turns, *own)
            x = self.attend(number, x, own, tables)
            addend = add_up(layer.mlp(layer.mlp_norm(residual, add_up(layer.out(x)))))
        return self.head(self.final_norm(residual, addend, picks)) if len(picks) else None
