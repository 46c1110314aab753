"""The configurations of published models, to be filled with random weights."""

from typing import Any


def _config(family: str, *sizes: int, **more: Any) -> dict[str, Any]:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size")
    names += ("num_attention_heads", "num_key_value_heads")
    common = {"model_type": family, "max_position_embeddings": 8192}
    return {**common, **dict(zip(names, sizes, strict=True)), **more}


SHAPES = {
    "gemma-2-9b": _config("gemma2", 42, 3584, 14336, 256000, 16, 8, head_dim=256),
    "qwen2.5-32b": _config("qwen2", 64, 5120, 27648, 152064, 40, 8),
    "llama-3.3-70b": _config("llama", 80, 8192, 28672, 128256, 64, 8),
    "qwen3-30b-a3b": _config(
        *("qwen3_moe", 48, 2048, 6144, 151936, 32, 4),
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
    "llama-3.2-1b": _config("llama", 16, 2048, 8192, 128256, 32, 8, tie_word_embeddings=True),
}
