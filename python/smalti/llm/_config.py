"""Reads the config.json of a transformers model. An option that it does not know is refused."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from smalti._errors import ArgumentError
from smalti.llm._architecture import (
    UNBOUNDED,
    Architecture,
    alternating_windows,
    rotary_frequencies,
)

_CLASSES = {
    "gemma2": "Gemma2ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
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
    *("id2label", "label2id", "reorder_and_upcast_attn", "sliding_window_size"),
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
_REQUIRED: Any = object()


class Options:
    """Remembers which options have been read."""

    def __init__(self, values: Mapping[str, Any], where: str) -> None:
        if not isinstance(values, Mapping):
            raise ArgumentError(f"{where} is not a set of options")
        self._left = dict(values)
        self._where = where

    def take(self, name: str, default: Any = _REQUIRED, if_null: Any = _REQUIRED) -> Any:
        value = self._left.pop(name, default)
        if value is None:
            value = default if if_null is _REQUIRED else if_null
        if value is _REQUIRED:
            raise ArgumentError(f"{self._where} lacks {name}")
        return value

    def one_of(self, name: str, allowed: Collection[Any], default: Any = _REQUIRED) -> Any:
        value = self.take(name, default)
        if value not in list(allowed):
            choices = ", ".join(map(repr, allowed))
            raise ArgumentError(f"{self._where} has {name} = {value!r}; supported: {choices}")
        return value

    def finish(self, idle: Collection[str], prefixes: tuple[str, ...] = ()) -> None:
        unknown = [
            name
            for name, value in self._left.items()
            if value is not None and name not in idle and not name.startswith(prefixes)
        ]
        if unknown:
            raise ArgumentError(
                f"{self._where} has unknown options: {', '.join(unknown)}. If they do not change "
                "what the model computes, name them in ignore_options"
            )


def read_config(config: Mapping[str, Any], ignored: Collection[str]) -> Architecture:
    options = Options(config, "config.json")
    family = options.one_of("model_type", _CLASSES)
    options.one_of("architectures", [[_CLASSES[family]]], [_CLASSES[family]])
    for name, value in _FIXED.items():
        options.one_of(name, [value], value)
    found = _gpt2(options) if family == "gpt2" else _llama(family, options, ignored)
    options.finish({*_IDLE, *ignored}, _IDLE_PREFIXES)
    return found


def _gpt2(options: Options) -> Architecture:
    width, heads = options.take("n_embd"), options.take("n_head")
    return Architecture(
        family="gpt2",
        vocabulary=options.take("vocab_size"),
        width=width,
        inner=options.take("n_inner", 4 * width),
        heads=heads,
        kv_heads=heads,
        head_size=width // max(heads, 1),
        context=options.take("n_positions"),
        windows=(UNBOUNDED,) * options.take("n_layer"),
        epsilon=float(options.take("layer_norm_epsilon", 1e-5)),
        activation=_ACTIVATIONS[options.one_of("activation_function", _ACTIVATIONS, "gelu_new")],
        ties_head=options.take("tie_word_embeddings", True),
        biases=("qkv", "out", "up", "down", "attention_norm", "mlp_norm", "final_norm"),
    )


def _llama(family: str, options: Options, ignored: Collection[str]) -> Architecture:
    is_gemma = family == "gemma2"
    width, heads = options.take("hidden_size"), options.take("num_attention_heads")
    head_size = options.take("head_dim", 256 if is_gemma else width // max(heads, 1))
    activation = options.one_of("hidden_act", _ACTIVATIONS, "silu")
    biases: tuple[str, ...] = ("q", "k", "v") if family == "qwen2" else ()
    biases += ("q", "k", "v", "out") if options.take("attention_bias", False) else ()
    biases += ("gate", "up", "down") if options.take("mlp_bias", False) else ()
    gemma = {}
    if is_gemma:
        activation = options.one_of("hidden_activation", _ACTIVATIONS, "gelu_pytorch_tanh")
        gemma = {
            "query_scalar": float(options.take("query_pre_attn_scalar", 256)),
            "attention_cap": float(options.take("attn_logit_softcapping", 50, if_null=0)),
            "logit_cap": float(options.take("final_logit_softcapping", 30, if_null=0)),
        }
    return Architecture(
        family=family,
        vocabulary=options.take("vocab_size"),
        width=width,
        inner=options.take("intermediate_size"),
        heads=heads,
        kv_heads=options.take("num_key_value_heads", heads),
        head_size=head_size,
        context=options.take("max_position_embeddings"),
        windows=_windows(family, options),
        epsilon=float(options.take("rms_norm_eps", 1e-6)),
        activation=_ACTIVATIONS[activation],
        ties_head=options.take("tie_word_embeddings", is_gemma),
        frequencies=_frequencies(options, head_size, ignored),
        biases=biases,
        **gemma,
    )


def _windows(family: str, options: Options) -> tuple[int, ...]:
    layers: int = options.take("num_hidden_layers")
    if family == "llama":
        return (UNBOUNDED,) * layers
    window = options.take("sliding_window", 4096, if_null=UNBOUNDED)
    if family == "mistral":
        return (window,) * layers
    windows = alternating_windows(window, layers)
    if family == "qwen2":
        window = window if options.take("use_sliding_window", False) else UNBOUNDED
        first = options.take("max_window_layers", 28)
        windows = tuple(window if layer >= first else UNBOUNDED for layer in range(layers))
    kinds = options.take("layer_types", [])
    sizes = {"full_attention": UNBOUNDED, "sliding_attention": window}
    if kinds and (len(kinds) != layers or set(kinds) - sizes.keys()):
        raise ArgumentError(f"layer_types is one of {', '.join(sizes)} for each layer, not {kinds}")
    return tuple(sizes[kind] for kind in kinds) or windows


def _frequencies(options: Options, head_size: int, ignored: Collection[str]) -> tuple[float, ...]:
    stated = {**options.take("rope_scaling", {}), **options.take("rope_parameters", {})}
    rope = Options(stated, "the rotary embedding")
    base = rope.take("rope_theta", options.take("rope_theta", 10000))
    frequencies = rotary_frequencies(base, head_size)
    rope.one_of("partial_rotary_factor", [1], 1)
    kind = rope.one_of("rope_type", ["default", "linear", "llama3"], rope.take("type", "default"))
    if kind == "linear":
        frequencies /= rope.take("factor")
    if kind == "llama3":
        # Pairs that turn often within the original context are kept, and slow ones are stretched.
        turns = frequencies * rope.take("original_max_position_embeddings") / (2 * math.pi)
        few, many = rope.take("low_freq_factor"), rope.take("high_freq_factor")
        kept = np.clip((turns - few) / (many - few), 0, 1)
        frequencies *= kept + (1 - kept) / rope.take("factor")
    rope.finish(ignored)
    return tuple(frequencies.tolist())
