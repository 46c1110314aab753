"""Small random models of each family."""

import numpy as np
import tokenizers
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
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 4.0,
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
    "qwen3": {**SIZES, "head_dim": 32, "rope_parameters": YARN},
    "qwen3_moe": {
        **SIZES,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "mlp_only_layers": [0],
    },
    "mixtral": {**SIZES, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma3_text": {
        **SIZES,
        "head_dim": 32,
        "sliding_window": 20,
        "query_pre_attn_scalar": 24,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 4.0},
        },
    },
    "gpt_oss": {
        **SIZES,
        "head_dim": 16,
        "sliding_window": 20,
        "swiglu_limit": 1.5,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": {**YARN, "truncate": False},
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


def bytewise_tokenizer(**settings):
    """A token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **settings)
