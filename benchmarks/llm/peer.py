"""The same model in transformers, with PyTorch's int4 product and a cache of a fixed size."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.llm.random_model import GROUP, RandomCheckpoint
from smalti.llm._folder import names_of
from smalti.quant._codes import unpack_rows
from smalti.quant._parts import Parts


class Int4Linear(torch.nn.Module):
    def __init__(self, parts: Parts, bias: Any, device: str) -> None:
        super().__init__()
        codes = torch.from_numpy(parts.codes).to(device)
        if device == "cpu":
            wide = torch.stack([codes & 15, codes >> 4], -1).flatten(1).int()
            self.packed = torch._convert_weight_to_int4pack_for_cpu(wide, 8)
            self.multiply = torch._weight_int4pack_mm_for_cpu
        else:
            self.packed = torch._convert_weight_to_int4pack(codes << 4 | codes >> 4, 8)
            self.multiply = torch._weight_int4pack_mm
        scales = parts.scales.astype(np.float32)
        middles = (8.0 - unpack_rows(parts.zeros, 4, scales.shape[1])) * scales
        self.groups = torch.from_numpy(np.stack([scales.T, middles.T], -1)).to(device).bfloat16()
        self.groups = self.groups.contiguous()
        self.bias = None if bias is None else torch.from_numpy(bias).to(device).bfloat16()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.multiply(x.flatten(0, -2), self.packed, GROUP, self.groups)
        y = y.view(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias


class FixedCache:
    """Each step writes the last place, and attends to all."""

    def __init__(self, config: Any, batch: int, length: int, device: str) -> None:
        shape = (2, batch, config.num_key_value_heads, length, config.head_dim)
        self.both = torch.randn(shape, device=device, dtype=torch.bfloat16)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        self.both[0, :, :, -1:], self.both[1, :, :, -1:] = keys, values
        return self.both[0], self.both[1]


def peer_of(config: dict[str, Any], checkpoint: RandomCheckpoint, device: str) -> Any:
    """With two layers, and the attention that applies Gemma's cap.

    The experts of a random mixture are all equal, so one plain network stands for them.
    """
    options = {**config, "num_hidden_layers": 2, "tie_word_embeddings": False}
    has_experts = "moe_intermediate_size" in config
    if has_experts:
        options |= {"mlp_only_layers": [0, 1], "intermediate_size": config["moe_intermediate_size"]}
    settings = transformers.AutoConfig.for_model(**options)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager")
    decoder, is_gemma = model.model, checkpoint.architecture.is_gemma
    for role, pattern in names_of(checkpoint.architecture.family).items():
        owner = model if role == "head" else decoder
        if pattern.format(0) not in dict(owner.named_modules()):
            continue
        is_expert = has_experts and role in ("gate", "up", "down")
        weight = checkpoint.weight(f"expert_{role}" if is_expert else role)
        for name in {pattern.format(layer) for layer in range(2)}:
            if isinstance(weight, Parts):
                owner.set_submodule(name, Int4Linear(weight, checkpoint.bias(role), device))
                continue
            bits = (weight if weight.ndim == 2 else (weight - is_gemma).astype("bfloat16")).view(
                "i2"
            )
            values = torch.from_numpy(bits).to(device).view(torch.bfloat16)
            owner.get_submodule(name).weight = torch.nn.Parameter(values, requires_grad=False)
    decoder.rotary_emb = type(decoder.rotary_emb)(settings).to(device)
    if is_gemma:
        decoder.embed_tokens.embed_scale = torch.tensor(settings.hidden_size**0.5, device=device)
    return model.eval()


@torch.no_grad()
def decoding_step(
    model: Any, layers: int, batch: int, length: int, compiles: bool
) -> Callable[[], Any]:
    """One greedy step of that many layers: on a GPU, the replay of a graph.

    It uses PyTorch's fused attention, which leaves Gemma's cap out.
    """
    decoder, settings = model.model, model.config
    device = decoder.embed_tokens.weight.device.type
    settings._attn_implementation = "sdpa"
    stack = [copy.deepcopy(decoder.layers[0], {id(settings): settings}) for _ in range(layers)]
    for layer in stack:
        layer.self_attn.attn_logit_softcapping = None
    caches = [FixedCache(settings, batch, length, device) for _ in stack]
    ids = torch.zeros(batch, 1, dtype=torch.long, device=device)
    positions = torch.full_like(ids, length - 1)

    def through(layer: Any, x: torch.Tensor, turns: Any, cache: FixedCache) -> torch.Tensor:
        return layer(x, position_embeddings=turns, past_key_values=cache)

    run = torch.compile(through, fullgraph=True, dynamic=False) if compiles else through

    @torch.no_grad()
    def step() -> None:
        x = decoder.embed_tokens(ids)
        turns = decoder.rotary_emb(x, positions)
        for layer, cache in zip(stack, caches, strict=True):
            x = run(layer, x, turns, cache)
        ids.copy_(model.lm_head(decoder.norm(x)).argmax(-1))

    step()
    if device == "cpu":
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def replay(_: Any = step) -> Any:  # The step holds the graph's tensors.
        graph.replay()
        return ids.tolist()

    return replay
