"""Reads the config.json of a transformers model. An option that it does not know is refused."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from smalti._errors import ArgumentError
from smalti.llm._architecture import UNBOUNDED, Activation, Architecture, Mixture, windows_in_turns
from smalti.llm._options import Options
from smalti.llm._rotation import read_rotation

_CLASSES = {
    "gemma2": "Gemma2ForCausalLM",
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma3_text": "Gemma3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "gpt_oss": "GptOssForCausalLM",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
#: What transformers takes for an option that a file leaves out, where families differ.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma2": {"head_dim": 256, "attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    "gemma3": {
        "head_dim": 256,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
    },
    "gpt_oss": {
        "head_dim": 64,
        "attention_bias": True,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
    },
    "mixtral": {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
    "qwen3": {"head_dim": 128},
}
_GPT_OSS_ROTATION = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
#: The options of Gemma 3 that are about images.
_OF_IMAGES = {
    *("vision_config", "mm_tokens_per_image", "boi_token_index", "eoi_token_index"),
    "image_token_index",
}
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}
#: Options that do not change what a model infers, or that are read elsewhere.
_IDLE = {
    *("attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop", "initializer_range"),
    *(
        "bos_token_id",
        "eos_token_id",
        "pad_token_id",
        "quantization_config",
        "torch_dtype",
        "dtype",
    ),
    *("cache_implementation", "use_cache", "gradient_checkpointing", "pretraining_tp", "n_ctx"),
    *("is_llama_config", "transformers.js_config", "transformers_version", "task_specific_params"),
    *("tokenizer_class", "id2label", "label2id", "reorder_and_upcast_attn", "sliding_window_size"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
    *("experts_per_token", "initial_context_length"),
}
_IDLE_PREFIXES = ("_", "summary_", "unsloth_")
#: Options of which only one value is supported.
_FIXED = {
    "add_cross_attention": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}


@contextlib.contextmanager
def other_families_elsewhere() -> Iterator[None]:
    """Adds the way out to the refusal of a family."""
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(
            f"{error}. Any other family runs in transformers, from its safetensors, with "
            "quantization_config=smalti.torch.SmaltiConfig(...)"
        ) from None


def read_config(config: Mapping[str, Any], ignored: Collection[str]) -> Architecture:
    options = Options(config, "config.json")
    with other_families_elsewhere():
        kind = options.one_of("model_type", _CLASSES)
    options.one_of("architectures", [[_CLASSES[kind]]], [_CLASSES[kind]])
    if kind == "gemma3":
        tie = {"tie_word_embeddings": options.flag("tie_word_embeddings", True)}
        text = {
            **options.section("text_config"),
            **tie,
            "model_type": "gemma3_text",
            "architectures": None,
        }
        options.finish({*_IDLE, *_OF_IMAGES, *ignored}, _IDLE_PREFIXES)
        return read_config(text, ignored)
    family: str = kind.removesuffix("_text")
    options.assume(_DEFAULTS.get(family, {}))
    for name, value in _FIXED.items():
        options.one_of(name, [value], value)
    found = _gpt2(options) if family == "gpt2" else _llama(family, options, ignored)
    options.finish({*_IDLE, *ignored}, _IDLE_PREFIXES)
    return found


def _activation(options: Options, name: str, usual: str) -> Activation:
    return Activation(_ACTIVATIONS[options.one_of(name, _ACTIVATIONS, usual)])


def _gpt2(options: Options) -> Architecture:
    width, heads = options.count("n_embd"), options.count("n_head")
    return Architecture(
        family="gpt2",
        vocabulary=options.count("vocab_size"),
        width=width,
        inner=options.count("n_inner", 4 * width),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        context=options.count("n_positions"),
        windows=(UNBOUNDED,) * options.count("n_layer"),
        epsilon=options.number("layer_norm_epsilon", 1e-5, may_be_zero=True),
        activation=_activation(options, "activation_function", "gelu_new"),
        ties_head=options.flag("tie_word_embeddings", True),
        biases=("qkv", "out", "up", "down", "attention_norm", "mlp_norm", "final_norm"),
    )


def _llama(family: str, options: Options, ignored: Collection[str]) -> Architecture:
    is_gemma = family.startswith("gemma")
    width, heads = options.count("hidden_size"), options.count("num_attention_heads")
    head_size = options.count("head_dim", width // heads)
    inner, layers = options.count("intermediate_size"), options.count("num_hidden_layers")
    activation = _activation(options, "hidden_act", "silu")
    biases: tuple[str, ...] = ("q", "k", "v") if family == "qwen2" else ()
    biases += ("q", "k", "v", "out") if options.flag("attention_bias", False) else ()
    biases += ("gate", "up", "down") if options.flag("mlp_bias", False) else ()
    gemma: dict[str, Any] = {}
    if family == "gemma3":
        options.one_of("attn_logit_softcapping", [None], None)  # transformers would leave it out.
    if is_gemma:
        activation = _activation(options, "hidden_activation", "gelu_pytorch_tanh")
        gemma = {
            "query_scalar": options.number("query_pre_attn_scalar", 256),
            "attention_cap": options.cap("attn_logit_softcapping", 0),
            "logit_cap": options.cap("final_logit_softcapping", 0),
        }
    if family == "gpt_oss":
        slope, limit = options.number("swiglu_alpha", 1.702), options.number("swiglu_limit", 7)
        activation, biases = Activation("clamped_silu", slope, limit), (*biases, "router")
    rotations = tuple(
        read_rotation(each, head_size, ignored) for each in _rotations(family, options)
    )
    return Architecture(
        family=family,
        vocabulary=options.count("vocab_size"),
        width=width,
        inner=inner,
        heads=heads,
        kv_heads=options.count("num_key_value_heads", heads),
        head_size=head_size,
        context=max(options.count("max_position_embeddings"), rotations[0].context),
        windows=_windows(family, options, layers),
        epsilon=options.number("rms_norm_eps", 1e-6, may_be_zero=True),
        activation=activation,
        ties_head=options.flag("tie_word_embeddings", is_gemma),
        rotations=rotations,
        mixture=_mixture(family, options, inner, layers),
        biases=biases,
        **gemma,
    )


def _mixture(family: str, options: Options, inner: int, layers: int) -> Mixture | None:
    if family not in ("gpt_oss", "mixtral", "qwen3_moe"):
        return None
    experts = options.count("num_local_experts", options.take("num_experts", None))
    chosen = options.count("num_experts_per_tok")
    if family != "qwen3_moe":
        return Mixture(experts, chosen, inner)
    period, plain = options.count("decoder_sparse_step", 1), options.take("mlp_only_layers", [])
    if not isinstance(plain, list) or not all(type(each) is int for each in plain):
        options.refuse("mlp_only_layers", plain, "it must list numbers of layers")
    plain = frozenset(i for i in range(layers) if i in plain or (i + 1) % period)
    inner = options.count("moe_intermediate_size")
    return Mixture(experts, chosen, inner, options.flag("norm_topk_prob", False), plain)


def _windows(family: str, options: Options, layers: int) -> tuple[int, ...]:
    if family == "llama":
        return (UNBOUNDED,) * layers
    is_qwen = family.startswith("qwen")
    window = options.count("sliding_window", 4096, if_null=UNBOUNDED, least=int(not is_qwen))
    if is_qwen:
        window = window if options.flag("use_sliding_window", False) else UNBOUNDED
        first = options.count("max_window_layers", 28, least=0)
        windows = tuple(window if layer >= first else UNBOUNDED for layer in range(layers))
    elif family == "gemma3":
        if window >= UNBOUNDED:
            options.refuse("sliding_window", None, "Gemma 3 needs one")
        windows = windows_in_turns(window, layers, options.count("sliding_window_pattern", 6))
    else:
        windows = windows_in_turns(window, layers, 2)
    if family in ("mistral", "mixtral", "qwen3_moe"):
        return (window,) * layers
    kinds = options.take("layer_types", [])
    sizes = {"full_attention": UNBOUNDED, "sliding_attention": window}
    is_valid = isinstance(kinds, list) and all(kind in list(sizes) for kind in kinds)
    if not is_valid or len(kinds) not in (0, layers):
        options.refuse("layer_types", kinds, f"it must be {' or '.join(sizes)} for each layer")
    return tuple(sizes[kind] for kind in kinds) or windows


def _rotations(family: str, options: Options) -> list[Mapping[str, Any]]:
    """The parameters of each, from the options of transformers 4 and those of 5."""
    old, new = options.section("rope_scaling"), options.section("rope_parameters")
    if family == "gpt_oss" and not old and not new:
        old = _GPT_OSS_ROTATION
    old = {"rope_theta": options.number("rope_theta", 10000), **old}
    if family != "gemma3":
        return [{**old, **new}]
    kinds = Options(new, "rope_parameters")
    local = {"rope_theta": options.number("rope_local_base_freq", 10000)}
    both = [
        {**old, **kinds.section("full_attention")},
        {**local, **kinds.section("sliding_attention")},
    ]
    kinds.finish(())
    return list(both)
