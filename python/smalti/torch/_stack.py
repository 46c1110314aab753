"""A language model of transformers, run a layer at a time."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from smalti._errors import ArgumentError


class Stack:
    """The model's layers, and what it passes to each of them for some sequences of tokens."""

    def __init__(self, model: Any, samples: Sequence[Sequence[int]]) -> None:
        lists = [each for each in model.modules() if isinstance(each, nn.ModuleList)]
        self.model = model
        self.layers = list(max(lists, key=lambda each: sum(p.numel() for p in each.parameters())))
        home = model.get_input_embeddings().weight.device
        #: Where the layers run.
        self.device = (
            torch.device("cuda") if home.type == "cpu" and torch.cuda.is_available() else home
        )
        self._ids = [torch.tensor([each], device=home) for each in samples]
        #: What a layer returns after its hidden states, or None if those are all.
        self._more: tuple[Any, ...] | None = None
        self._calls: list[dict[int, tuple[Any, Any]]] = [{} for _ in samples]
        #: Of the first layer, for each sample.
        self.inputs = [self._record(sample) for sample in range(len(samples))]

    def _forward(self, sample: int, stand_in: Callable[..., Any], **options: Any) -> Any:
        """`stand_in` gets a layer's number and arguments, and gives its hidden states."""

        def forward_of(number: int) -> Callable[..., Any]:
            def forward(hidden_states: Tensor, *rest: Any, **named: Any) -> Any:
                result = stand_in(number, hidden_states, rest, named)
                return result if self._more is None else (result, *self._more)

            return forward

        with contextlib.ExitStack() as undo:
            for number, layer in enumerate(self.layers):
                if "forward" in vars(layer):
                    undo.callback(setattr, layer, "forward", layer.forward)
                else:
                    undo.callback(delattr, layer, "forward")
                layer.forward = forward_of(number)
            return self.model(self._ids[sample], use_cache=False, **options)

    def _record(self, sample: int) -> Tensor:
        first, calls, found = self.layers[0].forward, self._calls[sample], []

        def note(number: int, hidden: Tensor, rest: Any, named: Any) -> Tensor:
            calls[number] = rest, named
            found.append(hidden)
            if sample == number == 0 and isinstance(result := first(hidden, *rest, **named), tuple):
                self._more = result[1:]
            return hidden

        takes_fewer = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        with torch.no_grad():
            self._forward(sample, note, **({"logits_to_keep": 1} if takes_fewer else {}))
        if len(found) != len(self.layers) or any(each is not found[0] for each in found):
            raise ArgumentError("calibration needs a model whose layers simply follow each other")
        return found[0]

    @contextlib.contextmanager
    def visiting(self, number: int) -> Iterator[Callable[[int, Tensor], Tensor]]:
        """Gives what runs that layer on a sample's hidden states, then restores its parameters."""
        layer = self.layers[number]
        kept = [(each, each.data) for each in (*layer.parameters(), *layer.buffers())]

        def run(sample: int, hidden: Tensor) -> Tensor:
            rest, named = tree_map_only(
                Tensor, lambda t: t.to(self.device), self._calls[sample][number]
            )
            result = layer(hidden.to(self.device), *rest, **named)
            return (result[0] if isinstance(result, tuple) else result).to(hidden.device)

        try:
            for each, data in kept:
                each.data = data.to(self.device)
            yield run
        finally:
            for each, data in kept:
                each.data = data

    def logits(self, sample: int, hidden: Tensor) -> Tensor:
        """From what the last layer gives."""
        return self._forward(sample, lambda *_: hidden).logits[0]
