"""Puts a model together."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

from smalti import _core
from smalti._errors import ArgumentError
from smalti._progress import progress_of
from smalti.llm._calibration import calibrated
from smalti.llm._checkpoint import about
from smalti.llm._device import Device
from smalti.llm._engine import Engine
from smalti.llm._folder import Folder
from smalti.llm._layer import Layer
from smalti.llm._model import Model
from smalti.llm._network import Network
from smalti.llm._parallel import Distributed, Team
from smalti.llm._projection import Packed
from smalti.llm._sources import open_checkpoint
from smalti.llm._weights import Recipe, Weights
from smalti.quant._formats import check_types

_MOST_LOADERS = 8


def _layers(build: Callable[[int], Layer], numbers: Iterable[int]) -> list[Layer]:
    """A few at a time, once the first two have compiled the kernels that all share."""
    loaders = min(_core.thread_count(), _MOST_LOADERS)
    started: list[Future[Layer]] = []
    with ThreadPoolExecutor(loaders) as pool:
        for number in numbers:
            started.append(pool.submit(build, number))
            started[number if number < 2 else max(number + 1 - loaders, 0)].result()
    return [each.result() for each in started]


def load(
    name_or_path: str | os.PathLike[str],
    quantize: Any = None,
    *,
    group_size: int | str | None = None,
    quantize_head: Any = "int8",
    calibration: Any = None,
    bits: float | None = None,
    activations: str | None = None,
    device: Any = None,
    dtype: Any = None,
    chunk_tokens: int | None = None,
    cuda_graphs: bool = True,
    tensor_parallel: bool = False,
    ignore_options: Collection[str] = (),
    progress: bool | None = None,
) -> Model:
    """Loads a model from the Hugging Face hub, a folder or a GGUF file.

    `quantize` is a type of `smalti.quant.quantize`. docs/llm.md gives the other arguments.
    """
    quantizes = quantize is not None or calibration is not None or bits is not None
    if quantizes:
        check_types(quantize, calibration, bits)
    elif group_size is not None or quantize_head not in ("int8", None):
        raise ArgumentError("group_size and quantize_head go with quantize")
    if chunk_tokens is not None and (not isinstance(chunk_tokens, int) or chunk_tokens < 1):
        raise ArgumentError(f"chunk_tokens is a count from 1 on, not {chunk_tokens!r}")
    if tensor_parallel and str(device or "auto") in ("auto", "cuda") and "LOCAL_RANK" in os.environ:
        device = f"{device or 'auto'}:{os.environ['LOCAL_RANK']}"
    recipe = Recipe(quantize, group_size, quantize_head, calibration, bits) if quantizes else None
    with about(f"{os.fspath(name_or_path)} cannot be loaded"):
        checkpoint = open_checkpoint(name_or_path, ignore_options, progress)
        tokenizer = checkpoint.tokenizer()
        place = Device(device, dtype, checkpoint.dtype)
        team = Distributed(place) if tensor_parallel else Team()
        shows = progress if team.rank == 0 else False
        if recipe and (ready := calibrated(checkpoint, recipe, shows)):
            cast(Folder, checkpoint).replace(ready)
        weights = Weights(checkpoint, recipe, team)
        build = functools.partial(Layer, place, weights, activations=activations)
        numbers = range(len(checkpoint.architecture.windows))
        layers = _layers(build, progress_of(numbers, "Quantising" if recipe else "Loading", shows))
        if activations and not any(isinstance(each, Packed) for each in layers[0].products()):
            raise ArgumentError("activations are rounded only for quantised weights")
        network = Network(place, weights, team, activations, layers)
        checkpoint.check_all_read()
    engine = Engine(network, chunk_tokens or (2048 if place.torch else 512), cuda_graphs)
    engine.warm_up(lambda cases: progress_of(cases, "Compiling", shows))
    return Model(engine, tokenizer, checkpoint.stops)
