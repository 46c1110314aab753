"""Quantises a model's parameters in place."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from smalti import quant
from smalti._errors import ArgumentError
from smalti._frameworks import require, torch_type
from smalti._torch import quant_operators
from smalti.quant._formats import check_types
from smalti.torch._calibration import calibrate, samples_of
from smalti.torch._recipe import Recipe, owned_parameters, patterns, report
from smalti.torch._state import save_as_files
from smalti.torch._tensor import QuantizedTensor


class QuantizedLinear(nn.Linear):  # type: ignore[misc]
    """A linear layer whose `weight` is a QuantizedTensor. The input and the bias have gradients."""

    __module__ = "smalti.torch"

    def __init__(self, packed: quant.QuantizedWeight, bias: Tensor | None = None) -> None:
        nn.Module.__init__(self)
        if not isinstance(packed, quant.QuantizedWeight) or len(packed.shape) != 2:
            raise ArgumentError("QuantizedLinear takes a quantised weight of (out, in)")
        self.out_features, self.in_features = packed.shape
        like = packed._like if bias is None else bias
        device = "cpu" if like is None else like.device
        dtype = torch_type(packed._header.source_dtype) if bias is None else bias.dtype
        self.weight = nn.Parameter(QuantizedTensor.of(packed, device, dtype, False), False)
        is_plain = bias is not None and not isinstance(bias, nn.Parameter)
        self.register_parameter("bias", nn.Parameter(bias) if is_plain else bias)
        save_as_files(self)

    @property
    def packed(self) -> quant.QuantizedWeight:
        return self.weight.packed  # type: ignore[no-any-return]

    def forward(self, input: Tensor) -> Tensor:
        """The codes serve rows of any float type."""
        weight = self.weight
        is_usual = input.dtype == weight.dtype or not isinstance(weight, QuantizedTensor)
        if is_usual or torch._C._is_any_autocast_enabled():
            return nn.functional.linear(input, weight, self.bias)
        y = quant_operators.product(
            input, weight.packed_bytes, weight.description, None, None, False
        )
        return y if self.bias is None else y + self.bias

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weight={self.weight!r}"


def adopt(model: nn.Module) -> None:
    """Readies the modules that have been given quantised parameters."""
    for _, module, own, parameter in owned_parameters(model):
        if isinstance(parameter, QuantizedTensor):
            save_as_files(module)
            if type(module) is nn.Linear and own == "weight":
                module.__class__ = QuantizedLinear


def _encoder_of(model: Any) -> Callable[[str], list[int]]:
    @functools.cache
    def tokenizer() -> Any:
        try:
            return require("transformers", "calibration").AutoTokenizer.from_pretrained(
                model.name_or_path, trust_remote_code=False
            )
        except (OSError, ValueError):
            raise ArgumentError(
                "the model's tokenizer was not found: calibrate it with token ids"
            ) from None

    return lambda text: list(tokenizer().encode(text, verbose=False))


def quantize_(
    model: nn.Module,
    dtype: Any = None,
    group_size: int | str | None = None,
    *,
    calibration: Any = None,
    bits: float | None = None,
    skip: str | Collection[str] = ("lm_head",),
    include: str | Collection[str] = (),
    transposed: str | Collection[str] = (),
    **options: Any,
) -> nn.Module:
    """Quantises the weights of the model's linear layers and experts, in place, and returns it.

    `skip`, `include` and `transposed` hold patterns for names: of what to leave, of further
    parameters to quantise, and of those that are (in, out). The rest goes to `quant.quantize`.

    A language model of transformers may be given texts, or lists of token ids, as `calibration`.
    `bits` then chooses a type for each matrix, within that average size.
    """
    check_types(dtype, calibration, bits)
    recipe = Recipe(dtype, group_size, options, *map(patterns, (skip, include, transposed)))
    return replace_weights(model, recipe, calibration, bits)


def replace_weights(
    model: nn.Module, recipe: Recipe, calibration: Any, bits: float | None
) -> nn.Module:
    chosen, left = recipe.survey(model)
    if not chosen:
        report(model, left)
        raise ArgumentError("the model has no linear layer or expert to quantise")
    ready = {}
    if calibration is not None:
        samples = samples_of(calibration, _encoder_of(model), model)
        ready = calibrate(model, recipe, samples, bits, None)
    places = [place for place in owned_parameters(model) if place[0] in chosen]
    made: dict[int, nn.Parameter] = {}
    for name, _, _, parameter in places:
        if id(parameter) not in made:
            made[id(parameter)] = recipe.apply(name, parameter, chosen[name], ready.get(name))
    # Nothing has changed so far, so a failure leaves the model whole.
    for _, module, own, parameter in places:
        setattr(module, own, made[id(parameter)])
    adopt(model)
    if integration := sys.modules.get("smalti.torch._transformers"):
        integration.mark(model, recipe)
    report(model, left)
    return model


def dequantize_(model: nn.Module) -> nn.Module:
    """Gives the model plain parameters of its quantised ones' values, in place, and returns it."""
    places = [each for each in owned_parameters(model) if isinstance(each[3], QuantizedTensor)]
    made: dict[int, nn.Parameter] = {}
    for _, module, own, parameter in places:
        if id(parameter) not in made:
            values = parameter.dequantize().contiguous()
            made[id(parameter)] = nn.Parameter(values, parameter.requires_grad)
        setattr(module, own, made[id(parameter)])
        if type(module) is QuantizedLinear:
            module.__class__ = nn.Linear
    if integration := sys.modules.get("smalti.torch._transformers"):
        integration.unmark(model)
    return model
