"""Writes a transformers model as GGUF, in the layout of llama.cpp's converter."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch


def random_blocks(kind: Any, rows: int, columns: int) -> Any:
    """Any bytes are a block, as long as its scales are finite."""
    length, size = gguf.GGML_QUANT_SIZES[kind]
    generator = np.random.default_rng([kind, rows, columns])
    count = rows * columns // length * size
    blocks = generator.bit_generator.random_raw(count // 8 + 1).view(np.uint8)[:count]
    blocks = blocks.reshape(rows, -1, size)
    if kind.name == "MXFP4":
        blocks[..., 0] = generator.integers(118, 124, blocks.shape[:2])
        return blocks.reshape(rows, -1)
    places = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "Q4_0": [0], "Q5_0": [0], "Q8_0": [0]}
    halves = places.get(kind.name, [0] if kind.name == "IQ4_NL" else [0, 2])
    reach = {"Q4_K": 500, "Q5_K": 1000, "Q6_K": 3000, "Q8_0": 128}.get(kind.name, 16)
    for at in halves:
        scales = generator.normal(size=(*blocks.shape[:2], 1)) * 0.1 / reach
        blocks[..., at : at + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def _parameters(model: Any) -> Iterator[tuple[str, Any]]:
    """With the experts' gates apart from their ups."""
    for name, parameter in model.named_parameters():
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), parameter.chunk(2, 1), strict=True):
                yield name.replace("gate_up_proj", f"{part}_proj.weight"), half
        else:
            yield name + ".weight" * name.endswith("experts.down_proj"), parameter


def _add_rotation(writer: Any, model: Any) -> None:
    stated = model.config.rope_parameters
    stated = stated.get("full_attention", stated)
    writer.add_rope_freq_base(stated["rope_theta"])
    if stated["rope_type"] == "llama3":
        rotary = model.model.rotary_emb.inv_freq
        plain = stated["rope_theta"] ** -(torch.arange(len(rotary)) / len(rotary))
        writer.add_tensor("rope_freqs.weight", (plain / rotary).numpy())
    elif stated["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(stated["rope_type"]))
        writer.add_rope_scaling_factor(stated["factor"])
    if stated["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(stated["original_max_position_embeddings"])


def write_gguf(
    path: Path,
    model: Any,
    kind_of: Callable[[str], Any] = lambda name: None,
    edit: Callable[[Any], Any] = lambda writer: None,
    **splitting: Any,
) -> Path:
    """A matrix that gets a kind becomes random blocks of it. The model is given their values,
    unless it is on the meta device."""
    config, names = (
        model.config,
        {"gemma3_text": "gemma3", "mixtral": "llama", "qwen3_moe": "qwen3moe"},
    )
    family = names.get(config.model_type, config.model_type)
    heads, layers = config.num_attention_heads, config.num_hidden_layers
    writer = gguf.GGUFWriter(path, family, **splitting)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    if family == "gpt2":
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_key_length(model.model.layers[0].self_attn.head_dim)
        _add_rotation(writer, model)
    if hasattr(config, "num_local_experts"):
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if family == "qwen3moe":
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if "gemma" in family:
        writer.add_sliding_window(config.sliding_window)
    if family == "gemma2":
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        writer.add_final_logit_softcapping(config.final_logit_softcapping)
    edit(writer)
    known = gguf.get_tensor_name_map(getattr(gguf.MODEL_ARCH, family.upper()), layers)
    for source, parameter in _parameters(model):
        name = known.get_name(source, try_suffixes=(".weight", ".bias"))
        if parameter.is_meta and kind_of(name) and parameter.ndim == 2:
            blocks = random_blocks(kind_of(name), *parameter.shape)
            writer.add_tensor(name, blocks, raw_dtype=kind_of(name))
            continue
        values = np.ones(parameter.shape, "f") if parameter.is_meta else parameter.detach().numpy()
        if family == "gpt2" and ".h." in source:
            values = values.T
        rows = np.arange(len(values))
        if family == "llama" and (".attn_q." in name or ".attn_k." in name):
            rows = (
                rows.reshape(-1, 2, model.model.layers[0].self_attn.head_dim // 2)
                .swapaxes(1, 2)
                .ravel()
            )
        if kind := kind_of(name) if values.ndim == 2 else None:
            blocks = random_blocks(kind, *values.shape)
            values[rows] = gguf.dequantize(blocks, kind)
            writer.add_tensor(name, blocks, raw_dtype=kind)
        else:
            writer.add_tensor(name, values[rows] + np.float32("gemma" in family and "norm" in name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add_vocabulary(writer: Any, tokenizer: Any, kind: str) -> None:
    """That of a byte-level tokenizer of transformers, whose way of cutting words is `kind`."""
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(kind)
    writer.add_token_list(tokens)
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_token_types(
        [3 if i in tokenizer.added_tokens_decoder else 1 for i in range(len(tokens))]
    )
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)
