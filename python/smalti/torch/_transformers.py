"""Smalti as one of transformers' quantisers. docs/pytorch.md describes the folder."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Iterator
from typing import Any

import safetensors
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from smalti import _core, quant
from smalti._errors import ArgumentError
from smalti._frameworks import on_host
from smalti.quant._codes import type_name
from smalti.quant._files import FOLDER_VERSION, MIXED_TYPE, check_folder_version
from smalti.quant._formats import check_types
from smalti.torch._layers import adopt, dequantize_, replace_weights
from smalti.torch._recipe import Recipe, patterns, report
from smalti.torch._state import from_file


def _for_json(name: str, value: Any) -> Any:
    if value is None or type(value) in (bool, int, str):
        return value
    return type_name(value) if name.endswith("dtype") else on_host(value).tolist()


@register_quantization_config("smalti")
class SmaltiConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """A `quantization_config` for `from_pretrained`. The arguments are those of `quantize_`."""

    __module__ = "smalti.torch"

    def __init__(
        self,
        dtype: Any = None,
        group_size: int | str | None = None,
        *,
        calibration: Any = None,
        bits: float | None = None,
        skip: str | Collection[str] = ("lm_head",),
        include: str | Collection[str] = (),
        transposed: str | Collection[str] = (),
        **options: Any,
    ) -> None:
        # A mistake shows now, and not after a download.
        check_types(dtype, calibration, bits)
        width = 16 if options.get("order") is None else len(options["order"])
        quant.quantize([[0.0] * width], dtype or "uint4", group_size, **options)
        self.quant_method = "smalti"
        self.format_version = FOLDER_VERSION
        self.dtype = _for_json("dtype", dtype)
        self.group_size = _for_json("group_size", group_size)
        self.skip, self.include, self.transposed = map(patterns, (skip, include, transposed))
        self.options = {name: _for_json(name, value) for name, value in options.items()}
        is_one = calibration is None or isinstance(calibration, str)
        self._calibration = calibration if is_one else list(calibration), bits

    def to_dict(self) -> dict[str, Any]:
        """Without the texts, which a folder has no use for."""
        stated = copy.deepcopy(
            {name: value for name, value in vars(self).items() if name[0] != "_"}
        )
        return {**stated, "dtype": self.dtype or MIXED_TYPE}

    @classmethod
    def from_dict(cls, stated: Any, return_unused_kwargs: bool = False, **unused: Any) -> Any:
        check_folder_version(stated, "transformers")
        fields = {name: stated[name] for name in stated.keys() - {"quant_method", "format_version"}}
        config = cls(**fields.pop("options", {}), **fields)
        return (config, unused) if return_unused_kwargs else config

    def _recipe(self) -> Recipe:
        lists = self.skip, self.include, self.transposed
        return Recipe(self.dtype, self.group_size, self.options, *lists)


def _outermost(module: nn.Module) -> Iterator[Any]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def _save_as_it_is(model: Any) -> None:
    """transformers would cut stacked experts apart again, and a weight's file cannot be cut."""
    model._weight_conversions = []


def mark(module: nn.Module, recipe: Recipe) -> None:
    """So that `save_pretrained` writes a folder that says how to load it."""
    lists = {name: getattr(recipe, name) for name in ("skip", "include", "transposed")}
    for model in _outermost(module):
        config = SmaltiConfig(
            recipe.dtype or MIXED_TYPE, recipe.group_size, **lists, **recipe.options
        )
        model.config.quantization_config = config
        _save_as_it_is(model)


def unmark(module: nn.Module) -> None:
    for model in _outermost(module):
        if isinstance(config := getattr(model.config, "quantization_config", None), SmaltiConfig):
            SmaltiQuantizer(config).remove_quantization_config(model)
            model._weight_conversions = None


class _Quantize(ConversionOps):  # type: ignore[misc]
    """Gets each weight as soon as it is read, so only that one is ever held in floats."""

    def __init__(self, hf_quantizer: SmaltiQuantizer) -> None:
        self.hf_quantizer = hf_quantizer

    def convert(self, tensors: dict[str, Any], model: Any, **_: Any) -> dict[str, Any]:
        chosen, recipe = self.hf_quantizer.chosen, self.hf_quantizer.quantization_config._recipe()
        for name in tensors.keys() & chosen.keys():
            values = tensors[name][0] if isinstance(tensors[name], list) else tensors[name]
            if values.shape != (shape := model.get_parameter(name).shape):
                raise ArgumentError(f"{name} is {tuple(values.shape)}, not {tuple(shape)}")
            tensors[name] = recipe.apply(name, values, chosen[name])
        return tensors


class _Unpack(ConversionOps):  # type: ignore[misc]
    """Turns the file of a weight into its parameter."""

    #: transformers leaves alone the type of what is bound for an operation that has this.
    hf_quantizer = True

    def convert(
        self, tensors: dict[str, Any], model: Any, full_layer_name: str, **_: Any
    ) -> dict[str, Any]:
        [[file]] = tensors.values()
        like = torch.empty_like(model.get_parameter(full_layer_name), device="meta")
        tensor = from_file(full_layer_name, file, like)
        return {full_layer_name: nn.Parameter(tensor, requires_grad=False)}


def _files_among(paths: Collection[str]) -> Iterator[str]:
    for path in paths:
        if not str(path).endswith(".safetensors"):
            continue
        with safetensors.safe_open(path, "pt") as shard:
            for name in shard.keys():  # noqa: SIM118
                stated = shard.get_slice(name)
                if stated.get_dtype() == "U8" and len(stated.get_shape()) == 1:
                    yield name


@register_quantizer("smalti")
class SmaltiQuantizer(HfQuantizer):  # type: ignore[misc]
    quantization_config: SmaltiConfig
    chosen: dict[str, bool]
    is_trainable = True
    is_compileable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ArgumentError(
                "quantised weights cannot be offloaded: give a device_map of GPUs alone, or the CPU"
            )

    def _process_model_before_weight_loading(self, model: Any, **given: Any) -> None:
        ties = model.all_tied_weights_keys
        self.chosen, self._left = self.quantization_config._recipe().survey(model, ties)
        self._files: list[str] = []
        self._has_own_names = True
        if not self.pre_quantized:
            # Calibration needs the whole model, and so waits until that is loaded.
            self.chosen = self.chosen if self.quantization_config._calibration[0] is None else {}
            return
        if given.get("checkpoint_files") is None:
            raise ArgumentError("a quantised model is loaded from its folder, not a state_dict")
        shapes = {name: each.shape for name, each in model.state_dict().items()}
        prefix = f"{model.base_model_prefix}."
        for name in _files_among(given["checkpoint_files"]):
            forms = name, prefix + name, name.removeprefix(prefix)
            shape = next((shapes[each] for each in forms if each in shapes), None)
            self._has_own_names &= shape is not None
            if shape is None or len(shape) > 1:
                self._files.append(name)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return not self.pre_quantized and param_name in self.chosen

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """For a device map, and for the memory that transformers reserves."""
        if param_name not in self.chosen:
            return param.element_size()  # type: ignore[no-any-return]
        config = self.quantization_config
        sample = quant.quantize([[0.0] * 16], config.dtype, config.group_size)
        group = sample.group_size if isinstance(sample.group_size, int) else param.shape[-1]
        return _core.type_bits(sample.dtype) / 8 + 7 / group

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any, **__: Any) -> Any:
        if not self.pre_quantized:
            return weight_conversions
        # The folder has the model's own layout, so nothing is to be merged or transposed.
        kept = [each for each in weight_conversions if not isinstance(each, WeightConverter)]
        kept, names = [] if self._has_own_names else kept, self._files
        for each in kept:
            names = [each.rename_source_key(name)[0] for name in names]
        return kept + [
            WeightConverter(f"^{re.escape(name)}$", name, [_Unpack()])
            for name in {*names, *self._files}
        ]

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        config = self.quantization_config
        if not self.pre_quantized and config._calibration[0] is not None:
            return replace_weights(model, config._recipe(), *config._calibration)
        adopt(model)
        _save_as_it_is(model)
        if not self.pre_quantized:
            floats = [
                name for name in self.chosen if type(model.get_parameter(name)) is nn.Parameter
            ]
            report(model, {**self._left, **dict.fromkeys(floats, "not in the checkpoint")})
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        return dequantize_(model).to(dtype)
