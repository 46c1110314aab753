"""A decoder's layer on a device: its weights, and its kernels for any number of tokens."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from smalti.llm._checkpoint import about
from smalti.llm._device import Device
from smalti.llm._feedforward import Experts, Feedforward
from smalti.llm._kernels import attention, rows
from smalti.llm._projection import Product, Projection, product_of
from smalti.llm._weights import Weights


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
        self.kind = rows.NormKind(
            model.width,
            model.epsilon,
            is_centred=model.is_gpt2,
            has_bias=vectors[3] is not None,
            adds=after is not None,
            adds_bias=vectors[0] is not None,
            norms_addend=vectors[1] is not None,
            picks=own[0] == "final_norm",
        )
        self._kernel = device.kernel(rows.add_and_norm, self.kind)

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
        self.heads = weights.heads
        self.turning = attention.Turning(
            qkv_bias is not None,
            model.epsilon if model.norms_heads else None,
            len(model.rotations),
            model.rotation_of(number),
        )
        self.rotate = device.kernel(
            attention.rotate_and_store, weights.heads, self.qkv.places, self.turning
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
