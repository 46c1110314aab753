"""The second half of a layer: one feed-forward network, or a mixture of experts."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from smalti.llm._architecture import Mixture
from smalti.llm._checkpoint import about
from smalti.llm._device import Device
from smalti.llm._kernels import Place, experts, rows
from smalti.llm._kernels.lone import Gating
from smalti.llm._projection import Dense, Product, Projection, product_of
from smalti.llm._weights import Weights


class Feedforward:
    def __init__(self, device: Device, weights: Weights, number: int, activations: Any) -> None:
        model = weights.checkpoint.architecture
        up, bias = weights.by_rows(("up",) if model.is_gpt2 else ("gate", "up"), number)
        down = weights.by_columns("down", number)
        with about(f"layer {number}"):
            self.up = Projection(device, up, activations)
            self.down = product_of(device, [down], activations)
        self.bias = None if bias is None else device.upload(bias.reshape(1, len(up), -1), "float32")
        self.gating = Gating(model.activation, down.shape[1], bias is not None)
        self._activate = device.kernel(
            rows.activate, model.activation, down.shape[1], self.up.places, int(bias is not None)
        )

    def products(self) -> list[Product]:
        return [*self.up.products, self.down]

    @property
    def tensors(self) -> list[Any]:
        return [self.bias, *(tensor for each in self.products() for tensor in each.tensors)]

    def __call__(self, x: Any) -> Any:
        x = self.up(x)
        return self.down(self._activate(x[0], x[-1], self.bias, None))


class Experts:
    """Each process has a part of every expert."""

    def __init__(
        self, device: Device, weights: Weights, number: int, activations: Any, mixture: Mixture
    ) -> None:
        checkpoint = weights.checkpoint
        model, count = checkpoint.architecture, mixture.experts
        ups, downs, *biases = weights.experts(number)
        self.router = Dense(
            device, device.upload(checkpoint.floats("router", number), device.dtype), "float32"
        )
        with about(f"the experts of layer {number}"):
            self.up, self.down = (
                product_of(device, each, activations, count) for each in (ups, downs)
            )
        vectors = checkpoint.bias("router", number), *biases
        self.biases = [device.upload(each, "float32") for each in vectors]
        has_bias = [each is not None for each in vectors]
        inner = downs[0].shape[1]
        places = Place(2 * inner, 0), Place(2 * inner, inner)
        self.route = device.kernel(experts.route, mixture, has_bias[0], outputs=2, is_exact=True)
        self.gating = Gating(model.activation, inner, has_bias[1], count, mixture.chosen)
        self._dispatch = device.kernel(experts.dispatch, mixture, model.width, outputs=4)
        self._activate = device.kernel(
            rows.activate, model.activation, inner, places, count * has_bias[1]
        )
        self._combine = device.kernel(experts.combine, mixture, model.width, has_bias[2])
        #: As a product has them, so that the whole is warmed up as one.
        self.columns = model.width
        self.kind: Hashable = self.up.kind, self.down.kind

    def products(self) -> list[Product]:
        return [self.up, self.down]

    @property
    def tensors(self) -> list[Any]:
        return [*self.biases, *self.router.tensors, *self.up.tensors, *self.down.tensors]

    def __call__(self, x: Any) -> Any:
        choices, shares = self.route(self.router(x), self.biases[0])
        x, owners, places, counts = self._dispatch(x, choices)
        x = self.up(x, counts)
        x = self.down(self._activate(x, x, self.biases[1], owners), counts)
        return self._combine(choices, places, shares, x, self.biases[2])
