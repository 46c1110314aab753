"""Small random models of each family, and their files in each format."""

import functools

import gguf
import numpy as np
import torch
import transformers

SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
STRETCHED = {
    "rope_type": "llama3",
    "rope_theta": 1000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
OPTIONS = {
    "llama": {**SIZES, "rope_parameters": STRETCHED},
    "mistral": {**SIZES, "sliding_window": 20},
    "qwen2": {**SIZES, "use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1},
    "gemma2": {
        **SIZES,
        "head_dim": 32,
        "sliding_window": 20,
        "query_pre_attn_scalar": 24,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gpt2": {
        "vocab_size": 320,
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 256,
        "bos_token_id": None,
        "eos_token_id": None,
    },
}


def random_model(family, **changes):
    """Every norm and bias is random too, so that a forgotten one shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**OPTIONS[family], **changes})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.3 * torch.randn_like(parameter)
            else:
                parameter.normal_(std=1.2 / 64**0.5)
    return model.eval()


def tokens(count, seed=0):
    return np.random.default_rng([count, seed]).integers(320, size=count).tolist()


@torch.no_grad()
def logits_of(model, ids):
    return model(torch.tensor([ids])).logits[0].float().numpy()


def greedy(model, ids, count):
    made = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)
    return made[0, len(ids) :].tolist()


def assert_logits_match(found, wanted, tolerance=1e-4):
    assert found.shape == wanted.shape and found.dtype == np.float32
    assert np.linalg.norm(found - wanted) <= tolerance * np.linalg.norm(wanted)


def random_blocks(kind, rows, columns):
    """Any bytes are a block, as long as its scales are finite."""
    length, size = gguf.GGML_QUANT_SIZES[kind]
    generator = np.random.default_rng([kind, rows, columns])
    blocks = generator.integers(256, size=(rows, columns // length, size), dtype=np.uint8)
    if kind.name == "MXFP4":
        blocks[..., 0] = generator.integers(118, 124, blocks.shape[:2])
        return blocks.reshape(rows, -1)
    halves = {"Q6_K": [208], "Q4_0": [0], "Q5_0": [0], "Q8_0": [0]}.get(kind.name, [0, 2])
    reach = {"Q4_K": 500, "Q5_K": 1000, "Q6_K": 3000, "Q8_0": 128}.get(kind.name, 16)
    for at in halves:
        scales = generator.normal(size=(*blocks.shape[:2], 1)) * 0.1 / reach
        blocks[..., at : at + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def write_gguf(path, model, kind_of=lambda name: None, edit=lambda writer: None):
    """As llama.cpp's converter lays a model out. A matrix that gets a kind becomes random blocks of
    it, and the model is given their values."""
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
    names = _names(family, layers)
    for source, parameter in model.named_parameters():
        name = names.get_name(source, try_suffixes=(".weight", ".bias"))
        values = parameter.detach().numpy()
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


@functools.cache
def _names(family, layers):
    return gguf.get_tensor_name_map(getattr(gguf.MODEL_ARCH, family.upper()), layers)
