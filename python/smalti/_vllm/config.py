"""Smalti as one of vLLM's quantisation methods.

Every process of vLLM imports this, whatever it serves, so the rest is imported when it is needed.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from smalti._errors import ArgumentError
from smalti.quant._files import check_folder_version

#: In vLLM, these multiply by their embeddings whatever their configuration says.
_WITHOUT_HEAD = {"gemma2"}


def register() -> None:
    register_quantization_config("smalti")(SmaltiVllmConfig)


class SmaltiVllmConfig(QuantizationConfig):  # type: ignore[misc]
    def __init__(self, stated: dict[str, Any] | None = None) -> None:
        if stated is None:
            raise ArgumentError("the model is not quantised: serve what `smalti quantize` writes")
        check_folder_version(stated, "vLLM")
        super().__init__()
        self._model_type = ""
        #: As the model's checkpoints call the experts' block, and their gate, up and down.
        self._expert_names: tuple[str, str, str | None, str] | None = None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> SmaltiVllmConfig:
        return cls(config)

    def maybe_update_config(self, model_name: str, hf_config: Any = None, **_: Any) -> None:
        self._model_type = hf_config.get_text_config().model_type
        if self._model_type == "llama4_text":
            raise ArgumentError(
                "vLLM's Llama 4 reorders a weight's bytes before Smalti gets them, so it cannot "
                "run this folder: load it with transformers"
            )

    def get_name(self) -> str:
        return "smalti"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        from vllm.platforms import current_platform

        return [torch.bfloat16, torch.float16, *[torch.float32] * current_platform.is_cpu()]

    @classmethod
    def get_min_capability(cls) -> int:
        return 75

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from smalti._vllm import layers

        method = layers.method_of(layer, prefix)
        if isinstance(method, layers.SmaltiExpertsMethod):
            self._expert_names = (
                prefix.split(".")[-2],
                layer.ckpt_gate_proj_name,
                layer.ckpt_up_proj_name,
                layer.ckpt_down_proj_name,
            )
        return method

    def get_checkpoint_weight_mapper(self) -> Any:
        """Nested modules apply it again, which changes nothing."""
        from vllm.model_executor.models.utils import WeightsMapper

        from smalti._vllm import checkpoint

        steps: list[Any] = [checkpoint.with_stand_ins]
        if self._expert_names and checkpoint.stacks_experts(self._model_type):
            steps.append(functools.partial(checkpoint.with_single_experts, *self._expert_names))
        if self._model_type in _WITHOUT_HEAD:
            steps.append(checkpoint.without_head)
        return WeightsMapper(weights_transforms=steps)
