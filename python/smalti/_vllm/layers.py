"""The methods of vLLM's layers. Each learns only from what is loaded whether it is quantised."""

from __future__ import annotations

import hashlib
import json
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.utils import set_weight_attrs

from smalti._errors import ArgumentError
from smalti._vllm.products import Activation, Mixture, Product
from smalti._vllm.stand_ins import Slot


def method_of(layer: nn.Module, prefix: str) -> Any:
    if isinstance(layer, GateLinear):  # vLLM has its own kernels for a router.
        return UnquantizedLinearMethod()
    if isinstance(layer, (LinearBase, ParallelLMHead)):
        return SmaltiLinearMethod(prefix)
    return SmaltiExpertsMethod(layer.moe_config) if isinstance(layer, RoutedExperts) else None


def _add_parameter(layer: nn.Module, name: str, parameter: Tensor, attributes: Any) -> None:
    layer.register_parameter(name, parameter)
    set_weight_attrs(parameter, attributes)


def _add_to_cache_key(vllm_config: Any, *products: Product) -> None:
    """vLLM reuses a compiled graph unchecked if the configuration is the same. That does not name
    each weight's format, so a folder that was quantised again would run with the old ones."""
    settings = vllm_config.additional_config
    facts = settings.get("smalti"), [each.traced_facts for each in products]
    settings["smalti"] = hashlib.sha256(json.dumps(facts).encode()).hexdigest()


class SmaltiLinearMethod(LinearMethodBase):  # type: ignore[misc]
    def __init__(self, prefix: str) -> None:
        self._prefix, self._vllm_config = prefix, get_current_vllm_config()
        self._plain = UnquantizedLinearMethod()

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        shape = sum(output_partition_sizes), input_size_per_partition
        self._slot = Slot(self._prefix, shape, params_dtype)
        axes = {"output_dim": 0, "input_dim": 1}
        _add_parameter(layer, "weight", self._slot.parameter(), {**axes, **attributes})

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        layer.quant_method = embed_tokens.quant_method
        return embed_tokens.quant_method.tie_weights(layer, embed_tokens)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        pieces = self._slot.take()
        del layer.weight
        if len(pieces) == 1 and isinstance(pieces[0], Tensor):
            layer.weight = nn.Parameter(pieces[0].to(self._slot.device), requires_grad=False)
            layer.quant_method = self._plain
            self._plain.process_weights_after_loading(layer)
            return
        # vLLM's LoRA finds the layer's device under this name.
        layer.qweight = Product(pieces, self._slot)
        _add_to_cache_key(self._vllm_config, layer.qweight)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        result = layer.qweight(x)
        return result if bias is None else result + bias


class SmaltiExpertsMethod(FusedMoEMethodBase):  # type: ignore[misc]
    def create_weights(
        self,
        layer: nn.Module,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        moe, inner, name = self.moe, intermediate_size_per_partition, layer.layer_name
        if moe.is_lora_enabled:
            raise ArgumentError(f"Smalti cannot add LoRA adapters to the experts of {name}")
        self._vllm_config = get_current_vllm_config()
        self._activation = Activation(
            moe.activation.value, moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
        )
        self._activation.check(name)
        shapes = {
            "w13": (inner * (1 + moe.is_act_and_mul), hidden_size),
            "w2": (hidden_size, inner),
        }
        self._slots = []
        for own, shape in shapes.items():
            self._slots.append(Slot(f"{name}.{own}_weight", (num_experts, *shape), params_dtype))
            _add_parameter(layer, f"{own}_weight", self._slots[-1].parameter(), attributes)
            if moe.has_bias:
                bias = torch.zeros(num_experts, shape[0], dtype=params_dtype)
                _add_parameter(layer, f"{own}_bias", nn.Parameter(bias, False), attributes)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        up, down = self._slots
        layer.mixture = Mixture(up, down, self._activation, layer.apply_router_weight_on_input)
        del layer.w13_weight, layer.w2_weight
        _add_to_cache_key(self._vllm_config, layer.mixture.up, layer.mixture.down)

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        """That is for vLLM's own kernels."""

    def apply(
        self, layer: nn.Module, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        """The layer's runner computes any shared experts."""
        if layer.expert_map is not None:  # Each process has some of the experts, whole.
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        biases = (layer.w13_bias, layer.w2_bias) if self.moe.has_bias else ()
        return layer.mixture(x, topk_weights, topk_ids, *biases)
