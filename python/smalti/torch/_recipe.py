"""Which of a model's parameters are quantised, and how."""

from __future__ import annotations

import dataclasses
import fnmatch
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from smalti import quant
from smalti._errors import ArgumentError
from smalti.torch._tensor import QuantizedTensor

_EXPERTS = re.compile("expert|moe", re.IGNORECASE)
#: Modules of transformers that keep (in, out), and do not say so by an `is_transposed`.
_TRANSPOSED = ("Conv1D", "Llama4TextExperts")
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def patterns(given: str | Collection[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def owned_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Each place that holds a parameter: its full name, the module, its name there, and itself."""
    for path, module in model.named_modules(remove_duplicate=False):
        for own, parameter in list(module._parameters.items()):
            if parameter is not None:
                yield f"{path}.{own}" if path else own, module, own, parameter


def _matches(name: str, wanted: Collection[str]) -> bool:
    """A pattern is for the end of the name of a parameter, or of that of its module."""
    names = f".{name}", f".{name.rpartition('.')[0]}"
    return any(fnmatch.fnmatchcase(each, f"*.{pattern}") for each in names for pattern in wanted)


def _is_from_transformers(module: nn.Module, names: Collection[str]) -> bool:
    return any(
        kind.__name__ in names and kind.__module__.startswith("transformers")
        for kind in type(module).__mro__
    )


def _objection(name: str, module: nn.Module, own: str, parameter: Tensor) -> str | None:
    """Why the parameter is not taken for the weight of a product."""
    kind = type(module).__name__
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        return "embeddings"
    if isinstance(module, nn.modules.conv._ConvNd):
        return "convolutions"
    if "Router" in kind:
        return "routers"
    if parameter.ndim == 3:
        is_product = min(parameter.shape[1:]) > 1 and _EXPERTS.search(f"{name} {kind}") is not None
    elif isinstance(module, nn.MultiheadAttention):
        is_product = own in _ATTENTION_WEIGHTS
    else:
        is_linear = isinstance(module, nn.Linear) or _is_from_transformers(module, ["Conv1D"])
        is_product = is_linear and own == "weight"
    return None if is_product else "not known to be multiplied (see `include`)"


@dataclasses.dataclass(frozen=True)
class Recipe:
    dtype: Any
    group_size: int | str | None
    options: Mapping[str, Any]
    skip: list[str]
    include: list[str]
    transposed: list[str]

    def survey(
        self, model: nn.Module, ties: Mapping[str, str] | None = None
    ) -> tuple[dict[str, bool], dict[str, str]]:
        """The parameters to quantise, with whether each is (in, out); and why each other matrix is
        left. Tied parameters go one way. `ties` names those that are not yet one object."""
        places = {each[0]: each[1:] for each in owned_parameters(model)}
        tied: dict[int, list[str]] = defaultdict(list)
        for name, (_, _, parameter) in places.items():
            if parameter.ndim > 1 and not isinstance(parameter, QuantizedTensor):
                source = (ties or {}).get(name)
                tied[id(places[source][2] if source in places else parameter)].append(name)
        chosen, left = {}, {}
        for names in tied.values():
            objections = {
                name: None if _matches(name, self.include) else _objection(name, *places[name])
                for name in names
            }
            parameter = places[names[0]][2]
            if any(_matches(name, self.skip) for name in names):
                left.update(dict.fromkeys(names, "skipped, or tied to what is"))
            elif type(parameter) is not nn.Parameter or not parameter.is_floating_point():
                left.update(dict.fromkeys(names, "not plain floats"))
            elif parameter.numel() == 0:
                left.update(dict.fromkeys(names, "empty"))
            elif all(objections.values()):
                left.update({name: str(objection) for name, objection in objections.items()})
            else:
                user = next(name for name in names if objections[name] is None)
                chosen.update(dict.fromkeys(names, self._is_transposed(user, places[user][0])))
        return chosen, left

    def _is_transposed(self, name: str, module: nn.Module) -> bool:
        says_so = getattr(module, "is_transposed", False) is True
        return (
            says_so or _matches(name, self.transposed) or _is_from_transformers(module, _TRANSPOSED)
        )

    def quantize(
        self, name: str, values: Tensor, is_transposed: bool, dtype: Any = None, moments: Any = None
    ) -> quant.QuantizedWeight:
        """Unless a type is given, to the recipe's. It has none where `bits` chooses the layers'."""
        try:
            if values.is_meta:
                raise ArgumentError("it is on the meta device, and has no values")
            upright = values.detach().mT if is_transposed else values.detach()
            options = self.options if moments is None else {**self.options, "moments": moments}
            return quant.quantize(
                upright, dtype or self.dtype or "int8", self.group_size, **options
            )
        except ArgumentError as error:
            layer = name.removesuffix(".weight")
            raise ArgumentError(f"{layer} cannot be quantised: {error}") from None

    def apply(
        self,
        name: str,
        values: Tensor,
        is_transposed: bool,
        ready: quant.QuantizedWeight | None = None,
    ) -> nn.Parameter:
        weight = ready or self.quantize(name, values, is_transposed)
        with torch.inference_mode(False):
            tensor = QuantizedTensor.of(weight, values.device, values.dtype, is_transposed)
            return nn.Parameter(tensor, requires_grad=False)


def report(model: nn.Module, left: Mapping[str, str]) -> None:
    """Says which matrices are still floats. Layers that differ only in number are named once."""
    if not left:
        return
    reasons: dict[str, dict[str, None]] = defaultdict(dict)
    for name, reason in left.items():
        reasons[reason][re.sub(r"(?<=\.)\d+(?=\.)", "*", name)] = None
    matrices = [each for each in model.parameters() if each.ndim > 1]
    floats = sum(each.numel() for each in matrices if not isinstance(each, QuantizedTensor))
    logging.getLogger("smalti").warning(
        "Smalti left %.1f%% of the elements of the model's matrices unquantised:\n%s",
        100 * floats / max(sum(each.numel() for each in matrices), 1),
        "\n".join(f"  {reason}: {', '.join(names)}" for reason, names in reasons.items()),
    )
