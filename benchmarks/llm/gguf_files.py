"""Writes a transformers model as GGUF, in the layout of llama.cpp's converter."""

import json
from collections.abc import Callable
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
    halves = {"Q6_K": [208], "Q4_0": [0], "Q5_0": [0], "Q8_0": [0]}.get(kind.name, [0, 2])
    reach = {"Q4_K": 500, "Q5_K": 1000, "Q6_K": 3000, "Q8_0": 128}.get(kind.name, 16)
    for at in halves:
        scales = generator.normal(size=(*blocks.shape[:2], 1)) * 0.1 / reach
        blocks[..., at : at + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def write_gguf(
    path: Path,
    model: Any,
    kind_of: Callable[[str], Any] = lambda name: None,
    edit: Callable[[Any], Any] = lambda writer: None,
) -> Path:
    """A matrix that gets a kind becomes random blocks of it. The model is given their values,
    unless it is on the meta device."""
    config, family = model.config, model.config.model_type
    heads, layers = config.num_attention_heads, config.num_hidden_layers
    writer = gguf.GGUFWriter(path, family)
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
        base, rotary = config.rope_parameters["rope_theta"], model.model.rotary_emb.inv_freq
        writer.add_rope_freq_base(base)
        if config.rope_parameters["rope_type"] != "default":
            plain = base ** -(torch.arange(len(rotary)) / len(rotary))
            writer.add_tensor("rope_freqs.weight", (plain / rotary).numpy())
    if family == "gemma2":
        writer.add_key_length(config.head_dim)
        writer.add_sliding_window(config.sliding_window)
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        writer.add_final_logit_softcapping(config.final_logit_softcapping)
    edit(writer)
    names = gguf.get_tensor_name_map(getattr(gguf.MODEL_ARCH, family.upper()), layers)
    for source, parameter in model.named_parameters():
        name = names.get_name(source, try_suffixes=(".weight", ".bias"))
        if parameter.is_meta and kind_of(name) and parameter.ndim == 2:
            blocks = random_blocks(kind_of(name), *parameter.shape)
            writer.add_tensor(name, blocks, raw_dtype=kind_of(name))
            continue
        values = np.ones(parameter.shape, "f") if parameter.is_meta else parameter.detach().numpy()
        if family == "gpt2" and ".h." in source:
            values = values.T
        rows = np.arange(len(values))
        if family == "llama" and (".attn_q." in name or ".attn_k." in name):
            rows = rows.reshape(-1, 2, config.head_dim // 2).swapaxes(1, 2).ravel()
        if kind := kind_of(name) if values.ndim == 2 else None:
            blocks = random_blocks(kind, *values.shape)
            values[rows] = gguf.dequantize(blocks, kind)
            writer.add_tensor(name, blocks, raw_dtype=kind)
        else:
            writer.add_tensor(
                name, values[rows] + np.float32(family == "gemma2" and "norm" in name)
            )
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
