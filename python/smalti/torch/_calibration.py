"""Quantises a language model's layers in turn, each for what the earlier ones give it."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from smalti._errors import ArgumentError
from smalti._progress import progress_of
from smalti.quant import QuantizedWeight
from smalti.torch._recipe import Recipe
from smalti.torch._stack import Stack

#: The most tokens in a sample. Longer texts are cut into several.
_LONGEST = 2048
#: About so many tokens measure the sensitivities.
_PROBED_TOKENS = 8192
_WIDTHS = (2, 3, 4, 5, 6, 8)

#: By the name of a parameter: itself, and whether it is (in, out).
_Matrices = Mapping[str, tuple[nn.Parameter, bool]]


def samples_of(texts: Any, encode: Callable[[str], Sequence[int]], model: Any) -> list[list[int]]:
    """Each of `texts` is a string or token ids."""
    if not hasattr(model, "get_input_embeddings") or model.config.is_encoder_decoder:
        raise ArgumentError("calibration needs a causal language model of transformers")
    rows = model.get_input_embeddings().weight.shape[0]
    longest = min(
        getattr(model.config.get_text_config(), "max_position_embeddings", _LONGEST), _LONGEST
    )
    samples = []
    for text in [texts] if isinstance(texts, str) else texts:
        try:
            ids = [
                operator.index(each) for each in (encode(text) if isinstance(text, str) else text)
            ]
        except TypeError:
            raise ArgumentError(
                "calibration is a list of texts, or of lists of token ids"
            ) from None
        if not all(0 <= each < rows for each in ids):
            raise ArgumentError(f"calibration: token ids are from 0 to {rows - 1}")
        samples += [ids[first : first + longest] for first in range(0, len(ids), longest)]
    if not samples:
        raise ArgumentError("calibration needs some text")
    return samples


class _Moments(TorchDispatchMode):  # type: ignore[misc]
    """Adds up xᵀx for whatever multiplies each matrix, or each expert's."""

    def __init__(self, matrices: _Matrices) -> None:
        super().__init__()
        self._matrices = matrices
        self.found: dict[str, Tensor] = {}

    def __torch_dispatch__(
        self, function: Any, types: Any, given: Any = (), named: Any = None
    ) -> Any:
        if function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self._add(*given[-2:])
        return function(*given, **(named or {}))

    def _add(self, x: Tensor, right: Tensor) -> None:
        for name, (weight, is_transposed) in self._matrices.items():
            start, columns = right.data_ptr() - weight.data_ptr(), weight.shape[-1 - is_transposed]
            if 0 <= start < weight.nbytes and x.shape[1] == columns:
                if name not in self.found:
                    shape = *weight.shape[:-2], columns, columns
                    self.found[name] = x.new_zeros(shape, dtype=torch.float32)
                own = self.found[name].view(-1, columns, columns)
                own[start * len(own) // weight.nbytes].addmm_(x.float().T, x.float())


def _difference(packed: QuantizedWeight, weight: Tensor, is_transposed: bool) -> Tensor:
    values = packed.dequantize("float32")
    return (values.mT if is_transposed else values) - weight.detach()


def _sensitivities(
    stack: Stack, layers: Sequence[_Matrices], progress: bool | None
) -> Iterator[tuple[_Matrices, dict[str, Tensor]]]:
    """For each layer, from the last: how the divergence grows with each weight's squared error.

    That is the Fisher information: the squared gradient of the likelihood of tokens that the model
    itself draws. The layer is on the device while its figures are looked at.
    """
    lengths = itertools.accumulate((each.shape[1] for each in stack.inputs), initial=0)
    states = [
        [each for each, done in zip(stack.inputs, lengths, strict=False) if done < _PROBED_TOKENS]
    ]
    for number in progress_of(range(len(layers)), "Running", progress):
        with stack.visiting(number) as run, torch.no_grad():
            states.append(list(itertools.starmap(run, enumerate(states[-1]))))
    slopes, generator = [], torch.Generator().manual_seed(0)
    for sample, hidden in enumerate(states.pop()):
        odds = stack.logits(sample, hidden.requires_grad_()).float().log_softmax(-1)
        drawn = torch.multinomial(odds.detach().exp().cpu(), 1, generator=generator)
        slopes += torch.autograd.grad(odds.gather(1, drawn.to(odds.device)).sum(), hidden)
    for number in progress_of(range(len(layers))[::-1], "Measuring", progress):
        with stack.visiting(number) as run:
            weights = {name: weight for name, (weight, _) in layers[number].items()}
            squares = {
                name: torch.zeros_like(each, dtype=torch.float32) for name, each in weights.items()
            }
            for sample, hidden in enumerate(states.pop()):
                leaves = hidden.detach().requires_grad_(), *weights.values()
                slopes[sample], *found = torch.autograd.grad(
                    run(sample, leaves[0]), leaves, slopes[sample], materialize_grads=True
                )
                for total, each in zip(squares.values(), found, strict=True):
                    total += each.float().square()
            yield layers[number], squares


def _choose_types(
    stack: Stack, layers: Sequence[_Matrices], recipe: Recipe, bits: float, progress: bool | None
) -> dict[str, str]:
    """From the narrowest, widens whichever matrix gains most for each byte, while any fits."""
    offers: dict[str, list[tuple[int, float, str]]] = {}
    for matrices, squares in _sensitivities(stack, layers, progress):
        for name, (weight, is_transposed) in matrices.items():
            for dtype in (f"uint{width}" for width in _WIDTHS):
                packed = recipe.quantize(name, weight, is_transposed, dtype)
                loss = (squares[name] * _difference(packed, weight, is_transposed).square()).sum()
                offers.setdefault(name, []).append((packed.nbytes, loss.item(), dtype))
    count = sum(weight.numel() for each in layers for weight, _ in each.values())
    chosen = {name: own[0] for name, own in offers.items()}
    least = sum(size for size, _, _ in chosen.values())
    if (room := bits * count / 8 - least) < 0:
        raise ArgumentError(
            f"with their scales, these weights take at least {8 * least / count:.3f} bits"
        )
    while steps := [
        ((chosen[name][1] - offer[1]) / extra, extra, name, offer)
        for name, own in offers.items()
        for offer in own
        if 0 < (extra := offer[0] - chosen[name][0]) <= room
    ]:
        _, extra, name, chosen[name] = max(steps)
        room -= extra
    return {name: dtype for name, (_, _, dtype) in chosen.items()}


@contextlib.contextmanager
def _prepared(model: Any, weights: Sequence[nn.Parameter]) -> Iterator[None]:
    """With no dropout, a product for each expert, and gradients for those weights."""
    with contextlib.ExitStack() as undo, torch.inference_mode(False), torch.enable_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        for weight in weights:
            undo.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_()
        if any(weight.ndim == 3 for weight in weights):
            undo.callback(model.set_experts_implementation, model.config._experts_implementation)
            model.set_experts_implementation("eager")
        yield


def calibrate(
    model: Any,
    recipe: Recipe,
    samples: Sequence[Sequence[int]],
    bits: float | None,
    progress: bool | None,
) -> dict[str, QuantizedWeight]:
    """The recipe's weights that are in the model's layers, by name. The model stays as it is."""
    chosen = recipe.survey(model)[0]
    names = {model.get_parameter(name): name for name in reversed(chosen)}
    made = {}
    with _prepared(model, list(names)):
        stack = Stack(model, samples)
        layers = [
            {
                names[each]: (each, chosen[names[each]])
                for each in layer.parameters()
                if each in names
            }
            for layer in stack.layers
        ]
        types = {} if bits is None else _choose_types(stack, layers, recipe, bits, progress)
        states = stack.inputs
        for number in progress_of(range(len(layers)), "Calibrating", progress):
            with stack.visiting(number) as run, torch.no_grad():
                with _Moments(layers[number]) as moments:
                    for sample, hidden in enumerate(states):
                        run(sample, hidden)
                for name, (weight, is_transposed) in layers[number].items():
                    own = moments.found.pop(name, None)
                    made[name] = recipe.quantize(name, weight, is_transposed, types.get(name), own)
                    values = made[name].dequantize()
                    weight.data = values.mT.contiguous() if is_transposed else values
                states = list(itertools.starmap(run, enumerate(states)))
    return made
