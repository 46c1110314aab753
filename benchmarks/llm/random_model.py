"""A model of any size with random uint4 weights. Its layers have equal values, in memory of their
own, since making tens of gigabytes on the host would take minutes."""

import copy
import dataclasses
import functools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from smalti.llm import Model
from smalti.llm._checkpoint import EXPERT_ROLES, Checkpoint
from smalti.llm._config import read_config
from smalti.llm._device import Device
from smalti.llm._engine import Engine
from smalti.llm._layer import Layer
from smalti.llm._network import Network
from smalti.llm._parallel import Team
from smalti.llm._projection import Projection
from smalti.llm._weights import Weights
from smalti.quant._formats import format_of
from smalti.quant._parts import Parts

GROUP = 128
_DISTINCT_EMBEDDINGS = 512


class RandomCheckpoint(Checkpoint):
    def __init__(self, config: dict[str, Any]) -> None:
        self.architecture = read_config({**config, "tie_word_embeddings": False}, ())
        self.find_weight = functools.cache(self.find_weight)

    def name_of(self, role: str, layer: int | None) -> str:
        return role

    def find_weight(self, role: str, name: str) -> Any:
        shape = self.architecture.shape_of(role)
        random = np.random.default_rng(zlib.crc32(role.encode()))
        if len(shape) == 1:
            return 1 + random.integers(-16, 16, shape) / 128
        rows, columns = shape
        if role == "embedding":
            few = random.standard_normal((_DISTINCT_EMBEDDINGS, columns), np.float32)
            few = few / columns**0.5 if self.architecture.is_gemma else few
            return np.resize(few.astype("bfloat16"), shape)
        codes = random.bit_generator.random_raw(rows * columns // 16).view(np.uint8)
        # Each row's weights have a norm near 1.
        scales = random.uniform(0.15, 0.28, (rows, columns // GROUP)) / columns**0.5
        points = random.integers(7, 9, (2, rows, columns // GROUP // 2), np.uint8)
        stated = format_of("uint4", GROUP, None, True, None, None)
        zeros = points[0] | points[1] << 4
        return Parts(stated, columns, codes.reshape(rows, -1), scales.astype("bfloat16"), zeros)

    def find_experts(self, layer: int) -> Iterator[list[Any]]:
        one = [self.find_weight(role, role) for role in EXPERT_ROLES]
        return iter([one] * self.architecture.shape_of("router")[0])

    def find_bias(self, role: str, name: str) -> Any:
        rows = self.architecture.shape_of(role)[0]
        return np.arange(rows) % 7 / 8 if role in self.architecture.biases else None

    def unread(self) -> list[str]:
        return []

    def tokenizer(self) -> None:
        return None


def _duplicate(layer: Layer) -> Layer:
    def own(product: Any) -> Any:
        twin = copy.copy(product)
        if isinstance(product, Projection):
            twin.products = [own(each) for each in product.products]
            return twin
        twin.weight = product.weight.with_tensors([copy.deepcopy(each) for each in product.tensors])
        return twin

    twin = copy.copy(layer)
    twin.mlp = mlp = copy.copy(layer.mlp)
    twin.qkv, twin.out, mlp.up, mlp.down = map(own, (layer.qkv, layer.out, mlp.up, mlp.down))
    return twin


def random_network(config: dict[str, Any], device: str) -> tuple[Network, RandomCheckpoint]:
    import ml_dtypes  # noqa: F401  It gives NumPy bfloat16.

    checkpoint, place = RandomCheckpoint(config), Device(device, "bfloat16", None)
    weights = Weights(checkpoint, None, Team())
    layers = [Layer(place, weights, number, None) for number in range(2)]
    layers += [_duplicate(layers[1]) for _ in checkpoint.architecture.windows[2:]]
    return Network(place, weights, Team(), None, layers), checkpoint


def model_of(network: Network, layers: int | None = None, chunk: int = 2048) -> Model:
    """Of the network's first layers."""
    network = copy.copy(network)
    windows = network.architecture.windows[:layers]
    network.architecture = dataclasses.replace(network.architecture, windows=windows)
    network.layers = network.layers[:layers]
    return Model(Engine(network, chunk, uses_graphs=True), None, frozenset())
