"""Shows vLLM a quantised folder as the checkpoint of floats that its model expects."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import MergeModulelist

from smalti._errors import ArgumentError
from smalti._vllm.stand_ins import Source, StandIn
from smalti.quant._parts import Parts

Weights = Iterable[tuple[str, Tensor]]

_STACK = re.compile(r"(.*\bexperts)\.(gate_up|up|down)_proj")


def with_stand_ins(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in weights:
        is_file = tensor.dtype == torch.uint8 and tensor.ndim == 1
        yield name, Source(name, tensor).stand_in() if is_file else tensor


def stacks_experts(model_type: str) -> bool:
    """Whether transformers stacks experts that the family's checkpoints hold one by one."""
    conversions = get_checkpoint_conversion_mapping(model_type) or []
    steps = [step for each in conversions for step in getattr(each, "operations", [])]
    return any(isinstance(step, MergeModulelist) for step in steps)


def with_single_experts(
    block: str, gate: str, up: str | None, down: str, weights: Weights
) -> Iterator[tuple[str, Tensor]]:
    """Undoes that. The names are those of vLLM's model, for which an ungated up is a gate."""
    matrices = {"gate_up": (gate, up), "up": (gate,), "down": (down,)}
    for name, tensor in weights:
        if block == "block_sparse_moe":
            name = name.replace(".mlp.", f".{block}.")
        if not (stack := _STACK.fullmatch(name)):
            yield name, tensor
            continue
        own = matrices[stack[2]]
        for number, expert in enumerate(tensor.unbind()):
            for matrix, rows in zip(own, expert.chunk(len(own)), strict=True):
                yield f"{stack[1]}.{number}.{matrix}.weight", rows


def without_head(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """For a model that always multiplies by its embeddings, of which `convert` adds a copy."""
    head = table = None
    for name, tensor in weights:
        if name == "lm_head.weight" and isinstance(tensor, StandIn):
            head = tensor.owner
            continue
        table = tensor if name.endswith("embed_tokens.weight") else table
        yield name, tensor
    if isinstance(head, Source) and table is not None:
        sample = torch.from_numpy(Parts.of(head.weight())[::64].dequantize())
        if (sample - table[::64].cpu()).abs().max() > 1.01 * head.header.max_error:
            raise ArgumentError("vLLM's model has no head, and the folder's is not its embeddings")
